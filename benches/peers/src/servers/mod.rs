//! The contenders that are servers: each a process on loopback, with its default settings.
//!
//! Both are reached through hyper alone, so that neither pays for a heavier client.

pub mod etcd;
pub mod lastword;

use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use hyper_util::rt::TokioIo;
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::TcpStream;

use crate::workload::Row;

const START_TIMEOUT: Duration = Duration::from_secs(30);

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
    /// Returns once the process listens at `address`.
    fn start(mut command: Command, address: SocketAddr) -> Result<Self> {
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let process = process.with_context(|| format!("cannot run {command:?}"))?;
        let mut server = Self { command, process, address };
        server.wait_until_listening().map(|()| server)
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

fn free_addresses() -> Result<[SocketAddr; 2]> {
    let (one, other) = (TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
    Ok([one.local_addr()?, other.local_addr()?])
}

async fn connect(address: SocketAddr) -> Result<TokioIo<TcpStream>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(TokioIo::new(stream))
}
