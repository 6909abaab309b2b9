//! Messages from the files and pipes that people have.
//!
//! `decode` turns the bytes into UTF-8, `source` buffers them and counts lines, `detect` picks a
//! format, and that format's reader hands each message on as soon as its last byte has come.
//! What is read depends on the bytes alone, never on when they arrive.

mod cells;
mod decode;
mod delimited;
mod detect;
mod exported;
pub mod feed;
mod fields;
mod header;
mod json;
mod kcat;
mod keyed;
mod nulls;
mod object;
mod options;
mod remark;
mod rows;
mod source;
#[cfg(test)]
mod tests;
mod title;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Read;
use std::path::Path;

pub use options::Options;
use options::{Format, Framing};
use source::Source;

/// Where the bytes come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// More input is always at hand, and its end is where its writer meant it to be.
    File,
    /// The next message may be hours away, and the writer may die in the middle of one.
    Stream,
}

/// A header's name and value.
pub type Header = (Vec<u8>, Option<Vec<u8>>);

/// One message as the input gave it.
#[derive(Debug, Default)]
pub(crate) struct Entry<'a> {
    pub key: Option<Cow<'a, [u8]>>,
    /// `None` is a tombstone.
    pub value: Option<Cow<'a, [u8]>>,
    pub tag: Option<Cow<'a, str>>,
    pub headers: Vec<Header>,
    pub timestamp: Option<i64>,
    pub expires: Option<i64>,
}

/// Where the messages go.
pub(crate) trait Sink {
    /// Takes the message that starts on `line`.
    fn entry(&mut self, line: u64, entry: Entry<'_>);

    /// Hears of a choice that was made about the input, which its owner may want to know.
    fn note(&mut self, text: String);
}

/// Why the input could not be read further.
#[derive(Debug)]
pub struct BadLine {
    pub line: u64,
    pub cause: String,
}

impl BadLine {
    pub fn new(line: u64, cause: impl Display) -> Self {
        Self { line, cause: cause.to_string() }
    }

    /// A stream's last row, of a format in which only its line end shows that a row is whole.
    fn without_end(line: u64) -> Self {
        Self::new(
            line,
            "this row has no line end, so its writer may have died in the middle of it, and it \
             was not stored; if it is whole, end it with a newline or read it from a file",
        )
    }
}

/// Reads to the end of `bytes` or to the first bad line. No line may pass `line_limit` bytes.
pub fn read(
    bytes: impl Read + 'static,
    origin: Origin,
    name: Option<&Path>,
    options: &Options,
    line_limit: usize,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    let text = decode::text(Box::new(bytes), options.encoding);
    let mut source = Source::new(text.map_err(|error| BadLine::new(1, error))?, origin, line_limit);
    let format = match options.format {
        Some(format) => format,
        None => detect::format(&mut source, name)?,
    };
    let framing = options.framing(format);
    options.check_for(framing).map_err(|cause| source.bad(cause))?;
    let objects = object::Reader::new(options);
    let guessed_json = options.format.is_none() && matches!(format, Format::Jsonl | Format::Json);
    let doubtful = guessed_json && detect::may_be_a_title(&mut source)?;
    let read = match framing {
        Framing::JsonLines => json::read_lines(&mut source, objects, sink),
        Framing::JsonDocument => json::read_document(&mut source, objects, sink),
        Framing::Table if format == Format::Tsv => rows::read(&mut source, b'\t', options, sink),
        Framing::Table => rows::read(&mut source, b',', options, sink),
        Framing::Delimited => delimited::read(&mut source, options, sink),
    };
    read.map_err(|bad| match bad.line {
        1 if doubtful => BadLine::new(1, bad.cause + "; if it is a title, pass --format csv"),
        _ => bad,
    })
}

const NOT_UTF8: &str = "the text is not UTF-8; name its encoding with --encoding, \
                        such as --encoding windows-1252";

const DUMP_FORMATS: &str = "For the output of Kafka's console consumer pass --format kafka, and \
                            for that of kcat -K, --format kcat with its --delimiter";

/// The start of some text, quoted, to show in a message.
fn excerpt(text: &[u8]) -> String {
    const SHOWN: usize = 40;
    let start = String::from_utf8_lossy(&text[..text.len().min(4 * SHOWN + 1)]);
    match start.char_indices().nth(SHOWN) {
        Some((cut, _)) => format!("{:?}...", &start[..cut]),
        None => format!("{start:?}"),
    }
}

/// Whether two names of a column or field differ at most in case and in the spaces around them.
fn same_name(a: &str, b: &str) -> bool {
    a.trim().to_lowercase() == b.trim().to_lowercase()
}

/// The places of `wanted` among `names`: those spelled exactly so, or else those spelled nearly so.
fn places<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Vec<usize> {
    let matching = |matches: fn(&str, &str) -> bool| {
        let found = names.clone().enumerate().filter(|(_, name)| matches(name, wanted));
        found.map(|(place, _)| place).collect::<Vec<_>>()
    };
    let exact = matching(|a, b| a == b);
    if exact.is_empty() { matching(same_name) } else { exact }
}
