//! Time to live.

use std::time::Duration;

use lastword::{Condition, ErrorKind, Message, NewMessage, Topic};

use crate::support::rig::*;

const MILLISECOND: Duration = Duration::from_millis(1);

fn lease(topic: &Topic, key: &str, ttl: Duration) -> u64 {
    topic.append(NewMessage::new(key, "leased").ttl(ttl).tag("lease")).unwrap().offset
}

fn tombstones(topic: &Topic) -> Vec<String> {
    let all = topic.queues().unwrap().into_iter().flat_map(|queue| messages(&queue));
    all.filter(|message| message.value().is_none()).map(|message| text(message.key())).collect()
}

#[test]
fn from_its_deadline_a_key_is_absent_though_no_background_work_has_run() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "k=older");
    let offset = lease(&topic, "k", HOUR);
    rig.clock.advance(HOUR - MILLISECOND);
    assert_eq!(topic.get("k").unwrap().unwrap().expires(), Some(rig.store.now() + 1));
    let earlier = topic.snapshot().unwrap();

    rig.clock.advance(MILLISECOND);
    assert_eq!((value(&topic, "k"), scanned(topic.snapshot().unwrap().scan())), (None, pairs("")));
    assert_eq!(scanned(earlier.scan()), pairs("k=leased"));
    let renew = NewMessage::new("k", "renewed");
    refused(
        topic.append(renew.when(Condition::Offset(offset))),
        ErrorKind::ConditionFailed,
        "absent",
    );
    topic.append(renew.when(Condition::Absent)).unwrap();
}

#[test]
fn readers_see_an_expiry_as_one_tombstone_that_keeps_the_tag() {
    let mut rig = Rig::threaded();
    let (topic, queue) = rig.queue("min.compaction.lag.ms=1h");
    lease(&topic, "late", 4 * SECOND);
    lease(&topic, "early", 2 * SECOND);
    rig.run_for(1);
    assert_eq!(offsets(&queue), [0, 1]);
    rig.run_for(1);
    assert_eq!(tombstones(&topic), ["early"]);
    let topic = rig.reopen();
    rig.run_for(10);
    assert_eq!(tombstones(&topic), ["early", "late"]);
    assert_eq!(messages(&topic.queue(0).unwrap()).last().and_then(Message::tag), Some("lease"));
}

#[test]
fn a_later_message_cancels_the_expiry() {
    let rig = Rig::new();
    let topic = rig.topic("");
    ["kept", "renewed", "deleted"].iter().for_each(|key| _ = lease(&topic, key, HOUR));
    write(&topic, "kept=1 deleted");
    lease(&topic, "renewed", 2 * HOUR);
    rig.pass(HOUR);
    assert_eq!((table(&topic), tombstones(&topic).len()), (pairs("kept=1 renewed=leased"), 1));
    rig.pass(HOUR);
    assert_eq!(table(&topic), pairs("kept=1"));
}

#[test]
fn an_older_value_never_comes_back() {
    for retention in ["0", "1d"] {
        let mut rig = Rig::new();
        let topic = rig.topic(&format!("delete.retention.ms={retention} segment.bytes=1KiB"));
        write(&topic, "k=older");
        let others = fill(&topic, 0..100, 0);
        topic.split(0).unwrap();
        lease(&topic, "k", HOUR);
        topic.queue_for("k").and_then(|owner| topic.split(owner.number())).unwrap();
        rig.clock.advance(HOUR);
        for _ in 0..2 {
            let topic = rig.cut_power();
            assert_eq!(value(&topic, "k"), None);
            topic.compact().unwrap();
            assert_eq!(table(&topic), others);
            rig.pass(DAY);
        }
    }
}

#[test]
fn an_expired_key_stays_absent_when_the_clock_goes_back_over_a_restart() {
    let mut rig = Rig::new();
    lease(&rig.topic(""), "k", HOUR);
    let (topic, then) = (rig.reopen(), rig.clock.wall());
    rig.clock.advance(HOUR);
    assert_eq!(value(&topic, "k"), None);
    rig.store.close().unwrap();
    rig.clock.set_wall(then);
    assert_eq!(value(&rig.open(), "k"), None);
}

#[test]
fn a_deadline_that_has_passed_deletes_and_one_on_a_tombstone_is_refused() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1");
    rig.pass(SECOND);
    lease(&topic, "a", Duration::ZERO);
    rig.store.maintain().unwrap();
    topic.append(NewMessage::new("b", "2").expires(i64::MIN)).unwrap();
    rig.store.maintain().unwrap();
    assert_eq!((table(&topic), tombstones(&topic)), (pairs(""), vec!["a".into(), "b".into()]));
    refused(topic.append(NewMessage::tombstone("a").ttl(HOUR)), ErrorKind::InvalidInput, "a value");
}

#[test]
fn expiry_reads_only_around_what_is_due() {
    let rig = Rig::with(|options| options.reads(lastword::Reads::Plain));
    let topic = rig.topic("cleanup.policy=delete");
    let padding = ".".repeat(20_000);
    for key in 0..400 {
        topic
            .append(NewMessage::new(&key.to_string(), &padding).ttl((key + 1) * HOUR / 400))
            .unwrap();
    }
    rig.pass(HOUR / 4);
    let reads = |time| {
        let (_, operations) = rig.disk.record(|| rig.pass(time));
        operations.iter().filter(|it| it.path().extension().is_some_and(|it| it == "seg")).count()
    };
    reads(SECOND);
    assert_eq!((reads(SECOND), tombstones(&topic).len()), (0, 100));
    let one_due = reads(8 * SECOND);
    assert!(one_due < 100 && tombstones(&topic).len() == 101, "{one_due}");
}
