//! Three nodes, each a process of its own, of which one is killed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::net::TcpListener;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::update;
use crate::cli::backend::Backend;
use crate::cli::cluster::show;
use crate::client::{Client, Endpoint};
use crate::model::{AppendParams, ClusterStatus, NewTopic, RangeParams, Write};
use crate::output::{print, progress, text};
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::{self, Interrupt};

const TOPIC: &str = "prices";
const NODES: u32 = 3;
const BATCH_MESSAGES: usize = 2_000;
const ROWS_SHOWN: usize = 3;
/// An election takes a few seconds, so waiting this long means a failure.
const PATIENCE: Duration = Duration::from_secs(60);

type Table = BTreeMap<String, String>;

/// Dropping it kills it.
struct Node {
    id: u32,
    dir: PathBuf,
    process: Child,
}

struct Demo<'a> {
    updates: u64,
    interrupt: &'a Interrupt,
    /// What has been acknowledged.
    expected: Table,
}

pub fn run(dir: &Path, updates: u64, interrupt: &Interrupt) -> Result {
    let cannot_start = |error| Failure::other(format!("cannot start a node: {error}"));
    let peers = free_peers().map_err(cannot_start)?;
    let start = |id| Node::start(dir, id, &peers).map_err(cannot_start);
    let mut nodes = (1..=NODES).map(start).collect::<Result<Vec<_>>>()?;
    let mut demo = Demo { updates, interrupt, expected: Table::new() };
    demo.await_all_up(&nodes[0])?;
    let topic = NewTopic { queues: Some(NODES), ..NewTopic::default() };
    nodes[0].backend()?.create_topic(TOPIC, &topic)?;
    print(format_args!(
        "Started {NODES} nodes on loopback, and created \"{TOPIC}\" with {NODES} queues."
    ))?;
    demo.write(&nodes[0], 0..updates / 2)?;
    let status = demo.await_all_up(&nodes[0])?;
    show(&status)?;

    let leader = status.queues.first().and_then(|it| it.leader).unwrap_or(1);
    nodes.retain(|node| node.id != leader);
    print(format_args!("\nKilled node {leader}, the leader of queue 0, with no warning."))?;
    demo.write(&nodes[0], updates / 2..updates)?;
    show(&nodes[0].backend()?.cluster_status()?)?;
    print("")?;
    nodes.iter().try_for_each(|node| demo.check_table(node))?;

    let back = start(leader)?;
    demo.await_all_up(&back)?;
    print(format_args!("Started node {leader} again, and it has caught up by itself."))?;
    demo.check_table(&back)?;
    let mut rows = demo.expected.iter().take(ROWS_SHOWN);
    rows.try_for_each(|(key, price)| print(format_args!("  {key} = {price}")))?;
    print("  ...")
}

/// The ports are below those that the system hands out, so they stay free until their nodes start.
fn free_peers() -> io::Result<String> {
    let first = fastrand::Rng::with_seed(std::process::id().into()).u16(10_000..30_000);
    let mut ports = first..first + 1000;
    let entries = (1..=NODES).map(|id| {
        let free = ports.find_map(|port| TcpListener::bind(("127.0.0.1", port)).ok());
        let free = free.ok_or_else(|| io::Error::other("there is no free port on 127.0.0.1"))?;
        Ok(format!("{id}={}", free.local_addr()?))
    });
    Ok(entries.collect::<io::Result<Vec<_>>>()?.join(","))
}

impl Demo<'_> {
    /// Repeats an attempt until it succeeds.
    fn retry<T>(&self, node: &Node, mut attempt: impl FnMut(Backend) -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            self.interrupt.check()?;
            match node.backend().and_then(&mut attempt) {
                Err(_) if started.elapsed() < PATIENCE => std::thread::sleep(interrupt::POLL),
                done => return done.map_err(|failure| failure.and(node.last_log_line())),
            }
        }
    }

    fn await_all_up(&self, node: &Node) -> Result<ClusterStatus> {
        let _spinner = progress::spinner("waiting for the nodes");
        self.retry(node, |backend| {
            let status = backend.cluster_status()?;
            let mut replicas = status.queues.iter().flat_map(|it| &it.replicas);
            let is_ready = status.settled
                && status.nodes.iter().all(|it| it.up)
                && replicas.all(|it| it.lag == Some(0));
            is_ready.then_some(status).ok_or_else(|| Failure::other("the nodes have not caught up"))
        })
    }

    /// A batch whose outcome is unknown is sent again, which gives the same table.
    fn write(&mut self, node: &Node, range: Range<u64>) -> Result {
        let (count, mut longest) = (range.end - range.start, Duration::ZERO);
        let bar = progress::count("writing", count);
        for first in range.clone().step_by(BATCH_MESSAGES) {
            let numbers = (first..range.end).take(BATCH_MESSAGES);
            let batch = Vec::from_iter(numbers.map(|n| update(n, self.updates)));
            let writes = Vec::from_iter(batch.iter().map(|(key, price)| Write {
                key: Some(key.as_bytes().into()),
                value: Some(price.as_bytes().into()),
                ..Write::default()
            }));
            let started = Instant::now();
            self.retry(node, |backend| backend.append(TOPIC, AppendParams::default(), &writes))?;
            longest = longest.max(started.elapsed());
            bar.inc(batch.len() as u64);
            self.expected.extend(batch);
        }
        drop(bar);
        print(format_args!(
            "Wrote {} updates through node {}, each batch synced by a majority. The slowest took {}.\n",
            text::count(count),
            node.id,
            text::duration(longest)
        ))
    }

    fn check_table(&self, node: &Node) -> Result {
        let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or_default()).into();
        let table = self.retry(node, |backend| {
            let rows = backend.range(TOPIC, &RangeParams::default())?;
            rows.map(|row| row.map(|it| (text(it.key()), text(it.value()))))
                .collect::<Result<Table>>()
        })?;
        if table != self.expected {
            return Err(Failure::other(format!(
                "node {}'s table differs from what was written",
                node.id
            )));
        }
        let keys = text::counted(table.len() as u64, "key");
        print(format_args!(
            "Node {} has the table whole: {keys}, each with its last acknowledged value.",
            node.id
        ))
    }
}

impl Node {
    fn start(parent: &Path, id: u32, peers: &str) -> io::Result<Self> {
        let dir = parent.join(id.to_string());
        let process = Command::new(std::env::current_exe()?)
            .args([
                "serve",
                "--listen",
                "127.0.0.1:0",
                "--node-id",
                &id.to_string(),
                "--peers",
                peers,
            ])
            .arg("--dir")
            .arg(&dir)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(dir.with_extension("log"))?)
            .spawn()?;
        Ok(Self { id, dir, process })
    }

    fn backend(&self) -> Result<Backend> {
        Ok(Backend::Remote(Client::connect(Endpoint::Store(self.dir.clone()))?))
    }

    fn last_log_line(&self) -> String {
        let log = fs::read_to_string(self.dir.with_extension("log")).unwrap_or_default();
        format!("node {} last logged: {}", self.id, log.lines().last().unwrap_or("nothing"))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
