//! The one budget for all that the server holds on behalf of clients (`--max-memory-bytes`).
//!
//! ```text
//! received --> decoded --> working          members
//! ```
//!
//! A request takes from the pools in that order. It never waits for a pool that it already has
//! memory from, or for an earlier one, so waits form no cycle. Whoever holds memory while waiting
//! for something that a client controls watches [`Pool::contended`], and gives way.

use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, sleep_until};

/// The bytes that one permit stands for.
const UNIT: usize = 1 << 10;
/// The budget is divided in this many parts.
const PARTS: usize = 32;

pub struct MemoryBudget {
    /// The bytes of requests, from their arrival until they are handled.
    pub received: Pool,
    /// Decoded requests, and the responses whose size follows from theirs.
    pub decoded: Pool,
    /// Unpacked batches, and the responses whose size follows from what is stored.
    pub working: Pool,
    /// What groups keep for their members. Nobody waits for it.
    pub members: Pool,
}

impl MemoryBudget {
    /// The smallest budget in which every pool has room for ordinary requests.
    pub const LEAST: usize = 1 << 20;

    pub fn new(limit: usize) -> Self {
        let pool = |ordered, spare| Pool::new(limit / PARTS * ordered, limit / PARTS * spare);
        Self {
            received: pool(8, 4),
            decoded: pool(3, 1),
            working: pool(10, 4),
            members: pool(2, 0),
        }
    }

    /// The bytes that are reserved.
    pub fn used(&self) -> usize {
        self.pools().map(Pool::used).sum()
    }

    /// How many wait for memory.
    pub fn waiting(&self) -> usize {
        self.pools().map(|pool| pool.0.waiting.borrow().len()).sum()
    }

    /// Resolves when someone has waited this long for a pool that responses are held in.
    pub async fn responses_contended(&self, time: Duration) {
        tokio::select! {
            () = self.decoded.contended(time) => {}
            () = self.working.contended(time) => {}
        }
    }

    fn pools(&self) -> impl Iterator<Item = &Pool> {
        [&self.received, &self.decoded, &self.working, &self.members].into_iter()
    }
}

/// A part of the budget.
///
/// Most of it is given out first come, first served, so that a large reservation is not starved.
/// One that is larger than all of that waits until it is alone. The spare rest lets small
/// reservations pass the line: none takes over half of what is left of it, so larger ones cannot
/// use it up.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    ordered: Semaphore,
    ordered_units: u32,
    spare: Semaphore,
    spare_units: u32,
    spare_freed: Notify,
    waiting: Waiting,
}

/// Since when each waiter has waited, the longest first.
type Waiting = watch::Sender<Vec<Instant>>;

impl Pool {
    fn new(ordered: usize, spare: usize) -> Self {
        let (ordered_units, spare_units) = (units(ordered), units(spare));
        Self(Arc::new(Shared {
            ordered: Semaphore::new(ordered_units as usize),
            ordered_units,
            spare: Semaphore::new(spare_units as usize),
            spare_units,
            spare_freed: Notify::new(),
            waiting: Waiting::default(),
        }))
    }

    /// A reservation of nothing.
    pub fn none(&self) -> Reservation {
        self.granted(0, 0, 0)
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let wanted = units(bytes).min(self.0.ordered_units);
        let Ok(permit) = self.0.ordered.try_acquire_many(wanted) else {
            return self.try_spare(bytes);
        };
        permit.forget();
        Some(self.granted(bytes, wanted, 0))
    }

    /// Waits for `bytes`. Dropping the future gives up its place in the line.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        if let Some(reservation) = self.try_reserve(bytes) {
            return reservation;
        }
        let _counted = Waiter::new(&self.0.waiting, Instant::now());
        let wanted = units(bytes).min(self.0.ordered_units);
        tokio::select! {
            Ok(permit) = self.0.ordered.acquire_many(wanted) => {
                permit.forget();
                self.granted(bytes, wanted, 0)
            }
            reservation = self.spare(bytes) => reservation,
        }
    }

    /// Builds a buffer whose size cannot be known before, and reserves that. If there is no room,
    /// the buffer is dropped for the wait, and built again.
    pub async fn fit<F: Future<Output = Vec<u8>>>(&self, build: impl Fn() -> F) -> Bytes {
        let mut reservation = self.none();
        loop {
            let buffer = build().await;
            let size = buffer.len();
            if reservation.try_grow(size.saturating_sub(reservation.bytes)) {
                return reservation.attach(buffer);
            }
            drop((buffer, reservation));
            // It may have grown by the time that it is built again.
            reservation = self.reserve(size + size / 8).await;
        }
    }

    /// As much of `range` as leaves half of what is free to others, and at least its start.
    pub fn share(&self, range: RangeInclusive<usize>) -> usize {
        (self.0.ordered.available_permits() * UNIT / 2).min(*range.end()).max(*range.start())
    }

    /// Resolves when someone has waited this long for this pool, and still does.
    pub async fn contended(&self, time: Duration) {
        let mut waiting = self.0.waiting.subscribe();
        while let Ok(since) = waiting.wait_for(|all| !all.is_empty()).await.map(|all| all[0])
            && since.elapsed() < time
        {
            sleep_until(since + time).await;
        }
    }

    async fn spare(&self, bytes: usize) -> Reservation {
        loop {
            let freed = pin!(self.0.spare_freed.notified());
            match self.try_spare(bytes) {
                Some(reservation) => return reservation,
                None => freed.await,
            }
        }
    }

    fn try_spare(&self, bytes: usize) -> Option<Reservation> {
        let wanted = units(bytes);
        if wanted as usize > self.0.spare.available_permits() / 2 {
            return None;
        }
        self.0.spare.try_acquire_many(wanted).ok()?.forget();
        Some(self.granted(bytes, 0, wanted))
    }

    fn granted(&self, bytes: usize, ordered: u32, spare: u32) -> Reservation {
        Reservation { pool: self.clone(), bytes, ordered, spare }
    }

    fn used(&self) -> usize {
        let Shared { ordered, ordered_units, spare, spare_units, .. } = &*self.0;
        let all = *ordered_units as usize + *spare_units as usize;
        (all - ordered.available_permits() - spare.available_permits()) * UNIT
    }
}

fn units(bytes: usize) -> u32 {
    u32::try_from(bytes.div_ceil(UNIT)).unwrap_or(u32::MAX)
}

/// Counts as one who waits, for as long as it lives.
struct Waiter<'a> {
    waiting: &'a Waiting,
    since: Instant,
}

impl<'a> Waiter<'a> {
    fn new(waiting: &'a Waiting, since: Instant) -> Self {
        waiting.send_modify(|all| all.insert(all.partition_point(|it| *it < since), since));
        Self { waiting, since }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.waiting.send_modify(|all| _ = all.remove(all.partition_point(|it| *it < self.since)));
    }
}

/// The right to hold some bytes, until it is dropped.
pub struct Reservation {
    pool: Pool,
    bytes: usize,
    ordered: u32,
    spare: u32,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds `bytes` if that takes no waiting.
    #[must_use]
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        self.pool.try_reserve(bytes).map(|more| self.merge(more)).is_some()
    }

    /// Adds another reservation of the same pool.
    pub fn merge(&mut self, mut other: Self) {
        debug_assert!(Arc::ptr_eq(&self.pool.0, &other.pool.0));
        self.bytes += other.bytes;
        self.ordered += std::mem::take(&mut other.ordered);
        self.spare += std::mem::take(&mut other.spare);
    }

    /// Gives back whatever is over `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        self.bytes = self.bytes.min(bytes);
        let ordered = self.ordered.min(units(self.bytes));
        let spare = self.spare.min(units(self.bytes) - ordered);
        let shared = &self.pool.0;
        shared.ordered.add_permits((self.ordered - ordered) as usize);
        if spare < self.spare {
            shared.spare.add_permits((self.spare - spare) as usize);
            shared.spare_freed.notify_waiters();
        }
        (self.ordered, self.spare) = (ordered, spare);
    }

    /// Keeps as much as `buffer` takes, until the last slice of it is dropped.
    pub fn attach(mut self, buffer: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        self.shrink_to(buffer.as_ref().len());
        Bytes::from_owner(Attached { buffer, _reservation: self })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

struct Attached<T> {
    buffer: T,
    _reservation: Reservation,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Attached<T> {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use std::pin::Pin;
    use std::task::{Context, Poll, Waker};

    use super::*;

    fn poll<F: Future>(future: &mut Pin<Box<F>>) -> Option<F::Output> {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    #[test]
    fn a_reservation_larger_than_its_pool_waits_until_it_is_alone_and_is_not_starved() {
        let pool = Pool::new(8 * UNIT, 4 * UNIT);
        let earlier = pool.try_reserve(UNIT).unwrap();
        let mut huge = Box::pin(pool.reserve(100 * UNIT));
        assert!(poll(&mut huge).is_none());
        let _later = pool.try_reserve(UNIT).unwrap();
        drop(earlier);
        assert_eq!(poll(&mut huge).unwrap().bytes(), 100 * UNIT);
    }

    #[test]
    fn small_reservations_pass_any_number_of_larger_ones() {
        let pool = Pool::new(64 * UNIT, 32 * UNIT);
        let larger: Vec<_> = std::iter::from_fn(|| pool.try_reserve(8 * UNIT)).collect();
        assert_eq!(larger.len(), 8 + 3);
        assert!(pool.try_reserve(4 * UNIT).is_some());
    }

    #[test]
    fn a_pool_is_contended_only_while_someone_waits() {
        let pool = Pool::new(UNIT, 0);
        let _all = pool.try_reserve(UNIT).unwrap();
        let mut contended = Box::pin(pool.contended(Duration::ZERO));
        assert!(poll(&mut contended).is_none());
        let mut waiter = Box::pin(pool.reserve(1));
        assert!(poll(&mut waiter).is_none());
        assert!(poll(&mut contended).is_some());
        drop(waiter);
        assert!(poll(&mut Box::pin(pool.contended(Duration::ZERO))).is_none());
    }

    #[tokio::test]
    async fn only_a_wait_that_has_lasted_makes_a_pool_contended_for_that_long() {
        let (pool, hour) = (Pool::new(UNIT, 0), Duration::from_secs(3600));
        let is_contended = || poll(&mut Box::pin(pool.contended(hour))).is_some();
        let _all = pool.try_reserve(UNIT).unwrap();
        let mut brief = Box::pin(pool.reserve(1));
        assert!(poll(&mut brief).is_none() && !is_contended());
        let long = Waiter::new(&pool.0.waiting, Instant::now() - hour);
        assert!(is_contended());
        drop(long);
        assert!(!is_contended());
    }

    #[test]
    fn memory_comes_back_with_the_last_slice_of_its_buffer() {
        let pool = Pool::new(8 * UNIT, 8 * UNIT);
        let mut reservation = pool.try_reserve(8 * UNIT).unwrap();
        assert!(reservation.try_grow(4 * UNIT) && !reservation.try_grow(4 * UNIT));
        let slice = reservation.attach(vec![0; 9 * UNIT]).slice(..1);
        assert_eq!(pool.used(), 9 * UNIT);
        drop(slice);
        assert_eq!(pool.used(), 0);
    }
}
