//! Random settings, messages, actions and faults.

use std::time::Duration;

use lastword::sim::{Effect, Keep};
use lastword::{
    CleanupPolicy, Compression, Condition, Durability, Reads, Routing, StoreConfig, TopicConfig,
    TransactionOutcome,
};

use super::content::{Content, Draft, Key, marked_value};
use super::dice::Dice;
use super::oracle::Oracle;
use super::step::{
    Action, Aftermath, Change, Ending, Member, Name, Operation, Read, Request, Step, Trouble,
};
use super::time::{ClockFaults, PROBATION};
use super::transaction::INPUT;
use super::world::{Setup, World};

const NAMES: [Name; 2] = ["a", "A"];
const TAGS: [&str; 2] = ["red", "blue"];
const MOST_QUEUES: usize = 9;
/// What a store sets aside of a disk.
const RESERVE: u64 = 512 << 10;

pub fn setup(dice: &mut Dice<'_>) -> Setup {
    let config = StoreConfig::default()
        .compaction_memory_bytes(dice.pick(&[64 << 10, 1 << 20]))
        // Under the middle one, a kill often leaves enough unsynced for recovery to be put off.
        .unsynced_max_bytes(dice.pick(&[1 << 30, 32 << 10, 3000]));
    Setup {
        seed: dice.within(0..=0xffff),
        config,
        reads: if dice.one_in(4) { Reads::Plain } else { Reads::Mapped },
        handles: dice.pick(&[128, 4]),
        constant_hash: dice.one_in(6),
        small_tuning: dice.one_in(2),
        mapped_tails: !dice.one_in(3),
        boot_id: !dice.one_in(5),
        is_async: dice.one_in(3),
        clock_faults: dice.pick(&[ClockFaults::Steps, ClockFaults::None, ClockFaults::Restarts]),
        capacity: dice.one_in(4).then(|| RESERVE + (dice.pick(&[80, 120, 200, 1500]) << 10)),
    }
}

pub struct Generator<'a> {
    dice: Dice<'a>,
    /// Each history has its own number of keys, sizes of values and batches, and rate of trouble.
    keys: u64,
    padding: u64,
    batch: u64,
    calm: usize,
    /// How many of every 16 steps are about transactions.
    transactions: usize,
    serial: u64,
}

impl<'a> Generator<'a> {
    pub fn new(mut dice: Dice<'a>) -> Self {
        let (keys, padding, batch) = match dice.below(64) {
            // Enough keys to outgrow the smallest memory budget.
            63 => (6000, 0, 2000),
            // Enough bytes for stored indexes, and for batches that are stored in pieces.
            55..63 => (30, 20_000, 24),
            _ => (dice.pick(&[3, 12, 40]), dice.pick(&[8, 600]), dice.pick(&[2, 12])),
        };
        let (calm, transactions) = (dice.pick(&[3, 6, 30]), dice.pick(&[0, 2, 4, 7]));
        Self { calm, transactions, dice, keys, padding, batch, serial: 0 }
    }

    pub fn step(&mut self, world: &World) -> Option<Step> {
        // Each check goes through all messages, and under a constant hash each lookup does too.
        // Under the small tuning, dedup reads them all once for every few keys.
        let most_messages = match world.setup {
            Setup { constant_hash: true, .. } => 300,
            Setup { small_tuning: true, .. } => 600,
            _ => 8000,
        };
        if self.dice.is_used_up() || self.serial > most_messages {
            return None;
        }
        let action = self.action(world);
        // A correction of the clock that is never saved cannot be told from time spent off.
        let must_close = matches!(action, Action::Restart(..))
            && world.setup.clock_faults == ClockFaults::Restarts;
        let trouble = (self.dice.one_in(self.calm) && !must_close).then(|| self.trouble(&action));
        // Making room may drop the tombstone by which the model has judged a message's version.
        let makes_room = |it: &Trouble| {
            matches!(it, Trouble::Room(_) | Trouble::Strike { effect: Effect::Full, .. })
        };
        let trouble = trouble.filter(|it| !(makes_room(it) && is_versioned(&action)));
        let stops = action.stops();
        let aftermath =
            if stops || trouble.is_some() { self.aftermath(world) } else { Aftermath::default() };
        Some(Step { action, trouble, aftermath })
    }

    fn action(&mut self, world: &World) -> Action {
        let name = NAMES[usize::from(self.dice.one_in(5))];
        let Some(oracle) = world.topics.get(name) else {
            return Action::Change(name, Change::Create(self.new_config().into()));
        };
        let queue = self.dice.any(oracle.logs.keys().copied()).unwrap();
        if self.dice.below(16) < self.transactions {
            return self.transactional(world, name);
        }
        match self.dice.below(130) {
            0..6 if world.setup.capacity.is_none() => self.versioned_append(world, name),
            0..40 => self.append(world, name, true),
            40..47 => Action::Maintain,
            47..52 => Action::Compact(name, u64::MAX),
            52 => Action::Compact(name, self.dice.skewed(30)),
            53..60 => self.advance(world),
            60 | 124.. => self.disturb_clock(world),
            61..63 => Action::Flush,
            63..68 => Action::Change(name, self.change(world, name)),
            68 => {
                Action::Trim(name, queue, self.offset(oracle, queue).min(oracle.logs[&queue].end))
            }
            69..73 => Action::Read(name, queue, self.read(oracle, queue)),
            73..77 => Action::Get(name, queue, self.key()),
            77..79 => Action::Inspect(name, queue, timestamp(self.dice.within(0..=self.serial))),
            79..81 => Action::Hold(name),
            81..84 => Action::Release,
            84..86 => Action::ReadFromStart(name),
            86 => Action::ReadFromSnapshot(name),
            87..94 => match self.dice.any(0..world.readers.len()) {
                Some(reader) => Action::Resume(reader, self.dice.pick(&[1, 4, usize::MAX])),
                None => Action::ReadFromStart(name),
            },
            94 => Action::Close,
            95..100 => Action::Consume(name, self.dice.pick(&[1, 5, usize::MAX])),
            100..110 => {
                let (member, poll) =
                    (self.dice.below(3) as u8, Member::Poll(self.dice.pick(&[1, 5, usize::MAX])));
                let deeds = [
                    poll,
                    poll,
                    poll,
                    poll,
                    Member::Commit,
                    Member::Commit,
                    Member::Leave,
                    Member::Vanish,
                ];
                Action::Member(name, member, self.dice.pick(&deeds))
            }
            110..118 if !oracle.is_manual() => Action::Mirror(name),
            _ => Action::Crash,
        }
    }

    /// A clock that is ahead is put right before the engine would have to believe it. So is one
    /// that may have started behind, which also looks ahead once it is right.
    fn advance(&mut self, world: &World) -> Action {
        let by = Duration::from_millis(self.dice.skewed(60_000));
        let by = if self.dice.one_in(16) { by + PROBATION } else { by };
        let harmless = world.time.error() < 0 && world.setup.clock_faults == ClockFaults::Steps;
        if world.time.would_be_believed(by) && !harmless {
            return Action::SetClock(0);
        }
        Action::Advance(by)
    }

    fn disturb_clock(&mut self, world: &World) -> Action {
        const YEAR: i64 = 365 * 24 * 3_600_000;
        let size = self.dice.pick(&[YEAR, 3_600_000, 1000]) * self.dice.within(1..=50) as i64;
        let error = if self.dice.one_in(2) { -size } else { size };
        let downtime = Duration::from_millis(self.dice.skewed(100_000));
        match (world.setup.clock_faults, world.time.error(), self.dice.below(3)) {
            (ClockFaults::None, ..) | (ClockFaults::Restarts, 0.., 0) => {
                Action::Restart(downtime, 0)
            }
            (ClockFaults::Restarts, 0, 1) => Action::Restart(downtime, error),
            (_, 0, _) | (ClockFaults::Steps, _, 0) => Action::SetClock(error),
            _ => Action::SetClock(0),
        }
    }

    fn new_config(&mut self) -> TopicConfig {
        let routing = if self.dice.one_in(4) { Routing::Manual } else { Routing::Key };
        let queues = self.dice.pick(&[1, 1, 2, 3]);
        self.config(TopicConfig::default().routing(routing).queues(queues))
    }

    fn config(&mut self, base: TopicConfig) -> TopicConfig {
        use CleanupPolicy::{Compact, CompactAndDelete, Delete};
        let dice = &mut self.dice;
        let mut time = |choices: &[u64]| Duration::from_millis(dice.pick(choices));
        let min_lag = time(&[0, 0, 0, 3000]);
        let max_lag =
            Some(time(&[0, 0, 10, 9000])).filter(|lag| !lag.is_zero()).map(|lag| lag + min_lag);
        let config = base
            .min_compaction_lag(min_lag)
            .max_compaction_lag(max_lag)
            .delete_retention(time(&[0, 0, 2000, 50_000]))
            .flush_interval(time(&[1, 1000]))
            .segment_age(time(&[1 << 30, 1 << 30, 5000]))
            .history(time(&[0, 0, 0, 0, 4000, 100_000]))
            .retention(Some(time(&[1 << 30, 20_000, 500])));
        // The engine refuses a codec that was left out of the build.
        let codecs = [Compression::None, Compression::None, Compression::Lz4, Compression::Zstd];
        let codec =
            Some(dice.pick(&codecs)).filter(|codec| config.compression(*codec).validate().is_ok());
        config
            .compression(codec.unwrap_or(Compression::Lz4))
            .cleanup_policy(dice.pick(&[
                Compact,
                Compact,
                Compact,
                Compact,
                CompactAndDelete,
                Delete,
            ]))
            .durability(dice.pick(&[
                Durability::Sync,
                Durability::Sync,
                Durability::Interval,
                Durability::Buffered,
            ]))
            .segment_bytes(dice.pick(&[1 << 10, 1 << 10, 6 << 10, 200 << 10]).max(self.batch * 8))
            .min_cleanable_dirty_ratio(dice.pick(&[0.5, 0.0, 0.9]))
            .retention_bytes(dice.pick(&[None, None, Some(3000)]))
            .history_versions(dice.pick(&[1, 1, 1, 1, 2, 3]))
            .index_ordered(dice.one_in(3))
    }

    fn change(&mut self, world: &World, name: Name) -> Change {
        let oracle = &world.topics[name];
        let open: Vec<u32> = oracle.open_queues().collect();
        let (queue, fresh) = (self.dice.pick(&open), self.dice.below(5) as u32);
        let mut lineage = world.topic(name).unwrap().lineage().unwrap();
        lineage.retain(|queue| queue.children.is_empty());
        lineage.sort_by_key(|queue| queue.hash_range.start);
        let neighbours = self
            .dice
            .any(lineage.windows(2))
            .map(|pair| Change::Merge(pair[0].queue, pair[1].queue));
        let has_room = oracle.logs.len() < MOST_QUEUES;
        match (self.dice.below(16), oracle.is_manual()) {
            (0..5, false) if has_room => Change::Split(queue),
            (5..10, false) if has_room => neighbours.unwrap_or(Change::Split(queue)),
            (0..5, true) if !open.contains(&fresh) => Change::AddQueue(fresh),
            (5..8, true) if open.len() > 1 => Change::DropQueue(queue),
            (15, _) => Change::Delete,
            _ => Change::Alter(self.config(oracle.config).into()),
        }
    }

    fn key(&mut self) -> Key {
        match self.dice.within(0..=self.keys) {
            0 => Key::new(),
            number => format!("k{number}").into(),
        }
    }

    fn content(&mut self, world: &World) -> Content {
        self.serial += 1;
        let (key, dice) = (Some(self.key()), &mut self.dice);
        let value = match dice.below(16) {
            0..12 => Some(marked_value(self.serial, dice.skewed(self.padding) as usize)),
            12 => Some(Vec::new()),
            _ => None,
        };
        let plain = Content { key, value, timestamp: timestamp(self.serial), ..Content::default() };
        match dice.below(16) {
            12 | 13 => Content { tag: Some(dice.pick(&TAGS).into()), ..plain },
            14 => Content {
                headers: vec![(b"h".into(), None), (b"h".into(), Some(b"v".into()))],
                ..plain
            },
            15 if !plain.is_tombstone() => match (world.setup.clock_faults, dice.skewed(20_000)) {
                (ClockFaults::Restarts, _) => plain,
                (ClockFaults::None, ttl) if dice.one_in(2) => {
                    Content { expires: Some((world.now() + ttl) as i64), ..plain }
                }
                (_, ttl) => plain.with_ttl(ttl, &world.time),
            },
            _ => plain,
        }
    }

    fn append(&mut self, world: &World, name: Name, may_have_condition: bool) -> Action {
        let (oracle, topic, count) =
            (&world.topics[name], world.topic(name).unwrap(), 1 + self.dice.skewed(self.batch));
        let keys_are_costly = world.setup.constant_hash || world.setup.small_tuning;
        let count = if keys_are_costly { count.min(24) } else { count };
        let draft = |_| Draft { content: self.content(world), condition: None };
        let mut drafts: Vec<Draft> = (0..count).map(draft).collect();
        let owner =
            |draft: &Draft| topic.queue_for(draft.content.key.as_ref().unwrap()).unwrap().number();
        let queue = if oracle.is_manual() {
            self.dice.any(oracle.open_queues()).unwrap()
        } else if self.dice.one_in(2) {
            return Action::Append(name, None, drafts);
        } else {
            let queue = owner(&drafts[0]);
            drafts.retain(|draft| owner(draft) == queue);
            queue
        };
        let Draft { content, condition } = drafts.last_mut().unwrap();
        if may_have_condition && self.dice.one_in(4) {
            *condition = Some(self.condition(oracle, queue, content));
        } else if may_have_condition && !oracle.compacts() && self.dice.one_in(4) {
            // A time to live needs a key, and is noted in a header.
            (content.key, content.expires, content.headers) = (None, None, Vec::new());
            content.value.get_or_insert_default();
        }
        Action::Append(name, Some(queue), drafts)
    }

    fn condition(&mut self, oracle: &Oracle, queue: u32, content: &Content) -> Condition {
        let latest = oracle.latest(&oracle.cell(queue, content.key.as_ref().unwrap()));
        let offset = latest.map_or(0, |((_, offset), _)| offset);
        self.dice.pick(&[
            Condition::Absent,
            Condition::Offset(offset),
            Condition::Offset(offset + 1),
        ])
    }

    fn transactional(&mut self, world: &World, name: Name) -> Action {
        if !world.topics.contains_key(INPUT) {
            return Action::Change(INPUT, Change::Create(TopicConfig::default().into()));
        }
        match self.dice.below(10) {
            0..3 => {
                let operations = self.operations(world);
                Action::Transact(operations, self.dice.one_in(2).then_some(self.serial))
            }
            3 => Action::TransactAsMember(name, self.dice.below(3) as u8, self.operations(world)),
            _ => {
                let producer = u8::from(self.dice.one_in(3));
                Action::Producer(producer, self.request(world, name, producer))
            }
        }
    }

    /// The first is a write. Making room could change what a condition is judged by.
    fn operations(&mut self, world: &World) -> Vec<Operation> {
        let is_conditional = world.setup.capacity.is_none() && self.dice.one_in(2);
        let names: Vec<_> = NAMES.into_iter().filter(|it| world.topics.contains_key(it)).collect();
        let count = 1 + self.dice.skewed(self.batch.min(20) + 3);
        let operation = |index| {
            let (name, content) = (self.dice.pick(&names), self.content(world));
            let (oracle, key) = (&world.topics[name], content.key.as_ref().unwrap());
            let queue = match oracle.is_manual() {
                true => self.dice.any(oracle.open_queues()).unwrap(),
                false => world.topic(name).unwrap().queue_for(key).unwrap().number(),
            };
            let value = oracle.get(&oracle.cell(queue, key), world.now());
            let met = value.map_or(Condition::Absent, |((_, offset), _)| Condition::Offset(offset));
            let condition = match self.dice.below(12) {
                0..5 if is_conditional => Some(met),
                5 if is_conditional => Some(self.condition(oracle, queue, &content)),
                _ => None,
            };
            let is_write = index == 0 || condition.is_none() || self.dice.one_in(2);
            let queue = (oracle.is_manual() || self.dice.one_in(4)).then_some(queue);
            Operation { name, queue, draft: Draft { content, condition }, is_write }
        };
        (0..count).map(operation).collect()
    }

    fn request(&mut self, world: &World, name: Name, producer: u8) -> Request {
        let timeout = Duration::from_millis(self.dice.pick(&[900_000, 20_000, 50]));
        let Some(producer) = world.producers.get(&producer).filter(|it| it.is_started) else {
            return Request::Start(timeout);
        };
        match self.dice.below(20) {
            0..3 if producer.began.is_some() => Request::End(TransactionOutcome::Committed),
            3..5 if producer.began.is_some() => Request::EndEpoch(TransactionOutcome::Committed),
            5..7 if producer.began.is_some() => Request::End(TransactionOutcome::Aborted),
            7 if producer.began.is_some() => Request::EndEpoch(TransactionOutcome::Aborted),
            8 => Request::Start(timeout),
            9 if producer.fenced.is_some() => Request::CommitFenced,
            10 | 11 => {
                self.serial += 1;
                Request::Offset(self.serial)
            }
            _ => {
                let Action::Append(_, queue, mut drafts) = self.append(world, name, false) else {
                    unreachable!()
                };
                let topic = world.topic(name).unwrap();
                let owner = |it: &Draft| topic.queue_for(it.content.key.as_ref().unwrap()).unwrap();
                let number = queue.unwrap_or_else(|| owner(&drafts[0]).number());
                drafts.retain(|draft| queue.is_some() || owner(draft).number() == number);
                Request::Send(name, number, drafts)
            }
        }
    }

    /// Some of its messages come late.
    fn versioned_append(&mut self, world: &World, name: Name) -> Action {
        let Action::Append(_, queue, mut drafts) = self.append(world, name, false) else {
            unreachable!()
        };
        for Draft { content, .. } in &mut drafts {
            content.timestamp -= self.dice.pick(&[0, 0, 1 << 20, 2 << 20]);
        }
        if queue.is_none() || !self.dice.one_in(3) {
            return Action::AppendNewer(name, queue, drafts);
        }
        drafts.last_mut().unwrap().condition = Some(Condition::Newer);
        Action::Append(name, queue, drafts)
    }

    /// Near some message that the queue has had, or near its end.
    fn offset(&mut self, oracle: &Oracle, queue: u32) -> u64 {
        let log = &oracle.logs[&queue];
        self.dice.any(log.entries.keys().copied().chain([log.end])).unwrap()
            + self.dice.within(0..=1)
    }

    fn read(&mut self, oracle: &Oracle, queue: u32) -> Read {
        Read {
            offset: self.offset(oracle, queue),
            max_messages: self.dice.pick(&[usize::MAX, 1, 7]),
            max_bytes: self.dice.pick(&[1 << 20, 1, 300]),
            tag: self.dice.one_in(4).then(|| self.dice.pick(&TAGS)),
        }
    }

    fn keep(&mut self) -> Keep {
        self.dice.pick(&[Keep::Random, Keep::Random, Keep::Random, Keep::Nothing, Keep::Everything])
    }

    fn trouble(&mut self, during: &Action) -> Trouble {
        let most = match during {
            Action::Compact(..) | Action::Maintain | Action::Crash => 250,
            Action::Change(..) | Action::Close | Action::Restart(..) => 60,
            _ if during.is_transactional() => 40,
            _ => 15,
        };
        let after = self.dice.skewed(most).max(self.dice.skewed(most));
        let (effect, times) = match self.dice.below(12) {
            0..5 => (Effect::PowerCut(self.keep()), 1),
            5 | 6 => (Effect::Kill, 1),
            7 => return Trouble::Room(self.dice.skewed(20_000)),
            _ => {
                let effect = self.dice.pick(&[
                    Effect::Fail,
                    Effect::Fail,
                    Effect::FailPartway,
                    Effect::Full,
                ]);
                (effect, self.dice.pick(&[1, 1, 3, u64::MAX]))
            }
        };
        Trouble::Strike { effect, after, times }
    }

    fn aftermath(&mut self, world: &World) -> Aftermath {
        let names: Vec<Name> =
            world.topics.keys().copied().filter(|it| *it != INPUT && self.dice.one_in(2)).collect();
        let ending = match self.dice.below(8) {
            0..3 => Ending::Reopen,
            3 => Ending::Close,
            4 => Ending::Kill,
            5 => Ending::Remount(self.keep()),
            _ => Ending::PowerCut(self.keep()),
        };
        Aftermath {
            appends: names.into_iter().map(|name| self.append(world, name, false)).collect(),
            ending,
            evict: self.dice.one_in(6),
            relapses: (0..self.dice.skewed(3)).map(|_| self.trouble(&Action::Crash)).collect(),
        }
    }
}

/// Timestamps that tell messages apart, and often run backwards.
fn timestamp(serial: u64) -> i64 {
    (serial ^ 5) as i64
}

fn is_versioned(action: &Action) -> bool {
    match action {
        Action::Append(.., drafts) => {
            drafts.iter().any(|it| it.condition == Some(Condition::Newer))
        }
        Action::Transact(operations, _) | Action::TransactAsMember(.., operations) => {
            operations.iter().any(|it| it.draft.condition.is_some())
        }
        _ => matches!(action, Action::AppendNewer(..)),
    }
}
