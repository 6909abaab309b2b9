//! Groups that have read and not committed.

use lastword::{ErrorKind, Seek};

use super::*;
use crate::support::rig::{DAY, refused, write};

type Open = fn(&Topic, Seek) -> Consumer;
const KINDS: [Open; 2] = [
    |topic, start| topic.consumer().start_at(start).join("team", "a").open().unwrap(),
    |topic, start| topic.consumer().start_at(start).commit_to("team").open().unwrap(),
];

#[test]
fn a_reader_that_never_committed_is_told_of_a_dropped_tombstone_after_a_restart() {
    let restarts: [fn(&mut Rig) -> Topic; 2] = [Rig::reopen, Rig::cut_power];
    for (open, restart) in KINDS.into_iter().flat_map(|open| restarts.map(|it| (open, it))) {
        for automatic in [false, true] {
            let mut rig = Rig::new();
            rig.store.alter(|config| config.set("group.auto.create", "true")).unwrap();
            let topic = if automatic { rig.topic("") } else { with_group(&rig, "") };
            write(&topic, "a=1 b=1");
            let mut consumer = open(&topic, Seek::Earliest);
            assert_eq!(shown(&take(&mut consumer, 1)), "a=1");
            write(&topic, "a");
            assert_eq!(rig.pass(DAY).tombstones_dropped, 1);

            let mut consumer = open(&restart(&mut rig), Seek::Earliest);
            assert!(committed(&rig).is_empty() && rig.store.groups().unwrap()[0].lost);
            refused(consumer.poll(9, NOW), ErrorKind::PositionLost, "tombstone");
            consumer.rebuild(0).unwrap();
            assert_eq!(shown(&drain(&mut consumer)), "b=1");
            consumer.commit().unwrap();
            assert!(!rig.store.groups().unwrap()[0].lost);
        }
    }
}

#[test]
fn where_a_group_began_is_on_disk_before_its_first_message_is_delivered() {
    for open in KINDS {
        let mut rig = Rig::new();
        let topic = with_group(&rig, "");
        write(&topic, "a=1");
        let mut consumer = open(&topic, Seek::Earliest);
        drain(&mut consumer);
        // The delete goes to a queue that the group has never seen.
        let topic = rig.cut_power();
        topic.split(0).unwrap();
        write(&topic, "a");
        assert_eq!(rig.pass(DAY).tombstones_dropped, 1);
        refused(open(&topic, Seek::Earliest).poll(9, NOW), ErrorKind::PositionLost, "tombstone");
    }
}

#[test]
fn a_group_is_not_failed_if_it_read_nothing_or_began_after_the_value_was_gone() {
    for open in KINDS {
        for reads in [false, true] {
            let mut rig = Rig::new();
            let topic = with_group(&rig, "");
            write(&topic, "b=1 a=1 a");
            if reads {
                topic.compact().unwrap();
            }
            let mut consumer = open(&topic, Seek::Earliest);
            if reads {
                take(&mut consumer, 1);
            }
            assert_eq!(rig.pass(DAY).tombstones_dropped, 1);
            assert_eq!(shown(&drain(&mut open(&rig.reopen(), Seek::Earliest))), "b=1");
        }
    }
}

#[test]
fn what_a_group_that_began_at_the_end_did_not_commit_comes_again_in_every_queue() {
    for open in KINDS {
        let mut rig = Rig::new();
        let topic = with_group(&rig, "queues=2");
        let (first, second) = (key_in(&topic, 0), key_in(&topic, 1));
        write(&topic, &format!("{first}=old {second}=old"));
        let mut consumer = open(&topic, Seek::Latest);
        write(&topic, &format!("{first}=new"));
        drain(&mut consumer);
        write(&topic, &format!("{second}=new"));

        let again = drain(&mut open(&rig.cut_power(), Seek::Latest));
        assert_eq!(shown(&again), format!("{first}=new {second}=new"));
        assert_eq!(drain(&mut open(&rig.cut_power(), Seek::Earliest)).len(), 4);
    }
}
