//! Groups whose members come through a host's own protocol.

use std::sync::Barrier;

use lastword::{ErrorKind, HostedMember, Seek};

use super::*;
use crate::support::rig::{DAY, config, refused, stats, write};

fn reading(name: &str, topic: &str, queues: &[u32]) -> HostedMember {
    let mut member = HostedMember::new(name);
    member.topics.insert(topic.into(), queues.into());
    member
}

#[test]
fn hosted_members_are_counted_and_described_until_the_last_handle_goes() {
    let rig = Rig::new();
    with_group(&rig, "");
    let (first, second) = (team(&rig).host().unwrap(), team(&rig).host().unwrap());
    let members = [reading("a", "t", &[0]), reading("b", "missing", &[0])];
    first.set_member(reading("a", "t", &[]));
    members.iter().for_each(|member| second.set_member(member.clone()));
    drop(second);

    let group = team(&rig).describe().unwrap();
    assert_eq!((group.info.members, group.info.idle_since), (2, None));
    assert_eq!((group.hosted_members, group.info.topics), (members.into(), vec!["t".into()]));
    assert_eq!(group.queues[0].member.as_deref(), Some("a"));
    refused(team(&rig).evict("a"), ErrorKind::InvalidInput, "host");
    first.remove_member("a");
    assert_eq!(team(&rig).member_count().unwrap(), 1);
    drop(first);
    assert_eq!(team(&rig).member_count().unwrap(), 0);
}

#[test]
fn a_hosted_group_takes_bare_commits_and_is_not_joined_reset_deleted_or_expired() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    let hosted = team(&rig).host().unwrap();
    team(&rig).commit(&[GroupOffset::new("t", 0, 0)]).unwrap();
    let reset = || team(&rig).plan_reset("t", None, Seek::Earliest).and_then(|it| it.apply());
    refused(topic.consumer().join("team", "own").open(), ErrorKind::InUse, "another protocol");
    refused(reset(), ErrorKind::InUse, "another protocol");
    refused(team(&rig).delete(), ErrorKind::InUse, "another protocol");
    rig.pass(30 * DAY);
    assert_eq!(committed(&rig), [0]);

    drop(hosted);
    reset().unwrap();
    let own = member(&topic, "own");
    refused(team(&rig).host(), ErrorKind::InUse, "own consumers");
    own.close().unwrap();
    drop(team(&rig).host().unwrap());
}

#[test]
fn of_a_host_and_a_member_that_race_exactly_one_gets_the_group() {
    let rig = Rig::new();
    let (topic, group, start) = (with_group(&rig, ""), team(&rig), Barrier::new(2));
    for _ in 0..100 {
        let (hosted, own) = std::thread::scope(|scope| {
            let hosted = scope.spawn(|| (start.wait(), group.host()).1);
            let own = (start.wait(), topic.consumer().join("team", "own").open()).1;
            (hosted.join().unwrap(), own)
        });
        assert_ne!(hosted.is_ok(), own.is_ok());
        own.into_iter().for_each(|own| own.close().unwrap());
    }
}

#[test]
fn offsets_are_deleted_durably_but_only_in_a_topic_that_nobody_reads() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "");
    rig.store.create_topic("u", config("")).unwrap();
    write(&topic, "a=1 a");
    team(&rig).commit(&[GroupOffset::new("t", 0, 1), GroupOffset::new("u", 0, 7)]).unwrap();
    rig.pass(2 * DAY);
    assert_eq!(stats(&topic.queue(0).unwrap()).held_by_group.as_deref(), Some("team"));
    let delete = || team(&rig).delete_offsets("t", &[0, 9]);

    let own = member(&topic, "own");
    refused(delete(), ErrorKind::InUse, "reading");
    own.close().unwrap();
    let hold = team(&rig).hold().unwrap();
    refused(delete(), ErrorKind::InUse, "reading");
    drop(hold);
    let hosted = team(&rig).host().unwrap();
    hosted.set_member(reading("a", "t", &[]));
    refused(delete(), ErrorKind::InUse, "reading");
    hosted.set_member(reading("a", "u", &[0]));
    delete().unwrap();
    drop(hosted);

    let topic = rig.cut_power();
    assert_eq!(committed(&rig), [7]);
    topic.compact().unwrap();
    assert_eq!(stats(&topic.queue(0).unwrap()).tombstones, 0);
}
