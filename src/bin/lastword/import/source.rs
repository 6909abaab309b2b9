//! The buffered input, with look-ahead and line numbers.

use std::fmt::Display;
use std::io::{ErrorKind, Read};

use super::{BadLine, InputKind, Result};

const READ_BYTES: usize = 256 << 10;

/// Files that were concatenated keep their byte-order marks, so any row or value may have one.
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads only when asked for a byte that it lacks, so a complete line never waits for the next.
pub struct Source {
    text: Box<dyn Read>,
    kind: InputKind,
    buffer: Vec<u8>,
    /// The bytes not yet consumed are `buffer[start..end]`.
    start: usize,
    end: usize,
    /// Where the outermost look-ahead began. Until it is over, no byte in the buffer moves.
    pinned: Option<usize>,
    /// Set once the input has ended or failed. It is not read again, since it might then give more.
    outcome: Option<Result<(), String>>,
    limit: usize,
    line: u64,
}

impl Source {
    /// A source that refuses to look more than `limit` bytes ahead.
    pub fn new(text: Box<dyn Read>, kind: InputKind, limit: usize) -> Self {
        let (buffer, start, end) = (Vec::new(), 0, 0);
        Self { text, kind, buffer, start, end, pinned: None, outcome: None, limit, line: 1 }
    }

    pub fn is_pipe(&self) -> bool {
        self.kind == InputKind::Pipe
    }

    /// Runs `look`, and then rewinds over all that it consumed. While it runs, the limit and read
    /// errors look like the end of the input. They are reported when parsing really reaches them.
    pub fn look_ahead<T>(&mut self, look: impl FnOnce(&mut Self) -> T) -> T {
        let before = (self.start, self.pinned, self.line);
        self.pinned.get_or_insert(self.start);
        let seen = look(self);
        (self.start, self.pinned, self.line) = before;
        seen
    }

    /// The line of the next byte, counted from 1.
    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn error(&self, cause: impl Display) -> BadLine {
        BadLine::new(self.line, cause)
    }

    /// The bytes that have arrived and are not consumed.
    #[inline]
    pub fn ahead(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// The byte at position `at` of the unconsumed input, or `None` past its end.
    #[inline]
    pub fn peek(&mut self, at: usize) -> Result<Option<u8>> {
        while at >= self.end - self.start {
            if !self.fill()? {
                return Ok(None);
            }
        }
        Ok(Some(self.buffer[self.start + at]))
    }

    /// Stops at the first byte that differs, so that it never waits for more than it needs.
    pub fn starts_with(&mut self, bytes: &[u8]) -> Result<bool> {
        for (at, &byte) in bytes.iter().enumerate() {
            if self.peek(at)? != Some(byte) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The position of the first byte from `at` on that `wanted` accepts, or else the end.
    #[inline]
    pub fn find(&mut self, mut at: usize, wanted: impl Fn(u8) -> bool) -> Result<usize> {
        while self.peek(at)?.is_some_and(|byte| !wanted(byte)) {
            at += 1;
        }
        Ok(at)
    }

    /// The position after the LF, CRLF or CR at `at`, or `at` itself at the end of the input.
    pub fn skip_line_end(&mut self, at: usize) -> Result<usize> {
        Ok(match self.peek(at)? {
            Some(b'\r') if self.peek(at + 1)? == Some(b'\n') => at + 2,
            byte => at + usize::from(byte.is_some()),
        })
    }

    /// The length of the next line with its LF, CRLF or CR.
    pub fn line_length(&mut self) -> Result<usize> {
        let end = self.find(0, |byte| byte == b'\n' || byte == b'\r')?;
        self.skip_line_end(end)
    }

    /// Consumes `count` bytes, in which LF, CRLF and a bare CR each end a line.
    pub fn consume(&mut self, count: usize) {
        let bytes = &self.ahead()[..count];
        let ends = memchr::memchr2_iter(b'\n', b'\r', bytes)
            .filter(|&at| bytes[at] == b'\n' || bytes.get(at + 1) != Some(&b'\n'));
        self.line += ends.count() as u64;
        self.start += count;
    }

    /// Consumes a line that only LF or the end of the input ends, and returns it with its number.
    pub fn next_line(&mut self) -> Result<Option<(u64, &[u8])>> {
        let mut searched = 0;
        let length = loop {
            if let Some(at) = memchr::memchr(b'\n', &self.ahead()[searched..]) {
                break searched + at + 1;
            }
            searched = self.ahead().len();
            if !self.fill()? {
                break searched;
            }
        };
        let (number, start) = (self.line, self.start);
        self.line += 1;
        self.start += length;
        Ok((length > 0).then(|| (number, &self.buffer[start..self.start])))
    }

    /// Reads more input. Returns false at its end.
    #[cold]
    fn fill(&mut self) -> Result<bool> {
        match self.read_more() {
            Err(_) if self.pinned.is_some() => Ok(false),
            read => read,
        }
    }

    /// No read goes more than a byte past the limit, so the sizes of reads never decide what fits.
    fn read_more(&mut self) -> Result<bool> {
        let held = self.end - self.pinned.unwrap_or(self.start);
        if held > self.limit {
            return Err(self.error(format!(
                "too long: no end in {} bytes, more than any message within the topic's \
                 max.message.bytes needs",
                self.limit
            )));
        }
        if self.start > 0 && self.pinned.is_none() {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        self.buffer.resize(self.buffer.len().max(self.end + READ_BYTES), 0);
        let room = self.end..self.end + READ_BYTES.min(self.limit + 1 - held);
        while self.outcome.is_none() {
            match self.text.read(&mut self.buffer[room.clone()]) {
                Ok(0) => self.outcome = Some(Ok(())),
                Ok(count) => {
                    self.end += count;
                    return Ok(true);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => self.outcome = Some(Err(error.to_string())),
            }
        }
        match &self.outcome {
            Some(Err(cause)) => Err(self.error(cause)),
            _ => Ok(false),
        }
    }
}
