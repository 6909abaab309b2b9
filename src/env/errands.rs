//! Slow system calls that nobody needs to wait for, done on a thread of the store's.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};

/// Each may hold a descriptor, and a removed file's space.
const MOST_WAITING: usize = 16;

type Errand = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Errands {
    /// `None` while no thread serves them.
    waiting: Mutex<Option<VecDeque<Errand>>>,
    changed: Condvar,
}

impl Errands {
    /// Has `errand` run soon, or drops it at once if there is no thread or too much is waiting.
    pub(crate) fn offer(&self, errand: impl FnOnce() + Send + 'static) {
        let mut waiting = self.waiting.lock();
        if let Some(waiting) = waiting.as_mut().filter(|waiting| waiting.len() < MOST_WAITING) {
            waiting.push_back(Box::new(errand));
            self.changed.notify_one();
        }
    }

    /// Drops those that wait, which frees at once any removed files that they hold.
    pub(crate) fn cancel(&self) {
        let waiting = self.waiting.lock().as_mut().map(std::mem::take);
        drop(waiting);
    }

    /// Runs errands for as long as that is `wanted`, and drops those that are left.
    pub(crate) fn serve(&self, wanted: impl Fn() -> bool) {
        let mut waiting = self.waiting.lock();
        while wanted() {
            match waiting.get_or_insert_default().pop_front() {
                Some(errand) => parking_lot::MutexGuard::unlocked(&mut waiting, errand),
                None => self.changed.wait(&mut waiting),
            }
        }
        *waiting = None;
    }

    /// Has the thread ask again whether it is wanted.
    pub(crate) fn wake(&self) {
        let _waiting = self.waiting.lock();
        self.changed.notify_all();
    }
}
