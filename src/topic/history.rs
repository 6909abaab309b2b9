//! A key's stored messages, through a topic's lineage.

use std::sync::Arc;

use super::{Layout, SnapshotInner, TopicInner};
use crate::error::{Error, Result};
use crate::index::{IndexPin, IndexView, KeyRevisions};
use crate::log::Log;
use crate::message::Message;
use crate::time::Now;

/// The queues that may have messages of one key, pinned at one moment.
pub(crate) struct KeyLog {
    pub(super) layout: Arc<Layout>,
    key: Vec<u8>,
    /// Each table that the key may be in, as its queues from the newest. There are several only
    /// under manual routing.
    pub(super) tables: Vec<Vec<PinnedQueue>>,
    pub(super) now: Now,
}

pub(super) struct PinnedQueue {
    /// Its index in the layout.
    pub index: usize,
    pin: PinHolder,
}

enum PinHolder {
    Own(IndexPin),
    Snapshot(Arc<SnapshotInner>),
}

impl PinnedQueue {
    fn pin(&self) -> &IndexPin {
        match &self.pin {
            PinHolder::Own(pin) => pin,
            PinHolder::Snapshot(snapshot) => &snapshot.pins[self.index],
        }
    }

    pub(super) fn view(&self) -> &IndexView {
        &self.pin().view
    }

    pub(super) fn log(&self) -> &Log {
        &self.pin().pin.log
    }
}

/// The indexes of the queues of each table that a key may be in. `named` is the caller's queue.
fn tables(layout: &Layout, named: Option<usize>, key: &[u8]) -> Vec<Vec<usize>> {
    let point = layout.point(key);
    match named {
        Some(named) if layout.is_keyed() && !layout.covers(named, point) => Vec::new(),
        _ if layout.is_keyed() => vec![layout.owners(layout.owner(point), point).collect()],
        Some(named) => vec![vec![named]],
        None => (0..layout.queues.len()).map(|index| vec![index]).collect(),
    }
}

impl KeyLog {
    /// As it is now. `named` is the queue whose table is meant.
    pub(crate) fn take(topic: &TopicInner, named: Option<&Log>, key: &[u8]) -> Result<Self> {
        topic.read_consistently(|layout| {
            let pin = |index: usize| {
                let queue = &layout.queues[index].index;
                queue.prepare_secondary();
                layout.logs[index].transactions().check_no_doubt()?;
                Ok(PinnedQueue { index, pin: PinHolder::Own(queue.versions.pin()?) })
            };
            let named = named.map(|log| layout.index_of_log(log)).transpose()?;
            let tables = tables(layout, named, key).into_iter();
            let tables =
                tables.map(|it| it.into_iter().map(pin).collect()).collect::<Result<_>>()?;
            Ok(Self { layout: layout.clone(), key: key.to_vec(), tables, now: topic.dir.env.now() })
        })
    }

    pub(crate) fn of_snapshot(snapshot: &Arc<SnapshotInner>, key: &[u8]) -> Self {
        let pin = |index| PinnedQueue { index, pin: PinHolder::Snapshot(snapshot.clone()) };
        let SnapshotInner { layout, now, .. } = &**snapshot;
        let tables =
            tables(layout, None, key).into_iter().map(|it| it.into_iter().map(pin).collect());
        Self {
            layout: layout.clone(),
            key: key.to_vec(),
            tables: tables.collect(),
            now: now.clone(),
        }
    }

    /// The key's messages in one queue below offset `below`, newest first.
    pub(super) fn revisions(&self, queue: &PinnedQueue, below: u64) -> Result<KeyRevisions> {
        let (env, key) = (&self.layout.dir.env, &self.key[..]);
        let mut revisions = KeyRevisions::new(
            queue.view().clone(),
            (env.hasher.hash(key), key),
            below,
            &env.tuning,
        );
        if !self.layout.has_children[queue.index] {
            revisions.begin_at_latest()?;
        }
        Ok(revisions)
    }

    /// If a queue was deleted or closed, that explains a failed read, which is then not damage.
    pub(super) fn root_cause(&self, error: Error) -> Error {
        self.tables.iter().flatten().find_map(|queue| queue.log().view().err()).unwrap_or(error)
    }

    /// Keeps only the table that has messages of the key.
    fn choose_table(&mut self) -> Result<()> {
        if self.tables.len() > 1 {
            let mut holders = Vec::new();
            for table in std::mem::take(&mut self.tables) {
                holders.extend(self.revisions(&table[0], u64::MAX)?.next()?.map(|_| table));
            }
            self.tables = holders;
        }
        match self.tables.len() {
            0 | 1 => Ok(()),
            _ => Err(self
                .layout
                .ambiguous_in(self.tables.iter().map(|it| it[0].log().number).collect())),
        }
    }
}

/// Reads a key's messages, newest first.
pub(crate) struct HistoryReader {
    log: KeyLog,
    /// How many queues it has begun, and the last one's number and messages.
    begun: usize,
    current: Option<(u32, KeyRevisions)>,
}

impl HistoryReader {
    pub(crate) fn new(mut log: KeyLog) -> Result<Self> {
        log.choose_table().map(|()| Self { log, begun: 0, current: None })
    }

    fn next_message(&mut self) -> Result<Option<Message>> {
        loop {
            if let Some((queue, revisions)) = &mut self.current
                && let Some(found) = revisions.next()?
            {
                return Ok(Some(found.into_message(*queue)));
            }
            let Some(queue) = self.log.tables.first().and_then(|it| it.get(self.begun)) else {
                return Ok(None);
            };
            self.current = Some((queue.log().number, self.log.revisions(queue, u64::MAX)?));
            self.begun += 1;
        }
    }
}

impl Iterator for HistoryReader {
    type Item = Result<Message>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_message().map_err(|error| self.log.root_cause(error)).transpose();
        if !matches!(next, Some(Ok(_))) {
            (self.current, self.log.tables) = Default::default();
        }
        next
    }
}
