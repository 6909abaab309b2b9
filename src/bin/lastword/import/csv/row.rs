//! Reads one row of CSV or TSV with `csv_core`, and checks its quotes.
//!
//! `csv_core` accepts any input, so an unclosed quote would swallow the rest of a file into one
//! value. Reading a cell at a time shows which cells were quoted, and whether they were closed.

use csv_core::{Reader, ReaderBuilder};

use crate::import::source::{BYTE_ORDER_MARK, Source};
use crate::import::{BadLine, Result};

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub quotes: bool,
    /// Whether a space after the delimiter belongs to it, as in `a, b, c`.
    pub spaced: bool,
}

/// The row that was read last, and the parser that reads the next one into its place.
pub struct Row {
    dialect: Dialect,
    parser: Reader,
    /// The cells end to end, followed by spare room for the parser to write into.
    text: Vec<u8>,
    /// Where each cell ends in `text`.
    ends: Vec<usize>,
    /// The indexes of the cells that were quoted.
    quoted: Vec<usize>,
    /// Whether the last read failed because the input ended inside quotes.
    pub has_open_quote: bool,
    pub has_line_end: bool,
}

impl Row {
    pub fn new(dialect: Dialect) -> Self {
        let parser =
            ReaderBuilder::new().delimiter(dialect.delimiter).quoting(dialect.quotes).build();
        let (text, ends, quoted) = Default::default();
        Self { dialect, parser, text, ends, quoted, has_open_quote: false, has_line_end: false }
    }

    /// Reads the source's next row without consuming it. Returns its length in bytes, line end
    /// included, which is 0 at the end of the input.
    pub fn read(&mut self, source: &mut Source) -> Result<usize> {
        self.ends.clear();
        self.quoted.clear();
        self.has_open_quote = false;
        // At the start of a record the parser skips blank lines, which would hide their numbers.
        // A delimiter puts it at the start of a cell instead.
        self.parser.reset();
        self.parser.read_field(&[self.dialect.delimiter], &mut [0]);
        let mut at = if source.starts_with(BYTE_ORDER_MARK)? { BYTE_ORDER_MARK.len() } else { 0 };
        loop {
            at = self.read_cell(source, at)?;
            if source.peek(at)? != Some(self.dialect.delimiter) {
                let end = source.skip_line_end(at)?;
                self.has_line_end = end > at;
                return Ok(end);
            }
            at += 1 + usize::from(self.dialect.spaced && source.peek(at + 1)? == Some(b' '));
        }
    }

    /// Reads the cell at `start`, and returns the position of the delimiter or line end after it.
    fn read_cell(&mut self, source: &mut Source, start: usize) -> Result<usize> {
        let text_start = self.text().len();
        let (mut at, mut text_end) = (start, text_start);
        let end = loop {
            // A line end stands in for the end of the input. Only an open quote reads past it.
            let is_eof = source.peek(at)?.is_none();
            let input = if is_eof { b"\n" } else { &source.ahead()[at..] };
            if text_end == self.text.len() {
                self.text.resize(text_end + 1024, 0);
            }
            // With room for one end this stops after one cell, and is faster than `read_field`.
            let (_, read, written, cells) =
                self.parser.read_record(input, &mut self.text[text_end..], &mut [0]);
            (at, text_end) = (at + read, text_end + written);
            if cells == 1 {
                break at - 1;
            } else if is_eof {
                self.has_open_quote = true;
                return Err(self.bad_quote(source, "opens a quote that is never closed"));
            }
        };
        let raw = &source.ahead()[start..end];
        if self.dialect.quotes && raw.starts_with(b"\"") {
            // The parser appends whatever follows the closing quote. Only spaces may, and are cut.
            let padding = raw.iter().rev().take_while(|&&byte| byte == b' ').count();
            text_end -= padding;
            let (raw, text) = (&raw[..raw.len() - padding], &self.text[text_start..text_end]);
            let quoted_len = text.len() + memchr::memchr_iter(b'"', text).count() + 2;
            if !raw.ends_with(b"\"") || raw.len() != quoted_len {
                return Err(self.bad_quote(source, "goes on after its closing quote"));
            }
            self.quoted.push(self.len());
        }
        self.ends.push(text_end);
        Ok(end)
    }

    fn bad_quote(&self, source: &Source, what: &str) -> BadLine {
        let cell = self.len() + 1;
        source.error(format!(
            "cell {cell} {what}; if quotes are ordinary characters in this file, pass --no-quotes"
        ))
    }

    fn text(&self) -> &[u8] {
        &self.text[..self.ends.last().map_or(0, |&end| end)]
    }

    pub fn is_quoted(&self, index: usize) -> bool {
        self.quoted.contains(&index)
    }

    /// Whether any cell after the first `columns` has text.
    pub fn is_wider_than(&self, columns: usize) -> bool {
        self.cells().skip(columns).any(|cell| !cell.trim_ascii().is_empty())
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn cells(&self) -> impl Iterator<Item = &[u8]> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.text[start..end])
    }

    /// Whether the row has only delimiters and unquoted spaces, or is a Markdown code fence.
    pub fn is_blank(&self) -> bool {
        let text = self.text();
        let is_fence = self.len() == 1 && text == b"```";
        text.is_empty() || (self.quoted.is_empty() && (is_fence || text.trim_ascii().is_empty()))
    }
}
