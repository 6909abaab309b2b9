//! A client that resumes its watch again and again through random histories.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use lastword::sim::Keep;
use lastword::{Error, ErrorKind, NewMessage, TableEvent, Topic, Watch, WatchOptions, WatchToken};

use super::reshape;
use crate::support::rig::*;

#[derive(Clone, Copy, Debug)]
struct Filter {
    prefix: &'static str,
    is_one_key: bool,
    tag: Option<&'static str>,
    max_memory_bytes: Option<usize>,
}

const ALL: Filter = Filter { prefix: "", is_one_key: false, tag: None, max_memory_bytes: None };
const FILTERS: [Filter; 7] = [
    ALL,
    Filter { prefix: "1", ..ALL },
    Filter { max_memory_bytes: Some(1500), ..ALL },
    Filter { prefix: "12", is_one_key: true, ..ALL },
    Filter { prefix: "12", is_one_key: true, tag: Some("red"), ..ALL },
    Filter { tag: Some("red"), ..ALL },
    Filter { tag: Some("red"), max_memory_bytes: Some(1000), ..ALL },
];

impl Filter {
    fn options(self, topic: &Topic) -> WatchOptions {
        let all = topic.watch();
        let keys = if self.is_one_key { all.key(self.prefix) } else { all.prefix(self.prefix) };
        let tagged = self.tag.into_iter().fold(keys, WatchOptions::tag);
        self.max_memory_bytes.into_iter().fold(tagged, WatchOptions::max_memory_bytes)
    }

    /// Its part of the table. No key has another as its prefix.
    fn table(self, topic: &Topic) -> Table {
        let scan = topic.snapshot().unwrap().scan().prefix(self.prefix);
        scanned(scan.filter(|it| self.tag.is_none() || it.as_ref().unwrap().tag() == self.tag))
    }
}

#[derive(Default)]
struct Counts {
    resumed: u32,
    lost: u32,
}

struct Client {
    filter: Filter,
    seed: u64,
    watch: Option<Watch>,
    token: Option<Vec<u8>>,
    table: Table,
    /// The offset of each key's last value.
    offsets: BTreeMap<String, u64>,
    has_caught_up: bool,
    /// Whether nothing has happened to the topic since the watch was opened.
    is_current: bool,
    /// Whether anything was destroyed since it last had all events.
    may_be_lost: bool,
}

impl Client {
    fn new(filter: Filter, seed: u64) -> Self {
        let (watch, token, table, offsets, has_caught_up, is_current, may_be_lost) =
            Default::default();
        Self { filter, seed, watch, token, table, offsets, has_caught_up, is_current, may_be_lost }
    }

    /// Takes up to `count` events, and starts over if it is told to.
    fn follow(&mut self, topic: &Topic, count: usize, counts: &mut Counts) {
        while let Err(error) = self.try_follow(topic, count, counts) {
            let is_explained = error.kind() == ErrorKind::PositionLost && self.may_be_lost;
            assert!(is_explained, "seed {}, {:?}: {error}", self.seed, self.filter);
            counts.lost += 1;
            *self = Self::new(self.filter, self.seed);
        }
    }

    fn try_follow(
        &mut self,
        topic: &Topic,
        count: usize,
        counts: &mut Counts,
    ) -> Result<(), Error> {
        if self.watch.is_none() {
            let token = self.token.as_ref().map(|bytes| WatchToken::from_bytes(bytes).unwrap());
            counts.resumed += u32::from(token.is_some());
            let options = token.into_iter().fold(self.filter.options(topic), WatchOptions::resume);
            (self.watch, self.is_current) = (Some(options.open()?), true);
        }
        for _ in 0..count {
            let watch = self.watch.as_mut().unwrap();
            let event = watch.poll(Duration::ZERO)?;
            self.token = Some(watch.token().to_bytes());
            match event {
                Some(event) => self.apply(topic, event),
                None => {
                    self.check(topic);
                    self.may_be_lost = false;
                    break;
                }
            }
        }
        Ok(())
    }

    fn apply(&mut self, topic: &Topic, event: TableEvent) {
        match event {
            TableEvent::Put(message) => {
                let (key, value) = pair(&message);
                let last = self.offsets.insert(key.clone(), message.offset());
                let may_repeat = self.table.insert(key, value).is_some() && !self.has_caught_up;
                let offset = Some(message.offset());
                let is_in_order = last < offset || (last == offset && may_repeat);
                assert!(is_in_order, "seed {}, {:?}: {message:?}", self.seed, self.filter);
            }
            TableEvent::Removed { key, .. } => _ = self.table.remove(&text(Some(&key))),
            _ => {
                self.has_caught_up = true;
                if self.is_current {
                    self.check(topic);
                }
            }
        }
    }

    fn check(&self, topic: &Topic) {
        assert_eq!(self.table, self.filter.table(topic), "seed {}, {:?}", self.seed, self.filter);
    }
}

/// The sum of the queues' starts, which retention raises.
fn log_starts(topic: &Topic) -> u64 {
    let starts = topic.queues().unwrap().into_iter().map(|queue| queue.position(0).unwrap());
    starts.map(|position| position.offset()).sum()
}

/// Takes a random step, and says whether it has destroyed anything that a client may need.
fn step(rig: &Rig, topic: &Topic, random: &mut Rng, trims: bool) -> bool {
    let (key, value) = (random.u32(10..26).to_string(), random.u16(..).to_string());
    let put = NewMessage::new(&key, &value).tag(["red", "blue"][random.usize(..2)]);
    let starts = log_starts(topic);
    match random.u32(..40) {
        0 | 1 => return topic.compact().unwrap().tombstones_dropped > 0,
        2 => return rig.pass(HOUR).tombstones_dropped > 0 || log_starts(topic) != starts,
        3 => reshape(topic, random),
        4 if trims => {
            let queues = topic.queues().unwrap();
            let holding = queues.iter().find_map(|it| Some((it, *offsets(it).first()?)));
            return holding.is_some_and(|(queue, first)| queue.trim(first + 1).is_ok());
        }
        5..9 => {
            let mut transaction = rig.store.transaction();
            transaction.append(topic, put).delete(topic, random.u32(10..26).to_string());
            transaction.commit().unwrap();
        }
        9..16 => _ = topic.delete(&key).unwrap(),
        16..20 => _ = topic.append(put.ttl(HOUR)).unwrap(),
        _ => _ = topic.append(put).unwrap(),
    }
    false
}

/// Plays histories on topics with these settings. `is_harsh` adds trims and power cuts.
fn play(settings: &str, is_harsh: bool) -> Counts {
    let mut counts = Counts::default();
    for seed in 0..12 {
        let (mut rig, mut random) = (Rig::new(), Rng::with_seed(seed));
        let mut topic = rig.topic(&format!("queues=2 segment.bytes=1KiB {settings}"));
        let mut clients = FILTERS.map(|filter| Client::new(filter, seed));
        for round in 0..40 {
            let mut destroyed = false;
            for _ in 0..if round == 0 { 30 } else { random.u32(..6) } {
                destroyed |= step(&rig, &topic, &mut random, is_harsh);
            }
            let fault = random.u32(..24);
            if fault < 3 {
                clients.iter_mut().for_each(|client| client.watch = None);
                match fault {
                    0 => rig.store.close().unwrap(),
                    1 if is_harsh => (_, destroyed) = (rig.disk.cut_power(Keep::Random), true),
                    _ => rig.disk.kill(),
                }
                topic = rig.open();
            }
            // This writes the tombstones of expired values, which a scan already leaves out.
            let starts = log_starts(&topic);
            destroyed |= rig.pass(Duration::ZERO).tombstones_dropped > 0;
            destroyed |= log_starts(&topic) != starts;
            for client in &mut clients {
                (client.is_current, client.may_be_lost) = (false, client.may_be_lost | destroyed);
                for _ in 0..random.u32(..3) {
                    let count = if random.u32(..4) == 0 { usize::MAX } else { random.usize(..5) };
                    client.follow(&topic, count, &mut counts);
                    client.watch.take_if(|_| random.bool());
                }
            }
        }
        clients.iter_mut().for_each(|client| client.follow(&topic, usize::MAX, &mut counts));
    }
    counts
}

#[test]
fn while_tombstones_are_kept_a_client_has_the_table_and_is_never_lost() {
    let Counts { resumed, lost } = play("delete.retention.ms=30d", false);
    assert!(resumed > 1000 && lost == 0, "{lost} of {resumed}");
}

#[test]
fn when_messages_are_destroyed_a_client_has_the_table_or_is_told_so() {
    for settings in [
        "delete.retention.ms=1h durability=buffered",
        "cleanup.policy=compact,delete retention.ms=2h",
    ] {
        let Counts { resumed, lost } = play(settings, true);
        assert!(lost > 0 && lost * 4 < resumed, "{settings}: {lost} of {resumed}");
    }
}
