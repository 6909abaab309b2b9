//! Answers each request with calls to the store.

mod configs;
mod errors;
mod fetch;
mod groups;
mod metadata;
mod offsets;
mod produce;
mod repeats;
mod topics;

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use lastword::{ErrorKind, Queue, Store, Topic};

use super::connection::Hangup;
use super::metrics::Metrics;
use super::wire::code::{Code, Refusal};
use super::wire::codec::Wire;
use super::wire::{Header, Request};
use super::{Address, Args};
use groups::Groups;

/// This server's id in its cluster of one.
const NODE: i32 = 1;
const MAX_TOPIC_NAME: usize = 249;

/// The frame that answers a request, which is empty if the request takes no answer.
pub type Reply = Pin<Box<dyn Future<Output = Result<Vec<u8>, Hangup>> + Send>>;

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
    pub groups: Groups,
}

impl Broker {
    pub fn new(store: Store, args: Args) -> Self {
        Self { store, args, metrics: Metrics::default(), groups: Groups::new() }
    }

    /// Takes a request. A produce has its place in its queues when this returns; anything else
    /// runs when its reply is awaited.
    pub async fn take(self: &Arc<Self>, peer: Peer, header: Header, request: Request) -> Reply {
        macro_rules! reply {
            (|$broker:ident, $header:ident| $body:expr) => {{
                let ($broker, $header) = (Arc::clone(self), header);
                Box::pin(async move { Ok($header.respond(&$body)) })
            }};
        }
        let version = header.version;
        match request {
            Request::Produce(request) => produce::take(self, header, request).await,
            Request::Fetch(request) => {
                reply!(|broker, header| fetch::fetch(&broker, request).await)
            }
            Request::JoinGroup(request) => {
                reply!(|broker, header| groups::join(&broker, peer, &header, request).await)
            }
            Request::SyncGroup(request) => {
                reply!(|broker, header| broker.groups.sync(request).await)
            }
            Request::OffsetCommit(request) => {
                reply!(|broker, header| offsets::commit(&broker, request).await)
            }
            Request::Heartbeat(request) => ready(&header, &self.groups.heartbeat(&request)),
            Request::LeaveGroup(request) => ready(&header, &self.groups.leave(version, request)),
            Request::ApiVersions(_client_software) => {
                ready(&header, &metadata::api_versions(&header))
            }
            Request::InitProducerId(request) => ready(&header, &produce::producer_id(&request)),
            Request::FindCoordinator(request) => {
                ready(&header, &metadata::coordinator(self.address(peer), &request))
            }
            Request::Metadata(request) => self.reply(header, request, move |broker, request| {
                metadata::describe(broker, broker.address(peer), version, request)
            }),
            Request::ListOffsets(request) => self.reply(header, request, fetch::list_offsets),
            Request::OffsetFetch(request) => self.reply(header, request, offsets::committed),
            Request::ListGroups(request) => self.reply(header, request, groups::list),
            Request::DescribeGroups(request) => self.reply(header, request, groups::describe),
            Request::DeleteGroups(request) => self.reply(header, request, groups::delete),
            Request::CreateTopics(request) => self.reply(header, request, topics::create),
            Request::DeleteTopics(request) => self.reply(header, request, topics::delete),
            Request::CreatePartitions(request) => self.reply(header, request, topics::grow),
            Request::DeleteRecords(request) => self.reply(header, request, topics::trim),
            Request::DescribeConfigs(request) => self.reply(header, request, configs::describe),
            Request::IncrementalAlterConfigs(request) => {
                self.reply(header, request, configs::alter)
            }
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

    /// The reply of a handler that blocks.
    fn reply<R: Send + 'static, A: Wire>(
        self: &Arc<Self>,
        header: Header,
        request: R,
        handler: impl FnOnce(&Self, R) -> A + Send + 'static,
    ) -> Reply {
        let broker = Arc::clone(self);
        let work = move |broker: &Self| header.respond(&handler(broker, request));
        Box::pin(async move { Ok(broker.blocking(work).await) })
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

fn ready(header: &Header, body: &dyn Wire) -> Reply {
    Box::pin(std::future::ready(Ok(header.respond(body))))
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
