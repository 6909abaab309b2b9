//! The metrics that are read afresh at each scrape, and what the protocols' own metrics share.
//!
//! `process` has those of the process and its memory, `store` those of the disk, compaction,
//! transactions and queues, `groups` those of consumer groups, and `cluster` those of nodes and
//! replicas. Each writes to a `page`.

mod cluster;
mod groups;
mod page;
mod process;
mod store;

use std::fmt;
use std::time::SystemTime;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use super::{
    memory::MemoryBudget,
    service::{Resource, Service},
};
use page::Page;

pub const PREFIX: &str = "lastword";

/// The metrics of what one caller sees.
#[derive(Debug)]
struct Gauges {
    service: Service,
    memory: MemoryBudget,
    started: SystemTime,
}

/// Prometheus's text. The `counters` of the protocols, like all that is about no one topic or group,
/// are only for a caller who sees the cluster.
pub fn encode(
    service: &Service,
    counters: &Registry,
    memory: &MemoryBudget,
    started: SystemTime,
) -> Result<String, fmt::Error> {
    let (mut text, mut gauges) = (String::new(), Registry::with_prefix(PREFIX));
    if service.guard.sees(Resource::Cluster) {
        prometheus_text::encode(&mut text, counters)?;
    }
    gauges.register_collector(Box::new(Gauges {
        service: service.clone(),
        memory: memory.clone(),
        started,
    }));
    prometheus_text::encode(&mut text, &gauges).map(|()| text)
}

impl Collector for Gauges {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (page, service) = (&mut Page(encoder), &self.service);
        let topics = service.topics.all_counters();
        if service.guard.sees(Resource::Cluster) {
            process::encode(page, self.started)?;
            process::encode_budget(page, &self.memory)?;
            service
                .admin
                .counters()
                .iter()
                .try_for_each(|counters| store::encode(page, counters))?;
        }
        service.cluster.own_status().iter().try_for_each(|it| cluster::encode(page, it))?;
        store::encode_transactions(page, &service.transactions)?;
        store::encode_topics(page, &topics)?;
        groups::encode(page, &service.groups, &topics)
    }
}

pub fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Its buckets span a get from memory and a long poll.
pub fn latency_histogram() -> Histogram {
    Histogram::new([
        0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0,
    ])
}
