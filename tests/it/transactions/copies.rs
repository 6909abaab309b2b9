//! Transactions as a read-only store, a backup and a repair find them.

use lastword::sim::{Effect, Fault};
use lastword::{ErrorKind, GroupOffset, OpenMode, RepairMode, Store};

use super::*;
use crate::support::{files_holding, tamper};

fn read_only(rig: &Rig) -> Store {
    rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap()
}

/// Commits `rounds` transactions that each give a key in both queues of "t", and one in "o", the
/// same number, while `look` is called again and again.
fn beside_commits(rig: &Rig, rounds: u32, mut look: impl FnMut()) {
    let [topic, other] = ["t", "o"].map(|name| rig.store.topic(name).unwrap());
    let [a, b] = [0, 1].map(|queue| key_in(&topic, queue));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for n in 0..rounds {
                let mut transaction = collect(rig, &topic, &format!("{a}={n} {b}={n}"));
                transaction.put(&other, "x", n.to_string());
                transaction.commit().unwrap();
            }
        });
        while !writer.is_finished() {
            look();
        }
    });
    look();
}

#[track_caller]
fn assert_whole(store: &Store) {
    let topics = ["t", "o"].map(|name| store.topic(name).unwrap());
    let snapshots = store.snapshots(&topics).unwrap();
    let values: Vec<_> = snapshots.iter().flat_map(|it| scanned(it.scan()).into_values()).collect();
    assert!(values.is_empty() || values == [&*values[0]; 3], "{values:?}");
}

fn two_topics() -> Rig {
    let rig = Rig::new();
    rig.topic("queues=2");
    rig.store.create_topic("o", config("")).unwrap();
    rig
}

#[test]
fn a_read_only_store_beside_the_writer_never_shows_half_of_a_transaction() {
    let rig = two_topics();
    let reader = read_only(&rig);
    beside_commits(&rig, 400, || {
        assert_whole(&reader);
        assert_whole(&read_only(&rig));
    });
    assert_eq!(table(&reader.topic("o").unwrap()), pairs("x=399"));
}

#[test]
fn a_read_only_store_shows_a_commit_whose_markers_were_lost_and_hides_what_is_open() {
    let rig = two_topics();
    let topic = rig.store.topic("t").unwrap();
    Client::new(&rig, "importer").send(&rig.store.topic("o").unwrap(), "x=1");
    collect(&rig, &topic, "a=1 b=1 c=1 d=1").commit().unwrap();
    rig.disk.cut_power(lastword::sim::Keep::Nothing);
    let reader = read_only(&rig);
    assert_eq!(table(&reader.topic("t").unwrap()), pairs("a=1 b=1 c=1 d=1"));
    assert_eq!(table(&reader.topic("o").unwrap()), pairs(""));
    let refusal =
        collect(&Rig { store: reader.clone(), ..rig }, &reader.topic("t").unwrap(), "e=1");
    refused(refusal.commit(), ErrorKind::ReadOnly, "");
}

#[test]
fn a_backup_beside_commits_has_each_whole_or_not_at_all() {
    let (rig, mut backups) = (two_topics(), 0..);
    beside_commits(&rig, 200, || {
        let dir = format!("backup-{}", backups.next().unwrap());
        rig.store.backup(&dir).unwrap();
        assert_whole(&rig.options.open(&dir).unwrap());
    });
}

#[test]
fn a_transaction_that_was_open_is_aborted_in_the_backup_and_goes_on_in_the_store() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let (mut client, offset) = (Client::new(&rig, "importer"), [GroupOffset::new("t", 0, 0)]);
    client.send(&topic, "a=1");
    let mut transaction = collect(&rig, &topic, "b=1");
    transaction.offsets(&rig.store.group("team").unwrap(), &offset);
    transaction.commit().unwrap();
    rig.store.backup("backup").unwrap();
    client.producer.commit().unwrap();
    assert_eq!(table(&topic), pairs("a=1 b=1"));

    let restored = rig.options.open("backup").unwrap();
    let producer = restored.producer("importer", client.producer.epoch());
    refused(producer.commit(), ErrorKind::Fenced, "");
    assert_eq!(table(&restored.topic("t").unwrap()), pairs("b=1"));
    assert_eq!(restored.group("team").unwrap().offsets().unwrap(), offset);
}

#[test]
fn a_repair_of_a_damaged_segment_keeps_the_outcomes_of_its_transactions() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1").commit().unwrap();
    client.send(&topic, "a=aborted");
    write(&topic, "victim=doomed");
    client.producer.abort().unwrap();
    collect(&rig, &topic, "b=2").commit().unwrap();
    client.send(&topic, "b=open");
    rig.store.close().unwrap();
    tamper(&rig.disk, &files_holding(&rig.disk, b"doomed")[0], |bytes| {
        let at = bytes.windows(6).position(|window| window == b"doomed").unwrap();
        bytes[at] ^= 1;
    });
    rig.options.repair("store", None, RepairMode::Apply).unwrap();
    let topic = rig.open();
    assert_eq!(table(&topic), pairs("a=1 b=2"));
    rig.pass(10 * MINUTE);
    write(&topic, "c=3");
    assert_eq!(table(&topic), pairs("a=1 b=2 c=3"));
}

/// Overwrites the coordinator's records in a closed store, but for the first third.
fn damage_records(rig: &Rig) {
    let is_theirs = |file: &std::path::PathBuf| file.to_string_lossy().contains("transactions");
    let file = files_ending(&rig.disk, ".seg").into_iter().find(is_theirs).unwrap();
    tamper(&rig.disk, &file, |bytes| {
        let kept = bytes.len() / 3;
        bytes[kept..].fill(7);
    });
}

#[test]
fn damaged_records_decide_nothing_and_after_their_repair_a_producer_goes_on() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    let mut client = Client::new(&rig, "importer");
    (1..=3).for_each(|n| client.send(&topic, &format!("a={n}")).commit().unwrap());
    client.send(&topic, "b=open");
    rig.store.close().unwrap();
    damage_records(&rig);
    let topic = rig.open();
    let refusal = collect(&rig, &topic, "c=1").commit();
    refused(refusal, ErrorKind::Damaged, "lastword repair internal/transactions");
    write(&topic, "d=1");
    assert_eq!(topic.queue(0).unwrap().open_transactions().unwrap().len(), 1);
    rig.store.close().unwrap();

    rig.options.repair("store", Some("internal/transactions"), RepairMode::Apply).unwrap();
    let topic = rig.open();
    Client::new(&rig, "importer").send(&topic, "e=1").commit().unwrap();
    assert_eq!(table(&topic), pairs("a=3 d=1 e=1"));
}

#[test]
fn what_a_crash_has_left_open_is_aborted_also_after_the_stores_own_file_was_rebuilt() {
    for spared in 0.. {
        let mut rig = Rig::new();
        let topic = rig.topic("");
        let mut client = Client::new(&rig, "importer");
        client.send(&topic, "a=aborted");
        let kill = Fault::new(Effect::Kill).when(|it| it.kind().changes_disk());
        rig.disk.inject(kill.after(spared));
        let done = client.producer.abort().and_then(|()| collect(&rig, &topic, "b=1").commit());
        rig.disk.kill();
        rig.disk.heal();
        tamper(&rig.disk, "store/store".as_ref(), |bytes| bytes.fill(7));
        rig.options.repair("store", None, RepairMode::Apply).unwrap();
        let topic = rig.open();
        rig.pass(10 * MINUTE);
        assert_eq!(topic.queue(0).unwrap().open_transactions().unwrap(), [], "after {spared}");
        if done.is_ok() {
            return assert_eq!(table(&topic), pairs("b=1"));
        }
    }
}

#[test]
fn a_repair_names_the_transaction_whose_outcome_is_lost_with_its_marker() {
    for is_closed in [false, true] {
        let mut rig = Rig::without_journal();
        let topic = rig.topic("");
        for words in ["a=1", "b=1 c=last", "d=1"] {
            collect(&rig, &topic, words).commit().unwrap();
            rig.pass(SECOND);
        }
        if is_closed {
            rig.store.close().unwrap()
        } else {
            rig.disk.kill()
        }
        rig.disk.heal();
        tamper(&rig.disk, &files_holding(&rig.disk, b"last")[0], |bytes| {
            let at = bytes.windows(4).position(|window| window == b"last").unwrap();
            bytes[at + 30] ^= 1;
        });
        let report = rig.options.repair("store", None, RepairMode::Apply).unwrap();
        let repair = &report.queues[0];
        assert_eq!(repair.lost, Vec::from_iter(Some(4..5)));
        // The manifest of a queue that was closed has all outcomes.
        assert_eq!(repair.in_doubt, Vec::from_iter((!is_closed).then_some(2..4)));
        let kept = if is_closed { "a=1 b=1 c=last d=1" } else { "a=1 d=1" };
        assert_eq!(table(&rig.open()), pairs(kept));
    }
}

#[test]
fn a_backup_beside_producers_has_each_commit_whole_with_its_offsets_also_from_another_process() {
    let rig = two_topics();
    let [topic, other] = ["t", "o"].map(|name| rig.store.topic(name).unwrap());
    let (group, mut client) = (rig.store.group("team").unwrap(), Client::new(&rig, "importer"));
    group.create().unwrap();
    let mut commit = |n: u64| {
        // Only one of its queues has the marker of the commit before.
        collect(&rig, &other, "y=1").commit().unwrap();
        client.send(&other, &format!("x={n}"));
        let producer = client.send(&topic, &format!("x={n}"));
        producer.add_group(&group).unwrap();
        producer
            .add_offsets(&group, &[GroupOffset::new("t", 0, 0).metadata(n.to_string())])
            .unwrap();
        producer.commit().unwrap();
    };
    commit(0);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (1..1000).for_each(commit));
        for n in (0..).take_while(|_| !writer.is_finished()) {
            let (dir, store) =
                (format!("backup-{n}"), [&rig.store, &read_only(&rig)][n % 2].clone());
            store.backup(&dir).unwrap();
            let restored = rig.options.open(&dir).unwrap();
            let values = ["t", "o"].map(|name| value(&restored.topic(name).unwrap(), "x").unwrap());
            let offset = restored.group("team").unwrap().offsets().unwrap().remove(0);
            assert_eq!(values, [&*offset.metadata; 2], "backup {n}");
        }
    });
}

#[test]
fn a_producer_that_has_gone_on_since_the_backup_cannot_commit_the_rest_of_a_transaction_there() {
    for epochs_since in 0..3 {
        let rig = Rig::new();
        let (topic, mut client) = (rig.topic(""), Client::new(&rig, "importer"));
        rig.store.backup("backup").unwrap();
        (0..epochs_since).for_each(|_| client = Client::new(&rig, "importer"));
        client.send(&topic, "debit=1");

        let restored = Rig { store: rig.options.open("backup").unwrap(), ..Rig::new() };
        let copy = restored.store.topic("t").unwrap();
        let producer = restored.store.producer("importer", client.producer.epoch());
        for _ in 0..2 {
            let kind = producer.add_queues_implicitly(&copy.queues().unwrap()).unwrap_err().kind();
            assert!([ErrorKind::Fenced, ErrorKind::NotFound].contains(&kind));
            Client::new(&restored, "importer").send(&copy, "next=1").commit().unwrap();
        }
        assert_eq!(table(&copy), pairs("next=1"));
    }
}

#[test]
fn an_open_with_no_threads_aborts_a_transaction_that_was_restored_or_has_timed_out() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    Client::new(&rig, "importer").send(&topic, "a=1");
    write(&topic, "b=1");
    rig.store.backup("backup").unwrap();
    let restored = Rig { store: rig.options.open("backup").unwrap(), ..Rig::new() };
    let copy = restored.store.topic("t").unwrap();
    assert_eq!(table(&copy), pairs("b=1"));
    Client::new(&restored, "importer").send(&copy, "c=1").commit().unwrap();
    restored.store.close().unwrap();
    assert_eq!(table(&rig.options.open("backup").unwrap().topic("t").unwrap()), pairs("b=1 c=1"));

    rig.store.close().unwrap();
    rig.clock.advance(10 * MINUTE);
    assert_eq!(table(&rig.open()), pairs("b=1"));
}

#[test]
fn a_commit_that_damage_leaves_in_doubt_fails_lookups_and_never_gives_the_older_value() {
    for (victim, kind) in
        [("transactions", ErrorKind::Damaged), ("topics/o", ErrorKind::QueueFailed)]
    {
        let mut rig = two_topics();
        collect(&rig, &rig.store.topic("t").unwrap(), "a=old b=old").commit().unwrap();
        let (topic, other) = (rig.reopen(), rig.store.topic("o").unwrap());
        let mut transaction = collect(&rig, &topic, "a=new");
        transaction.put(&other, "x", "new");
        transaction.commit().unwrap();
        rig.disk.cut_power(lastword::sim::Keep::Nothing);
        let is_victim = |file: &std::path::PathBuf| file.to_string_lossy().contains(victim);
        let manifest = files_ending(&rig.disk, "manifest").into_iter().find(is_victim).unwrap();
        let intact = rig.disk.read(&manifest).unwrap();
        tamper(&rig.disk, &manifest, |bytes| bytes[20] ^= 1);

        let check = |topic: Topic| {
            refused(topic.get("a"), kind, "is in doubt");
            refused(topic.get_many(&["b", "a"]), kind, "is in doubt");
            refused(topic.history("a"), kind, "is in doubt");
            refused(topic.snapshot(), kind, "is in doubt");
            assert_eq!(value(&topic, "b").as_deref(), Some("old"));
        };
        check(read_only(&rig).topic("t").unwrap());
        check(rig.open());
        _ = rig.store.close();
        rig.disk.write(&manifest, &intact).unwrap();
        assert_eq!(table(&rig.open()), pairs("a=new b=old"));
    }
}
