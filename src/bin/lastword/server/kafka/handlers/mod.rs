//! The handlers, which turn each request into calls to the service and the results into a response.
//!
//! [`dispatch`] picks the handler, and `context` has the ways to run it. Each other file has one
//! family of requests, except the helpers `duplicates` and `retries`.

mod configs;
mod context;
mod duplicates;
mod fetch;
mod group_offsets;
mod groups;
mod list_offsets;
mod metadata;
mod produce;
mod retries;
mod topics;

use std::net::IpAddr;
use std::sync::Arc;

use super::broker::{Broker, NODE_ID};
use super::protocol::{DecodedRequest, Request};
use crate::server::{config::Address, memory::Reservation};
pub use context::Reply;
use context::RequestContext;

/// What the handlers know about one connection.
pub struct Session {
    pub client_ip: IpAddr,
    /// The address that this client is told to use for the broker.
    address: Address,
    retries: retries::Retries,
}

impl Session {
    pub fn new(client_ip: IpAddr, address: Address) -> Self {
        Self { client_ip, address, retries: Default::default() }
    }
}

/// Starts a request, whose decoded form has `memory`. When this returns, the batches of a produce
/// have their offsets. A request that blocks or waits runs only when its reply is awaited.
pub async fn dispatch(
    broker: &Arc<Broker>,
    session: &mut Session,
    DecodedRequest { header, request, .. }: DecodedRequest,
    memory: Reservation,
) -> Reply {
    let version = header.version;
    let cx = RequestContext { broker: Arc::clone(broker), header, memory };
    match request {
        Request::Produce(request) => produce::produce(cx, request, &mut session.retries).await,
        Request::Fetch(request) => Box::pin(async move {
            let frame = fetch::fetch(&cx.broker, &cx.header, request).await;
            Ok(cx.memory.attach(frame))
        }),
        Request::JoinGroup(request) => {
            let join = groups::join_context(session.client_ip, &cx.header, request);
            cx.rebalance(groups::join(Arc::clone(broker), join))
        }
        Request::SyncGroup(request) => cx.rebalance(groups::sync(Arc::clone(broker), request)),
        Request::OffsetCommit(request) => Box::pin(async move {
            let response = group_offsets::commit(&cx.broker, request).await;
            Ok(cx.respond(&response))
        }),
        Request::Heartbeat(request) => cx.ready(&groups::heartbeat(broker, &request)),
        Request::LeaveGroup(request) => cx.ready(&groups::leave(broker, version, request)),
        Request::ApiVersions(_client_software) => cx.ready(&metadata::api_versions(version)),
        Request::InitProducerId(request) => cx.ready(&produce::init_producer_id(&request)),
        Request::FindCoordinator(request) => {
            cx.ready(&metadata::find_coordinator(&session.address, &request))
        }
        Request::Metadata(request) => {
            let address = session.address.clone();
            cx.listing(request, move |broker, it| metadata::describe(broker, &address, version, it))
        }
        Request::OffsetFetch(request) => cx.listing(request, group_offsets::fetch),
        Request::ListGroups(request) => cx.listing(request, groups::list),
        Request::DescribeGroups(request) => cx.listing(request, groups::describe),
        Request::DescribeConfigs(request) => cx.listing(request, configs::describe),
        Request::ListOffsets(request) => cx.blocking(request, list_offsets::list),
        Request::DeleteGroups(request) => cx.blocking(request, groups::delete),
        Request::CreateTopics(request) => cx.blocking(request, topics::create),
        Request::DeleteTopics(request) => cx.blocking(request, topics::delete),
        Request::CreatePartitions(request) => cx.blocking(request, topics::create_partitions),
        Request::DeleteRecords(request) => cx.blocking(request, topics::delete_records),
        Request::IncrementalAlterConfigs(request) => cx.blocking(request, configs::alter),
    }
}
