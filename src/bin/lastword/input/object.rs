//! From one JSON object to a message.

use std::borrow::Cow;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::remark::{Remark, Remarks};
use super::{Entry, Format, Header, NOT_UTF8, Options, Sink, excerpt, places};

type Result<T, E = String> = std::result::Result<T, E>;

pub struct Reader<'a> {
    options: &'a Options,
    remarks: Remarks,
    /// `None` until the first object shows which it is.
    shape: Option<Shape<'a>>,
}

#[derive(Clone, Copy)]
enum Shape<'a> {
    /// What `consume` prints.
    Message,
    Kcat,
    /// Any object, stored whole under the value of this field.
    KeyedBy(&'a str),
}

impl<'a> Reader<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, remarks: Remarks::default(), shape: None }
    }

    /// Hands on the message in `object`, which starts on `line`.
    pub fn read(&mut self, line: u64, object: &[u8], sink: &mut impl Sink) -> Result<()> {
        if !object.trim_ascii_start().starts_with(b"{") {
            return Err(format!("expected a JSON object, found {}", excerpt(object)));
        }
        let shape = match self.shape {
            Some(shape) => shape,
            None => self.choose_shape(line, object, sink)?,
        };
        self.shape = Some(shape);
        let entry = match (shape, str::from_utf8(object)) {
            (Shape::Message, Ok(text)) => message(text),
            (Shape::KeyedBy(field), Ok(text)) => keyed(text, field),
            (Shape::Kcat, Ok(text)) => kcat(text),
            (Shape::Kcat, Err(_)) => binary_kcat(object),
            (_, Err(_)) => Err(NOT_UTF8.to_owned()),
        }?;
        if matches!(shape, Shape::KeyedBy(_)) && entry.key.as_deref() == Some(&[]) {
            self.remarks.make(Remark::EmptyKey, line, sink);
        }
        sink.entry(line, entry);
        Ok(())
    }

    fn choose_shape(&mut self, line: u64, first: &[u8], sink: &mut impl Sink) -> Result<Shape<'a>> {
        let text = String::from_utf8_lossy(first);
        let fields = parse(&text).map(|Fields(fields)| fields).unwrap_or_default();
        let has = |wanted| fields.iter().any(|(name, _)| name == wanted);
        let is_kcat = match self.options.format {
            Some(format) => format == Format::Kcat,
            None => has("payload") && has("partition") && !has("value"),
        };
        match (&self.options.key_field, is_kcat) {
            (None, true) => Ok(Shape::Kcat),
            (None, false) => Ok(Shape::Message),
            (Some(_), true) => Err("this looks like the output of kcat -J, whose null payloads \
                                    would delete nothing under --key-field; leave that out, or \
                                    pass --format json to store the objects whole"
                .to_owned()),
            (Some(field), false) => {
                if has("queue") && has("offset") && (has("value") || has("value_base64")) {
                    self.remarks.make(Remark::MessagesStoredWhole, line, sink);
                }
                Ok(Shape::KeyedBy(field))
            }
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
}

/// Keeps a field that is `null` apart from one that is missing: only the first is a delete.
fn even_null<'a, D: Deserializer<'a>>(field: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(field).map(Some)
}

fn message(text: &str) -> Result<Entry<'_>> {
    let fields: MessageFields<'_> = parse(text)?;
    if fields.value.is_none() && fields.value_base64.is_none() {
        return Err("no \"value\" field; write \"value\":null to delete a key, or pass \
                    --key-field NAME to store whole objects"
            .to_owned());
    }
    Ok(Entry {
        key: plain_or_base64("key", fields.key, fields.key_base64)?,
        value: plain_or_base64("value", fields.value, fields.value_base64)?,
        tag: fields.tag.map(|tag| string("tag", tag)).transpose()?,
        headers: fields.headers.map(|raw| headers(raw.get())).transpose()?.unwrap_or_default(),
        timestamp: fields.timestamp.map(|raw| millis("timestamp", raw.get())).transpose()?,
        expires: fields.expires.map(|raw| millis("expires", raw.get())).transpose()?,
    })
}

fn keyed<'t>(text: &'t str, wanted: &str) -> Result<Entry<'t>> {
    let Fields(fields) = parse(text)?;
    let names = fields.iter().map(|(name, _)| name.as_str());
    let key = match places(names.clone(), wanted)[..] {
        [place] => bytes(wanted, fields[place].1)?,
        [] => {
            let names = names.take(20).map(|name| excerpt(name.as_bytes())).collect::<Vec<_>>();
            let names = names.join(", ");
            return Err(format!("no field {wanted:?} for --key-field; the fields are: {names}"));
        }
        _ => return Err(format!("more than one field is named {wanted:?}")),
    };
    let key = key.ok_or_else(|| format!("the key field {wanted:?} is null"))?;
    let value = Cow::Borrowed(text.trim_ascii().as_bytes());
    Ok(Entry { key: Some(key), value: Some(value), ..Entry::default() })
}

#[derive(Deserialize)]
struct KcatFields<'a> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "even_null")]
    payload: Option<&'a RawValue>,
    headers: Option<&'a RawValue>,
    ts: Option<&'a RawValue>,
    key_error: Option<&'a RawValue>,
    payload_error: Option<&'a RawValue>,
}

fn kcat(text: &str) -> Result<Entry<'_>> {
    let fields: KcatFields<'_> = parse(text)?;
    // What kcat cannot decode it prints as null, which must not pass for a delete.
    if let Some(error) = fields.key_error.or(fields.payload_error) {
        return Err(format!("kcat could not decode this message: {error}"));
    }
    let payload = fields.payload.ok_or("no \"payload\" field, which kcat -J always writes")?;
    let timestamp = fields.ts.map(|raw| millis("ts", raw.get())).transpose()?;
    Ok(Entry {
        key: plain_or_base64("key", fields.key, None)?,
        value: bytes("payload", payload)?,
        headers: fields.headers.map(kcat_headers).transpose()?.unwrap_or_default(),
        // Kafka's mark for a message with no timestamp.
        timestamp: timestamp.filter(|&millis| millis != -1),
        ..Entry::default()
    })
}

/// kcat copies bytes that are not UTF-8 into its strings as they are. Reading each byte as the
/// character of that number carries them through the JSON parser.
fn binary_kcat(object: &[u8]) -> Result<Entry<'static>> {
    let narrow = |wide: &[u8]| -> Result<Vec<u8>> {
        let bytes = String::from_utf8_lossy(wide).chars().map(u8::try_from).collect();
        Result::map_err(bytes, |_| NOT_UTF8.to_owned())
    };
    let text: String = object.iter().copied().map(char::from).collect();
    let wide = kcat(&text)?;
    let headers = wide.headers.iter();
    Ok(Entry {
        key: wide.key.as_deref().map(narrow).transpose()?.map(Cow::Owned),
        value: wide.value.as_deref().map(narrow).transpose()?.map(Cow::Owned),
        headers: headers
            .map(|(name, value)| Ok((narrow(name)?, value.as_deref().map(narrow).transpose()?)))
            .collect::<Result<_>>()?,
        timestamp: wide.timestamp,
        ..Entry::default()
    })
}

/// kcat writes names and values in turn in one array, or an object of each name's values.
fn kcat_headers(raw: &RawValue) -> Result<Vec<Header>> {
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

pub fn headers(json: &str) -> Result<Vec<Header>> {
    let pairs: Vec<(&RawValue, &RawValue)> =
        parse(json).map_err(|_| "\"headers\" must be an array of [name, value] pairs")?;
    pairs.into_iter().map(|(name, value)| header(name, value)).collect()
}

fn header(name: &RawValue, value: &RawValue) -> Result<Header> {
    Ok((header_part(name)?.ok_or("a header's name cannot be null")?, header_part(value)?))
}

fn header_part(raw: &RawValue) -> Result<Option<Vec<u8>>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Binary {
        base64: String,
    }
    match raw.get().starts_with('{').then(|| parse(raw.get())) {
        Some(Ok(Binary { base64: text })) => base64("headers", &text).map(Some),
        _ => Ok(bytes("headers", raw)?.map(Cow::into_owned)),
    }
}

fn plain_or_base64<'a>(
    field: &str,
    plain: Option<&'a RawValue>,
    encoded: Option<&RawValue>,
) -> Result<Option<Cow<'a, [u8]>>> {
    match (plain, encoded) {
        (None, None) => Ok(None),
        (Some(plain), None) => bytes(field, plain),
        (None, Some(encoded)) => {
            let field = format!("{field}_base64");
            Ok(Some(base64(&field, &string(&field, encoded)?)?.into()))
        }
        (Some(_), Some(_)) => Err(format!("both \"{field}\" and \"{field}_base64\" are given")),
    }
}

pub fn base64(field: &str, text: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD.decode(text).map_err(|error| format!("bad base64 in {field:?}: {error}"))
}

/// A string's text, nothing for `null`, and any other JSON exactly as it was written.
fn bytes<'a>(field: &str, raw: &'a RawValue) -> Result<Option<Cow<'a, [u8]>>> {
    Ok(match raw.get() {
        "null" => None,
        json if !json.starts_with('"') => Some(json.as_bytes().into()),
        _ => Some(match string(field, raw)? {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        }),
    })
}

fn string<'a>(field: &str, raw: &'a RawValue) -> Result<Cow<'a, str>> {
    let json = raw.get();
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(text) if !text.contains('\\') => Ok(text.into()),
        Some(_) => parse::<String>(json)
            .map(Cow::Owned)
            .map_err(|_| format!("{field:?} has an escape for half of a surrogate pair")),
        None => Err(format!("{field:?} must be a string, not {}", excerpt(json.as_bytes()))),
    }
}

pub fn millis(field: &str, text: &str) -> Result<i64> {
    text.parse().map_err(|_| {
        let found = excerpt(text.trim_matches('"').as_bytes());
        format!("{field:?} must be a whole number of milliseconds since 1970, not the text {found}")
    })
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        // The parser counts lines from the start of the object, which would mislead.
        let (text, column) = (error.to_string(), error.column());
        let cause = text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause);
        match error.line() {
            _ if error.is_eof() => "invalid JSON: the line ends inside the object".to_owned(),
            1 => format!("invalid JSON: {cause} at column {column}"),
            line => format!("invalid JSON: {cause}, {} lines further down", line.saturating_sub(1)),
        }
    })
}

/// An object's fields in their order, repeated names included.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(object: D) -> Result<Self, D::Error> {
        object.deserialize_map(Fields(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
