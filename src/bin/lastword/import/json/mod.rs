//! Parses JSON Lines and JSON documents.
//!
//! This file finds where each object starts and ends. `object` turns one into a message, through
//! `kcat` for that tool's output and `keyed` under `--key-field`. `fields` converts single fields.

pub mod fields;
mod kcat;
mod keyed;
mod object;

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read};

use serde::de::{self, DeserializeSeed, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::source::{BYTE_ORDER_MARK, Source};
use super::{BadLine, DUMP_FORMATS, ImportOptions, Sink, excerpt};
use object::ObjectParser;

pub fn read_lines(
    source: &mut Source,
    options: &ImportOptions,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    let mut objects = ObjectParser::new(options);
    while let Some((line, text)) = source.next_line()? {
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii_end();
        if !text.is_empty() {
            objects.read(line, text, sink).map_err(|cause| match leading_json(text) {
                Some(end) if end < text.len() => {
                    BadLine::new(line, format!("{cause}. {DUMP_FORMATS}"))
                }
                _ => BadLine::new(line, cause),
            })?;
        }
    }
    Ok(())
}

/// Reads arrays of objects and bare objects, however they are spread over lines.
pub fn read_document(
    source: &mut Source,
    options: &ImportOptions,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    let mut objects = ObjectParser::new(options);
    while let Some(first) = skip_space(source)? {
        // Only an array, an object or a null is valid here. Quoting the line shows what it is
        // instead.
        if !b"[{n".contains(&first) {
            let end = source.look_ahead(|ahead| ahead.find(0, |byte| b"\r\n".contains(&byte)))?;
            let found = excerpt(&source.ahead()[..end]);
            return Err(source.error(format!("expected a JSON object, found {found}")));
        }
        let cursor = SourceCursor { source, parsed: 0, stopped: false, failure: None };
        let cursor = &SharedCursor(RefCell::new(cursor));
        let on_value = |line, text: &[u8]| objects.read(line, text, sink);
        let mut visitor = ValueVisitor { cursor, on_value, position: ArrayPosition::Outside };
        let mut parser = serde_json::Deserializer::from_reader(cursor);
        let read = match first {
            b'[' => parser.deserialize_seq(&mut visitor),
            _ => visitor.deserialize(&mut parser),
        };
        read.map_err(|error| visitor.explain(&error))?;
        cursor.0.borrow_mut().consume_all_but(0);
    }
    Ok(())
}

/// Consumes white space, and returns the byte after it.
fn skip_space(source: &mut Source) -> Result<Option<u8>, BadLine> {
    loop {
        let length = source.find(0, |byte| !byte.is_ascii_whitespace())?;
        source.consume(length);
        if !source.starts_with(BYTE_ORDER_MARK)? {
            return source.peek(0);
        }
        source.consume(BYTE_ORDER_MARK.len());
    }
}

/// The length of the object, array or string at the start of `text`, if there is one.
pub fn leading_json(text: &[u8]) -> Option<usize> {
    text.first().filter(|first| b"{[\"".contains(first))?;
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset())
}

/// Whether `text` is an object or array that breaks off.
pub fn is_unfinished(text: &[u8]) -> bool {
    matches!(text.first(), Some(b'{' | b'['))
        && serde_json::from_slice::<IgnoredAny>(text).is_err_and(|error| error.is_eof())
}

/// The source as `serde_json` reads it. Nothing is consumed until a value has ended, so that its
/// bytes and its line are still at hand. They need not be UTF-8, as those of kcat are not.
struct SharedCursor<'a>(RefCell<SourceCursor<'a>>);

struct SourceCursor<'a> {
    source: &'a mut Source,
    /// How many unconsumed bytes `serde_json` has read.
    parsed: usize,
    /// After an error `serde_json` still looks for the end of the array. Reads then return nothing,
    /// so that it does not wait on a pipe.
    stopped: bool,
    /// An error of the source or of an object, which `serde_json`'s errors cannot carry.
    failure: Option<BadLine>,
}

impl SourceCursor<'_> {
    fn consume_all_but(&mut self, kept: usize) {
        let count = self.parsed.saturating_sub(kept);
        self.source.consume(count);
        self.parsed -= count;
    }
}

impl Read for &SharedCursor<'_> {
    #[inline]
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let cursor = &mut *self.0.borrow_mut();
        let (Some(out), false) = (out.first_mut(), cursor.stopped) else { return Ok(0) };
        match cursor.source.peek(cursor.parsed) {
            Ok(None) => Ok(0),
            Ok(Some(byte)) => {
                (*out, cursor.parsed) = (byte, cursor.parsed + 1);
                Ok(1)
            }
            Err(bad) => {
                cursor.failure = Some(bad);
                Err(io::ErrorKind::Other.into())
            }
        }
    }
}

/// Passes the bytes of each value that `serde_json` has skipped over to `on_value`, with its line.
struct ValueVisitor<'a, 's, F> {
    cursor: &'a SharedCursor<'s>,
    on_value: F,
    position: ArrayPosition,
}

/// Items are counted from 1.
#[derive(Clone, Copy)]
enum ArrayPosition {
    Outside,
    InItem(u64),
    AfterItem(u64),
}

impl<F> ValueVisitor<'_, '_, F> {
    fn explain(&self, error: &serde_json::Error) -> BadLine {
        let cursor = &mut *self.cursor.0.borrow_mut();
        let start = cursor.source.line();
        cursor.consume_all_but(usize::from(!error.is_eof()));
        let (end, cause) = (cursor.source.line(), fields::cause(error));
        let mut bad = cursor.failure.take().unwrap_or_else(|| match self.position {
            ArrayPosition::AfterItem(_) if error.is_eof() => {
                BadLine::new(end, "the input ends before the array's closing \"]\"")
            }
            ArrayPosition::AfterItem(item) => {
                BadLine::new(end, format!("invalid JSON after item {item} of the array: {cause}"))
            }
            _ if error.is_eof() => BadLine::new(start, "the input ends inside this object"),
            _ => BadLine::new(start, format!("invalid JSON: {cause} on line {end}")),
        });
        if let ArrayPosition::InItem(item) = self.position {
            bad.cause = format!("item {item} of the array: {}", bad.cause);
        }
        bad
    }
}

impl<'de, F: FnMut(u64, &[u8]) -> fields::Result<()>> DeserializeSeed<'de>
    for &mut ValueVisitor<'_, '_, F>
{
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        if let ArrayPosition::AfterItem(item) = self.position {
            self.position = ArrayPosition::InItem(item + 1);
        }
        // `serde_json` has read the item's first byte already, to see that the array goes on.
        self.cursor.0.borrow_mut().consume_all_but(1);
        IgnoredAny::deserialize(value)?;
        let cursor = &mut *self.cursor.0.borrow_mut();
        let line = cursor.source.line();
        if let Err(cause) = (self.on_value)(line, &cursor.source.ahead()[..cursor.parsed]) {
            cursor.failure = Some(BadLine::new(line, cause));
            return Err(de::Error::custom("not a message"));
        }
        cursor.consume_all_but(0);
        if let ArrayPosition::InItem(item) = self.position {
            self.position = ArrayPosition::AfterItem(item);
        }
        Ok(())
    }
}

impl<'de, F: FnMut(u64, &[u8]) -> fields::Result<()>> Visitor<'de>
    for &mut ValueVisitor<'_, '_, F>
{
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        self.position = ArrayPosition::AfterItem(0);
        let cursor = self.cursor;
        let stop = |_: &A::Error| cursor.0.borrow_mut().stopped = true;
        while array.next_element_seed(&mut *self).inspect_err(stop)?.is_some() {}
        Ok(())
    }
}
