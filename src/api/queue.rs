//! The handle on a queue.

use std::ops::Range;
use std::sync::Arc;

use super::{History, Topic};
use crate::debug::impl_debug;
use crate::error::{ErrorKind, Result};
use crate::format::transaction::TransactionTag;
use crate::group::{DeleteWatermarks, position};
use crate::log::{
    self, AppendOptions, Goal, Isolation, Log, Messages, Offsets, OpenTransaction, Pending,
    Position, QueueProducer, ReadOptions, Waiting,
};
use crate::message::{Message, NewMessage};
use crate::queue::QueueInner;
use crate::segment::max_timestamp;
use crate::topic::{self, AppendMode, Appended, AsOf, KeyLog, Layout, QueueStats, Unmet};

/// One ordered log of a topic, with its own offsets. Kafka calls it a partition.
///
/// The handle clones cheaply, crosses threads, and keeps its store open.
///
/// ```
#[doc = example_setup!(store)]
/// let queue = store.create_topic("orders", TopicConfig::default())?.queue(0)?;
/// queue.append_batch(&[NewMessage::new("a", "1"), NewMessage::new("b", "2")])?;
///
/// let read = queue.read(1, ReadOptions::default())?;
/// assert_eq!(read.iter().map(|message| message.offset()).collect::<Vec<_>>(), [1]);
/// assert!(read.is_caught_up());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[doc(alias = "partition")]
pub struct Queue {
    pub(crate) topic: Topic,
    pub(crate) inner: Arc<QueueInner>,
    /// Whether any key may be appended to it, until it is split or merged.
    takes_any_key: bool,
}

impl Queue {
    pub(super) fn new(topic: &Topic, layout: &Layout, index: usize) -> Self {
        let takes_any_key = layout.takes_any_key();
        Self { topic: topic.clone(), inner: layout.queues[index].clone(), takes_any_key }
    }

    #[inline]
    pub(crate) fn log(&self) -> &Arc<Log> {
        &self.inner.log
    }

    /// Its number in its topic.
    pub fn number(&self) -> u32 {
        self.log().number
    }

    /// Tells it from a dropped queue that had the same number. Replicas of it may have other ids.
    pub fn id(&self) -> u64 {
        self.log().queue_id
    }

    /// Its topic.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// Whether it was split or merged, and so will never grow.
    pub fn is_sealed(&self) -> bool {
        self.log().ends.has_children()
    }

    /// Whether it owns a key, or owned it until it was sealed. Under manual routing any key can be
    /// in any queue, so this is always true.
    pub fn owns(&self, key: impl AsRef<[u8]>) -> bool {
        let layout = self.topic.inner.last_layout();
        let covers = |index| layout.covers(index, layout.point(key.as_ref()));
        !layout.is_keyed() || layout.index_of(self.number()).is_some_and(covers)
    }

    /// Checks what an append would check of one message by itself: the limits, and that it has a key
    /// that belongs here, if it needs one. So a broker can tell which messages got a batch refused.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// queue.validate(&NewMessage::new("AAPL", "190.1"))?;
    /// let keyless = NewMessage::from_parts(None, Some(b"190.1"));
    /// assert_eq!(queue.validate(&keyless).unwrap_err().kind(), ErrorKind::InvalidInput);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn validate(&self, message: &NewMessage<'_>) -> Result<()> {
        message.validate(&self.topic.inner.config())?;
        let layout = self.topic.inner.layout()?;
        let index = layout.index_of_log(self.log())?;
        let key = message.key.filter(|_| !layout.takes_any_key());
        key.map_or(Ok(()), |key| topic::check_covers(&layout, index, layout.point(key)))
    }

    /// Judges the conditions of `messages` as [`submit`](Self::submit) would, by all that is written,
    /// and writes nothing. The answer holds for as long as the host keeps other appends away.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// let absent = [NewMessage::tombstone("AAPL").when(Condition::Absent)];
    /// queue.check_conditions(&absent)?;
    /// queue.append(NewMessage::new("AAPL", "190.1"))?;
    /// assert_eq!(queue.check_conditions(&absent).unwrap_err().kind(), ErrorKind::ConditionFailed);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn check_conditions(&self, messages: &[NewMessage<'_>]) -> Result<()> {
        messages.iter().try_for_each(|message| self.validate(message))?;
        let (layout, log) = (self.topic.inner.layout()?, self.log());
        let (index, now) = (layout.index_of_log(log)?, log.dir.env.append_time()?.wall);
        let unmet = topic::once_decided(log, || Unmet::find(&layout, index, messages, now))?;
        unmet.map_or(Ok(()), |unmet| Err(unmet.into_error(&layout, AppendMode::Pipelined)))
    }

    /// Appends a message, and blocks until it is acknowledged.
    #[inline]
    pub fn append(&self, message: NewMessage<'_>) -> Result<Appended> {
        self.append_batch(&[message])
    }

    /// Appends messages whole or not at all, and blocks until they are acknowledged. It returns
    /// where the first went; the rest follow it. An empty batch is refused.
    ///
    /// Under key routing, a key that this queue does not own is refused. If the queue is sealed,
    /// the batch goes to the one that now owns its keys, and is refused if that is more than one.
    pub fn append_batch(&self, messages: &[NewMessage<'_>]) -> Result<Appended> {
        match self.takes_any_key {
            true => self.topic.inner.append_unrouted(self.log(), messages),
            false => self.topic.inner.append(Some(self.log()), messages),
        }
    }

    /// [`Topic::append_newer`] for this queue.
    pub fn append_newer(&self, messages: &[NewMessage<'_>]) -> Result<Vec<Option<Appended>>> {
        topic::append_newer(&self.topic.inner, Some(self.log()), messages)
    }

    /// [`append_batch`](Self::append_batch) without waiting for a sync, so that appends can be
    /// pipelined. It still blocks while it writes to the page cache, at `unsynced.max.bytes`,
    /// and while compaction makes room for it on a full disk.
    ///
    /// A condition that fails does not wait either, so its conflict lacks the key's message until
    /// that is committed. Wait for its [`arrival`](Self::arrival), and then get it.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// let first = queue.submit(&[NewMessage::new("AAPL", "190.1")], AppendOptions::default())?;
    /// let second = queue.submit(&[NewMessage::new("MSFT", "374.5")], AppendOptions::default())?;
    /// first.wait()?; // One sync can serve both.
    /// second.wait()?;
    /// assert_eq!(second.offsets(), 1..2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn submit(
        &self,
        messages: &[NewMessage<'_>],
        options: AppendOptions<'_>,
    ) -> Result<Pending> {
        let (topic, log) = (&self.topic.inner, self.log());
        if let Some(TransactionTag { id, .. }) = options.transaction
            && self.topic.guard.0.transactions.owns(id)
        {
            let text = format_args!(
                "transaction {id} is the store's own, so only its producer can append to it"
            );
            return Err(log.dir.error(ErrorKind::InvalidInput, text));
        }
        let pending = topic.submit(Some(log), messages, &options, AppendMode::Pipelined)?;
        Ok(if options.defers_sync { pending } else { pending.begin_sync() })
    }

    /// Reads committed messages from `offset`, or from the next message if that one is gone.
    /// An offset beyond the end is an error. By default it stops at an undecided transaction.
    ///
    /// A bare offset cannot tell that a delete was missed: see [`read_from`](Self::read_from).
    pub fn read(&self, offset: u64, options: ReadOptions<'_>) -> Result<Messages> {
        log::read(self.log(), offset, &options)
    }

    /// The position of a reader that begins at `offset` now, or at the start if that is later.
    pub fn position(&self, offset: u64) -> Result<Position> {
        let view = self.log().view()?;
        log::check_within(self.log(), offset, view.end)?;
        Ok(log::position_in(self.log(), &view, offset))
    }

    /// Reads at a position and advances it. If the reader may have missed a delete or other
    /// messages, it fails with [`ErrorKind::PositionLost`] instead.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// let mut position = queue.position(0)?;
    /// topic.put("AAPL", "190.1")?;
    ///
    /// let read = queue.read_from(&mut position, ReadOptions::default())?;
    /// assert_eq!((read.len(), position.offset()), (1, 1));
    /// let to_keep = Checkpoint::from(position).to_bytes();
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read_from(&self, position: &mut Position, options: ReadOptions<'_>) -> Result<Messages> {
        log::read_from(self.log(), position, &options)
    }

    /// Waits until a read at `offset` would advance, or the queue is sealed: `await` it, or
    /// [block](Waiting::wait_timeout) with a timeout.
    ///
    /// ```
    /// # use std::time::Duration;
    #[doc = example_setup!(queue)]
    /// let arrival = queue.arrival(0);
    /// assert_eq!(arrival.wait_timeout(Duration::ZERO)?, None);
    /// topic.put("AAPL", "190.1")?;
    /// assert_eq!(arrival.wait_timeout(Duration::from_secs(1))?, Some(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "long_poll")]
    pub fn arrival(&self, offset: u64) -> Waiting {
        self.arrival_for(offset, Isolation::Committed)
    }

    /// [`arrival`](Self::arrival) for a reader with this isolation.
    pub fn arrival_for(&self, offset: u64, isolation: Isolation) -> Waiting {
        Waiting::new(self.log(), Goal::Arrival(offset, isolation))
    }

    /// The transactions that have written to it and have no marker there yet, oldest first.
    pub fn open_transactions(&self) -> Result<Vec<OpenTransaction>> {
        let mut all = self.log().view().map(|_| self.log().transactions().open())?;
        all.iter_mut().for_each(|open| self.topic.name_producer(open));
        Ok(all)
    }

    /// The idempotent producers that it remembers, in order of id.
    pub fn producers(&self) -> Result<Vec<QueueProducer>> {
        self.log().view().map(|_| self.log().transactions().producers(0..=u64::MAX))
    }

    /// The idempotent producer with this id, if it remembers that.
    pub fn producer(&self, id: u64) -> Result<Option<QueueProducer>> {
        self.log().view().map(|_| self.log().transactions().producers(id..=id).pop())
    }

    /// Its start offset, and its committed, synced and written end offsets.
    pub fn offsets(&self) -> Result<Offsets> {
        self.log().offsets()
    }

    /// The offset of its first message, or its last stable offset if it has none below that.
    pub fn earliest(&self) -> Result<u64> {
        self.log().with_view(Log::view, |view| {
            let end = view.last_stable();
            Ok(view.slice().within(0..end).first()?.map_or(end, |first| first.offset))
        })
    }

    /// The lowest offset whose message has at least this timestamp, however they are ordered.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// for timestamp in [100, 300, 200] {
    ///     queue.append(NewMessage::new(&format!("at {timestamp}"), "").timestamp(timestamp))?;
    /// }
    /// assert_eq!(queue.offset_for_time(200)?, Some(1));
    /// assert_eq!(queue.offset_for_time(301)?, None);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn offset_for_time(&self, timestamp: i64) -> Result<Option<u64>> {
        self.log().with_view(Log::view, |view| {
            Ok(view.slice().first_at_timestamp(timestamp)?.map(|first| first.offset))
        })
    }

    /// The committed message with the greatest timestamp among `offsets`, or the first of several.
    ///
    /// It reads about one batch. Where a segment stores a greater timestamp that is trimmed, not
    /// committed or outside `offsets`, it also reads that segment's batch headers from there on.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// for timestamp in [100, 300, 200] {
    ///     queue.append(NewMessage::new(&format!("at {timestamp}"), "").timestamp(timestamp))?;
    /// }
    /// assert_eq!(queue.max_by_timestamp(0..u64::MAX)?.unwrap().offset(), 1);
    /// assert_eq!(queue.max_by_timestamp(2..3)?.unwrap().timestamp(), 200);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn max_by_timestamp(&self, offsets: Range<u64>) -> Result<Option<Message>> {
        // The message is committed, but it may lie behind an undecided one.
        let options = ReadOptions::default().max_messages(1).isolation(Isolation::Uncommitted);
        self.log().with_view(Log::view, |view| {
            let slice = view.slice().within(offsets.clone());
            let Some(max) = max_timestamp(slice)? else { return Ok(None) };
            let Some(first) = slice.first_at_timestamp(max)? else { return Ok(None) };
            let read = log::read_in(self.log(), view, first.offset, &options)?;
            Ok(read.get(0).map(|message| message.to_message()))
        })
    }

    /// The exact number of committed messages among `offsets`. Gaps are not counted, and neither
    /// are undecided or aborted messages.
    pub fn count(&self, offsets: Range<u64>) -> Result<u64> {
        self.log().with_view(Log::view, |view| view.slice().within(offsets.clone()).count())
    }

    /// The message that holds a key's value in this queue's table. Under key routing that is the
    /// topic's table, for the keys that this queue owns or owned.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        if self.topic.inner.layout()?.is_keyed() {
            return if self.owns(&key) { self.topic.get(key) } else { Ok(None) };
        }
        let Some(message) = self.latest(key)? else { return Ok(None) };
        Ok(log::is_live(self.log(), &message)?.then_some(message))
    }

    /// [`Topic::latest`] in this queue's table.
    pub fn latest(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        let (log, key) = (self.log(), key.as_ref());
        if self.topic.inner.layout()?.is_keyed() {
            return if self.owns(key) { self.topic.latest(key) } else { Ok(None) };
        }
        let found = self.inner.index.find(log.env().hasher.hash(key), key)?;
        Ok(found.map(|it| it.into_message(log.number)))
    }

    /// [`Topic::history`] in this queue's table.
    pub fn history(&self, key: impl AsRef<[u8]>) -> Result<History> {
        History::new(&self.topic, KeyLog::take(&self.topic.inner, Some(self.log()), key.as_ref())?)
    }

    /// [`Topic::get_as_of`] in this queue's table.
    pub fn get_as_of(&self, key: impl AsRef<[u8]>, moment: AsOf<'_>) -> Result<Option<Message>> {
        topic::get_as_of(&KeyLog::take(&self.topic.inner, Some(self.log()), key.as_ref())?, moment)
    }

    /// Returns once all that was appended before the call is on disk.
    pub fn flush(&self) -> Result<()> {
        self.log().health.check().and_then(|()| log::flush(&[self.log()]))
    }

    /// Drops all messages below `offset`, which must be committed. A queue can be trimmed only
    /// once its ancestors are empty, since that would otherwise uncover their older values. Their
    /// space is freed with their segment, or at once while the disk is nearly full.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// queue.append_batch(&[NewMessage::new("AAPL", "190.1"), NewMessage::new("MSFT", "374.5")])?;
    /// queue.trim(1)?;
    /// assert_eq!(queue.offsets()?.start, 1);
    /// assert!(topic.get("AAPL")?.is_none());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "delete_records")]
    pub fn trim(&self, offset: u64) -> Result<()> {
        let (topic, log) = (&self.topic.inner, self.log());
        log.env().check_writable()?;
        let layout = topic.layout()?;
        log::check_within(log, offset, log.view()?.end)?;
        let index = layout.index_of_log(log)?;
        if layout.ancestors_hold_messages(index) {
            let text = "it cannot be trimmed while its ancestors hold messages; trim them first";
            return Err(log.dir.error(ErrorKind::InvalidInput, text));
        }
        layout.queues[index].trim(offset)
    }

    /// Recovers a queue that has failed, or that would not open, without disturbing any other. A
    /// healthy queue is left as it is. Its handles go on working.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// match queue.append(NewMessage::new("AAPL", "190.1")) {
    ///     Err(error) if error.kind() == ErrorKind::QueueFailed => queue.reopen()?,
    ///     appended => println!("{:?}", appended?),
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn reopen(&self) -> Result<()> {
        self.inner.reopen().inspect(|()| self.topic.guard.0.transactions.recover())
    }

    /// Its statistics and health.
    pub fn stats(&self) -> Result<QueueStats> {
        self.topic.inner.layout()?.index_of_log(self.log())?;
        let stats = self.topic.stats_of(Some(self.number()))?.pop();
        stats.ok_or_else(|| self.log().dir.error(ErrorKind::NotFound, "it was dropped"))
    }

    /// How far compaction has come with its deletes. It reads no messages.
    pub fn delete_watermarks(&self) -> Result<DeleteWatermarks> {
        let watermarks = self.log().view()?.version.watermarks;
        Ok(DeleteWatermarks {
            applied_to: watermarks.deletes_applied_to,
            dropped_to: watermarks.tombstones_dropped_to,
        })
    }

    /// Fails as a [read](Self::read_from) does if a position is lost. It reads no messages.
    pub fn check_position(&self, position: &Position) -> Result<()> {
        position::check(self.log(), position)
    }
}

impl_debug!(Queue, |it| { topic: it.topic.name(), number: it.number() });
