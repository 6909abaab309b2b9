//! The time from the kill of a leader until every queue takes writes again.
//!
//! The node that is killed is also the controller, so Raft must first elect another.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::Bench;
use super::http::block_on;
use crate::contenders::Who;
use crate::results::Measure::*;
use crate::servers::lastword::{self, Http};
use crate::servers::{self, Connection, Consistency, Server, poll};
use crate::workload::Row;

/// With this many keys for each queue, a batch reaches them all.
const KEYS_PER_QUEUE: usize = 15;

pub fn run(bench: &mut Bench) -> Result<()> {
    for who in bench.among(&[Who::Lastword]) {
        for (queues, measure) in [(1, FailoverOne), (1000, FailoverMany)] {
            let (binary, dir) = (bench.binary()?, bench.fresh(0)?);
            let keys = KEYS_PER_QUEUE as u64 * u64::from(queues);
            let rows = bench.e().filled(keys, 0).rows();
            let seconds = block_on(async {
                fail_over(lastword::start(&binary, dir.path(), 3, queues).await?, rows).await
            })?;
            bench.results.add(measure, who, seconds);
        }
    }
    Ok(())
}

async fn fail_over(mut servers: Vec<Server>, mut rows: Vec<Row>) -> Result<f64> {
    let mut restarts = 0;
    let victim = poll("a controller that leads a queue", async || {
        let controller = servers::raft_leader::<Http>(&servers).await?;
        let status = Http::open(servers[controller].address).await?.cluster().await?;
        if status["nodes"][controller]["leaders"] != 0 {
            return Ok(Some(controller));
        }
        // Each in turn, since two nodes can pass one role back and forth.
        restarts += 1;
        servers[restarts % 3].restart().map(|()| None)
    });
    let victim = victim.await?;
    let victim = servers.remove(victim);
    let mut client = Http::open(servers[0].address).await?;
    client.put_batch(&rows).await?;
    let first = rows[0].value;
    (1..rows.len()).for_each(|index| rows[index - 1].value = rows[index].value);
    rows.last_mut().into_iter().for_each(|last| last.value = first);

    let killed = Instant::now();
    drop(victim);
    poll("writes", async || client.put_batch(&rows).await.map(Some)).await?;
    let seconds = killed.elapsed().as_secs_f64();

    let mut reader = Http::open(servers[1].address).await?;
    for Row { key, value } in rows {
        ensure!(reader.get(&key, Consistency::Linearizable).await? == value, "a write is lost");
    }
    Ok(seconds)
}
