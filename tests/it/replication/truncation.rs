//! Cutting a follower's suffix.

use std::time::Duration;

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{AppendOptions, Condition, ErrorKind, NewMessage, Outcome, ReadOptions};

use super::{ALL, Node};
use crate::support::rig::{SECOND, fill, offsets, pairs, refused, stats, table, value, write};
use crate::support::{files_ending, files_holding};

#[test]
fn truncation_is_for_followers_and_stops_at_the_high_watermark() {
    let node = Node::leader("");
    node.commit("a=1 b=1");
    write(&node.topic, "c=1");
    refused(node.replica.truncate(1, 2), ErrorKind::Fenced, "needs a follower");
    node.replica.follow(2).unwrap();
    refused(node.replica.truncate(2, 1), ErrorKind::InvalidInput, "high watermark of 2");
    node.replica.truncate(2, 9).unwrap();
    assert_eq!(node.ends().written, 3);
}

#[test]
fn a_queue_is_cut_at_any_offset_and_goes_on_from_there() {
    let template = Node::leader("segment.bytes=1KiB compression.type=lz4");
    (0..4).for_each(|round| _ = fill(&template.topic, round * 10..round * 10 + 10, round));
    let large = "x".repeat(40_000);
    template.queue.append_batch(&[NewMessage::new("large", &large); 5]).unwrap();
    for offset in [0, 1, 9, 10, 11, 20, 39, 40, 41, 42, 44] {
        let (mut node, follower) = (template.fork(offset), Node::follower(""));
        node.replica.follow(2).unwrap();
        node.replica.truncate(2, offset).unwrap();
        node.replica.lead(3).unwrap();
        follower.reconcile(&node).unwrap();
        follower.catch_up(&node);
        node.commit("next=1");
        follower.catch_up(&node);
        node.restart();
        assert_eq!(offsets(&node.queue), Vec::from_iter(0..=offset));
        assert_eq!(table(&follower.topic), table(&node.topic));
    }
}

#[test]
fn a_power_cut_anywhere_in_a_truncation_leaves_the_old_end_or_the_new() {
    let template = Node::leader("segment.bytes=1KiB");
    let kept = fill(&template.topic, 0..15, 0);
    template.commit_all();
    fill(&template.topic, 0..60, 1);
    for cut in 0.. {
        let mut node = template.fork(cut);
        node.replica.follow(2).unwrap();
        node.disk().inject(Fault::new(Effect::PowerCut(Keep::Random)).after(cut));
        let done = node.replica.truncate(2, 18).is_ok();
        node.disk().heal();
        node.cut_power(Keep::Random);
        let (written, stats) = (node.ends().written, stats(&node.queue));
        assert!(written == 18 || (written == 75 && !done), "cut {cut}: {written}");
        assert_eq!(table(&node.topic), kept);
        assert_eq!(files_ending(node.disk(), ".seg").len(), stats.segments.len());
        if done {
            break;
        }
    }
}

#[test]
fn bytes_that_a_reader_holds_outlive_a_truncation_of_their_file() {
    let node = Node::leader("");
    node.commit("a=kept");
    write(&node.topic, "a=secret");
    let (read, snapshot) =
        (node.queue.read(0, ReadOptions::default()).unwrap(), node.topic.snapshot().unwrap());
    node.replica.follow(2).unwrap();
    node.replica.truncate(2, 1).unwrap();
    assert_eq!(read.get(0).unwrap().value(), Some(&b"kept"[..]));
    assert_eq!(snapshot.get("a").unwrap().unwrap().offset(), 0);
    drop(snapshot);
    assert!(
        files_holding(node.disk(), b"secret").is_empty() && node.disk().violations().is_empty()
    );
}

#[test]
fn truncation_takes_back_producers_epochs_the_hosts_value_and_conditions() {
    let node = Node::leader("");
    node.send(0, 0, 1).unwrap();
    node.note("first");
    node.commit_all();
    node.replica.lead(2).unwrap();
    node.send(0, 1, 2).unwrap();
    node.note("second");
    let once = |key| node.topic.append(NewMessage::new(key, "1").when(Condition::Absent));
    once("x").unwrap();
    refused(once("x"), ErrorKind::ConditionFailed, "offset 5");
    node.replica.follow(3).unwrap();
    node.replica.truncate(3, 2).unwrap();
    assert_eq!(node.replica.end_of_epoch(u32::MAX).unwrap().epoch, 1);
    assert_eq!(node.noted().as_deref(), Some("first"));
    node.replica.lead(4).unwrap();
    assert_eq!([once("y").unwrap().offset, once("x").unwrap().offset], [2, 3]);
    refused(once("y"), ErrorKind::ConditionFailed, "offset 2");
    assert_eq!(node.send(0, 1, 2).unwrap(), 4..6);
}

#[test]
fn an_append_that_was_truncated_away_is_never_reported_committed() {
    let (old, new) = (Node::leader(""), Node::follower(""));
    let submit = || old.queue.submit(&[NewMessage::new("a", "1")], AppendOptions::default());
    let kept = submit().unwrap().committed();
    new.catch_up(&old);
    let lost = submit().unwrap().committed();
    new.replica.lead(2).unwrap();
    new.commit("other=1 another=1");
    old.reconcile(&new).unwrap();
    old.catch_up(&new);
    assert_eq!(kept.wait_timeout(Duration::ZERO).unwrap(), Some(3));
    let error = refused(lost.wait_timeout(Duration::ZERO), ErrorKind::Interrupted, "truncated");
    assert_eq!(error.outcome(), Outcome::Unknown);
}

#[test]
fn a_follower_whose_history_is_not_its_leaders_takes_nothing_until_it_is_cut() {
    let (a, b) = (Node::leader(""), Node::follower(""));
    a.commit("k=0");
    b.catch_up(&a);
    for (epoch, node) in [(2, &b), (3, &a), (4, &b), (5, &a)] {
        node.replica.lead(epoch).unwrap();
        write(&node.topic, &format!("k={epoch}"));
    }
    b.replica.follow(5).unwrap();
    refused(b.pull(&a, ALL), ErrorKind::Diverged, "epoch 4, and its leader in epoch 5");
    b.reconcile(&a).unwrap();
    assert_eq!(b.ends().written, 1);
    a.commit_all();
    b.catch_up(&a);
    assert_eq!(table(&b.topic), pairs("k=5"));
}

/// A compaction of a segment with an uncommitted end hangs in its sync, while the queue is cut and
/// gets new messages. `then` runs before the compaction goes on.
fn truncate_under_compaction(then: impl FnOnce(&Node)) -> Node {
    let node = Node::leader("");
    node.commit("a=1 a=2");
    write(&node.topic, "cut=1 cut=2 cut=3");
    node.disk().inject(Fault::new(Effect::Hang).on(OperationKind::Sync).path("-1.seg"));
    std::thread::scope(|scope| {
        let compaction = scope.spawn(|| node.topic.compact());
        node.disk().wait_until_hanging();
        node.replica.follow(2).unwrap();
        node.replica.truncate(2, 2).unwrap();
        node.replica.lead(3).unwrap();
        node.commit("new=1");
        then(&node);
        node.disk().release();
        compaction.join().unwrap().unwrap();
    });
    node
}

#[test]
fn a_compaction_that_a_truncation_overtakes_brings_nothing_back() {
    let mut node = truncate_under_compaction(|_| {});
    node.restart();
    assert_eq!((table(&node.topic), offsets(&node.queue)), (pairs("a=2 new=1"), vec![1, 2]));
}

#[test]
fn the_output_of_an_overtaken_compaction_is_no_damage_after_a_crash() {
    truncate_under_compaction(|node| assert_eq!(table(&node.fork(1).topic), pairs("a=2 new=1")));
}

#[test]
fn a_key_index_of_messages_that_were_cut_never_comes_back() {
    let mut node = Node::leader("segment.bytes=128KiB");
    fill(&node.topic, 0..1000, 0);
    node.commit_all();
    // The journal stays, since its retirement would commit the high watermark.
    node.rig.pass(SECOND);
    assert_eq!(files_ending(node.disk(), ".keys").len(), 1);
    // The open cannot remove the run, which reaches past a high watermark that has fallen back.
    let marks = files_ending(node.disk(), "marks");
    node.disk().inject(Fault::new(Effect::Fail).on(OperationKind::Remove).path(".keys"));
    node.disk().kill();
    node.disk().remove(&marks[0]).unwrap();
    node.open();
    assert_eq!((node.ends().end, files_ending(node.disk(), ".keys").len()), (0, 1));
    node.replica.follow(2).unwrap();
    node.replica.truncate(2, 0).unwrap();
    node.replica.lead(3).unwrap();
    let new = fill(&node.topic, 1000..2000, 1);
    node.commit_all();
    node.disk().kill();
    node.open();
    assert_eq!(value(&node.topic, "key-01500").as_ref(), new.get("key-01500"));
}
