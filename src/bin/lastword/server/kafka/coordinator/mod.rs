//! The group coordinator, which runs the protocols by which Kafka's clients divide partitions.
//!
//! ```text
//! access      the only way in: what a caller may do to a group, once its permission is checked
//! group       a group under either protocol, and what both protocols have in common
//! classic/    the state machine of the protocol in which the group's leader assigns
//! commits     the order of offset commits around a change of owners
//! consumer/   the state machine of KIP-848, in which the server assigns
//! embedded    the subscriptions and assignments that classic consumers send as bytes
//! ```
//!
//! This file adds the clock and the memory budget, and registers each change of members with the
//! store, which answers everyone else's questions about who is in a group.

mod access;
mod classic;
mod commits;
mod consumer;
mod embedded;
mod group;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use lastword::HostedGroup;
use parking_lot::Mutex;

use super::protocol::*;
use crate::server::log::warn;
use crate::server::memory::{Pool, Reservation};
pub use access::{DeleteAccess, DescribeAccess, MemberAccess};
pub use classic::{JoinContext, SESSION_TIMEOUTS_MS};
use commits::CommitOrder;
pub use consumer::Heartbeat;
use group::Group;
pub use group::{Client, CommitKind, MAX_MEMBERS, MemberIdentity};

pub struct Coordinator {
    memory: Pool,
    /// Async tasks take this lock, so its holder never waits for the store.
    active: Mutex<HashMap<String, ActiveGroup>>,
    /// Held until idle groups are released in the store, so that a second caller waits for that.
    releasing: Mutex<()>,
    /// A member holds a read lock from when tombstones begin to wait for it until the store knows
    /// its topics. Deleting offsets in between would end that wait.
    subscribing: parking_lot::RwLock<()>,
    pub commits: CommitOrder,
}

/// A group that has members.
struct ActiveGroup {
    group: Group,
    memory: Reservation,
    hosted: Arc<HostedGroup>,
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
        for id in self.group.take_changed_members() {
            match self.group.registration(&id) {
                Some(member) => self.hosted.set_member(member),
                None => self.hosted.remove_member(&id),
            }
        }
        self.memory.shrink_to(name.len() + self.group.footprint());
        result
    }
}

impl Coordinator {
    pub fn new(memory: Pool) -> Self {
        let (active, releasing, subscribing, commits) = Default::default();
        Self { memory, active, releasing, subscribing, commits }
    }

    /// Applies timeouts, and returns whether any group is idle.
    pub fn tick(&self) -> bool {
        self.commits.prune();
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
    fn with_group<T>(&self, name: &str, work: impl FnOnce(&mut Group) -> T) -> T {
        match self.active.lock().get_mut(name) {
            Some(active) => work(&mut active.group),
            None => work(&mut Group::default()),
        }
    }

    /// Changes the named group, or an empty one if that has no members.
    fn update<T>(&self, name: &str, change: impl FnOnce(&mut Group, &mut Reservation) -> T) -> T {
        match self.active.lock().get_mut(name) {
            Some(active) => active.update(name, change),
            None => change(&mut Group::default(), &mut self.memory.reserve_none()),
        }
    }

    /// Changes a group that need not have members yet. It blocks on the store.
    fn admit<T>(
        &self,
        name: &str,
        hosted: HostedGroup,
        change: impl FnOnce(&mut Group, &mut Reservation) -> T,
    ) -> T {
        // Dropping the handle calls the store, so it must outlive the lock.
        let hosted = Arc::new(hosted);
        let new = || ActiveGroup {
            group: Group::default(),
            memory: self.memory.reserve_none(),
            hosted: Arc::clone(&hosted),
        };
        let result = self.active.lock().entry(name.into()).or_insert_with(new).update(name, change);
        // A refused member must not leave its group in use.
        self.release_idle();
        result
    }
}

/// This never waits, because members keep their memory for as long as they like.
fn reserve(memory: &mut Reservation, bytes: usize) -> ApiResult {
    if bytes == 0 || memory.try_grow(bytes) {
        return Ok(());
    }
    let text = "groups have used up their share of --max-memory-bytes";
    warn(format_args!("refused a member: {text}"));
    Err(Code::COORDINATOR_NOT_AVAILABLE.error(text))
}
