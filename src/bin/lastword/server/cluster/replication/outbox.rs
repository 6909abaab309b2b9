//! The queues that have news for one destination, and when its next round is due.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::super::QueueId;

/// Under load a request for a high watermark alone would double their number, and hold up the next
/// appends.
const COMMIT_DELAY: Duration = Duration::from_millis(1);
/// A round costs a sync and several switches of thread, however little it has.
const SPARE_INTERVAL: Duration = Duration::from_millis(20);
/// The mean time of a round with a sync follows about this many of them.
const MEAN_ROUNDS: u32 = 16;
/// A round that is under way counts with this fraction of its time so far.
const CURRENT_ROUND_DIVISOR: u32 = 4;
const STALL_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) enum Urgency {
    Now,
    /// A new high watermark, which waits a moment for an append to travel with.
    Commit,
    /// No commit is waiting for it, so it may share a round with much more.
    Spare,
}

#[derive(Clone, Copy, Default)]
pub(super) enum RoundKind {
    /// A ping, or high watermarks.
    #[default]
    WithoutSync,
    WithSync,
}

#[derive(Default)]
pub(super) struct Outbox {
    news: Mutex<News>,
    rounds: Mutex<Rounds>,
    wake: Notify,
}

#[derive(Default)]
struct News {
    queues: BTreeSet<QueueId>,
    due: Option<Instant>,
    /// It allows two rounds in a row after a pause, so that a lone append and its commit never wait.
    next_spare: Option<Instant>,
}

#[derive(Default)]
struct Rounds {
    mean: Duration,
    current_since: Option<Instant>,
}

impl Outbox {
    pub(super) fn add(&self, queue: QueueId, urgency: Urgency) {
        let (now, mut news) = (Instant::now(), self.news.lock());
        let due = match urgency {
            Urgency::Now => now,
            Urgency::Commit => now + COMMIT_DELAY,
            Urgency::Spare => news.next_spare.unwrap_or(now),
        };
        news.queues.insert(queue);
        if news.due.is_none_or(|before| due < before && now < before) {
            news.due = Some(due);
            drop(news);
            self.wake.notify_one();
        }
    }

    /// Returns once there is something to take.
    pub(super) async fn filled(&self) {
        loop {
            let due = self.news.lock().due;
            match due {
                None => self.wake.notified().await,
                Some(due) if due > Instant::now() => {
                    _ = timeout_at(due, self.wake.notified()).await
                }
                Some(_) => return,
            }
        }
    }

    /// All of the queues, if any is due.
    pub(super) fn take(&self) -> BTreeSet<QueueId> {
        let (now, mut news) = (Instant::now(), self.news.lock());
        if news.due.take_if(|due| *due <= now).is_none() {
            return BTreeSet::new();
        }
        let next = news.next_spare.map_or(now, |time| time + SPARE_INTERVAL);
        news.next_spare = Some(next.clamp(now, now + SPARE_INTERVAL));
        std::mem::take(&mut news.queues)
    }

    pub(super) async fn timed<T>(&self, kind: RoundKind, round: impl Future<Output = T>) -> T {
        let began = *self.rounds.lock().current_since.insert(Instant::now());
        let (result, mut rounds) = (round.await, self.rounds.lock());
        if let RoundKind::WithSync = kind {
            rounds.mean = (rounds.mean * (MEAN_ROUNDS - 1) + began.elapsed()) / MEAN_ROUNDS;
        }
        rounds.current_since = None;
        result
    }

    /// Whether the round that is under way has taken so long that nothing should wait for the next.
    pub(super) fn is_stalled(&self) -> bool {
        self.rounds.lock().current_since.is_some_and(|time| time.elapsed() >= STALL_TIME)
    }

    /// How long the next round can be expected to take.
    pub(super) fn round_time(&self) -> Duration {
        let Rounds { mean, current_since } = *self.rounds.lock();
        current_since.map_or(mean, |time| mean.max(time.elapsed() / CURRENT_ROUND_DIVISOR))
    }
}
