//! The first phase of recovery: reads a log's files, changes nothing, and says what is there.
//!
//! The manifest lists the sealed segments. The unsealed ones follow as a chain, in which each header
//! has the length of the segment before it. A bad batch there is a torn tail, unless the manifest,
//! the sync hint or a later batch records that it was synced. Then it is damage.

use std::ops::Range;
use std::sync::Arc;

use super::{CutTail, Freshness, Unfinished};
use crate::disk::Access;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::format::DecodeError;
use crate::format::manifest::{self, Manifest, ManifestState, SegmentMeta};
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentOrigin};
use crate::format::sync_hint::{self, SyncHint};
use crate::fs::{Dir, TEMPORARY};
use crate::log::is_overtaken;
use crate::segment::{Segment, SegmentCursor};

pub(crate) struct DirScan {
    pub manifest: ManifestState,
    pub segments: Vec<Arc<Segment>>,
    pub names: Vec<String>,
    pub hint: Option<SyncHint>,
    pub freshness: Freshness,
    /// The end of what was acknowledged unsynced, unless the sync hint is stale.
    pub acknowledged: Option<u64>,
    /// `None` if the log is as a clean close leaves it.
    pub unfinished: Option<Unfinished>,
    /// The first listed segment that is missing or too short.
    pub damage: Option<Error>,
    /// The sealed segments whose files are longer than the manifest says.
    pub too_long: Vec<Arc<Segment>>,
}

impl DirScan {
    pub(crate) fn end(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.summary().end).max(self.manifest.sealed_end)
    }

    /// The end of what is known to be synced.
    pub(crate) fn synced(&self) -> u64 {
        let synced = self.unsealed().map_while(|segment| segment.synced());
        synced.map(|synced| synced.end).fold(self.manifest.sealed_end, u64::max)
    }

    pub(crate) fn unsealed(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.segments.iter().filter(|segment| !segment.is_sealed())
    }
}

/// A file that may be part of the chain.
struct Link {
    id: SegmentId,
    file_len: u64,
    /// The segment, or what is wrong with its header.
    opened: Result<(Arc<Segment>, SegmentHeader), DecodeError>,
    /// The length that is known to have been synced.
    synced_len: u64,
}

/// `earlier` has unsealed segments from the last scan, whose known batches are not read again.
pub(crate) fn scan(
    dir: &Arc<Dir>,
    queue_id: u64,
    capacity: u64,
    earlier: &[Arc<Segment>],
) -> Result<DirScan> {
    // The sync hint is read first, so that a writer in another process cannot get it ahead.
    let hint_bytes = dir.read(sync_hint::FILE_NAME)?.unwrap_or_default();
    let hint = SyncHint::decode(&hint_bytes).ok().filter(|hint| hint.queue_id == queue_id);
    let Manifest { state, sealed, open } = dir.load(manifest::FILE_NAME, Manifest::decode)?;
    if state.queue_id != queue_id {
        return Err(dir.damaged(manifest::FILE_NAME, None, "it is another queue's"));
    }
    check_generation(dir, &state, hint.map_or(0, |hint| hint.generation))?;
    let names = dir.list()?;
    let mut segments: Vec<_> = sealed
        .into_iter()
        .map(|meta| Arc::new(Segment::sealed(dir, meta).with_stale_check(is_overtaken)))
        .collect();
    let (damage, too_long) = check_sealed(&segments)?;

    let mut chain = Chain { dir, state: &state, earlier, links: Vec::new(), cut: Vec::new() };
    chain.find_links(&names, open, hint, capacity)?;
    let resumable = matches!((&chain.links[..], open), ([link], Some(open)) if link.file_len == open.summary.len);
    let is_clean = resumable || chain.links.is_empty();
    segments.extend(chain.follow()?);

    let end = segments.last().map_or(0, |last| last.summary().end).max(state.sealed_end);
    let orphans = orphans(dir, &state, &names, &segments, end, damage.as_ref())?;
    let freshness = Freshness::of(dir, hint);
    let acknowledged =
        sync_hint::decode_acknowledged(&hint_bytes).filter(|_| freshness != Freshness::Stale);
    let unfinished = (!is_clean || state.dirty || !orphans.is_empty()).then(|| {
        let all_here = freshness == Freshness::Proven
            && acknowledged.is_some_and(|acknowledged| acknowledged <= end);
        let ids = || names.iter().filter_map(|name| SegmentId::parse(name, ".seg"));
        Unfinished {
            lost: state.dirty && !all_here,
            readers_ahead: false,
            next_sequence: ids().map(|id| id.sequence + 1).fold(state.open_sequence, u64::max),
            rewrites: ids().map(|id| id.rewrite).fold(state.rewrites, u64::max),
            orphans,
            cut: std::mem::take(&mut chain.cut),
        }
    });
    Ok(DirScan {
        manifest: state,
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

fn check_generation(dir: &Dir, state: &ManifestState, seen: u64) -> Result<()> {
    // A writer in another process may have committed since the manifest was read.
    let moved_on = || {
        let now = dir.load(manifest::FILE_NAME, Manifest::decode);
        now.is_ok_and(|now| now.state.generation > state.generation)
    };
    if seen > state.generation && !(dir.env.read_only && moved_on()) {
        return Err(dir.damaged(
            manifest::FILE_NAME,
            None,
            "other files show that it has lost an edit",
        ));
    }
    Ok(())
}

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
) -> Result<(u64, Result<SegmentHeader, DecodeError>)> {
    let (name, mut bytes) = (id.file_name(), [0; HEADER_LEN as usize]);
    let Some(file) = dir.open(&name, Access::Read)? else {
        return Ok((0, Err(DecodeError::Malformed("the file is missing"))));
    };
    let path = dir.path.join(&name);
    let len = file.len().io_context("read", &path)?;
    if len < HEADER_LEN {
        return Ok((len, Err(DecodeError::Truncated)));
    }
    file.read_at(0, &mut bytes).io_context("read", &path)?;
    match SegmentHeader::decode(&bytes) {
        Err(cause) if cause.is_unsupported() => Err(dir.decode_error(&name, None, &cause)),
        header => Ok((len.min(u32::MAX.into()), header)),
    }
}

struct Chain<'a> {
    dir: &'a Arc<Dir>,
    state: &'a ManifestState,
    earlier: &'a [Arc<Segment>],
    links: Vec<Link>,
    cut: Vec<CutTail>,
}

impl Chain<'_> {
    /// Finds the files, and how far each is known to be synced.
    fn find_links(
        &mut self,
        names: &[String],
        open: Option<SegmentMeta>,
        hint: Option<SyncHint>,
        capacity: u64,
    ) -> Result<()> {
        let first = self.state.open_sequence;
        let meta = open.map(|open| (first, open.summary.len));
        let synced_lens =
            [meta, hint.and_then(|hint| hint.synced).filter(|(sequence, _)| *sequence >= first)];
        let present = names.iter().filter_map(|name| SegmentId::parse(name, ".seg"));
        let present =
            present.filter(|id| id.rewrite == 0 && id.sequence >= first).map(|id| id.sequence);
        let mut sequences: Vec<_> =
            present.chain(synced_lens.iter().flatten().map(|(sequence, _)| *sequence)).collect();
        // The place before each is looked at too, so that a hole in the chain has a link.
        sequences.extend(
            sequences
                .clone()
                .into_iter()
                .filter(|sequence| *sequence > first)
                .map(|sequence| sequence - 1),
        );
        sequences.sort_unstable();
        sequences.dedup();
        for sequence in sequences {
            let meta = open.filter(|_| sequence == first);
            let synced_len =
                synced_lens.iter().flatten().filter(|it| it.0 == sequence).map(|it| it.1).max();
            let link = self.link(
                SegmentId { sequence, rewrite: 0 },
                meta,
                synced_len.unwrap_or(0),
                capacity,
            )?;
            self.links.push(link);
        }
        // Segments are synced in order, so if any of one is synced, all before it are.
        for index in (1..self.links.len()).rev() {
            if self.links[index].synced_len != 0 {
                let whole = self.links[index].previous_len().unwrap_or(HEADER_LEN);
                let earlier = &mut self.links[index - 1].synced_len;
                *earlier = whole.max(*earlier);
            }
        }
        Ok(())
    }

    fn link(
        &self,
        id: SegmentId,
        meta: Option<SegmentMeta>,
        mut synced_len: u64,
        capacity: u64,
    ) -> Result<Link> {
        let (file_len, header) = read_header(self.dir, id)?;
        let ours = |header: &SegmentHeader| {
            (header.queue_id, header.id) == (self.state.queue_id, id)
                && meta.is_none_or(|meta| meta.salt == header.salt)
        };
        let header = match header {
            Ok(header) if ours(&header) => header,
            // No crash leaves a whole header in the wrong file.
            Ok(_) => {
                return Err(self.dir.damaged(&id.file_name(), None, "it holds another segment"));
            }
            Err(cause) => return Ok(Link { id, file_len, opened: Err(cause), synced_len }),
        };
        check_generation(self.dir, self.state, header.generation)?;
        let segment =
            Arc::new(Segment::empty(self.dir, &header, capacity).with_stale_check(is_overtaken));
        if let Some(meta) = meta.filter(|meta| meta.summary.len <= file_len) {
            segment.restore_offset_index(meta.summary);
        }
        if let Some(earlier) = self.earlier.iter().find(|e| (e.id, e.salt) == (id, header.salt)) {
            // Under `sync`, how far the rest is synced by now decides what readers may see.
            let known = if self.state.dirty { Some(earlier.summary()) } else { earlier.synced() };
            known
                .filter(|known| known.len <= file_len)
                .inspect(|known| segment.inherit_offset_index(earlier, *known));
        }
        let mut cursor = cursor_at_end(&segment, file_len)?;
        let mut from = cursor.file_pos();
        while let Some((at, batch)) = cursor.find_next_header(from)? {
            (synced_len, from) = (synced_len.max(batch.synced_len.into()), at + batch.len());
        }
        Ok(Link { id, file_len, opened: Ok((segment.clone(), header)), synced_len })
    }

    /// The segments of the chain as far as it is whole. What follows is noted as cut.
    fn follow(&mut self) -> Result<Vec<Arc<Segment>>> {
        let mut segments: Vec<Arc<Segment>> = Vec::new();
        for (index, link) in self.links.iter().enumerate() {
            let last = segments.last().map(|last| last.summary());
            let end = last.map_or(self.state.sealed_end, |last| last.end);
            let joins = |header: &SegmentHeader| {
                header.base == end
                    && link.id.sequence == self.state.open_sequence + segments.len() as u64
                    && last.is_none_or(|last| link.previous_len() == Some(last.len))
            };
            let tail = |bytes: Range<u64>| {
                let file = self.dir.path.join(link.id.file_name());
                (!bytes.is_empty()).then_some(CutTail { file, bytes })
            };
            match &link.opened {
                Ok((segment, header)) if joins(header) => {
                    let closed_at = self.links.get(index + 1).and_then(Link::previous_len);
                    let (len, written) =
                        scan_segment(segment, link, closed_at.unwrap_or(u64::MAX))?;
                    self.cut.extend(tail(len..written));
                    segments.push(segment.clone());
                }
                opened if link.synced_len != 0 => {
                    let cause = opened.as_ref().err().unwrap_or(&DecodeError::Malformed(
                        "it does not follow the segment before it",
                    ));
                    return Err(self.dir.decode_error(
                        &link.id.file_name(),
                        Some(end..u64::MAX),
                        cause,
                    ));
                }
                _ => self.cut.extend(tail(0..link.file_len)),
            }
        }
        Ok(segments)
    }
}

impl Link {
    fn previous_len(&self) -> Option<u64> {
        match self.opened {
            Ok((_, SegmentHeader { origin: SegmentOrigin::Appended { previous_len }, .. })) => {
                previous_len
            }
            _ => None,
        }
    }
}

fn cursor_at_end(segment: &Segment, len: u64) -> Result<SegmentCursor<'_>> {
    Ok(SegmentCursor::new(segment, OffsetIndexEntry::after(&segment.summary()))?.with_limit(len))
}

/// Grows a segment over its whole appends, up to byte `limit`. Returns the length that they
/// reach, and the length up to which anything at all was written.
fn scan_segment(segment: &Segment, link: &Link, limit: u64) -> Result<(u64, u64)> {
    let mut cursor = cursor_at_end(segment, link.file_len.min(limit))?;
    let mut append = Vec::new();
    let mark_if_synced = || {
        let summary = segment.summary();
        if summary.len <= link.synced_len {
            segment.mark_synced(summary);
        }
    };
    mark_if_synced();
    let stop = loop {
        // A synced body is checked when it is read. Damage there is no reason not to open.
        let next = cursor.next_header().and_then(|pos| match pos {
            Some(pos) if pos.file_pos >= link.synced_len => {
                cursor.read_raw(&pos).map(|_| Some(pos))
            }
            pos => Ok(pos),
        });
        match next {
            Ok(Some(pos)) => append.push(pos.header),
            Ok(None) => break None,
            Err(error) if error.kind() == ErrorKind::Damaged => break Some(error),
            Err(error) => return Err(error),
        }
        if append.last().is_some_and(|last| !last.continued) {
            segment.publish_batches(&append);
            append.clear();
            mark_if_synced();
        }
    };
    let summary = segment.summary();
    if summary.len < link.synced_len {
        let why = stop.map_or(DecodeError::Truncated, |_| DecodeError::Checksum);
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
    let meta: std::collections::HashSet<_> = segments.iter().map(|segment| segment.id).collect();
    let mut orphans = Vec::new();
    for name in names {
        let segment = SegmentId::parse(name, ".seg");
        let id = segment.or_else(|| SegmentId::parse(name, ".idx"));
        if id.is_some_and(|id| !meta.contains(&id)) || name.ends_with(TEMPORARY) {
            orphans.push(name.clone());
        }
        // A rewrite that the manifest has never heard of was cut short by a crash, or else the
        // manifest is older than it should be.
        if let Some(id) = segment.filter(|id| id.rewrite > state.rewrites) {
            damage.cloned().map_or(Ok(()), Err)?;
            if let (_, Ok(header)) = read_header(dir, id)? {
                // A follower's end can fall, and an install is staged past it.
                let passes = state.replica.is_none()
                    && matches!(header.origin, SegmentOrigin::Rewritten { end: covered } if covered > end);
                check_generation(dir, state, if passes { u64::MAX } else { header.generation })?;
            }
        }
    }
    Ok(if damage.is_some() { Vec::new() } else { orphans })
}
