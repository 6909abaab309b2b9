//! Which segments a queue should have: by its manifest if that is intact, else by their headers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::disk::Access;
use crate::error::{IoContext, Result};
use crate::format::manifest::{self, Manifest, SegmentMeta};
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentOrigin, SegmentSummary};
use crate::format::sync_hint::{self, Journaled, SyncHint};
use crate::fs::Dir;
use crate::journal::{JournaledSegments, Replay};
use crate::log::{is_overtaken, read_header};
use crate::segment::{KnownSize, Segment, SegmentCursor};

/// A segment that the queue should have.
#[derive(Clone, Copy)]
pub(super) struct ExpectedSegment {
    pub id: SegmentId,
    /// The file that holds it. This differs from `id` only if files were swapped.
    pub file: SegmentId,
    pub salt: u64,
    pub base: u64,
    pub size: KnownSize,
    /// What its batches should add up to.
    pub summary: Option<SegmentSummary>,
    /// Whether it is known to be synced. Otherwise a repair copies it to make it durable.
    pub synced: bool,
}

/// A segment file as it was found.
#[derive(Clone, Copy)]
pub(super) struct FoundFile {
    pub len: u64,
    /// `None` if the header is damaged.
    header: Option<SegmentHeader>,
}

/// The metadata in a queue's directory: everything but the batches.
pub(super) struct Inventory {
    pub dir: Arc<Dir>,
    queue_id: u64,
    pub names: Vec<String>,
    pub files: BTreeMap<SegmentId, FoundFile>,
    /// It decodes and is this queue's, but may have lost edits.
    pub manifest: Option<Manifest>,
    /// Its `end` includes appends that were acknowledged before their sync.
    pub sync_hint: Option<SyncHint>,
    /// No segment that the journal or the sync hint names has this sequence, or a later one.
    pub next_sequence: u64,
    journaled: JournaledSegments,
}

fn read_headers(
    dir: &Dir,
    names: &[String],
    journaled: &JournaledSegments,
) -> Result<BTreeMap<SegmentId, FoundFile>> {
    let read = |id| {
        let (len, header) = read_header(dir, id, journaled.get(id).patch.as_deref())?;
        Ok((id, FoundFile { len, header: header.ok() }))
    };
    let patched = journaled.ids().filter(|id| journaled.get(*id).patch.is_some());
    names
        .iter()
        .filter_map(|name| SegmentId::parse(name, ".seg"))
        .chain(patched)
        .map(read)
        .collect()
}

fn read_manifest(dir: &Dir) -> Result<Option<Manifest>> {
    Ok(dir.read(manifest::FILE_NAME)?.and_then(|bytes| Manifest::decode(&bytes).ok()))
}

/// The id of the queue in `dir`, according to its manifest or else its segments.
pub(super) fn find_queue_id(dir: &Dir) -> Result<Option<u64>> {
    let files = read_headers(dir, &dir.list()?, &JournaledSegments::default())?;
    let by_segments = files.values().find_map(|file| Some(file.header?.queue_id));
    Ok(read_manifest(dir)?.map(|manifest| manifest.state.queue_id).or(by_segments))
}

impl Inventory {
    pub(super) fn read(dir: Arc<Dir>, queue_id: u64, journal: &Replay) -> Result<Self> {
        let bytes = dir.read(sync_hint::FILE_NAME)?.unwrap_or_default();
        let acknowledged = sync_hint::decode_acknowledged(&bytes).unwrap_or(0);
        let hint = SyncHint::decode(&bytes).ok().filter(|hint| hint.queue_id == queue_id);
        let journal_hint = Journaled::decode(&bytes, queue_id);
        let acknowledged = acknowledged.max(journal_hint.map_or(0, |hint| hint.end));
        let sync_hint = hint.map(|hint| SyncHint { end: hint.end.max(acknowledged), ..hint });
        let manifest = read_manifest(&dir)?.filter(|manifest| manifest.state.queue_id == queue_id);
        let names = dir.list_if_there()?;
        let first = manifest.as_ref().map_or(0, |manifest| manifest.state.open_sequence);
        let journaled = journal.segments(&dir, queue_id, first)?;
        let hinted = [hint.and_then(|it| Some(it.synced?.0)), journal_hint.map(|it| it.sequence)];
        let next_sequence =
            hinted.iter().flatten().map(|it| it + 1).fold(journaled.next_sequence(), u64::max);
        let files = read_headers(&dir, &names, &journaled)?;
        Ok(Self { dir, queue_id, names, files, manifest, sync_hint, next_sequence, journaled })
    }

    /// A file's header, if it is intact and names this queue.
    fn header(&self, file: SegmentId) -> Option<SegmentHeader> {
        self.files.get(&file)?.header.filter(|header| header.queue_id == self.queue_id)
    }

    fn headers(&self) -> impl Iterator<Item = SegmentHeader> {
        self.files.keys().filter_map(|file| self.header(*file))
    }

    /// The highest manifest generation that any file records.
    pub(super) fn generation(&self) -> u64 {
        let of_manifest = self.manifest.as_ref().map_or(0, |manifest| manifest.state.generation);
        let of_hint = self.sync_hint.map_or(0, |hint| hint.generation);
        self.headers().map(|header| header.generation).fold(of_manifest.max(of_hint), u64::max)
    }

    /// The manifest, unless it has lost an edit. It has if another file records a later generation,
    /// or if a listed segment is missing and there is a rewrite that the manifest does not know.
    pub(super) fn current_manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref().filter(|Manifest { state, sealed, open }| {
            let is_new_rewrite = |header: SegmentHeader| {
                matches!(header.origin, SegmentOrigin::Rewritten { .. })
                    && header.id.rewrite > state.rewrites
            };
            let has_missing = sealed.iter().chain(open).any(|it| !self.files.contains_key(&it.id));
            state.generation == self.generation()
                && !(has_missing && self.headers().any(is_new_rewrite))
        })
    }

    /// Whether `file` has the header of the segment with this id and salt.
    pub(super) fn holds(&self, file: SegmentId, id: SegmentId, salt: u64) -> bool {
        self.header(file).is_some_and(|header| (header.id, header.salt) == (id, salt))
    }

    /// Prepares a segment for reading, whatever the state of its header.
    pub(super) fn open(&self, expected: &ExpectedSegment) -> Arc<Segment> {
        let (ExpectedSegment { file: id, salt, base, .. }, queue_id) = (*expected, self.queue_id);
        let origin = SegmentOrigin::Appended { previous_len: None };
        let header = SegmentHeader { queue_id, id, salt, base, generation: 0, origin };
        let segment =
            Segment::empty(&self.dir, &header, 0).with_patch(self.journaled.get(id).patch);
        Arc::new(segment.with_stale_check(is_overtaken))
    }

    /// A segment that a manifest lists.
    pub(super) fn listed(&self, meta: SegmentMeta, synced: bool) -> ExpectedSegment {
        let SegmentMeta { id, salt, base, summary } = meta;
        let mut files = [id].into_iter().chain(self.files.keys().copied());
        let file = files.find(|file| self.holds(*file, id, salt)).unwrap_or(id);
        let size = KnownSize { len: Some(summary.len), end: Some(summary.end) };
        ExpectedSegment { id, file, salt, base, size, summary: Some(summary), synced }
    }

    /// The `wanted` segments as their own files describe them, newest first: each supersedes what
    /// those after it hold in its range.
    pub(super) fn unlisted(
        &self,
        wanted: impl Fn(SegmentId) -> bool,
    ) -> Result<Vec<ExpectedSegment>> {
        let mut ranked = Vec::new();
        for (id, file) in &self.files {
            let header = self.header(*id);
            let rank = header.map(|it| (it.generation, it.id.rewrite, it.id.sequence));
            if wanted(header.map_or(*id, |header| header.id)) {
                ranked.push((rank, self.describe(*id, *file)?));
            }
        }
        ranked.sort_by_key(|(rank, _)| Reverse(*rank));
        Ok(ranked.into_iter().map(|(_, segment)| segment).collect())
    }

    fn describe(&self, file: SegmentId, found: FoundFile) -> Result<ExpectedSegment> {
        let Some(SegmentHeader { id, salt, base, origin, .. }) = self.header(file) else {
            return self.guess(file, found);
        };
        let (size, synced) = match origin {
            SegmentOrigin::Appended { .. } => (self.size_from_successor(id), false),
            SegmentOrigin::Rewritten { end } | SegmentOrigin::Recovered { end } => {
                (KnownSize { len: Some(found.len), end: Some(end) }, true)
            }
        };
        Ok(ExpectedSegment { id, file, salt, base, size, summary: None, synced })
    }

    /// The size of an appended segment, as the header of the next one records it.
    fn size_from_successor(&self, id: SegmentId) -> KnownSize {
        if let Some(next) = self.header(SegmentId { sequence: id.sequence + 1, rewrite: 0 })
            && let SegmentOrigin::Appended { previous_len: len @ Some(_) } = next.origin
            && id.rewrite == 0
        {
            return KnownSize { len, end: Some(next.base) };
        }
        KnownSize::default()
    }

    /// Describes a file that has no header of this queue. If the damage spared the salt, the
    /// batches' checksums confirm it. Otherwise no batch is found.
    fn guess(&self, id: SegmentId, file: FoundFile) -> Result<ExpectedSegment> {
        let (mut bytes, name) = ([0; HEADER_LEN as usize], id.file_name());
        if file.header.is_none()
            && file.len >= HEADER_LEN
            && let Some(opened) = self.dir.open(&name, Access::Read)?
        {
            opened.read_at(0, &mut bytes).io_context("read", &self.dir.path.join(&name))?;
        }
        let listed = self.manifest.as_ref().and_then(|it| it.open).filter(|open| open.id == id);
        let salt = listed.map_or(SegmentHeader::unchecked_salt(&bytes), |listed| listed.salt);
        let (size, summary) = (self.size_from_successor(id), None);
        let guess = ExpectedSegment { id, file: id, salt, base: 0, size, summary, synced: false };
        let segment = self.open(&guess);
        let cursor = SegmentCursor::new(&segment, segment.first_index_entry())?;
        let base = match (listed, cursor.with_limit(file.len).find_next_header(HEADER_LEN)?) {
            (Some(listed), _) => listed.base,
            (None, Some((HEADER_LEN, first))) => first.base,
            (None, _) => 0,
        };
        Ok(ExpectedSegment { base, ..guess })
    }
}
