//! Background jobs run because of an event or a deadline, and at no other time.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use lastword::{NewMessage, Topic};

use crate::support::events::logged;
use crate::support::rig::{HOUR, Rig, SECOND, write};

/// The seconds after a write by which the journal has had its queue synced.
const UNTIL_QUIET: u64 = 65;

/// The queues whose jobs run while this many seconds pass, one at a time.
fn busy_queues(rig: &Rig, seconds: u64) -> BTreeSet<String> {
    let events = logged(|| (0..seconds).for_each(|_| _ = rig.pass(SECOND)));
    let jobs = events.lines().filter(|line| line.contains("running a job"));
    jobs.map(|line| {
        line.split(" kind=").next().unwrap().rsplit(' ').next().unwrap().replace('"', "")
    })
    .collect()
}

#[test]
fn an_idle_queue_runs_no_job_until_it_changes() {
    let rig = Rig::new();
    let topic = rig.topic("queues=40 cleanup.policy=compact,delete max.compaction.lag.ms=1d");
    for round in 0..3 {
        (0..200).for_each(|key| _ = topic.put(format!("{key}"), format!("{round}")).unwrap());
    }
    topic.delete("7").unwrap();
    topic.append(NewMessage::new("8", "expires").ttl(HOUR)).unwrap();
    assert_eq!(busy_queues(&rig, UNTIL_QUIET).len(), 40);
    assert_eq!(busy_queues(&rig, 600), BTreeSet::new());

    topic.stats().unwrap();
    topic.counters().unwrap();
    assert_eq!(busy_queues(&rig, 5), BTreeSet::new());

    let queue = topic.put("9", "changed").unwrap().queue;
    assert_eq!(busy_queues(&rig, UNTIL_QUIET), BTreeSet::from([queue.to_string()]));
    assert_eq!(busy_queues(&rig, 600), BTreeSet::new());
}

/// Checks that what `prepare` sets up is done between 100 and 103 seconds later, with the store's
/// threads and without them, and that no job runs while it only waits.
fn check_deadline(settings: &str, prepare: impl Fn(&Topic), is_done: impl Fn(&Topic) -> bool) {
    let rig = Rig::new();
    let topic = rig.topic(settings);
    prepare(&topic);
    busy_queues(&rig, UNTIL_QUIET);
    assert_eq!(busy_queues(&rig, 95 - UNTIL_QUIET), BTreeSet::new(), "{settings}");
    busy_queues(&rig, 4);
    assert!(!is_done(&topic), "{settings}");
    busy_queues(&rig, 4);
    assert!(is_done(&topic), "{settings}");

    let rig = Rig::threaded();
    let topic = rig.topic(settings);
    prepare(&topic);
    rig.run_for(99);
    assert!(!is_done(&topic), "{settings}");
    rig.run_for(4);
    assert!(is_done(&topic), "{settings}");
}

fn messages(topic: &Topic) -> u64 {
    topic.stats().unwrap()[0].messages
}

#[test]
fn each_deadline_wakes_its_queue_on_time_and_nothing_does_before() {
    let updates = |topic: &Topic| write(topic, "a=1 a=2 a=3");
    check_deadline("cleanup.policy=delete retention.ms=100s", updates, |it| messages(it) == 0);
    check_deadline("min.compaction.lag.ms=100s", updates, |it| messages(it) == 1);

    let one_update = |topic: &Topic| write(topic, "a=1 b=1 c=1 d=1 a=2");
    check_deadline("max.compaction.lag.ms=200s", one_update, |it| messages(it) == 4);

    let delete = |topic: &Topic| _ = topic.delete("a").unwrap();
    check_deadline("delete.retention.ms=100s", delete, |it| messages(it) == 0);

    let expiring = |it: &Topic| _ = it.append(NewMessage::new("a", "1").ttl(100 * SECOND)).unwrap();
    check_deadline("", expiring, |topic| topic.stats().unwrap()[0].end == 2);

    let is_synced = |topic: &Topic| topic.stats().unwrap()[0].synced == 1;
    let one = |topic: &Topic| write(topic, "a=1");
    check_deadline("durability=buffered segment.ms=100s", one, is_synced);
    check_deadline("durability=interval flush.ms=100s", one, is_synced);
}

#[test]
fn a_pause_runs_no_jobs_and_a_resume_finds_the_work_again() {
    let rig = Rig::new();
    let topic = rig.topic("");
    rig.store.pause_compaction();
    write(&topic, "a=1 a=2 a=3");
    busy_queues(&rig, UNTIL_QUIET);
    assert_eq!((busy_queues(&rig, 60), messages(&topic)), (BTreeSet::new(), 3));
    rig.store.resume_compaction();
    assert_eq!(rig.store.maintain().unwrap().messages_removed, 2);
}

#[test]
fn a_tombstone_for_a_parents_expired_key_is_written_again_if_a_reopen_loses_it() {
    use lastword::sim::{Effect, Fault, OperationKind};

    let rig = Rig::without_journal();
    let topic = rig.topic("durability=buffered min.cleanable.dirty.ratio=1");
    topic.append(NewMessage::new("a", "1").ttl(10 * SECOND)).unwrap();
    write(&topic, "b=1");
    topic.split(0).unwrap();
    let child = topic.queue_for("a").unwrap();
    let tombstones = || child.stats().unwrap().tombstones;
    rig.store.pause_compaction();
    busy_queues(&rig, 20);
    assert_eq!(tombstones(), 1);

    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".seg"));
    child.flush().unwrap_err();
    rig.disk.heal();
    rig.disk.evict_cache();
    child.reopen().unwrap();
    assert_eq!(tombstones(), 0);
    busy_queues(&rig, 3);
    assert_eq!(tombstones(), 1);
}

#[test]
fn garbage_that_comes_of_age_while_the_picker_works_is_still_compacted() {
    use lastword::sim::{Effect, Fault};
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    // The first batch, which has little garbage, has aged when the job begins. The second does at
    // one of the job's reads.
    for at_read in 0..40 {
        let rig = Rig::with(|options| options.reads(lastword::Reads::Plain));
        let topic = rig.topic("min.compaction.lag.ms=100s");
        write(&topic, "a=1 b=1 c=1 d=1 e=1 f=1");
        rig.pass(2 * SECOND);
        write(&topic, &["b=2"; 20].join(" "));
        busy_queues(&rig, 90);
        let (clock, reads) = (rig.clock.clone(), Arc::new(AtomicU32::new(0)));
        let counted = reads.clone();
        rig.disk.inject(Fault::new(Effect::Fail).path(".seg").when(move |_| {
            (counted.fetch_add(1, Ordering::SeqCst) == at_read).then(|| clock.advance(3 * SECOND));
            false
        }));
        rig.pass(8 * SECOND);
        assert!(reads.load(Ordering::SeqCst) > 1);
        busy_queues(&rig, 10);
        assert_eq!(messages(&topic), 6, "at read {at_read}");
    }
}

#[test]
fn statistics_that_are_taken_during_a_pass_do_not_keep_the_next_one_from_running() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let garbage = || topic.stats().unwrap()[0].garbage_bytes;
    write(&topic, "a=1 b=1");
    let write_once = |_| {
        if garbage() == 0 {
            (0..20).for_each(|_| write(&topic, "a=2 b=2"));
            assert!(garbage() > 0);
        }
        ControlFlow::Continue(())
    };
    topic.compact_with(write_once).unwrap();
    assert!(garbage() > 0);
    (0..20).for_each(|_| _ = rig.pass(SECOND));
    assert_eq!(messages(&topic), 2);
}
