//! The connections that this node dials, which carry its requests and their replies.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::BufReader;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::super::host::{Host, Stream};
use super::super::{Error, MemberId, NodeId, Result};
use super::frame::{BUFFER_BYTES, Outgoing, STALL, Tag};
use super::hello::{self, ANSWER_BYTES, Answer, Hello, Purpose};
use super::send_queue::SendQueue;
use super::{BUDGET_BYTES, Introduction, Lane, Peers, Refusal, Status, cost};

/// After a failed dial, calls fail at once for this long.
const REDIAL: Duration = Duration::from_millis(50);

/// `None` while it is being dialled.
pub(super) type Link = watch::Receiver<Option<Result<Arc<Connection>>>>;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

pub(super) struct Connection {
    queue: SendQueue,
    budget: Arc<Semaphore>,
    waiting: Mutex<BTreeMap<u64, oneshot::Sender<Result<Vec<u8>>>>>,
}

impl Connection {
    /// Waits for room among the calls in flight.
    pub async fn reserve(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.budget.clone().acquire_many_owned(cost(bytes)).await.ok()
    }

    /// Sends a request, and returns the body of its reply.
    pub async fn exchange(&self, number: u64, request: Outgoing) -> Result<Vec<u8>> {
        let (reply, result) = oneshot::channel();
        self.waiting.lock().insert(number, reply);
        scopeguard::defer! { self.waiting.lock().remove(&number); }
        let sent = self.queue.send(request).await;
        sent.map_err(|_| Error::unavailable("a peer's connection was closed"))?;
        result.await.unwrap_or_else(|_| Err(Error::in_doubt("this node is stopping")))
    }
}

async fn dial(
    host: &Host,
    address: &str,
    hello: &Hello,
) -> Result<(Box<dyn Stream>, Status), DialError> {
    let exchange = async {
        let mut stream = host.platform.connect(address).await?;
        hello::send(&mut stream, hello).await?;
        let status = hello::receive::<Answer>(&mut stream, ANSWER_BYTES).await???;
        Ok((stream, status))
    };
    let silent = || io::Error::new(io::ErrorKind::TimedOut, "it does not answer").into();
    timeout(STALL, exchange).await.unwrap_or_else(|_| Err(silent()))
}

/// [`Peers::probe`] for a node whose store will not open.
pub async fn probe_unnamed(host: &Host, node: NodeId, address: &str) -> Result<Status, DialError> {
    Ok(dial(host, address, &Hello { from: None, purpose: Purpose::Probe(node) }).await?.1)
}

impl Peers {
    /// Asks the node at an address how it stands, whichever cluster it is in.
    pub async fn probe(&self, node: NodeId, address: &str) -> Result<Status, DialError> {
        Ok(self.greet(address, Purpose::Probe(node)).await?.1)
    }

    async fn greet(
        &self,
        address: &str,
        purpose: Purpose,
    ) -> Result<(Box<dyn Stream>, Status), DialError> {
        let hello = Hello { from: Some(self.introduction()), purpose };
        let mut greeted = dial(&self.0.host, address, &hello).await;
        if let (Ok((_, status)), Purpose::Calls(..)) = (&greeted, purpose)
            && let Err(refusal) = self.admit(&status.from)
        {
            greeted = Err(refusal.into());
        }
        match &greeted {
            Err(DialError::Refused(refusal)) => {
                self.notice_refusal(address, refusal);
                if refusal.culprit() == Some(self.me()) {
                    self.0.rejection.send_replace(Some(refusal.clone()));
                }
            }
            Err(DialError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                self.warn(format_args!("cannot talk to the peer at {address}: {error}"));
            }
            _ => {}
        }
        greeted
    }

    pub(super) async fn connection(&self, to: MemberId, lane: Lane) -> Result<Arc<Connection>> {
        let mut link = (self.0.links.lock().entry((to, lane)))
            .or_insert_with(|| {
                let (publish, link) = watch::channel(None);
                self.0.host.spawn(self.clone().run_link(to, lane, publish));
                link
            })
            .clone();
        let dialled = link.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        dialled.unwrap_or_else(|| Err(Error::unavailable("this node is stopping")))
    }

    async fn run_link(
        self,
        to: MemberId,
        lane: Lane,
        publish: watch::Sender<Option<Result<Arc<Connection>>>>,
    ) {
        let mut cause = "its address is unknown".to_string();
        let candidates = self.0.roster.lock().candidates(to);
        for address in candidates {
            match self.greet(&address, Purpose::Calls(to, lane)).await {
                Ok((stream, status)) => {
                    return self.carry(stream, status.from, lane, publish).await;
                }
                Err(error) => cause = format!("{address}: {error}"),
            }
        }
        publish.send_replace(Some(Err(Error::unavailable(format!("cannot reach {to}: {cause}")))));
        sleep(REDIAL).await;
        self.0.links.lock().remove(&(to, lane));
    }

    async fn carry(
        &self,
        stream: Box<dyn Stream>,
        peer: Introduction,
        lane: Lane,
        publish: watch::Sender<Option<Result<Arc<Connection>>>>,
    ) {
        let (queue, budget) = (SendQueue::default(), Arc::new(Semaphore::new(BUDGET_BYTES)));
        let connection = Arc::new(Connection { queue, budget, waiting: Mutex::default() });
        publish.send_replace(Some(Ok(connection.clone())));
        let (reader, writer) = tokio::io::split(stream);
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
        let replies = async {
            loop {
                let reply = self.next_frame(&mut reader, &peer, lane, Tag::Reply).await?;
                let caller = connection.waiting.lock().remove(&reply.number);
                _ = caller.map(|caller| caller.send(Ok(reply.body)));
            }
        };
        let requests = connection.queue.write_all(writer, &self.0.generation);
        let cause = self.until_failure(peer.member, replies, requests).await;
        let cause = format!("lost the connection to {}: {cause}", peer.member);

        self.0.links.lock().remove(&(peer.member, lane));
        connection.budget.close();
        for unsent in connection.queue.close() {
            let caller = connection.waiting.lock().remove(&unsent.number());
            _ = caller.map(|caller| caller.send(Err(Error::unavailable(&cause))));
        }
        let sent = std::mem::take(&mut *connection.waiting.lock());
        sent.into_values().for_each(|caller| _ = caller.send(Err(Error::in_doubt(&cause))));
    }
}
