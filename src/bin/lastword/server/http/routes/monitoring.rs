//! Liveness and metrics.

use axum::Extension;
use axum::Router;
use axum::response::Response;
use axum::routing::get;
use lastword::ErrorKind;
use prometheus_client::encoding::prometheus_text;
use utoipa_axum::routes;

use super::Caller;
use crate::model::Problem;
use crate::server::http::app::with_type;
use crate::server::http::openapi::Described;
use crate::server::http::{App, Result};
use crate::server::metrics;

pub fn routes() -> Described {
    Described::new().routes(routes!(health)).routes(routes!(scrape))
}

/// For `--metrics`, whose scrapes block its one thread, and wait for nothing that clients use.
pub fn on_own_thread() -> Router {
    let scrape = async |Extension(app): Caller| {
        encode(&app).map(|page| with_type(prometheus_text::CONTENT_TYPE, page))
    };
    Router::new().route("/healthz", get(health)).route("/metrics", get(scrape))
}

/// Say that the server is alive
///
/// A damaged queue or a full disk does not fail it, since a restart mends neither. The metrics show those.
#[utoipa::path(get, path = "/healthz", tag = "monitoring",
    responses((status = 200, description = "It serves requests.", body = String, content_type = "text/plain")))]
pub async fn health() -> Response {
    with_type("text/plain; charset=utf-8", "ok\n")
}

/// Give the metrics to Prometheus
#[utoipa::path(get, path = "/metrics", tag = "monitoring",
    responses((status = 200, description = "The text format, version 0.0.4.", body = String, content_type = "text/plain")))]
async fn scrape(Extension(app): Caller) -> Result {
    Ok(with_type(prometheus_text::CONTENT_TYPE, app.build(encode).await?))
}

fn encode(app: &App) -> Result<Vec<u8>> {
    metrics::encode(&app.service, &app.registry, &app.memory, app.started)
        .map(String::into_bytes)
        .map_err(|_| Problem::new(ErrorKind::Io, "cannot encode the metrics"))
}
