//! Clients that each send one request at a time, to any node.

use std::collections::BTreeMap;
use std::time::Duration;

use lastword::{
    CleanupPolicy, Condition, ErrorKind, Message, NewMessage, Outcome, OwnedMessage,
    ProducerSequence, Routing, TopicConfig,
};

use super::keys::{Keys, Step, Value};
use super::logs::{Batch, Fate, Log, Logs, Poll};
use super::planted::{self, Planted};
use crate::cluster::writes::AppendMode;
use crate::cluster::{Error, Result};
use crate::harness::{Cluster, Polled, Server, Task, eager_compaction, messages_of, now, text};

/// Compacted, and split and merged.
pub const TABLE: &str = "table";
/// Keeps every message.
const LOG: &str = "log";
const LOG_QUEUES: u32 = 2;
const KEYS: u32 = 12;
const CLIENTS: u64 = 8;
const MOST_DOUBTS: usize = 5;

#[derive(Clone, Debug)]
enum Request {
    Get(u32),
    Write(u32, Value),
    /// From the value at this offset, or from none.
    Swap(u32, Option<(u64, u64)>, Value),
    /// The batch of this index among all that were sent.
    Append(usize, AppendMode),
    /// A stale read of a queue, from an offset.
    Poll(u32, u64),
}

/// Offsets with their values.
type Reply = Result<Log>;

#[derive(Default)]
struct Client {
    pending: Option<(Request, i64, Task<Reply>)>,
    idle_until: Duration,
    /// An idempotent batch is sent again until it is acknowledged.
    retry: Option<Request>,
    sequences: BTreeMap<u32, u32>,
}

pub struct Workload {
    planted: Option<Planted>,
    clients: Vec<Client>,
    last_value: u64,
    /// The offset and the value that each key was last seen with.
    seen: BTreeMap<u32, (u64, u64)>,
    keys: Keys,
    logs: Logs,
}

/// Requests begin before a step, and are seen to end after one.
fn time() -> i64 {
    now().as_millis() as i64
}

fn key_name(key: u32) -> String {
    format!("key-{key}")
}

fn message(key: &str, value: Value, condition: Option<Condition>) -> OwnedMessage {
    // Long enough to fill segments.
    let value = value.map(|value| format!("{value:064}"));
    let message =
        NewMessage::from_parts(Some(key.as_bytes()), value.as_ref().map(String::as_bytes));
    OwnedMessage::new(&condition.map_or(message, |condition| message.when(condition)))
}

fn entries(messages: impl IntoIterator<Item = Message>) -> Log {
    let entry = |it: Message| (it.offset(), text(it.value()).unwrap().parse().unwrap());
    messages.into_iter().map(entry).collect()
}

/// Whether a write that has failed may have happened all the same.
fn is_in_doubt(error: &Error) -> bool {
    match error {
        Error::InDoubt(_) => true,
        Error::Store(error) => error.outcome() != Outcome::NotWritten,
        Error::Unavailable(_) | Error::Moved => false,
    }
}

impl Workload {
    pub fn start(cluster: &mut Cluster, planted: Option<Planted>) -> Self {
        cluster.create_topic(TABLE, eager_compaction().queues(2));
        let log =
            TopicConfig::default().cleanup_policy(CleanupPolicy::Delete).routing(Routing::Manual);
        cluster.create_topic(LOG, log.queues(LOG_QUEUES).segment_bytes(4 << 10));
        let clients = (0..CLIENTS).map(|_| Client::default()).collect();
        let (seen, keys, logs) = Default::default();
        Self { planted, clients, last_value: 0, seen, keys, logs }
    }

    pub fn step(&mut self, cluster: &mut Cluster) {
        self.collect();
        for client in 0..self.clients.len() {
            let Client { pending: None, idle_until, retry, .. } = &mut self.clients[client] else {
                continue;
            };
            if now() >= *idle_until
                && let Some(node) = cluster.random.choice(cluster.serving())
            {
                *idle_until = now() + Duration::from_millis(cluster.random.u64(..200));
                let request =
                    retry.take().unwrap_or_else(|| self.choose(client, &mut cluster.random));
                self.send(cluster, client, node, request);
            }
        }
    }

    fn value(&mut self) -> u64 {
        self.last_value += 1;
        self.last_value
    }

    fn choose(&mut self, client: usize, random: &mut fastrand::Rng) -> Request {
        let (key, queue) = (random.u32(..KEYS), random.u32(..LOG_QUEUES));
        match random.u8(..20) {
            0..9 if self.keys.doubts(key) >= MOST_DOUBTS => Request::Get(key),
            0..4 => Request::Write(key, Some(self.value())),
            4..6 => Request::Write(key, None),
            6..9 => Request::Swap(key, self.seen.get(&key).copied(), Some(self.value())),
            9..14 => Request::Get(key),
            14..16 => Request::Poll(queue, random.u64(..=self.logs.batches.len() as u64)),
            _ => self.new_batch(client, queue, random.u32(1..4)),
        }
    }

    fn new_batch(&mut self, client: usize, queue: u32, count: u32) -> Request {
        let values = self.last_value + 1..self.last_value + 1 + u64::from(count);
        self.last_value = values.end;
        self.logs.batches.push(Batch { queue, values, sent: time(), fate: Fate::Aborted });
        let next = self.clients[client].sequences.entry(queue).or_default();
        let sequence = std::mem::replace(next, *next + count);
        let mode = match client % 2 {
            0 => AppendMode::Plain,
            _ => AppendMode::Idempotent(ProducerSequence { id: client as u64, epoch: 0, sequence }),
        };
        Request::Append(self.logs.batches.len() - 1, mode)
    }

    fn send(&mut self, cluster: &Cluster, client: usize, node: u32, request: Request) {
        let (to, messages) = match request {
            Request::Write(key, value) => (None, vec![message(&key_name(key), value, None)]),
            Request::Swap(key, from, to) => {
                let condition = from.map_or(Condition::Absent, |it| Condition::Offset(it.0));
                (None, vec![message(&key_name(key), to, Some(condition))])
            }
            Request::Append(batch, _) => {
                let Batch { queue, values, .. } = &self.logs.batches[batch];
                (Some(*queue), values.clone().map(|it| message("key", Some(it), None)).collect())
            }
            Request::Get(_) | Request::Poll(..) => (None, Vec::new()),
        };
        let (planted, copy) = (self.planted, request.clone());
        let task = cluster.spawn(node, |server| perform(server, copy, to, messages, planted));
        self.clients[client].pending = Some((request, time(), task));
    }

    /// Records the requests that have ended.
    fn collect(&mut self) {
        for client in 0..self.clients.len() {
            let Some((request, start, task)) = &mut self.clients[client].pending else { continue };
            let reply = match task.poll() {
                Polled::Running => continue,
                Polled::Done(reply) => reply,
                Polled::Lost => Err(Error::in_doubt("the node has stopped")),
            };
            let (request, start) = (request.clone(), *start);
            tracing::debug!("client {client}, since {start}: {request:?}: {reply:?}");
            self.clients[client].pending = None;
            self.record(client, request, start, reply);
        }
    }

    fn record(&mut self, client: usize, request: Request, start: i64, reply: Reply) {
        let (end, is_in_doubt) = (time() - 1, reply.as_ref().is_err_and(is_in_doubt));
        let span = (start, Some(end).filter(|_| !is_in_doubt));
        let is_unmet =
            reply.as_ref().is_err_and(|it| it.kind() == Some(ErrorKind::ConditionFailed));
        match (request.clone(), reply) {
            (Request::Get(key), Ok(found)) => {
                let found = found.into_iter().next();
                self.keys.record(key, Step::Read(found.map(|it| it.1)), span);
                _ = match found {
                    Some(found) => self.seen.insert(key, found),
                    None => self.seen.remove(&key),
                };
            }
            (Request::Write(key, value), reply) if reply.is_ok() || is_in_doubt => {
                self.keys.record(key, Step::Write(value), span);
            }
            (Request::Swap(key, from, to), reply) if reply.is_ok() || is_in_doubt || is_unmet => {
                let (from, has_swapped) = (from.map(|it| it.1), span.1.map(|_| reply.is_ok()));
                self.keys.record(key, Step::Swap { from, to, has_swapped }, span);
            }
            (Request::Append(batch, _), Ok(offsets)) => {
                let offset = *offsets.keys().next().unwrap();
                self.logs.batches[batch].fate = Fate::Acknowledged(offset, end);
            }
            (Request::Append(batch, mode), Err(error)) => {
                assert!(error.kind() != Some(ErrorKind::OutOfSequence), "a batch is lost: {error}");
                if is_in_doubt {
                    self.logs.batches[batch].fate = Fate::Unknown;
                }
                if let AppendMode::Idempotent(_) = mode {
                    self.clients[client].retry = Some(request);
                }
            }
            (Request::Poll(queue, from), Ok(messages)) => {
                self.logs.polls.push(Poll { queue, from, messages });
            }
            _ => {}
        }
    }

    /// Repeats a request until the healed cluster has served it.
    fn insist(&mut self, cluster: &mut Cluster, client: usize, request: Request) {
        let mut failures = Vec::new();
        for node in cluster.serving().into_iter().cycle().take(20) {
            self.send(cluster, client, node, request.clone());
            let (_, start, task) = self.clients[client].pending.take().unwrap();
            let reply = cluster.finish(task);
            self.record(client, request.clone(), start, reply.clone());
            match reply {
                Ok(_) => return,
                Err(error) => failures.push(error),
            }
        }
        panic!("the healed cluster does not serve {request:?}: {failures:?}");
    }

    /// For a cluster that has healed. It returns a summary.
    pub fn check(mut self, cluster: &mut Cluster) -> String {
        cluster.wait_until("the last requests", |_| {
            self.collect();
            self.clients.iter().all(|client| client.pending.is_none())
        });
        self.planted = None;
        for client in 0..self.clients.len() {
            if let Some(retry) = self.clients[client].retry.take() {
                self.insist(cluster, client, retry);
            }
        }
        (0..KEYS).for_each(|key| self.insist(cluster, 0, Request::Get(key)));
        for queue in 0..LOG_QUEUES {
            let request = self.new_batch(1, queue, 1);
            self.insist(cluster, 1, request);
        }
        let steps = self.keys.check();
        [TABLE, LOG].into_iter().for_each(|topic| cluster.assert_equal_tables(topic));
        for number in 0..LOG_QUEUES {
            for (_, queue) in cluster.replicas(LOG, number) {
                self.logs.check(number, &entries(messages_of(&queue, 0).unwrap()));
            }
        }
        format!("{steps} steps of keys, {} batches", self.logs.batches.len())
    }
}

async fn perform(
    server: Server,
    request: Request,
    queue: Option<u32>,
    messages: Vec<OwnedMessage>,
    planted: Option<Planted>,
) -> Reply {
    let offset = match (request, planted) {
        (Request::Get(key), Some(Planted::NoReadBarrier)) => {
            return planted::get(&server, TABLE, &key_name(key)).map(entries);
        }
        (Request::Get(key), _) => return server.get(TABLE, key_name(key)).await.map(entries),
        (Request::Poll(queue, from), _) => {
            let replica = server.node.replicas.get(server.topology().topic(LOG)?.queue(queue)?.id);
            let messages = messages_of(&replica.ok_or(Error::Moved)?.queue, from)?;
            return Ok(entries(messages.into_iter().take(40)));
        }
        (Request::Append(_, AppendMode::Plain), Some(Planted::EarlyAcknowledgement)) => {
            planted::append(&server, (LOG, queue.unwrap()), &messages)
        }
        (Request::Append(_, mode), _) => server.append((LOG, queue), messages, mode).await,
        (Request::Write(..) | Request::Swap(..), _) => {
            server.append((TABLE, None), messages, AppendMode::Plain).await
        }
    };
    Ok([(offset?, 0)].into())
}
