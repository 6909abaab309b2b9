//! Replicas whose clocks disagree.

use lastword::Shipment;

use super::*;

/// A leader and its follower, each with the topic "t".
fn replicas(settings: &str) -> [(Rig, Topic); 2] {
    let (leader, follower) = (Rig::new(), Rig::new());
    let led = leader.topic(settings);
    let copy = follower.store.create_topic("t", twin_of(&led)).unwrap();
    led.queue(0).unwrap().replica().lead(1).unwrap();
    copy.queue(0).unwrap().replica().follow(1).unwrap();
    [(leader, led), (follower, copy)]
}

fn commit(led: &Topic) {
    led.queue(0).unwrap().replica().set_high_watermark(1, u64::MAX).unwrap();
}

fn ship(led: &Topic, copy: &Topic) {
    commit(led);
    let [from, to] = [led, copy].map(|topic| topic.queue(0).unwrap());
    let sent = from.replica().fetch(to.offsets().unwrap().written, usize::MAX).unwrap();
    to.replica().append(Shipment::from_bytes(&sent.to_bytes()).unwrap()).unwrap().wait().unwrap();
}

#[test]
fn a_leader_that_is_ahead_does_not_age_its_followers_other_topics() {
    let [(leader, led), (mut follower, copy)] = replicas("");
    store_perishables(&follower);
    leader.step(30 * 24 * AN_HOUR);
    write(&led, "a=1");
    ship(&led, &copy);
    follower.restart(SECOND, 0);
    follower.hold();
    assert_eq!(
        (survivors(&follower).as_str(), follower.store.now()),
        (EVERYTHING, follower.clock.wall())
    );
}

#[test]
fn a_copy_ages_by_the_true_time_whichever_clock_was_wrong() {
    for (wrong, error) in [(0, A_YEAR), (0, -A_YEAR), (1, A_YEAR), (1, -A_YEAR)] {
        let both = replicas("cleanup.policy=compact,delete retention.ms=2d");
        let [(_, led), (follower, copy)] = &both;
        both[wrong].0.step(error);
        lease(led, "lease", DAY);
        write(led, "plain=1");
        ship(led, copy);
        both[wrong].0.step(-error);
        copy.queue(0).unwrap().replica().lead(2).unwrap();
        let seen = |time| {
            follower.pass(time);
            scanned(copy.snapshot().unwrap().scan())
        };
        assert_eq!(seen(DAY - SECOND), pairs("lease=leased plain=1"), "{wrong} {error}");
        assert_eq!(seen(SECOND), pairs("plain=1"), "{wrong} {error}");
        assert_eq!(seen(DAY - SECOND), pairs("plain=1"), "{wrong} {error}");
        assert_eq!(seen(SECOND), pairs(""), "{wrong} {error}");
    }
}

#[test]
fn a_compacted_batch_that_spans_a_wrong_clock_is_shipped_with_its_true_times() {
    let both = replicas("cleanup.policy=compact,delete retention.ms=1d compression.type=lz4");
    let [(leader, led), (follower, copy)] = &both;
    let pass = |time| both.iter().for_each(|(rig, _)| rig.clock.advance(time));
    write(led, "old=0");
    write(led, "old=1");
    pass(HOUR);
    leader.step(A_YEAR);
    lease(led, "lease", 2 * HOUR);
    leader.step(-A_YEAR);
    leader.store.now();
    pass(HOUR);
    write(led, "new=1");
    commit(led);
    assert_eq!(led.compact().unwrap().messages_removed, 1);
    ship(led, copy);
    assert_eq!(
        copy.get("lease").unwrap().unwrap().expires(),
        Some(follower.clock.wall() + AN_HOUR)
    );
    follower.pass(22 * HOUR - SECOND);
    assert_eq!(offsets(&copy.queue(0).unwrap()), [1, 2, 3]);
    follower.pass(SECOND);
    assert_eq!(offsets(&copy.queue(0).unwrap()), [2, 3]);
}

#[test]
fn a_group_that_is_copied_ages_by_the_true_time() {
    for error in [A_YEAR, -A_YEAR] {
        let [(leader, _), (follower, _)] = replicas("");
        leader.step(error);
        let [here, there] = [&leader, &follower].map(|rig| rig.store.group("readers").unwrap());
        here.commit(&[GroupOffset::new("t", 0, 0)]).unwrap();
        there.apply(&here.export().unwrap()).unwrap();
        follower.pass(7 * DAY - SECOND);
        assert_eq!(follower.store.groups().unwrap().len(), 1);
        follower.pass(SECOND);
        assert_eq!(follower.store.groups().unwrap().len(), 0);
    }
}

#[test]
fn a_follower_saves_a_step_before_it_stores_deadlines_by_it() {
    let [(_leader, led), (mut follower, copy)] = replicas("");
    lease(&led, "lease", DAY);
    follower.step(-A_YEAR);
    ship(&led, &copy);
    follower.step(A_YEAR);
    follower.clock.reboot();
    let copy = follower.cut_power();
    copy.queue(0).unwrap().replica().lead(2).unwrap();
    copy.queue(0).unwrap().replica().set_high_watermark(2, u64::MAX).unwrap();
    follower.hold();
    assert_eq!(value(&copy, "lease").as_deref(), Some("leased"));
}
