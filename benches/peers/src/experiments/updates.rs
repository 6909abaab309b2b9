//! Writes that depend on a read, one key at a time, in a table that has all of E's keys.

use anyhow::{Result, ensure};

use super::{BATCH, Bench, limit};
use crate::contenders::{Contender, Setup, Who};
use crate::machine::timed;
use crate::results::Measure::*;
use crate::workload::{Digest, Row, Workload};

const SECONDS: f64 = 10.0;

pub fn run(bench: &mut Bench) -> Result<()> {
    get_then_put(bench).and_then(|()| put_if_absent(bench))
}

/// The seconds that `update` takes on the rows after the table's, and how many it did in the limit.
fn time_updates(
    bench: &Bench,
    store: &dyn Contender,
    (table, updates): (&[Row], &[Row]),
    mut update: impl FnMut(&Row) -> Result<()>,
) -> Result<(f64, usize)> {
    table.chunks(BATCH).try_for_each(|batch| store.append(batch))?;
    let limit = limit::scaled(SECONDS, bench.scale);
    timed(|| limit::feed(updates, limit, |rows| rows.iter().try_for_each(&mut update)))
}

/// Every get finds a value.
fn get_then_put(bench: &mut Bench) -> Result<()> {
    let workload = bench.e().filled(bench.e().keys, 2);
    let (rows, filled) = (workload.rows(), workload.keys as usize);
    for who in bench.among(&[Who::Lastword, Who::Fjall]) {
        let dir = bench.fresh(workload.bytes())?;
        let (store, mut seen) =
            (who.open(dir.path(), Setup::buffered(workload))?, Digest::default());
        let (seconds, done) = time_updates(bench, &*store, rows.split_at(filled), |row| {
            store.get_then_put(row, &mut seen)
        })?;
        let written = workload.first(filled + done);
        seen.expect_in_order(replaced(&written), who.name())?;
        store.scan()?.expect(written.table().whole(), who.name())?;
        bench.results.add_rate(GetThenPut, who, done as u64, seconds);
    }
    Ok(())
}

/// The messages that others replace, in the order in which they are replaced.
fn replaced(workload: &Workload) -> Digest {
    let mut latest = vec![None; workload.keys as usize];
    let numbers = 0..workload.messages;
    workload.digest(numbers.filter_map(|it| latest[workload.key_of(it) as usize].replace(it)))
}

/// Every timed put has a new key, which lies among the old ones.
fn put_if_absent(bench: &mut Bench) -> Result<()> {
    let workload = bench.e().filled(bench.e().keys * 2, 0);
    let (rows, filled) = (workload.rows(), bench.e().keys as usize);
    for who in bench.among(&[Who::Lastword, Who::Fjall]) {
        let dir = bench.fresh(workload.bytes())?;
        let store = who.open(dir.path(), Setup::buffered(workload))?;
        let (seconds, done) = time_updates(bench, &*store, rows.split_at(filled), |row| {
            ensure!(store.put_if_absent(row)?, "{} refused a new key", who.name());
            Ok(())
        })?;
        let written = &rows[..filled + done];
        for row in written.iter().step_by(997) {
            let again = Row { value: b"{}", ..*row };
            ensure!(!store.put_if_absent(&again)?, "{} took a key twice", who.name());
        }
        store.scan()?.expect(Digest::of(written), who.name())?;
        bench.results.add_rate(PutIfAbsent, who, done as u64, seconds);
    }
    Ok(())
}
