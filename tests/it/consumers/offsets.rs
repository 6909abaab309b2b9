//! Stored offsets: how they last, and when they go.

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{ErrorKind, GroupOffset, NewMessage, Outcome};

use super::*;
use crate::support::files_holding;
use crate::support::rig::{DAY, MINUTE, SECOND, messages, refused, table, write};

fn commit(rig: &Rig, offset: u64) -> lastword::Result<()> {
    team(rig).commit(&[GroupOffset::new("t", 0, offset)])
}

#[test]
fn a_commit_and_its_metadata_survive_a_power_cut() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "");
    write(&topic, "a=1 b=2");
    let mut consumer = member(&topic, "a");
    take(&mut consumer, 1);
    consumer.commit_with("file 7").unwrap();
    take(&mut consumer, 1);
    refused(consumer.commit_with(&"x".repeat(4097)), ErrorKind::TooLarge, "4096");

    let topic = rig.cut_power();
    assert_eq!(team(&rig).offsets().unwrap(), [GroupOffset::new("t", 0, 1).metadata("file 7")]);
    assert_eq!(shown(&drain(&mut member(&topic, "b"))), "b=2");
}

#[test]
fn offsets_of_many_queues_take_the_syncs_of_one_and_are_stored_all_or_none() {
    let rig = Rig::new();
    with_group(&rig, "queues=8");
    let all = |offset| Vec::from_iter((0..8).map(|queue| GroupOffset::new("t", queue, offset)));
    let before = rig.disk.counts().syncs;
    team(&rig).commit(&all(3)).unwrap();
    assert_eq!(rig.disk.counts().syncs - before, 1);

    for (bad, kind, words) in [
        (GroupOffset::new("t", 8, 0), ErrorKind::NotFound, "no queue 8"),
        (GroupOffset::new("u", 0, 0), ErrorKind::NotFound, "no topic"),
        (GroupOffset::new("t", 7, u64::MAX), ErrorKind::InvalidInput, "no offset"),
    ] {
        refused(team(&rig).commit(&[all(4), vec![bad]].concat()), kind, words);
    }
    assert_eq!(team(&rig).offsets().unwrap(), all(3));
}

#[test]
fn a_negative_offset_and_one_past_the_end_are_stored_as_they_are() {
    let mut rig = Rig::new();
    write(&with_group(&rig, ""), "a=1 b=1");
    for number in [1, -1, 7, i64::MAX, 0, i64::MIN] {
        let offset = [GroupOffset::signed("t", 0, number).metadata("note")];
        team(&rig).commit(&offset).unwrap();
        rig.cut_power();
        team(&rig).apply(&team(&rig).export().unwrap()).unwrap();
        let stored = team(&rig).offsets().unwrap();
        assert_eq!((&stored[..], stored[0].to_signed()), (&offset[..], number));
    }
    let queue = &team(&rig).describe().unwrap().queues[0];
    assert_eq!((queue.offset, queue.lag, queue.lost), (None, Some(2), false));
    assert_eq!(shown(&drain(&mut member(&rig.store.topic("t").unwrap(), "a"))), "a=1 b=1");
}

#[test]
fn a_power_cut_at_any_step_of_a_first_commit_leaves_all_of_it_or_none() {
    for step in 0.. {
        let mut rig = Rig::new();
        rig.topic("queues=2");
        rig.disk.inject(Fault::new(Effect::Fail).after(step).always());
        let offsets = [0, 1].map(|queue| GroupOffset::new("t", queue, 5));
        let acknowledged = team(&rig).commit(&offsets).is_ok();
        rig.disk.cut_power(Keep::Random);
        rig.disk.heal();
        rig.open();
        match team(&rig).offsets() {
            Ok(stored) => assert_eq!(stored, offsets, "step {step}"),
            Err(error) => assert!(!acknowledged && error.kind() == ErrorKind::NotFound, "{error}"),
        }
        team(&rig).commit(&offsets).unwrap();
        if acknowledged {
            break;
        }
    }
}

#[test]
fn commits_work_again_after_any_one_failure_of_the_disk() {
    for step in 0.. {
        let mut rig = Rig::new();
        rig.topic("");
        rig.disk.inject(Fault::new(Effect::Fail).after(step));
        let failed = commit(&rig, 1).and_then(|()| commit(&rig, 2)).is_err();
        let struck = rig.disk.counts().faults != 0;
        rig.disk.heal();
        commit(&rig, 2).unwrap_or_else(|error| panic!("step {step}: {error}"));
        rig.cut_power();
        assert_eq!(committed(&rig), [2], "step {step}");
        if !failed && !struck {
            break;
        }
    }
}

#[test]
fn a_commit_whose_sync_failed_says_so_and_is_written_anew_when_repeated() {
    let mut rig = Rig::new();
    with_group(&rig, "");
    commit(&rig, 1).unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".journal"));
    assert_eq!(commit(&rig, 2).unwrap_err().outcome(), Outcome::Unknown);
    commit(&rig, 2).unwrap();
    rig.cut_power();
    assert_eq!(committed(&rig), [2]);
}

#[test]
fn one_groups_hanging_commit_stops_no_members_poll() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    write(&topic, "k=1");
    let mut consumer = member(&topic, "a");
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Sync).path(".journal"));
    std::thread::scope(|scope| {
        scope.spawn(|| rig.store.group("other").unwrap().create().unwrap());
        rig.disk.wait_until_hanging();
        assert_eq!(shown(&drain(&mut consumer)), "k=1");
        rig.disk.heal();
    });
}

/// Iggy 3975.
#[test]
fn a_group_that_committed_past_messages_lost_in_a_power_cut_never_skips_new_ones() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "durability=buffered");
    (0..10).for_each(|key| write(&topic, &format!("{key}=old")));
    let mut consumer = member(&topic, "a");
    drain(&mut consumer);
    consumer.commit().unwrap();
    let topic = rig.cut_power();
    write(&topic, "k=new");

    assert!(committed(&rig) == [10] && team(&rig).describe().unwrap().queues[0].lost);
    let mut consumer = member(&topic, "a");
    refused(consumer.poll(9, NOW), ErrorKind::PositionLost, "were lost");
    consumer.rebuild(0).unwrap();
    assert_eq!(shown(&drain(&mut consumer)), "k=new");
    consumer.commit().unwrap();
    assert!(!team(&rig).describe().unwrap().queues[0].lost);
}

/// KAFKA-4682.
#[test]
fn the_offset_of_a_consumer_that_stays_idle_for_a_year_is_still_there() {
    type User = fn(&Rig, &Topic) -> Box<dyn Send>;
    let users: [User; 3] = [
        |_, topic| Box::new(member(topic, "a")),
        |_, topic| Box::new(topic.consumer().commit_to("team").open().unwrap()),
        |rig, _| Box::new(team(rig).hold().unwrap()),
    ];
    for user in users {
        let mut rig = Rig::new();
        let topic = rig.topic("");
        commit(&rig, 7).unwrap();
        let _user = user(&rig, &topic);
        (0..12).for_each(|_| _ = rig.pass(31 * DAY));
        assert_eq!(committed(&rig), [7]);
        // Nor does a crash make it look as if it had been gone all that time.
        rig.cut_power();
        rig.pass(SECOND);
        assert_eq!(committed(&rig), [7]);
    }
}

#[test]
fn offsets_expire_a_retention_after_the_last_use_across_restarts() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "");
    let mut consumer = member(&topic, "a");
    consumer.commit().unwrap();
    rig.pass(30 * DAY);
    consumer.close().unwrap();
    for _ in 0..6 {
        rig.reopen();
        rig.pass(DAY);
    }
    rig.pass(DAY - SECOND);
    assert_eq!(committed(&rig), [0]);
    rig.pass(SECOND);
    assert!(committed(&rig).is_empty());
}

#[test]
fn offsets_are_kept_for_as_long_as_their_setting_says() {
    let rig = Rig::new();
    rig.store.alter(|config| config.set("group.offsets.retention.ms", "1d")).unwrap();
    with_group(&rig, "");
    team(&rig).commit(&[GroupOffset::new("t", 0, 0)]).unwrap();
    rig.pass(DAY - SECOND);
    assert_eq!(committed(&rig), [0]);
    rig.pass(SECOND);
    assert!(committed(&rig).is_empty());
}

#[test]
fn the_stores_own_threads_expire_offsets_and_compact_their_log() {
    let rig = Rig::threaded();
    rig.topic("");
    // A new topic's first jobs run at once, and must not meet the commits below.
    team(&rig).commit(&[GroupOffset::new("t", 0, 0)]).unwrap();
    rig.settle();
    let metadata = "m".repeat(4000);
    for offset in 0..300 {
        team(&rig).commit(&[GroupOffset::new("t", 0, offset).metadata(&metadata)]).unwrap();
    }
    let holders = || files_holding(&rig.disk, metadata.as_bytes()).len();
    assert_eq!(holders(), 2, "a segment and the journal");
    rig.clock.advance(7 * DAY);
    rig.run_for(20);
    assert_eq!(holders(), 0);
}

#[test]
fn offsets_of_a_deleted_topic_do_not_pass_to_a_new_one_of_its_name() {
    let rig = Rig::new();
    write(&with_group(&rig, ""), "a=old");
    commit(&rig, 1).unwrap();
    rig.store.delete_topic("t").unwrap();
    assert!(committed(&rig).is_empty());
    let topic = rig.topic("");
    write(&topic, "a=new");
    assert!(committed(&rig).is_empty() && rig.store.groups().unwrap()[0].topics.is_empty());
    assert_eq!(shown(&drain(&mut member(&topic, "a"))), "a=new");
}

/// KAFKA-14055.
#[test]
fn user_keys_that_equal_the_engines_own_disturb_neither() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "");
    commit(&rig, 7).unwrap();
    rig.pass(MINUTE);
    let keys = ["\0\x04team", "\x01\x04team\x01t\0"];
    for key in keys {
        assert_eq!(files_holding(&rig.disk, key.as_bytes()).len(), 1, "{key:?}");
    }
    let namesake = rig.store.create_topic("groups", Default::default()).unwrap();
    for topic in [&topic, &namesake] {
        topic.append_batch(&keys.map(NewMessage::tombstone)).unwrap();
        topic.append_batch(&keys.map(|key| NewMessage::new(key, "user"))).unwrap();
        topic.compact().unwrap();
    }
    rig.pass(DAY);

    let topic = rig.reopen();
    assert_eq!(rig.store.topic_names().unwrap(), ["groups", "t"]);
    assert_eq!(table(&topic), keys.map(|key| (key.into(), "user".into())).into());
    assert_eq!(messages(&rig.store.topic("groups").unwrap().queue(0).unwrap()).len(), 2);
    rig.store.delete_topic("groups").unwrap();
    assert_eq!(committed(&rig), [7]);
}

#[test]
fn offsets_expire_and_leave_the_files_though_nobody_asks_about_groups() {
    let mut rig = Rig::new();
    rig.topic("");
    team(&rig).commit(&[GroupOffset::new("t", 0, 0).metadata("marker")]).unwrap();
    rig.reopen();
    rig.pass(6 * DAY);
    assert_eq!(files_holding(&rig.disk, b"marker").len(), 1);
    rig.pass(DAY);
    rig.pass(DAY);
    assert_eq!(files_holding(&rig.disk, b"marker").len(), 0);
}

#[test]
fn damage_to_stored_offsets_is_an_error_and_never_an_older_offset() {
    let mut rig = Rig::new();
    write(&with_group(&rig, ""), "a=1");
    commit(&rig, 0).unwrap();
    commit_and_damage(&rig, 1);
    let topic = rig.open();
    refused(team(&rig).offsets(), ErrorKind::Damaged, "lastword repair internal/groups");
    refused(topic.consumer().join("team", "a").open(), ErrorKind::Damaged, "internal");
    assert_eq!(shown(&drain(&mut topic.consumer().open().unwrap())), "a=1");
}

#[test]
fn on_a_full_disk_a_member_still_joins_and_reads_and_commits_once_there_is_room() {
    let mut rig = Rig::new();
    write(&with_group(&rig, ""), "a=1");
    let topic = rig.reopen();
    rig.disk.set_capacity(Some(0));
    let mut consumer = member(&topic, "a");
    assert_eq!(shown(&drain(&mut consumer)), "a=1");
    refused(consumer.commit_with(&"m".repeat(4096)), ErrorKind::DiskFull, "");
    rig.disk.set_capacity(None);
    consumer.commit().unwrap();
    rig.cut_power();
    assert_eq!(committed(&rig), [1]);
}
