//! Writes Raft's rows in the order in which they were given. Those that wait share a sync.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use lastword::{Bytes, ErrorKind, NewMessage, Outcome, Store};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::super::super::host::{Host, JobLength};
use super::super::super::peer::Peers;
use super::super::super::{Error, Result};
use super::table::{FORMAT, Head, Identity, Key, Row, TABLE, encode, row};

/// A write takes no further change once it has this much.
const WRITE_BYTES: usize = 16 << 20;

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

/// Rows that are written all or not at all.
struct Change {
    rows: Vec<Row>,
    done: Option<Done>,
}

#[derive(Default)]
struct Shared {
    changes: Mutex<VecDeque<Change>>,
    wake: Notify,
}

#[derive(Clone)]
pub struct Writer(Arc<Shared>);

impl Writer {
    /// Its task ends when the peers close.
    pub fn start(store: Store, peers: Peers, host: &Host) -> Self {
        let writer = Self(Arc::default());
        host.spawn(writer.clone().run(store, peers, host.clone()));
        writer
    }

    /// Drops the table, which must not be in use.
    pub fn clear(store: &Store) -> Result {
        Ok(store.host_table(TABLE)?.delete()?)
    }

    pub async fn set_identity(&self, identity: &Identity) -> Result {
        self.write(vec![row(Key::Identity, identity)]).await.map_err(storage_failed)
    }

    /// Writes what waits, and so a new generation.
    pub async fn flush(&self) -> Result {
        self.write(Vec::new()).await.map_err(storage_failed)
    }

    /// The rows go with the next write.
    pub(super) fn defer(&self, rows: Vec<Row>) {
        self.0.changes.lock().push_back(Change { rows, done: None });
    }

    pub(super) fn submit(
        &self,
        rows: Vec<Row>,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        self.0.changes.lock().push_back(Change { rows, done: Some(Box::new(done)) });
        self.0.wake.notify_one();
    }

    pub(super) async fn write(&self, rows: Vec<Row>) -> io::Result<()> {
        let (done, result) = oneshot::channel();
        self.submit(rows, |written| _ = done.send(written));
        result.await.unwrap_or_else(|_| Err(io::Error::other("this node is stopping")))
    }

    /// The next changes, if anyone waits for any.
    fn take(&self) -> Option<Vec<Change>> {
        let (mut changes, mut bytes) = (self.0.changes.lock(), 0);
        changes.iter().find(|it| it.done.is_some())?;
        let fitting = changes.iter().take_while(|change| {
            let has_room = bytes < WRITE_BYTES;
            bytes += change
                .rows
                .iter()
                .map(|it| 32 + it.1.as_ref().map_or(0, Bytes::len))
                .sum::<usize>();
            has_room
        });
        let count = fitting.count();
        Some(changes.drain(..count).collect())
    }

    async fn run(self, store: Store, peers: Peers, host: Host) {
        // Nothing may be written after a write that has failed.
        let mut failure = None;
        loop {
            let Some(changes) = self.take() else {
                tokio::select! {
                    biased;
                    () = self.0.wake.notified() => continue,
                    () = peers.closed() => return,
                }
            };
            let (rows, waiting): (Vec<_>, Vec<_>) =
                changes.into_iter().map(|it| (it.rows, it.done)).unzip();
            if failure.is_none() {
                failure = store_rows(rows.concat(), &store, &peers, &host).await.err();
            }
            for done in waiting.into_iter().flatten() {
                done(failure.clone().map_or(Ok(()), |error| Err(io::Error::other(error))));
            }
        }
    }
}

fn storage_failed(error: io::Error) -> Error {
    Error::refused(ErrorKind::Io, format_args!("cannot store the cluster's state: {error}"))
}

async fn store_rows(
    mut rows: Vec<Row>,
    store: &Store,
    peers: &Peers,
    host: &Host,
) -> lastword::Result<()> {
    let generation = peers.generation().get() + 1;
    let head: Head = (FORMAT, generation, peers.seen());
    rows.push(row(Key::Head, &head));
    let rows = Arc::<[_]>::from_iter(rows.into_iter().map(|(key, value)| (encode(&key), value)));
    loop {
        let (rows, table) = (rows.clone(), store.host_table(TABLE)?);
        let written = host.blocking(JobLength::Long, move || {
            let messages =
                rows.iter().map(|it| NewMessage::from_parts(Some(&it.0), it.1.as_deref()));
            table.write_essential(&Vec::from_iter(messages))
        });
        match written.await {
            Err(error)
                if error.kind() == ErrorKind::DiskFull
                    && error.outcome() == Outcome::NotWritten =>
            {
                peers.warn(format_args!("waiting for room for the cluster's state: {error}"));
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            written => return written.map(|()| peers.generation().set(generation)),
        }
    }
}
