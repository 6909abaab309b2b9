//! Splits one row of CSV or TSV into cells.
//!
//! The usual parsers repair a stray or unclosed quote by guessing, which can swallow the rest of a
//! file into one value. This one refuses.

use super::BadLine;
use super::source::Source;

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub quotes: bool,
    /// Whether a space after the delimiter belongs to it, as in `a, b, c`.
    pub spaced: bool,
}

#[derive(Default)]
pub struct Row {
    text: Vec<u8>,
    /// Where each cell ends in `text`.
    ends: Vec<usize>,
    /// The places of the cells that were in quotes.
    quoted: Vec<usize>,
    /// Whether the last quote was not closed.
    has_open_quote: bool,
    has_line_end: bool,
}

impl Row {
    /// Reads the source's next row without consuming it. Returns the bytes that it takes up, line
    /// end included, which is 0 at the end of the input.
    pub fn split(&mut self, source: &mut Source, dialect: Dialect) -> Result<usize, BadLine> {
        self.text.clear();
        self.ends.clear();
        self.quoted.clear();
        (self.has_open_quote, self.has_line_end) = (false, true);
        let mut at = 0;
        loop {
            at = self.cell(source, at, dialect)?;
            self.ends.push(self.text.len());
            match source.peek(at)? {
                None => {
                    self.has_line_end = false;
                    return Ok(at);
                }
                Some(b'\r') if source.peek(at + 1)? == Some(b'\n') => return Ok(at + 2),
                Some(b'\r' | b'\n') => return Ok(at + 1),
                Some(_) if dialect.spaced && source.peek(at + 1)? == Some(b' ') => at += 2,
                Some(_) => at += 1,
            }
        }
    }

    /// Reads the cell at `start`, and returns the place of the delimiter or line end after it.
    fn cell(
        &mut self,
        source: &mut Source,
        start: usize,
        dialect: Dialect,
    ) -> Result<usize, BadLine> {
        let ends_cell = |byte| byte == dialect.delimiter || byte == b'\n' || byte == b'\r';
        if !dialect.quotes || source.peek(start)? != Some(b'"') {
            let end = source.find(start, ends_cell)?;
            self.text.extend_from_slice(&source.ahead()[start..end]);
            return Ok(end);
        }
        let closed = self.quoted_text(source, start + 1)?;
        let end = source.find(closed, |byte| byte != b' ' || ends_cell(byte))?;
        if source.peek(end)?.is_some_and(|byte| !ends_cell(byte)) {
            return Err(self.bad_quote(source, "goes on after its closing quote"));
        }
        Ok(end)
    }

    /// Reads through the closing quote, and returns the place after it.
    fn quoted_text(&mut self, source: &mut Source, mut at: usize) -> Result<usize, BadLine> {
        self.quoted.push(self.len());
        self.has_open_quote = true;
        loop {
            let quote = source.find(at, |byte| byte == b'"')?;
            self.text.extend_from_slice(&source.ahead()[at..quote]);
            if source.peek(quote)?.is_none() {
                return Err(self.bad_quote(source, "opens a quote that is never closed"));
            }
            if source.peek(quote + 1)? != Some(b'"') {
                self.has_open_quote = false;
                return Ok(quote + 1);
            }
            self.text.push(b'"');
            at = quote + 2;
        }
    }

    fn bad_quote(&self, source: &Source, fault: &str) -> BadLine {
        let cell = self.len() + 1;
        source.bad(format!(
            "cell {cell} {fault}; if quotes are ordinary characters in this file, pass --no-quotes"
        ))
    }

    /// Whether a split that failed ran out of input between quotes.
    pub fn has_open_quote(&self) -> bool {
        self.has_open_quote
    }

    pub fn has_line_end(&self) -> bool {
        self.has_line_end
    }

    pub fn is_quoted(&self, place: usize) -> bool {
        self.quoted.contains(&place)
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

    /// Whether nobody meant anything by this row: it has only delimiters and unquoted spaces, or
    /// it is the fence that ends a table copied from Markdown.
    pub fn is_blank(&self) -> bool {
        let is_fence = self.len() == 1 && self.text == b"```";
        let is_bare = self.quoted.is_empty();
        self.text.is_empty() || (is_bare && (is_fence || self.text.trim_ascii().is_empty()))
    }
}
