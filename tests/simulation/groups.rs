//! Consumer groups: their offsets, their coordinator, and the tombstones that they hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use lastword::{ErrorKind, GroupOffset, Routing, Seek, StoreConfig, TopicConfig};

use crate::cluster::groups::{Consumer, Description, EpochOffset, Patience, Resume, Term};
use crate::cluster::metadata::groups::{
    Batch, GroupChange, GroupCommand, Member, MemberChanges, Record, Step,
};
use crate::cluster::metadata::{Applied, QueueChange, TopicChange, TopologyCommand, Versioned};
use crate::cluster::{Error, Result};
use crate::harness::{Cluster, Server, eager_compaction, has_warned, seconds, simulate};

const TOPIC: &str = "prices";
const GROUP: &str = "billing";

fn configure(cluster: &mut Cluster, change: impl FnOnce(StoreConfig) -> StoreConfig) {
    let Versioned { version, value } = cluster.topology().config.clone();
    let command = TopologyCommand::Configure(Versioned { version, value: change(value) });
    cluster.on(cluster.serving()[0], async |it| it.node.admin.change(command).await).unwrap();
}

/// The coordinator that all serving nodes agree on, and its term.
fn coordinator(cluster: &mut Cluster) -> (u32, Arc<Term>) {
    cluster.wait_for("a coordinator", |cluster| {
        let named = |node| cluster.server(node)?.node.groups.coordinator().ok();
        let node = cluster.serving().into_iter().find_map(named)?.node.0;
        let term = cluster.server(node)?.node.groups.term()?;
        Some((node, term))
    })
}

fn offset(queue: u32, offset: u64) -> EpochOffset {
    EpochOffset { offset: GroupOffset::new(TOPIC, queue, offset), leader_epoch: Some(7) }
}

fn commit(cluster: &mut Cluster, group: &'static str, queue: u32, at: u64) -> Result {
    let (node, term) = coordinator(cluster);
    cluster.on(node, async move |_| term.commit(group, &[offset(queue, at)]).await)
}

fn describe(cluster: &mut Cluster, node: u32) -> Result<Description> {
    cluster.on(node, async |it| it.node.groups.describe(&[GROUP], Patience::Retry).await?.remove(0))
}

/// The offset, the lag and the lost mark in queue 0, which every node must give alike.
#[track_caller]
fn progress(cluster: &mut Cluster) -> (Option<u64>, u64, bool) {
    let mut answers = BTreeSet::new();
    for node in cluster.serving() {
        let queue = describe(cluster, node).unwrap().queues.remove(0);
        answers.insert((queue.offset, queue.measured.unwrap().lag, queue.is_lost));
    }
    assert_eq!(answers.len(), 1, "{answers:?}");
    answers.pop_first().unwrap()
}

fn names(cluster: &mut Cluster) -> Vec<String> {
    let all = cluster.on(cluster.serving()[0], async |it| it.node.groups.list().await);
    all.unwrap().into_iter().map(|it| it.name).collect()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, kind: ErrorKind) {
    let error = result.err();
    assert_eq!(error.as_ref().and_then(Error::kind), Some(kind), "{error:?}");
}

/// Writes a value at offset 0, another key at 1, and the first one's tombstone at 2.
fn write_and_delete(cluster: &mut Cluster) {
    cluster.put(1, TOPIC, "gone", "1").unwrap();
    cluster.put(1, TOPIC, "kept", "2").unwrap();
    cluster.on(1, |server| server.put(TOPIC, "gone".into(), None)).unwrap();
}

/// One past the last tombstone that each replica of queue 0 has dropped, after some time.
fn dropped_after(cluster: &mut Cluster, time: Duration) -> BTreeSet<u64> {
    cluster.run_for(time);
    let replicas = cluster.replicas(TOPIC, 0).into_iter();
    replicas.map(|(_, queue)| queue.delete_watermarks().unwrap().dropped_to).collect()
}

/// Stops compaction on all nodes but one.
fn compact_only_on(cluster: &Cluster, node: u32) {
    let others = cluster.serving().into_iter().filter(|it| *it != node);
    others.for_each(|it| cluster.server(it).unwrap().store.pause_compaction());
}

fn dropped_on(cluster: &Cluster, node: u32) -> u64 {
    let queue = cluster.server(node).unwrap().store.topic(TOPIC).unwrap().queue(0).unwrap();
    queue.delete_watermarks().unwrap().dropped_to
}

/// Returns at the first moment at which the node would answer a fetch from queue 0.
fn await_fetch(cluster: &mut Cluster, node: u32) {
    let (id, node) = (cluster.queue(TOPIC, 0).id, cluster.server(node).unwrap().node);
    cluster.wait_until("a fetch", |_| {
        node.replicas.leadership(id).is_ok_and(|it| node.groups.may_serve(&it).unwrap())
    });
}

fn move_leader(cluster: &mut Cluster, to: u32) {
    let change = (cluster.queue(TOPIC, 0).current(), QueueChange::Prefer(Some(cluster.member(to))));
    let command = TopologyCommand::ChangeQueues(vec![change]);
    cluster.on(to, async |it| it.node.consensus.propose(command).await).unwrap();
    await_fetch(cluster, to);
}

/// A group's record in queue 0, as a node has it now.
fn record(cluster: &Cluster, node: u32, group: &str) -> Record {
    let (id, node) = (cluster.queue(TOPIC, 0).id, cluster.server(node).unwrap().node);
    node.consensus.read(|state| state.groups.get(group).unwrap().records[&id].clone())
}

fn restart(cluster: &mut Cluster, node: u32) {
    cluster.start(node);
    cluster.await_serving([node]);
    cluster.await_health();
}

#[test]
fn a_deposed_coordinator_stores_nothing_and_its_successor_has_its_members_and_offsets() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        cluster.on(2, async |it| it.node.groups.create(GROUP).await).unwrap();
        let (old, term) = coordinator(cluster);
        let member = Member { state: "its state".into(), ..Member::default() };
        let members = vec![("a".to_owned(), Some(member.clone()))];
        let first = Arc::clone(&term);
        let claim = cluster.on(old, async move |_| {
            let claim = first.claim(GROUP).await.unwrap();
            claim.change_members(MemberChanges { state: Some("stable".into()), members });
            first.flush(GROUP).await.unwrap();
            first.commit(GROUP, &[offset(0, 5)]).await.map(|()| claim).unwrap()
        });
        let other = old % 3 + 1;
        assert_refused(
            cluster.on(other, async |it| it.node.groups.delete(GROUP).await),
            ErrorKind::InUse,
        );
        let epoch =
            cluster.server(old).unwrap().node.consensus.read(|it| it.groups.coordinator.epoch);

        cluster.isolate(old);
        let late = cluster.on(old, async move |_| term.commit(GROUP, &[offset(0, 99)]).await);
        assert!(matches!(late, Err(Error::Moved)), "{late:?}");
        drop(claim);
        let (new, term) = coordinator(cluster);
        assert_ne!(new, old);
        cluster.heal_network();
        cluster.await_health();
        for number in 0..5 {
            let steps = vec![Step::Release(GROUP.into())];
            let change = GroupChange::Coordinate(Batch { epoch, number, steps });
            let applied: Result<Applied> = cluster.on(old, async |it| {
                it.node.consensus.propose(GroupCommand { time: 0, change }).await
            });
            assert!(matches!(applied, Err(Error::Moved)), "{applied:?}");
        }

        let offsets = cluster.on(old, async |it| it.node.groups.offsets(GROUP).await).unwrap();
        assert_eq!(offsets.committed, [offset(0, 5)]);
        let (claim, stored) = term.resume().unwrap().remove(0);
        assert_eq!((stored.state, &stored.members["a"]), (Some("stable".into()), &member));
        drop(claim);
        cluster.on(new, async move |_| term.flush(GROUP).await).unwrap();
        cluster.on(old, async |it| it.node.groups.delete(GROUP).await).unwrap();
    });
}

#[test]
fn groups_are_created_within_their_rules_and_go_with_their_topics() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default().queues(2).routing(Routing::Manual));
        configure(cluster, |config| config.group_auto_create_max(2));
        let (node, term) = coordinator(cluster);
        assert_refused(
            cluster.on(node, async move |_| term.claim(GROUP).await),
            ErrorKind::NotFound,
        );
        assert_refused(commit(cluster, "no name", 0, 1), ErrorKind::InvalidInput);
        assert_refused(commit(cluster, "first", 2, 1), ErrorKind::NotFound);
        commit(cluster, "first", 0, 1).unwrap();
        commit(cluster, "second", 1, 1).unwrap();
        assert_refused(commit(cluster, "third", 0, 1), ErrorKind::NotFound);
        let create = async |it: Server| it.node.groups.create(GROUP).await;
        cluster.on(3, create).unwrap();
        assert_refused(cluster.on(2, create), ErrorKind::AlreadyExists);
        commit(cluster, GROUP, 0, 1).unwrap();

        let id = cluster.topology().topics[TOPIC].id;
        let drop_queue = TopicChange::DropQueue(1);
        cluster.on(1, async move |it| it.node.admin.change_topic(id, drop_queue).await).unwrap();
        assert_eq!(names(cluster), [GROUP, "first"]);
        let delete = TopologyCommand::DeleteTopic(id);
        cluster.on(1, async move |it| it.node.admin.change(delete).await).unwrap();
        cluster.create_topic(TOPIC, TopicConfig::default());
        assert_eq!(names(cluster), [GROUP]);
        assert!(describe(cluster, 2).unwrap().queues.is_empty());
    });
}

#[test]
fn offsets_expire_neither_early_by_a_wrong_clock_nor_never_because_of_restarts() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default());
        configure(cluster, |config| config.group_offsets_retention(seconds(20)));
        commit(cluster, GROUP, 0, 1).unwrap();
        for clock in (1..=3).map(|node| &cluster.machine(node).clock) {
            clock.set_wall(clock.wall() + 86_400_000);
        }
        cluster.run_for(seconds(15));
        assert_eq!(names(cluster), [GROUP]);

        for _ in 0..4 {
            (1..=3).for_each(|node| cluster.kill(node));
            (1..=3).for_each(|node| cluster.start(node));
            cluster.await_serving(1..=3);
            cluster.run_for(seconds(4));
        }
        assert_eq!(names(cluster), [""; 0]);
    });
}

#[test]
fn every_replica_holds_tombstones_for_a_group_also_after_a_restart_or_a_fresh_copy() {
    simulate(5, |cluster| {
        cluster.create_topic(TOPIC, eager_compaction());
        configure(cluster, |config| config.group_auto_create(true));
        let (node, term) = coordinator(cluster);
        let claim = cluster.on(node, async move |_| {
            let claim = term.claim(GROUP).await.unwrap();
            term.subscribe(GROUP, &[TOPIC.into()].into()).await.map(|()| claim).unwrap()
        });
        write_and_delete(cluster);
        assert_eq!(dropped_after(cluster, seconds(12)), [0].into());
        commit(cluster, GROUP, 0, 1).unwrap();
        drop(claim);

        let leader = cluster.leader(TOPIC, 0);
        let follower = cluster.replicas(TOPIC, 0).iter().find(|it| it.0 != leader).unwrap().0;
        cluster.kill(leader);
        restart(cluster, leader);
        cluster.wipe(follower);
        restart(cluster, follower);
        assert_eq!(dropped_after(cluster, seconds(12)), [0].into());
        for (_, queue) in cluster.replicas(TOPIC, 0) {
            assert_eq!(queue.stats().unwrap().held_by_group.as_deref(), Some(GROUP));
        }
        assert_eq!(progress(cluster), (Some(1), 2, false));

        commit(cluster, GROUP, 0, 3).unwrap();
        assert_eq!(dropped_after(cluster, seconds(12)), [3].into());
        // Tombstones that are gone cannot be missed by going back, or by a group that is new.
        commit(cluster, GROUP, 0, 1).unwrap();
        commit(cluster, "late", 0, 1).unwrap();
        assert_eq!(progress(cluster), (Some(1), 1, false));
        assert!(
            cluster
                .on(1, async |it| it.node.groups.list().await)
                .unwrap()
                .iter()
                .all(|it| !it.is_lost)
        );
    });
}

#[test]
fn a_missed_delete_stays_marked_through_commits_and_leaders_until_a_reset() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, eager_compaction().max_compaction_lag(Some(seconds(10))));
        write_and_delete(cluster);
        commit(cluster, GROUP, 0, 1).unwrap();
        commit(cluster, "other", 0, 1).unwrap();
        let leader = cluster.leader(TOPIC, 0);
        let queue = cluster.server(leader).unwrap().store.topic(TOPIC).unwrap().queue(0).unwrap();
        cluster.wait_until("the erasure", |_| queue.delete_watermarks().unwrap().dropped_to == 3);
        drop(queue);
        commit(cluster, GROUP, 0, 3).unwrap();
        assert_eq!(progress(cluster), (Some(3), 0, true));
        assert!(has_warned(leader, "may have missed a delete"));

        cluster.kill(leader);
        cluster.run_for(seconds(5));
        assert_eq!(progress(cluster), (Some(3), 0, true));
        let steps = cluster.on(cluster.serving()[0], async |Server { node, .. }| {
            let plan = node.groups.plan_reset(GROUP, TOPIC, None, Seek::Earliest).await?;
            node.groups.reset(&plan).await.map(|()| plan.steps)
        });
        assert_eq!(steps.unwrap(), [(0, Some(3), 0)]);
        assert_eq!(progress(cluster), (Some(0), 1, false));

        let is_other_lost = |cluster: &mut Cluster| {
            let list = async |it: Server| it.node.groups.list().await;
            cluster.on(cluster.serving()[0], list).unwrap()[1].is_lost
        };
        assert!(is_other_lost(cluster));
        commit(cluster, "other", 0, 0).unwrap();
        cluster.run_for(seconds(1));
        assert!(!is_other_lost(cluster));
    });
}

#[test]
fn a_less_compacted_leader_keeps_the_tombstones_of_the_values_that_it_still_shows() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, eager_compaction());
        configure(cluster, |config| config.group_auto_create(true));
        let old = cluster.leader(TOPIC, 0);
        let new = old % 3 + 1;
        compact_only_on(cluster, old);
        write_and_delete(cluster);
        cluster.wait_until("the drop", |it| dropped_on(it, old) == 3);
        let (node, term) = coordinator(cluster);
        let _claim = cluster.on(node, async move |_| {
            let claim = term.claim(GROUP).await.unwrap();
            term.subscribe(GROUP, &[TOPIC.into()].into()).await.map(|()| claim).unwrap()
        });
        commit(cluster, "other", 0, 0).unwrap();
        cluster.run_for(seconds(1));
        let needs = |it: &Cluster| [GROUP, "other"].map(|name| record(it, new, name).needs_from());
        assert_eq!(needs(cluster), [3, 3]);

        move_leader(cluster, new);
        assert_eq!(needs(cluster), [0, 0]);
        commit(cluster, GROUP, 0, 1).unwrap();
        commit(cluster, "other", 0, 3).unwrap();
        cluster.server(new).unwrap().store.resume_compaction();
        cluster.run_for(seconds(12));
        assert_eq!(dropped_on(cluster, new), 0);
        assert_eq!(progress(cluster), (Some(1), 2, false));

        commit(cluster, GROUP, 0, 3).unwrap();
        cluster.wait_until("the drop", |it| dropped_on(it, new) == 3);
        assert_eq!(progress(cluster), (Some(3), 0, false));
    });
}

#[test]
fn a_more_compacted_leader_marks_a_group_before_it_serves_a_fetch() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, eager_compaction());
        let new = cluster.leader(TOPIC, 0) % 3 + 1;
        compact_only_on(cluster, new);
        write_and_delete(cluster);
        cluster.wait_until("the drop", |it| dropped_on(it, new) == 3);
        commit(cluster, GROUP, 0, 1).unwrap();
        assert_eq!(progress(cluster), (Some(1), 2, false));

        move_leader(cluster, new);
        assert!(record(cluster, new, GROUP).has_missed_delete());
        commit(cluster, GROUP, 0, 3).unwrap();
        assert_eq!(progress(cluster), (Some(3), 0, true));
    });
}

#[test]
fn a_group_that_reads_past_an_erased_tombstone_is_marked_though_the_leader_dies_at_once() {
    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, eager_compaction().max_compaction_lag(Some(seconds(10))));
        let leader = cluster.leader(TOPIC, 0);
        compact_only_on(cluster, leader);
        write_and_delete(cluster);
        commit(cluster, GROUP, 0, 1).unwrap();
        cluster.wait_until("the erasure", |it| dropped_on(it, leader) == 3);
        await_fetch(cluster, leader);
        cluster.kill(leader);
        cluster.run_for(seconds(5));
        commit(cluster, GROUP, 0, 3).unwrap();
        assert_eq!(progress(cluster), (Some(3), 0, true));
    });
}

#[test]
fn members_on_different_nodes_divide_the_queues_and_a_child_waits_for_its_parent() {
    type Member = (u32, Arc<Consumer>);
    fn join(cluster: &mut Cluster, node: u32) -> Member {
        let join = async |it: Server| it.node.groups.join(GROUP, &it.store.topic(TOPIC)?).await;
        (node, Arc::new(cluster.on(node, join).unwrap()))
    }
    /// Its queues, and whether those are all that it is to have.
    fn rebalance(cluster: &mut Cluster, (node, member): &Member) -> (BTreeMap<u32, Resume>, bool) {
        let member = Arc::clone(member);
        let synced = async move |it: Server| {
            it.node.consensus.sync().await?;
            member.rebalance().await.map(|share| (share.queues, share.is_complete))
        };
        cluster.on(*node, synced).unwrap()
    }
    fn queues(cluster: &mut Cluster, member: &Member) -> Vec<u32> {
        rebalance(cluster, member).0.into_keys().collect()
    }
    fn commit_end(cluster: &mut Cluster, (node, member): &Member, queue: u32) -> Result {
        let member = Arc::clone(member);
        cluster.on(*node, async move |it| {
            let queue = it.store.topic(TOPIC)?.queue(queue)?;
            member.commit(&[queue.position(queue.offsets()?.end)?]).await
        })
    }

    simulate(3, |cluster| {
        cluster.create_topic(TOPIC, TopicConfig::default().routing(Routing::Key));
        configure(cluster, |config| config.group_auto_create(true));
        cluster.put(1, TOPIC, "key", "1").unwrap();
        let split = async |it: Server| it.node.admin.reshape(&it.store.topic(TOPIC)?, &[0]).await;
        assert_eq!(cluster.on(1, split).unwrap(), [1, 2]);
        cluster.await_health();

        let first = join(cluster, 1);
        assert_eq!(queues(cluster, &first), [0, 1, 2]);
        let second = join(cluster, 2);
        assert_eq!(queues(cluster, &second), [0; 0]);
        assert_eq!(queues(cluster, &first), [0, 1, 2]);
        assert_refused(commit_end(cluster, &second, 0), ErrorKind::Fenced);
        assert_refused(commit(cluster, GROUP, 0, 1), ErrorKind::InUse);

        commit_end(cluster, &first, 0).unwrap();
        assert_eq!(rebalance(cluster, &second), ([].into(), false));
        assert_eq!(queues(cluster, &first), [1]);
        assert_eq!(rebalance(cluster, &second), ([(2, Resume::Inherited)].into(), true));
        commit_end(cluster, &second, 2).unwrap();

        drop(second);
        cluster.kill(2);
        cluster.run_for(seconds(5));
        let (queues, is_complete) = rebalance(cluster, &first);
        assert!(is_complete && matches!(queues[&2], Resume::Committed(_)), "{queues:?}");
        drop(first);
        cluster.run_for(seconds(1));
        assert_eq!(describe(cluster, 3).unwrap().summary.members, 0);
    });
}
