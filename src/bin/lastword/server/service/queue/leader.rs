//! Leading a queue: for good on a single node, and for one epoch in a cluster.

use std::sync::Arc;

use futures_util::future::{Either, join_all};
use lastword::{AppendOptions, ErrorKind, NewMessage, Pending, ProducerEpoch, ProducerSequence};
use lastword::{Queue, Role, Waiting};
use tokio::time::{Instant, timeout_at};

use super::super::{Error, Resource, Result};
use super::QueueHandle;
use crate::model::Operation::Write;
use crate::server::cluster::replication::{COMMIT_TIME, Leadership};
use crate::server::cluster::{self, Node};

/// What kind of producer a batch is from.
#[derive(Clone, Copy)]
pub enum Sender<'a> {
    Plain,
    Idempotent(ProducerSequence),
    /// The batch belongs to the open transaction of the producer with this name.
    Transactional(&'a str, ProducerSequence),
}

/// Why this node does not serve a queue just now. Nothing was written.
#[derive(Debug, thiserror::Error)]
pub enum LeaderError {
    #[error("this node does not lead the queue")]
    NotLeader,
    #[error("the queue is in a later leader epoch than the request names")]
    OldEpoch,
    #[error("this node has not heard of the leader epoch that the request names")]
    UnknownEpoch,
    #[error("the queue's new leader does not know yet how much is committed")]
    Starting,
    #[error("the queue's leader has yet to record which deletes its groups need or have missed")]
    CheckingGroups,
    #[error("{0}")]
    NoMajority(String),
}

pub(super) enum Leader {
    Alone,
    Elected(Elected),
}

pub(super) struct Elected {
    node: Arc<Node>,
    leadership: Arc<Leadership>,
}

/// What an append waits for before it is acknowledged.
pub(super) enum Commit {
    Synced(Waiting),
    Replicated { leadership: Arc<Leadership>, end: u64, deadline: Instant },
}

impl Leader {
    pub(super) fn of(handle: &QueueHandle, known_epoch: Option<u32>) -> Result<Self> {
        let Some(node) = handle.guard.cluster() else { return Ok(Self::Alone) };
        let topic = node.replicas.state_of(handle.queue.topic())?;
        let queue = topic.queue(handle.queue.number())?;
        match known_epoch {
            Some(known) if known < queue.epoch => return Err(LeaderError::OldEpoch.into()),
            Some(known) if known > queue.epoch => return Err(LeaderError::UnknownEpoch.into()),
            _ => {}
        }
        let leadership = node.replicas.leadership(queue.id).ok();
        // A queue that was dropped may have passed its number on since the handle was made.
        let is_own =
            |it: &Arc<Leadership>| it.at == queue.current() && it.queue.id() == handle.queue.id();
        let leadership = leadership.filter(is_own).ok_or(LeaderError::NotLeader)?;
        if leadership.is_starting() {
            return Err(LeaderError::Starting.into());
        }
        let leader = Self::Elected(Elected { node: Arc::clone(node), leadership });
        leader.check().map(|()| leader)
    }

    fn elected(&self) -> Option<&Elected> {
        if let Self::Elected(elected) = self { Some(elected) } else { None }
    }

    /// `None` on a single node.
    pub(super) fn epoch(&self) -> Option<u32> {
        self.elected().map(|it| it.leadership.at.epoch)
    }

    /// Whether it still leads. If so, what was read before was not discarded meanwhile.
    pub(super) fn check(&self) -> Result {
        let is_over = |it: &Elected| it.leadership.has_ended() || !it.node.consensus.has_quorum();
        if self.elected().is_some_and(is_over) {
            Err(LeaderError::NotLeader.into())
        } else {
            Ok(())
        }
    }

    /// Whether clients that keep bare offsets may read from it now.
    pub(super) fn may_serve_groups(&self) -> lastword::Result<bool> {
        self.elected().map_or(Ok(true), |it| it.node.groups.may_serve(&it.leadership))
    }

    /// Resolves when it stops leading.
    pub(super) fn ended(&self) -> impl Future<Output = ()> + Send + Unpin + use<> {
        match self.elected() {
            Some(elected) => Either::Left(Box::pin(elected.leadership.ended())),
            None => Either::Right(std::future::pending()),
        }
    }

    /// Passes the read barriers of all that are elected, in one round. It blocks.
    pub(super) fn confirm_all(leaders: &[&Self]) -> Vec<Result> {
        let confirm = async |leader: &&Self| match leader.elected() {
            Some(elected) => elected.pass_barrier().await,
            None => Ok(()),
        };
        match leaders.iter().find_map(|it| it.elected()) {
            Some(any) => any.node.host.block_on(join_all(leaders.iter().map(confirm))),
            None => leaders.iter().map(|_| Ok(())).collect(),
        }
    }

    /// A damaged replica is copied afresh while another leads, so its client should look for that.
    pub(super) fn explain_read(&self, error: lastword::Error) -> Error {
        let Some(Elected { node, leadership }) = self.elected() else { return error.into() };
        node.replicas.get(leadership.at.queue).inspect(|replica| replica.report(&error));
        let topology = node.replicas.topology();
        let has_others =
            topology.queue(leadership.at.queue).is_some_and(|it| it.2.voters.len() > 1);
        match has_others && matches!(error.kind(), ErrorKind::Damaged | ErrorKind::QueueFailed) {
            true => LeaderError::NotLeader.into(),
            false => self.check().err().unwrap_or(error.into()),
        }
    }

    /// Returns the batch's first offset.
    pub(super) fn submit(
        &self,
        handle: &QueueHandle,
        batch: &[NewMessage<'_>],
        sender: Sender<'_>,
    ) -> Result<(u64, Commit)> {
        let Some(elected) = self.elected() else {
            let pending = submit_alone(handle, batch, sender)?;
            return Ok((pending.offsets().start, Commit::Synced(pending.committed())));
        };
        if let Sender::Transactional(name, _) = sender {
            handle.guard.check(Write, Resource::TransactionalId(name))?;
        }
        let offsets = elected.submit(batch, sender)?.offsets();
        let (leadership, deadline) =
            (Arc::clone(&elected.leadership), Instant::now() + COMMIT_TIME);
        Ok((offsets.start, Commit::Replicated { leadership, end: offsets.end, deadline }))
    }
}

fn submit_alone(
    handle: &QueueHandle,
    batch: &[NewMessage<'_>],
    sender: Sender<'_>,
) -> Result<Pending> {
    let (queue, options) = (&handle.queue, AppendOptions::default());
    let submitted = match sender {
        Sender::Plain => queue.submit(batch, options),
        Sender::Idempotent(sequence) => queue.submit(batch, options.producer(sequence)),
        Sender::Transactional(name, ProducerSequence { id, epoch, sequence }) => {
            let store = handle.guard.store(Write, Resource::TransactionalId(name))?;
            store.producer(name, ProducerEpoch { id, epoch }).submit(queue, batch, sequence)
        }
    };
    submitted.map_err(|error| match error.kind() {
        // A replicated queue fences every producer, whatever its epoch.
        ErrorKind::Fenced if queue.replica().role() != Role::Alone => Error::Append(error),
        // The client retries this batch, and finds the queue recovered if the disk allows it.
        ErrorKind::QueueFailed => Error::Append(queue.reopen().err().unwrap_or(error)),
        _ => explain_refusal(queue, error, sender),
    })
}

fn explain_refusal(queue: &Queue, error: lastword::Error, sender: Sender<'_>) -> Error {
    match (error.kind(), sender) {
        (ErrorKind::Fenced, Sender::Idempotent(_)) => Error::StaleProducerEpoch(error),
        (ErrorKind::Fenced, Sender::Transactional(..)) => Error::FencedProducer,
        (ErrorKind::NotFound, Sender::Transactional(..)) if queue.offsets().is_ok() => {
            Error::UnknownProducer
        }
        (ErrorKind::NoTransaction, _) => Error::NotInTransaction,
        _ => Error::Append(error),
    }
}

/// What became of one attempt to append.
enum Attempt {
    Written(Pending),
    Locked,
    /// By the transactions' state here, which may be behind.
    NotAdmitted(cluster::Error),
}

impl Elected {
    fn submit(&self, batch: &[NewMessage<'_>], sender: Sender<'_>) -> Result<Pending> {
        let (host, mut waiter) = (&self.node.host, self.leadership.locks.waiter());
        let mut is_synced = false;
        let error = loop {
            let waited = match self.attempt(batch, sender) {
                Ok(Attempt::Written(pending)) => return Ok(pending),
                Ok(Attempt::Locked) => host.block_on(waiter.wait()),
                Ok(Attempt::NotAdmitted(_)) if !std::mem::replace(&mut is_synced, true) => {
                    host.block_on(self.node.consensus.sync())
                }
                // The producer may have gone on with a later leader, and this refusal may end it.
                Err(error) if error.kind() == Some(ErrorKind::OutOfSequence) => {
                    host.block_on(self.pass_barrier())?;
                    Err(error)
                }
                Ok(Attempt::NotAdmitted(error)) | Err(error) => Err(error),
            };
            if let Err(error) = waited {
                break error;
            }
        };
        Err(match error {
            cluster::Error::Moved => LeaderError::NotLeader.into(),
            cluster::Error::Unavailable(cause) => LeaderError::NoMajority(cause).into(),
            cluster::Error::Store(error)
                if error.kind() == ErrorKind::Fenced && self.is_deposed() =>
            {
                Error::Append(error)
            }
            cluster::Error::Store(error) => explain_refusal(&self.leadership.queue, error, sender),
            error => error.into(),
        })
    }

    fn is_deposed(&self) -> bool {
        let replica = self.leadership.queue.replica();
        (replica.role(), replica.epoch()) != (Role::Leader, self.leadership.at.epoch)
    }

    fn attempt(&self, batch: &[NewMessage<'_>], sender: Sender<'_>) -> cluster::Result<Attempt> {
        self.leadership.write(|queue, options| {
            if !self.leadership.locks.are_free(batch.iter().filter_map(NewMessage::key)) {
                return Ok(Attempt::Locked);
            }
            let options = match sender {
                Sender::Plain => options,
                Sender::Idempotent(sequence) => options.producer(sequence),
                Sender::Transactional(name, sequence @ ProducerSequence { id, epoch, .. }) => {
                    let producer = ProducerEpoch { id, epoch };
                    match self.node.producers.admit(&self.leadership, name, producer) {
                        Ok(transaction) => options.producer(sequence).transaction(transaction),
                        Err(error) => return Ok(Attempt::NotAdmitted(error)),
                    }
                }
            };
            queue.submit(batch, options).map(Attempt::Written)
        })
    }

    async fn pass_barrier(&self) -> Result {
        let (topology, at) = (self.node.replicas.topology(), self.leadership.at);
        let queue = topology.queue(at.queue).filter(|it| it.2.epoch == at.epoch);
        let passed = self.node.barriers.pass(queue.ok_or(LeaderError::NotLeader)?.2).await;
        passed.map(drop).map_err(|_| LeaderError::NotLeader.into())
    }
}

impl Commit {
    pub(super) async fn wait(self) -> Result {
        match self {
            Self::Synced(waiting) => Ok(waiting.await.map(drop)?),
            // A connection's appends are awaited in turn, and their times must not add up.
            Self::Replicated { leadership, end, deadline } => {
                let late =
                    |_| cluster::Error::in_doubt("a majority has not synced the write in time");
                Ok(timeout_at(deadline, leadership.committed(end)).await.map_err(late)??)
            }
        }
    }
}
