//! The counters of the Kafka protocol.

use std::time::Duration;

use prometheus_client::metrics::{
    counter::Counter, family::Family, gauge::Gauge, histogram::Histogram,
};
use prometheus_client::registry::Registry;

use super::protocol::Api;
use crate::server::metrics::{latency_histogram, register};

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
    latency: Vec<Histogram>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let latency = ByApi::new_with_constructor(latency_histogram);
        registry.register("request_duration_seconds", "Latency, with waits", latency.clone());
        Self {
            latency: per_api(&latency),
            connections: register(registry, "connections", "Open connections"),
            connections_refused: register(
                registry,
                "connections_refused",
                "Connections over the limit",
            ),
            connections_dropped: register(
                registry,
                "connections_dropped",
                "Closed because of an error",
            ),
            received_bytes: register(registry, "received_bytes", "Bytes of requests"),
            sent_bytes: register(registry, "sent_bytes", "Bytes of responses"),
            produced_messages: register(registry, "produced_messages", "Messages acknowledged"),
            fetched_messages: register(registry, "fetched_messages", "Messages put in responses"),
            refused_batches: register(
                registry,
                "refused_batches",
                "Batches answered with an error",
            ),
            requests: per_api(&register(registry, "requests", "Requests answered")),
            request_seconds: per_api(&register(registry, "request_seconds", "Latency, with waits")),
        }
    }

    pub fn record_request(&self, api: Api, latency: Duration) {
        self.requests[api as usize].inc();
        self.request_seconds[api as usize].inc_by(latency.as_secs_f64());
        self.latency[api as usize].observe(latency.as_secs_f64());
    }
}

type ByApi<M> = Family<[(&'static str, String); 1], M, fn() -> M>;

/// Creates each API's series at the start, so that a request need not look its own up.
fn per_api<M: Clone>(family: &ByApi<M>) -> Vec<M> {
    let labels = Api::ALL.iter().map(|api| [("api", format!("{api:?}"))]);
    labels.map(|labels| family.get_or_create(&labels).clone()).collect()
}
