//! Nobody waits for the compactor. A call that does wait never returns, and so neither does its test.

use std::thread;

use lastword::sim::{Effect, Fault, Keep, Operation, OperationKind as Kind};
use lastword::{AppendOptions, NewMessage, ProducerSequence, Topic};

use crate::support::rig::{Rig, Table, fill, table, value};
use crate::support::{files_ending, tamper};

/// Whether an operation is on a file that appends write too, so that it is theirs as much as the
/// compactor's.
fn is_shared(operation: &Operation) -> bool {
    let name = operation.path().file_name().unwrap().to_string_lossy();
    let appended = name.ends_with(".seg") && !name.contains('-');
    name == "marks" || (appended && operation.kind() != Kind::Remove)
}

/// Hangs each operation of a compaction that `hangs` accepts in turn, and does `work` meanwhile.
/// That returns the table, which must then outlast a flush and a power cut.
fn while_each_step_hangs(
    prepare: impl Fn() -> (Rig, Topic),
    hangs: fn(&Operation) -> bool,
    work: impl Fn(&Rig, &Topic) -> Table,
) {
    let (rig, topic) = prepare();
    let (_, operations) = rig.disk.record(|| topic.compact().unwrap());
    let steps = operations.iter().filter(|operation| hangs(operation)).count() as u64;
    assert!(steps >= 6, "{operations:?}");
    for step in 0..steps {
        let (mut rig, topic) = prepare();
        rig.disk.inject(Fault::new(Effect::Hang).when(hangs).after(step));
        let expected = thread::scope(|scope| {
            scope.spawn(|| topic.compact().unwrap());
            rig.disk.wait_until_hanging();
            let _release = Release(&rig);
            work(&rig, &topic)
        });
        rig.store.flush().unwrap();
        assert_eq!(table(&rig.cut_power()), expected);
    }
}

/// Lets the compactor end even if a check fails.
struct Release<'a>(&'a Rig);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        self.0.disk.release();
    }
}

fn is_the_compactors(operation: &Operation) -> bool {
    operation.kind().changes_disk() && !is_shared(operation)
}

fn dirty(settings: &str) -> (Rig, Topic) {
    let rig = Rig::new();
    let topic = rig.topic(&format!("segment.bytes=1KiB {settings}"));
    fill(&topic, 0..20, 1);
    fill(&topic, 5..20, 2);
    (rig, topic)
}

fn reopened(settings: &str) -> (Rig, Topic) {
    let (mut rig, _) = dirty(settings);
    let topic = rig.reopen();
    (rig, topic)
}

fn append_and_read(_: &Rig, topic: &Topic) -> Table {
    let mut expected = table(topic);
    expected.extend(fill(topic, 10..40, 3));
    assert_eq!(table(topic), expected);
    expected
}

#[test]
fn appends_and_reads_go_on_while_any_step_of_the_compactor_hangs() {
    while_each_step_hangs(|| dirty(""), is_the_compactors, append_and_read);
    while_each_step_hangs(|| dirty("durability=buffered"), is_the_compactors, append_and_read);
}

#[test]
fn the_first_append_after_an_open_waits_for_no_step_of_the_compactor() {
    for mode in ["durability=sync", "durability=interval", "durability=buffered"] {
        while_each_step_hangs(|| reopened(mode), is_the_compactors, append_and_read);
    }
}

#[test]
fn the_first_append_in_a_relaxed_mode_waits_for_no_step_of_the_compactor() {
    while_each_step_hangs(
        || dirty(""),
        is_the_compactors,
        |rig, topic| {
            topic.alter(|config| config.set("durability", "buffered")).unwrap();
            append_and_read(rig, topic)
        },
    );
}

#[test]
fn no_offset_of_an_append_that_passed_the_compactors_commit_is_used_again() {
    let prepare = || reopened("durability=buffered");
    while_each_step_hangs(prepare, is_the_compactors, |rig, topic| {
        let producer =
            AppendOptions::default().producer(ProducerSequence { id: 1, epoch: 0, sequence: 0 });
        let sent =
            topic.queue(0).unwrap().submit(&[NewMessage::new("new", "1")], producer).unwrap();
        assert_eq!(value(topic, "new").as_deref(), Some("1"));

        let disk = rig.disk.fork(0);
        disk.cut_power(Keep::Nothing);
        let after = rig.options.clone().disk(&disk).open("store").unwrap().topic("t").unwrap();
        assert!(after.put("next", "1").unwrap().offset >= sent.offsets().end);
        table(topic)
    });
}

fn with_a_damaged_index() -> (Rig, Topic) {
    let (mut rig, _) = dirty("durability=buffered");
    rig.store.close().unwrap();
    for run in files_ending(&rig.disk, ".keys") {
        tamper(&rig.disk, &run, |bytes| bytes[128..].fill(0xff));
    }
    let topic = rig.open();
    fill(&topic, 0..5, 3);
    (rig, topic)
}

#[test]
fn a_get_does_not_wait_behind_whoever_is_mending_the_index() {
    let (rig, topic) = with_a_damaged_index();
    assert_eq!(value(&topic, "absent"), None);
    rig.disk.inject(Fault::new(Effect::Hang).on(Kind::Write).path(".keys"));
    thread::scope(|scope| {
        scope.spawn(|| rig.store.maintain().unwrap());
        rig.disk.wait_until_hanging();
        let _release = Release(&rig);
        (0..3).for_each(|_| assert_eq!(value(&topic, "absent"), None));
    });
}

#[test]
fn a_look_up_that_would_mend_the_index_waits_for_no_step_of_the_compactor() {
    let hangs = |operation: &Operation| {
        operation.kind().changes_disk() && !operation.path().ends_with("marks")
    };
    while_each_step_hangs(with_a_damaged_index, hangs, |_, topic| table(topic));
}

#[test]
fn a_followers_fetch_waits_for_no_step_of_the_compactor() {
    let prepare = || {
        let (rig, topic) = dirty("");
        topic.queue(0).unwrap().replica().lead(1).unwrap();
        (rig, topic)
    };
    while_each_step_hangs(prepare, is_the_compactors, |_, topic| {
        let shipment = topic.queue(0).unwrap().replica().export(usize::MAX).unwrap();
        assert_eq!(shipment.offsets(), 0..35);
        table(topic)
    });
}

#[test]
fn a_snapshot_leaves_files_that_it_never_held_to_the_compactor() {
    let (rig, topic) = dirty("");
    rig.disk.inject(Fault::new(Effect::Hang).on(Kind::Remove).path("00000001.seg").always());
    thread::scope(|scope| {
        scope.spawn(|| topic.compact().unwrap());
        rig.disk.wait_until_hanging();
        append_and_read(&rig, &topic);
        rig.disk.heal();
    });
}

#[test]
fn garbage_that_piles_up_during_a_pass_is_taken_without_a_rest() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=1KiB");
    let churn = || (0..20).fold(Table::new(), |_, round| fill(&topic, 0..20, round));
    churn();
    let rewrites = |it: &Operation| {
        is_the_compactors(it) && it.path().extension().is_some_and(|it| it == "seg")
    };
    rig.disk.inject(Fault::new(Effect::Hang).when(rewrites));
    let expected = thread::scope(|scope| {
        scope.spawn(|| assert!(rig.store.maintain().unwrap().messages_removed > 300));
        rig.disk.wait_until_hanging();
        let _release = Release(&rig);
        churn()
    });
    assert!(rig.store.maintain().unwrap().messages_removed > 300);
    assert_eq!(table(&topic), expected);
}
