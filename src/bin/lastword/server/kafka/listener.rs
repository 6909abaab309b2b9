//! Accepts connections until shutdown, and then lets them finish.

use std::sync::Arc;
use std::time::Duration;

use tokio::{net::TcpStream, sync::watch, task::JoinSet};

use super::{Broker, connection, handlers::Session};
use crate::server::{config::Address, log::warn, net::Listener};

const GROUP_TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub async fn serve(broker: Arc<Broker>, listener: Listener, shutdown: impl Future<Output = ()>) {
    let limit = broker.config.descriptors.connections;
    let cause =
        if limit < broker.config.max_connections { "ulimit -Hn" } else { "--max-connections" };
    let (stop, stopping) = watch::channel(false);
    let mut connections = JoinSet::new();
    let accept = async {
        loop {
            tokio::select! {
                // Finished connections are removed first, so that they do not count as open.
                biased;
                Some(_) = connections.join_next() => { broker.metrics.connections.dec(); }
                stream = listener.accept() => if connections.len() < limit {
                    broker.metrics.connections.inc();
                    connections.spawn(serve_tcp(Arc::clone(&broker), stream, stopping.clone()));
                } else {
                    broker.metrics.connections_refused.inc();
                    warn(format_args!("refused a connection: {limit} are open ({cause})"));
                },
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = expire_members(&broker) => {}
        () = shutdown => {}
    }
    drop(listener);
    stop.send_replace(true);
    while connections.join_next().await.is_some() {}
}

async fn serve_tcp(broker: Arc<Broker>, stream: TcpStream, stopping: watch::Receiver<bool>) {
    let (Ok(remote), Ok(local)) = (stream.peer_addr(), stream.local_addr()) else { return };
    _ = stream.set_nodelay(true);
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
