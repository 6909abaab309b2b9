//! The messages that a listener has fetched and whose handlers have not returned.
//!
//! Each is either waiting or in flight. An attempt in flight takes one permit, and has an id that
//! is never reused. Once it is removed, its `Delivery` does nothing.

use std::collections::{HashMap, HashSet, VecDeque};
use std::thread::ThreadId;
use std::time::Duration;

use bytes::Bytes;

use crate::message::Message;

const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct DeliveryBuffer {
    permits: usize,
    waiting: VecDeque<Buffered>,
    in_flight: HashMap<u64, Buffered>,
    /// The keys of the messages in flight.
    busy_keys: HashSet<Bytes>,
    last_id: u64,
}

pub(super) struct Buffered {
    pub message: Message,
    /// Its last back-off, and when that ends.
    backoff: Duration,
    due: Duration,
    pub state: DeliveryState,
    /// Whether it was cancelled while its handler ran, in which case the outcome is ignored.
    pub cancelled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeliveryState {
    Submitting,
    /// The executor has dropped the delivery, and has yet to say whether it accepts it.
    Dropped,
    Accepted,
    Running(ThreadId),
}

impl DeliveryBuffer {
    pub(super) fn new(permits: usize) -> Self {
        Self { permits, ..Self::default() }
    }

    /// How many messages to fetch. Refilling only when nothing is waiting keeps the reads large.
    pub(super) fn fetch_size(&self) -> usize {
        if self.waiting.is_empty() { self.permits } else { 0 }
    }

    pub(super) fn push(&mut self, message: Message) {
        let (backoff, due, state) = (Duration::ZERO, Duration::ZERO, DeliveryState::Submitting);
        self.waiting.push_back(Buffered { message, backoff, due, state, cancelled: false });
    }

    /// When the first message's back-off ends, if that is later than `now`.
    pub(super) fn next_retry(&self, now: Duration) -> Option<Duration> {
        self.waiting.front().map(|first| first.due).filter(|due| *due > now)
    }

    /// Puts the first message that is still `wanted` in flight, if it may go now.
    pub(super) fn dispatch(
        &mut self,
        now: Duration,
        mut wanted: impl FnMut(&Message) -> bool,
    ) -> Option<u64> {
        while !wanted(&self.waiting.front()?.message) {
            self.waiting.pop_front();
        }
        let Buffered { message, due, .. } = self.waiting.front()?;
        let key_is_busy = message.key().is_some_and(|key| self.busy_keys.contains(key));
        if *due > now || key_is_busy || self.in_flight.len() >= self.permits {
            return None;
        }
        self.busy_keys.extend(message.key().map(|key| message.bytes.slice_ref(key)));
        self.last_id += 1;
        self.in_flight.insert(self.last_id, self.waiting.pop_front()?);
        Some(self.last_id)
    }

    pub(super) fn attempt(&mut self, id: u64) -> Option<&mut Buffered> {
        self.in_flight.get_mut(&id)
    }

    /// Ends an attempt, which frees its permit and its key.
    pub(super) fn complete(&mut self, id: u64) -> Option<Buffered> {
        let attempt = self.in_flight.remove(&id)?;
        attempt.message.key().map(|key| self.busy_keys.remove(key));
        Some(attempt)
    }

    /// Ends an attempt, and puts its message first in line for after a back-off. That keeps its
    /// key's order, since no other message of the key could be dispatched meanwhile.
    pub(super) fn retry(&mut self, id: u64, now: Duration) {
        if let Some(buffered) = self.complete(id).filter(|it| !it.cancelled) {
            let backoff = (2 * buffered.backoff).clamp(MIN_BACKOFF, MAX_BACKOFF);
            let (due, state) = (now.saturating_add(backoff), DeliveryState::Submitting);
            self.waiting.push_front(Buffered { backoff, due, state, ..buffered });
        }
    }

    /// Drops the messages that are no longer `wanted`. A running handler keeps its key busy.
    pub(super) fn cancel(&mut self, mut wanted: impl FnMut(&Message) -> bool) {
        self.waiting.retain(|it| wanted(&it.message));
        self.in_flight.retain(|_, attempt| {
            let unwanted = !wanted(&attempt.message);
            attempt.cancelled |= unwanted;
            let keep = !unwanted || matches!(attempt.state, DeliveryState::Running(_));
            attempt.message.key().filter(|_| !keep).map(|key| self.busy_keys.remove(key));
            keep
        });
    }

    pub(super) fn has_handler_on_other_thread(&self) -> bool {
        let here = std::thread::current().id();
        let mut states = self.in_flight.values().map(|attempt| attempt.state);
        states.any(|state| matches!(state, DeliveryState::Running(on) if on != here))
    }
}
