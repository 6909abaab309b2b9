//! Commits that move a follower's end: truncation, and the taking in of whole segments.

use std::sync::Arc;

use super::append::Gate;
use super::commit::Edit;
use super::{Log, Role};
use crate::env::Purpose;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::append_history::AppendHistory;
use crate::format::batch_builder::EncodedBatches;
use crate::format::segment::SegmentOrigin;
use crate::index::Run;
use crate::segment::{IntactRange, Segment, SegmentBuilder};
use crate::sync::Ordering;

impl Edit {
    /// Makes `end` the queue's end, and `high_watermark` the least that is committed.
    pub(super) fn end_at(&mut self, end: u64, high_watermark: u64) {
        (self.facts.sealed_end, self.moves_ends) = (end, true);
        if let Some(replica) = &mut self.facts.replica {
            replica.high_watermark = replica.high_watermark.max(high_watermark);
        }
    }
}

impl Log {
    /// Seals all of a follower, and commits what `change` makes of it. The caller holds
    /// `replicating`, so nothing is being appended, and sweeps afterwards.
    pub(super) fn recast(
        &self,
        epoch: u32,
        change: impl FnOnce(&mut Edit) -> Result<()>,
    ) -> Result<()> {
        self.writer.lock().roll();
        self.sync()?;
        let mut facts = self.facts.lock();
        // A sync that someone asks for now must not put the old end back.
        let _turn = self.syncing.take(|| true);
        let writer = self.writer.lock();
        self.expect(&writer, &[Role::Follower], epoch)?;
        if writer.gate != Gate::Open {
            return Err(self.sealed());
        }
        drop(writer);
        let (mut ledger, mut last_time) = (AppendHistory::default(), 0);
        self.commit_holding(&mut facts, |edit| {
            change(edit)?;
            // Compaction that began before this commit must not commit after it.
            edit.facts.rewrites = self.rewrites.fetch_add(1, Ordering::AcqRel) + 1;
            last_time = edit.sealed.last().map_or(0, |last| last.summary().last_time);
            ledger = edit.facts.history.clone();
            self.replay(&mut ledger, &edit.sealed, edit.facts.sealed_end)
        })?;
        let mut writer = self.writer.lock();
        (writer.ledger, writer.last_time) = (ledger, writer.last_time.max(last_time));
        drop(writer);
        self.notify();
        Ok(())
    }

    /// Drops all of a follower from `offset` on.
    pub(crate) fn truncate(&self, epoch: u32, offset: u64) -> Result<()> {
        let _replicating = self.replicating.lock();
        self.expect(&self.writer.lock(), &[Role::Follower], epoch)?;
        let high_watermark = self.high_watermark.load(Ordering::Acquire);
        if offset < high_watermark {
            let text = format_args!(
                "it cannot be truncated to offset {offset}, below its high watermark of {high_watermark}"
            );
            return Err(self.dir.error(ErrorKind::InvalidInput, text));
        }
        if offset >= self.written() {
            return Ok(());
        }
        self.remove_unused_runs()?;
        let mut front = None;
        let committed = self.recast(epoch, |edit| {
            let kept = edit.sealed.partition_point(|segment| segment.summary().end <= offset);
            if let Some(cut) = edit.sealed.split_off(kept).first().filter(|cut| cut.base < offset) {
                front = Some(self.dir.on_reserve(|| self.copy_below(cut, offset))?);
            }
            edit.sealed.extend(front.clone());
            edit.facts.watermarks.truncate(offset);
            edit.end_at(offset, high_watermark);
            self.take_back_from(offset);
            Ok(())
        });
        remove_unless_listed(front.as_slice(), &committed);
        committed?;
        tracing::info!(queue = self.dir.owner, end = offset, "truncated a queue");
        self.sweep()
    }

    /// Fails whoever waits for an append that passes `offset`. It comes before the commit, whose
    /// outcome may be unknown.
    pub(super) fn take_back_from(&self, offset: u64) {
        let mut writer = self.writer.lock();
        let mut cuts = self.cuts.lock();
        cuts.push(offset);
        self.context.cuts.fetch_add(1, Ordering::SeqCst);
        writer.era = cuts.len();
        drop((cuts, writer));
        self.notify();
    }

    /// A run that an open left aside, because a power cut had set the high watermark back, would
    /// pass for one about the new messages. The commit's sync of the directory makes this durable.
    fn remove_unused_runs(&self) -> Result<()> {
        let _indexing = self.indexing.lock();
        let version = self.current();
        let unused = |name: &&String| {
            Run::is_file_name(name)
                && version.keys.runs.iter().all(|run| run.file.name != **name)
                && !self.retired.lock().holds(name)
        };
        self.dir.list()?.iter().filter(unused).try_for_each(|name| self.dir.remove(name))
    }

    /// A new file with what `segment` holds below `offset`. Readers may hold the old one's bytes.
    fn copy_below(&self, segment: &Arc<Segment>, offset: u64) -> Result<Arc<Segment>> {
        let origin = SegmentOrigin::Rewritten { end: 0 };
        let mut copy = self.start_rewrite(segment.id.sequence, segment.base, origin)?;
        IntactRange::below(segment, offset).add_to(&mut copy)?;
        copy.finish(offset)
    }

    pub(super) fn sealed(&self) -> Error {
        let text = "it was split or merged here, so its content is final; to follow a leader that \
                    differs, delete the topic here and copy it afresh";
        self.dir.error(ErrorKind::Diverged, text)
    }
}

fn remove_unless_listed(segments: &[Arc<Segment>], committed: &Result<()>) {
    if committed.as_ref().is_err_and(|error| error.outcome() == Outcome::NotWritten) {
        segments.iter().for_each(|segment| segment.remove_files());
    }
}

/// A leader's batches in segments that no commit lists yet. They are removed with it.
pub(super) struct Staging {
    log: Arc<Log>,
    finished: Vec<Arc<Segment>>,
    builder: Option<SegmentBuilder>,
    pub end: u64,
}

impl Staging {
    pub(super) fn new(log: &Arc<Log>, base: u64) -> Self {
        Self { log: log.clone(), finished: Vec::new(), builder: None, end: base }
    }

    /// After an error it must not be used again.
    pub(super) fn add(&mut self, packed: &EncodedBatches) -> Result<()> {
        let (log, mut rest) = (self.log.clone(), &packed.bytes[..]);
        let (env, bytes) = (log.env(), rest.len() as u64);
        env.with_room(Purpose::Data, bytes, || env.admit(Purpose::Data, bytes))?;
        let (capacity, sequence) = (log.segment_limit(), log.current().next_sequence);
        for header in &packed.headers {
            let stored;
            (stored, rest) = rest.split_at(header.len() as usize);
            if self.builder.as_ref().is_some_and(|open| open.len() + header.len() > capacity) {
                self.finish_segment()?;
            }
            let (sequence, origin) =
                (sequence.saturating_sub(1), SegmentOrigin::Rewritten { end: 0 });
            let builder = match &mut self.builder {
                Some(builder) => builder,
                none => none.insert(log.start_rewrite(sequence, self.end, origin)?),
            };
            builder.add_batch(*header, stored)?;
            self.end = header.end();
        }
        Ok(())
    }

    fn finish_segment(&mut self) -> Result<()> {
        self.finished.extend(self.builder.take().map(|open| open.finish(self.end)).transpose()?);
        Ok(())
    }

    /// Syncs the segments, and has `commit` list them.
    pub(super) fn commit(
        mut self,
        commit: impl FnOnce(&[Arc<Segment>]) -> Result<()>,
    ) -> Result<()> {
        self.finish_segment()?;
        let segments = std::mem::take(&mut self.finished);
        let committed = commit(&segments);
        remove_unless_listed(&segments, &committed);
        committed
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.finished.iter().for_each(|segment| segment.remove_files());
    }
}
