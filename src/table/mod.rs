//! Following the table: a watch gives its changes, and a view keeps a copy of it.
//!
//! Both are a snapshot and then a consumer that starts at the snapshot's checkpoint, which is why
//! nothing is lost or repeated at the join.

mod entries;
mod follower;
mod hidden;
mod origins;
mod shown;
mod view;
mod watch;

use bytes::Bytes;

pub use view::TableView;
pub use watch::{Watch, WatchOptions};

use crate::config::Routing;
use crate::message::{Message, MessageRef};

/// What a [`Watch`], or a listener of a [`TableView`], is told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TableEvent {
    /// The message's key has this value.
    Put(Message),
    /// A key has gone.
    #[non_exhaustive]
    Removed {
        /// The key.
        key: Bytes,
        /// The queue that it was last in. Under manual routing it may still be live in others.
        queue: u32,
    },
    /// All current values have been given, and what follows are changes. It comes once.
    CaughtUp,
}

impl TableEvent {
    fn removal(message: MessageRef<'_>) -> Self {
        let key = Bytes::copy_from_slice(message.key().unwrap_or_default());
        Self::Removed { key, queue: message.queue() }
    }
}

/// Which of a topic's tables a message belongs to: under manual routing each queue is one.
fn table_of(routing: Routing, message: &MessageRef<'_>) -> u32 {
    if routing == Routing::Manual { message.queue() } else { 0 }
}
