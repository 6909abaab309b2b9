//! Cuts JSON input into objects: one a line, or the items of a document.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read};

use serde::de::{self, DeserializeSeed, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::object::Reader;
use super::source::Source;
use super::{BadLine, DUMP_FORMATS, Sink, excerpt, fields};

/// Files that were joined end to end keep their byte-order marks.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub fn read_lines(
    source: &mut Source,
    mut objects: Reader<'_>,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    while let Some((line, text)) = source.next_line()? {
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii_end();
        if !text.is_empty() {
            objects.read(line, text, sink).map_err(|cause| match fields::leading_json(text) {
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
    mut objects: Reader<'_>,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    while let Some(first) = skip_space(source)? {
        // Only an array, an object or a null can be right, and what is there may explain itself.
        if !b"[{n".contains(&first) {
            let end = source.look_ahead(|ahead| ahead.find(0, |byte| b"\r\n".contains(&byte)))?;
            let found = excerpt(&source.ahead()[..end]);
            return Err(source.bad(format!("expected a JSON object, found {found}")));
        }
        let window = Window(RefCell::new(Taken { source, length: 0, state: State::Open }));
        let mut parser = serde_json::Deserializer::from_reader(&window);
        let mut items =
            Items { window: &window, objects: &mut objects, sink, place: Place::Outside };
        let read = match first {
            b'[' => parser.deserialize_seq(&mut items),
            _ => items.deserialize(&mut parser),
        };
        read.map_err(|error| items.explain(&error))?;
        window.0.borrow_mut().consume_all_but(0);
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

/// Shows the source to the parser without consuming it, so that an item's own bytes and line are
/// at hand once the parser has found its end. They need not be UTF-8, as those of kcat are not.
struct Window<'a>(RefCell<Taken<'a>>);

struct Taken<'a> {
    source: &'a mut Source,
    /// How many of the source's bytes the parser has had.
    length: usize,
    state: State,
}

/// After an error the parser still looks for the array's end, which must not wait for a pipe.
enum State {
    Open,
    SyntaxError,
    Failed(BadLine),
}

impl Taken<'_> {
    fn consume_all_but(&mut self, kept: usize) {
        let count = self.length.saturating_sub(kept);
        self.source.consume(count);
        self.length -= count;
    }
}

impl Read for &Window<'_> {
    #[inline]
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let taken = &mut *self.0.borrow_mut();
        let (Some(out), State::Open) = (out.first_mut(), &taken.state) else { return Ok(0) };
        match taken.source.peek(taken.length) {
            Ok(None) => Ok(0),
            Ok(Some(byte)) => {
                *out = byte;
                taken.length += 1;
                Ok(1)
            }
            Err(bad) => {
                taken.state = State::Failed(bad);
                Err(io::ErrorKind::Other.into())
            }
        }
    }
}

/// Hands each value that the parser passes over to the reader of objects.
struct Items<'a, 's, 'o, S> {
    window: &'a Window<'s>,
    objects: &'a mut Reader<'o>,
    sink: &'a mut S,
    place: Place,
}

/// Where the parser is, with items counted from 1.
#[derive(Clone, Copy)]
enum Place {
    Outside,
    InItem(u64),
    AfterItem(u64),
}

impl<S> Items<'_, '_, '_, S> {
    fn explain(&self, error: &serde_json::Error) -> BadLine {
        let taken = &mut *self.window.0.borrow_mut();
        let start = taken.source.line();
        taken.consume_all_but(usize::from(!error.is_eof()));
        let (end, cause) = (taken.source.line(), fields::cause(error));
        let bad = match (&taken.state, self.place) {
            (State::Failed(bad), _) => BadLine::new(bad.line, &bad.cause),
            (_, Place::AfterItem(_)) if error.is_eof() => {
                BadLine::new(end, "the input ends before the array's closing \"]\"")
            }
            (_, Place::AfterItem(item)) => {
                BadLine::new(end, format!("invalid JSON after item {item} of the array: {cause}"))
            }
            _ if error.is_eof() => BadLine::new(start, "the input ends inside this object"),
            _ => BadLine::new(start, format!("invalid JSON: {cause} on line {end}")),
        };
        match self.place {
            Place::InItem(item) => {
                BadLine::new(bad.line, format!("item {item} of the array: {}", bad.cause))
            }
            _ => bad,
        }
    }
}

impl<'de, S: Sink> DeserializeSeed<'de> for &mut Items<'_, '_, '_, S> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        if let Place::AfterItem(item) = self.place {
            self.place = Place::InItem(item + 1);
        }
        // The parser has had the item's first byte, by which it knew that the array goes on.
        self.window.0.borrow_mut().consume_all_but(1);
        IgnoredAny::deserialize(value)?;
        let taken = &mut *self.window.0.borrow_mut();
        let (line, text) = (taken.source.line(), &taken.source.ahead()[..taken.length]);
        if let Err(cause) = self.objects.read(line, text, self.sink) {
            taken.state = State::Failed(BadLine::new(line, cause));
            return Err(de::Error::custom("not a message"));
        }
        taken.consume_all_but(0);
        if let Place::InItem(item) = self.place {
            self.place = Place::AfterItem(item);
        }
        Ok(())
    }
}

impl<'de, S: Sink> Visitor<'de> for &mut Items<'_, '_, '_, S> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        self.place = Place::AfterItem(0);
        let window = self.window;
        let stop = |_: &A::Error| {
            if let state @ State::Open = &mut window.0.borrow_mut().state {
                *state = State::SyntaxError;
            }
        };
        while array.next_element_seed(&mut *self).inspect_err(stop)?.is_some() {}
        Ok(())
    }
}
