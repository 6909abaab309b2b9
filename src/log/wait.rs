//! Waiting for a sync, a commit or new messages: by blocking, or as a future for any runtime.

use std::future::Future;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use event_listener::EventListener;

use super::write::{Waiter, with_writeback_ahead};
use super::{FencingToken, Isolation, Log, Role, View};
use crate::config::Durability;
use crate::debug::impl_debug;
use crate::error::{ErrorKind, Outcome, Result};

/// An append that has its offsets and is not yet acknowledged. Dropping it cancels nothing.
#[derive(Clone)]
#[must_use = "an append is acknowledged only once it was waited for"]
pub struct Pending {
    log: Arc<Log>,
    offsets: Range<u64>,
    token: FencingToken,
    durability: Durability,
}

#[derive(Clone, Copy)]
pub(crate) enum Goal {
    /// Something past this offset for such a reader.
    Arrival(u64, Isolation),
    /// A written end past this offset.
    Written(u64),
    /// That an append with this token is synced up to this end.
    Synced(u64, FencingToken),
    Committed(u64, FencingToken),
}

/// A future that resolves to the end that it waited for: the synced end for a sync, the written end
/// for a follower's fetch, the end that a read would give for an arrival, and else the committed end.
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
    /// The log's count of discards when the wait began.
    discards: u64,
    listener: Option<EventListener>,
}

impl Pending {
    #[inline]
    pub(crate) fn new(
        log: Arc<Log>,
        offsets: Range<u64>,
        token: FencingToken,
        mode: Durability,
    ) -> Self {
        Self { log, offsets, token, durability: mode }
    }

    /// The number of the queue that took the messages.
    pub fn queue(&self) -> u32 {
        self.log.number
    }

    pub(crate) fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// That of its queue when it was written.
    pub(crate) fn role(&self) -> Role {
        self.token.role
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
        self.log.context.commit.sync([(&self.log, self.offsets.end)].into_iter(), Waiter::Writer);
        wait_for_sync(&self.log, self.offsets.end, self.token)
    }

    /// [`Pending::wait`] for appends to one store, which share a sync as far as they can.
    pub(crate) fn wait_for_all(all: &[Self]) -> Result<()> {
        let waiting = all.iter().filter(|it| it.durability == Durability::Sync);
        let Some(first) = waiting.clone().next() else { return Ok(()) };
        let goals = waiting.clone().map(|it| (&it.log, it.offsets.end));
        first.log.context.commit.sync(goals, Waiter::Writer);
        let wait = |it: &Self| wait_for_sync(&it.log, it.offsets.end, it.token);
        let left: Vec<_> = waiting.clone().filter(|it| !it.is_synced()).collect();
        let synced = with_writeback_ahead(&left, |it| &it.log).map(|it| wait(it));
        synced.fold(Ok(()), Result::and).and_then(|()| waiting.map(wait).fold(Ok(()), Result::and))
    }

    /// The same append, which is acknowledged only by a sync whatever its topic asks.
    pub(crate) fn always_synced(self) -> Self {
        Self { durability: Durability::Sync, ..self }
    }

    /// Whether readers can see it, or why they never may.
    pub(crate) fn is_committed(&self) -> Result<bool> {
        let reached = poll_goal(&self.log, Goal::Committed(self.offsets.end, self.token));
        reached.transpose().map(|end| end.is_some())
    }

    /// Whether it is acknowledged only by a sync.
    pub(crate) fn needs_sync(&self) -> bool {
        self.durability == Durability::Sync
    }

    pub(crate) fn is_synced(&self) -> bool {
        self.log.ends.synced() >= self.offsets.end
    }

    /// Has the next sync of the journal cover it, and the background see to a sync.
    fn sync_soon(&self) {
        self.log.context.commit.enter(&self.log);
        self.log.sync_soon();
    }

    /// Resolves when the messages are on disk, and asks for a sync soon under any durability.
    pub fn synced(&self) -> Waiting {
        if !self.is_synced() {
            self.sync_soon();
        }
        Waiting::new(&self.log, Goal::Synced(self.offsets.end, self.token))
    }

    /// Resolves when readers can see the messages: they are as durable as the topic asks, and
    /// below the host's high watermark if there is one.
    ///
    /// If the queue's role or epoch changes first, it fails with [`ErrorKind::Fenced`] and an
    /// unknown outcome: the next leader may or may not have the messages.
    pub fn committed(&self) -> Waiting {
        Waiting::new(&self.log, Goal::Committed(self.offsets.end, self.token))
    }

    /// Starts the sync that its topic's durability needs, in the background. [`Queue::submit`]
    /// has done that already, unless it was [deferred](crate::AppendOptions::defer_sync).
    ///
    /// [`Queue::submit`]: crate::Queue::submit
    pub fn begin_sync(self) -> Self {
        if self.durability == Durability::Sync {
            self.sync_soon();
        }
        self
    }
}

impl Waiting {
    pub(crate) fn new(log: &Arc<Log>, goal: Goal) -> Self {
        Self { log: log.clone(), goal, discards: log.ends.discards(), listener: None }
    }

    fn poll_goal(&self) -> Option<Result<u64>> {
        let reached = poll_goal(&self.log, self.goal);
        match self.goal {
            Goal::Arrival(..) => {
                self.log.unless_discarded(self.discards, reached.transpose()).transpose()
            }
            _ => reached,
        }
    }

    /// Blocks for at most `timeout` on the engine's clock. `None` if that ran out.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<u64>> {
        let (log, deadline) = (&*self.log, self.log.env().deadline(timeout));
        log.env().wait_for(|| log.ends.listen(), deadline, || self.poll_goal()).transpose()
    }
}

impl Future for Waiting {
    type Output = Result<u64>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            if let Some(result) = self.poll_goal() {
                return Poll::Ready(result);
            }
            // The goal is tested again after each new listener, so no wake-up falls between.
            match &mut self.listener {
                None => self.listener = Some(self.log.ends.listen()),
                Some(listener) => {
                    std::task::ready!(Pin::new(listener).poll(context));
                    self.listener = None;
                }
            }
        }
    }
}

/// Blocks until an append with `token` is synced up to `end`, and syncs if nobody else is.
#[inline]
pub(super) fn wait_for_sync(log: &Log, end: u64, token: FencingToken) -> Result<()> {
    let synced = log.sync_to(end);
    let result = poll_goal(log, Goal::Synced(end, token)).map_or(synced, |end| end.map(drop));
    result.map_err(|error| error.with_outcome(Outcome::Unknown))
}

/// `None` while the goal is not reached, and still may be.
fn poll_goal(log: &Log, goal: Goal) -> Option<Result<u64>> {
    let ends = &log.ends;
    let has_lost_role =
        matches!(goal, Goal::Committed(end, token) if has_lost_role(log, end, token));
    let (now, end, token) = match goal {
        Goal::Arrival(offset, isolation) => {
            // A queue with children will bring nothing more, so nobody waits at its end.
            let reached = |view: View| {
                let end =
                    if isolation == Isolation::Committed { view.last_stable() } else { view.end };
                if ends.is_final() { Some(ends.committed()) } else { (end > offset).then_some(end) }
            };
            return log.view().map(reached).transpose();
        }
        Goal::Written(offset) => {
            let is_over = ends.has_children() || log.fencing_token().role != Role::Leader;
            let reached = Some(ends.written()).filter(|end| *end > offset || is_over);
            return log.health.check().map(|()| reached).transpose();
        }
        Goal::Synced(end, token) => (ends.synced(), end, token),
        Goal::Committed(end, token) => (ends.committed(), end, token),
    };
    // The end was read first, so if it has passed these offsets with other messages, this shows.
    let failure = if ends.was_truncated(token.truncation_epoch, end) {
        log.dir.error(ErrorKind::Interrupted, "it was reopened or truncated under the append")
    } else if now >= end {
        return Some(Ok(now));
    } else {
        let text = "its role or epoch changed before the append was committed";
        let fenced = || has_lost_role.then(|| log.dir.error(ErrorKind::Fenced, text));
        log.health.check().err().or_else(fenced)?
    };
    Some(Err(failure.with_outcome(Outcome::Unknown)))
}

/// Whether the role has ended under which the high watermark was to reach `end`.
fn has_lost_role(log: &Log, end: u64, token: FencingToken) -> bool {
    let has_ended = || {
        let now = log.fencing_token();
        token.role == Role::Passive
            || (now.role, now.leader_epoch) != (token.role, token.leader_epoch)
    };
    token.role != Role::Alone && has_ended() && log.ends.high_watermark() < end
}

impl_debug!(Pending, |it| { queue: it.log.number, offsets: it.offsets });
impl_debug!(Waiting, |it| { queue: it.log.number });
