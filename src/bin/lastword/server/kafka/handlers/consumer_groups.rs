//! The requests of the consumer group protocol of KIP-848.

use super::{Broker, RequestContext, Response, repeated_items::distinct};
use crate::server::kafka::coordinator::{Client, DescribeAccess, Heartbeat, MemberAccess};
use crate::server::kafka::protocol::*;
use crate::server::service::Resource;

pub async fn heartbeat(cx: RequestContext, request: ConsumerGroupHeartbeatRequest) -> Response {
    let (client, version) =
        (Client::new(&cx.header.client_id, cx.session.client_ip), cx.header.version);
    let beat = move |broker: &Broker| -> ApiResult<_> {
        let name = request.group_id.clone();
        let access = MemberAccess::new(broker, &name)?;
        let response = access.consumer_heartbeat(Heartbeat::parse(request, version, client)?)?;
        if response.assignment.0.is_some() {
            broker.coordinator.commits.begin_round(&name);
        }
        Ok((response, access.term(), name))
    };
    let answered = async {
        let (response, term, name) = cx.broker.blocking(beat).await?;
        term.flush(&name).await.map(|()| response).map_err(ApiError::from)
    };
    let failed = |ApiError { code, message }| ConsumerGroupHeartbeatResponse {
        error_code: code,
        error_message: Some(message),
        ..Default::default()
    };
    let response = answered.await.unwrap_or_else(failed);
    if response.assignment.0.is_none() {
        return cx.respond(&response);
    }
    cx.respond_large(response).await
}

pub fn describe(
    cx: &RequestContext,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let describe = |group_id: String| {
        let (requested, resource) =
            (request.include_authorized_operations, Resource::Group(&group_id));
        match DescribeAccess::new(&cx.broker, &group_id).and_then(|it| it.describe_consumer()) {
            Ok(group) => DescribedConsumerGroup {
                authorized_operations: cx.broker.authorized_operations(requested, resource),
                ..group
            },
            Err(ApiError { code, message }) => DescribedConsumerGroup {
                error_code: code,
                error_message: Some(message),
                group_id,
                ..Default::default()
            },
        }
    };
    let groups = distinct(request.group_ids, String::clone).into_iter().map(describe).collect();
    ConsumerGroupDescribeResponse { groups, ..Default::default() }
}
