//! The rules by which groups are created automatically.

use lastword::{ErrorKind, GroupOffset};

use super::*;
use crate::support::files_holding;
use crate::support::rig::{DAY, refused, write};

fn set(rig: &Rig, name: &str, value: &str) {
    rig.store.alter(|config| config.set(name, value)).unwrap();
}

/// Each group's name, with a star if it was created automatically.
fn listed(rig: &Rig) -> Vec<String> {
    let groups = rig.store.groups().unwrap().into_iter();
    groups.map(|group| group.name + if group.auto_created { "*" } else { "" }).collect()
}

#[test]
fn by_default_an_unknown_group_cannot_be_joined_and_the_error_says_how_to_create_it() {
    let rig = Rig::new();
    let joined = rig.topic("").consumer().join("team", "a").open();
    refused(joined, ErrorKind::NotFound, "lastword group create team");
    refused(
        rig.store.group("team").unwrap().hold(),
        ErrorKind::NotFound,
        "group.auto.create is off",
    );
    assert!(listed(&rig).is_empty());
}

#[test]
fn the_switch_works_at_once_both_ways_and_its_groups_are_marked_for_good() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    set(&rig, "group.auto.create", "true");
    member(&topic, "a").commit().unwrap();
    let held = rig.store.group("held").unwrap();
    held.hold().and_then(|_hold| held.commit(&[GroupOffset::new("t", 0, 0)])).unwrap();
    set(&rig, "group.auto.create", "false");
    refused(topic.consumer().join("other", "a").open(), ErrorKind::NotFound, "is off");

    member(&rig.cut_power(), "a").commit().unwrap();
    assert_eq!(listed(&rig), ["held*", "team*"]);
    assert!(rig.store.group("team").unwrap().describe().unwrap().info.auto_created);
}

#[test]
fn names_are_checked_however_a_group_comes_about() {
    let rig = Rig::new();
    let topic = rig.topic("");
    set(&rig, "group.auto.create", "true");
    for name in ["", "ab", "a.b", "a b", "---", "_-_", "é-team", &"x".repeat(129)] {
        let options = || topic.consumer();
        for options in [
            options().join(name, "a"),
            options().join_checkpoint_group(name, "a"),
            options().commit_to(name),
        ] {
            refused(options.open(), ErrorKind::InvalidInput, "3 to 128");
        }
        refused(rig.store.group(name), ErrorKind::InvalidInput, "cannot name a group");
    }
    for name in ["-a_", "-A_", &"9".repeat(128)] {
        topic.consumer().join(name, "a").open().unwrap();
    }
    assert_eq!(listed(&rig).len(), 3);
}

#[test]
fn any_name_that_kafka_takes_is_stored_and_is_checked_only_when_its_group_is_made() {
    let mut rig = Rig::new();
    write(&rig.topic(""), "a=1");
    set(&rig, "group.names", "any");
    let longest = "x".repeat(32_767);
    let names =
        ["", "\0\n\x1b[2J", "../up", "com.acme.orders", "g1", "shop::billing", &longest, "é"];
    for name in names {
        rig.store.group(name).unwrap().commit(&[GroupOffset::new("t", 0, 1)]).unwrap();
    }
    refused(rig.store.group(&"x".repeat(32_768)), ErrorKind::InvalidInput, "at most 32767 bytes");
    let unborn = rig.store.group("a.b").unwrap();
    let error = refused(rig.store.group("$(x)").unwrap().hold(), ErrorKind::NotFound, "is off");
    assert!(error.to_string().ends_with("\"lastword group create GROUP\" does"), "{error}");

    set(&rig, "group.names", "strict");
    refused(unborn.create(), ErrorKind::InvalidInput, "group.names");
    refused(unborn.commit(&[GroupOffset::new("t", 0, 1)]), ErrorKind::InvalidInput, "group.names");
    let topic = rig.cut_power();
    assert_eq!(listed(&rig), names.map(|name| format!("{name}*")));
    write(&topic, "b=1");
    for name in names {
        let mut member = topic.consumer().join(name, "a").open().unwrap();
        assert_eq!(shown(&drain(&mut member)), "b=1");
        member.commit().and(member.close()).and(rig.store.group(name).unwrap().delete()).unwrap();
    }
}

#[test]
fn groups_that_never_commit_leave_nothing_behind() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1");
    set(&rig, "group.auto.create", "true");
    for number in 0..1002 {
        let name = format!("throwaway-{number}");
        if number % 2 == 0 {
            drop(rig.store.group(&name).unwrap().hold().unwrap());
        } else {
            let mut member = topic.consumer().join(&name, "a").open().unwrap();
            assert_eq!(drain(&mut member).len(), 1);
            member.close().unwrap();
        }
    }
    assert!(listed(&rig).is_empty());
    rig.pass(GRACE);
    assert!(files_holding(&rig.disk, b"throwaway").is_empty());
    rig.cut_power();
    assert!(listed(&rig).is_empty());
}

#[test]
fn a_group_without_offsets_counts_toward_the_cap_only_while_it_has_members() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1");
    set(&rig, "group.auto.create", "true");
    set(&rig, "group.auto.create.max", "1");
    let join = |topic: &Topic, group| topic.consumer().join(group, "a").open();
    drop(join(&topic, "vanished").unwrap());
    refused(join(&topic, "reading"), ErrorKind::NotFound, "limit of 1");
    rig.clock.advance(GRACE);
    let mut reading = join(&topic, "reading").unwrap();
    drain(&mut reading);

    // Its member may come back after the crash, but is no reason to turn another away.
    let topic = rig.cut_power();
    let _next = join(&topic, "next").unwrap();
    assert_eq!(listed(&rig), ["next*", "reading*"]);
    rig.pass(GRACE);
    assert_eq!(listed(&rig), ["next*"]);
}

#[test]
fn an_automatic_group_goes_with_the_last_topic_that_it_has_offsets_in() {
    let rig = Rig::new();
    set(&rig, "group.auto.create.max", "1");
    let commit = |group, topic| rig.store.group(group)?.commit(&[GroupOffset::new(topic, 0, 0)]);
    for topic in ["t", "u", "v"] {
        rig.store.create_topic(topic, Default::default()).unwrap();
    }
    commit("one", "t").and(commit("one", "u")).and(rig.store.delete_topic("t")).unwrap();
    refused(commit("two", "v"), ErrorKind::NotFound, "limit of 1");
    rig.store.delete_topic("u").and(commit("two", "v")).unwrap();
    assert_eq!(listed(&rig), ["two*"]);
}

#[test]
fn the_cap_counts_only_automatic_groups_and_can_be_raised() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    set(&rig, "group.auto.create", "true");
    set(&rig, "group.auto.create.max", "2");
    let join = |group| {
        let mut member = topic.consumer().join(group, "a").open()?;
        member.commit().and(member.close())
    };
    let commit = |group| topic.consumer().commit_to(group).open().unwrap().commit();
    join("one").and(commit("two")).unwrap();
    refused(join("three"), ErrorKind::NotFound, "limit of 2");
    refused(commit("three"), ErrorKind::NotFound, "group.auto.create.max");

    join("one").and(rig.store.group("mine").unwrap().create()).unwrap();
    topic.consumer().join_checkpoint_group("exempt", "a").open().unwrap();
    rig.store.group("one").unwrap().delete().and(join("three")).unwrap();
    set(&rig, "group.auto.create.max", "3");
    join("four").unwrap();
    // Groups that have expired make room, whether or not upkeep has run.
    rig.clock.advance(7 * DAY);
    join("five").unwrap();
    assert_eq!(listed(&rig), ["five*", "mine", "team"]);
}

#[test]
fn a_commit_by_an_assigned_consumer_creates_its_group_under_its_own_switch() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut consumer = topic.consumer().queues([0]).commit_to("team").open().unwrap();
    assert!(listed(&rig).is_empty());
    set(&rig, "group.auto.create", "true");
    set(&rig, "group.auto.create.on.commit", "false");
    refused(consumer.commit(), ErrorKind::NotFound, "group.auto.create.on.commit is off");
    let bare = || rig.store.group("bare").unwrap().commit(&[GroupOffset::new("t", 0, 0)]);
    refused(bare(), ErrorKind::NotFound, "lastword group create bare");

    set(&rig, "group.auto.create", "false");
    set(&rig, "group.auto.create.on.commit", "true");
    consumer.commit().and(bare()).unwrap();
    assert_eq!(listed(&rig), ["bare*", "team*"]);
}

#[test]
fn an_automatic_group_goes_with_its_offsets_and_any_other_stays() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "");
    for group in ["auto", "team"] {
        topic.consumer().commit_to(group).open().unwrap().commit().unwrap();
    }
    rig.pass(7 * DAY);
    // Upkeep has removed them, so that no longer retention brings them back.
    set(&rig, "group.offsets.retention.ms", "365d");
    rig.cut_power();
    assert_eq!((listed(&rig), committed(&rig)), (vec!["team".into()], vec![]));
}
