//! Transactions beside synced puts, in a table that has all of E's keys.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lastword::{Condition, NewMessage};

use super::{Bench, load};
use crate::contenders::{Contender, Durability, Setup, Who, lastword::Lastword};
use crate::machine::timed;
use crate::results::Measure::*;
use crate::workload::{Digest, Row, Workload, mix};

/// A key's row, with the place of its latest message.
struct Entry {
    row: Row,
    queue: u32,
    offset: u64,
}

/// Gives two entries of different queues, or only the first, new values.
type Write = fn(&Lastword, [&mut Entry; 2], Values) -> Result<()>;
type Values = [&'static [u8]; 2];

pub fn run(bench: &mut Bench) -> Result<()> {
    let (workload, time) = (bench.e().filled(bench.e().keys, 0), 2.0 * bench.scale.clamp(0.1, 1.0));
    let mut rows = [
        (PutOne, 1, put as Write),
        (TransactionsOne, 1, transact),
        (PutSixteen, 16, put),
        (TransactionsSixteen, 16, transact),
    ];
    if bench.round % 2 == 1 {
        rows.reverse();
    }
    for (measure, writers, write) in rows {
        let dir = bench.fresh(workload.bytes())?;
        let store = Lastword::create(dir.path(), Setup::new(workload, Durability::Synced))?;
        load(&store, &workload)?;
        let mut entries = entries(&store, &workload)?;
        let shares = entries.chunks_mut((workload.keys as usize).div_ceil(writers));
        // The flush at the end syncs the last transactions' markers.
        let (seconds, count) = timed(|| {
            let (store, end) = (&store, Instant::now() + Duration::from_secs_f64(time));
            let count = std::thread::scope(|scope| {
                let spawn = |it| scope.spawn(move || write_until(end, store, &workload, it, write));
                let threads: Vec<_> = shares.map(spawn).collect();
                let counts =
                    threads.into_iter().map(|it| it.join().ok().context("a writer panicked")?);
                counts.sum::<Result<u64>>()
            })?;
            Ok(store.store.flush().map(|()| count)?)
        })?;
        store.scan()?.expect(Digest::of(entries.iter().map(|entry| &entry.row)), "lastword")?;
        bench.results.add(measure, Who::Lastword, count as f64 / seconds / 1e3);
    }
    Ok(())
}

fn entries(store: &Lastword, workload: &Workload) -> Result<Vec<Entry>> {
    let entry = |row: Row| {
        let message = store.topic.get(row.key)?.context("lastword has lost a key")?;
        Ok(Entry { row, queue: message.queue(), offset: message.offset() })
    };
    workload.rows().into_iter().map(entry).collect()
}

/// Writes to keys that it draws from its own share, and returns how often.
fn write_until(
    end: Instant,
    store: &Lastword,
    workload: &Workload,
    share: &mut [Entry],
    write: Write,
) -> Result<u64> {
    let (mut count, mut draws) = (0, (workload.messages..).step_by(2));
    while let Some(draw) = draws.next().filter(|_| Instant::now() < end) {
        let places = [draw, draw + 1].map(|it| mix(it) as usize % share.len());
        if let Ok([a, b]) = share.get_disjoint_mut(places)
            && a.queue != b.queue
        {
            write(store, [a, b], [draw, draw + 1].map(|it| workload.row(it).value))?;
            count += 1;
        }
    }
    Ok(count)
}

fn put(store: &Lastword, [entry, _]: [&mut Entry; 2], [value, _]: Values) -> Result<()> {
    (entry.offset, entry.row.value) = (store.topic.put(entry.row.key, value)?.offset, value);
    Ok(())
}

fn transact(store: &Lastword, entries: [&mut Entry; 2], values: Values) -> Result<()> {
    let mut transaction = store.store.transaction();
    for (entry, value) in entries.iter().zip(values) {
        let unchanged = Condition::Offset(entry.offset);
        transaction.append(&store.topic, NewMessage::new(&entry.row.key, value).when(unchanged));
    }
    for ((entry, value), appended) in entries.into_iter().zip(values).zip(transaction.commit()?) {
        (entry.offset, entry.row.value) = (appended.offset, value);
    }
    Ok(())
}
