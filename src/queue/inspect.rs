//! The first half of recovery: reads a queue's files, changes nothing, and tells what is there.
//!
//! The manifest lists the sealed segments. The open ones follow as a chain, each naming the length
//! of the one before. A bad batch there is a torn tail, unless something vouches that it was
//! synced: the manifest, the marks, or a later batch. Then it is damage.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::freshness::Freshness;
use crate::disk::Access;
use crate::env::{Dir, TEMPORARY};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::format::DecodeError;
use crate::format::manifest::{self, Manifest, ManifestState, SegmentMeta};
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentOrigin};
use crate::format::sync_hint::{self, SyncHint};
use crate::segment::{Segment, SegmentCursor};

/// What the last open of a queue had to do about an unclean stop.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// The tails that were cut off.
    pub cut: Vec<CutTail>,
    /// The offsets that the queue skipped, because messages that were acknowledged unsynced may
    /// have had them.
    pub skipped: Option<Range<u64>>,
}

/// The end of a file that recovery cut off. None of it was known to have been synced.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CutTail {
    /// The file.
    pub file: PathBuf,
    /// The bytes that went.
    pub bytes: Range<u64>,
}

/// What must be made durable before the queue takes writes.
#[derive(Clone)]
pub(super) struct Unsettled {
    /// Whether messages that were acknowledged may be gone.
    pub lost: bool,
    /// Whether a reader may hold bytes past those that were found or are vouched for: a reopen
    /// found less than the queue had shown, or a closed store's messages are still held.
    pub readers_ahead: bool,
    /// Above the sequences of all files that were seen.
    pub next_sequence: u64,
    /// The greatest rewrite number among them.
    pub rewrites: u64,
    pub strays: Vec<String>,
    pub cut: Vec<CutTail>,
}

pub(super) struct Inspection {
    pub facts: ManifestState,
    pub segments: Vec<Arc<Segment>>,
    pub names: Vec<String>,
    pub marks: Option<SyncHint>,
    pub freshness: Freshness,
    /// The end of what was acknowledged unsynced, unless the marks are stale.
    pub acknowledged: Option<u64>,
    /// `None` if the queue is as a clean close leaves it.
    pub unsettled: Option<Unsettled>,
    /// The first listed segment that is missing or too short.
    pub damage: Option<Error>,
    /// Sealed segments whose files are too long.
    pub slack: Vec<Arc<Segment>>,
}

/// A file that may be part of the chain.
struct Link {
    id: SegmentId,
    file_len: u64,
    /// The segment, or what is wrong with its header.
    opened: Result<(Arc<Segment>, SegmentHeader), DecodeError>,
    /// The length that is known to have been synced.
    vouched: u64,
}

pub(super) fn inspect(dir: &Arc<Dir>, identity: u64, capacity: u64) -> Result<Inspection> {
    inspect_after(dir, identity, capacity, &[])
}

/// The same, without reading again what is known of the open segments `earlier`.
pub(super) fn inspect_after(
    dir: &Arc<Dir>,
    identity: u64,
    capacity: u64,
    earlier: &[Arc<Segment>],
) -> Result<Inspection> {
    // The marks are read first, so that a writer in another process cannot get them ahead.
    let marks_file = dir.read(sync_hint::FILE_NAME)?.unwrap_or_default();
    let marks = SyncHint::decode(&marks_file).ok().filter(|marks| marks.queue_id == identity);
    let Manifest { state: facts, sealed, open } =
        dir.load(manifest::FILE_NAME, Manifest::decode)?;
    if facts.queue_id != identity {
        return Err(dir.damaged(manifest::FILE_NAME, None, "it is another queue's"));
    }
    check_generation(dir, &facts, marks.map_or(0, |marks| marks.generation))?;
    let names = dir.list()?;
    let mut segments: Vec<_> = sealed
        .into_iter()
        .map(|listed| {
            Arc::new(
                Segment::sealed(dir, listed).with_stale_check(crate::queue::observe::is_overtaken),
            )
        })
        .collect();
    let (damage, slack) = check_sealed(&segments)?;

    let mut chain = Chain { dir, facts: &facts, earlier, links: Vec::new(), cut: Vec::new() };
    chain.gather(&names, open, marks, capacity)?;
    let resumable = matches!((&chain.links[..], open), ([link], Some(open)) if link.file_len == open.summary.len);
    let tidy = resumable || chain.links.is_empty();
    segments.extend(chain.follow()?);

    let end = segments.last().map_or(0, |last| last.summary().end).max(facts.sealed_end);
    let strays = strays(dir, &facts, &names, &segments, end, damage.as_ref())?;
    let freshness = Freshness::of(dir, marks);
    let acknowledged =
        sync_hint::decode_acknowledged(&marks_file).filter(|_| freshness != Freshness::Stale);
    let unsettled = (!tidy || facts.dirty || !strays.is_empty()).then(|| {
        let all_here = freshness == Freshness::Proved
            && acknowledged.is_some_and(|acknowledged| acknowledged <= end);
        let ids = || names.iter().filter_map(|name| SegmentId::parse(name, ".seg"));
        Unsettled {
            lost: facts.dirty && !all_here,
            readers_ahead: false,
            next_sequence: ids().map(|id| id.sequence + 1).fold(facts.open_sequence, u64::max),
            rewrites: ids().map(|id| id.rewrite).fold(facts.rewrites, u64::max),
            strays,
            cut: std::mem::take(&mut chain.cut),
        }
    });
    Ok(Inspection {
        facts,
        segments,
        names,
        marks,
        freshness,
        acknowledged,
        unsettled,
        damage,
        slack,
    })
}

fn check_generation(dir: &Dir, facts: &ManifestState, seen: u64) -> Result<()> {
    // A writer in another process may have committed since the manifest was read.
    let moved_on = || {
        let now = dir.load(manifest::FILE_NAME, Manifest::decode);
        now.is_ok_and(|now| now.state.generation > facts.generation)
    };
    if seen > facts.generation && !(dir.env.read_only && moved_on()) {
        return Err(dir.damaged(
            manifest::FILE_NAME,
            None,
            "other files show that it has lost an edit",
        ));
    }
    Ok(())
}

fn check_sealed(segments: &[Arc<Segment>]) -> Result<(Option<Error>, Vec<Arc<Segment>>)> {
    let (mut damage, mut slack) = (None, Vec::new());
    for segment in segments {
        match segment.check_present() {
            Ok(len) if len > segment.summary().len => slack.push(segment.clone()),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::Damaged => _ = damage.get_or_insert(error),
            Err(error) => return Err(error),
        }
    }
    Ok((damage, slack))
}

/// A file's length, and its header or what is wrong with that.
pub(super) fn read_header(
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
        Err(fault) if fault.is_unsupported() => Err(dir.undecodable(&name, None, &fault)),
        header => Ok((len.min(u32::MAX.into()), header)),
    }
}

struct Chain<'a> {
    dir: &'a Arc<Dir>,
    facts: &'a ManifestState,
    earlier: &'a [Arc<Segment>],
    links: Vec<Link>,
    cut: Vec<CutTail>,
}

impl Chain<'_> {
    /// Finds the files, and all that vouches for each.
    fn gather(
        &mut self,
        names: &[String],
        open: Option<SegmentMeta>,
        marks: Option<SyncHint>,
        capacity: u64,
    ) -> Result<()> {
        let first = self.facts.open_sequence;
        let listed = open.map(|open| (first, open.summary.len));
        let claims = [
            listed,
            marks.and_then(|marks| marks.synced).filter(|(sequence, _)| *sequence >= first),
        ];
        let present = names.iter().filter_map(|name| SegmentId::parse(name, ".seg"));
        let present =
            present.filter(|id| id.rewrite == 0 && id.sequence >= first).map(|id| id.sequence);
        let mut sequences: Vec<_> =
            present.chain(claims.iter().flatten().map(|(sequence, _)| *sequence)).collect();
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
            let listed = open.filter(|_| sequence == first);
            let claimed = claims
                .iter()
                .flatten()
                .filter(|claim| claim.0 == sequence)
                .map(|claim| claim.1)
                .max();
            let link = self.link(
                SegmentId { sequence, rewrite: 0 },
                listed,
                claimed.unwrap_or(0),
                capacity,
            )?;
            self.links.push(link);
        }
        // Segments are synced in order, so what vouches for one vouches for all before it.
        for index in (1..self.links.len()).rev() {
            if self.links[index].vouched != 0 {
                let whole = self.links[index].previous_len().unwrap_or(HEADER_LEN);
                let earlier = &mut self.links[index - 1].vouched;
                *earlier = whole.max(*earlier);
            }
        }
        Ok(())
    }

    fn link(
        &self,
        id: SegmentId,
        listed: Option<SegmentMeta>,
        mut vouched: u64,
        capacity: u64,
    ) -> Result<Link> {
        let (file_len, header) = read_header(self.dir, id)?;
        let ours = |header: &SegmentHeader| {
            (header.queue_id, header.id) == (self.facts.queue_id, id)
                && listed.is_none_or(|listed| listed.salt == header.salt)
        };
        let header = match header {
            Ok(header) if ours(&header) => header,
            // No crash leaves a whole header in the wrong file.
            Ok(_) => {
                return Err(self.dir.damaged(&id.file_name(), None, "it holds another segment"));
            }
            Err(fault) => return Ok(Link { id, file_len, opened: Err(fault), vouched }),
        };
        check_generation(self.dir, self.facts, header.generation)?;
        let segment = Arc::new(
            Segment::empty(self.dir, &header, capacity)
                .with_stale_check(crate::queue::observe::is_overtaken),
        );
        if let Some(listed) = listed.filter(|listed| listed.summary.len <= file_len) {
            segment.restore_offset_index(listed.summary);
        }
        if let Some(earlier) = self.earlier.iter().find(|e| (e.id, e.salt) == (id, header.salt)) {
            // Under `sync`, how far the rest is synced by now decides what readers may see.
            let known = if self.facts.dirty { Some(earlier.summary()) } else { earlier.synced() };
            known
                .filter(|known| known.len <= file_len)
                .inspect(|known| segment.inherit_offset_index(earlier, *known));
        }
        let mut cursor = cursor_at_end(&segment, file_len)?;
        let mut from = cursor.file_pos();
        while let Some((at, batch)) = cursor.find_next_header(from)? {
            (vouched, from) = (vouched.max(batch.synced_len.into()), at + batch.len());
        }
        Ok(Link { id, file_len, opened: Ok((segment.clone(), header)), vouched })
    }

    /// The segments of the chain as far as it is whole. What follows is noted as cut.
    fn follow(&mut self) -> Result<Vec<Arc<Segment>>> {
        let mut segments: Vec<Arc<Segment>> = Vec::new();
        for (index, link) in self.links.iter().enumerate() {
            let last = segments.last().map(|last| last.summary());
            let end = last.map_or(self.facts.sealed_end, |last| last.end);
            let joins = |header: &SegmentHeader| {
                header.base == end
                    && link.id.sequence == self.facts.open_sequence + segments.len() as u64
                    && last.is_none_or(|last| link.previous_len() == Some(last.len))
            };
            let tail = |bytes: Range<u64>| {
                let file = self.dir.path.join(link.id.file_name());
                (!bytes.is_empty()).then_some(CutTail { file, bytes })
            };
            match &link.opened {
                Ok((segment, header)) if joins(header) => {
                    let closed_at = self.links.get(index + 1).and_then(Link::previous_len);
                    let (len, written) = scan(segment, link, closed_at.unwrap_or(u64::MAX))?;
                    self.cut.extend(tail(len..written));
                    segments.push(segment.clone());
                }
                opened if link.vouched != 0 => {
                    let fault = opened.as_ref().err().unwrap_or(&DecodeError::Malformed(
                        "it does not follow the segment before it",
                    ));
                    return Err(self.dir.undecodable(
                        &link.id.file_name(),
                        Some(end..u64::MAX),
                        fault,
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
fn scan(segment: &Segment, link: &Link, limit: u64) -> Result<(u64, u64)> {
    let mut cursor = cursor_at_end(segment, link.file_len.min(limit))?;
    let mut append = Vec::new();
    let note_if_vouched = || {
        let summary = segment.summary();
        if summary.len <= link.vouched {
            segment.mark_synced(summary);
        }
    };
    note_if_vouched();
    let stop = loop {
        // A vouched body is checked when it is read. Damage there is no reason not to open.
        let next = cursor.next_header().and_then(|place| match place {
            Some(place) if place.file_pos >= link.vouched => {
                cursor.read_raw(&place).map(|_| Some(place))
            }
            place => Ok(place),
        });
        match next {
            Ok(Some(place)) => append.push(place.header),
            Ok(None) => break None,
            Err(error) if error.kind() == ErrorKind::Damaged => break Some(error),
            Err(error) => return Err(error),
        }
        if append.last().is_some_and(|last| !last.continued) {
            segment.publish_batches(&append);
            append.clear();
            note_if_vouched();
        }
    };
    let summary = segment.summary();
    if summary.len < link.vouched {
        let why = stop.map_or(DecodeError::Truncated, |_| DecodeError::Checksum);
        return Err(segment.decode_error(summary.len, summary.end..u64::MAX, &why));
    }
    Ok((summary.len, cursor.end_of_nonzero(summary.len)?))
}

/// The files that the queue made and no longer needs. There are none while anything is in doubt.
fn strays(
    dir: &Dir,
    facts: &ManifestState,
    names: &[String],
    segments: &[Arc<Segment>],
    end: u64,
    damage: Option<&Error>,
) -> Result<Vec<String>> {
    let listed: std::collections::HashSet<_> = segments.iter().map(|segment| segment.id).collect();
    let mut strays = Vec::new();
    for name in names {
        let segment = SegmentId::parse(name, ".seg");
        let id = segment.or_else(|| SegmentId::parse(name, ".idx"));
        if id.is_some_and(|id| !listed.contains(&id)) || name.ends_with(TEMPORARY) {
            strays.push(name.clone());
        }
        // A rewrite that the manifest has never heard of was cut short by a crash, or else the
        // manifest is older than it should be.
        if let Some(id) = segment.filter(|id| id.rewrite > facts.rewrites) {
            damage.cloned().map_or(Ok(()), Err)?;
            if let (_, Ok(header)) = read_header(dir, id)? {
                // A follower's end can fall, and an install is staged past it.
                let passes = facts.replica.is_none()
                    && matches!(header.origin, SegmentOrigin::Rewritten { end: covered } if covered > end);
                check_generation(dir, facts, if passes { u64::MAX } else { header.generation })?;
            }
        }
    }
    Ok(if damage.is_some() { Vec::new() } else { strays })
}
