//! One pool of the budget, and reservations from it.

use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep_until};

pub(super) const PERMIT_BYTES: usize = 1 << 10;

/// A part of the budget.
///
/// The `fifo` part is granted in order of arrival, so a large reservation is not starved. One that
/// exceeds that part waits for all of it. The `bypass` part lets small reservations overtake: none
/// may take more than half of what is free there, so large ones cannot exhaust it.
#[derive(Clone, Debug)]
pub struct Pool(Arc<PoolInner>);

#[derive(Debug)]
struct PoolInner {
    fifo: Semaphore,
    fifo_permits: u32,
    bypass: Semaphore,
    bypass_permits: u32,
    bypass_freed: Notify,
    waiters: Waiters,
}

/// The time at which each waiter began to wait, the earliest first.
type Waiters = watch::Sender<Vec<Instant>>;

impl Pool {
    pub(super) fn new(fifo: usize, bypass: usize) -> Self {
        let (fifo_permits, bypass_permits) = (permits(fifo), permits(bypass));
        Self(Arc::new(PoolInner {
            fifo: Semaphore::new(fifo_permits as usize),
            fifo_permits,
            bypass: Semaphore::new(bypass_permits as usize),
            bypass_permits,
            bypass_freed: Notify::new(),
            waiters: Waiters::default(),
        }))
    }

    pub fn reserve_none(&self) -> Reservation {
        self.granted(0, 0, 0)
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let wanted = permits(bytes).min(self.0.fifo_permits);
        let fifo = self.0.fifo.try_acquire_many(wanted).map(SemaphorePermit::forget);
        if fifo.is_ok() { Some(self.granted(bytes, wanted, 0)) } else { self.try_bypass(bytes) }
    }

    /// Waits for `bytes`. Dropping the future gives up its place in the queue.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        if let Some(reservation) = self.try_reserve(bytes) {
            return reservation;
        }
        let _waiter = add_waiter(&self.0.waiters, Instant::now());
        let wanted = permits(bytes).min(self.0.fifo_permits);
        let mut fifo = pin!(self.0.fifo.acquire_many(wanted));
        loop {
            // This is created before the attempt, so that no release in between is missed.
            let bypass_freed = self.0.bypass_freed.notified();
            if let Some(reservation) = self.try_bypass(bytes) {
                return reservation;
            }
            tokio::select! {
                Ok(permit) = &mut fifo => break permit.forget(),
                () = bypass_freed => {}
            }
        }
        self.granted(bytes, wanted, 0)
    }

    /// Builds a value whose `size` is known only afterwards, and reserves memory for it. If none is
    /// free, this drops the value, waits, and builds it again.
    pub async fn build<T, F: Future<Output = T>>(
        &self,
        build: impl Fn() -> F,
        size: impl Fn(&T) -> usize,
    ) -> (T, Reservation) {
        let mut reservation = self.reserve_none();
        loop {
            let value = build().await;
            let bytes = size(&value);
            if reservation.try_grow(bytes.saturating_sub(reservation.bytes)) {
                reservation.shrink_to(bytes);
                return (value, reservation);
            }
            drop((value, reservation));
            // It may have grown by the time that it is built again.
            reservation = self.reserve(bytes + bytes / 8).await;
        }
    }

    /// Half of the free bytes, clamped to `range`.
    pub fn fair_share(&self, range: RangeInclusive<usize>) -> usize {
        (self.0.fifo.available_permits() * PERMIT_BYTES / 2).min(*range.end()).max(*range.start())
    }

    /// Resolves when a request has waited for `time` for this pool, and is still waiting.
    pub async fn contended(&self, time: Duration) {
        let mut waiters = self.0.waiters.subscribe();
        while let Ok(since) = waiters.wait_for(|all| !all.is_empty()).await.map(|all| all[0])
            && since.elapsed() < time
        {
            sleep_until(since + time).await;
        }
    }

    pub fn limit_bytes(&self) -> usize {
        (self.0.fifo_permits as usize + self.0.bypass_permits as usize) * PERMIT_BYTES
    }

    pub fn used_bytes(&self) -> usize {
        let free = self.0.fifo.available_permits() + self.0.bypass.available_permits();
        self.limit_bytes() - free * PERMIT_BYTES
    }

    pub fn waiter_count(&self) -> usize {
        self.0.waiters.borrow().len()
    }

    fn try_bypass(&self, bytes: usize) -> Option<Reservation> {
        let wanted = permits(bytes);
        if wanted as usize > self.0.bypass.available_permits() / 2 {
            return None;
        }
        self.0.bypass.try_acquire_many(wanted).ok()?.forget();
        Some(self.granted(bytes, 0, wanted))
    }

    fn granted(&self, bytes: usize, fifo: u32, bypass: u32) -> Reservation {
        Reservation { pool: self.clone(), bytes, fifo, bypass }
    }
}

fn permits(bytes: usize) -> u32 {
    u32::try_from(bytes.div_ceil(PERMIT_BYTES)).unwrap_or(u32::MAX)
}

/// Adds an entry to a pool's list of waiters, until the result is dropped.
fn add_waiter(waiters: &Waiters, since: Instant) -> impl Drop {
    let place = move |all: &[Instant]| all.partition_point(|it| *it < since);
    waiters.send_modify(|all| all.insert(place(all), since));
    scopeguard::guard((), move |()| waiters.send_modify(|all| _ = all.remove(place(all))))
}

/// Bytes of a pool, which are released on drop.
pub struct Reservation {
    pool: Pool,
    bytes: usize,
    fifo: u32,
    bypass: u32,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds `bytes` if they are free.
    #[must_use]
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        self.pool.try_reserve(bytes).map(|more| self.merge(more)).is_some()
    }

    /// Adds another reservation of the same pool.
    pub fn merge(&mut self, mut other: Self) {
        debug_assert!(Arc::ptr_eq(&self.pool.0, &other.pool.0));
        self.bytes += other.bytes;
        self.fifo += std::mem::take(&mut other.fifo);
        self.bypass += std::mem::take(&mut other.bypass);
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        self.bytes = self.bytes.min(bytes);
        let fifo = self.fifo.min(permits(self.bytes));
        let bypass = self.bypass.min(permits(self.bytes) - fifo);
        let pool = &self.pool.0;
        pool.fifo.add_permits((self.fifo - fifo) as usize);
        if bypass < self.bypass {
            pool.bypass.add_permits((self.bypass - bypass) as usize);
            pool.bypass_freed.notify_waiters();
        }
        (self.fifo, self.bypass) = (fifo, bypass);
    }

    /// Shrinks to the size of `buffer`, and is released when the last slice of that is dropped.
    pub fn attach(mut self, buffer: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        self.shrink_to(buffer.as_ref().len());
        Bytes::from_owner(ReservedBuffer { buffer, _reservation: self })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

struct ReservedBuffer<T> {
    buffer: T,
    _reservation: Reservation,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for ReservedBuffer<T> {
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
        let pool = Pool::new(8 * PERMIT_BYTES, 4 * PERMIT_BYTES);
        let earlier = pool.try_reserve(PERMIT_BYTES).unwrap();
        let mut huge = Box::pin(pool.reserve(100 * PERMIT_BYTES));
        assert!(poll(&mut huge).is_none());
        let _later = pool.try_reserve(PERMIT_BYTES).unwrap();
        drop(earlier);
        assert_eq!(poll(&mut huge).unwrap().bytes(), 100 * PERMIT_BYTES);
    }

    #[test]
    fn small_reservations_pass_any_number_of_larger_ones() {
        let pool = Pool::new(64 * PERMIT_BYTES, 32 * PERMIT_BYTES);
        let larger: Vec<_> = std::iter::from_fn(|| pool.try_reserve(8 * PERMIT_BYTES)).collect();
        assert_eq!(larger.len(), 8 + 3);
        assert!(pool.try_reserve(4 * PERMIT_BYTES).is_some());
    }

    #[test]
    fn a_pool_is_contended_only_while_someone_waits() {
        let pool = Pool::new(PERMIT_BYTES, 0);
        let _all = pool.try_reserve(PERMIT_BYTES).unwrap();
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
        let (pool, hour) = (Pool::new(PERMIT_BYTES, 0), Duration::from_secs(3600));
        let is_contended = || poll(&mut Box::pin(pool.contended(hour))).is_some();
        let _all = pool.try_reserve(PERMIT_BYTES).unwrap();
        let mut brief = Box::pin(pool.reserve(1));
        assert!(poll(&mut brief).is_none() && !is_contended());
        let long = add_waiter(&pool.0.waiters, Instant::now() - hour);
        assert!(is_contended());
        drop(long);
        assert!(!is_contended());
    }

    #[test]
    fn a_value_that_does_not_fit_is_dropped_for_the_wait_and_built_again() {
        let (pool, value) = (Pool::new(8 * PERMIT_BYTES, 0), Arc::new(()));
        let earlier = pool.try_reserve(6 * PERMIT_BYTES).unwrap();
        let clone = || std::future::ready(Arc::clone(&value));
        let mut built = Box::pin(pool.build(clone, |_| 4 * PERMIT_BYTES));
        assert!(poll(&mut built).is_none());
        assert_eq!(Arc::strong_count(&value), 1);
        drop(earlier);
        let _held = poll(&mut built).unwrap();
        assert_eq!((Arc::strong_count(&value), pool.used_bytes()), (2, 4 * PERMIT_BYTES));
    }

    #[test]
    fn a_small_waiter_overtakes_a_large_one_when_the_bypass_is_freed() {
        let pool = Pool::new(8 * PERMIT_BYTES, 2 * PERMIT_BYTES);
        let _fifo = pool.try_reserve(8 * PERMIT_BYTES).unwrap();
        let bypass = pool.try_reserve(PERMIT_BYTES).unwrap();
        let mut large = Box::pin(pool.reserve(8 * PERMIT_BYTES));
        let mut small = Box::pin(pool.reserve(PERMIT_BYTES));
        assert!(poll(&mut large).is_none() && poll(&mut small).is_none());
        drop(bypass);
        assert!(poll(&mut large).is_none() && poll(&mut small).is_some());
    }

    #[test]
    fn memory_comes_back_with_the_last_slice_of_its_buffer() {
        let pool = Pool::new(8 * PERMIT_BYTES, 8 * PERMIT_BYTES);
        let mut reservation = pool.try_reserve(8 * PERMIT_BYTES).unwrap();
        assert!(reservation.try_grow(4 * PERMIT_BYTES) && !reservation.try_grow(4 * PERMIT_BYTES));
        let slice = reservation.attach(vec![0; 9 * PERMIT_BYTES]).slice(..1);
        assert_eq!(pool.used_bytes(), 9 * PERMIT_BYTES);
        drop(slice);
        assert_eq!(pool.used_bytes(), 0);
    }
}
