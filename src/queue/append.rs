//! Appending: encode outside the lock, then take offsets and copy inside it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::inspect::{Recovery, Unsettled};
use super::pending::Term;
use super::tail::{Active, Demand};
use super::{Log, Pending, Role};
use crate::config::{Durability, TopicConfig, millis};
use crate::disk::PageSize;
use crate::env::{Env, Purpose};
use crate::error::{Error, ErrorKind, Outcome, Result, check_limit};
use crate::format::append_history::AppendHistory;
use crate::format::batch::ProducerSequence;
use crate::format::batch_builder::{BatchAttributes, BatchBuilder, EncodedBatches};
use crate::format::retime::Retimed;
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentOrigin};
use crate::message::NewMessage;
use crate::segment::Segment;
use crate::sync::{MutexGuard, Ordering};
use crate::time::AppendTime;

const MAX_BATCH: u64 = 128 << 20;
const MAX_HOST_VALUE: u64 = 64 << 10;
/// A larger append is stored in pieces, so that reading one message never checks much more.
const PIECE_BYTES: usize = 64 << 10;
/// A thread keeps its buffers between appends unless they have grown past this.
const KEPT_BUFFER: usize = 1 << 20;

/// What a broker adds to an append.
///
/// ```
/// # use lastword::{AppendOptions, NewMessage, ProducerSequence, Store, TopicConfig};
/// # let dir = tempfile::tempdir()?;
/// # let store = Store::open(dir.path())?;
/// # let topic = store.create_topic("prices", TopicConfig::default())?;
/// # let queue = topic.queue(0)?;
/// let first = ProducerSequence { id: 7, epoch: 0, sequence: 0 };
/// let options = AppendOptions::default().producer(first);
/// let batch = [NewMessage::new("AAPL", "190.1")];
/// let first = queue.submit(&batch, options)?;
/// let retry = queue.submit(&batch, options)?;
/// retry.wait()?;
/// assert_eq!(retry.offsets(), first.offsets());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AppendOptions<'a> {
    pub(crate) epoch: Option<u32>,
    pub(crate) producer: Option<ProducerSequence>,
    pub(crate) host_value: Option<&'a [u8]>,
    /// By default it follows from the messages.
    pub(crate) purpose: Option<Purpose>,
}

impl<'a> AppendOptions<'a> {
    /// The leader epoch under which the caller believes that it leads. Any other is refused.
    pub fn epoch(self, epoch: u32) -> Self {
        Self { epoch: Some(epoch), ..self }
    }

    /// Makes the append idempotent: a retry of any of the producer's last five batches returns
    /// the offsets that it was given, and writes nothing. A producer that the queue does not
    /// remember may begin at any sequence.
    pub fn producer(self, producer: ProducerSequence) -> Self {
        Self { producer: Some(producer), ..self }
    }

    /// Stores up to 64 KiB of the host's own atomically with the batch. Readers and the table
    /// never see it, and the latest one outlives all compaction.
    pub fn host_value(self, value: &'a [u8]) -> Self {
        Self { host_value: Some(value), ..self }
    }
}

/// Messages that were checked and encoded, and lack only their offsets.
pub(crate) struct Draft {
    buffers: Option<Box<(BatchBuilder, EncodedBatches)>>,
    count: u32,
    stamp: u64,
}

thread_local! {
    static BUFFERS: Cell<Option<Box<(BatchBuilder, EncodedBatches)>>> = const { Cell::new(None) };
}

impl Draft {
    /// Checks messages that are to be one batch against every limit.
    #[inline(always)]
    pub(crate) fn check(messages: &[NewMessage<'_>], config: &TopicConfig) -> Result<()> {
        let (mut bytes, mut overhead) = (0, 0);
        for (index, message) in messages.iter().enumerate() {
            let placed = |error: Error| match messages.len() {
                1 => error,
                _ => error.context(format_args!("message {index} of the batch")),
            };
            bytes += message.validate(config).map_err(placed)?;
            overhead += message.overhead();
        }
        check_limit("a batch's size in bytes", bytes, MAX_BATCH)?;
        // Messages that hold nothing still take room, which a segment must be able to address.
        check_limit("the overhead of a batch's messages in bytes", overhead, 8 * MAX_BATCH)
    }

    #[inline(always)]
    pub(crate) fn encode(
        messages: &[NewMessage<'_>],
        config: &TopicConfig,
        options: &AppendOptions<'_>,
        now: AppendTime,
    ) -> Result<Self> {
        Self::check(messages, config)?;
        check_limit(
            "a host's value in bytes",
            options.host_value.map_or(0, <[u8]>::len) as u64,
            MAX_HOST_VALUE,
        )?;
        if messages.is_empty() {
            return Err(Error::invalid("a batch for a queue needs at least one message"));
        }
        let mut buffers = BUFFERS.try_with(Cell::take).ok().flatten().unwrap_or_default();
        let ((packer, packed), count) = (&mut *buffers, messages.len() as u32);
        for message in messages {
            if packer.len() >= PIECE_BYTES {
                packer.finish(
                    config.compression,
                    BatchAttributes { continued: true, ..BatchAttributes::default() },
                    packed,
                );
            }
            packer.add(&message.fields(now.wall), packed);
        }
        let producer = options.producer.map(|producer| (producer, count));
        packer.finish(
            config.compression,
            BatchAttributes {
                producer,
                host_value: options.host_value,
                ..BatchAttributes::default()
            },
            packed,
        );
        Ok(Self { buffers: Some(buffers), count, stamp: now.time })
    }

    /// Moves it to the append time of a writer that has overtaken it. If the clock stepped between
    /// the two, its times to live would be read by the wrong clock, so they begin again.
    fn postpone(&mut self, time: u64, env: &Env) -> Result<()> {
        let expires = self.packed().headers.iter().any(|header| header.min_expiry.is_some());
        if expires && let Some(deadline_shift) = env.now().step_between(self.stamp, time) {
            let moved = self.packed().retime(|_| Retimed { time, deadline_shift });
            moved.map_err(|fault| fault.to_input_error("batch"))?;
        }
        self.stamp = time;
        Ok(())
    }

    #[inline(always)]
    fn packed(&mut self) -> &mut EncodedBatches {
        &mut self.buffers.get_or_insert_default().1
    }
}

impl Drop for Draft {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(mut buffers) =
            self.buffers.take().filter(|buffers| buffers.1.bytes.capacity() <= KEPT_BUFFER)
        {
            buffers.1.clear();
            _ = BUFFERS.try_with(|kept| kept.set(Some(buffers)));
        }
    }
}

/// What came of an append.
pub(crate) enum Written {
    /// At these offsets, in this term of the log.
    At(Range<u64>, Term),
    /// The queue was split or merged, or is about to be. Nothing was written.
    Sealed,
}

impl Written {
    /// What to wait on for the acknowledgement. `None` if nothing was written.
    #[inline]
    pub(crate) fn pending(self, log: &Arc<Log>, config: &TopicConfig) -> Option<Pending> {
        let Self::At(offsets, term) = self else { return None };
        Some(Pending::new(log.clone(), offsets, term, config.durability))
    }
}

/// Which appends the manifest is ready for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Armed {
    #[default]
    No,
    ForSynced,
    ForRelaxed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Gate {
    #[default]
    Open,
    Sealed,
    Closed,
}

/// All that the append lock guards.
#[derive(Default)]
pub(super) struct Writer {
    pub armed: Armed,
    pub gate: Gate,
    pub role: Role,
    /// The leader epoch that new batches carry.
    pub epoch: u32,
    /// Why nothing may be written, synced or committed until the queue is reopened.
    pub failure: Option<Error>,
    /// What recovery has found, and must still make durable before any write.
    pub unsettled: Option<Unsettled>,
    pub recovery: Option<Recovery>,
    /// A listed segment that was found missing or short at open.
    pub damage: Option<Error>,
    pub active: Option<Active>,
    /// Segments that were rolled. The next sync unmaps them, outside this lock.
    pub rolled: Vec<Active>,
    /// The length at which the last segment was closed.
    pub previous_len: Option<u64>,
    /// The pages that suited it.
    pub pages: PageSize,
    /// A segment that a failed write closed, until the manifest has its length. The write may have
    /// landed whole, and till then a power cut could bring it back, even if it was cut off.
    pub torn: Option<Arc<Segment>>,
    pub last_time: u64,
    /// As of all that is written.
    pub ledger: AppendHistory,
    /// This log's share of the backlog's bytes, and whether it has a place in the backlog's line.
    pub unsynced_bytes: u64,
    pub in_backlog: bool,
    /// How much of that share is not written yet.
    pub counted_ahead: u64,
    /// The length of the log's list of cuts.
    pub era: usize,
    /// The offsets above the high watermark that a failed condition has named in this role.
    pub withheld: BTreeSet<u64>,
}

impl Writer {
    #[inline]
    pub(super) fn term(&self) -> Term {
        Term { era: self.era, role: self.role, epoch: self.epoch }
    }

    /// Closes the active segment. The next append makes a new one, and the next sync seals this.
    pub(super) fn roll(&mut self) {
        if let Some(mut active) = self.active.take() {
            active.time_lap();
            (self.previous_len, self.pages) = (Some(active.len), active.pages);
            self.rolled.push(active);
        }
    }
}

impl Log {
    /// Appends a draft, if `allowed`, which runs under the append lock, agrees. On a full disk it
    /// waits for the room that compaction can make.
    #[inline]
    pub(crate) fn write(
        &self,
        draft: &mut Draft,
        config: &TopicConfig,
        options: &AppendOptions<'_>,
        mut allowed: impl FnMut() -> Result<()>,
    ) -> Result<Written> {
        let demand = Demand::of(draft.packed(), options.purpose);
        self.env().with_room(demand.purpose, demand.bytes, || {
            self.try_write(draft, demand, config, options, &mut allowed)
        })
    }

    #[inline(always)]
    fn try_write(
        &self,
        draft: &mut Draft,
        demand: Demand,
        config: &TopicConfig,
        options: &AppendOptions<'_>,
        allowed: impl FnOnce() -> Result<()>,
    ) -> Result<Written> {
        let Some(mut writer) = self.lock_for_writing(config)? else { return Ok(Written::Sealed) };
        self.check_role(&writer, options)?;
        if let Some(producer) = options.producer
            && let Some(base) = self.earlier_attempt(&writer, producer, draft.count)?
        {
            let (offsets, term) = (base..base + u64::from(draft.count), writer.term());
            self.unlock_after(writer, offsets.clone(), config)?;
            return Ok(Written::At(offsets, term));
        }
        allowed()?;
        let (base, time) = (self.written(), draft.stamp.max(writer.last_time));
        let mut next = base;
        for header in &mut draft.packed().headers {
            (header.base, header.time, header.leader_epoch) = (next, time, writer.epoch);
            next += header.span;
        }
        if time != draft.stamp {
            draft.postpone(time, self.env())?;
        }
        self.write_batches(&mut writer, draft.packed(), demand, config)?;
        // Followers fetch what is written, so they need not wait for the leader's sync.
        let term = writer.term();
        self.unlock_after(writer, base..next, config)?;
        if config.durability != Durability::Sync || term.role == Role::Leader {
            self.notify();
        }
        Ok(Written::At(base..next, term))
    }

    /// Gives up the append lock. In a relaxed mode, `offsets` are acknowledged when it returns.
    #[inline(always)]
    pub(super) fn unlock_after(
        &self,
        writer: MutexGuard<'_, Writer>,
        offsets: Range<u64>,
        config: &TopicConfig,
    ) -> Result<()> {
        let (term, acknowledged) = (writer.term(), self.acknowledged.load(Ordering::Acquire));
        drop(writer);
        if config.durability != Durability::Sync && acknowledged < offsets.end {
            return self.sync_instead(offsets, term);
        }
        Ok(())
    }

    /// The append lock, once the backlog has room and the manifest is ready. `None` if sealed.
    #[inline(always)]
    pub(super) fn lock_for_writing(
        &self,
        config: &TopicConfig,
    ) -> Result<Option<MutexGuard<'_, Writer>>> {
        let mut needed = if config.durability == Durability::Sync {
            Armed::ForSynced
        } else {
            Armed::ForRelaxed
        };
        self.wait_for_room()?;
        loop {
            let writer = self.writer.lock();
            if writer.gate == Gate::Open && writer.armed >= needed && writer.torn.is_none() {
                return Ok(Some(writer));
            }
            match writer.gate {
                Gate::Open => drop(writer),
                Gate::Sealed => return Ok(None),
                Gate::Closed => {
                    return Err(writer.failure.clone().unwrap_or_else(|| self.closed()));
                }
            }
            needed = self.arm(needed).map_err(|error| error.with_outcome(Outcome::NotWritten))?;
        }
    }

    /// Whether the queue may append messages of its own, such as the tombstones of expiry.
    pub(crate) fn leads(&self) -> bool {
        self.check_role(&self.writer.lock(), &AppendOptions::default()).is_ok()
    }

    #[inline]
    fn check_role(&self, writer: &Writer, options: &AppendOptions<'_>) -> Result<()> {
        if matches!(writer.role, Role::Passive | Role::Follower) {
            return Err(self.dir.error(ErrorKind::Fenced, "it is replicated, and does not lead"));
        }
        match options.epoch {
            Some(epoch) if epoch != writer.epoch => {
                let text = format_args!(
                    "an append under epoch {epoch} is refused in epoch {}",
                    writer.epoch
                );
                Err(self.dir.error(ErrorKind::Fenced, text))
            }
            _ => Ok(()),
        }
    }

    /// Writes batches that have their offsets to one segment, and moves the ends.
    #[inline(always)]
    pub(super) fn write_batches(
        &self,
        writer: &mut Writer,
        packed: &mut EncodedBatches,
        demand: Demand,
        config: &TopicConfig,
    ) -> Result<()> {
        let Some(last) = packed.headers.last() else { return Ok(()) };
        let (end, time, last_time) = (last.end(), last.time, last.last_time());
        if end >= crate::format::OFFSET_LIMIT {
            return Err(self.dir.error(ErrorKind::TooLarge, "its offsets are used up"));
        }
        let (bytes, notes_acknowledged) = (demand.bytes, writer.armed == Armed::ForRelaxed);
        let relaxed = notes_acknowledged && config.durability != Durability::Sync;
        let active = self.make_room(writer, demand, time, config)?;
        if relaxed {
            active.prefer_mapping(config.segment_bytes, &self.marks);
        } else {
            active.prepare_for_syncs(bytes);
        }
        if let Err(error) = active.write(packed) {
            // Part of it may be there, and nothing is ever written over what might be a batch.
            writer.torn = Some(active.segment.clone());
            writer.roll();
            return Err(error.context(&self.dir.owner));
        }
        let noted =
            if notes_acknowledged { active.note_acknowledged(end, &self.marks) } else { Ok(()) };
        for (header, body) in packed.iter() {
            writer.ledger.apply(header, header.host_value(body));
            writer.ledger.producers.evict_down_to(config.producer_id_max);
        }
        self.env().courtesy.note_append(time, config.durability);
        writer.last_time = writer.last_time.max(last_time);
        self.written.store(end, Ordering::Release);
        if relaxed {
            self.join_backlog(writer, bytes);
            // Unless the marks have it, a recovery could not tell that it was lost.
            noted.map_err(|error| error.with_outcome(Outcome::Unknown).context(&self.dir.owner))?;
            self.acknowledged.store(end, Ordering::Release);
        }
        Ok(())
    }

    /// The active segment, rolled if it is full or old, with room for an append.
    #[inline(always)]
    fn make_room<'w>(
        &self,
        writer: &'w mut Writer,
        demand: Demand,
        now: u64,
        config: &TopicConfig,
    ) -> Result<&'w mut Active> {
        let limit = self.env().space.segment_limit(config.segment_bytes);
        let due = |active: &Active| {
            let old = now.saturating_sub(active.born) >= millis(config.segment_age);
            active.len > HEADER_LEN && (active.len + demand.bytes > limit || old)
        };
        if writer.active.as_ref().is_some_and(due) {
            writer.roll();
            if config.durability != Durability::Sync {
                self.sync_soon();
            }
        }
        let active = match &mut writer.active {
            Some(active) => active,
            none => none.insert(self.start_segment(
                (writer.previous_len, writer.pages),
                demand,
                now,
                config,
            )?),
        };
        active
            .reserve(demand, config.segment_bytes)
            .map_err(|error| error.context(&self.dir.owner))?;
        Ok(active)
    }

    /// A roll syncs nothing. The new segment names the one before it, so recovery finds it by
    /// following that chain, and the manifest lists it at leisure.
    #[cold]
    fn start_segment(
        &self,
        (previous_len, pages): (Option<u64>, PageSize),
        demand: Demand,
        now: u64,
        config: &TopicConfig,
    ) -> Result<Active> {
        let header = SegmentHeader {
            queue_id: self.identity,
            id: SegmentId { sequence: self.current().next_sequence, rewrite: 0 },
            salt: self.dir.disk().random(),
            base: self.written(),
            generation: self.generation.load(Ordering::Acquire),
            origin: SegmentOrigin::Appended { previous_len },
        };
        let active = Active::create(&self.dir, &header, config.segment_bytes, demand, now, pages);
        let active = active.map_err(|error| error.context(&self.dir.owner))?;
        self.publish(|version| {
            version.segments.push(active.segment.clone());
            version.next_sequence += 1;
        });
        tracing::debug!(queue = self.dir.owner, segment = %header.id, base = header.base, "began a segment");
        Ok(active)
    }
}
