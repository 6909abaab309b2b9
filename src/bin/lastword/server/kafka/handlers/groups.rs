//! The requests that join, leave, list, describe and delete groups. The service knows whether a
//! group exists, and the coordinator knows its members.

use std::time::Instant;

use super::{Broker, RequestContext, Response, repeated_items::distinct};
use crate::server::kafka::coordinator::{JoinContext, MemberIdentity, check_group_id};
use crate::server::kafka::protocol::*;
use crate::server::service::{Resource, random_id};

/// How much of a client's id goes into its member id.
const CLIENT_ID_CHARACTERS: usize = 100;

pub async fn join(mut cx: RequestContext, request: JoinGroupRequest) -> Response {
    // This may wait for other members, so what it keeps is charged to the group instead.
    cx.memory.shrink_to(0);
    let client_id: String = cx.header.client_id.chars().take(CLIENT_ID_CHARACTERS).collect();
    let member_id = request.member_id.clone();
    let join = JoinContext {
        request,
        new_member_id: format!("{client_id}-{:016x}{:016x}", random_id(), random_id()),
        client_id,
        client_host: format!("/{}", cx.session.client_ip),
        supports_pending: cx.header.version >= 4,
    };
    let joined = async {
        check_group_id(&join.request.group_id)?;
        let memory = cx.broker.coordinator.reserve(join.footprint())?;
        let response = cx.broker.blocking(|broker| broker.coordinator.join(join, memory)).await?;
        response.await.or(Err(Code::COORDINATOR_NOT_AVAILABLE))
    };
    let failed = |error_code| JoinGroupResponse { error_code, member_id, ..Default::default() };
    let response = joined.await.unwrap_or_else(failed);
    cx.respond_large(response).await
}

pub async fn sync(mut cx: RequestContext, request: SyncGroupRequest) -> Response {
    // This may wait for the leader, so what it keeps is charged to the group instead.
    cx.memory.shrink_to(0);
    let response = cx.broker.coordinator.sync(request).await;
    let failed = |error_code| SyncGroupResponse { error_code, ..Default::default() };
    cx.respond_large(response.unwrap_or_else(failed)).await
}

pub fn heartbeat(cx: &RequestContext, request: HeartbeatRequest) -> HeartbeatResponse {
    let HeartbeatRequest { group_id, generation_id, member_id, group_instance_id } = &request;
    let caller = MemberIdentity { generation_id: *generation_id, member_id, group_instance_id };
    let result = check_group_id(group_id).and_then(|()| {
        cx.broker.coordinator.with_group(group_id, |group| group.heartbeat(Instant::now(), caller))
    });
    HeartbeatResponse { error_code: Code::of(result), ..Default::default() }
}

pub fn leave(cx: &RequestContext, request: LeaveGroupRequest) -> LeaveGroupResponse {
    if let Err(error_code) = check_group_id(&request.group_id) {
        return LeaveGroupResponse { error_code, ..Default::default() };
    }
    cx.broker.coordinator.with_group(&request.group_id, |group| {
        let now = Instant::now();
        let mut leave = |id: &str, instance: Option<&str>| Code::of(group.leave(now, id, instance));
        let is_single_member = cx.header.version < 3;
        let error_code =
            if is_single_member { leave(&request.member_id, None) } else { Code::NONE };
        let left = |LeavingMember { member_id, group_instance_id }| {
            let error_code = leave(&member_id, Option::as_deref(&group_instance_id));
            LeftMember { member_id, group_instance_id, error_code }
        };
        let members = request.members.into_iter().map(left).collect();
        LeaveGroupResponse { error_code, members, ..Default::default() }
    })
}

pub fn list(cx: &RequestContext, request: ListGroupsRequest) -> ListGroupsResponse {
    cx.broker.coordinator.release_idle();
    let stored = cx.broker.service.groups.list().map_err(Code::from);
    let error_code = Code::of(stored.as_ref().map_err(|code| *code));
    let summary = |name: &str| cx.broker.coordinator.with_group(name, |group| group.summary(name));
    let states = &request.states_filter;
    let wanted = |group: &ListedGroup| {
        states.is_empty() || states.iter().any(|it| it.eq_ignore_ascii_case(&group.group_state))
    };
    let groups = stored.iter().flatten().map(|it| summary(&it.name)).filter(wanted).collect();
    ListGroupsResponse { error_code, groups, ..Default::default() }
}

pub fn describe(cx: &RequestContext, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    cx.broker.coordinator.release_idle();
    let describe = |group_id: String| match cx.broker.service.groups.exists(&group_id) {
        Ok(true) => cx.broker.coordinator.with_group(&group_id, |it| it.describe(&group_id)),
        // This is how Kafka describes a group that it does not have.
        Ok(false) => DescribedGroup { group_id, group_state: "Dead".into(), ..Default::default() },
        Err(error) => DescribedGroup { group_id, error_code: error.into(), ..Default::default() },
    };
    let with_operations = |group: DescribedGroup| {
        let (requested, name) = (request.include_authorized_operations, &group.group_id);
        let authorized_operations =
            cx.broker.authorized_operations(requested, Resource::Group(name));
        DescribedGroup { authorized_operations, ..group }
    };
    let groups = distinct(request.groups, String::clone).into_iter().map(describe);
    let groups = groups.map(with_operations).collect();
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
