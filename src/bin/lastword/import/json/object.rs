//! Turns one JSON object into a message.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::fields::{
    Result, check_depth, expiry, headers, millis, nullable, parse, plain_or_base64, string,
};
use super::kcat;
use super::keyed::KeyField;
use crate::import::{
    EMPTY_KEY, ImportOptions, InputFormat, NO_TIMESTAMP, NOT_UTF8, ParsedMessage, Sink, excerpt,
};

pub struct ObjectParser<'a> {
    options: &'a ImportOptions,
    /// Detected from the first object.
    schema: Option<Schema<'a>>,
}

enum Schema<'a> {
    /// What `consume` prints.
    Message,
    Kcat,
    Rpk,
    /// Any object, stored whole under the value of a field.
    Keyed(KeyField<'a>),
}

impl<'a> ObjectParser<'a> {
    pub fn new(options: &'a ImportOptions) -> Self {
        Self { options, schema: None }
    }

    /// Pushes the message in `object`, which starts on `line`.
    pub fn read(&mut self, line: u64, object: &[u8], sink: &mut impl Sink) -> Result<()> {
        let is_keyless_tombstone = self.options.key_field.is_some() && object == b"null";
        if !object.trim_ascii_start().starts_with(b"{") && !is_keyless_tombstone {
            return Err(format!("expected a JSON object, found {}", excerpt(object)));
        }
        let schema = match &mut self.schema {
            Some(schema) => schema,
            none => none.insert(Schema::detect(object, self.options)?),
        };
        let text = || {
            let text = str::from_utf8(object).map_err(|_| NOT_UTF8)?;
            check_depth(text).map(|()| text)
        };
        let message = match schema {
            Schema::Message => message(text()?)?,
            Schema::Rpk => rpk_message(text()?, self.options)?,
            Schema::Kcat => kcat::message(object)?,
            Schema::Keyed(key_field) => {
                let Some(message) = key_field.message(text()?)? else { return Ok(()) };
                if message.key.as_deref() == Some(&[]) {
                    sink.warn(line, EMPTY_KEY);
                }
                message
            }
        };
        sink.push(line, message);
        Ok(())
    }
}

impl<'a> Schema<'a> {
    fn detect(first: &[u8], options: &'a ImportOptions) -> Result<Self> {
        let fields: HashMap<String, IgnoredAny> = serde_json::from_slice(first).unwrap_or_default();
        let has_all = |names: &[&str]| names.iter().all(|&name| fields.contains_key(name));
        let schema = match options.format {
            Some(InputFormat::Kcat) => Self::Kcat,
            Some(InputFormat::Rpk) => Self::Rpk,
            None if has_all(&["payload", "partition"]) && !has_all(&["value"]) => Self::Kcat,
            None if has_all(&["topic", "partition", "offset", "timestamp"]) => Self::Rpk,
            _ => Self::Message,
        };
        match (&options.key_field, schema) {
            (None, schema) => Ok(schema),
            (Some(path), Self::Message) => Ok(Self::Keyed(KeyField::new(path))),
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
    #[serde(default, deserialize_with = "nullable")]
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

    fn message(&self) -> Result<ParsedMessage<'a>> {
        Ok(ParsedMessage {
            key: plain_or_base64("key", self.key, self.key_base64)?,
            value: plain_or_base64("value", self.value, self.value_base64)?,
            tag: self.tag.map(|tag| string("tag", tag)).transpose()?,
            headers: self.headers.map(|raw| headers(raw.get())).transpose()?.unwrap_or_default(),
            timestamp: self.timestamp.map(|raw| millis("timestamp", raw.get())).transpose()?,
            expires: self.expires.map(|raw| expiry(raw.get())).transpose()?,
        })
    }
}

fn message(text: &str) -> Result<ParsedMessage<'_>> {
    let fields: MessageFields<'_> = parse(text)?;
    if !fields.has_value() {
        return Err("no \"value\" field; write \"value\":null to delete a key, or pass \
                    --key-field NAME to store whole objects, as in --key-field after.id for \
                    Debezium's events"
            .to_owned());
    }
    fields.message()
}

/// rpk leaves out the value of a tombstone. Its older releases leave out an empty value too, so
/// only the user can say that such a message is a delete.
fn rpk_message<'t>(text: &'t str, options: &ImportOptions) -> Result<ParsedMessage<'t>> {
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
        let message = fields.message()?;
        let timestamp = message.timestamp.filter(|&millis| millis != NO_TIMESTAMP);
        return Ok(ParsedMessage { timestamp, ..message });
    };
    Err(refusal.to_owned())
}

/// rpk is written in Go, whose JSON writer escapes U+FFFD only where it replaced invalid bytes.
fn has_replaced_bytes(json: &str) -> bool {
    json.split(r"\\").any(|piece| piece.contains(r"\ufffd"))
}
