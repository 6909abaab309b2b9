//! What clients get from a node that has yet to find its cluster.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::net::{self, Listener, Stream, Tls};
use super::{Sockets, http};

/// Most starts take less, and their first clients then merely wait to be accepted.
const QUIET_TIME: Duration = Duration::from_secs(2);
const MAX_CONNECTIONS: usize = 8;
const CONNECTION_TIME: Duration = Duration::from_secs(2);
const REASON: &str = "this node is starting, and waits for a majority of its cluster's nodes";

/// Until `start` resolves, it answers `/healthz`, refuses other requests, and closes the connections
/// of Kafka's clients, which then try another broker.
pub fn while_starting<T>(
    sockets: &Sockets,
    tls: Option<&Arc<Tls>>,
    start: impl Future<Output = T>,
) -> io::Result<T> {
    Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut listeners = JoinSet::new();
        listeners.spawn(refuse_all(net::tcp_listener(sockets.kafka.try_clone()?)?, |_| async {}));
        for socket in sockets.http.iter().chain(&sockets.metrics) {
            let tls = tls.cloned();
            listeners.spawn(refuse_all(net::tcp_listener(socket.try_clone()?)?, move |stream| {
                let tls = tls.clone();
                async move {
                    let Ok(ip) = stream.peer_addr().map(|it| it.ip()) else { return };
                    if let Some(stream) = net::secure(tls.as_deref(), stream, ip).await {
                        refuse(stream).await;
                    }
                }
            }));
        }
        if let Some(socket) = &sockets.store {
            listeners.spawn(refuse_all(net::store_listener(socket.try_clone()?)?, refuse));
        }
        Ok(start.await)
    })
}

async fn refuse(stream: impl Stream) {
    http::answer_unready(stream, REASON).await;
}

async fn refuse_all<L: Listener, F: Future<Output = ()> + Send + 'static>(
    listener: L,
    refuse: impl Fn(L::Stream) -> F,
) {
    sleep(QUIET_TIME).await;
    let mut connections = JoinSet::new();
    loop {
        connections.spawn(timeout(CONNECTION_TIME, refuse(listener.accept().await)));
        if connections.len() == MAX_CONNECTIONS {
            connections.join_next().await;
        }
    }
}
