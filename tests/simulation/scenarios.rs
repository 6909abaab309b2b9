//! Faults that other systems have shipped, each as a case for this one.

use std::time::Duration;

use lastword::sim::Keep;
use lastword::{Durability, NewMessage, OwnedMessage, ProducerSequence, Queue, TopicConfig};

use crate::cluster::metadata::{QueueState, TopologyCommand};
use crate::cluster::writes::AppendMode;
use crate::cluster::{Error, NodeId};
use crate::harness::{
    Cluster, Damage, Polled, Server, address, eager_compaction, for_seeds, messages_of, now,
    seconds, simulate,
};

const TOPIC: &str = "prices";

/// Makes the topic, and returns its leader and the two followers.
fn with_topic(cluster: &mut Cluster, config: TopicConfig) -> [u32; 3] {
    cluster.create_topic(TOPIC, config);
    let leader = cluster.leader(TOPIC, 0);
    [leader, leader % 3 + 1, (leader + 1) % 3 + 1]
}

/// Puts a value, repeating the request as a client would while the cluster finds its leaders.
#[track_caller]
fn put(cluster: &mut Cluster, node: u32, key: &str, value: &str) {
    cluster.wait_for("a put", |cluster| cluster.put(node, TOPIC, key, value).ok());
}

#[track_caller]
fn get(cluster: &mut Cluster, node: u32, key: &str) -> Option<String> {
    cluster.wait_for("a look-up", |cluster| cluster.get(node, TOPIC, key).ok())
}

fn restart(cluster: &mut Cluster, nodes: &[u32]) {
    nodes.iter().for_each(|node| cluster.start(*node));
    cluster.await_serving(nodes.iter().copied());
}

/// Leaves an acknowledged write on the leader and one follower only, and kills all three.
fn write_without(cluster: &mut Cluster, [leader, second, third]: [u32; 3]) {
    put(cluster, leader, "key", "old");
    cluster.kill(third);
    put(cluster, leader, "key", "new");
    [leader, second].into_iter().for_each(|node| cluster.kill(node));
}

/// With only the node that has lost the write and the one that never had it, nothing is served. It
/// is all there once the leader is back.
fn assert_no_vote_loses_it(cluster: &mut Cluster, [leader, second, third]: [u32; 3]) {
    [second, third].into_iter().for_each(|node| cluster.start(node));
    cluster.run_for(seconds(8));
    for node in cluster.serving() {
        let found = cluster.get(node, TOPIC, "key");
        assert!(found.is_err() || found.as_ref().unwrap().as_deref() == Some("new"), "{found:?}");
    }
    restart(cluster, &[leader]);
    cluster.await_serving(1..=3);
    cluster.assert_equal_tables(TOPIC);
    (1..=3).for_each(|node| assert_eq!(get(cluster, node, "key").as_deref(), Some("new")));
}

#[test]
fn no_acknowledged_write_is_lost_when_all_nodes_lose_power_at_once() {
    simulate(3, |cluster| {
        with_topic(cluster, TopicConfig::default().durability(Durability::Buffered));
        for order in [[1, 2, 3], [3, 1, 2], [2, 3, 1]] {
            let value = format!("{order:?}");
            put(cluster, order[2], "key", &value);
            order.into_iter().for_each(|node| cluster.cut_power(node, Keep::Nothing));
            restart(cluster, &order[..2]);
            assert_eq!(get(cluster, order[0], "key"), Some(value));
            restart(cluster, &order[2..]);
        }
        cluster.assert_equal_tables(TOPIC);
    });
}

#[test]
fn a_node_with_a_flipped_cut_or_removed_file_counts_in_no_election_until_it_is_copied() {
    for_seeds(3, |seed| {
        let cluster = &mut Cluster::formed(seed, 3);
        let nodes = with_topic(cluster, TopicConfig::default());
        write_without(cluster, nodes);
        let files = cluster.machine(nodes[1]).disk.borrow().files();
        let is_its_segment = |file: &&std::path::PathBuf| {
            file.to_str().is_some_and(|it| it.contains(TOPIC) && it.ends_with(".seg"))
        };
        let damage = [Damage::Flip, Damage::Cut, Damage::Remove][seed as usize % 3];
        cluster.damage(nodes[1], files.iter().find(is_its_segment).unwrap(), damage);
        assert_no_vote_loses_it(cluster, nodes);
    });
}

#[test]
fn the_vote_of_a_node_that_returns_empty_cannot_lose_a_write() {
    simulate(3, |cluster| {
        let nodes = with_topic(cluster, TopicConfig::default());
        write_without(cluster, nodes);
        cluster.wipe(nodes[1]);
        assert_no_vote_loses_it(cluster, nodes);
    });
}

#[test]
fn no_deleted_key_comes_back_when_a_follower_that_was_long_away_leads() {
    simulate(3, |cluster| {
        let [leader, _, away] = with_topic(cluster, eager_compaction());
        put(cluster, leader, "doomed", "value");
        cluster.assert_equal_tables(TOPIC);
        cluster.kill(away);
        let delete = |server: Server| server.put(TOPIC, "doomed".into(), None);
        cluster.wait_for("a delete", |cluster| cluster.on(leader, delete).ok());
        cluster.wait_until("the tombstone to be dropped", |cluster| {
            put(cluster, leader, "filler", &"x".repeat(400));
            cluster.run_for(Duration::from_millis(300));
            let holds = |(_, queue): &(u32, Queue)| queue.latest("doomed").unwrap().is_some();
            !cluster.replicas(TOPIC, 0).iter().any(holds)
        });
        restart(cluster, &[away]);
        cluster.make_leader(TOPIC, 0, away);
        assert_eq!(get(cluster, away, "doomed"), None);
        cluster.assert_equal_tables(TOPIC);
    });
}

#[test]
fn a_deposed_leader_acknowledges_nothing_and_answers_no_stale_look_up() {
    for_seeds(2, |seed| {
        let cluster = &mut Cluster::formed(seed, 3);
        let [old, other, _] = with_topic(cluster, TopicConfig::default());
        put(cluster, old, "key", "first");
        let disturb = [Cluster::isolate, Cluster::pause][seed as usize % 2];
        disturb(cluster, old);
        let mut late = cluster.spawn(old, |it| it.put(TOPIC, "late".into(), Some("lost".into())));
        put(cluster, other, "key", "second");
        assert_ne!(cluster.leader(TOPIC, 0), old);
        let look_up = cluster.spawn(old, |it| it.get(TOPIC, "key".into()));
        cluster.run_for(seconds(1));
        assert!(!matches!(late.poll(), Polled::Done(Ok(_))));

        cluster.resume(old);
        let found = cluster.finish(look_up);
        assert!(found.is_err() || found.unwrap().unwrap().value() == Some(b"second"));
        cluster.heal_network();
        cluster.assert_equal_tables(TOPIC);
        let logs = Vec::from_iter(
            cluster.replicas(TOPIC, 0).iter().map(|it| messages_of(&it.1, 0).unwrap()),
        );
        assert!(logs.iter().all(|log| *log == logs[0]));
    });
}

#[test]
fn an_idempotent_retry_across_a_change_of_leader_is_stored_once() {
    simulate(3, |cluster| {
        let [leader, other, _] = with_topic(cluster, TopicConfig::default());
        let send = |server: Server| {
            let mode = AppendMode::Idempotent(ProducerSequence { id: 7, epoch: 0, sequence: 0 });
            server.append(
                (TOPIC, Some(0)),
                vec![OwnedMessage::new(&NewMessage::new("key", "once"))],
                mode,
            )
        };
        // The batch reaches a follower, but its answer does not reach the leader.
        let unanswered = cluster.spawn(leader, send);
        cluster.wait_until("the batch to be shipped", |cluster| {
            let has_it = |(node, queue): &(u32, Queue)| {
                *node == other && queue.offsets().unwrap().written > 0
            };
            cluster.replicas(TOPIC, 0).iter().any(has_it)
        });
        cluster.kill(leader);
        drop(unanswered);
        assert_eq!(cluster.wait_for("the retry", |cluster| cluster.on(other, send).ok()), 0);
        restart(cluster, &[leader]);
        cluster.assert_equal_tables(TOPIC);
        for (_, queue) in cluster.replicas(TOPIC, 0) {
            assert_eq!(messages_of(&queue, 0).unwrap().len(), 1);
        }
    });
}

#[test]
fn majorities_meet_while_replicas_move_leaders_change_and_nodes_restart() {
    for_seeds(2, |seed| {
        let cluster = &mut Cluster::formed(seed, 3);
        let [leaving, other, _] = with_topic(cluster, TopicConfig::default());
        // The copy then takes long enough for writes to be acknowledged during it.
        ["a", "b", "c"].iter().for_each(|key| put(cluster, other, key, &"x".repeat(900 << 10)));
        cluster.start(4);
        cluster.on(other, async |it| it.node.consensus.add(NodeId(4), address(4)).await).unwrap();
        let remove = TopologyCommand::Decommission(NodeId(leaving));
        cluster.spawn(other, async |server| server.node.admin.change(remove).await);

        // At each step of the move the leader loses power, while a client goes on writing.
        let (mut before, mut acknowledged, mut pending) =
            (cluster.queue(TOPIC, 0), Vec::new(), None);
        while before.voters.iter().any(|id| id.node.0 == leaving) {
            let after = cluster.wait_for("the move to go on", |cluster| {
                let (key, task) = pending.get_or_insert_with(|| {
                    let (key, node) = (format!("{:?}", now()), *cluster.serving().last().unwrap());
                    (
                        key.clone(),
                        cluster.spawn(node, |it| it.put(TOPIC, key, Some("value".into()))),
                    )
                });
                match task.poll() {
                    Polled::Running => {}
                    ended => {
                        acknowledged
                            .extend(matches!(ended, Polled::Done(Ok(_))).then(|| key.clone()));
                        pending = None;
                    }
                }
                let after = cluster.queue(TOPIC, 0);
                let shape = |it: &QueueState| (it.voters.clone(), it.target.clone(), it.is_joint);
                (after.epoch >= before.epoch && shape(&after) != shape(&before)).then_some(after)
            });
            let shares_a_set =
                after.voter_sets().any(|set| before.voter_sets().any(|it| it == set));
            assert!(shares_a_set, "from {before:?} to {after:?}");
            let victim = after.leader.map_or(other, |it| it.node.0);
            cluster.cut_power(victim, Keep::Nothing);
            cluster.start(victim);
            before = after;
        }
        cluster.await_serving([other]);
        cluster.assert_equal_tables(TOPIC);
        assert!(!acknowledged.is_empty());
        acknowledged.iter().for_each(|key| assert!(get(cluster, other, key).is_some(), "{key}"));
    });
}

#[test]
fn a_leader_whose_clock_is_a_day_ahead_does_no_lasting_harm() {
    simulate(3, |cluster| {
        let [wrong, right, _] = with_topic(cluster, eager_compaction());
        let put_for = |cluster: &mut Cluster, node, key: &'static str, ttl| {
            let message = OwnedMessage::new(&NewMessage::new(key, "value").ttl(seconds(ttl)));
            let put =
                cluster.on(node, |it| it.append((TOPIC, None), vec![message], AppendMode::Plain));
            put.unwrap();
        };
        let clock = cluster.machine(wrong).clock.clone();
        clock.set_wall(clock.wall() + 24 * 3600 * 1000);
        put(cluster, wrong, "key", "while ahead");
        cluster.run_for(seconds(3));
        clock.set_wall(clock.wall() - 24 * 3600 * 1000);

        for (leader, short, long) in [(wrong, "a", "b"), (right, "c", "d")] {
            cluster.make_leader(TOPIC, 0, leader);
            put_for(cluster, leader, short, 2);
            put_for(cluster, leader, long, 3600);
            assert!(get(cluster, right, short).is_some());
            cluster.run_for(seconds(4));
            for node in 1..=3 {
                assert_eq!(get(cluster, node, "key").as_deref(), Some("while ahead"));
                assert_eq!(
                    (get(cluster, node, short), get(cluster, node, long).is_some()),
                    (None, true)
                );
            }
        }
        cluster.assert_equal_tables(TOPIC);
    });
}

#[test]
fn a_topic_can_be_deleted_when_it_has_filled_every_disk() {
    simulate(3, |cluster| {
        let [leader, ..] = with_topic(cluster, TopicConfig::default());
        (1..=3).for_each(|node| cluster.machine(node).disk.borrow().set_capacity(Some(16 << 20)));
        for size in [500_000, 20_000, 500] {
            let value = "x".repeat(size);
            cluster.wait_for("the disks to fill", |cluster| {
                cluster.put(leader, TOPIC, &format!("{:?}", now()), &value).err()
            });
        }
        let delete = TopologyCommand::DeleteTopic(cluster.topology().topics[TOPIC].id);
        cluster.on(leader, async |server| server.node.admin.change(delete).await).unwrap();
        with_topic(cluster, TopicConfig::default());
        put(cluster, leader, "key", &"x".repeat(500_000));
    });
}

#[test]
fn without_a_majority_writes_and_look_ups_fail_soon_and_nothing_is_lost() {
    simulate(3, |cluster| {
        let [leader, second, third] = with_topic(cluster, TopicConfig::default());
        put(cluster, leader, "key", "kept");
        [second, third].into_iter().for_each(|node| cluster.kill(node));
        cluster.run_for(seconds(4));
        let asked = now();
        assert!(matches!(cluster.put(leader, TOPIC, "key", "refused"), Err(Error::Unavailable(_))));
        assert!(matches!(cluster.get(leader, TOPIC, "key"), Err(Error::Unavailable(_))));
        assert!(now() - asked < seconds(1));
        restart(cluster, &[third]);
        assert_eq!(get(cluster, third, "key").as_deref(), Some("kept"));
    });
}
