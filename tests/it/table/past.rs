//! A key's value as of a time or a checkpoint: the true one, or an error.

use lastword::{AsOf, Checkpoint, ErrorKind, NewMessage, RepairMode, Topic};

use crate::support::files_ending;
use crate::support::rig::*;

/// A time and a checkpoint between the same two writes.
struct Moment(i64, Checkpoint);

impl Moment {
    fn now(rig: &Rig, topic: &Topic) -> Self {
        let moment = Self(rig.store.now(), topic.snapshot().unwrap().checkpoint());
        rig.clock.advance(SECOND);
        moment
    }

    /// The key's value, `-` if it had none, or `?` if that cannot be known. Both forms must agree.
    #[track_caller]
    fn value(&self, topic: &Topic, key: &str) -> String {
        let [by_time, by_checkpoint] =
            [AsOf::Time(self.0), AsOf::Checkpoint(&self.1)].map(|moment| {
                match topic.get_as_of(key, moment) {
                    Ok(found) => found.map_or("-".into(), |message| text(message.value())),
                    Err(error) if error.kind() == ErrorKind::HistoryLost => "?".into(),
                    Err(error) => panic!("{error:?}"),
                }
            });
        assert_eq!(by_time, by_checkpoint);
        by_time
    }
}

/// Writes batches, and returns the moment after each.
fn moments(rig: &Rig, topic: &Topic, batches: &[&str]) -> Vec<Moment> {
    let after = |batch: &&str| {
        write(topic, batch);
        Moment::now(rig, topic)
    };
    batches.iter().map(after).collect()
}

#[track_caller]
fn values(moments: &[Moment], topic: &Topic, key: &str) -> String {
    moments.iter().map(|moment| moment.value(topic, key)).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_past_is_known_as_far_back_as_the_versions_reach() {
    let mut rig = Rig::new();
    let topic = rig.topic("history.versions=3");
    let mut then = moments(&rig, &topic, &["x=0 quiet=1", "a=1 x=1", "a=2 x=2"]);
    topic.split(0).unwrap();
    then.extend(moments(&rig, &topic, &["a=3 x=3 late=1", "a=4 x=4", "a=5 x=5 late"]));
    assert_eq!(values(&then, &topic, "a"), "- 1 2 3 4 5");
    topic.compact().unwrap();
    let topic = rig.reopen();
    assert_eq!(values(&then, &topic, "a"), "? ? ? 3 4 5");
    assert_eq!(values(&then, &topic, "quiet"), "1 1 1 1 1 1");
    assert_eq!(values(&then, &topic, "late"), "- - - 1 1 -");
    assert_eq!(values(&then, &topic, "never"), "- - - - - -");
}

#[test]
fn every_moment_within_history_ms_is_known_for_every_key() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2 history.ms=1h delete.retention.ms=0");
    let old = moments(&rig, &topic, &["a=1 b=1 gone=1", "a=2 gone"]);
    rig.clock.advance(2 * HOUR);
    let recent = moments(&rig, &topic, &["", "a=3 b", "a=4 new=1", "a=5"]);
    topic.compact().unwrap();
    let all = ["a", "b", "gone", "new"].map(|key| values(&recent, &topic, key));
    assert_eq!(all, ["2 3 4 5", "1 - - -", "- - - -", "- - 1 1"]);
    assert_eq!(["a", "gone"].map(|key| old[0].value(&topic, key)), ["?", "?"]);
}

#[test]
fn an_older_value_that_compaction_has_left_never_stands_in_for_one_that_it_removed() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=4KiB");
    let mut then = moments(&rig, &topic, &["a=1"]);
    fill(&topic, 0..100, 0);
    (0..4).for_each(|round| _ = fill(&topic, 100..200, round));
    then.extend(moments(&rig, &topic, &["a=2"]));
    (4..9).for_each(|round| _ = fill(&topic, 100..200, round));
    then.extend(moments(&rig, &topic, &["a=3"]));
    rig.pass(MINUTE);
    assert_eq!(super::words(topic.history("a").unwrap()), "a=3 a=1");
    assert_eq!(values(&then, &topic, "a"), "1 ? 3");
}

#[test]
fn history_that_is_turned_on_answers_for_the_moments_since_and_for_none_before() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut then = moments(&rig, &topic, &["a=1 x=0", "a=2 x=1 x=2"]);
    topic.compact().unwrap();
    topic.alter(|config| config.set("history.versions", "3")).unwrap();
    then.extend(moments(&rig, &topic, &["x=3", "a=3 x=4 x=5 x=6 x=7"]));
    topic.compact().unwrap();
    assert_eq!(values(&then, &topic, "a"), "? 2 2 3");
}

#[test]
fn an_erasure_deadline_leaves_the_versions_since_half_of_it_known() {
    let rig = Rig::new();
    let topic = rig.topic("history.versions=2 max.compaction.lag.ms=8h");
    let mut then = moments(&rig, &topic, &["a=1 b=1", "b=2 x=0"]);
    rig.clock.advance(5 * HOUR);
    then.extend(moments(&rig, &topic, &["x=1", "a=2 x=2 x=3 x=4"]));
    topic.compact().unwrap();
    assert_eq!(["a", "b"].map(|key| values(&then[2..], &topic, key)), ["1 2", "2 2"]);
    assert_eq!(then[0].value(&topic, "b"), "?");
}

#[test]
fn a_key_that_went_with_its_tombstone_or_by_a_trim_is_not_said_to_have_been_absent() {
    let rig = Rig::new();
    let topic = rig.topic("history.versions=5 delete.retention.ms=0");
    let then = moments(&rig, &topic, &["a=1 b=1", "a c=1"]);
    topic.compact().unwrap();
    write(&topic, "a=2");
    assert_eq!(values(&then, &topic, "a"), "? -");
    topic.queue(0).unwrap().trim(2).unwrap();
    assert_eq!(["b", "c"].map(|key| then[1].value(&topic, key)), ["?", "1"]);
}

#[test]
fn a_value_had_expired_by_a_time_or_not_whatever_it_has_done_since() {
    let rig = Rig::new();
    let topic = rig.topic("history.versions=2");
    let start = rig.store.now();
    topic.append(NewMessage::new("a", "1").timestamp(5).ttl(10 * SECOND)).unwrap();
    rig.pass(MINUTE);
    let had_value = |after| topic.get_as_of("a", AsOf::Time(start + after)).unwrap().is_some();
    assert_eq!(
        [-1, 0, 9999, 10_000, i64::MAX - start].map(had_value),
        [false, true, true, false, false]
    );
    assert!(topic.get_as_of("a", AsOf::Time(i64::MIN)).unwrap().is_none());
}

#[test]
fn a_checkpoint_of_another_topic_or_of_lost_messages_is_refused() {
    let mut rig = Rig::new();
    let topic = rig.topic("durability=buffered");
    write(&topic, "a=1");
    rig.store.flush().unwrap();
    let then = moments(&rig, &topic, &["a=2"]);
    let other = rig.store.create_topic("other", config("")).unwrap();
    refused(
        other.get_as_of("a", AsOf::Checkpoint(&then[0].1)),
        ErrorKind::InvalidInput,
        "another topic",
    );
    refused(
        rig.cut_power().get_as_of("a", AsOf::Checkpoint(&then[0].1)),
        ErrorKind::HistoryLost,
        "lost",
    );
}

#[test]
fn a_rebuilt_manifest_knows_nothing_of_what_was_removed_before_it() {
    let mut rig = Rig::new();
    let topic = rig.topic("history.versions=2 delete.retention.ms=0");
    let mut then = moments(&rig, &topic, &["a=1 b=1", "a b=2 c=1"]);
    topic.compact().unwrap();
    rig.store.close().unwrap();
    rig.disk.remove(&files_ending(&rig.disk, "0/manifest")[0]).unwrap();
    rig.options.repair("store", None, RepairMode::Apply).unwrap();
    let topic = rig.open();
    then.truncate(1);
    for _ in 0..2 {
        assert_eq!(values(&then, &topic, "a"), "?");
        rig.pass(SECOND);
    }
    let since = moments(&rig, &topic, &["c=2", "b=3 c=3 c=4"]);
    topic.compact().unwrap();
    assert_eq!(values(&since, &topic, "b"), "2 3");
}
