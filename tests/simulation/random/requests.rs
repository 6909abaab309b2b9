//! The requests of the clients, as a node performs them.

use lastword::{Condition, Message, NewMessage, OwnedMessage};

use super::keys::{Step, Value};
use super::logs::Log;
use super::planted::{self, Planted};
use crate::cluster::transactions::Operation;
use crate::cluster::writes::AppendMode;
use crate::cluster::{Error, Result};
use crate::harness::{Server, messages_of, text};

/// Compacted, and split and merged.
pub const TABLE: &str = "table";
/// Keeps every message.
pub const LOG: &str = "log";

/// A conditional write of the table.
#[derive(Clone, Copy, Debug)]
pub struct Swap {
    pub key: u32,
    /// An offset with its value.
    pub from: Option<(u64, u64)>,
    pub to: Value,
}

/// A batch is named by its index among all that were sent.
#[derive(Clone, Debug)]
pub enum Request {
    Get(u32),
    Write(u32, Value),
    Swap(Swap),
    Append(usize, AppendMode),
    /// A message for each queue of the log, which are aborted if the swap's condition fails.
    Transact([usize; 2], Swap),
    /// A stale read of a queue, from an offset.
    Poll(u32, u64),
}

/// A message for a queue of the log, or else for the table.
pub type Addressed = (Option<u32>, OwnedMessage);

/// Offsets with their values. For a transaction, each message's place with its offset.
pub type Reply = Result<Log>;

impl Swap {
    pub fn step(self, has_swapped: Option<bool>) -> Step {
        Step::Swap { from: self.from.map(|it| it.1), to: self.to, has_swapped }
    }
}

pub fn key_name(key: u32) -> String {
    format!("key-{key}")
}

pub fn message(key: &str, value: Value, condition: Option<Condition>) -> OwnedMessage {
    // Long enough to fill segments.
    let value = value.map(|value| format!("{value:064}"));
    let message =
        NewMessage::from_parts(Some(key.as_bytes()), value.as_ref().map(String::as_bytes));
    OwnedMessage::new(&condition.map_or(message, |condition| message.when(condition)))
}

pub fn entries(messages: impl IntoIterator<Item = Message>) -> Log {
    let entry = |it: Message| (it.offset(), text(it.value()).unwrap().parse().unwrap());
    messages.into_iter().map(entry).collect()
}

pub async fn perform(
    server: Server,
    request: Request,
    messages: Vec<Addressed>,
    planted: Option<Planted>,
) -> Reply {
    let queue = messages.first().and_then(|it| it.0);
    let batch = Vec::from_iter(messages.iter().map(|it| it.1.clone()));
    let offset = match (request, planted) {
        (Request::Get(key), Some(Planted::NoReadBarrier)) => {
            return planted::get(&server, TABLE, &key_name(key)).map(entries);
        }
        (Request::Get(key), _) => return server.get(TABLE, key_name(key)).await.map(entries),
        (Request::Poll(queue, from), _) => return poll(&server, queue, from),
        (Request::Transact(..), _) => return transact(&server, messages).await,
        (Request::Append(_, AppendMode::Plain), Some(Planted::EarlyAcknowledgement)) => {
            planted::append(&server, (LOG, queue.unwrap()), &batch)
        }
        (Request::Append(_, mode), _) => server.append((LOG, queue), batch, mode).await,
        (Request::Write(..) | Request::Swap(..), _) => {
            server.append((TABLE, None), batch, AppendMode::Plain).await
        }
    };
    Ok([(offset?, 0)].into())
}

fn poll(server: &Server, queue: u32, from: u64) -> Reply {
    let replica = server.node.replicas.get(server.topology().topic(LOG)?.queue(queue)?.id);
    let messages = messages_of(&replica.ok_or(Error::Moved)?.queue, from)?;
    Ok(entries(messages.into_iter().take(40)))
}

async fn transact(server: &Server, messages: Vec<Addressed>) -> Reply {
    let mut operations = Vec::new();
    for (queue, message) in messages {
        let queue = match queue {
            Some(number) => server.store.topic(LOG)?.queue(number)?,
            None => server.store.topic(TABLE)?.queue_for(message.key().unwrap())?,
        };
        operations.push(Operation { queue, message });
    }
    let verdict = server.node.one_shots.commit(&operations, operations.len()).await?;
    Ok((0..).zip(verdict.map_err(|unmet| unmet.error)?.iter().map(|it| it.offset)).collect())
}
