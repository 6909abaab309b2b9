//! Commits that move a follower's end, and the whole segments that they add.

use std::sync::Arc;

use super::role::{FollowerGuard, require_role};
use super::validate::has_children_error;
use crate::error::{Outcome, Result};
use crate::format::batch_builder::EncodedBatches;
use crate::format::segment::SegmentOrigin;
use crate::fs::Purpose;
use crate::log::{Log, ManifestGuard, Role, VersionEdit};
use crate::segment::{Segment, SegmentBuilder};

/// Seals all of a follower's segments, and commits what `change` makes of them and of its end.
pub(super) fn commit(
    log: &Log,
    follower: &FollowerGuard<'_>,
    change: impl FnOnce(&mut VersionEdit<'_>) -> Result<()>,
) -> Result<()> {
    let check = || {
        let appender = log.lock_appender();
        require_role(&appender, &[Role::Follower], follower.token.leader_epoch)?;
        appender.check_not_closed()?;
        let takes_content = appender.is_open() || log.ends.is_vacant();
        if takes_content { Ok(()) } else { Err(has_children_error(log)) }
    };
    ManifestGuard::commit_new_end(log, check, change)
}

pub(super) fn remove_unless_listed(segments: &[Arc<Segment>], committed: Result<()>) -> Result<()> {
    if committed.as_ref().is_err_and(|error| error.outcome() == Outcome::NotWritten) {
        segments.iter().for_each(|segment| segment.remove_files());
    }
    committed
}

/// A leader's batches in segments that no commit lists yet. They are removed when it is dropped.
pub(super) struct StagedSegments {
    log: Arc<Log>,
    finished: Vec<Arc<Segment>>,
    builder: Option<SegmentBuilder>,
    pub end: u64,
}

impl StagedSegments {
    pub(super) fn new(log: &Arc<Log>, base: u64) -> Self {
        Self { log: log.clone(), finished: Vec::new(), builder: None, end: base }
    }

    /// It may wait for room, so the caller holds no lock. After an error it must not be used again.
    pub(super) fn add(&mut self, batches: &EncodedBatches) -> Result<()> {
        let (log, mut rest) = (self.log.clone(), &batches.bytes[..]);
        let (space, bytes) = (&log.env().space, rest.len() as u64);
        space.with_room(Purpose::Data, bytes, || space.admit(Purpose::Data, bytes))?;
        let (capacity, sequence) =
            (log.segment_limit(), log.current().next_sequence.saturating_sub(1));
        for header in &batches.headers {
            let raw;
            (raw, rest) = rest.split_at(header.len() as usize);
            if self.builder.as_ref().is_some_and(|open| open.len() + header.len() > capacity) {
                self.finish_segment()?;
            }
            let origin = SegmentOrigin::Rewritten { end: 0 };
            let builder = match &mut self.builder {
                Some(builder) => builder,
                none => none.insert(log.start_rewrite(sequence, self.end, origin)?),
            };
            builder.add_batch(*header, raw)?;
            self.end = header.end();
        }
        Ok(())
    }

    fn finish_segment(&mut self) -> Result<()> {
        self.finished.extend(self.builder.take().map(|open| open.finish(self.end)).transpose()?);
        Ok(())
    }

    /// Syncs the segments, and has `list` commit them.
    pub(super) fn commit(mut self, list: impl FnOnce(&[Arc<Segment>]) -> Result<()>) -> Result<()> {
        self.finish_segment()?;
        let segments = std::mem::take(&mut self.finished);
        remove_unless_listed(&segments, list(&segments))
    }
}

impl Drop for StagedSegments {
    fn drop(&mut self) {
        self.finished.iter().for_each(|segment| segment.remove_files());
    }
}
