//! Gets and synced puts through a server that has all of E's keys, from many connections.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use tokio::runtime::Builder;
use tokio::task::{LocalSet, spawn_local};

use super::{BATCH, Bench};
use crate::contenders::Who;
use crate::results::Measure::*;
use crate::servers::{Connection, Consistency, Server, etcd, lastword};
use crate::workload::{Row, Workload, mix};

const CONNECTIONS: usize = 64;

#[derive(Clone, Copy)]
enum Operation {
    Get(Consistency),
    Put,
}

const GET: Operation = Operation::Get(Consistency::Linearizable);

/// A connection with its own share of the keys, so that it knows each one's value.
struct Client<C> {
    connection: C,
    workload: Workload,
    rows: Vec<Row>,
    written: BTreeSet<usize>,
    draws: u64,
    /// Of the requests of the last run, in microseconds.
    latency: Histogram<u64>,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let workload = bench.e().filled(bench.e().keys, 0);
    let binary = bench.binary.take().map_or_else(lastword::build, Ok)?;
    let runtime = Builder::new_current_thread().enable_io().build()?;
    for who in bench.among(&[Who::Lastword, Who::Etcd]) {
        let (dir, tasks) = (bench.fresh(workload.bytes())?, LocalSet::new());
        match who {
            Who::Etcd => tasks.block_on(
                &runtime,
                measure::<etcd::Grpc>(bench, who, etcd::start(dir.path())?, workload),
            ),
            _ => tasks.block_on(
                &runtime,
                measure::<lastword::Http>(
                    bench,
                    who,
                    lastword::start(&binary, dir.path())?,
                    workload,
                ),
            ),
        }?;
    }
    bench.binary = Some(binary);
    Ok(())
}

async fn measure<C: Connection>(
    bench: &mut Bench,
    who: Who,
    mut server: Server,
    workload: Workload,
) -> Result<()> {
    let time = Duration::from_secs_f64(5.0 * bench.scale.clamp(0.1, 1.0));
    let (rows, mut clients) = (workload.rows(), Vec::new());
    let mut loader = C::open(server.address).await?;
    for batch in rows.chunks(BATCH) {
        loader.put_batch(batch).await?;
    }
    drop(loader);

    for (number, share) in (0..).zip(rows.chunks(rows.len().div_ceil(CONNECTIONS))) {
        let connection = C::open(server.address).await?;
        let (rows, latency) = (share.to_vec(), Histogram::new(3)?);
        clients.push(Client {
            connection,
            workload,
            rows,
            written: BTreeSet::new(),
            draws: number << 32,
            latency,
        });
    }
    // Large transactions change etcd's speed until it is restarted: its gets are several times
    // slower, and its puts may be faster. So it is measured in the state that suits each.
    let seconds = drive(&mut clients, |_| Operation::Put, time).await?;
    bench.results.add(HttpPutsAsLoaded, who, total(&clients)?.len() as f64 / seconds / 1e3);
    server.restart()?;
    for client in &mut clients {
        client.connection = C::open(server.address).await?;
    }
    drive(&mut clients, |_| GET, time / 5).await?;
    let serializable = Operation::Get(Consistency::Serializable);
    for (operation, rate, cpu) in [
        (GET, HttpGets, Some(HttpGetCpu)),
        (serializable, HttpLocalGets, None),
        (Operation::Put, HttpPuts, Some(HttpPutCpu)),
    ] {
        let before = server.cpu_seconds()?;
        let seconds = drive(&mut clients, |_| operation, time).await?;
        let count = total(&clients)?.len() as f64;
        bench.results.add(rate, who, count / seconds / 1e3);
        if let Some(cpu) = cpu {
            bench.results.add(cpu, who, (server.cpu_seconds()? - before) / count * 1e6);
        }
    }
    let half = CONNECTIONS / 2;
    let seconds =
        drive(&mut clients, |index| if index < half { GET } else { Operation::Put }, time).await?;
    let gets = total(&clients[..half])?;
    bench.results.add(HttpMixed, who, gets.len() as f64 / seconds / 1e3);
    bench.results.add(HttpMixedP99, who, gets.value_at_quantile(0.99) as f64);
    all(&mut clients, |_, mut client| async { client.check_written().await.map(|()| client) }).await
}

/// Has each client repeat its operation for `time`, and returns the seconds until all are done.
async fn drive<C: Connection>(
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

fn total<C>(clients: &[Client<C>]) -> Result<Histogram<u64>> {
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
