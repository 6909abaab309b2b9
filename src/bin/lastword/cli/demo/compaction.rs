//! Compaction at work on a temporary store.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use lastword::{CompactionState, NewMessage, QueueStats, ReadOptions, Store, Topic, TopicConfig};

use super::{UPDATES_PER_KEY, update};
use crate::output::text::TextTable;
use crate::output::{print, progress, text};
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::{self, Interrupt};

const QUEUES: u32 = 8;
const BATCH_MESSAGES: usize = 10_000;
/// A compaction that is due starts within 10 seconds, so waiting this long means a failure.
const COMPACTOR_TIMEOUT: Duration = Duration::from_secs(120);

pub fn run(dir: &Path, updates: u64, interrupt: &Interrupt) -> Result {
    let store = Store::open(dir)?;
    let topic = store.create_topic("prices", TopicConfig::default().queues(QUEUES))?;
    print(format_args!("Created the compacted topic \"prices\" with {QUEUES} queues.\n"))?;

    write_updates(&topic, updates, interrupt)?;
    show_sizes(&await_compactor(&topic, interrupt)?)?;
    read_in_a_gap(&topic)?;
    compare_replay_with_table(&topic)?;
    Ok(store.close()?)
}

fn write_updates(topic: &Topic, updates: u64, interrupt: &Interrupt) -> Result {
    let (started, keys) = (Instant::now(), updates / UPDATES_PER_KEY);
    let bar = progress::count("writing", updates);
    for first in (0..updates).step_by(BATCH_MESSAGES) {
        interrupt.check()?;
        let batch: Vec<_> =
            (first..updates).take(BATCH_MESSAGES).map(|n| update(n, updates)).collect();
        let messages: Vec<_> =
            batch.iter().map(|(key, price)| NewMessage::new(key, price)).collect();
        topic.append_batch(&messages)?;
        bar.inc(batch.len() as u64);
    }
    drop(bar);
    let [updates, keys] = [updates, keys].map(text::count);
    let took = text::duration(started.elapsed());
    print(format_args!(
        "Wrote {updates} updates to {keys} keys in {took}, each batch synced to disk."
    ))
}

/// Waits for the background compactor, without asking for a compaction.
fn await_compactor(topic: &Topic, interrupt: &Interrupt) -> Result<Vec<QueueStats>> {
    let (started, bar) = (Instant::now(), progress::spinner("watching the background compactor"));
    let busy = [CompactionState::Due, CompactionState::Running];
    while started.elapsed() < COMPACTOR_TIMEOUT {
        interrupt.check()?;
        let queues = topic.stats()?;
        if let Some(error) = queues.iter().find_map(|queue| queue.trouble.clone()) {
            return Err(error.into());
        }
        let is_compacted = |queue: &QueueStats| {
            queue.compacted.messages_removed > 0 && !busy.contains(&queue.compaction)
        };
        if queues.iter().all(is_compacted) {
            drop(bar);
            let waited = text::duration(started.elapsed());
            print(format_args!("The background compactor, unasked, was done {waited} later.\n"))?;
            return Ok(queues);
        }
        std::thread::sleep(interrupt::POLL);
    }
    Err(Failure::other("the background compactor did not finish"))
}

fn show_sizes(queues: &[QueueStats]) -> Result {
    let (messages, bytes) = (total(queues, |q| q.messages), total(queues, |q| q.bytes));
    let removed = total(queues, |q| q.compacted.messages_removed);
    let freed =
        total(queues, |q| q.compacted.bytes_replaced.saturating_sub(q.compacted.bytes_written));
    let mut table = TextTable::new(&["", "messages", "size"]);
    table.row(&[&"  before", &text::count(messages + removed), &text::bytes(bytes + freed)]);
    table.row(&[&"  after", &text::count(messages), &text::bytes(bytes)]);
    print(format_args!("{table}\n"))
}

fn read_in_a_gap(topic: &Topic) -> Result {
    let read = topic.queue(0)?.read(0, ReadOptions::default().max_messages(1))?;
    let survivor = read.get(0).filter(|message| message.offset() > 0);
    let survivor = survivor.ok_or_else(|| Failure::other("compaction left the first message"))?;
    let [key, value] = [survivor.key(), survivor.value()]
        .map(|part| String::from_utf8_lossy(part.unwrap_or_default()));
    print(format_args!(
        "Offset 0 of queue 0 was removed. A read there lands on the next survivor, which kept its \
         offset:\n  offset {}: {key} = {value}\n",
        survivor.offset()
    ))
}

fn compare_replay_with_table(topic: &Topic) -> Result {
    let (mut replayed, mut count) = (HashMap::<Vec<u8>, Vec<u8>>::new(), 0);
    let pair =
        |message: lastword::MessageRef<'_>| Some((message.key()?.into(), message.value()?.into()));
    for queue in topic.queues()? {
        let mut read = queue.read(0, ReadOptions::default())?;
        while !read.is_empty() {
            replayed.extend(read.iter().filter_map(pair));
            count += read.len() as u64;
            read = queue.read(read.next_offset(), ReadOptions::default())?;
        }
    }
    let rows: Vec<_> = topic.snapshot()?.scan().collect::<lastword::Result<_>>()?;
    if replayed != rows.iter().filter_map(|row| pair(row.as_ref())).collect() {
        return Err(Failure::other("a replay of the topic differs from its table"));
    }
    print(format_args!(
        "A consumer from the beginning read {} into a map of {}, which equals the table.",
        text::counted(count, "message"),
        text::counted(replayed.len() as u64, "key"),
    ))
}

fn total(queues: &[QueueStats], figure: impl Fn(&QueueStats) -> u64) -> u64 {
    queues.iter().map(figure).sum()
}
