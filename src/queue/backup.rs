//! Copies what is committed in a queue to another directory.

use std::sync::Arc;

use super::repair::start_epoch;
use super::{Log, Pin};
use crate::config::Compression;
use crate::env::{Dir, Duplicate};
use crate::error::{IoContext, Result};
use crate::format::manifest::{self, Manifest, ManifestState, SegmentMeta};
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentOrigin};
use crate::segment::{IntactRange, Segment, SegmentBuilder};

/// A restored queue resumes between once and twice this far above its last message. The original
/// may go on for long, and skips 2³² offsets at each loss, so this is room for 4,096 of those.
const RESTORE_GAP: u64 = 1 << 44;

/// Whether a queue may take appends after its image was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Growth {
    Open,
    Sealed,
}

/// What a backup holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupReport {
    /// The number of topics.
    pub topics: u64,
    /// The number of messages.
    pub messages: u64,
    /// The bytes of the segments that it shares with the store through links.
    pub bytes_linked: u64,
    /// The bytes of the segments that were copied.
    pub bytes_copied: u64,
}

/// A queue at one moment: its files, and the manifest that goes with them.
pub(crate) struct Image {
    pin: Pin,
    facts: ManifestState,
    growth: Growth,
}

impl Log {
    pub(crate) fn image(self: &Arc<Self>, growth: Growth) -> Result<Image> {
        let facts = self.facts.lock();
        Ok(Image { pin: self.pin()?, facts: facts.clone(), growth })
    }
}

impl Image {
    /// Makes `dir` a closed queue. Its name is durable once the directory above is synced.
    pub(crate) fn write(self, dir: &Arc<Dir>, report: &mut BackupReport) -> Result<()> {
        let Self { pin, mut facts, growth } = self;
        let (version, end) = (&pin.view.version, pin.view.end);
        dir.disk().create_dir(&dir.path).io_context("create", &dir.path)?;
        let mut sealed = Vec::new();
        for segment in version.segments.iter().filter(|segment| segment.base < end) {
            let Some((listed, how)) = save(segment, end, dir, &mut facts)? else { continue };
            report.messages += listed.summary.messages;
            match how {
                Duplicate::Linked => report.bytes_linked += listed.summary.len,
                Duplicate::Copied => report.bytes_copied += listed.summary.len,
            }
            sealed.push(listed);
        }
        facts.open_sequence = version.next_sequence;
        (facts.sealed_end, facts.dirty, facts.time) = (end, false, dir.env.stamp());
        facts.generation += 1;
        facts.replica.iter_mut().for_each(|replica| replica.high_watermark = end);
        // The store goes on, so after a restore some readers are ahead of what is there.
        start_epoch(dir, &mut facts, end);
        // A replica's offsets are its leader's to give. The random part keeps two backups of one
        // store apart.
        if growth == Growth::Open && facts.replica.is_none() {
            facts.sealed_end += RESTORE_GAP + dir.disk().random() % RESTORE_GAP;
        }
        dir.replace(manifest::FILE_NAME, &Manifest { state: facts, sealed, open: None }.encode())
    }
}

/// Puts a segment's messages below `end` in `dir`, if it has any.
fn save(
    segment: &Arc<Segment>,
    end: u64,
    dir: &Arc<Dir>,
    facts: &mut ManifestState,
) -> Result<Option<(SegmentMeta, Duplicate)>> {
    // Asked in this order, a sealed segment's summary is its last.
    let (is_sealed, summary) = (segment.is_sealed(), segment.summary());
    if is_sealed && summary.end <= end {
        let present = segment.check_identity().and_then(|()| segment.check_present());
        let (path, name) = (segment.file.path(), &segment.file.name);
        match present.and_then(|_| dir.duplicate(&path, summary.len, name)) {
            // A writer in another process heeds no pin, but this one may still hold the bytes.
            Err(_) if segment.dir().env.read_only => dir.remove(name)?,
            how => return Ok(Some((segment.meta(summary), how?))),
        }
    }
    let copy = copy_range(&IntactRange::below(segment, end), dir, facts)?;
    Ok(copy.map(|listed| (listed, Duplicate::Copied)))
}

/// Copies the messages of `range` to a new, synced segment of the queue in `dir`, unless it has none.
/// It takes the next rewrite number from `facts`.
pub(super) fn copy_range(
    range: &IntactRange,
    dir: &Arc<Dir>,
    facts: &mut ManifestState,
) -> Result<Option<SegmentMeta>> {
    facts.rewrites += 1;
    let std::ops::Range { start, end } = range.offsets;
    let header = SegmentHeader {
        queue_id: facts.queue_id,
        id: SegmentId { sequence: range.segment.id.sequence, rewrite: facts.rewrites },
        salt: dir.disk().random(),
        base: start,
        generation: facts.generation,
        origin: SegmentOrigin::Recovered { end },
    };
    let mut copy = SegmentBuilder::new(dir, header, Compression::None)?;
    range.add_to(&mut copy)?;
    let copy = (copy.len() > HEADER_LEN).then(|| copy.finish(end)).transpose()?;
    Ok(copy.map(|copy| copy.meta(copy.summary())))
}
