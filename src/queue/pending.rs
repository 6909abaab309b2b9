//! Waiting for a sync, a commit or new messages: by blocking, or as a future for any runtime.

use std::future::Future;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use event_listener::EventListener;

use super::{Log, Role};
use crate::config::Durability;
use crate::error::{ErrorKind, Outcome, Result};
use crate::sync::Ordering;

/// The wait is bounded because the writer's own thread may be the one that moves the high watermark.
const WITHHELD_WAIT: Duration = Duration::from_secs(1);

/// An append that has its offsets and is not yet acknowledged. Dropping it cancels nothing.
#[derive(Clone)]
#[must_use = "an append is acknowledged only once it was waited for"]
pub struct Pending {
    log: Arc<Log>,
    offsets: Range<u64>,
    term: Term,
    durability: Durability,
}

/// The state of a log under which an append was made.
#[derive(Clone, Copy)]
pub(crate) struct Term {
    /// The length of its list of cuts.
    pub era: usize,
    pub role: Role,
    pub epoch: u32,
}

#[derive(Clone, Copy)]
enum Goal {
    /// A committed end past this offset.
    Arrival(u64),
    /// A written end past this offset.
    Written(u64),
    Synced {
        end: u64,
        term: Term,
    },
    Committed {
        end: u64,
        term: Term,
    },
}

/// A future that resolves to the end that it waited for: the synced end for a sync, the written end
/// for a follower's fetch, and the committed end otherwise.
///
/// It is `Send + 'static`, needs no runtime, does no I/O when polled, and is safe to drop.
///
/// ```
/// use lastword::{Messages, Queue, ReadOptions, Result};
///
/// async fn long_poll(queue: &Queue, offset: u64) -> Result<Messages> {
///     queue.arrival(offset).await?;
///     queue.read(offset, ReadOptions::default())
/// }
/// ```
#[must_use = "a future does nothing unless it is polled or waited for"]
pub struct Waiting {
    log: Arc<Log>,
    goal: Goal,
    listener: Option<EventListener>,
}

impl Pending {
    #[inline]
    pub(super) fn new(
        log: Arc<Log>,
        offsets: Range<u64>,
        term: Term,
        durability: Durability,
    ) -> Self {
        Self { log, offsets, term, durability }
    }

    /// The number of the queue that took the messages.
    pub fn queue(&self) -> u32 {
        self.log.number
    }

    /// The offsets that the messages were given.
    pub fn offsets(&self) -> Range<u64> {
        self.offsets.clone()
    }

    /// Blocks until the append is as durable as its topic asks, and syncs if nobody else is.
    #[inline]
    pub fn wait(&self) -> Result<()> {
        if self.durability != Durability::Sync {
            return Ok(());
        }
        let synced = self.log.sync_to(self.offsets.end);
        let reached = self.log.reached(Goal::Synced { end: self.offsets.end, term: self.term });
        reached
            .map_or(synced, |reached| reached.map(drop))
            .map_err(|error| error.with_outcome(Outcome::Unknown))
    }

    /// Resolves when the messages are on disk, and asks for that to be soon, whatever the
    /// topic's durability.
    pub fn synced(&self) -> Waiting {
        if self.log.synced() < self.offsets.end {
            self.log.sync_soon();
        }
        self.waiting(Goal::Synced { end: self.offsets.end, term: self.term })
    }

    /// Resolves when readers can see the messages: they are as durable as the topic asks, and
    /// below the host's high watermark if there is one.
    ///
    /// If the queue's role or epoch changes first, it fails with [`ErrorKind::Fenced`] and an
    /// unknown outcome: the next leader may or may not have the messages.
    pub fn committed(&self) -> Waiting {
        self.waiting(Goal::Committed { end: self.offsets.end, term: self.term })
    }

    /// Has the background do the sync that [`Pending::wait`] would.
    pub(crate) fn in_background(self) -> Self {
        if self.durability == Durability::Sync {
            self.log.sync_soon();
        }
        self
    }

    /// Starts writing out what [`Pending::wait`] will sync, so that several syncs overlap.
    pub(crate) fn start_writeback(&self) {
        if self.durability == Durability::Sync {
            self.log.start_writeback();
        }
    }

    fn waiting(&self, goal: Goal) -> Waiting {
        Waiting { log: self.log.clone(), goal, listener: None }
    }
}

impl Waiting {
    /// Blocks for at most `timeout` on the engine's clock. `None` if that ran out.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<u64>> {
        let env = self.log.env();
        env.wait_on(|| self.log.listen(), env.deadline(timeout), || self.log.reached(self.goal))
            .transpose()
    }
}

impl Future for Waiting {
    type Output = Result<u64>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            if let Some(result) = self.log.reached(self.goal) {
                return Poll::Ready(result);
            }
            // The goal is tested again after each new listener, so no wake-up falls between.
            match &mut self.listener {
                None => self.listener = Some(self.log.listen()),
                Some(listener) => {
                    std::task::ready!(Pin::new(listener).poll(context));
                    self.listener = None;
                }
            }
        }
    }
}

impl Log {
    /// Resolves when the committed end has passed `offset`.
    pub(crate) fn arrival(self: &Arc<Self>, offset: u64) -> Waiting {
        Waiting { log: self.clone(), goal: Goal::Arrival(offset), listener: None }
    }

    /// Resolves when the written end has passed `offset`.
    pub(crate) fn arrival_of_written(self: &Arc<Self>, offset: u64) -> Waiting {
        Waiting { log: self.clone(), goal: Goal::Written(offset), listener: None }
    }

    /// Changes whenever messages that were written may have been taken back.
    pub(crate) fn era(&self) -> usize {
        self.cuts.lock().len()
    }

    fn reached(&self, goal: Goal) -> Option<Result<u64>> {
        let deposed = matches!(goal, Goal::Committed { end, term } if self.is_deposed(end, term));
        let (now, end, Term { era, .. }) = match goal {
            Goal::Arrival(offset) => return self.arrived(offset),
            Goal::Written(offset) => return self.was_written(offset),
            Goal::Synced { end, term } => (self.synced(), end, term),
            Goal::Committed { end, term } => (self.committed(), end, term),
        };
        // The end was read first: if it has passed these offsets with other messages, a cut shows.
        let failure = if self.cuts.lock()[era..].iter().any(|kept| *kept < end) {
            self.dir.error(ErrorKind::Interrupted, "it was reopened or truncated under the append")
        } else if now >= end {
            return Some(Ok(now));
        } else {
            let text = "its role or epoch changed before the append was committed";
            self.failure().or_else(|| deposed.then(|| self.dir.error(ErrorKind::Fenced, text)))?
        };
        Some(Err(failure.with_outcome(Outcome::Unknown)))
    }

    /// Whether the role has ended under which the high watermark was to reach `end`.
    fn is_deposed(&self, end: u64, term: Term) -> bool {
        let is_above = || self.high_watermark.load(Ordering::Acquire) < end;
        let has_ended = || term.role == Role::Passive || self.role() != (term.role, term.epoch);
        term.role != Role::Alone && has_ended() && is_above()
    }

    /// For a writer whose condition has failed on the message at `offset`. While that is above the
    /// high watermark the writer is told only its offset. One who meets it again needs the message
    /// itself and would spin, so this waits a while for it to be committed.
    pub(crate) fn await_withheld(self: &Arc<Self>, offset: u64) {
        let (mut writer, committed) = (self.writer.lock(), self.committed());
        if offset < committed {
            return;
        }
        writer.withheld = writer.withheld.split_off(&committed);
        let (is_first, term) = (writer.withheld.insert(offset), writer.term());
        drop(writer);
        if !is_first {
            let goal = Goal::Committed { end: offset + 1, term };
            // Whatever ends the wait early also fails the writer's next attempt.
            _ = Waiting { log: self.clone(), goal, listener: None }.wait_timeout(WITHHELD_WAIT);
        }
    }

    fn was_written(&self, offset: u64) -> Option<Result<u64>> {
        let over = self.has_children() || self.role().0 != Role::Leader;
        let end = self.written();
        self.failure().map(Err).or((end > offset || over).then_some(Ok(end)))
    }

    /// A sealed queue will bring nothing more, so nobody waits at its end.
    fn arrived(&self, offset: u64) -> Option<Result<u64>> {
        let arrived = |end: u64| end > offset || self.is_finished();
        self.view().map(|view| arrived(view.end).then(|| self.committed())).transpose()
    }
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending")
            .field("queue", &self.queue())
            .field("offsets", &self.offsets)
            .finish()
    }
}

impl std::fmt::Debug for Waiting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Waiting").field("queue", &self.log.number).finish_non_exhaustive()
    }
}
