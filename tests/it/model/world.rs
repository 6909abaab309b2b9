//! A store on a simulated machine, side by side with its model.

use std::collections::{BTreeMap, VecDeque};

use lastword::sim::{Counts, Effect, Fault, Operation, OperationKind, SimDisk};
use lastword::{
    ErrorKind, Isolation, OpenOptions, Queue, ReadOptions, Reads, Result, Store, StoreConfig, Topic,
};

use super::audience::Audience;
use super::content::Content;
use super::judge::{Excuses, Judge, Seen};
use super::look::Held;
use super::mirror::Mirror;
use super::oracle::{Oracle, Tick};
use super::producer::Producer;
use super::reader::Reader;
use super::step::{Action, Change, Name, Request, Step, Trouble};
use super::time::{ClockFaults, Time};
use super::transaction::InDoubt;

const DIRECTORY: &str = "var/data";

/// What stays the same throughout a history.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub seed: u64,
    pub config: StoreConfig,
    pub reads: Reads,
    /// The most descriptors and mappings that the store keeps.
    pub handles: usize,
    pub constant_hash: bool,
    /// Whether the engine's thresholds are so low that a short history overflows them.
    pub small_tuning: bool,
    pub mapped_tails: bool,
    pub boot_id: bool,
    /// Whether consumers, watches and appends to a whole topic are futures.
    pub is_async: bool,
    pub clock_faults: ClockFaults,
    /// The size of the disk, if it is small enough to matter.
    pub capacity: Option<u64>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            seed: 0,
            config: StoreConfig::default(),
            reads: Reads::Mapped,
            handles: 128,
            constant_hash: false,
            small_tuning: false,
            mapped_tails: true,
            boot_id: true,
            is_async: false,
            clock_faults: ClockFaults::None,
            capacity: None,
        }
    }
}

pub struct World {
    pub disk: SimDisk,
    pub(super) time: Time,
    pub(super) setup: Setup,
    pub(super) store: Option<Store>,
    pub(super) topics: BTreeMap<Name, Oracle>,
    /// A change of unknown outcome, which the next restart decides.
    pub(super) undecided: Option<(Name, Change)>,
    pub(super) in_doubt: Option<InDoubt>,
    pub(super) producers: BTreeMap<u8, Producer>,
    /// A producer's request that got no answer.
    pub(super) interrupted: Option<(u8, Request)>,
    /// The offset that transactions have last committed.
    pub(super) ledger: Option<u64>,
    pub(super) readers: Vec<Reader>,
    pub(super) audiences: BTreeMap<Name, Audience>,
    pub(super) mirrors: BTreeMap<Name, Mirror>,
    pub(super) held: VecDeque<Held>,
    pub(super) excuses: Excuses,
    pub(super) tick: Tick,
    /// The number of crashes before the store was opened.
    opened_after: u64,
    /// The number of power cuts before the last audit.
    pub(super) power_cuts_seen: u64,
    /// Whether the last open left some queue's recovery for later.
    pub recovery_put_off: bool,
    /// Whether a write of some queue's marks was torn since the store was opened. They may then
    /// no longer show that a kill lost nothing.
    pub(super) marks_torn: bool,
}

fn crashes(counts: Counts) -> u64 {
    counts.kills + counts.power_cuts
}

fn tears_marks(trouble: Trouble, operations: &[Operation]) -> bool {
    let Trouble::Strike { effect: Effect::FailPartway, after, times } = trouble else {
        return false;
    };
    let fallible = operations.iter().filter(|it| it.kind() != OperationKind::MappedWrite);
    let mut struck = fallible.skip(after as usize).take(times as usize);
    struck.any(|it| it.kind() == OperationKind::Write && it.path().ends_with("marks"))
}

impl World {
    /// A world with a new, empty store.
    pub fn new(setup: Setup) -> Self {
        let mut world = Self::without_store(setup);
        world.open().unwrap();
        world
    }

    /// A world whose first recovery makes the store.
    pub fn without_store(setup: Setup) -> Self {
        let disk = SimDisk::new(setup.seed);
        let disk = if setup.mapped_tails { disk } else { disk.without_mapped_tails() };
        Self {
            disk: if setup.boot_id { disk } else { disk.without_boot_id() },
            time: Time::new(),
            setup,
            store: None,
            topics: BTreeMap::new(),
            undecided: None,
            in_doubt: None,
            producers: BTreeMap::new(),
            interrupted: None,
            ledger: None,
            readers: Vec::new(),
            audiences: BTreeMap::new(),
            mirrors: BTreeMap::new(),
            held: VecDeque::new(),
            excuses: Excuses::default(),
            tick: 0,
            opened_after: 0,
            power_cuts_seen: 0,
            recovery_put_off: false,
            marks_torn: false,
        }
    }

    fn options(&self) -> OpenOptions {
        let Setup { config, reads, handles, constant_hash, .. } = self.setup;
        let options = Store::options().disk(&self.disk).clock(&self.time.clock).reads(reads);
        let options = options.max_open_files(handles).max_mappings(handles);
        let options = options.config(move |_| config.compaction_threads(0));
        let options = if self.setup.small_tuning { options.small_tuning() } else { options };
        if constant_hash { options.constant_key_hash() } else { options }
    }

    pub(super) fn open(&mut self) -> Result<()> {
        self.opened_after = crashes(self.disk.counts());
        self.store = Some(self.options().open(DIRECTORY)?);
        Ok(())
    }

    /// Whether the process that opened the store has ended, so that nobody hears its answers.
    pub(super) fn is_dead(&self) -> bool {
        crashes(self.disk.counts()) != self.opened_after
    }

    pub(super) fn store(&self) -> &Store {
        self.store.as_ref().unwrap()
    }

    pub(super) fn topic(&self, name: Name) -> Result<Topic> {
        self.store().topic(name)
    }

    pub(super) fn queue(&self, name: Name, queue: u32) -> Result<Queue> {
        self.topic(name)?.queue(queue)
    }

    pub(super) fn oracle(&mut self, name: Name) -> &mut Oracle {
        self.topics.get_mut(name).unwrap()
    }

    /// The true time, whatever the engine's clock shows.
    pub(super) fn now(&self) -> u64 {
        self.time.now()
    }

    /// What an append to the topic can name as its queue, if there is such a topic.
    pub fn some_queue(&self, name: Name) -> Option<Option<u32>> {
        self.topics
            .get(name)
            .map(|oracle| oracle.open_queues().next().filter(|_| oracle.is_manual()))
    }

    /// Performs an action unchecked, and returns its operations that change the disk.
    pub fn operations_of(&mut self, action: &Action) -> Vec<Operation> {
        let (_, operations) = self.disk.clone().record(|| self.perform(action).unwrap());
        operations.into_iter().filter(|operation| operation.kind().changes_disk()).collect()
    }

    /// Takes one step, and says whether its trouble struck.
    pub fn take(&mut self, step: &Step) -> bool {
        self.tick += 1;
        let is_tight = self.setup.capacity.is_some()
            || matches!(
                step.trouble,
                Some(Trouble::Room(_) | Trouble::Strike { effect: Effect::Full, .. })
            );
        let writes = step.action.is_transactional()
            || matches!(step.action, Action::Append(..) | Action::Compact(..) | Action::Maintain);
        self.excuses.made_room |= is_tight && writes;
        let struck = self.under(step.trouble, |world| {
            let done = world.perform(&step.action);
            if let (Err(refusal), Action::Append(..), None) = (&done, &step.action, step.trouble) {
                world.check_no_room_can_be_made(refusal);
            }
            done
        });
        if struck || step.action.stops() {
            self.excuses.may_skip |= struck;
            // Making room could compact away all that tells the outcome of a transaction.
            let keeps_appends = !is_tight || self.in_doubt.is_none();
            let mut aftermath = step.aftermath.clone();
            aftermath.appends.retain(|_| keeps_appends);
            self.excuses.made_room |= is_tight && !aftermath.appends.is_empty();
            self.recover(&aftermath);
        } else {
            self.check_outcome(&step.action);
        }
        // The checks may have had a marker synced.
        self.follow_markers();
        assert_eq!(self.disk.violations(), [""; 0]);
        struck
    }

    /// Runs `work` under `trouble`, and says whether that or a small disk struck. Only then may the
    /// work fail, and never by calling the store damaged.
    pub(super) fn under(
        &mut self,
        trouble: Option<Trouble>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> bool {
        let before = self.disk.counts().faults;
        let is_limited = self.setup.capacity.is_some() || matches!(trouble, Some(Trouble::Room(_)));
        self.disk.set_capacity(self.setup.capacity);
        match trouble {
            Some(Trouble::Strike { effect, after, times }) => {
                // A crash before a read is the same as one before the next change.
                let crashes = matches!(effect, Effect::Kill | Effect::PowerCut(_));
                let counts =
                    move |operation: &Operation| !crashes || operation.kind().changes_disk();
                self.disk.inject(Fault::new(effect).when(counts).after(after).times(times));
            }
            Some(Trouble::Room(bytes)) => {
                self.disk.set_capacity(Some(self.disk.used_bytes() + bytes))
            }
            None => {}
        }
        let (result, operations) = self.disk.clone().record(|| work(self));
        self.marks_torn |= trouble.is_some_and(|trouble| tears_marks(trouble, &operations));
        self.disk.heal();
        self.disk.set_capacity(None);
        // The engine refuses a write before the disk would.
        let is_full = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull);
        let struck = self.disk.counts().faults != before || (is_limited && is_full);
        if let Err(error) = result {
            let fits = matches!(
                error.kind(),
                ErrorKind::Io | ErrorKind::DiskFull | ErrorKind::QueueFailed
            );
            assert!(struck && (fits || self.is_dead()), "{error:?}");
        }
        struck
    }

    pub(super) fn perform(&mut self, action: &Action) -> Result<()> {
        match *action {
            Action::Append(name, queue, ref drafts) => self.append(name, queue, drafts)?,
            Action::AppendNewer(name, queue, ref drafts) => {
                self.append_newer(name, queue, drafts)?
            }
            Action::Transact(ref operations, offset) => self.transact(operations, offset)?,
            Action::TransactAsMember(name, member, ref operations) => {
                self.transact_as_member(name, member, operations)?
            }
            Action::Producer(producer, ref request) => self.act_as_producer(producer, request)?,
            Action::Change(name, ref change) => self.change(name, change)?,
            Action::Trim(name, queue, offset) => self.trim(name, queue, offset)?,
            Action::Flush => self.flush()?,
            Action::Compact(name, reports) => self.compact(name, reports)?,
            Action::Maintain => self.maintain()?,
            Action::Advance(by) => self.time.clock.advance(by),
            Action::SetClock(error) => {
                self.time.set_error(error);
                assert_eq!(self.store().now(), self.time.clock.wall());
            }
            Action::Restart(downtime, error) => {
                let closed = self.close();
                self.time.restart(downtime, error);
                closed?;
            }
            Action::Read(name, queue, ref read) => self.check_read(name, queue, read)?,
            Action::Get(name, queue, ref key) => self.check_get(name, queue, key)?,
            Action::Inspect(name, queue, timestamp) => self.inspect(name, queue, timestamp)?,
            Action::Hold(name) => self.hold(name)?,
            Action::Release => self.release()?,
            Action::ReadFromStart(name) => self.read_from_start(name)?,
            Action::ReadFromSnapshot(name) => self.read_from_snapshot(name)?,
            Action::Resume(reader, messages) => self.resume(reader, messages)?,
            Action::Consume(name, max) => self.consume(name, max)?,
            Action::Member(name, member, deed) => self.act_as_member(name, member, deed)?,
            Action::Mirror(name) => self.mirror(name)?,
            Action::Close => self.close()?,
            Action::Crash => {}
        }
        Ok(())
    }

    /// After an action that met no trouble, checks that it did no more and no less than it should.
    fn check_outcome(&mut self, action: &Action) {
        self.observe_producers();
        self.resolve_member(true);
        if self.excuses.made_room
            || matches!(
                action,
                Action::Change(..) | Action::Trim(..) | Action::Compact(..) | Action::Maintain
            )
        {
            self.audit();
        } else {
            self.follow_markers();
        }
        match *action {
            Action::Compact(name, u64::MAX) => self.check_compacted(name),
            Action::Maintain => {
                self.check_deadlines();
                self.check_timeouts();
            }
            _ if action.is_transactional() => {
                self.check_tables();
                self.check_ledger();
            }
            _ => {}
        }
    }

    /// Reads all that the store holds, and compares it with the model.
    pub(super) fn audit(&mut self) {
        assert!(self.store().topic_names().unwrap().iter().eq(self.topics.keys()));
        let (now, excuses) = (self.now(), std::mem::take(&mut self.excuses));
        for (name, oracle) in &mut self.topics {
            let topic = self.store.as_ref().unwrap().topic(name).unwrap();
            let queues = topic.queues().unwrap();
            assert!(queues.iter().map(Queue::number).eq(oracle.logs.keys().copied()), "{queues:?}");
            let seen = queues.iter().map(|queue| (queue.number(), scan(queue))).collect();
            let excuses = excuses.for_topic(name);
            let (clock_error, tick) = (self.time.error(), self.tick);
            Judge { seen: &seen, excuses, now, clock_error, tick }.reconcile(oracle);
            super::change::check_shape(&topic, oracle);
        }
    }

    /// Has the engine check every byte of its files.
    pub fn verify(&self) {
        let report = self.options().verify(DIRECTORY, None).unwrap();
        assert!(report.is_sound(), "{report:?}");
    }

    /// Checks the log and the table through every way of reading them.
    pub fn check_everything(&mut self) {
        self.time.set_error(0);
        self.audit();
        while !self.held.is_empty() {
            self.release().unwrap();
        }
        self.check_tables();
        self.check_ledger();
        self.verify();
        for name in self.mirrors.keys().copied().collect::<Vec<_>>() {
            self.mirror(name).unwrap();
        }
        for reader in (0..self.readers.len()).rev() {
            self.resume(reader, usize::MAX).unwrap();
        }
        for name in self.audiences.keys().copied().collect::<Vec<_>>() {
            self.consume(name, usize::MAX).unwrap();
            self.drain(name).unwrap();
        }
    }
}

fn read_all(queue: &Queue, isolation: Isolation) -> (BTreeMap<u64, Content>, u64) {
    let options = ReadOptions::default().isolation(isolation);
    let read = queue.read(0, options.max_bytes(usize::MAX)).unwrap();
    if !read.is_caught_up() {
        panic!("{queue:?} stops early: {:?}", queue.read(read.next_offset(), options));
    }
    assert!(read.iter().is_sorted_by(|a, b| a.offset() < b.offset()), "{read:?}");
    (read.iter().map(|message| (message.offset(), Content::of(message))).collect(), read.end())
}

fn scan(queue: &Queue) -> Seen {
    let (ends, open) = (queue.offsets().unwrap(), queue.open_transactions().unwrap().len());
    let (mut messages, last_stable) = read_all(queue, Isolation::Committed);
    let (mut hidden, end) = read_all(queue, Isolation::Uncommitted);
    assert_eq!((last_stable, end), (ends.last_stable, ends.end));
    for (offset, content) in &messages {
        assert_eq!(hidden.remove(offset).as_ref(), Some(content), "{queue:?} at {offset}");
    }
    // Behind an open transaction, only a count tells a committed message from a hidden one.
    for (offset, content) in hidden.split_off(&last_stable) {
        let is_committed = queue.count(offset..offset + 1).unwrap() == 1;
        if is_committed { &mut messages } else { &mut hidden }.insert(offset, content);
    }
    Seen { ends, messages, hidden, open }
}
