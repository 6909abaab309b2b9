//! Reading in offset order, through gaps.

use std::fmt;
use std::ops::ControlFlow;

use bytes::Bytes;

use super::{Log, View};
use crate::disk::prefetch_record;
use crate::error::{ErrorDetail, ErrorKind, Result};
use crate::format::batch::BatchEntry;
use crate::format::record::{Record, RecordLayout};
use crate::message::MessageRef;
use crate::segment::{Segment, VerifiedBatch};

const USUAL_LEN: usize = 100;
const MOST_RESERVED: usize = 1 << 14;

/// The bounds of one read. It returns at least one message when there is one, whatever they are.
///
/// ```
/// # use lastword::{NewMessage, ReadOptions, Store, TopicConfig};
/// # let dir = tempfile::tempdir()?;
/// # let store = Store::open(dir.path())?;
/// # let topic = store.create_topic("prices", TopicConfig::default())?;
/// # let queue = topic.queue(0)?;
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
    /// Whether the limit of bytes ends a read only where an append ended.
    pub(crate) whole_batches: bool,
}

impl Default for ReadOptions<'_> {
    fn default() -> Self {
        Self { max_messages: usize::MAX, max_bytes: 1 << 20, tag: None, whole_batches: false }
    }
}

impl<'a> ReadOptions<'a> {
    /// The most messages to return. By default only their bytes are bounded.
    pub fn max_messages(self, max_messages: usize) -> Self {
        Self { max_messages, ..self }
    }

    /// The most bytes of messages to go through, before compression: 1 MiB by default.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// Returns only messages with this tag. Such a read may return none, but it advances.
    pub fn tag(self, tag: &'a str) -> Self {
        Self { tag: Some(tag), ..self }
    }
}

/// The result of a read: messages of one queue in offset order, checked, and not copied.
///
/// Its bytes stay valid whatever becomes of the files that they are in.
#[derive(Clone, Default)]
pub struct Messages {
    queue: u32,
    buffers: Vec<Bytes>,
    items: Vec<Item>,
    next: u64,
    end: u64,
}

#[derive(Clone, Copy)]
struct Item {
    offset: u64,
    buffer: u32,
    at: u32,
    shape: RecordLayout,
}

impl Messages {
    pub(crate) fn new(queue: u32, next: u64, end: u64) -> Self {
        Self { queue, next, end, ..Self::default() }
    }

    /// The messages. Going through them allocates nothing.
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

    /// The queue's committed end at the time of the read.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Whether the read reached that end.
    pub fn is_caught_up(&self) -> bool {
        self.next >= self.end
    }

    #[inline(always)]
    fn message(&self, item: &Item) -> MessageRef<'_> {
        let buffer = &self.buffers[item.buffer as usize];
        let bytes = &buffer[item.at as usize..][..item.shape.len as usize];
        MessageRef {
            queue: self.queue,
            offset: item.offset,
            record: Record { bytes, layout: item.shape },
            buffer,
        }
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
                    items.push(Item {
                        offset: entry.offset,
                        buffer,
                        at: entry.payload_pos,
                        shape: entry.record.layout,
                    });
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
}

impl Messages {
    /// Adds those that are `wanted` of a segment's messages, which `hints` gives in order by offset
    /// and byte. Each is checked against its own checksum, so no batch is read. It stops at the
    /// first that fails or is not at hand, and returns the offset after the last that it checked.
    #[inline]
    pub(crate) fn pick(
        &mut self,
        segment: &Segment,
        hints: impl Iterator<Item = (u64, u32)> + Clone,
        wanted: impl Fn(u64, &Record<'_>) -> bool,
    ) -> Option<u64> {
        const AHEAD: usize = 20;
        let (first, len) = (hints.clone().next()?.1, segment.summary().len);
        segment.check_identity().ok()?;
        let least = len.checked_sub(first.into())?.min(32 << 10);
        let bytes = segment.file.bytes(first.into()..len, least as usize).ok()?;
        let (all, buffer) = (&*bytes, self.buffers.len() as u32);
        let from = |hint: u32| all.get(hint.checked_sub(first)? as usize..);
        let load = |(_, hint)| from(hint).into_iter().for_each(prefetch_record);
        let mut ahead = hints.clone();
        ahead.by_ref().take(AHEAD).for_each(load);
        let (mut items, mut next) = (std::mem::take(&mut self.items), None);
        items.reserve(hints.size_hint().0);
        for (offset, hint) in hints {
            ahead.next().into_iter().for_each(load);
            let Some(Ok(record)) = from(hint).map(Record::parse_verified) else { break };
            if wanted(offset, &record) {
                items.push(Item { offset, buffer, at: hint - first, shape: record.layout });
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
    items: std::slice::Iter<'a, Item>,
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

impl fmt::Debug for Messages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messages")
            .field("messages", &self.iter())
            .field("next", &self.next)
            .field("end", &self.end)
            .finish()
    }
}

impl fmt::Debug for MessagesIter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

pub(crate) fn read(log: &Log, offset: u64, options: &ReadOptions<'_>) -> Result<Messages> {
    log.with_view(Log::view, |view| read_in(log, view, offset, options))
}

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
    let extent = view.slice().starting_at(offset);
    let mut read = Messages::new(log.number, offset, view.end);
    // Growing the list by steps would copy it, and fault its pages in, at every read.
    let likely =
        (extent.end.saturating_sub(extent.start) as usize).min(options.max_bytes / USUAL_LEN);
    read.items.reserve(likely.min(options.max_messages).min(MOST_RESERVED));
    // What is left of the bounds. Messages that the filter passes over use up bytes too.
    let (mut messages, mut bytes, mut first) =
        (options.max_messages.max(1), options.max_bytes, true);
    let mut continued = false;
    let stopped = extent.for_each_batch(|cursor, place| {
        let header = &place.header;
        let (count, len) = (header.count as usize, (header.payload_len - header.gaps_len) as usize);
        if options.whole_batches {
            if bytes <= 1 && !continued && !first {
                return Ok(ControlFlow::Break(()));
            }
            // The limit is stretched to a byte more than this stored batch needs.
            (bytes, continued) = (bytes.max(len + 1), header.continued);
        }
        let inside = extent.start <= header.base && header.end() <= extent.end;
        if inside && options.tag.is_none() && count < messages && len < bytes {
            // No message of this batch needs a thought of its own.
            read.take_all(cursor.read_batch(place)?)?;
            (messages, bytes, first) = (messages - count, bytes - len, first && count == 0);
            read.next = header.end();
            return Ok(ControlFlow::Continue(()));
        }
        let mut stop = None;
        read.take(
            cursor.read_batch(place)?,
            #[inline(always)]
            |entry| {
                let len = entry.record.bytes.len();
                if stop.is_some() || !extent.contains(entry.offset) {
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
        read.next = stop.unwrap_or(place.header.end().min(view.end));
        let full = stop.is_some() || ((messages == 0 || bytes == 0) && !first);
        Ok(if full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    match stopped {
        Ok(Some(())) => {}
        Ok(None) => read.next = view.end,
        // What comes before the trouble is handed out. The next read meets it.
        Err(_) if !read.is_empty() => {}
        Err(error) => return Err(error),
    }
    Ok(read)
}
