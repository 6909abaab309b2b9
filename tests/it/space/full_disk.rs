//! Compaction with no free space: dead segments go first, and large ones are rewritten in chunks.

use super::*;

#[test]
fn dead_segments_go_with_no_free_space_before_any_step_that_needs_some() {
    let ways: [fn(&Rig, &Topic); 3] = [
        |_, topic| _ = topic.compact().unwrap(),
        |rig, _| _ = rig.pass(SECOND),
        |_, topic| put(topic, [0], 1).unwrap(),
    ];
    for recover in ways {
        let mut rig = Rig::new();
        let topic = rig.topic("segment.bytes=1MiB");
        let is_updated = |key| key % PER_MIB == 0 || (2 * PER_MIB..5 * PER_MIB).contains(&key);
        load(&topic, 0..6 * PER_MIB, 0);
        load(&topic, (0..6 * PER_MIB).filter(|key| is_updated(*key)), 1);
        rig.store.close().unwrap();
        let used = take_the_rest(&rig.disk);
        let topic = rig.open();
        let ((), operations) = rig.disk.record(|| recover(&rig, &topic));
        let on_segments =
            operations.iter().filter(|it| it.path().extension() == Some("seg".as_ref()));
        let first = on_segments.map(|it| it.kind()).find(|kind| kind.changes_disk());
        assert_eq!(first, Some(OperationKind::Remove));
        assert!(rig.disk.used_bytes() < used - 3 * MIB / 2);
        assert_table(&topic, 0..6 * PER_MIB, |key| is_updated(key).into());
    }
}

/// The keys of a store with one segment, in which every third was written twice.
const SPREAD: Range<u32> = 0..3 * PER_MIB / 2;

fn spread_round(key: u32) -> u32 {
    key.is_multiple_of(3).into()
}

/// Such a store on a disk that something else has filled, and the bytes that it uses.
fn with_spread_garbage(rig: &Rig) -> (Topic, u64) {
    let topic = rig.topic("");
    for first in SPREAD.step_by(30) {
        load(&topic, first..first + 30, 0);
        load(&topic, (first..first + 30).step_by(3), 1);
    }
    (topic, take_the_rest(&rig.disk))
}

#[test]
fn a_segment_that_is_larger_than_the_room_is_compacted_in_pieces() {
    let mut rig = Rig::new();
    let (topic, used) = with_spread_garbage(&rig);
    let report = topic.compact().unwrap();
    assert_eq!(report.messages_removed as usize, SPREAD.len() / 3);
    assert!(rig.disk.used_bytes() < used - 2 * MIB / 5);
    assert_table(&topic, SPREAD, spread_round);
    assert_table(&rig.cut_power(), SPREAD, spread_round);
    assert_sound(&rig);
}

#[test]
fn pieces_are_right_where_a_segment_has_more_messages_than_dedup_can_mark() {
    let least =
        |it: lastword::StoreConfig| it.compaction_threads(0).compaction_memory_bytes(64 << 10);
    let rig = Rig::with(|options| options.config(least));
    let (topic, queue) = rig.queue("");
    for thousand in 0..140u32 {
        let keys = [(); 1000].map(|()| thousand as u8);
        let batch: Vec<_> = keys.chunks(1).map(|key| NewMessage::new(key, "")).collect();
        topic.append_batch(&batch).unwrap();
    }
    take_the_rest(&rig.disk);
    topic.compact().unwrap();
    assert!(messages(&queue).iter().map(|it| it.offset()).eq((999..140_000).step_by(1000)));
}

#[test]
fn due_tombstones_leave_a_segment_that_is_larger_than_the_room() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("delete.retention.ms=1h");
    for first in SPREAD.step_by(30) {
        load(&topic, first..first + 30, 0);
        topic.delete(format!("absent-{first}")).unwrap();
    }
    take_the_rest(&rig.disk);
    rig.clock.advance(HOUR);
    assert_eq!(topic.compact().unwrap().tombstones_dropped as usize, SPREAD.len() / 30);
    assert_eq!(messages(&queue).len(), SPREAD.len());
}

#[test]
fn due_tombstones_leave_a_segment_that_fits_only_in_the_reserve() {
    let rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=0");
    load(&topic, 0..20, 0);
    topic.delete("absent").unwrap();
    rig.store.close().unwrap();
    take_the_rest(&rig.disk);
    let topic = rig.options.open("store").unwrap().topic("t").unwrap();
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 1);
    assert_table(&topic, 0..20, |_| 0);
}

#[test]
fn steps_get_smaller_where_the_system_refuses_space_that_it_reports_as_free() {
    let rig = Rig::new();
    let (topic, _) = with_spread_garbage(&rig);
    rig.disk.set_capacity(None);
    rig.disk.inject(Fault::new(Effect::Full).on(OperationKind::Write).path(".seg").times(3));
    assert_eq!(topic.compact().unwrap().messages_removed as usize, SPREAD.len() / 3);
    assert_table(&topic, SPREAD, spread_round);
}

/// One segment of 6 MiB on a full disk. Its last tenth is one append, and larger than the reserve.
fn with_one_segment(rig: &Rig, settings: &str) -> (Queue, u64) {
    let (topic, queue) = rig.queue(settings);
    load(&topic, 0..KEPT.start, 0);
    rig.clock.advance(HOUR);
    put(&topic, KEPT, 0).unwrap();
    assert_eq!(stats(&queue).segments.len(), 1);
    (queue, take_the_rest(&rig.disk))
}

const KEPT: Range<u32> = 54 * PER_MIB / 10..6 * PER_MIB;

#[track_caller]
fn assert_a_tenth_is_left(rig: &Rig, queue: &Queue) {
    assert!(rig.disk.used_bytes() < 5 * MIB / 4, "{} are in use", rig.disk.used_bytes());
    let stored = messages(queue);
    assert!(stored.iter().map(|it| it.offset() as u32).eq(KEPT));
    assert!(stored.iter().all(|it| it.value() == Some(&value(it.offset() as u32, 0))));
    assert_sound(rig);
}

#[test]
fn a_trim_on_a_full_disk_gives_back_the_front_of_its_only_segment() {
    for policy in ["compact", "delete", "compact,delete"] {
        let rig = Rig::without_journal();
        let (queue, _) = with_one_segment(&rig, &format!("cleanup.policy={policy}"));
        queue.trim(KEPT.start.into()).unwrap();
        assert_a_tenth_is_left(&rig, &queue);
    }
}

#[test]
fn retention_on_a_full_disk_gives_back_the_front_of_its_only_segment() {
    let rig = Rig::without_journal();
    let (queue, _) = with_one_segment(&rig, "cleanup.policy=delete retention.ms=30m");
    rig.pass(SECOND);
    assert_a_tenth_is_left(&rig, &queue);
}

#[test]
fn a_file_is_not_cut_under_a_message_a_snapshot_or_another_process() {
    type Holder = fn(&Rig, &Topic) -> Box<dyn FnOnce()>;
    let holders: [Holder; 3] = [
        |_, topic| {
            let message = topic.get((SPREAD.end - 1).to_be_bytes()).unwrap().unwrap();
            Box::new(move || assert_eq!(message.value(), Some(&value(SPREAD.end - 1, 0)[..])))
        },
        |_, topic| {
            let snapshot = topic.snapshot().unwrap();
            Box::new(move || assert_eq!(snapshot.scan().map(Result::unwrap).count(), SPREAD.len()))
        },
        |rig, _| {
            let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
            Box::new(move || assert_table(&reader.topic("t").unwrap(), SPREAD, spread_round))
        },
    ];
    for hold in holders {
        let rig = Rig::new();
        let (topic, used) = with_spread_garbage(&rig);
        let check_and_let_go = hold(&rig, &topic);
        refused(topic.compact(), ErrorKind::DiskFull, "keeps its space in use");
        check_and_let_go();
        topic.compact().unwrap();
        assert!(rig.disk.used_bytes() < used - 2 * MIB / 5);
        assert_sound(&rig);
    }
}

#[test]
fn a_backup_that_links_a_file_just_before_its_cut_stays_whole() {
    let mut rig = Rig::new();
    let (topic, _) = with_spread_garbage(&rig);
    // The first piece is written, and not yet committed.
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Sync).path("-1.seg"));
    std::thread::scope(|scope| {
        let compaction = scope.spawn(|| topic.compact());
        rig.disk.wait_until_hanging();
        rig.disk.set_capacity(None);
        assert_ne!(rig.store.backup("copy").unwrap().bytes_linked, 0);
        rig.disk.heal();
        compaction.join().unwrap().unwrap();
    });
    assert_table(&rig.reopen(), SPREAD, spread_round);
    let copy: Store = rig.options.open("copy").unwrap();
    assert_table(&copy.topic("t").unwrap(), SPREAD, spread_round);
}

#[test]
fn an_open_cuts_the_end_that_a_crash_left_unless_a_backup_has_it() {
    for is_backed_up in [false, true] {
        let mut rig = Rig::new();
        let (topic, _) = with_spread_garbage(&rig);
        let first = files_ending(&rig.disk, ".seg").remove(0);
        rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Sync).path("-1.seg"));
        let whole = std::thread::scope(|scope| {
            scope.spawn(|| topic.compact().unwrap_err());
            rig.disk.wait_until_hanging();
            rig.disk.set_capacity(None);
            _ = is_backed_up.then(|| rig.store.backup("copy").unwrap());
            rig.disk.inject(Fault::new(Effect::Kill).on(OperationKind::SetLen).path(".seg"));
            let whole = rig.disk.read(&first).unwrap().len();
            rig.disk.release();
            whole
        });
        assert_table(&rig.open(), SPREAD, spread_round);
        assert_eq!(rig.disk.read(&first).unwrap().len() == whole, is_backed_up);
    }
}

#[test]
fn a_fault_at_any_step_of_a_compaction_in_pieces_loses_nothing() {
    let template = Rig::new();
    with_spread_garbage(&template);
    template.store.close().unwrap();
    let used = take_the_rest(&template.disk);
    let effects = [Effect::PowerCut(Keep::Random), Effect::Kill, Effect::FailPartway];
    for (first, effect) in (0..).zip(effects) {
        // Each fault strikes all of the first piece's steps, and every fifth of the rest.
        for point in (0..16).chain((16 + first..).step_by(5)) {
            let disk = template.disk.fork(point);
            let options = template.options.clone().disk(&disk);
            let open = || options.open("store").unwrap().topic("t").unwrap();
            let topic = open();
            let changes = |it: &lastword::sim::Operation| {
                it.kind().changes_disk() && !it.path().ends_with("reserve")
            };
            disk.inject(Fault::new(effect).when(changes).after(point));
            let (_, operations) = disk.record(|| topic.compact());
            disk.heal();
            disk.kill();
            let found = options.verify("store", None).unwrap();
            assert!(found.is_sound(), "{effect:?} at {point}: {found:?}");
            let topic = open();
            topic.compact().unwrap_or_else(|error| panic!("{effect:?} at {point}: {error}"));
            assert!(disk.used_bytes() < used - 2 * MIB / 5, "{effect:?} at {point}");
            let is_latest = |it: &lastword::Message| {
                let key = u32::from_be_bytes(it.key().unwrap().try_into().unwrap());
                it.value() == Some(&value(key, spread_round(key)))
            };
            let stored = messages(&topic.queue(0).unwrap());
            assert!(stored.len() == SPREAD.len() && stored.iter().all(is_latest));
            assert_eq!(disk.violations(), [""; 0]);
            if operations.into_iter().filter(changes).count() as u64 <= point {
                assert!(point > 30, "only {point} operations were struck");
                break;
            }
        }
    }
}

#[test]
fn a_repair_rebuilds_the_manifest_of_a_segment_that_was_cut() {
    let mut rig = Rig::new();
    let (topic, _) = with_spread_garbage(&rig);
    rig.disk.inject(Fault::new(Effect::Kill).on(OperationKind::Create).path("-3.seg"));
    topic.compact().unwrap_err();
    rig.disk.set_capacity(None);
    rig.disk.remove(&files_ending(&rig.disk, "/manifest")[0]).unwrap();
    let report = rig.options.repair("store", Some("t"), RepairMode::Apply).unwrap();
    assert!(report.queues.iter().all(|queue| queue.lost.is_empty()), "{report:?}");
    assert_table(&rig.open(), SPREAD, spread_round);
    assert_sound(&rig);
}
