//! Slows the logins that follow a failed one.
//!
//! A delay of the refusal alone would slow nobody, since a client can open many connections and take
//! silence for a refusal. So the attempts for one user from one address take turns, and after a
//! failure the next waits, whether or not its password is right. A guess that was just refused takes
//! no turn, so clients with an old password do not keep out those with the new one.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::LoginError;
use crate::server::net::network_of;

/// Addresses are hashed to this many buckets, which bounds the memory.
const BUCKETS: u64 = 1024;
/// The further names of a bucket share one queue, so trying many names gives few more guesses.
const QUEUES_PER_BUCKET: usize = 32;
const REMEMBERED_GUESSES: usize = 4;
/// It doubles with each failure.
const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// With the delay of its own refusal, an attempt ends within the time that a connection has.
const MAX_WAIT: Duration = Duration::from_secs(3);

pub struct Throttle {
    buckets: Box<[Mutex<Bucket>]>,
    hasher: RandomState,
}

pub struct Attempt<'a, G> {
    pub host: IpAddr,
    pub user: &'a str,
    /// What is equal only in attempts that must have the same outcome.
    pub guess: G,
}

#[derive(Default)]
struct Bucket {
    /// By the hash of their address and user. Each is in use, or has had a recent failure.
    own: Vec<(u64, Arc<Queue>)>,
    shared: Arc<Queue>,
}

#[derive(Default)]
struct Queue {
    /// Its lock is the turn.
    last: tokio::sync::Mutex<Option<Penalty>>,
    /// The hashes of the latest wrong guesses.
    refused: Mutex<VecDeque<u64>>,
}

#[derive(Clone, Copy)]
struct Penalty {
    delay: Duration,
    until: Instant,
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            buckets: (0..BUCKETS).map(|_| Mutex::default()).collect(),
            hasher: RandomState::new(),
        }
    }
}

impl Throttle {
    /// Runs `check` in its turn. A failure is given to `report` at once, and returned after a delay.
    pub async fn attempt<T>(
        &self,
        Attempt { host, user, guess }: Attempt<'_, impl Hash>,
        check: impl Future<Output = Option<T>>,
        report: impl Fn(LoginError),
    ) -> Result<T, LoginError> {
        let (queue, guess) = (self.queue_of(host, user), self.hasher.hash_one((user, guess)));
        let turn = timeout(MAX_WAIT, queue.turn(guess)).await.or(Err(LoginError::Throttled));
        let Some(mut last) = turn.inspect_err(|error| report(*error))? else {
            report(LoginError::Wrong);
            sleep(MAX_DELAY).await;
            return Err(LoginError::Wrong);
        };
        // It counts as a failure until it succeeds, or else a client could leave before the verdict.
        let (before, penalty) = (*last, Penalty::after(*last));
        *last = Some(penalty);
        if let Some(success) = check.await {
            *last = before;
            return Ok(success);
        }
        queue.remember(guess);
        drop(last);
        report(LoginError::Wrong);
        sleep_until(penalty.until).await;
        Err(LoginError::Wrong)
    }

    fn queue_of(&self, host: IpAddr, user: &str) -> Arc<Queue> {
        let (network, hasher) = (network_of(host), &self.hasher);
        let key = hasher.hash_one((network, user));
        let mut bucket = self.buckets[(hasher.hash_one(network) % BUCKETS) as usize].lock();
        bucket.own.retain(|(_, queue)| Arc::strong_count(queue) > 1 || queue.has_failed_recently());
        let is_new = bucket.own.iter().all(|it| it.0 != key);
        if is_new && bucket.own.len() < QUEUES_PER_BUCKET {
            bucket.own.push((key, Arc::default()));
        }
        Arc::clone(bucket.own.iter().find(|it| it.0 == key).map_or(&bucket.shared, |it| &it.1))
    }
}

impl Queue {
    /// `None` for a guess that was refused before.
    async fn turn(&self, guess: u64) -> Option<tokio::sync::MutexGuard<'_, Option<Penalty>>> {
        let is_new = || (!self.refused.lock().contains(&guess)).then_some(());
        is_new()?;
        let last = self.last.lock().await;
        is_new()?;
        if let Some(penalty) = last.filter(|it| it.until > Instant::now()) {
            sleep_until(penalty.until).await;
        }
        Some(last)
    }

    fn remember(&self, guess: u64) {
        let mut refused = self.refused.lock();
        refused.truncate(REMEMBERED_GUESSES - 1);
        refused.push_front(guess);
    }

    fn has_failed_recently(&self) -> bool {
        self.last.try_lock().is_ok_and(|last| last.is_some_and(Penalty::is_recent))
    }
}

impl Penalty {
    fn after(last: Option<Self>) -> Self {
        let recent = last.filter(|it| it.is_recent());
        let delay = recent.map_or(FIRST_DELAY, |it| MAX_DELAY.min(2 * it.delay));
        Self { delay, until: Instant::now() + delay }
    }

    fn is_recent(self) -> bool {
        self.until.elapsed() < FORGET_AFTER
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::pending;

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    const RIGHT: u32 = 0;

    #[derive(Default)]
    struct Rig {
        throttle: Throttle,
        checked: Cell<u32>,
    }

    fn attempt(host: u8, user: &str, guess: u32) -> Attempt<'_, u32> {
        Attempt { host: [127, 0, 0, host].into(), user, guess }
    }

    impl Rig {
        async fn run(&self, attempt: Attempt<'_, u32>) -> Result<(), LoginError> {
            let is_right = attempt.guess == RIGHT;
            let check = async {
                self.checked.set(self.checked.get() + 1);
                is_right.then_some(())
            };
            self.throttle.attempt(attempt, check, drop).await
        }

        /// How many milliseconds an attempt takes, which must end as its guess says.
        async fn time(&self, attempt: Attempt<'_, u32>) -> u128 {
            let (start, is_right) = (Instant::now(), attempt.guess == RIGHT);
            assert_eq!(self.run(attempt).await, is_right.then_some(()).ok_or(LoginError::Wrong));
            start.elapsed().as_millis()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_delay_doubles_up_to_a_second_and_is_forgotten_after_a_minute() {
        let rig = Rig::default();
        assert_eq!(rig.time(attempt(1, "ann", RIGHT)).await, 0);
        for (delay, guess) in [100, 200, 400, 800, 1000, 1000].into_iter().zip(1..) {
            assert_eq!(rig.time(attempt(1, "ann", guess)).await, delay);
        }
        sleep(FORGET_AFTER).await;
        assert_eq!(rig.time(attempt(1, "ann", 9)).await, 100);
    }

    #[tokio::test(start_paused = true)]
    async fn many_connections_at_once_get_no_more_guesses_than_one() {
        let rig = Rig::default();
        let all = join_all((1..=100).map(|guess| rig.run(attempt(1, "ann", guess)))).await;
        assert_eq!(rig.checked.get(), 6);
        assert_eq!(all.iter().filter(|it| **it == Err(LoginError::Throttled)).count(), 94);
    }

    #[tokio::test(start_paused = true)]
    async fn many_names_at_once_get_a_bounded_number_of_guesses() {
        let (rig, names) = (Rig::default(), Vec::from_iter((0..1000).map(|n| n.to_string())));
        join_all(names.iter().map(|name| rig.run(attempt(1, name, 1)))).await;
        assert_eq!(rig.checked.get() as usize, QUEUES_PER_BUCKET + 6);
    }

    #[tokio::test(start_paused = true)]
    async fn clients_with_an_old_password_do_not_keep_out_one_with_the_new() {
        let rig = Rig::default();
        let stale = join_all((0..50).map(|_| rig.run(attempt(1, "ann", 7))));
        let (refusals, time) = tokio::join!(biased; stale, rig.time(attempt(1, "ann", RIGHT)));
        assert_eq!((refusals, time), (vec![Err(LoginError::Wrong); 50], 100));
    }

    #[tokio::test(start_paused = true)]
    async fn leaving_before_the_verdict_counts_as_a_failure_and_slows_nobody_else() {
        let rig = Rig::default();
        let left = rig.throttle.attempt(attempt(1, "ann", 1), pending::<Option<()>>(), drop);
        assert!(left.now_or_never().is_none());
        for other in 2..200 {
            assert_eq!(rig.time(attempt(other, "ann", RIGHT)).await, 0);
            assert_eq!(rig.time(attempt(1, &other.to_string(), RIGHT)).await, 0);
        }
        assert_eq!(rig.time(attempt(1, "ann", RIGHT)).await, 100);
    }
}
