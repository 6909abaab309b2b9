//! Reads all of a queue, and works out what is damaged, what can be kept, and what is lost.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::inventory::{ExpectedSegment, Inventory};
use super::{VerifyReport, catch_damage};
use crate::admin::progress::ProgressMeter;
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::QueueNode;
use crate::format::manifest::{self, Manifest, ManifestState, ReplicaMeta, SegmentMeta};
use crate::format::offset_index;
use crate::format::segment::{HEADER_LEN, SegmentId};
use crate::fs::Dir;
use crate::index::Run;
use crate::journal::{JournalDamage, Replay};
use crate::log::{DirScan, Freshness, scan};
use crate::segment::{DamagedRange, IntactRange, Salvage, UnendedTransactions};

/// Data that survives a repair.
pub(super) enum IntactData {
    /// A whole, synced segment, which stays in place.
    Segment(SegmentMeta),
    /// Batches that are copied to a new segment.
    Range(IntactRange),
}

/// The result of reading the store's journal.
pub(super) struct JournalCheck {
    pub replay: Replay,
    pub damage: Option<JournalDamage>,
}

/// The result of reading every byte of one queue.
#[derive(Default)]
pub(super) struct QueueCheck {
    pub report: VerifyReport,
    /// The names in its directory.
    pub names: Vec<String>,
    pub manifest_lost: bool,
    /// Whether it may depend on a journal that is damaged, and so must be repaired along with that.
    pub needs_journal: bool,
    /// The old manifest state as far as it is known, with each counter above all that files use.
    pub state: ManifestState,
    /// In offset order.
    pub intact: Vec<IntactData>,
    pub lost: Vec<Range<u64>>,
    unended: UnendedTransactions,
    /// The highest end that any file records, and whether the queue cannot have had a higher one.
    pub end: u64,
    pub end_is_proven: bool,
    /// The files that a repair replaces without having all of their contents elsewhere.
    pub to_quarantine: Vec<String>,
    /// No value in those files has waited for erasure since before this time.
    pub unerased_since: u64,
}

/// A set of offsets, as disjoint ranges from start to end.
#[derive(Default)]
struct OffsetRanges(BTreeMap<u64, u64>);

impl OffsetRanges {
    /// The parts of `range` that are not in the set.
    fn gaps_in(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let before = self.0.range(..range.start).next_back();
        let (mut gaps, mut at) = (Vec::new(), range.start);
        let inside = self.0.range(range.start..).take_while(|(start, _)| **start < range.end);
        for (start, end) in before.into_iter().chain(inside) {
            gaps.extend((at < *start).then_some(at..*start));
            at = at.max(*end);
        }
        gaps.extend((at < range.end).then_some(at..range.end));
        gaps
    }

    /// Adds `range`, and returns the parts of it that are new.
    fn add(&mut self, range: &Range<u64>) -> Vec<Range<u64>> {
        let gaps = self.gaps_in(range);
        self.0.extend(gaps.iter().map(|gap| (gap.start, gap.end)));
        gaps
    }

    /// The set in order, with adjacent ranges joined.
    fn into_ranges(self) -> Vec<Range<u64>> {
        let mut ranges = Vec::<Range<u64>>::new();
        for (start, end) in self.0 {
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        ranges
    }
}

/// What a check looks for.
struct CheckPlan {
    segments: Vec<ExpectedSegment>,
    /// Offsets that are lost unless some segment has them.
    required: Vec<Range<u64>>,
}

impl QueueCheck {
    /// Checks the queue `node` in `dir`, and changes nothing.
    pub(super) fn run(
        dir: &Arc<Dir>,
        node: &QueueNode,
        journal: &JournalCheck,
        meter: &mut ProgressMeter<'_>,
    ) -> Result<Self> {
        let scanned =
            catch_damage(scan(dir, node.queue_id, 0, &[], &|_| Ok(journal.replay.clone())))?;
        let inventory = Inventory::read(dir.clone(), node.queue_id, &journal.replay)?;
        let (manifest, mut check) = (inventory.current_manifest(), Self::default());
        let plan = match &scanned {
            Ok(scan) if manifest.is_some() || scan.damage.is_none() => {
                check.plan_from_scan(&inventory, scan)
            }
            Err(error) if is_damage_in(error, &dir.path.join(manifest::FILE_NAME)) => {
                check.plan_from_files(&inventory, None)?
            }
            _ => check.plan_from_files(&inventory, manifest)?,
        };
        let (is_fresh, damage) =
            (Freshness::of(dir, inventory.sync_hint) == Freshness::Proven, &journal.damage);
        check.end_is_proven &= is_fresh || damage.as_ref().is_none_or(|it| !it.has_lost_entries);
        let is_closed = scanned.as_ref().is_ok_and(|scan| scan.unfinished.is_none());
        check.needs_journal = damage.is_some() && !(is_closed && check.end_is_proven);
        check.state = recover_state(&inventory, node);
        let watermarks = &check.state.watermarks;
        check.end = check.end.max(watermarks.log_start);
        check.unerased_since = watermarks.uncompacted_since.unwrap_or(dir.env.time.current());
        check.read_segments(&inventory, plan, meter)?;
        check.names = inventory.names;
        check.check_indexes(dir, meter)?;

        // The reason why the queue does not open comes first, unless its file is reported already.
        let stale = || dir.damaged(manifest::FILE_NAME, None, "it has lost an edit");
        if let Some(error) = scanned.err().or_else(|| check.manifest_lost.then(stale)) {
            let is_same = |known| error.damage().is_some_and(|it| is_damage_in(known, &it.file));
            if !check.report.damage.iter().any(is_same) {
                check.report.damage.insert(0, error);
            }
        }
        Ok(check)
    }

    /// Plans the check of a queue that opens. The scan has already left out any torn tail.
    fn plan_from_scan(&mut self, inventory: &Inventory, scan: &DirScan) -> CheckPlan {
        self.end = scan.manifest.sealed_end;
        self.end_is_proven = scan.unfinished.as_ref().is_none_or(|it| !it.lost);
        let segments = scan.segments.iter().map(|segment| {
            let summary = segment.summary();
            inventory.listed(segment.meta(summary), segment.synced() == Some(summary))
        });
        CheckPlan { segments: segments.collect(), required: Vec::new() }
    }

    /// Plans the check of a queue that does not open. `current` is its manifest, if that is usable.
    fn plan_from_files(
        &mut self,
        inventory: &Inventory,
        current: Option<&Manifest>,
    ) -> Result<CheckPlan> {
        let Inventory { dir, manifest, sync_hint, files, .. } = inventory;
        let listed = manifest.iter().flat_map(|old| old.sealed.iter().chain(&old.open));
        let mut required: Vec<_> = listed.map(|meta| meta.base..meta.summary.end).collect();
        let ends = required.iter().map(|range| range.end).chain(sync_hint.map(|hint| hint.end));
        self.end = ends.fold(manifest.as_ref().map_or(0, |old| old.state.sealed_end), u64::max);
        self.end_is_proven = Freshness::of(dir, *sync_hint) == Freshness::Proven;
        let Some(Manifest { state, sealed, open }) = current else {
            self.manifest_lost = true;
            self.to_quarantine.push(manifest::FILE_NAME.into());
            let segments = inventory.unlisted(|_| true)?;
            if segments.is_empty() && !self.end_is_proven {
                required.push(self.end..u64::MAX);
            }
            return Ok(CheckPlan { segments, required });
        };
        let tail =
            inventory.unlisted(|id| id.rewrite == 0 && id.sequence >= state.open_sequence)?;
        let was_closed = matches!((&tail[..], open), ([only], Some(open))
            if only.id == open.id && files[&only.file].len == open.summary.len);
        self.end_is_proven |= was_closed && !state.dirty;
        let sealed = sealed.iter().map(|meta| inventory.listed(*meta, true));
        // Appends leave no gap, so every offset above the sealed segments must be there.
        let required = Vec::from_iter(Some(state.sealed_end..u64::MAX));
        Ok(CheckPlan { segments: sealed.chain(tail).collect(), required })
    }

    /// Takes each offset from the first segment in the plan that has it intact.
    fn read_segments(
        &mut self,
        inventory: &Inventory,
        plan: CheckPlan,
        meter: &mut ProgressMeter<'_>,
    ) -> Result<()> {
        let (mut covered, mut holes) = (OffsetRanges::default(), Vec::new());
        let mut fully_kept = HashSet::new();
        for expected in &plan.segments {
            let ExpectedSegment { id, file, salt, base, size, .. } = *expected;
            let file_len = inventory.files.get(&file).map_or(0, |file| file.len);
            let reach = &mut |at| meter.reach(at).map(drop);
            let salvage = Salvage::scan(&inventory.open(expected), file_len, size, reach);
            meter.finish_segment(file_len)?;
            let salvage = match salvage {
                // The process that writes the store has replaced it, so it needs no check.
                Err(error) if error.kind() == ErrorKind::Stale => continue,
                salvage => salvage?,
            };
            let file_damage = file_damage(inventory, expected, &salvage);
            let is_undamaged = file_damage.is_none() && salvage.damaged.is_empty();
            self.report.damage.extend(file_damage);
            self.count(expected, &salvage);
            let (summary, mut parts) = (salvage.summary, Vec::new());
            for range in &salvage.intact {
                let part = |offsets| IntactRange { offsets, ..range.clone() };
                parts.extend(covered.add(&range.offsets).into_iter().map(part));
            }
            let is_whole = matches!((&parts[..], &salvage.intact[..]), ([part], [all])
                if part.offsets == all.offsets && all.bytes.end == summary.len);
            // Preallocated space is released only after a sync.
            let is_synced = expected.synced || (id.rewrite == 0 && file_len == summary.len);
            if is_undamaged && (is_whole || summary.len == HEADER_LEN) {
                fully_kept.insert(file);
            }
            if is_undamaged && is_whole && is_synced {
                self.intact.push(IntactData::Segment(SegmentMeta { id, salt, base, summary }));
            } else {
                self.intact.extend(parts.into_iter().map(IntactData::Range));
            }
            self.unended.merge(salvage.transactions);
            holes.extend(salvage.damaged.into_iter().map(|hole| (file, hole)));
        }
        self.intact.sort_by_key(|data| match data {
            IntactData::Segment(meta) => meta.base,
            IntactData::Range(range) => range.offsets.start,
        });
        let others = inventory.files.keys().filter(|id| !fully_kept.contains(id));
        self.to_quarantine.extend(others.map(|id| id.file_name()));

        // Each hole is damage, but its offsets are lost only where no other segment has them.
        let limit = if self.end_is_proven { self.end } else { u64::MAX };
        let (mut required, mut lost) = (plan.required, OffsetRanges::default());
        for (id, DamagedRange { file_pos, offsets }) in holes {
            let why = match inventory.files.get(&id) {
                None => "the file is missing".into(),
                Some(file) if file.len <= file_pos => format!("the file ends at byte {}", file.len),
                Some(_) => format!("no sound batch at byte {file_pos}"),
            };
            let offsets = offsets.start..offsets.end.min(limit).max(offsets.start);
            required.push(offsets.clone());
            self.report.damage.push(inventory.dir.damaged(&id.file_name(), Some(offsets), why));
        }
        for Range { start, end } in required {
            let range = start.max(self.state.watermarks.log_start)..end.min(limit);
            covered.gaps_in(&range).iter().for_each(|gap| _ = lost.add(gap));
        }
        self.lost = lost.into_ranges();
        Ok(())
    }

    /// The offsets of each transaction whose marker may be lost, unless the manifest has its outcome.
    pub(super) fn in_doubt(&self) -> Vec<Range<u64>> {
        let (history, lost_end) = (&self.state.history, self.lost.last().map_or(0, |it| it.end));
        let in_doubt = self.unended.iter().filter(|(id, offsets)| {
            lost_end > offsets.end.max(history.end)
                && (offsets.end > history.end || history.transactions.open.contains_key(id))
        });
        let mut all: Vec<_> = in_doubt.map(|(_, offsets)| offsets.clone()).collect();
        all.sort_by_key(|offsets| offsets.start);
        all
    }

    fn count(&mut self, expected: &ExpectedSegment, Salvage { summary, max_end, .. }: &Salvage) {
        self.report.segments += 1;
        self.report.bytes += summary.len;
        self.report.messages += summary.messages;
        self.end = self.end.max(*max_end).max(expected.size.end.unwrap_or(0));
        let known = expected.summary.unwrap_or(*summary);
        if known.messages != 0 && known.end > self.state.watermarks.fully_compacted_to {
            self.unerased_since = self.unerased_since.min(known.first_time);
        }
    }

    fn check_indexes(&mut self, dir: &Arc<Dir>, meter: &mut ProgressMeter<'_>) -> Result<()> {
        for name in &self.names {
            let is_unusable = if Run::is_file_name(name) {
                meter.report()?;
                Run::open(dir, self.state.queue_id, name).is_none_or(|run| run.verify().is_err())
            } else {
                SegmentId::parse(name, ".idx").is_some()
                    && dir.read(name)?.is_some_and(|bytes| !offset_index::is_intact(&bytes))
            };
            self.report.rebuildable.extend(is_unusable.then(|| dir.path.join(name)));
        }
        Ok(())
    }
}

/// The manifest's state, or a new one if it is gone, with each counter above all that files use.
fn recover_state(inventory: &Inventory, node: &QueueNode) -> ManifestState {
    let Inventory { manifest, sync_hint, files, .. } = inventory;
    let mut state = manifest.as_ref().map(|old| old.state.clone()).unwrap_or_default();
    if manifest.is_none() {
        let high_watermark = sync_hint.map_or(0, |hint| hint.high_watermark);
        let replica = ReplicaMeta { high_watermark, ..ReplicaMeta::default() };
        state.replica = (high_watermark != 0).then_some(replica);
        (state.queue_id, state.watermarks.log_start) = (node.queue_id, node.first_offset);
    }
    let last = files.keys().map(|id| id.sequence).fold(state.open_sequence, u64::max);
    state.open_sequence = inventory.next_sequence.max(last + 1);
    state.rewrites = files.keys().map(|id| id.rewrite).fold(state.rewrites, u64::max);
    ManifestState { generation: inventory.generation(), ..state }
}

/// Damage to a segment's file as a whole. Holes in its batches are reported separately.
fn file_damage(inventory: &Inventory, expected: &ExpectedSegment, read: &Salvage) -> Option<Error> {
    let ExpectedSegment { id, file, salt, base, size, summary, .. } = *expected;
    let why = match summary {
        _ if file != id => "it does not hold its own segment",
        _ if !read.damaged.is_empty() => return None,
        _ if !inventory.files.contains_key(&id) => "the file is missing",
        _ if !inventory.holds(file, id, salt) => "its header is damaged",
        Some(listed) if listed != read.summary => "it does not hold what the manifest says",
        _ => return None,
    };
    let offsets = base..size.end.unwrap_or(read.max_end);
    Some(inventory.dir.damaged(&id.file_name(), Some(offsets), why))
}

fn is_damage_in(error: &Error, file: &Path) -> bool {
    error.damage().is_some_and(|damage| damage.file == file)
}
