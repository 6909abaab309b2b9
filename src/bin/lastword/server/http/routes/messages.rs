//! Messages by offset, batches and transactions.

use std::sync::Arc;

use axum::Extension;
use axum::body::Bytes;
use axum::extract::Request;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Caller;
use crate::import::request::{self, TransactionSchema, WriteFields};
use crate::model::{Ack, AppendParams, PageParams, Problem, ReceivedMessage, Written};
use crate::output::json;
use crate::server::http::app::{JSON, JSON_LINES, json_line, with_type};
use crate::server::http::extract::{Name, NoQuery, Query};
use crate::server::http::openapi::Described;
use crate::server::http::stream::{self, Extent, Format};
use crate::server::http::{App, Result, body};
use crate::server::service::{self, Service};

pub fn routes() -> Described {
    Described::new()
        .routes(routes!(read_messages, append_messages))
        .routes(routes!(commit_transaction))
}

/// Read a page of one queue by offset
///
/// A read at a missing offset starts at the next survivor. The next page starts one above the last
/// offset, and an empty page means caught up.
#[utoipa::path(get, path = "/v1/topics/{topic}/messages", tag = "log", params(PageParams),
    responses((status = 200, description = "A message a line.", body = ReceivedMessage, content_type = "application/jsonl")))]
async fn read_messages(
    Extension(app): Caller,
    Name(topic): Name,
    Query(params): Query<PageParams>,
) -> Result {
    let make = async move |mut sink: stream::Sink| {
        let reader = sink.app.service.topics.reader(&topic, params.stale).await?;
        let rows = reader.page(params).await?;
        sink.send_rows(rows).await
    };
    stream::respond(app, Format::JsonLines, Extent::Finite, make).await
}

/// Append a batch
///
/// All messages are checked before any is written, and each queue takes its share whole or not at
/// all. A batch with conditions must fall in one queue.
#[utoipa::path(post, path = "/v1/topics/{topic}/messages", tag = "log", params(AppendParams),
    request_body(description = "Messages in an array, or else one a line.", content = Vec<WriteFields>),
    responses((status = 200, description = "A line for each message.", body = Ack, content_type = "application/jsonl")))]
async fn append_messages(
    Extension(app): Caller,
    Name(topic): Name,
    Query(params): Query<AppendParams>,
    request: Request,
) -> Result {
    let append = move |service: &Service, text: &str| {
        let mut lines = Vec::new();
        for ack in service.writer.append(&topic, params, &request::batch(text)?)? {
            json::write_line(&mut lines, &ack);
        }
        Ok(lines)
    };
    Ok(with_type(JSON_LINES, store(&app, request, append).await?))
}

#[derive(Serialize, ToSchema)]
struct Committed {
    /// Where each write went.
    writes: Vec<Written>,
}

/// Write to any topics, all or nothing
///
/// Every condition is judged by the state just before the commit.
#[utoipa::path(post, path = "/v1/transactions", tag = "table", request_body = TransactionSchema,
    responses(
        (status = 200, description = "All of it is on disk and visible.", body = Committed),
        (status = 412, description = "A condition does not hold, and nothing was written.", body = Problem, content_type = "application/problem+json"),
    ))]
async fn commit_transaction(Extension(app): Caller, _: NoQuery, request: Request) -> Result {
    let commit = |service: &Service, text: &str| {
        Ok(json_line(&Committed { writes: service.writer.commit(&request::transaction(text)?)? }))
    };
    Ok(with_type(JSON, store(&app, request, commit).await?))
}

/// Reads a body of messages, and has `write` turn it into the response, with memory for both.
async fn store(
    app: &Arc<App>,
    request: Request,
    write: impl FnOnce(&Service, &str) -> service::Result<Vec<u8>> + Send + 'static,
) -> Result<Bytes> {
    let body = body::read_data(app, request).await?;
    let bytes = request::footprint(&body) + app.service.writer.copied_bytes(body.len());
    let memory = app.memory.working.reserve(bytes).await;
    app.call(move |service| Ok(memory.attach(write(service, &request::text(&body)?)?))).await
}
