//! A queue's manifest takes edits at its end.

use std::path::PathBuf;

use lastword::sim::Keep;
use lastword::{ErrorKind, Queue};

use crate::support::rig::*;
use crate::support::{files_ending, tamper};

fn manifest(rig: &Rig) -> PathBuf {
    files_ending(&rig.disk, "manifest").remove(0)
}

/// A store whose last three commits, which are trims, are edits. Returns where each begins.
fn with_edits() -> (Rig, Queue, Vec<usize>) {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    fill(&topic, 0..10, 0);
    queue.trim(1).unwrap();
    let trim = |offset| {
        let len = rig.disk.read(manifest(&rig)).unwrap().len();
        queue.trim(offset).map(|()| len).unwrap()
    };
    let starts = (2..5).map(trim).collect();
    (rig, queue, starts)
}

#[test]
fn a_commit_costs_the_same_however_many_segments_there_are() {
    let mut rig = Rig::new();
    let topic = rig.topic("segment.bytes=1KiB");
    let written = |keys: std::ops::Range<u32>| {
        let before = rig.disk.counts().bytes_written;
        fill(&topic, keys, 0);
        rig.disk.counts().bytes_written - before
    };
    let (first, _, last) = (written(0..2000), written(2000..8000), written(8000..10_000));
    assert!(last < first + first / 4, "{last} bytes against {first}");
    assert_eq!(stats(&rig.cut_power().queue(0).unwrap()).messages, 10_000);
}

#[test]
fn a_torn_last_edit_never_happened_and_is_not_written_after() {
    let (template, _, starts) = with_edits();
    template.disk.cut_power(Keep::Everything);
    let (path, marks) = (manifest(&template), files_ending(&template.disk, "marks").remove(0));
    for len in starts[2]..template.disk.read(&path).unwrap().len() {
        let disk = template.disk.fork(0);
        tamper(&disk, &path, |bytes| bytes.truncate(len));
        disk.remove(&marks).unwrap();
        let open = || template.options.clone().disk(&disk).open("store").unwrap().topic("t");
        let queue = open().unwrap().queue(0).unwrap();
        assert_eq!(queue.offsets().unwrap().start, 3);
        queue.trim(6).unwrap();
        disk.kill();
        assert_eq!(open().unwrap().queue(0).unwrap().offsets().unwrap().start, 6);
    }
}

#[test]
fn a_flipped_bit_in_an_edit_that_was_synced_is_damage() {
    let (rig, _, starts) = with_edits();
    rig.disk.kill();
    let (path, marks) = (manifest(&rig), files_ending(&rig.disk, "marks").remove(0));
    for at in starts[0]..rig.disk.read(&path).unwrap().len() {
        let disk = rig.disk.fork(0);
        tamper(&disk, &path, |bytes| bytes[at] ^= 1);
        // Only the last edit needs the sync hint to show that it was whole.
        if at < starts[2] {
            disk.remove(&marks).unwrap();
        }
        let topic = rig.options.clone().disk(&disk).open("store").unwrap().topic("t").unwrap();
        refused(topic.get("a"), ErrorKind::Damaged, "manifest");
    }
}

#[test]
fn a_clean_close_leaves_no_edit() {
    let (mut rig, _, starts) = with_edits();
    let queue = rig.reopen().queue(0).unwrap();
    (5..8).for_each(|offset| queue.trim(offset).unwrap());
    assert!(rig.disk.read(manifest(&rig)).unwrap().len() > starts[1]);
    let killed = rig.disk.fork(0);
    killed.kill();
    rig.options.clone().disk(&killed).open("store").unwrap().close().unwrap();
    rig.store.close().unwrap();
    for disk in [&rig.disk, &killed] {
        assert!(disk.read(manifest(&rig)).unwrap().len() < starts[1]);
    }
}
