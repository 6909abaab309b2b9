//! FindCoordinator: the broker that serves a group or a transactional id.

use super::{NODE_ID, RequestContext};
use crate::model::Operation;
use crate::server::kafka::protocol::*;
use crate::server::service::Resource;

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
    let allowed = match key_type {
        GROUP_KEY => check(Resource::Group(&key)),
        TRANSACTION_KEY => check(Resource::TransactionalId(&key)),
        _ => Err(Code::INVALID_REQUEST.error("only groups and transactions have a coordinator")),
    };
    if let Err(ApiError { code: error_code, message }) = allowed {
        return FoundCoordinator {
            key,
            error_code,
            error_message: Some(message),
            ..Default::default()
        };
    }
    let (host, port) = (cx.session.address.host.clone(), cx.session.address.port.into());
    FoundCoordinator { key, node_id: NODE_ID, host, port, ..Default::default() }
}
