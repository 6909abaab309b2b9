//! The writes in the body of an HTTP request: the command line's JSON, with conditions.
//!
//! Unlike in a file, an unknown field is an error, since it may be a condition that is misspelled.

use std::borrow::Cow;

use lastword::{Condition, ErrorKind};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Deserializer;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::fields::{self, nullable};
use crate::model::{ETag, HeaderPart, Problem, Ttl, Write};

/// The most messages and headers in one request, together.
pub const MAX_ELEMENTS: usize = 1 << 17;
/// About what each takes, from parsing to its acknowledgement.
const ELEMENT_BYTES: usize = 640;

/// A message to append.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = NewMessage)]
pub struct WriteFields<'a> {
    /// In a transaction, the topic.
    #[schema(examples("prices"))]
    topic: Option<String>,
    /// In a transaction under manual routing, the queue. A batch ignores it.
    queue: Option<u32>,
    /// It is ignored, so that what was read can be appended as it is.
    #[serde(rename = "offset")]
    _offset: Option<u64>,
    /// A string. Other JSON is stored as its text.
    #[serde(borrow)]
    #[schema(value_type = Option<String>)]
    key: Option<&'a RawValue>,
    #[schema(value_type = Option<String>, format = Byte)]
    key_base64: Option<&'a RawValue>,
    /// A string, or null for a tombstone. Other JSON is stored as its text.
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<Value>)]
    value: Option<&'a RawValue>,
    #[schema(value_type = Option<String>, format = Byte)]
    value_base64: Option<&'a RawValue>,
    tag: Option<String>,
    /// Pairs of a name and a value.
    #[schema(value_type = Option<Vec<Vec<Option<HeaderPart>>>>)]
    headers: Option<&'a RawValue>,
    /// Milliseconds since 1970. The default is the time of the append.
    timestamp: Option<i64>,
    /// The end of its time to live, in milliseconds since 1970.
    #[schema(value_type = Option<i64>)]
    expires: Option<&'a RawValue>,
    /// Its time to live, such as `30s`.
    ttl: Option<Ttl>,
    /// In a transaction: only if the key's latest message has this ETag.
    #[serde(default, deserialize_with = "condition")]
    #[schema(nullable = false)]
    if_match: Option<ETag>,
    /// Only if the key's latest message has this offset.
    #[serde(default, deserialize_with = "condition")]
    #[schema(nullable = false)]
    if_offset: Option<u64>,
    /// Only if the key has no value.
    #[serde(default)]
    if_absent: bool,
    /// Only if the timestamp is above that of the key's latest message.
    #[serde(default)]
    if_newer: bool,
}

/// A null is most likely a value that the client failed to get, so it must not mean "no condition".
fn condition<'a, D: serde::Deserializer<'a>, T: Deserialize<'a>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    let null = || {
        serde::de::Error::custom("a condition cannot be null; leave it out, or use \"if_absent\"")
    };
    Option::deserialize(field)?.ok_or_else(null).map(Some)
}

/// Writes and conditions that take effect all together or not at all.
#[derive(ToSchema)]
#[schema(as = Transaction)]
#[allow(dead_code, reason = "it describes what `transaction` reads one element at a time")]
pub struct TransactionSchema<'a> {
    #[schema(required = false)]
    writes: Vec<WriteFields<'a>>,
    /// Conditions on keys that it does not write. Each has a topic, a key and a condition.
    #[schema(required = false)]
    checks: Vec<WriteFields<'a>>,
}

/// A write or a check of a transaction.
pub struct Operation<'a> {
    pub topic: String,
    pub queue: Option<u32>,
    pub if_match: Option<ETag>,
    pub write: Write<'a>,
}

pub struct Operations<'a> {
    pub writes: Vec<Operation<'a>>,
    pub checks: Vec<Operation<'a>>,
}

/// The most memory that reading and storing the writes of `body` can take, beyond the body.
pub fn footprint(body: &[u8]) -> usize {
    let elements = memchr::memchr2_iter(b'{', b'[', body).count().min(MAX_ELEMENTS);
    3 * body.len() + elements * ELEMENT_BYTES
}

/// A body is UTF-8, or UTF-16 after a byte-order mark, as a file for `produce` is.
pub fn text(body: &[u8]) -> Result<Cow<'_, str>, Problem> {
    match encoding_rs::UTF_8.decode(body) {
        (text, _, false) => Ok(text),
        _ => Err(Problem::invalid(
            "the body is not UTF-8; put other bytes in key_base64 and value_base64",
        )),
    }
}

/// Reads a batch: objects one after another, or an array of them.
pub fn batch(text: &str) -> Result<Vec<Write<'_>>, Problem> {
    let mut elements = ElementCount::default();
    let objects = if text.trim_start().starts_with('[') {
        elements.array(text)?
    } else {
        let objects = Deserializer::from_str(text).into_iter().take(MAX_ELEMENTS + 1);
        let objects = objects.collect::<Result<Vec<&RawValue>, _>>().map_err(invalid_json)?;
        elements.add(objects.len()).map(|()| objects)?
    };
    read_each(text, objects, 0, &mut elements, "message", |fields| match fields {
        WriteFields { topic: Some(_), .. } => Err("\"topic\" is for a transaction".into()),
        WriteFields { if_match: Some(_), .. } => {
            Err("\"if_match\" is for a transaction; use \"if_offset\"".into())
        }
        _ => fields.require_value().and_then(|()| fields.into_write()),
    })
}

pub fn transaction(text: &str) -> Result<Operations<'_>, Problem> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Lists<'a> {
        #[serde(borrow)]
        writes: Option<&'a RawValue>,
        checks: Option<&'a RawValue>,
    }
    if !text.trim_start().starts_with('{') {
        return Err(Problem::invalid("the body must be an object with \"writes\" and \"checks\""));
    }
    let Lists { writes, checks } = serde_json::from_str(text).map_err(invalid_json)?;
    let mut elements = ElementCount::default();
    let [writes, checks] =
        [writes, checks].map(|list| elements.array(list.map_or("[]", RawValue::get)));
    let writes = read_each(text, writes?, 0, &mut elements, "write", |fields| {
        fields.require_value().and_then(|()| fields.into_operation())
    })?;
    let checks = read_each(text, checks?, writes.len(), &mut elements, "check", |fields| {
        let is_conditional =
            fields.if_match.is_some() || fields.if_offset.is_some() || fields.if_absent;
        match fields.require_value() {
            Ok(()) => Err("a check has no value; put it among the writes".into()),
            Err(_) if is_conditional => fields.into_operation(),
            Err(_) => Err("a check needs \"if_match\", \"if_offset\" or \"if_absent\"".into()),
        }
    })?;
    Ok(Operations { writes, checks })
}

/// The `objects` are parts of `text`. They are counted from 0, as in the library's errors, and
/// `before` others have the lower indexes.
fn read_each<'a, T>(
    text: &str,
    objects: Vec<&'a RawValue>,
    before: usize,
    elements: &mut ElementCount,
    noun: &str,
    convert: impl Fn(WriteFields<'a>) -> fields::Result<T>,
) -> Result<Vec<T>, Problem> {
    let read = |(number, object): (usize, &'a RawValue)| {
        let invalid = |cause: String| {
            let start = object.get().as_ptr().addr() - text.as_ptr().addr();
            let line = text[..start].matches('\n').count() + 1;
            let text = format_args!("{noun} {number}, on line {line}: {cause}");
            Problem { index: Some(before + number), ..Problem::invalid(text) }
        };
        if !object.get().starts_with('{') {
            return Err(invalid("expected a JSON object".into()));
        }
        fields::check_depth(object.get()).map_err(invalid)?;
        let parsed = serde_json::from_str::<WriteFields<'a>>(object.get());
        let parsed = parsed.map_err(|error| invalid(with_field(object, &error)))?;
        elements.add(parsed.headers.and_then(|it| length(it.get()).ok()).unwrap_or(0))?;
        convert(parsed).map_err(invalid)
    };
    objects.into_iter().enumerate().map(read).collect()
}

/// Parses `object` again to name the field, which would slow down the objects that are right.
fn with_field(object: &RawValue, error: &serde_json::Error) -> String {
    let mut parser = Deserializer::from_str(object.get());
    let failed = serde_path_to_error::deserialize::<_, WriteFields<'_>>(&mut parser).err();
    match failed.filter(|it| it.path().iter().len() > 0) {
        Some(failed) => format!("{}: {}", failed.path(), fields::cause(error)),
        None => fields::cause(error),
    }
}

impl<'a> WriteFields<'a> {
    fn require_value(&self) -> fields::Result<()> {
        let missing = "no \"value\" field; write \"value\":null to delete a key";
        self.value.or(self.value_base64).map(drop).ok_or_else(|| missing.into())
    }

    fn into_operation(mut self) -> fields::Result<Operation<'a>> {
        let topic = self.topic.take().ok_or("no \"topic\" field")?;
        Ok(Operation {
            topic,
            queue: self.queue,
            if_match: self.if_match,
            write: self.into_write()?,
        })
    }

    fn into_write(self) -> fields::Result<Write<'a>> {
        let (absent, newer) = (
            self.if_absent.then_some(Condition::Absent),
            self.if_newer.then_some(Condition::Newer),
        );
        let conditions = [self.if_offset.map(Condition::Offset), absent, newer];
        if conditions.iter().flatten().count() + self.if_match.iter().len() > 1 {
            return Err("it can have only one condition".into());
        }
        if self.ttl.is_some() && self.expires.is_some() {
            return Err("both \"ttl\" and \"expires\" are given".into());
        }
        Ok(Write {
            key: fields::plain_or_base64("key", self.key, self.key_base64)?,
            value: fields::plain_or_base64("value", self.value, self.value_base64)?,
            tag: self.tag.map(Cow::Owned),
            headers: self.headers.map_or(Ok(Vec::new()), |raw| fields::headers(raw.get()))?.into(),
            timestamp: self.timestamp,
            expires: self.expires.map(|raw| fields::expiry(raw.get())).transpose()?,
            ttl: self.ttl.map(|ttl| ttl.0),
            condition: conditions.into_iter().flatten().next(),
        })
    }
}

/// Refuses a request with too many elements, before memory is spent on them.
#[derive(Default)]
struct ElementCount(usize);

impl ElementCount {
    fn add(&mut self, count: usize) -> Result<(), Problem> {
        self.0 += count;
        let text =
            format_args!("a request can hold at most {MAX_ELEMENTS} messages and headers together");
        if self.0 > MAX_ELEMENTS { Err(Problem::new(ErrorKind::TooLarge, text)) } else { Ok(()) }
    }

    fn array<'a>(&mut self, json: &'a str) -> Result<Vec<&'a RawValue>, Problem> {
        self.add(length(json).map_err(invalid_json)?)?;
        serde_json::from_str(json).map_err(invalid_json)
    }
}

/// The length of an array, which takes no memory to find.
fn length(json: &str) -> serde_json::Result<usize> {
    serde_json::from_str::<Vec<IgnoredAny>>(json).map(|all| all.len())
}

fn invalid_json(error: serde_json::Error) -> Problem {
    Problem::invalid(format_args!("invalid JSON: {error}"))
}
