//! The requests of the consumer group protocol of KIP-848.

use super::{RequestContext, Response};
use crate::server::kafka::protocol::*;

pub async fn heartbeat(cx: RequestContext, _: ConsumerGroupHeartbeatRequest) -> Response {
    cx.respond(&ConsumerGroupHeartbeatResponse::default())
}

pub fn describe(
    _: &RequestContext,
    _: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    Default::default()
}
