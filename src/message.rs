//! Messages: new ones to append, and stored ones, borrowed or owned.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use crate::config::{TopicConfig, millis};
use crate::error::{Error, Result, check_limit};
use crate::format::record::{Deadline, Header, Headers, Record, RecordFields, RecordLayout};

const MAX_KEY_BYTES: usize = 64 << 10;
const MAX_TAG_BYTES: usize = 255;
const MAX_HEADERS: usize = 1024;

/// What must be true of a key for a write to happen.
///
/// ```
#[doc = example_setup!(topic)]
/// let first = topic.append(NewMessage::new("leader", "node-1").when(Condition::Absent))?;
///
/// let second = NewMessage::new("leader", "node-2").when(Condition::Absent);
/// let error = topic.append(second).unwrap_err();
/// assert_eq!(error.conflict().and_then(|conflict| conflict.offset), Some(first.offset));
/// topic.append(NewMessage::tombstone("leader").when(Condition::Offset(first.offset)))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Condition {
    /// The key has no value: it was never written, is deleted, or has expired.
    Absent,
    /// The key's latest message has this offset, and has not expired. It may be a tombstone.
    Offset(u64),
    /// The message's timestamp is above that of the key's latest message, a tombstone included, or
    /// the key has none. A value that has expired counts with its own timestamp, also once it has
    /// its tombstone. So does an earlier message of the batch with this condition.
    ///
    /// A tombstone is dropped after `delete.retention.ms`, and from then on refuses nothing.
    Newer,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
enum Expiry {
    After(Duration),
    At(i64),
    /// The message is the tombstone of a value with this timestamp, which has expired.
    #[cfg_attr(feature = "serde", serde(skip))]
    Past(i64),
}

/// A message to append. It only borrows its bytes.
///
/// ```
/// use lastword::{Condition, Header, NewMessage};
///
/// let headers = [Header::new("source", "feed")];
/// let quote = NewMessage::new("AAPL", "191.4").tag("nasdaq").headers(&headers);
/// let delete = NewMessage::tombstone("TWTR").when(Condition::Offset(7));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct NewMessage<'a> {
    pub(crate) key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    tag: Option<&'a str>,
    headers: &'a [Header<'a>],
    pub(crate) timestamp: Option<i64>,
    expiry: Option<Expiry>,
    pub(crate) condition: Option<Condition>,
}

impl<'a> NewMessage<'a> {
    /// A value for a key. Either may be empty.
    #[inline]
    pub fn new(
        key: &'a (impl AsRef<[u8]> + ?Sized),
        value: &'a (impl AsRef<[u8]> + ?Sized),
    ) -> Self {
        Self::from_parts(Some(key.as_ref()), Some(value.as_ref()))
    }

    /// A delete of a key.
    #[inline]
    pub fn tombstone(key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self::from_parts(Some(key.as_ref()), None)
    }

    /// A message whose key or value may be null. A compacted topic refuses one with no key.
    #[inline]
    pub fn from_parts(key: Option<&'a [u8]>, value: Option<&'a [u8]>) -> Self {
        Self { key, value, tag: None, headers: &[], timestamp: None, expiry: None, condition: None }
    }

    /// The tombstone that expiry writes for `value`. It keeps the tag, so that a reader that
    /// filters by tag sees the delete.
    pub(crate) fn expiry_of(value: &Record<'a>) -> Self {
        let (tag, expiry) = (value.tag(), Some(Expiry::Past(value.timestamp())));
        Self { tag, expiry, ..Self::from_parts(value.key(), None) }
    }

    /// Its key.
    pub fn key(&self) -> Option<&'a [u8]> {
        self.key
    }

    /// Gives it a tag, which reads can filter by.
    pub fn tag(self, tag: &'a str) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// Gives it headers.
    pub fn headers(self, headers: &'a [Header<'a>]) -> Self {
        Self { headers, ..self }
    }

    /// Sets its timestamp, in milliseconds since 1970. The default is the time of the append.
    pub fn timestamp(self, timestamp: i64) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// Makes the key absent this long after the append, unless a later message replaces this one.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { expiry: Some(Expiry::After(ttl)), ..self }
    }

    /// Sets a deadline in milliseconds since 1970, at which it expires as with [`ttl`](Self::ttl).
    pub fn expires(self, deadline: i64) -> Self {
        Self { expiry: Some(Expiry::At(deadline)), ..self }
    }

    /// Makes its whole batch fail unless `condition` holds for its key just before that batch.
    pub fn when(self, condition: Condition) -> Self {
        Self { condition: Some(condition), ..self }
    }

    /// Checks it against the limits, and returns its size as `max.message.bytes` counts it.
    #[inline]
    pub(crate) fn validate(&self, config: &TopicConfig) -> Result<u64> {
        if let (Some(key), Some(value), None, []) = (self.key, self.value, self.tag, self.headers) {
            let size = (key.len() + value.len()) as u64;
            if key.len() <= MAX_KEY_BYTES && size <= config.max_message_bytes {
                return Ok(size);
            }
        }
        self.validate_slow(config)
    }

    fn validate_slow(&self, config: &TopicConfig) -> Result<u64> {
        let len = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len) as u64;
        let (key, tag) = (len(self.key), len(self.tag.map(str::as_bytes)));
        let headers =
            self.headers.iter().map(|header| header.name.len() as u64 + len(header.value));
        let size = key + len(self.value) + tag + headers.sum::<u64>();
        check_limit("a key's length in bytes", key, MAX_KEY_BYTES as u64)?;
        check_limit("a tag's length in bytes", tag, MAX_TAG_BYTES as u64)?;
        check_limit("the number of headers", self.headers.len() as u64, MAX_HEADERS as u64)?;
        check_limit("a message's size (max.message.bytes)", size, config.max_message_bytes)?;
        if self.key.is_none() && config.cleanup_policy.compacts() {
            return Err(Error::invalid("a message for a compacted topic needs a key"));
        }
        if self.key.is_none() && self.condition.is_some() {
            return Err(Error::invalid("a message with a condition needs a key"));
        }
        let has_ttl = matches!(self.expiry, Some(Expiry::After(_) | Expiry::At(_)));
        if has_ttl && self.key.and(self.value).is_none() {
            return Err(Error::invalid("a message with a time to live needs a key and a value"));
        }
        Ok(size)
    }

    pub(crate) fn is_tombstone(&self) -> bool {
        self.key.is_some() && self.value.is_none()
    }

    /// An upper bound on the bytes that encoding adds to its size.
    #[inline]
    pub(crate) fn overhead(&self) -> u64 {
        48 + 9 * self.headers.len() as u64
    }

    /// The fields to store if it is appended at wall time `now`.
    #[inline]
    pub(crate) fn fields(&self, now: i64) -> RecordFields<'a> {
        let expires = self.expiry.map(|expiry| match expiry {
            Expiry::After(ttl) => Deadline::AfterAppend(now.saturating_add_unsigned(millis(ttl))),
            Expiry::At(time) | Expiry::Past(time) => Deadline::Fixed(time),
        });
        let Self { key, value, tag, headers, .. } = *self;
        RecordFields { key, value, timestamp: self.timestamp_at(now), expires, tag, headers }
    }

    /// Its timestamp if it is appended at wall time `now`.
    #[inline]
    pub(crate) fn timestamp_at(&self, now: i64) -> i64 {
        self.timestamp.unwrap_or(now)
    }
}

/// A copy of a [`NewMessage`], for another thread or another node.
///
/// ```
#[doc = example_setup!(topic)]
/// let owned = [OwnedMessage::new(&NewMessage::new("AAPL", "191.4"))];
/// OwnedMessage::lend_all(&owned, |messages| topic.append_batch(messages))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct OwnedMessage {
    key: Option<Bytes>,
    value: Option<Bytes>,
    tag: Option<String>,
    headers: Vec<(Bytes, Option<Bytes>)>,
    timestamp: Option<i64>,
    expiry: Option<Expiry>,
    condition: Option<Condition>,
}

impl OwnedMessage {
    /// Copies a message.
    pub fn new(message: &NewMessage<'_>) -> Self {
        let NewMessage { key, value, tag, headers, timestamp, expiry, condition } = *message;
        let copy = Bytes::copy_from_slice;
        let headers = headers.iter().map(|it| (copy(it.name), it.value.map(copy))).collect();
        let (key, value, tag) = (key.map(copy), value.map(copy), tag.map(String::from));
        Self { key, value, tag, headers, timestamp, expiry, condition }
    }

    /// Its key.
    pub fn key(&self) -> Option<&[u8]> {
        self.key.as_deref()
    }

    /// Whether it has a [condition](NewMessage::when).
    pub fn has_condition(&self) -> bool {
        self.condition.is_some()
    }

    /// About the bytes that it takes in memory. Its serialized form takes no more.
    pub fn size(&self) -> usize {
        let len = |bytes: &Option<Bytes>| bytes.as_ref().map_or(0, Bytes::len);
        let headers = self.headers.iter().map(|it| size_of_val(it) + it.0.len() + len(&it.1));
        let tag = self.tag.as_ref().map_or(0, String::len);
        size_of::<Self>() + len(&self.key) + len(&self.value) + tag + headers.sum::<usize>()
    }

    /// Calls `borrower` with the messages in the form that an append takes.
    pub fn lend_all<T>(all: &[Self], borrower: impl FnOnce(&[NewMessage<'_>]) -> T) -> T {
        let headers = all.iter().flat_map(|message| &message.headers);
        let headers: Vec<_> =
            headers.map(|(name, value)| Header { name, value: value.as_deref() }).collect();
        let mut rest = &headers[..];
        let messages = all.iter().map(|message| NewMessage {
            key: message.key.as_deref(),
            value: message.value.as_deref(),
            tag: message.tag.as_deref(),
            headers: rest.split_off(..message.headers.len()).unwrap_or_default(),
            timestamp: message.timestamp,
            expiry: message.expiry,
            condition: message.condition,
        });
        borrower(&messages.collect::<Vec<_>>())
    }
}

/// A stored message that borrows its bytes from a read.
#[derive(Clone, Copy)]
pub struct MessageRef<'a> {
    pub(crate) queue: u32,
    pub(crate) offset: u64,
    pub(crate) record: Record<'a>,
    /// The buffer that holds the record.
    pub(crate) buffer: &'a Bytes,
}

/// A stored message. It shares its bytes with the file that it was read from, and they stay valid
/// whatever becomes of that file.
///
/// ```
#[doc = example_setup!(topic)]
/// topic.append(NewMessage::new("AAPL", "191.4").headers(&[Header::new("source", "feed")]))?;
///
/// let message = topic.get("AAPL")?.ok_or("no such key")?;
/// assert_eq!((message.offset(), message.value()), (0, Some(&b"191.4"[..])));
/// assert!(message.headers().eq([Header::new("source", "feed")]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Message {
    pub(crate) queue: u32,
    pub(crate) offset: u64,
    pub(crate) layout: RecordLayout,
    pub(crate) bytes: Bytes,
}

macro_rules! accessors {
    ($life:lifetime) => {
        /// The number of its queue.
        #[inline]
        pub fn queue(&self) -> u32 {
            self.queue
        }

        /// Its offset in that queue.
        #[inline]
        pub fn offset(&self) -> u64 {
            self.offset
        }

        /// Its key. Only a topic that is not compacted has messages with none.
        #[inline]
        pub fn key(&self) -> Option<&$life [u8]> {
            self.record().key()
        }

        /// Its value, or `None` for a tombstone.
        #[inline]
        pub fn value(&self) -> Option<&$life [u8]> {
            self.record().value()
        }

        /// Its timestamp, in milliseconds since 1970.
        #[inline]
        pub fn timestamp(&self) -> i64 {
            self.record().timestamp()
        }

        /// Its tag.
        #[inline]
        pub fn tag(&self) -> Option<&$life str> {
            self.record().tag()
        }

        /// Its headers.
        pub fn headers(&self) -> Headers<$life> {
            self.record().headers()
        }

        /// When its time to live ends, in milliseconds since 1970 by the clock at its append.
        #[inline]
        pub fn expires(&self) -> Option<i64> {
            self.record().expires()
        }

        /// Whether it is the tombstone that the engine wrote when a time to live ended.
        pub fn is_expiry(&self) -> bool {
            self.record().expired_timestamp().is_some()
        }
    };
}

impl<'a> MessageRef<'a> {
    accessors!('a);

    /// An owned message that can outlive the read. No bytes are copied.
    #[must_use]
    pub fn to_message(&self) -> Message {
        let bytes = self.buffer.slice_ref(self.record.bytes);
        Message { queue: self.queue, offset: self.offset, layout: self.record.layout, bytes }
    }

    #[inline(always)]
    fn record(&self) -> Record<'a> {
        self.record
    }
}

impl Message {
    accessors!('_);

    /// Its value as a handle that can outlive the message. No bytes are copied.
    pub fn value_bytes(&self) -> Option<Bytes> {
        self.value().map(|value| self.bytes.slice_ref(value))
    }

    /// Borrows it as a [`MessageRef`].
    pub fn as_ref(&self) -> MessageRef<'_> {
        let Self { queue, offset, .. } = *self;
        MessageRef { queue, offset, record: self.record(), buffer: &self.bytes }
    }

    /// Copies the message's bytes. One that is kept for long should be detached, since otherwise it
    /// keeps a whole segment mapped and its disk space in use.
    #[must_use]
    pub fn detach(&self) -> Self {
        Self { bytes: Bytes::copy_from_slice(&self.bytes), ..*self }
    }

    #[inline(always)]
    pub(crate) fn record(&self) -> Record<'_> {
        Record { bytes: &self.bytes, layout: self.layout }
    }
}

impl Record<'_> {
    /// Whether it is neither a tombstone nor expired.
    #[inline]
    pub(crate) fn is_live(
        &self,
        has_passed: impl FnOnce(Deadline) -> Result<bool>,
    ) -> Result<bool> {
        Ok(!self.is_tombstone() && !self.deadline().map_or(Ok(false), has_passed)?)
    }
}

impl fmt::Debug for MessageRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |bytes: Option<&[u8]>| bytes.map(|bytes| self.buffer.slice_ref(bytes));
        f.debug_struct("Message")
            .field("queue", &self.queue)
            .field("offset", &self.offset)
            .field("key", &shown(self.key()))
            .field("value", &shown(self.value()))
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_ref().fmt(f)
    }
}
