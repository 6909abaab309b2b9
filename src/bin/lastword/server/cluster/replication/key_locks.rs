//! The keys that one-shot transactions hold in a queue, from their conditions to their decisions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lastword::{OwnedMessage, TransactionId};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use xxhash_rust::xxh3::xxh3_64;

use super::super::{Error, Result};

/// Longer than a small transaction outlives its origin.
const LOCK_TIME: Duration = Duration::from_secs(4);

/// It is asked and locked only inside [`Leadership::write`](super::Leadership::write), and ends with
/// its epoch. Keys with the same hash share a lock, which only makes a write wait.
#[derive(Default)]
pub struct KeyLocks {
    held: Mutex<Held>,
    released: watch::Sender<()>,
}

#[derive(Default)]
struct Held {
    hashes: BTreeSet<u64>,
    holders: BTreeMap<TransactionId, Vec<u64>>,
}

impl KeyLocks {
    pub fn are_free<'a>(&self, mut keys: impl Iterator<Item = &'a [u8]>) -> bool {
        let held = self.held.lock();
        held.hashes.is_empty() || keys.all(|key| !held.hashes.contains(&xxh3_64(key)))
    }

    /// The keys must be free.
    pub fn lock(&self, id: TransactionId, messages: &[OwnedMessage]) {
        let hashes = Vec::from_iter(messages.iter().filter_map(OwnedMessage::key).map(xxh3_64));
        let mut held = self.held.lock();
        held.hashes.extend(&hashes);
        held.holders.entry(id).or_default().extend(hashes);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.lock().holders.is_empty()
    }

    pub(super) fn holders(&self) -> Vec<TransactionId> {
        self.held.lock().holders.keys().copied().collect()
    }

    pub(super) fn release(&self, id: TransactionId) {
        let mut held = self.held.lock();
        if let Some(hashes) = held.holders.remove(&id) {
            hashes.iter().for_each(|hash| _ = held.hashes.remove(hash));
            self.wake_waiters();
        }
    }

    pub(super) fn wake_waiters(&self) {
        self.released.send_replace(());
    }

    /// For a write that may find its keys locked. It must be taken before they are looked at.
    pub fn waiter(&self) -> LockWaiter {
        LockWaiter { released: self.released.subscribe(), deadline: None }
    }
}

pub struct LockWaiter {
    released: watch::Receiver<()>,
    deadline: Option<Instant>,
}

impl LockWaiter {
    /// Returns when the write should be tried again.
    pub async fn wait(&mut self) -> Result {
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + LOCK_TIME);
        match Instant::now() < deadline
            && timeout_at(deadline, self.released.changed()).await.is_ok()
        {
            true => Ok(()),
            false => Err(Error::unavailable("a transaction holds one of the keys")),
        }
    }
}
