//! Responses that are sent as they are made.
//!
//! One chunk is in flight at a time, so a slow client holds one chunk of memory and no thread. A
//! client that leaves aborts the task that makes the response.

use std::future::ready;
use std::io;
use std::iter::Peekable;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use futures_util::{FutureExt, StreamExt, stream};
use lastword::{ErrorKind, Message};
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::app::{JSON_LINES, json_line, with_type};
use super::{App, Result};
use crate::model::{ErrorLine, Kind, Problem};
use crate::output::Row;
use crate::server::blocking::Offloaded;
use crate::server::memory::{MIN_CHUNK_BYTES, Reservation};
use crate::server::service::{RowPages, Rows};
use crate::server::{NODE_DRAIN_TIMEOUT, log};

/// A silent response sends something this often, which keeps proxies from closing it and finds
/// out a client that has gone.
pub const HEARTBEAT: Duration = Duration::from_secs(15);
/// From an error's line to the cut. A browser drops whatever its page has not read by then.
const ERROR_READ_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub enum Format {
    JsonLines,
    Events,
    Tar,
}

impl Format {
    fn content_type(self) -> &'static str {
        match self {
            Self::JsonLines => JSON_LINES,
            Self::Events => "text/event-stream",
            Self::Tar => "application/x-tar",
        }
    }

    /// How an error is told once the status has been sent.
    fn describe(self, error: Problem) -> Vec<u8> {
        match self {
            Self::JsonLines => json_line(&ErrorLine { error }),
            Self::Events => [&b"event: error\ndata: "[..], &json_line(&error), b"\n"].concat(),
            Self::Tar => Vec::new(),
        }
    }
}

/// Whether a response comes to an end by itself.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Finite,
    /// It waits for changes, or for further requests of its client.
    Open,
}

/// Resolves when a shutdown is to cut a response. A node lets a finite one drain, but leaves it the
/// time to tell its error before the connection is closed.
fn cut_off(app: &App, extent: Extent) -> impl Future<Output = ()> + use<> {
    let drains = extent == Extent::Finite && app.service.writer.is_replicated();
    let stopping = app.stopping();
    async move {
        stopping.await;
        if drains {
            sleep(NODE_DRAIN_TIMEOUT - 2 * ERROR_READ_TIME).await;
        }
    }
}

/// Answers with what `make` sends. An error before its first send is an ordinary error response.
/// A later one cuts the connection, so that no client takes a part for the whole. It is an error to
/// lose a permission that was used through the sink's `app`.
pub async fn respond<F>(
    app: Arc<App>,
    format: Format,
    extent: Extent,
    make: impl FnOnce(Sink) -> F,
) -> Result
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (chunks, mut sent) = mpsc::unbounded_channel();
    let app = app.with_guard(app.service.guard.recording());
    let revoked = app.service.guard.revoked();
    let (stopping, sink) = (cut_off(&app, extent), Sink { app, chunks, scan: None });
    let making = make(sink.clone());
    // It is a task, since a connection whose client has stopped reading polls no body.
    let mut task = JoinSet::new();
    task.spawn(async move {
        tokio::select! {
            biased;
            denial = revoked => Err(denial.into()),
            made = making => made,
            () = stopping => Err(Problem::new(ErrorKind::Closed, "the server is stopping")),
        }
    });
    let mut making = Box::pin(async move {
        let panicked = || Err(Problem::new(ErrorKind::Panicked, "the response could not be made"));
        task.join_next().await.and_then(Result::ok).unwrap_or_else(panicked)
    });
    let first = tokio::select! {
        Some(first) = sent.recv() => first,
        made = &mut making => return made.map(|()| with_type(format.content_type(), Body::empty())),
    };
    let failure = async move {
        let error = making.await.err()?;
        if let (500.., Kind::Store(kind)) = (error.status, error.kind)
            && kind != ErrorKind::Closed
        {
            log::failure(kind, &error.detail);
        }
        _ = sink.send(format.describe(error).into()).await;
        sleep(ERROR_READ_TIME).await;
        Some(Err(io::Error::other("the response has failed")))
    };
    let rest = stream::poll_fn(move |cx| sent.poll_recv(cx)).map(Ok);
    let rest = stream::select(rest, failure.into_stream().filter_map(ready));
    Ok(with_type(format.content_type(), Body::from_stream(stream::iter([Ok(first)]).chain(rest))))
}

#[derive(Clone)]
pub struct Sink {
    pub app: Arc<App>,
    chunks: mpsc::UnboundedSender<Bytes>,
    scan: Option<Arc<Reservation>>,
}

/// Tells, by its drop, that the connection has written its bytes.
struct InFlight {
    bytes: Bytes,
    _written: oneshot::Sender<()>,
}

impl AsRef<[u8]> for InFlight {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Sink {
    /// Sends the status and the headers.
    pub async fn begin(&self) -> Result<()> {
        self.send(Bytes::new()).await
    }

    /// Waits for a place among the scans, and keeps it until [`Self::end_scan`].
    pub async fn begin_scan(&mut self) {
        self.scan = Some(Arc::new(self.app.memory.begin_scan().await));
    }

    pub fn end_scan(&mut self) {
        self.scan = None;
    }

    /// Returns once the bytes are written.
    pub async fn send(&self, mut bytes: Bytes) -> Result<()> {
        if self.scan.is_none() {
            self.enqueue(bytes).await;
            return Ok(());
        }
        // The client has a time for each part, so a large row goes in several.
        loop {
            let part = bytes.split_to(bytes.len().min(MIN_CHUNK_BYTES));
            tokio::select! {
                biased;
                () = self.enqueue(part) => {}
                () = self.app.memory.scan_stalled() => break,
            }
            if bytes.is_empty() {
                return Ok(());
            }
        }
        // The row is completed, so that the error starts on a line of its own.
        _ = self.chunks.send(bytes);
        let text = "the response was read too slowly, and other scans wait for its place";
        Err(Problem::new(ErrorKind::Interrupted, text))
    }

    async fn enqueue(&self, bytes: Bytes) {
        let (_written, written) = oneshot::channel();
        // The receiver is dropped only together with this future.
        _ = self.chunks.send(Bytes::from_owner(InFlight { bytes, _written }));
        _ = written.await;
    }

    pub async fn send_line(&self, line: &(impl Serialize + Sync)) -> Result<()> {
        self.send(self.app.reserved(json_line(line)).await).await
    }

    /// An empty chunk with room for at least `bytes`.
    pub async fn chunk(&self, bytes: usize) -> Chunk {
        Chunk {
            bytes: Vec::new(),
            memory: self.app.memory.working.reserve(bytes.max(MIN_CHUNK_BYTES)).await,
        }
    }

    pub async fn send_chunk(&self, Chunk { mut bytes, memory }: Chunk) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        bytes.shrink_to_fit();
        self.send(memory.attach(bytes)).await
    }

    /// Sends each message as a line of JSON.
    pub async fn send_rows(&mut self, mut pages: RowPages) -> Result<()> {
        while let Some(rows) = pages.next().await? {
            self.send_page(rows, !pages.may_have_more()).await?;
        }
        self.end_scan();
        Ok(())
    }

    async fn send_page(&mut self, rows: Rows, is_last: bool) -> Result<()> {
        // The rows hold the place of their scan, since the call that reads them cannot be stopped.
        let (mut rows, mut needed) =
            (Offloaded::new((Some(rows.peekable()), self.scan.clone())), 0);
        loop {
            let mut chunk = self.chunk(needed).await;
            let fill = move |(rows, scan): &mut (Option<_>, Option<_>)| {
                let next = rows.as_mut().map_or(Ok(None), |rows| chunk.fill(rows));
                if !matches!(next, Ok(Some(_))) {
                    (*rows, *scan) = (None, None);
                }
                (chunk, next)
            };
            let (chunk, next) = rows.with(fill).await;
            if is_last && !matches!(next, Ok(Some(_))) {
                self.end_scan();
            }
            self.send_chunk(chunk).await?;
            let Some(next) = next? else { return Ok(()) };
            needed = next;
        }
    }

    /// Waits for `event`, and meanwhile sends blank lines.
    pub async fn wait<T>(&self, event: impl Future<Output = T>) -> Result<T> {
        let mut event = std::pin::pin!(event);
        loop {
            match timeout(HEARTBEAT, &mut event).await {
                Ok(value) => return Ok(value),
                Err(_) => self.send(Bytes::from_static(b"\n")).await?,
            }
        }
    }
}

/// A part of a response, and the memory that it may fill.
pub struct Chunk {
    pub bytes: Vec<u8>,
    memory: Reservation,
}

impl Chunk {
    /// Whether `bytes` more may be added. It takes more memory for a large message if that is free.
    pub fn has_room(&mut self, bytes: usize) -> bool {
        let missing = (self.bytes.len() + bytes).saturating_sub(self.memory.bytes());
        // What was reserved for a large message is mostly left over, and must go back, not fill up.
        match missing {
            0 => self.bytes.len() < MIN_CHUNK_BYTES,
            _ => self.bytes.len() < MIN_CHUNK_BYTES / 2 && self.memory.try_grow(missing),
        }
    }

    /// Adds the rows that fit. Returns the room that the next one needs, if there is one.
    fn fill(&mut self, rows: &mut Peekable<Rows>) -> lastword::Result<Option<usize>> {
        let size = |message: &Message| Row::of(message.as_ref()).max_json_bytes();
        loop {
            if let Some(Ok(next)) = rows.peek()
                && let needed = size(next)
                && !self.has_room(needed)
            {
                return Ok(Some(needed));
            }
            let Some(message) = rows.next().transpose()? else { return Ok(None) };
            Row::of(message.as_ref()).write_json(&mut self.bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::MemoryBudget;

    #[test]
    fn what_was_reserved_for_a_large_row_is_not_filled_with_small_ones() {
        let large = 10 * MIN_CHUNK_BYTES;
        let memory = MemoryBudget::new(256 << 20).working.try_reserve(6 * large).unwrap();
        let mut chunk = Chunk { bytes: Vec::new(), memory };
        assert!(chunk.has_room(6 * large));
        chunk.bytes.resize(large, 0);
        assert!(!chunk.has_room(100));
    }
}
