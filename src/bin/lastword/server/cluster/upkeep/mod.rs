//! Work on a topic's stored messages that an operator asks for: `compact` on every replica, and what
//! `trim` must learn from a queue's leader.

mod compact;
mod trim;

pub use compact::{Compact, Compaction, Compactions};
pub use trim::{CountLiveKeys, PlanTrim, Trims, count_live_keys};
