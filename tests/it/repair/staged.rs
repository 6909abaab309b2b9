//! Backups that are staged inside their store's directory.

use std::ops::ControlFlow::{Break, Continue};
use std::path::{Path, PathBuf};

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{ErrorKind, GroupOffset, OpenMode, Progress, RepairMode, StagedBackup, Store};

use super::{closed, verify};
use crate::support::rig::{Rig, Table, config, fill, refused, table};

fn stage(store: &Store) -> StagedBackup {
    store.stage_backup(|_| Continue(())).unwrap()
}

fn staged_files(rig: &Rig) -> Vec<PathBuf> {
    let is_staged = |path: &PathBuf| path.to_string_lossy().starts_with("/store/backup-");
    rig.disk.files().into_iter().filter(is_staged).collect()
}

/// Copies `files` of the backup into the new directory `to`, as a host's client would.
fn send(rig: &Rig, staged: &StagedBackup, files: &[PathBuf], to: &str) {
    rig.disk.create_dir(to).unwrap();
    for file in files {
        let target = Path::new(to).join(file);
        match rig.disk.read(staged.path().join(file)) {
            Ok(bytes) => rig.disk.write(target, &bytes).unwrap(),
            Err(_) => rig.disk.create_dir(target).unwrap(),
        }
    }
}

#[track_caller]
fn restored(rig: &Rig, staged: &StagedBackup, to: &str) -> Table {
    send(rig, staged, &staged.files().unwrap(), to);
    let found = rig.options.verify(to, None).unwrap();
    assert!(found.is_sound(), "{found:?}");
    table(&rig.options.open(to).unwrap().topic("t").unwrap())
}

#[test]
fn staged_backups_keep_their_moments_through_compaction_and_go_when_dropped() {
    let rig = Rig::with(|options| options.small_tuning());
    let topic = rig.topic("segment.bytes=2KiB queues=2");
    let (first_table, first) = (fill(&topic, 0..200, 0), stage(&rig.store));
    let (second_table, second) = (fill(&topic, 0..200, 1), stage(&rig.store));
    let report = first.report();
    assert_eq!((report.topics, report.messages), (1, 200));
    assert!(report.bytes_linked > report.bytes_copied);
    assert_eq!(first.path().parent(), Some(Path::new("store")));

    fill(&topic, 0..200, 2);
    topic.compact().unwrap();
    assert_eq!(restored(&rig, &first, "first"), first_table);
    drop(first);
    rig.store.delete_topic("t").unwrap();
    assert_eq!(restored(&rig, &second, "second"), second_table);
    drop(second);
    rig.disk.cut_power(Keep::Nothing);
    assert_eq!((staged_files(&rig), rig.disk.violations()), (vec![], vec![]));
}

#[test]
fn the_files_are_all_listed_and_a_copy_that_is_cut_short_does_not_open() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=2KiB queues=2");
    fill(&topic, 0..100, 0);
    rig.store.create_topic("topic", config("")).unwrap();
    rig.store.group("readers").unwrap().commit(&[GroupOffset::new("t", 0, 5)]).unwrap();
    let staged = stage(&rig.store);
    let files = staged.files().unwrap();
    let root = Path::new("/").join(staged.path());
    for file in staged_files(&rig) {
        assert!(files.contains(&file.strip_prefix(&root).unwrap().into()), "{file:?}");
    }
    assert!(files.iter().any(|file| file.starts_with("internal") && file.ends_with("manifest")));
    assert_eq!(files.last().unwrap(), Path::new("store"));
    for count in 1..files.len() {
        let to = format!("cut-{count}");
        send(&rig, &staged, &files[..count], &to);
        for mode in [OpenMode::ReadOnly, OpenMode::Existing, OpenMode::Create] {
            assert!(rig.options.clone().mode(mode).open(&to).is_err(), "{count} in {mode:?}");
        }
    }
}

#[test]
fn only_the_next_writing_open_takes_notice_of_what_a_killed_process_staged() {
    let mut rig = Rig::new();
    let written = fill(&rig.topic("segment.bytes=2KiB"), 0..100, 0);
    let (before, staged) = (verify(&rig), stage(&rig.store));
    rig.store.backup("backup").unwrap();
    let is_nested = |path: &PathBuf| path.to_string_lossy().starts_with("/backup/backup-");
    assert!(!rig.disk.files().iter().any(is_nested));
    rig.disk.kill();
    drop(staged);
    let left = staged_files(&rig);
    assert!(!left.is_empty());

    let found = verify(&rig);
    assert!(found.is_sound() && (found.segments, found.messages) == (before.segments, 100));
    assert!(rig.options.repair("store", None, RepairMode::Apply).unwrap().damage.is_empty());
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    assert_eq!(table(&reader.topic("t").unwrap()), written);
    reader.close().unwrap();
    assert_eq!(staged_files(&rig), left);

    rig.disk.write("store/backup-monday.tmp", b"someone else's").unwrap();
    assert_eq!(table(&rig.open()), written);
    assert_eq!(staged_files(&rig), [Path::new("/store/backup-monday.tmp")]);
}

#[test]
fn a_staging_that_fails_or_is_stopped_leaves_nothing() {
    let (mut rig, written) = closed("");
    rig.open();
    let stop = |it: Progress| if it.done == 0 { Continue(()) } else { Break(()) };
    refused(rig.store.stage_backup(stop), ErrorKind::Interrupted, "stopped");
    assert_eq!(staged_files(&rig), Vec::<PathBuf>::new());
    for failing in 0.. {
        let fault = Fault::new(Effect::Fail).on(OperationKind::Rename).path("backup-");
        rig.disk.inject(fault.after(failing));
        if let Ok(staged) = rig.store.stage_backup(|_| Continue(())) {
            assert!(failing > 5 && restored(&rig, &staged, "copy") == written);
            return;
        }
        assert_eq!(staged_files(&rig), Vec::<PathBuf>::new());
    }
}

#[test]
fn a_staged_backup_keeps_its_store_open_and_ends_with_a_close() {
    let (rig, _) = closed("");
    let staged = stage(&rig.options.open("store").unwrap());
    refused(rig.options.open("store"), ErrorKind::Locked, "locked");
    drop(staged);

    let store = rig.options.open("store").unwrap();
    let staged = stage(&store);
    let close = |it: Progress| {
        if it.done != 0 {
            store.close().unwrap();
        }
        Continue(())
    };
    refused(store.stage_backup(close), ErrorKind::Closed, "closed");
    assert_eq!(staged_files(&rig), Vec::<PathBuf>::new());
    refused(staged.files(), ErrorKind::Closed, "closed");
}

#[test]
fn a_read_only_store_stages_no_backup() {
    let (rig, _) = closed("");
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    refused(reader.stage_backup(|_| Continue(())), ErrorKind::ReadOnly, "only for reading");
}

#[test]
fn on_a_real_disk_a_staged_link_keeps_its_bytes_when_the_stores_name_is_removed() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::options().small_tuning().open(dir.path()).unwrap();
    let topic = store.create_topic("t", config("segment.bytes=8KiB durability=buffered")).unwrap();
    fill(&topic, 0..1000, 0);
    store.flush().unwrap();
    let staged = stage(&store);
    assert_ne!(staged.report().bytes_linked, 0);
    fill(&topic, 0..1000, 1);
    topic.compact().unwrap();
    store.delete_topic("t").unwrap();
    let found = Store::options().verify(staged.path(), None).unwrap();
    assert!(found.is_sound() && found.messages == 1000, "{found:?}");
    let path = staged.path().to_owned();
    drop(staged);
    assert!(!path.exists());
}
