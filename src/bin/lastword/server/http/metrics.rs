//! The counters of HTTP.

use std::time::Duration;

use axum::http::StatusCode;
use prometheus_client::metrics::{
    counter::Counter, family::Family, gauge::Gauge, histogram::Histogram,
};
use prometheus_client::registry::Registry;

use crate::server::metrics::{latency_histogram, register};

/// The method and the pattern of a route. Clients can add no values to either.
pub type RouteLabels = [(&'static str, &'static str); 2];

pub struct Metrics {
    pub connections: Gauge,
    pub connections_refused: Counter,
    pub connections_dropped: Counter,
    pub streams: Gauge,
    responses: Family<[(&'static str, u16); 1], Counter>,
    latency: Family<RouteLabels, Histogram, fn() -> Histogram>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let registry = registry.sub_registry_with_prefix("http");
        let latency = Family::new_with_constructor(latency_histogram as fn() -> Histogram);
        registry.register("request_duration_seconds", "Until the response begins", latency.clone());
        Self {
            connections: register(registry, "connections", "Open connections"),
            connections_refused: register(
                registry,
                "connections_refused",
                "Connections over the limit",
            ),
            connections_dropped: register(
                registry,
                "connections_dropped",
                "Closed for being too slow",
            ),
            streams: register(registry, "streams", "Open watches and consumers"),
            responses: register(registry, "responses", "Responses by status"),
            latency,
        }
    }

    pub fn record_request(&self, route: RouteLabels, status: StatusCode, latency: Duration) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
        self.latency.get_or_create(&route).observe(latency.as_secs_f64());
    }
}
