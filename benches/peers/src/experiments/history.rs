//! E under `history.versions=3`: loading it, and reading keys' revisions and earlier values.

use anyhow::Result;
use lastword::{AsOf, Message, TopicConfig};

use super::{BATCH, Bench, draw};
use crate::contenders::lastword::Lastword;
use crate::contenders::{Contender, Setup, Who};
use crate::machine::timed;
use crate::results::Measure::*;
use crate::workload::{Digest, Workload};

const VERSIONS: u64 = 3;
const ROUNDS: u64 = 5;

/// Each round writes every key once. The checkpoint is from before the last round.
pub fn run(bench: &mut Bench) -> Result<()> {
    let keys = bench.e().keys;
    let workload = Workload { distinct: ROUNDS * keys, ..bench.e().filled(keys, ROUNDS - 1) };
    let (rows, asked) = (workload.rows(), || draw(&workload, keys / 2, 0));
    let tables: Vec<_> =
        (0..VERSIONS).map(|ago| workload.first(((ROUNDS - ago) * keys) as usize).table()).collect();
    for who in bench.among(&[Who::Lastword]) {
        let (dir, setup) = (bench.fresh(workload.bytes())?, Setup::buffered(workload));
        let config =
            TopicConfig::default().queues(setup.queues).durability(setup.durability.into());
        let mut store =
            Lastword::create_with(dir.path(), config.history_versions(VERSIONS as u32))?;
        let (seconds, checkpoint) = timed(|| {
            let (earlier, last) = rows.split_at(rows.len() - keys as usize);
            earlier.chunks(BATCH).try_for_each(|batch| store.append(batch))?;
            let checkpoint = store.topic.snapshot()?.checkpoint();
            last.chunks(BATCH).try_for_each(|batch| store.append(batch)).map(|()| checkpoint)
        })?;
        bench.results.add_rate(HistoryLoad, who, workload.messages, seconds);
        store.compact()?;

        let (seconds, answers) = read_twice(asked, |id, seen| {
            store.topic.history(workload.key(id))?.try_for_each(|it| it.map(|it| add(seen, &it)))
        })?;
        let expected: Vec<_> =
            asked().flat_map(|id| tables.iter().map(move |it| it.row(id))).collect();
        answers.expect_in_order(Digest::of(&expected), who.name())?;
        bench.results.add_rate(HistoryRevisions, who, answers.count, seconds);

        let (seconds, answers) = read_twice(asked, |id, seen| {
            let value = store.topic.get_as_of(workload.key(id), AsOf::Checkpoint(&checkpoint))?;
            Ok(value.iter().for_each(|value| add(seen, value)))
        })?;
        answers.expect_in_order(tables[1].digest(asked()), who.name())?;
        bench.results.add_rate(HistoryAsOf, who, answers.count, seconds);
    }
    Ok(())
}

fn add(seen: &mut Digest, message: &Message) {
    seen.add(message.key().unwrap_or_default(), message.value().unwrap_or_default());
}

/// Times the second read.
fn read_twice<I: Iterator<Item = u64>>(
    ids: impl Fn() -> I,
    read: impl Fn(u64, &mut Digest) -> lastword::Result<()>,
) -> Result<(f64, Digest)> {
    let read_all = || {
        let mut seen = Digest::default();
        Ok(ids().try_for_each(|id| read(id, &mut seen)).map(|()| seen)?)
    };
    read_all().and_then(|_| timed(read_all))
}
