//! A cluster's status, and adding and removing nodes.

use axum::Extension;
use axum::http::StatusCode;
use utoipa_axum::routes;

use super::Caller;
use crate::model::{ClusterStatus, NewNode};
use crate::server::http::Result;
use crate::server::http::extract::{Json, NoQuery, NodeNumber};
use crate::server::http::openapi::Described;

pub fn routes() -> Described {
    Described::new().routes(routes!(cluster_status)).routes(routes!(add_node, remove_node))
}

/// Show the nodes, and each queue's leader, replicas and lag
///
/// A node that reaches no majority answers from what it last knew, and says so.
#[utoipa::path(get, path = "/v1/cluster", tag = "cluster",
    responses((status = 200, description = "The status.", body = ClusterStatus)))]
async fn cluster_status(Extension(app): Caller, _: NoQuery) -> Result {
    app.report(|service| service.cluster.status()).await
}

/// Add a node
///
/// It must be running on an empty directory, with a node of this cluster in its `--peers`.
#[utoipa::path(put, path = "/v1/cluster/nodes/{node}", tag = "cluster", request_body = NewNode,
    responses((status = 201, description = "It is a member, and replicas begin to move to it.")))]
async fn add_node(
    Extension(app): Caller,
    NodeNumber(node): NodeNumber,
    _: NoQuery,
    Json(new): Json<NewNode>,
) -> Result {
    app.change(StatusCode::CREATED, move |service| service.cluster.add(node, &new.address)).await
}

/// Remove a node
///
/// Its replicas move to other nodes first. It is gone once the status no longer lists it.
#[utoipa::path(delete, path = "/v1/cluster/nodes/{node}", tag = "cluster",
    responses((status = 202, description = "Its removal has begun.")))]
async fn remove_node(Extension(app): Caller, NodeNumber(node): NodeNumber, _: NoQuery) -> Result {
    app.change(StatusCode::ACCEPTED, move |service| service.cluster.remove(node)).await
}
