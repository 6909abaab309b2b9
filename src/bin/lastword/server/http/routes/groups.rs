//! Groups and their offsets.

use axum::Extension;
use axum::http::StatusCode;
use utoipa_axum::routes;

use super::Caller;
use crate::model::{GroupList, GroupListParams, GroupReport, Reset, ResetReport};
use crate::server::http::Result;
use crate::server::http::extract::{GroupName, GroupParams, Json, Query};
use crate::server::http::openapi::Described;

pub fn routes() -> Described {
    Described::new()
        .routes(routes!(list_groups))
        .routes(routes!(create_group, describe_group, delete_group))
        .routes(routes!(reset_group))
}

/// List the groups
#[utoipa::path(get, path = "/v1/groups", tag = "groups", params(GroupListParams),
    responses((status = 200, description = "The groups.", body = GroupList)))]
async fn list_groups(Extension(app): Caller, Query(params): Query<GroupListParams>) -> Result {
    app.report(move |service| service.groups.summaries(&params)).await
}

/// Create a group
#[utoipa::path(put, path = "/v1/groups/{group}", tag = "groups", params(GroupParams),
    responses((status = 201, description = "It is created.")))]
async fn create_group(Extension(app): Caller, GroupName(group): GroupName) -> Result {
    app.change(StatusCode::CREATED, move |service| service.groups.create(&group)).await
}

/// Show a group's members, and its offset and lag in each queue
#[utoipa::path(get, path = "/v1/groups/{group}", tag = "groups", params(GroupParams),
    responses((status = 200, description = "The group.", body = GroupReport)))]
async fn describe_group(Extension(app): Caller, GroupName(group): GroupName) -> Result {
    app.report(move |service| service.groups.describe(&group)).await
}

/// Delete a group and its offsets
#[utoipa::path(delete, path = "/v1/groups/{group}", tag = "groups", params(GroupParams),
    responses((status = 204, description = "It is deleted.")))]
async fn delete_group(Extension(app): Caller, GroupName(group): GroupName) -> Result {
    app.change(StatusCode::NO_CONTENT, move |service| service.groups.delete(&group)).await
}

/// Move a group's offsets in a topic
///
/// The group must have no members.
#[utoipa::path(post, path = "/v1/groups/{group}/reset", tag = "groups", params(GroupParams), request_body = Reset,
    responses((status = 200, description = "The offsets before and after.", body = ResetReport)))]
async fn reset_group(
    Extension(app): Caller,
    GroupName(group): GroupName,
    Json(reset): Json<Reset>,
) -> Result {
    app.report(move |service| service.groups.reset(&group, &reset)).await
}
