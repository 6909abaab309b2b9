//! What Raft replicates to every node, and the commands that change it.
//!
//! ```text
//! topology      members, settings, host tables and topics
//! topic         one topic: its settings, queues, splits and merges
//! queue         one queue: its epoch, leader and replicas
//! groups        consumer groups, their offsets and their members
//! transactions  those that have not ended everywhere, and their producers
//! placement     which members get a new queue
//! ```
//!
//! Applying a command reads no clock and no disk, so every node reaches the same state. A command
//! that is refused changes nothing. Both types are stored, so their encoding is a format: add
//! variants at the end.

pub mod groups;
mod placement;
mod queue;
mod topic;
mod topology;
mod transactions;

use std::sync::Arc;

use lastword::{ProducerEpoch, TransactionId};
use serde::{Deserialize, Serialize};

use super::Result;
use groups::{GroupCommand, GroupTable, Refusal};
pub use placement::{Counts, Load};
pub use queue::{QueueChange, QueueState, Standing};
pub use topic::{Adopted, NewTopic, Reshape, TopicChange, TopicState};
pub use topology::{ClientAddresses, Member, Members, Row, Topology, TopologyCommand, Versioned};
pub use transactions::{Additions, Open, ProducerChange, ProducerCommand};
pub use transactions::{TransactionCommand, TransactionTable};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// It is copied on write, so that readers keep one while they block.
    pub topology: Arc<Topology>,
    pub groups: GroupTable,
    pub transactions: TransactionTable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Topology(TopologyCommand),
    Groups(GroupCommand),
    Transactions(TransactionCommand),
}

/// What a command gives its proposer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Applied {
    Done,
    /// The outcome of each step in a batch of the groups' coordinator.
    Steps(Vec<Result<(), Refusal>>),
    /// A transactional producer's epoch.
    Producer(ProducerEpoch),
    Began(TransactionId),
}

impl State {
    /// `index` is that of the command's entry in Raft's log.
    pub fn apply(&mut self, index: u64, command: Command) -> Result<Applied> {
        match command {
            Command::Topology(command) => {
                Arc::make_mut(&mut self.topology).apply(index, command)?;
                self.groups.follow(&self.topology);
                Ok(Applied::Done)
            }
            Command::Groups(command) => self.groups.apply(&self.topology, command),
            Command::Transactions(command) => {
                self.transactions.apply(index, command, &self.topology, &mut self.groups)
            }
        }
    }

    /// Follows an entry that changes Raft's membership, voters and learners alike.
    pub fn set_members(&mut self, index: u64, members: Members) {
        Arc::make_mut(&mut self.topology).set_members(index, members);
        self.groups.follow(&self.topology);
    }
}

impl From<TopologyCommand> for Command {
    fn from(command: TopologyCommand) -> Self {
        Self::Topology(command)
    }
}

impl From<TransactionCommand> for Command {
    fn from(command: TransactionCommand) -> Self {
        Self::Transactions(command)
    }
}
