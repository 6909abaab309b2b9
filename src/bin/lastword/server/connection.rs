//! One client's connection: frames in, and responses out in the same order.
//!
//! Requests take effect in the order that they arrive. A produce is handed to the store at once
//! and answered when it is on disk, so a run of them shares syncs. Any other request waits for
//! all before it, and holds up all after it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, watch};
use tokio::time::{Instant, sleep};

use super::broker::{Broker, Peer, Reply, Retries};
use super::frames::{self, Incoming};
use super::log::warn;
use super::memory::{Pool, Reservation};
use super::wire::codec::Malformed;
use super::wire::{Api, Decoded, decode_request};

/// The most produces that one connection has waiting for a sync.
const MAX_IN_FLIGHT: u32 = 64;
/// How long requests that were already taken may still be answered, once no more are read.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub enum Hangup {
    /// The client left or fell silent, or the server is stopping.
    #[error("it is over")]
    Over,
    #[error(
        "a request claims {size} bytes, over the limit of {limit} (--max-request-bytes); \
             TLS and SASL are not supported"
    )]
    TooLarge { size: u32, limit: usize },
    #[error("a request is malformed: {0}")]
    Malformed(#[from] Malformed),
    /// With no response to carry an error, this is how Kafka reports one.
    #[error("a produce with acks=0 was refused")]
    Unacknowledged,
    #[error(
        "it was too slow to send a request or to take a response, and others wait for the memory \
         (--max-memory-bytes)"
    )]
    Stalled,
}

impl From<io::Error> for Hangup {
    fn from(_: io::Error) -> Self {
        Self::Over
    }
}

/// A request that has been taken and not yet answered.
struct Taken<'a> {
    api: Api,
    arrived: Instant,
    reply: Reply,
    _turn: SemaphorePermit<'a>,
}

pub async fn serve(
    broker: Arc<Broker>,
    mut stream: TcpStream,
    mut stopping: watch::Receiver<bool>,
) {
    let (Ok(remote), Ok(local)) = (stream.peer_addr(), stream.local_addr()) else { return };
    let _open = broker.metrics.connections.hold();
    _ = stream.set_nodelay(true);
    let (input, output) = stream.split();
    let turns = Semaphore::new(MAX_IN_FLIGHT as usize);
    // The turns bound the channel.
    let (taken, to_answer) = mpsc::unbounded_channel();

    let report = |outcome: Result<(), Hangup>| match outcome {
        Ok(()) | Err(Hangup::Over) => {}
        Err(cause) => {
            broker.metrics.connections_dropped.add(1);
            warn(format_args!("closed the connection from {}: {cause}", remote.ip()));
        }
    };
    let reading = async {
        tokio::select! {
            outcome = take_requests(&broker, Peer { remote, local }, input, &turns, taken) => {
                report(outcome);
            }
            _ = stopping.wait_for(|&stop| stop) => {}
        }
        sleep(LAST_ANSWERS).await;
    };
    tokio::select! {
        () = reading => {}
        outcome = send_responses(&broker, output, to_answer) => report(outcome),
    }
}

async fn take_requests<'a>(
    broker: &Arc<Broker>,
    peer: Peer,
    input: ReadHalf<'_>,
    turns: &'a Semaphore,
    taken: mpsc::UnboundedSender<Taken<'a>>,
) -> Result<(), Hangup> {
    let limits = broker.args.limits;
    let (mut input, mut retries) = (BufReader::new(input), Retries::default());
    loop {
        let idle = async {
            drop(turns.acquire_many(MAX_IN_FLIGHT).await);
            sleep(limits.idle_timeout).await;
        };
        let incoming = tokio::select! {
            biased;
            incoming = Incoming::begin(&mut input, limits.max_request_bytes) => incoming?,
            () = idle => return Ok(()),
        };
        // The turn comes before the memory, since the request ahead may wait for other clients.
        let is_produce = incoming.head().starts_with(&Api::Produce.key().to_be_bytes());
        let width = if is_produce { 1 } else { MAX_IN_FLIGHT };
        let turn = turns.acquire_many(width).await.map_err(|_| Hangup::Over)?;
        let frame = incoming.finish(&mut input, &broker.memory, limits.idle_timeout).await?;
        broker.metrics.bytes_received.add(4 + frame.len());

        let arrived = Instant::now();
        let (Decoded { header, request, .. }, memory) =
            decode(frame, &broker.memory.decoded).await?;
        let api = header.api;
        let reply = broker.take(peer, header, request, memory, &mut retries).await;
        taken.send(Taken { api, arrived, reply, _turn: turn }).map_err(|_| Hangup::Over)?;
    }
}

/// Only decoding tells what a request takes. If there is no room for it, it is dropped for the
/// wait, and decoded again.
async fn decode(frame: Bytes, pool: &Pool) -> Result<(Decoded, Reservation), Malformed> {
    let footprint = {
        let decoded = decode_request(frame.clone())?;
        match pool.try_reserve(decoded.footprint) {
            Some(memory) => return Ok((decoded, memory)),
            None => decoded.footprint,
        }
    };
    let memory = pool.reserve(footprint).await;
    Ok((decode_request(frame)?, memory))
}

async fn send_responses(
    broker: &Broker,
    mut output: WriteHalf<'_>,
    mut to_answer: mpsc::UnboundedReceiver<Taken<'_>>,
) -> Result<(), Hangup> {
    while let Some(Taken { api, arrived, reply, _turn }) = to_answer.recv().await {
        let frame = reply.await?;
        broker.metrics.answered(api, arrived.elapsed());
        broker.metrics.bytes_sent.add(frame.len());
        frames::send(&mut output, frame, &broker.memory, broker.args.limits.idle_timeout).await?;
    }
    Ok(())
}
