//! Creating, listing, describing, resetting, deleting and copying groups.

use lastword::{ErrorKind, GroupOffset, OpenMode, ResetPlan, Seek, TopicId};

use super::*;
use crate::support::rig::{DAY, config, refused, write};

fn moves(reset: &ResetPlan) -> Vec<(u32, Option<u64>, u64)> {
    reset.queues().iter().map(|it| (it.queue, it.from, it.to)).collect()
}

#[test]
fn groups_are_listed_with_their_topics() {
    let rig = Rig::new();
    let (topic, other) = (with_group(&rig, ""), rig.store.create_topic("u", config("")).unwrap());
    refused(rig.store.group("team").unwrap().create(), ErrorKind::AlreadyExists, "team");
    rig.store.group("idle").unwrap().create().unwrap();
    other.consumer().commit_to("team").open().unwrap().commit().unwrap();
    let _members = (
        member(&topic, "a"),
        other.consumer().join_checkpoint_group("readers", "a").open().unwrap(),
    );

    let groups = rig.store.groups().unwrap();
    let brief = groups.iter().map(|it| (&*it.name, it.topics.join(","), it.members, it.idle_since));
    let expected = [
        ("idle", String::new(), 0, Some(rig.store.now())),
        ("readers", "u".into(), 1, None),
        ("team", "t,u".into(), 1, None),
    ];
    assert_eq!(Vec::from_iter(brief), expected);
}

#[test]
fn a_description_has_members_true_lag_and_lost_positions_in_a_reading_store_too() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=2 delete.retention.ms=0");
    let (first, second) = (key_in(&topic, 0), key_in(&topic, 1));
    write(&topic, &format!("{first}=1 {second}=1"));
    let mut a = member(&topic, "a");
    drain(&mut a);
    a.commit_with("note").unwrap();
    let _b = member(&topic, "b");
    write(&topic, &format!("{first}=2 {first}=3 {first}=4 {second}"));
    topic.compact().unwrap();

    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    let [here, there] =
        [&rig.store, &reader].map(|it| it.group("team").unwrap().describe().unwrap());
    for description in [&here, &there] {
        let queues = description.queues.iter();
        let places = queues.map(|it| (it.queue, it.offset, it.end, it.lag, it.lost, &*it.metadata));
        let expected = [
            (0, Some(1), Some(4), Some(1), false, "note"),
            (1, Some(1), Some(2), Some(0), true, "note"),
        ];
        assert_eq!(Vec::from_iter(places), expected);
    }
    let members = here.members.iter().map(|it| (&*it.name, &*it.topic, &it.queues[..]));
    assert_eq!(Vec::from_iter(members), [("a", "t", &[0][..]), ("b", "t", &[1])]);
    assert_eq!(here.queues[1].member.as_deref(), Some("b"));
    refused(reader.group("team").unwrap().delete(), ErrorKind::ReadOnly, "only for reading");
}

#[test]
fn a_reading_store_shows_no_group_that_has_expired() {
    let rig = Rig::new();
    rig.topic("");
    rig.store.group("auto").unwrap().commit(&[GroupOffset::new("t", 0, 0)]).unwrap();
    rig.store.close().unwrap();
    let read = || rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    assert_eq!(read().groups().unwrap().len(), 1);
    rig.clock.advance(7 * DAY);
    assert_eq!(read().groups().unwrap(), []);
}

#[test]
fn a_reset_changes_nothing_until_it_is_applied_to_an_unused_group() {
    let rig = Rig::new();
    let (topic, group) = (with_group(&rig, ""), rig.store.group("team").unwrap());
    write(&topic, "a=1 b=2 c=3");
    let mut consumer = member(&topic, "a");
    drain(&mut consumer);
    consumer.commit().unwrap();

    let reset = group.plan_reset(topic.name(), None, Seek::Offset(1)).unwrap();
    assert_eq!((moves(&reset), committed(&rig)), (vec![(0, Some(3), 1)], vec![3]));
    refused(reset.apply(), ErrorKind::InUse, "1 members");
    consumer.close().unwrap();
    reset.apply().unwrap();
    assert_eq!(shown(&drain(&mut member(&topic, "a"))), "b=2 c=3");

    refused(group.plan_reset(topic.name(), None, Seek::Offset(4)), ErrorKind::BeyondEnd, "beyond");
    refused(
        group.plan_reset(topic.name(), Some(1), Seek::Latest),
        ErrorKind::NotFound,
        "no queue 1",
    );
    let unknown = rig.store.group("other").unwrap().plan_reset(topic.name(), None, Seek::Latest);
    refused(unknown, ErrorKind::NotFound, "no group");
}

#[test]
fn resetting_a_parent_resets_its_descendants_and_no_other_queue() {
    let rig = Rig::new();
    let (topic, group) = (with_group(&rig, "queues=2"), rig.store.group("team").unwrap());
    let (key, other) = (key_in(&topic, 0), key_in(&topic, 1));
    write(&topic, &format!("{key}=1 {other}=1"));
    topic.split(0).unwrap();
    write(&topic, &format!("{key}=2"));
    group.plan_reset(topic.name(), None, Seek::Latest).unwrap().apply().unwrap();

    assert_eq!(group.plan_reset(topic.name(), Some(0), Seek::Latest).unwrap().queues().len(), 1);
    group.plan_reset(topic.name(), Some(0), Seek::Earliest).unwrap().apply().unwrap();
    assert_eq!(shown(&drain(&mut member(&topic, "a"))), format!("{key}=1 {key}=2"));
}

#[test]
fn a_group_is_deleted_with_its_offsets_but_not_while_it_is_in_use() {
    let mut rig = Rig::new();
    let (topic, group) = (with_group(&rig, ""), rig.store.group("team").unwrap());
    let mut consumer = member(&topic, "a");
    consumer.commit().unwrap();
    drop(consumer);
    refused(group.delete(), ErrorKind::InUse, "evict");
    group.evict("a").unwrap();
    let hold = group.hold().unwrap();
    refused(group.delete(), ErrorKind::InUse, "in use");
    drop(hold);
    group.delete().unwrap();
    refused(group.delete(), ErrorKind::NotFound, "no group \"team\"");

    rig.cut_power();
    assert_eq!(rig.store.groups().unwrap(), []);
    rig.store.group("team").unwrap().create().unwrap();
    assert!(committed(&rig).is_empty());
}

#[test]
fn a_group_that_is_applied_on_a_replica_resumes_there() {
    let (leader, mut replica) = (Rig::new(), Rig::new());
    let create = |rig: &Rig, name, id| {
        rig.store.create_topic(name, config("").id(Some(TopicId(id)))).unwrap()
    };
    let [topic, copy] = [&leader, &replica].map(|rig| create(rig, "t", 7));
    [&topic, &copy].into_iter().for_each(|topic| write(topic, "a=1 b=2"));
    let mut consumer = topic.consumer().commit_to("team").open().unwrap();
    take(&mut consumer, 1);
    consumer.commit_with("note").unwrap();
    let export = leader.store.group("team").unwrap().export().unwrap();

    create(&replica, "stale", 8).consumer().commit_to("team").open().unwrap().commit().unwrap();
    replica.store.group("team").unwrap().apply(&export).unwrap();
    let (copy, group) = (replica.cut_power(), replica.store.group("team").unwrap());
    assert_eq!(group.offsets().unwrap(), [GroupOffset::new("t", 0, 1).metadata("note")]);
    let mut resumed = member(&copy, "a");
    assert_eq!(shown(&drain(&mut resumed)), "b=2");

    refused(group.apply(&export), ErrorKind::InUse, "has members");
    refused(group.apply(&export[..export.len() - 1]), ErrorKind::InvalidInput, "not a usable");
    let other = replica.store.group("other").unwrap();
    refused(other.apply(&export), ErrorKind::InvalidInput, "of group \"team\"");
}
