//! Accepts connections until shutdown, and then lets them finish.

use std::sync::Arc;
use std::time::Duration;

use tokio::{net::TcpStream, task::JoinSet};

use super::{Broker, connection};
use crate::server::net::{Acceptor, Listener};

const GROUP_TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub async fn serve(
    broker: Arc<Broker>,
    listener: impl Listener<Stream = TcpStream>,
    acceptor: Acceptor,
) {
    let mut shutdown = acceptor.stopping.clone();
    let mut connections = JoinSet::new();
    let accept = async {
        loop {
            tokio::select! {
                biased;
                Some(_) = connections.join_next() => { broker.metrics.connections.dec(); }
                stream = listener.accept() => if let Ok(peer) = acceptor.admit(&stream).await {
                    broker.metrics.connections.inc();
                    let (broker, shared) = (Arc::clone(&broker), acceptor.clone());
                    let serve = |stream, peer| connection::serve(broker, shared, stream, peer);
                    connections.spawn(acceptor.clone().serve(stream, peer, serve));
                } else {
                    broker.metrics.connections_refused.inc();
                },
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = expire_members(&broker) => {}
        _ = shutdown.wait_for(|&stop| stop) => {}
    }
    drop(listener);

    while connections.join_next().await.is_some() {}
}

async fn expire_members(broker: &Arc<Broker>) {
    loop {
        tokio::time::sleep(GROUP_TIMEOUT_CHECK_INTERVAL).await;
        if broker.coordinator.tick(&broker.service) {
            broker.blocking(|broker| broker.coordinator.maintain(&broker.service)).await;
        }
    }
}
