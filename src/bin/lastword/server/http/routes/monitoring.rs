//! Liveness and metrics.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use lastword::ErrorKind;
use prometheus_client::encoding::prometheus_text;
use utoipa_axum::routes;

use super::AppState;
use crate::model::Problem;
use crate::server::http::app::with_type;
use crate::server::http::openapi::Described;
use crate::server::http::{App, Result};

pub fn routes() -> Described {
    Described::new().routes(routes!(health)).routes(routes!(scrape))
}

/// For `--metrics`, whose scrapes block its one thread, and wait for nothing that clients use.
pub fn on_own_thread() -> Router<Arc<App>> {
    let scrape = async |State(app): AppState| {
        encode(&app).map(|page| with_type(prometheus_text::CONTENT_TYPE, page))
    };
    Router::new().route("/healthz", get(health)).route("/metrics", get(scrape))
}

/// Say that the server is alive
///
/// A damaged queue or a full disk does not fail it, since a restart mends neither. The metrics show those.
#[utoipa::path(get, path = "/healthz", tag = "monitoring",
    responses((status = 200, description = "It serves requests.", body = String, content_type = "text/plain")))]
async fn health() -> Response {
    with_type("text/plain; charset=utf-8", "ok\n")
}

/// Give the metrics to Prometheus
#[utoipa::path(get, path = "/metrics", tag = "monitoring",
    responses((status = 200, description = "The text format, version 0.0.4.", body = String, content_type = "text/plain")))]
async fn scrape(State(app): AppState) -> Result {
    Ok(with_type(prometheus_text::CONTENT_TYPE, app.build(encode).await?))
}

fn encode(app: &App) -> Result<Vec<u8>> {
    let mut page = String::new();
    let encoded = prometheus_text::encode(&mut page, &app.registry);
    encoded
        .map(|()| page.into())
        .map_err(|_| Problem::new(ErrorKind::Io, "cannot encode the metrics"))
}
