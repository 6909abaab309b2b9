//! The server as one caller uses it, the state that all HTTP connections share, and the ways in
//! which a handler calls the service.

use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Bytes;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use lastword::ErrorKind;
use prometheus_client::registry::Registry;
use serde::Serialize;
use tokio::sync::{Semaphore, watch};

use super::routes::Consumers;
use super::{Result, metrics::Metrics};
use crate::model::{Kind, Problem};
use crate::output::json;
use crate::server::memory::MemoryBudget;
use crate::server::service::{self, Guard, Service, Shape};
use crate::server::short_calls::ShortCalls;
use crate::server::{blocking, config::ServerConfig, log};
use crate::server::{login::Authenticator, net::Acceptor};

pub const JSON: &str = "application/json";
pub const JSON_LINES: &str = "application/jsonl";
pub const PROBLEM: &str = "application/problem+json";
const CHALLENGE: &str = r#"Basic realm="lastword", charset="UTF-8""#;

/// A body of at most this size counts towards its connection, and needs no reservation.
pub const SMALL_BYTES: usize = 8 << 10;
/// How many reports are built at once. Their memory is reserved when their size is known.
const MAX_REPORTS: usize = 4;
const MAX_JOBS: usize = 4;
/// What a watch or a consumer keeps for each queue of its topic.
const STREAM_BYTES_PER_QUEUE: usize = 512;

pub struct App {
    /// It does only what the caller may do.
    pub service: Service,
    shared: Arc<AppState>,
}

pub struct AppState {
    pub authenticator: Arc<Authenticator>,
    pub started: SystemTime,
    pub config: ServerConfig,
    pub memory: MemoryBudget,
    pub metrics: Metrics,
    pub registry: Registry,
    pub consumers: Consumers,
    /// Compactions, verifications and backups, each of which holds a thread for long.
    pub jobs: Arc<Semaphore>,
    reports: Arc<Semaphore>,
    /// For the gets and puts of single keys.
    pub short_calls: ShortCalls,
    stopping: watch::Receiver<bool>,
}

impl App {
    pub fn new(
        service: Service,
        config: ServerConfig,
        memory: MemoryBudget,
        mut registry: Registry,
        acceptor: &Acceptor,
    ) -> Arc<Self> {
        // Neither kind of slow work can take the threads that reads and writes need.
        let share = |most: usize| {
            Arc::new(Semaphore::new(most.min(config.descriptors.blocking_threads / 4)))
        };
        let (jobs, reports, metrics) =
            (share(MAX_JOBS), share(MAX_REPORTS), Metrics::new(&mut registry));
        let shared = Arc::new(AppState {
            authenticator: Arc::clone(&acceptor.authenticator),
            started: SystemTime::now(),
            config,
            memory,
            metrics,
            registry,
            consumers: Consumers::default(),
            jobs,
            reports,
            short_calls: ShortCalls::default(),
            stopping: acceptor.stopping.clone(),
        });
        Arc::new(Self { service, shared })
    }

    /// The same server for another caller.
    pub fn with_guard(&self, guard: Guard) -> Arc<Self> {
        Arc::new(Self { service: Service::behind(guard), shared: Arc::clone(&self.shared) })
    }

    /// Resolves when the server begins to shut down.
    pub fn stopping(&self) -> impl Future<Output = ()> + use<> {
        let mut stopping = self.stopping.clone();
        async move { _ = stopping.wait_for(|&stop| stop).await }
    }

    /// Runs `work` on a thread that may block.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Service) -> service::Result<T> + Send + 'static,
    ) -> Result<T> {
        let app = Arc::clone(self);
        Ok(blocking::run(move || work(&app.service)).await?)
    }

    /// Makes a change, and answers with `status` alone.
    pub async fn change(
        self: &Arc<Self>,
        status: StatusCode,
        work: impl FnOnce(&Service) -> service::Result + Send + 'static,
    ) -> Result {
        self.call(work).await.map(|()| status.into_response())
    }

    /// Makes a change whose answer is small. It takes no turn among the reports, since in a cluster
    /// it may wait for a copy.
    pub async fn change_with_answer<T: Serialize>(
        self: &Arc<Self>,
        work: impl FnOnce(&Service) -> service::Result<T> + Send + 'static,
    ) -> Result {
        Ok(with_type(JSON, self.call(|service| work(service).map(|it| json_line(&it))).await?))
    }

    /// Answers with the JSON of what `work` returns.
    pub async fn report<T: Serialize>(
        self: &Arc<Self>,
        work: impl FnOnce(&Service) -> service::Result<T> + Send + 'static,
    ) -> Result {
        let build = |app: &Self| Ok(json_line(&work(&app.service)?));
        Ok(with_type(JSON, self.build(build).await?))
    }

    /// Builds a body whose size follows from what is stored.
    pub async fn build(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<Vec<u8>> + Send + 'static,
    ) -> Result<Bytes> {
        let (permit, app) = (Arc::clone(&self.reports).acquire_owned().await, Arc::clone(self));
        let (body, _permit) = blocking::run(move || (work(&app), permit)).await;
        Ok(self.reserved(body?).await)
    }

    /// Waits until the budget covers `body`, which it then does until that is sent.
    pub async fn reserved(&self, mut body: Vec<u8>) -> Bytes {
        if body.len() <= SMALL_BYTES {
            return body.into();
        }
        body.shrink_to_fit();
        self.memory.working.reserve(body.len()).await.attach(body)
    }

    /// Admits a watch or a consumer that keeps `bytes` for each node that reads for it, until the
    /// result is dropped.
    pub fn admit_stream(&self, bytes: usize, shape: &Shape) -> Result<impl Send + use<>> {
        let bytes = bytes * shape.nodes + shape.queues * STREAM_BYTES_PER_QUEUE;
        let Some(memory) = self.memory.streams.try_reserve(bytes) else {
            let text = "watches and consumers have used up their share of --max-memory-bytes";
            return Err(unavailable(text));
        };
        self.metrics.streams.inc();
        Ok((memory, scopeguard::guard(self.metrics.streams.clone(), |open| _ = open.dec())))
    }
}

impl Deref for App {
    type Target = AppState;

    fn deref(&self) -> &AppState {
        &self.shared
    }
}

/// The refusal of a server that is full.
pub fn unavailable(cause: &str) -> Problem {
    Problem::new(ErrorKind::InUse, format_args!("{cause}; try again later"))
        .with_status(StatusCode::SERVICE_UNAVAILABLE)
}

pub fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = Vec::with_capacity(128);
    json::write_line(&mut line, value);
    line
}

pub fn with_type(content_type: &'static str, body: impl Into<axum::body::Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

impl IntoResponse for Problem {
    fn into_response(mut self) -> Response {
        /// The detail may quote a client, and no memory is reserved for it.
        const MAX_DETAIL_CHARACTERS: usize = 4096;

        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if let Some((cut, _)) = self.detail.char_indices().nth(MAX_DETAIL_CHARACTERS) {
            self.detail = format!("{}...", &self.detail[..cut]).into();
        }
        match self.kind {
            Kind::Store(kind) if status.is_server_error() => log::failure(kind, &self.detail),
            Kind::Unavailable => log::warn(&self.detail),
            _ => {}
        }
        let etag = self.etag.map(|etag| [(header::ETAG, etag.to_string())]);
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, CHALLENGE)]),
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                Some([(header::RETRY_AFTER, "1")])
            }
            _ => None,
        };
        (status, etag, advice, with_type(PROBLEM, json_line(&self))).into_response()
    }
}
