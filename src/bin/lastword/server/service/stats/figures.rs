//! The figures of each queue, from this store or from the nodes that hold the queue.

use std::sync::{Arc, mpsc};

use lastword::Topic;

use super::super::{Guard, table::consistency};
use crate::server::cluster::peer::Rpc;
use crate::server::cluster::reads::{Figures, Measure, Measured};

/// Each queue of a topic by its number, with `None` if no node that holds it has answered.
pub type QueueFigures<F> = Vec<(u32, Option<F>)>;

/// One result for each of `topics`. In a cluster it asks each node once, and waits for it.
pub fn of_topics<F: Figures>(
    guard: &Guard,
    topics: &[&Topic],
    is_stale: bool,
) -> Vec<lastword::Result<QueueFigures<F>>>
where
    Measure<F>: Rpc<Reply = Measured<F>>,
{
    let Some(node) = guard.cluster() else {
        let numbered = |all: Vec<F>| all.into_iter().map(|it| (it.place().0, Some(it))).collect();
        return topics.iter().map(|topic| F::of(topic).map(numbered)).collect();
    };
    // The metrics' own listener calls this inside its runtime, where no other may be entered.
    let (reads, ids) = (Arc::clone(&node.reads), topics.iter().map(|it| it.id()).collect());
    let (reply, answer) = mpsc::channel();
    node.host.spawn(async move { _ = reply.send(reads.figures(ids, consistency(is_stale)).await) });
    let mut all = answer.recv().unwrap_or_default();
    let take = |topic: &&Topic| match all.remove(&topic.id()) {
        Some(queues) => Ok(queues.into_iter().collect()),
        None => Ok(topic.queues()?.iter().map(|queue| (queue.number(), None)).collect()),
    };
    topics.iter().map(take).collect()
}
