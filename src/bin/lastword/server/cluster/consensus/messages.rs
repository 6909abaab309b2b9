//! Raft's requests between nodes, and those that nodes make of the controller.

use std::time::Duration;

use lastword::Bytes;
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::{Deserialize, Serialize};

use super::super::{MemberId, NodeId};
use super::types::{Outcome, Proposal, RaftVote, SnapshotMeta, Types};

#[derive(Serialize, Deserialize)]
pub struct Append {
    pub request: AppendEntriesRequest<Types>,
    /// How long ago a majority was last known to be behind a controller.
    pub quorum_age: Option<Duration>,
}

pub type Appended = StreamAppendResult<Types>;

#[derive(Serialize, Deserialize)]
pub enum Vote {
    Pre(VoteRequest<Types>),
    Real(VoteRequest<Types>),
}

pub type Voted = VoteResponse<Types>;

#[derive(Serialize, Deserialize)]
pub struct TransferLeader(pub TransferLeaderRequest<Types>);

pub type Transferred = TransferLeaderResponse<Types>;

#[derive(Serialize, Deserialize)]
pub struct SnapshotPart {
    pub vote: RaftVote,
    pub meta: SnapshotMeta,
    pub offset: u64,
    pub bytes: Bytes,
    pub is_last: bool,
}

/// `None` until the last part.
pub type Installed = Option<SnapshotResponse<Types>>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Propose(pub Proposal);

/// The entry's index, and what applying it gave.
pub type Proposed = (u64, Outcome);

/// Asks for an index that all committed entries are at or below.
#[derive(Serialize, Deserialize)]
pub struct ReadIndex;

/// The reply is the index of an entry that has the change.
#[derive(Clone, Serialize, Deserialize)]
pub enum ChangeMembers {
    /// The sender is at this address, and takes the place of any member with its node's id.
    Join(String),
    Add(NodeId, String),
    Remove(MemberId),
}

/// Its hello tells the peer where the sender is, and the sender whether it is still a member.
#[derive(Serialize, Deserialize)]
pub struct Ping;
