//! Checking and encoding messages, which happens before the append lock is taken.

use std::cell::Cell;
use std::ops::Range;

use crate::config::TopicConfig;
use crate::error::{Error, Result, check_limit};
use crate::format::batch::ProducerSequence;
use crate::format::batch_builder::{BatchAttributes, BatchBuilder, EncodedBatches};
use crate::format::compression::block_bytes;
use crate::format::retime::Retimed;
use crate::format::transaction::{TagKind, TransactionId, TransactionTag};
use crate::fs::Purpose;
use crate::log::Log;
use crate::message::NewMessage;
use crate::time::AppendTime;

pub(crate) const MAX_APPEND_BYTES: u64 = 128 << 20;
const MAX_HOST_VALUE_BYTES: u64 = 64 << 10;
/// A larger append is stored as several batches, so that reading one message never checks more.
const BATCH_BYTES: usize = 64 << 10;
/// A thread keeps its buffers between appends unless they have grown past this.
const KEPT_BUFFER_BYTES: usize = 1 << 20;

/// What a broker adds to an append.
///
/// ```
#[doc = example_setup!(queue)]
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
    pub(crate) transaction: Option<TransactionTag>,
    /// By default it follows from the messages.
    pub(crate) purpose: Option<Purpose>,
    pub(crate) defers_sync: bool,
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

    /// Makes the append a part of a transaction that the host coordinates itself, and ends with
    /// [`Replica::end_transaction`](crate::Replica::end_transaction). It is acknowledged only by a
    /// sync, and needs a [producer](Self::producer) if it may be sent twice. Once the transaction or
    /// a later one of its source has ended in the queue, it fails with
    /// [`NoTransaction`](crate::ErrorKind::NoTransaction).
    pub fn transaction(self, id: TransactionId) -> Self {
        Self { transaction: Some(TransactionTag { id, kind: TagKind::ProducerPart }), ..self }
    }

    /// Stores up to 64 KiB of the host's own atomically with the batch. Readers and the table
    /// never see it, and the latest one outlives all compaction.
    pub fn host_value(self, value: &'a [u8]) -> Self {
        Self { host_value: Some(value), ..self }
    }

    /// Starts no sync in the background. The host submits all the appends that it has at hand, and
    /// then calls [`Pending::begin_sync`](crate::Pending::begin_sync) on each, so that the first
    /// does not get a sync to itself. Until then [`committed`](crate::Pending::committed) may not resolve.
    pub fn defer_sync(self) -> Self {
        Self { defers_sync: true, ..self }
    }
}

/// The messages of one append, checked and encoded. They lack only their offsets.
pub(crate) struct PreparedBatch {
    buffers: Option<Box<(BatchBuilder, EncodedBatches)>>,
    count: u32,
    time: u64,
}

thread_local! {
    static BUFFERS: Cell<Option<Box<(BatchBuilder, EncodedBatches)>>> = const { Cell::new(None) };
}

impl PreparedBatch {
    /// Checks the messages of one append against every limit.
    #[inline(always)]
    pub(crate) fn validate(messages: &[NewMessage<'_>], config: &TopicConfig) -> Result<()> {
        let (mut bytes, mut overhead) = (0, 0);
        for (index, message) in messages.iter().enumerate() {
            bytes += message.validate(config).map_err(|error| match messages.len() {
                1 => error,
                _ => error.context(format_args!("message {index} of the batch")),
            })?;
            overhead += message.overhead();
        }
        check_limit("a batch's size in bytes", bytes, MAX_APPEND_BYTES)?;
        // Messages that hold nothing still take room, which a segment must be able to address.
        check_limit("the overhead of a batch's messages in bytes", overhead, 8 * MAX_APPEND_BYTES)
    }

    #[inline(always)]
    pub(crate) fn encode(
        messages: &[NewMessage<'_>],
        config: &TopicConfig,
        options: &AppendOptions<'_>,
        now: AppendTime,
    ) -> Result<Self> {
        Self::validate(messages, config)?;
        let host_value_len = options.host_value.map_or(0, <[u8]>::len) as u64;
        check_limit("a host's value in bytes", host_value_len, MAX_HOST_VALUE_BYTES)?;
        if messages.is_empty() {
            return Err(Error::invalid("a batch for a queue needs at least one message"));
        }
        Ok(Self::encode_valid(messages.iter(), config, options, now))
    }

    /// Encodes one or more messages that were [validated](Self::validate).
    #[inline(always)]
    pub(crate) fn encode_valid<'a>(
        messages: impl ExactSizeIterator<Item = &'a NewMessage<'a>>,
        config: &TopicConfig,
        options: &AppendOptions<'_>,
        now: AppendTime,
    ) -> Self {
        let (AppendOptions { host_value, transaction, .. }, count) =
            (*options, messages.len() as u32);
        let mut buffers = BUFFERS.try_with(Cell::take).ok().flatten().unwrap_or_default();
        let (builder, encoded) = &mut *buffers;
        let batch_bytes = block_bytes(config.compression).unwrap_or(BATCH_BYTES);
        for message in messages {
            if builder.len() >= batch_bytes {
                let attributes =
                    BatchAttributes { transaction, continued: true, ..Default::default() };
                builder.finish(config.compression, attributes, encoded);
            }
            builder.add(&message.fields(now.wall), encoded);
        }
        let producer = options.producer.map(|producer| (producer, count));
        let attributes =
            BatchAttributes { producer, host_value, transaction, ..Default::default() };
        builder.finish(config.compression, attributes, encoded);
        Self { buffers: Some(buffers), count, time: now.time }
    }

    #[inline(always)]
    pub(super) fn count(&self) -> u32 {
        self.count
    }

    pub(super) fn time(&self) -> u64 {
        self.time
    }

    /// Gives it the log's next offsets, and an append time that is no lower than `last_time`.
    #[inline(always)]
    pub(super) fn assign(&mut self, log: &Log, last_time: u64, epoch: u32) -> Result<Range<u64>> {
        let (base, time) = (log.ends.written(), self.time.max(last_time));
        let mut next = base;
        for header in &mut self.encoded().headers {
            (header.base, header.time, header.leader_epoch) = (next, time, epoch);
            next += header.span;
        }
        if time != self.time {
            self.postpone(log, time)?;
        }
        Ok(base..next)
    }

    /// Moves it to the append time of a writer that has overtaken it. If the clock stepped between
    /// the two, its deadlines would be read by the wrong clock, so they are shifted by the step.
    fn postpone(&mut self, log: &Log, time: u64) -> Result<()> {
        let expires = self.encoded().headers.iter().any(|header| header.min_expiry.is_some());
        if expires && let Some(deadline_shift) = log.env().now().step_between(self.time, time) {
            let moved = self.encoded().retime(|_| Retimed { time, deadline_shift });
            moved.map_err(|error| error.to_input_error("batch"))?;
        }
        self.time = time;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn encoded(&mut self) -> &mut EncodedBatches {
        &mut self.buffers.get_or_insert_default().1
    }
}

impl Drop for PreparedBatch {
    #[inline(always)]
    fn drop(&mut self) {
        let reusable = self.buffers.take_if(|it| it.1.bytes.capacity() <= KEPT_BUFFER_BYTES);
        if let Some(mut buffers) = reusable {
            buffers.1.clear();
            _ = BUFFERS.try_with(|kept| kept.set(Some(buffers)));
        }
    }
}
