//! Transactions across queues and groups' offsets. One entry of Raft decides each.
//!
//! ```text
//! producers  Kafka's transactions, which a client sends a piece at a time
//! one_shot   those that come whole, with conditions
//! parts      what the leader of each of their queues does
//! markers    has every leader write the markers of what is decided, and reports them
//! timeouts   aborts what has been open for too long, and forgets idle producers
//! ```

mod markers;
mod one_shot;
mod parts;
mod producers;
mod timeouts;

use std::sync::Arc;
use std::time::Duration;

use lastword::TransactionId;
use tokio::time::timeout;

use super::consensus::Consensus;
use super::replication::{ReadBarriers, Replicas};
pub use one_shot::{OneShots, Operation, Unmet};
pub use parts::{AwaitPart, Prepare, Prepared};
pub use producers::Producers;

/// How long an answer waits for a transaction's markers.
const MARKER_TIME: Duration = Duration::from_secs(5);

pub fn start(replicas: &Arc<Replicas>, barriers: &Arc<ReadBarriers>) -> (Producers, OneShots) {
    parts::serve(replicas, barriers);
    markers::start(replicas);
    replicas.host.spawn(timeouts::run(replicas.consensus.clone()));
    (Producers::new(replicas), OneShots::new(replicas))
}

/// Whether all the markers of a transaction that is not open have been committed in time.
async fn await_markers(consensus: &Consensus, id: TransactionId) -> bool {
    let mut state = consensus.state();
    let marked = state.wait_for(|state| !state.transactions.decided.contains_key(&id));
    timeout(MARKER_TIME, marked).await.is_ok_and(|it| it.is_ok())
}
