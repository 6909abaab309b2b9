//! Writers, readers and the compactor together, on real threads.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use lastword::sim::Keep;
use lastword::{ErrorKind, Message, NewMessage, Queue, ReadOptions, Store, Topic};

use crate::support::rig::{Rig, SECOND, Table, config, pair, scanned, table, text};

const WRITERS: usize = 3;
const KEYS: u64 = 8;
const ROUNDS: u64 = 120;
const SETTINGS: &str =
    "queues=2 segment.bytes=2KiB delete.retention.ms=0 min.cleanable.dirty.ratio=0.1";

/// Each writer has its own keys. In every round it gives them all that round as their value, and
/// deletes and writes one more key by turns.
#[derive(Default)]
struct Race {
    acknowledged: [AtomicU64; WRITERS],
    over: AtomicBool,
}

fn key(writer: usize, number: u64) -> String {
    format!("{writer}-{number}")
}

fn round_of(message: &Message) -> u64 {
    text(message.value()).parse().unwrap()
}

impl Race {
    fn write(&self, topic: &Topic, writer: usize) {
        let keys: Vec<_> = (0..=KEYS).map(|number| key(writer, number)).collect();
        for round in 1..=ROUNDS {
            let value = round.to_string();
            let mut batch: Vec<_> = keys.iter().map(|key| NewMessage::new(key, &value)).collect();
            if round % 2 == 0 {
                batch[KEYS as usize] = NewMessage::tombstone(&keys[KEYS as usize]);
            }
            topic.append_batch(&batch).unwrap();
            self.acknowledged[writer].store(round, SeqCst);
        }
    }

    fn until_over(&self, mut work: impl FnMut()) {
        while !self.over.load(SeqCst) {
            work();
            thread::yield_now();
        }
    }

    /// Lookups and snapshots show at least what was acknowledged before them.
    fn look(&self, topic: &Topic) {
        for (writer, acknowledged) in self.acknowledged.iter().enumerate() {
            let (least, snapshot) = (acknowledged.load(SeqCst), topic.snapshot().unwrap());
            let frozen = scanned(snapshot.scan());
            for key in (0..KEYS).map(|number| key(writer, number)) {
                let (then, now) = (snapshot.get(&key).unwrap(), topic.get(&key).unwrap());
                assert_eq!(then.as_ref().map(|message| pair(message).1).as_ref(), frozen.get(&key));
                let [then, now] = [then, now].map(|found| found.as_ref().map_or(0, round_of));
                assert!(least <= then && then <= now, "{key}: {least}, {then}, {now}");
            }
        }
    }

    /// Follows a queue to its end, and starts again whenever it is told to.
    fn follow(&self, queue: &Queue) -> BTreeMap<String, Message> {
        let (mut position, mut latest) = (queue.position(0).unwrap(), BTreeMap::new());
        loop {
            let (over, from) = (self.over.load(SeqCst), position.offset());
            let read = match queue.read_from(&mut position, ReadOptions::default().max_messages(7))
            {
                Err(error) if error.kind() == ErrorKind::PositionLost => return self.follow(queue),
                read => read.unwrap(),
            };
            let mut next = from;
            for message in read.iter().map(|message| message.to_message()) {
                assert!(std::mem::replace(&mut next, message.offset() + 1) <= message.offset());
                let (key, is_value) = (text(message.key()), message.value().is_some());
                let earlier = if is_value {
                    latest.insert(key, message.clone())
                } else {
                    latest.remove(&key)
                };
                assert!(
                    !is_value
                        || earlier.is_none_or(|earlier| round_of(&earlier) < round_of(&message))
                );
            }
            if over && read.is_caught_up() {
                return latest;
            }
            thread::yield_now();
        }
    }

    /// Runs everyone at once, and `meddle` until the writers are done. Returns what followers saw.
    fn run(&self, topic: &Topic, meddle: impl FnMut() + Send) -> Table {
        let queues = topic.queues().unwrap();
        thread::scope(|scope| {
            let followers: Vec<_> =
                queues.iter().map(|queue| scope.spawn(|| self.follow(queue))).collect();
            let others = [
                scope.spawn(|| self.until_over(|| self.look(topic))),
                scope.spawn(|| self.until_over(meddle)),
            ];
            let writers: Vec<_> =
                (0..WRITERS).map(|writer| scope.spawn(move || self.write(topic, writer))).collect();
            let written: Vec<_> = writers.into_iter().map(|writer| writer.join()).collect();
            self.over.store(true, SeqCst);
            assert!(
                written
                    .into_iter()
                    .chain(others.map(|other| other.join()))
                    .all(|ended| ended.is_ok())
            );
            let seen =
                followers.into_iter().flat_map(|follower| follower.join().unwrap().into_values());
            seen.map(|message| pair(&message)).collect()
        })
    }
}

fn final_table() -> Table {
    let keys = (0..WRITERS).flat_map(|writer| (0..KEYS).map(move |number| key(writer, number)));
    keys.map(|key| (key, ROUNDS.to_string())).collect()
}

#[test]
fn writers_readers_and_the_compactor_agree_on_real_files() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let topic = store
        .create_topic("t", config(&format!("{SETTINGS} durability=interval flush.ms=1")))
        .unwrap();
    assert_eq!(Race::default().run(&topic, || _ = topic.compact().unwrap()), final_table());
    store.close().unwrap();
    assert_eq!(table(&Store::open(dir.path()).unwrap().topic("t").unwrap()), final_table());
}

#[test]
fn writers_readers_and_the_background_compactor_agree_and_lose_nothing_to_a_power_cut() {
    let mut rig = Rig::threaded();
    let topic = rig.topic(SETTINGS);
    let seen = Race::default().run(&topic, || rig.clock.advance(SECOND));
    assert_eq!((seen, rig.disk.violations()), (final_table(), Vec::new()));
    rig.disk.cut_power(Keep::Random);
    assert_eq!(table(&rig.open()), final_table());
}

#[test]
fn writers_and_look_ups_notice_no_split_merge_or_compaction() {
    let mut rig = Rig::threaded();
    let topic = rig.topic(SETTINGS);
    let mut queue = 0;
    Race::default().run(&topic, || {
        if queue < 40 {
            let [low, high] = topic.split(queue).unwrap();
            topic.compact().unwrap();
            queue = topic.merge(low, high).unwrap();
        }
        rig.clock.advance(SECOND);
    });
    assert_eq!(rig.disk.violations(), [""; 0]);
    assert_eq!(table(&rig.cut_power()), final_table());
}
