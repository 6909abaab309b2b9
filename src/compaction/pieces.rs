//! Rewrites a segment whose survivors do not fit on the disk, a piece at a time from its end.
//!
//! Each step copies the survivors of the last piece to a new segment, commits the old one as
//! ending where that piece began, and cuts its file there. So a step gives back at least the room
//! that it took.

use std::sync::Arc;

use super::rewrite::{Rewrite, Sieve};
use super::room::Room;
use crate::disk::Sharing;
use crate::error::{ErrorKind, Outcome, Result};
use crate::format::manifest::Watermarks;
use crate::format::segment::SegmentSummary;
use crate::log::Log;
use crate::runtime::ThrottleFn;
use crate::segment::{Segment, SegmentCursor};

/// A place between two batches.
struct Boundary {
    /// Of all before it.
    front: SegmentSummary,
    /// The bytes of the batches before it that may have a survivor.
    kept: u64,
}

/// From the segment's start to its end.
fn boundaries(segment: &Segment, sieve: &Sieve<'_>) -> Result<Vec<Boundary>> {
    let (mut front, mut kept) = (SegmentSummary::empty(segment.base), 0);
    let mut all = vec![Boundary { front, kept }];
    let mut cursor = SegmentCursor::new(segment, segment.first_index_entry())?;
    while let Some(place) = cursor.next_header()? {
        front.add(&place.header);
        kept += if sieve.keeps_nothing_of(&place) { 0 } else { place.header.len() };
        if front.len >= all[all.len() - 1].front.len + segment.dir().env.tuning.split_spacing_bytes
            || front.len == segment.summary().len
        {
            all.push(Boundary { front, kept });
        }
    }
    Ok(all)
}

/// The boundary at which the next piece of what `bounds` span begins, if any piece fits in `most`.
fn next_piece(bounds: &[Boundary], room: &Room, most: u64, least: u64) -> Option<usize> {
    let (end, earlier) = bounds.split_last()?;
    let within = |bytes: u64| {
        let first = earlier.partition_point(|bound| end.kept - bound.kept > bytes.min(most));
        (first < earlier.len()).then_some(first)
    };
    // Where there is much, the engine's own records keep some of it meanwhile.
    let modest = (room.free / 2).max(room.with_reserve - room.free);
    let first = within(modest).or_else(|| within(room.with_reserve))?;
    (first == 0 || room.with_reserve >= least).then_some(first)
}

/// How far a rewrite in pieces has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// It took one step.
    Whole,
    /// All but the first piece have kept their tombstones, since those go in offset order.
    Split,
    /// A front is left as it was.
    Stuck,
}

/// Puts the survivors of a sealed segment in its place. `rewrite` has no step under way.
pub(super) fn rewrite(
    log: &Log,
    rewrite: &mut Rewrite<'_>,
    segment: &Arc<Segment>,
    mut sieve: Sieve<'_>,
    note: impl Fn(&mut Watermarks),
    pace: ThrottleFn<'_>,
) -> Result<Reach> {
    if let Some((survey, part)) = &mut sieve.survey {
        survey.load_part(*part, pace)?;
    }
    let (mut bounds, mut segment) = (boundaries(segment, &sieve)?, segment.clone());
    let (mut most, mut reach, drop_below) = (u64::MAX, Reach::Whole, sieve.drop_below);
    loop {
        let room = Room::of(log);
        let Some(first) = next_piece(&bounds, &room, most, log.env().tuning.min_split_space_bytes)
        else {
            return Ok(Reach::Stuck);
        };
        match (log.obsolete.sharing(&segment), first) {
            (Sharing::Exclusive, _) | (Sharing::Unknown, 0) => {}
            _ => return Ok(Reach::Stuck),
        }
        let bytes = bounds[bounds.len() - 1].kept - bounds[first].kept;
        let front = (first != 0).then(|| Arc::new(segment.prefix(bounds[first].front)));
        let _loan = (bytes > room.free).then(|| log.env().space.reserve.lend());
        sieve.drop_below = if first == 0 { drop_below } else { 0 };
        let taken = rewrite.take_after(front.clone(), &segment, &mut sieve, pace);
        match (taken.and_then(|()| rewrite.commit(&note)), front) {
            (Ok(()), None) => return Ok(reach),
            (Ok(()), Some(front)) => {
                bounds.truncate(first + 1);
                (segment, reach) = (front, Reach::Split);
            }
            (Err(error), _)
                if (error.kind(), error.outcome())
                    == (ErrorKind::DiskFull, Outcome::NotWritten)
                    && bytes != 0 =>
            {
                rewrite.abandon();
                most = bytes / 2;
            }
            (Err(error), _) => {
                // The reserve must find its space free again.
                rewrite.abandon();
                return Err(error);
            }
        }
    }
}
