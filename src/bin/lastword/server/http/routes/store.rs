//! The store's settings and statistics.

use axum::Extension;
use utoipa_axum::routes;

use super::Caller;
use crate::model::{SettingChanges, StatsParams, StoreReport, StoreSettings};
use crate::server::http::Result;
use crate::server::http::extract::{Json, NoQuery, Query};
use crate::server::http::openapi::Described;

pub fn routes() -> Described {
    Described::new().routes(routes!(show_config, alter_config)).routes(routes!(store_stats))
}

/// Show the store's settings
#[utoipa::path(get, path = "/v1/config", tag = "store",
    responses((status = 200, description = "The settings.", body = StoreSettings)))]
async fn show_config(Extension(app): Caller, _: NoQuery) -> Result {
    app.report(|service| service.admin.settings()).await
}

/// Change the store's settings
///
/// They take effect at once.
#[utoipa::path(patch, path = "/v1/config", tag = "store", request_body = SettingChanges,
    responses((status = 200, description = "The new settings.", body = StoreSettings)))]
async fn alter_config(
    Extension(app): Caller,
    _: NoQuery,
    Json(changes): Json<SettingChanges>,
) -> Result {
    app.report(move |service| service.admin.alter(&changes)).await
}

/// Show the statistics of every topic
#[utoipa::path(get, path = "/v1/stats", tag = "store", params(StatsParams),
    responses((status = 200, description = "The statistics.", body = StoreReport)))]
async fn store_stats(Extension(app): Caller, Query(params): Query<StatsParams>) -> Result {
    app.report(move |service| service.topics.stats(params)).await
}
