//! Damage is an error that says where, and never a gap. Indexes are only hints.

use std::path::{Path, PathBuf};

use lastword::sim::SimDisk;
use lastword::{ErrorKind, NewMessage, ReadOptions, SegmentStats};

use crate::support::rig::{
    Rig, SECOND, Table, config, fill, offsets, refused, stats, table, write,
};
use crate::support::{files_ending, tamper};

/// A closed store whose second segment holds offsets 20 to 39, in two batches, and replaces the
/// values of the first.
fn closed_store() -> (Rig, Vec<SegmentStats>) {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("segment.bytes=1600");
    (0..2).for_each(|round| _ = fill(&topic, 0..20, round));
    fill(&topic, 20..50, 1);
    write(&rig.store.create_topic("other", config("")).unwrap(), "a=1");
    let segments = stats(&queue).segments;
    assert_eq!(segments[1].offsets, 20..40);
    rig.store.close().unwrap();
    (rig, segments)
}

fn segment_files(disk: &SimDisk) -> Vec<(PathBuf, Vec<u8>)> {
    files_ending(disk, ".seg")
        .into_iter()
        .map(|file| (file.clone(), disk.read(file).unwrap()))
        .collect()
}

/// Harms the second segment, and checks all that meets the harm at offset 35.
fn check_damage_is_named(harm: impl FnOnce(&SimDisk, &[SegmentStats])) {
    let (mut rig, segments) = closed_store();
    harm(&rig.disk, &segments);
    let (before, topic) = (segment_files(&rig.disk), rig.open());
    let (queue, name) = (topic.queue(0).unwrap(), segments[1].file.to_string_lossy());

    let mut offset = 0;
    let error = loop {
        match queue.read(offset, ReadOptions::default()) {
            Ok(read) => {
                assert!(!read.is_caught_up() && read.next_offset() == offset + read.len() as u64);
                offset = read.next_offset();
            }
            failed => break refused(failed, ErrorKind::Damaged, &name),
        }
    };
    let range = error.damage().unwrap().offsets.clone().unwrap();
    assert!(range.start >= 20 && range.contains(&35) && range.end <= 40, "{error}");
    assert!(topic.counters().unwrap()[0].failing);
    refused(topic.get("key-00015"), ErrorKind::Damaged, &name);
    refused(topic.compact(), ErrorKind::Damaged, &name);
    assert!(before.iter().all(|(file, bytes)| rig.disk.read(file).unwrap().starts_with(bytes)));
    assert_eq!(queue.read(40, ReadOptions::default()).unwrap().len(), 30);
    write(&rig.store.topic("other").unwrap(), "b=2");
}

/// Flips a bit in the value at offset 35.
fn flip_a_bit(disk: &SimDisk, segments: &[SegmentStats]) {
    tamper(disk, &segments[1].file, |bytes| {
        let at = bytes.windows(13).position(|text| text == b"round-1-00015").unwrap();
        bytes[at] ^= 1;
    });
}

#[test]
fn a_flipped_bit_in_a_sealed_segment_is_an_error_that_names_the_range() {
    check_damage_is_named(flip_a_bit);
}

#[test]
fn damage_that_a_lookup_meets_shows_in_its_queues_health_until_the_segment_is_gone() {
    let (mut rig, segments) = closed_store();
    flip_a_bit(&rig.disk, &segments);
    let (topic, name) = (rig.open(), segments[1].file.to_string_lossy());
    let queue = topic.queue(0).unwrap();
    refused(topic.get("key-00015"), ErrorKind::Damaged, &name);
    assert!(topic.counters().unwrap()[0].failing);
    refused(stats(&queue).trouble.map_or(Ok(()), Err), ErrorKind::Damaged, &name);
    assert!(!rig.store.topic("other").unwrap().counters().unwrap()[0].failing);

    queue.trim(40).unwrap();
    assert!(!topic.counters().unwrap()[0].failing);
}

#[test]
fn a_segment_cut_at_a_batch_boundary_is_an_error_that_names_the_range() {
    // The last segment holds one batch of the same size.
    check_damage_is_named(|disk, segments| {
        tamper(disk, &segments[1].file, |bytes| bytes.truncate(segments[3].bytes as usize));
    });
}

#[test]
fn a_missing_or_swapped_segment_is_an_error_that_names_the_range() {
    check_damage_is_named(|disk, segments| disk.remove(&segments[1].file).unwrap());
    check_damage_is_named(|disk, segments| {
        disk.write(&segments[1].file, &disk.read(&segments[0].file).unwrap()).unwrap();
    });
}

#[test]
fn after_a_clean_close_no_flipped_bit_of_the_last_segment_passes_for_a_torn_tail() {
    let (rig, segments) = closed_store();
    let last = &segments[3];
    for at in (0..last.bytes as usize).step_by(13) {
        let disk = rig.disk.fork(0);
        tamper(&disk, &last.file, |bytes| bytes[at] ^= 0x10);
        let topic = rig.options.clone().disk(&disk).open("store").unwrap().topic("t").unwrap();
        refused(
            topic.queue(0).unwrap().read(60, ReadOptions::default()),
            ErrorKind::Damaged,
            ".seg",
        );
    }
}

#[test]
fn a_damaged_emptied_or_removed_manifest_is_an_error_and_every_segment_stays() {
    let harms: [fn(&SimDisk, &Path); 3] = [
        |disk, file| tamper(disk, file, |bytes| bytes[20] ^= 1),
        |disk, file| disk.write(file, b"").unwrap(),
        |disk, file| disk.remove(file).unwrap(),
    ];
    let (rig, segments) = closed_store();
    let queue = segments[0].file.parent().unwrap();
    for file in [queue.join("manifest"), queue.with_file_name("topic"), "store/store".into()] {
        for harm in harms {
            let disk = rig.disk.fork(0);
            harm(&disk, &file);
            let store = rig.options.clone().disk(&disk).open("store");
            let written = store.and_then(|store| {
                _ = store.maintain();
                store.topic("t")?.put("a", "1")
            });
            refused(written, ErrorKind::Damaged, &file.to_string_lossy());
            assert!(segment_files(&disk) == segment_files(&rig.disk));
        }
    }
}

#[test]
fn a_manifest_that_has_lost_an_edit_is_an_error_and_every_segment_stays() {
    let (mut rig, segments) = closed_store();
    let manifest = segments[0].file.with_file_name("manifest");
    let stale = rig.disk.read(&manifest).unwrap();
    let topic = rig.open();
    fill(&topic, 0..5, 2);
    topic.compact().unwrap();
    rig.store.close().unwrap();
    rig.disk.write(&manifest, &stale).unwrap();

    let before = segment_files(&rig.disk);
    refused(rig.open().get("key-00000"), ErrorKind::Damaged, "");
    assert!(segment_files(&rig.disk) == before);
}

/// A closed store with several offset indexes, and several runs of the key index.
fn indexed_store() -> (Rig, Table) {
    let (rig, mut expected) = (Rig::new(), Table::new());
    for name in ["t", "u"] {
        let topic = rig
            .store
            .create_topic(name, config("segment.bytes=300KiB min.cleanable.dirty.ratio=1"))
            .unwrap();
        for number in 0..80 {
            let (key, value) = (format!("key-{}", number % 50), format!("{name}{number:8000}"));
            topic.append(NewMessage::new(&key, &value).timestamp(number)).unwrap();
            expected.insert(key, value);
        }
        rig.pass(SECOND);
    }
    rig.store.close().unwrap();
    (rig, expected)
}

#[test]
fn reads_do_not_depend_on_an_index_that_is_longer_shorter_zeroed_missing_or_anothers() {
    let (rig, expected) = indexed_store();
    for ending in [".idx", ".keys"] {
        let (ours, others): (Vec<_>, Vec<_>) = files_ending(&rig.disk, ending)
            .into_iter()
            .partition(|file| file.to_string_lossy().contains("/u."));
        let (own, other) = (rig.disk.read(&ours[0]).unwrap(), rig.disk.read(&others[0]).unwrap());
        let (half, neighbour) = (own.len() / 2, rig.disk.read(&ours[ours.len() - 1]).unwrap());
        let zeroed_from = |at: usize| [&own[..at], &vec![0; own.len() - at]].concat();
        let harmed = [
            own.repeat(2),
            own[..half].to_vec(),
            zeroed_from(0),
            zeroed_from(half),
            other,
            neighbour,
        ];
        for bytes in harmed.iter().map(Some).chain([None]) {
            let disk = rig.disk.fork(0);
            bytes
                .map_or_else(|| disk.remove(&ours[0]), |bytes| disk.write(&ours[0], bytes))
                .unwrap();
            let topic = rig.options.clone().disk(&disk).open("store").unwrap().topic("u").unwrap();
            let queue = topic.queue(0).unwrap();
            for offset in (0..80).step_by(9) {
                let read = queue.read(offset, ReadOptions::default().max_messages(1)).unwrap();
                assert_eq!(read.get(0).unwrap().timestamp(), offset as i64);
                assert_eq!(queue.offset_for_time(offset as i64).unwrap(), Some(offset));
            }
            assert!(table(&topic) == expected);
            topic.compact().unwrap();
            assert_eq!(offsets(&queue), (30..80).collect::<Vec<_>>());
        }
    }
}

/// Reverses each bucket of a run of the key index, and makes its checksum right again.
fn unsort(run: &mut [u8]) {
    let number = |run: &[u8], at: usize| u32::from_le_bytes(run[at..at + 4].try_into().unwrap());
    let sum = |entries: &[u8]| xxhash_rust::xxh3::xxh3_64(entries) as u32;
    let buckets = number(run, 64) as usize;
    let first = (128 + buckets * 8 + 4).next_multiple_of(64);
    assert_eq!(first + number(run, 72) as usize * 16, run.len(), "the layout has changed");
    for place in (128..).step_by(8).take(buckets) {
        let [from, to] = [place, place + 8].map(|at| first + number(run, at) as usize * 16);
        let seed = number(run, place + 4) ^ sum(&run[from..to]);
        run[from..to].as_chunks_mut::<16>().0.reverse();
        let resealed = seed ^ sum(&run[from..to]);
        run[place + 4..place + 8].copy_from_slice(&resealed.to_le_bytes());
    }
}

#[test]
fn a_key_index_whose_entries_are_out_of_order_under_right_checksums_is_rebuilt() {
    let mut rig = Rig::new();
    let mut expected = fill(&rig.topic("segment.bytes=192KiB"), 0..1000, 1);
    rig.store.close().unwrap();
    let run = files_ending(&rig.disk, ".keys").remove(0);
    tamper(&rig.disk, &run, |bytes| unsort(bytes));
    assert!(rig.options.verify("store", None).unwrap().is_sound());

    let topic = rig.open();
    expected.extend(fill(&topic, 500..1500, 2));
    assert!(table(&topic) == expected);
    (0..2).for_each(|_| _ = rig.pass(SECOND));
    let queue = stats(&topic.queue(0).unwrap());
    assert!(queue.trouble.is_none() && queue.index_bytes > 1500 * 16, "{queue:?}");
    assert!(rig.disk.read(&run).is_err() && table(&topic) == expected);
}
