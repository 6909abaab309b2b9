//! Reading from any node.
//!
//! ```text
//! look_up   one key
//! rows      ranges, histories and pages by offset: a merge of one cursor for each member
//! watch     the same for a table's changes
//! consumer  the same for a topic's messages
//! member    a consumer whose queues its group assigns
//! figures   statistics and counters
//! parts     the cursors of one read, at the node that the client talks to
//! cursors   a cursor at the member that holds its queues, and the calls that page through it
//! route     which member reads which queues, and what to do when it fails
//! held      the replicas that one read uses on that member
//! pages     a task that makes pages, one ahead of their reader
//! queries   what a read asks for, and how one store answers it
//! ```
//!
//! A cursor covers a fixed set of queues. When a replica moves, a member fails or the topic's queues
//! change, all cursors of the read are closed, and others are opened where the client has got to.

mod consumer;
mod cursors;
mod figures;
mod held;
mod look_up;
mod member;
mod pages;
mod parts;
pub mod queries;
mod route;
mod rows;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lastword::{Topic, TopicId};
use serde::{Deserialize, Serialize};

use super::Result;
use super::peer::Rpc;
use super::replication::{ReadBarriers, Replicas};
pub use consumer::{Batch, Polled};
pub use cursors::{CursorCall, CursorReply};
pub use figures::{Figures, Measure, Measured};
pub use look_up::{Found, LookUp, Wanted};
pub use member::GroupMember;
pub use pages::Pages;
use queries::{ConsumeQuery, WatchQuery};
use route::{Route, Scope};
pub use watch::Watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Consistency {
    /// It sees every write that was acknowledged before it began.
    Linearizable,
    /// It sees what one replica has, and needs no majority.
    Stale,
}

pub struct Reads {
    replicas: Arc<Replicas>,
    barriers: Arc<ReadBarriers>,
    cursors: cursors::Cursors,
}

impl Reads {
    pub fn start(replicas: &Arc<Replicas>, barriers: &Arc<ReadBarriers>) -> Arc<Self> {
        let (replicas, barriers) = (Arc::clone(replicas), Arc::clone(barriers));
        let reads = Arc::new(Self { replicas, barriers, cursors: Default::default() });
        look_up::serve(&reads);
        cursors::serve(&reads);
        figures::serve(&reads.replicas);
        reads
    }

    /// It goes on while replicas move, and fails if no replica of a queue gets its changes.
    pub async fn watch(
        self: &Arc<Self>,
        topic: &Topic,
        query: WatchQuery,
        consistency: Consistency,
    ) -> Result<Watch> {
        watch::open(self, topic, query, consistency).await
    }

    /// The first batch has no messages, and each later one moves the checkpoint.
    pub fn consume(
        self: &Arc<Self>,
        topic: &Topic,
        query: ConsumeQuery,
        consistency: Consistency,
    ) -> Pages<Batch> {
        consumer::open(self, topic, query, consistency)
    }

    /// For each of these topics that exists, each queue's figures, or `None` if no member gives them.
    /// They are its leader's, or else those of the replica that is furthest ahead. A stale read
    /// prefers this node's.
    pub async fn figures<F: Figures>(
        &self,
        topics: BTreeSet<TopicId>,
        consistency: Consistency,
    ) -> BTreeMap<TopicId, BTreeMap<u32, Option<F>>>
    where
        Measure<F>: Rpc<Reply = Measured<F>>,
    {
        figures::gather(self, topics, consistency).await
    }

    /// Resolves once no other node has a cursor here for a read that ends by itself.
    pub async fn drained(&self) {
        self.cursors.drained().await;
    }

    /// How many members a read of all of a topic would go to now.
    pub fn readers(&self, topic: &Topic) -> usize {
        let route = Route::new(&self.replicas, topic, Consistency::Linearizable);
        route.plan(Scope::Topic).map_or(1, |plan| plan.shares.len())
    }

    /// Makes sure that this node knows of every queue. No barrier tells of one that was added.
    async fn learn_queues(&self, consistency: Consistency) -> Result {
        match consistency {
            Consistency::Linearizable => self.replicas.consensus.sync().await,
            Consistency::Stale => Ok(()),
        }
    }
}
