//! The requests of the classic group protocol, and those that list, describe and delete groups.

use std::collections::HashSet;

use super::{Broker, RequestContext, Response, repeated_items::distinct};
use crate::server::kafka::coordinator::{Client, DeleteAccess, DescribeAccess, JoinContext};
use crate::server::kafka::coordinator::{MemberAccess, MemberIdentity};
use crate::server::kafka::protocol::*;
use crate::server::service::Resource;

const FIRST_JOIN_WITH_PENDING: i16 = 4;
const FIRST_JOIN_WITH_SKIP: i16 = 9;
const FIRST_BATCHED_LEAVE: i16 = 3;
/// Earlier versions of DescribeGroups call a group that does not exist dead.
const FIRST_DESCRIBE_WITH_NOT_FOUND: i16 = 6;

pub async fn join(mut cx: RequestContext, request: JoinGroupRequest) -> Response {
    // This may wait for other members, so what it keeps is charged to the group instead.
    cx.memory.shrink_to(0);
    let client = Client::new(&cx.header.client_id, cx.session.client_ip);
    let member_id = request.member_id.clone();
    let join = JoinContext {
        request,
        new_member_id: client.new_member_id(),
        client,
        topics: Default::default(),
        initial_delay: cx.broker.service.store_config().group_initial_rebalance_delay,
        supports_pending: cx.header.version >= FIRST_JOIN_WITH_PENDING,
        can_skip_assignment: cx.header.version >= FIRST_JOIN_WITH_SKIP,
    };
    let start = |broker: &Broker| {
        let name = join.request.group_id.clone();
        let access = MemberAccess::to_classic(broker, &name)?;
        log_reason(&name, "joins", &join.request.reason);
        Ok::<_, Code>((access.join(join)?, access.term(), name))
    };
    let joined = async {
        let (response, term, name) = cx.broker.blocking(start).await?;
        let response = response.await.or(Err(Code::COORDINATOR_NOT_AVAILABLE))?;
        term.flush(&name).await.map(|()| response).map_err(Code::from)
    };
    let failed = |error_code| JoinGroupResponse { error_code, member_id, ..Default::default() };
    let response = joined.await.unwrap_or_else(failed);
    cx.respond_large(response).await
}

fn log_reason(group: &str, action: &str, reason: &Option<String>) {
    if let Some(reason) = reason.as_deref().filter(|it| !it.is_empty()) {
        tracing::debug!(group, reason, "a member {action}");
    }
}

pub async fn sync(mut cx: RequestContext, mut request: SyncGroupRequest) -> Response {
    let started = MemberAccess::to_classic(&cx.broker, &request.group_id)
        .and_then(|it| Ok((it.sync(&request)?, it.term())));
    // This may wait for the leader, so what it keeps is charged to the group instead.
    let group = std::mem::take(&mut request.group_id);
    drop(request);
    cx.memory.shrink_to(0);
    let synced = async {
        let (response, term) = started?;
        let response = response.await.or(Err(Code::COORDINATOR_NOT_AVAILABLE));
        cx.broker.coordinator.commits.begin_round(&group);
        term.flush(&group).await?;
        response
    };
    let failed = |error_code| SyncGroupResponse { error_code, ..Default::default() };
    let response = synced.await.unwrap_or_else(failed);
    cx.respond_large(response).await
}

pub fn heartbeat(cx: &RequestContext, request: HeartbeatRequest) -> HeartbeatResponse {
    let HeartbeatRequest { group_id, generation_id, member_id, group_instance_id } = &request;
    let caller = MemberIdentity { generation_id: *generation_id, member_id, group_instance_id };
    let access = MemberAccess::to_classic(&cx.broker, group_id);
    let error_code = Code::of(access.and_then(|it| it.classic_heartbeat(caller)));
    HeartbeatResponse { error_code, ..Default::default() }
}

pub fn leave(broker: &Broker, request: LeaveGroupRequest, version: i16) -> LeaveGroupResponse {
    let LeaveGroupRequest { group_id, member_id, members } = request;
    let is_batched = version >= FIRST_BATCHED_LEAVE;
    let members =
        if is_batched { members } else { vec![LeavingMember { member_id, ..Default::default() }] };
    let codes = match MemberAccess::to_classic(broker, &group_id).and_then(|it| it.leave(&members))
    {
        Ok(codes) if is_batched => codes,
        other => {
            let error_code = other.map_or_else(|code| code, |codes| codes[0]);
            return LeaveGroupResponse { error_code, ..Default::default() };
        }
    };
    let left = |(error_code, LeavingMember { member_id, group_instance_id, reason })| {
        log_reason(&group_id, "leaves", &reason);
        LeftMember { member_id, group_instance_id, error_code }
    };
    let members = codes.into_iter().zip(members).map(left).collect();
    LeaveGroupResponse { members, ..Default::default() }
}

/// Clients ask every broker, so only the coordinator lists any.
pub fn list(cx: &RequestContext, request: ListGroupsRequest) -> ListGroupsResponse {
    let stored = match cx.broker.coordinator.check_serving(&cx.broker.service) {
        Err(Code::NOT_COORDINATOR) => Ok(Vec::new()),
        serving => serving.and_then(|()| Ok(cx.broker.service.groups.list()?)),
    };
    let (states, types) = (filter(&request.states_filter), filter(&request.types_filter));
    let summarize = |name| match DescribeAccess::new(&cx.broker, name) {
        Err(error) if error.code == Code::GROUP_AUTHORIZATION_FAILED => None,
        access => Some(access.map(|it| it.summary()).map_err(|_| Code::COORDINATOR_NOT_AVAILABLE)),
    };
    let listed = stored.as_ref().map_err(|code| *code).and_then(|all| {
        all.iter().filter_map(|it| summarize(&it.summary.group)).collect::<Result<Vec<_>, _>>()
    });
    let (error_code, groups) =
        (Code::of(listed.as_ref().map_err(|code| *code)), listed.into_iter().flatten());
    let groups = groups.filter(|it| states(&it.group_state) && types(&it.group_type)).collect();
    ListGroupsResponse { error_code, groups, ..Default::default() }
}

/// Passes the `wanted` words in any case, or all if there are none.
fn filter(wanted: &[String]) -> impl Fn(&str) -> bool {
    let wanted: HashSet<_> = wanted.iter().map(|word| word.to_ascii_lowercase()).collect();
    move |word| wanted.is_empty() || wanted.contains(&word.to_ascii_lowercase())
}

pub fn describe(cx: &RequestContext, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let describe = |group_id: String| {
        let found = DescribeAccess::new(&cx.broker, &group_id).and_then(|it| it.describe_classic());
        let (requested, resource) =
            (request.include_authorized_operations, Resource::Group(&group_id));
        let authorized_operations = cx.broker.authorized_operations(requested, resource);
        let ApiError { code, message } = match found {
            Ok(group) => return DescribedGroup { authorized_operations, ..group },
            Err(error) => error,
        };
        let is_missing = code == Code::GROUP_ID_NOT_FOUND;
        let group_state = if is_missing { "Dead".into() } else { String::new() };
        let group = DescribedGroup { group_id, group_state, ..Default::default() };
        if is_missing && cx.header.version < FIRST_DESCRIBE_WITH_NOT_FOUND {
            return DescribedGroup { authorized_operations, ..group };
        }
        DescribedGroup { error_code: code, error_message: Some(message), ..group }
    };
    let groups = distinct(request.groups, String::clone).into_iter().map(describe).collect();
    DescribeGroupsResponse { groups, ..Default::default() }
}

pub fn delete(broker: &Broker, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let groups = distinct(request.groups_names, String::clone).into_iter().map(|group_id| {
        let error_code = Code::of(DeleteAccess::delete_group(broker, &group_id));
        DeletedGroup { group_id, error_code }
    });
    DeleteGroupsResponse { groups: groups.collect(), ..Default::default() }
}
