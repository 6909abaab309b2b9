//! Raft's log and vote. Snapshots keep the log short, so all of it is read from memory.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;

use super::super::types::{Entry, LogId, RaftVote, Types, weight};
use super::table::{Key, Row, encode, parts, row};
use super::{Stored, Writer};

/// A request to a follower takes no further entry once it has this much.
const APPEND_BYTES: usize = 1 << 20;

/// Each with its number of parts.
type Entries = BTreeMap<u64, (Entry, u32)>;

struct Content {
    vote: Option<RaftVote>,
    committed: Option<LogId>,
    purged: Option<LogId>,
    entries: Entries,
}

#[derive(Clone)]
pub struct Log {
    content: Arc<Mutex<Content>>,
    writer: Writer,
}

fn deletions(entries: Entries) -> Vec<Row> {
    let of_entry =
        |(index, (_, parts))| (0..parts).map(move |part| (Key::Entry { index, part }, None));
    entries.into_iter().flat_map(of_entry).collect()
}

impl Log {
    pub fn new(stored: &mut Stored, writer: Writer) -> Self {
        let Stored { vote, committed, purged, .. } = *stored;
        let entries = std::mem::take(&mut stored.entries);
        Self { content: Arc::new(Mutex::new(Content { vote, committed, purged, entries })), writer }
    }

    fn read(&self, range: impl RangeBounds<u64>, mut room: usize) -> Vec<Entry> {
        let content = self.content.lock();
        let from_start = content.entries.range((range.start_bound(), Bound::Unbounded));
        let within = from_start.take_while(|(index, (entry, _))| {
            let is_wanted = room > 0 && range.contains(index);
            room = room.saturating_sub(weight(entry));
            is_wanted
        });
        within.map(|(_, (entry, _))| entry.clone()).collect()
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        Ok(self.read(range, usize::MAX))
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        Ok(self.read(start..end, APPEND_BYTES))
    }

    async fn read_vote(&mut self) -> io::Result<Option<RaftVote>> {
        Ok(self.content.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let content = self.content.lock();
        let last = content.entries.last_key_value().map(|(_, (entry, _))| entry.log_id);
        Ok(LogState { last_purged_log_id: content.purged, last_log_id: last.or(content.purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &RaftVote) -> io::Result<()> {
        self.content.lock().vote = Some(*vote);
        self.writer.write(vec![row(Key::Vote, vote)]).await
    }

    /// It is worth no sync of its own, since a node asks the controller again when it starts.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.content.lock().committed = committed;
        self.writer.defer(vec![row(Key::Committed, &committed)]);
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.content.lock().committed)
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        for entry in entries {
            let index = entry.log_id.index;
            let rows = Vec::from_iter(parts(&encode(&entry), |part| Key::Entry { index, part }));
            self.content.lock().entries.insert(index, (entry, rows.len() as u32));
            self.writer.defer(rows);
        }
        self.writer.submit(Vec::new(), |written| callback.io_completed(written));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let dropped = self.content.lock().entries.split_off(&last.map_or(0, |it| it.index + 1));
        self.writer.write(deletions(dropped)).await
    }

    async fn purge(&mut self, upto: LogId) -> io::Result<()> {
        let mut content = self.content.lock();
        let kept = content.entries.split_off(&(upto.index + 1));
        let mut rows = deletions(std::mem::replace(&mut content.entries, kept));
        content.purged = Some(upto);
        rows.push(row(Key::Purged, &upto));
        // A failure also fails the next write, for which Raft waits.
        self.writer.submit(rows, drop);
        Ok(())
    }
}
