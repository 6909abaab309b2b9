//! Gives one family's replicas their roles, and discards them if they are damaged or have moved.
//!
//! A family is kept or discarded whole, since a tombstone in a child may be all that hides a value in
//! its parent.

use std::collections::BTreeSet;
use std::sync::Arc;

use lastword::{ErrorKind, Queue, Role, Topic};

use super::super::metadata::{QueueChange, QueueState, Standing, TopicState};
use super::super::{Error, QueueEpoch, Result};
use super::replica::Fault;
use super::{Leadership, LocalReplica, Replicas, catalog, shipper};

/// What is left to do for some queues.
#[derive(Default)]
pub(super) struct Outstanding {
    pub changes: Vec<(QueueEpoch, QueueChange)>,
    /// Whether to look again even if the metadata stays the same.
    pub is_unsettled: bool,
}

impl Outstanding {
    pub(super) fn add(&mut self, other: Self) {
        self.changes.extend(other.changes);
        self.is_unsettled |= other.is_unsettled;
    }

    pub(super) fn ask(&mut self, queue: &QueueState, change: QueueChange) {
        self.changes.push((queue.current(), change));
        self.is_unsettled = true;
    }

    /// After an error: has other replicas lead those of `queues` that this node should lead, and cannot.
    pub(super) fn give_way<'a>(
        &mut self,
        replicas: &Replicas,
        queues: impl Iterator<Item = &'a QueueState>,
    ) {
        self.is_unsettled = true;
        for queue in queues.filter(|it| it.leader == Some(replicas.me)) {
            let sound = replicas.get(queue.id).filter(|it| it.health().fault().is_none());
            if sound.and_then(|it| it.leadership()).is_none_or(|it| it.at != queue.current()) {
                let other = queue.voters.iter().copied().find(|it| *it != replicas.me);
                self.ask(queue, QueueChange::Depose { successor: other });
            }
        }
    }
}

/// One queue, as the metadata and the store have it.
struct Relative<'a> {
    state: &'a QueueState,
    queue: Queue,
    /// `None` unless the node is among its replicas.
    replica: Option<Arc<LocalReplica>>,
}

pub(super) struct Family<'a> {
    replicas: &'a Arc<Replicas>,
    topic: &'a TopicState,
    /// Parents first. It lacks the children of splits and merges that the store has yet to repeat.
    relatives: Vec<Relative<'a>>,
    outstanding: Outstanding,
}

impl<'a> Family<'a> {
    pub(super) fn reconcile(
        replicas: &'a Arc<Replicas>,
        (topic, state): (&Topic, &'a TopicState),
        family: u32,
    ) -> Outstanding {
        let mut this = Self {
            replicas,
            topic: state,
            relatives: Vec::new(),
            outstanding: Outstanding::default(),
        };
        if let Err(error) = this.run(topic, family) {
            tracing::warn!(topic = state.name, queue = family, %error, "a replica is not ready");
            this.outstanding.give_way(replicas, state.family(family).map(|(_, queue)| queue));
        }
        this.outstanding
    }

    fn run(&mut self, topic: &Topic, family: u32) -> Result {
        for (number, state) in self.topic.family(family) {
            if let Ok(queue) = topic.queue(number) {
                let replica = self.open(state, &queue)?;
                self.relatives.push(Relative { state, queue, replica });
            }
        }
        let me = self.replicas.me;
        if self.topic.family(family).all(|(_, state)| !state.replicas.contains_key(&me)) {
            return self.discard(|it| !self.is_empty(&it.queue));
        }
        if self.relatives.iter().any(|it| self.is_damaged(it)) {
            return self.replace(family);
        }
        let mut incomplete = BTreeSet::new();
        for index in 0..self.relatives.len() {
            let number = self.relatives[index].queue.number();
            let parents = self.topic.parents(number);
            let is_usable = parents.iter().all(|(parent, _)| !incomplete.contains(parent));
            if is_usable && let Err(error) = self.assign_role(index) {
                // A queue may have failed before it had a role, and nothing else would notice.
                if let (Error::Store(cause), Some(replica)) =
                    (&error, &self.relatives[index].replica)
                {
                    replica.report(cause);
                }
                return Err(error);
            }
            if !is_usable || !is_whole(&self.relatives[index]) {
                incomplete.insert(number);
            }
        }
        Ok(())
    }

    fn is_empty(&self, queue: &Queue) -> bool {
        queue.offsets().is_ok_and(|it| it.written <= self.topic.first_offset(queue.number()))
    }

    fn open(&self, state: &QueueState, queue: &Queue) -> Result<Option<Arc<LocalReplica>>> {
        let Some(standing) = state.replicas.get(&self.replicas.me) else {
            // Only a leader writes the tombstones of expiry.
            if queue.replica().role() == Role::Leader {
                queue.replica().follow(state.epoch)?;
            }
            return Ok(None);
        };
        if let Some(replica) = self.replicas.get(state.id) {
            return Ok(Some(replica));
        }
        // No leader sends to a new replica, so this is left from a dropped queue of the same number.
        if *standing == Standing::New && !self.is_empty(queue) {
            queue.replica().discard()?;
        }
        Ok(Some(self.replicas.hold(state.current(), queue)))
    }

    fn is_damaged(&self, Relative { state, queue, replica }: &Relative<'_>) -> bool {
        let Some(replica) = replica else { return false };
        if let Err(error) = queue.offsets() {
            match error.kind() {
                // That is why it would not open.
                ErrorKind::Io | ErrorKind::DiskFull => replica.health().set(Fault::Failed, &error),
                _ => replica.report(&error),
            }
        } else if state.is_sound(self.replicas.me) && queue.replica().role() == Role::Alone {
            replica.health().set(Fault::Damaged, &format_args!("the files of {queue:?} are gone"));
        }
        replica.health().fault() == Some(Fault::Damaged)
    }

    /// Nothing is discarded until the metadata has stopped counting on it, and a leader has it all.
    fn replace(&mut self, family: u32) -> Result {
        let (me, mut is_safe) = (self.replicas.me, true);
        self.outstanding.is_unsettled = true;
        for (_, state) in self.topic.family(family).filter(|(_, it)| it.replicas.contains_key(&me))
        {
            let replica = self.replicas.get(state.id);
            replica.as_ref().inspect(|replica| replica.suspend());
            let is_void = replica.is_none_or(|replica| replica.at().epoch < state.epoch);
            if state.replicas[&me] != Standing::Copying || !is_void {
                self.outstanding.ask(state, QueueChange::Damaged(me));
                is_safe = false;
            }
            is_safe &= state.leader.is_some();
        }
        if is_safe {
            self.discard(|_| true)?;
            tracing::warn!(topic = self.topic.name, queue = family, "copying a replica afresh");
            self.replicas.wake_reconciler.notify_one();
        }
        Ok(())
    }

    fn discard(&self, is_needed: impl Fn(&Relative<'_>) -> bool) -> Result {
        self.relatives.iter().filter_map(|it| it.replica.as_ref()).for_each(|it| it.close());
        for relative in self.relatives.iter().rev().filter(|it| is_needed(it)) {
            relative.queue.replica().discard()?;
        }
        self.relatives.iter().for_each(|it| self.replicas.close(it.state.id));
        Ok(())
    }

    fn assign_role(&mut self, index: usize) -> Result {
        let Relative { state, queue, replica: Some(replica) } = &self.relatives[index] else {
            return Ok(());
        };
        let (me, log, outstanding) = (self.replicas.me, queue.replica(), &mut self.outstanding);
        if replica.health().fault() == Some(Fault::Failed) {
            replica.reopen()?;
        }
        if log.epoch() > state.epoch {
            outstanding.ask(state, QueueChange::Exceed(log.epoch()));
            return Ok(());
        }
        let leads = state.leader == Some(me)
            && match state.sealed {
                None => true,
                Some(_) if queue.is_sealed() => !log.is_vacant(),
                // It must follow to be sealed. Until it can be, the other parent of a merge may be
                // waiting for it on another node, as it is for that one here.
                Some(end) => {
                    if replica.leadership().is_none_or(|it| it.at.epoch != state.epoch) {
                        follow(replica, state)?;
                    }
                    catalog::has_all(queue, end) && !catalog::can_seal(queue, self.topic)
                }
            };
        if leads && replica.leadership().is_none_or(|it| it.at.epoch != state.epoch) {
            match replica.lead(state.epoch, || Leadership::begin(replica, me, state)) {
                // It has led this epoch before a restart or a failure.
                Err(error) if error.kind() == Some(ErrorKind::Fenced) => {
                    outstanding.ask(state, QueueChange::Depose { successor: Some(me) });
                }
                led => led?,
            }
        }
        match replica.leadership().filter(|it| leads && it.at.epoch == state.epoch) {
            Some(it) => it.configure(state, |route| shipper::outbox(self.replicas, route)),
            None => follow(replica, state)?,
        }
        if state.replicas[&me] == Standing::New {
            outstanding.ask(state, QueueChange::Opened(me));
        }
        let offsets = queue.offsets()?;
        if state.start.min(offsets.end) > offsets.start {
            queue.trim(state.start.min(offsets.end))?;
        }
        outstanding.is_unsettled |= state.start > offsets.end;
        Ok(())
    }
}

/// Whether it was split or merged, and this node has all of it.
fn is_whole(Relative { state, queue, .. }: &Relative<'_>) -> bool {
    let end = queue.offsets().ok().map(|offsets| offsets.end);
    queue.is_sealed()
        && !queue.replica().is_vacant()
        && state.sealed.is_some_and(|sealed| Some(sealed.end) == end)
}

fn follow(replica: &LocalReplica, state: &QueueState) -> Result {
    replica.follow(state.epoch)?;
    let Some(sealed) = state.sealed else { return Ok(()) };
    let (_following, log) = (replica.lock_as_follower(state.epoch)?, replica.queue.replica());
    // Its last leader may have written tombstones of expiry past the end that it named.
    if replica.queue.offsets()?.written > sealed.end {
        log.truncate(state.epoch, sealed.end)?;
    }
    if !log.is_vacant() && log.end_of_epoch(u32::MAX)? == sealed {
        replica.queue.flush()?;
        log.set_high_watermark(state.epoch, sealed.end)?;
    }
    Ok(())
}
