//! Topics and their queues.

use axum::Extension;
use axum::http::StatusCode;
use utoipa_axum::routes;

use super::Caller;
use crate::model::*;
use crate::server::http::Result;
use crate::server::http::extract::{Json, Name, NoQuery, Query, QueueNumber};
use crate::server::http::openapi::Described;

pub fn routes() -> Described {
    Described::new()
        .routes(routes!(list_topics))
        .routes(routes!(create_topic, describe_topic, alter_topic, delete_topic))
        .routes(routes!(topic_stats))
        .routes(routes!(add_queue, drop_queue))
        .routes(routes!(split_queue))
        .routes(routes!(merge_queues))
        .routes(routes!(trim_queue))
}

/// List the topics
#[utoipa::path(get, path = "/v1/topics", tag = "topics", params(StaleParams),
    responses((status = 200, description = "The topics.", body = TopicList)))]
async fn list_topics(Extension(app): Caller, Query(params): Query<StaleParams>) -> Result {
    app.report(move |service| service.topics.list(params)).await
}

/// Create a topic
///
/// By default it is compacted, and has one queue with key routing.
#[utoipa::path(put, path = "/v1/topics/{topic}", tag = "topics", request_body = Option<NewTopic>,
    responses((status = 201, description = "It is created.")))]
async fn create_topic(
    Extension(app): Caller,
    Name(topic): Name,
    _: NoQuery,
    Json(new): Json<NewTopic>,
) -> Result {
    app.change(StatusCode::CREATED, move |service| service.topics.create_table(&topic, &new)).await
}

/// Show a topic's settings, and how its queues were split and merged
#[utoipa::path(get, path = "/v1/topics/{topic}", tag = "topics", params(StaleParams),
    responses((status = 200, description = "The topic.", body = TopicDescription)))]
async fn describe_topic(
    Extension(app): Caller,
    Name(topic): Name,
    Query(params): Query<StaleParams>,
) -> Result {
    app.report(move |service| service.topics.named(&topic).describe(params)).await
}

/// Change a topic's settings
#[utoipa::path(patch, path = "/v1/topics/{topic}", tag = "topics", request_body = SettingChanges,
    responses((status = 204, description = "They are stored.")))]
async fn alter_topic(
    Extension(app): Caller,
    Name(topic): Name,
    _: NoQuery,
    Json(changes): Json<SettingChanges>,
) -> Result {
    app.change(StatusCode::NO_CONTENT, move |service| service.topics.named(&topic).alter(&changes))
        .await
}

/// Delete a topic and all its messages
#[utoipa::path(delete, path = "/v1/topics/{topic}", tag = "topics",
    responses((status = 204, description = "It is deleted.")))]
async fn delete_topic(Extension(app): Caller, Name(topic): Name, _: NoQuery) -> Result {
    app.change(StatusCode::NO_CONTENT, move |service| service.topics.delete(&topic)).await
}

/// Show each queue's sizes, counts and health, and why it is not more compacted
#[utoipa::path(get, path = "/v1/topics/{topic}/stats", tag = "topics", params(StatsParams),
    responses((status = 200, description = "The statistics.", body = TopicReport)))]
async fn topic_stats(
    Extension(app): Caller,
    Name(topic): Name,
    Query(params): Query<StatsParams>,
) -> Result {
    app.report(move |service| service.topics.named(&topic).stats(params)).await
}

/// Add an empty queue to a topic with manual routing
#[utoipa::path(put, path = "/v1/topics/{topic}/queues/{queue}", tag = "topics",
    responses((status = 201, description = "It is added.")))]
async fn add_queue(
    Extension(app): Caller,
    Name(topic): Name,
    QueueNumber(queue): QueueNumber,
    _: NoQuery,
) -> Result {
    app.change(StatusCode::CREATED, move |service| service.topics.named(&topic).add_queue(queue))
        .await
}

/// Delete a queue, and its messages, from a topic with manual routing
#[utoipa::path(delete, path = "/v1/topics/{topic}/queues/{queue}", tag = "topics",
    responses((status = 204, description = "It is deleted.")))]
async fn drop_queue(
    Extension(app): Caller,
    Name(topic): Name,
    QueueNumber(queue): QueueNumber,
    _: NoQuery,
) -> Result {
    app.change(StatusCode::NO_CONTENT, move |service| {
        service.topics.named(&topic).drop_queue(queue)
    })
    .await
}

/// Seal a queue, and divide its keys between two new ones
#[utoipa::path(post, path = "/v1/topics/{topic}/queues/{queue}/split", tag = "topics",
    responses((status = 200, description = "The new queues.", body = Children)))]
async fn split_queue(
    Extension(app): Caller,
    Name(topic): Name,
    QueueNumber(queue): QueueNumber,
    _: NoQuery,
) -> Result {
    app.change_with_answer(move |service| service.topics.named(&topic).split(queue)).await
}

/// Seal two neighbouring queues, and give their keys to a new one
#[utoipa::path(post, path = "/v1/topics/{topic}/queues/{queue}/merge", tag = "topics", request_body = Merge,
    responses((status = 200, description = "The new queue.", body = Children)))]
async fn merge_queues(
    Extension(app): Caller,
    Name(topic): Name,
    QueueNumber(queue): QueueNumber,
    _: NoQuery,
    Json(merge): Json<Merge>,
) -> Result {
    app.change_with_answer(move |service| service.topics.named(&topic).merge(queue, merge.with))
        .await
}

/// Drop the start of a queue, and with it the keys whose latest message is there
#[utoipa::path(post, path = "/v1/topics/{topic}/queues/{queue}/trim", tag = "topics", request_body = Trim,
    responses((status = 200, description = "What went.", body = Trimmed)))]
async fn trim_queue(
    Extension(app): Caller,
    Name(topic): Name,
    QueueNumber(queue): QueueNumber,
    _: NoQuery,
    Json(trim): Json<Trim>,
) -> Result {
    app.report(move |service| service.topics.named(&topic).trim(queue, trim.before)).await
}
