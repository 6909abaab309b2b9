//! The counters of the Kafka protocol.

use std::time::Duration;

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use prometheus_client::registry::{Metric, Registry};

use super::protocol::Api;

pub struct Metrics {
    pub connections: Gauge,
    pub connections_refused: Counter,
    pub connections_dropped: Counter,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub produced_messages: Counter,
    pub fetched_messages: Counter,
    pub refused_batches: Counter,
    requests: Vec<Counter>,
    request_seconds: Vec<Counter<f64>>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        Self {
            connections: add(registry, "connections", "Open connections"),
            connections_refused: add(registry, "connections_refused", "Connections over the limit"),
            connections_dropped: add(registry, "connections_dropped", "Closed because of an error"),
            received_bytes: add(registry, "received_bytes", "Bytes of requests"),
            sent_bytes: add(registry, "sent_bytes", "Bytes of responses"),
            produced_messages: add(registry, "produced_messages", "Messages acknowledged"),
            fetched_messages: add(registry, "fetched_messages", "Messages put in responses"),
            refused_batches: add(registry, "refused_batches", "Batches answered with an error"),
            requests: per_api(&add(registry, "requests", "Requests answered")),
            request_seconds: per_api(&add(registry, "request_seconds", "Latency, with waits")),
        }
    }

    pub fn record_request(&self, api: Api, latency: Duration) {
        self.requests[api as usize].inc();
        self.request_seconds[api as usize].inc_by(latency.as_secs_f64());
    }
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Creates each API's series at the start, so that a request takes no lock to count itself.
fn per_api<M: Clone + Default>(family: &Family<[(&str, String); 1], M>) -> Vec<M> {
    let labels = Api::ALL.iter().map(|api| [("api", format!("{api:?}"))]);
    labels.map(|labels| family.get_or_create(&labels).clone()).collect()
}
