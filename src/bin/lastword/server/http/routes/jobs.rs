//! Long work, which reports its progress and stops when its client leaves.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::timeout;
use utoipa_axum::routes;

use super::Caller;
use crate::model::{Compacted, JobLine, OnProgress, Progress, Verified, VerifyParams};
use crate::server::http::extract::{Name, NoQuery, Query};
use crate::server::http::openapi::Described;
use crate::server::http::stream::{self, Extent, Format, Sink};
use crate::server::http::{App, Result};
use crate::server::service::{self, Service};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub fn routes() -> Described {
    Described::new().routes(routes!(compact)).routes(routes!(verify))
}

/// Expire, apply retention and compact all that a topic's settings allow, now
///
/// Closing the connection stops it, and keeps what was done.
#[utoipa::path(post, path = "/v1/topics/{topic}/compact", tag = "topics",
    responses((status = 200, description = "Progress, and then the result.", body = JobLine<Compacted>, content_type = "application/jsonl")))]
async fn compact(Extension(app): Caller, Name(topic): Name, _: NoQuery) -> Result {
    let name = topic.clone();
    app.call(move |service| service.topics.named(&name).check_compact()).await?;
    stream::respond(app, Format::JsonLines, Extent::Finite, |sink| {
        report(sink, move |service, progress| service.topics.named(&topic).compact(progress))
    })
    .await
}

/// Check every byte, and change nothing
///
/// Closing the connection stops it.
#[utoipa::path(post, path = "/v1/verify", tag = "store", params(VerifyParams),
    responses((status = 200, description = "Progress, and then the result.", body = JobLine<Verified>, content_type = "application/jsonl")))]
async fn verify(Extension(app): Caller, Query(params): Query<VerifyParams>) -> Result {
    app.service.admin.check_admin()?;
    let dir = app.config.dir.clone();
    let verify = move |service: &Service, progress: OnProgress<'_>| {
        service.admin.verify(&dir, params.topic.as_deref(), progress)
    };
    stream::respond(app, Format::JsonLines, Extent::Finite, |sink| report(sink, verify)).await
}

async fn report<T: Serialize + Send + Sync + 'static>(
    sink: Sink,
    work: impl FnOnce(&Service, OnProgress<'_>) -> service::Result<T> + Send + 'static,
) -> Result<()> {
    let (sender, progress) = watch::channel(Progress::default());
    let mut job = pin!(run(&sink.app, sender, work));
    loop {
        match timeout(PROGRESS_INTERVAL, &mut job).await {
            Ok(done) => return sink.send_line(&JobLine::Result(done?.0)).await,
            Err(_) => {
                let line = JobLine::<T>::Progress(*progress.borrow());
                sink.send_line(&line).await?;
            }
        }
    }
}

/// Runs `work` when it is its turn, until nobody receives its `progress` any more. The permit
/// keeps that turn.
pub async fn run<T: Send + 'static>(
    app: &Arc<App>,
    progress: watch::Sender<Progress>,
    work: impl FnOnce(&Service, OnProgress<'_>) -> service::Result<T> + Send + 'static,
) -> Result<(T, Option<OwnedSemaphorePermit>)> {
    let permit = Arc::clone(&app.jobs).acquire_owned().await.ok();
    let mut report =
        move |it| progress.send(it).map_or(ControlFlow::Break(()), ControlFlow::Continue);
    app.call(move |service| Ok((work(service, &mut report)?, permit))).await
}
