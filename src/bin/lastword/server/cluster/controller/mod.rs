//! What Raft's leader decides for the whole cluster.
//!
//! ```text
//! liveness   which members are up
//! elections  which replica leads a queue
//! balancer   where replicas and leaders should be
//! ```
//!
//! Each works from the metadata alone, so another controller can take over at any moment. None is
//! trusted with safety: a command that is out of date is ignored when it is applied.

mod balancer;
mod elections;
mod liveness;

use std::sync::Arc;

use super::replication::Replicas;
pub use balancer::is_balanced;
pub use liveness::{Heartbeat, Heartbeats};

/// Runs the controller whenever this node leads Raft.
pub fn start(replicas: &Arc<Replicas>) -> Arc<Heartbeats> {
    let (heartbeats, replicas) = (Heartbeats::new(replicas), Arc::clone(replicas));
    let (shared, mut controller) = (Arc::clone(&heartbeats), replicas.consensus.controller());
    replicas.host.clone().spawn(async move {
        loop {
            let is_here = controller.borrow_and_update().is_some_and(|it| it.member == replicas.me);
            let control = async {
                tokio::join!(
                    biased;
                    liveness::run(&replicas, &shared),
                    elections::run(&replicas, &shared),
                    balancer::run(&replicas),
                )
            };
            tokio::select! {
                biased;
                changed = controller.changed() => if changed.is_err() { return },
                _ = control, if is_here => {}
            }
        }
    });
    heartbeats
}
