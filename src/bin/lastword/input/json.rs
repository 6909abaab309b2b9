//! Cuts JSON input into objects: one a line, or the items of a document.

use super::object::Reader;
use super::source::Source;
use super::{BadLine, Sink, excerpt};

const MAX_DEPTH: usize = 128;

pub fn read_lines(
    source: &mut Source,
    mut objects: Reader<'_>,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    while let Some((line, text)) = source.next_line()? {
        // Files that were joined end to end keep their byte-order marks.
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii_end();
        if !text.is_empty() {
            let read = check_depth(text).and_then(|()| objects.read(line, text, sink));
            read.map_err(|cause| BadLine::new(line, cause))?;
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
        match first {
            b'[' => read_array(source, &mut objects, sink)?,
            _ => read_object(source, &mut objects, sink)?,
        }
    }
    Ok(())
}

fn read_array(
    source: &mut Source,
    objects: &mut Reader<'_>,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    source.consume(1);
    for item in 1u64.. {
        match skip_space(source)? {
            Some(b']') => break,
            None => return Err(source.bad("the input ends before the array's closing \"]\"")),
            Some(_) => read_object(source, objects, sink).map_err(|bad| {
                BadLine::new(bad.line, format!("item {item} of the array: {}", bad.cause))
            })?,
        }
        match skip_space(source)? {
            Some(b',') => source.consume(1),
            Some(b']') | None => {}
            Some(_) => return Err(expected(&format!("\",\" or \"]\" after item {item}"), source)),
        }
    }
    source.consume(1);
    Ok(())
}

fn read_object(
    source: &mut Source,
    objects: &mut Reader<'_>,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    if source.peek(0)? != Some(b'{') {
        return Err(expected("a JSON object", source));
    }
    let mut nesting = Nesting::default();
    let mut length = 0;
    while length == 0 || nesting.depth > 0 {
        let byte = source.peek(length)?;
        let byte = byte.ok_or_else(|| source.bad("the input ends inside this object"))?;
        nesting.step(byte).map_err(|cause| source.bad(cause))?;
        length += 1;
    }
    let object = &source.ahead()[..length];
    objects.read(source.line(), object, sink).map_err(|cause| source.bad(cause))?;
    source.consume(length);
    Ok(())
}

fn expected(what: &str, source: &Source) -> BadLine {
    let line = source.ahead().split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    source.bad(format!("expected {what}, found {}", excerpt(line)))
}

/// Consumes white space, and returns the byte after it.
fn skip_space(source: &mut Source) -> Result<Option<u8>, BadLine> {
    let length = source.find(0, |byte| !byte.is_ascii_whitespace())?;
    source.consume(length);
    source.peek(0)
}

fn check_depth(text: &[u8]) -> Result<(), String> {
    // Nearly every line has too few brackets to be worth walking through.
    if memchr::memchr2_iter(b'{', b'[', text).nth(MAX_DEPTH).is_none() {
        return Ok(());
    }
    let mut nesting = Nesting::default();
    text.iter().try_for_each(|&byte| nesting.step(byte))
}

/// Follows brackets through JSON text, passing over those in strings.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    #[inline]
    fn step(&mut self, byte: u8) -> Result<(), String> {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            b'\\' => self.escaped = self.in_string,
            _ if self.in_string => {}
            b'{' | b'[' if self.depth == MAX_DEPTH => {
                return Err(format!("the JSON is nested more than {MAX_DEPTH} levels deep"));
            }
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        Ok(())
    }
}
