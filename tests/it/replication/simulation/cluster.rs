//! A host as small as can be: three replicas, elections by the longest log, and commit by majority.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use lastword::TransactionOutcome::{Aborted, Committed};
use lastword::sim::{Effect, Fault, Keep, SimClock};
use lastword::{AppendOptions, ErrorKind, NewMessage, ProducerSequence, Result, TransactionId};

use super::model::{Entry, Outcomes, Progress, Reader, open_in, outcomes_in, table_of};
use super::{ALL, Node};
use crate::replication::sent;
use crate::support::rig::{Rig, scanned, table};

/// How often each thing happened.
pub type Tally = BTreeMap<&'static str, u32>;

/// Each transaction has a producer of its own, whose id is above this one and is its number.
const FIRST_PRODUCER: u64 = 100;

fn transaction_id(number: u64) -> TransactionId {
    TransactionId { source: number, number: 1 }
}

struct Machine {
    node: Node,
    /// What it has written, or may have before a crash.
    log: Vec<Entry>,
    /// Whether it has made its log agree with the present leader's.
    agrees: bool,
    /// How far it has told the leader that it is synced.
    reported: u64,
    /// How many more turns to fetch it misses.
    lag: u32,
}

pub struct Cluster<'a> {
    rng: Rng,
    clock: SimClock,
    machines: Vec<Machine>,
    leader: Option<usize>,
    epoch: u32,
    /// Where the leader's own messages begin.
    epoch_start: u64,
    committed: Vec<Entry>,
    /// The host's decisions, and the number of transactions that it has begun.
    outcomes: Outcomes,
    transactions: u64,
    /// Whether the host keeps every tombstone and marker, so that nobody may ever be lost.
    keeps_tombstones: bool,
    /// One reads from the leader, and remembers its epoch. The other reads from anyone.
    readers: (Reader, u32, Reader),
    tally: &'a mut Tally,
}

impl<'a> Cluster<'a> {
    pub fn new(seed: u64, tally: &'a mut Tally) -> Self {
        let (mut rng, clock) = (Rng::with_seed(seed), SimClock::new());
        let keeps_tombstones = seed.is_multiple_of(4);
        let mut machine = || {
            let settings = format!(
                "durability={} compression.type={} segment.bytes={} delete.retention.ms={}",
                ["sync", "interval", "buffered"][rng.usize(..3)],
                ["none", "lz4"][rng.usize(..2)],
                1024 << rng.u32(..3),
                [0, 20_000][rng.usize(..2)],
            );
            let rig = Rig { clock: clock.clone(), ..Rig::with(|options| options.clock(&clock)) };
            let node = Node::on(rig, &settings).fork(rng.u64(..));
            node.replica.follow(0).unwrap();
            node.replica.set_tombstone_bound(keeps_tombstones.then_some(0)).unwrap();
            node.replica.set_marker_bound(keeps_tombstones.then_some(0)).unwrap();
            Machine { node, log: Vec::new(), agrees: false, reported: 0, lag: 0 }
        };
        let machines = vec![machine(), machine(), machine()];
        let (leader, epoch, epoch_start, committed, readers, outcomes) = Default::default();
        Self {
            rng,
            clock,
            machines,
            leader,
            epoch,
            epoch_start,
            committed,
            outcomes,
            transactions: 0,
            keeps_tombstones,
            readers,
            tally,
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn step(&mut self) {
        let (Some(leader), any) = (self.leader, self.rng.usize(..3)) else {
            return self.elect();
        };
        match self.rng.u32(..100) {
            0..18 => self.at_risk(leader, Self::append),
            18..25 => self.at_risk(leader, Self::end_transaction),
            25..55 => self.at_risk(any, Self::fetch),
            55..68 => self.at_risk(any, Self::report),
            68..73 => self.at_risk(any, |all, at| all.node(at).topic.compact().map(drop)),
            73..80 => {
                self.clock.advance(Duration::from_secs(self.rng.u64(..15)));
                self.at_risk(any, |all, at| all.node(at).rig.store.maintain().map(drop));
            }
            80..83 => self.restart(any),
            83..86 => self.leader = None,
            86..88 => self.machines[any].lag = self.rng.u32(..20),
            88 => self.leave_behind(leader, any),
            _ => self.read(leader, any),
        }
        self.check(any);
    }

    /// Lets everyone catch up, and checks that they end equal.
    pub fn settle(&mut self) {
        self.elect();
        let leader = self.leader.unwrap();
        self.leave_behind(leader, leader);
        assert_eq!(self.committed, self.machines[leader].log);
        for at in 0..3 {
            self.node(at).topic.compact().unwrap();
            self.machines[at].node.restart();
            assert_eq!(table(&self.node(at).topic), table_of(&self.committed, &self.outcomes));
            assert_eq!(self.node(at).queue.open_transactions().unwrap(), []);
            assert_eq!(self.node(at).disk().violations(), Vec::<String>::new());
            (0..2).for_each(|_| {
                _ = self.readers.0.read(
                    &self.machines[at].node,
                    ALL,
                    (&self.committed, &self.outcomes),
                )
            });
        }
    }

    /// Two machines go on without the third: they end what is open, and the leader compacts. If
    /// that is `absent`, all three do.
    fn leave_behind(&mut self, leader: usize, absent: usize) {
        let present: Vec<_> = (0..3).filter(|at| *at != absent || *at == leader).collect();
        self.append(leader).unwrap();
        self.commit_on(leader, &present);
        self.node(leader).queue.flush().unwrap();
        while !open_in(&self.machines[leader].log).is_empty() {
            self.end_transaction(leader).unwrap();
        }
        self.commit_on(leader, &present);
        self.node(leader).topic.compact().unwrap();
    }

    /// Has these machines commit all that the leader has.
    fn commit_on(&mut self, leader: usize, machines: &[usize]) {
        let end = self.machines[leader].log.len() as u64;
        while machines.iter().any(|at| self.node(*at).ends().end < end) {
            machines.iter().try_for_each(|at| self.fetch(*at).and(self.report(*at))).unwrap();
        }
    }

    fn node(&self, at: usize) -> &Node {
        &self.machines[at].node
    }

    /// Does `work` on a machine, and now and then its disk fails or its power goes in the middle.
    fn at_risk(&mut self, at: usize, work: impl FnOnce(&mut Self, usize) -> Result<()>) {
        let (effect, what) = match self.rng.u32(..40) {
            0 | 1 => (Effect::PowerCut(Keep::Random), "power cuts in mid-call"),
            2 => (Effect::FailPartway, "failed disk operations"),
            _ => return work(self, at).unwrap(),
        };
        let fault = Fault::new(effect).when(|operation| operation.kind().changes_disk());
        self.machines[at].node.disk().inject(fault.after(self.rng.u64(..12)));
        if work(self, at).is_err() {
            self.count(what);
        }
        let node = &mut self.machines[at].node;
        node.disk().heal();
        if effect == Effect::FailPartway {
            node.queue.reopen().and_then(|()| node.queue.flush()).unwrap();
        } else {
            node.cut_power(Keep::Random);
        }
        self.rejoin(at);
    }

    fn restart(&mut self, at: usize) {
        match self.rng.u32(..4) {
            0 => self.node(at).rig.store.close().unwrap(),
            1 => self.node(at).disk().kill(),
            2 => self.node(at).disk().cut_power(Keep::Nothing),
            _ => self.node(at).disk().cut_power(Keep::Random),
        }
        self.machines[at].node.open();
        self.rejoin(at);
    }

    fn rejoin(&mut self, at: usize) {
        let machine = &mut self.machines[at];
        let written = machine.node.ends().written;
        assert!(written >= machine.reported, "it has lost what it had synced");
        assert!(written <= machine.log.len() as u64, "it has offsets from nowhere");
        machine.log.truncate(written as usize);
        machine.agrees = false;
        self.leader = self.leader.filter(|leader| *leader != at);
        self.count("restarts");
    }

    /// Two of the three vote. The third may be the old leader, who does not know.
    fn elect(&mut self) {
        self.epoch += 1;
        let absent = self.rng.usize(..3);
        let voters = (0..3).filter(|at| *at != absent);
        let last = |at: &usize| self.node(*at).replica.end_of_epoch(u32::MAX).unwrap();
        let leader = voters.clone().max_by_key(|at| (last(at).epoch, last(at).end)).unwrap();
        for at in voters {
            self.node(at).replica.follow(self.epoch).unwrap();
        }
        self.node(leader).replica.lead(self.epoch).unwrap();
        self.machines
            .iter_mut()
            .for_each(|machine| (machine.agrees, machine.reported) = (false, 0));
        let Machine { log, agrees, node, .. } = &mut self.machines[leader];
        assert!(log.starts_with(&self.committed), "a committed message is lost");
        (self.leader, self.epoch_start, *agrees) = (Some(leader), log.len() as u64, true);
        let noted = log.iter().rev().find_map(|entry| entry.host_value.clone());
        assert_eq!(node.noted(), noted);
        for (sequence, offsets) in log.iter().rev().filter_map(|entry| entry.sent.clone()).take(5) {
            let retry = node.send(0, sequence, offsets.clone().count()).unwrap();
            assert_eq!(retry, offsets);
        }
        // It must know of every marker, or the host would be asked about one that it has forgotten.
        let open = node.queue.open_transactions().unwrap();
        assert_eq!(open.iter().map(|it| it.id.source).collect::<BTreeSet<_>>(), open_in(log));
        self.count("elections");
        if !open.is_empty() {
            self.count("elections with an open transaction");
        }
    }

    /// The transaction that the leader's next append belongs to, if any. It may begin with that.
    fn pick_transaction(&mut self, at: usize) -> Option<u64> {
        let mut open = open_in(&self.machines[at].log);
        open.retain(|number| !self.outcomes.contains_key(number));
        match self.rng.u32(..6) {
            0 if open.len() < 2 => {
                self.transactions += 1;
                Some(FIRST_PRODUCER + self.transactions)
            }
            1 => self.rng.choice(open),
            _ => None,
        }
    }

    /// Decides about a transaction that the leader has open, unless the host has done so before.
    fn end_transaction(&mut self, at: usize) -> Result<()> {
        let Machine { node, log, .. } = &mut self.machines[at];
        let Some(number) = self.rng.choice(open_in(log)) else { return Ok(()) };
        let earlier = self.outcomes.get(&number).copied();
        let outcome = earlier.unwrap_or(if self.rng.u32(..6) == 0 { Aborted } else { Committed });
        let end = || node.replica.end_transaction(self.epoch, transaction_id(number), outcome);
        let unstable = &log[node.ends().end.min(node.ends().synced) as usize..];
        if outcome == Committed && unstable.iter().any(|entry| entry.part_of == Some(number)) {
            return match end() {
                Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
                early => Err(early.expect_err("a commit has rested on what may be lost")),
            };
        }
        self.outcomes.insert(number, outcome);
        log.push(Entry { marker: Some((number, outcome)), ..Entry::default() });
        assert_eq!(end()?.offsets().end, log.len() as u64);
        self.count(match (earlier, outcome) {
            (Some(_), _) => "markers written again",
            (None, Committed) => "transactions committed",
            (None, Aborted) => "transactions aborted",
        });
        Ok(())
    }

    fn append(&mut self, at: usize) -> Result<()> {
        let part_of = self.pick_transaction(at);
        let (Machine { node, log, .. }, rng) = (&mut self.machines[at], &mut self.rng);
        let (base, count) = (log.len() as u64, rng.u64(1..6));
        let last_sent = log.iter().rev().find_map(|entry| entry.sent.clone());
        let sequence = last_sent.map_or(0, |(sequence, offsets)| sequence + offsets.count() as u32);
        for offset in base..base + count {
            let value = format!("{}/{offset:.<1$}", self.epoch, rng.usize(..80));
            let last = offset + 1 == base + count;
            log.push(Entry {
                key: format!("k{}", rng.u32(..24)),
                value: (rng.u32(..4) != 0).then_some(value.clone()),
                host_value: (last && rng.u32(..8) == 0).then_some(value),
                sent: (last && part_of.is_none() && rng.u32(..4) == 0)
                    .then_some((sequence, base..base + count)),
                part_of,
                marker: None,
            });
        }
        let (batch, mut options) =
            (&log[base as usize..], AppendOptions::default().epoch(self.epoch));
        let mut messages = Vec::new();
        for Entry { key, value, host_value, sent, .. } in batch {
            let value = value.as_ref().map(String::as_bytes);
            messages.push(NewMessage::from_parts(Some(key.as_bytes()), value));
            options =
                host_value.iter().fold(options, |all, value| all.host_value(value.as_bytes()));
            if sent.is_some() {
                options = options.producer(ProducerSequence { id: 9, epoch: 0, sequence });
            }
        }
        if let Some(id) = part_of {
            let sequence = log[..base as usize].iter().filter(|it| it.part_of == part_of).count();
            let producer = ProducerSequence { id, epoch: 0, sequence: sequence as u32 };
            options = options.producer(producer).transaction(transaction_id(id));
        }
        let pending = node.queue.submit(&messages, options)?;
        assert_eq!(pending.offsets(), base..base + count);
        Ok(())
    }

    fn fetch(&mut self, at: usize) -> Result<()> {
        let Some(leader) = self.leader.filter(|leader| *leader != at) else { return Ok(()) };
        let max_bytes = [1, 500, ALL][self.rng.usize(..3)];
        let [follower, leader] = self.machines.get_disjoint_mut([at, leader]).unwrap();
        if follower.lag != 0 {
            follower.lag -= 1;
            return Ok(());
        }
        if !follower.agrees {
            follower.node.reconcile(&leader.node)?;
            let end = follower.node.ends().written as usize;
            *self.tally.entry("truncations").or_default() += u32::from(end < follower.log.len());
            assert_eq!(follower.log[..end], leader.log[..end], "the logs have diverged");
            follower.agrees = true;
        }
        follower.log.clone_from(&leader.log);
        let shipment = leader.node.replica.fetch(follower.node.ends().written, max_bytes)?;
        match follower.node.replica.append(sent(&shipment)) {
            Err(error) if error.kind() == ErrorKind::PositionLost && !self.keeps_tombstones => {
                follower.node.install(&leader.node, max_bytes)?;
                *self.tally.entry("installs").or_default() += 1;
                *self.tally.entry("installs for a dropped marker").or_default() +=
                    u32::from(error.to_string().contains("marker"));
            }
            appended => drop(appended?),
        }
        follower.log.truncate(follower.node.ends().written as usize);
        Ok(())
    }

    /// A machine syncs and says so. What a majority has is committed, once that includes a message
    /// of the leader's own: only then can no other log win an election.
    fn report(&mut self, at: usize) -> Result<()> {
        let machine = &mut self.machines[at];
        let Some(leader) = self.leader.filter(|_| machine.agrees) else { return Ok(()) };
        machine.node.queue.flush()?;
        machine.reported = machine.node.ends().synced;
        let mut reported = [0, 1, 2].map(|at| self.machines[at].reported);
        reported.sort_unstable();
        if reported[1] > self.epoch_start {
            self.committed = self.machines[leader].log[..reported[1] as usize].to_vec();
            self.node(leader).replica.set_high_watermark(self.epoch, reported[1])?;
        }
        Ok(())
    }

    fn read(&mut self, leader: usize, any: usize) {
        let (count, (loyal, epoch, roving)) = (self.rng.usize(1..40), &mut self.readers);
        let known = (&self.committed[..], &self.outcomes);
        let progress = loyal.read(&self.machines[leader].node, count, known);
        let roved = roving.read(&self.machines[any].node, count, known);
        let lost = matches!(progress, Progress::Lost) || matches!(roved, Progress::Lost);
        assert!(!(lost && self.keeps_tombstones), "a reader is lost for nothing");
        let moved = !matches!(progress, Progress::Ahead)
            && std::mem::replace(epoch, self.epoch) != self.epoch;
        if moved && matches!(progress, Progress::Resumed) {
            self.count("checkpoints resumed on a later leader");
        }
        if lost {
            self.count("readers told to rebuild");
        }
    }

    fn check(&mut self, at: usize) {
        let (end, committed) = (self.node(at).ends().end, self.committed.len() as u64);
        assert!(end <= committed, "it shows what is not committed");
        if end == committed && self.rng.u32(..4) == 0 {
            // A marker shows its outcome as soon as it is written.
            let Machine { node, log, .. } = &self.machines[at];
            let found = match node.ends().last_stable == end {
                true => table(&node.topic),
                false => scanned(node.topic.snapshot().unwrap().scan()),
            };
            assert_eq!(found, table_of(&self.committed, &outcomes_in(log)));
        }
    }
}
