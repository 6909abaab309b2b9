//! Readying a queue for its first append, without waiting for anyone else's commit.

use std::ops::Range;

use super::append::{Armed, Gate};
use super::pending::Term;
use super::{Log, Pending};
use crate::config::Durability;
use crate::error::Result;
use crate::format::sync_hint::SyncHint;
use crate::sync::Ordering;

impl Log {
    /// Readies the queue for appends, and says for which. Before one is acknowledged unsynced, the
    /// manifest must say that this may happen. While someone else is committing, who may be a
    /// compactor on a slow disk, appends are synced instead.
    #[cold]
    pub(super) fn arm(&self, needed: Armed) -> Result<Armed> {
        self.env().check_writable()?;
        self.settle_late()?;
        self.fence_off_failed_write()?;
        let mut facts = (needed == Armed::ForRelaxed).then(|| self.facts.try_lock()).flatten();
        let granted = if facts.is_some() { Armed::ForRelaxed } else { Armed::ForSynced };
        let mut writer = self.writer.lock();
        writer.failure.clone().map_or(Ok(()), Err)?;
        // A queue that was sealed meanwhile must stay disarmed, or a power cut would move its end.
        // One that was reopened meanwhile must first be settled.
        if writer.armed >= granted || writer.gate != Gate::Open || writer.unsettled.is_some() {
            return Ok(granted);
        }
        self.begin_marks()?;
        if let Some(facts) = &mut facts {
            drop(writer);
            self.commit_holding(facts, |edit| {
                edit.facts.dirty = true;
                Ok(())
            })?;
            writer = self.writer.lock();
            writer.failure.clone().map_or(Ok(()), Err)?;
        }
        writer.armed = granted;
        Ok(granted)
    }

    /// Commits where the segment of a failed write ends, before its offsets are given out again.
    fn fence_off_failed_write(&self) -> Result<()> {
        if self.writer.lock().torn.is_none() {
            return Ok(());
        }
        self.sync()?;
        let mut facts = self.facts.lock();
        if self.writer.lock().torn.is_some() {
            self.commit_holding(&mut facts, |_| Ok(()))?;
        }
        Ok(())
    }

    /// Acknowledges by a sync an append in a relaxed mode for which the manifest was not ready.
    #[cold]
    pub(super) fn sync_instead(&self, offsets: Range<u64>, term: Term) -> Result<()> {
        let log = self.me.upgrade().ok_or_else(|| self.closed())?;
        Pending::new(log, offsets, term, Durability::Sync).wait()
    }

    /// Writes the marks afresh, for this process.
    pub(super) fn begin_marks(&self) -> Result<()> {
        let replicated = self.high_watermark.load(Ordering::Acquire) != u64::MAX;
        let high_watermark = if replicated { self.committed() } else { 0 };
        let latest = || self.generation.load(Ordering::Acquire);
        let (queue, generation) = (self.identity, latest());
        let marks = SyncHint {
            queue_id: queue,
            generation,
            end: self.synced(),
            high_watermark,
            ..SyncHint::default()
        };
        self.dir
            .on_reserve(|| self.marks.begin(marks, self.written()))
            .map_err(|error| error.context(&self.dir.owner))?;
        // A commit may have noted its generation just before the file was written.
        if latest() != generation {
            self.marks.update(|marks| marks.generation = latest());
        }
        Ok(())
    }
}
