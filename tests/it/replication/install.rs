//! Replacing a follower that is too far behind.

use lastword::sim::{Effect, Fault, Keep};
use lastword::{ErrorKind, ReadOptions};

use super::{ALL, Node};
use crate::support::rig::{DAY, HOUR, fill, pairs, refused, stats, table, write};
use crate::support::{files_ending, files_holding, tamper};

/// A follower that holds a value whose tombstone its leader has dropped.
fn left_behind() -> (Node, Node) {
    let settings = "segment.bytes=2KiB producer.id.expiration.ms=7d";
    let (leader, follower) = (Node::leader(settings), Node::follower(settings));
    fill(&leader.topic, 0..50, 0);
    leader.commit("k=doomed");
    follower.catch_up(&leader);
    leader.send(0, 0, 2).unwrap();
    leader.note("applied");
    fill(&leader.topic, 0..100, 1);
    leader.commit("k sent noted");
    leader.rig.pass(2 * DAY);
    leader.topic.compact().unwrap();
    (leader, follower)
}

#[test]
fn an_install_brings_all_that_the_leader_knows_and_leaves_nothing_old() {
    let (leader, mut follower) = left_behind();
    let mut stale = follower.queue.position(51).unwrap();
    follower.install(&leader, 1).unwrap();
    assert!(files_holding(follower.disk(), b"doomed").is_empty());
    follower.cut_power(Keep::Nothing);
    assert_eq!(table(&follower.topic), table(&leader.topic));
    let read = follower.queue.read_from(&mut stale, ReadOptions::default());
    refused(read, ErrorKind::PositionLost, "tombstone");
    follower.replica.lead(2).unwrap();
    assert_eq!(follower.noted().as_deref(), Some("applied"));
    assert_eq!(follower.send(0, 0, 2).unwrap(), 51..53);
}

#[test]
fn readers_see_the_old_table_until_an_install_is_finished() {
    let (leader, follower) = left_behind();
    let (old, files) = (table(&follower.topic), files_ending(follower.disk(), ".seg"));
    let begin = || follower.replica.install(leader.replica.export(ALL).unwrap()).unwrap();
    drop(begin());
    assert_eq!(files_ending(follower.disk(), ".seg"), files);
    let (install, snapshot) = (begin(), follower.topic.snapshot().unwrap());
    follower.topic.compact().unwrap();
    assert_eq!(table(&follower.topic), old);
    install.finish().unwrap();
    assert_eq!(table(&follower.topic), table(&leader.topic));
    assert!(snapshot.get("k").unwrap().is_some());
}

#[test]
fn a_power_cut_anywhere_in_an_install_leaves_the_old_table_or_the_new() {
    let (leader, template) = left_behind();
    let (old, new) = (table(&template.topic), table(&leader.topic));
    for cut in 0.. {
        let mut node = template.fork(cut);
        node.replica.follow(1).unwrap();
        let crash = Fault::new(Effect::PowerCut(Keep::Random));
        node.disk().inject(crash.when(|operation| operation.kind().changes_disk()).after(cut));
        let done = node.install(&leader, 2000).is_ok();
        node.disk().heal();
        node.cut_power(Keep::Random);
        let found = table(&node.topic);
        assert!(found == new || (found == old && !done), "cut {cut}");
        assert_eq!(files_ending(node.disk(), ".seg").len(), stats(&node.queue).segments.len());
        if done {
            break;
        }
    }
}

#[test]
fn an_install_never_lowers_the_end() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    ["a=1", "b=1"].into_iter().for_each(|batch| leader.commit(batch));
    follower.catch_up(&leader);
    let install = follower.replica.install(leader.replica.export(1).unwrap()).unwrap();
    assert!(!install.is_complete());
    refused(install.finish(), ErrorKind::InvalidInput, "append more");
    let fetched = leader.replica.fetch(0, ALL).unwrap();
    refused(follower.replica.install(fetched), ErrorKind::InvalidInput, "export");
    assert_eq!(table(&follower.topic), pairs("a=1 b=1"));
}

#[test]
fn an_install_ends_with_its_epoch() {
    let (leader, follower) = left_behind();
    let install = follower.replica.install(leader.replica.export(ALL).unwrap()).unwrap();
    follower.replica.follow(2).unwrap();
    refused(install.finish(), ErrorKind::Fenced, "follows in epoch 2");
}

#[test]
fn a_follower_that_a_trim_has_passed_begins_again_at_the_leaders_start() {
    for start in [2, 3] {
        let (leader, mut follower) = (Node::leader(""), Node::follower(""));
        leader.note("applied");
        leader.commit_all();
        follower.catch_up(&leader);
        leader.commit("a=1 b=1");
        leader.queue.trim(start).unwrap();
        refused(follower.pull(&leader, ALL), ErrorKind::PositionLost, "install");
        follower.install(&leader, ALL).unwrap();
        leader.commit("c=1");
        follower.catch_up(&leader);
        follower.restart();
        assert_eq!(follower.ends(), leader.ends());
        assert_eq!(table(&follower.topic), table(&leader.topic));
        assert_eq!(follower.noted().as_deref(), Some("applied"));
    }
}

#[test]
fn an_install_heals_a_damaged_follower() {
    let settings = "segment.bytes=1KiB";
    let (leader, mut follower) = (Node::leader(settings), Node::follower(settings));
    let expected = fill(&leader.topic, 0..50, 0);
    leader.commit_all();
    follower.catch_up(&leader);
    follower.rig.store.close().unwrap();
    let first = &files_ending(follower.disk(), ".seg")[0];
    tamper(follower.disk(), first, |bytes| bytes.truncate(100));
    follower.open();
    assert!(stats(&follower.queue).trouble.is_some());
    follower.replica.follow(1).unwrap();
    follower.install(&leader, ALL).unwrap();
    assert_eq!(table(&follower.topic), expected);
    assert!(stats(&follower.queue).trouble.is_none());
}

#[test]
fn a_key_index_that_a_snapshot_kept_through_an_install_is_not_used_after_a_crash() {
    let (other, leader) = (Node::leader(""), Node::leader(""));
    let mut follower = Node::follower("segment.bytes=128KiB");
    fill(&other.topic, 0..1000, 0);
    other.commit_all();
    follower.pull(&other, ALL).unwrap();
    follower.rig.pass(HOUR);
    assert_eq!(files_ending(follower.disk(), ".keys").len(), 1);
    let _snapshot = follower.topic.snapshot().unwrap();
    let expected = fill(&leader.topic, 1000..2000, 0);
    write(&leader.topic, "uncommitted=1");
    leader.replica.set_high_watermark(1, 1000).unwrap();
    follower.install(&leader, ALL).unwrap();
    follower.cut_power(Keep::Nothing);
    assert_eq!(table(&follower.topic), expected);
}

#[test]
fn an_install_from_a_leader_that_lacks_committed_messages_is_refused() {
    let (leader, follower) = (Node::new(""), Node::new(""));
    write(&leader.topic, "a=1");
    write(&follower.topic, "a=1 b=1");
    leader.replica.lead(1).unwrap();
    follower.replica.follow(1).unwrap();
    let install = follower.replica.install(leader.replica.export(ALL).unwrap()).unwrap();
    assert!(!install.is_complete());
    let nothing = leader.replica.fetch(install.end(), ALL).unwrap();
    refused(install.append(nothing), ErrorKind::Diverged, "copy it afresh");
}
