//! Loading E into an ordered index, and reading the 100 keys of one prefix after another.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{BATCH, Bench};
use crate::contenders::{Contender, Setup, Who};
use crate::machine::timed;
use crate::results::Measure::*;
use crate::workload::orders::{self, ORDERS_PER_TENANT, PREFIX_LEN};
use crate::workload::{Digest, Row, Workload, mix};

/// How often each prefix is read, on average.
const READS_EACH: u64 = 5;
/// The writer beside the reads appends a batch this often.
const WRITE_INTERVAL: Duration = Duration::from_millis(1);

pub fn run(bench: &mut Bench) -> Result<()> {
    let workload = bench.e().filled(bench.e().keys, 4);
    let (rows, tenants) = (workload.rows(), workload.keys / ORDERS_PER_TENANT);
    let firsts = (0..tenants * READS_EACH).map(|it| mix(!it) % tenants * ORDERS_PER_TENANT);
    let firsts: Vec<_> = firsts.collect();
    let ids = firsts.iter().flat_map(|first| *first..first + ORDERS_PER_TENANT);
    let expected = workload.table().digest(ids);
    for who in bench.among(&[Who::Lastword, Who::Fjall]) {
        let dir = bench.fresh(workload.bytes())?;
        let mut store =
            who.open(dir.path(), Setup { ordered: true, ..Setup::buffered(workload) })?;
        // The first prefix is on the clock, so that no work on the index can be put off.
        let (seconds, _) = timed(|| {
            rows.chunks(BATCH).try_for_each(|batch| store.append(batch))?;
            read(&*store, &firsts[..1])
        })?;
        bench.results.add_rate(OrderedLoad, who, workload.messages, seconds);
        for measure in [Prefix, PrefixCompacted, PrefixBeside] {
            if measure == PrefixCompacted {
                store.compact()?;
            }
            let read_twice =
                || read(&*store, &firsts).and_then(|_| timed(|| read(&*store, &firsts)));
            let (seconds, answers) = match measure {
                PrefixBeside => beside_writer(&*store, &workload, read_twice)?,
                _ => read_twice()?,
            };
            answers.expect_in_order(expected, who.name())?;
            bench.results.add(measure, who, firsts.len() as f64 / seconds / 1e3);
        }
    }
    Ok(())
}

/// Reads the prefix of each of these keys.
fn read(store: &dyn Contender, firsts: &[u64]) -> Result<Digest> {
    let mut digest = Digest::default();
    firsts.iter().try_for_each(|id| store.prefix(&orders::key(*id)[..PREFIX_LEN], &mut digest))?;
    Ok(digest)
}

/// Runs `work` while random keys get the values that they have again, which changes no answer.
fn beside_writer<T>(
    store: &dyn Contender,
    workload: &Workload,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (table, is_over) = (workload.table(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (start, mut batches) = (Instant::now(), 0);
            while !is_over.load(Ordering::Relaxed) {
                let numbers = (u64::from(batches) * BATCH as u64..).take(BATCH);
                let batch: Vec<Row> =
                    numbers.map(|it| table.row(mix(it) % workload.keys)).collect();
                store.append(&batch)?;
                batches += 1;
                std::thread::sleep((WRITE_INTERVAL * batches).saturating_sub(start.elapsed()));
            }
            ensure!(
                start.elapsed() < WRITE_INTERVAL * (2 * batches + 50),
                "the writer fell behind"
            );
            Ok(())
        });
        let done = work();
        is_over.store(true, Ordering::Relaxed);
        writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(done)
    })
}
