//! This node's replicas.
//!
//! ```text
//! barrier       makes a replica safe to read: Raft's ReadIndex
//! reconciler    the only task that changes the store's topics or a replica's role
//! catalog       its part that makes the store's topics and settings match the metadata
//! roles         its part that gives each replica its role, and discards those that must go
//! supervisor    watches the queues that lead here, and hands them over
//! scrubber      reads every replica in turn, to find damage
//! shipper       sends a peer what it lacks of all the queues that lead here
//! outbox        the queues that have news for it, and when they are due
//! follower      receives that
//! disk          whether this node's disk hangs or is full
//! replicas      all of them, by queue
//! replica       one of them
//! leadership    one epoch of leading a queue: admitting appends, and committing them
//! leader_state  what it knows of its followers
//! key_locks     the keys that transactions hold in it
//! markers       ending in it the transactions that are decided
//! progress      how far one follower has come
//! ```

mod barrier;
pub(super) mod catalog;
mod disk;
mod follower;
mod key_locks;
mod leader_state;
mod leadership;
mod markers;
mod outbox;
mod progress;
mod reconciler;
mod replica;
mod replicas;
mod roles;
mod scrubber;
mod shipper;
mod supervisor;

use std::sync::Arc;

pub use barrier::{Confirm, ReadBarriers, ReadIndex};
pub use follower::{Copy, Replicate, Shipped, Survey};
pub use leadership::{COMMIT_TIME, Leadership};
pub use markers::write_markers;
pub use replica::LocalReplica;
pub use replicas::{Replicas, Retries};

/// Returns once the store matches the metadata.
pub async fn start(replicas: &Arc<Replicas>) {
    follower::serve(replicas);
    scrubber::check_at_start(replicas).await;
    replicas.host.spawn(reconciler::run(Arc::clone(replicas)));
    replicas.host.spawn(supervisor::run(Arc::clone(replicas)));
    replicas.host.spawn(scrubber::run(Arc::clone(replicas)));
    replicas.reconciled_to(replicas.topology().index).await;
}
