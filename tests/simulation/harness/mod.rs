//! Real nodes on turmoil's hosts, each with a simulated disk and clock.
//!
//! A test drives the [`Cluster`] from outside, and time passes only while it waits. Nodes are named
//! by their ids, from 1. Whatever reads a node's time, such as `has_quorum`, must run on that node:
//! outside, it would get the real time.
//!
//! ```text
//! simulate(3, |cluster| {
//!     cluster.kill(1);
//!     cluster.on(2, async |server| server.node.consensus.sync().await).unwrap();
//! });
//! ```

#![allow(dead_code, reason = "it offers more than the tests of any one day use")]

mod client;
mod log;
mod machine;
mod platform;
mod process;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use lastword::sim::{Keep, SimDisk};
use tokio::sync::oneshot;

use crate::cluster::{Error, MemberId, NodeId};
pub use client::{eager_compaction, messages_of, text};
pub use log::has_warned;
pub use machine::{DIR, Machine, Process, Server};
use platform::Power;
pub use process::{for_seeds, own_seed, run_child};

const PORT: u16 = 7000;
const TICK: Duration = Duration::from_millis(4);
/// How long anything that a test waits for may take.
const PATIENCE: Duration = Duration::from_secs(120);
/// Every machine has its host from the start, so that any may be dialled.
pub const MACHINES: u32 = 7;

static NOW_MS: AtomicU64 = AtomicU64::new(0);

/// The time since the simulation began.
pub fn now() -> Duration {
    Duration::from_millis(NOW_MS.load(Ordering::Relaxed))
}

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn host_name(machine: u32) -> String {
    format!("node{machine}")
}

pub fn address(machine: u32) -> String {
    format!("{}:{PORT}", host_name(machine))
}

/// `--peers` for these nodes, each on the machine of its number.
pub fn peers(nodes: impl IntoIterator<Item = u32>) -> BTreeMap<NodeId, String> {
    nodes.into_iter().map(|node| (NodeId(node), address(node))).collect()
}

/// Runs a test on a cluster that has formed.
pub fn simulate(nodes: u32, test: impl FnOnce(&mut Cluster)) {
    for_seeds(1, |seed| test(&mut Cluster::formed(seed, nodes)));
}

#[derive(Clone, Copy, Debug)]
pub enum Damage {
    Flip,
    Cut,
    Remove,
}

/// Work on a node. It has no result if the node's process ends first.
pub struct Task<T>(oneshot::Receiver<T>);

pub enum Polled<T> {
    Running,
    Done(T),
    Lost,
}

impl<T> Task<T> {
    pub fn poll(&mut self) -> Polled<T> {
        match self.0.try_recv() {
            Ok(value) => Polled::Done(value),
            Err(oneshot::error::TryRecvError::Empty) => Polled::Running,
            Err(oneshot::error::TryRecvError::Closed) => Polled::Lost,
        }
    }
}

pub struct Cluster {
    sim: turmoil::Sim<'static>,
    machines: BTreeMap<u32, Rc<Machine>>,
    /// The machines that have a process.
    live: BTreeSet<u32>,
    /// The directions in which nothing arrives.
    cuts: BTreeSet<(u32, u32)>,
    pub random: fastrand::Rng,
}

impl Cluster {
    /// No node runs yet. Each has the first `nodes` as its peers.
    pub fn new(seed: u64, nodes: u32) -> Self {
        log::install();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sim = turmoil::Builder::new()
            .rng_seed(seed)
            .epoch(SystemTime::UNIX_EPOCH)
            .enable_random_order()
            .tick_duration(TICK)
            .max_message_latency(2 * TICK)
            .tcp_capacity(1 << 14)
            .simulation_duration(Duration::MAX)
            .build();
        let mut machines = BTreeMap::new();
        for id in 1..=MACHINES {
            let machine = Rc::new(Machine::new(id, random.u64(..), peers((1..=nodes).chain([id]))));
            machines.insert(id, machine.clone());
            sim.host(host_name(id), move || machine.clone().run());
            sim.crash(host_name(id));
        }
        Self { sim, machines, live: BTreeSet::new(), cuts: BTreeSet::new(), random }
    }

    pub fn formed(seed: u64, nodes: u32) -> Self {
        let mut cluster = Self::new(seed, nodes);
        (1..=nodes).for_each(|node| cluster.start(node));
        cluster.await_serving(1..=nodes);
        cluster
    }

    pub fn machine(&self, node: u32) -> &Machine {
        &self.machines[&node]
    }

    pub fn process(&self, node: u32) -> Process {
        self.machine(node).process.borrow().clone()
    }

    pub fn server(&self, node: u32) -> Option<Server> {
        if let Process::Serving(server) = self.process(node) { Some(server) } else { None }
    }

    pub fn serving(&self) -> Vec<u32> {
        self.live.iter().copied().filter(|node| self.server(*node).is_some()).collect()
    }

    pub fn has_process(&self, node: u32) -> bool {
        self.live.contains(&node)
    }

    pub fn member(&self, node: u32) -> MemberId {
        self.server(node).unwrap().node.consensus.me()
    }

    // Time.

    pub fn step(&mut self) {
        self.sim.step().unwrap();
        NOW_MS.fetch_add(TICK.as_millis() as u64, Ordering::Relaxed);
        self.machines.values().for_each(|machine| machine.clock.advance(TICK));
        for node in self.live.clone() {
            let machine = self.machine(node);
            let has_ended =
                matches!(*machine.process.borrow(), Process::Absent | Process::Failed(_));
            if machine.power.borrow().is_off() {
                self.end_process(node, Process::Absent);
            } else if has_ended {
                machine.disk.borrow().kill();
                self.end_process(node, self.process(node));
            }
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = now() + time;
        while now() < end {
            self.step();
        }
    }

    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = now() + PATIENCE;
        loop {
            if let Some(value) = found(self) {
                return value;
            }
            assert!(now() < deadline, "waited in vain for {what}");
            self.step();
        }
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut is_met: impl FnMut(&mut Self) -> bool) {
        self.wait_for(what, |cluster| is_met(cluster).then_some(()));
    }

    #[track_caller]
    pub fn await_serving(&mut self, nodes: impl IntoIterator<Item = u32>) {
        for node in nodes {
            self.wait_until(&format!("node {node} to serve"), |it| match it.process(node) {
                Process::Failed(error) => panic!("node {node} has stopped: {error}"),
                process => matches!(process, Process::Serving(_)),
            });
        }
    }

    /// The error with which a node stops by itself.
    #[track_caller]
    pub fn await_failure(&mut self, node: u32) -> Error {
        self.wait_for(&format!("node {node} to fail"), |cluster| match cluster.process(node) {
            Process::Failed(error) => Some(error),
            _ => None,
        })
    }

    /// The node that `seen_from` takes for the controller, once it takes one.
    #[track_caller]
    pub fn controller(&mut self, seen_from: u32) -> u32 {
        let controller = self.server(seen_from).unwrap().node.consensus.controller();
        self.wait_for("a controller", |_| *controller.borrow()).member.node.0
    }

    // Work.

    /// Begins work on a node's runtime.
    #[track_caller]
    pub fn spawn<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        node: u32,
        work: impl FnOnce(Server) -> F,
    ) -> Task<T> {
        let server = self.server(node).unwrap_or_else(|| panic!("node {node} does not serve"));
        let (host, (done, result)) = (server.node.host.clone(), oneshot::channel());
        let work = work(server);
        host.spawn(async move { _ = done.send(work.await) });
        Task(result)
    }

    #[track_caller]
    pub fn finish<T>(&mut self, mut task: Task<T>) -> T {
        self.wait_for("a task", |_| match task.poll() {
            Polled::Running => None,
            Polled::Done(value) => Some(value),
            Polled::Lost => panic!("a task's node has stopped"),
        })
    }

    /// Does work on a node, and waits for it.
    #[track_caller]
    pub fn on<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &mut self,
        node: u32,
        work: impl FnOnce(Server) -> F,
    ) -> T {
        let task = self.spawn(node, work);
        self.finish(task)
    }

    // Processes and disks.

    pub fn start(&mut self, node: u32) {
        tracing::info!("start node {node}");
        assert!(self.live.insert(node), "node {node} is running");
        let machine = &self.machines[&node];
        machine.seed.set(self.random.u64(..));
        machine.power.replace(Power::of(&machine.disk.borrow()));
        machine.terminate.take();
        machine.process.replace(Process::Starting);
        self.sim.bounce(host_name(node));
    }

    /// SIGTERM. The node goes on until it has handed over.
    pub fn terminate(&mut self, node: u32) {
        tracing::info!("terminate node {node}");
        self.machine(node).terminate.borrow().notify_one();
    }

    #[track_caller]
    pub fn stop(&mut self, node: u32) {
        self.terminate(node);
        self.wait_until("a node to stop", |cluster| !cluster.has_process(node));
    }

    pub fn kill(&mut self, node: u32) {
        tracing::info!("kill node {node}");
        self.machine(node).disk.borrow().kill();
        self.end_process(node, Process::Absent);
    }

    /// Unlike a kill, it neither closes the node's connections nor refuses new ones.
    pub fn cut_power(&mut self, node: u32, keep: Keep) {
        tracing::info!("cut the power of node {node}, keeping {keep:?}");
        self.machine(node).disk.borrow().cut_power(keep);
        self.machine(node).clock.reboot();
        self.others(node).for_each(|other| self.sim.partition(host_name(node), host_name(other)));
        self.end_process(node, Process::Absent);
        self.sim.crash(host_name(node));
    }

    /// Kills the node, and gives it an empty disk.
    pub fn wipe(&mut self, node: u32) {
        self.kill(node);
        tracing::info!("wipe node {node}");
        let disk = SimDisk::new(self.random.u64(..));
        self.machine(node).disk.replace(disk);
    }

    /// Flips a byte of a file, cuts it short or removes it. The node must be down.
    pub fn damage(&mut self, node: u32, file: &Path, damage: Damage) {
        let disk = self.machine(node).disk.borrow().clone();
        let mut bytes = disk.read(file).unwrap();
        // The zeros at its end are room that is not in use.
        let used = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        let place = self.random.usize(..used.max(1));
        tracing::info!("damage node {node}: {damage:?} {file:?} at {place} of {used}");
        match damage {
            Damage::Flip => bytes.iter_mut().skip(place).take(1).for_each(|byte| *byte ^= 0x10),
            Damage::Cut => bytes.truncate(place),
            Damage::Remove => return disk.remove(file).unwrap(),
        }
        disk.write(file, &bytes).unwrap();
    }

    fn end_process(&mut self, node: u32, end: Process) {
        self.live.remove(&node);
        self.machine(node).process.replace(end);
        self.sim.bounce(host_name(node));
        self.resume(node);
    }

    /// Holds the node's messages, in both directions, and its blocking work. Its timers go on.
    pub fn pause(&mut self, node: u32) {
        tracing::info!("pause node {node}");
        self.machine(node).is_paused.send_replace(true);
        self.others(node).for_each(|other| self.set_link(node, other));
    }

    pub fn resume(&mut self, node: u32) {
        self.machine(node).is_paused.send_replace(false);
        self.others(node).for_each(|other| self.set_link(node, other));
    }

    // The network.

    fn others(&self, node: u32) -> impl Iterator<Item = u32> + use<> {
        (1..=MACHINES).filter(move |other| *other != node)
    }

    fn set_link(&self, a: u32, b: u32) {
        if [a, b].iter().any(|node| *self.machine(*node).is_paused.borrow()) {
            return self.sim.hold(host_name(a), host_name(b));
        }
        self.sim.release(host_name(a), host_name(b));
        for (from, to) in [(a, b), (b, a)].into_iter().filter(|it| self.cuts.contains(it)) {
            self.sim.partition_oneway(host_name(from), host_name(to));
        }
    }

    /// Drops all that one node sends to another.
    pub fn cut_one_way(&mut self, from: u32, to: u32) {
        self.cuts.insert((from, to));
        self.set_link(from, to);
    }

    pub fn cut(&mut self, a: u32, b: u32) {
        self.cut_one_way(a, b);
        self.cut_one_way(b, a);
    }

    pub fn isolate(&mut self, node: u32) {
        tracing::info!("isolate node {node}");
        self.others(node).for_each(|other| self.cut(node, other));
    }

    /// Gives a link random delays of up to `most`.
    pub fn delay(&mut self, a: u32, b: u32, most: Duration) {
        self.sim.set_link_max_message_latency(host_name(a), host_name(b), most);
    }

    /// Ends all cuts and delays.
    pub fn heal_network(&mut self) {
        tracing::info!("heal the network");
        self.cuts.clear();
        for (a, b) in (1..=MACHINES).flat_map(|a| (1..a).map(move |b| (a, b))) {
            self.set_link(a, b);
            self.delay(a, b, 2 * TICK);
        }
    }
}
