//! The handlers, which turn each request into calls to the service and the results into a response.
//!
//! [`dispatch`] picks the handler, and `context` has the ways to run it. Each other file has one
//! family of requests, except the helpers `repeated_items` and `resolved_topic`.

mod acls;
mod cluster;
mod configs;
mod consumer_groups;
mod context;
mod fetch;
mod find_coordinator;
mod group_offsets;
mod groups;
mod leader_epochs;
mod list_offsets;
mod metadata;
mod placement;
mod produce;
mod repeated_items;
mod resolved_topic;
mod topics;
mod transaction_listings;
mod transactions;
mod users;
mod versions;

use lastword::Isolation;

use super::protocol::{IsolationLevel, Request};
use super::{Broker, brokers};
use context::Response;
pub use context::{Reply, RequestContext, Session};
pub use fetch::SessionCache;
pub use versions::api_versions;

/// Starts a request. When this returns, the batches of a produce have their offsets. A request that
/// blocks or waits runs only when its reply is awaited.
pub async fn dispatch(cx: RequestContext, request: Request) -> Reply {
    match request {
        Request::Produce(request) => produce::produce(cx, request).await,
        Request::Fetch(request) => Box::pin(fetch::fetch(cx, request)),
        Request::JoinGroup(request) => Box::pin(groups::join(cx, request)),
        Request::SyncGroup(request) => Box::pin(groups::sync(cx, request)),
        Request::OffsetCommit(request) => Box::pin(group_offsets::commit(cx, request)),
        Request::OffsetFetch(request) => Box::pin(group_offsets::fetch(cx, request)),
        Request::TxnOffsetCommit(request) => Box::pin(group_offsets::stage(cx, request)),
        Request::ConsumerGroupHeartbeat(request) => {
            Box::pin(consumer_groups::heartbeat(cx, request))
        }
        Request::DeleteAcls(request) => Box::pin(acls::delete(cx, request)),
        Request::SaslHandshake(request) => cx.ready(request, users::handshake),
        Request::SaslAuthenticate(request) => cx.ready(request, users::authenticate),
        Request::Heartbeat(request) => cx.ready(request, groups::heartbeat),
        Request::ApiVersions(request) => {
            cx.ready(request, |cx, it| versions::api_versions(&cx.header, it))
        }
        Request::FindCoordinator(request) => cx.ready(request, find_coordinator::find),
        Request::DescribeCluster(request) => cx.ready(request, cluster::describe),
        Request::ListPartitionReassignments(request) => {
            cx.listing(request, placement::list_reassignments)
        }
        Request::DescribeClientQuotas(request) => cx.ready(request, cluster::describe_quotas),
        Request::DescribeLogDirs(request) => cx.listing(request, cluster::describe_log_dirs),
        Request::ElectLeaders(request) => cx.listing(request, placement::elect_leaders),
        Request::DescribeTopicPartitions(request) => {
            cx.listing(request, metadata::describe_partitions)
        }
        Request::ConsumerGroupDescribe(request) => cx.listing(request, consumer_groups::describe),
        Request::Metadata(request) => cx.listing(request, metadata::describe),
        Request::DescribeAcls(request) => cx.listing(request, acls::describe),
        Request::DescribeUserScramCredentials(request) => cx.listing(request, users::describe),
        Request::ListGroups(request) => cx.listing(request, groups::list),
        Request::DescribeGroups(request) => cx.listing(request, groups::describe),
        Request::DescribeConfigs(request) => cx.listing(request, configs::describe),
        Request::ListTransactions(request) => cx.listing(request, transaction_listings::list),
        Request::DescribeTransactions(request) => {
            cx.listing(request, transaction_listings::describe)
        }
        Request::DescribeProducers(request) => {
            cx.listing(request, transaction_listings::describe_producers)
        }
        Request::InitProducerId(request) => cx.versioned(request, transactions::init_producer_id),
        Request::AddPartitionsToTxn(request) => cx.versioned(request, transactions::add_partitions),
        Request::AddOffsetsToTxn(request) => cx.versioned(request, transactions::add_offsets),
        Request::EndTxn(request) => cx.versioned(request, transactions::end),
        Request::LeaveGroup(request) => cx.versioned(request, groups::leave),
        Request::ListOffsets(request) => cx.versioned(request, list_offsets::list),
        Request::OffsetForLeaderEpoch(request) => cx.blocking(request, leader_epochs::find_ends),
        Request::OffsetDelete(request) => cx.blocking(request, group_offsets::delete),
        Request::AlterConfigs(request) => cx.blocking(request, configs::replace),
        Request::DeleteGroups(request) => cx.blocking(request, groups::delete),
        Request::CreateTopics(request) => Box::pin(topics::create(cx, request)),
        Request::DeleteTopics(request) => cx.blocking(request, topics::delete),
        Request::CreatePartitions(request) => cx.blocking(request, topics::create_partitions),
        Request::CreateAcls(request) => cx.blocking(request, acls::create),
        Request::AlterUserScramCredentials(request) => cx.blocking(request, users::alter),
        Request::DeleteRecords(request) => cx.blocking(request, topics::delete_records),
        Request::IncrementalAlterConfigs(request) => cx.blocking(request, configs::alter),
    }
}

fn isolation(level: IsolationLevel) -> Isolation {
    match level {
        IsolationLevel::ReadUncommitted => Isolation::Uncommitted,
        IsolationLevel::ReadCommitted => Isolation::Committed,
    }
}
