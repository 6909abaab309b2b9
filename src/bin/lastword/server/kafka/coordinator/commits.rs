//! The order of each group's offset commits around a change of owners.
//!
//! A commit that has passed its check may still be on its way to the disk when its partition gets a
//! new owner. That owner must see it, and never be overwritten by it. So a group's commits and
//! fetches of offsets come in rounds. Each new assignment begins a round, and a request waits for
//! those of earlier rounds. The assignment itself waits for nothing, since a client gives a
//! heartbeat less time than a slow disk may take.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use tokio::sync::watch;

/// Keeps its round open.
type CommitGuard = watch::Receiver<()>;

#[derive(Default)]
pub struct CommitOrder {
    /// Oldest first. The key is a hash of the group's name, whose length any client may choose.
    rounds: Mutex<HashMap<u64, Vec<watch::Sender<()>>>>,
    hasher: RandomState,
}

impl CommitOrder {
    /// The guard must be held from the check that a member may commit until the commit is stored.
    pub async fn begin(&self, group: &str) -> CommitGuard {
        let (guard, earlier) = {
            let mut all = self.rounds.lock();
            let first = || vec![watch::Sender::new(())];
            let rounds = all.entry(self.hasher.hash_one(group)).or_insert_with(first);
            let last = rounds.len() - 1;
            (rounds[last].subscribe(), rounds[..last].to_vec())
        };
        for round in earlier {
            round.closed().await;
        }
        guard
    }

    /// Comes before offsets are read.
    pub async fn await_earlier(&self, group: &str) {
        if self.rounds.lock().contains_key(&self.hasher.hash_one(group)) {
            self.begin(group).await;
        }
    }

    /// Comes after a member is given partitions, and before it is told of them.
    pub fn begin_round(&self, group: &str) {
        if let Some(rounds) = self.rounds.lock().get_mut(&self.hasher.hash_one(group)) {
            rounds.retain(|round| !round.is_closed());
            rounds.push(watch::Sender::new(()));
        }
    }

    /// Forgets the groups that have no commit in flight.
    pub(super) fn prune(&self) {
        self.rounds.lock().retain(|_, rounds| !rounds.iter().all(watch::Sender::is_closed));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_request_waits_only_for_its_own_groups_commits_from_before_an_assignment() {
        let order = CommitOrder::default();
        let begin = |group| order.begin(group).now_or_never();
        let (first, second) = (begin("g").unwrap(), begin("g").unwrap());
        order.begin_round("g");
        order.begin_round("g");
        order.prune();
        assert!(begin("g").is_none() && begin("other").is_some());
        assert!(order.await_earlier("g").now_or_never().is_none());

        let mut waiting = Box::pin(order.begin("g"));
        drop(first);
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(second);
        assert!(waiting.now_or_never().is_some());
        order.prune();
        assert!(order.rounds.lock().is_empty());
    }
}
