//! Starts, stops and observes the nodes of a cluster.

#![allow(dead_code, reason = "each area uses a part of it")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::net::TcpListener;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::client::{Client, PATIENCE};
use super::harness::{Ended, Shell, send_signal};
use super::*;

const LOG_LINES_SHOWN: usize = 40;

/// Waits for what other processes do by themselves. The limit only ends a test that hangs.
#[track_caller]
#[allow(clippy::disallowed_methods, reason = "other processes run on real time")]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// It is below the ports that the system hands out, so it stays free while its node restarts.
fn free_address() -> String {
    static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let ports = std::iter::repeat_with(|| fastrand::u16(10_000..30_000));
    let fresh = ports.filter(|port| TAKEN.lock().unwrap().insert(*port));
    fresh.map(|port| format!("127.0.0.1:{port}")).find(|it| TcpListener::bind(it).is_ok()).unwrap()
}

/// Nodes with the ids 1, 2 and so on. Dropping it kills them.
pub struct Cluster {
    nodes: BTreeMap<u32, Node>,
    /// Commands run here, where node 1's directory is `n1`.
    pub shell: Shell,
}

/// A node, whether or not it runs, and an HTTP client of it. It keeps its addresses.
pub struct Node {
    pub id: u32,
    /// Where its peers reach it.
    pub peer: String,
    pub kafka: String,
    pub dir: PathBuf,
    /// The flags of its next start, besides its directory and its listeners.
    pub flags: String,
    client: Client,
    process: Mutex<Option<Child>>,
}

impl Cluster {
    /// Returns once all nodes serve, and are known to be up.
    pub fn start(count: u32) -> Self {
        let cluster = Self::plan(count, "");
        cluster.start_all();
        cluster
    }

    /// Three nodes with a topic `t`, created with this body.
    pub fn with_topic(topic: Value) -> Self {
        let cluster = Self::start(3);
        cluster.node(1).create("t", topic);
        cluster
    }

    /// Nodes that are yet to be started, each with these further flags.
    pub fn plan(count: u32, flags: &str) -> Self {
        let mut cluster = Self { nodes: BTreeMap::new(), shell: Shell::new() };
        (0..count).for_each(|_| _ = cluster.plan_node(flags));
        (1..=count).for_each(|id| cluster.set_flags(id, flags));
        cluster
    }

    /// One more node, which is yet to be started and added. Returns its id.
    pub fn plan_node(&mut self, flags: &str) -> u32 {
        let id = self.nodes.len() as u32 + 1;
        let node = Node {
            id,
            peer: free_address(),
            kafka: free_address(),
            dir: self.shell.path(&format!("n{id}")),
            flags: String::new(),
            client: Client::new(free_address()),
            process: Mutex::default(),
        };
        self.nodes.insert(id, node);
        self.set_flags(id, flags);
        id
    }

    /// Gives a node its id, all nodes as its peers, and these further flags.
    pub fn set_flags(&mut self, id: u32, flags: &str) {
        let peers = Vec::from_iter(self.nodes().map(|it| format!("{}={}", it.id, it.peer)));
        self.node_mut(id).flags = format!("--node-id {id} --peers {} {flags}", peers.join(","));
    }

    pub fn node(&self, id: u32) -> &Node {
        &self.nodes[&id]
    }

    pub fn node_mut(&mut self, id: u32) -> &mut Node {
        self.nodes.get_mut(&id).unwrap()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    /// Those whose process has been started and has not ended, paused ones too.
    pub fn running(&self) -> impl Iterator<Item = &Node> {
        self.nodes().filter(|node| node.is_running())
    }

    /// Starts a node's process, and does not wait for it.
    pub fn spawn(&self, id: u32) {
        let node @ Node { kafka, flags, client: Client { address, .. }, .. } = self.node(id);
        assert!(!node.is_running(), "node {id} is running");
        let level = std::env::var("LASTWORD_TEST_LOG").unwrap_or("info".into());
        let line = format!(
            "--dir n{id} serve --listen {kafka} --http {address} --log-level {level} {flags}"
        );
        _ = fs::rename(node.log_path("log"), node.log_path("last"));
        let log = File::create(node.log_path("log")).unwrap();
        let child = self.shell.command(&line).stdout(Stdio::null()).stderr(log).spawn().unwrap();
        *node.process.lock().unwrap() = Some(child);
    }

    /// Starts a node that is not running, and returns once it serves, which takes a majority.
    #[track_caller]
    pub fn restart(&self, id: u32) {
        self.spawn(id);
        self.node(id).await_log("listening on ");
    }

    /// Starts all nodes that are not running, and returns once the cluster has settled.
    #[track_caller]
    pub fn start_all(&self) {
        self.nodes().filter(|node| !node.is_running()).for_each(|node| self.spawn(node.id));
        self.nodes().for_each(|node| _ = node.await_log("listening on "));
        self.settle();
    }

    /// Runs a command as the operator of a node, through its directory.
    pub fn run(&self, id: u32, line: &str) -> Ended {
        self.shell.run(&format!("--dir n{id} {line}"))
    }

    pub fn pipe(&self, id: u32, input: impl AsRef<[u8]>, line: &str) -> Ended {
        self.shell.pipe(input, &format!("--dir n{id} {line}"))
    }

    /// `cluster status --json` on a node. It needs no user.
    #[track_caller]
    pub fn status(&self, id: u32) -> Value {
        self.run(id, "cluster status --json").rows().remove(0)
    }

    /// Waits until the nodes that are up are just those that run, no replica moves, and all that are
    /// up have caught up. Returns that status. No node may be paused.
    #[track_caller]
    pub fn settle(&self) -> Value {
        let (running, mut status) = (Vec::from_iter(self.running().map(|it| it.id)), Value::Null);
        eventually("the cluster settled", || {
            status = self.status(running[0]);
            let up = items(&status["nodes"]).filter(|it| it["up"] == true).map(|it| &it["node"]);
            let mut replicas = items(&status["queues"]).flat_map(|it| items(&it["replicas"]));
            up.eq(&running)
                && status["settled"] == true
                && status["leaderless"] == 0
                && replicas.all(|it| it["state"] == "down" || it["lag"] == 0)
        });
        status
    }

    /// The node that leads a queue, once a running one does. The first that runs is asked.
    #[track_caller]
    pub fn leader(&self, topic: &str, queue: u32) -> u32 {
        let mut leader = None;
        eventually("the queue has a leader", || {
            let status = self.status(self.running().next().unwrap().id);
            let found =
                items(&status["queues"]).find(|it| it["topic"] == topic && it["queue"] == queue);
            leader = found.unwrap()["leader"].as_u64().map(|id| id as u32);
            leader.is_some_and(|id| self.node(id).is_running())
        });
        leader.unwrap()
    }

    /// The running node with the lowest id but this one.
    pub fn other_than(&self, id: u32) -> &Node {
        self.running().find(|node| node.id != id).unwrap()
    }
}

/// The elements of a JSON array.
#[track_caller]
pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().unwrap().iter()
}

impl Node {
    pub fn is_running(&self) -> bool {
        self.process.lock().unwrap().as_mut().is_some_and(|it| it.try_wait().unwrap().is_none())
    }

    pub fn signal(&self, name: &str) {
        send_signal(self.process.lock().unwrap().as_ref().unwrap(), name);
    }

    /// With SIGKILL.
    pub fn kill(&self) {
        if let Some(mut child) = self.process.lock().unwrap().take() {
            _ = child.kill();
            _ = child.wait();
        }
    }

    /// With SIGTERM, after which it must end well.
    #[track_caller]
    pub fn stop(&self) {
        self.signal("TERM");
        assert_eq!(self.await_exit(), Some(0));
    }

    /// Its exit status, once it has ended by itself.
    #[track_caller]
    pub fn await_exit(&self) -> Option<i32> {
        eventually("the node ended", || !self.is_running());
        self.process.lock().unwrap().take().unwrap().wait().unwrap().code()
    }

    pub fn pause(&self) {
        self.signal("STOP");
    }

    pub fn resume(&self) {
        self.signal("CONT");
    }

    /// Kills it, and deletes its directory.
    pub fn wipe(&self) {
        self.kill();
        fs::remove_dir_all(&self.dir).unwrap();
    }

    /// That of its latest run.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path("log")).unwrap_or_default()
    }

    /// Waits until the log of its latest run has `text`, and returns all of it.
    #[track_caller]
    pub fn await_log(&self, text: &str) -> String {
        let what = format!("node {} logged {text:?}", self.id);
        eventually(&what, || !self.is_running() || self.log().contains(text));
        let log = self.log();
        assert!(log.contains(text), "it ended before {what}");
        log
    }

    fn log_path(&self, run: &str) -> PathBuf {
        self.dir.with_extension(run)
    }
}

impl Deref for Node {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        for run in ["last", "log"].into_iter().filter(|_| std::thread::panicking()) {
            let log = fs::read_to_string(self.log_path(run)).unwrap_or_default();
            let lines = log.lines().skip(log.lines().count().saturating_sub(LOG_LINES_SHOWN));
            lines.for_each(|line| eprintln!("node {} {run}: {line}", self.id));
        }
    }
}
