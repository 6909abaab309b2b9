//! This node's time as the coordinator of Kafka's groups.
//!
//! A term ends when another node is named, and also when this one may be behind the controller,
//! since another may have been named then. The next term starts from what the metadata has.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use lastword::{CleanupPolicy, ErrorKind};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::sleep;

use super::super::metadata::groups::{Batch, Creation, GroupChange, Member, MemberChanges};
use super::super::metadata::groups::{Membership, Record, Step};
use super::super::metadata::{Applied, State};
use super::super::{Error, QueueId, Result};
use super::queues::{Locate, Patience, Target, ask};
use super::{ClusterGroups, EpochOffset};

const CHECK_INTERVAL: Duration = Duration::from_millis(25);
/// The most bytes of a step, and of a batch, which must fit into one command.
const MAX_BATCH_BYTES: usize = 7 << 20;
/// The most bytes of a member. Two of them fit into a step.
const MAX_MEMBER_BYTES: usize = 3 << 20;

/// All its calls fail with [`Error::Moved`] once it is over.
pub struct Term {
    groups: Weak<ClusterGroups>,
    epoch: u64,
    outbox: Mutex<Outbox>,
    wake: Notify,
    /// How many steps are stored, or `None` once the term is over.
    stored: watch::Sender<Option<u64>>,
}

#[derive(Default)]
struct Outbox {
    /// Each with its size, and with whoever waits for its outcome.
    steps: VecDeque<(Step, usize, Option<oneshot::Sender<Result>>)>,
    /// How many there have been.
    count: u64,
    claims: BTreeMap<String, Claimed>,
}

#[derive(Default)]
struct Claimed {
    handles: usize,
    is_granted: bool,
    /// The count of steps up to the last that changed the group's members.
    last_change: u64,
}

/// Keeps a group in use by Kafka's clients, until the last claim on it is dropped.
pub struct Claim {
    term: Arc<Term>,
    name: String,
}

fn size_of(value: &impl Serialize) -> usize {
    postcard::experimental::serialized_size(value).unwrap_or(usize::MAX)
}

pub(super) async fn coordinate(groups: &Arc<ClusterGroups>) {
    loop {
        sleep(CHECK_INTERVAL).await;
        if groups.own_epoch().is_none()
            || groups.propose(GroupChange::Assume(groups.replicas.me)).await.is_err()
        {
            continue;
        }
        let Some(epoch) = groups.own_epoch() else { continue };
        let stored = watch::Sender::new(Some(0));
        let (outbox, wake) = Default::default();
        let term = Arc::new(Term { groups: Arc::downgrade(groups), epoch, outbox, wake, stored });
        *groups.term.lock() = Some(Arc::clone(&term));
        tracing::info!(epoch, "this node coordinates Kafka's groups");
        let deposed = async {
            while term.is_active() {
                sleep(CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            () = deposed => {}
            () = term.send_batches(groups) => {}
        }
        term.stored.send_replace(None);
        term.outbox.lock().steps.clear();
        *groups.term.lock() = None;
        tracing::info!(epoch, "this node no longer coordinates Kafka's groups");
    }
}

impl Outbox {
    fn take_batch(&mut self) -> (Vec<Step>, Vec<Option<oneshot::Sender<Result>>>) {
        let mut bytes = 0;
        let fit = self.steps.iter().take_while(|(_, size, _)| {
            bytes += size;
            bytes <= MAX_BATCH_BYTES
        });
        let count = fit.count().max(1).min(self.steps.len());
        self.steps.drain(..count).map(|(step, _, reply)| (step, reply)).unzip()
    }
}

impl Term {
    /// It does not block.
    pub fn is_active(&self) -> bool {
        self.stored.borrow().is_some()
            && self.groups.upgrade().and_then(|it| it.own_epoch()) == Some(self.epoch)
    }

    fn groups(&self) -> Result<Arc<ClusterGroups>> {
        self.groups.upgrade().ok_or(Error::Moved)
    }

    /// Returns once it is fenced. A batch is repeated until it is known to be applied.
    async fn send_batches(&self, groups: &ClusterGroups) {
        for number in 0.. {
            while self.outbox.lock().steps.is_empty() {
                self.wake.notified().await;
            }
            let (steps, replies) = self.outbox.lock().take_batch();
            let change = GroupChange::Coordinate(Batch { epoch: self.epoch, number, steps });
            let mut outcomes = loop {
                match groups.propose(change.clone()).await {
                    Ok(Applied::Steps(outcomes)) => break outcomes.into_iter(),
                    Ok(_) => break Vec::new().into_iter(),
                    Err(Error::Unavailable(_) | Error::InDoubt(_)) => sleep(CHECK_INTERVAL).await,
                    Err(_) => return,
                }
            };
            self.stored.send_modify(|stored| *stored = stored.map(|it| it + replies.len() as u64));
            for reply in replies {
                let unknown = || Err(Error::in_doubt("the controller's answer was lost"));
                let outcome = outcomes.next().map_or_else(unknown, |it| it.map_err(Error::from));
                _ = reply.map(|reply| reply.send(outcome));
            }
        }
    }

    fn push(&self, outbox: &mut Outbox, step: Step, reply: Option<oneshot::Sender<Result>>) {
        if self.stored.borrow().is_some() {
            let size = size_of(&step);
            outbox.steps.push_back((step, size, reply));
            self.wake.notify_one();
        }
        outbox.count += 1;
    }

    async fn submit(&self, step: Step) -> Result {
        if size_of(&step) > MAX_BATCH_BYTES {
            let text =
                format_args!("a cluster takes at most {MAX_BATCH_BYTES} bytes of offsets at once");
            return Err(Error::refused(ErrorKind::TooLarge, text));
        }
        let (reply, outcome) = oneshot::channel();
        self.push(&mut self.outbox.lock(), step, Some(reply));
        outcome.await.unwrap_or(Err(Error::Moved))
    }

    /// Returns once all changes so far of a group's members are stored, and its release if it has
    /// none. Tell no member of a change before that, since the next coordinator would not know it.
    pub async fn flush(&self, name: &str) -> Result {
        let count = {
            let outbox = self.outbox.lock();
            outbox.claims.get(name).map_or(outbox.count, |it| it.last_change)
        };
        let mut stored = self.stored.subscribe();
        let reached = stored.wait_for(|stored| stored.is_none_or(|it| it >= count)).await;
        reached.ok().and_then(|it| it.map(drop)).ok_or(Error::Moved)
    }

    fn handle(self: &Arc<Self>, name: &str) -> Claim {
        self.outbox.lock().claims.entry(name.into()).or_default().handles += 1;
        Claim { term: Arc::clone(self), name: name.into() }
    }

    /// Creates the group if `group.auto.create` allows that.
    pub async fn claim(self: &Arc<Self>, name: &str) -> Result<Claim> {
        let claim = self.handle(name);
        if !claim.with_state(|it| it.is_granted) {
            let creation = self.groups()?.creation(name, Creation::OffForJoins);
            self.submit(Step::Claim(name.into(), creation)).await?;
            claim.with_state(|it| it.is_granted = true);
        }
        Ok(claim)
    }

    /// The groups that earlier coordinators have left in use. Call it before any other.
    pub fn resume(self: &Arc<Self>) -> Result<Vec<(Claim, Membership)>> {
        let hosted = self.groups()?.read(|state| {
            let all = state.groups.all();
            Vec::from_iter(all.filter_map(|it| Some((it.name.clone(), it.membership()?.clone()))))
        });
        let resume = |(name, membership): (String, _)| {
            let claim = self.handle(&name);
            claim.with_state(|it| it.is_granted = true);
            (claim, membership)
        };
        Ok(hosted.into_iter().map(resume).collect())
    }

    /// Has the tombstones of compacted topics wait for a claimed group.
    pub async fn subscribe(&self, name: &str, topics: &BTreeSet<String>) -> Result {
        let groups = self.groups()?;
        let grace = groups.replicas.store.config().group_grace;
        let (mut new, mut renewed) = (Vec::new(), Vec::new());
        groups.read(|State { topology, groups, .. }| {
            let group = groups.find(name);
            let topics = topics.iter().filter_map(|topic| topology.topics.get(topic));
            let compacted =
                topics.filter(|topic| topic.config.cleanup_policy != CleanupPolicy::Delete);
            // Members join in bursts, and only the first of a burst renews a record.
            let is_stale = |it: &Record| {
                let is_recent = it.holds(&groups.clock) && groups.clock.age(it.written) < grace;
                it.committed.is_none() && !is_recent
            };
            for queue in compacted.flat_map(|topic| topic.queues.values()) {
                match group.and_then(|group| group.records.get(&queue.id)) {
                    None => new.push((queue.id, Target::Earliest)),
                    Some(it) if !it.is_bare() || is_stale(it) => renewed.push((queue.id, 0)),
                    Some(_) => {}
                }
            }
        });
        if new.is_empty() && renewed.is_empty() {
            return Ok(());
        }
        // Where no leader answers, the group holds every tombstone that is left.
        let floors = ask(&groups, Locate, &new, Patience::Once).await;
        renewed.extend(
            new.iter().zip(floors).map(|(it, found)| (it.0, found.map_or(0, |it| it.floor))),
        );
        self.submit(Step::Subscribe(name.into(), renewed)).await?;
        // A leader answers only once it has judged the holds, and a later one does so before it serves.
        ask(&groups, Locate, &new, Patience::Once).await;
        Ok(())
    }

    pub async fn commit(&self, name: &str, offsets: &[EpochOffset]) -> Result {
        let groups = self.groups()?;
        let commit = groups.prepare(name, offsets)?;
        let (mut questions, mut targets) = (Vec::new(), Vec::new());
        groups.read(|state| {
            let Some(group) = state.groups.find(name).filter(|it| it.is_idle()) else { return };
            for (queue, committed) in &commit.offsets {
                let marked = group.records.get(queue).filter(|it| it.has_missed_delete());
                if let (Some(record), Ok(offset)) = (marked, u64::try_from(committed.offset))
                    && offset < record.offset
                {
                    questions.push((*queue, Target::Earliest));
                    targets.push(offset);
                }
            }
        });
        let mut restarts = Vec::new();
        let starts = ask(&groups, Locate, &questions, Patience::Retry).await;
        for (((queue, _), offset), start) in questions.into_iter().zip(targets).zip(starts) {
            let start = start.map_err(Error::unavailable)?;
            restarts.extend((offset <= start.offset).then_some(queue));
        }
        self.submit(Step::Commit(commit, restarts)).await
    }

    pub async fn delete_offsets(&self, name: &str, topic: &str, queues: &[u32]) -> Result {
        let state = Arc::clone(self.groups()?.replicas.topology().topic(topic)?);
        let queues: Vec<QueueId> =
            queues.iter().filter_map(|it| Some(state.queues.get(it)?.id)).collect();
        self.submit(Step::DeleteOffsets { group: name.into(), topic: topic.into(), queues }).await
    }
}

impl Claim {
    pub fn name(&self) -> &str {
        &self.name
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut Claimed) -> T) -> T {
        work(self.term.outbox.lock().claims.entry(self.name.clone()).or_default())
    }

    /// It does not wait: see [`Term::flush`]. A member that is too large is stored without its
    /// state, so that its group rebalances under the next coordinator.
    pub fn change_members(&self, MemberChanges { state, members }: MemberChanges) {
        let (mut parts, mut part, mut bytes) = (Vec::new(), MemberChanges::default(), 0);
        for (id, mut member) in members {
            if let Some(large) = member.as_mut().filter(|it| size_of(it) > MAX_MEMBER_BYTES) {
                let (client_id, address) = (large.client_id.take(), large.address.take());
                *large = Member { client_id, address, ..Member::default() };
            }
            bytes += id.len() + size_of(&member);
            part.members.push((id, member));
            if bytes > MAX_MEMBER_BYTES {
                parts.push(std::mem::take(&mut part));
                bytes = 0;
            }
        }
        parts.push(MemberChanges { state, ..part });
        let outbox = &mut *self.term.outbox.lock();
        for part in parts {
            self.term.push(outbox, Step::ChangeMembers(self.name.clone(), part), None);
        }
        outbox.claims.entry(self.name.clone()).or_default().last_change = outbox.count;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let outbox = &mut *self.term.outbox.lock();
        let Some(claimed) = outbox.claims.get_mut(&self.name) else { return };
        claimed.handles -= 1;
        if claimed.handles == 0 {
            outbox.claims.remove(&self.name);
            self.term.push(outbox, Step::Release(self.name.clone()), None);
        }
    }
}
