//! What goes wrong, and what operators do meanwhile.
//!
//! Any number of nodes may be down or cut off. But a node loses data only while all others have
//! theirs: when the cluster is healthy, and no other node has damage that may yet be found.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lastword::ErrorKind;
use lastword::sim::{Effect, Fault, Keep, OperationKind};

use super::requests::TABLE;
use crate::cluster::NodeId;
use crate::cluster::metadata::TopologyCommand;
use crate::harness::{Cluster, Damage, MACHINES, Process, address, now, peers, seconds};

const DAY_MS: i64 = 24 * 3600 * 1000;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Isolate,
    Partition,
    Delay,
    Pause,
    Kill,
    PowerCut,
    PowerCutOfAll,
    DiskFault,
    Restart,
    WrongClock,
    Wipe,
    Damage,
    Resize,
    Reshape,
}

const KINDS: [Kind; 14] = {
    use Kind::*;
    [
        Isolate,
        Partition,
        Delay,
        Pause,
        Kill,
        PowerCut,
        PowerCutOfAll,
        DiskFault,
        Restart,
        WrongClock,
        Wipe,
        Damage,
        Resize,
        Reshape,
    ]
};

#[derive(Clone, Copy)]
enum Repair {
    Network,
    Resume(u32),
    /// Moves a node's wall clock by this much.
    Clock(u32, i64),
}

pub struct Faults {
    /// Each run has only some kinds, so that those meet each other often.
    kinds: Vec<Kind>,
    longest_gap_ms: u64,
    next: Duration,
    repairs: Vec<(Duration, Repair)>,
    /// The nodes that are kept running, with when each that is down starts again.
    nodes: BTreeMap<u32, Option<Duration>>,
    leaving: BTreeSet<u32>,
    damaged: Option<u32>,
    /// What the cluster says of its health is out of date until then.
    shaken_until: Duration,
}

fn soon(cluster: &mut Cluster) -> Duration {
    let longest = [100, 1500, 5000][cluster.random.usize(..3)];
    now() + Duration::from_millis(cluster.random.u64(..longest))
}

fn keep(cluster: &mut Cluster) -> Keep {
    [Keep::Nothing, Keep::Random, Keep::Random][cluster.random.usize(..3)]
}

impl Faults {
    pub fn new(cluster: &mut Cluster) -> Self {
        let mut kinds = KINDS.to_vec();
        cluster.random.shuffle(&mut kinds);
        kinds.truncate(cluster.random.usize(3..=KINDS.len()));
        if let Ok(names) = std::env::var("LASTWORD_SIM_FAULTS") {
            let find = |name| KINDS.into_iter().find(|kind| format!("{kind:?}") == name);
            kinds = names.split(',').map(|name| find(name).expect("a kind of fault")).collect();
        }
        Self {
            kinds,
            longest_gap_ms: cluster.random.u64(1000..4000),
            next: now() + seconds(1),
            repairs: Vec::new(),
            nodes: cluster.serving().into_iter().map(|node| (node, None)).collect(),
            leaving: BTreeSet::new(),
            damaged: None,
            shaken_until: now(),
        }
    }

    /// Keeps to the fault that deposes leaders which go on running.
    pub fn only_isolate(&mut self) {
        (self.kinds, self.longest_gap_ms) = (vec![Kind::Isolate], 2000);
    }

    pub fn step(&mut self, cluster: &mut Cluster) {
        self.restart_nodes(cluster);
        let due = Vec::from_iter(self.repairs.extract_if(.., |(at, _)| *at <= now()));
        due.into_iter().for_each(|(_, repair)| Self::repair(cluster, repair));
        if now() >= self.next {
            let kind = self.kinds[cluster.random.usize(..self.kinds.len())];
            let node = cluster.random.choice(self.nodes.keys().copied()).unwrap();
            let has_struck = self.strike(cluster, kind, node).is_some();
            let gap = if has_struck { self.longest_gap_ms } else { 200 };
            self.next = now() + Duration::from_millis(cluster.random.u64(..gap));
        }
    }

    /// Ends all faults, and waits for the cluster to heal.
    pub fn end(mut self, cluster: &mut Cluster) {
        self.repairs.drain(..).for_each(|(_, repair)| Self::repair(cluster, repair));
        (1..=MACHINES).for_each(|node| cluster.machine(node).disk.borrow().heal());
        let mut calm_since = now();
        while now() < calm_since + seconds(1) || cluster.ailment().is_some() {
            assert!(
                now() < calm_since + seconds(120),
                "it has not healed: {:?}",
                cluster.ailment()
            );
            if self.restart_nodes(cluster) || self.shaken_until > now() {
                calm_since = now();
            }
            if now().as_millis() % 5000 < 100 {
                tracing::info!("healing: {:?}", cluster.ailment());
            }
            cluster.run_for(Duration::from_millis(100));
        }
        cluster.await_health();
    }

    /// Does what a service manager would, and says whether it has started any.
    fn restart_nodes(&mut self, cluster: &mut Cluster) -> bool {
        let mut has_started = false;
        for node in
            Vec::from_iter(self.nodes.keys().copied().filter(|it| !cluster.has_process(*it)))
        {
            if let Process::Failed(error) = cluster.process(node) {
                if self.leaving.contains(&node) && error.to_string().contains("was removed") {
                    self.nodes.remove(&node);
                    continue;
                }
                let is_due = matches!(error.kind(), Some(ErrorKind::Io | ErrorKind::QueueFailed));
                assert!(is_due || error.to_string().contains("is older"), "node {node}: {error}");
            }
            if *self.nodes.get_mut(&node).unwrap().get_or_insert_with(|| soon(cluster)) <= now() {
                self.start(cluster, node);
                has_started = true;
            }
        }
        has_started
    }

    fn start(&mut self, cluster: &mut Cluster, node: u32) {
        self.nodes.insert(node, None);
        cluster.machine(node).peers.replace(peers(self.nodes.keys().copied()));
        cluster.start(node);
    }

    fn repair(cluster: &mut Cluster, repair: Repair) {
        match repair {
            Repair::Network => cluster.heal_network(),
            Repair::Resume(node) => cluster.resume(node),
            Repair::Clock(node, by) => {
                tracing::info!("move the clock of node {node} by {by} ms");
                let clock = &cluster.machine(node).clock;
                clock.set_wall(clock.wall() + by);
            }
        }
    }

    /// `None` if this is no time for it.
    fn strike(&mut self, cluster: &mut Cluster, kind: Kind, node: u32) -> Option<()> {
        let (until, keep) = (soon(cluster), keep(cluster));
        cluster.has_process(node).then_some(())?;
        match kind {
            Kind::Isolate | Kind::Partition | Kind::Delay => {
                self.disturb_network(cluster, kind, node);
                self.repairs.push((until, Repair::Network));
            }
            Kind::Pause => {
                cluster.pause(node);
                self.repairs.push((until, Repair::Resume(node)));
            }
            Kind::Kill => cluster.kill(node),
            Kind::PowerCut => cluster.cut_power(node, keep),
            Kind::PowerCutOfAll => {
                self.nodes.keys().for_each(|node| cluster.cut_power(*node, keep))
            }
            Kind::DiskFault => {
                let effects = [Effect::PowerCut(keep), Effect::Kill, Effect::Fail];
                let effect = cluster.random.choice(effects).unwrap();
                tracing::info!("a sync of node {node} is to meet {effect:?}");
                let fault =
                    Fault::new(effect).on(OperationKind::Sync).after(cluster.random.u64(..20));
                cluster.machine(node).disk.borrow().inject(fault);
            }
            Kind::Restart => {
                cluster.terminate(node);
                self.shaken_until = now() + seconds(1);
            }
            Kind::WrongClock => {
                let by = cluster.random.choice([DAY_MS, -DAY_MS, 5000, -5000]).unwrap();
                Self::repair(cluster, Repair::Clock(node, by));
                self.repairs.push((until + seconds(3), Repair::Clock(node, -by)));
            }
            Kind::Wipe | Kind::Damage => {
                self.lose_data(cluster, kind, self.damaged.unwrap_or(node))?
            }
            Kind::Resize => self.resize(cluster, node)?,
            Kind::Reshape => Self::reshape(cluster, node)?,
        }
        Some(())
    }

    fn disturb_network(&self, cluster: &mut Cluster, kind: Kind, node: u32) {
        if let Kind::Isolate = kind {
            return cluster.isolate(node);
        }
        for (from, to) in self.nodes.keys().flat_map(|a| self.nodes.keys().map(move |b| (*a, *b))) {
            if from == to || cluster.random.u8(..3) > 0 {
                continue;
            }
            if let Kind::Delay = kind {
                let most = Duration::from_millis(cluster.random.u64(10..2000));
                tracing::info!("delay {from} to {to} by up to {most:?}");
                cluster.delay(from, to, most);
            } else {
                tracing::info!("cut {from} to {to}");
                cluster.cut_one_way(from, to);
            }
        }
    }

    /// Whether every node that should be a member is one, with all of its replicas.
    fn is_whole(&self, cluster: &Cluster) -> bool {
        let members = Vec::from_iter(cluster.topology().members.keys().map(|id| id.node.0));
        now() > self.shaken_until
            && members.iter().eq(self.nodes.keys())
            && cluster.ailment().is_none()
    }

    fn lose_data(&mut self, cluster: &mut Cluster, kind: Kind, node: u32) -> Option<()> {
        (self.is_whole(cluster) && self.nodes.contains_key(&node)).then_some(())?;
        if let Kind::Wipe = kind {
            self.damaged = None;
            cluster.wipe(node);
            return Some(());
        }
        cluster.kill(node);
        let files = cluster.machine(node).disk.borrow().files();
        let is_segment =
            |file: &&std::path::PathBuf| file.extension().is_some_and(|it| it == "seg");
        let file = match cluster.random.bool() {
            true => cluster.random.choice(Vec::from_iter(files.iter().filter(is_segment))),
            false => cluster.random.choice(&files),
        };
        let damage = cluster.random.choice([Damage::Flip, Damage::Cut, Damage::Remove]).unwrap();
        cluster.damage(node, file?, damage);
        self.damaged = Some(node);
        Some(())
    }

    /// Adds a node or removes one, through `via`.
    fn resize(&mut self, cluster: &mut Cluster, via: u32) -> Option<()> {
        cluster.server(via)?;
        let members = Vec::from_iter(cluster.topology().members.keys().map(|id| id.node.0));
        let staying =
            Vec::from_iter(members.iter().copied().filter(|it| !self.leaving.contains(it)));
        if self.nodes.len() < 5 && (staying.len() <= 3 || cluster.random.bool()) {
            let is_new =
                |node: &u32| !self.nodes.contains_key(node) && !self.leaving.contains(node);
            let node = (1..=MACHINES).find(is_new)?;
            self.start(cluster, node);
            tracing::info!("add node {node}");
            cluster.spawn(via, async move |server| {
                server.node.consensus.add(NodeId(node), address(node)).await
            });
        } else if staying.len() > 3 && self.is_whole(cluster) {
            let node = self.damaged.or(cluster.random.choice(staying))?;
            self.leaving.insert(node).then_some(())?;
            tracing::info!("remove node {node}");
            cluster.spawn(via, async move |server| {
                server.node.admin.change(TopologyCommand::Decommission(NodeId(node))).await
            });
        } else {
            return None;
        }
        self.shaken_until = now() + seconds(5);
        Some(())
    }

    fn reshape(cluster: &mut Cluster, via: u32) -> Option<()> {
        let topic = cluster.server(via)?.store.topic(TABLE).ok()?;
        let open = topic.queues().ok()?.into_iter().filter(|it| !it.is_sealed());
        let mut parents = Vec::from_iter(open.map(|queue| queue.number()));
        cluster.random.shuffle(&mut parents);
        parents.truncate(cluster.random.usize(1..=2));
        topic.validate_reshape(&parents).ok()?;
        tracing::info!("split or merge {parents:?}");
        cluster.spawn(via, async move |server| server.node.admin.reshape(&topic, &parents).await);
        Some(())
    }
}
