//! The cluster's nodes as Kafka's brokers. A single node is a cluster of one.

use super::protocol::{BrokerMetadata, Code, CurrentLeader};
use crate::server::cluster::NodeId;
use crate::server::config::Address;
use crate::server::service::{QueueHandle, Service};

const SINGLE_CLUSTER_ID: &str = "lastword";
const SINGLE_BROKER_ID: i32 = 1;

pub struct Brokers {
    pub cluster_id: String,
    pub me: i32,
    pub controller: i32,
    /// Those that clients can use, in order of id.
    pub up: Vec<BrokerMetadata>,
    pub down: Vec<BrokerMetadata>,
}

pub fn broker_id(node: NodeId) -> i32 {
    node.0.cast_signed()
}

pub fn broker_ids(nodes: Vec<NodeId>) -> Vec<i32> {
    nodes.into_iter().map(broker_id).collect()
}

pub fn own_id(service: &Service) -> i32 {
    service.cluster.layout().map_or(SINGLE_BROKER_ID, |layout| broker_id(layout.me))
}

/// Up or not, in ascending order.
pub fn all_ids(service: &Service) -> Vec<i32> {
    let Some(layout) = service.cluster.layout() else { return vec![SINGLE_BROKER_ID] };
    let mut ids = Vec::from_iter(layout.members.iter().map(|(node, _)| broker_id(*node)));
    ids.dedup();
    ids
}

/// A negative number means that the client knows of none.
pub fn known_epoch(current_leader_epoch: i32) -> Option<u32> {
    current_leader_epoch.try_into().ok()
}

pub fn epoch_field(epoch: Option<u32>) -> i32 {
    epoch.map_or(-1, u32::cast_signed)
}

/// Who leads a queue, for a client that `code` sends elsewhere.
pub fn current_leader(queue: Option<&QueueHandle>, code: Code) -> CurrentLeader {
    let is_sent_on = [Code::NOT_LEADER_OR_FOLLOWER, Code::FENCED_LEADER_EPOCH].contains(&code);
    let placement = queue.filter(|_| is_sent_on).and_then(QueueHandle::placement);
    let leader = placement.and_then(|it| Some((broker_id(it.leader?), it.epoch.cast_signed())));
    leader
        .map(|(leader_id, leader_epoch)| CurrentLeader { leader_id, leader_epoch })
        .unwrap_or_default()
}

/// The addresses that go with the leaders of a response.
pub fn endpoints<'a>(
    service: &Service,
    own: &Address,
    leaders: impl Iterator<Item = &'a CurrentLeader>,
) -> Vec<BrokerMetadata> {
    let mut ids = Vec::from_iter(leaders.map(|it| it.leader_id).filter(|id| *id >= 0));
    if ids.is_empty() {
        return Vec::new();
    }
    ids.sort_unstable();
    let Brokers { up, down, .. } = Brokers::of(service, own);
    up.into_iter().chain(down).filter(|it| ids.binary_search(&it.node_id).is_ok()).collect()
}

impl Brokers {
    /// `own` is the address that this client is to use for this node.
    pub fn of(service: &Service, own: &Address) -> Self {
        let broker = |node_id, host: &str, port: u16| BrokerMetadata {
            node_id,
            host: host.into(),
            port: port.into(),
            rack: None,
        };
        let Some(layout) = service.cluster.layout() else {
            let (me, cluster_id) = (SINGLE_BROKER_ID, SINGLE_CLUSTER_ID.into());
            let up = vec![broker(me, &own.host, own.port)];
            return Self { cluster_id, me, controller: me, up, down: Vec::new() };
        };
        let me = broker_id(layout.me);
        let (mut up, mut down) = (vec![broker(me, &own.host, own.port)], Vec::new());
        for (node, member) in layout.members.iter().filter(|(node, _)| *node != layout.me) {
            let address = member.clients.kafka.as_deref().and_then(|it| it.rsplit_once(':'));
            if let Some((host, Ok(port))) = address.map(|(host, port)| (host, port.parse())) {
                let list = if member.is_up { &mut up } else { &mut down };
                list.push(broker(broker_id(*node), host.trim_matches(['[', ']']), port));
            }
        }
        up.sort_by_key(|it| it.node_id);
        up.dedup_by_key(|it| it.node_id);
        down.retain(|it| up.iter().all(|other| other.node_id != it.node_id));
        let mut brokers = Self { cluster_id: layout.id.to_string(), me, controller: me, up, down };
        // Any node takes what clients send to the controller.
        let controller = layout.controller.map(broker_id).filter(|id| brokers.get(*id).is_some());
        brokers.controller = controller.unwrap_or(me);
        brokers
    }

    /// `None` unless it is up.
    pub fn get(&self, id: i32) -> Option<&BrokerMetadata> {
        self.up.iter().find(|it| it.node_id == id)
    }
}
