//! The public handles. Each is a thin wrapper around an inner type from the layers below, together
//! with the [`CloseGuard`](crate::store::CloseGuard) that keeps the store open.

mod group;
mod history;
mod host_table;
mod hosted_group;
mod producer;
mod queue;
mod replica;
mod selection;
mod snapshot;
mod sorted_scan;
mod store;
mod topic;
mod transaction;

pub use group::{Group, GroupHold};
pub use history::History;
pub use host_table::HostTable;
pub use hosted_group::HostedGroup;
pub use producer::TransactionalProducer;
pub use queue::Queue;
pub use replica::{Install, Replica};
pub use selection::Selection;
pub use snapshot::{Scan, Snapshot};
pub use sorted_scan::SortedScan;
pub use store::Store;
pub use topic::Topic;
pub use transaction::{Destination, Transaction};
