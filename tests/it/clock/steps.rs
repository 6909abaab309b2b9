//! The clock steps while the machine runs.

use lastword::sim::{Effect, Fault, SimClock};
use lastword::{Condition, ErrorKind, Outcome};

use super::*;

#[test]
fn a_step_ahead_destroys_nothing_until_it_has_held_for_ten_minutes() {
    let rig = Rig::new();
    store_perishables(&rig);
    for _ in 0..3 {
        rig.step(A_YEAR);
        assert_eq!(survivors(&rig), EVERYTHING);
        rig.clock.advance(PROBATION - SECOND);
        assert_eq!(survivors(&rig), EVERYTHING);
        rig.step(-A_YEAR);
        rig.hold();
        assert_eq!(survivors(&rig), EVERYTHING);
    }
    rig.step(A_YEAR);
    rig.hold();
    assert_eq!(survivors(&rig), "");
}

#[test]
fn reads_and_conditions_do_not_act_on_a_step_either() {
    let rig = Rig::new();
    store_perishables(&rig);
    let topic = rig.store.topic("table").unwrap();
    let view = topic.view().unwrap();
    rig.step(A_YEAR);
    assert_eq!(table(&topic), pairs("date=1 lease=leased"));
    assert_eq!(view.messages().unwrap().len(), 2);
    let seized = topic.append(NewMessage::new("lease", "mine").when(Condition::Absent));
    refused(seized, ErrorKind::ConditionFailed, "offset 0");
}

#[test]
fn what_is_written_under_a_wrong_clock_ages_by_the_true_time() {
    for error in [A_YEAR, AN_HOUR, -AN_HOUR, -A_YEAR, -50 * A_YEAR] {
        let mut rig = Rig::new();
        let topic = rig.topic("cleanup.policy=delete retention.ms=2d");
        let date = rig.clock.wall() + DAY.as_millis() as i64;
        rig.step(error);
        lease(&topic, "lease", DAY);
        topic.append(NewMessage::new("date", "1").expires(date)).unwrap();
        let in_microseconds = NewMessage::new("wide", "1").timestamp(date * 1000);
        topic.append(in_microseconds.ttl(DAY)).unwrap();
        write(&topic, "plain=1");
        rig.pass(MINUTE);
        rig.step(-error);
        let topic = rig.cut_power();
        rig.pass(DAY - MINUTE - SECOND);
        assert_eq!(table(&topic), pairs("date=1 lease=leased plain=1 wide=1"), "{error}");
        rig.pass(SECOND);
        assert_eq!(table(&topic), pairs("plain=1"), "{error}");
        rig.pass(DAY - SECOND);
        assert_eq!(table(&topic), pairs("plain=1"), "{error}");
        rig.pass(SECOND);
        assert_eq!(table(&topic), pairs(""), "{error}");
    }
}

#[test]
fn a_clock_that_was_behind_for_long_ages_nothing_when_it_is_put_right() {
    let rig = Rig::new();
    rig.step(-A_YEAR);
    rig.hold();
    let topic = rig.topic("cleanup.policy=delete retention.ms=7d");
    lease(&topic, "lease", DAY);
    rig.pass(HOUR);
    rig.step(A_YEAR);
    rig.hold();
    assert_eq!(table(&topic), pairs("lease=leased"));
}

#[test]
fn a_store_that_was_made_before_the_clock_was_set_ages_nothing_when_it_is() {
    let (mut rig, right) = (Rig::new(), SimClock::new().wall());
    rig.clock.set_wall(0);
    rig.store = rig.options.open("new").unwrap();
    let topic = rig.topic("cleanup.policy=delete retention.ms=7d");
    lease(&topic, "lease", DAY);
    rig.pass(2 * HOUR);
    rig.step(right);
    rig.hold();
    assert_eq!(table(&topic), pairs("lease=leased"));
}

#[test]
fn deadlines_hold_and_timestamps_are_right_after_a_write_that_was_an_hour_ahead() {
    let mut rig = Rig::new();
    let topic = rig.topic("max.compaction.lag.ms=2s");
    rig.step(AN_HOUR);
    write(&topic, "a=1");
    rig.store.close().unwrap();
    rig.step(-AN_HOUR);
    rig.open();
    deadlines_hold(&rig);
    rig.reopen();
    deadlines_hold(&rig);
}

#[test]
fn an_erasure_that_is_held_up_after_a_step_back_is_overdue() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("max.compaction.lag.ms=2s");
    rig.store.pause_compaction();
    write(&topic, "a=1");
    write(&topic, "a");
    rig.step(-AN_HOUR);
    rig.pass(5 * SECOND);
    assert_eq!(stats(&queue).overdue.unwrap().by, 3 * SECOND);
}

#[test]
fn an_append_is_refused_while_a_step_cannot_be_saved() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    rig.step(-A_YEAR);
    rig.disk.inject(Fault::new(Effect::Fail).path("timeline"));
    let error = refused(topic.put("a", "1"), ErrorKind::Io, "timeline");
    assert_eq!(error.outcome(), Outcome::NotWritten);
    lease(&topic, "a", DAY);
    rig.step(A_YEAR);
    rig.clock.reboot();
    let topic = rig.cut_power();
    rig.hold();
    assert_eq!(table(&topic), pairs("a=leased"));
}

#[test]
fn a_time_to_live_lasts_as_asked_if_a_step_and_another_writer_overtake_its_append() {
    for (error, codec) in [(AN_HOUR, "none"), (-AN_HOUR, "lz4"), (A_YEAR, "lz4")] {
        let rig = Rig::new();
        let topic = rig.topic(&format!("queues=2 compression.type={codec}"));
        let key_in = |queue| {
            let mut keys = (0..).map(|n: u32| n.to_string());
            keys.find(|key| topic.queue_for(key).unwrap().number() == queue).unwrap()
        };
        let keys = [key_in(0), key_in(1)];
        rig.step(error);
        rig.store.maintain().unwrap();
        // The batch has read the clock by the time that its first queue's part hangs.
        rig.disk.inject(Fault::new(Effect::Hang).path("/0/"));
        std::thread::scope(|scope| {
            let batch = keys.each_ref().map(|key| NewMessage::new(key, "leased").ttl(DAY));
            let topic = &topic;
            scope.spawn(move || topic.append_batch(&batch).unwrap());
            rig.disk.wait_until_hanging();
            rig.step(-error);
            topic.put(&keys[1], "overtaking").unwrap();
            rig.disk.release();
        });
        rig.pass(DAY - SECOND);
        assert_eq!(table(&topic).len(), 2, "{error}");
        rig.pass(SECOND);
        assert_eq!(table(&topic).len(), 0, "{error}");
    }
}

#[test]
fn a_reader_in_another_process_follows_the_writers_timeline() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let reader = rig.options.clone().mode(lastword::OpenMode::ReadOnly).open("store").unwrap();
    let read = reader.topic("t").unwrap();
    rig.step(-AN_HOUR);
    lease(&topic, "a", 2 * HOUR);
    rig.clock.advance(2 * HOUR - SECOND);
    read.refresh().unwrap();
    assert_eq!(value(&read, "a").unwrap(), "leased");
    rig.clock.advance(SECOND);
    assert_eq!(value(&read, "a"), None);
}

#[test]
fn a_closed_store_that_is_read_after_the_machine_was_paused_shows_no_expired_key() {
    let rig = Rig::new();
    lease(&rig.topic(""), "a", HOUR);
    rig.store.close().unwrap();
    let reader = rig.options.clone().mode(lastword::OpenMode::ReadOnly);
    let read = || value(&reader.open("store").unwrap().topic("t").unwrap(), "a");
    rig.step(AN_HOUR);
    assert_eq!(read(), None);
    rig.step(-AN_HOUR);
    assert_eq!(read().unwrap(), "leased");
}

#[test]
fn a_segment_file_shows_what_the_wall_clock_read_at_each_append() {
    let (dir, clock) = (tempfile::tempdir().unwrap(), SimClock::new());
    let options = lastword::Store::options().clock(&clock);
    let store = options.config(|config| config.compaction_threads(0)).open(dir.path()).unwrap();
    let topic = store.create_topic("t", config("")).unwrap();
    let walls = [0, AN_HOUR, 1000].map(|ahead| clock.wall() + ahead);
    for wall in walls {
        clock.set_wall(wall);
        write(&topic, "a=1");
    }
    let file = lastword::SegmentFile::open(&topic.stats().unwrap()[0].segments[0].file).unwrap();
    assert_eq!(file.map(|batch| batch.unwrap().appended).collect::<Vec<_>>(), walls);
}

#[test]
fn a_failed_read_never_makes_an_expired_value_live() {
    use lastword::sim::{Effect, Fault, OperationKind};

    // With a step inside the segment, telling whether "a" has expired takes a read of its batch.
    let rig = Rig::with(|options| options.reads(lastword::Reads::Plain));
    let topic = rig.topic("");
    topic.put("b", "before the step").unwrap();
    rig.step(AN_HOUR);
    topic.append(NewMessage::new("a", "1").ttl(SECOND)).unwrap();
    let view = topic.view().unwrap();
    rig.clock.advance(2 * SECOND);
    let update = NewMessage::new("a", "2").when(lastword::Condition::Offset(1));
    let is_live: [&dyn Fn() -> lastword::Result<bool>; 6] = [
        &|| Ok(topic.get("a")?.is_some()),
        &|| Ok(topic.snapshot()?.get("a")?.is_some()),
        &|| Ok(topic.snapshot()?.scan().collect::<Result<Vec<_>, _>>()?.len() == 2),
        &|| Ok(view.get("a")?.is_some()),
        &|| Ok(view.messages()?.len() == 2),
        &|| match topic.append(update) {
            Err(error) if error.conflict().is_some() => Ok(false),
            appended => appended.map(|_| true),
        },
    ];
    for (index, is_live) in is_live.into_iter().enumerate() {
        let mut errors = 0;
        for reads in 0..20 {
            rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Read).after(reads));
            let found = is_live().inspect_err(|_| errors += 1);
            assert!(!found.unwrap_or(false), "check {index}, after {reads} reads");
            rig.disk.heal();
        }
        assert!((1..20).contains(&errors), "check {index} failed {errors} times");
    }
}
