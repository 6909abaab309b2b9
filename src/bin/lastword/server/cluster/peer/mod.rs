//! Calls between nodes.
//!
//! ```text
//! messages    every request, with its reply and its lane
//! frame       the bytes on a connection
//! send_queue  the frames that wait to be written to it
//! hello       how a connection begins, and why one is refused
//! roster      where members are, and which may not be talked to
//! outbound    the connections that this node dials
//! inbound     those that it accepts, and the handlers
//! ```

pub mod frame;
pub mod hello;
mod inbound;
pub mod messages;
mod notices;
mod outbound;
mod roster;
mod send_queue;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lastword::ErrorKind;
use parking_lot::{Mutex, RwLock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::host::Host;
use super::{ClusterId, Error, MemberId, NodeId, Result};
use frame::{Frame, Outgoing, Tag};
pub use hello::{Charter, Departure, Introduction, Refusal, Stage, Status};
pub use notices::Notices;
pub use outbound::{DialError, probe_unnamed};
use roster::Roster;
pub use roster::Seen;

/// What the calls in flight may cost: on one connection, and at the handler of one kind.
const BUDGET_BYTES: usize = 256 << 20;

pub trait Rpc: Serialize + DeserializeOwned + Send + 'static {
    type Reply: Serialize + DeserializeOwned + Send + 'static;
    const KIND: u8;
    const LANE: Lane;
}

/// Each has its own connections, so that heartbeats never queue behind shipments, nor those behind
/// copies or what clients read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    Control,
    Data,
    Bulk,
    Reads,
}

impl Lane {
    /// The most bytes of a request or a reply.
    pub const fn limit(self) -> usize {
        match self {
            Self::Control => 16 << 20,
            Self::Data | Self::Bulk | Self::Reads => 192 << 20,
        }
    }
}

/// Counts the durable writes of a member's Raft state. Its peers remember the count, and so notice
/// a directory that has gone back.
#[derive(Clone, Default)]
pub struct Generation(Arc<AtomicU64>);

impl Generation {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    pub fn set(&self, generation: u64) {
        self.0.store(generation, Ordering::Release);
    }
}

pub struct PeersConfig {
    pub me: MemberId,
    pub addresses: BTreeMap<NodeId, String>,
    pub stage: Stage,
    pub generation: u64,
    pub seen: BTreeMap<MemberId, Seen>,
}

#[derive(Clone)]
pub struct Peers(Arc<Inner>);

struct Inner {
    host: Host,
    /// Without the cluster, which is in the stage.
    introduction: Introduction,
    stage: Mutex<Stage>,
    generation: Generation,
    roster: Mutex<Roster>,
    links: Mutex<BTreeMap<(MemberId, Lane), outbound::Link>>,
    handlers: RwLock<BTreeMap<u8, Arc<inbound::Handler>>>,
    next_call: AtomicU64,
    /// Why a peer has said that this member must stop.
    rejection: watch::Sender<Option<Refusal>>,
    is_closed: watch::Sender<bool>,
    notices: Notices,
}

/// What a call takes from a budget, which so bounds the number of calls as well.
fn cost(bytes: usize) -> u32 {
    (bytes + (8 << 10)) as u32
}

fn too_large(error: io::Error) -> Error {
    Error::refused(ErrorKind::TooLarge, format_args!("cannot send it between nodes: {error}"))
}

impl Peers {
    /// Begins to accept connections.
    pub fn start(config: PeersConfig, host: Host) -> Self {
        let PeersConfig { me, addresses, stage, generation, seen } = config;
        let address = addresses.get(&me.node).cloned().unwrap_or_default();
        let mut roster = Roster::default();
        (roster.configured, roster.seen) = (addresses, seen);
        let peers = Self(Arc::new(Inner {
            introduction: Introduction {
                member: me,
                cluster: None,
                address,
                run: host.random(),
                started_at: generation,
            },
            host,
            stage: Mutex::new(stage),
            generation: Generation(Arc::new(generation.into())),
            roster: Mutex::new(roster),
            links: Mutex::default(),
            handlers: RwLock::default(),
            next_call: AtomicU64::new(0),
            rejection: watch::Sender::new(None),
            is_closed: watch::Sender::new(false),
            notices: Notices::default(),
        }));
        peers.0.host.spawn(peers.clone().listen());
        peers
    }

    pub fn me(&self) -> MemberId {
        self.0.introduction.member
    }

    /// To [`me`](Self::me) it calls the handler directly. It fails with [`Error::Unavailable`] if
    /// the request surely was not delivered, and with [`Error::InDoubt`] if it may have been.
    pub async fn call<R: Rpc>(
        &self,
        to: MemberId,
        request: R,
        timeout: Duration,
    ) -> Result<R::Reply> {
        let deadline = Instant::now() + timeout;
        let silent = || Error::in_doubt(format_args!("{to} did not answer within {timeout:.1?}"));
        if to == self.me() {
            let reply = timeout_at(deadline, self.call_self(request)?).await;
            return reply.ok().and_then(Result::ok).unwrap_or_else(|| Err(silent()));
        }
        let number = self.0.next_call.fetch_add(1, Ordering::Relaxed);
        let bytes = frame::encode((Tag::Request, R::KIND, number), &request, R::LANE.limit());
        let bytes = bytes.map_err(too_large)?;
        drop(request);
        let ready = timeout_at(deadline, async {
            let connection = self.connection(to, R::LANE).await?;
            Ok::<_, Error>((connection.reserve(bytes.len()).await, connection))
        });
        let (_share, connection) = ready.await.map_err(|_| silent().repeatable())??;
        let reply = timeout_at(deadline, connection.exchange(number, Outgoing { bytes, _share }));
        let reply = reply.await.map_err(|_| silent())??;
        frame::decode(&reply)
            .map_err(|error| Error::in_doubt(format_args!("{to}'s reply is invalid: {error}")))?
    }

    /// This node's own entry in `--peers`.
    pub fn address(&self) -> &str {
        &self.0.introduction.address
    }

    pub fn generation(&self) -> &Generation {
        &self.0.generation
    }

    pub fn seen(&self) -> BTreeMap<MemberId, Seen> {
        self.0.roster.lock().seen.clone()
    }

    pub fn set_stage(&self, stage: Stage) {
        *self.0.stage.lock() = stage;
    }

    pub fn set_address(&self, member: MemberId, address: &str) {
        self.0.roster.lock().addresses.insert(member, address.into());
    }

    /// Its connections end at their next frame, and it is refused from then on.
    pub fn depart(&self, member: MemberId, departure: Departure) {
        let mut roster = self.0.roster.lock();
        roster.depart(member, departure);
        if let Err(refusal) = roster.check_present(self.me()) {
            self.0.rejection.send_replace(Some(refusal));
        }
    }

    /// Resolves if this member must stop.
    pub async fn rejection(&self) -> Refusal {
        let mut rejection = self.0.rejection.subscribe();
        loop {
            if let Some(refusal) = rejection.borrow_and_update().clone() {
                return refusal;
            }
            _ = rejection.changed().await;
        }
    }

    /// Logs it, unless it was logged lately.
    pub fn warn(&self, text: impl Display) {
        self.0.notices.warn(text);
    }

    /// Ends all connections, and accepts no more.
    pub fn close(&self) {
        self.0.is_closed.send_replace(true);
        let handlers = std::mem::take(&mut *self.0.handlers.write());
        drop(handlers);
    }

    pub async fn closed(&self) {
        _ = self.0.is_closed.subscribe().wait_for(|it| *it).await;
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        match &*self.0.stage.lock() {
            Stage::Joined { charter, .. } => Some(charter.cluster),
            Stage::Blank { .. } | Stage::Lost => None,
        }
    }

    fn introduction(&self) -> Introduction {
        Introduction { cluster: self.cluster(), ..self.0.introduction.clone() }
    }

    /// Whether calls may pass between this node and a peer. One that is not in the membership is
    /// admitted, since this node may be the last to learn of it.
    fn admit(&self, peer: &Introduction) -> Result<(), Refusal> {
        let ours = self.cluster().ok_or(Refusal::NotJoined(self.me()))?;
        let theirs = peer.cluster.ok_or(Refusal::NotJoined(peer.member))?;
        if ours != theirs {
            return Err(Refusal::OtherCluster(self.me(), ours, peer.member, theirs));
        }
        let mut roster = self.0.roster.lock();
        roster.check(peer).map(|()| roster.meet(peer))
    }

    fn notice_refusal(&self, address: &str, refusal: &Refusal) {
        // That one is part of every start.
        if !matches!(refusal, Refusal::NotJoined(_)) {
            self.warn(format_args!("refused a connection with the peer at {address}: {refusal}"));
        }
    }

    /// The next frame that is not a beat. It must have the given tag.
    async fn next_frame(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        peer: &Introduction,
        lane: Lane,
        tag: Tag,
    ) -> io::Result<Frame> {
        loop {
            let frame = frame::read(stream, lane.limit()).await?;
            let mut roster = self.0.roster.lock();
            roster.check_present(peer.member).map_err(io::Error::other)?;
            match frame.tag {
                Tag::Beat => roster.advance(peer, frame.number),
                found if found == tag => return Ok(frame),
                _ => return Err(frame::invalid("a frame is out of place")),
            }
        }
    }

    /// Runs both halves of a connection, and says why it has ended.
    async fn until_failure(
        &self,
        peer: MemberId,
        reading: impl Future<Output = io::Result<()>>,
        writing: impl Future<Output = io::Result<()>>,
    ) -> io::Error {
        let ended = tokio::select! {
            biased;
            () = self.closed() => Ok(()),
            ended = reading => ended,
            ended = writing => ended,
        };
        let error = ended.err().unwrap_or_else(|| io::Error::other("this node is stopping"));
        if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::TimedOut) {
            self.warn(format_args!("closed a connection with {peer}: {error}"));
        }
        error
    }
}
