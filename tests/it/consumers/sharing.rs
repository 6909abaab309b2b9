//! Groups of checkpoint consumers.

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{Checkpoint, ErrorKind, GroupKind, Reads, Seek};

use super::*;
use crate::support::rig::{SECOND, fill, refused, write};

fn sharer(topic: &Topic, name: &str, checkpoint: Option<Checkpoint>) -> Consumer {
    let options = topic.consumer().join_checkpoint_group("readers", name);
    checkpoint.into_iter().fold(options, |options, it| options.checkpoint(it)).open().unwrap()
}

/// Two members of a topic whose keys are written before a split and again after it, and its table.
fn split_under_two(topic: &Topic) -> ([Consumer; 2], Table) {
    fill(topic, 0..20, 0);
    let members = ["a", "b"].map(|name| sharer(topic, name, None));
    topic.split(0).unwrap();
    (members, fill(topic, 0..20, 1))
}

#[test]
fn members_divide_the_queues_and_their_checkpoints_combine() {
    let rig = Rig::new();
    let (topic, mut sink) = (rig.topic("queues=4"), Sink::default());
    let written = fill(&topic, 0..80, 0);
    let (mut a, mut b) = (sharer(&topic, "a", None), sharer(&topic, "b", None));
    sink.apply(&take(&mut a, 30));
    sink.apply(&take(&mut b, 30));
    assert_eq!([&a, &b].map(queues), [[0, 1], [2, 3]]);

    let mut both = a.checkpoint();
    both.combine(&b.checkpoint()).unwrap();
    sink.apply(&drain(&mut topic.consumer().checkpoint(both).open().unwrap()));
    assert_eq!((sink.table, sink.count), (written, 80));
}

#[test]
fn a_moved_queue_resumes_from_the_handover_else_the_new_owners_checkpoint_else_its_earliest() {
    for (hands_over, has_checkpoint, expected) in
        [(true, true, "c=3 d=4"), (false, true, "b=2 c=3 d=4"), (false, false, "a=1 b=2 c=3 d=4")]
    {
        let rig = Rig::new();
        let topic = rig.topic("");
        write(&topic, "a=1 b=2 c=3 d=4");
        let mut old = sharer(&topic, "old", None);
        take(&mut old, 1);
        let saved = old.checkpoint();
        take(&mut old, 1);
        if hands_over {
            old.commit().unwrap();
        }
        take(&mut old, 1);
        let mut new = sharer(&topic, "new", has_checkpoint.then_some(saved));
        drop(old);
        rig.pass(GRACE);
        assert_eq!(shown(&drain(&mut new)), expected);
    }
}

#[test]
fn a_member_that_comes_back_resumes_from_its_own_checkpoint() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=2 c=3");
    let mut member = sharer(&topic, "a", None);
    take(&mut member, 1);
    let saved = member.checkpoint();
    take(&mut member, 1);
    member.commit().unwrap();
    drop(member);
    assert_eq!(shown(&drain(&mut sharer(&topic, "a", Some(saved)))), "b=2 c=3");
}

#[test]
fn nothing_of_the_group_is_left_after_the_grace_period() {
    let endings: [fn(Consumer); 2] = [|member| member.close().unwrap(), drop];
    for end in endings {
        let rig = Rig::new();
        let topic = rig.topic("");
        write(&topic, "a=1");
        let files = rig.disk.files();
        let mut member = sharer(&topic, "a", None);
        drain(&mut member);
        member.commit().unwrap();
        end(member);
        assert_eq!(rig.disk.files(), files);

        rig.pass(GRACE - SECOND);
        assert_eq!(rig.store.groups().unwrap()[0].kind, GroupKind::Checkpoint);
        rig.pass(SECOND);
        assert_eq!(rig.store.groups().unwrap(), []);
        refused(rig.store.group("readers").unwrap().describe(), ErrorKind::NotFound, "no group");
        assert_eq!(shown(&drain(&mut sharer(&topic, "b", None))), "a=1");
    }
}

#[test]
fn a_handover_waits_through_the_grace_period_for_the_next_member() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=2");
    let mut member = sharer(&topic, "a", None);
    take(&mut member, 1);
    member.commit().unwrap();
    member.close().unwrap();
    rig.pass(GRACE - SECOND);
    assert_eq!(shown(&drain(&mut sharer(&topic, "b", None))), "b=2");
}

#[test]
fn a_child_waits_until_another_member_has_come_back_for_more_after_its_parent() {
    let rig = Rig::new();
    let (topic, mut sink) = (rig.topic(""), Sink::default());
    let ([mut a, mut b], written) = split_under_two(&topic);

    sink.apply(&take(&mut a, 20));
    assert!(drain(&mut b).is_empty());
    sink.apply(&drain(&mut a));
    sink.apply(&drain(&mut b));
    assert_eq!((&sink.table, sink.count), (&written, 40));

    // The parent was never handed over, so it is read again, and its children after it.
    a.close().unwrap();
    sink.apply_again(&drain(&mut b));
    assert_eq!((sink.table, sink.count), (written, 80));
}

#[test]
fn a_child_is_read_again_although_its_holder_slept_through_the_parents_repeat() {
    let rig = Rig::new();
    let (topic, mut sink) = (rig.topic(""), Sink::default());
    let ([mut a, mut b], written) = split_under_two(&topic);
    sink.apply(&[drain(&mut a), drain(&mut b)].concat());

    drop(a);
    sink.apply_again(&[drain(&mut sharer(&topic, "a", None)), drain(&mut b)].concat());
    assert_eq!((sink.table, sink.count), (written, 80));
}

#[test]
fn a_checkpoint_that_is_ahead_in_a_child_alone_reads_it_again_after_the_parent() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    let (mut a, mut b) = (sharer(&topic, "a", None), sharer(&topic, "b", None));
    fill(&topic, 0..20, 0);
    topic.split(0).unwrap();
    let written = fill(&topic, 0..20, 1);
    let mut sink = Sink::default();
    sink.apply(&[drain(&mut a), drain(&mut b)].concat());

    let topic = rig.reopen();
    let alone = topic.consumer().checkpoint(b.checkpoint()).open().unwrap();
    for mut consumer in [alone, sharer(&topic, "b", Some(b.checkpoint()))] {
        sink.apply_again(&drain(&mut consumer));
        assert_eq!(sink.table, written);
    }
}

#[test]
fn a_name_is_for_one_kind_of_group_at_a_time() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    refused(
        topic.consumer().join_checkpoint_group("team", "a").open(),
        ErrorKind::InvalidInput,
        "stored offsets",
    );
    let _member = sharer(&topic, "a", None);
    let options = || topic.consumer();
    refused(options().join("readers", "b").open(), ErrorKind::InvalidInput, "stores nothing");
    refused(options().commit_to("readers").open(), ErrorKind::InvalidInput, "stores nothing");
    refused(rig.store.group("readers").unwrap().create(), ErrorKind::AlreadyExists, "readers");
}

#[test]
fn a_member_that_joins_at_the_end_after_a_split_makes_the_group_skip_nothing() {
    let rig = Rig::new();
    let (topic, mut sink) = (rig.topic(""), Sink::default());
    let latest = |name| {
        topic
            .consumer()
            .join_checkpoint_group("readers", name)
            .start_at(Seek::Latest)
            .open()
            .unwrap()
    };
    let mut a = latest("a");
    topic.split(0).unwrap();
    let written = fill(&topic, 0..20, 0);
    let mut b = latest("b");
    sink.apply(&[drain(&mut a), drain(&mut b)].concat());
    assert_eq!(sink.table, written);
}

#[test]
fn a_member_that_joins_after_a_split_hides_no_dropped_delete_from_the_others() {
    let rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=0");
    let written = fill(&topic, 0..20, 0);
    let mut a = sharer(&topic, "a", None);
    drain(&mut a);
    topic.split(0).unwrap();
    written.keys().for_each(|key| write(&topic, key));
    topic.compact().unwrap();
    let _b = sharer(&topic, "b", None);
    refused(a.poll(9, NOW), ErrorKind::PositionLost, "tombstone");
}

#[test]
fn a_poll_that_an_eviction_overtakes_leaves_the_checkpoint_at_what_was_received() {
    let rig = Rig::with(|options| options.reads(Reads::Plain));
    let topic = rig.topic("");
    write(&topic, "k=1");
    let mut a = sharer(&topic, "a", None);
    assert_eq!(shown(&drain(&mut a)), "k=1");
    write(&topic, "k=2");
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Read).path(".seg"));
    std::thread::scope(|scope| {
        scope.spawn(|| refused(a.poll(9, NOW), ErrorKind::Fenced, "evicted"));
        rig.disk.wait_until_hanging();
        rig.store.group("readers").unwrap().evict("a").unwrap();
        rig.disk.heal();
    });
    assert_eq!(shown(&drain(&mut sharer(&topic, "a", Some(a.checkpoint())))), "k=2");
}

#[test]
fn a_late_members_checkpoint_does_not_skip_a_child_whose_parent_was_just_read_again() {
    let mut rig = Rig::new();
    let (topic, mut sink) = (rig.topic(""), Sink::default());
    fill(&topic, 0..20, 0);
    topic.split(0).unwrap();
    let written = fill(&topic, 0..20, 1);
    let mut earlier = sharer(&topic, "b", None);
    sink.apply(&drain(&mut earlier));
    let (saved, topic) = (earlier.checkpoint(), rig.reopen());

    let mut a = sharer(&topic, "a", None);
    sink.apply_again(&[take(&mut a, 20), take(&mut a, 1)].concat());
    let mut b = sharer(&topic, "b", Some(saved));
    sink.apply_again(&[drain(&mut a), drain(&mut b)].concat());
    assert_eq!(sink.table, written);
}
