//! Clients that each send one request at a time, to any node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lastword::{
    CleanupPolicy, Condition, ErrorKind, Outcome, ProducerSequence, Routing, TopicConfig,
};

use super::keys::{Keys, Step};
use super::logs::{Batch, Fate, Logs, Poll};
use super::planted::Planted;
use super::requests::{
    Addressed, LOG, Reply, Request, Swap, TABLE, entries, key_name, message, perform,
};
use crate::cluster::Error;
use crate::cluster::writes::AppendMode;
use crate::harness::{Cluster, Polled, Task, eager_compaction, messages_of, now};

const LOG_QUEUES: u32 = 2;
const KEYS: u32 = 12;
const CLIENTS: u64 = 8;
const MOST_DOUBTS: usize = 5;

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
    /// The transactions whose outcome only the logs can tell, with when they began.
    undecided: Vec<([usize; 2], Swap, i64)>,
    keys: Keys,
    logs: Logs,
}

/// Requests begin before a step, and are seen to end after one.
fn time() -> i64 {
    now().as_millis() as i64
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
        let (seen, undecided, keys, logs) = Default::default();
        Self { planted, clients, last_value: 0, seen, undecided, keys, logs }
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
        match random.u8(..23) {
            0..9 if self.keys.doubts(key) >= MOST_DOUBTS => Request::Get(key),
            0..4 => Request::Write(key, Some(self.value())),
            4..6 => Request::Write(key, None),
            6..9 => Request::Swap(self.new_swap(key)),
            9..14 => Request::Get(key),
            14..16 => Request::Poll(queue, random.u64(..=self.logs.batches.len() as u64)),
            16..18 => Request::Transact([0, 1].map(|it| self.new_batch(it, 1)), self.new_swap(key)),
            _ => self.new_append(client, queue, random.u32(1..4)),
        }
    }

    fn new_batch(&mut self, queue: u32, count: u32) -> usize {
        let values = self.last_value + 1..self.last_value + 1 + u64::from(count);
        self.last_value = values.end;
        self.logs.batches.push(Batch { queue, values, sent: time(), fate: Fate::Aborted });
        self.logs.batches.len() - 1
    }

    /// Every second client is an idempotent producer.
    fn new_append(&mut self, client: usize, queue: u32, count: u32) -> Request {
        let next = self.clients[client].sequences.entry(queue).or_default();
        let sequence = std::mem::replace(next, *next + count);
        let mode = match client % 2 {
            0 => AppendMode::Plain,
            _ => AppendMode::Idempotent(ProducerSequence { id: client as u64, epoch: 0, sequence }),
        };
        Request::Append(self.new_batch(queue, count), mode)
    }

    fn new_swap(&mut self, key: u32) -> Swap {
        Swap { key, from: self.seen.get(&key).copied(), to: Some(self.value()) }
    }

    fn messages(&self, request: &Request) -> Vec<Addressed> {
        let of_swap = |swap: &Swap| {
            let condition = swap.from.map_or(Condition::Absent, |it| Condition::Offset(it.0));
            (None, message(&key_name(swap.key), swap.to, Some(condition)))
        };
        let of_batch = |batch: &usize| {
            let Batch { queue, values, .. } = &self.logs.batches[*batch];
            values.clone().map(|it| (Some(*queue), message(&it.to_string(), Some(it), None)))
        };
        match request {
            Request::Write(key, value) => vec![(None, message(&key_name(*key), *value, None))],
            Request::Swap(swap) => vec![of_swap(swap)],
            Request::Append(batch, _) => of_batch(batch).collect(),
            Request::Transact(batches, swap) => {
                batches.iter().flat_map(of_batch).chain([of_swap(swap)]).collect()
            }
            Request::Get(_) | Request::Poll(..) => Vec::new(),
        }
    }

    fn send(&mut self, cluster: &Cluster, client: usize, node: u32, request: Request) {
        let (messages, planted) = (self.messages(&request), self.planted);
        let task =
            cluster.spawn(node, |server| perform(server, request.clone(), messages, planted));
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
            (Request::Swap(swap), reply) if reply.is_ok() || is_in_doubt || is_unmet => {
                self.keys.record(swap.key, swap.step(span.1.map(|_| reply.is_ok())), span);
            }
            (Request::Transact(batches, swap), Err(_)) if is_in_doubt => {
                batches.iter().for_each(|it| self.logs.batches[*it].fate = Fate::Unknown);
                self.undecided.push((batches, swap, start));
            }
            (Request::Transact(batches, swap), reply) if reply.is_ok() || is_unmet => {
                self.keys.record(swap.key, swap.step(Some(reply.is_ok())), span);
                for (batch, (_, offset)) in batches.into_iter().zip(reply.unwrap_or_default()) {
                    self.logs.batches[batch].fate = Fate::Acknowledged(offset, end);
                }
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
        for queue in 0..LOG_QUEUES {
            let request = self.new_append(1, queue, 1);
            self.insist(cluster, 1, request);
        }
        [TABLE, LOG].into_iter().for_each(|topic| cluster.assert_equal_tables(topic));
        let mut stored = BTreeSet::new();
        for number in 0..LOG_QUEUES {
            for (_, queue) in cluster.replicas(LOG, number) {
                let log = entries(messages_of(&queue, 0).unwrap());
                self.logs.check(number, &log);
                stored.extend(log.into_values());
            }
        }
        for (batches, swap, start) in std::mem::take(&mut self.undecided) {
            let found = batches.map(|it| stored.contains(&self.logs.batches[it].values.start));
            assert!(found[0] == found[1], "a part of a transaction is lost: {batches:?}");
            if found[0] {
                self.keys.record(swap.key, swap.step(Some(true)), (start, Some(time())));
            }
        }
        (0..KEYS).for_each(|key| self.insist(cluster, 0, Request::Get(key)));
        format!("{} steps of keys, {} batches", self.keys.check(), self.logs.batches.len())
    }
}
