//! Accepts connections until shutdown, and then lets them finish.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use super::app::unavailable;
use super::router::{self, Access};
use super::session::Session;
use super::{App, connection};
use crate::server::net::{Acceptor, ConnectionLimit, Listener, Peer, StoreListener, Tls, secure};

/// The most connections over the limit that are being told so.
const MAX_REFUSALS: usize = 2;
/// A refusal gives way to the next after this long.
const REFUSAL_TIME: Duration = Duration::from_millis(100);

/// The limits of `--metrics`. They are separate, so that a server that is full can be monitored.
const MAX_SCRAPES: usize = 8;
const MAX_SCRAPE_HEAD_BYTES: usize = 16 << 10;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

/// The connections of one listener.
#[derive(Default)]
struct Connections(JoinSet<()>);

impl Connections {
    fn spawn(&mut self, app: &App, served: impl Future<Output = ()> + Send + 'static) {
        while self.0.try_join_next().is_some() {}
        app.metrics.connections.inc();
        let open = scopeguard::guard(app.metrics.connections.clone(), |count| _ = count.dec());
        self.0.spawn(async { (served.await, drop(open)).0 });
    }

    async fn finish(mut self) {
        while self.0.join_next().await.is_some() {}
    }
}

/// Serves `--http`. At the limit it answers a connection with a refusal, unless that would take a
/// handshake of TLS.
pub async fn serve_network(app: Arc<App>, listener: TcpListener, acceptor: Acceptor) {
    let (mut connections, idle_timeout) = (Connections::default(), Some(app.config.idle_timeout));
    let routes = router::all(&app, Access::Network, idle_timeout);
    let accept = async {
        let mut refusals = JoinSet::new();
        loop {
            let stream = Listener::accept(&listener).await;
            match acceptor.admit(&stream).await {
                Ok(peer) => {
                    let (shared, routes) = (Arc::clone(&app), routes.clone());
                    let serve = async move |stream, Peer { ip, slot, anonymous, .. }| {
                        let routes =
                            routes.for_session(Session::new(&shared, ip, Some(slot), anonymous));
                        connection::serve(&shared, routes, stream, idle_timeout).await;
                    };
                    connections.spawn(&app, acceptor.clone().serve(stream, peer, serve));
                }
                Err(_) if acceptor.tls.is_some() => _ = app.metrics.connections_refused.inc(),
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
    let (mut connections, routes) =
        (Connections::default(), router::all(&app, Access::Operator, None));
    let accept = async {
        loop {
            let stream = listener.accept().await;
            let (slot, shared, routes) =
                (limit.admit_operator().await, Arc::clone(&app), routes.clone());
            connections.spawn(&app, async move {
                connection::serve(&shared, routes, stream, None).await;
                drop(slot);
            });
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
pub async fn serve_metrics(app: Arc<App>, listener: TcpListener, tls: Option<Arc<Tls>>) {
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
        let stream = Listener::accept(&listener).await;
        let Ok(ip) = stream.peer_addr().map(|it| it.ip()) else { continue };
        let (http, tls, routes) = (
            http.clone(),
            tls.clone(),
            routes.for_session(Session::new(&app, ip, None, app.authenticator.logins.anonymous())),
        );
        let connection = async move {
            let stream = secure(tls.as_deref(), stream, ip).await?;
            http.serve_connection(TokioIo::new(stream), routes).await.ok()
        };
        open.retain(|task| !task.is_finished());
        for oldest in open.drain(..(open.len() + 1).saturating_sub(MAX_SCRAPES)) {
            oldest.abort();
            _ = oldest.await;
        }
        open.push_back(tokio::spawn(timeout(SCRAPE_TIMEOUT, connection)));
    }
}
