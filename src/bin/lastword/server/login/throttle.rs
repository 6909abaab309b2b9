//! Slows the logins that follow a failed one.
//!
//! A delay of the refusal alone would slow nobody, since a client can open many connections and take
//! silence for a refusal. So the attempts for one user from one address take turns, and after a
//! failure the next waits, whether or not its password is right.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::LoginError;
use crate::server::net::network_of;

/// Attempts are hashed to this many queues, which bounds the memory.
const QUEUES: u64 = 4096;
/// One address reaches only so many of them, whatever names it tries.
const QUEUES_PER_ADDRESS: u64 = 32;
/// It doubles with each failure.
const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// With the delay of its own refusal, an attempt ends within the time that a connection has.
const MAX_WAIT: Duration = Duration::from_secs(3);

pub struct Throttle {
    queues: Box<[Mutex<Option<Penalty>>]>,
    hasher: RandomState,
}

#[derive(Clone, Copy)]
struct Penalty {
    delay: Duration,
    until: Instant,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { queues: (0..QUEUES).map(|_| Mutex::default()).collect(), hasher: RandomState::new() }
    }
}

impl Throttle {
    /// Runs `check` in its turn. A failure is given to `report` at once, and returned after a delay.
    pub async fn attempt<T>(
        &self,
        host: IpAddr,
        user: &str,
        check: impl Future<Output = Option<T>>,
        report: impl Fn(LoginError),
    ) -> Result<T, LoginError> {
        let turn = async {
            let last = self.queues[self.queue_of(host, user)].lock().await;
            if let Some(penalty) = last.filter(|it| it.until > Instant::now()) {
                sleep_until(penalty.until).await;
            }
            last
        };
        let turn = timeout(MAX_WAIT, turn).await.or(Err(LoginError::Throttled));
        let mut last = turn.inspect_err(|error| report(*error))?;
        // It counts as a failure until it succeeds, or else a client could leave before the verdict.
        let (before, penalty) = (*last, Penalty::after(*last));
        *last = Some(penalty);
        if let Some(success) = check.await {
            *last = before;
            return Ok(success);
        }
        drop(last);
        report(LoginError::Wrong);
        sleep_until(penalty.until).await;
        Err(LoginError::Wrong)
    }

    fn queue_of(&self, host: IpAddr, user: &str) -> usize {
        let of_user = self.hasher.hash_one(user) % QUEUES_PER_ADDRESS;
        (self.hasher.hash_one((network_of(host), of_user)) % QUEUES) as usize
    }
}

impl Penalty {
    fn after(last: Option<Self>) -> Self {
        let recent = last.filter(|it| it.until.elapsed() < FORGET_AFTER);
        let delay = recent.map_or(FIRST_DELAY, |it| MAX_DELAY.min(2 * it.delay));
        Self { delay, until: Instant::now() + delay }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::{pending, ready};

    use futures_util::FutureExt;
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    fn host(number: u32) -> IpAddr {
        IpAddr::V4((0x7f00_0000 + number).into())
    }

    /// How many milliseconds an attempt takes, if it ends as its password says.
    async fn time(throttle: &Throttle, host: IpAddr, password: Option<()>) -> u128 {
        let start = Instant::now();
        let outcome = throttle.attempt(host, "ann", ready(password), drop).await;
        assert_eq!(outcome, password.ok_or(LoginError::Wrong));
        start.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn the_delay_doubles_up_to_a_second_and_is_forgotten_after_a_minute() {
        let throttle = Throttle::default();
        assert_eq!(time(&throttle, host(1), Some(())).await, 0);
        for delay in [100, 200, 400, 800, 1000, 1000] {
            assert_eq!(time(&throttle, host(1), None).await, delay);
        }
        sleep(FORGET_AFTER).await;
        assert_eq!(time(&throttle, host(1), None).await, 100);
    }

    #[tokio::test(start_paused = true)]
    async fn many_connections_at_once_get_no_more_guesses_than_one() {
        let (throttle, guesses) = (Throttle::default(), Cell::new(0));
        let guess = || async {
            guesses.set(guesses.get() + 1);
            None::<()>
        };
        let all = join_all((0..100).map(|_| throttle.attempt(host(1), "ann", guess(), drop))).await;
        assert_eq!(guesses.get(), 6);
        assert_eq!(all.iter().filter(|it| **it == Err(LoginError::Throttled)).count(), 94);
    }

    #[tokio::test(start_paused = true)]
    async fn leaving_before_the_verdict_counts_as_a_failure_and_slows_only_that_address() {
        let throttle = Throttle::default();
        let left = throttle.attempt(host(1), "ann", pending::<Option<()>>(), drop).now_or_never();
        assert!(left.is_none());
        let queue = |host| throttle.queue_of(host, "ann");
        let other = (2..).map(host).find(|it| queue(*it) != queue(host(1))).unwrap();
        assert_eq!(time(&throttle, other, Some(())).await, 0);
        assert_eq!(time(&throttle, host(1), Some(())).await, 100);
    }
}
