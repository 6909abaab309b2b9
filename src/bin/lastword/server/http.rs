//! The HTTP endpoint, which serves metrics to Prometheus.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::{Router, response::IntoResponse, routing::get};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use tokio::{task::JoinHandle, time::timeout};

use super::net::Listener;

/// This limit is separate from Kafka's, so that a server that is full can still be monitored.
const MAX_CONNECTIONS: usize = 8;
const MAX_HEADER_BYTES: usize = 16 << 10;
/// The time that a connection has to send its one request and to read the response.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// At the limit it closes the oldest connection, so that idle ones cannot shut Prometheus out.
pub async fn serve(listener: Listener, registry: Registry) {
    let not_found = (StatusCode::NOT_FOUND, "Only GET /metrics is served.\n");
    let routes = Router::new().route("/metrics", get(scrape).fallback(not_found));
    let app = TowerToHyperService::new(routes.fallback(not_found).with_state(Arc::new(registry)));
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).title_case_headers(true).max_buf_size(MAX_HEADER_BYTES);

    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let connection = http.serve_connection(TokioIo::new(listener.accept().await), app.clone());
        open.retain(|task| !task.is_finished());
        for oldest in open.drain(..(open.len() + 1).saturating_sub(MAX_CONNECTIONS)) {
            oldest.abort();
            _ = oldest.await;
        }
        open.push_back(tokio::spawn(timeout(CONNECTION_TIMEOUT, connection)));
    }
}

/// This blocks the thread of the HTTP runtime while it reads the store.
async fn scrape(State(registry): State<Arc<Registry>>) -> Result<impl IntoResponse, StatusCode> {
    let mut page = String::new();
    prometheus_text::encode(&mut page, &registry).or(Err(StatusCode::INTERNAL_SERVER_ERROR))?;
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], page))
}
