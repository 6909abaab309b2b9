//! Following the table: a watch gives its changes, and a view keeps a copy of it.
//!
//! Both scan a snapshot, and then run a consumer from the snapshot's checkpoint, so nothing is lost
//! or repeated in between. A `view` is a `view_map` and its `updater`. Two things change the table
//! without a message, and both need them: `log_starts` and `unconfirmed_expiry`.
//!
//! A `watch` has a `watch_reader`, whose `event_filter` keeps `delivered_keys`, and a `read_ahead`,
//! which keeps the `watch_token`. `watch_options` opens one, with `resume` if it has a token.

mod async_watch;
mod delivered_keys;
mod event_filter;
mod log_starts;
mod read_ahead;
mod resume;
mod unconfirmed_expiry;
mod updater;
mod view;
mod view_map;
mod watch;
mod watch_options;
mod watch_reader;
mod watch_token;

use bytes::Bytes;

pub use async_watch::AsyncWatch;
pub use view::TableView;
pub use watch::Watch;
pub use watch_options::WatchOptions;
pub use watch_token::WatchToken;

use crate::config::Routing;
use crate::message::{Message, MessageRef};

/// An event from a [`Watch`], or for a listener of a [`TableView`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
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
        /// Why it has gone.
        reason: RemovalReason,
    },
    /// All current values have been given, and what follows are changes. It comes once. For a
    /// resumed watch, all changes up to when it was opened have been given.
    CaughtUp,
}

/// Why a key has left a [`Watch`] or a [`TableView`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum RemovalReason {
    /// A writer deleted it.
    Deleted,
    /// Its time to live ended.
    Expired,
    /// Retention or a trim passed its value, or its queue was dropped.
    Trimmed,
    /// It has a new value, without the tag that the watch asks for.
    TagChanged,
    /// A view fell so far behind that the key's tombstone had been dropped.
    Unknown,
}

impl RemovalReason {
    fn of_tombstone(tombstone: MessageRef<'_>) -> Self {
        if tombstone.is_expiry() { Self::Expired } else { Self::Deleted }
    }
}

impl TableEvent {
    fn removal(message: MessageRef<'_>, reason: RemovalReason) -> Self {
        let key = Bytes::copy_from_slice(message.key().unwrap_or_default());
        Self::Removed { key, queue: message.queue(), reason }
    }
}

/// Which of a topic's tables a queue belongs to: under manual routing each queue is one.
fn table_of(routing: Routing, queue: u32) -> u32 {
    if routing == Routing::Manual { queue } else { 0 }
}
