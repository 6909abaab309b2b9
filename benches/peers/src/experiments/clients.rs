//! The clients of a server: many connections, each with one request in flight.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use tokio::task::spawn_local;

use super::BATCH;
use crate::servers::{Connection, Consistency, Server};
use crate::workload::{Row, Workload, mix};

pub const CONNECTIONS: usize = 64;

#[derive(Clone, Copy)]
pub enum Operation {
    Get(Consistency),
    Put,
}

pub const GET: Operation = Operation::Get(Consistency::Linearizable);

/// A connection with its own share of the keys, so that it knows each one's value.
pub struct Client<C> {
    connection: C,
    workload: Workload,
    rows: Vec<Row>,
    written: BTreeSet<usize>,
    draws: u64,
    /// Of the requests of the last run, in microseconds.
    latency: Histogram<u64>,
}

/// Stores all of the workload's keys, and divides them among the clients.
pub async fn load<C: Connection>(servers: &[Server], workload: Workload) -> Result<Vec<Client<C>>> {
    let (rows, mut clients) = (workload.rows(), Vec::new());
    let mut loader = C::open(servers[0].address).await?;
    for batch in rows.chunks(BATCH) {
        loader.put_batch(batch).await?;
    }
    let shares = rows.chunks(rows.len().div_ceil(CONNECTIONS));
    for ((number, share), server) in (0..).zip(shares).zip(servers.iter().cycle()) {
        clients.push(Client {
            connection: C::open(server.address).await?,
            workload,
            rows: share.to_vec(),
            written: BTreeSet::new(),
            draws: number << 32,
            latency: Histogram::new(3)?,
        });
    }
    Ok(clients)
}

/// Spreads the clients evenly over these servers.
pub async fn reconnect<C: Connection>(clients: &mut [Client<C>], servers: &[Server]) -> Result<()> {
    for (client, server) in clients.iter_mut().zip(servers.iter().cycle()) {
        client.connection = C::open(server.address).await?;
    }
    Ok(())
}

/// Reads back every key that was written.
pub async fn check<C: Connection>(clients: &mut Vec<Client<C>>) -> Result<()> {
    all(clients, |_, mut client| async { client.check_written().await.map(|()| client) }).await
}

/// Thousands of `operation` a second, and the microseconds of the servers' processors for each.
pub async fn rate<C: Connection>(
    clients: &mut Vec<Client<C>>,
    servers: &[Server],
    operation: Operation,
    time: Duration,
) -> Result<(f64, f64)> {
    let cpu = || servers.iter().map(Server::cpu_seconds).sum::<Result<f64>>();
    let before = cpu()?;
    let seconds = drive(clients, |_| operation, time).await?;
    let count = total(clients)?.len() as f64;
    Ok((count / seconds / 1e3, (cpu()? - before) / count * 1e6))
}

/// Has each client repeat its operation for `time`, and returns the seconds until all are done.
pub async fn drive<C: Connection>(
    clients: &mut Vec<Client<C>>,
    operation: impl Fn(usize) -> Operation,
    time: Duration,
) -> Result<f64> {
    let started = Instant::now();
    all(clients, |index, client| client.repeat(operation(index), started + time)).await?;
    Ok(started.elapsed().as_secs_f64())
}

/// Runs `work` for all clients at once, each as a task.
async fn all<C: Connection, F>(
    clients: &mut Vec<Client<C>>,
    work: impl Fn(usize, Client<C>) -> F,
) -> Result<()>
where
    F: Future<Output = Result<Client<C>>> + 'static,
{
    let tasks = Vec::from_iter(
        clients.drain(..).enumerate().map(|(index, it)| spawn_local(work(index, it))),
    );
    for task in tasks {
        clients.push(task.await??);
    }
    Ok(())
}

pub fn total<C>(clients: &[Client<C>]) -> Result<Histogram<u64>> {
    let mut all = Histogram::new(3)?;
    clients.iter().try_for_each(|client| all.add(&client.latency))?;
    Ok(all)
}

impl<C: Connection> Client<C> {
    async fn repeat(mut self, operation: Operation, end: Instant) -> Result<Self> {
        self.latency.reset();
        let mut now = Instant::now();
        while now < end {
            self.draws += 1;
            let index = mix(self.draws) as usize % self.rows.len();
            match operation {
                Operation::Get(consistency) => self.check(index, consistency).await?,
                Operation::Put => {
                    self.rows[index].value =
                        self.workload.row(self.workload.messages + self.draws).value;
                    self.written.insert(index);
                    self.connection.put(self.rows[index]).await?;
                }
            }
            let sent = std::mem::replace(&mut now, Instant::now());
            self.latency.record((now - sent).as_micros() as u64)?;
        }
        Ok(self)
    }

    async fn check(&mut self, index: usize, consistency: Consistency) -> Result<()> {
        let Row { key, value } = self.rows[index];
        ensure!(
            self.connection.get(&key, consistency).await? == value,
            "a get has given a wrong value"
        );
        Ok(())
    }

    async fn check_written(&mut self) -> Result<()> {
        for index in std::mem::take(&mut self.written) {
            self.check(index, Consistency::Linearizable).await?;
        }
        Ok(())
    }
}
