//! Queues whose replicas are few, behind, or short of room.

use std::time::Duration;

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{ErrorKind, NewMessage, OwnedMessage, Properties, TopicConfig};

use crate::cluster::Error;
use crate::cluster::metadata::{QueueChange, TopicChange, TopologyCommand};
use crate::cluster::writes::AppendMode;
use crate::harness::{Cluster, Damage, Server, has_warned, now, seconds, simulate};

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

/// Fails each sync of the topic's files, until the disk is healed.
fn fail_syncs(cluster: &Cluster, node: u32) {
    let fault = Fault::new(Effect::Fail).on(OperationKind::Sync).path(TOPIC).always();
    cluster.machine(node).disk.borrow().inject(fault);
}

/// A value so large that it is synced in its own segment.
fn past_the_journal() -> String {
    "x".repeat(900 << 10)
}

fn create_with_two_replicas(cluster: &mut Cluster, queues: u32) {
    let create = async move |it: Server| {
        let config = TopicConfig::default().queues(queues);
        it.node.admin.create_topic(TOPIC, config, Properties::new(), 2).await
    };
    cluster.on(1, create).unwrap();
}

fn change_queue(cluster: &mut Cluster, via: u32, change: QueueChange) {
    let command = TopologyCommand::ChangeQueues(vec![(cluster.queue(TOPIC, 0).current(), change)]);
    cluster.on(via, async |it| it.node.consensus.propose(command).await).unwrap();
}

fn reshape(cluster: &mut Cluster, via: u32, parents: &'static [u32]) -> Result<Vec<u32>, Error> {
    cluster.on(via, async move |it| it.node.admin.reshape(&it.store.topic(TOPIC)?, parents).await)
}

#[test]
fn a_queue_of_two_replicas_outlives_damage_to_one_and_the_loss_of_one() {
    simulate(3, |cluster| {
        create_with_two_replicas(cluster, 1);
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

#[test]
fn a_node_with_a_full_disk_leads_nothing_until_it_has_room() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default().queues(3));
        let (full, key) = (cluster.leader(TOPIC, 0), key_of(cluster, 0));
        let leads = |cluster: &mut Cluster| (0..3).any(|it| cluster.leader(TOPIC, it) == full);
        fill_disk(cluster, full);
        let refused = cluster.put(full, TOPIC, &key, &"x".repeat(900 << 10)).unwrap_err();
        assert_eq!(refused.kind(), Some(ErrorKind::DiskFull));
        cluster.run_for(seconds(1));
        for _ in 0..20 {
            assert!(!leads(cluster));
            cluster.run_for(seconds(1));
        }
        // As a follower it goes on refusing this, until the moment when it has room.
        put(cluster, full, &key, &"x".repeat(900 << 10));
        for pause in [1000, 1050, 1100, 1150] {
            cluster.run_for(Duration::from_millis(pause));
            assert!(!leads(cluster));
            cluster.machine(full).disk.borrow().set_capacity(Some(1 << 30));
            cluster.wait_until("it to lead again", leads);
            cluster.assert_equal_tables(TOPIC);
            fill_disk(cluster, full);
            put(cluster, full, &format!("{pause}"), &"x".repeat(900 << 10));
        }
    });
}

#[test]
fn a_move_ends_although_one_of_its_two_voters_is_lost_after_the_copy() {
    simulate(3, |cluster| {
        create_with_two_replicas(cluster, 1);
        let leader = cluster.leader(TOPIC, 0);
        put(cluster, leader, "key", "old");
        let lost =
            cluster.queue(TOPIC, 0).voters.iter().map(|it| it.node.0).find(|it| *it != leader);
        let (lost, all) = (lost.unwrap(), (1..=3).map(|node| cluster.member(node)).collect());
        cluster.wipe(lost);
        cluster
            .wait_until("it to be down", |it| it.topology().members.values().any(|it| !it.is_up));
        change_queue(cluster, leader, QueueChange::Move(all));
        cluster.wait_until("a joint majority", |it| it.queue(TOPIC, 0).is_joint);
        cluster.start(lost);
        assert_value(cluster, leader, "key", "old");
        put(cluster, leader, "key", "new");
        cluster.assert_equal_tables(TOPIC);
    });
}

#[test]
fn a_merge_that_needs_a_node_which_is_down_is_refused_and_leaves_the_queues_serving() {
    simulate(4, |cluster| {
        create_with_two_replicas(cluster, 1);
        reshape(cluster, 1, &[0]).unwrap();
        cluster.await_health();
        let (leader, voters) = (cluster.leader(TOPIC, 0), cluster.queue(TOPIC, 0).voters);
        let absent = (1..=4).map(|it| cluster.member(it)).find(|it| !voters.contains(it)).unwrap();
        cluster.kill(absent.node.0);
        cluster.wait_until("it to be down", |it| !it.topology().is_up(absent));
        let target = [cluster.member(leader), absent].into();
        change_queue(cluster, leader, QueueChange::Move(target));
        let refused = reshape(cluster, leader, &[1, 2]).unwrap_err();
        assert!(refused.to_string().contains("a node that it needs is down"), "{refused}");
        let key = key_of(cluster, 1);
        put(cluster, leader, &key, "v");
        cluster.start(absent.node.0);
        cluster.await_health();
        assert_eq!(reshape(cluster, leader, &[1, 2]).unwrap(), [3]);
        assert_value(cluster, leader, &key, "v");
    });
}

#[test]
fn a_node_whose_disk_hangs_is_down_whether_it_leads_or_is_to_lead_next() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        let via = cluster.controller(1);
        let (hanging, other) = (via % 3 + 1, (via + 1) % 3 + 1);
        for leader in [hanging, other] {
            cluster.make_leader(TOPIC, 0, leader);
            let (member, began) = (cluster.member(hanging), now());
            cluster.machine(hanging).is_disk_hanging.send_replace(true);
            put(cluster, via, "key", "first");
            change_queue(cluster, via, QueueChange::Prefer(Some(member)));
            cluster.run_for(seconds(1));
            put(cluster, via, "key", "second");
            cluster.wait_until("it to be down", |it| !it.topology().is_up(member));
            assert!(now() < began + seconds(12));
            cluster.machine(hanging).is_disk_hanging.send_replace(false);
            cluster.assert_equal_tables(TOPIC);
        }
    });
}

#[test]
fn a_node_that_has_stopped_stays_down_whenever_its_last_heartbeat_was() {
    simulate(3, |cluster| {
        let node = cluster.controller(1) % 3 + 1;
        for pause in [500, 525, 550, 575] {
            let member = cluster.member(node);
            cluster.run_for(Duration::from_millis(pause));
            cluster.stop(node);
            for _ in 0..20 {
                assert!(!cluster.topology().is_up(member));
                cluster.run_for(Duration::from_millis(50));
            }
            cluster.start(node);
            cluster.await_serving([node]);
            cluster.wait_until("it to be up", |it| it.topology().is_up(member));
        }
    });
}

#[test]
fn a_hand_over_that_is_called_off_too_late_fails_no_write() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        let controller = cluster.controller(1);
        let (leader, other) = (controller % 3 + 1, (controller + 1) % 3 + 1);
        for pause in (0..120).step_by(8) {
            cluster.make_leader(TOPIC, 0, leader);
            cluster.delay(leader, controller, Duration::from_millis(40));
            let writer = cluster.spawn(leader, async |it: Server| {
                for _ in 0..40 {
                    it.clone().put(TOPIC, "key".into(), Some("v".into())).await?;
                }
                Ok::<_, Error>(())
            });
            change_queue(cluster, controller, QueueChange::Prefer(Some(cluster.member(other))));
            cluster.run_for(Duration::from_millis(pause));
            change_queue(cluster, controller, QueueChange::Prefer(None));
            cluster.finish(writer).unwrap();
            cluster.heal_network();
        }
    });
}

#[test]
fn writes_go_at_the_pace_of_the_quicker_follower_whichever_that_is() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        let leader = cluster.leader(TOPIC, 0);
        let time_puts = |cluster: &mut Cluster| {
            let began = now();
            (0..40).for_each(|_| _ = cluster.put(leader, TOPIC, "key", "v").unwrap());
            now() - began
        };
        let usual = time_puts(cluster);
        for slow in [leader % 3 + 1, (leader + 1) % 3 + 1] {
            cluster.delay(leader, slow, Duration::from_millis(400));
            let time = time_puts(cluster);
            assert!(time < usual * 2, "{time:?} where {usual:?} is usual");
            cluster.heal_network();
            cluster.assert_equal_tables(TOPIC);
        }
    });
}

#[test]
fn a_replica_whose_recovery_fails_gives_way_and_is_opened_again() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        let controller = cluster.controller(1);
        let node = controller % 3 + 1;
        put(cluster, node, "key", "old");
        reshape(cluster, node, &[0]).unwrap();
        let key = key_of(cluster, 2);
        cluster.make_leader(TOPIC, 2, node);
        put(cluster, node, &key, "old");
        cluster.cut_power(node, Keep::Nothing);
        fail_syncs(cluster, node);
        cluster.start(node);
        put(cluster, controller, &key, "new");
        assert!(has_warned(node, "a queue will not open"));
        cluster.machine(node).disk.borrow().heal();
        cluster.assert_equal_tables(TOPIC);
    });
}

#[test]
fn a_leader_whose_writes_keep_failing_gives_way_and_does_not_get_the_queue_back() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default().queues(3));
        let key = key_of(cluster, 0);
        // With only its segments failing, it can still take a role.
        for files in ["", ".seg"] {
            let node = cluster.leader(TOPIC, 0);
            let fault = Fault::new(Effect::Fail).on(OperationKind::Write).path(TOPIC).path(files);
            cluster.machine(node).disk.borrow().inject(fault.always());
            put(cluster, node, &key, "first");
            for _ in 0..10 {
                cluster.run_for(seconds(1));
                cluster.put(node, TOPIC, &key, "next").unwrap();
            }
            cluster.machine(node).disk.borrow().heal();
            cluster.assert_equal_tables(TOPIC);
        }
    });
}

#[test]
fn a_leader_whose_syncs_keep_failing_gives_up_all_its_queues_of_a_family() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        [&[0], &[1], &[2]].into_iter().for_each(|parent| _ = reshape(cluster, 1, parent).unwrap());
        cluster.run_for(seconds(5));
        let leaves = Vec::from_iter((3..=6).map(|it| (cluster.leader(TOPIC, it), it)));
        let led_by = |node| Vec::from_iter(leaves.iter().filter(|it| it.0 == node).map(|it| it.1));
        let node = (1..=3).find(|node| led_by(*node).len() > 1).unwrap();
        let keys = Vec::from_iter(led_by(node).into_iter().map(|it| key_of(cluster, it)));
        keys.iter().for_each(|key| put(cluster, node, key, "old"));
        fail_syncs(cluster, node);
        keys.iter().for_each(|key| put(cluster, node % 3 + 1, key, &past_the_journal()));
        assert!(led_by(node).into_iter().all(|number| cluster.leader(TOPIC, number) != node));
        cluster.machine(node).disk.borrow().heal();
        cluster.assert_equal_tables(TOPIC);
    });
}

#[test]
fn a_leader_whose_syncs_keep_failing_gives_way_although_it_cannot_alter_the_topic() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        let node = cluster.leader(TOPIC, 0);
        put(cluster, node, "key", "old");
        fail_syncs(cluster, node);
        let topic = cluster.topology().topics[TOPIC].clone();
        let (version, properties) = (topic.version, Properties::new());
        let config = Box::new(topic.config.segment_bytes(1 << 20));
        let alter = Box::new(TopicChange::Alter { version, config, properties });
        let alter = TopologyCommand::ChangeTopic(topic.id, alter);
        cluster.on(node, async |it| it.node.admin.change(alter).await).unwrap();
        assert!(has_warned(node, "a topic does not match the cluster yet"));
        put(cluster, node % 3 + 1, "key", &past_the_journal());
        assert_ne!(cluster.leader(TOPIC, 0), node);
        cluster.machine(node).disk.borrow().heal();
        cluster.assert_equal_tables(TOPIC);
    });
}

#[test]
fn a_copy_keeps_to_its_rate_while_writes_go_on() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        let (leader, value) = (cluster.leader(TOPIC, 0), "x".repeat(512 << 10));
        (0..12).for_each(|key| put(cluster, leader, &key.to_string(), &value));
        let wiped = leader % 3 + 1;
        cluster.wipe(wiped);
        cluster.start(wiped);
        cluster.await_serving([wiped]);
        let (member, began) = (cluster.member(wiped), now());
        while !cluster.queue(TOPIC, 0).is_sound(member) {
            cluster.put(leader, TOPIC, "key", "v").unwrap();
        }
        // The nodes copy 1 MiB a second, and the first and the last request need not wait.
        assert!((seconds(4)..seconds(9)).contains(&(now() - began)), "{:?}", now() - began);
        cluster.assert_equal_tables(TOPIC);
    });
}
