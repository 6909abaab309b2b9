//! The gauges that are read afresh at each scrape: memory, groups, transactions, topics and queues.

use std::fmt;

use lastword::QueueCounters;
use prometheus_client::encoding::{DescriptorEncoder, EncodeLabelSet};
use prometheus_client::{collector::Collector, metrics::MetricType};

use super::{memory::MemoryBudget, service::Service};

const NO_LABELS: [(&str, &str); 0] = [];

#[derive(Debug)]
pub struct Gauges {
    pub service: Service,
    pub memory: MemoryBudget,
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (out, groups) = (&mut encoder, self.service.groups.list());
        let mut single = |name, help, value| gauge(out, name, help, [(NO_LABELS, value as u64)]);
        single("memory_bytes", "In use of --max-memory-bytes.", self.memory.used_bytes())?;
        single("memory_waiters", "Requests that wait for memory.", self.memory.waiter_count())?;
        single("groups_failing", "1 if the groups cannot be read.", groups.is_err().into())?;
        let (transactions, producers) =
            (&self.service.transactions, self.service.transactions.list());
        let ages = Vec::from_iter(producers.iter().flatten().filter_map(|it| transactions.age(it)));
        let oldest = ages.iter().max().map_or(0, |age| age.as_secs() as usize);
        single("transactions_failing", "1 if they cannot be read.", producers.is_err().into())?;
        single(
            "transactional_ids",
            "Those that have not expired.",
            producers.iter().flatten().count(),
        )?;
        single("transactions_open", "Transactions that have not ended.", ages.len())?;
        single("transaction_oldest_seconds", "The age of the oldest open one.", oldest)?;
        let lost = groups.iter().flatten().map(|it| ([("group", &it.name)], it.lost.into()));
        gauge(out, "group_lost", "1 if it may have missed a delete, until it is reset.", lost)?;

        let names = self.service.topics.names();
        let topics = Vec::from_iter(names.iter().map(|it| (it, self.service.topics.counters(it))));
        let failing = topics.iter().map(|(name, all)| ([("topic", *name)], all.is_err().into()));
        gauge(out, "topic_failing", "1 if the topic will not open.", failing)?;

        let mut per_queue = |name, help, value: fn(&QueueCounters) -> u64| {
            let samples = topics.iter().flat_map(|(topic, queues)| {
                let labels = |queue| ([("topic", *topic)], [("queue", queue)]);
                queues.iter().flatten().map(move |it| (labels(it.queue), value(it)))
            });
            gauge(out, name, help, samples)
        };
        per_queue("queue_start_offset", "All below it was trimmed.", |it| it.start)?;
        per_queue("queue_end_offset", "The committed end.", |it| it.end)?;
        per_queue("queue_last_stable_offset", "The end for read_committed.", |it| it.last_stable)?;
        per_queue("queue_messages", "Messages stored.", |it| it.messages)?;
        per_queue("queue_bytes", "Bytes of segments.", |it| it.bytes)?;
        per_queue("queue_garbage_bytes", "As the compactor last found it.", |it| it.garbage_bytes)?;
        per_queue("queue_failing", "1 if it is damaged or failing.", |it| it.failing.into())?;
        per_queue("queue_erasure_overdue_seconds", "Time past max.compaction.lag.ms.", |it| {
            it.overdue.unwrap_or_default().as_secs()
        })
    }
}

fn gauge(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (impl EncodeLabelSet, u64)>,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
    samples.into_iter().try_for_each(|(labels, n)| family.encode_family(&labels)?.encode_gauge(&n))
}
