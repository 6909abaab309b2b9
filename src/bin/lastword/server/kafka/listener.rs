//! Accepts connections until shutdown, and then lets them finish.

use std::sync::Arc;
use std::time::Duration;

use tokio::{net::TcpStream, sync::watch, task::JoinSet};

use super::{Broker, connection, handlers::Session};
use crate::server::config::Address;
use crate::server::net::{ConnectionLimit, Listener};

const GROUP_TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub async fn serve(
    broker: Arc<Broker>,
    listener: impl Listener<Stream = TcpStream>,
    limit: ConnectionLimit,
    stopping: watch::Receiver<bool>,
) {
    let mut shutdown = stopping.clone();
    let mut connections = JoinSet::new();
    let accept = async {
        loop {
            tokio::select! {
                biased;
                Some(_) = connections.join_next() => { broker.metrics.connections.dec(); }
                stream = listener.accept() => if let Ok(slot) = limit.admit() {
                    broker.metrics.connections.inc();
                    let served = serve_tcp(Arc::clone(&broker), stream, stopping.clone());
                    connections.spawn(async { (served.await, drop(slot)) });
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

async fn serve_tcp(broker: Arc<Broker>, stream: TcpStream, stopping: watch::Receiver<bool>) {
    let (Ok(remote), Ok(local)) = (stream.peer_addr(), stream.local_addr()) else { return };

    let reached = || Address { host: local.ip().to_canonical().to_string(), port: local.port() };
    let address = broker.config.advertise.clone().unwrap_or_else(reached);
    let session = Session { client_ip: remote.ip(), address, retries: Default::default() };
    connection::serve(&broker, stream, Arc::new(session), stopping).await;
}

async fn expire_members(broker: &Arc<Broker>) {
    loop {
        tokio::time::sleep(GROUP_TIMEOUT_CHECK_INTERVAL).await;
        if broker.coordinator.tick() {
            broker.blocking(|broker| broker.coordinator.release_idle()).await;
        }
    }
}
