//! Raft's log, vote and snapshot, and the member's identity, in a host table of the node's store.
//!
//! ```text
//! table    the rows, and reading them back
//! writer   writes rows in order, many to a sync
//! log      the log, which is also held in memory
//! machine  the state, which is only in memory, and its snapshots
//! witness  a second table, which tells a store that has lost the first from one that never had it
//! ```

mod log;
mod machine;
mod table;
mod witness;
mod writer;

pub use log::Log;
pub use machine::{Machine, Published, replay};
pub use table::{Found, Identity, Stored, forget, is_member, load};
pub use witness::Witness;
pub use writer::Writer;
