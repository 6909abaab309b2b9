//! Membership. Whether a group exists is the store's business; who is in it is the coordinator's.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;
use std::time::Instant;

use lastword::{Error, ErrorKind, GroupHold};
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, RwLock, oneshot};

use super::{Broker, Peer, distinct, random};
use crate::output::tell;
use crate::server::coordinator::{Caller, Coordinator, Joiner, Time};
use crate::server::log::warn;
use crate::server::memory::{Pool, Reservation};
use crate::server::wire::Header;
use crate::server::wire::admin::{GROUP_OPERATIONS, operations};
use crate::server::wire::code::Code;
use crate::server::wire::groups::*;

/// How much of a client's id goes into its member id.
const CLIENT_ID_CHARACTERS: usize = 100;

/// The groups that have members.
pub struct Groups {
    began: Instant,
    memory: Pool,
    live: Mutex<HashMap<String, Live>>,
    /// Held until released groups are released in the store too.
    releasing: Mutex<()>,
    /// Shared by each commit from its check until it is stored.
    commits: Arc<RwLock<()>>,
}

struct Live {
    coordinator: Coordinator,
    memory: Reservation,
    /// Keeps the group's offsets from expiring.
    _hold: GroupHold,
}

impl Live {
    /// Takes a step for which `memory` was reserved, and keeps only what the group then holds.
    fn step(&mut self, name: &str, memory: Reservation, step: impl FnOnce(&mut Coordinator)) {
        step(&mut self.coordinator);
        self.memory.merge(memory);
        self.memory.shrink_to(name.len() + self.coordinator.footprint());
    }
}

impl Groups {
    pub fn new(memory: Pool) -> Self {
        Self {
            memory,
            began: Instant::now(),
            live: Mutex::default(),
            releasing: Mutex::default(),
            commits: Arc::default(),
        }
    }

    /// Applies timeouts, and says whether any group is now idle.
    pub fn tick(&self) -> bool {
        let (now, mut live) = (self.began.elapsed(), self.live.lock());
        for (name, group) in live.iter_mut() {
            group.step(name, self.memory.none(), |group| group.tick(now));
        }
        live.values().any(|group| group.coordinator.is_idle())
    }

    /// Lets go of the idle groups. It blocks, since the store notes when each became idle.
    pub fn release_idle(&self) {
        let _one_at_a_time = self.releasing.lock();
        let idle: Vec<_> =
            self.live.lock().extract_if(|_, group| group.coordinator.is_idle()).collect();
        drop(idle);
    }

    pub async fn sync(&self, request: SyncGroupRequest) -> SyncGroupResponse {
        let (name, (reply, response)) = (request.group_id.clone(), oneshot::channel());
        let assigned = request.assignments.iter().map(|given| given.assignment.len()).sum();
        let memory = match check_joinable(&name).and_then(|()| self.reserve(assigned)) {
            Ok(memory) => memory,
            Err(error_code) => return SyncGroupResponse { error_code, ..Default::default() },
        };
        let sync = |group: &mut Coordinator| group.sync(self.began.elapsed(), request, reply);
        match self.live.lock().get_mut(&name) {
            Some(group) => group.step(&name, memory, sync),
            None => sync(&mut Coordinator::default()),
        }
        let error_code = Code::COORDINATOR_NOT_AVAILABLE;
        let response =
            response.await.unwrap_or(SyncGroupResponse { error_code, ..Default::default() });
        // A new owner must see its predecessor's last commit, and never be overwritten by it.
        drop(self.commits.write().await);
        response
    }

    pub fn heartbeat(&self, request: &HeartbeatRequest) -> HeartbeatResponse {
        let caller =
            Caller::new(request.generation_id, &request.member_id, &request.group_instance_id);
        let heard = check_joinable(&request.group_id)
            .and_then(|()| self.with(&request.group_id, |group, now| group.heartbeat(now, caller)));
        HeartbeatResponse { error_code: Code::of(heard), ..Default::default() }
    }

    pub fn leave(&self, version: i16, request: LeaveGroupRequest) -> LeaveGroupResponse {
        if let Err(error_code) = check_joinable(&request.group_id) {
            return LeaveGroupResponse { error_code, ..Default::default() };
        }
        self.with(&request.group_id, |group, now| {
            let mut leave =
                |id: &str, instance: Option<&str>| Code::of(group.leave(now, id, instance));
            let error_code = if version < 3 { leave(&request.member_id, None) } else { Code::NONE };
            let left = |LeavingMember { member_id, group_instance_id }| {
                let error_code = leave(&member_id, Option::as_deref(&group_instance_id));
                LeftMember { member_id, group_instance_id, error_code }
            };
            let members = request.members.into_iter().map(left).collect();
            LeaveGroupResponse { error_code, members, ..Default::default() }
        })
    }

    /// The right to store this commit, which lasts as long as the guard.
    pub async fn admit(
        &self,
        request: &OffsetCommitRequest,
    ) -> Result<OwnedRwLockReadGuard<()>, Code> {
        let guard = Arc::clone(&self.commits).read_owned().await;
        let caller =
            Caller::new(request.generation_id, &request.member_id, &request.group_instance_id);
        self.with(&request.group_id, |group, now| group.check_commit(now, caller)).map(|()| guard)
    }

    /// A group that is not live behaves as an empty one.
    fn with<T>(&self, name: &str, step: impl FnOnce(&mut Coordinator, Time) -> T) -> T {
        match self.live.lock().get_mut(name) {
            Some(group) => step(&mut group.coordinator, self.began.elapsed()),
            None => step(&mut Coordinator::default(), self.began.elapsed()),
        }
    }

    /// Members keep their memory for as long as they like, so waiting for it might never end.
    fn reserve(&self, bytes: usize) -> Result<Reservation, Code> {
        self.memory.try_reserve(bytes).ok_or_else(|| {
            warn("refused a member: groups have used up their share of --max-memory-bytes");
            Code::COORDINATOR_NOT_AVAILABLE
        })
    }

    fn join(
        &self,
        hold: GroupHold,
        memory: Reservation,
        joiner: Joiner,
        reply: oneshot::Sender<JoinGroupResponse>,
    ) {
        // It outlives the lock, which the reactor takes too: dropping a hold calls the store.
        let _spare;
        let (name, mut live) = (joiner.request.group_id.clone(), self.live.lock());
        let group = match live.entry(name.clone()) {
            Entry::Vacant(place) => place.insert(Live {
                coordinator: Default::default(),
                memory: self.memory.none(),
                _hold: hold,
            }),
            Entry::Occupied(group) => {
                _spare = hold;
                group.into_mut()
            }
        };
        group.step(&name, memory, |group| group.join(self.began.elapsed(), joiner, reply));
    }
}

impl Broker {
    /// The store logs a group as it marks it. This names those that were marked before this run.
    pub fn log_lost_groups(&self) {
        match self.store.groups() {
            Ok(groups) => groups.iter().filter(|group| group.lost).for_each(|group| {
                tell(format_args!(
                    "warning: group {:?} may have missed a delete; discard what it has \
                     built, and reset it",
                    group.name
                ));
            }),
            Err(error) => warn(error),
        }
    }
}

/// The group with no name can have offsets, for old clients, but no members.
fn check_joinable(name: &str) -> Result<(), Code> {
    if name.is_empty() { Err(Code::INVALID_GROUP_ID) } else { Ok(()) }
}

/// The code for an error about a group, where "not found" and "invalid" mean the group.
fn group_code(error: &Error) -> Code {
    match error.kind() {
        ErrorKind::NotFound => Code::GROUP_ID_NOT_FOUND,
        ErrorKind::InvalidInput => Code::INVALID_GROUP_ID,
        ErrorKind::InUse => Code::NON_EMPTY_GROUP,
        // Clients retry this one.
        ErrorKind::DiskFull | ErrorKind::Io | ErrorKind::QueueFailed | ErrorKind::Closed => {
            Code::COORDINATOR_NOT_AVAILABLE
        }
        _ => Code::UNKNOWN_SERVER_ERROR,
    }
}

/// [`group_code`], with the reason on standard error, since these responses have no text.
pub fn refuse(error: Error) -> Code {
    warn(&error);
    group_code(&error)
}

pub async fn join(
    broker: &Arc<Broker>,
    peer: Peer,
    header: &Header,
    request: JoinGroupRequest,
) -> JoinGroupResponse {
    let member_id = request.member_id.clone();
    let client_id: String = header.client_id.chars().take(CLIENT_ID_CHARACTERS).collect();
    let joiner = Joiner {
        request,
        fresh_id: format!("{client_id}-{:016x}{:016x}", random(), random()),
        client_id,
        client_host: format!("/{}", peer.remote.ip()),
        takes_invitation: header.version >= 4,
    };
    let (reply, response) = oneshot::channel();
    let joined = async {
        check_joinable(&joiner.request.group_id)?;
        let memory = broker.groups.reserve(joiner.footprint())?;
        let join = move |broker: &Broker| {
            broker.groups.join(hold(broker, &joiner).map_err(refuse)?, memory, joiner, reply);
            Ok(())
        };
        broker.blocking(join).await
    };
    let response = match joined.await {
        Ok(()) => response.await.map_err(|_| Code::COORDINATOR_NOT_AVAILABLE),
        Err(code) => Err(code),
    };
    response.unwrap_or_else(|error_code| JoinGroupResponse {
        error_code,
        member_id,
        ..Default::default()
    })
}

/// Marks the group as in use, and as a reader of the joiner's topics before it can read them.
fn hold(broker: &Broker, joiner: &Joiner) -> lastword::Result<GroupHold> {
    // Those that have just emptied must not count towards the limit on groups.
    broker.groups.release_idle();
    let group = broker.store.group(&joiner.request.group_id)?;
    let hold = group.hold()?;
    // A topic that is missing or cannot be opened yields nothing to read.
    let mut readable = joiner.topics().into_iter().filter(|topic| broker.topic(topic).is_ok());
    readable.try_for_each(|topic| group.subscribe(&topic)).map(|()| hold)
}

pub fn list(broker: &Broker, request: ListGroupsRequest) -> ListGroupsResponse {
    broker.groups.release_idle();
    let names = match broker.store.groups() {
        Ok(groups) => groups.into_iter().map(|group| group.name),
        Err(error) => {
            return ListGroupsResponse { error_code: refuse(error), ..Default::default() };
        }
    };
    let listed = |group_id: String| {
        let (protocol_type, group_state) = broker
            .groups
            .with(&group_id, |group, _| (group.protocol_type().into(), group.state().into()));
        ListedGroup { group_id, protocol_type, group_state }
    };
    let states = &request.states_filter;
    let wanted = |group: &ListedGroup| {
        states.is_empty()
            || states.iter().any(|state| state.eq_ignore_ascii_case(&group.group_state))
    };
    let groups = names.map(listed).filter(wanted).collect();
    ListGroupsResponse { groups, ..Default::default() }
}

pub fn describe(broker: &Broker, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    broker.groups.release_idle();
    let authorized_operations = operations(request.include_authorized_operations, GROUP_OPERATIONS);
    let find = |name: &str| broker.store.group(name).and_then(|group| group.offsets());
    let describe = |group_id: String| match find(&group_id).map_err(|error| group_code(&error)) {
        Ok(_) => broker.groups.with(&group_id, |group, _| group.describe(group_id.clone())),
        // This is how Kafka describes a group that it does not have.
        Err(Code::GROUP_ID_NOT_FOUND | Code::INVALID_GROUP_ID) => {
            DescribedGroup { group_id, group_state: "Dead".into(), ..Default::default() }
        }
        Err(error_code) => DescribedGroup { group_id, error_code, ..Default::default() },
    };
    let groups = distinct(request.groups).into_iter().map(describe);
    let groups = groups.map(|group| DescribedGroup { authorized_operations, ..group }).collect();
    DescribeGroupsResponse { groups, ..Default::default() }
}

pub fn delete(broker: &Broker, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    broker.groups.release_idle();
    let delete = |group_id: String| {
        let deleted = broker.store.group(&group_id).and_then(|group| group.delete());
        DeletedGroup { group_id, error_code: Code::of(deleted.map_err(refuse)) }
    };
    let groups = distinct(request.groups_names).into_iter().map(delete).collect();
    DeleteGroupsResponse { groups, ..Default::default() }
}
