//! Messages as they are read and written, and their ETags.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use lastword::{Appended, Condition, Header, NewMessage, TopicId};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::{Ttl, scalar::textual};
use crate::output::{self, Row, json};

/// The name and value of a message's header.
pub type OwnedHeader = (Vec<u8>, Option<Vec<u8>>);

/// A message to append. Unlike a [`NewMessage`], it can be read, and so sent to a server.
#[derive(Default)]
pub struct Write<'a> {
    pub key: Option<Cow<'a, [u8]>>,
    /// `None` is a tombstone.
    pub value: Option<Cow<'a, [u8]>>,
    pub tag: Option<Cow<'a, str>>,
    pub headers: Cow<'a, [OwnedHeader]>,
    pub timestamp: Option<i64>,
    pub expires: Option<i64>,
    pub ttl: Option<Duration>,
    pub condition: Option<Condition>,
}

impl Write<'_> {
    pub fn borrowed_headers(&self) -> Vec<Header<'_>> {
        self.headers.iter().map(|(name, value)| Header { name, value: value.as_deref() }).collect()
    }

    /// The message without its headers, which the caller must keep somewhere.
    #[inline]
    pub fn message(&self) -> NewMessage<'_> {
        let message = NewMessage::from_parts(self.key.as_deref(), self.value.as_deref());
        let message = self.tag.as_ref().map_or(message, |tag| message.tag(tag));
        let message = self.timestamp.map_or(message, |millis| message.timestamp(millis));
        let message = self.expires.map_or(message, |millis| message.expires(millis));
        let message = self.ttl.map_or(message, |ttl| message.ttl(ttl));
        self.condition.map_or(message, |condition| message.when(condition))
    }

    /// Appends it as a line of a request's body.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        let mut line = json::LineWriter::new(out);
        output::write_key(&mut line, self.key.as_deref());
        output::write_value(&mut line, self.value.as_deref());
        line.optional("tag", self.tag.as_ref());
        line.optional("headers", output::header_pairs(self.borrowed_headers().into_iter()));
        line.optional("timestamp", self.timestamp).optional("expires", self.expires);
        line.optional("ttl", self.ttl.map(Ttl));
        match self.condition {
            Some(Condition::Offset(offset)) => line.field("if_offset", &offset),
            Some(Condition::Absent) => line.field("if_absent", &true),
            Some(_) => line.field("if_newer", &true),
            None => &mut line,
        }
        .end();
    }
}

/// What became of one message of a batch.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Ack {
    /// It is stored here.
    Stored { queue: u32, offset: u64 },
    /// It was skipped, being no newer than its key's latest message.
    Skipped { stale: bool },
}

impl From<Appended> for Ack {
    fn from(Appended { queue, offset }: Appended) -> Self {
        Self::Stored { queue, offset }
    }
}

/// Where the write of a key is stored.
#[derive(Clone, Copy, Serialize, ToSchema)]
pub struct Written {
    pub queue: u32,
    pub offset: u64,
    pub etag: ETag,
}

impl From<ETag> for Written {
    fn from(etag: ETag) -> Self {
        Self { queue: etag.queue, offset: etag.offset, etag }
    }
}

/// Names one message. A topic or queue that is deleted and made again reuses offsets, but not ETags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ETag {
    /// A hash of the ids of its topic and its queue.
    origin: u32,
    pub queue: u32,
    pub offset: u64,
}
textual!(ETag, "\"5f0c29d1-0-7\"");

impl ETag {
    pub fn new(topic: TopicId, queue_id: u64, queue: u32, offset: u64) -> Self {
        let of_topic = crc32c::crc32c(&topic.0.to_le_bytes());
        Self { origin: crc32c::crc32c_append(of_topic, &queue_id.to_le_bytes()), queue, offset }
    }
}

impl FromStr for ETag {
    type Err = &'static str;

    /// The quotes may be missing, since a shell so easily takes them off.
    fn from_str(text: &str) -> Result<Self, &'static str> {
        let parse = || {
            let mut parts = text.trim_matches('"').splitn(3, '-');
            let origin = u32::from_str_radix(parts.next()?, 16).ok()?;
            Some(Self {
                origin,
                queue: parts.next()?.parse().ok()?,
                offset: parts.next()?.parse().ok()?,
            })
        };
        parse().ok_or("expected an ETag that this server gave")
    }
}

impl Display for ETag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{:08x}-{}-{}\"", self.origin, self.queue, self.offset)
    }
}

/// A stored message, as the command line prints it.
#[derive(Deserialize, ToSchema)]
#[schema(as = Message)]
pub struct ReceivedMessage {
    queue: u32,
    offset: u64,
    /// Milliseconds since 1970.
    timestamp: i64,
    /// Null if it has no key.
    key: Option<String>,
    /// Replaces `key` where the bytes are not UTF-8.
    #[schema(value_type = Option<String>, format = Byte)]
    key_base64: Option<Base64>,
    /// Null for a tombstone.
    value: Option<String>,
    /// Replaces `value` where the bytes are not UTF-8.
    #[schema(value_type = Option<String>, format = Byte)]
    value_base64: Option<Base64>,
    tag: Option<String>,
    /// Pairs of a name and a value, in order.
    #[serde(default)]
    #[schema(value_type = Vec<Vec<Option<HeaderPart>>>)]
    headers: Vec<(HeaderPart, Option<HeaderPart>)>,
    /// The end of its time to live, in milliseconds since 1970.
    expires: Option<i64>,
}

impl ReceivedMessage {
    pub fn row(&self) -> Row<'_, impl Iterator<Item = Header<'_>>> {
        fn either<'a>(text: &'a Option<String>, encoded: &'a Option<Base64>) -> Option<&'a [u8]> {
            text.as_ref().map(String::as_bytes).or(encoded.as_ref().map(|it| &it.0[..]))
        }
        let Self { queue, offset, timestamp, expires, .. } = *self;
        let (key, value) =
            (either(&self.key, &self.key_base64), either(&self.value, &self.value_base64));
        let headers = self.headers.iter().map(|(name, value)| Header {
            name: name.bytes(),
            value: value.as_ref().map(HeaderPart::bytes),
        });
        Row { queue, offset, timestamp, key, value, tag: self.tag.as_deref(), headers, expires }
    }
}

/// The name or value of a header.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum HeaderPart {
    Text(String),
    Binary {
        #[schema(value_type = String, format = Byte)]
        base64: Base64,
    },
}

impl HeaderPart {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Binary { base64 } => &base64.0,
        }
    }
}

pub struct Base64(Vec<u8>);

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        BASE64_STANDARD
            .decode(String::deserialize(from)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}
