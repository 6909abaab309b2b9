//! The types with which openraft is used.

use std::fmt;

use lastword::Bytes;
use openraft::type_config::alias;
use openraft_rt::deterministic_rng::DeterministicRng;
use serde::{Deserialize, Serialize};

use super::super::metadata::Applied;
use super::super::{MemberId, Result};
use super::storage::Machine;

/// Its randomness comes from a seed, so that a simulation replays.
pub type Runtime = DeterministicRng<openraft::TokioRuntime>;

openraft::declare_raft_types!(
    pub Types:
        D = Proposal,
        R = Outcome,
        NodeId = MemberId,
        Node = String,
        LeaderId = openraft::impls::leader_id_std::LeaderId<u64, MemberId>,
        AsyncRuntime = Runtime,
);

pub type Raft = openraft::Raft<Types, Machine>;
pub type Metrics = openraft::RaftMetrics<Types>;
pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type RaftVote = alias::VoteOf<Types>;
pub type Membership = alias::StoredMembershipOf<Types>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub type Snapshot = alias::SnapshotOf<Types, Bytes>;

/// An encoded command. It is never shown, since it may hold a password's verifier.
#[derive(Clone, Serialize, Deserialize)]
pub struct Proposal(pub Bytes);

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome(pub Result<Applied>);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a command of {} bytes", self.0.len())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// About what an entry costs to store or to send.
pub fn weight(entry: &Entry) -> usize {
    match &entry.payload {
        openraft::EntryPayload::Normal(Proposal(bytes)) => 128 + bytes.len(),
        _ => 128,
    }
}
