//! From one JSON object to a message.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::fields::{
    Fields, NO_TIMESTAMP, Result, check_depth, even_null, expiry, headers, millis, parse,
    plain_or_base64, string,
};
use super::keyed::Keyed;
use super::remark::{Remark, Remarks};
use super::{Entry, Format, NOT_UTF8, Options, Sink, excerpt, kcat};

pub struct Reader<'a> {
    options: &'a Options,
    remarks: Remarks,
    /// `None` until the first object shows which it is.
    shape: Option<Shape<'a>>,
}

enum Shape<'a> {
    /// What `consume` prints.
    Message,
    Kcat,
    Rpk,
    /// Any object, stored whole under the value of a field.
    Keyed(Keyed<'a>),
}

impl<'a> Reader<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, remarks: Remarks::default(), shape: None }
    }

    /// Hands on the message in `object`, which starts on `line`.
    pub fn read(&mut self, line: u64, object: &[u8], sink: &mut impl Sink) -> Result<()> {
        let is_keyless_tombstone = self.options.key_field.is_some() && object == b"null";
        if !object.trim_ascii_start().starts_with(b"{") && !is_keyless_tombstone {
            return Err(format!("expected a JSON object, found {}", excerpt(object)));
        }
        let shape = match &mut self.shape {
            Some(shape) => shape,
            none => none.insert(Shape::of(object, self.options)?),
        };
        let text = str::from_utf8(object);
        text.iter().try_for_each(|text| check_depth(text))?;
        let entry = match (shape, text) {
            (Shape::Message, Ok(text)) => message(text)?,
            (Shape::Rpk, Ok(text)) => rpk_message(text, self.options)?,
            (Shape::Kcat, Ok(text)) => kcat::entry(text)?,
            (Shape::Kcat, Err(_)) => kcat::binary_entry(object)?,
            (Shape::Keyed(keyed), Ok(text)) => {
                let Some(entry) = keyed.entry(text)? else { return Ok(()) };
                if entry.key.as_deref() == Some(&[]) {
                    self.remarks.make(Remark::EmptyKey, line, sink);
                }
                entry
            }
            (_, Err(_)) => return Err(NOT_UTF8.to_owned()),
        };
        sink.entry(line, entry);
        Ok(())
    }
}

impl<'a> Shape<'a> {
    fn of(first: &[u8], options: &'a Options) -> Result<Self> {
        let text = String::from_utf8_lossy(first);
        let fields: Fields<'_> = parse(&text).unwrap_or_default();
        let has_all = |names: &[&str]| names.iter().all(|name| fields.has(name));
        let shape = match options.format {
            Some(Format::Kcat) => Self::Kcat,
            Some(Format::Rpk) => Self::Rpk,
            None if has_all(&["payload", "partition"]) && !fields.has("value") => Self::Kcat,
            None if has_all(&["topic", "partition", "offset", "timestamp"]) => Self::Rpk,
            _ => Self::Message,
        };
        match (&options.key_field, shape) {
            (None, shape) => Ok(shape),
            (Some(path), Self::Message) => Ok(Self::Keyed(Keyed::new(path))),
            (Some(_), _) => Err("this looks like the output of kcat -J or rpk, whose tombstones \
                                 would delete nothing under --key-field; leave that out, or pass \
                                 --format json to store the objects whole"
                .to_owned()),
        }
    }
}

#[derive(Deserialize)]
struct MessageFields<'a> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    key_base64: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "even_null")]
    value: Option<&'a RawValue>,
    value_base64: Option<&'a RawValue>,
    tag: Option<&'a RawValue>,
    headers: Option<&'a RawValue>,
    timestamp: Option<&'a RawValue>,
    expires: Option<&'a RawValue>,
    /// What `rpk --meta-only` prints in place of the value.
    value_size: Option<&'a RawValue>,
}

impl<'a> MessageFields<'a> {
    fn has_value(&self) -> bool {
        self.value.is_some() || self.value_base64.is_some()
    }

    fn entry(&self) -> Result<Entry<'a>> {
        Ok(Entry {
            key: plain_or_base64("key", self.key, self.key_base64)?,
            value: plain_or_base64("value", self.value, self.value_base64)?,
            tag: self.tag.map(|tag| string("tag", tag)).transpose()?,
            headers: self.headers.map(|raw| headers(raw.get())).transpose()?.unwrap_or_default(),
            timestamp: self.timestamp.map(|raw| millis("timestamp", raw.get())).transpose()?,
            expires: self.expires.map(|raw| expiry(raw.get())).transpose()?,
        })
    }
}

fn message(text: &str) -> Result<Entry<'_>> {
    let fields: MessageFields<'_> = parse(text)?;
    if !fields.has_value() {
        return Err("no \"value\" field; write \"value\":null to delete a key, or pass \
                    --key-field NAME to store whole objects, as in --key-field after.id for \
                    Debezium's events"
            .to_owned());
    }
    fields.entry()
}

/// rpk leaves out the value of a tombstone. Its older releases leave out an empty value too, so
/// only the user can say that such a message is a delete.
fn rpk_message<'t>(text: &'t str, options: &Options) -> Result<Entry<'t>> {
    let fields: MessageFields<'_> = parse(text)?;
    let refusal = if !fields.has_value() && fields.value_size.is_some() {
        "rpk left out the values; dump the topic without --meta-only"
    } else if !fields.has_value() && options.format.is_none() {
        "no \"value\" field, which is how rpk prints a tombstone, and its older releases an empty \
         value too; pass --format rpk to delete such keys"
    } else if has_replaced_bytes(text) {
        "rpk has put \\ufffd in place of bytes that are not UTF-8; dump the topic with kcat -J, or \
         pass --format json to store the text as it is"
    } else {
        let entry = fields.entry()?;
        let timestamp = entry.timestamp.filter(|&millis| millis != NO_TIMESTAMP);
        return Ok(Entry { timestamp, ..entry });
    };
    Err(refusal.to_owned())
}

/// Go's JSON writer spells the replacement character as an escape only where it made one up.
fn has_replaced_bytes(json: &str) -> bool {
    json.split(r"\\").any(|piece| piece.contains(r"\ufffd"))
}
