//! The locks and atomics that the engine's threads share.
//!
//! Each lock has a [`rank`], and debug builds assert that order. Under `--cfg shuttle` a model
//! checker replaces them all. It runs every thread on one, and may switch at any lock, atomic or
//! call to the disk, so a lock that is held across one of those must come from this module.

pub(crate) mod rank;

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
pub(crate) use std::sync::atomic::Ordering;

pub(crate) use backend::{AtomicBool, AtomicU64, wait};
use backend::{raw, standard};
use rank::{HeldRank, Leaf, Ranked};

#[cfg(not(shuttle))]
mod backend {
    pub(super) use std::sync as standard;
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64};

    pub(super) use parking_lot as raw;

    /// Blocks until an event fires.
    pub(crate) fn wait(listener: event_listener::EventListener) {
        event_listener::Listener::wait(listener);
    }
}

#[cfg(shuttle)]
mod backend {
    pub(crate) use shuttle::future::block_on as wait;
    pub(super) use shuttle::sync as standard;
    pub(crate) use shuttle::sync::atomic::{AtomicBool, AtomicU64};
    pub(super) use shuttle_parking_lot_impl as raw;
}

#[derive(Default)]
pub(crate) struct Mutex<T, R = Leaf>(raw::Mutex<T>, PhantomData<R>);
/// The standard library's. A reader who waits for `parking_lot`'s first yields its core, and on a
/// busy machine gets it back only milliseconds later.
#[derive(Default)]
pub(crate) struct RwLock<T, R = Leaf>(standard::RwLock<T>, PhantomData<R>);

/// A lock's guard, which also records that the thread holds the lock's rank.
pub(crate) struct Guard<G> {
    guard: G,
    _rank: HeldRank,
}
pub(crate) type MutexGuard<'a, T> = Guard<raw::MutexGuard<'a, T>>;
pub(crate) type RwLockReadGuard<'a, T> = Guard<standard::RwLockReadGuard<'a, T>>;
pub(crate) type RwLockWriteGuard<'a, T> = Guard<standard::RwLockWriteGuard<'a, T>>;

impl<G> Guard<G> {
    /// The order is checked first, so that a violation panics instead of deadlocking.
    #[inline(always)]
    fn blocking<R: Ranked>(lock: impl FnOnce() -> G) -> Self {
        let held = HeldRank::check::<R>();
        Self { guard: lock(), _rank: held }
    }

    /// A lock that is only tried cannot deadlock, so it may be taken in any order.
    fn tried<R: Ranked>(guard: Option<G>) -> Option<Self> {
        guard.map(|guard| Self { guard, _rank: HeldRank::record::<R>() })
    }
}

impl<T, R: Ranked> Mutex<T, R> {
    pub(crate) fn new(value: T) -> Self {
        Self(raw::Mutex::new(value), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        Guard::blocking::<R>(|| self.0.lock())
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Guard::tried::<R>(self.0.try_lock())
    }
}

impl<T, R: Ranked> RwLock<T, R> {
    pub(crate) fn new(value: T) -> Self {
        Self(standard::RwLock::new(value), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, T> {
        Guard::blocking::<R>(|| self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, T> {
        Guard::blocking::<R>(|| self.0.write().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<G: Deref> Deref for Guard<G> {
    type Target = G::Target;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.guard
    }
}

impl<G: DerefMut> DerefMut for Guard<G> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.guard
    }
}

/// A value whose every change wakes all its waiters at once. `parking_lot` would wake them one
/// after another, and each would add the time that an idle core takes to start.
#[derive(Default)]
pub(crate) struct Monitor<T>(standard::Mutex<T>, standard::Condvar);

impl<T> Monitor<T> {
    /// Blocks until `ready` has an answer.
    pub(crate) fn wait_for<A>(&self, mut ready: impl FnMut(&mut T) -> Option<A>) -> A {
        let mut value = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            if let Some(answer) = ready(&mut value) {
                return answer;
            }
            value = self.1.wait(value).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub(crate) fn set(&self, value: T) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = value;
        self.1.notify_all();
    }
}
