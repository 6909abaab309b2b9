//! Changes to topics and settings: `local` makes them in one store, and `replicated` in all of a
//! cluster's. Callers have checked the permission, and every change blocks.

mod local;
mod replicated;

use lastword::{Properties, Queue, StoreConfig, Topic, TopicConfig, TopicId};

use super::{Error, Result};
use crate::model::OnProgress;
pub use replicated::until_unchanged;

/// In a cluster it runs again if another change came between.
pub type TopicEdit<'a> = &'a dyn Fn(&mut TopicConfig, &mut Properties) -> Result;
pub type StoreEdit<'a> = &'a dyn Fn(&mut StoreConfig) -> lastword::Result<()>;

/// How many replicas each queue of a topic has.
#[derive(Clone, Copy)]
pub struct Replication {
    /// Once there are that many nodes.
    pub wanted: u8,
    pub placed: u8,
}

/// What a compaction has removed from all replicas together.
pub struct Removed {
    pub messages: u64,
    pub bytes: u64,
}

pub trait Catalog {
    /// For a new topic. `None` asks for the default.
    fn plan_replication(&self, count: Option<u32>) -> Result<Replication>;

    fn replication(&self, topic: &Topic) -> Result<Replication>;

    fn create_topic(
        &self,
        name: &str,
        config: TopicConfig,
        properties: Properties,
        replicas: Replication,
    ) -> Result<TopicId>;

    /// With an `id`, it deletes no other topic that has taken the name.
    fn delete_topic(&self, name: &str, id: Option<TopicId>) -> Result;

    /// Stores all of the edit, or nothing.
    fn alter_topic(&self, topic: &Topic, edit: TopicEdit<'_>) -> Result;

    /// Returns the new settings.
    fn alter_store(&self, edit: StoreEdit<'_>) -> Result<StoreConfig>;

    fn add_queues(&self, topic: &Topic, numbers: Vec<u32>) -> Result;

    fn drop_queue(&self, topic: &Topic, number: u32) -> Result;

    fn split(&self, topic: &Topic, queue: u32) -> Result<Vec<u32>>;

    fn merge(&self, topic: &Topic, one: u32, other: u32) -> Result<Vec<u32>>;

    /// Returns the queue's new start.
    fn trim(&self, queue: &Queue, before: u64) -> Result<u64>;

    fn compact(&self, topic: &Topic, progress: OnProgress<'_>) -> Result<Removed>;
}

impl Replication {
    pub const SINGLE: Self = Self { wanted: 1, placed: 1 };

    /// For a store that is in no cluster.
    pub fn single(count: Option<u32>) -> Result<Self> {
        let text = "this is a single node, so the replication factor must be 1";
        let is_one = count.is_none_or(|count| count == 1);
        is_one.then_some(Self::SINGLE).ok_or_else(|| Error::InvalidReplicaCount(text.into()))
    }

    /// How many have a write when it is acknowledged.
    pub fn majority(self) -> u8 {
        self.placed / 2 + 1
    }
}
