//! The first phase of recovery: reads a log's files, changes nothing, and says what is there.
//!
//! The manifest lists the sealed segments. The unsealed ones follow as a chain, in which each
//! header has the length of the segment before it. A bad batch there is a torn tail, unless the
//! manifest, the sync hint, the journal or a later batch records that it was synced. Then it is
//! damage. Where the journal has bytes that a file has lost, the file is read with those.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::{CutTail, Freshness, PendingRecovery};
use crate::disk::Access;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::format::DecodeError;
use crate::format::manifest::{self, Manifest, ManifestState, SegmentMeta};
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentOrigin};
use crate::format::sync_hint::{self, Journaled, SyncHint};
use crate::fs::{Dir, Patch, TEMPORARY};
use crate::journal::{JournaledSegment, JournaledSegments, Replay};
use crate::log::is_overtaken;
use crate::segment::{Segment, SegmentCursor};

pub(crate) struct DirScan {
    pub manifest: ManifestState,
    pub manifest_has_edits: bool,
    pub segments: Vec<Arc<Segment>>,
    pub names: Vec<String>,
    pub hint: Option<SyncHint>,
    pub freshness: Freshness,
    /// The end of what was acknowledged unsynced, unless the sync hint is stale.
    pub acknowledged: Option<u64>,
    /// `None` if the log is as a clean close leaves it.
    pub unfinished: Option<PendingRecovery>,
    /// The first listed segment that is missing or too short.
    pub damage: Option<Error>,
    /// The sealed segments whose files are longer than the manifest says.
    pub too_long: Vec<Arc<Segment>>,
}

impl DirScan {
    pub(crate) fn end(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.summary().end).max(self.manifest.sealed_end)
    }

    /// The end of what is known to be synced, in place or in the journal.
    pub(crate) fn synced(&self) -> u64 {
        let synced = self.unsealed().map_while(|segment| segment.durable());
        synced.map(|synced| synced.end).fold(self.manifest.sealed_end, u64::max)
    }

    pub(crate) fn unsealed(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.segments.iter().filter(|segment| !segment.is_sealed())
    }
}

/// A file that may be one of the unsealed segments.
struct ChainFile {
    id: SegmentId,
    file_len: u64,
    /// The segment, or what is wrong with its header.
    opened: Result<(Arc<Segment>, SegmentHeader), DecodeError>,
    /// The length that is known to have been synced in place.
    synced_len: u64,
    /// The length that is known to have been durable, with the journal's help or without.
    durable_len: u64,
    patch: Option<Arc<Patch>>,
}

/// Scans the log in `dir`. `earlier` has the unsealed segments of a previous scan, whose known
/// batches are not read again. `journal` gives as much of the journal as may be needed.
pub(crate) fn scan(
    dir: &Arc<Dir>,
    queue_id: u64,
    capacity: u64,
    earlier: &[Arc<Segment>],
    journal: &dyn Fn(Freshness) -> Result<Replay>,
) -> Result<DirScan> {
    // The sync hint is read first, so that a writer in another process cannot get it ahead.
    let hint_bytes = dir.read(sync_hint::FILE_NAME)?.unwrap_or_default();
    let hint = SyncHint::decode(&hint_bytes).ok().filter(|hint| hint.queue_id == queue_id);
    let freshness = Freshness::of(dir, hint);
    let replay = journal(freshness)?;
    let decode =
        |bytes: &[u8]| Ok((Manifest::decode(bytes)?, Manifest::snapshot_len(bytes) < bytes.len()));
    let (Manifest { state, sealed, open }, manifest_has_edits) =
        dir.load(manifest::FILE_NAME, decode)?;
    if state.queue_id != queue_id {
        return Err(dir.damaged(manifest::FILE_NAME, None, "it is another queue's"));
    }
    check_generation(dir, &state, hint.map_or(0, |hint| hint.generation))?;
    let names = dir.list()?;
    let open_sealed = |meta| Arc::new(Segment::sealed(dir, meta).with_stale_check(is_overtaken));
    let mut segments: Vec<_> = sealed.into_iter().map(open_sealed).collect();
    let (damage, too_long) = check_sealed(&segments)?;

    let journaled = replay.segments(dir, queue_id, state.open_sequence)?;
    let mut chain = UnsealedChain { dir, state: &state, earlier, capacity, files: Vec::new() };
    let journal_hint = Journaled::decode(&hint_bytes, queue_id);
    chain.find_files(&names, open, hint, (&journaled, journal_hint))?;
    // A clean close leaves at most one unsealed segment, at the length that the manifest lists.
    let is_clean = match &chain.files[..] {
        [only] => {
            open.is_some_and(|open| only.file_len == open.summary.len && only.patch.is_none())
        }
        files => files.is_empty(),
    };
    let (unsealed, cut) = chain.follow()?;
    segments.extend(unsealed);

    let end = segments.last().map_or(0, |last| last.summary().end).max(state.sealed_end);
    let orphans = orphans(dir, &state, &names, &segments, end, damage.as_ref())?;
    let acknowledged =
        sync_hint::decode_acknowledged(&hint_bytes).filter(|_| freshness != Freshness::Stale);
    // An entry of the journal must never be taken for a later segment's, even if it is torn.
    let first_unused = state.open_sequence.max(journaled.next_sequence());
    let is_clean = is_clean && first_unused <= state.open_sequence + chain.files.len() as u64;
    let unfinished = (!is_clean || state.dirty || !orphans.is_empty()).then(|| {
        let nothing_lost = freshness == Freshness::Proven
            && acknowledged.is_some_and(|acknowledged| acknowledged <= end);
        let ids = || names.iter().filter_map(|name| SegmentId::parse(name, ".seg"));
        PendingRecovery {
            lost: state.dirty && !nothing_lost,
            readers_ahead: false,
            next_sequence: ids().map(|id| id.sequence + 1).fold(first_unused, u64::max),
            rewrites: ids().map(|id| id.rewrite).fold(state.rewrites, u64::max),
            orphans,
            cut,
        }
    });
    Ok(DirScan {
        manifest: state,
        manifest_has_edits,
        segments,
        names,
        hint,
        freshness,
        acknowledged,
        unfinished,
        damage,
        too_long,
    })
}

/// Fails if another file has `seen` a later generation than the manifest's.
fn check_generation(dir: &Dir, state: &ManifestState, seen: u64) -> Result<()> {
    // A writer in another process may have committed since the manifest was read.
    let moved_on = || {
        let now = dir.load(manifest::FILE_NAME, Manifest::decode);
        now.is_ok_and(|now| now.state.generation > state.generation)
    };
    if seen > state.generation && !(dir.env.read_only && moved_on()) {
        let why = "other files show that it has lost an edit";
        return Err(dir.damaged(manifest::FILE_NAME, None, why));
    }
    Ok(())
}

/// The error of the first segment that is missing or too short, and those that are too long.
fn check_sealed(segments: &[Arc<Segment>]) -> Result<(Option<Error>, Vec<Arc<Segment>>)> {
    let (mut damage, mut too_long) = (None, Vec::new());
    for segment in segments {
        match segment.check_present() {
            Ok(len) if len > segment.summary().len => too_long.push(segment.clone()),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::Damaged => _ = damage.get_or_insert(error),
            Err(error) => return Err(error),
        }
    }
    Ok((damage, too_long))
}

/// A file's length, and its header or what is wrong with that.
pub(crate) fn read_header(
    dir: &Dir,
    id: SegmentId,
    patch: Option<&Patch>,
) -> Result<(u64, Result<SegmentHeader, DecodeError>)> {
    let (name, mut bytes) = (id.file_name(), [0; HEADER_LEN as usize]);
    let (file, path) = (dir.open(&name, Access::Read)?, dir.path.join(&name));
    let len = match (&file, patch) {
        (_, Some(patch)) => patch.len(),
        (Some(file), None) => file.len().io_context("read", &path)?,
        (None, None) => return Ok((0, Err(DecodeError::Malformed("the file is missing")))),
    };
    if len < HEADER_LEN {
        return Ok((len, Err(DecodeError::Truncated)));
    }
    let read = |buffer: &mut [u8]| file.map_or(Ok(()), |file| file.read_at(0, buffer));
    let read = match patch {
        Some(patch) => patch.read_at(0, &mut bytes, read),
        None => read(&mut bytes),
    };
    read.io_context("read", &path)?;
    match SegmentHeader::decode(&bytes) {
        Err(cause) if cause.is_unsupported() => Err(dir.decode_error(&name, None, &cause)),
        header => Ok((len.min(u32::MAX.into()), header)),
    }
}

/// Finds the unsealed segments.
struct UnsealedChain<'a> {
    dir: &'a Arc<Dir>,
    state: &'a ManifestState,
    earlier: &'a [Arc<Segment>],
    capacity: u64,
    files: Vec<ChainFile>,
}

impl UnsealedChain<'_> {
    /// Finds the files, and how far each is known to be synced.
    fn find_files(
        &mut self,
        names: &[String],
        open: Option<SegmentMeta>,
        hint: Option<SyncHint>,
        (journaled, journal_hint): (&JournaledSegments, Option<Journaled>),
    ) -> Result<()> {
        let first = self.state.open_sequence;
        let listed = open.map(|open| (first, open.summary.len));
        let hinted = hint.and_then(|hint| hint.synced).filter(|(sequence, _)| *sequence >= first);
        let ids = names.iter().filter_map(|name| SegmentId::parse(name, ".seg"));
        let present = ids.filter(|id| id.rewrite == 0 && id.sequence >= first);
        let journal_hint = journal_hint.filter(|hint| hint.sequence >= first);
        let present = present.chain(journaled.ids()).map(|id| id.sequence);
        let present = present.chain(journal_hint.map(|hint| hint.sequence));
        let mut synced_lens = BTreeMap::new();
        for (sequence, len) in present.map(|sequence| (sequence, 0)).chain(listed).chain(hinted) {
            let known = synced_lens.entry(sequence).or_insert(0);
            *known = len.max(*known);
            // Its predecessor is opened too, so that a missing file shows as a break in the chain.
            if sequence > first {
                synced_lens.entry(sequence - 1).or_insert(0);
            }
        }
        for (sequence, synced_len) in synced_lens {
            let (id, meta) =
                (SegmentId { sequence, rewrite: 0 }, open.filter(|_| sequence == first));
            let JournaledSegment { durable_len, patch } = journaled.get(id);
            let hinted = journal_hint.filter(|hint| hint.sequence == sequence);
            let durable_len = durable_len.max(hinted.map_or(0, |hint| hint.len.into()));
            self.files
                .push(ChainFile { durable_len, ..self.open_file(id, meta, synced_len, patch)? });
        }
        // Segments are synced in order, so if any of one is synced, all before it are.
        let (mut synced_before, mut durable_before) = (0, 0);
        for file in self.files.iter_mut().rev() {
            file.synced_len = file.synced_len.max(synced_before);
            file.durable_len = file.durable_len.max(durable_before).max(file.synced_len);
            let whole = |len| if len == 0 { 0 } else { file.previous_len().unwrap_or(HEADER_LEN) };
            (synced_before, durable_before) = (whole(file.synced_len), whole(file.durable_len));
            // What a patch replaces must be copied, even if it was synced once.
            file.synced_len =
                file.synced_len.min(file.patch.as_ref().map_or(u64::MAX, |it| it.start()));
        }
        Ok(())
    }

    /// Opens one file, and finds the highest synced length that any of its batches records.
    fn open_file(
        &self,
        id: SegmentId,
        meta: Option<SegmentMeta>,
        mut synced_len: u64,
        patch: Option<Arc<Patch>>,
    ) -> Result<ChainFile> {
        let (file_len, header) = read_header(self.dir, id, patch.as_deref())?;
        let found = |opened, synced_len| ChainFile {
            id,
            file_len,
            opened,
            synced_len,
            durable_len: 0,
            patch: patch.clone(),
        };
        let header = match header {
            Ok(header) => header,
            Err(cause) => return Ok(found(Err(cause), synced_len)),
        };
        let is_ours = (header.queue_id, header.id) == (self.state.queue_id, id)
            && meta.is_none_or(|meta| meta.salt == header.salt);
        // A crash cannot leave another segment's valid header here, so this is damage.
        if !is_ours {
            return Err(self.dir.damaged(&id.file_name(), None, "it holds another segment"));
        }
        check_generation(self.dir, self.state, header.generation)?;
        let segment = Segment::empty(self.dir, &header, self.capacity).with_patch(patch.clone());
        let segment = Arc::new(segment.with_stale_check(is_overtaken));
        if let Some(meta) = meta.filter(|meta| meta.summary.len <= file_len) {
            segment.restore_offset_index(meta.summary);
        }
        let earlier = self.earlier.iter().find(|it| (it.id, it.salt) == (id, header.salt));
        if let Some(earlier) = earlier.filter(|it| !it.file.is_patched() && patch.is_none()) {
            // Under `sync` durability readers see only what is synced, so the rest is rescanned.
            let known = if self.state.dirty { Some(earlier.summary()) } else { earlier.durable() };
            let known = known.filter(|known| known.len <= file_len);
            known.inspect(|known| segment.inherit_offset_index(earlier, *known));
        }
        let mut cursor = cursor_at_end(&segment, file_len)?;
        let mut from = cursor.file_pos();
        while let Some((at, batch)) = cursor.find_next_header(from)? {
            (synced_len, from) = (synced_len.max(batch.synced_len.into()), at + batch.len());
        }
        Ok(found(Ok((segment.clone(), header)), synced_len))
    }

    /// The segments up to the first break in the chain, and the torn tails that must be cut off.
    fn follow(&self) -> Result<(Vec<Arc<Segment>>, Vec<CutTail>)> {
        let (mut segments, mut cut) = (Vec::<Arc<Segment>>::new(), Vec::new());
        for (index, file) in self.files.iter().enumerate() {
            let last = segments.last().map(|last| last.summary());
            let end = last.map_or(self.state.sealed_end, |last| last.end);
            let joins = |header: &SegmentHeader| {
                header.base == end
                    && file.id.sequence == self.state.open_sequence + segments.len() as u64
                    && last.is_none_or(|last| file.previous_len() == Some(last.len))
            };
            let name = file.id.file_name();
            let tail = |bytes: Range<u64>| {
                (!bytes.is_empty()).then(|| CutTail { file: self.dir.path.join(&name), bytes })
            };
            match &file.opened {
                Ok((segment, header)) if joins(header) => {
                    let closed_at = self.files.get(index + 1).and_then(ChainFile::previous_len);
                    let (len, written) =
                        scan_segment(segment, file, closed_at.unwrap_or(u64::MAX))?;
                    cut.extend(tail(len..written));
                    segments.push(segment.clone());
                }
                opened if file.durable_len != 0 => {
                    let broken = DecodeError::Malformed("it does not follow the segment before it");
                    let cause = opened.as_ref().err().unwrap_or(&broken);
                    return Err(self.dir.decode_error(&name, Some(end..u64::MAX), cause));
                }
                _ => cut.extend(tail(0..file.file_len)),
            }
        }
        Ok((segments, cut))
    }
}

impl ChainFile {
    /// The final length of the segment before it, as its header records.
    fn previous_len(&self) -> Option<u64> {
        let (_, header) = self.opened.as_ref().ok()?;
        let SegmentOrigin::Appended { previous_len } = header.origin else { return None };
        previous_len
    }
}

fn cursor_at_end(segment: &Segment, len: u64) -> Result<SegmentCursor<'_>> {
    Ok(SegmentCursor::new(segment, OffsetIndexEntry::after(&segment.summary()))?.with_limit(len))
}

/// Adds a file's complete appends to its segment, up to byte `limit`. Returns the length that they
/// reach, and the length up to which anything at all was written.
fn scan_segment(segment: &Segment, file: &ChainFile, limit: u64) -> Result<(u64, u64)> {
    let mut cursor = cursor_at_end(segment, file.file_len.min(limit))?;
    let mut append = Vec::new();
    let mark_if_synced = || {
        let summary = segment.summary();
        if summary.len <= file.synced_len {
            segment.mark_synced(summary);
        } else if summary.len <= file.durable_len {
            segment.mark_durable(summary);
        }
    };
    mark_if_synced();
    let why = loop {
        // A synced body is checked when it is read. Damage there is no reason not to open.
        let next = cursor.next_header().and_then(|pos| match pos {
            Some(pos) if pos.file_pos >= file.synced_len => {
                cursor.read_raw(&pos).map(|_| Some(pos))
            }
            pos => Ok(pos),
        });
        match next {
            Ok(Some(pos)) => append.push(pos.header),
            Ok(None) => break DecodeError::Truncated,
            Err(error) if error.kind() == ErrorKind::Damaged => break DecodeError::Checksum,
            Err(error) => return Err(error),
        }
        if append.last().is_some_and(|last| !last.continued) {
            segment.publish_batches(&append);
            append.clear();
            mark_if_synced();
        }
    };
    let summary = segment.summary();
    if summary.len < file.durable_len {
        return Err(segment.decode_error(summary.len, summary.end..u64::MAX, &why));
    }
    Ok((summary.len, cursor.end_of_nonzero(summary.len)?))
}

/// The files that the log made and does not need. There are none while a segment is damaged.
fn orphans(
    dir: &Dir,
    state: &ManifestState,
    names: &[String],
    segments: &[Arc<Segment>],
    end: u64,
    damage: Option<&Error>,
) -> Result<Vec<String>> {
    let listed: HashSet<_> = segments.iter().map(|segment| segment.id).collect();
    let mut orphans = Vec::new();
    for name in names {
        let segment = SegmentId::parse(name, ".seg");
        let id = segment.or_else(|| SegmentId::parse(name, ".idx"));
        if id.is_some_and(|id| !listed.contains(&id)) || name.ends_with(TEMPORARY) {
            orphans.push(name.clone());
        }
        // A rewritten segment that is newer than the manifest is left over from a crash, unless its
        // header shows that the manifest has lost an edit.
        if let Some(id) = segment.filter(|id| id.rewrite > state.rewrites) {
            damage.cloned().map_or(Ok(()), Err)?;
            if let (_, Ok(header)) = read_header(dir, id, None)? {
                // Only a follower writes past its end: it can be truncated, and stages installs.
                let is_past_end = state.replica.is_none()
                    && matches!(header.origin, SegmentOrigin::Rewritten { end: covered } if covered > end);
                let seen = if is_past_end { u64::MAX } else { header.generation };
                check_generation(dir, state, seen)?;
            }
        }
    }
    Ok(if damage.is_some() { Vec::new() } else { orphans })
}
