//! Format version 2, as it is stored in `tests/format-v2`, and the way to it from version 1.

#[cfg(all(feature = "cli", unix))]
mod generate;
#[cfg(all(feature = "cli", unix))]
mod users;

use std::path::{Path, PathBuf};

use lastword::sim::{Effect, Fault, Keep, OperationKind, SimDisk};
use lastword::{ErrorKind, Isolation, OpenMode, ReadOptions, Store, TransactionState};

use super::{load, open_copy_of, repetitive};
use crate::support::events::logged;
use crate::support::rig::*;
use crate::support::{files_ending, files_holding};

const DESCRIBED: &str = "durability=sync index.ordered=true history.versions=2 segment.bytes=4KiB";

fn directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-v2")
}

/// The version in the envelope of the store's file, which is what an older release refuses.
fn version(disk: &SimDisk) -> u8 {
    disk.read("store/store").unwrap()[4]
}

#[test]
fn it_is_sound_and_has_what_only_its_journal_holds() {
    let found = Store::options().verify(directory().join("store"), None).unwrap();
    assert!(found.is_sound() && found.rebuildable.is_empty(), "{found:?}");
    let disk = SimDisk::new(1);
    load(&disk, &directory(), Path::new(""));
    assert_eq!(
        (version(&disk), files_holding(&disk, b"journaled")),
        (2, files_ending(&disk, ".journal"))
    );

    let rig = open_copy_of(&directory());
    let topic = rig.store.topic("t").unwrap();
    assert_eq!(table(&topic), pairs("a=synced b=journaled d=journaled e=journaled"));
    let offsets = rig.store.group("team").unwrap().offsets().unwrap();
    assert_eq!(offsets.iter().map(|it| it.offset).collect::<Vec<_>>(), [1]);
    assert_eq!(offsets_of(&rig, "edited"), [3, 4]);
}

fn offsets_of(rig: &Rig, topic: &str) -> Vec<u64> {
    offsets(&rig.store.topic(topic).unwrap().queue(0).unwrap())
}

#[test]
fn its_run_of_unsynced_and_compressed_messages_is_usable() {
    let rig = open_copy_of(&directory());
    let topic = rig.store.topic("lz4").unwrap();
    assert_ne!(stats(&topic.queue(0).unwrap()).index_bytes, 0);
    assert!(!logged(|| assert_eq!(value(&topic, "9"), Some(repetitive()))).contains("scans"));
    assert_eq!(offsets_of(&rig, "lz4"), Vec::from_iter(0..40));
}

#[test]
fn its_transactions_are_committed_aborted_and_open_and_its_producer_goes_on() {
    let rig = open_copy_of(&directory());
    let (topic, group) = (rig.store.topic("ledger").unwrap(), rig.store.group("audit").unwrap());
    let queue = topic.queue(0).unwrap();
    let keys = |isolation| {
        let read = queue.read(0, ReadOptions::default().isolation(isolation)).unwrap();
        read.iter().map(|message| text(message.key())).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(keys(Isolation::Committed), "local committed");
    assert_eq!(keys(Isolation::Uncommitted), "local committed aborted open");
    assert_eq!(value(&rig.store.topic("described").unwrap(), "local").unwrap(), "2");
    assert_eq!(group.offsets().unwrap()[0].offset, 1);

    let stored = rig.store.describe_producer("teller").unwrap().unwrap();
    assert_eq!((stored.state, stored.timeout), (TransactionState::Open, 10 * MINUTE));
    assert_eq!((stored.queues, stored.groups), (vec![("ledger".into(), 0)], vec!["audit".into()]));
    let idle = rig.store.describe_producer("idle").unwrap().unwrap();
    assert_eq!((idle.state, idle.producer.epoch), (TransactionState::Empty, 1));
    rig.store.producer("teller", stored.producer).commit().unwrap();
    assert_eq!(table(&topic), pairs("committed=1 local=1 open=1"));
    assert_eq!(group.offsets().unwrap()[0].offset, 2);
}

#[test]
fn its_topics_have_properties_history_an_ordered_index_and_a_vacant_parent() {
    let rig = open_copy_of(&directory());
    let topic = rig.store.topic("described").unwrap();
    assert_eq!(topic.properties()["owner"], "ann");
    assert_eq!(topic.config(), config(DESCRIBED));
    assert!(topic.config().is_set("durability") && !topic.config().is_set("flush.ms"));
    let history = topic.history("k").unwrap().map(|message| text(message.unwrap().value()));
    assert_eq!(history.collect::<Vec<_>>(), ["3", "2"]);
    assert_ne!(stats(&topic.queue(0).unwrap()).index_bytes, 0);

    let placeholder = rig.store.topic("placeholder").unwrap();
    assert!(placeholder.queue(0).unwrap().replica().is_vacant());
    let child = placeholder.queue(1).unwrap();
    assert_eq!(child.offsets().unwrap().end, 40);
    refused(child.replica().lead(4), ErrorKind::InUse, "vacant");
}

#[test]
fn a_store_of_version_1_is_upgraded_by_its_first_writer_or_not_at_all() {
    let (old, template) = (SimDisk::new(1), super::stored());
    load(&old, &super::directory(), Path::new(""));
    let expected = table(&template.store.topic("t").unwrap());
    let options = |disk: &SimDisk| template.options.clone().disk(disk);
    options(&old).mode(OpenMode::ReadOnly).open("store").unwrap();
    assert_eq!((version(&old), version(&template.disk)), (1, 2));

    for (point, effect) in
        (0..12).flat_map(|it| [(it, Effect::PowerCut(Keep::Random)), (it, Effect::Full)])
    {
        let disk = old.fork(point);
        disk.inject(Fault::new(effect).when(|it| it.kind().changes_disk()).after(point));
        drop(options(&disk).open("store"));
        disk.heal();
        assert_eq!(table(&options(&disk).open("store").unwrap().topic("t").unwrap()), expected);
        assert_eq!(version(&disk), 2);
    }

    // With no room for the upgrade it does without a journal, which version 1 would not read.
    old.inject(Fault::new(Effect::Full).on(OperationKind::Create).path("store.tmp").always());
    let store = options(&old).open("store").unwrap();
    write(&store.topic("t").unwrap(), "new=1");
    assert_eq!((version(&old), files_ending(&old, ".journal").len()), (1, 0));
}
