//! One client's connection: its login, and then requests in, and responses out in the same order.
//!
//! Requests take effect in the order that they arrive. A produce is handed to the store at once
//! and answered when it is on disk, so consecutive produces share syncs. Any other request waits
//! for all before it, and holds up all after it.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::time::{Instant, sleep, timeout};

use super::frames::{self, FrameReader};
use super::handlers::{self, Reply, RequestContext, Session};
use super::protocol::{Api, DecodedRequest, decode_request};
use super::{Broker, errors::Disconnect, login::Login, sasl::Refusal};
use crate::server::net::{Acceptor, Peer, Stream};
use crate::server::{config::Address, log::warn};

/// The most produces that one connection has waiting for a sync.
const MAX_IN_FLIGHT: u32 = 64;
/// How long the requests in flight have to finish, once no more are read.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// A request that has been read and not yet answered.
struct InFlight<'a> {
    api: Api,
    arrived: Instant,
    reply: Reply,
    _permit: SemaphorePermit<'a>,
}

/// `broker` is the operator's. The requests get one that is limited to their client.
pub async fn serve(broker: Arc<Broker>, acceptor: Acceptor, stream: impl Stream, peer: Peer) {
    let Acceptor { authenticator, mut stopping, .. } = acceptor;
    let (input, mut output) = tokio::io::split(stream);
    let mut input = FrameReader::new(input);
    let report = |cause| match cause {
        // A failed login is logged where it is checked.
        Disconnect::Closed(_)
        | Disconnect::Idle(_)
        | Disconnect::LoginRefused(Refusal::Login(_)) => {}
        cause => {
            broker.metrics.connections_dropped.inc();
            warn(format_args!("closed the connection from {}: {cause}", peer.ip));
        }
    };
    let guard = match peer.anonymous.clone() {
        Some(guard) => Ok(guard),
        None => {
            let (input, output) = (&mut input, &mut output);
            let login = Login { authenticator: &authenticator, peer: &peer, input, output };
            tokio::select! {
                guard = login.run() => guard,
                _ = stopping.wait_for(|&stop| stop) => return,
            }
        }
    };
    let Ok(guard) = guard.map_err(report) else { return };
    let ending = async {
        tokio::select! {
            _ = guard.revoked() => report(Disconnect::LoggedOut),
            _ = stopping.wait_for(|&stop| stop) => {}
        }
    };
    let reached = || Address {
        host: peer.reached.ip().to_canonical().to_string(),
        port: peer.reached.port(),
    };
    let session = Session::new(peer.ip, broker.config.advertise.clone().unwrap_or_else(reached));
    let limited = broker.with_guard(guard.clone());
    answer_requests(&limited, Arc::new(session), input, output, ending, report).await;
}

/// Once `ending` resolves it reads no more requests, and gives those in flight a moment to finish.
async fn answer_requests(
    broker: &Arc<Broker>,
    session: Arc<Session>,
    input: FrameReader<impl AsyncRead + Unpin>,
    output: impl AsyncWrite + Unpin,
    ending: impl Future<Output = ()>,
    report: impl Fn(Disconnect),
) {
    let permits = Semaphore::new(MAX_IN_FLIGHT as usize);
    // The permits bound the channel.
    let (sender, receiver) = mpsc::unbounded_channel();
    let report = |outcome: Result<(), Disconnect>| outcome.unwrap_or_else(&report);
    let reading = async {
        tokio::select! {
            outcome = read_requests(broker, session, input, &permits, sender) => report(outcome),
            () = ending => {}
        }
        sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        () = reading => {}
        outcome = write_responses(broker, output, receiver) => report(outcome),
    }
}

async fn read_requests<'a>(
    broker: &Arc<Broker>,
    session: Arc<Session>,
    mut input: FrameReader<impl AsyncRead + Unpin>,
    permits: &'a Semaphore,
    in_flight: mpsc::UnboundedSender<InFlight<'a>>,
) -> Result<(), Disconnect> {
    let config = &broker.config;
    loop {
        let idle = async {
            drop(permits.acquire_many(MAX_IN_FLIGHT).await);
            sleep(config.idle_timeout).await;
        };
        let head = tokio::select! {
            biased;
            head = input.begin(config.max_request_bytes) => head?,
            () = idle => return Ok(()),
        };
        // Permits come before memory, because the request ahead may wait for other clients.
        let is_produce = head.starts_with(&Api::Produce.key().to_be_bytes());
        let count = if is_produce { 1 } else { MAX_IN_FLIGHT };
        let Ok(_permit) = permits.acquire_many(count).await else { return Ok(()) };
        let frame = input.finish(&broker.memory, config.idle_timeout).await?;
        broker.metrics.received_bytes.inc_by(4 + frame.len() as u64);

        let arrived = Instant::now();
        // Only decoding shows how much memory a request takes.
        let decode = move || ready(decode_request(frame.clone()));
        let footprint = |it: &Result<DecodedRequest, _>| it.as_ref().map_or(0, |it| it.footprint);
        let (decoded, memory) = broker.memory.decoded.build(decode, footprint).await;
        let DecodedRequest { header, request, .. } = decoded?;
        let (api, broker, session) = (header.api, Arc::clone(broker), Arc::clone(&session));
        let cx = RequestContext { broker, session, header, memory };
        let reply = handlers::dispatch(cx, request).await;
        // The receiver is dropped only together with this future.
        _ = in_flight.send(InFlight { api, arrived, reply, _permit });
    }
}

async fn write_responses(
    broker: &Broker,
    mut output: impl AsyncWrite + Unpin,
    mut in_flight: mpsc::UnboundedReceiver<InFlight<'_>>,
) -> Result<(), Disconnect> {
    while let Some(InFlight { api, arrived, reply, _permit }) = in_flight.recv().await {
        let frame = reply.await?;
        let latency = arrived.elapsed();
        tracing::debug!(?latency, "answered {api:?}");
        broker.metrics.record_request(api, latency);
        broker.metrics.sent_bytes.inc_by(frame.len() as u64);
        timeout(broker.config.idle_timeout, frames::send(&mut output, frame, &broker.memory))
            .await??;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};

    use super::*;
    use crate::server::{DescriptorPlan, MemoryBudget, ServerConfig, Service};

    #[tokio::test]
    async fn a_stream_that_is_no_socket_and_buffers_its_writes_gets_its_responses() {
        let dir = tempfile::tempdir().unwrap();
        let config = ServerConfig {
            dir: dir.path().into(),
            hosts: Vec::new(),
            advertise: None,
            max_memory_bytes: MemoryBudget::MIN_BYTES,
            max_request_bytes: 1024,
            max_decompressed_bytes: 1024,
            max_connections: 1,
            idle_timeout: Duration::from_secs(60),
            descriptors: DescriptorPlan::new(1024, 1).unwrap(),
        };
        let service = Service::new(lastword::Store::options().open(dir.path()).unwrap());
        let broker = Broker::new(service, config, &mut Default::default());
        let (client_ip, address) = ([127, 0, 0, 1].into(), Address { host: "h".into(), port: 1 });
        let session = Arc::new(Session::new(client_ip, address));
        let (mut client, server) = tokio::io::duplex(16);
        let (input, output) = tokio::io::split(BufWriter::new(server));

        let call = async move {
            // ApiVersions, version 0, with correlation id 7 and an empty client id.
            client.write_all(&[0, 0, 0, 10, 0, 18, 0, 0, 0, 0, 0, 7, 0, 0]).await.unwrap();
            let mut response = vec![0; client.read_u32().await.unwrap() as usize];
            client.read_exact(&mut response).await.unwrap();
            assert_eq!(response[..6], [0, 0, 0, 7, 0, 0]);
        };
        let (input, never) = (FrameReader::new(input), std::future::pending());
        tokio::join!(answer_requests(&broker, session, input, output, never, drop), call);
    }
}
