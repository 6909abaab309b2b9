//! Which segments a queue should have: by its manifest if that is sound, else by their headers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::disk::Access;
use crate::error::{IoContext, Result};
use crate::format::manifest::{self, Manifest, SegmentMeta};
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentOrigin, SegmentSummary};
use crate::format::sync_hint::{self, SyncHint};
use crate::fs::Dir;
use crate::log::read_header;
use crate::segment::{KnownSize, Segment, SegmentCursor};

/// A segment that should be there.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    /// Its own id, and that of the file that holds it. They differ where files were swapped.
    pub id: SegmentId,
    pub file: SegmentId,
    pub salt: u64,
    pub base: u64,
    pub bounds: KnownSize,
    /// What its batches should add up to.
    pub summary: Option<SegmentSummary>,
    /// Whether no sync of it can have failed, so that it need not be copied to be durable.
    pub synced: bool,
}

pub(super) struct File {
    pub len: u64,
    /// `None` if it is damaged.
    pub header: Option<SegmentHeader>,
}

/// All that a queue's directory says, short of the batches.
pub(super) struct Evidence {
    pub dir: Arc<Dir>,
    pub identity: u64,
    pub names: Vec<String>,
    pub files: BTreeMap<SegmentId, File>,
    /// It may have lost edits.
    pub manifest: Option<Manifest>,
    /// Their `end` takes in what was acknowledged unsynced.
    pub marks: Option<SyncHint>,
}

fn read_files(dir: &Dir, names: &[String]) -> Result<BTreeMap<SegmentId, File>> {
    let read =
        |id| read_header(dir, id).map(|(len, header)| (id, File { len, header: header.ok() }));
    names.iter().filter_map(|name| SegmentId::parse(name, ".seg")).map(read).collect()
}

fn read_manifest(dir: &Dir) -> Result<Option<Manifest>> {
    Ok(dir.read(manifest::FILE_NAME)?.and_then(|bytes| Manifest::decode(&bytes).ok()))
}

/// The random number of the queue in `dir`, by its own files.
pub(crate) fn identity_of(dir: &Dir) -> Result<Option<u64>> {
    let files = read_files(dir, &dir.list()?)?;
    let by_segments = files.values().find_map(|file| Some(file.header?.queue_id));
    Ok(read_manifest(dir)?.map(|manifest| manifest.state.queue_id).or(by_segments))
}

impl Claim {
    pub(super) fn segment(&self, evidence: &Evidence) -> Arc<Segment> {
        let (Self { file: id, salt, base, .. }, queue) = (*self, evidence.identity);
        let origin = SegmentOrigin::Appended { previous_len: None };
        let header = SegmentHeader { queue_id: queue, id, salt, base, generation: 0, origin };
        Arc::new(
            Segment::empty(&evidence.dir, &header, 0).with_stale_check(crate::log::is_overtaken),
        )
    }
}

impl Evidence {
    pub(super) fn gather(dir: Arc<Dir>, identity: u64) -> Result<Self> {
        let marks_file = dir.read(sync_hint::FILE_NAME)?.unwrap_or_default();
        let acknowledged = sync_hint::decode_acknowledged(&marks_file).unwrap_or(0);
        let marks = SyncHint::decode(&marks_file).ok().filter(|marks| marks.queue_id == identity);
        let marks = marks.map(|marks| SyncHint { end: marks.end.max(acknowledged), ..marks });
        let manifest = read_manifest(&dir)?.filter(|manifest| manifest.state.queue_id == identity);
        let names = dir.list_if_there()?;
        Ok(Self { files: read_files(&dir, &names)?, dir, identity, names, manifest, marks })
    }

    /// The headers of the queue's own segments.
    pub(super) fn headers(&self) -> impl Iterator<Item = SegmentHeader> {
        self.files
            .values()
            .filter_map(|file| file.header)
            .filter(|own| own.queue_id == self.identity)
    }

    /// The greatest generation of the manifest that any file speaks of.
    pub(super) fn generation(&self) -> u64 {
        let manifest = self.manifest.as_ref().map(|manifest| manifest.state.generation);
        let marks = self.marks.map(|marks| marks.generation);
        self.headers()
            .map(|header| header.generation)
            .chain(manifest)
            .chain(marks)
            .fold(0, u64::max)
    }

    /// The manifest, unless it has lost an edit, as it has if a rewrite that it does not know
    /// stands where a listed segment is missing.
    pub(super) fn current_manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref().filter(|Manifest { state: facts, sealed, open }| {
            let overtakes = |header: SegmentHeader| {
                matches!(header.origin, SegmentOrigin::Rewritten { .. })
                    && header.id.rewrite > facts.rewrites
            };
            let missing = |listed: &SegmentMeta| !self.files.contains_key(&listed.id);
            facts.generation == self.generation()
                && !(sealed.iter().chain(open).any(missing) && self.headers().any(overtakes))
        })
    }

    /// Whether `file` has the header of the segment with this id and salt.
    pub(super) fn holds(&self, file: SegmentId, id: SegmentId, salt: u64) -> bool {
        let header = self.files.get(&file).and_then(|file| file.header);
        header.is_some_and(|own| (own.queue_id, own.id, own.salt) == (self.identity, id, salt))
    }

    pub(super) fn listed(
        &self,
        SegmentMeta { id, salt, base, summary }: SegmentMeta,
        synced: bool,
    ) -> Claim {
        let file =
            [&id].into_iter().chain(self.files.keys()).find(|file| self.holds(**file, id, salt));
        let bounds = KnownSize { len: Some(summary.len), end: Some(summary.end) };
        Claim { id, file: *file.unwrap_or(&id), salt, base, bounds, summary: Some(summary), synced }
    }

    /// The segments in the files that are `wanted`. Each replaces what later ones hold in its range.
    pub(super) fn unlisted(&self, wanted: impl Fn(SegmentId) -> bool) -> Result<Vec<Claim>> {
        let mut claims = Vec::new();
        for (id, file) in &self.files {
            let (rank, claim) = match file.header.filter(|header| header.queue_id == self.identity)
            {
                Some(header) => {
                    let rank = (header.generation, header.id.rewrite, header.id.sequence);
                    (Some(rank), self.described(*id, file, header))
                }
                None if wanted(*id) => (None, self.guessed(*id, file)?),
                None => continue,
            };
            claims.extend(wanted(claim.id).then_some((Reverse(rank), claim)));
        }
        claims.sort_by_key(|(rank, _)| *rank);
        Ok(claims.into_iter().map(|(_, claim)| claim).collect())
    }

    fn described(&self, file: SegmentId, File { len, .. }: &File, header: SegmentHeader) -> Claim {
        let SegmentHeader { id, salt, base, origin, .. } = header;
        let (bounds, synced) = match origin {
            SegmentOrigin::Appended { .. } => (self.closed_at(id), false),
            SegmentOrigin::Rewritten { end } | SegmentOrigin::Recovered { end } => {
                (KnownSize { len: Some(*len), end: Some(end) }, true)
            }
        };
        Claim { id, file, salt, base, bounds, summary: None, synced }
    }

    /// What the next segment says of an appended one.
    fn closed_at(&self, id: SegmentId) -> KnownSize {
        let next = self.files.get(&SegmentId { sequence: id.sequence + 1, rewrite: 0 });
        match next.and_then(|next| next.header).filter(|next| next.queue_id == self.identity) {
            Some(SegmentHeader {
                origin: SegmentOrigin::Appended { previous_len: len @ Some(_) },
                base,
                ..
            }) if id.rewrite == 0 => KnownSize { len, end: Some(base) },
            _ => KnownSize::default(),
        }
    }

    /// The claim for a file without a header of this queue. If the damage spared its salt, the
    /// batches' checksums confirm that; otherwise none is found.
    fn guessed(&self, id: SegmentId, file: &File) -> Result<Claim> {
        let open = self.manifest.as_ref().and_then(|manifest| manifest.open);
        let (mut bytes, name) = ([0; HEADER_LEN as usize], id.file_name());
        if file.header.is_none()
            && file.len >= HEADER_LEN
            && let Some(opened) = self.dir.open(&name, Access::Read)?
        {
            opened.read_at(0, &mut bytes).io_context("read", &self.dir.path.join(&name))?;
        }
        let listed = open.filter(|open| open.id == id);
        let salt = listed.map_or(SegmentHeader::unchecked_salt(&bytes), |listed| listed.salt);
        let bounds = self.closed_at(id);
        let claim = Claim { id, file: id, salt, base: 0, bounds, summary: None, synced: false };
        let segment = claim.segment(self);
        let first = SegmentCursor::new(&segment, segment.first_index_entry())?
            .with_limit(file.len)
            .find_next_header(HEADER_LEN)?;
        let base = match (listed, first) {
            (Some(listed), _) => listed.base,
            (None, Some((HEADER_LEN, first))) => first.base,
            (None, _) => 0,
        };
        Ok(Claim { base, ..claim })
    }
}
