//! Reads a topic in order, from a checkpoint or in a group.
//!
//! A `local` consumer blocks, and reads this store. A `replicated` one reads a cluster. A
//! [`Consumer`] is either, for a caller that must not block.

mod local;
mod replicated;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_all};
use lastword::{Checkpoint, ErrorKind, Message, Topic};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{Error, Guard, Reader, Resource, Result};
use crate::model::{ConsumeParams, Operation, Place, Problem};
use crate::server::blocking::{self, Offloaded};
use crate::server::cluster::reads::queries::ConsumeQuery;
pub use local::{ConsumerHandle, Step};
use replicated::ReplicatedConsumer;

/// How often a consumer with nothing to read looks for queues that it has gained.
const ASSIGNMENT_CHECK: Duration = Duration::from_millis(250);

/// It leaves its group when it is dropped, and commits nothing then.
pub enum Consumer {
    /// It is locked only on threads that may block.
    Local(Offloaded<Arc<Mutex<ConsumerHandle>>>),
    Replicated(Box<ReplicatedConsumer>),
}

/// As [`Step`].
pub enum Next {
    Batch(Vec<Message>, Checkpoint),
    /// Poll again once this has resolved, which is soon.
    Wait(BoxFuture<'static, ()>),
    End,
}

impl Consumer {
    pub async fn open(reader: Reader, params: ConsumeParams, poll_bytes: usize) -> Result<Self> {
        match reader {
            Reader::Local(topics, name) => {
                let open = move || {
                    let handle = ConsumerHandle::open(&topics, &name, &params, poll_bytes)?;
                    Ok(Self::Local(Offloaded::new(Arc::new(Mutex::new(handle)))))
                };
                blocking::run(open).await
            }
            Reader::Replicated(table, reads, consistency) => {
                let open = ReplicatedConsumer::open(table, reads, consistency, params, poll_bytes);
                Ok(Self::Replicated(Box::new(open.await?)))
            }
        }
    }

    /// It has left its group when this fails or finds the end.
    pub async fn poll(&mut self) -> Result<Next> {
        let next = match self {
            Self::Local(handle) => on_thread(handle, poll_local).await,
            Self::Replicated(consumer) => consumer.poll().await,
        };
        match next {
            Ok(Next::End) => self.close().await?,
            Err(_) => _ = self.close().await,
            Ok(_) => {}
        }
        next
    }

    /// Commits all that was polled to its group.
    pub async fn commit(&mut self) -> Result {
        match self {
            Self::Local(handle) => on_thread(handle, ConsumerHandle::commit).await,
            Self::Replicated(consumer) => consumer.commit().await,
        }
    }

    pub async fn close(&mut self) -> Result {
        match self {
            Self::Local(handle) => on_thread(handle, ConsumerHandle::close).await,
            Self::Replicated(consumer) => consumer.close().await,
        }
    }
}

/// The handle stays usable if the future is dropped.
async fn on_thread<T: Send + 'static>(
    handle: &mut Offloaded<Arc<Mutex<ConsumerHandle>>>,
    call: fn(&mut ConsumerHandle) -> T,
) -> T {
    let handle = Arc::clone(handle.get());
    blocking::run(move || call(&mut handle.lock())).await
}

fn poll_local(handle: &mut ConsumerHandle) -> Result<Next> {
    Ok(match handle.poll()? {
        Step::Batch(polled, checkpoint) => {
            Next::Batch(polled.iter().map(|message| message.to_message()).collect(), checkpoint)
        }
        Step::Wait => {
            let arrivals = handle.arrivals();
            let wait = async move {
                match arrivals.is_empty() {
                    true => sleep(ASSIGNMENT_CHECK).await,
                    false => _ = timeout(ASSIGNMENT_CHECK, select_all(arrivals)).await,
                }
            };
            Next::Wait(wait.boxed())
        }
        Step::End => Next::End,
    })
}

/// It also checks that the caller may join the group.
fn query_of(
    guard: &Guard,
    topic: &Topic,
    params: &ConsumeParams,
    max_poll_bytes: usize,
) -> Result<ConsumeQuery> {
    let start = match (params.from, params.since) {
        (Some(_), Some(_)) => return Err(Error::invalid("give either from or since")),
        (from, since) => from.or(since.map(Place::Time)).unwrap_or_default(),
    };
    check_start(start, params.queue, topic)?;
    check_may_read(guard, topic, params.group.as_deref())?;
    Ok(ConsumeQuery {
        queues: params.queue.map(|queue| vec![queue]),
        start: start.seek(guard.now()),
        checkpoint: params.checkpoint.as_ref().map(|it| it.0.clone()),
        tag: params.tag.clone(),
        follows: params.follow,
        max_poll_bytes,
    })
}

pub(super) fn check_start(start: Place, queue: Option<u32>, topic: &Topic) -> Result {
    if matches!(start, Place::Offset(_)) && queue.is_none() && topic.queues()?.len() > 1 {
        return Err(Error::invalid(
            "an offset belongs to one queue: pass --queue, or over HTTP queue",
        ));
    }
    Ok(())
}

fn check_may_read(guard: &Guard, topic: &Topic, group: Option<&str>) -> Result {
    guard.check(Operation::Read, Resource::Topic(topic.name()))?;
    group.map_or(Ok(()), |group| guard.check(Operation::Read, Resource::Group(group)))
}

/// With one queue chosen, the positions in the others stay as they were in the caller's checkpoint.
struct OtherQueues(Option<Checkpoint>);

impl OtherQueues {
    fn of(query: &ConsumeQuery) -> Self {
        Self(query.checkpoint.clone().filter(|_| query.queues.is_some()))
    }

    fn with(&self, own: Checkpoint) -> Result<Checkpoint> {
        let Some(mut all) = self.0.clone() else { return Ok(own) };
        own.positions().try_for_each(|position| all.set(position))?;
        Ok(all)
    }
}

fn ended() -> Error {
    Problem::new(ErrorKind::NotFound, "the consumer has ended").into()
}
