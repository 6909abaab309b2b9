//! FindCoordinator: the broker that serves a group or a transactional id.

use super::RequestContext;
use super::brokers::{Brokers, broker_id};
use crate::model::Operation;
use crate::server::kafka::protocol::*;
use crate::server::service::{CoordinatorPlace, Resource};

/// The types of key in FindCoordinator.
const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;
const FIRST_BATCHED: i16 = 4;

pub fn find(cx: &RequestContext, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let brokers = cx.brokers();
    let find = |key| find_one(cx, &brokers, request.key_type, key);
    if cx.header.version >= FIRST_BATCHED {
        let coordinators = request.coordinator_keys.into_iter().map(find).collect();
        return FindCoordinatorResponse { coordinators, ..Default::default() };
    }
    let FoundCoordinator { node_id, host, port, error_code, error_message, .. } = find(request.key);
    FindCoordinatorResponse { error_code, error_message, node_id, host, port, ..Default::default() }
}

fn find_one(cx: &RequestContext, brokers: &Brokers, key_type: i8, key: String) -> FoundCoordinator {
    let found = coordinator_of(cx, key_type, &key).and_then(|place| {
        let id =
            if let CoordinatorPlace::Node(node) = place { broker_id(node) } else { brokers.me };
        let broker = brokers.get(id).cloned();
        broker.ok_or_else(|| Code::COORDINATOR_NOT_AVAILABLE.error("the coordinator is down"))
    });
    match found {
        Ok(BrokerMetadata { node_id, host, port, .. }) => {
            FoundCoordinator { key, node_id, host, port, ..Default::default() }
        }
        Err(ApiError { code: error_code, message }) => {
            FoundCoordinator { key, error_code, error_message: Some(message), ..Default::default() }
        }
    }
}

fn coordinator_of(cx: &RequestContext, key_type: i8, key: &str) -> ApiResult<CoordinatorPlace> {
    let service = &cx.broker.service;
    match key_type {
        GROUP_KEY => {
            service.guard.check(Operation::Describe, Resource::Group(key))?;
            // After three refusals librdkafka asks no more, and its transaction waits for ever.
            // A node that is named in error sends it on.
            Ok(service.groups.last_coordinator()?)
        }
        TRANSACTION_KEY => Ok(service.transactions.coordinator(key)?),
        _ => Err(Code::INVALID_REQUEST.error("only groups and transactions have a coordinator")),
    }
}
