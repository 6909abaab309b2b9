//! Whatever sets the offsets, a child is never ahead of a parent that is still to be read.

use lastword::{ConsumerOptions, ErrorKind, GroupOffset, NewMessage, Seek};

use super::*;
use crate::support::rig::refused;

/// Queue 0 is split, and "k" has a value there and a newer one in the child whose number is
/// returned. The newer one has the earlier timestamp.
fn split_key(rig: &Rig) -> (Topic, u32) {
    let topic = with_group(rig, "");
    topic.append(NewMessage::new("k", "old").timestamp(200)).unwrap();
    topic.split(0).unwrap();
    let child = topic.append(NewMessage::new("k", "new").timestamp(100)).unwrap().queue;
    (topic, child)
}

const KINDS: [fn(ConsumerOptions) -> ConsumerOptions; 2] =
    [|options| options.commit_to("team"), |options| options.join("team", "a")];

#[test]
fn bare_offsets_past_an_unfinished_parent_repeat_the_child() {
    for kind in KINDS {
        for (parent, expected) in [(None, "k=old k=new"), (Some(0), "k=old k=new"), (Some(1), "")] {
            let rig = Rig::new();
            let (topic, child) = split_key(&rig);
            let mut offsets = vec![GroupOffset::new("t", child, 2)];
            offsets.extend(parent.map(|offset| GroupOffset::new("t", 0, offset)));
            rig.store.group("team").unwrap().commit(&offsets).unwrap();
            let mut consumer = kind(topic.consumer()).open().unwrap();
            assert_eq!(shown(&drain(&mut consumer)), expected, "parent at {parent:?}");
        }
    }
}

#[test]
fn a_child_is_still_repeated_after_a_restart_though_its_holder_never_committed() {
    let mut rig = Rig::new();
    let (topic, _) = split_key(&rig);
    let keys = [key_in(&topic, 1), key_in(&topic, 2)];
    keys.iter().for_each(|key| _ = topic.put(key, "new").unwrap());
    let end = |queue| topic.queue(queue).unwrap().offsets().unwrap().end;
    let offsets = [1, 2].map(|child| GroupOffset::new("t", child, end(child)));
    rig.store.group("team").unwrap().commit(&offsets).unwrap();

    let mut members = [member(&topic, "a"), member(&topic, "b")];
    let holder = members.iter_mut().find(|it| queues(it).contains(&0)).unwrap();
    assert_eq!(shown(&take(holder, 1)), "k=old");
    holder.commit().unwrap();
    let topic = rig.cut_power();
    assert_eq!(drain(&mut member(&topic, "a")).len(), 3);
}

#[test]
fn a_time_inside_a_parent_gives_all_of_its_children() {
    let others: [fn(ConsumerOptions) -> _; 2] =
        [|it| it, |it| it.join_checkpoint_group("readers", "a")];
    for kind in KINDS.into_iter().chain(others) {
        let (topic, _) = split_key(&Rig::new());
        let mut consumer = kind(topic.consumer()).start_at(Seek::Time(150)).open().unwrap();
        assert_eq!(shown(&drain(&mut consumer)), "k=old k=new");
        consumer.seek_all(Seek::Time(150)).unwrap();
        assert_eq!(shown(&drain(&mut consumer)), "k=old k=new");
        consumer.seek_all(Seek::Time(250)).unwrap();
        assert_eq!(shown(&drain(&mut consumer)), "");
    }
}

#[test]
fn a_child_cannot_seek_ahead_until_its_parent_is_finished() {
    let (topic, child) = split_key(&Rig::new());
    let mut consumer = topic.consumer().open().unwrap();
    refused(consumer.seek(child, Seek::Latest), ErrorKind::InvalidInput, "ancestors");
    consumer.seek(child, Seek::Earliest).unwrap();
    consumer.seek(0, Seek::Latest).unwrap();
    consumer.seek(child, Seek::Latest).unwrap();
    assert_eq!(shown(&drain(&mut consumer)), "");
}

#[test]
fn a_reset_shows_and_stores_no_child_ahead_of_its_parent() {
    let rig = Rig::new();
    let (_, child) = split_key(&rig);
    let group = rig.store.group("team").unwrap();
    group.plan_reset("t", None, Seek::Time(150)).unwrap().apply().unwrap();
    assert_eq!(committed(&rig), [0, 1, 1]);

    let skip_child = || group.plan_reset("t", Some(child), Seek::Latest);
    refused(skip_child(), ErrorKind::InvalidInput, "ancestors");
    group.plan_reset("t", Some(0), Seek::Latest).unwrap().apply().unwrap();
    assert_eq!(skip_child().unwrap().queues()[0].to, 2);
}
