//! Messages from the files and pipes that people have.
//!
//! `decode` turns the bytes into UTF-8, `source` buffers them and counts lines, `detect` picks a
//! format, and that format's reader hands each message on as soon as its last byte has come.

mod cells;
mod decode;
mod detect;
mod exported;
pub mod feed;
mod header;
mod json;
mod object;
mod remark;
mod rows;
mod source;
#[cfg(test)]
mod tests;
mod title;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Read;
use std::num::NonZeroU64;
use std::path::Path;

use encoding_rs::Encoding;

use source::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One JSON object a line, as `consume` and `table` print
    Jsonl,
    /// An array of objects, or objects that span lines
    Json,
    /// Rows under a header, separated by commas, semicolons, tabs or bars
    Csv,
    /// Rows under a header, separated by tabs
    Tsv,
    /// The output of `kcat -J`
    Kcat,
}

#[derive(Clone, Default, clap::Args)]
#[group(id = "input")]
pub struct Options {
    /// The input's format [default: by the file's name and content]
    #[arg(long, value_name = "F", ignore_case = true)]
    format: Option<Format>,

    /// Key each row or object by this column or field, and store it whole as JSON
    #[arg(long, value_name = "NAME")]
    key_field: Option<String>,

    /// The text's encoding, such as windows-1252 [default: UTF-8 or UTF-16, by the content]
    #[arg(long, value_name = "NAME", value_parser = decode::encoding)]
    encoding: Option<&'static Encoding>,

    /// The character between cells, or "tab" [default: by the header]
    #[arg(long, value_name = "CHAR", value_parser = cells::delimiter, help_heading = TABLES)]
    delimiter: Option<u8>,

    /// The line that names the columns [default: found among the first lines]
    #[arg(long, value_name = "N", help_heading = TABLES)]
    header_line: Option<NonZeroU64>,

    /// Name the columns of a file with no header, or rename those of --header-line
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = TABLES)]
    columns: Vec<String>,

    /// Read quotation marks as ordinary characters
    #[arg(long, help_heading = TABLES)]
    no_quotes: bool,

    /// Read the cells that a short row lacks as empty
    #[arg(long, help_heading = TABLES)]
    short_rows: bool,

    /// Delete the key of a row whose value is empty
    #[arg(long, help_heading = TABLES)]
    empty_deletes: bool,
}

const TABLES: &str = "CSV and TSV";

impl Options {
    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        if self.format == Some(Format::Kcat) && self.key_field.is_some() {
            return Err("--format kcat cannot be used with --key-field, which would store each \
                        envelope whole, so that a null payload deleted nothing"
                .to_owned());
        }
        self.format.map_or(Ok(()), |format| self.check_for(format))
    }

    /// Refuses a flag that would have no effect on this format.
    fn check_for(&self, format: Format) -> Result<(), String> {
        let for_tables = [
            ("--empty-deletes", self.empty_deletes),
            ("--delimiter", self.delimiter.is_some()),
            ("--header-line", self.header_line.is_some()),
            ("--columns", !self.columns.is_empty()),
            ("--no-quotes", self.no_quotes),
            ("--short-rows", self.short_rows),
        ];
        match (format, for_tables.iter().find(|(_, is_given)| *is_given)) {
            (Format::Csv | Format::Tsv, _) | (_, None) => Ok(()),
            (_, Some((flag, _))) => Err(format!(
                "{flag} is for CSV and TSV, and the input is JSON; leave it out, or check --format"
            )),
        }
    }
}

/// A header's name and value.
pub type Header = (Vec<u8>, Option<Vec<u8>>);

/// One message as the input gave it.
#[derive(Debug, Default)]
pub struct Entry<'a> {
    pub key: Option<Cow<'a, [u8]>>,
    /// `None` is a tombstone.
    pub value: Option<Cow<'a, [u8]>>,
    pub tag: Option<Cow<'a, str>>,
    pub headers: Vec<Header>,
    pub timestamp: Option<i64>,
    pub expires: Option<i64>,
}

/// Where the messages go.
pub trait Sink {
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
}

/// Reads to the end of `bytes` or to the first bad line. No line may pass `line_limit` bytes.
pub fn read(
    bytes: impl Read + 'static,
    name: Option<&Path>,
    options: &Options,
    line_limit: usize,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    let text = decode::text(Box::new(bytes), options.encoding);
    let mut source = Source::new(text.map_err(|error| BadLine::new(1, error))?, line_limit);
    let format = match options.format {
        Some(format) => format,
        None => detect::format(&mut source, name)?,
    };
    options.check_for(format).map_err(|cause| source.bad(cause))?;
    let objects = object::Reader::new(options);
    let guessed_json = options.format.is_none() && matches!(format, Format::Jsonl | Format::Json);
    let doubtful = guessed_json && detect::may_be_a_title(&mut source)?;
    let read = match format {
        Format::Jsonl | Format::Kcat => json::read_lines(&mut source, objects, sink),
        Format::Json => json::read_document(&mut source, objects, sink),
        Format::Csv => rows::read(&mut source, b',', options, sink),
        Format::Tsv => rows::read(&mut source, b'\t', options, sink),
    };
    read.map_err(|bad| match bad.line {
        1 if doubtful => BadLine::new(1, bad.cause + "; if it is a title, pass --format csv"),
        _ => bad,
    })
}

const NOT_UTF8: &str = "the text is not UTF-8; name its encoding with --encoding, \
                        such as --encoding windows-1252";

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
