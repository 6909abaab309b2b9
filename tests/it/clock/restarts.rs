//! The clock is wrong when the machine starts, so that no timer shows it.

use super::*;
use crate::support::tamper;

fn perishables() -> Rig {
    let rig = Rig::new();
    rig.topic("max.compaction.lag.ms=2s");
    store_perishables(&rig);
    rig
}

#[test]
fn one_write_with_the_clock_a_year_out_loses_nothing() {
    for error in [A_YEAR, -A_YEAR] {
        for corrected_by_restart in [false, true] {
            let mut rig = perishables();
            lease(&rig.restart(SECOND, error), "a", DAY);
            assert_eq!(survivors(&rig), EVERYTHING);
            if corrected_by_restart {
                rig.restart(SECOND, -error);
            } else {
                rig.step(-error);
            }
            deadlines_hold(&rig);
            rig.hold();
            assert_eq!(survivors(&rig), EVERYTHING);
            let topic = rig.store.topic("t").unwrap();
            assert_eq!(table(&topic), pairs("a=leased"));
            rig.pass(DAY);
            assert_eq!((survivors(&rig).as_str(), table(&topic)), ("events group", pairs("")));
        }
    }
}

#[test]
fn time_spent_off_hides_keys_at_once_and_destroys_after_ten_minutes() {
    let mut rig = perishables();
    rig.restart(8 * DAY, 0);
    assert_eq!(scanned(rig.store.topic("table").unwrap().snapshot().unwrap().scan()), pairs(""));
    assert_eq!(survivors(&rig), EVERYTHING);
    rig.clock.advance(PROBATION / 2);
    rig.reopen();
    assert_eq!(survivors(&rig), EVERYTHING);
    rig.clock.advance(PROBATION / 2);
    assert_eq!(survivors(&rig), "");
}

#[test]
fn a_store_that_is_only_opened_for_moments_on_new_machines_still_ages() {
    let mut rig = perishables();
    (0..20).for_each(|_| _ = rig.restart(DAY, 0));
    assert_eq!(survivors(&rig), "");
}

#[test]
fn a_machine_that_starts_behind_does_not_age_what_it_then_writes() {
    // A clock that starts where it stopped, and one that starts in 1970.
    for (error, uptime) in [(-240 * AN_HOUR, MINUTE), (-53 * A_YEAR, 3 * HOUR)] {
        let mut rig = perishables();
        let topic = rig.restart(10 * DAY, error);
        lease(&topic, "a", DAY);
        rig.pass(uptime);
        rig.step(-error);
        rig.hold();
        assert_eq!((survivors(&rig).as_str(), table(&topic)), ("", pairs("a=leased")));
    }
}

#[test]
fn a_store_that_the_first_release_left_ahead_heals_when_it_opens() {
    for error in [AN_HOUR, A_YEAR] {
        let mut rig = perishables();
        let topic = rig.store.topic("t").unwrap();
        rig.step(error);
        lease(&topic, "stuck", SECOND);
        write(&topic, "old=an-old-secret");
        write(&topic, "old");
        let topic = rig.without_timeline(-error);
        deadlines_hold(&rig);
        assert_eq!((table(&topic), files_holding(&rig.disk, b"old-secret").len()), (pairs(""), 0));
        rig.hold();
        assert_eq!(survivors(&rig), EVERYTHING);
    }
}

#[test]
fn a_store_of_the_first_release_loses_nothing_if_it_is_first_opened_under_a_wrong_clock() {
    for error in [A_YEAR, -A_YEAR] {
        let mut rig = perishables();
        lease(&rig.without_timeline(error), "a", DAY);
        assert_eq!(survivors(&rig), EVERYTHING);
        let topic = rig.restart(SECOND, -error);
        rig.hold();
        assert_eq!((survivors(&rig).as_str(), table(&topic)), (EVERYTHING, pairs("a=leased")));
    }
}

#[test]
fn a_backup_keeps_the_timeline_and_a_damaged_one_costs_no_message() {
    let mut rig = Rig::new();
    let topic = rig.topic("cleanup.policy=delete retention.ms=7d");
    write(&topic, "a=1");
    rig.step(AN_HOUR);
    lease(&topic, "b", DAY);
    rig.step(-AN_HOUR);
    lease(&topic, "c", DAY);
    rig.store.backup("backup").unwrap();
    rig.store.close().unwrap();
    tamper(&rig.disk, "store/timeline".as_ref(), |bytes| bytes[20] ^= 1);
    let (topic, copy) = (rig.open(), rig.options.open("backup").unwrap().topic("t").unwrap());
    rig.pass(DAY - SECOND);
    assert_eq!([&topic, &copy].map(|topic| table(topic).len()), [3, 3]);
    rig.clock.advance(SECOND);
    assert_eq!(scanned(copy.snapshot().unwrap().scan()), pairs("a=1"));
    assert_eq!(value(&topic, "c"), None);
}

/// A store whose machine once started with its clock 30 days ahead.
fn once_ahead() -> (Rig, Topic) {
    let mut rig = Rig::new();
    rig.topic("");
    let topic = rig.restart(SECOND, 30 * 24 * AN_HOUR);
    rig.step(-30 * 24 * AN_HOUR);
    rig.hold();
    (rig, topic)
}

#[test]
fn a_long_run_that_a_power_cut_ends_is_not_taken_for_the_return_of_a_wrong_clock() {
    let (mut rig, topic) = once_ahead();
    lease(&topic, "a", 21 * DAY);
    rig.pass(20 * DAY);
    rig.clock.reboot();
    let topic = rig.cut_power();
    rig.pass(DAY - SECOND);
    assert_eq!(table(&topic), pairs("a=leased"));
    rig.pass(SECOND);
    assert_eq!(table(&topic), pairs(""));
}

#[test]
fn a_second_wrong_clock_does_not_take_away_the_time_spent_off_since_the_first() {
    let (mut rig, topic) = once_ahead();
    lease(&topic, "a", 3 * DAY);
    let topic = rig.restart(2 * DAY, 0);
    rig.hold();
    for step in [10, -10] {
        rig.step(step * 24 * AN_HOUR);
        rig.store.maintain().unwrap();
    }
    rig.pass(DAY - PROBATION - SECOND);
    assert_eq!(table(&topic), pairs("a=leased"));
    rig.pass(SECOND);
    assert_eq!(table(&topic), pairs(""));
}

#[test]
fn a_view_and_a_watch_learn_that_a_clock_which_hid_values_was_ahead() {
    for error in [A_YEAR, 0] {
        let mut rig = Rig::new();
        let topic = rig.topic("");
        lease(&topic, "brief", MINUTE);
        lease(&topic, "long", DAY);
        let topic = rig.restart(HOUR, error);
        let (view, mut watch) = (topic.view().unwrap(), topic.watch().open().unwrap());
        while watch.poll(Duration::ZERO).unwrap().is_some() {}
        rig.step(-error);
        view.refresh().unwrap();
        let keys: Vec<_> = view.messages().unwrap().iter().map(|it| text(it.key())).collect();
        assert_eq!(keys, ["long"]);
        let failure = watch.poll(Duration::ZERO).err().map(|error| error.kind());
        assert_eq!(failure, (error != 0).then_some(lastword::ErrorKind::PositionLost));
    }
}
