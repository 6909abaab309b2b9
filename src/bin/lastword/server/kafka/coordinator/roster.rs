//! The groups that have members, during one term as their coordinator.
//!
//! It adds the clock and the memory budget to their state machines, and registers each change of
//! members with the service, which answers everyone else's questions about who is in a group.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use super::consumer::Timing;
use super::group::Group;
use crate::server::kafka::protocol::*;
use crate::server::log::warn;
use crate::server::memory::{Pool, Reservation};
use crate::server::service::{CoordinatorTerm, GroupClaim, InheritedGroup};

pub(super) struct Roster {
    pub term: CoordinatorTerm,
    pub memory: Pool,
    /// Async tasks take this lock, so its holder never waits for the store.
    active: Mutex<HashMap<String, ActiveGroup>>,
    /// Held until idle groups are released in the store, so that a second caller waits for that.
    releasing: Mutex<()>,
    /// A member holds a read lock from when tombstones begin to wait for it until the store knows
    /// its topics. Deleting offsets in between would end that wait.
    pub subscribing: RwLock<()>,
}

/// A group that has members.
struct ActiveGroup {
    group: Group,
    memory: Reservation,
    claim: Arc<GroupClaim>,
}

impl ActiveGroup {
    /// Makes a change, tells the store of it, and keeps only the memory that the group then holds.
    /// The change first adds what it needs to the reservation.
    fn update<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Group, &mut Reservation) -> T,
    ) -> T {
        let result = change(&mut self.group, &mut self.memory);
        let changed = self.group.take_changed_members();
        self.claim.update(&self.group, changed);
        self.memory.shrink_to(name.len() + self.group.footprint());
        result
    }
}

impl Roster {
    /// It begins with the members that earlier coordinators have stored. A group that cannot be
    /// taken over is released, and its members join again.
    pub fn new(term: CoordinatorTerm, memory: Pool, timing: Timing) -> Self {
        let take_over = |InheritedGroup { name, claim, state, members }| {
            let group = Group::restore(Instant::now(), timing, &state?, &members)?;
            let mut active =
                ActiveGroup { group, memory: memory.reserve_none(), claim: claim.into() };
            reserve(&mut active.memory, name.len() + active.group.footprint()).ok()?;
            Some((name, active))
        };
        let active =
            Mutex::new(term.inherited_groups().into_iter().filter_map(take_over).collect());
        Self { term, memory, active, releasing: Mutex::default(), subscribing: RwLock::default() }
    }

    /// Applies timeouts, and returns whether any group is idle.
    pub fn tick(&self) -> bool {
        let (now, mut active) = (Instant::now(), self.active.lock());
        for (name, group) in active.iter_mut() {
            group.update(name, |group, _| group.tick(now));
        }
        active.values().any(|it| it.group.is_idle())
    }

    /// Drops the idle groups. It blocks, because the store records when each became idle.
    pub fn release_idle(&self) {
        let _releasing = self.releasing.lock();
        let idle: Vec<_> = self.active.lock().extract_if(|_, it| it.group.is_idle()).collect();
        drop(idle);
    }

    /// Calls `work` with the named group, or with an empty one if that has no members. It must not
    /// change who the members are, or what they hold.
    pub fn with_group<T>(&self, name: &str, work: impl FnOnce(&mut Group) -> T) -> T {
        match self.active.lock().get_mut(name) {
            Some(active) => work(&mut active.group),
            None => work(&mut Group::default()),
        }
    }

    /// Changes the named group, or an empty one if that has no members.
    pub fn update<T>(
        &self,
        name: &str,
        change: impl FnOnce(&mut Group, &mut Reservation) -> T,
    ) -> T {
        match self.active.lock().get_mut(name) {
            Some(active) => active.update(name, change),
            None => change(&mut Group::default(), &mut self.memory.reserve_none()),
        }
    }

    /// Changes a group that need not have members yet. It blocks on the store.
    pub fn admit<T>(
        &self,
        name: &str,
        claim: GroupClaim,
        change: impl FnOnce(&mut Group, &mut Reservation) -> T,
    ) -> T {
        // Dropping the handle calls the store, so it must outlive the lock.
        let claim = Arc::new(claim);
        let new = || ActiveGroup {
            group: Group::default(),
            memory: self.memory.reserve_none(),
            claim: Arc::clone(&claim),
        };
        let result = self.active.lock().entry(name.into()).or_insert_with(new).update(name, change);
        // A refused member must not leave its group in use.
        self.release_idle();
        result
    }
}

/// This never waits, because members keep their memory for as long as they like.
pub(super) fn reserve(memory: &mut Reservation, bytes: usize) -> ApiResult {
    if bytes == 0 || memory.try_grow(bytes) {
        return Ok(());
    }
    let text = "groups have used up their share of --max-memory-bytes";
    warn(format_args!("refused a member: {text}"));
    Err(Code::COORDINATOR_NOT_AVAILABLE.error(text))
}
