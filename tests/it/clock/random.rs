//! Clocks that go wrong again and again, far more often than a timeline has periods.

use super::*;

const RETENTION: Duration = Duration::from_secs(3 * 3600);
const TTL: Duration = Duration::from_secs(2 * 3600);

/// Each key is named after the true time of its append.
struct History {
    rig: Rig,
    keys: Vec<Duration>,
}

impl History {
    fn write(&mut self) {
        self.rig.clock.advance(SECOND);
        let now = self.rig.clock.elapsed();
        let key = now.as_secs().to_string();
        lease(&self.rig.store.topic("t").unwrap(), &key, TTL);
        self.rig.store.topic("events").unwrap().put(&key, "1").unwrap();
        self.keys.push(now);
    }

    /// The true age of the youngest value that is destroyed, and that of the oldest that is not.
    fn ages(&self, topic: &str) -> (Duration, Duration) {
        self.rig.store.maintain().unwrap();
        let mut stored = std::collections::BTreeMap::new();
        for message in messages(&self.rig.store.topic(topic).unwrap().queue(0).unwrap()) {
            stored.insert(text(message.key()), message.value().is_some());
        }
        let is_stored = |key: &&Duration| stored.get(&key.as_secs().to_string()) == Some(&true);
        let (kept, gone): (Vec<&Duration>, Vec<_>) = self.keys.iter().partition(is_stored);
        let age = |key: &&Duration| self.rig.clock.elapsed() - **key;
        (gone.last().map_or(Duration::MAX, age), kept.first().map_or(Duration::ZERO, age))
    }

    #[track_caller]
    fn check_nothing_went_early(&self, seed: u64) {
        assert!(self.ages("t").0 >= TTL && self.ages("events").0 >= RETENTION, "seed {seed}");
    }
}

#[test]
fn nothing_is_destroyed_early_and_all_goes_in_the_end() {
    for (seed, incidents) in [10, 10, 10, 20, 20, 20, 70, 70].into_iter().enumerate() {
        let (mut rng, rig) = (fastrand::Rng::with_seed(seed as u64), Rig::new());
        rig.topic("");
        rig.store.create_topic("events", config("cleanup.policy=delete retention.ms=3h")).unwrap();
        let mut history = History { rig, keys: Vec::new() };
        for _ in 0..incidents {
            let sign = if rng.bool() { 1 } else { -1 };
            let error = sign * rng.i64(1..=50) * [1000, AN_HOUR, A_YEAR][rng.usize(..3)];
            match rng.u8(..4) {
                0 => _ = history.rig.restart(rng.u32(..90) * MINUTE, 0),
                1 => _ = history.rig.restart(rng.u32(..90) * MINUTE, error),
                _ => history.rig.step(error),
            }
            history.write();
            history.rig.clock.advance(rng.u32(..9) * MINUTE);
            history.check_nothing_went_early(seed as u64);
            let true_time = 1_700_000_000_000 + history.rig.clock.elapsed().as_millis() as i64;
            history.rig.clock.set_wall(true_time);
            history.write();
            history.rig.clock.advance(rng.u32(..40) * MINUTE);
            history.check_nothing_went_early(seed as u64);
        }
        history.rig.clock.advance(RETENTION);
        assert_eq!(history.ages("events").1, Duration::ZERO, "seed {seed}");
        // Periods that had to be merged keep the later of their two readings of a deadline.
        assert!(incidents > 20 || history.ages("t").1 == Duration::ZERO, "seed {seed}");
    }
}
