//! Consumers of a whole topic: one with a checkpoint, and a group whose members come and go.
//!
//! Whoever gets a message has had, or has a fellow member who had, every earlier one of its key.

use std::collections::{BTreeMap, BTreeSet};

use lastword::{Checkpoint, ErrorKind, Group, MessageRef, QueueStatus, Result};

use super::content::Content;
use super::futures::AnyConsumer;
use super::oracle::{Cell, Oracle, Place, Tick};
use super::step::{Member, Name, Operation};
use super::world::World;

/// What one consumer or one group has received.
#[derive(Default)]
pub struct Receipts {
    began: Tick,
    delivered: BTreeSet<Place>,
    /// The keys that are believed to have a value, and where that was.
    live: BTreeMap<Cell, Place>,
}

impl Receipts {
    pub fn since(began: Tick) -> Self {
        Self { began, ..Self::default() }
    }

    /// Returns whether the message is new.
    fn receive(&mut self, oracle: &Oracle, message: MessageRef<'_>) -> bool {
        let place @ (queue, offset) = (message.queue(), message.offset());
        let stored = oracle.logs[&queue].stored(offset).next();
        assert_eq!(stored, Some((offset, &Content::of(message))));
        assert!(offset < oracle.logs[&queue].last_stable(), "{place:?} is not stable");
        // Descent keeps each key's order if every queue is read in order, after its ancestors.
        let before =
            oracle.logs[&queue].entries.range(..offset).rev().find(|it| it.1.gone.is_none());
        let skipped = before.map(|(&at, _)| (queue, at)).filter(|it| !self.delivered.contains(it));
        assert_eq!(skipped, None, "{place:?} came early");
        if before.is_none() {
            self.check_has_ancestors(oracle, queue);
        }
        if let Some(cell) = message.key().map(|key| oracle.cell(queue, key)) {
            _ = if message.value().is_some() {
                self.live.insert(cell, place)
            } else {
                self.live.remove(&cell)
            };
        }
        self.delivered.insert(place)
    }

    fn check_has_ancestors(&self, oracle: &Oracle, queue: u32) {
        for &parent in &oracle.logs[&queue].parents {
            self.check_has(oracle, parent, u64::MAX);
            self.check_has_ancestors(oracle, parent);
        }
    }

    fn check_has(&self, oracle: &Oracle, queue: u32, below: u64) {
        let mut stored = oracle.logs[&queue].stored(0).take_while(|(offset, _)| *offset < below);
        let missed = stored.find(|(offset, _)| !self.delivered.contains(&(queue, *offset)));
        assert_eq!(missed, None, "a message of queue {queue} was passed over");
    }

    fn check_caught_up(&self, oracle: &Oracle) {
        oracle
            .logs
            .iter()
            .for_each(|(&queue, log)| self.check_has(oracle, queue, log.last_stable()));
        for ((table, key), history) in oracle.histories() {
            let ((queue, offset), latest) = history[history.len() - 1];
            let deleted = latest.gone.is_some() && offset >= oracle.logs[&queue].start;
            let held = self.live.get(&(table, key.to_vec())).filter(|_| deleted);
            assert_eq!(held, None, "the end of {latest:?} at {queue}:{offset} was missed");
        }
    }

    pub fn check_may_be_lost(&self, oracle: &Oracle) {
        let shaken = oracle.logs.values().any(|log| {
            let first = log.parents.iter().map(|parent| oracle.logs[parent].end).max();
            let mut events = log.losses.iter().chain(&log.dropped);
            log.start > first.unwrap_or(0) || events.any(|(tick, _)| *tick >= self.began)
        });
        assert!(shaken, "a position was lost for no reason");
    }
}

#[derive(Default)]
pub struct Audience {
    alone: Receipts,
    checkpoint: Option<Vec<u8>>,
    team: Receipts,
    /// The group's name, once it was created.
    group: Option<String>,
    committed: BTreeMap<u32, u64>,
    /// Whether a commit has ended with an unknown outcome since then.
    doubt: bool,
    /// Whether a member's last poll has returned, and was not dropped while it waited.
    has_polled: bool,
    /// What a member's transaction has tried to commit, until that is checked.
    attempted: Option<Vec<QueueStatus>>,
    /// The consumer with the checkpoint is under `None`.
    pub open: BTreeMap<Option<u8>, AnyConsumer>,
}

fn offsets_of(group: &Group) -> Result<BTreeMap<u32, u64>> {
    Ok(group.offsets()?.into_iter().map(|stored| (stored.queue, stored.offset)).collect())
}

impl World {
    /// Runs `work` on a topic's audience. A consumer that meets a fault is not used again.
    fn with_audience(
        &mut self,
        name: Name,
        member: Option<u8>,
        work: impl FnOnce(&Self, &mut Audience) -> Result<()>,
    ) -> Result<()> {
        let mut audience = self.audiences.remove(name).unwrap_or_default();
        let faults = self.disk.counts().faults;
        let mut done = work(self, &mut audience);
        if self.disk.counts().faults != faults {
            audience.open.remove(&member);
            if member.is_some() {
                audience.forget_uncommitted();
            }
        }
        if done.as_ref().is_err_and(|error| error.kind() == ErrorKind::PositionLost) {
            let receipts = if member.is_some() { &audience.team } else { &audience.alone };
            receipts.check_may_be_lost(&self.topics[name]);
            audience.open.retain(|other, _| other.is_some() != member.is_some());
            match member {
                Some(_) => (audience.group, audience.committed) = (None, BTreeMap::new()),
                None => audience.checkpoint = None,
            }
            done = Ok(());
        }
        self.audiences.insert(name, audience);
        done
    }

    pub(super) fn consume(&mut self, name: Name, max: usize) -> Result<()> {
        self.with_audience(name, None, |world, audience| {
            let (options, oracle) = (world.topic(name)?.consumer(), &world.topics[name]);
            let (store, wrap) = (world.store(), |it| AnyConsumer::new(it, world.setup.is_async));
            let mut consumer = match (audience.open.remove(&None), &audience.checkpoint) {
                (Some(consumer), _) => consumer,
                (None, Some(saved)) => {
                    wrap(options.checkpoint(Checkpoint::from_bytes(saved)?).open()?)
                }
                (None, None) => {
                    audience.alone = Receipts::since(world.tick);
                    wrap(options.open()?)
                }
            };
            if world.tick % 2 == 0 {
                consumer.abandon_poll(store, max);
            }
            if world.tick % 4 == 0 {
                for position in consumer.checkpoint(store).positions() {
                    audience.alone.check_has(oracle, position.queue(), position.offset());
                }
            }
            let polled = consumer.poll(store, max)?;
            assert!(polled.as_ref().is_none_or(|polled| polled.len() <= max));
            for message in polled.iter().flatten() {
                assert!(audience.alone.receive(oracle, message), "{message:?} came twice");
            }
            if polled.is_none_or(|polled| polled.is_caught_up()) {
                audience.alone.check_caught_up(oracle);
            }
            audience.checkpoint = Some(consumer.checkpoint(store).to_bytes());
            audience.open.insert(None, consumer);
            Ok(())
        })
    }

    /// A member that is not there joins first.
    pub(super) fn act_as_member(&mut self, name: Name, member: u8, deed: Member) -> Result<()> {
        self.with_audience(name, Some(member), |world, audience| {
            let group = world.group_of(audience)?;
            let join = || {
                let options =
                    world.topic(name)?.consumer().join(group.name(), &format!("m{member}"));
                options.open().map(|it| AnyConsumer::new(it, world.setup.is_async))
            };
            let mut consumer = audience.open.remove(&Some(member)).map_or_else(join, Ok)?;
            match deed {
                Member::Poll(max) => {
                    if world.setup.is_async && world.tick % 2 == 0 {
                        consumer.abandon_poll(world.store(), max);
                    }
                    if world.setup.is_async && world.tick % 4 == 0 {
                        audience.commit(world, name, &group, &mut consumer)?;
                    }
                    audience.poll(world, name, &mut consumer, max)?;
                }
                Member::Commit => audience.commit(world, name, &group, &mut consumer)?,
                Member::Leave => return consumer.close(world.store()),
                Member::Vanish => return Ok(()),
            }
            audience.open.insert(Some(member), consumer);
            Ok(())
        })
    }

    /// A member polls, and commits a transaction with its positions.
    pub(super) fn transact_as_member(
        &mut self,
        name: Name,
        member: u8,
        operations: &[Operation],
    ) -> Result<()> {
        self.act_as_member(name, member, Member::Poll(3))?;
        let faults = self.disk.counts().faults;
        let (transaction, queues) = (self.collect(operations)?, self.queues_of(operations)?);
        let (store, audience) = (self.store().clone(), self.audiences.get_mut(name).unwrap());
        let consumer = audience.has_polled.then(|| audience.open.remove(&Some(member)));
        let Some(mut consumer) = consumer.flatten() else { return Ok(()) };
        let (held, committed) = consumer.commit_transaction(&store, transaction);
        let has_lost_queue = committed.as_ref().is_err_and(|it| it.kind() == ErrorKind::Fenced);
        audience.attempted = Some(held);
        audience.open.insert(Some(member), consumer);
        let judged = self.judge_commit((operations, &queues), None, committed);
        if !matches!(judged, Ok(true)) && self.in_doubt.is_none() {
            self.resolve_member(false);
        }
        if self.disk.counts().faults != faults {
            let audience = self.audiences.get_mut(name).unwrap();
            audience.open.remove(&Some(member));
            audience.forget_uncommitted();
        }
        if has_lost_queue { Ok(()) } else { judged.map(drop) }
    }

    /// Checks a member's positions once its transaction is known to have committed. Those of one
    /// that has not are left to the next recovery.
    pub(super) fn resolve_member(&mut self, has_committed: bool) {
        let store = self.store.as_ref().unwrap();
        for (name, audience) in &mut self.audiences {
            if let Some(held) = audience.attempted.take().filter(|_| has_committed) {
                let stored = offsets_of(&store.group(audience.group.as_ref().unwrap()).unwrap());
                audience.check_commit(&self.topics[name], stored.unwrap(), &held);
            }
        }
    }

    fn group_of(&self, audience: &mut Audience) -> Result<Group> {
        if let Some(name) = &audience.group {
            return self.store().group(name);
        }
        let group =
            self.store().group(&format!("group-{}-{}", self.tick, self.store().groups()?.len()))?;
        group.create()?;
        if !self.is_dead() {
            (audience.group, audience.team) =
                (Some(group.name().into()), Receipts::since(self.tick));
        }
        Ok(group)
    }

    /// After a recovery, each group's offsets are those of its last commit.
    pub(super) fn check_commits(&mut self) {
        let store = self.store.as_ref().unwrap();
        for (name, audience) in &mut self.audiences {
            audience.forget_lost(&self.topics[name]);
            let Some(group) = &audience.group else { continue };
            let stored = offsets_of(&store.group(group).unwrap()).unwrap();
            let kept =
                audience.committed.iter().all(|(queue, offset)| stored.get(queue) >= Some(offset));
            assert!(
                kept && (audience.doubt || stored == audience.committed),
                "{stored:?} after {:?}",
                audience.committed
            );
        }
    }

    /// Has one member read all that the group has not committed, once the others are gone.
    pub(super) fn drain(&mut self, name: Name) -> Result<()> {
        self.with_audience(name, Some(0), |world, audience| {
            let (group, oracle) = (world.group_of(audience)?, &world.topics[name]);
            audience.open.retain(|member, _| member.is_none());
            world.time.clock.advance(world.store().config().group_grace);
            let consumer = world.topic(name)?.consumer().join(group.name(), "last").open()?;
            let mut consumer = AnyConsumer::new(consumer, false);
            for _ in 0..=oracle.logs.len() * 8 {
                if audience.poll(world, name, &mut consumer, usize::MAX)? {
                    audience.team.check_caught_up(oracle);
                    return consumer.close(world.store());
                }
                audience.commit(world, name, &group, &mut consumer)?;
            }
            panic!("a group's only member never caught up: {consumer:?}");
        })
    }
}

impl Audience {
    /// A member reads on where the disk will not store that its group has begun.
    fn forget_uncommitted(&mut self) {
        self.team.live.retain(|_, (queue, offset)| Some(&*offset) < self.committed.get(queue));
    }

    /// Only a commit shows that a group has read what a power cut then took back.
    fn forget_lost(&mut self, oracle: &Oracle) {
        self.team.live.retain(|_, (queue, offset)| {
            let is_committed = Some(&*offset) < self.committed.get(queue);
            is_committed
                || oracle.logs.get(queue).is_some_and(|log| log.entries.contains_key(offset))
        });
    }

    /// Returns whether the member is caught up.
    fn poll(
        &mut self,
        world: &World,
        name: Name,
        consumer: &mut AnyConsumer,
        max: usize,
    ) -> Result<bool> {
        let (oracle, polled) = (&world.topics[name], consumer.poll(world.store(), max)?);
        self.has_polled = polled.is_some();
        let polled = polled.unwrap_or_default();
        for message in &polled {
            let committed = self.committed.get(&message.queue()).copied().unwrap_or(0);
            assert!(
                message.offset() >= committed,
                "{message:?} is below the commit at {committed}"
            );
            self.team.receive(oracle, message);
        }
        Ok(polled.is_caught_up())
    }

    fn commit(
        &mut self,
        world: &World,
        name: Name,
        group: &Group,
        consumer: &mut AnyConsumer,
    ) -> Result<()> {
        let doubted = std::mem::replace(&mut self.doubt, true);
        let held = match consumer.commit(world.store()) {
            Err(error) if error.kind() == ErrorKind::Fenced => Vec::new(),
            committed => committed?,
        };
        if world.is_dead() {
            return Ok(());
        }
        self.check_commit(&world.topics[name], offsets_of(group)?, &held);
        self.doubt = doubted;
        Ok(())
    }

    fn check_commit(&mut self, oracle: &Oracle, stored: BTreeMap<u32, u64>, held: &[QueueStatus]) {
        for (&queue, &offset) in &stored {
            assert!(
                Some(&offset) >= self.committed.get(&queue),
                "queue {queue}'s commit fell to {offset}"
            );
            self.team.check_has(oracle, queue, offset);
        }
        for status in held.iter().filter(|status| stored.contains_key(&status.queue)) {
            assert_eq!(stored[&status.queue], status.acknowledged, "{status:?}");
        }
        self.committed = stored;
    }
}
