//! A table's values and changes, as server-sent events.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::http::HeaderMap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use lastword::{RemovalReason, TableEvent, WatchToken};
use serde::Deserialize;
use tokio::time::timeout;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Caller;
use crate::model::{Binary, Problem};
use crate::output::{self, Row, json::LineWriter};
use crate::server::cluster::reads::queries::WatchQuery;
use crate::server::http::Result;
use crate::server::http::extract::{Form, Name};
use crate::server::http::openapi::{Described, also_by_post};
use crate::server::http::stream::{self, Extent, Format, HEARTBEAT, Sink};
use crate::server::service::Watch;

/// For what a watch reads ahead, and for the keys that it remembers. It needs those only to name
/// the keys that retention removes.
const WATCH_BYTES: usize = 64 << 10;
const WATCH_BYTES_UNDER_RETENTION: usize = 1 << 20;
/// An id up to this size goes on every event.
const SMALL_ID_BYTES: usize = 256;
/// The longest that an event goes without a later id.
const ID_DELAY: Duration = Duration::from_secs(1);

pub fn routes() -> Described {
    Described::new().routes(also_by_post(routes!(watch), watch))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct WatchParams {
    /// Only keys that start with this.
    #[param(value_type = Option<String>)]
    prefix: Option<Binary>,
    /// Resume after the event with this id, unless the header `Last-Event-ID` names one.
    last_event_id: Option<String>,
    /// With `false`, it ends after `caught-up`.
    #[param(example = false)]
    follow: Option<bool>,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default)]
    stale: bool,
}

/// Watch a table
///
/// A `put` for each current value, then `caught-up`, and then a `put` or a `removed` for each change.
#[utoipa::path(get, path = "/v1/topics/{topic}/watch", tag = "table",
    params(WatchParams, ("Last-Event-ID" = Option<String>, Header, description = "Resume after the event with this id.")),
    responses(
        (status = 200, description = "Server-sent events.", content_type = "text/event-stream"),
        (status = 410, description = "The position is lost. Discard what was built, and watch with no id.", body = Problem, content_type = "application/problem+json"),
    ))]
async fn watch(
    Extension(app): Caller,
    Name(topic): Name,
    headers: HeaderMap,
    Form(params): Form<WatchParams>,
) -> Result {
    let id = headers.get("last-event-id").map(|id| id.as_bytes());
    let id = id.or(params.last_event_id.as_ref().map(String::as_bytes)).filter(|id| !id.is_empty());
    let token = id.map(parse_id).transpose()?;
    stream::respond(app, Format::Events, Extent::Open, |sink| open(sink, topic, params, token))
        .await
}

fn parse_id(id: &[u8]) -> Result<WatchToken> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(id);
    let bytes =
        bytes.map_err(|_| Problem::invalid("the last event's id is not one that a watch gave"))?;
    Ok(WatchToken::from_bytes(&bytes)?)
}

async fn open(
    mut sink: Sink,
    topic: String,
    params: WatchParams,
    token: Option<WatchToken>,
) -> Result<()> {
    let app = Arc::clone(&sink.app);
    let reader = app.service.topics.reader(&topic, params.stale).await?;
    let shape = reader.shape().await?;
    let bytes = if shape.has_retention { WATCH_BYTES_UNDER_RETENTION } else { WATCH_BYTES };
    let _admitted = app.admit_stream(bytes, &shape)?;
    let prefix = params.prefix.unwrap_or_default().0;
    sink.begin_scan().await;
    let watch = reader.watch(WatchQuery { prefix, max_memory_bytes: bytes, token }).await?;
    sink.begin().await?;
    Watcher { sink, watch, follows: params.follow.unwrap_or(true), id_bytes: 0, bytes_since_id: 0 }
        .run()
        .await
}

struct Watcher {
    sink: Sink,
    watch: Watch,
    follows: bool,
    /// An id grows with the number of queues. A large one is sent only once the events since the
    /// last are about as large, so that ids never dominate the work.
    id_bytes: usize,
    bytes_since_id: usize,
}

impl Watcher {
    async fn run(mut self) -> Result<()> {
        let mut pending = None;
        loop {
            let silence = if self.bytes_since_id > 0 { ID_DELAY } else { HEARTBEAT };
            let event = match pending.take() {
                Some(event) => event,
                None => match timeout(silence, self.watch.next()).await {
                    Ok(event) => event,
                    Err(_) => {
                        self.send_id().await?;
                        continue;
                    }
                },
            }?;
            let mut chunk = self.sink.chunk(self.max_bytes(&event)).await;
            let mut is_caught_up = self.write(&event, &mut chunk.bytes);
            while !is_caught_up
                && pending.is_none()
                && let Some(next) = self.watch.try_next()
            {
                match next {
                    Ok(event) if chunk.has_room(self.max_bytes(&event)) => {
                        is_caught_up = self.write(&event, &mut chunk.bytes)
                    }
                    next => pending = Some(next),
                }
            }
            if is_caught_up {
                self.sink.end_scan();
            }
            self.sink.send_chunk(chunk).await?;
            if is_caught_up && !self.follows {
                return Ok(());
            }
        }
    }

    fn max_bytes(&self, event: &TableEvent) -> usize {
        let data = match event {
            TableEvent::Put(message) => Row::of(message.as_ref()).max_json_bytes(),
            TableEvent::Removed { key, .. } => 6 * key.len(),
            _ => 0,
        };
        data + 2 * self.id_bytes.max(SMALL_ID_BYTES)
    }

    /// Appends the event that the watch has returned last. Returns whether that is `caught-up`.
    fn write(&mut self, event: &TableEvent, out: &mut Vec<u8>) -> bool {
        let (start, is_caught_up) = (out.len(), matches!(event, TableEvent::CaughtUp));
        match event {
            TableEvent::Put(message) => {
                out.extend_from_slice(b"event: put\ndata: ");
                Row::of(message.as_ref()).write_json(out);
            }
            TableEvent::Removed { key, queue, reason, .. } => {
                out.extend_from_slice(b"event: removed\ndata: ");
                let mut line = LineWriter::new(out);
                output::write_key(line.field("queue", queue), Some(key));
                line.field("reason", &reason_name(*reason)).end();
            }
            TableEvent::CaughtUp => out.extend_from_slice(b"event: caught-up\ndata: {}\n"),
            _ => return false,
        }
        self.bytes_since_id += out.len() - start;
        if is_caught_up || self.bytes_since_id + SMALL_ID_BYTES >= self.id_bytes {
            self.write_id(out);
        }
        out.push(b'\n');
        is_caught_up
    }

    fn write_id(&mut self, out: &mut Vec<u8>) {
        let Some(token) = self.watch.token() else { return };
        let id = BASE64_URL_SAFE_NO_PAD.encode(token.to_bytes());
        (self.id_bytes, self.bytes_since_id) = (id.len(), 0);
        _ = writeln!(out, "id: {id}");
    }

    /// An id with no data is no event, but a client resumes from it. It is also the heartbeat.
    async fn send_id(&mut self) -> Result<()> {
        let mut block = Vec::new();
        self.write_id(&mut block);
        block.push(b'\n');
        self.sink.send(self.sink.app.reserved(block).await).await
    }
}

fn reason_name(reason: RemovalReason) -> &'static str {
    match reason {
        RemovalReason::Deleted => "deleted",
        RemovalReason::Expired => "expired",
        RemovalReason::Trimmed => "trimmed",
        _ => "unknown",
    }
}
