//! The handle on a transaction that is collected first, and written when it commits.

use std::sync::Arc;

use super::{Group, Queue, Store, Topic};
use crate::debug::impl_debug;
use crate::error::Result;

use crate::group::{BareCommit, GroupOffset};
use crate::log::Log;
use crate::message::{Condition, NewMessage, OwnedMessage};

use crate::topic::{Appended, TopicInner};
use crate::transaction::{Commit, Operation, WriteOffsets, begin_commit};

/// Writes, conditions and offsets for any queues, topics and groups of one store, which take effect
/// all together or not at all.
///
/// It only collects them, and holds no lock. Dropping it discards it. Every condition is judged by
/// the state just before the commit, so make each value that was read a condition.
///
/// ```
#[doc = example_setup!(store)]
/// let accounts = store.create_topic("accounts", TopicConfig::default().queues(8))?;
/// let (alice, bob) = (accounts.put("alice", "100")?, accounts.put("bob", "0")?);
///
/// let mut transfer = store.transaction();
/// transfer.append(&accounts, NewMessage::new("alice", "70").when(Condition::Offset(alice.offset)));
/// transfer.append(&accounts, NewMessage::new("bob", "30").when(Condition::Offset(bob.offset)));
/// transfer.check(&accounts, "frozen/alice", Condition::Absent);
/// transfer.commit()?;
/// assert_eq!(accounts.get("bob")?.and_then(|it| it.value_bytes()), Some("30".into()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction {
    operations: Vec<Operation>,
    messages: Vec<OwnedMessage>,
    offsets: Vec<(Group, Vec<GroupOffset>)>,
    pub(crate) store: Store,
}

/// Where a [`Transaction`] writes or checks: a `&Topic`, which picks the queue by the key, or a
/// `&Queue`.
pub struct Destination {
    topic: Arc<TopicInner>,
    queue: Option<Arc<Log>>,
}

impl From<&Topic> for Destination {
    fn from(topic: &Topic) -> Self {
        Self { topic: topic.inner.clone(), queue: None }
    }
}

impl From<&Queue> for Destination {
    fn from(queue: &Queue) -> Self {
        Self { topic: queue.topic.inner.clone(), queue: Some(queue.log().clone()) }
    }
}

impl Transaction {
    pub(super) fn new(store: Store) -> Self {
        let (operations, messages, offsets) = Default::default();
        Self { operations, messages, offsets, store }
    }

    fn add(&mut self, to: Destination, message: NewMessage<'_>, is_write: bool) -> &mut Self {
        self.operations.push(Operation { topic: to.topic, queue: to.queue, is_write });
        self.messages.push(OwnedMessage::new(&message));
        self
    }

    /// Adds a value for a key.
    pub fn put(
        &mut self,
        to: impl Into<Destination>,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> &mut Self {
        self.append(to, NewMessage::new(&key, &value))
    }

    /// Adds a tombstone for a key.
    pub fn delete(&mut self, to: impl Into<Destination>, key: impl AsRef<[u8]>) -> &mut Self {
        self.append(to, NewMessage::tombstone(&key))
    }

    /// Adds a copy of a message. If that has a [condition](NewMessage::when), so has the transaction.
    pub fn append(&mut self, to: impl Into<Destination>, message: NewMessage<'_>) -> &mut Self {
        self.add(to.into(), message, true)
    }

    /// Adds a condition on a key that it does not write.
    pub fn check(
        &mut self,
        of: impl Into<Destination>,
        key: impl AsRef<[u8]>,
        condition: Condition,
    ) -> &mut Self {
        self.add(of.into(), NewMessage::tombstone(&key).when(condition), false)
    }

    /// Adds bare offsets, as [`Group::commit`] would store them. For a consumer's positions, see
    /// [`Consumer::commit_transaction`](crate::Consumer::commit_transaction).
    pub fn offsets(&mut self, group: &Group, offsets: &[GroupOffset]) -> &mut Self {
        self.offsets.push((group.clone(), offsets.to_vec()));
        self
    }

    /// Commits it, and says where each of its writes went. It returns once all of it is on disk and
    /// visible, whatever the durability of its topics.
    ///
    /// - If a condition does not hold, it fails with [`ConditionFailed`](crate::ErrorKind::ConditionFailed).
    /// - If a condition's key was written by a producer's open transaction, with [`InUse`](crate::ErrorKind::InUse).
    /// - After any error it has happened whole or not at all, and unless the error's
    ///   [outcome](crate::Error::outcome) is unknown, not at all.
    ///
    /// On replicated queues it waits up to 30 seconds for the host to move their high watermarks.
    pub fn commit(self) -> Result<Vec<Appended>> {
        self.commit_with(None)
    }

    /// [`commit`](Self::commit) as a future for any runtime, which never blocks the thread that polls
    /// it. A store's commits are written in the order of their first polls, and those that are
    /// awaited together share syncs. One whose future is dropped happens whole or not at all.
    pub fn commit_async(self) -> impl Future<Output = Result<Vec<Appended>>> + Send + use<> {
        let store = self.store.inner();
        let (pool, calls) = (store.dir.env.blocking.clone(), store.transactions.calls.clone());
        async move {
            let begin = move || {
                let (commit, appended) = self.begin(None)?;
                Ok((commit.in_background(&self.store.inner().transactions), appended))
            };
            let (finished, appended) = pool.call(&calls, begin).await?;
            finished.await.map(|()| appended)
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.operations.is_empty() && self.offsets.is_empty()
    }

    /// Commits it with the offsets that `positions` writes.
    pub(crate) fn commit_with(self, positions: Option<WriteOffsets<'_>>) -> Result<Vec<Appended>> {
        let (commit, appended) = self.begin(positions)?;
        commit.wait(&self.store.inner().transactions).map(|()| appended)
    }

    fn begin(&self, positions: Option<WriteOffsets<'_>>) -> Result<(Arc<Commit>, Vec<Appended>)> {
        let store = self.store.inner();
        let mut writes: Vec<WriteOffsets<'_>> = positions.into_iter().map(|it| it as _).collect();
        for (group, offsets) in &self.offsets {
            self.store.check_own(&group.store, format_args!("group {:?}", group.name()))?;
            let commit = BareCommit::new(&store.catalog, group.name(), offsets)?;
            writes
                .push(Box::new(move |tag| store.groups.commit_bare_in(tag, group.name(), &commit)));
        }
        OwnedMessage::lend_all(&self.messages, |messages| {
            begin_commit(&store.transactions, (&self.operations, messages), writes)
        })
    }
}

impl_debug!(Transaction, |it| { operations: it.operations.len(), groups: it.offsets.len() });
impl_debug!(Destination, |it| { topic: it.topic.name, queue: it.queue.as_ref().map(|log| log.number) });
