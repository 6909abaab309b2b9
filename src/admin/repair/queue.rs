//! Checks every byte of a queue, and makes a damaged one whole out of what can be read.
//!
//! Both work on the files alone, so the queue need not open. A repair is one more commit: damaged
//! files get second names, what they still hold is copied, and a new manifest lists the copies.
//! If it is cut short, the queue is either repaired or as damaged as it was.

use std::ops::Range;
use std::path::PathBuf;

use super::verify::{Examination, Kept};
use crate::config::Compression;
use crate::disk::Access;
use crate::error::{ErrorKind, IoContext, Result};
use crate::format::manifest::{self, DataLoss, Manifest, ManifestState, SegmentMeta, Watermarks};
use crate::format::segment::SegmentId;
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentOrigin};
use crate::format::sync_hint::SyncHint;
use crate::fs::Dir;
use crate::fs::quarantine;
use crate::index::Run;
use crate::log::{LOSS_WINDOW, SyncHintFile};
use crate::segment::{IntactRange, SegmentBuilder};
use std::sync::Arc;

/// What a repair did to one queue, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueRepair {
    /// The name of its topic.
    pub topic: String,
    /// Its number.
    pub queue: u32,
    /// The offsets whose messages are gone. They read as a gap from now on. An end of `u64::MAX`
    /// means that it is not known how far they went.
    pub lost: Vec<Range<u64>>,
    /// Whether its manifest was rebuilt from its segments. A segment that went missing along with
    /// the manifest then looks like a gap that compaction left, so `lost` may be incomplete.
    pub manifest_rebuilt: bool,
    /// Whether a key may show an older value, or a deleted key be back. If so, every earlier
    /// position in the queue is told to rebuild.
    pub older_values_may_show: bool,
    /// The offsets that it skips because nothing proves where it ended, so that none is used twice.
    pub skipped: Option<Range<u64>>,
    /// Its end after the repair.
    pub end: u64,
    /// The new names of the files that were set aside. The engine never removes them.
    pub set_aside: Vec<PathBuf>,
}

/// What a queue's relatives mean for its repair.
#[derive(Clone, Copy)]
pub(crate) struct Relatives {
    /// It will never take another append.
    pub has_children: bool,
    /// An ancestor's manifest is being rebuilt, which can bring back values that were removed.
    pub ancestor_in_doubt: bool,
}

impl Examination {
    /// Repairs the queue if it needs that. In a store that is only read, it changes nothing.
    pub(crate) fn repair(&self, relatives: Relatives) -> Result<Option<QueueRepair>> {
        if self.damage.is_empty() && !relatives.ancestor_in_doubt {
            // It may look sound through an earlier repair that did not get as far as its sync.
            return if self.dir.env.read_only { Ok(None) } else { self.dir.sync().map(|()| None) };
        }
        let in_doubt = self.manifest_lost || relatives.ancestor_in_doubt;
        let older_values_may_show = in_doubt || !self.lost.is_empty();
        // A replica's offsets are its leader's to give.
        let appends = !relatives.has_children && self.facts.replica.is_none();
        let skipped = (appends && !self.end_is_sure).then(|| self.end..self.end + LOSS_WINDOW);
        let end = skipped.as_ref().map_or(self.end, |skipped| skipped.end);

        let mut facts = ManifestState { sealed_end: end, dirty: false, ..self.facts.clone() };
        if in_doubt {
            let start = facts.watermarks.log_start;
            facts.watermarks = Watermarks {
                log_start: start,
                deletes_applied_to: start,
                fully_compacted_to: start,
                ..Watermarks::default()
            };
        }
        // A reader before a hole would miss its deletes, and one after it has values that are gone.
        if older_values_may_show || !self.end_is_sure {
            start_epoch(&self.dir, &mut facts, if older_values_may_show { 0 } else { self.end });
        }
        let set_aside = quarantine(&self.dir, &self.doubtful, self.unerased_since)?;
        if !self.dir.env.read_only {
            self.commit(facts)?;
            tracing::warn!(queue = self.dir.owner, lost = ?self.lost, ?skipped, "repaired a queue");
        }
        Ok(Some(QueueRepair {
            topic: self.dir.topic.clone().unwrap_or_default(),
            queue: self.number,
            lost: self.lost.clone(),
            manifest_rebuilt: self.manifest_lost,
            older_values_may_show,
            skipped,
            end,
            set_aside,
        }))
    }

    /// Puts all that is kept on disk, and returns the segments for the manifest.
    fn make_durable(&self, facts: &mut ManifestState) -> Result<Vec<SegmentMeta>> {
        let mut sealed = Vec::new();
        for kept in &self.kept {
            match kept {
                Kept::Copied(stretch) => sealed.extend(copy_range(stretch, &self.dir, facts)?),
                Kept::InPlace(listed) => {
                    // Without the manifest, nothing says that a rewrite got as far as its sync.
                    if self.manifest_lost {
                        let path = self.dir.path.join(listed.id.file_name());
                        let file = self.dir.disk().open(&path, Access::Write);
                        file.and_then(|file| file.sync()).io_context("sync", &path)?;
                    }
                    sealed.push(*listed);
                }
            }
        }
        Ok(sealed)
    }

    fn commit(&self, mut facts: ManifestState) -> Result<()> {
        let dir = &self.dir;
        if dir.is_gone() {
            dir.disk().create_dir(&dir.path).io_context("create", &dir.path)?;
        }
        let sealed = self.make_durable(&mut facts)?;
        // An index could point into a hole, or hide an older value that is now a key's latest.
        let derived = |name: &&String| Run::is_file_name(name) || name.ends_with(".idx");
        self.names.iter().filter(derived).try_for_each(|name| dir.remove(name))?;
        dir.sync()?;

        (facts.generation, facts.time) =
            (facts.generation + 1, facts.time.max(dir.env.time.current()));
        let manifest = Manifest { state: facts, sealed, open: None };
        let bytes = manifest.encode();
        Manifest::decode(&bytes).map_err(|fault| {
            dir.error(ErrorKind::Damaged, format_args!("it cannot be repaired: {fault}"))
        })?;
        dir.replace(manifest::FILE_NAME, &bytes)?;

        let Manifest { state: facts, sealed, .. } = manifest;
        let (queue, generation) = (facts.queue_id, facts.generation);
        let high_watermark = facts.replica.map_or(0, |replica| replica.high_watermark);
        let end = facts.sealed_end;
        let marks =
            SyncHint { queue_id: queue, generation, end, high_watermark, ..SyncHint::default() };
        SyncHintFile::new(dir).overwrite(marks, end)?;
        let listed: std::collections::HashSet<_> = sealed.iter().map(|listed| listed.id).collect();
        let replaced =
            |name: &&String| SegmentId::parse(name, ".seg").is_some_and(|id| !listed.contains(&id));
        self.names.iter().filter(replaced).try_for_each(|name| dir.remove(name))
    }
}

/// Ends every position past `from`. Another copy of the queue, or a manifest that was lost, may
/// have gone on to epochs that `facts` does not know, so the new one is far off and random.
pub(crate) fn start_epoch(dir: &Dir, facts: &mut ManifestState, from: u64) {
    let epoch = DataLoss::current_epoch(&facts.losses) + 1 + (dir.disk().random() >> 24);
    facts.losses.push(DataLoss { epoch, from });
}

/// Copies the messages of `range` to a new, synced segment of the queue in `dir`, unless it has none.
/// It takes the next rewrite number from `facts`.
pub(crate) fn copy_range(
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
