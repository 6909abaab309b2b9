//! The events that a watch has read and not returned, and the token for those that it has.

use std::collections::VecDeque;

use super::delivered_keys::{LowestOffsets, lower_to};
use super::{TableEvent, WatchToken};
use crate::config::Routing;
use crate::error::{Error, Result};
use crate::log::Checkpoint;

/// Something to return, or a change to the token that holds once all before it was returned.
pub(super) enum Step {
    /// For a change from the log, `next` is where its queue is read after it.
    Event {
        event: TableEvent,
        next: Option<u64>,
    },
    Error(Error),
    /// No event that is still to be returned comes from below these positions.
    Positions(Checkpoint),
    /// The bounds that events only lower are these again.
    Held {
        lowest: LowestOffsets,
        unconfirmed_time: Option<i64>,
    },
    ScanEnded,
}

impl Step {
    /// An event that moves no position.
    pub(super) fn of(event: TableEvent) -> Self {
        Self::Event { event, next: None }
    }

    pub(super) fn is_returned(&self) -> bool {
        matches!(self, Self::Event { .. } | Self::Error(_))
    }
}

pub(super) struct ReadAhead {
    pub steps: VecDeque<Step>,
    pub token: WatchToken,
    /// For a watch of one key, the topic's routing. Its token says exactly where the values are.
    pub one_key: Option<Routing>,
}

impl ReadAhead {
    /// The next event or error. The token then covers it, and all up to the one after.
    pub(super) fn pop(&mut self) -> Option<Result<TableEvent>> {
        let mut popped = None;
        while popped.is_none() || self.steps.front().is_some_and(|step| !step.is_returned()) {
            let token = &mut self.token.0;
            match self.steps.pop_front()? {
                Step::Event { event, next } => {
                    self.record(&event, next);
                    popped = Some(Ok(event));
                }
                Step::Error(error) => popped = Some(Err(error)),
                Step::Positions(checkpoint) => self.token.set_positions(&checkpoint),
                Step::Held { lowest, unconfirmed_time } => {
                    (token.lowest_held, token.unconfirmed_time) = (lowest, unconfirmed_time);
                }
                Step::ScanEnded => token.is_partial = false,
            }
        }
        popped
    }

    fn record(&mut self, event: &TableEvent, next: Option<u64>) {
        let (queue, value_offset) = match event {
            TableEvent::Put(message) => (message.queue(), Some(message.offset())),
            TableEvent::Removed { queue, .. } => (*queue, None),
            TableEvent::CaughtUp => return,
        };
        let token = &mut self.token.0;
        match self.one_key {
            Some(Routing::Key) => token.lowest_held.clear(),
            Some(_) => _ = token.lowest_held.remove(&queue),
            None => {}
        }
        if let Some(offset) = value_offset {
            lower_to(&mut token.lowest_held, (queue, offset));
        }
        if let Some((position, next)) = token.positions.get_mut(&queue).zip(next) {
            position.offset = next;
        }
    }
}
