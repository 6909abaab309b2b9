//! Gets in E: the first ones after a load, and many once the store is at rest.

use anyhow::Result;

use super::{BATCH, Bench, draw, limit};
use crate::contenders::{Setup, Who};
use crate::machine::{self, timed};
use crate::results::Measure::*;
use crate::workload::{Digest, Key, Workload};

const FIRST_GETS: u64 = 1000;

fn keys(workload: &Workload, count: u64) -> Vec<Key> {
    draw(workload, count, 0).map(|id| workload.key(id)).collect()
}

/// commitlog has no gets, so its time is that of the load alone. One that runs out of time has a
/// rate of nothing.
pub fn first(bench: &mut Bench) -> Result<()> {
    let (workload, limit) = (bench.e(), limit::scaled(30.0, bench.scale));
    let (rows, keys) = (workload.rows(), keys(&workload, FIRST_GETS));
    for (queues, measure) in [(1, LoadAndGet1), (64, LoadAndGet64)] {
        for who in bench.among(&[Who::Lastword, Who::Commitlog]) {
            let keys = if who == Who::Lastword { &keys[..] } else { &[] };
            let dir = bench.fresh(workload.bytes())?;
            let log = who.open(dir.path(), Setup { queues, ..Setup::buffered(workload) })?;
            let (seconds, (loaded, (asked, answers))) = timed(|| {
                let loaded = limit::feed(&rows, limit, |batch| log.append(batch))?;
                let got = (!keys.is_empty()).then(|| limit::get(&*log, keys, 1, limit));
                Ok((loaded, got.transpose()?.unwrap_or_default()))
            })?;
            if who == Who::Lastword {
                let table = workload.first(loaded).table();
                answers.expect(table.digest(draw(&workload, asked as u64, 0)), who.name())?;
                log.scan()?.expect(table.whole(), who.name())?;
            } else {
                log.read()?.expect_in_order(Digest::of(&rows[..loaded]), who.name())?;
            }
            if (loaded, asked) == (rows.len(), keys.len()) {
                bench.results.add_rate(measure, who, workload.messages, seconds);
            } else {
                eprintln!("  out of time after {loaded} messages and {asked} gets");
                bench.results.add(measure, who, 0.0);
            }
        }
    }
    Ok(())
}

/// Each key is written, and about once more. Gets are timed the second time that they are done.
pub fn random(bench: &mut Bench) -> Result<()> {
    let (workload, limit) = (bench.e().filled(bench.e().keys, 1), limit::scaled(5.0, bench.scale));
    let (rows, keys, table) = (workload.rows(), keys(&workload, workload.keys), workload.table());
    for (lz4, peer, loaded, compacted) in [
        (false, Who::Redb, PlainGet, PlainGetCompacted),
        (true, Who::Fjall, Lz4Get, Lz4GetCompacted),
    ] {
        for who in bench.among(&[Who::Lastword, peer]) {
            let dir = bench.fresh(workload.bytes())?;
            let mut store = who.open(dir.path(), Setup { lz4, ..Setup::buffered(workload) })?;
            rows.chunks(BATCH).try_for_each(|batch| store.append(batch))?;
            for measure in [loaded, compacted] {
                if measure == compacted {
                    store.compact()?;
                }
                let get = || limit::get(&*store, &keys, 1000, limit);
                get()?;
                machine::wait_until_idle(limit);
                let (seconds, (asked, answers)) = timed(get)?;
                answers.expect(table.digest(draw(&workload, asked as u64, 0)), who.name())?;
                bench.results.add_rate(measure, who, asked as u64, seconds);
                if who == Who::Lastword && !lz4 {
                    let (seconds, answers) = timed(|| store.get_many(&keys, BATCH))?;
                    answers.expect(table.digest(draw(&workload, workload.keys, 0)), who.name())?;
                    let many = if measure == compacted { GetManyCompacted } else { GetMany };
                    bench.results.add_rate(many, who, workload.keys, seconds);
                }
            }
        }
    }
    Ok(())
}
