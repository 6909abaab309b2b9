//! The contenders that are servers: each a process on loopback, with its default settings.
//!
//! Both are reached through hyper alone, so that neither pays for a heavier client.

pub mod etcd;
pub mod lastword;

use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use hyper_util::rt::TokioIo;
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::TcpStream;

use crate::workload::Row;

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// What a get may leave out on a cluster. On one node both kinds give the same answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Consistency {
    Linearizable,
    Serializable,
}

/// One connection, with one request in flight. Its writes return once they are synced.
pub trait Connection: Sized + 'static {
    async fn open(address: SocketAddr) -> Result<Self>;
    async fn get(&mut self, key: &[u8], consistency: Consistency) -> Result<Bytes>;
    async fn put(&mut self, row: Row) -> Result<()>;
    /// Whether its node leads Raft. It fails until the node serves, and has all the load that it should.
    async fn is_raft_leader(&mut self) -> Result<bool>;
    /// Takes up to 128 rows of distinct keys.
    async fn put_batch(&mut self, rows: &[Row]) -> Result<()>;
}

/// It is killed when it is dropped.
pub struct Server {
    command: Command,
    process: Child,
    pub address: SocketAddr,
}

impl Server {
    /// Returns once each process listens at its address.
    fn start_all(all: impl Iterator<Item = (Command, SocketAddr)>) -> Result<Vec<Self>> {
        let spawn = |(mut command, address): (Command, _)| {
            let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
            let process = process.with_context(|| format!("cannot run {command:?}"))?;
            Ok(Self { command, process, address })
        };
        let mut servers = all.map(spawn).collect::<Result<Vec<_>>>()?;
        servers.iter_mut().try_for_each(Self::wait_until_listening).map(|()| servers)
    }

    /// Stops it with SIGTERM, and starts it again on the same data.
    pub fn restart(&mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.process), Signal::TERM)?;
        self.process.wait()?;
        self.process = self.command.spawn()?;
        self.wait_until_listening()
    }

    fn wait_until_listening(&mut self) -> Result<()> {
        let started = Instant::now();
        while std::net::TcpStream::connect(self.address).is_err() {
            let is_running = self.process.try_wait()?.is_none();
            ensure!(
                is_running && started.elapsed() < START_TIMEOUT,
                "{:?} did not start",
                self.command
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// The processor time of all its threads so far.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        // `utime` and `stime` are the 12th and 13th fields after the name.
        let fields =
            stat.rsplit_once(") ").context("no name in stat")?.1.split(' ').skip(11).take(2);
        let ticks = fields.map(str::parse::<f64>).sum::<Result<f64, _>>()?;
        Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Three addresses for each node.
fn free_addresses(nodes: usize) -> Result<Vec<[SocketAddr; 3]>> {
    let listeners = (0..3 * nodes).map(|_| TcpListener::bind("127.0.0.1:0"));
    let listeners = listeners.collect::<Result<Vec<_>, _>>()?;
    let addresses = listeners.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
    Ok(addresses.as_chunks().0.to_vec())
}

/// The index of the one that leads Raft, once all of them serve.
pub async fn raft_leader<C: Connection>(servers: &[Server]) -> Result<usize> {
    let find = async || {
        let mut leaders = Vec::new();
        for server in servers {
            leaders.push(C::open(server.address).await?.is_raft_leader().await?);
        }
        Ok(leaders.into_iter().position(|is_leader| is_leader))
    };
    poll("a leader", find).await
}

/// Repeats `attempt` until it gives something.
pub async fn poll<T>(what: &str, mut attempt: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Ok(Some(found)) => return Ok(found),
            last if started.elapsed() > START_TIMEOUT => {
                last.with_context(|| format!("waited in vain for {what}"))?;
                bail!("waited in vain for {what}");
            }
            _ => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

async fn connect(address: SocketAddr) -> Result<TokioIo<TcpStream>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(TokioIo::new(stream))
}
