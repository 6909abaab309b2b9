//! Accepts connections until shutdown, and then lets them finish.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use super::app::unavailable;
use super::router::{self, Access, Routes};
use super::{App, connection};
use crate::server::net::{ConnectionLimit, Listener, Slot, StoreListener};

/// The most connections over the limit that are being told so.
const MAX_REFUSALS: usize = 2;
/// A refusal gives way to the next after this long.
const REFUSAL_TIME: Duration = Duration::from_millis(100);

/// The limits of `--metrics`. They are separate, so that a server that is full can be monitored.
const MAX_SCRAPES: usize = 8;
const MAX_SCRAPE_HEAD_BYTES: usize = 16 << 10;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

/// The connections of one listener.
struct Connections {
    app: Arc<App>,
    routes: Routes,
    idle_timeout: Option<Duration>,
    tasks: JoinSet<()>,
}

impl Connections {
    fn new(app: &Arc<App>, access: Access, idle_timeout: Option<Duration>) -> Self {
        let routes = router::all(app, access, idle_timeout);
        Self { app: Arc::clone(app), routes, idle_timeout, tasks: JoinSet::new() }
    }

    fn spawn(&mut self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, slot: Slot) {
        while self.tasks.try_join_next().is_some() {}
        let (app, routes, idle_timeout) =
            (Arc::clone(&self.app), self.routes.clone(), self.idle_timeout);
        self.tasks.spawn(async move {
            app.metrics.connections.inc();
            let _open = scopeguard::guard(slot, |_| _ = app.metrics.connections.dec());
            connection::serve(&app, routes, stream, idle_timeout).await;
        });
    }

    async fn finish(mut self) {
        while self.tasks.join_next().await.is_some() {}
    }
}

/// Serves `--http`. At the limit it answers a connection with a refusal.
pub async fn serve_network(app: Arc<App>, listener: impl Listener, limit: ConnectionLimit) {
    let mut connections = Connections::new(&app, Access::Network, Some(app.config.idle_timeout));
    let accept = async {
        let mut refusals = JoinSet::new();
        loop {
            let stream = listener.accept().await;
            match limit.admit() {
                Ok(slot) => connections.spawn(stream, slot),
                Err(cause) => {
                    app.metrics.connections_refused.inc();
                    refusals.spawn(timeout(
                        REFUSAL_TIME,
                        connection::refuse(stream, unavailable(cause)),
                    ));
                    if refusals.len() == MAX_REFUSALS {
                        refusals.join_next().await;
                    }
                }
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = app.stopping() => {}
    }
    drop(listener);
    connections.finish().await;
}

/// Serves the store's socket. At the limit a command waits, and none is closed for being idle.
pub async fn serve_store(app: Arc<App>, listener: StoreListener, limit: ConnectionLimit) {
    let mut connections = Connections::new(&app, Access::Operator, None);
    let accept = async {
        loop {
            let stream = listener.accept().await;
            connections.spawn(stream, limit.admit_operator().await);
        }
    };
    tokio::select! {
        () = accept => {}
        () = app.stopping() => {}
    }
    drop(listener);
    connections.finish().await;
}

/// Serves `--metrics`. At the limit it closes the oldest connection, so that idle ones cannot shut
/// Prometheus out.
pub async fn serve_metrics(app: Arc<App>, listener: TcpListener) {
    let is_loopback = listener.local_addr().is_ok_and(|it| it.ip().to_canonical().is_loopback());
    let routes =
        router::monitoring(&app, if is_loopback { Access::Network } else { Access::AnyHost });
    let mut http = http1::Builder::new();
    http.keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(MAX_SCRAPE_HEAD_BYTES);

    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let connection =
            http.serve_connection(TokioIo::new(Listener::accept(&listener).await), routes.clone());
        open.retain(|task| !task.is_finished());
        for oldest in open.drain(..(open.len() + 1).saturating_sub(MAX_SCRAPES)) {
            oldest.abort();
            _ = oldest.await;
        }
        open.push_back(tokio::spawn(timeout(SCRAPE_TIMEOUT, connection)));
    }
}
