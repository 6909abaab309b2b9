//! Gets and synced puts through servers that have all of E's keys, from many connections.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::Builder;
use tokio::task::LocalSet;

use super::Bench;
use super::clients::{self, CONNECTIONS, GET, Operation, drive, rate, reconnect, total};
use crate::contenders::Who;
use crate::results::Measure::*;
use crate::servers::{self, Connection, Consistency, Server, etcd, lastword};
use crate::workload::Workload;

const QUEUES: u32 = 8;

pub fn run(bench: &mut Bench, nodes: usize) -> Result<()> {
    let workload = bench.e().filled(bench.e().keys, 0);
    for who in bench.among(&[Who::Lastword, Who::Etcd]) {
        let (binary, dir) = (bench.binary()?, bench.fresh(workload.bytes() * nodes as u64)?);
        let run = Run { bench, who, workload };
        block_on(run.start(&binary, dir.path(), nodes))?;
    }
    Ok(())
}

pub(super) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    LocalSet::new().block_on(&Builder::new_current_thread().enable_io().build()?, work)
}

struct Run<'a> {
    bench: &'a mut Bench,
    who: Who,
    workload: Workload,
}

impl Run<'_> {
    async fn start(self, binary: &Path, dir: &Path, nodes: usize) -> Result<()> {
        match self.who {
            Who::Etcd => self.measure::<etcd::Grpc>(etcd::start(dir, nodes)?).await,
            _ => {
                self.measure::<lastword::Http>(lastword::start(binary, dir, nodes, QUEUES).await?)
                    .await
            }
        }
    }

    async fn measure<C: Connection>(self, servers: Vec<Server>) -> Result<()> {
        let time = Duration::from_secs_f64(5.0 * self.bench.scale.clamp(0.1, 1.0));
        match servers.len() {
            1 => self.one_node::<C>(servers, time).await,
            _ => self.cluster::<C>(servers, time).await,
        }
    }

    async fn one_node<C: Connection>(self, mut servers: Vec<Server>, time: Duration) -> Result<()> {
        let (results, who) = (&mut self.bench.results, self.who);
        let clients = &mut clients::load::<C>(&servers, self.workload).await?;
        // Large transactions change etcd's speed until it is restarted: its gets are several times
        // slower, and its puts may be faster. So it is measured in the state that suits each.
        results.add(HttpPutsAsLoaded, who, rate(clients, &servers, Operation::Put, time).await?.0);
        servers[0].restart()?;
        reconnect(clients, &servers).await?;
        drive(clients, |_| GET, time / 5).await?;
        for (operation, measure, cpu) in [
            (GET, HttpGets, Some(HttpGetCpu)),
            (Operation::Get(Consistency::Serializable), HttpLocalGets, None),
            (Operation::Put, HttpPuts, Some(HttpPutCpu)),
        ] {
            let (rate, micros) = rate(clients, &servers, operation, time).await?;
            results.add(measure, who, rate);
            cpu.into_iter().for_each(|cpu| results.add(cpu, who, micros));
        }
        let half = CONNECTIONS / 2;
        let seconds =
            drive(clients, |index| if index < half { GET } else { Operation::Put }, time).await?;
        let gets = total(&clients[..half])?;
        results.add(HttpMixed, who, gets.len() as f64 / seconds / 1e3);
        results.add(HttpMixedP99, who, gets.value_at_quantile(0.99) as f64);
        clients::check(clients).await
    }

    async fn cluster<C: Connection>(self, mut servers: Vec<Server>, time: Duration) -> Result<()> {
        let (results, who) = (&mut self.bench.results, self.who);
        servers::raft_leader::<C>(&servers).await?;
        let clients = &mut clients::load::<C>(&servers, self.workload).await?;
        results.add(
            ClusterPutsAsLoaded,
            who,
            rate(clients, &servers, Operation::Put, time).await?.0,
        );
        for index in 0..servers.len() {
            servers[index].restart()?;
            servers::raft_leader::<C>(&servers).await?;
        }
        reconnect(clients, &servers).await?;
        drive(clients, |_| GET, time / 5).await?;
        for (operation, measure, cpu) in
            [(GET, ClusterGets, ClusterGetCpu), (Operation::Put, ClusterPuts, ClusterPutCpu)]
        {
            let (rate, micros) = rate(clients, &servers, operation, time).await?;
            results.add(measure, who, rate);
            results.add(cpu, who, micros);
        }
        // That spares etcd all forwarding. lastword's queues have their leaders on all nodes.
        let leader = servers::raft_leader::<C>(&servers).await?;
        reconnect(clients, &servers[leader..=leader]).await?;
        for (operation, measure) in
            [(GET, ClusterGetsAtLeader), (Operation::Put, ClusterPutsAtLeader)]
        {
            results.add(measure, who, rate(clients, &servers, operation, time).await?.0);
        }
        clients::check(clients).await
    }
}
