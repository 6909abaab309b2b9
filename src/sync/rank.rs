//! The lock order. A thread may block only on a lock that is listed below every lock that it holds.

use std::cell::Cell;

/// Under shuttle all threads share one thread's locals, and the checker finds deadlocks itself.
const ENABLED: bool = cfg!(all(debug_assertions, not(shuttle)));

pub(crate) trait Ranked {
    const RANK: Rank;
}

macro_rules! ranks {
    ($($name:ident: $doc:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Rank { $($name,)* }
        const ALL: &[Rank] = &[$(Rank::$name,)*];
        $(
            #[doc = $doc]
            #[derive(Default)]
            pub(crate) struct $name;
            impl Ranked for $name { const RANK: Rank = Rank::$name; }
        )*
    };
}

ranks! {
    Listener: "Guards a listener's consumer and its deliveries.",
    ViewTakeover: "Held by a caller who waits to update a table view in place of its thread.",
    ViewUpdater: "Held while a table view is brought up to date.",
    ViewContents: "Guards a table view's map.",
    StoreClose: "Held while the store closes.",
    StoreSettings: "Held while the store's settings change.",
    Workers: "Held while background threads are started or joined.",
    TransactionalProducer: "Held while a transactional producer appends, or its state changes.",
    CatalogChange: "Held while a topic is created or deleted.",
    Expiry: "Held while a queue's expired keys get their tombstones.",
    TopicChange: "Held while a topic's settings or its set of queues change.",
    Compaction: "Held by whoever compacts a queue. A family's are taken together, oldest first.",
    Settling: "Held while decided transactions get their last markers, or open ones are looked for.",
    Commit: "Held while a transaction's commit takes a step.",
    Groups: "Guards all consumer groups and their offsets.",
    TransactionTable: "Held while the coordinator's topic is made or reopened.",
    Markers: "Held while a transaction is made visible, and gets its markers.",
    Visibility: "Held by a snapshot while it is taken, and by a transaction while it shows.",
    Replication: "Held while a queue's role, high watermark or follower's end changes.",
    MemtableJob: "Held by the thread that flushes memtables in the background.",
    MemtableVictims: "Guards the list of memtables that are to be flushed next.",
    IndexFlush: "Held while a queue's memtables are loaded or flushed.",
    IndexBuild: "Held while a queue's index runs are built or merged.",
    JournalRetirement: "Held while files of the journal are retired.",
    Manifest: "Held while a queue's manifest is committed.",
    SyncLeader: "Held by the thread that syncs a queue, or the journal, for all its writers.",
    JournalRound: "Guards the buffers of the thread that syncs the journal.",
    Journal: "Guards the journal's files, and is held while a frame is written and synced.",
    JournalManifest: "Held while the journal's manifest is replaced.",
    Append: "Held while messages get their offsets. A transaction takes its queues' together.",
    Timeline: "Held while the store's timeline is saved.",
    ObsoleteFiles: "Guards a queue's obsolete files and its snapshots' pins.",
    Memtable: "Guards the in-memory part of a queue's key index.",
    SuperVersion: "Guards a queue's current index runs.",
    Version: "Guards a queue's current list of segments.",
    Status: "Guards the status file.",
    Leaf: "Any lock under which no other is taken.",
}

thread_local! {
    /// One bit for each rank that this thread holds.
    static HELD: Cell<u64> = const { Cell::new(0) };
}

/// Records that this thread holds a rank, until it is dropped. It is empty in a release build.
pub(crate) struct HeldRank([u64; ENABLED as usize]);

impl HeldRank {
    /// Panics in a debug build if blocking on a lock of rank `R` would break the order.
    #[inline(always)]
    pub(crate) fn check<R: Ranked>() -> Self {
        if ENABLED && let Some(innermost) = HELD.get().checked_ilog2() {
            let (held, wanted) = (ALL[innermost as usize], R::RANK);
            let is_one_of_a_set = held == wanted && matches!(held, Rank::Compaction | Rank::Append);
            let in_order = innermost < wanted as u32 || is_one_of_a_set;
            assert!(in_order, "lock order: {wanted:?} is taken while {held:?} is held");
        }
        Self::record::<R>()
    }

    #[inline(always)]
    pub(super) fn record<R: Ranked>() -> Self {
        let bit = 1 << R::RANK as u32;
        Self(std::array::from_fn(|_| bit & !HELD.replace(HELD.get() | bit)))
    }
}

impl Drop for HeldRank {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.iter().for_each(|bit| HELD.set(HELD.get() & !bit));
    }
}

/// Runs `work` as if the thread held no lock. It is for a host's callbacks, whose documentation
/// says what they may call, and for the engine's own topics, whose locks come after all others.
pub(crate) fn restart<T>(work: impl FnOnce() -> T) -> T {
    let _restore = ENABLED.then(|| scopeguard::guard(HELD.replace(0), |held| HELD.set(held)));
    work()
}

#[cfg(test)]
#[cfg(debug_assertions)]
mod tests {
    use super::*;
    use crate::sync::Mutex;

    #[test]
    #[should_panic(expected = "lock order: Manifest is taken while Append is held")]
    fn a_lock_that_is_taken_out_of_order_panics() {
        let (manifest, append) = (Mutex::<(), Manifest>::default(), Mutex::<(), Append>::default());
        let _append = append.lock();
        let _manifest = manifest.lock();
    }

    #[test]
    fn a_rank_is_held_for_as_long_as_its_lock() {
        let (manifest, append) = (Mutex::<(), Manifest>::default(), Mutex::<(), Append>::default());
        let guards = (manifest.lock(), append.lock());
        assert_eq!(HELD.get(), 1 << Rank::Manifest as u32 | 1 << Rank::Append as u32);
        drop(guards.0);
        assert!(manifest.try_lock().is_some());
        restart(|| drop(manifest.lock()));
        assert_eq!(HELD.get(), 1 << Rank::Append as u32);
        drop(guards.1);
        assert_eq!(HELD.get(), 0);
    }
}
