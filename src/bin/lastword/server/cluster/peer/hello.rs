//! How a connection begins: each side sends the magic and one frame.
//!
//! The frame starts with the sender's [`Versions`], whose encoding never changes. The rest is a
//! [`Hello`] from the side that dialled, and an [`Answer`] from the other.

use std::collections::BTreeMap;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::super::metadata::Members;
use super::super::{ClusterId, MemberId, NodeId};
use super::Lane;
use super::frame::{self, Tag, invalid};

const MAGIC: &[u8] = b"lastword";
const VERSIONS: Versions = Versions { oldest: 1, newest: 1 };
pub const HELLO_BYTES: usize = 1 << 10;
pub const ANSWER_BYTES: usize = 256 << 10;

/// The versions of the protocol that a node speaks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Versions {
    pub oldest: u16,
    pub newest: u16,
}

/// What a process says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Introduction {
    pub member: MemberId,
    pub cluster: Option<ClusterId>,
    pub address: String,
    /// Random, and new at each start.
    pub run: u64,
    /// The generation at which it found its directory.
    pub started_at: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// `None` if the sender's store will not open.
    pub from: Option<Introduction>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// To get the answer and no more.
    Probe(NodeId),
    Calls(MemberId, Lane),
}

pub type Answer = Result<Status, Refusal>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub from: Introduction,
    pub stage: Stage,
}

/// How far a node is on its way into a cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Stage {
    /// It has never been in one.
    Blank {
        peers: BTreeMap<NodeId, String>,
        has_data: bool,
        /// Whether it keeps its incarnation over a restart.
        is_stored: bool,
    },
    /// It was in one, and has lost what it knew of it.
    Lost,
    Joined {
        charter: Charter,
        controller: Option<(MemberId, String)>,
    },
}

/// What a cluster was founded with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Charter {
    pub cluster: ClusterId,
    pub founder: NodeId,
    pub members: Members,
}

/// Why a member is one no longer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Departure {
    Removed,
    Replaced,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error(
        "the versions of the peers' protocol are incompatible: {}..={} and {}..={}; upgrade one \
         release at a time", .0.oldest, .0.newest, .1.oldest, .1.newest
    )]
    Version(Versions, Versions),
    #[error("{0} belongs to the cluster {1}, and {2} to another cluster, {3}")]
    OtherCluster(MemberId, ClusterId, MemberId, ClusterId),
    #[error("{0} has not joined the cluster yet")]
    NotJoined(MemberId),
    #[error("the address given for node {wanted} is that of node {found}; correct --peers")]
    OtherNode { wanted: NodeId, found: NodeId },
    #[error("{0} has come back with another directory, as a new member")]
    OtherIncarnation(MemberId),
    #[error("{0} was removed from the cluster; to add it again, start it with an empty directory")]
    Removed(MemberId),
    #[error("{0} was replaced by another directory with its id, so this one is out of date")]
    Replaced(MemberId),
    #[error("the directory of {0} is older than one that it has had, so it must be copied afresh")]
    RolledBack(MemberId),
}

impl Refusal {
    /// The member that must stop because of it.
    pub fn culprit(&self) -> Option<MemberId> {
        match self {
            Self::Removed(it) | Self::Replaced(it) | Self::RolledBack(it) => Some(*it),
            _ => None,
        }
    }
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), body: &impl Serialize) -> io::Result<()> {
    let frame = frame::encode((Tag::Hello, 0, 0), &(VERSIONS, body), ANSWER_BYTES)?;
    frame::write(stream, &[MAGIC, &frame].concat()).await
}

pub async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<Result<T, Refusal>> {
    if frame::read_bytes(stream, MAGIC.len()).await? != MAGIC {
        return Err(invalid("it is not a lastword peer, or only one side uses TLS"));
    }
    let frame = frame::read(stream, limit).await?;
    let (theirs, rest) = postcard::take_from_bytes::<Versions>(&frame.body).map_err(invalid)?;
    if theirs.oldest > VERSIONS.newest || theirs.newest < VERSIONS.oldest {
        return Ok(Err(Refusal::Version(VERSIONS, theirs)));
    }
    frame::decode(rest).map(Ok)
}
