//! Syncs that matter only when one fault follows another, or when names reach the disk out of order.

use lastword::sim::{Effect, Fault, Keep, OperationKind as Kind, SimDisk};
use lastword::{OpenMode, OpenOptions, RepairMode};

use crate::support::files_ending;
use crate::support::rig::{Rig, SECOND, fill, table};

/// How many random power cuts are tried at one step.
const CUTS: u64 = 24;

fn on(rig: &Rig, disk: &SimDisk) -> OpenOptions {
    rig.options.clone().disk(disk)
}

/// Cuts the power in many ways before each directory sync of `work`, and shows `check` each result.
fn cut_before_each_dir_sync(disk: &SimDisk, work: impl Fn(&SimDisk), check: impl Fn(&SimDisk)) {
    for point in 0.. {
        let stopped = disk.fork(0);
        stopped.inject(Fault::new(Effect::Kill).on(Kind::SyncDir).after(point));
        work(&stopped);
        if stopped.counts().kills == 0 {
            return assert!(point > 0);
        }
        for cut in (0..CUTS).map(|seed| stopped.fork(seed)) {
            cut.cut_power(Keep::Random);
            check(&cut);
        }
    }
}

#[test]
fn store_settings_that_show_after_a_kill_outlast_a_power_cut() {
    let mut rig = Rig::new();
    rig.topic("");
    rig.disk.inject(Fault::new(Effect::Kill).on(Kind::SyncDir));
    rig.store.alter(|config| config.set("group.auto.create", "true")).unwrap_err();
    rig.open();
    assert!(rig.store.config().group_auto_create);
    rig.cut_power();
    assert!(rig.store.config().group_auto_create);
}

#[test]
fn a_dropped_queues_files_go_only_once_the_drop_is_durable() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2 routing=manual");
    topic.queue(1).unwrap().append(lastword::NewMessage::new("a", "1")).unwrap();
    rig.disk.inject(Fault::new(Effect::Kill).on(Kind::SyncDir));
    topic.drop_queue(1).unwrap_err();
    let is_whole_or_gone = |disk: &SimDisk| {
        let topic = on(&rig, disk).open("store").unwrap().topic("t").unwrap();
        assert_eq!(table(&topic).len() + 1, topic.queues().unwrap().len());
    };
    cut_before_each_dir_sync(&rig.disk, |disk| _ = on(&rig, disk).open("store"), is_whole_or_gone);
}

#[test]
fn a_file_of_the_journal_is_listed_only_once_its_name_is_durable() {
    let rig = Rig::new();
    rig.topic("");
    rig.store.close().unwrap();
    let put = |disk: &SimDisk| {
        _ = on(&rig, disk).open("store").and_then(|it| it.topic("t")?.put("a", "1"))
    };
    cut_before_each_dir_sync(&rig.disk, put, |disk| _ = on(&rig, disk).open("store").unwrap());
}

#[test]
fn an_edit_that_shows_after_its_sync_failed_outlasts_a_power_cut() {
    let mut rig = Rig::new();
    fill(&rig.topic(""), 0..3, 1);
    let queue = rig.reopen().queue(0).unwrap();
    queue.trim(1).unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync).path("manifest"));
    queue.trim(2).unwrap_err();
    queue.reopen().unwrap();
    assert_eq!((table(queue.topic()).len(), table(&rig.cut_power()).len()), (1, 1));
}

#[test]
fn a_large_run_that_has_replaced_others_outlasts_a_power_cut() {
    // Runs are merged as they come, and a compaction has them rebuilt.
    for compacts in [false, true] {
        let rig = Rig::with(|options| options.small_tuning());
        let topic = rig.topic("");
        for keys in [0..40, 30..80] {
            fill(&topic, keys, 1);
            rig.pass(SECOND);
        }
        compacts.then(|| topic.compact().unwrap());
        let [run] = &files_ending(&rig.disk, ".keys")[..] else { panic!() };
        let before = rig.disk.read(run).unwrap();
        // The sync of a new segment makes all names in its directory durable.
        topic.alter(|config| config.set("segment.bytes", "1KiB")).unwrap();
        topic.put("a", [1; 3000]).unwrap();
        rig.disk.cut_power(Keep::Nothing);
        assert!(rig.disk.read(run).unwrap() == before);
    }
}

#[test]
fn a_retired_file_of_the_journal_goes_only_once_its_retirement_is_durable() {
    let rig = Rig::new();
    let expected = fill(&rig.topic(""), 0..3, 1);
    let is_of_store = |it: &lastword::sim::Operation| it.path().ends_with("store");
    rig.disk.inject(Fault::new(Effect::Kill).on(Kind::SyncDir).when(is_of_store));
    rig.store.close().unwrap_err();
    let is_whole = |disk: &SimDisk| {
        assert_eq!(table(&on(&rig, disk).open("store").unwrap().topic("t").unwrap()), expected);
    };
    cut_before_each_dir_sync(&rig.disk, |disk| _ = on(&rig, disk).open("store"), is_whole);
}

#[test]
fn a_backup_has_its_topics_before_it_has_its_store_file() {
    let rig = Rig::new();
    let expected = fill(&rig.topic(""), 0..3, 1);
    rig.store.close().unwrap();
    let back_up =
        |disk: &SimDisk| _ = on(&rig, disk).open("store").and_then(|it| it.backup("backup"));
    cut_before_each_dir_sync(&rig.disk, back_up, |disk| {
        if let Ok(copy) = on(&rig, disk).mode(OpenMode::Existing).open("backup") {
            assert_eq!(table(&copy.topic("t").unwrap()), expected);
        }
    });
}

fn with_damaged_store_file() -> Rig {
    let rig = Rig::new();
    rig.topic("");
    rig.store.close().unwrap();
    rig.disk.write("store/store", b"damaged").unwrap();
    rig
}

#[test]
fn a_damaged_file_is_set_aside_before_it_is_replaced() {
    let rig = with_damaged_store_file();
    let repair = |disk: &SimDisk| _ = on(&rig, disk).repair("store", None, RepairMode::Apply);
    cut_before_each_dir_sync(&rig.disk, repair, |disk| {
        assert!(disk.files().iter().any(|file| disk.read(file).unwrap() == b"damaged"));
    });
}

#[test]
fn a_repair_makes_durable_what_an_earlier_one_left_unsynced() {
    let rig = with_damaged_store_file();
    for point in 0..4 {
        let disk = rig.disk.fork(point);
        disk.inject(Fault::new(Effect::Kill).on(Kind::SyncDir).after(point));
        _ = on(&rig, &disk).repair("store", None, RepairMode::Apply);
        disk.heal();
        on(&rig, &disk).repair("store", None, RepairMode::Apply).unwrap();
        disk.cut_power(Keep::Nothing);
        on(&rig, &disk).open("store").unwrap();
    }
}

#[test]
fn a_rebuilt_manifest_lists_no_rewrite_that_was_not_synced() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    let [_, latest] = [0, 1].map(|round| fill(&topic, 0..10, round));
    rig.disk.inject(Fault::new(Effect::Kill).on(Kind::Sync).path("00000001-"));
    topic.compact().unwrap_err();
    rig.disk.remove(&files_ending(&rig.disk, "manifest")[0]).unwrap();
    rig.options.repair("store", None, RepairMode::Apply).unwrap();
    assert_eq!(table(&rig.cut_power()), latest);
}
