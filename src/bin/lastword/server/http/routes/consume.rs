//! A topic in order, from a checkpoint or in a group.
//!
//! A member of a group lives as long as its response, so one whose client dies leaves at once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::Extension;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use lastword::ErrorKind;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::{Mutex as AsyncMutex, Notify};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Caller;
use crate::model::{
    BatchEnd, CheckpointText, CommitParams, ConsumeParams, Problem, ReceivedMessage,
};
use crate::server::http::Result;
use crate::server::http::extract::{Form, Name, NoQuery, Query};
use crate::server::http::openapi::{Described, also_by_post};
use crate::server::http::stream::{self, Extent, Format, HEARTBEAT, Sink};
use crate::server::service::{self, Consumer, Next, random_id};

const POLL_BYTES: usize = 128 << 10;

pub fn routes() -> Described {
    Described::new()
        .routes(also_by_post(routes!(consume), consume))
        .routes(routes!(commit))
        .routes(routes!(leave))
}

/// The members of groups, by the ids that their clients were given.
#[derive(Default)]
pub struct Consumers(Mutex<HashMap<String, Entry>>);

struct Entry {
    user: Option<String>,
    session: Weak<Session>,
}

impl Consumers {
    fn add(&self, user: Option<&str>, session: &Arc<Session>) -> String {
        let (id, mut all) = (format!("{:x}", random_id()), self.0.lock());
        all.retain(|_, it| it.session.strong_count() > 0);
        all.insert(
            id.clone(),
            Entry { user: user.map(String::from), session: Arc::downgrade(session) },
        );
        id
    }

    /// Another user's is as good as none.
    fn get(&self, id: &str, user: Option<&str>) -> Result<Arc<Session>> {
        let gone =
            || Problem::new(ErrorKind::NotFound, "there is no such consumer, or it has ended");
        let all = self.0.lock();
        let own = all.get(id).filter(|it| it.user.as_deref() == user);
        own.and_then(|it| it.session.upgrade()).ok_or_else(gone)
    }
}

struct Session {
    state: AsyncMutex<SessionState>,
    /// The client has committed, or has left.
    answered: Notify,
}

struct SessionState {
    consumer: Consumer,
    /// The number of the last batch that was polled.
    batch: u64,
}

impl Session {
    async fn poll(&self) -> service::Result<(Next, u64)> {
        let SessionState { consumer, batch } = &mut *self.state.lock().await;
        let next = consumer.poll().await?;
        *batch += u64::from(matches!(next, Next::Batch(..)));
        Ok((next, *batch))
    }

    async fn commit(&self, batch: u64) -> service::Result {
        let mut state = self.state.lock().await;
        if batch != state.batch {
            let text =
                format_args!("batch {batch} is not the consumer's last, which is {}", state.batch);
            return Err(Problem::new(ErrorKind::OutOfSequence, text).into());
        }
        state.consumer.commit().await?;
        // A repeat of this request must not stand for the next batch.
        state.batch += 1;
        self.answered.notify_one();
        Ok(())
    }

    async fn leave(&self) -> service::Result {
        let closed = self.state.lock().await.consumer.close().await;
        self.answered.notify_one();
        closed
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
#[allow(dead_code, clippy::large_enum_variant, reason = "it only describes the lines")]
enum ConsumedLine {
    Message(ReceivedMessage),
    BatchEnd(BatchEnd),
}

/// Read a topic in order
///
/// It ends at the end that the topic had when it began, unless it follows. Each key's messages come
/// in order, across splits and merges. A blank line is a heartbeat.
#[utoipa::path(get, path = "/v1/topics/{topic}/consume", tag = "log", params(ConsumeParams),
    responses((status = 200, description = "A message a line, and a `BatchEnd` where one was asked for.", body = ConsumedLine, content_type = "application/jsonl")))]
async fn consume(
    Extension(app): Caller,
    Name(topic): Name,
    method: Method,
    Form(params): Form<ConsumeParams>,
) -> Result {
    if params.group.is_some()
        && (method != Method::POST || params.checkpoints || params.checkpoint.is_some())
    {
        return Err(Problem::invalid("a group is joined by POST, and with no checkpoints"));
    }
    let extent =
        if params.follow || params.group.is_some() { Extent::Open } else { Extent::Finite };
    stream::respond(app, Format::JsonLines, extent, |sink| send_messages(sink, topic, params)).await
}

async fn send_messages(mut sink: Sink, topic: String, params: ConsumeParams) -> Result<()> {
    let (app, is_member, wants_checkpoints) =
        (Arc::clone(&sink.app), params.group.is_some(), params.checkpoints);
    let reader = app.service.topics.reader(&topic, params.stale).await?;
    let _admitted = app.admit_stream(POLL_BYTES, &reader.shape().await?)?;
    let consumer = Consumer::open(reader, params, POLL_BYTES).await?;
    let state = AsyncMutex::new(SessionState { consumer, batch: 0 });
    let session = Arc::new(Session { state, answered: Notify::new() });
    let id = is_member.then(|| app.consumers.add(app.service.guard.user(), &session));
    sink.begin().await?;
    let mut last_sent = Instant::now();
    loop {
        let (messages, checkpoint, batch) = match session.poll().await? {
            (Next::Batch(messages, checkpoint), batch) => (messages, checkpoint, batch),
            (Next::End, _) => return Ok(()),
            (Next::Wait(arrival), _) => {
                arrival.await;
                if last_sent.elapsed() >= HEARTBEAT {
                    sink.send("\n".into()).await?;
                    last_sent = Instant::now();
                }
                continue;
            }
        };
        if !messages.is_empty() {
            sink.send_rows(messages.into()).await?;
        }
        if let Some(id) = &id {
            sink.send_line(&BatchEnd::Commit { consumer: id.clone(), batch }).await?;
            sink.wait(session.answered.notified()).await?;
        } else if wants_checkpoints {
            sink.send_line(&BatchEnd::Checkpoint(CheckpointText(checkpoint))).await?;
        }
    }
}

/// Commit a batch to the consumer's group
#[utoipa::path(post, path = "/v1/consumers/{consumer}/commit", tag = "log", params(CommitParams),
    responses((status = 204, description = "The offsets are on disk, and the next batch is on its way.")))]
async fn commit(
    Extension(app): Caller,
    Name(id): Name,
    Query(params): Query<CommitParams>,
) -> Result {
    let session = app.consumers.get(&id, app.service.guard.user())?;
    change(async move { session.commit(params.batch).await }).await
}

/// Leave a group, and commit nothing more
///
/// Closing the consumer's connection does the same, but does not tell when it is done.
#[utoipa::path(delete, path = "/v1/consumers/{consumer}", tag = "log",
    responses((status = 204, description = "It has left.")))]
async fn leave(Extension(app): Caller, Name(id): Name, _: NoQuery) -> Result {
    let session = app.consumers.get(&id, app.service.guard.user())?;
    change(async move { session.leave().await }).await
}

/// It is a task, so that it is not cut short if its client goes.
async fn change(work: impl Future<Output = service::Result> + Send + 'static) -> Result {
    let changed = tokio::spawn(work).await;
    changed.map_err(|_| Problem::new(ErrorKind::Panicked, "the request could not be done"))??;
    Ok(StatusCode::NO_CONTENT.into_response())
}
