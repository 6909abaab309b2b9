//! Looking up one key or its history, and ranges of keys.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Extension;
use axum::body::Bytes;
use axum::http::StatusCode;
use axum::response::Response;
use lastword::{ErrorKind, Message};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Caller, with_etag};
use crate::model::*;
use crate::output::Row;
use crate::server::http::app::{JSON, SMALL_BYTES, with_type};
use crate::server::http::extract::{Form, Key, Name, Query};
use crate::server::http::stream::{self, Extent, Format};
use crate::server::http::{App, Result};
use crate::server::memory::Reservation;
use crate::server::service;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct GetParams {
    /// The key's queue, under manual routing.
    queue: Option<u32>,
    /// The value as of this time of append: a time, a date, milliseconds since 1970, or an age.
    #[param(inline)]
    at: Option<Moment>,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default)]
    stale: bool,
}

/// Get a key's value
#[utoipa::path(get, path = "/v1/topics/{topic}/keys/{key}", tag = "table",
    params(GetParams, ("If-None-Match" = Option<String>, Header, description = "Answer 304 if the value has this ETag.")),
    responses(
        (status = 200, description = "The value.", content_type = "application/octet-stream", headers(("ETag" = String))),
        (status = 304, description = "The value has not changed."),
    ))]
pub async fn get_key(
    Extension(app): Caller,
    Name(topic): Name,
    Key(key): Key,
    Query(GetParams { queue, at, stale }): Query<GetParams>,
    precondition: Precondition,
) -> Result {
    let size = |message: &Message| message.value().map_or(0, <[u8]>::len);
    let (message, etag, memory) =
        find(&app, topic, LookupParams { key: Binary(key), queue, at, stale }, size).await?;
    let lists = |etags: &ETags| etags.contains(Some(etag));
    if !precondition.if_match.as_ref().is_none_or(lists) {
        return Err(Problem::precondition_failed(Some(etag)));
    }
    let value = message.value_bytes().unwrap_or_default();
    let mut response = with_type("application/octet-stream", attach(memory, value));
    if precondition.if_none_match.as_ref().is_some_and(lists) {
        response = Response::default();
        *response.status_mut() = StatusCode::NOT_MODIFIED;
    }
    Ok(with_etag(response, etag))
}

/// Get a key's latest message
#[utoipa::path(get, path = "/v1/topics/{topic}/lookup", tag = "table", params(LookupParams),
    responses((status = 200, description = "The message.", body = ReceivedMessage, headers(("ETag" = String)))))]
pub async fn look_up(
    Extension(app): Caller,
    Name(topic): Name,
    Form(params): Form<LookupParams>,
) -> Result {
    let size = |message: &Message| Row::of(message.as_ref()).max_json_bytes();
    let (message, etag, memory) = find(&app, topic, params, size).await?;
    let mut json = Vec::new();
    Row::of(message.as_ref()).write_json(&mut json);
    Ok(with_etag(with_type(JSON, attach(memory, json.into())), etag))
}

/// Looks a key up, and reserves the `size` of its response unless that is small.
async fn find(
    app: &Arc<App>,
    topic: String,
    params: LookupParams,
    size: fn(&Message) -> usize,
) -> Result<(Message, ETag, Option<Reservation>)> {
    let reader = app.service.topics.reader(&topic, params.stale).await?;
    let params = Arc::new(params);
    let get = || reader.get(&params, &app.short_calls);
    let needed = |found: &service::Result<Option<(ETag, Message)>>| {
        found.iter().flatten().map(|it| size(&it.1)).find(|size| *size > SMALL_BYTES).unwrap_or(0)
    };
    let (found, memory) = app.memory.working.build(get, needed).await;
    let Some((etag, message)) = found? else {
        let text = format_args!("topic {topic:?} has no value for that key");
        return Err(Problem { key_absent: true, ..Problem::new(ErrorKind::NotFound, text) });
    };
    Ok((message, etag, Some(memory).filter(|memory| memory.bytes() > 0)))
}

fn attach(memory: Option<Reservation>, body: Bytes) -> Bytes {
    match memory {
        Some(memory) => memory.attach(body),
        None => body,
    }
}

/// List rows in the order of their keys
///
/// They are from one snapshot of the table.
#[utoipa::path(get, path = "/v1/topics/{topic}/keys", tag = "table", params(RangeParams),
    responses((status = 200, description = "A message a line.", body = ReceivedMessage, content_type = "application/jsonl")))]
pub async fn list_keys(
    Extension(app): Caller,
    Name(topic): Name,
    Form(params): Form<RangeParams>,
) -> Result {
    let make = async move |mut sink: stream::Sink| {
        sink.begin_scan().await;
        let reader = sink.app.service.topics.reader(&topic, params.stale).await?;
        let rows = reader.range(params).await?;
        sink.send_rows(rows).await
    };
    stream::respond(app, Format::JsonLines, Extent::Finite, make).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct KeyHistoryParams {
    /// The key's queue, under manual routing.
    queue: Option<u32>,
    /// At most this many messages.
    #[param(value_type = Option<u64>, minimum = 1)]
    limit: Option<NonZeroUsize>,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default)]
    stale: bool,
}

/// List a key's stored messages, newest first, tombstones too
#[utoipa::path(get, path = "/v1/topics/{topic}/history/{key}", tag = "table", params(KeyHistoryParams),
    responses((status = 200, description = "A message a line.", body = ReceivedMessage, content_type = "application/jsonl")))]
pub async fn get_history(
    app: Caller,
    topic: Name,
    Key(key): Key,
    Query(KeyHistoryParams { queue, limit, stale }): Query<KeyHistoryParams>,
) -> Result {
    look_up_history(app, topic, Form(HistoryParams { key: Binary(key), queue, limit, stale })).await
}

/// List the stored messages of a key that cannot stand in a path
#[utoipa::path(get, path = "/v1/topics/{topic}/history", tag = "table", params(HistoryParams),
    responses((status = 200, description = "A message a line.", body = ReceivedMessage, content_type = "application/jsonl")))]
pub async fn look_up_history(
    Extension(app): Caller,
    Name(topic): Name,
    Form(params): Form<HistoryParams>,
) -> Result {
    let make = async move |mut sink: stream::Sink| {
        // With no index of its history, a key's queues are read whole.
        sink.begin_scan().await;
        let reader = sink.app.service.topics.reader(&topic, params.stale).await?;
        let Some(rows) = reader.history(params).await? else {
            let text = format_args!("topic {topic:?} has no message of that key");
            return Err(Problem { key_absent: true, ..Problem::new(ErrorKind::NotFound, text) });
        };
        sink.send_rows(rows).await
    };
    stream::respond(app, Format::JsonLines, Extent::Finite, make).await
}
