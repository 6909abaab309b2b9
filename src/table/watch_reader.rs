//! Reads a watch's events: first from a scan, and then from the log.

use std::collections::VecDeque;
use std::time::Duration;

use event_listener::EventListener;

use super::TableEvent;
use super::event_filter::EventFilter;
use super::log_starts::LogStarts;
use super::read_ahead::Step;
use super::unconfirmed_expiry::UnconfirmedExpiry;
use crate::api::Topic;
use crate::consumer::{Consumer, Polled};
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;

/// The most messages that are read ahead.
const READ_AHEAD_MESSAGES: usize = 1024;

pub(super) const UNNAMED_KEYS: &str =
    "keys that a watch has shown may have gone by retention, a trim or a dropped queue";
pub(super) const CLOCK_WAS_AHEAD: &str =
    "the clock was ahead when a watch left out values as expired";

pub(super) type CurrentValues = Box<dyn Iterator<Item = Result<Message>> + Send + Sync>;

pub(super) struct WatchReader {
    pub filter: EventFilter,
    /// The scan holds its snapshot, so tombstones that are written meanwhile stay readable.
    pub current: Option<CurrentValues>,
    /// For a resumed watch, until it has caught up. Its consumer is bounded meanwhile.
    pub backlog: Option<Backlog>,
    pub consumer: Consumer,
    pub starts: LogStarts,
    pub expiry: UnconfirmedExpiry,
    /// Whether keys in `delivered` may be below `starts`.
    pub trimmed: bool,
    /// The most bytes of messages to read ahead, if the host has set a limit.
    pub max_bytes: Option<usize>,
    /// Some current values or some removals were never given, so no event may follow.
    pub failure: Option<Error>,
}

pub(super) struct Backlog {
    /// The starts from before the consumer's bounds were set.
    pub starts: LogStarts,
    /// Whether the keys that the client holds were read from the log, but for those that compaction
    /// had removed. Each of these has a newer message within the bounds.
    pub has_recalled_keys: bool,
    /// Whether the last poll has got nowhere, so that the next must wait.
    pub is_stalled: bool,
}

/// Whether to read again when a read has brought no event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    More,
    /// The time is up, or it was woken.
    Idle,
}

/// How much of a scan to read at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ScanAhead {
    OneValue,
    ToLimit,
}

impl WatchReader {
    /// Reads once, and waits at most `timeout` for a change.
    pub(super) fn read(
        &mut self,
        timeout: Duration,
        ahead: ScanAhead,
        steps: &mut VecDeque<Step>,
    ) -> Outcome {
        let outcome = match &self.failure {
            Some(error) => Err(error.clone()),
            None if self.current.is_some() => self.scan(ahead, steps).map(|()| Outcome::More),
            None => self.read_changes(timeout, steps),
        };
        outcome.unwrap_or_else(|error| {
            steps.push_back(Step::Error(error));
            Outcome::Idle
        })
    }

    fn scan(&mut self, ahead: ScanAhead, steps: &mut VecDeque<Step>) -> Result<()> {
        let mut messages = if ahead == ScanAhead::OneValue { 1 } else { self.max_messages() };
        let mut bytes = self.max_bytes.unwrap_or(usize::MAX).max(1);
        while messages > 0 && bytes > 0 {
            let Some(message) = self.current.as_mut().and_then(Iterator::next) else {
                self.current = None;
                steps.push_back(Step::ScanEnded);
                steps.extend(self.backlog.is_none().then(|| Step::of(TableEvent::CaughtUp)));
                break;
            };
            let message = message.map_err(|error| self.fail(error))?;
            if let Some(event @ TableEvent::Put(_)) = self.filter.event_for(message.as_ref()) {
                (messages, bytes) = (messages - 1, bytes.saturating_sub(message.bytes.len()));
                steps.push_back(Step::of(self.within_limit(event)));
            }
        }
        Ok(())
    }

    fn read_changes(&mut self, timeout: Duration, steps: &mut VecDeque<Step>) -> Result<Outcome> {
        if self.expiry.may_be_live(self.consumer.topic()) {
            return Err(self.fail(position_lost(self.topic(), CLOCK_WAS_AHEAD)));
        }
        // Neither removals that are due nor the end of a backlog must wait for a message.
        let changed = self.refresh_starts(steps)?;
        let hurry = (changed && self.trimmed)
            || steps.iter().any(Step::is_returned)
            || self.backlog.as_ref().is_some_and(|backlog| !backlog.is_stalled);
        let (wait, version) = (if hurry { Duration::ZERO } else { timeout }, self.starts.version);
        let before = self.backlog.as_ref().map(|_| self.consumer.checkpoint());
        let polled = self.consumer.poll_unless_changed(self.max_messages(), wait, Some(version))?;
        let Some(polled) = polled else { return Ok(Outcome::More) };
        self.push_changes(&polled, steps);
        let mut has_more = false;
        if let Some(backlog) = &mut self.backlog {
            has_more = before != Some(self.consumer.checkpoint());
            backlog.is_stalled = !has_more;
        }
        // Only now is it known which of the trimmed keys have no newer value.
        if polled.is_caught_up() {
            if let Some(backlog) = self.backlog.take() {
                self.end_backlog(&backlog, steps)?;
            } else if std::mem::take(&mut self.trimmed) {
                let removals = self.filter.delivered.remove_trimmed(&self.starts);
                self.push_removals(removals, steps)?;
            }
        }
        let (lowest, unconfirmed_time) = (self.filter.delivered.lowest(), self.expiry.time());
        steps.push_back(Step::Held { lowest, unconfirmed_time });
        let is_idle = (polled.is_empty() && wait == timeout && !has_more)
            || (polled.is_caught_up() && timeout.is_zero());
        Ok(if is_idle { Outcome::Idle } else { Outcome::More })
    }

    /// Queues the events of a poll, each with the offset at which its queue's next one is.
    ///
    /// The positions come from after the poll, in which a parent may have been finished without a
    /// message. A consumer that found a child ahead of its parent would read the child again.
    fn push_changes(&mut self, polled: &Polled, steps: &mut VecDeque<Step>) {
        let mut events = Vec::new();
        for message in polled {
            let event = self.filter.event_for(message).map(|event| self.within_limit(event));
            events.extend(event.map(|event| (event, message.queue(), message.offset())));
        }
        let (mut positions, mut reversed) = (self.consumer.checkpoint(), Vec::new());
        for (event, queue, offset) in events.into_iter().rev() {
            let after = positions.get(queue);
            after.into_iter().for_each(|after| positions.put(after.at(offset)));
            reversed.push(Step::Event { event, next: after.map(|after| after.offset()) });
        }
        steps.push_back(Step::Positions(positions));
        steps.extend(reversed.into_iter().rev());
    }

    fn end_backlog(&mut self, backlog: &Backlog, steps: &mut VecDeque<Step>) -> Result<()> {
        self.consumer.remove_bounds();
        if backlog.has_recalled_keys {
            self.filter.delivered.clear_unnamed();
        }
        // A key that was trimmed later may have a newer value beyond the bounds.
        let removals = self.filter.delivered.remove_trimmed(&backlog.starts);
        self.push_removals(removals, steps)?;
        steps.push_back(Step::of(TableEvent::CaughtUp));
        if self.trimmed {
            // The next read then takes the trim for new, and does not wait.
            self.starts.version = backlog.starts.version;
        }
        Ok(())
    }

    /// Picks up trims and dropped queues. True if there may have been any.
    fn refresh_starts(&mut self, steps: &mut VecDeque<Step>) -> Result<bool> {
        if self.starts.version == self.topic().inner.changes() {
            return Ok(false);
        }
        let starts = LogStarts::of(self.consumer.topic(), &self.starts.covered)?;
        let earlier = std::mem::replace(&mut self.starts, starts);
        let Self { filter: EventFilter { delivered, .. }, starts, .. } = self;
        self.trimmed |= delivered.may_be_trimmed(starts);
        let is_lost = delivered.has_unnamed(|(queue, offset)| starts.is_trimmed(queue, offset));
        let removals = delivered.remove_dropped(&earlier, starts).filter(|_| !is_lost);
        self.push_removals(removals, steps).map(|()| true)
    }

    /// Queues the removals of keys that went without a tombstone, or fails if they are unknown.
    fn push_removals(
        &mut self,
        removals: Option<Vec<TableEvent>>,
        steps: &mut VecDeque<Step>,
    ) -> Result<()> {
        let removals =
            removals.ok_or_else(|| self.fail(position_lost(self.topic(), UNNAMED_KEYS)))?;
        steps.extend(removals.into_iter().map(Step::of));
        Ok(())
    }

    /// Fails the watch permanently.
    fn fail(&mut self, error: Error) -> Error {
        self.current = None;
        self.failure.insert(error).clone()
    }

    /// A message keeps all of its batch in memory, so under a limit it is copied.
    fn within_limit(&self, event: TableEvent) -> TableEvent {
        match event {
            TableEvent::Put(it) if self.max_bytes.is_some() => TableEvent::Put(it.detach()),
            event => event,
        }
    }

    /// The events themselves may take as many bytes as their messages.
    fn max_messages(&self) -> usize {
        (self.max_bytes.unwrap_or(usize::MAX) / size_of::<Step>()).clamp(1, READ_AHEAD_MESSAGES)
    }

    pub(super) fn topic(&self) -> &Topic {
        self.consumer.topic()
    }

    /// Whether reads since the last call have left more to read, or changed its [`Self::events`].
    pub(super) fn take_has_more(&mut self) -> bool {
        std::mem::take(&mut self.consumer.has_more)
    }

    /// The events after which a read might bring something new.
    pub(super) fn events(&self) -> Vec<EventListener> {
        let trimmed = self.topic().inner.trimmed().listen();
        self.consumer.events(self.max_messages()).into_iter().chain([trimmed]).collect()
    }
}

pub(super) fn position_lost(topic: &Topic, why: &str) -> Error {
    let text = format_args!("{why}; rebuild from the beginning");
    topic.inner.dir.error(ErrorKind::PositionLost, text)
}
