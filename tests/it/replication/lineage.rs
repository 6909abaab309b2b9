//! Splits and merges on replicas.

use lastword::sim::Keep;
use lastword::{ErrorKind, Role};

use super::{ALL, Node, catch_up, pull};
use crate::support::rig::{DAY, Rig, fill, refused, table, write};

impl Node {
    /// Gives each passive queue the role of queue 0.
    pub(super) fn spread_role(&self) {
        for replica in self.topic.queues().unwrap().iter().map(lastword::Queue::replica) {
            match self.replica.role() {
                Role::Leader => replica.lead(self.replica.epoch()).unwrap(),
                _ => replica.follow(self.replica.epoch()).unwrap(),
            }
        }
    }

    pub(super) fn split(&self, queue: u32) {
        self.topic.split(queue).unwrap();
        self.spread_role();
    }

    fn apply_lineage(&self, leader: &Self) -> Vec<u32> {
        let awaited = self.topic.apply_lineage(&leader.topic.export_lineage().unwrap()).unwrap();
        self.spread_role();
        awaited
    }

    /// Copies every queue that the leader has.
    fn mirror(&self, leader: &Self) {
        for number in 0..leader.topic.queues().unwrap().len() as u32 {
            self.apply_lineage(leader);
            catch_up(&self.topic.queue(number).unwrap(), &leader.topic.queue(number).unwrap());
        }
    }
}

#[test]
fn the_children_of_a_replicated_queue_are_replicated_and_passive() {
    let mut node = Node::leader("");
    node.replica.lead(4).unwrap();
    node.commit("a=1");
    node.topic.split(0).unwrap();
    node.cut_power(Keep::Nothing);
    refused(node.topic.put("a", "2"), ErrorKind::Fenced, "does not lead");
    let child = node.topic.queue_for("a").unwrap();
    assert_eq!(child.replica().role(), Role::Passive);
    refused(node.topic.split(child.number()), ErrorKind::Fenced, "only its leader");
    refused(child.replica().lead(3), ErrorKind::Fenced, "epoch 4");
    child.replica().lead(4).unwrap();
    write(&node.topic, "a=2");
    assert_eq!((child.offsets().unwrap().end, child.offsets().unwrap().written), (1, 2));
}

#[test]
fn a_followers_parent_is_sealed_only_once_it_is_whole() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.commit("a=1");
    follower.catch_up(&leader);
    write(&leader.topic, "b=1");
    leader.split(0);
    assert_eq!(follower.apply_lineage(&leader), [0]);
    assert!(!follower.queue.is_sealed());
    follower.catch_up(&leader);
    assert_eq!(follower.apply_lineage(&leader), [0u32; 0]);
    assert!(follower.queue.is_sealed());
    refused(follower.replica.truncate(1, 1), ErrorKind::Diverged, "final");
    leader.commit_all();
    follower.pull(&leader, ALL).unwrap();
    assert_eq!(table(&follower.topic), table(&leader.topic));
}

#[test]
fn a_parent_of_the_right_length_and_another_history_is_not_sealed() {
    let (old, new) = (Node::leader(""), Node::follower(""));
    write(&old.topic, "a=old");
    new.replica.lead(2).unwrap();
    new.commit("a=new");
    new.split(0);
    let lineage = new.topic.export_lineage().unwrap();
    refused(old.topic.apply_lineage(&lineage), ErrorKind::Fenced, "needs a follower");
    old.replica.follow(2).unwrap();
    assert_eq!(old.apply_lineage(&new), [0]);
    old.reconcile(&new).unwrap();
    old.mirror(&new);
    assert_eq!(table(&old.topic), table(&new.topic));
}

#[test]
fn a_new_follower_repeats_splits_and_merges_of_a_compacted_topic() {
    let (leader, mut follower) = (Node::leader(""), Node::follower(""));
    fill(&leader.topic, 0..40, 0);
    leader.split(0);
    fill(&leader.topic, 10..30, 1);
    leader.topic.merge(1, 2).unwrap();
    leader.spread_role();
    leader.commit("key-00001 key-00011 key-00012=last");
    leader.rig.pass(2 * DAY);
    leader.topic.compact().unwrap();
    assert_eq!(leader.topic.queue(3).unwrap().stats().unwrap().tombstones, 0);
    follower.mirror(&leader);
    follower.restart();
    follower.topic.compact().unwrap();
    assert_eq!(follower.topic.lineage().unwrap(), leader.topic.lineage().unwrap());
    assert_eq!(table(&follower.topic), table(&leader.topic));
}

#[test]
fn a_child_does_not_miss_the_delete_of_a_value_that_its_parent_holds() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    leader.commit("k=1");
    follower.catch_up(&leader);
    leader.split(0);
    leader.commit("k");
    leader.rig.pass(2 * DAY);
    leader.topic.compact().unwrap();
    follower.apply_lineage(&leader);
    let [ours, theirs] = [&follower, &leader].map(|node| node.topic.queue_for("k").unwrap());
    refused(pull(&ours, &theirs, ALL), ErrorKind::PositionLost, "copy it afresh");
    let export = theirs.replica().export(ALL).unwrap();
    refused(ours.replica().install(export), ErrorKind::PositionLost, "copy it afresh");
}

#[test]
fn a_lineage_that_is_damaged_foreign_or_at_odds_is_refused() {
    let (one, other) = (Node::leader(""), Node::leader(""));
    one.commit("a=1");
    [&one, &other].into_iter().for_each(|node| node.split(0));
    let bytes = one.topic.export_lineage().unwrap();
    assert_eq!(one.topic.apply_lineage(&bytes).unwrap(), [0u32; 0]);
    refused(other.topic.apply_lineage(&bytes), ErrorKind::Diverged, "queue 1");
    refused(other.topic.apply_lineage(&bytes[1..]), ErrorKind::InvalidInput, "usable lineage");
    refused(Rig::new().topic("").apply_lineage(&bytes), ErrorKind::InvalidInput, "its id is");
    let manual = Node::new("routing=manual");
    refused(manual.topic.apply_lineage(&bytes), ErrorKind::InvalidInput, "routing");
}
