//! Whether a step of compaction fits on the disk.
//!
//! A step may use the room that writers leave only if its input's space then comes back. That is
//! not so while a snapshot, a backup's link or a reader's mapping keeps the input's file.

use std::sync::Arc;

use crate::disk::Sharing;
use crate::error::Error;
use crate::fs::Purpose;
use crate::log::Log;
use crate::segment::Segment;

/// How a segment can be rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    Whole,
    /// With the store's reserve, or a piece at a time.
    InPieces,
    Not,
}

/// The free space that an output of `bytes` needs, with its index and its last block.
fn with_overhead(bytes: u64) -> u64 {
    bytes + bytes / 256 + (8 << 10)
}

/// Whether `bytes` can be written in place of `inputs` in one step.
pub(super) fn fits(log: &Log, inputs: &[Arc<Segment>], bytes: u64) -> bool {
    let (env, needed) = (log.env(), with_overhead(bytes));
    if bytes == 0 || needed <= env.space.spare_bytes(Purpose::Data) {
        return true;
    }
    let room = |input| match log.obsolete.sharing(input) {
        Sharing::Exclusive | Sharing::Unknown => env.space.free_bytes(),
        // Most readers let go at once, so they may cost some of the room.
        Sharing::Open => env.space.spare_bytes(Purpose::Tombstones),
        Sharing::Linked => 0,
    };
    inputs.iter().all(|input| needed <= room(input))
}

/// How a segment whose survivors take `bytes` can be rewritten.
pub(super) fn fit(log: &Log, segment: &Arc<Segment>, bytes: u64) -> Fit {
    if fits(log, std::slice::from_ref(segment), bytes) {
        return Fit::Whole;
    }
    match log.obsolete.sharing(segment) {
        Sharing::Exclusive => Fit::InPieces,
        Sharing::Unknown if bytes <= Room::of(log).with_reserve => Fit::InPieces,
        _ => Fit::Not,
    }
}

/// The longest output that leaves room for its commit.
pub(super) struct Room {
    pub free: u64,
    pub with_reserve: u64,
}

impl Room {
    pub(super) fn of(log: &Log) -> Self {
        let env = log.env();
        let manifest = (16 << 10) + 128 * log.current().segments.len() as u64;
        let output = |room: u64| {
            let room = room.min(u32::MAX.into());
            room.saturating_sub(with_overhead(room) - room + manifest)
        };
        let (free, reserve) = (env.space.free_bytes(), env.space.reserve.len());
        Self { free: output(free), with_reserve: output(free.saturating_add(reserve)) }
    }
}

/// The error for a pass that has had to leave `segment` as it is.
pub(super) fn too_little(log: &Log, segment: &Segment) -> Error {
    let why = match log.obsolete.sharing(segment) {
        Sharing::Linked => "a snapshot or a backup's link keeps its space in use",
        Sharing::Open => "a reader keeps its space in use",
        Sharing::Exclusive | Sharing::Unknown => "too little is free",
    };
    let text = format_args!("the disk is too full to rewrite {}: {why}", segment.file.name);
    log.dir.error(crate::error::ErrorKind::DiskFull, text)
}
