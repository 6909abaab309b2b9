//! The requests that join, leave, list, describe and delete groups. The service knows whether a
//! group exists, and the coordinator knows its members.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::{Broker, duplicates::distinct};
use crate::server::kafka::coordinator::{JoinContext, MemberIdentity};
use crate::server::{kafka::protocol::*, service::random_id};

/// How much of a client's id goes into its member id.
const CLIENT_ID_CHARACTERS: usize = 100;

pub fn join_context(ip: IpAddr, header: &RequestHeader, request: JoinGroupRequest) -> JoinContext {
    let client_id: String = header.client_id.chars().take(CLIENT_ID_CHARACTERS).collect();
    let new_member_id = format!("{client_id}-{:016x}{:016x}", random_id(), random_id());
    let (client_host, supports_pending) = (format!("/{ip}"), header.version >= 4);
    JoinContext { request, client_id, client_host, new_member_id, supports_pending }
}

pub async fn join(broker: Arc<Broker>, join: JoinContext) -> JoinGroupResponse {
    let member_id = join.request.member_id.clone();
    let joined = async {
        check_group_id(&join.request.group_id)?;
        let memory = broker.coordinator.reserve(join.footprint())?;
        let response = broker.blocking(|broker| broker.coordinator.join(join, memory)).await?;
        response.await.or(Err(Code::COORDINATOR_NOT_AVAILABLE))
    };
    let failed = |error_code| JoinGroupResponse { error_code, member_id, ..Default::default() };
    joined.await.unwrap_or_else(failed)
}

pub async fn sync(broker: Arc<Broker>, request: SyncGroupRequest) -> SyncGroupResponse {
    let synced = async {
        check_group_id(&request.group_id)?;
        broker.coordinator.sync(request).await
    };
    synced.await.unwrap_or_else(|error_code| SyncGroupResponse { error_code, ..Default::default() })
}

pub fn heartbeat(broker: &Broker, request: &HeartbeatRequest) -> HeartbeatResponse {
    let HeartbeatRequest { group_id, generation_id, member_id, group_instance_id } = request;
    let caller = MemberIdentity { generation_id: *generation_id, member_id, group_instance_id };
    let result = check_group_id(group_id).and_then(|()| {
        broker.coordinator.with_group(group_id, |group| group.heartbeat(Instant::now(), caller))
    });
    HeartbeatResponse { error_code: Code::of(result), ..Default::default() }
}

pub fn leave(broker: &Broker, version: i16, request: LeaveGroupRequest) -> LeaveGroupResponse {
    if let Err(error_code) = check_group_id(&request.group_id) {
        return LeaveGroupResponse { error_code, ..Default::default() };
    }
    broker.coordinator.with_group(&request.group_id, |group| {
        let now = Instant::now();
        let mut leave = |id: &str, instance: Option<&str>| Code::of(group.leave(now, id, instance));
        let error_code = if version < 3 { leave(&request.member_id, None) } else { Code::NONE };
        let left = |LeavingMember { member_id, group_instance_id }| {
            let error_code = leave(&member_id, Option::as_deref(&group_instance_id));
            LeftMember { member_id, group_instance_id, error_code }
        };
        let members = request.members.into_iter().map(left).collect();
        LeaveGroupResponse { error_code, members, ..Default::default() }
    })
}

/// The group with an empty name can have offsets, for old clients, but no members.
fn check_group_id(name: &str) -> Result<(), Code> {
    if name.is_empty() { Err(Code::INVALID_GROUP_ID) } else { Ok(()) }
}

pub fn list(broker: &Broker, request: ListGroupsRequest) -> ListGroupsResponse {
    broker.coordinator.release_idle();
    let stored = broker.service.groups.list().map_err(Code::from);
    let error_code = Code::of(stored.as_ref().map_err(|code| *code));
    let summary = |name: &str| broker.coordinator.with_group(name, |group| group.summary(name));
    let states = &request.states_filter;
    let wanted = |group: &ListedGroup| {
        states.is_empty() || states.iter().any(|it| it.eq_ignore_ascii_case(&group.group_state))
    };
    let groups = stored.iter().flatten().map(|it| summary(&it.name)).filter(wanted).collect();
    ListGroupsResponse { error_code, groups, ..Default::default() }
}

pub fn describe(broker: &Broker, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    broker.coordinator.release_idle();
    let describe = |group_id: String| match broker.service.groups.exists(&group_id) {
        Ok(true) => broker.coordinator.with_group(&group_id, |it| it.describe(&group_id)),
        // This is how Kafka describes a group that it does not have.
        Ok(false) => DescribedGroup { group_id, group_state: "Dead".into(), ..Default::default() },
        Err(error) => DescribedGroup { group_id, error_code: error.into(), ..Default::default() },
    };
    let authorized_operations =
        authorized_operations(request.include_authorized_operations, GROUP_OPERATIONS);
    let groups = distinct(request.groups, String::clone).into_iter().map(describe);
    let groups = groups.map(|group| DescribedGroup { authorized_operations, ..group }).collect();
    DescribeGroupsResponse { groups, ..Default::default() }
}

pub fn delete(broker: &Broker, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    broker.coordinator.release_idle();
    let groups = distinct(request.groups_names, String::clone).into_iter().map(|group_id| {
        let error_code = Code::of(broker.service.groups.delete(&group_id).map_err(Code::from));
        DeletedGroup { group_id, error_code }
    });
    DeleteGroupsResponse { groups: groups.collect(), ..Default::default() }
}
