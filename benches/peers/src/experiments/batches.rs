//! One writer's synced batches, each spread over many queues.

use std::path::Path;

use anyhow::Result;

use super::{Bench, limit};
use crate::contenders::{Contender, Durability, Setup, Who, lastword::Lastword};
use crate::machine::{self, timed};
use crate::results::Measure::*;
use crate::workload::Row;

/// About what fjall needs for all of E.
const SECONDS: f64 = 10.0;

/// lastword's time runs until its store is closed, so that it gains nothing by putting work off.
/// A peer's ends with its last batch.
pub fn rates(bench: &mut Bench) -> Result<()> {
    let rows = bench.e().rows();
    for (queues, rate, close) in
        [(8, Batches8, Close8), (64, Batches64, Close64), (1000, Batches1000, Close1000)]
    {
        // The peers have no queues, so those that no target names run only for the chart's row.
        let charted: &[Who] = if rate == Batches64 { &[Who::Redb, Who::Rocksdb] } else { &[] };
        for who in bench.among(&[&[Who::Lastword, Who::Fjall], charted].concat()) {
            let dir = bench.fresh(bench.e().bytes())?;
            let Written { messages, writing, closing } =
                write(bench, who, dir.path(), queues, &rows)?;
            let seconds = writing + closing;
            bench.results.add(rate, who, messages as f64 / seconds / 1e3);
            if who == Who::Lastword {
                bench.results.add(close, who, 100.0 * closing / seconds);
                check_reopened(bench, dir.path(), messages)?;
            }
        }
    }
    Ok(())
}

/// From before the store is made until it is closed and the file system has nothing left to write.
/// What other processes write to the device meanwhile is counted too.
pub fn device_bytes(bench: &mut Bench) -> Result<()> {
    let rows = bench.e().rows();
    for who in bench.among(&[Who::Lastword, Who::Fjall]) {
        let dir = bench.fresh(bench.e().bytes())?;
        let Some(before) = machine::device_bytes_written(dir.path())? else {
            eprintln!("  /proc/diskstats has no device for {}", bench.dir.display());
            return Ok(());
        };
        let Written { messages, .. } = write(bench, who, dir.path(), 64, &rows)?;
        if let Some(after) = machine::device_bytes_written(dir.path())? {
            let given: usize =
                rows[..messages].iter().map(|it| it.key.len() + it.value.len()).sum();
            bench.results.add(DeviceBytes, who, (after - before) as f64 / given as f64);
        }
        if who == Who::Lastword {
            check_reopened(bench, dir.path(), messages)?;
        }
    }
    Ok(())
}

struct Written {
    messages: usize,
    writing: f64,
    /// Nothing for a peer.
    closing: f64,
}

/// Leaves a closed store. A peer's answers are checked before that, and lastword's are left to
/// [`check_reopened`], which gives it no time off the clock.
fn write(bench: &Bench, who: Who, dir: &Path, queues: u32, rows: &[Row]) -> Result<Written> {
    let setup = Setup { queues, ..Setup::new(bench.e(), Durability::Synced) };
    let limit = limit::scaled(SECONDS, bench.scale);
    let feed = |to: &dyn Contender| timed(|| limit::feed(rows, limit, |batch| to.append(batch)));
    if who == Who::Lastword {
        let log = Lastword::create(dir, setup)?;
        let (writing, messages) = feed(&log)?;
        let (closing, ()) = timed(|| Ok(log.store.close()?))?;
        return Ok(Written { messages, writing, closing });
    }
    let peer = who.open(dir, setup)?;
    let (writing, messages) = feed(&*peer)?;
    peer.scan()?.expect(bench.e().first(messages).table().whole(), who.name())?;
    Ok(Written { messages, writing, closing: 0.0 })
}

fn check_reopened(bench: &Bench, dir: &Path, messages: usize) -> Result<()> {
    Lastword::reopen(dir)?.scan()?.expect(bench.e().first(messages).table().whole(), "lastword")
}
