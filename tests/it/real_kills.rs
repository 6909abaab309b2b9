//! Kills a process that writes and compacts a store on the real file system.
//!
//! `LASTWORD_KILLS` says how many times. Each write follows from its number, so the child only
//! prints where each went once it is acknowledged, and the parent knows all that must be there.

use std::collections::BTreeMap;
use std::path::Path;

use fastrand::Rng;
use lastword::{CompactionStart, NewMessage, Store, Topic};

use crate::support::child::{self, run_and_kill, say};
use crate::support::rig::{Table, config, messages, table};

/// The topic of each writer. One is never compacted, so that every message of it must be found.
const WRITERS: [&str; 3] = ["table", "table", "journal"];
const KILLS_FOR_A_STORE: u32 = 4;

/// One write. No two writers share a key.
struct Write {
    number: u64,
    key: String,
    value: Option<String>,
}

impl Write {
    fn new(number: u64) -> Self {
        let mut rng = Rng::with_seed(number);
        let key = format!("{}-{}", number % WRITERS.len() as u64, rng.u8(..12));
        let value = (rng.u8(..4) != 0).then(|| format!("{number:.<0$}", rng.usize(..600)));
        Self { number, key, value }
    }

    fn topic(&self) -> &'static str {
        WRITERS[self.number as usize % WRITERS.len()]
    }

    fn message(&self) -> NewMessage<'_> {
        let value = self.value.as_ref().map(String::as_bytes);
        NewMessage::from_parts(Some(self.key.as_bytes()), value).timestamp(self.number as i64)
    }
}

/// The child: writes from number `first` on, or only recovers the store, until it is killed.
fn work(dir: &str, first: Option<u64>) -> ! {
    child::exit_on_panic();
    say("opening");
    let store = Store::open(dir).unwrap();
    let Some(first) = first else {
        _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(1);
    };
    for (writer, name) in (0..).zip(WRITERS) {
        let topic = store.topic(name).unwrap();
        std::thread::spawn(move || {
            for number in (first + writer..).step_by(WRITERS.len()) {
                let appended = topic.append(Write::new(number).message()).unwrap();
                say(&format!("{number} {} {}", appended.queue, appended.offset));
            }
        });
    }
    let topic = store.topic("table").unwrap();
    loop {
        topic.compact().unwrap();
        say("compacted");
        reshape(&topic);
    }
}

fn reshape(topic: &Topic) {
    let mut open = topic.lineage().unwrap();
    open.retain(|queue| queue.children.is_empty());
    match (&open[..], fastrand::u8(..4)) {
        ([only], 0) => _ = topic.split(only.queue).unwrap(),
        ([a, b], 0) => _ = topic.merge(a.queue, b.queue).unwrap(),
        _ => {}
    }
}

/// Each write that happened, with its queue and offset unless it was dropped unseen.
type History = BTreeMap<u64, Option<(u32, u64)>>;

/// Checks a store against `history`, and adds those of the writes `in_flight` that happened.
fn check(dir: &Path, history: &mut History, in_flight: &[u64]) {
    let store = Store::options().compaction(CompactionStart::Paused).open(dir).unwrap();
    for name in ["table", "journal"] {
        let topic = store.topic(name).unwrap();
        let stored: Vec<_> = topic.queues().unwrap().iter().flat_map(messages).collect();
        for message in &stored {
            let write = Write::new(message.timestamp() as u64);
            let place = Some((message.queue(), message.offset()));
            if in_flight.contains(&write.number) {
                history.entry(write.number).or_insert(place);
            }
            assert_eq!(history.get(&write.number), Some(&place), "{message:?} moved or came back");
            assert_eq!(message.key(), Some(write.key.as_bytes()));
            assert_eq!(message.value(), write.value.as_ref().map(String::as_bytes));
        }
        let found = table(&topic);
        for write in in_flight.iter().copied().map(Write::new) {
            let deleted = write.value.is_none() && !found.contains_key(&write.key);
            if deleted && (name, write.topic()) == ("table", "table") {
                history.entry(write.number).or_insert(None);
            }
        }
        let (mut expected, mut writes) = (Table::new(), 0);
        for (number, place) in history.iter().filter(|(n, _)| Write::new(**n).topic() == name) {
            let Write { key, value, .. } = Write::new(*number);
            expected.remove(&key);
            expected.extend(value.map(|value| (key, value)));
            writes += 1;
            if let Some((queue, offset)) = *place {
                assert!(offset < topic.queue(queue).unwrap().offsets().unwrap().end);
            }
        }
        assert_eq!(found, expected);
        assert!(name == "table" || stored.len() == writes, "an acknowledged message is gone");
    }
    store.close().unwrap();
}

#[derive(Debug, Default)]
struct Totals {
    kills: u32,
    kills_during_an_open: u32,
    acknowledged: u64,
    compactions: u64,
}

fn kill_once(dir: &Path, history: &mut History, totals: &mut Totals) {
    let first = u64::from(totals.kills) * 1_000_000 * WRITERS.len() as u64;
    let mut in_flight = [0, 1, 2].map(|writer| first + writer);
    for line in run_and_kill(&format!("{first} {}", dir.display()), fastrand::usize(2..200)) {
        let numbers: Vec<u64> = line.split(' ').filter_map(|word| word.parse().ok()).collect();
        if let [number, queue, offset] = numbers[..] {
            history.insert(number, Some((queue as u32, offset)));
            in_flight[number as usize % WRITERS.len()] = number + WRITERS.len() as u64;
            totals.acknowledged += 1;
        }
        totals.compactions += u64::from(line == "compacted");
    }
    totals.kills += 1;
    if fastrand::u8(..3) == 0 {
        run_and_kill(&format!("recover {}", dir.display()), 1);
        totals.kills_during_an_open += 1;
    }
    let found = Store::options().verify(dir, None).unwrap();
    assert!(found.is_sound(), "{found:?}");
    check(dir, history, &in_flight);
}

#[test]
fn a_killed_process_loses_nothing_that_it_acknowledged() {
    if let Some((first, dir)) = child::role().as_ref().and_then(|role| role.split_once(' ')) {
        work(dir, first.parse().ok());
    }
    let kills = std::env::var("LASTWORD_KILLS").map_or(12, |kills| kills.parse().unwrap());
    let (mut totals, mut modes) =
        (Totals::default(), ["sync", "interval", "buffered"].iter().cycle());
    while let Some(mode) = modes.next().filter(|_| totals.kills < kills) {
        // After a failure the store is left behind, to be looked at.
        let dir = tempfile::tempdir().unwrap().keep();
        println!("durability={mode} in {}", dir.display());
        let shared = format!("segment.bytes=8KiB durability={mode} flush.ms=2");
        let store = Store::open(&dir).unwrap();
        store.create_topic("table", config(&format!("{shared} delete.retention.ms=0"))).unwrap();
        store.create_topic("journal", config(&format!("{shared} cleanup.policy=delete"))).unwrap();
        store.close().unwrap();
        let mut history = History::new();
        for _ in 0..KILLS_FOR_A_STORE.min(kills - totals.kills) {
            kill_once(&dir, &mut history, &mut totals);
        }
        std::fs::remove_dir_all(dir).unwrap();
    }
    println!("{totals:?}");
}
