//! The members of one group on one topic, and which queue belongs to whom.
//!
//! Rebalancing is incremental, and nobody waits for it. A change of members only sets each queue's
//! *target*. The queue leaves its *owner* at once if the owner has no uncommitted messages from it,
//! otherwise at the owner's next poll, and at the latest after the grace period.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;

use super::position::rewound;
use super::{GroupKind, GroupMember, balance_queues, group_error};
use crate::config::TopicId;
use crate::error::{Error, ErrorKind};
use crate::log::{Checkpoint, Position};
use crate::topic::{QueueLineage, TopicInner};

pub(crate) struct Assignment {
    pub kind: GroupKind,
    pub topic: String,
    pub members: BTreeMap<Arc<str>, Arc<MemberSession>>,
    /// The members whose consumers were dropped without leaving, and when.
    vanished: BTreeMap<Arc<str>, Duration>,
    pub queues: BTreeMap<u32, QueueAssignment>,
    /// Fires when a queue moves or is finished, and when a member goes.
    changed: Arc<Event>,
    /// The version of the topic's lineage that `queues` reflects.
    lineage_version: Option<u64>,
    /// When a member that has gone was last present.
    last_member_seen: Duration,
    /// The monotonic time and `group.grace.ms` as of the last [`advance`](Self::advance).
    now: Duration,
    grace: Duration,
}

/// One join of a member. A later join under the same name replaces it; they differ by address.
pub(crate) struct MemberSession {
    pub name: Arc<str>,
    pub topic: TopicId,
    /// Fires when the assignment changes.
    pub changed: Arc<Event>,
}

#[derive(Default)]
pub(crate) struct QueueAssignment {
    has_children: bool,
    parents: Vec<u32>,
    pub target: Option<Arc<str>>,
    pub owner: Option<Arc<str>>,
    /// Rises each time the queue leaves an owner, so that a member can tell it lost it in between.
    pub generation: u64,
    /// Since when the owner has been asked to give it up.
    revoked_at: Option<Duration>,
    /// Whether the owner was given messages that it has not committed.
    pub uncommitted: bool,
    /// Whether the queue has children, and the owner has acknowledged all of it.
    pub drained: bool,
    /// What `drained` was at the last [`Assignment::propagate_rereads`].
    was_drained: bool,
    /// How often a drained ancestor has come to be read again. A position from before such a time
    /// must go back to the queue's start, or a key's older message would be delivered last.
    pub rereads: u64,
    /// The value of `rereads` that the last commit had taken into account.
    pub committed_rereads: u64,
    /// Whether an ancestor was unfinished when the first member joined. A checkpoint that a later
    /// member brings may then date from before the ancestor's messages were delivered again.
    pub started_blocked: bool,
    /// The member that last opened a cursor on it.
    pub last_reader: Option<Arc<str>>,
    /// Where an owner has said that the next may resume. It is kept only in memory.
    pub handoff: Option<Position>,
    /// Where the group started reading it. `None` where the queue's current start will do.
    pub start: Option<Position>,
}

impl MemberSession {
    pub(crate) fn fenced(&self, group: &str, why: impl Display) -> Error {
        group_error(ErrorKind::Fenced, group, format_args!("member {:?} {why}", self.name))
    }
}

impl QueueAssignment {
    /// Takes the queue from its owner. What the owner has not committed will be read again.
    pub(crate) fn unassign(&mut self) {
        self.drained &= !self.uncommitted;
        (self.owner, self.uncommitted, self.revoked_at) = (None, false, None);
        self.generation += 1;
    }

    /// Whether members other than its owner may read its children.
    ///
    /// In a stored group that takes a commit, or a restart could repeat the parent's messages
    /// after the children's. Members of a checkpoint group need never commit.
    pub(crate) fn is_finished(&self, kind: GroupKind) -> bool {
        self.drained && (kind == GroupKind::Checkpoint || !self.uncommitted)
    }
}

impl Assignment {
    pub(super) fn new(kind: GroupKind, topic: &str) -> Self {
        Self {
            kind,
            topic: topic.into(),
            members: BTreeMap::new(),
            vanished: BTreeMap::new(),
            queues: BTreeMap::new(),
            changed: Arc::default(),
            lineage_version: None,
            last_member_seen: Duration::ZERO,
            now: Duration::ZERO,
            grace: Duration::ZERO,
        }
    }

    /// Whether it has never been given the topic's queues.
    pub(crate) fn is_new(&self) -> bool {
        self.lineage_version.is_none()
    }

    pub(crate) fn notify(&self) {
        self.changed.notify(usize::MAX);
    }

    /// A queue, unless it has changed owners since `generation`.
    pub(crate) fn owned(&mut self, queue: u32, generation: u64) -> Option<&mut QueueAssignment> {
        self.queues.get_mut(&queue).filter(|queue| queue.generation == generation)
    }

    pub(super) fn describe_members(&self) -> impl Iterator<Item = GroupMember> {
        self.members.keys().map(|name| {
            let owned = self.queues.iter().filter(|(_, queue)| queue.owner.as_ref() == Some(name));
            GroupMember {
                name: name.to_string(),
                topic: self.topic.clone(),
                queues: owned.map(|(number, _)| *number).collect(),
                vanished: self.vanished.contains_key(name),
            }
        })
    }

    /// Adds a member. An earlier one of the same name is fenced, and the new one gets its queues.
    pub(crate) fn join(&mut self, name: &str, topic: TopicId) -> Arc<MemberSession> {
        let changed = self.changed.clone();
        let session = Arc::new(MemberSession { name: name.into(), topic, changed });
        self.members.insert(session.name.clone(), session.clone());
        self.rebalance_after_change_of(name);
        session
    }

    /// Starts a member's grace period.
    pub(super) fn mark_vanished(&mut self, session: &MemberSession) {
        self.vanished.insert(session.name.clone(), self.now);
        // Members that are waiting must set their timers for the end of that period.
        self.notify();
    }

    /// False if there is no such member.
    pub(crate) fn remove(&mut self, name: &str) -> bool {
        self.remove_as_of(name, self.now)
    }

    fn remove_as_of(&mut self, name: &str, last_seen: Duration) -> bool {
        if self.members.remove(name).is_none() {
            return false;
        }
        self.last_member_seen = self.last_member_seen.max(last_seen);
        self.rebalance_after_change_of(name);
        true
    }

    /// Frees the queues of a member that has joined or gone, and sets new targets.
    fn rebalance_after_change_of(&mut self, name: &str) {
        self.vanished.remove(name);
        for queue in self.queues.values_mut() {
            if queue.owner.as_deref() == Some(name) {
                queue.unassign();
            }
            queue.target.take_if(|target| !self.members.contains_key(target));
        }
        // Queues with children are balanced separately, since they bring no lasting work.
        self.balance_where(|queue| !queue.has_children);
        self.balance_where(|queue| queue.has_children && !queue.drained);
        self.balance_where(|queue| queue.target.is_none());
        self.notify();
    }

    /// Takes in the queues that were created or dropped, unless it already knows this `version`.
    pub(crate) fn update_queues<'a>(
        &mut self,
        version: u64,
        lineage: impl Iterator<Item = &'a QueueLineage>,
    ) {
        if self.lineage_version >= Some(version) {
            return;
        }
        self.lineage_version = Some(version);
        let lineage: BTreeMap<_, _> = lineage.map(|queue| (queue.queue, queue)).collect();
        self.queues.retain(|number, _| lineage.contains_key(number));
        for (number, QueueLineage { parents, children, .. }) in &lineage {
            // A first child goes to its parent's member, which can read it without waiting.
            let parent = parents.iter().find(|it| lineage[it].children.first() == Some(number));
            let target = parent.and_then(|parent| self.queues.get(parent)?.target.clone());
            let new = QueueAssignment { target, ..QueueAssignment::default() };
            let queue = self.queues.entry(*number).or_insert(new);
            queue.parents.clone_from(parents);
            queue.has_children = !children.is_empty();
        }
        self.balance_where(|queue| !queue.has_children);
        self.balance_where(|queue| queue.target.is_none());
        self.notify();
    }

    /// Balances the targets of some queues. Vanished members keep what they have, and get no more.
    fn balance_where(&mut self, include: impl Fn(&QueueAssignment) -> bool) {
        let present = |name: &Arc<str>| !self.vanished.contains_key(name);
        let members = self.members.keys().filter(|name| present(name)).map(|it| (it.clone(), 0));
        let queues = self.queues.values_mut();
        let movable = queues.filter(|it| include(it) && it.target.as_ref().is_none_or(present));
        balance_queues(members, movable.map(|queue| &mut queue.target));
    }

    /// Removes the members whose grace period is over, and moves the queues that can move.
    pub(super) fn advance(&mut self, now: Duration, grace: Duration) {
        (self.now, self.grace) = (now, grace);
        let is_over = |since: Duration| now >= since.saturating_add(grace);
        for (name, since) in self.vanished.clone().into_iter().filter(|(_, it)| is_over(*it)) {
            self.remove_as_of(&name, since);
        }
        let mut moved = false;
        for queue in self.queues.values_mut() {
            if queue.owner == queue.target {
                queue.revoked_at = None;
                continue;
            }
            let vanished = queue.owner.as_ref().is_some_and(|it| self.vanished.contains_key(it));
            if vanished || !queue.uncommitted || is_over(*queue.revoked_at.get_or_insert(now)) {
                queue.unassign();
                (queue.owner, moved) = (queue.target.clone(), true);
            }
        }
        if moved {
            self.notify();
        }
    }

    /// Counts a reread for the descendants of each drained queue that is being read again. Their
    /// owners may not poll until it is drained once more, and could not notice for themselves.
    pub(crate) fn propagate_rereads(&mut self) {
        let mut reread = BTreeSet::new();
        for (number, queue) in &mut self.queues {
            let inherited = queue.parents.iter().any(|parent| reread.contains(parent));
            queue.rereads += u64::from(inherited);
            let was_drained = std::mem::replace(&mut queue.was_drained, queue.drained);
            if inherited || (was_drained && !queue.drained) {
                reread.insert(*number);
            }
        }
    }

    /// What any member's commit also stores for a restart, since a queue's owner may never commit:
    ///
    /// - where the group started in a queue with no commit, so that it is not taken for a queue that
    ///   was created later;
    /// - the start of a queue whose ancestor is being read again;
    /// - the end of a queue that was finished with nothing to deliver, so that its children are not
    ///   read again.
    pub(crate) fn implied_positions(
        &self,
        topic: &TopicInner,
        stored: &Checkpoint,
    ) -> Vec<Position> {
        // The queues that are finished, and whose ancestors all are.
        let mut finished = BTreeSet::new();
        let position = |(&number, queue): (&u32, &QueueAssignment)| {
            let parents_finished = queue.parents.iter().all(|it| finished.contains(it));
            finished.extend((parents_finished && queue.is_finished(self.kind)).then_some(number));
            let reread = queue.rereads != queue.committed_rereads;
            let end = queue.handoff.filter(|_| finished.contains(&number) && !reread);
            let Some(stored) = stored.get(number) else { return end.or(queue.start) };
            if reread {
                let start = rewound(&topic.queue(number).ok()?.log, stored);
                start.filter(|start| start.offset() < stored.offset())
            } else {
                end.filter(|end| end.offset() > stored.offset())
            }
        };
        self.queues.iter().filter_map(position).collect()
    }

    /// When the next grace period ends, of a vanished member, a revoked queue or an empty group.
    pub(crate) fn next_timeout(&self) -> Duration {
        let revoked = self.queues.values().filter_map(|queue| queue.revoked_at);
        let emptied = self.members.is_empty().then_some(self.last_member_seen);
        let first = self.vanished.values().copied().chain(revoked).chain(emptied).min();
        first.map_or(Duration::MAX, |since| since.saturating_add(self.grace))
    }

    /// Whether it can be discarded. A checkpoint group keeps its handoffs for the grace period, for
    /// members that are about to join.
    pub(super) fn is_expired(&self) -> bool {
        let grace_is_over = self.now >= self.last_member_seen.saturating_add(self.grace);
        self.members.is_empty() && (self.kind == GroupKind::Stored || grace_is_over)
    }
}
