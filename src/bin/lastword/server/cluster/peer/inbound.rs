//! The connections that peers dial, and the handlers of their requests.

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::BufReader;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::super::host::{Accepted, Stream};
use super::super::{Error, MemberId, Result};
use super::frame::{self, BUFFER_BYTES, Frame, Outgoing, STALL, Tag};
use super::hello::{self, Answer, HELLO_BYTES, Hello, Purpose};
use super::send_queue::SendQueue;
use super::{BUDGET_BYTES, Introduction, Lane, Peers, Refusal, Rpc, Status, cost, too_large};

const MOST_CONNECTIONS: usize = 1024;
/// Of those, how many may be waiting for their hello.
const MOST_GREETINGS: usize = 128;

type Typed<R> =
    Arc<dyn Fn(MemberId, R) -> BoxFuture<'static, Result<<R as Rpc>::Reply>> + Send + Sync>;

pub(super) struct Handler {
    /// A [`Typed`], for calls from this node.
    typed: Box<dyn Any + Send + Sync>,
    /// From a request's frame to its reply's.
    framed: Box<dyn Fn(MemberId, Frame) -> BoxFuture<'static, Vec<u8>> + Send + Sync>,
    /// Each kind has its own, since the handlers of one wait for calls of another.
    budget: Arc<Semaphore>,
}

/// A failure is encoded alike whatever the type of the reply.
fn failure(number: u64, error: Error) -> Vec<u8> {
    let reply = Err::<(), _>(error);
    frame::encode((Tag::Reply, 0, number), &reply, usize::MAX).unwrap_or_default()
}

async fn answer<R: Rpc>(handler: Typed<R>, from: MemberId, request: Frame) -> Vec<u8> {
    let (number, decoded) = (request.number, frame::decode(&request.body));
    drop(request);
    let reply = match decoded {
        Ok(request) => handler(from, request).await,
        Err(error) => Err(Error::unavailable(format_args!("a peer's request is invalid: {error}"))),
    };
    frame::encode((Tag::Reply, 0, number), &reply, R::LANE.limit())
        .unwrap_or_else(|error| failure(number, too_large(error)))
}

impl Peers {
    /// Handlers run concurrently, and to their end even if the caller has gone. A kind with no
    /// handler yet is answered [`Error::Unavailable`].
    pub fn serve<R: Rpc, F: Future<Output = Result<R::Reply>> + Send + 'static>(
        &self,
        handler: impl Fn(MemberId, R) -> F + Send + Sync + 'static,
    ) {
        let typed: Typed<R> = Arc::new(move |from, request| Box::pin(handler(from, request)));
        let handler = Handler {
            typed: Box::new(typed.clone()),
            framed: Box::new(move |from, frame| Box::pin(answer::<R>(typed.clone(), from, frame))),
            budget: Arc::new(Semaphore::new(BUDGET_BYTES)),
        };
        self.0.handlers.write().insert(R::KIND, Arc::new(handler));
    }

    fn handler(&self, kind: u8) -> Result<Arc<Handler>> {
        let handler = self.0.handlers.read().get(&kind).cloned();
        handler.ok_or_else(|| Error::unavailable(format!("{} is starting or stopping", self.me())))
    }

    pub(super) fn call_self<R: Rpc>(
        &self,
        request: R,
    ) -> Result<oneshot::Receiver<Result<R::Reply>>> {
        let handler = self.handler(R::KIND)?.typed.downcast_ref::<Typed<R>>().cloned();
        let handler = handler.ok_or_else(|| Error::unavailable("two requests share a kind"))?;
        let (me, (reply, result)) = (self.me(), oneshot::channel());
        self.0.host.spawn(async move { _ = reply.send(handler(me, request).await) });
        Ok(result)
    }

    pub(super) async fn listen(self) {
        // Handlers hold the peers, so they must go when the runtime does.
        scopeguard::defer! { self.close(); }
        let connections = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        let greetings = Arc::new(Semaphore::new(MOST_GREETINGS));
        loop {
            let accepted = tokio::select! {
                biased;
                () = self.closed() => return,
                accepted = self.0.host.platform.accept() => accepted,
            };
            let places = [&connections, &greetings].map(|it| it.clone().try_acquire_owned());
            match (accepted, places) {
                (Ok(accepted), [Ok(connection), Ok(greeting)]) => {
                    let peers = self.clone();
                    self.0.host.spawn(async move {
                        peers.receive(accepted, greeting).await;
                        drop(connection);
                    });
                }
                (Ok(_), _) => self.warn("refused a peer's connection, since there are too many"),
                (Err(error), _) => {
                    self.warn(format_args!("cannot accept a peer's connection: {error}"));
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn receive(&self, accepted: Accepted, greeting: OwnedSemaphorePermit) {
        let welcomed = timeout(STALL, self.welcome(accepted)).await;
        drop(greeting);
        match welcomed {
            Ok(Ok(Some((stream, peer, lane)))) => self.answer_all(stream, peer, lane).await,
            Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                self.warn(format_args!("refused a connection to the peers' port: {error}"));
            }
            _ => {}
        }
    }

    /// Answers the hello, and returns the connection if calls are to follow.
    async fn welcome(
        &self,
        accepted: Accepted,
    ) -> io::Result<Option<(Box<dyn Stream>, Introduction, Lane)>> {
        let mut stream = accepted.await?;
        let hello = hello::receive::<Hello>(&mut stream, HELLO_BYTES).await?;
        let verdict = hello.as_ref().map_err(Refusal::clone).and_then(|hello| self.judge(hello));
        let answer: Answer = verdict.map(|()| {
            let stage = self.0.stage.lock().clone();
            Status { from: self.introduction(), stage }
        });
        if let Err(refusal) = &answer {
            let from = hello.as_ref().ok().and_then(|hello| hello.from.as_ref());
            self.notice_refusal(from.map_or("an unknown address", |it| &it.address), refusal);
        }
        hello::send(&mut stream, &answer).await?;
        Ok(match (hello, answer) {
            (Ok(Hello { from: Some(peer), purpose: Purpose::Calls(_, lane) }), Ok(_)) => {
                Some((stream, peer, lane))
            }
            _ => None,
        })
    }

    fn judge(&self, hello: &Hello) -> Result<(), Refusal> {
        let me = self.me();
        let (Purpose::Probe(wanted) | Purpose::Calls(MemberId { node: wanted, .. }, _)) =
            hello.purpose;
        if wanted != me.node {
            return Err(Refusal::OtherNode { wanted, found: me.node });
        }
        match (&hello.from, hello.purpose) {
            (None, _) => Ok(()),
            (Some(peer), Purpose::Probe(_)) => self.0.roster.lock().check(peer),
            (Some(peer), Purpose::Calls(to, _)) => {
                self.admit(peer)?;
                if to == me { Ok(()) } else { Err(Refusal::OtherIncarnation(me)) }
            }
        }
    }

    async fn answer_all(&self, stream: Box<dyn Stream>, peer: Introduction, lane: Lane) {
        let queue = Arc::new(SendQueue::default());
        scopeguard::defer! { queue.close(); }
        let (reader, writer) = tokio::io::split(stream);
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
        let refusals = Arc::new(Semaphore::new(1024));
        let requests = async {
            loop {
                let request = self.next_frame(&mut reader, &peer, lane, Tag::Request).await?;
                let number = request.number;
                if let Err(error) = self.dispatch(peer.member, request, queue.clone()) {
                    let _share = refusals.clone().acquire_owned().await.ok();
                    _ = queue.send(Outgoing { bytes: failure(number, error), _share }).await;
                }
            }
        };
        let replies = queue.write_all(writer, &self.0.generation);
        self.until_failure(peer.member, requests, replies).await;
    }

    fn dispatch(&self, from: MemberId, request: Frame, replies: Arc<SendQueue>) -> Result {
        let handler = self.handler(request.kind)?;
        let share = handler.budget.clone().try_acquire_many_owned(cost(request.body.len()));
        let share = share.map_err(|_| Error::unavailable(format!("{} is too busy", self.me())))?;
        let reply = (handler.framed)(from, request);
        self.0.host.spawn(async move {
            _ = replies.send(Outgoing { bytes: reply.await, _share: Some(share) }).await;
        });
        Ok(())
    }
}
