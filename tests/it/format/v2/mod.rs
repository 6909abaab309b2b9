//! Format version 2, as it is stored in `tests/format-v2`, and the way to it from version 1.

use std::path::{Path, PathBuf};

use lastword::sim::{Effect, Fault, Keep, OperationKind, SimDisk};
use lastword::{GroupOffset, OpenMode, Store};

use super::{LATER, generate, load, open_copy_of, repetitive};
use crate::support::events::logged;
use crate::support::rig::*;
use crate::support::{files_ending, files_holding};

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

#[test]
#[ignore = "it replaces tests/format-v2"]
fn the_stored_directory_is_made_anew() {
    let mut rig = Rig::new();
    rig.clock.set_wall(LATER);
    write(&rig.topic("queues=2"), "a=synced c=synced");
    let topic = rig.reopen();

    let settings = "compression.type=lz4 durability=buffered segment.bytes=4KiB";
    let lz4 = rig.store.create_topic("lz4", config(settings)).unwrap();
    (0..40).for_each(|key| _ = lz4.put(key.to_string(), repetitive()).unwrap());
    lz4.alter(|config| config.set("segment.bytes", "1KiB")).unwrap();
    let edited = rig.store.create_topic("edited", config("segment.bytes=1KiB")).unwrap();
    (0..5).for_each(|key| _ = edited.put(key.to_string(), repetitive()).unwrap());
    (1..4).for_each(|offset| edited.queue(0).unwrap().trim(offset).unwrap());
    rig.pass(SECOND);
    let run = files_ending(&rig.disk, ".keys")
        .into_iter()
        .find(|it| it.to_string_lossy().contains("lz4"));
    let (run, bytes) = run.map(|run| (run.clone(), rig.disk.read(run).unwrap())).unwrap();

    rig.store.flush().unwrap();
    write(&topic, "b=journaled c d=journaled");
    write(&topic, "e=journaled");
    rig.store.group("team").unwrap().commit(&[GroupOffset::new("t", 0, 1)]).unwrap();
    rig.disk.cut_power(Keep::Nothing);
    rig.disk.write(run, &bytes).unwrap();
    generate::save_files(&rig, &directory());
}
