//! FindCoordinator: the broker that serves a group or a transactional id.

use super::{NODE_ID, RequestContext};
use crate::server::kafka::protocol::*;

/// The types of key in FindCoordinator.
const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;

pub fn find(cx: &RequestContext, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    if !matches!(request.key_type, GROUP_KEY | TRANSACTION_KEY) {
        return FindCoordinatorResponse {
            error_code: Code::INVALID_REQUEST,
            error_message: Some("only classic groups and transactions have a coordinator".into()),
            ..Default::default()
        };
    }
    let (host, port) = (cx.session.address.host.clone(), cx.session.address.port.into());
    FindCoordinatorResponse { node_id: NODE_ID, host, port, ..Default::default() }
}
