//! Parses JSON Lines and JSON documents.
//!
//! This file finds where each object starts and ends. `object` turns one into a message, through
//! `kcat` for that tool's output and `keyed` under `--key-field`. `fields` converts single fields.
//! `request` reads the writes in the body of an HTTP request.

pub mod fields;
mod kcat;
mod keyed;
mod object;
pub mod request;

use std::io::{self, Read};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Deserializer;

use super::source::{BYTE_ORDER_MARK, Source};
use super::{BadLine, DUMP_FORMATS, ImportOptions, Result, Sink, excerpt};
use object::ObjectParser;

pub fn read_lines(source: &mut Source, options: &ImportOptions, sink: &mut impl Sink) -> Result {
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
pub fn read_document(source: &mut Source, options: &ImportOptions, sink: &mut impl Sink) -> Result {
    let mut objects = ObjectParser::new(options);
    let mut read_value = |source: &mut Source| {
        let length = value_length(source)?;
        let read = objects.read(source.line(), &source.ahead()[..length], sink);
        read.map_err(|cause| source.error(cause)).map(|()| source.consume(length))
    };
    while let Some(first) = skip_space(source)? {
        match first {
            b'[' => read_array(source, &mut read_value)?,
            b'{' | b'n' => read_value(source)?,
            _ if first.is_ascii_whitespace() => source.consume(1),
            _ if source.starts_with(BYTE_ORDER_MARK)? => source.consume(BYTE_ORDER_MARK.len()),
            _ => {
                let end = source.look_ahead(|it| it.find(0, |byte| b"\r\n".contains(&byte)))?;
                let found = excerpt(&source.ahead()[..end]);
                return Err(source.error(format!("expected a JSON object, found {found}")));
            }
        }
    }
    Ok(())
}

/// Steps over the brackets and commas of an array. `serde_json` streams top-level values only, and
/// each item must be passed on as it arrives, with its line and its exact bytes.
fn read_array(source: &mut Source, mut read_item: impl FnMut(&mut Source) -> Result) -> Result {
    source.consume(1);
    for items in 0_u64.. {
        let has_comma = items > 0 && skip_space(source)? == Some(b',');
        source.consume(has_comma.into());
        let invalid = |cause| format!("invalid JSON after item {items} of the array: {cause}");
        match skip_space(source)? {
            None => return Err(source.error("the input ends before the array's closing \"]\"")),
            Some(b']') if has_comma => return Err(source.error(invalid("trailing comma"))),
            Some(b']') => break,
            _ if items > 0 && !has_comma => {
                return Err(source.error(invalid("expected `,` or `]`")));
            }
            _ => read_item(source).map_err(|BadLine { line, cause }| {
                BadLine::new(line, format!("item {} of the array: {cause}", items + 1))
            })?,
        }
    }
    source.consume(1);
    Ok(())
}

/// Consumes JSON's white space, and returns the byte after it.
fn skip_space(source: &mut Source) -> Result<Option<u8>> {
    let length = source.find(0, |byte| !b" \t\r\n".contains(&byte))?;
    source.consume(length);
    source.peek(0)
}

/// The length of the next value. Its strings need not be UTF-8, as those of kcat are not.
fn value_length(source: &mut Source) -> Result<usize> {
    let mut peeker = Peeker { source, length: 0 };
    let parsed = IgnoredAny::deserialize(&mut Deserializer::from_reader(&mut peeker));
    let (length, start) = (peeker.length, source.line());
    let Err(error) = parsed else { return Ok(length) };
    if error.is_io() {
        // The source fails the same way each time it is asked.
        source.peek(length)?;
    } else if error.is_eof() {
        return Err(source.error("the input ends inside this object"));
    }
    source.consume(length.saturating_sub(1));
    let (cause, end) = (fields::cause(&error), source.line());
    Err(BadLine::new(start, format!("invalid JSON: {cause} on line {end}")))
}

/// Reads the source without consuming it.
struct Peeker<'a> {
    source: &'a mut Source,
    length: usize,
}

impl Read for Peeker<'_> {
    #[inline]
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let byte = self.source.peek(self.length).map_err(|_| io::ErrorKind::Other)?;
        let (Some(byte), Some(out)) = (byte, out.first_mut()) else { return Ok(0) };
        (*out, self.length) = (byte, self.length + 1);
        Ok(1)
    }
}

/// The length of the object, array or string at the start of `text`, if there is one.
pub fn leading_json(text: &[u8]) -> Option<usize> {
    text.first().filter(|first| b"{[\"".contains(first))?;
    let mut values = Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset())
}

/// Whether `text` is an object or array that breaks off.
pub fn is_unfinished(text: &[u8]) -> bool {
    matches!(text.first(), Some(b'{' | b'['))
        && serde_json::from_slice::<IgnoredAny>(text).is_err_and(|error| error.is_eof())
}
