//! FindCoordinator: the broker that serves a group or a transactional id.

use super::{NODE_ID, RequestContext};
use crate::model::Operation;
use crate::server::kafka::protocol::*;
use crate::server::service::{CoordinatorPlace, Resource};

/// The types of key in FindCoordinator.
const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;
const FIRST_BATCHED: i16 = 4;

pub fn find(cx: &RequestContext, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let find = |key| find_one(cx, request.key_type, key);
    if cx.header.version >= FIRST_BATCHED {
        let coordinators = request.coordinator_keys.into_iter().map(find).collect();
        return FindCoordinatorResponse { coordinators, ..Default::default() };
    }
    let FoundCoordinator { node_id, host, port, error_code, error_message, .. } = find(request.key);
    FindCoordinatorResponse { error_code, error_message, node_id, host, port, ..Default::default() }
}

fn find_one(cx: &RequestContext, key_type: i8, key: String) -> FoundCoordinator {
    let check = |resource| Ok(cx.broker.service.guard.check(Operation::Describe, resource)?);
    let place = match key_type {
        GROUP_KEY => check(Resource::Group(&key))
            .and_then(|()| Ok(cx.broker.service.groups.coordinator()?)),
        TRANSACTION_KEY => check(Resource::TransactionalId(&key)).map(|()| CoordinatorPlace::Here),
        _ => Err(Code::INVALID_REQUEST.error("only groups and transactions have a coordinator")),
    };
    match place.and_then(|place| locate(cx, place)) {
        Ok((node_id, host, port)) => {
            FoundCoordinator { key, node_id, host, port: port.into(), ..Default::default() }
        }
        Err(ApiError { code: error_code, message }) => {
            FoundCoordinator { key, error_code, error_message: Some(message), ..Default::default() }
        }
    }
}

fn locate(cx: &RequestContext, place: CoordinatorPlace) -> ApiResult<(i32, String, u16)> {
    let layout = cx.broker.service.cluster.layout();
    let CoordinatorPlace::Node(node) = place else {
        let me = layout.map_or(NODE_ID, |layout| layout.me.0.cast_signed());
        return Ok((me, cx.session.address.host.clone(), cx.session.address.port));
    };
    let address = layout.and_then(|layout| {
        let (_, member) = layout.members.into_iter().find(|(id, _)| *id == node)?;
        let (host, port) = member.clients.kafka.as_deref()?.rsplit_once(':')?;
        Some((node.0.cast_signed(), host.trim_matches(['[', ']']).into(), port.parse().ok()?))
    });
    address.ok_or_else(|| Code::COORDINATOR_NOT_AVAILABLE.error("its address is not known yet"))
}
