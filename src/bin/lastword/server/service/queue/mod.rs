//! One queue as Kafka's clients use it.
//!
//! ```text
//! led        appending to it, reading it and trimming it, which only its leader may
//! leader     what that takes on a single node, and in a cluster
//! placement  which nodes hold it
//! ```

mod leader;
mod led;
mod placement;

use lastword::{Queue, TopicId};

use super::{Guard, Resource, Result};
use crate::model::Operation;
use leader::Leader;
pub use leader::{LeaderError, Sender};
pub use led::{LedQueue, PendingAppend};
pub use placement::{Placement, Placements};

/// In a cluster this node may hold none of its messages.
#[derive(Clone)]
pub struct QueueHandle {
    pub(super) queue: Queue,
    pub(super) guard: Guard,
}

impl QueueHandle {
    pub(super) fn check(&self, operation: Operation) -> Result {
        self.guard.check(operation, Resource::Topic(self.queue.topic().name()))
    }

    pub fn topic_id(&self) -> TopicId {
        self.queue.topic().id()
    }

    /// Fails unless it leads here, in the leader epoch that the caller knows of, if any.
    pub fn led(&self, known_epoch: Option<u32>) -> Result<LedQueue> {
        Ok(LedQueue { leader: Leader::of(self, known_epoch)?, handle: self.clone() })
    }

    /// `None` on a single node.
    pub fn placement(&self) -> Option<Placement> {
        Placements::of(&self.guard, self.queue.topic())?.get(self.queue.number())
    }
}
