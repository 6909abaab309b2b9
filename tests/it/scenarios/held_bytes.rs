//! Messages that are held while their store fails, closes and recovers.

use lastword::sim::{Effect, Fault, OperationKind as Kind};
use lastword::{Message, Topic};

use crate::support::rig::{Rig, pairs, table, write};

/// A message that follows a synced one in its segment, and whose own sync has failed.
fn hold_an_unsynced_message(rig: &Rig) -> (Topic, Message) {
    let (topic, queue) = rig.queue("durability=buffered");
    write(&topic, "a=synced");
    queue.flush().unwrap();
    write(&topic, "b=unsynced");
    let held = topic.get("b").unwrap().unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync).path(".seg"));
    queue.flush().unwrap_err();
    (topic, held)
}

#[test]
fn a_message_from_a_closed_store_is_not_cut_off_by_the_next_open() {
    let mut rig = Rig::without_journal();
    let (_, held) = hold_an_unsynced_message(&rig);
    rig.store.close().unwrap_err();
    assert_eq!(table(&rig.open()), pairs("a=synced b=unsynced"));
    assert_eq!(table(&rig.reopen()), pairs("a=synced b=unsynced"));
    assert_eq!((rig.disk.violations(), held.value()), (vec![], Some(&b"unsynced"[..])));
}

#[test]
fn a_held_message_that_has_left_the_cache_is_not_cut_off_by_a_recovery_that_was_put_off() {
    let mut rig = Rig::without_journal();
    let (_, _held) = hold_an_unsynced_message(&rig);
    rig.store.close().unwrap_err();
    rig.disk.evict_cache();
    rig.disk.inject(Fault::new(Effect::Full).on(Kind::Create).path("/0/").always());
    let topic = rig.open();
    rig.disk.heal();
    write(&topic, "c=1");
    assert_eq!((rig.disk.violations(), table(&topic)), (vec![], pairs("a=synced c=1")));
}

#[test]
fn a_held_message_is_not_cut_off_after_a_recovery_whose_commit_was_in_doubt() {
    let mut rig = Rig::without_journal();
    drop(hold_an_unsynced_message(&rig));
    rig.disk.kill();
    rig.disk.inject(Fault::new(Effect::FailPartway).on(Kind::Rename).path("/0/manifest"));
    let _held = rig.open().get("b").unwrap().unwrap();
    rig.store.close().unwrap_err();
    assert_eq!((table(&rig.open()), rig.disk.violations()), (pairs("a=synced b=unsynced"), vec![]));
}

#[test]
fn a_recovery_copies_only_the_unsynced_tail_if_no_message_is_held() {
    let mut rig = Rig::without_journal();
    drop(hold_an_unsynced_message(&rig));
    rig.store.close().unwrap_err();
    assert_eq!(table(&rig.open()), pairs("a=synced b=unsynced"));
    assert_eq!(crate::support::files_ending(&rig.disk, ".seg").len(), 2);
}
