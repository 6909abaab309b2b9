//! Reading messages in offset order, across the gaps that compaction leaves.

use std::fmt;
use std::ops::ControlFlow;

use bytes::Bytes;

use super::{Log, View};
use crate::debug::impl_debug;
use crate::disk::prefetch_record;
use crate::error::{ErrorDetail, ErrorKind, Result};
use crate::format::batch::BatchEntry;
use crate::format::record::{Record, RecordLayout};
use crate::message::{Message, MessageRef};
use crate::segment::{Segment, VerifiedBatch};

/// A guess at the size of a message, by which a read sizes its list of results up front.
const TYPICAL_MESSAGE_BYTES: usize = 100;
const MAX_PREALLOCATED_MESSAGES: usize = 1 << 14;

/// What a read makes of transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    /// It passes over aborted messages, and stops at the first undecided one.
    #[default]
    Committed,
    /// It returns undecided messages too, and aborted ones until compaction has removed them.
    Uncommitted,
}

/// The limits of one read. Whatever they are, it returns at least one message if there is one.
///
/// ```
#[doc = example_setup!(queue)]
/// topic.append(NewMessage::new("AAPL", "190.1").tag("nasdaq"))?;
/// topic.append(NewMessage::new("IBM", "163.6").tag("nyse"))?;
///
/// let read = queue.read(0, ReadOptions::default().max_messages(100).tag("nyse"))?;
/// assert_eq!((read.len(), read.next_offset()), (1, 2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ReadOptions<'a> {
    pub(crate) max_messages: usize,
    pub(crate) max_bytes: usize,
    pub(crate) tag: Option<&'a str>,
    isolation: Isolation,
    /// Whether `max_bytes` may end a read only between appends.
    pub(crate) whole_batches: bool,
    /// A committed read stops at this offset, as it does at the end.
    pub(crate) below: u64,
}

impl Default for ReadOptions<'_> {
    fn default() -> Self {
        Self {
            max_messages: usize::MAX,
            max_bytes: 1 << 20,
            tag: None,
            isolation: Isolation::Committed,
            whole_batches: false,
            below: u64::MAX,
        }
    }
}

impl<'a> ReadOptions<'a> {
    /// The most messages to return. By default only their bytes are limited.
    pub fn max_messages(self, max_messages: usize) -> Self {
        Self { max_messages, ..self }
    }

    /// The most bytes of messages to scan, before compression: 1 MiB by default.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// Whether it returns only the messages of committed transactions, as it does by default.
    pub fn isolation(self, isolation: Isolation) -> Self {
        Self { isolation, ..self }
    }

    /// Returns only messages with this tag. Such a read may return none, but it advances.
    pub fn tag(self, tag: &'a str) -> Self {
        Self { tag: Some(tag), ..self }
    }
}

/// The result of a read: messages of one queue in offset order, verified and not copied.
///
/// Its bytes stay valid whatever becomes of the files that they are in.
#[derive(Clone, Default)]
pub struct Messages {
    queue: u32,
    buffers: Vec<Bytes>,
    items: Vec<MessageSlot>,
    next: u64,
    end: u64,
}

/// One message of a read: its offset, and where its record is in the buffers.
#[derive(Clone, Copy)]
struct MessageSlot {
    offset: u64,
    buffer: u32,
    pos: u32,
    layout: RecordLayout,
}

impl Messages {
    pub(crate) fn new(queue: u32, next: u64, end: u64) -> Self {
        Self { queue, next, end, ..Self::default() }
    }

    /// Of single messages from one queue.
    pub(crate) fn of(queue: u32, messages: impl Iterator<Item = Message>) -> Self {
        let slot = |(buffer, Message { offset, layout, bytes, .. })| {
            (MessageSlot { offset, buffer, pos: 0, layout }, bytes)
        };
        let (items, buffers) = (0..).zip(messages).map(slot).unzip();
        Self { items, buffers, ..Self::new(queue, 0, 0) }
    }

    /// The messages. Iterating allocates nothing.
    #[inline]
    pub fn iter(&self) -> MessagesIter<'_> {
        MessagesIter { of: self, items: self.items.iter() }
    }

    /// The message at `index` among them.
    #[inline]
    pub fn get(&self, index: usize) -> Option<MessageRef<'_>> {
        self.items.get(index).map(|item| self.message(item))
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.items.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// The offset to read next.
    pub fn next_offset(&self) -> u64 {
        self.next
    }

    /// The queue's committed end at the time of the read, or its
    /// [last stable offset](crate::Offsets::last_stable) if the read had to stop there.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Whether the read reached that end.
    pub fn is_caught_up(&self) -> bool {
        self.next >= self.end
    }

    #[inline(always)]
    fn message(&self, item: &MessageSlot) -> MessageRef<'_> {
        let buffer = &self.buffers[item.buffer as usize];
        let bytes = &buffer[item.pos as usize..][..item.layout.len as usize];
        let record = Record { bytes, layout: item.layout };
        MessageRef { queue: self.queue, offset: item.offset, record, buffer }
    }

    /// The bytes of the batches that it keeps in memory.
    pub(crate) fn held_bytes(&self) -> usize {
        self.buffers.iter().map(Bytes::len).sum()
    }

    /// Keeps only the messages that are `wanted`.
    pub(crate) fn retain(&mut self, wanted: impl Fn(&MessageRef<'_>) -> bool) {
        let mut items = std::mem::take(&mut self.items);
        items.retain(|item| wanted(&self.message(item)));
        self.items = items;
    }

    /// All but the first `count`.
    pub(crate) fn skip(mut self, count: usize) -> Self {
        self.items.drain(..count);
        self
    }

    /// Adds all messages of `batch`.
    #[inline(never)]
    pub(crate) fn take_all(&mut self, batch: VerifiedBatch<'_>) -> Result<()> {
        self.take(batch, |_| true)
    }

    /// Adds the messages of `batch` that are `wanted`, or none of them if it is malformed.
    #[inline(always)]
    pub(crate) fn take(
        &mut self,
        batch: VerifiedBatch<'_>,
        mut wanted: impl FnMut(&BatchEntry<'_>) -> bool,
    ) -> Result<()> {
        let (before, buffer) = (self.items.len(), self.buffers.len() as u32);
        // As a local, the list's length stays in a register.
        let mut items = std::mem::take(&mut self.items);
        items.reserve(batch.pos.header.count as usize);
        let walked = batch.for_each_prefetching_next(
            #[inline(always)]
            |entry| {
                if wanted(&entry) {
                    let BatchEntry { offset, payload_pos: pos, record, .. } = entry;
                    items.push(MessageSlot { offset, buffer, pos, layout: record.layout });
                }
            },
        );
        self.items = items;
        walked.inspect_err(|_| self.items.truncate(before))?;
        if self.items.len() > before {
            self.buffers.push(batch.payload);
        }
        Ok(())
    }

    /// Adds the `wanted` ones among a segment's messages, which `hints` lists in order, each by its
    /// offset and file position. Each is verified by its own checksum, so no batch is read. It
    /// stops at the first that fails or is not loaded, and returns the offset to go on from.
    #[inline]
    pub(crate) fn pick(
        &mut self,
        segment: &Segment,
        hints: impl Iterator<Item = (u64, u32)> + Clone,
        wanted: impl Fn(u64, &Record<'_>) -> bool,
    ) -> Option<u64> {
        const PREFETCH_DISTANCE: usize = 20;
        let (first, len) = (hints.clone().next()?.1, segment.summary().len);
        segment.check_identity().ok()?;
        let min_len = len.checked_sub(first.into())?.min(32 << 10);
        let bytes = segment.file.bytes(first.into()..len, min_len as usize).ok()?;
        let (all, buffer) = (&*bytes, self.buffers.len() as u32);
        let from = |hint: u32| all.get(hint.checked_sub(first)? as usize..);
        let prefetch = |(_, hint)| from(hint).into_iter().for_each(prefetch_record);
        let mut ahead = hints.clone();
        ahead.by_ref().take(PREFETCH_DISTANCE).for_each(prefetch);
        let (mut items, mut next) = (std::mem::take(&mut self.items), None);
        items.reserve(hints.size_hint().0);
        for (offset, hint) in hints {
            ahead.next().into_iter().for_each(prefetch);
            let Some(Ok(record)) = from(hint).map(Record::parse_verified) else { break };
            if wanted(offset, &record) {
                items.push(MessageSlot {
                    offset,
                    buffer,
                    pos: hint - first,
                    layout: record.layout,
                });
            }
            next = Some(offset + 1);
        }
        self.items = items;
        self.buffers.push(bytes);
        next
    }
}

/// An iterator over [`Messages`].
#[derive(Clone)]
pub struct MessagesIter<'a> {
    of: &'a Messages,
    items: std::slice::Iter<'a, MessageSlot>,
}

impl<'a> Iterator for MessagesIter<'a> {
    type Item = MessageRef<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.items.next().map(|item| self.of.message(item))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.items.size_hint()
    }
}

impl ExactSizeIterator for MessagesIter<'_> {}

impl<'a> IntoIterator for &'a Messages {
    type Item = MessageRef<'a>;
    type IntoIter = MessagesIter<'a>;

    #[inline]
    fn into_iter(self) -> MessagesIter<'a> {
        self.iter()
    }
}

impl_debug!(Messages, |it| { messages: it.iter(), next: it.next, end: it.end });

impl fmt::Debug for MessagesIter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

pub(crate) fn read(log: &Log, offset: u64, options: &ReadOptions<'_>) -> Result<Messages> {
    log.with_view(Log::view, |view| read_in(log, view, offset, options))
}

/// Fails if `offset` is past `end`.
pub(crate) fn check_within(log: &Log, offset: u64, end: u64) -> Result<()> {
    if offset > end {
        let text = format_args!("offset {offset} is beyond its end, which is {end}");
        return Err(log.dir.error(ErrorKind::BeyondEnd, text).with_detail(ErrorDetail::End(end)));
    }
    Ok(())
}

pub(crate) fn read_in(
    log: &Log,
    view: &View,
    offset: u64,
    options: &ReadOptions<'_>,
) -> Result<Messages> {
    check_within(log, offset, view.end)?;
    let slice = match options.isolation {
        Isolation::Committed => {
            view.slice().within(offset..view.last_stable().min(options.below).max(offset))
        }
        Isolation::Uncommitted => view.slice().stored().starting_at(offset),
    };
    let mut read = Messages::new(log.number, offset, slice.end);
    // Growing the list by steps would copy it, and fault its pages in, at every read.
    let offsets = slice.end.saturating_sub(slice.start) as usize;
    let expected = offsets.min(options.max_bytes / TYPICAL_MESSAGE_BYTES).min(options.max_messages);
    read.items.reserve(expected.min(MAX_PREALLOCATED_MESSAGES));
    // What is left of the limits. Messages that the tag filters out use up bytes too.
    let (mut messages, mut bytes, mut first) =
        (options.max_messages.max(1), options.max_bytes, true);
    let mut continued = false;
    let stopped = slice.for_each_batch(|cursor, pos| {
        let header = &pos.header;
        let (count, len) = (header.count as usize, (header.payload_len - header.gaps_len) as usize);
        if options.whole_batches {
            if bytes <= 1 && !continued && !first {
                return Ok(ControlFlow::Break(()));
            }
            // Raise the limit so that all of this batch fits.
            (bytes, continued) = (bytes.max(len + 1), header.continued);
        }
        let inside = slice.start <= header.base && header.end() <= slice.end;
        if inside && options.tag.is_none() && count < messages && len < bytes {
            // The whole batch is wanted, so no message needs a test.
            read.take_all(cursor.read_batch(pos)?)?;
            (messages, bytes, first) = (messages - count, bytes - len, first && count == 0);
            read.next = header.end();
            return Ok(ControlFlow::Continue(()));
        }
        let mut stop = None;
        read.take(
            cursor.read_batch(pos)?,
            #[inline(always)]
            |entry| {
                let len = entry.record.bytes.len();
                if stop.is_some() || !slice.contains(entry.offset) {
                    return false;
                }
                if (messages == 0 || len > bytes) && !first {
                    stop = Some(entry.offset);
                    return false;
                }
                let wanted = options.tag.is_none() || entry.record.tag() == options.tag;
                (messages, bytes, first) =
                    (messages - usize::from(wanted), bytes.saturating_sub(len), false);
                wanted
            },
        )?;
        read.next = stop.unwrap_or(pos.header.end().min(slice.end));
        let full = stop.is_some() || ((messages == 0 || bytes == 0) && !first);
        Ok(if full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    match stopped {
        Ok(Some(())) => {}
        Ok(None) => read.next = slice.end,
        // The messages before the error are returned, and the next read gets the error.
        Err(_) if !read.is_empty() => {}
        Err(error) => return Err(error),
    }
    Ok(read)
}
