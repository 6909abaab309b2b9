//! Reads messages from files and pipes.
//!
//! `decode` turns the bytes into UTF-8, `source` buffers them and counts lines, and `detect` picks
//! the format. Its parser (`csv`, `json` or `text_dump`) pushes each message to a [`Sink`] as soon
//! as its last byte has arrived, and `batcher` is the sink that feeds the appending thread.
//! The result depends on the bytes alone, never on when they arrive.

pub mod batcher;
mod csv;
mod decode;
mod detect;
mod json;
mod nulls;
mod options;
mod source;
#[cfg(test)]
mod tests;
mod text_dump;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use crate::model::OwnedHeader;
pub use json::request;
pub use options::ImportOptions;
use options::{Framing, InputFormat};
use source::Source;

pub type Result<T = (), E = BadLine> = std::result::Result<T, E>;

/// Kafka's value for a message with no timestamp.
const NO_TIMESTAMP: i64 = -1;

/// The years 2001 to 2096 in seconds. As milliseconds they are a few weeks of 1970, so a time in
/// this range was probably given in the wrong unit.
const SECONDS: Range<i64> = 1_000_000_000..4_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InputKind {
    /// A read never waits long, and the input ends where its writer meant it to.
    File,
    /// The next message may be hours away, and the writer may die in the middle of one.
    Pipe,
}

#[derive(Debug, Default)]
struct ParsedMessage<'a> {
    key: Option<Cow<'a, [u8]>>,
    /// `None` is a tombstone.
    value: Option<Cow<'a, [u8]>>,
    tag: Option<Cow<'a, str>>,
    headers: Vec<OwnedHeader>,
    timestamp: Option<i64>,
    expires: Option<i64>,
}

/// Receives what a parser finds.
trait Sink {
    /// Takes the message that starts on `line`.
    fn push(&mut self, line: u64, message: ParsedMessage<'_>);

    /// Reports a decision about the whole input, such as which line is its header.
    fn note(&mut self, text: &str);

    /// Reports a line that was accepted, but may not be what its writer meant. The `warning`
    /// completes a sentence that starts with "line N".
    fn warn(&mut self, line: u64, warning: &'static str);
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

    /// The error for a pipe that ends inside a row, in a format where only the line end shows that
    /// a row is complete.
    fn missing_line_end(line: u64) -> Self {
        Self::new(
            line,
            "this row has no line end, so its writer may have died in the middle of it, and it \
             was not stored; if it is whole, end it with a newline or read it from a file",
        )
    }
}

/// Parses `bytes` to their end or to the first bad line. A line may have `line_limit` bytes.
fn read(
    bytes: impl Read + 'static,
    kind: InputKind,
    name: Option<&Path>,
    options: &ImportOptions,
    line_limit: usize,
    sink: &mut impl Sink,
) -> Result {
    let text = decode::to_utf8(Box::new(bytes), options.encoding);
    let mut source = Source::new(text.map_err(|error| BadLine::new(1, error))?, kind, line_limit);
    let format = options.format.map_or_else(|| detect::format(&mut source, name), Ok)?;
    let framing = options.framing(format);
    options.check_for(framing).map_err(|cause| source.error(cause))?;
    let guessed_json =
        options.format.is_none() && matches!(format, InputFormat::Jsonl | InputFormat::Json);
    let may_be_csv = guessed_json && detect::may_be_a_title(&mut source)?;
    let read = match framing {
        Framing::JsonLines => json::read_lines(&mut source, options, sink),
        Framing::JsonDocument => json::read_document(&mut source, options, sink),
        Framing::Csv if format == InputFormat::Tsv => csv::read(&mut source, b'\t', options, sink),
        Framing::Csv => csv::read(&mut source, b',', options, sink),
        Framing::TextDump => text_dump::read(&mut source, options, sink),
    };
    read.map_err(|bad| match bad.line {
        1 if may_be_csv => BadLine::new(1, bad.cause + "; if it is a title, pass --format csv"),
        _ => bad,
    })
}

const NOT_UTF8: &str = "the text is not UTF-8; name its encoding with --encoding, \
                        such as --encoding windows-1252";

const EMPTY_KEY: &str = "has an empty key; rows like it replace each other";

const DUMP_FORMATS: &str = "For the output of Kafka's console consumer pass --format kafka, and \
                            for that of kcat -K, --format kcat with its --delimiter";

/// Quotes the start of `text` for an error message.
fn excerpt(text: impl AsRef<[u8]>) -> String {
    const SHOWN: usize = 40;
    let text = text.as_ref();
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

/// The index of `wanted` in `names`: an exact match, or else one that [`same_name`] accepts. If
/// several match, fails with the message that `named_twice` makes.
fn find_name<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
    wanted: &str,
    named_twice: fn(&str) -> String,
) -> Result<Option<usize>, String> {
    let has_exact = names.clone().any(|name| name == wanted);
    let matches = |name| if has_exact { name == wanted } else { same_name(name, wanted) };
    let mut found = names.enumerate().filter(|&(_, name)| matches(name));
    let first = found.next().map(|(index, _)| index);
    found.next().map_or(Ok(first), |_| Err(named_twice(wanted)))
}

/// Quotes the first names of columns or fields for an error message.
fn list_names<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.take(20).map(excerpt).collect::<Vec<_>>().join(", ")
}
