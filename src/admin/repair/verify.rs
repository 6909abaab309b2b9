//! Reads all of a queue, and works out what is damaged, what can be kept, and what is lost.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::inventory::{Claim, Evidence};
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::QueueNode;
use crate::format::manifest::{
    self, Manifest, ManifestState, ReplicaMeta, SegmentMeta, Watermarks,
};
use crate::format::offset_index;
use crate::format::segment::{HEADER_LEN, SegmentId};
use crate::fs::Dir;
use crate::index::{Run, RunTarget};
use crate::log::{DirScan, Freshness, scan};
use crate::segment::{DamagedRange, IntactRange, Salvage};

pub(super) enum Kept {
    InPlace(SegmentMeta),
    Copied(IntactRange),
}

pub(crate) struct Examination {
    pub(super) dir: Arc<Dir>,
    pub(super) number: u32,
    pub(super) names: Vec<String>,
    pub damage: Vec<Error>,
    /// The index files that are of no use.
    pub bad_indexes: Vec<PathBuf>,
    /// What could be read.
    pub segments: u64,
    pub messages: u64,
    pub bytes: u64,
    pub manifest_lost: bool,
    /// The old facts as far as they are known, with every count above all that the files show.
    pub(super) facts: ManifestState,
    /// In offset order.
    pub(super) kept: Vec<Kept>,
    pub(super) lost: Vec<Range<u64>>,
    /// The greatest end that anything speaks of, and whether the queue can have had no greater.
    pub(super) end: u64,
    pub(super) end_is_sure: bool,
    /// The files that a repair gives up without having all of their contents elsewhere.
    pub(super) doubtful: Vec<String>,
    /// No value in them was replaced, and not erased, before this time.
    pub(super) unerased_since: u64,
}

/// A set of offsets.
#[derive(Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    /// The parts of `range` that are not in the set.
    fn outside(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let before = self.0.range(..range.start).next_back();
        let (mut parts, mut at) = (Vec::new(), range.start);
        let inside = self.0.range(range.start..).take_while(|(start, _)| **start < range.end);
        for (start, end) in before.into_iter().chain(inside) {
            parts.extend((at < *start).then_some(at..*start));
            at = at.max(*end);
        }
        parts.extend((at < range.end).then_some(at..range.end));
        parts
    }

    /// Adds `range`, and returns the parts of it that are new.
    fn add(&mut self, range: &Range<u64>) -> Vec<Range<u64>> {
        let parts = self.outside(range);
        self.0.extend(parts.iter().map(|part| (part.start, part.end)));
        parts
    }

    fn joined(self) -> Vec<Range<u64>> {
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

/// The segments to read, and what is known without reading them.
struct Plan {
    claims: Vec<Claim>,
    /// Offsets that are lost unless some segment has them.
    expected: Vec<Range<u64>>,
    manifest_lost: bool,
    end: u64,
    end_is_sure: bool,
}

impl Plan {
    /// For a queue that opens. Its torn tail, if it has one, is already left out.
    fn from_inspection(found: &DirScan, evidence: &Evidence) -> Self {
        let claims = found.segments.iter().map(|segment| {
            let summary = segment.summary();
            evidence.listed(segment.meta(summary), segment.synced() == Some(summary))
        });
        let end_is_sure = found.unfinished.as_ref().is_none_or(|it| !it.lost);
        let (claims, end) = (claims.collect(), found.manifest.sealed_end);
        Self { claims, expected: Vec::new(), manifest_lost: false, end, end_is_sure }
    }

    fn from_evidence(evidence: &Evidence, manifest: Option<&Manifest>) -> Result<Self> {
        let old = evidence.manifest.iter();
        let listed = || old.clone().flat_map(|old| old.sealed.iter().chain(&old.open));
        let ends = listed().map(|listed| listed.summary.end);
        let ends = ends.chain(old.clone().map(|old| old.state.sealed_end));
        let end = ends.chain(evidence.marks.map(|marks| marks.end)).fold(0, u64::max);
        let end_is_sure = Freshness::of(&evidence.dir, evidence.marks) == Freshness::Proven;
        let Some(Manifest { state: facts, sealed, open }) = manifest else {
            let claims = evidence.unlisted(|_| true)?;
            let mut expected: Vec<_> = listed().map(|old| old.base..old.summary.end).collect();
            expected.extend((claims.is_empty() && !end_is_sure).then_some(end..u64::MAX));
            return Ok(Self { claims, expected, manifest_lost: true, end, end_is_sure });
        };
        let tail = evidence.unlisted(|id| id.rewrite == 0 && id.sequence >= facts.open_sequence)?;
        let was_closed = matches!((&tail[..], open), ([only], Some(open))
            if only.id == open.id && evidence.files[&only.file].len == open.summary.len);
        let end_is_sure = end_is_sure || (was_closed && !facts.dirty);
        let claims =
            sealed.iter().map(|listed| evidence.listed(*listed, true)).chain(tail).collect();
        // Appends leave no gap.
        let expected = Vec::from_iter(Some(facts.sealed_end..u64::MAX));
        Ok(Self { claims, expected, manifest_lost: false, end, end_is_sure })
    }
}

impl Examination {
    /// Examines the queue `node` in `dir`, and changes nothing.
    pub(crate) fn of(dir: Dir, node: &QueueNode) -> Result<Self> {
        let dir = Arc::new(dir);
        let inspected = match scan(&dir, node.queue_id, 0, &[]) {
            Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
            inspected => inspected,
        };
        let evidence = Evidence::gather(dir.clone(), node.queue_id)?;
        let manifest_path = dir.path.join(manifest::FILE_NAME);
        let plan = match (&inspected, evidence.current_manifest()) {
            (Ok(found), Some(_)) => Plan::from_inspection(found, &evidence),
            (Ok(found), None) if found.damage.is_none() => Plan::from_inspection(found, &evidence),
            (Err(error), _) if blames(error, &manifest_path) => {
                Plan::from_evidence(&evidence, None)?
            }
            (_, manifest) => Plan::from_evidence(&evidence, manifest)?,
        };
        let mut examination = Self::begin(&evidence, node, &plan);
        examination.read(&evidence, plan)?;
        examination.check_indexes()?;

        let stale = || dir.damaged(manifest::FILE_NAME, None, "it has lost an edit");
        let refusal = inspected.err().or_else(|| examination.manifest_lost.then(stale));
        let is_news = |refusal: &Error| {
            let file = refusal.damage().map(|damage| &damage.file);
            !examination.damage.iter().any(|known| file.is_some_and(|file| blames(known, file)))
        };
        let refusal = refusal.filter(is_news);
        examination.damage.splice(..0, refusal);
        Ok(examination)
    }

    fn begin(evidence: &Evidence, node: &QueueNode, plan: &Plan) -> Self {
        let first = node.first_offset;
        let mut facts =
            evidence.manifest.as_ref().map(|old| old.state.clone()).unwrap_or_else(|| {
                let high_watermark = evidence.marks.map_or(0, |marks| marks.high_watermark);
                let replica = ReplicaMeta { high_watermark, ..ReplicaMeta::default() };
                ManifestState {
                    queue_id: node.queue_id,
                    watermarks: Watermarks { log_start: first, ..Watermarks::default() },
                    replica: (high_watermark != 0).then_some(replica),
                    ..ManifestState::default()
                }
            });
        let marked = evidence.marks.and_then(|marks| marks.synced).map(|(sequence, _)| sequence);
        let sequences = evidence.files.keys().map(|id| id.sequence).chain(marked);
        facts.open_sequence = sequences.fold(facts.open_sequence, u64::max) + 1;
        facts.rewrites = evidence.files.keys().map(|id| id.rewrite).fold(facts.rewrites, u64::max);
        facts.generation = evidence.generation();
        Self {
            dir: evidence.dir.clone(),
            number: node.number,
            names: evidence.names.clone(),
            damage: Vec::new(),
            bad_indexes: Vec::new(),
            segments: 0,
            messages: 0,
            bytes: 0,
            manifest_lost: plan.manifest_lost,
            kept: Vec::new(),
            lost: Vec::new(),
            end: plan.end.max(facts.watermarks.log_start),
            end_is_sure: plan.end_is_sure,
            doubtful: Vec::from_iter(plan.manifest_lost.then(|| manifest::FILE_NAME.into())),
            unerased_since: facts
                .watermarks
                .uncompacted_since
                .unwrap_or(evidence.dir.env.time.current()),
            facts,
        }
    }

    /// Gives each offset to the first segment that can answer for it.
    fn read(&mut self, evidence: &Evidence, plan: Plan) -> Result<()> {
        let (mut covered, mut holes, mut safe) = (Ranges::default(), Vec::new(), HashSet::new());
        for claim in &plan.claims {
            let file_len = evidence.files.get(&claim.file).map_or(0, |file| file.len);
            let salvage = match Salvage::scan(&claim.segment(evidence), file_len, claim.bounds) {
                // The process that writes the store has replaced it, so it needs no check.
                Err(error) if error.kind() == ErrorKind::Stale => continue,
                salvage => salvage?,
            };
            let intact = self.judge(evidence, claim, &salvage);
            self.count(claim, &salvage);
            let mut parts = Vec::new();
            for stretch in &salvage.intact {
                let part = |offsets| IntactRange { offsets, ..stretch.clone() };
                parts.extend(covered.add(&stretch.offsets).into_iter().map(part));
            }
            let Salvage { summary, intact: stretches, .. } = &salvage;
            let whole = matches!((&parts[..], &stretches[..]), ([part], [all])
                if part.offsets == all.offsets && all.bytes.end == summary.len);
            // Reserved space is given back only after a sync.
            let synced = claim.synced || (claim.id.rewrite == 0 && file_len == summary.len);
            if intact && (whole || summary.len == HEADER_LEN) {
                safe.insert(claim.file);
            }
            if intact && whole && synced {
                let Claim { id, salt, base, .. } = *claim;
                self.kept.push(Kept::InPlace(SegmentMeta { id, salt, base, summary: *summary }));
            } else {
                self.kept.extend(parts.into_iter().map(Kept::Copied));
            }
            holes.extend(salvage.damaged.into_iter().map(|hole| (claim.file, hole)));
        }
        self.kept.sort_by_key(|kept| match kept {
            Kept::InPlace(listed) => listed.base,
            Kept::Copied(stretch) => stretch.offsets.start,
        });
        let doubtful = evidence.files.keys().filter(|id| !safe.contains(id));
        self.doubtful.extend(doubtful.map(|id| id.file_name()));
        self.weigh(evidence, &holes, plan.expected, &covered);
        Ok(())
    }

    /// Notes any damage to a segment besides its holes, and says whether there is none at all.
    fn judge(&mut self, evidence: &Evidence, claim: &Claim, salvage: &Salvage) -> bool {
        let why = match evidence.files.get(&claim.id) {
            _ if claim.file != claim.id => "it does not hold its own segment",
            _ if !salvage.damaged.is_empty() => return false,
            None => "the file is missing",
            Some(_) if !evidence.holds(claim.file, claim.id, claim.salt) => "its header is damaged",
            Some(_) if claim.summary.is_some_and(|listed| listed != salvage.summary) => {
                "it does not hold what the manifest says"
            }
            Some(_) => return true,
        };
        let offsets = claim.base..claim.bounds.end.unwrap_or(salvage.max_end);
        self.damage.push(self.dir.damaged(&claim.id.file_name(), Some(offsets), why));
        false
    }

    fn count(&mut self, claim: &Claim, Salvage { summary, max_end: reach, .. }: &Salvage) {
        (self.segments, self.bytes) = (self.segments + 1, self.bytes + summary.len);
        self.messages += summary.messages;
        self.end = self.end.max(*reach).max(claim.bounds.end.unwrap_or(0));
        let known = claim.summary.unwrap_or(*summary);
        if known.messages != 0 && known.end > self.facts.watermarks.fully_compacted_to {
            self.unerased_since = self.unerased_since.min(known.first_time);
        }
    }

    /// Notes each hole as damage, and as lost where no other segment fills it.
    fn weigh(
        &mut self,
        evidence: &Evidence,
        holes: &[(SegmentId, DamagedRange)],
        mut missing: Vec<Range<u64>>,
        covered: &Ranges,
    ) {
        let limit = if self.end_is_sure { self.end } else { u64::MAX };
        for (id, DamagedRange { file_pos: at, offsets }) in holes {
            let why = match evidence.files.get(id) {
                None => "the file is missing".into(),
                Some(file) if file.len <= *at => format!("the file ends at byte {}", file.len),
                Some(_) => format!("no sound batch at byte {at}"),
            };
            let offsets = offsets.start..offsets.end.min(limit).max(offsets.start);
            self.damage.push(self.dir.damaged(&id.file_name(), Some(offsets.clone()), why));
            missing.push(offsets);
        }
        let mut lost = Ranges::default();
        for Range { start, end } in missing {
            let range = start.max(self.facts.watermarks.log_start)..end.min(limit);
            covered.outside(&range).iter().for_each(|part| _ = lost.add(part));
        }
        self.lost = lost.joined();
    }

    fn check_indexes(&mut self) -> Result<()> {
        let target =
            RunTarget { dir: &self.dir, queue_id: self.facts.queue_id, rewrites: u64::MAX };
        for name in &self.names {
            let usable = if Run::is_file_name(name) {
                Run::open(target, name).is_some_and(|run| run.verify().is_ok())
            } else if SegmentId::parse(name, ".idx").is_some() {
                self.dir.read(name)?.is_none_or(|bytes| offset_index::is_intact(&bytes))
            } else {
                true
            };
            self.bad_indexes.extend((!usable).then(|| self.dir.path.join(name)));
        }
        Ok(())
    }
}

fn blames(error: &Error, file: &std::path::Path) -> bool {
    error.damage().is_some_and(|damage| damage.file == file)
}
