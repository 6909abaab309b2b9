//! Putting and deleting one key.

use std::sync::Arc;

use axum::Extension;
use axum::body::Bytes;
use axum::extract::Request;
use axum::http::header;
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Caller, with_etag};
use crate::model::*;
use crate::server::http::app::{JSON, json_line, with_type};
use crate::server::http::extract::{Key, Name, Query};
use crate::server::http::{App, Result, body};
use crate::server::service::{PendingWrite, Service};

/// Set a key's value
///
/// It answers once the write is as durable as the topic asks, by default on disk.
#[utoipa::path(put, path = "/v1/topics/{topic}/keys/{key}", tag = "table",
    params(PutParams,
        ("If-Match" = Option<String>, Header, description = "Only if the key has this ETag, or with `*` any value."),
        ("If-None-Match" = Option<String>, Header, description = "With `*`, only if the key has no value."),
    ),
    request_body(description = "The value.", content(("application/octet-stream"))),
    responses(
        (status = 200, description = "It is stored.", body = Written, headers(("ETag" = String))),
        (status = 412, description = "The condition does not hold.", body = Problem, content_type = "application/problem+json"),
    ))]
pub async fn put_key(
    Extension(app): Caller,
    Name(topic): Name,
    Key(key): Key,
    Query(params): Query<PutParams>,
    precondition: Precondition,
    request: Request,
) -> Result {
    if request.headers().contains_key(header::CONTENT_RANGE) {
        return Err(Problem::invalid("a value is written whole, so Content-Range is not taken"));
    }
    let value = body::read_data(&app, request).await?;
    write(&app, topic, key, Some(value), params, precondition).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DeleteParams {
    /// Under manual routing, the queue. The default is the one that holds the key, else murmur2's.
    queue: Option<u32>,
}

/// Delete a key
///
/// It appends a tombstone, whether or not the key has a value.
#[utoipa::path(delete, path = "/v1/topics/{topic}/keys/{key}", tag = "table",
    params(DeleteParams, ("If-Match" = Option<String>, Header, description = "Only if the key has this ETag, or with `*` any value.")),
    responses(
        (status = 200, description = "The tombstone is stored.", body = Written, headers(("ETag" = String))),
        (status = 412, description = "The condition does not hold.", body = Problem, content_type = "application/problem+json"),
    ))]
pub async fn delete_key(
    Extension(app): Caller,
    Name(topic): Name,
    Key(key): Key,
    Query(DeleteParams { queue }): Query<DeleteParams>,
    precondition: Precondition,
) -> Result {
    write(&app, topic, key, None, PutParams { queue, ttl: None, tag: None }, precondition).await
}

async fn write(
    app: &Arc<App>,
    topic: String,
    key: Vec<u8>,
    value: Option<Bytes>,
    PutParams { queue, ttl, tag }: PutParams,
    precondition: Precondition,
) -> Result {
    let waits_for_sync = precondition.if_match.is_some() || precondition.if_none_match.is_some();
    let submit = move |service: &Service| {
        let (key, value, tag) =
            (Some(key.into()), value.as_deref().map(Into::into), tag.map(Into::into));
        let write = Write { key, value, tag, ttl: ttl.map(|ttl| ttl.0), ..Write::default() };
        service.writer.write_key(&topic, queue, &write, &precondition)
    };
    let (etag, committed) = if waits_for_sync {
        app.call(|service| submit(service).map(PendingWrite::begin_sync)).await?
    } else {
        let shared = Arc::clone(app);
        app.short_calls
            .run_then(move || submit(&shared.service), |it| it.map(PendingWrite::begin_sync))
            .await?
    };
    if let Some(committed) = committed {
        committed.await?;
    }
    Ok(with_etag(with_type(JSON, json_line(&Written::from(etag))), etag))
}
