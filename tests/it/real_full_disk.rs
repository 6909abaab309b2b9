//! Fills small real file systems. Each test runs in a child, so that a signal from a mapping fails
//! one test instead of all.

use std::io::Write;
use std::path::Path;

use lastword::{ErrorKind, Outcome, Store, Topic};

use crate::support::mount::{ext4, in_a_mount, succeeds, tmpfs, xfs};
use crate::support::rig::{config, messages};

fn value(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat(500)
}

/// Appends until the disk is full, and returns the queue's end.
fn fill_up(topic: &Topic, mut end: u64) -> u64 {
    loop {
        match topic.put(end.to_string(), value(end)) {
            Ok(appended) => assert_eq!(appended.offset, end),
            Err(error) => {
                let seen = (error.kind(), error.outcome());
                assert_eq!(seen, (ErrorKind::DiskFull, Outcome::NotWritten), "{error}");
                return end;
            }
        }
        end += 1;
    }
}

/// Takes every block that is left.
fn take_the_rest(root: &Path) {
    let mut file =
        std::fs::File::options().append(true).create(true).open(root.join("rest")).unwrap();
    while file.write_all(&[1; 1024]).is_ok() {}
}

#[track_caller]
fn assert_holds(topic: &Topic, offsets: std::ops::Range<u64>) {
    let stored = messages(&topic.queue(0).unwrap());
    assert!(stored.iter().map(|message| message.offset()).eq(offsets));
    assert!(stored.iter().all(|message| message.value() == Some(&value(message.offset())[..])));
}

fn survives_being_full(root: &Path, durability: &str) {
    let options = Store::options().config(|config| config.compaction_threads(0));
    let open = || options.open(root.join("store")).unwrap();
    let settings = config(&format!("segment.bytes=128KiB durability={durability}"));
    let store = open();
    let spare = store.create_topic("spare", settings).unwrap();
    (0..300).for_each(|number| _ = spare.put(number.to_string(), value(number)).unwrap());
    let topic = store.create_topic("t", settings).unwrap();
    topic.put("0", value(0)).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mapped = maps.lines().any(|line| line.contains(" rw-s ") && line.ends_with(".seg"));
    assert!(mapped, "appends took the other path");

    let end = fill_up(&topic, 1);
    take_the_rest(root);
    assert_holds(&topic, 0..end);
    store.close().unwrap();

    take_the_rest(root);
    let store = open();
    let topic = store.topic("t").unwrap();
    assert_holds(&topic, 0..end);
    topic.alter(|config| config.set("segment.ms", "1h")).unwrap();
    topic.queue(0).unwrap().trim(40).unwrap();
    store.delete_topic("spare").unwrap();
    let fuller = fill_up(&topic, end);
    assert!(fuller > end + 100, "only {end}..{fuller} fitted in the freed space");
    assert_holds(&topic, 40..fuller);

    // Deletes have room of their own, and compaction needs none but the reserve's.
    (40..fuller - 16).for_each(|key| _ = topic.delete(key.to_string()).unwrap());
    take_the_rest(root);
    topic.alter(|config| config.set("delete.retention.ms", "0")).unwrap();
    topic.compact().unwrap();
    assert_holds(&topic, fuller - 16..fuller);
    store.close().unwrap();
    assert!(options.verify(root.join("store"), None).unwrap().is_sound());
    std::fs::remove_dir_all(root.join("store")).unwrap();
    std::fs::remove_file(root.join("rest")).unwrap();
}

fn survives_being_full_in_each_mode(root: &Path) {
    ["sync", "buffered"].iter().for_each(|mode| survives_being_full(root, mode));
}

#[test]
fn a_full_tmpfs_is_an_error_that_loses_nothing() {
    in_a_mount(tmpfs, survives_being_full_in_each_mode);
}

#[test]
fn a_full_ext4_is_an_error_that_loses_nothing() {
    in_a_mount(ext4, survives_being_full_in_each_mode);
}

/// Writes three times the disk to a table of half of it, under default settings.
fn takes_updates(root: &Path) {
    let store = Store::open(root.join("store")).unwrap();
    let topic = store.create_topic("t", config("durability=buffered")).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let keys = (0..500).chain(std::iter::repeat_with(|| random.u64(..500)).take(3000));
    keys.for_each(|key| _ = topic.put(key.to_string(), value(key)).unwrap());
    assert_eq!(topic.snapshot().unwrap().scan().map(Result::unwrap).count(), 500);
}

#[test]
fn a_table_of_half_a_tmpfs_takes_updates() {
    in_a_mount(tmpfs, takes_updates);
}

#[test]
fn a_table_of_half_an_ext4_takes_updates() {
    in_a_mount(ext4, takes_updates);
}

#[test]
fn a_trim_on_a_full_tmpfs_gives_back_the_front_of_its_only_segment() {
    in_a_mount(tmpfs, |root| {
        let resize = |size| succeeds(&["mount", size, root.to_str().unwrap()]);
        assert!(resize("-oremount,size=1g"));
        let (store, topic) = open_buffered(&root.join("store"));
        (0..6000).for_each(|number| _ = topic.put(number.to_string(), value(number)).unwrap());
        store.close().unwrap();
        assert!(resize("-oremount,size=24m"));
        take_the_rest(root);
        let (_store, topic) = open_buffered(&root.join("store"));
        let queue = topic.queue(0).unwrap();
        assert_eq!(queue.stats().unwrap().segments.len(), 1);
        queue.trim(5400).unwrap();
        std::fs::write(root.join("more"), vec![1; 20 << 20]).unwrap();
        assert_holds(&topic, 5400..6000);
    });
}

fn open_buffered(path: &Path) -> (Store, Topic) {
    let store = Store::options().config(|config| config.compaction_threads(0)).open(path).unwrap();
    let topic =
        store.topic("t").or_else(|_| store.create_topic("t", config("durability=buffered")));
    (store, topic.unwrap())
}

fn copy(how: &str, from: &Path, to: &Path) {
    assert!(succeeds(&["cp", "-r", how, from.to_str().unwrap(), to.to_str().unwrap()]));
}

#[test]
fn a_store_that_shares_its_blocks_with_a_copy_meets_a_full_xfs_as_an_error() {
    in_a_mount(xfs, |root| {
        // It takes most of the room without writing it.
        assert!(succeeds(&["fallocate", "-l200M", root.join("most").to_str().unwrap()]));
        let (_store, topic) = open_buffered(&root.join("store"));
        topic.put("0", value(0)).unwrap();
        copy("--reflink=always", &root.join("store"), &root.join("copy"));
        take_the_rest(root);
        let refusal = (1..).find_map(|number| topic.put("0", value(number)).err()).unwrap();
        assert_eq!(refusal.kind(), ErrorKind::DiskFull, "{refusal}");
        std::fs::remove_file(root.join("most")).unwrap();
        topic.put("0", "again").unwrap();
        assert_eq!(topic.get("0").unwrap().unwrap().value(), Some(&b"again"[..]));
    });
}

fn a_sparse_copy_survives_being_full(root: &Path) {
    let zeros = vec![0; 40 << 10];
    let (store, topic) = open_buffered(&root.join("store"));
    topic.put("zeros", &zeros).unwrap();
    store.close().unwrap();
    copy("--sparse=always", &root.join("store"), &root.join("copy"));
    let (_store, topic) = open_buffered(&root.join("copy"));
    take_the_rest(root);
    assert_eq!(topic.get("zeros").unwrap().unwrap().value(), Some(&zeros[..]));
    let refusal = (0..).find_map(|number| topic.put("0", value(number)).err()).unwrap();
    assert_eq!(refusal.kind(), ErrorKind::DiskFull, "{refusal}");
}

#[test]
fn a_sparse_copy_on_a_full_tmpfs_is_read_and_refuses_writes() {
    in_a_mount(tmpfs, a_sparse_copy_survives_being_full);
}

#[test]
fn a_sparse_copy_on_a_full_ext4_is_read_and_refuses_writes() {
    in_a_mount(ext4, a_sparse_copy_survives_being_full);
}
