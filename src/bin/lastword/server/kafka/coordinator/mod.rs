//! The group coordinator, which has the members of all consumer groups in memory.
//!
//! `group` is the state machine of one group, and `member` is one of its members. This file adds
//! the clock, the memory budget, and the ordering of offset commits with rebalances.

mod group;
mod member;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use lastword::GroupHold;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use super::protocol::*;
use crate::model::MemberReport;
use crate::server::log::warn;
use crate::server::memory::{Pool, Reservation};
use crate::server::service::{ClientMembers, Groups};
use group::{Group, JoinReceiver};
pub use group::{MAX_MEMBERS, SESSION_TIMEOUTS_MS};
pub use member::{JoinContext, MemberIdentity};

/// Keeps a rebalance from completing until an offset commit is stored.
pub type CommitGuard = OwnedRwLockReadGuard<()>;

pub struct Coordinator {
    stored: Groups,
    memory: Pool,
    active: Mutex<HashMap<String, ActiveGroup>>,
    /// Held until idle groups are released in the store, so that a second caller waits for that.
    releasing: Mutex<()>,
    /// Each commit holds a read lock from its check until it is stored.
    commits: Arc<RwLock<()>>,
}

/// A group that has members.
struct ActiveGroup {
    group: Group,
    memory: Reservation,
    _hold: Arc<GroupHold>,
}

impl ActiveGroup {
    /// Makes a change for which `memory` was reserved, and keeps only what the group then holds.
    fn update<T>(&mut self, name: &str, memory: Reservation, f: impl FnOnce(&mut Group) -> T) -> T {
        let result = f(&mut self.group);
        self.memory.merge(memory);
        self.memory.shrink_to(name.len() + self.group.footprint());
        result
    }
}

impl Coordinator {
    pub fn new(stored: Groups, memory: Pool) -> Self {
        let (active, releasing, commits) = Default::default();
        Self { stored, memory, active, releasing, commits }
    }

    /// Applies timeouts, and returns whether any group is idle.
    pub fn tick(&self) -> bool {
        let (now, mut active) = (Instant::now(), self.active.lock());
        for (name, group) in active.iter_mut() {
            group.update(name, self.memory.reserve_none(), |group| group.tick(now));
        }
        active.values().any(|it| it.group.is_idle())
    }

    /// Drops the idle groups. It blocks, because the store records when each became idle.
    pub fn release_idle(&self) {
        let _releasing = self.releasing.lock();
        let idle: Vec<_> = self.active.lock().extract_if(|_, it| it.group.is_idle()).collect();
        drop(idle);
    }

    /// Blocks on the store. The response arrives when the rebalance completes.
    pub fn join(&self, join: JoinContext, memory: Reservation) -> Result<JoinReceiver, Code> {
        // Groups that have just emptied must not count towards the limit on groups.
        self.release_idle();
        let name = join.request.group_id.clone();
        // Dropping a hold calls the store, so this must outlive the lock, which async tasks take.
        let hold = Arc::new(self.stored.hold(&name, join.topics())?);
        let mut active = self.active.lock();
        let group = active.entry(name.clone()).or_insert_with(|| ActiveGroup {
            group: Group::default(),
            memory: self.memory.reserve_none(),
            _hold: Arc::clone(&hold),
        });
        Ok(group.update(&name, memory, |group| group.join(Instant::now(), join)))
    }

    pub async fn sync(&self, request: SyncGroupRequest) -> Result<SyncGroupResponse, Code> {
        check_group_id(&request.group_id)?;
        let (name, assignments) = (request.group_id.clone(), &request.assignments);
        let memory = self.reserve(assignments.iter().map(|it| it.assignment.len()).sum())?;
        let response = match self.active.lock().get_mut(&name) {
            Some(group) => group.update(&name, memory, |it| it.sync(Instant::now(), request))?,
            None => return Err(Code::UNKNOWN_MEMBER_ID),
        };
        let response = response.await.or(Err(Code::COORDINATOR_NOT_AVAILABLE));
        // A new owner must see its predecessor's last commit, and never be overwritten by it.
        drop(self.commits.write().await);
        response
    }

    /// The guard must be held from the check that a member may commit until the commit is stored.
    pub async fn begin_commit(&self) -> CommitGuard {
        Arc::clone(&self.commits).read_owned().await
    }

    /// Calls `work` with the named group, or with an empty one if that has no members.
    pub fn with_group<T>(&self, name: &str, work: impl FnOnce(&mut Group) -> T) -> T {
        match self.active.lock().get_mut(name) {
            Some(active) => work(&mut active.group),
            None => work(&mut Group::default()),
        }
    }

    /// This never waits, because members keep their memory for as long as they like.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation, Code> {
        self.memory.try_reserve(bytes).ok_or_else(|| {
            warn("refused a member: groups have used up their share of --max-memory-bytes");
            Code::COORDINATOR_NOT_AVAILABLE
        })
    }
}

impl ClientMembers for Coordinator {
    fn members(&self, group: &str) -> Vec<MemberReport> {
        self.with_group(group, |group| group.report_members())
    }

    fn release_idle(&self) {
        Coordinator::release_idle(self);
    }
}

impl fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Coordinator").finish_non_exhaustive()
    }
}

/// The group with an empty name can have offsets, for old clients, but no members.
pub fn check_group_id(name: &str) -> Result<(), Code> {
    if name.is_empty() { Err(Code::INVALID_GROUP_ID) } else { Ok(()) }
}
