//! Dropping the end of a follower's log, where it has diverged from its leader's.

use std::sync::Arc;

use super::{ReplicaState, ingest};
use crate::error::{ErrorKind, Result};
use crate::format::segment::SegmentOrigin;
use crate::index::KeyIndex;
use crate::log::{Log, Purge};
use crate::segment::{IntactRange, Segment};

/// Drops all of a follower from `offset` on.
pub(crate) fn truncate(
    replica: &ReplicaState,
    index: &KeyIndex,
    epoch: u32,
    offset: u64,
) -> Result<()> {
    let (log, follower) = (&*replica.log, replica.lock_as_follower(epoch)?);
    let high_watermark = log.ends.high_watermark();
    if offset < high_watermark {
        let text = format_args!(
            "it cannot be truncated to offset {offset}, below its high watermark of {high_watermark}"
        );
        return Err(log.dir.error(ErrorKind::InvalidInput, text));
    }
    if offset >= log.ends.written() {
        return Ok(());
    }
    // A run that an open did not use, because a power cut had set the high watermark back, would
    // pass for a run of the new messages. The commit's sync of the directory makes this durable.
    index.lock().remove_unused_runs()?;
    let mut prefix = None;
    let committed = ingest::commit(log, &follower, |edit| {
        let kept = edit.sealed.partition_point(|segment| segment.summary().end <= offset);
        if let Some(cut) =
            edit.sealed.to_mut().split_off(kept).first().filter(|cut| cut.base < offset)
        {
            prefix = Some(log.env().space.reserve.use_if_full(|| copy_below(log, cut, offset))?);
        }
        edit.sealed.to_mut().extend(prefix.clone());
        edit.state.watermarks.truncate(offset);
        edit.end_at(offset, high_watermark);
        log.record_truncation(offset);
        Ok(())
    });
    index.load_newest();
    ingest::remove_unless_listed(prefix.as_slice(), committed)?;
    tracing::info!(queue = log.dir.owner, end = offset, "truncated a queue");
    log.purge_obsolete(Purge::Foreground)
}

/// A new file with what `segment` holds below `offset`. Readers may hold the old one's bytes.
fn copy_below(log: &Log, segment: &Arc<Segment>, offset: u64) -> Result<Arc<Segment>> {
    let origin = SegmentOrigin::Rewritten { end: 0 };
    let mut copy = log.start_rewrite(segment.id.sequence, segment.base, origin)?;
    IntactRange::below(segment, offset).add_to(&mut copy, &mut |_| Ok(()))?;
    copy.finish(offset)
}
