//! Roles, epochs, the high watermark and the tombstone bound.

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{AppendOptions, EpochEnd, ErrorKind, NewMessage, ReadOptions, Role};

use super::{ALL, Node};
use crate::support::rig::{DAY, HOUR, offsets, pairs, refused, table, value, write};

#[test]
fn a_first_role_commits_what_the_queue_held_and_nothing_later() {
    let node = Node::new("durability=buffered");
    write(&node.topic, "a=1");
    assert_eq!(node.replica.role(), Role::Alone);
    refused(node.replica.set_high_watermark(0, 1), ErrorKind::Fenced, "is not replicated");
    node.replica.lead(0).unwrap();
    write(&node.topic, "a=2");
    let ends = node.ends();
    assert_eq!((ends.end, ends.synced, ends.written), (1, 1, 2));
    assert_eq!(table(&node.topic), pairs("a=1"));
}

#[test]
fn readers_and_the_table_stay_below_the_high_watermark_and_replication_does_not() {
    let node = Node::leader("");
    node.commit("a=1 b=1");
    write(&node.topic, "a=2 b c=1");
    assert_eq!(table(&node.topic), pairs("a=1 b=1"));
    assert_eq!(value(&node.topic, "c"), None);
    refused(node.queue.read(3, ReadOptions::default()), ErrorKind::BeyondEnd, "2");
    refused(node.queue.trim(3), ErrorKind::BeyondEnd, "2");
    assert_eq!(node.replica.fetch(2, ALL).unwrap().offsets(), 2..5);
}

#[test]
fn the_high_watermark_never_falls_and_never_passes_what_is_written() {
    let node = Node::leader("");
    write(&node.topic, "a=1 b=1");
    assert_eq!(node.replica.set_high_watermark(1, 100).unwrap(), 2);
    assert_eq!(node.replica.set_high_watermark(1, 1).unwrap(), 2);
    write(&node.topic, "c=1");
    assert_eq!(node.ends().end, 2);
}

#[test]
fn the_high_watermark_outlives_a_close_and_a_kill() {
    let mut node = Node::leader("");
    node.commit("a=1");
    write(&node.topic, "a=2");
    node.restart();
    assert_eq!((node.ends().end, node.ends().written), (1, 2));
    node.replica.lead(2).unwrap();
    node.commit("a=3");
    write(&node.topic, "a=4");
    node.disk().kill();
    node.open();
    node.topic.compact().unwrap();
    assert_eq!((table(&node.topic), node.ends().written), (pairs("a=3"), 4));
}

#[test]
fn a_power_cut_never_sets_the_high_watermark_below_what_compaction_relied_on() {
    let mut node = Node::leader("");
    node.commit("a=1");
    node.commit("a=2");
    node.topic.compact().unwrap();
    node.cut_power(Keep::Nothing);
    assert_eq!(table(&node.topic), pairs("a=2"));
}

#[test]
fn a_high_watermark_over_lost_messages_does_not_commit_their_successors() {
    for seed in 0..40 {
        let mut node = Node::leader("durability=buffered").fork(seed);
        node.replica.lead(2).unwrap();
        node.commit("a=1 b=1 c=1");
        node.cut_power(Keep::Random);
        node.replica.lead(3).unwrap();
        let committed = node.ends().end;
        write(&node.topic, "x=1 y=1 z=1");
        node.queue.flush().unwrap();
        node.cut_power(Keep::Nothing);
        assert_eq!(node.ends().end, committed, "seed {seed}");
    }
}

#[test]
fn a_message_that_is_not_committed_supersedes_nothing() {
    let node = Node::leader("delete.retention.ms=0 segment.bytes=1KiB");
    node.commit("k=1 gone=1");
    write(&node.topic, "k=2 gone");
    node.rig.pass(DAY);
    node.topic.compact().unwrap();
    node.replica.follow(2).unwrap();
    node.replica.truncate(2, 2).unwrap();
    assert_eq!(table(&node.topic), pairs("k=1 gone=1"));
}

#[test]
fn a_replicated_queue_reopens_passive_and_needs_a_later_epoch_to_lead() {
    let mut node = Node::leader("");
    node.replica.lead(5).unwrap();
    node.replica.lead(5).unwrap();
    node.cut_power(Keep::Nothing);
    assert_eq!((node.replica.role(), node.replica.epoch()), (Role::Passive, 5));
    refused(node.topic.put("a", "1"), ErrorKind::Fenced, "does not lead");
    refused(node.replica.fetch(0, ALL), ErrorKind::Fenced, "no role since epoch 5");
    refused(node.replica.follow(4), ErrorKind::Fenced, "has reached epoch 5");
    refused(node.replica.lead(5), ErrorKind::Fenced, "later epoch");
    node.replica.lead(6).unwrap();
    node.topic.put("a", "1").unwrap();
}

#[test]
fn a_replica_may_win_the_epoch_that_it_was_fenced_into_unless_that_has_had_a_leader() {
    let (first, second) = (Node::follower(""), Node::follower(""));
    first.replica.lead(1).unwrap();
    first.commit("a=1");
    second.catch_up(&first);
    first.replica.follow(1).unwrap();
    refused(first.replica.lead(1), ErrorKind::Fenced, "has had a leader");
    refused(second.replica.lead(1), ErrorKind::Fenced, "has had a leader");
}

#[test]
fn calls_under_an_old_epoch_are_refused() {
    let node = Node::leader("");
    node.replica.lead(2).unwrap();
    let under = |epoch| {
        node.queue.submit(&[NewMessage::new("a", "1")], AppendOptions::default().epoch(epoch))
    };
    refused(under(1), ErrorKind::Fenced, "epoch 1 is refused in epoch 2");
    assert_eq!(under(2).unwrap().offsets(), 0..1);
    refused(node.replica.set_high_watermark(1, 1), ErrorKind::Fenced, "leads in epoch 2");
    refused(node.replica.lead(1), ErrorKind::Fenced, "has reached epoch 2");
    assert_eq!(node.replica.role(), Role::Leader);
    node.replica.follow(3).unwrap();
    refused(under(3), ErrorKind::Fenced, "does not lead");
    refused(node.replica.truncate(2, 0), ErrorKind::Fenced, "follows in epoch 3");
}

#[test]
fn a_role_whose_epoch_did_not_reach_the_disk_is_not_taken() {
    let node = Node::new("");
    let fail = || Fault::new(Effect::Fail).on(OperationKind::Sync).path("manifest");
    node.disk().inject(fail());
    refused(node.replica.lead(1), ErrorKind::Io, "manifest");
    write(&node.topic, "a=1");
    assert_eq!((node.replica.role(), node.ends().end), (Role::Alone, 1));
    node.replica.lead(1).unwrap();
    node.disk().inject(fail());
    refused(node.replica.follow(2), ErrorKind::Io, "manifest");
    assert_eq!((node.replica.role(), node.replica.epoch()), (Role::Passive, 1));
    node.queue.reopen().unwrap();
    node.replica.follow(2).unwrap();
}

#[test]
fn a_replicated_queue_skips_no_offsets_after_a_loss() {
    let mut node = Node::leader("durability=buffered");
    node.commit("a=1");
    node.queue.flush().unwrap();
    write(&node.topic, "a=2");
    node.cut_power(Keep::Nothing);
    node.replica.lead(2).unwrap();
    assert_eq!(node.topic.put("a", "3").unwrap().offset, 1);
}

#[test]
fn each_epoch_keeps_its_end_through_compaction_and_restart() {
    let mut node = Node::new("");
    write(&node.topic, "a=0");
    for (epoch, batch) in [(2, "a=1 a=2"), (5, "a=3"), (7, "a=4 a=5")] {
        node.replica.lead(epoch).unwrap();
        node.commit(batch);
    }
    node.replica.lead(9).unwrap();
    node.topic.compact().unwrap();
    node.cut_power(Keep::Nothing);
    assert_eq!(offsets(&node.queue), [5]);
    for (asked, epoch, end) in [(1, 0, 1), (2, 2, 3), (4, 2, 3), (5, 5, 4), (7, 7, 6), (9, 7, 6)] {
        assert_eq!(node.replica.end_of_epoch(asked).unwrap(), EpochEnd { epoch, end });
    }
}

#[test]
fn only_tombstones_below_the_hosts_bound_are_dropped() {
    let mut node = Node::new("");
    refused(node.replica.set_tombstone_bound(Some(0)), ErrorKind::InvalidInput, "role");
    node.replica.lead(1).unwrap();
    node.commit("a=1 b=1 a b");
    node.replica.set_tombstone_bound(Some(3)).unwrap();
    node.cut_power(Keep::Nothing);
    node.rig.pass(2 * DAY);
    node.topic.compact().unwrap();
    assert_eq!(offsets(&node.queue), [3]);
    node.replica.set_tombstone_bound(None).unwrap();
    node.rig.pass(HOUR);
    assert_eq!(offsets(&node.queue), [0u64; 0]);
}

#[test]
fn a_bound_that_is_lowered_stops_a_compaction_that_is_under_way() {
    let node = Node::leader("delete.retention.ms=0");
    node.commit("a=1 b=1 a");
    let lower = |_| {
        node.replica.set_tombstone_bound(Some(0)).unwrap();
        std::ops::ControlFlow::Continue(())
    };
    node.topic.compact_with(lower).unwrap();
    assert_eq!(offsets(&node.queue), [1, 2]);
}

#[test]
fn a_follower_leaves_expiry_to_its_leader() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.topic.append(NewMessage::new("a", "1").ttl(HOUR)).unwrap();
    leader.commit_all();
    follower.catch_up(&leader);
    follower.rig.pass(2 * HOUR);
    follower.topic.compact().unwrap();
    assert_eq!((value(&follower.topic, "a"), follower.ends().written), (None, 1));
    follower.replica.lead(2).unwrap();
    follower.rig.pass(HOUR);
    assert_eq!(follower.ends().written, 2);
}

#[test]
fn a_role_that_is_taken_beside_a_reopen_whose_recovery_fails_is_an_error() {
    // Nothing shows when the role is waiting for the reopen, so each round gives it longer.
    for round in 0..20 {
        let node = Node::new("");
        node.disk().inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".journal"));
        node.topic.put("a", "1").unwrap_err();
        node.disk().inject(Fault::new(Effect::Hang).on(OperationKind::List));
        node.disk().inject(Fault::new(Effect::Fail).on(OperationKind::Create).always());
        std::thread::scope(|scope| {
            let reopen = scope.spawn(|| node.queue.reopen());
            node.disk().wait_until_hanging();
            let lead = scope.spawn(|| node.replica.lead(1));
            (0..round * 10).for_each(|_| std::thread::yield_now());
            node.disk().release();
            refused(reopen.join().unwrap(), ErrorKind::Io, "create");
            refused(lead.join().unwrap(), ErrorKind::Io, "create");
        });
        node.disk().heal();
        node.replica.lead(1).unwrap();
    }
}
