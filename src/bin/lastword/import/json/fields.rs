//! Converts the fields of a JSON object to the parts of a message.

use std::borrow::Cow;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::import::{OwnedHeader, SECONDS, excerpt, find_name};

pub type Result<T, E = String> = std::result::Result<T, E>;

const MAX_DEPTH: usize = 128;

/// Keeps a field that is `null` apart from one that is missing: only the first is a delete.
pub fn nullable<'a, D: Deserializer<'a>>(field: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(field).map(Some)
}

pub fn is_null(raw: &RawValue) -> bool {
    raw.get() == "null"
}

/// Parses an array of headers. Each is a pair, as `consume` prints it, or an object, as rpk does.
pub fn headers(json: &str) -> Result<Vec<OwnedHeader>> {
    /// A derived reader takes a struct's fields by name from an object, or in order from an array.
    #[derive(Deserialize)]
    struct Pair<'a> {
        #[serde(borrow)]
        key: &'a RawValue,
        value: &'a RawValue,
    }
    let pairs: Vec<Pair<'_>> =
        parse(json).map_err(|_| "\"headers\" must be an array of [name, value] pairs")?;
    pairs.into_iter().map(|pair| header(pair.key, pair.value)).collect()
}

pub fn header(name: &RawValue, value: &RawValue) -> Result<OwnedHeader> {
    Ok((header_part(name)?.ok_or("a header's name cannot be null")?, header_part(value)?))
}

pub fn header_part(raw: &RawValue) -> Result<Option<Vec<u8>>> {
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

pub fn plain_or_base64<'a>(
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
pub fn bytes<'a>(field: &str, raw: &'a RawValue) -> Result<Option<Cow<'a, [u8]>>> {
    Ok(match raw.get() {
        "null" => None,
        json if !json.starts_with('"') => Some(json.as_bytes().into()),
        _ => Some(match string(field, raw)? {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        }),
    })
}

pub fn string<'a>(field: &str, raw: &'a RawValue) -> Result<Cow<'a, str>> {
    let json = raw.get();
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(text) if !text.contains('\\') => Ok(text.into()),
        Some(_) => parse::<String>(json)
            .map(Cow::Owned)
            .map_err(|_| format!("{field:?} has an escape for half of a surrogate pair")),
        None => Err(format!("{field:?} must be a string, not {}", excerpt(json))),
    }
}

pub fn millis(field: &str, text: &str) -> Result<i64> {
    text.parse().map_err(|_| {
        let found = excerpt(text.trim_matches('"'));
        format!("{field:?} must be a whole number of milliseconds since 1970, not the text {found}")
    })
}

/// Refuses an expiry in seconds, which would delete the key at once.
pub fn expiry(text: &str) -> Result<i64> {
    Some(millis("expires", text)?).filter(|millis| !SECONDS.contains(millis)).ok_or_else(|| {
        format!("\"expires\" is {text}, a time in early 1970; times are milliseconds, not seconds")
    })
}

pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        let (cause, column) = (cause(&error), error.column());
        match error.line() {
            _ if error.is_eof() => "invalid JSON: the line ends inside the object".to_owned(),
            1 => format!("invalid JSON: {cause} at column {column}"),
            line => format!("invalid JSON: {cause}, {} lines further down", line.saturating_sub(1)),
        }
    })
}

/// The error's text without its line and column, which count from the start of a fragment.
pub fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause).to_owned()
}

pub fn check_depth(json: &str) -> Result<()> {
    if is_deeper(json.trim_ascii_start(), MAX_DEPTH) {
        return Err(format!("the JSON is nested more than {MAX_DEPTH} levels deep"));
    }
    Ok(())
}

fn is_deeper(json: &str, levels: usize) -> bool {
    // Nearly every value has too few brackets to be worth parsing.
    if memchr::memchr2_iter(b'{', b'[', json.as_bytes()).nth(levels).is_none() {
        return false;
    }
    let inner = match json.as_bytes()[0] {
        b'[' => parse::<Vec<&RawValue>>(json),
        b'{' => parse(json).map(|Fields(fields)| fields.into_iter().map(|it| it.1).collect()),
        _ => return false,
    };
    levels == 0 || inner.is_ok_and(|inner| inner.iter().any(|it| is_deeper(it.get(), levels - 1)))
}

/// An object's fields in their order, repeated names included.
pub struct Fields<'a>(pub Vec<(String, &'a RawValue)>);

impl<'a> Fields<'a> {
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    pub fn get(&self, wanted: &str) -> Option<&'a RawValue> {
        self.0.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value)
    }

    /// The field that a user means by this name, whose case may differ.
    pub fn find(&self, wanted: &str) -> Result<Option<&'a RawValue>> {
        let named_twice = |name: &str| format!("more than one field is named {name:?}");
        Ok(find_name(self.names(), wanted, named_twice)?.map(|index| self.0[index].1))
    }
}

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
