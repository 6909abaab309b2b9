//! A log's three ends, and the event that fires when they move.
//!
//! Below `written` all is in a file, below `synced` on disk, and below `committed` readable.

use std::sync::Arc;
use std::sync::atomic::fence;

use event_listener::{Event, EventListener};

use crate::runtime::QueueJobs;
use crate::sync::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicBool, AtomicU64, Mutex};

pub(crate) struct Ends {
    written: AtomicU64,
    synced: AtomicU64,
    /// The end of what is as durable as the topic asks.
    acknowledged: AtomicU64,
    /// Set by the host of a replicated queue, and otherwise `u64::MAX`.
    high_watermark: AtomicU64,
    /// Whether the queue was split or merged, and so will never grow.
    has_children: AtomicBool,
    /// As in the manifest.
    vacant: AtomicBool,
    /// How often the host has discarded its content.
    discards: AtomicU64,
    /// Whether a transaction was ever seen in it. If not, no reader need look for one.
    has_transactions: AtomicBool,
    /// For each time that the log may have been truncated, the offset below which it was kept.
    truncations: Mutex<Vec<u64>>,
    /// The length of that list, which appends read without its lock.
    truncation_epoch: AtomicU64,
    changed: Event,
    /// Whether anyone has listened to `changed` since it last fired.
    has_listeners: AtomicBool,
    jobs: Arc<QueueJobs>,
}

impl Ends {
    pub(super) fn new(jobs: Arc<QueueJobs>) -> Self {
        Self {
            written: AtomicU64::new(0),
            synced: AtomicU64::new(0),
            acknowledged: AtomicU64::new(0),
            high_watermark: AtomicU64::new(u64::MAX),
            has_children: AtomicBool::new(false),
            vacant: AtomicBool::new(false),
            discards: AtomicU64::new(0),
            has_transactions: AtomicBool::new(false),
            truncations: Mutex::default(),
            truncation_epoch: AtomicU64::new(0),
            changed: Event::new(),
            has_listeners: AtomicBool::new(false),
            jobs,
        }
    }

    #[inline]
    pub(crate) fn written(&self) -> u64 {
        self.written.load(Acquire)
    }

    #[inline]
    pub(crate) fn synced(&self) -> u64 {
        self.synced.load(Acquire)
    }

    #[inline]
    pub(crate) fn acknowledged(&self) -> u64 {
        self.acknowledged.load(Acquire)
    }

    #[inline]
    pub(crate) fn high_watermark(&self) -> u64 {
        self.high_watermark.load(Acquire)
    }

    #[inline]
    pub(crate) fn committed(&self) -> u64 {
        self.acknowledged().min(self.high_watermark())
    }

    /// The end of what is both committed and synced.
    pub(crate) fn stable(&self) -> u64 {
        self.committed().min(self.synced())
    }

    #[inline]
    pub(crate) fn has_children(&self) -> bool {
        self.has_children.load(Acquire)
    }

    #[inline]
    pub(crate) fn has_transactions(&self) -> bool {
        self.has_transactions.load(Acquire)
    }

    pub(super) fn set_has_transactions(&self) {
        self.has_transactions.store(true, Release);
    }

    /// Whether the queue has children, and all its messages are here and committed.
    pub(crate) fn is_final(&self) -> bool {
        self.has_children() && !self.is_vacant() && self.committed() == self.written()
    }

    /// Whether the queue has children, and its messages are only on other replicas.
    pub(crate) fn is_vacant(&self) -> bool {
        self.has_children() && self.vacant.load(Acquire)
    }

    pub(super) fn set_vacant(&self, vacant: bool) {
        self.vacant.store(vacant, Release);
    }

    #[inline]
    pub(crate) fn discards(&self) -> u64 {
        self.discards.load(Acquire)
    }

    pub(super) fn record_discard(&self) {
        self.discards.fetch_add(1, AcqRel);
    }

    #[inline]
    pub(super) fn set_written(&self, end: u64) {
        self.written.store(end, Release);
    }

    #[inline]
    pub(super) fn set_acknowledged(&self, end: u64) {
        self.acknowledged.store(end, Release);
    }

    pub(super) fn advance_synced(&self, end: u64) {
        // In this order, whoever sees a message synced can read it.
        self.acknowledged.fetch_max(end, AcqRel);
        self.synced.fetch_max(end, AcqRel);
    }

    /// Sets the ends after a recovery or a truncation, while nobody appends or syncs.
    pub(super) fn reset(&self, written: u64, acknowledged: u64, synced: u64) {
        self.set_written(written);
        self.set_acknowledged(acknowledged);
        self.synced.store(synced, Release);
    }

    pub(crate) fn set_high_watermark(&self, offset: u64) {
        self.high_watermark.store(offset, Release);
    }

    pub(super) fn set_has_children(&self) {
        self.has_children.store(true, Release);
        self.notify();
    }

    /// Changes whenever messages that were written may have been dropped from the end.
    #[inline]
    pub(crate) fn truncation_epoch(&self) -> u64 {
        self.truncation_epoch.load(Acquire)
    }

    pub(super) fn record_truncation(&self, offset: u64) {
        let mut truncations = self.truncations.lock();
        truncations.push(offset);
        self.truncation_epoch.store(truncations.len() as u64, Release);
    }

    /// Whether anything below `end` may have been dropped since `epoch`.
    pub(super) fn was_truncated(&self, epoch: u64, end: u64) -> bool {
        self.truncations.lock()[epoch as usize..].iter().any(|kept| *kept < end)
    }

    /// Fires at the next move of an end, and at a failure, a change of role, a split or a close.
    pub(crate) fn listen(&self) -> EventListener {
        let listener = self.changed.listen();
        self.has_listeners.store(true, SeqCst);
        fence(SeqCst);
        listener
    }

    /// Wakes the listeners, and tells the scheduler. Firing an event takes a lock even if nobody
    /// listens. With the two fences, either a listener sees the change, or its flag is seen here.
    #[inline]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        self.jobs.notify();
        if self.has_listeners.load(Relaxed) && self.has_listeners.swap(false, SeqCst) {
            self.changed.notify(usize::MAX);
        }
    }
}
