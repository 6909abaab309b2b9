//! Rebuilds a damaged queue from the data that its check found intact.
//!
//! A repair is one more manifest commit: damaged files are quarantined, their intact batches are
//! copied, and a new manifest lists the copies. Interrupted, it has done all or nothing.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::verify::{IntactData, QueueCheck};
use crate::config::Compression;
use crate::disk::Access;
use crate::error::{ErrorKind, IoContext, Result};
use crate::format::catalog::QueueNode;
use crate::format::manifest::{self, DataLoss, Manifest, ManifestState, SegmentMeta, Watermarks};
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentOrigin};
use crate::format::sync_hint::SyncHint;
use crate::fs::{Dir, quarantine};
use crate::index::Run;
use crate::log::{LOSS_WINDOW, SyncHintFile};
use crate::segment::{IntactRange, SegmentBuilder};

/// What a repair did to one queue, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueRepair {
    /// The name of the queue's topic.
    pub topic: String,
    /// The queue's number.
    pub queue: u32,
    /// The offsets whose messages are gone. They read as a gap from now on. An end of `u64::MAX`
    /// means that it is not known how far they went.
    pub lost: Vec<Range<u64>>,
    /// For each transaction whose marker may be among those, the offsets from its first message to
    /// its last. Unless the store still has its record, it is aborted in this queue, even if it had
    /// committed. Until compaction, [`Isolation::Uncommitted`](crate::Isolation) reads its messages.
    pub in_doubt: Vec<Range<u64>>,
    /// Whether its manifest was rebuilt from its segments. A segment that went missing along with
    /// the manifest then looks like a gap that compaction left, so `lost` may be incomplete.
    pub manifest_rebuilt: bool,
    /// Whether a key may show an older value, or a deleted key be back. If so, a read from any
    /// earlier position fails with [`ErrorKind::PositionLost`].
    pub older_values_may_show: bool,
    /// The offsets that it skips because nothing proves where it ended, so that none is used twice.
    pub skipped: Option<Range<u64>>,
    /// Its end offset after the repair.
    pub end: u64,
    /// The new names of the files that were set aside. The engine never removes them.
    #[doc(alias = "quarantined")]
    pub set_aside: Vec<PathBuf>,
}

/// A queue that was checked, and what its lineage means for its repair.
pub(super) struct QueueRepairer {
    pub dir: Arc<Dir>,
    pub check: QueueCheck,
    /// If so, it will never take another append.
    pub has_children: bool,
    /// Rebuilding an ancestor's manifest can bring back values that were removed.
    pub ancestor_manifest_lost: bool,
}

impl QueueRepairer {
    /// Repairs the queue if it needs that. In a dry run it only reports.
    pub(super) fn repair(&self, node: &QueueNode) -> Result<Option<QueueRepair>> {
        let Self { dir, check, .. } = self;
        if check.report.is_sound() && !check.needs_journal && !self.ancestor_manifest_lost {
            // It may look intact because of an earlier repair that stopped before its sync.
            return if dir.env.read_only { Ok(None) } else { dir.sync().map(|()| None) };
        }
        let watermarks_lost = check.manifest_lost || self.ancestor_manifest_lost;
        let older_values_may_show = watermarks_lost || !check.lost.is_empty();
        // Only the leader assigns a replica's offsets.
        let may_skip = !self.has_children && check.state.replica.is_none();
        let skipped =
            (may_skip && !check.end_is_proven).then(|| check.end..check.end + LOSS_WINDOW);
        let end = skipped.as_ref().map_or(check.end, |skipped| skipped.end);

        let mut state = ManifestState { sealed_end: end, dirty: false, ..check.state.clone() };
        if watermarks_lost {
            let log_start = state.watermarks.log_start;
            state.watermarks = Watermarks { log_start, ..Watermarks::default() };
            state.watermarks.deletes_applied_to = log_start;
            state.watermarks.fully_compacted_to = log_start;
        }
        check.lost.iter().for_each(|lost| state.history.transactions.hidden.purge(lost.clone(), 0));
        state.removals = state.removals.filter(|_| !older_values_may_show);
        // A reader before a hole would miss its deletes, and one after it has values that are gone.
        if older_values_may_show || !check.end_is_proven {
            start_loss_epoch(dir, &mut state, if older_values_may_show { 0 } else { check.end });
        }
        let set_aside = quarantine(dir, &check.to_quarantine, check.unerased_since)?;
        if !dir.env.read_only {
            self.commit(state)?;
            tracing::warn!(queue = dir.owner, lost = ?check.lost, ?skipped, "repaired a queue");
        }
        Ok(Some(QueueRepair {
            topic: dir.topic.clone().unwrap_or_default(),
            queue: node.number,
            lost: check.lost.clone(),
            in_doubt: check.in_doubt(),
            manifest_rebuilt: check.manifest_lost,
            older_values_may_show,
            skipped,
            end,
            set_aside,
        }))
    }

    /// Makes all intact data durable, and returns the segments for the manifest.
    fn sync_intact_data(&self, state: &mut ManifestState) -> Result<Vec<SegmentMeta>> {
        let mut sealed = Vec::new();
        for data in &self.check.intact {
            match data {
                IntactData::Range(range) => {
                    sealed.extend(copy_range(range, &self.dir, state, &mut |_| Ok(()))?)
                }
                IntactData::Segment(meta) => {
                    // Without the manifest, nothing proves that a rewrite was synced.
                    if self.check.manifest_lost {
                        let path = self.dir.path.join(meta.id.file_name());
                        let file = self.dir.disk().open(&path, Access::Write);
                        file.and_then(|file| file.sync()).io_context("sync", &path)?;
                    }
                    sealed.push(*meta);
                }
            }
        }
        Ok(sealed)
    }

    fn commit(&self, mut state: ManifestState) -> Result<()> {
        let (dir, names) = (&self.dir, &self.check.names);
        if dir.is_gone() {
            dir.create_dir()?;
        }
        let sealed = self.sync_intact_data(&mut state)?;
        // An index could point into a hole, or hide an older value that is now a key's latest.
        let is_index = |name: &&String| Run::is_file_name(name) || name.ends_with(".idx");
        names.iter().filter(is_index).try_for_each(|name| dir.remove(name))?;
        dir.sync()?;

        state.generation += 1;
        state.time = state.time.max(dir.env.time.current());
        let ManifestState { queue_id, generation, sealed_end: end, .. } = state;
        let high_watermark = state.replica.map_or(0, |replica| replica.high_watermark);
        let listed: HashSet<_> = sealed.iter().map(|meta| meta.id).collect();
        let bytes = Manifest { state, sealed, open: None }.encode();
        Manifest::decode(&bytes).map_err(|cause| {
            dir.error(ErrorKind::Damaged, format_args!("it cannot be repaired: {cause}"))
        })?;
        dir.replace(manifest::FILE_NAME, &bytes)?;

        let hint = SyncHint { queue_id, generation, end, high_watermark, ..SyncHint::default() };
        SyncHintFile::new(dir).overwrite(hint, end)?;
        let is_replaced =
            |name: &&String| SegmentId::parse(name, ".seg").is_some_and(|id| !listed.contains(&id));
        names.iter().filter(is_replaced).try_for_each(|name| dir.remove(name))
    }
}

/// Invalidates every position past `from`. Another copy of the queue, or a lost manifest, may have
/// used epochs that `state` does not know, so the new epoch is far ahead and random.
pub(crate) fn start_loss_epoch(dir: &Dir, state: &mut ManifestState, from: u64) {
    let epoch = DataLoss::current_epoch(&state.losses) + 1 + (dir.disk().random() >> 24);
    state.losses.push(DataLoss { epoch, from });
}

/// Copies the messages of `range`, if it has any, to a new, synced segment in `dir`. That takes the
/// next rewrite number from `state`. `reach` is as for [`IntactRange::add_to`].
pub(crate) fn copy_range(
    range: &IntactRange,
    dir: &Arc<Dir>,
    state: &mut ManifestState,
    reach: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<Option<SegmentMeta>> {
    state.rewrites += 1;
    let ManifestState { queue_id, generation, rewrites: rewrite, .. } = *state;
    let Range { start: base, end } = range.offsets;
    let id = SegmentId { sequence: range.segment.id.sequence, rewrite };
    let (salt, origin) = (dir.disk().random(), SegmentOrigin::Recovered { end });
    let header = SegmentHeader { queue_id, id, salt, base, generation, origin };
    let mut copy = SegmentBuilder::new(dir, header, Compression::None)?;
    range.add_to(&mut copy, reach)?;
    let copy = (copy.len() > HEADER_LEN).then(|| copy.finish(end)).transpose()?;
    Ok(copy.map(|copy| copy.meta(copy.summary())))
}
