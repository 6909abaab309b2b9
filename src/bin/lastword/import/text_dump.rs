//! Lines of keys and values, as Kafka's console consumer and `kcat -K` print them.
//!
//! Neither tool quotes or escapes anything. The console consumer puts these before the value, each
//! only if it was asked to: timestamp, partition, offset, delivery count, epoch, headers and key.

use std::borrow::Cow;

use super::json::{is_unfinished, leading_json};
use super::nulls::Nulls;
use super::source::Source;
use super::{
    BadLine, ImportOptions, InputFormat, NO_TIMESTAMP, OwnedHeader, ParsedMessage, Result, Sink,
    excerpt,
};

/// The ways in which each field before the headers may start. The first is the timestamp.
const LABELS: [&[&str]; 5] = [
    &["CreateTime:", "LogAppendTime:", "NO_TIMESTAMP"],
    &["Partition:"],
    &["Offset:"],
    &["Delivery:"],
    &["Epoch:"],
];

const NO_HEADERS: &[u8] = b"NO_HEADERS";

/// What `kcat` prints for a key or value that is null or empty, without and with `-Z`.
const KCAT_NULLS: &[&str] = &["", "NULL"];

const BAD_COLUMNS: &str = "in this format --columns is headers,key,value, less any of the first \
                           two; the fields before those are found by their labels";

pub fn read(source: &mut Source, options: &ImportOptions, sink: &mut impl Sink) -> Result {
    let mut layout = None;
    let is_pipe = source.is_pipe();
    while let Some((line, text)) = source.next_line()? {
        let bad = |cause| BadLine::new(line, cause);
        let text = match text.strip_suffix(b"\n") {
            Some(text) => text.strip_suffix(b"\r").unwrap_or(text),
            None if is_pipe => return Err(BadLine::missing_line_end(line)),
            None => text,
        };
        if text.iter().all(|&byte| byte == b' ') || is_summary(text) {
            continue;
        }
        let layout = match &mut layout {
            Some(layout) => layout,
            none => none.insert(LineLayout::new(text, options).map_err(bad)?),
        };
        sink.push(line, layout.message(text).map_err(bad)?);
    }
    Ok(())
}

/// Whether this is the console consumer's line on exit, which a terminal or `2>&1` mixes in.
fn is_summary(line: &[u8]) -> bool {
    let count = line.strip_prefix(b"Processed a total of ");
    let count = count.and_then(|rest| rest.strip_suffix(b" messages"));
    count.is_some_and(|count| count.iter().all(u8::is_ascii_digit))
}

/// Which fields each line has.
struct LineLayout<'a> {
    delimiter: &'a str,
    nulls: Nulls<'a>,
    is_kcat: bool,
    /// The indexes in [`LABELS`] of the fields that the first line has.
    labelled: Vec<usize>,
    has_headers: bool,
    has_key: bool,
    /// Whether `--columns` named the fields, so that the rest of a line is surely its value.
    is_declared: bool,
}

impl<'a> LineLayout<'a> {
    fn new(mut first: &[u8], options: &'a ImportOptions) -> Result<Self, String> {
        let is_kcat = options.format == Some(InputFormat::Kcat);
        let delimiter = options.delimiter.as_deref().unwrap_or("\t");
        let mut labelled = Vec::new();
        for (index, labels) in LABELS.iter().enumerate().filter(|_| !is_kcat) {
            if let Some((_, rest)) = split_labelled(first, labels, delimiter) {
                labelled.push(index);
                first = rest;
            }
        }
        let columns: Vec<_> = options.columns.iter().map(|name| name.trim()).collect();
        let (has_headers, has_key) = match columns[..] {
            [] => (split(first, delimiter).is_some_and(|(field, _)| field == NO_HEADERS), true),
            ["headers", "key", "value"] => (true, true),
            ["headers", "value"] => (true, false),
            ["key", "value"] => (false, true),
            ["value"] => (false, false),
            _ => return Err(BAD_COLUMNS.to_owned()),
        };
        if has_headers && matches!(delimiter, "," | ":") {
            return Err(format!(
                "headers cannot be told apart from the key where {delimiter:?} stands between \
                 them; dump the topic with another key.separator"
            ));
        }
        let (null, ambiguous) = if is_kcat { (None, KCAT_NULLS) } else { (Some("null"), &[][..]) };
        let (nulls, is_declared) = (Nulls::new(options, null, ambiguous), !columns.is_empty());
        Ok(Self { delimiter, nulls, is_kcat, labelled, has_headers, has_key, is_declared })
    }

    fn message<'t>(&self, line: &'t [u8]) -> Result<ParsedMessage<'t>, String> {
        let (mut message, mut rest) = (ParsedMessage::default(), line);
        let missing = |field| self.missing_field(field, line);
        for &index in &self.labelled {
            let labelled = split_labelled(rest, LABELS[index], self.delimiter);
            let (number, after) = labelled.ok_or_else(|| missing(LABELS[index][0]))?;
            if index == 0 {
                message.timestamp = number.filter(|&millis| millis != NO_TIMESTAMP);
            }
            rest = after;
        }
        if self.has_headers {
            let (field, after) = split(rest, self.delimiter).ok_or_else(|| missing("headers"))?;
            (message.headers, rest) = (self.headers(field)?, after);
        }
        if self.has_key {
            let key = split(rest, self.delimiter).filter(|(key, _)| *key != NO_HEADERS);
            let (key, after) = key.ok_or_else(|| missing("key"))?;
            (message.key, rest) = (self.key(key), after);
        }
        self.check_value(rest)?;
        message.value = (!self.nulls.is_tombstone(rest)?).then_some(rest.into());
        Ok(message)
    }

    fn key<'t>(&self, text: &'t [u8]) -> Option<Cow<'t, [u8]>> {
        let is_kcat_null = self.is_kcat && KCAT_NULLS.iter().any(|null| null.as_bytes() == text);
        (!is_kcat_null && !self.nulls.is_null(text)).then_some(text.into())
    }

    /// Parses comma-separated `name:value` pairs. A value may hold commas too, as JSON does.
    fn headers(&self, field: &[u8]) -> Result<Vec<OwnedHeader>, String> {
        let mut headers: Vec<(&[u8], Vec<u8>)> = Vec::new();
        for piece in field.split(|&byte| byte == b',').filter(|_| field != NO_HEADERS) {
            let colon = memchr::memchr(b':', piece).filter(|&at| !piece[..at].contains(&b'"'));
            match (colon, headers.last_mut()) {
                (Some(at), _) => headers.push((&piece[..at], piece[at + 1..].to_vec())),
                (None, Some((_, value))) => value.extend(b",".iter().chain(piece)),
                (None, None) => {
                    let found = excerpt(field);
                    return Err(format!("expected headers, found {found}; check --columns"));
                }
            }
        }
        let header = |(name, value): (&[u8], Vec<u8>)| {
            (name.to_vec(), Some(value).filter(|value| !self.nulls.is_null(value)))
        };
        Ok(headers.into_iter().map(header).collect())
    }

    /// Refuses a value that may be misread. A further delimiter outside JSON may mean another
    /// field, or a key that holds one. Unfinished JSON probably continues on the next line.
    fn check_value(&self, value: &[u8]) -> Result<(), String> {
        if self.is_declared {
            return Ok(());
        }
        let headers = if self.has_headers { "headers," } else { "" };
        if is_unfinished(value) {
            return Err(format!(
                "the value {} is JSON that breaks off, as at a line end inside it; dump the topic \
                 with kcat -J, or pass --columns {headers}key,value if the value is whole",
                excerpt(value)
            ));
        }
        if split(value, self.delimiter).is_none() {
            return Ok(());
        }
        let other = match self.is_kcat || self.has_headers {
            true => "if keys hold it, dump the topic with another delimiter",
            false => "--columns headers,key,value if the dump has print.headers=true",
        };
        Err(format!(
            "{:?} comes again after the key; pass --columns {headers}key,value if it is part of \
             the value, or {other}",
            self.delimiter
        ))
    }

    fn missing_field(&self, field: &str, line: &[u8]) -> String {
        format!(
            "{} has no {} and {:?} before its value; check --delimiter and that keys were \
             printed, or pass --columns value if there are none. If the value above has a line \
             end, it was stored cut short: dump the topic with kcat -J",
            excerpt(line),
            field.trim_end_matches(':'),
            self.delimiter
        )
    }
}

/// The first field and what follows its delimiter. A field of JSON is taken whole.
fn split<'t>(text: &'t [u8], delimiter: &str) -> Option<(&'t [u8], &'t [u8])> {
    let is_field =
        |&end: &usize| end == text.len() || text[end..].starts_with(delimiter.as_bytes());
    let end = match leading_json(text).filter(is_field) {
        Some(end) => end,
        None => memchr::memmem::find(text, delimiter.as_bytes())?,
    };
    Some((&text[..end], text.get(end + delimiter.len()..)?))
}

/// The number in a first field such as `Offset:7`, if it has one, and what follows its delimiter.
fn split_labelled<'t>(
    text: &'t [u8],
    labels: &[&str],
    delimiter: &str,
) -> Option<(Option<i64>, &'t [u8])> {
    let after_label = labels.iter().find_map(|label| text.strip_prefix(label.as_bytes()))?;
    let (number, rest) = split(after_label, delimiter)?;
    match str::from_utf8(number).ok()? {
        "" | "NOT_PRESENT" => Some((None, rest)),
        number => Some((Some(number.parse().ok()?), rest)),
    }
}
