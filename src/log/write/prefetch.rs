//! What the next append to a log will touch in memory.
//!
//! With many queues all of that has left the processor's caches, and each piece is found through
//! another. A batch for many queues loads them ahead, so that the misses overlap.

use crate::disk::{Address, SharedAddress};
use crate::log::Log;
use crate::segment::Segment;

#[derive(Default)]
pub(in crate::log) struct AppendAddresses {
    pub(super) segment: SharedAddress,
    pub(super) segment_end: SharedAddress,
    /// The handles of the two mappings.
    pub(super) mappings: [SharedAddress; 2],
    pub(super) sync_hint: SharedAddress,
    pub(super) observer: SharedAddress,
    pub(super) observer_end: SharedAddress,
}

/// The first step, which loads the log itself.
#[inline]
pub(crate) fn prefetch_log(log: &Log) {
    Address::of(log).prefetch(size_of::<Log>());
}

/// The second step, for an append of about `bytes`.
#[inline]
pub(crate) fn prefetch_append(log: &Log, bytes: usize) {
    let next = &log.addresses;
    next.segment.get().prefetch(size_of::<Segment>());
    next.segment_end.get().prefetch(bytes);
    next.observer.get().prefetch(192);
    let small = next.mappings.iter().chain([&next.sync_hint, &next.observer_end]);
    small.for_each(|address| address.get().prefetch(0));
    Address::of(&*log.jobs).prefetch(128);
}
