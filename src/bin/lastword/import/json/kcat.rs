//! Turns one line of `kcat -J` into a message.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::fields::{self, Fields, Result, bytes, header, header_part, millis, nullable, parse};
use crate::import::{NO_TIMESTAMP, NOT_UTF8, OwnedHeader, ParsedMessage};

#[derive(Deserialize)]
struct KcatFields<'a> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "nullable")]
    payload: Option<&'a RawValue>,
    headers: Option<&'a RawValue>,
    ts: Option<&'a RawValue>,
    key_error: Option<&'a RawValue>,
    payload_error: Option<&'a RawValue>,
}

pub fn message(object: &[u8]) -> Result<ParsedMessage<'_>> {
    str::from_utf8(object).map_or_else(|_| binary_message(object), text_message)
}

fn text_message(text: &str) -> Result<ParsedMessage<'_>> {
    fields::check_depth(text)?;
    let fields: KcatFields<'_> = parse(text)?;
    // kcat prints a value that it cannot decode as null, which must not be taken for a delete.
    if let Some(error) = fields.key_error.or(fields.payload_error) {
        return Err(format!("kcat could not decode this message: {error}"));
    }
    let payload = fields.payload.ok_or("no \"payload\" field, which kcat -J always writes")?;
    let timestamp = fields.ts.map(|raw| millis("ts", raw.get())).transpose()?;
    Ok(ParsedMessage {
        key: fields.key.map_or(Ok(None), |key| bytes("key", key))?,
        value: bytes("payload", payload)?,
        headers: fields.headers.map(self::headers).transpose()?.unwrap_or_default(),
        timestamp: timestamp.filter(|&millis| millis != NO_TIMESTAMP),
        ..ParsedMessage::default()
    })
}

/// kcat copies binary keys and values into its JSON strings as they are. Widening each byte to a
/// character carries them through the JSON parser, and narrowing restores them exactly.
fn binary_message(object: &[u8]) -> Result<ParsedMessage<'static>> {
    let narrow = |wide: &[u8]| -> Result<Vec<u8>> {
        let bytes = String::from_utf8_lossy(wide).chars().map(u8::try_from).collect();
        Result::map_err(bytes, |_| NOT_UTF8.to_owned())
    };
    let text: String = object.iter().copied().map(char::from).collect();
    let wide = text_message(&text)?;
    let part = |wide: Option<&[u8]>| wide.map(narrow).transpose();
    let header = |(name, value): &OwnedHeader| Ok((narrow(name)?, part(value.as_deref())?));
    Ok(ParsedMessage {
        key: part(wide.key.as_deref())?.map(Cow::Owned),
        value: part(wide.value.as_deref())?.map(Cow::Owned),
        headers: wide.headers.iter().map(header).collect::<Result<_>>()?,
        timestamp: wide.timestamp,
        ..ParsedMessage::default()
    })
}

/// kcat writes names and values in turn in one array, or an object of each name's values.
fn headers(raw: &RawValue) -> Result<Vec<OwnedHeader>> {
    if let Ok(items) = parse::<Vec<&RawValue>>(raw.get()) {
        let (pairs, []) = items.as_chunks() else {
            return Err("\"headers\" has a name without a value".to_owned());
        };
        return pairs.iter().map(|&[name, value]| header(name, value)).collect();
    }
    let Fields(fields) = parse(raw.get()).map_err(|_| "\"headers\" must be an array")?;
    let mut headers = Vec::new();
    for (name, values) in fields {
        for value in parse(values.get()).unwrap_or_else(|_| vec![values]) {
            headers.push((name.clone().into_bytes(), header_part(value)?));
        }
    }
    Ok(headers)
}
