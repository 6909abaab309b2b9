//! Queues whose replicas are few, behind, or short of room.

use lastword::{NewMessage, OwnedMessage, Properties, TopicConfig};

use crate::cluster::Error;
use crate::cluster::writes::AppendMode;
use crate::harness::{Cluster, Damage, Server, seconds, simulate};

const TOPIC: &str = "prices";

#[track_caller]
fn put(cluster: &mut Cluster, node: u32, key: &str, value: &str) {
    cluster.wait_for("a put", |cluster| cluster.put(node, TOPIC, key, value).ok());
}

#[track_caller]
fn assert_value(cluster: &mut Cluster, node: u32, key: &str, value: &str) {
    let found = cluster.wait_for("a look-up", |cluster| cluster.get(node, TOPIC, key).ok());
    assert_eq!(found.as_deref(), Some(value));
}

/// A key that the queue owns.
fn key_of(cluster: &Cluster, queue: u32) -> String {
    let topic = cluster.server(cluster.serving()[0]).unwrap().store.topic(TOPIC).unwrap();
    let mut keys = (0..).map(|number| format!("key-{number}"));
    keys.find(|key| topic.queue_for(key).unwrap().number() == queue).unwrap()
}

fn fill_disk(cluster: &Cluster, node: u32) {
    let disk = cluster.machine(node).disk.borrow();
    disk.set_capacity(Some(disk.used_bytes() + (256 << 10)));
}

#[test]
fn a_queue_of_two_replicas_outlives_damage_to_one_and_the_loss_of_one() {
    simulate(3, |cluster| {
        let create = async |it: Server| {
            it.node.admin.create_topic(TOPIC, TopicConfig::default(), Properties::new(), 2).await
        };
        cluster.on(1, create).unwrap();
        for is_wiped in [false, true] {
            let (leader, value) = (cluster.leader(TOPIC, 0), is_wiped.to_string());
            put(cluster, leader, "key", &value);
            cluster.kill(leader);
            if is_wiped {
                cluster.wipe(leader);
            } else {
                let files = cluster.machine(leader).disk.borrow().files();
                let is_segment = |it: &str| it.contains(TOPIC) && it.ends_with(".seg");
                let segment = files.iter().find(|it| it.to_str().is_some_and(is_segment));
                cluster.damage(leader, segment.unwrap(), Damage::Remove);
            }
            cluster.start(leader);
            cluster.await_serving(1..=3);
            assert_value(cluster, leader, "key", &value);
            put(cluster, leader, "other", &value);
            cluster.assert_equal_tables(TOPIC);
            assert_eq!(cluster.queue(TOPIC, 0).voters.len(), 2);
        }
    });
}

#[test]
fn a_merge_ends_although_each_leader_lacks_the_end_of_the_other_parent() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        let reshape = |cluster: &mut Cluster, node, parents: &'static [u32]| {
            cluster.on(node, async move |it: Server| {
                it.node.admin.reshape(&it.store.topic(TOPIC)?, parents).await
            })
        };
        reshape(cluster, 1, &[0]).unwrap();
        let third = cluster.controller(1);
        let leaders = [third % 3 + 1, (third + 1) % 3 + 1];
        cluster.make_leader(TOPIC, 1, leaders[0]);
        cluster.make_leader(TOPIC, 2, leaders[1]);
        let keys = [key_of(cluster, 1), key_of(cluster, 2)];
        keys.iter().for_each(|key| put(cluster, third, key, "old"));
        cluster.run_for(seconds(1));
        cluster.cut(leaders[0], leaders[1]);
        keys.iter().for_each(|key| put(cluster, third, key, "new"));
        assert_eq!(reshape(cluster, third, &[1, 2]).unwrap(), [3]);
        cluster.heal_network();
        keys.iter().for_each(|key| assert_value(cluster, leaders[0], key, "new"));
        put(cluster, third, &keys[0], "newer");
        cluster.assert_equal_tables(TOPIC);
    });
}

#[test]
fn a_leader_with_a_full_disk_gives_way_and_a_partly_written_batch_is_in_doubt() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default().queues(2));
        cluster.await_health();
        let (full, other) = (cluster.leader(TOPIC, 0), cluster.leader(TOPIC, 1));
        let (keys, value) = ([key_of(cluster, 0), key_of(cluster, 1)], "x".repeat(900 << 10));
        fill_disk(cluster, full);
        let batch = [NewMessage::new(&keys[0], &value), NewMessage::new(&keys[1], "small")];
        let batch = Vec::from_iter(batch.iter().map(OwnedMessage::new));
        let appended = cluster.on(other, async |it: Server| {
            it.node.writes.append(&it.store.topic(TOPIC)?, None, batch, AppendMode::Plain).await
        });
        assert!(matches!(appended, Err(Error::InDoubt(_))), "{appended:?}");
        assert_value(cluster, other, &keys[1], "small");
        put(cluster, other, &keys[0], &value);
        assert_ne!(cluster.leader(TOPIC, 0), full);
    });
}
