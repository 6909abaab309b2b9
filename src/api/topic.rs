//! The handle on a topic.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::{History, Queue, Snapshot, Store};
use crate::compaction::{CompactionProgress, CompactionReport};
use crate::config::{Properties, TopicConfig, TopicId};
use crate::debug::impl_debug;
use crate::error::{Error, Result};
use crate::log::OpenTransaction;
use crate::message::{Message, NewMessage};
use crate::replication::EpochEnd;
use crate::store::{CloseGuard, erase_after, erase_after_deleting};
use crate::topic::{
    self, Appended, AsOf, KeyLog, QueueCounters, QueueLineage, QueueStats, TopicEdit, TopicInner,
    jobs, lineage_replication,
};

/// A topic: an ordered log in each of its queues, and a table of the latest value of each key.
///
/// The handle clones cheaply, crosses threads, and keeps its store open. Once the topic is
/// deleted or the store closed, its calls fail and say so.
///
/// ```
#[doc = example_setup!(store)]
/// let prices = store.create_topic("prices", TopicConfig::default().queues(4))?;
/// prices.put("AAPL", "190.1")?;
/// prices.delete("AAPL")?;
/// assert!(prices.get("AAPL")?.is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Topic {
    pub(crate) inner: Arc<TopicInner>,
    pub(super) guard: Arc<CloseGuard>,
}

impl Topic {
    pub(crate) fn store(&self) -> Store {
        Store(self.guard.clone())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.inner.name
    }

    /// Its id, which a new topic of the same name does not share.
    pub fn id(&self) -> TopicId {
        self.inner.id()
    }

    /// Its settings. They leave out its id, so a topic that is created with them gets its own.
    pub fn config(&self) -> TopicConfig {
        self.inner.config().id(None)
    }

    /// Changes its settings, durably and at once. If `change` fails, nothing changes. It runs
    /// under the topic's lock, so it must not itself alter, reshape, delete or close the topic.
    ///
    /// ```
    /// # use std::time::Duration;
    #[doc = example_setup!(topic)]
    /// topic.alter(|config| config.set("delete.retention.ms", "1h"))?;
    /// assert_eq!(topic.config().delete_retention, Duration::from_secs(3600));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn alter(&self, change: impl FnOnce(&mut TopicConfig) -> Result<()>) -> Result<()> {
        TopicEdit::begin(&self.inner)?.alter(|config, _| change(config))
    }

    /// The name-value pairs that the host stores with it.
    pub fn properties(&self) -> Arc<Properties> {
        self.inner.last_layout().file.properties.clone()
    }

    /// [`alter`](Self::alter) for its settings and its properties together.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// topic.alter_with_properties(|config, properties| {
    ///     properties.insert("owner".into(), "billing".into());
    ///     config.set("delete.retention.ms", "1h")
    /// })?;
    /// assert_eq!(topic.properties()["owner"], "billing");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn alter_with_properties<E: From<Error>>(
        &self,
        change: impl FnOnce(&mut TopicConfig, &mut Properties) -> Result<(), E>,
    ) -> Result<(), E> {
        TopicEdit::begin(&self.inner)?.alter(change)
    }

    /// Its queues in order of number, sealed ones included.
    pub fn queues(&self) -> Result<Vec<Queue>> {
        let layout = self.inner.layout()?;
        Ok((0..layout.queues.len()).map(|index| Queue::new(self, &layout, index)).collect())
    }

    /// One of its queues.
    pub fn queue(&self, number: u32) -> Result<Queue> {
        let layout = self.inner.layout()?;
        Ok(Queue::new(self, &layout, layout.find(number)?))
    }

    /// The open queue that owns a key. Under manual routing no queue does, which is an error.
    pub fn queue_for(&self, key: impl AsRef<[u8]>) -> Result<Queue> {
        let layout = self.inner.layout()?;
        if !layout.is_keyed() {
            return Err(layout.needs_a_queue());
        }
        Ok(Queue::new(self, &layout, layout.owner(layout.point(key.as_ref()))))
    }

    /// The open queue that a new key should go to. Under key routing that is its
    /// [owner](Self::queue_for). Under manual routing it is the one that Kafka's default
    /// partitioner, murmur2, would pick among the queues in order of number.
    pub fn default_queue_for(&self, key: impl AsRef<[u8]>) -> Result<Queue> {
        let layout = self.inner.layout()?;
        if layout.is_keyed() || layout.queues.is_empty() {
            return self.queue_for(key);
        }
        let index = topic::origin(key.as_ref(), layout.queues.len() as u32);
        Ok(Queue::new(self, &layout, index as usize))
    }

    /// Appends a value for a key.
    #[inline]
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<Appended> {
        self.append(NewMessage::new(&key, &value))
    }

    /// Appends a tombstone for a key.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<Appended> {
        self.append(NewMessage::tombstone(&key))
    }

    /// Appends a message to the queue that owns its key, and blocks until it is acknowledged.
    ///
    /// Under manual routing, append through a [`Queue`] unless the topic has only one.
    pub fn append(&self, message: NewMessage<'_>) -> Result<Appended> {
        self.inner.append(None, &[message])
    }

    /// Appends messages to the queues that own their keys, and says where each went.
    ///
    /// All are checked before any is written, and each queue takes its share whole or not at all.
    /// A batch with conditions must fall in one queue. For more than that, see
    /// [`Transaction`](crate::Transaction).
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// let batch = [NewMessage::new("AAPL", "191.4").tag("nasdaq"), NewMessage::tombstone("TWTR")];
    /// for appended in topic.append_batch(&batch)? {
    ///     println!("queue {}, offset {}", appended.queue, appended.offset);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn append_batch(&self, messages: &[NewMessage<'_>]) -> Result<Vec<Appended>> {
        self.inner.append_batch(messages)
    }

    /// [`append`](Self::append) as a future. See [`append_batch_async`](Self::append_batch_async).
    pub fn append_async(
        &self,
        message: NewMessage<'_>,
    ) -> impl Future<Output = Result<Appended>> + Send + use<> {
        let appended = self.append_batch_async(&[message]);
        async { Ok(appended.await?[0]) }
    }

    /// [`append_batch`](Self::append_batch) as a future for any runtime. It copies the messages, so
    /// it borrows nothing, and it never blocks the thread that polls it.
    ///
    /// A topic's appends are written in the order of their first polls, and those that are awaited
    /// together share syncs. One whose future is dropped is written whole or not at all, and before
    /// any that is polled later. The work runs on the store's threads, or with `compaction.threads`
    /// at 0 in [`Store::maintain`]. The future does not keep the store open.
    ///
    /// ```
    /// use lastword::{NewMessage, Result, Topic};
    ///
    /// async fn place(orders: &Topic, id: &str) -> Result<u64> {
    ///     Ok(orders.append_async(NewMessage::new(id, "placed")).await?.offset)
    /// }
    /// ```
    pub fn append_batch_async(
        &self,
        messages: &[NewMessage<'_>],
    ) -> impl Future<Output = Result<Vec<Appended>>> + Send + use<> {
        topic::append_async(&self.inner, messages)
    }

    /// Appends each message whose timestamp is above that of its key's latest message, and skips
    /// the others. It says where each went, with `None` for a stale one.
    ///
    /// This is [`Condition::Newer`](crate::Condition::Newer) for each message in turn, so a key's
    /// changes leave the same value in any order. Each must have a timestamp of its own. Each queue
    /// takes its share whole or not at all.
    ///
    /// What made a message stale is as durable as the topic asks when this returns. On a replicated
    /// queue it is safe only once all that was [written](crate::Offsets::written) by then is committed.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// let delete = NewMessage::tombstone("TWTR").timestamp(200);
    /// let late = NewMessage::new("TWTR", "53.7").timestamp(100);
    /// let appended = topic.append_newer(&[delete, late])?;
    /// assert!(appended[0].is_some() && appended[1].is_none());
    /// assert!(topic.get("TWTR")?.is_none());
    /// assert_eq!(topic.latest("TWTR")?.map(|tombstone| tombstone.timestamp()), Some(200));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn append_newer(&self, messages: &[NewMessage<'_>]) -> Result<Vec<Option<Appended>>> {
        topic::append_newer(&self.inner, None, messages)
    }

    /// The message that holds a key's value, or `None` if the key is absent, deleted or expired.
    ///
    /// It sees every committed write. Under manual routing, a key that is live in two queues is
    /// an error that names them.
    #[inline]
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        self.inner.get(key.as_ref())
    }

    /// [`get`](Self::get) for each key, in their order. It is faster, since their reads of memory
    /// overlap. To read them all at one moment, use [`Snapshot::get_many`].
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// topic.put("AAPL", "190.1")?;
    /// let found = topic.get_many(&["AAPL", "TWTR"])?;
    /// assert!(found[0].is_some() && found[1].is_none());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "multi_get")]
    pub fn get_many(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<Message>>> {
        topic::get_many(&self.inner, &keys.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    }

    /// A key's latest message, even if that is a tombstone or a value that has expired. Under
    /// manual routing, a key with messages in two queues is an error that names them.
    pub fn latest(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        self.inner.latest(key.as_ref())
    }

    /// A key's stored messages, newest first. Under manual routing, a key with messages in two
    /// queues is an error that names them.
    pub fn history(&self, key: impl AsRef<[u8]>) -> Result<History> {
        History::new(self, KeyLog::take(&self.inner, None, key.as_ref())?)
    }

    /// The message that held a key's value at a moment in the past, or `None` if it had none. If
    /// compaction or retention may have changed the answer, it fails with
    /// [`HistoryLost`](crate::ErrorKind::HistoryLost).
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// let prices = store.create_topic("prices", TopicConfig::default().history_versions(2))?;
    /// prices.put("AAPL", "190.1")?;
    /// let then = prices.snapshot()?.checkpoint();
    /// prices.put("AAPL", "191.4")?;
    /// prices.compact()?;
    /// let value = prices.get_as_of("AAPL", AsOf::Checkpoint(&then))?;
    /// assert_eq!(value.and_then(|message| message.value_bytes()), Some("190.1".into()));
    ///
    /// prices.put("AAPL", "192.0")?;
    /// prices.compact()?;
    /// let error = prices.get_as_of("AAPL", AsOf::Checkpoint(&then)).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::HistoryLost);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn get_as_of(&self, key: impl AsRef<[u8]>, moment: AsOf<'_>) -> Result<Option<Message>> {
        topic::get_as_of(&KeyLog::take(&self.inner, None, key.as_ref())?, moment)
    }

    /// Takes a snapshot of the table, to scan it or to read several keys at one moment.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot { inner: topic::SnapshotInner::take(&self.inner)?, topic: self.clone() })
    }

    /// A snapshot that ends where a reader of the log could be: at each last stable offset.
    pub(crate) fn stable_snapshot(&self, queues: &topic::QueueSet) -> Result<Snapshot> {
        let inner = topic::SnapshotInner::take_stable(&self.inner, queues)?;
        Ok(Snapshot { inner, topic: self.clone() })
    }

    /// Expires what is due, applies retention, and compacts all that the settings allow, the active
    /// segments included. It blocks until that is done, and ignores both the pause and the
    /// throttle. An error in one queue is returned after the others are done.
    pub fn compact(&self) -> Result<CompactionReport> {
        self.compact_with(|_| ControlFlow::Continue(()))
    }

    /// [`compact`](Self::compact), with a progress callback. If that returns `Break`, the
    /// call fails with [`Interrupted`](crate::ErrorKind::Interrupted), and what was done is kept.
    /// It runs inside the compaction, so it must not itself compact, delete or close the topic.
    ///
    /// ```
    /// # use std::ops::ControlFlow;
    #[doc = example_setup!(topic)]
    /// topic.put("AAPL", "190.1")?;
    /// topic.put("AAPL", "191.4")?;
    /// topic.compact_with(|progress| {
    ///     println!("{} of {} bytes", progress.done, progress.total);
    ///     ControlFlow::Continue(())
    /// })?;
    /// assert_eq!(topic.stats()?[0].messages, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn compact_with(
        &self,
        mut progress: impl FnMut(CompactionProgress) -> ControlFlow<()>,
    ) -> Result<CompactionReport> {
        let compact = || jobs::compact_now(&self.inner, &mut progress);
        erase_after(&self.guard.0, &self.inner.logs()?, compact)
    }

    /// Splits an open queue's keys in half between two new queues, and returns their numbers, the
    /// lower range first. Writers are rerouted, and the old queue stays to be read. It waits up to five
    /// seconds for a transaction that is open there, and then fails with
    /// [`InUse`](crate::ErrorKind::InUse).
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// topic.put("AAPL", "190.1")?;
    /// let [low, high] = topic.split(0)?;
    /// let merged = topic.merge(low, high)?;
    ///
    /// assert_eq!(topic.queue_for("AAPL")?.number(), merged);
    /// assert!(topic.queue(0)?.is_sealed() && topic.get("AAPL")?.is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn split(&self, queue: u32) -> Result<[u32; 2]> {
        TopicEdit::begin(&self.inner)?.split(queue)
    }

    /// Merges two open queues whose keys are neighbours into a new one, and returns its number.
    pub fn merge(&self, a: u32, b: u32) -> Result<u32> {
        TopicEdit::begin(&self.inner)?.merge(a, b)
    }

    /// Under manual routing, adds an empty queue with any unused number.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// let config = TopicConfig::default().routing(Routing::Manual).queues(0);
    /// let topic = store.create_topic("prices", config)?;
    /// let queue = topic.add_queue(17)?;
    /// queue.append(NewMessage::new("AAPL", "190.1"))?;
    /// topic.drop_queue(17)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn add_queue(&self, number: u32) -> Result<Queue> {
        TopicEdit::begin(&self.inner)?.add_queue(number)?;
        self.queue(number)
    }

    /// Under manual routing, deletes a queue and its messages.
    pub fn drop_queue(&self, number: u32) -> Result<()> {
        let log = self.inner.queue(number).map(|queue| queue.log.clone()).ok();
        let drop_queue = || TopicEdit::begin(&self.inner)?.drop_queue(number);
        erase_after_deleting(&self.guard.0, log.as_slice(), drop_queue)
    }

    /// In a [read-only](crate::OpenMode::ReadOnly) store, catches up with what the writing process
    /// has committed by now, and wakes waiting readers. This costs two small reads for
    /// each queue that has not changed. In any other store a topic is always up to date.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// let reader = Store::options().mode(OpenMode::ReadOnly).open(dir.path())?.topic("prices")?;
    /// topic.put("AAPL", "190.1")?;
    /// assert!(reader.get("AAPL")?.is_none());
    /// reader.refresh()?;
    /// assert!(reader.get("AAPL")?.is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn refresh(&self) -> Result<()> {
        topic::refresh(&[&self.inner])
    }

    /// How its queues descend from each other, in order of number.
    pub fn lineage(&self) -> Result<Vec<QueueLineage>> {
        Ok(self.inner.layout()?.lineage())
    }

    /// The statistics and health of each queue, in order of number. Estimating garbage reads
    /// the key index of each queue that has changed since its last estimate.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// for stats in topic.stats()? {
    ///     println!("{} of {} bytes are garbage", stats.garbage_bytes, stats.bytes);
    ///     println!("compaction is {:?}, and the trouble {:?}", stats.compaction, stats.trouble);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn stats(&self) -> Result<Vec<QueueStats>> {
        self.stats_of(None)
    }

    pub(super) fn stats_of(&self, only: Option<u32>) -> Result<Vec<QueueStats>> {
        let mut all = topic::stats(&self.inner, only)?;
        all.iter_mut()
            .flat_map(|stats| &mut stats.held_by_transaction)
            .for_each(|it| self.name_producer(it));
        Ok(all)
    }

    pub(super) fn name_producer(&self, open: &mut OpenTransaction) {
        open.name = self.guard.0.transactions.name_of(open.id);
    }

    /// The counters of its queues, in order of number. Unlike [`stats`](Self::stats), this does
    /// not read the key index, so its cost does not grow with the number of keys.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// topic.put("AAPL", "190.1")?;
    /// assert_eq!(topic.counters()?[0].end, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn counters(&self) -> Result<Vec<QueueCounters>> {
        topic::counters(&self.inner)
    }

    /// Its splits and merges as versioned, checksummed bytes, for another replica to
    /// [apply](Self::apply_lineage).
    pub fn export_lineage(&self) -> Result<Vec<u8>> {
        lineage_replication::export_lineage(&self.inner)
    }

    /// Repeats another replica's splits and merges in order, while the queues that they seal are
    /// fully copied here. Those must follow or be passive, and their children begin passive.
    ///
    /// It returns the queues that must catch up before the next step: call it again once they
    /// have. If there are none, all of the lineage is here.
    ///
    /// ```
    /// # use lastword::{Store, TopicConfig, TopicId};
    /// # let dir = tempfile::tempdir()?;
    /// let config = TopicConfig::default().id(Some(TopicId(7)));
    /// let open = |name| Store::open(dir.path().join(name))?.create_topic("prices", config);
    /// let (leader, follower) = (open("east")?, open("west")?);
    /// leader.queue(0)?.replica().lead(1)?;
    /// follower.queue(0)?.replica().follow(1)?;
    ///
    /// leader.split(0)?;
    /// let awaited = follower.apply_lineage(&leader.export_lineage()?)?;
    /// assert!(awaited.is_empty() && follower.queues()?.len() == 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn apply_lineage(&self, bytes: &[u8]) -> Result<Vec<u32>> {
        lineage_replication::apply_lineage(&self.inner, bytes)
    }

    /// Checks that one queue can be [split](Self::split), or two [merged](Self::merge), whoever
    /// leads them. It changes nothing.
    pub fn validate_reshape(&self, parents: &[u32]) -> Result<()> {
        TopicEdit::begin(&self.inner)?.child_ranges(parents).map(drop)
    }

    /// Repeats the [split](Self::split) of one parent or the [merge](Self::merge) of two, given how
    /// each [ends](crate::Replica::end_of_epoch) on its leader. The parents must not lead, and their
    /// children begin passive.
    ///
    /// A parent must end just so here, or be empty, in which case it is sealed
    /// [vacant](crate::Replica::is_vacant). Otherwise nothing changes, and it returns the parents
    /// that must catch up first.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// let awaited = topic.apply_reshape(&[(0, EpochEnd { epoch: 1, end: 40 })])?;
    /// assert!(awaited.is_empty() && topic.queue(0)?.replica().is_vacant());
    /// assert_eq!(topic.queue(1)?.offsets()?.end, 40);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn apply_reshape(&self, parents: &[(u32, EpochEnd)]) -> Result<Vec<u32>> {
        lineage_replication::apply_reshape(&self.inner, parents)
    }
}

impl_debug!(Topic, |it| { name: it.name() });
