//! What a client can ask of a node, and what a test can see of the whole cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lastword::{
    Bytes, Message, NewMessage, OwnedMessage, Properties, Queue, ReadOptions, TopicConfig,
};

use super::{Cluster, Server};
use crate::cluster::metadata::{
    QueueChange, QueueState, Standing, TopicState, Topology, TopologyCommand,
};
use crate::cluster::reads::{Consistency, Wanted};
use crate::cluster::writes::AppendMode;
use crate::cluster::{Error, Result};

/// Compacts after a few writes, and soon forgets its tombstones.
pub fn eager_compaction() -> TopicConfig {
    let config = TopicConfig::default().segment_bytes(1 << 10).min_cleanable_dirty_ratio(0.1);
    config.delete_retention(Duration::from_secs(1))
}

pub fn text(bytes: Option<&[u8]>) -> Option<String> {
    bytes.map(|bytes| String::from_utf8_lossy(bytes).into())
}

/// Each key's offset and value in one replica.
pub fn table_of(queue: &Queue) -> lastword::Result<BTreeMap<Bytes, (u64, Bytes)>> {
    let mut table = BTreeMap::new();
    for message in messages_of(queue, queue.offsets()?.start)? {
        let key = Bytes::copy_from_slice(message.key().unwrap_or_default());
        _ = match message.value_bytes() {
            Some(value) => table.insert(key, (message.offset(), value)),
            None => table.remove(&key),
        };
    }
    Ok(table)
}

/// The committed messages of one replica.
pub fn messages_of(queue: &Queue, mut offset: u64) -> lastword::Result<Vec<Message>> {
    let mut all = Vec::new();
    loop {
        let messages = queue.read(offset, ReadOptions::default())?;
        all.extend(messages.iter().map(|message| message.to_message()));
        if messages.is_caught_up() || messages.next_offset() == offset {
            return Ok(all);
        }
        offset = messages.next_offset();
    }
}

impl Server {
    pub fn topology(&self) -> Arc<Topology> {
        self.node.replicas.topology()
    }

    /// Returns the offset of the first message.
    pub async fn append(
        self,
        (topic, queue): (&str, Option<u32>),
        messages: Vec<OwnedMessage>,
        mode: AppendMode,
    ) -> Result<u64> {
        let topic = self.store.topic(topic).map_err(Error::unavailable)?;
        let appended = self.node.writes.append(&topic, queue, messages, mode).await?;
        Ok(appended[0].unwrap().offset)
    }

    /// Deletes the key if there is no value.
    pub async fn put(self, topic: &str, key: String, value: Option<String>) -> Result<u64> {
        let message =
            NewMessage::from_parts(Some(key.as_bytes()), value.as_ref().map(String::as_bytes));
        self.append((topic, None), vec![OwnedMessage::new(&message)], AppendMode::Plain).await
    }

    /// A look-up that is not stale.
    pub async fn get(self, topic: &str, key: String) -> Result<Option<Message>> {
        let (topic, consistency) = (self.store.topic(topic)?, Consistency::Linearizable);
        self.node.reads.look_up(&topic, None, key.as_bytes(), Wanted::Value, consistency).await
    }
}

impl Cluster {
    #[track_caller]
    pub fn create_topic(&mut self, name: &'static str, config: TopicConfig) {
        let created = self.on(self.serving()[0], async move |server| {
            server.node.admin.create_topic(name, config, Properties::new(), 3).await
        });
        created.unwrap();
        self.await_health();
    }

    #[track_caller]
    pub fn put(&mut self, node: u32, topic: &'static str, key: &str, value: &str) -> Result<u64> {
        self.on(node, |server| server.put(topic, key.into(), Some(value.into())))
    }

    #[track_caller]
    pub fn get(&mut self, node: u32, topic: &'static str, key: &str) -> Result<Option<String>> {
        let found = self.on(node, |server| server.get(topic, key.into()))?;
        Ok(found.and_then(|message| text(message.value())))
    }

    /// The latest that any node has.
    #[track_caller]
    pub fn topology(&self) -> Arc<Topology> {
        let all = self.serving().into_iter().filter_map(|node| Some(self.server(node)?.topology()));
        all.max_by_key(|topology| topology.index).unwrap_or_default()
    }

    #[track_caller]
    pub fn make_leader(&mut self, topic: &str, number: u32, node: u32) {
        let member = self.member(node);
        self.wait_until("the node to lead", |cluster| {
            cluster.await_health();
            let queue = cluster.queue(topic, number);
            let change = vec![(queue.current(), QueueChange::Depose { successor: Some(member) })];
            let depose = TopologyCommand::ChangeQueues(change);
            if queue.leader != Some(member) {
                cluster.on(node, async |it| it.node.consensus.propose(depose).await).unwrap();
            }
            queue.leader == Some(member)
        });
    }

    pub fn queue(&self, topic: &str, number: u32) -> QueueState {
        self.topology().topics[topic].queues[&number].clone()
    }

    #[track_caller]
    pub fn leader(&mut self, topic: &str, number: u32) -> u32 {
        self.wait_for("a leader", |cluster| cluster.queue(topic, number).leader).node.0
    }

    /// What keeps the cluster from having all of its nodes and replicas, if anything does.
    pub fn ailment(&self) -> Option<String> {
        let topology = self.topology();
        if topology.members.is_empty() {
            return Some("no node serves".into());
        }
        for (id, member) in &topology.members {
            let server = self.server(id.node.0).filter(|it| it.node.consensus.me() == *id);
            let is_fit = server.is_some_and(|it| it.node.consensus.controller().borrow().is_some());
            if !(is_fit && member.is_up) || member.is_leaving {
                return Some(format!("{id} is not in service: {member:?}"));
            }
        }
        topology.queues().find_map(|(topic, number, queue)| {
            let ailment = self.queue_ailment(&topology, topic, queue)?;
            Some(format!("{} queue {number} {ailment}: {queue:?}", topic.name))
        })
    }

    fn queue_ailment(
        &self,
        topology: &Topology,
        topic: &TopicState,
        queue: &QueueState,
    ) -> Option<String> {
        if queue.leader.is_none() {
            return Some("has no leader".into());
        }
        if queue.target.is_some() || queue.voters.len() != topology.wanted_replicas(topic) {
            return Some("is yet to move".into());
        }
        if !topic.reshaping.is_empty() {
            return Some("waits for a split or a merge".into());
        }
        queue.replicas.iter().find_map(|(id, standing)| {
            if *standing != Standing::Sound || !topology.members.contains_key(id) {
                return Some(format!("is not sound on {id}"));
            }
            let replica = self.server(id.node.0)?.node.replicas.get(queue.id);
            let is_current =
                replica.is_some_and(|it| it.is_current() && it.at() == queue.current());
            (!is_current).then(|| format!("is behind on {id}"))
        })
    }

    /// Waits until the cluster has healed by itself, and has stayed so for a moment.
    #[track_caller]
    pub fn await_health(&mut self) {
        let (deadline, mut streak) = (super::now() + super::PATIENCE, 0);
        while streak < 4 {
            let ailment = self.ailment();
            streak = if ailment.is_none() { streak + 1 } else { 0 };
            assert!(super::now() < deadline, "the cluster has not healed: {ailment:?}");
            self.run_for(Duration::from_millis(100));
        }
    }

    /// A queue in the store of each node that has a replica of it.
    pub fn replicas(&self, topic: &str, number: u32) -> Vec<(u32, Queue)> {
        let nodes = self.queue(topic, number).replicas.into_keys().map(|id| id.node.0);
        let open =
            |node| Some((node, self.server(node)?.store.topic(topic).ok()?.queue(number).ok()?));
        nodes.filter_map(open).collect()
    }

    /// Waits for health, and checks that all replicas of each queue then have the same table.
    #[track_caller]
    pub fn assert_equal_tables(&mut self, topic: &str) {
        self.await_health();
        for number in self.topology().topics[topic].queues.keys() {
            let tables = self.wait_for(
                "replicas that can be read, with equal ends and no open transaction",
                |cluster| {
                    let read = |(node, queue): (u32, Queue)| {
                        queue.open_transactions().ok().filter(Vec::is_empty)?;
                        Some((node, queue.offsets().ok()?.end, table_of(&queue).ok()?))
                    };
                    let all: Option<Vec<_>> =
                        cluster.replicas(topic, *number).into_iter().map(read).collect();
                    let all = all.filter(|all| all.iter().all(|it| it.1 == all[0].1));
                    if all.is_none() {
                        cluster.run_for(super::seconds(1));
                    }
                    all
                },
            );
            // A sealed queue's keys are its children's, whose writes let each replica drop them.
            if self.queue(topic, *number).sealed.is_none() {
                let is_equal = tables.iter().all(|it| it.2 == tables[0].2);
                assert!(is_equal, "unequal tables in {topic} queue {number}: {tables:#?}");
            }
        }
    }
}
