//! Giving up a replica, sealing placeholders, and filling those later.

use std::time::Duration;

use lastword::sim::{Effect, Fault, Keep};
use lastword::{EpochEnd, ErrorKind, ReadOptions, Replica, Result, Role};

use super::{ALL, Node, catch_up, pull, sent};
use crate::support::rig::{DAY, HOUR, fill, pairs, refused, stats, table, value, write};
use crate::support::{files_ending, files_holding, tamper};

const SMALL: &str = "segment.bytes=2KiB producer.id.expiration.ms=7d";

impl Node {
    fn replica_of(&self, queue: u32) -> Replica {
        self.topic.queue(queue).unwrap().replica()
    }

    fn ending(&self, queue: u32) -> (u32, EpochEnd) {
        (queue, self.replica_of(queue).end_of_epoch(u32::MAX).unwrap())
    }

    fn discard_all(&self) {
        self.topic.queues().unwrap().iter().rev().for_each(|it| it.replica().discard().unwrap());
    }

    /// Installs one queue, with no more shipments than the install asks for.
    fn fill_from(&self, leader: &Self, queue: u32) -> Result<()> {
        let (ours, theirs) = (self.replica_of(queue), leader.replica_of(queue));
        ours.follow(theirs.epoch())?;
        let mut install = ours.install(sent(&theirs.export(1)?))?;
        while !install.is_complete() {
            let next = theirs.fetch(install.end(), 1)?;
            install = install.append(sent(&next))?;
        }
        install.finish()
    }

    fn fill_all(&self, leader: &Self) {
        for (ours, theirs) in
            self.topic.queues().unwrap().iter().zip(leader.topic.queues().unwrap())
        {
            self.fill_from(leader, ours.number()).unwrap();
            catch_up(ours, &theirs);
        }
    }

    fn is_sound(&self) -> bool {
        self.rig.options.verify("store", None).unwrap().is_sound()
    }
}

/// A follower with sealed segments, an index on disk, and messages that only the journal has.
fn filled() -> (Node, Node) {
    let (leader, follower) = (Node::leader(SMALL), Node::follower(SMALL));
    fill(&leader.topic, 0..100, 0);
    leader.commit_all();
    follower.catch_up(&leader);
    follower.rig.pass(HOUR);
    assert!(!files_ending(follower.disk(), ".keys").is_empty());
    leader.commit("k=doomed");
    follower.catch_up(&leader);
    (leader, follower)
}

/// A leader whose queue 0 was split, and whose queues 1 and 2 were merged into 3. And a node that
/// has sealed the three parents empty.
fn family() -> (Node, Node) {
    let (leader, placeholder) = (Node::leader(SMALL), Node::new(SMALL));
    fill(&leader.topic, 0..60, 0);
    leader.send(0, 0, 2).unwrap();
    leader.commit("gone=1");
    leader.split(0);
    fill(&leader.topic, 10..31, 1);
    leader.commit_all();
    leader.topic.merge(1, 2).unwrap();
    leader.spread_role();
    leader.commit("gone key-00012=last");
    for parents in [&[leader.ending(0)][..], &[leader.ending(2), leader.ending(1)]] {
        assert_eq!(placeholder.topic.apply_reshape(parents).unwrap(), [0u32; 0]);
    }
    (leader, placeholder)
}

#[test]
fn a_discarded_replica_has_nothing_but_its_epoch_and_is_copied_again() {
    let (leader, mut follower) = filled();
    follower.replica.discard().unwrap();
    assert!(files_holding(follower.disk(), b"doomed").is_empty());
    for _ in 0..2 {
        assert_eq!((follower.replica.role(), follower.replica.epoch()), (Role::Passive, 1));
        assert_eq!((follower.ends().written, table(&follower.topic)), (0, pairs("")));
        refused(follower.replica.lead(1), ErrorKind::Fenced, "has had a leader");
        follower.cut_power(Keep::Nothing);
    }
    let syncs = follower.disk().counts().syncs;
    follower.replica.discard().unwrap();
    assert_eq!(follower.disk().counts().syncs, syncs);

    follower.reconcile(&leader).unwrap();
    follower.catch_up(&leader);
    follower.cut_power(Keep::Nothing);
    follower.replica.follow(1).unwrap();
    follower.pull(&leader, ALL).unwrap();
    assert_eq!(table(&follower.topic), table(&leader.topic));
    assert!(follower.is_sound());
}

#[test]
fn a_discard_fails_those_who_wait_and_leaves_a_snapshot_its_table() {
    let leader = Node::leader("");
    leader.commit("a=1");
    let (snapshot, arrival) = (leader.topic.snapshot().unwrap(), leader.queue.arrival(1));
    let mut position = leader.queue.position(1).unwrap();
    let pending = leader.queue.submit(&[lastword::NewMessage::new("b", "1")], Default::default());
    let commit = pending.unwrap().committed();
    leader.replica.discard().unwrap();
    refused(arrival.wait_timeout(Duration::ZERO), ErrorKind::Interrupted, "discarded");
    refused(commit.wait_timeout(Duration::ZERO), ErrorKind::Interrupted, "truncated");
    let read = leader.queue.read_from(&mut position, ReadOptions::default());
    refused(read, ErrorKind::BeyondEnd, "");
    refused(leader.topic.put("a", "2"), ErrorKind::Fenced, "does not lead");
    assert!(snapshot.get("a").unwrap().is_some());
    drop(snapshot);
    assert!(files_ending(leader.disk(), ".seg").is_empty());
}

#[test]
fn a_replica_that_is_damaged_or_will_not_open_is_discarded_and_healed() {
    let (leader, template) = filled();
    let manifest = files_ending(template.disk(), "0/manifest").remove(0);
    let segment = files_ending(template.disk(), ".seg").remove(0);
    let harms: [&dyn Fn(&lastword::sim::SimDisk); 5] = [
        &|disk| tamper(disk, &manifest, |bytes| bytes[20] ^= 1),
        &|disk| disk.remove(&manifest).unwrap(),
        &|disk| disk.remove(manifest.parent().unwrap()).unwrap(),
        &|disk| disk.remove(&segment).unwrap(),
        &|disk| tamper(disk, &segment, |bytes| bytes.truncate(100)),
    ];
    for (case, harm) in (0..).zip(harms) {
        let disk = template.disk().fork(case);
        harm(&disk);
        let mut node = template.on_disk(disk);
        assert!(stats(&node.queue).trouble.is_some(), "case {case}");
        node.replica.discard().unwrap();
        assert!(stats(&node.queue).trouble.is_none(), "case {case}");
        node.reconcile(&leader).unwrap();
        node.catch_up(&leader);
        node.restart();
        assert_eq!(table(&node.topic), table(&leader.topic), "case {case}");
        assert!(node.is_sound(), "case {case}");
    }
}

#[test]
fn a_fault_anywhere_in_a_discard_leaves_all_of_the_replica_or_none() {
    let (leader, template) = filled();
    for effect in [Effect::PowerCut(Keep::Random), Effect::FailPartway] {
        for point in 0.. {
            let mut node = template.fork(point);
            let fault = Fault::new(effect).when(|operation| operation.kind().changes_disk());
            node.disk().inject(fault.after(point));
            let mut done = node.replica.discard().is_ok();
            let is_past_the_end = node.disk().counts().faults == 0;
            node.disk().heal();
            if effect == Effect::FailPartway {
                done = node.replica.discard().map(|()| true).unwrap();
            }
            node.cut_power(Keep::Random);
            let written = node.ends().written;
            assert!(written == 0 || (written == 101 && !done), "{effect:?} at {point}");
            node.reconcile(&leader).unwrap();
            node.pull(&leader, ALL).unwrap();
            assert_eq!(table(&node.topic), table(&leader.topic), "{effect:?} at {point}");
            if is_past_the_end {
                break;
            }
        }
    }
}

#[test]
fn a_reshape_is_repeated_only_on_parents_that_are_whole_or_empty() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.commit("a=1");
    follower.catch_up(&leader);
    leader.commit("b=1");
    let (topic, parent) = (&follower.topic, leader.ending(0));
    refused(leader.topic.apply_reshape(&[parent]), ErrorKind::Fenced, "needs a follower");
    refused(topic.apply_reshape(&[]), ErrorKind::InvalidInput, "one parent");
    refused(topic.apply_reshape(&[parent, parent]), ErrorKind::InvalidInput, "neighbours");
    let far = (0, EpochEnd { epoch: 1, end: u64::MAX });
    refused(topic.apply_reshape(&[far]), ErrorKind::InvalidInput, "cannot end");
    assert_eq!(topic.apply_reshape(&[parent]).unwrap(), [0]);
    follower.catch_up(&leader);
    assert_eq!(topic.apply_reshape(&[(0, EpochEnd { epoch: 2, end: 2 })]).unwrap(), [0]);

    topic.validate_reshape(&[0]).unwrap();
    assert_eq!(topic.apply_reshape(&[parent]).unwrap(), [0u32; 0]);
    refused(topic.validate_reshape(&[0]), ErrorKind::InvalidInput, "sealed");
    leader.split(0);
    assert_eq!(topic.lineage().unwrap(), leader.topic.lineage().unwrap());
    assert_eq!((table(topic), follower.replica.is_vacant()), (pairs("a=1 b=1"), false));
}

#[test]
fn a_family_is_filled_parents_first_and_then_leads() {
    let (leader, mut node) = family();
    node.cut_power(Keep::Nothing);
    assert!(node.is_sound() && (0..3).all(|queue| node.replica_of(queue).is_vacant()));
    assert_eq!(node.topic.lineage().unwrap(), leader.topic.lineage().unwrap());
    assert_eq!(node.queue.arrival(0).wait_timeout(Duration::ZERO).unwrap(), None);
    node.rig.store.backup_standalone("copy", |_| std::ops::ControlFlow::Continue(())).unwrap();
    let copied = node.rig.options.open("copy").unwrap().topic("t").unwrap().queue(0).unwrap();
    assert_eq!((copied.offsets().unwrap().end, copied.replica().is_vacant()), (63, false));
    refused(node.topic.export_lineage(), ErrorKind::InvalidInput, "vacant");
    refused(node.replica.lead(2), ErrorKind::InvalidInput, "vacant");
    refused(node.replica_of(3).lead(2), ErrorKind::InUse, "queue 0, is vacant");
    refused(node.fill_from(&leader, 1), ErrorKind::InUse, "queue 0, is vacant");
    node.replica.follow(1).unwrap();
    refused(node.pull(&leader, ALL), ErrorKind::PositionLost, "install");
    // Lookups that miss give each parent a Bloom filter, which must not outlast its install.
    (0..5000).for_each(|_| assert_eq!(value(&node.topic, "key-00001"), None));
    node.rig.pass(HOUR);

    node.fill_all(&leader);
    refused(node.fill_from(&leader, 0), ErrorKind::Diverged, "final");
    assert_eq!(table(&node.topic), table(&leader.topic));
    node.cut_power(Keep::Nothing);
    (0..4).for_each(|queue| node.replica_of(queue).lead(2).unwrap());
    assert_eq!(node.send(0, 0, 2).unwrap(), 60..62);
    node.commit_all();
    assert_eq!(table(&node.topic), table(&leader.topic));

    refused(leader.replica.discard(), ErrorKind::InvalidInput, "queue 3, must be discarded");
    leader.discard_all();
    assert!(files_ending(leader.disk(), ".seg").is_empty() && leader.replica.is_vacant());
    leader.fill_all(&node);
    assert_eq!(table(&leader.topic), table(&node.topic));
    assert_eq!(table(&leader.topic).len(), 61);
}

#[test]
fn a_power_cut_anywhere_in_filling_a_parent_leaves_it_vacant_or_whole() {
    let (leader, template) = family();
    for cut in 0.. {
        let mut node = template.fork(cut);
        let crash = Fault::new(Effect::PowerCut(Keep::Random));
        node.disk().inject(crash.when(|operation| operation.kind().changes_disk()).after(cut));
        let done = node.fill_from(&leader, 0).is_ok();
        node.disk().heal();
        node.cut_power(Keep::Random);
        let found = (node.replica.is_vacant(), node.ends().written);
        assert!(found == (false, 63) || (found == (true, 0) && !done), "cut {cut}");
        if done {
            break;
        }
    }
}

#[test]
fn compaction_between_the_installs_of_a_family_brings_no_deleted_key_back() {
    let (leader, node) = family();
    for queue in 0..4 {
        node.rig.pass(2 * DAY);
        node.topic.compact().unwrap();
        node.fill_from(&leader, queue).unwrap();
    }
    catch_up(&node.topic.queue(3).unwrap(), &leader.topic.queue(3).unwrap());
    node.rig.pass(2 * DAY);
    node.topic.compact().unwrap();
    assert_eq!(stats(&node.topic.queue(3).unwrap()).tombstones, 0);
    assert_eq!(table(&node.topic), table(&leader.topic));
}

#[test]
fn a_child_is_not_filled_past_a_delete_of_what_its_installed_parent_holds() {
    let (leader, node) = family();
    (0..3).for_each(|queue| node.fill_from(&leader, queue).unwrap());
    leader.rig.pass(2 * DAY);
    leader.topic.compact().unwrap();
    refused(node.fill_from(&leader, 3), ErrorKind::PositionLost, "an ancestor may hold");
    let [ours, theirs] = [&node, &leader].map(|it| it.topic.queue(3).unwrap());
    refused(pull(&ours, &theirs, ALL), ErrorKind::PositionLost, "an ancestor may hold");
    node.discard_all();
    node.fill_all(&leader);
    assert_eq!(table(&node.topic), table(&leader.topic));
}

#[test]
fn a_parent_is_not_filled_from_a_leader_that_went_past_its_children() {
    let (leader, node) = (Node::leader(""), Node::new(""));
    write(&leader.topic, "a=1");
    node.topic.apply_reshape(&[leader.ending(0)]).unwrap();
    write(&leader.topic, "b=1");
    refused(node.fill_from(&leader, 0), ErrorKind::Diverged, "gone past offset 1");
}
