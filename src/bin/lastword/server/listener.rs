//! Accepts connections until a signal, then lets them finish.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;

use super::broker::Broker;
use super::log::warn;
use super::{connection, metrics};
use crate::output::tell;
use crate::process::interrupt::{Interrupt, POLL};

/// Scrapes have their own limit, so that a server that is full can still be watched.
const MAX_SCRAPES: usize = 8;

pub async fn serve(
    broker: Arc<Broker>,
    kafka: std::net::TcpListener,
    max_connections: usize,
    interrupt: Interrupt,
) -> io::Result<()> {
    let kafka = adopt(kafka)?;
    tell(format_args!("listening on {}", kafka.local_addr()?));
    broker.blocking(Broker::log_lost_groups).await;

    let (stop, stopping) = watch::channel(false);
    let mut connections = JoinSet::new();
    tokio::select! {
        () = accept_clients(&broker, kafka, max_connections, &mut connections, stopping) => {}
        () = keep_time(&broker, interrupt) => {}
    }
    stop.send_replace(true);
    while connections.join_next().await.is_some() {}
    Ok(())
}

/// Answers scrapes on the current runtime, for as long as that lives.
pub fn start_scrapes(broker: Arc<Broker>, listener: std::net::TcpListener) -> io::Result<()> {
    let listener = adopt(listener)?;
    tell(format_args!("metrics at http://{}/metrics", listener.local_addr()?));
    tokio::spawn(accept_scrapes(broker, listener));
    Ok(())
}

fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    if let Some(warning) = exposure(listener.local_addr()?) {
        warn(warning);
    }
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

fn exposure(address: SocketAddr) -> Option<String> {
    (!address.ip().to_canonical().is_loopback()).then(|| {
        format!(
            "{address} is not a loopback address, and lastword has no authentication or \
             encryption: whoever can reach it has full access"
        )
    })
}

/// Drives the groups' timeouts, and returns at a signal.
async fn keep_time(broker: &Arc<Broker>, interrupt: Interrupt) {
    while !interrupt.requested() {
        sleep(POLL).await;
        if broker.groups.tick() {
            broker.blocking(|broker| broker.groups.release_idle()).await;
        }
    }
}

async fn accept_clients(
    broker: &Arc<Broker>,
    listener: TcpListener,
    limit: usize,
    connections: &mut JoinSet<()>,
    stopping: watch::Receiver<bool>,
) {
    let cause = if limit < broker.args.limits.max_connections.get() {
        "ulimit -Hn"
    } else {
        "--max-connections"
    };
    loop {
        let stream = accept(&listener).await;
        if has_room(connections, limit) {
            connections.spawn(connection::serve(Arc::clone(broker), stream, stopping.clone()));
        } else {
            broker.metrics.connections_refused.add(1);
            warn(format_args!("refused a connection: {limit} are open ({cause})"));
        }
    }
}

/// At the limit the oldest scrape gives way, so that idle connections cannot shut Prometheus out.
async fn accept_scrapes(broker: Arc<Broker>, listener: TcpListener) {
    let mut scrapes = VecDeque::<JoinHandle<()>>::new();
    loop {
        let stream = accept(&listener).await;
        scrapes.retain(|scrape| !scrape.is_finished());
        for oldest in scrapes.drain(..(scrapes.len() + 1).saturating_sub(MAX_SCRAPES)) {
            oldest.abort();
            _ = oldest.await;
        }
        scrapes.push_back(tokio::spawn(metrics::answer(Arc::clone(&broker), stream)));
    }
}

fn has_room(tasks: &mut JoinSet<()>, limit: usize) -> bool {
    while tasks.try_join_next().is_some() {}
    tasks.len() < limit
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            // Out of descriptors, most likely. It passes when connections close.
            Err(error) => warn(format_args!("cannot accept a connection: {error}")),
        }
        sleep(Duration::from_millis(100)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::exposure;

    #[test]
    fn only_an_address_off_loopback_is_warned_of() {
        let warned = |address: &str| exposure(address.parse().unwrap()).is_some();
        assert!(["0.0.0.0:9092", "[::]:9092", "192.0.2.1:9092"].into_iter().all(warned));
        assert!(!["127.0.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].into_iter().any(warned));
    }
}
