//! The metrics of a cluster. Each node reports the lag of the queues that lead there.

use std::fmt;

use super::Page;
use crate::model::{ClusterStatus, NodeStatus, QueueStatus};

pub fn encode(page: &mut Page, status: &ClusterStatus) -> fmt::Result {
    let mut gauge = |name, help, value: usize| page.gauge(name, help, value as u64);
    let is_controller = status.controller == Some(status.node);
    gauge("cluster_has_majority", "0 if this node is cut off.", status.has_majority.into())?;
    gauge("cluster_is_controller", "1 on the node that chooses leaders.", is_controller.into())?;
    gauge("cluster_queues_leaderless", "With no leader that is up.", status.leaderless)?;
    let help = "With fewer sound replicas up than they should have.";
    gauge("cluster_queues_short_of_replicas", help, status.short_of_replicas)?;
    gauge("cluster_queues_moving", "On their way to other nodes.", status.moving)?;

    let mut per_node = |name, help, value: fn(&NodeStatus) -> usize| {
        page.gauges(
            name,
            help,
            status.nodes.iter().map(|it| ([("node", it.node)], value(it) as u64)),
        )
    };
    per_node("cluster_node_up", "1 if the controller hears from it.", |it| it.up.into())?;
    per_node("cluster_node_replicas", "The queues that it holds.", |it| it.replicas)?;
    per_node("cluster_node_leaders", "The queues that it leads.", |it| it.leaders)?;

    let led = || status.queues.iter().filter(|it| it.leader == Some(status.node));
    let epochs = led().map(|it| (labels(it), it.epoch.into()));
    page.gauges("queue_leader_epoch", "Of the queues that lead here.", epochs)?;
    let lags = led().flat_map(|queue| {
        queue.replicas.iter().filter_map(|it| Some(((labels(queue), [("node", it.node)]), it.lag?)))
    });
    page.gauges("replica_lag_offsets", "Committed here, and not yet synced there.", lags)
}

type QueueLabels<'a> = ([(&'static str, &'a str); 1], [(&'static str, u32); 1]);

fn labels(queue: &QueueStatus) -> QueueLabels<'_> {
    ([("topic", &queue.topic)], [("queue", queue.queue)])
}
