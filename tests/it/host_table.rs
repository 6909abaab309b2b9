//! The tables that a host keeps for itself.

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{ErrorKind, NewMessage, OpenMode, Result, Store};

use crate::support::files_holding;
use crate::support::rig::*;

/// Writes pairs such as `a=1`, and deletes a key that has no value.
fn change(store: &Store, batch: &str) -> Result<()> {
    let message = |word| match str::split_once(word, '=') {
        Some((key, value)) => NewMessage::new(key, value),
        None => NewMessage::tombstone(word),
    };
    store.host_table("own")?.write(&Vec::from_iter(batch.split(' ').map(message)))
}

fn rows(store: &Store) -> Table {
    store.host_table("own").unwrap().rows().unwrap().iter().map(pair).collect()
}

#[test]
fn it_is_apart_from_the_topics_and_comes_along_in_a_backup() {
    let rig = Rig::new();
    assert_eq!(rows(&rig.store), Table::new());
    change(&rig.store, "a=1 b=2").unwrap();
    change(&rig.store, "b c=3").unwrap();
    for name in ["own", "host.own", "internal/host.own"] {
        assert_eq!(rig.store.topic(name).unwrap_err().kind(), ErrorKind::NotFound);
    }
    assert!(rig.store.topic_names().unwrap().is_empty());
    assert!(rig.store.host_table("groups").unwrap().rows().unwrap().is_empty());

    assert_eq!(rig.store.backup("copy").unwrap().topics, 0);
    assert_eq!(rows(&rig.options.open("copy").unwrap()), pairs("a=1 c=3"));
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    assert_eq!(rows(&reader), pairs("a=1 c=3"));
    assert_eq!(change(&reader, "a").unwrap_err().kind(), ErrorKind::ReadOnly);
    assert!(rig.options.verify("store", Some("internal/host.own")).unwrap().is_sound());
}

#[test]
fn a_power_cut_after_any_failed_step_leaves_a_write_whole_or_absent_and_keeps_what_was_acknowledged()
 {
    for step in 0.. {
        let rig = Rig::new();
        rig.disk.inject(
            Fault::new(Effect::Fail).when(|it| it.kind().changes_disk()).after(step).always(),
        );
        let done =
            ["a=1 b=1", "a b=2"].iter().take_while(|it| change(&rig.store, it).is_ok()).count();
        rig.disk.cut_power(Keep::Nothing);
        rig.disk.heal();
        let store = rig.options.open("store").unwrap();
        let states = [Table::new(), pairs("a=1 b=1"), pairs("b=2")];
        assert!(states[done..].iter().take(2).any(|it| *it == rows(&store)), "step {step}");
        change(&store, "c=3").unwrap();
        if done == 2 {
            assert!(step > 5);
            break;
        }
    }
}

#[test]
fn it_takes_writes_again_after_a_failed_sync() {
    let rig = Rig::new();
    change(&rig.store, "a=1").unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).always());
    change(&rig.store, "a=2").unwrap_err();
    rig.disk.heal();
    change(&rig.store, "a=3").unwrap();
    assert_eq!(rows(&rig.store), pairs("a=3"));
}

#[test]
fn a_key_can_be_deleted_when_the_disk_refuses_messages() {
    let rig = Rig::new();
    rig.disk.set_capacity(Some(32 << 20));
    change(&rig.store, "a=1 b=1").unwrap();
    let (topic, value) = (rig.topic(""), vec![7; 64 << 10]);
    let refusal = (0_u32..).find_map(|key| topic.put(key.to_be_bytes(), &value).err());
    assert_eq!(refusal.unwrap().kind(), ErrorKind::DiskFull);
    change(&rig.store, "a").unwrap();
    assert_eq!(rows(&rig.store), pairs("b=1"));
}

#[test]
fn a_replaced_value_is_erased_within_an_hour() {
    let rig = Rig::new();
    change(&rig.store, "a=old-secret").unwrap();
    change(&rig.store, "a=new-secret").unwrap();
    assert!(!files_holding(&rig.disk, b"old-secret").is_empty());
    (0..60).for_each(|_| _ = rig.pass(MINUTE));
    assert!(files_holding(&rig.disk, b"old-secret").is_empty());
    assert_eq!(rows(&rig.store), pairs("a=new-secret"));
}
