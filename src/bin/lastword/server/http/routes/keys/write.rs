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
use crate::server::http::app::{JSON, SMALL_BYTES, json_line, with_type};
use crate::server::http::extract::{Key, Name, Query};
use crate::server::http::{App, Result, body};
use crate::server::service::{KeyWrite, PendingWrite, Service};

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
    Change { topic, key, value: Some(value), params, precondition }.write(&app).await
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
    let params = PutParams { queue, ttl: None, tag: None };
    Change { topic, key, value: None, params, precondition }.write(&app).await
}

/// A put, or with no value a delete.
struct Change {
    topic: String,
    key: Vec<u8>,
    value: Option<Bytes>,
    params: PutParams,
    precondition: Precondition,
}

impl Change {
    fn request(&self) -> KeyWrite<'_> {
        let Self { topic, key, value, params: PutParams { queue, ttl, tag }, precondition } = self;
        let write = Write {
            key: Some(key.into()),
            value: value.as_deref().map(Into::into),
            tag: tag.as_deref().map(Into::into),
            ttl: ttl.as_ref().map(|ttl| ttl.0),
            ..Write::default()
        };
        KeyWrite { topic, queue: *queue, write, precondition }
    }

    async fn write(self, app: &Arc<App>) -> Result {
        let etag = match app.service.writer.is_replicated() {
            true => self.replicate(app).await?,
            false => self.write_here(app).await?,
        };
        Ok(with_etag(with_type(JSON, json_line(&Written::from(etag))), etag))
    }

    async fn replicate(self, app: &App) -> Result<ETag> {
        let (writer, size) = (&app.service.writer, self.value.as_ref().map_or(0, Bytes::len));
        let _memory = match size > SMALL_BYTES {
            true => Some(app.memory.working.reserve(writer.copied_bytes(size)).await),
            false => None,
        };
        // It is boxed so that the requests of a single node do not carry its state.
        Ok(Box::pin(writer.keys().replicate(&self.request())).await?)
    }

    async fn write_here(self, app: &Arc<App>) -> Result<ETag> {
        let waits_for_sync = self.precondition.is_given();
        let submit = move |service: &Service| service.writer.keys().write(&self.request());
        let (etag, committed) = if waits_for_sync {
            app.call(move |service| submit(service).map(PendingWrite::begin_sync)).await?
        } else {
            let shared = Arc::clone(app);
            app.short_calls
                .run_then(move || submit(&shared.service), |it| it.map(PendingWrite::begin_sync))
                .await?
        };
        if let Some(committed) = committed {
            committed.await?;
        }
        Ok(etag)
    }
}
