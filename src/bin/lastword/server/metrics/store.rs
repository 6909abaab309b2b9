//! The metrics of the disk, compaction, transactions, topics and queues.

use std::collections::BTreeMap;
use std::fmt;

use lastword::{QueueCounters, StoreCounters};

use super::Page;
use crate::server::service::{COMPACTION_STATES, QueueFigures, Transactions, state_name};

/// The queues of each topic, or `None` if it will not open.
pub type TopicCounters = BTreeMap<String, Option<QueueFigures<QueueCounters>>>;

pub fn encode(page: &mut Page, it: &StoreCounters) -> fmt::Result {
    page.gauge("disk_free_bytes", "Free on the store's file system.", it.free_bytes)?;
    page.gauge("disk_writable_bytes", "How much of that new data may take.", it.writable_bytes)?;
    page.gauge("disk_low", "1 if compaction must make room.", u64::from(it.space_is_low))?;
    page.gauge("disk_writes_waiting", "Writes that wait for room.", it.writes_waiting)?;
    page.counter("disk_writes_refused", "Writes that found no room.", it.writes_refused)?;
    page.counter("compaction_passes", "Passes that have ended.", it.compaction_passes)?;
    page.counter("compaction_seconds", "The time of those.", it.compaction_time.as_secs_f64())?;
    page.counter("compaction_removed_messages", "Tombstones too.", it.compaction_messages_removed)?;
    page.counter("compaction_written_bytes", "Of new segments.", it.compaction_bytes_written)?;
    page.counter("compaction_freed_bytes", "Replaced, less written.", it.compaction_bytes_freed)
}

pub fn encode_transactions(page: &mut Page, transactions: &Transactions) -> fmt::Result {
    let producers = transactions.list();
    let ages = Vec::from_iter(producers.iter().flatten().filter_map(|it| transactions.age(it)));
    let oldest = ages.iter().max().map_or(0, |age| age.as_secs());
    let ids = producers.iter().flatten().count() as u64;
    page.gauge("transactions_failing", "1 if they cannot be read.", u64::from(producers.is_err()))?;
    page.gauge("transactional_ids", "Those that have not expired.", ids)?;
    page.gauge("transactions_open", "Transactions that have not ended.", ages.len() as u64)?;
    page.gauge("transaction_oldest_seconds", "The age of the oldest open one.", oldest)
}

pub fn encode_topics(page: &mut Page, topics: &TopicCounters) -> fmt::Result {
    let failing = topics.iter().map(|(name, all)| ([("topic", name)], all.is_none().into()));
    page.gauges("topic_failing", "1 if the topic will not open.", failing)?;

    let mut states = BTreeMap::from(COMPACTION_STATES.map(|(_, name)| (name, 0)));
    for queue in topics.values().flatten().flatten().flat_map(|(_, counters)| counters) {
        *states.entry(state_name(queue.compaction)).or_default() += 1;
    }
    let states = states.into_iter().map(|(name, count)| ([("state", name)], count));
    page.gauges("compaction_queues", "The queues in each state of compaction.", states)?;

    // In a cluster, a queue for which no node has answered has only the value `unanswered`.
    let mut per_queue = |name, help, value: fn(&QueueCounters) -> u64, unanswered: Option<u64>| {
        let samples = topics.iter().flat_map(|(topic, queues)| {
            let labels = move |queue| ([("topic", topic)], [("queue", queue)]);
            queues.iter().flatten().filter_map(move |(queue, counters)| {
                Some((labels(*queue), counters.as_ref().map(value).or(unanswered)?))
            })
        });
        page.gauges(name, help, samples)
    };
    per_queue("queue_start_offset", "All below it was trimmed.", |it| it.start, None)?;
    per_queue("queue_end_offset", "The committed end.", |it| it.end, None)?;
    per_queue(
        "queue_last_stable_offset",
        "The end for read_committed.",
        |it| it.last_stable,
        None,
    )?;
    per_queue("queue_messages", "Messages stored.", |it| it.messages, None)?;
    per_queue("queue_bytes", "Bytes of segments.", |it| it.bytes, None)?;
    per_queue(
        "queue_garbage_bytes",
        "As the compactor last found it.",
        |it| it.garbage_bytes,
        None,
    )?;
    per_queue("queue_failing", "1 if it is damaged or failing.", |it| it.failing.into(), Some(1))?;
    let overdue = |it: &QueueCounters| it.overdue.unwrap_or_default().as_secs();
    per_queue("queue_erasure_overdue_seconds", "Time past max.compaction.lag.ms.", overdue, None)
}
