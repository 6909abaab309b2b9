//! `cluster …`: shows a cluster, and adds and removes nodes.

use std::fmt::Display;
use std::time::Duration;

use super::backend::Backend;
use super::{context::Context, parse};
use crate::model::{ClusterStatus, NewNode, NodeStatus, QueueStatus, ReplicaState, ReplicaStatus};
use crate::output::text::{self, TextTable};
use crate::output::{self, progress, terminal};
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::Interrupt;
use crate::server::cluster::NodeId;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Show a cluster, and add and remove nodes
#[derive(clap::Subcommand)]
pub enum ClusterCommand {
    /// Show the nodes, and each queue's leader, replicas and lag
    #[command(
        after_help = "Examples:\n  lastword cluster status\n  lastword --server http://127.0.0.1:8081 cluster status --json"
    )]
    Status {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Add a node, and wait until it has its share of the replicas
    ///
    /// Start it first on an empty directory, with itself and a node of the cluster in --peers. If
    /// this command is interrupted, the replicas go on moving.
    #[command(after_help = "Examples:\n  lastword cluster add 4=127.0.0.1:7004")]
    Add {
        /// Its own entry in its --peers
        #[arg(value_name = "ID=ADDR", value_parser = parse::peer)]
        node: (NodeId, String),
    },
    /// Move a node's replicas to the others, and then remove it
    ///
    /// The node may be running or lost for good. If this command is interrupted, the removal goes on.
    #[command(after_help = "Examples:\n  lastword cluster remove 2")]
    Remove {
        /// The node's id
        #[arg(value_name = "ID", value_parser = parse::node_id)]
        node: NodeId,
    },
}

pub fn run(context: &Context, command: ClusterCommand) -> Result {
    let backend = context.read()?;
    match command {
        ClusterCommand::Status { json: true } => output::print_json(&backend.cluster_status()?),
        ClusterCommand::Status { json: false } => show(&backend.cluster_status()?),
        ClusterCommand::Add { node: (NodeId(id), address) } => add(&backend, id, address),
        ClusterCommand::Remove { node: NodeId(id) } => remove(&backend, id),
    }
}

fn add(backend: &Backend, id: u32, address: String) -> Result {
    backend.add_node(id, &NewNode { address })?;
    let is_done =
        |status: &ClusterStatus| status.settled && node(status, id).is_some_and(|it| it.up);
    let status = wait(backend, id, is_done).map_err(|it| {
        it.and(format_args!(
            "node {id} is a member, and \"cluster status\" shows the moves that are left"
        ))
    })?;
    let held = text::counted(node(&status, id).map_or(0, |it| it.replicas as u64), "replica");
    output::print(format_args!("added node {id}, which holds {held}"))?;
    let down = Vec::from_iter(status.nodes.iter().filter(|it| !it.up).map(|it| it.node));
    match down.is_empty() {
        true => Ok(()),
        false => output::print(format_args!(
            "more may move once these are up or removed: {}",
            list(down)
        )),
    }
}

fn remove(backend: &Backend, id: u32) -> Result {
    if backend.cluster_status()?.node == id {
        let text =
            format!("node {id} stops once it is removed, so ask another node, with --server");
        return Err(Failure::usage(text));
    }
    backend.remove_node(id)?;
    wait(backend, id, |status| node(status, id).is_none())
        .map_err(|it| it.and("the removal goes on, as \"cluster status\" shows"))?;
    output::print(format_args!("removed node {id}"))
}

fn node(status: &ClusterStatus, id: u32) -> Option<&NodeStatus> {
    status.nodes.iter().find(|it| it.node == id)
}

/// Shows the moves to or from a node until they are over.
fn wait(
    backend: &Backend,
    id: u32,
    is_done: impl Fn(&ClusterStatus) -> bool,
) -> Result<ClusterStatus> {
    let (interrupt, spinner) = (Interrupt::catch()?, progress::spinner("moving replicas"));
    loop {
        let status = backend.cluster_status()?;
        if !status.has_majority {
            return Err(Failure::other(format!("node {} reaches no majority", status.node)));
        }
        if is_done(&status) {
            return Ok(status);
        }
        let held = node(&status, id).map_or(0, |it| it.replicas);
        spinner.set_message(format!("node {id} holds {held}; {}", summary(&status)));
        std::thread::sleep(POLL_INTERVAL);
        interrupt.check()?;
    }
}

fn summary(ClusterStatus { leaderless, short_of_replicas, moving, .. }: &ClusterStatus) -> String {
    format!(
        "queues without a leader: {leaderless}, short of replicas: {short_of_replicas}, moving: {moving}"
    )
}

pub fn show(status: &ClusterStatus) -> Result {
    let ClusterStatus { cluster, node, has_majority, controller, nodes, queues, .. } = status;
    output::print(format_args!("cluster {cluster}, as node {node} sees it"))?;
    if !has_majority {
        output::print(
            "NO MAJORITY: that node is cut off, or most nodes are down; this is what it last knew",
        )?;
    }
    let mut table =
        TextTable::new(&["node", "state", "replicas", "leaders", "peers", "kafka", "http"]);
    for it in nodes {
        let roles = [(*controller == Some(it.node), ", controller"), (it.leaving, ", leaving")];
        let roles = String::from_iter(roles.iter().filter(|role| role.0).map(|role| role.1));
        let state = format!("{}{roles}", if it.up { "up" } else { "down" });
        let [peers, kafka, http] = [Some(&it.address), it.kafka.as_ref(), it.http.as_ref()]
            .map(|address| or_none(address.map(|it| terminal::escape(it.as_bytes(), &[]))));
        table.row(&[&it.node, &state, &it.replicas, &it.leaders, &peers, &kafka, &http]);
    }
    output::print(format_args!("\n{table}\n"))?;
    let titles = ["topic", "queue", "leader", "epoch", "end", "replicas", "state"];
    let mut table = TextTable::new(&titles).names_first();
    for it in queues {
        let (leader, end, replicas) = (
            or_none(it.leader),
            or_none(it.end),
            format!("on {}", list(it.replicas.iter().map(replica))),
        );
        table.row(&[&it.topic, &it.queue, &leader, &it.epoch, &end, &replicas, &state(it)]);
    }
    if !queues.is_empty() {
        output::print(format_args!("{table}\n"))?;
    }
    output::print(summary(status))
}

fn replica(ReplicaStatus { node, state, lag }: &ReplicaStatus) -> String {
    let state = match state {
        ReplicaState::Sound => None,
        ReplicaState::Copying => Some("copying".into()),
        ReplicaState::Down => Some("down".into()),
        ReplicaState::Lost => Some("lost".into()),
    };
    let lag = lag.filter(|lag| *lag > 0).map(|lag| format!("{} behind", text::count(lag)));
    match list(state.into_iter().chain(lag)) {
        notes if notes.is_empty() => node.to_string(),
        notes => format!("{node} ({notes})"),
    }
}

fn state(queue: &QueueStatus) -> String {
    let notes = [
        queue.leader.is_none().then(|| "no leader".into()),
        queue.short_of_replicas.then(|| "short of replicas".into()),
        queue.moving_to.as_ref().map(|nodes| format!("moving to {}", list(nodes))),
    ];
    Some(list(notes.into_iter().flatten())).filter(|it| !it.is_empty()).unwrap_or("ok".into())
}

fn or_none(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |it| it.to_string())
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(items.into_iter().map(|it| it.to_string())).join(", ")
}
