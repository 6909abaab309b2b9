//! One sync for many queues, and every promise with it.

use std::path::PathBuf;

use lastword::sim::{Effect, Fault, Keep, OperationKind as Kind};
use lastword::{
    ErrorKind, GroupOffset, NewMessage, OpenMode, Outcome, Reads, RepairMode, Store, Topic,
};

use crate::support::rig::*;
use crate::support::{files_ending, files_holding, tamper};

fn journal_files(rig: &Rig) -> Vec<PathBuf> {
    files_ending(&rig.disk, ".journal")
}

fn syncs(rig: &Rig, work: impl FnOnce()) -> u64 {
    let before = rig.disk.counts().syncs;
    work();
    rig.disk.counts().syncs - before
}

fn put_all(topic: &Topic, keys: u32, value: &str) {
    let keys: Vec<_> = (0..keys).map(|key| key.to_string()).collect();
    topic.append_batch(&Vec::from_iter(keys.iter().map(|it| NewMessage::new(it, value)))).unwrap();
}

/// A store after a power cut, of whose three writes only the journal has anything.
fn only_in_the_journal() -> (Rig, Table) {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    ["a=first", "b=second", "a=third"].iter().for_each(|batch| write(&topic, batch));
    rig.disk.cut_power(Keep::Nothing);
    assert_eq!(files_holding(&rig.disk, b"third"), journal_files(&rig));
    (rig, pairs("a=third b=second"))
}

#[test]
fn a_batch_costs_one_sync_however_many_queues_it_touches() {
    for reads in [Reads::Mapped, Reads::Plain] {
        let mut rig = Rig::with(|options| options.reads(reads).max_open_files(8));
        let topic = rig.topic("queues=200");
        put_all(&topic, 2, "first");
        assert_eq!(syncs(&rig, || put_all(&topic, 1000, "second")), 1);
        let found = table(&rig.cut_power());
        assert!(found.len() == 1000 && found.values().all(|value| value == "second"));
    }
}

#[test]
fn topics_and_groups_share_a_sync() {
    let mut rig = Rig::new();
    let (topic, other) = (rig.topic(""), rig.store.create_topic("u", config("")).unwrap());
    let group = rig.store.group("team").unwrap();
    group.commit(&[GroupOffset::new("t", 0, 0)]).unwrap();
    let submit = |topic: &Topic| {
        topic.queue(0).unwrap().submit(&[NewMessage::new("a", "1")], Default::default()).unwrap()
    };
    let pending = [submit(&topic), submit(&other)];
    let all = || {
        group.commit(&[GroupOffset::new("u", 0, 0)]).unwrap();
        pending.iter().for_each(|pending| pending.wait().unwrap());
    };
    assert_eq!(syncs(&rig, all), 1);
    assert_eq!(table(&rig.cut_power()), pairs("a=1"));
    assert_eq!(table(&rig.store.topic("u").unwrap()), pairs("a=1"));
}

#[test]
fn a_large_append_is_written_once() {
    let rig = Rig::new();
    rig.topic("").put("a", "large.".repeat(50_000)).unwrap();
    assert_eq!(files_holding(&rig.disk, b"large.large."), files_ending(&rig.disk, ".seg"));
}

#[test]
fn its_files_are_used_again_and_stay_few_with_or_without_maintenance() {
    for maintains in [true, false] {
        let mut rig = Rig::with(|options| options.small_tuning());
        let topic = rig.topic("queues=2");
        for round in 0..200 {
            put_all(&topic, 8, &format!("{round:.<50}"));
            maintains.then(|| rig.store.maintain().unwrap());
            assert!(journal_files(&rig).len() <= 2);
        }
        let is_early = |file: &PathBuf| file.file_name().unwrap().len() == "9.journal".len();
        assert!(!maintains || journal_files(&rig).iter().all(is_early));
        assert_eq!(value(&rig.cut_power(), "7"), Some(format!("{:.<50}", 199)));
        rig.store.close().unwrap();
        assert_eq!(journal_files(&rig), [""; 0].map(PathBuf::from));
    }
}

#[test]
fn a_failed_sync_of_it_fails_the_queues_that_waited_and_no_other() {
    let mut rig = Rig::new();
    let topic = rig.topic("queues=2 routing=manual");
    let [failing, other] = [0, 1].map(|number| topic.queue(number).unwrap());
    failing.append(NewMessage::new("a", "1")).unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync).path(".journal"));
    let error =
        refused(failing.append(NewMessage::new("b", "1")), ErrorKind::QueueFailed, "journal");
    assert_eq!(error.outcome(), Outcome::Unknown);
    refused(failing.append(NewMessage::new("b", "1")), ErrorKind::QueueFailed, "reopened");
    other.append(NewMessage::new("c", "1")).unwrap();
    rig.disk.evict_cache();
    failing.reopen().unwrap();
    failing.append(NewMessage::new("b", "2")).unwrap();
    assert_eq!(table(&rig.cut_power()), pairs("a=1 b=2 c=1"));
}

#[test]
fn it_heals_a_segment_whose_sync_failed_and_keeps_no_other_queues_values_for_that() {
    for restarts in [false, true] {
        let mut rig = Rig::new();
        let (topic, queue) = rig.queue("");
        let other = rig.store.create_topic("u", config("")).unwrap();
        write(&topic, "a=acknowledged");
        write(&other, "b=secret");
        rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync).path("topics/t."));
        rig.clock.advance(MINUTE);
        _ = rig.store.maintain();
        refused(topic.put("b", "1"), ErrorKind::QueueFailed, "sync");
        assert_eq!(files_holding(&rig.disk, b"secret").len(), 1);
        rig.disk.evict_cache();
        assert_eq!(files_holding(&rig.disk, b"acknowledged"), journal_files(&rig));

        let topic =
            if restarts { rig.cut_power() } else { queue.reopen().map(|()| topic).unwrap() };
        assert_eq!(table(&topic), pairs("a=acknowledged"));
        rig.pass(MINUTE);
        assert!(journal_files(&rig).is_empty());
        assert_eq!(table(&rig.cut_power()), pairs("a=acknowledged"));
    }
}

#[test]
fn a_write_error_that_the_system_may_have_forgotten_is_found_by_reading_again() {
    let mut rig = Rig::with(|options| options.reads(Reads::Plain));
    let topic = rig.topic("");
    write(&topic, "a=acknowledged");
    tamper(&rig.disk, &files_ending(&rig.disk, ".seg")[0], |bytes| bytes[100..].fill(0));
    rig.pass(MINUTE);
    assert_eq!(table(&rig.cut_power()), pairs("a=acknowledged"));
}

#[test]
fn values_leave_it_with_their_topic_a_compaction_or_their_deadline() {
    let erased = |settings, erase: &dyn Fn(&Rig, &Topic)| {
        let rig = Rig::new();
        let topic = rig.topic(settings);
        write(&topic, "a=secret a=public");
        assert_eq!(files_holding(&rig.disk, b"secret").len(), 2);
        erase(&rig, &topic);
        files_holding(&rig.disk, b"secret").is_empty()
    };
    assert!(erased("", &|rig, _| rig.store.delete_topic("t").unwrap()));
    assert!(erased("", &|_, topic| _ = topic.compact().unwrap()));
    assert!(erased("", &|rig, _| _ = rig.pass(MINUTE)));
    let ten_seconds = |rig: &Rig, _: &Topic| (0..10).for_each(|_| _ = rig.pass(SECOND));
    assert!(!erased("", &ten_seconds));
    assert!(erased("max.compaction.lag.ms=10s", &ten_seconds));
    assert!(erased("", &|rig, topic| {
        topic.alter(|config| config.set("max.compaction.lag.ms", "10s")).unwrap();
        ten_seconds(rig, topic);
    }));
}

#[test]
fn values_that_have_waited_long_for_their_sync_keep_their_deadline() {
    let rig = Rig::new();
    let topic = rig.topic("durability=interval max.compaction.lag.ms=1m");
    topic.put("key", "secret").unwrap();
    topic.put("key", "public").unwrap();
    rig.pass(MINUTE);
    assert!(files_holding(&rig.disk, b"secret").is_empty());
}

#[test]
fn an_erasure_that_has_failed_is_tried_again_by_the_next_maintenance() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=secret a=public");
    rig.disk.inject(Fault::new(Effect::Fail).path("journal.tmp"));
    topic.compact().unwrap();
    assert_eq!(files_holding(&rig.disk, b"secret").len(), 1);
    rig.store.maintain().unwrap();
    assert!(files_holding(&rig.disk, b"secret").is_empty());
}

#[test]
fn a_reader_a_check_and_a_backup_all_see_what_only_it_has() {
    let (rig, expected) = only_in_the_journal();
    let found = rig.options.verify("store", None).unwrap();
    assert!(found.is_sound() && found.messages == 3, "{found:?}");
    assert!(rig.options.repair("store", None, RepairMode::Apply).unwrap().queues.is_empty());
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    assert_eq!(table(&reader.topic("t").unwrap()), expected);
    reader.backup("backup").unwrap();
    assert_eq!(table(&rig.options.open("backup").unwrap().topic("t").unwrap()), expected);

    let writer = rig.options.open("store").unwrap().topic("t").unwrap();
    write(&writer, "c=fourth");
    reader.topic("t").unwrap().refresh().unwrap();
    assert_eq!(table(&reader.topic("t").unwrap()), pairs("a=third b=second c=fourth"));
}

/// The store's table, or the damage for which it has none.
fn open_table(options: &lastword::OpenOptions) -> lastword::Result<Table> {
    let store: Store = options.open("store")?;
    let scan = store.topic("t")?.snapshot()?.scan();
    scan.map(|message| message.map(|message| pair(&message))).collect()
}

#[test]
fn a_flipped_bit_before_its_last_frame_is_damage_that_a_repair_reports() {
    let (rig, expected) = only_in_the_journal();
    let file = journal_files(&rig).remove(0);
    let end_of = |value: &[u8]| {
        rig.disk.read(&file).unwrap().windows(value.len()).position(|it| it == value).unwrap()
    };
    let mut damaged = 0;
    for at in 0..end_of(b"second") {
        let disk = rig.disk.fork(0);
        let options = rig.options.clone().disk(&disk);
        tamper(&disk, &file, |bytes| bytes[at] ^= 16);
        if options.verify("store", None).unwrap().is_sound() {
            assert_eq!(open_table(&options).unwrap(), expected, "padding at byte {at}");
            continue;
        }
        damaged += 1;
        refused(open_table(&options), ErrorKind::Damaged, "repair");
        let report = options.repair("store", None, RepairMode::Apply).unwrap();
        assert!(report.queues.iter().any(|queue| !queue.lost.is_empty()), "byte {at}: {report:?}");
        assert!(open_table(&options).unwrap().values().all(|it| it != "first"), "byte {at}");
    }
    assert!(damaged > end_of(b"second") - 8);
}

#[test]
fn a_missing_file_of_it_is_damage_and_costs_nothing_if_the_segments_are_whole() {
    for name in ["journal", "0.journal"] {
        let mut rig = Rig::new();
        write(&rig.topic(""), "a=1");
        rig.disk.kill();
        rig.disk.remove(format!("store/{name}")).unwrap();
        refused(rig.options.open("store"), ErrorKind::Damaged, name);
        refused(
            rig.options.repair("store", Some("t"), RepairMode::Apply),
            ErrorKind::Damaged,
            "all topics",
        );
        rig.options.repair("store", None, RepairMode::Apply).unwrap();
        assert_eq!(table(&rig.cut_power()), pairs("a=1"));
    }
}

#[test]
fn it_gives_its_space_to_the_queues_on_a_full_disk() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    let mut expected = fill(&topic, 0..10_000, 0);
    rig.disk.set_capacity(Some(rig.disk.used_bytes()));
    rig.pass(SECOND);
    rig.pass(SECOND);
    assert!(journal_files(&rig).is_empty());
    expected.extend(fill(&topic, 0..10, 1));
    assert!(table(&rig.cut_power()) == expected);
}

#[test]
fn a_disk_too_full_for_the_recovery_still_shows_what_it_has() {
    let (mut rig, expected) = only_in_the_journal();
    rig.disk.inject(Fault::new(Effect::Full).on(Kind::Create).path("topics").always());
    assert_eq!(table(&rig.open()), expected);
    rig.store.close().unwrap();
    rig.disk.heal();
    assert_eq!(table(&rig.cut_power()), expected);
}

/// A store whose topic "t" has failed, and has its one value only in the journal.
fn with_a_failed_queue(rig: &Rig) -> (Topic, Topic) {
    let (topic, other) = (rig.topic(""), rig.store.create_topic("u", config("")).unwrap());
    write(&topic, "a=acknowledged");
    write(&other, "b=secret");
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync).path("topics/t."));
    topic.put("large", [1; 300_000]).unwrap_err();
    rig.disk.evict_cache();
    (topic, other)
}

#[test]
fn a_file_that_a_reopen_is_reading_is_not_used_again() {
    let rig = Rig::new();
    let (topic, other) = with_a_failed_queue(&rig);
    rig.disk.inject(Fault::new(Effect::Hang).on(Kind::List).path("topics/t."));
    std::thread::scope(|scope| {
        let reopening = scope.spawn(|| topic.queue(0).unwrap().reopen());
        rig.disk.wait_until_hanging();
        rig.store.maintain().unwrap();
        (0..50).for_each(|_| write(&other, "b=over-the-old-frames"));
        rig.disk.release();
        reopening.join().unwrap().unwrap();
    });
    assert_eq!(table(&topic), pairs("a=acknowledged"));
}

#[test]
fn a_manifest_of_it_that_cannot_be_replaced_leaves_no_pile_of_copies() {
    let mut rig = Rig::new();
    with_a_failed_queue(&rig);
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Rename).path("store/journal").always());
    for _ in 0..20 {
        rig.clock.advance(MINUTE);
        rig.store.maintain().unwrap_err();
    }
    assert_eq!(journal_files(&rig).len(), 2);
    rig.disk.heal();
    rig.pass(MINUTE);
    assert_eq!((journal_files(&rig).len(), files_holding(&rig.disk, b"secret").len()), (1, 1));
    assert_eq!(table(&rig.cut_power()), pairs("a=acknowledged"));
}

#[test]
fn a_failed_queue_keeps_no_other_queues_values_in_it_on_a_disk_that_is_nearly_full() {
    let rig = Rig::new();
    with_a_failed_queue(&rig);
    rig.disk.set_capacity(Some(rig.disk.used_bytes() + (16 << 10)));
    (0..2).for_each(|_| _ = rig.pass(MINUTE));
    assert_eq!(files_holding(&rig.disk, b"secret").len(), 1);
}

#[test]
fn a_topic_that_will_not_open_keeps_its_own_values_in_it_and_no_deleted_topics() {
    let (mut rig, expected) = only_in_the_journal();
    let manifest = files_ending(&rig.disk, "/topic").remove(0);
    let whole = rig.disk.read(&manifest).unwrap();
    rig.disk.write(&manifest, b"damaged").unwrap();
    let store = rig.options.open("store").unwrap();
    write(&store.create_topic("u", config("")).unwrap(), "a=secret");
    store.delete_topic("u").unwrap();
    assert!(files_holding(&rig.disk, b"secret").is_empty());
    store.close().unwrap();
    rig.disk.write(&manifest, &whole).unwrap();
    assert_eq!(table(&rig.open()), expected);
}

#[test]
fn the_values_of_a_topic_that_will_not_open_leave_it_with_that_topic() {
    let (rig, _) = only_in_the_journal();
    rig.disk.write(files_ending(&rig.disk, "/topic").remove(0), b"damaged").unwrap();
    let store = rig.options.open("store").unwrap();
    store.delete_topic("t").unwrap();
    assert!(files_holding(&rig.disk, b"third").is_empty());
}
