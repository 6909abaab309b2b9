//! Answers each request with calls to the store.

mod call;
mod configs;
mod errors;
mod fetch;
mod groups;
mod metadata;
mod offset_queries;
mod offsets;
mod produce;
mod repeats;
mod retries;
mod topics;

use std::collections::HashSet;
use std::future::ready;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use lastword::{ErrorKind, Queue, Store, Topic};
use tokio::sync::Semaphore;

use super::connection::Hangup;
use super::memory::{MemoryBudget, Reservation};
use super::metrics::Metrics;
use super::wire::code::{Code, Refusal};
use super::wire::{Header, Request};
use super::{Address, Args};
use call::Call;
use groups::Groups;
pub use retries::Retries;

/// This server's id in its cluster of one.
const NODE: i32 = 1;
const MAX_TOPIC_NAME: usize = 249;
/// How many listings are built at once. Their size is known, and reserved, only afterwards.
const MAX_LISTINGS: usize = 2;

/// The frame that answers a request, which is empty if the request takes no answer.
pub type Reply = Pin<Box<dyn Future<Output = Result<Bytes, Hangup>> + Send>>;

/// The two ends of a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    pub remote: SocketAddr,
    pub local: SocketAddr,
}

pub struct Broker {
    pub store: Store,
    pub args: Args,
    pub metrics: Metrics,
    pub memory: MemoryBudget,
    pub groups: Groups,
    listings: Semaphore,
}

impl Broker {
    pub fn new(store: Store, args: Args) -> Self {
        let memory = MemoryBudget::new(args.limits.max_memory_bytes);
        Self {
            store,
            metrics: Metrics::default(),
            groups: Groups::new(memory.members.clone()),
            memory,
            listings: Semaphore::new(MAX_LISTINGS),
            args,
        }
    }

    /// Takes a request, with the `memory` for its decoded form. A produce has its place in its
    /// queues when this returns; anything else runs when its reply is awaited.
    pub async fn take(
        self: &Arc<Self>,
        peer: Peer,
        header: Header,
        request: Request,
        memory: Reservation,
        retries: &mut Retries,
    ) -> Reply {
        let (broker, version) = (Arc::clone(self), header.version);
        let call = Call { broker, header, memory };
        match request {
            Request::Produce(request) => produce::take(call, request, retries).await,
            Request::Fetch(request) => Box::pin(async move {
                let frame = fetch::fetch(&call.broker, &call.header, request).await;
                Ok(call.memory.attach(frame))
            }),
            // These two may wait for other clients, so what they hold is charged to their group.
            Request::JoinGroup(request) => Box::pin(async move {
                let Call { broker, header, memory } = call;
                drop(memory);
                let response = groups::join(&broker, peer, &header, request).await;
                Ok(broker.memory.working.fit(|| ready(header.respond(&response))).await)
            }),
            Request::SyncGroup(request) => Box::pin(async move {
                let Call { broker, header, memory } = call;
                drop(memory);
                let response = broker.groups.sync(request).await;
                Ok(broker.memory.working.fit(|| ready(header.respond(&response))).await)
            }),
            Request::OffsetCommit(request) => Box::pin(async move {
                let response = offsets::commit(&call.broker, request).await;
                Ok(call.respond(&response))
            }),
            Request::Heartbeat(request) => call.ready(&self.groups.heartbeat(&request)),
            Request::LeaveGroup(request) => call.ready(&self.groups.leave(version, request)),
            Request::ApiVersions(_client_software) => {
                let response = metadata::api_versions(&call.header);
                call.ready(&response)
            }
            Request::InitProducerId(request) => call.ready(&produce::producer_id(&request)),
            Request::FindCoordinator(request) => {
                call.ready(&metadata::coordinator(self.address(peer), &request))
            }
            Request::Metadata(request) => call.listing(request, move |broker, request| {
                metadata::describe(broker, broker.address(peer), version, request)
            }),
            Request::OffsetFetch(request) => call.listing(request, offsets::committed),
            Request::ListGroups(request) => call.listing(request, groups::list),
            Request::DescribeGroups(request) => call.listing(request, groups::describe),
            Request::DescribeConfigs(request) => call.listing(request, configs::describe),
            Request::ListOffsets(request) => call.blocking(request, offset_queries::answer),
            Request::DeleteGroups(request) => call.blocking(request, groups::delete),
            Request::CreateTopics(request) => call.blocking(request, topics::create),
            Request::DeleteTopics(request) => call.blocking(request, topics::delete),
            Request::CreatePartitions(request) => call.blocking(request, topics::grow),
            Request::DeleteRecords(request) => call.blocking(request, topics::trim),
            Request::IncrementalAlterConfigs(request) => call.blocking(request, configs::alter),
        }
    }

    /// Runs `work` where it may block.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let broker = Arc::clone(self);
        match tokio::task::spawn_blocking(move || work(&broker))
            .await
            .map_err(|e| e.try_into_panic())
        {
            Ok(value) => value,
            // A panic ends the task of the connection that caused it, and no other.
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this task as well.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    fn address(&self, peer: Peer) -> Address {
        self.args.advertise.clone().unwrap_or_else(|| peer.local.into())
    }

    /// A request gives a topic's name once, and may be refused for each of its partitions, so the
    /// refusal must not quote the name.
    fn topic(&self, name: &str) -> Result<Topic, Refusal> {
        match (name.len() <= MAX_TOPIC_NAME).then(|| self.store.topic(name)) {
            Some(Ok(topic)) => Ok(topic),
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Err(Code::UNKNOWN_TOPIC_OR_PARTITION.because("there is no such topic")),
        }
    }

    fn queue(&self, topic: &str, partition: i32) -> Result<Queue, Refusal> {
        Ok(self.topic(topic)?.queue(queue_number(partition)?)?)
    }
}

fn queue_number(partition: i32) -> Result<u32, Refusal> {
    let negative = |_| Code::UNKNOWN_TOPIC_OR_PARTITION.because("a partition cannot be negative");
    u32::try_from(partition).map_err(negative)
}

/// Drops repeats, with which a small request could ask for a huge response.
fn distinct<T: Clone + Eq + Hash>(mut asked: Vec<T>) -> Vec<T> {
    let mut seen = HashSet::new();
    asked.retain(|item| seen.insert(item.clone()));
    asked
}

/// Each `RandomState` has new keys, which start from the system's randomness.
fn random() -> u64 {
    RandomState::new().hash_one(())
}
