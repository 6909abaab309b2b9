//! Writers that run beside a test's steps.

use std::collections::BTreeSet;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::*;

const WRITERS: usize = 3;
const KEYS_PER_WRITER: usize = 20;
/// So many writes reach each queue of a small topic.
const WRITES_PER_STEP: usize = 30;

/// It puts keys of `t` through some nodes, as a balancer would send them. Every put must succeed.
pub struct Load {
    targets: RwLock<BTreeSet<u32>>,
    written: AtomicUsize,
    is_over: AtomicBool,
}

impl Load {
    /// Returns the table that was acknowledged.
    pub fn during(cluster: &Cluster, steps: impl FnOnce(&Self)) -> Table {
        let targets = RwLock::new(cluster.running().map(|node| node.id).collect());
        let load = &Self { targets, written: 0.into(), is_over: false.into() };
        std::thread::scope(|scope| {
            let end = scopeguard::guard((), |()| load.is_over.store(true, Relaxed));
            let writers =
                Vec::from_iter((0..WRITERS).map(|it| scope.spawn(move || load.write(cluster, it))));
            load.advance();
            steps(load);
            load.advance();
            drop(end);
            writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
        })
    }

    fn write(&self, cluster: &Cluster, writer: usize) -> Table {
        scopeguard::defer! { self.is_over.store(true, Relaxed); }
        let mut table = Table::new();
        for n in (0..).take_while(|_| !self.is_over.load(Relaxed)) {
            let (key, value) = (format!("w{writer}-{}", n % KEYS_PER_WRITER), n.to_string());
            let targets = self.targets.read().unwrap();
            cluster.node(*fastrand::choice(targets.iter()).unwrap()).set(&key, &value);
            table.insert(key, value);
            self.written.fetch_add(1, Relaxed);
        }
        table
    }

    /// Waits for further writes.
    #[track_caller]
    pub fn advance(&self) {
        let goal = self.written.load(Relaxed) + WRITES_PER_STEP;
        eventually("more was written", || {
            assert!(!self.is_over.load(Relaxed), "a write has failed");
            self.written.load(Relaxed) >= goal
        });
    }

    /// Returns once no request to the node is under way. Others still forward to it.
    pub fn avoid(&self, id: u32) {
        self.targets.write().unwrap().remove(&id);
    }

    pub fn include(&self, id: u32) {
        self.targets.write().unwrap().insert(id);
    }
}
