//! Parses the input on a thread of its own, and passes batches to the thread that appends.
//!
//! There are two batches: the parser fills one while the other is appended. Before each read from
//! a pipe the parser offers its partial batch, and afterwards takes it back if the appender was
//! busy. So a lone message is stored at once, and a burst of them shares its syncs.

use std::cell::RefCell;
use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;
use std::{mem, thread};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::{BadLine, ImportOptions, InputKind, OwnedHeader, ParsedMessage, Result, SECONDS, Sink};
use crate::model::Write;
use crate::output;

#[derive(Clone, Copy)]
pub struct ImportLimits {
    pub batch_messages: usize,
    pub batch_bytes: usize,
    pub line_bytes: usize,
}

/// Messages whose keys and values share one allocation.
#[derive(Default)]
pub struct ImportBatch {
    bytes: Vec<u8>,
    /// The size of the tags and headers, which are not in `bytes`.
    other_bytes: usize,
    pub items: Vec<BatchItem>,
}

pub struct BatchItem {
    pub line: u64,
    key: Option<Range<usize>>,
    value: Option<Range<usize>>,
    tag: Option<String>,
    headers: Vec<OwnedHeader>,
    timestamp: Option<i64>,
    expires: Option<i64>,
}

impl ImportBatch {
    /// The batch's messages, in the order of its items.
    pub fn writes(&self) -> Vec<Write<'_>> {
        let bytes =
            |range: &Option<Range<usize>>| range.clone().map(|range| self.bytes[range].into());
        let writes = self.items.iter().map(|item| Write {
            key: bytes(&item.key),
            value: bytes(&item.value),
            tag: item.tag.as_ref().map(Into::into),
            headers: (&item.headers).into(),
            timestamp: item.timestamp,
            expires: item.expires,
            ..Write::default()
        });
        writes.collect()
    }

    fn push(&mut self, line: u64, message: ParsedMessage<'_>) {
        let ParsedMessage { key, value, tag, headers, timestamp, expires } = message;
        let [key, value] = [key, value].map(|part| {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(&part?);
            Some(start..self.bytes.len())
        });
        let header_bytes = |(name, value): &OwnedHeader| {
            size_of::<OwnedHeader>() + name.len() + value.as_ref().map_or(0, Vec::len)
        };
        self.other_bytes += headers.iter().map(header_bytes).sum::<usize>();
        self.other_bytes += tag.as_ref().map_or(0, |tag| tag.len());
        let tag = tag.map(String::from);
        self.items.push(BatchItem { line, key, value, tag, headers, timestamp, expires });
    }
}

/// Why the parser has stopped.
pub enum InputEnd {
    /// The pipe was closed, perhaps in the middle of a line. The parser treats that as the end of
    /// the input, and so of the line, only once it is resumed through this sender.
    PipeClosed(Sender<()>),
    Finished(Result),
}

type Handoff = (ImportBatch, Option<InputEnd>);

/// The appender's side of the channels.
pub struct BatchReceiver {
    filled: Receiver<Handoff>,
    emptied: Sender<ImportBatch>,
}

impl BatchReceiver {
    /// Starts the parser's thread. It is never joined, since its input may never end.
    pub fn spawn(
        bytes: Box<dyn Read + Send>,
        kind: InputKind,
        path: Option<PathBuf>,
        options: ImportOptions,
        limits: ImportLimits,
    ) -> io::Result<Self> {
        let ((filled, unclaimed), (recycle, emptied)) = (bounded(1), bounded(1));
        let receiver = Self { filled: unclaimed.clone(), emptied: recycle };
        let (batch, warned) = (ImportBatch::default(), Vec::new());
        let batcher = Batcher { batch, limits, filled, unclaimed, emptied, warned };
        thread::Builder::new().name("input".into()).spawn(move || {
            let mut batcher = Rc::new(RefCell::new(batcher));
            let bytes: Box<dyn Read> = match kind {
                InputKind::File => bytes,
                InputKind::Pipe => Box::new(FlushingPipe { bytes, batcher: Rc::clone(&batcher) }),
            };
            let path = path.as_deref();
            let result = super::read(bytes, kind, path, &options, limits.line_bytes, &mut batcher);
            batcher.borrow_mut().send(Some(InputEnd::Finished(result)));
        })?;
        Ok(receiver)
    }

    /// Refills `batch`, or leaves it empty after `timeout`. Returns why the parser stopped, if so.
    pub fn recv(&self, batch: &mut ImportBatch, timeout: Duration) -> Option<InputEnd> {
        batch.bytes.clear();
        batch.items.clear();
        batch.other_bytes = 0;
        match self.filled.recv_timeout(timeout) {
            Ok((filled, end)) => {
                // This fails only after the parser's last batch.
                let _ = self.emptied.send(mem::replace(batch, filled));
                end
            }
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                Some(InputEnd::Finished(Err(BadLine::new(0, "the reader panicked"))))
            }
        }
    }
}

/// The parser's side of the channels.
struct Batcher {
    batch: ImportBatch,
    limits: ImportLimits,
    filled: Sender<Handoff>,
    /// The receiving end of `filled`, to take back a batch that was only offered.
    unclaimed: Receiver<Handoff>,
    emptied: Receiver<ImportBatch>,
    warned: Vec<&'static str>,
}

impl Batcher {
    /// Sends the batch, and waits until the appender has exchanged it for an empty one.
    fn send(&mut self, end: Option<InputEnd>) {
        self.offer(end);
        self.batch = self.emptied.recv().unwrap_or_default();
    }

    fn offer(&mut self, end: Option<InputEnd>) {
        // This cannot fail, since `unclaimed` keeps the channel open.
        let _ = self.filled.send((mem::take(&mut self.batch), end));
    }

    /// Ends an offer: takes the batch back, or else the empty one that it was exchanged for.
    fn reclaim(&mut self) {
        let unclaimed = self.unclaimed.try_recv().map(|(batch, _)| batch);
        self.batch = unclaimed.or_else(|_| self.emptied.recv()).unwrap_or_default();
    }
}

impl Sink for Rc<RefCell<Batcher>> {
    fn push(&mut self, line: u64, message: ParsedMessage<'_>) {
        if message.timestamp.is_some_and(|millis| SECONDS.contains(&millis)) {
            self.warn(line, "has a time in early 1970; times are milliseconds, not seconds");
        }
        let mut batcher = self.borrow_mut();
        let Batcher { batch, limits, .. } = &mut *batcher;
        batch.push(line, message);
        let bytes = batch.bytes.len() + batch.other_bytes;
        if batch.items.len() >= limits.batch_messages || bytes >= limits.batch_bytes {
            batcher.send(None);
        }
    }

    fn note(&mut self, text: &str) {
        output::eprint(format_args!("note: {text}"));
    }

    /// Prints each kind of warning for its first line only.
    fn warn(&mut self, line: u64, warning: &'static str) {
        if !self.borrow().warned.contains(&warning) {
            self.borrow_mut().warned.push(warning);
            self.note(&format!("line {line} {warning}"));
        }
    }
}

/// A pipe that offers the partial batch during each read, since any read may block for hours.
struct FlushingPipe {
    bytes: Box<dyn Read + Send>,
    batcher: Rc<RefCell<Batcher>>,
}

impl Read for FlushingPipe {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut batcher = self.batcher.borrow_mut();
        batcher.offer(None);
        let result = self.bytes.read(out);
        batcher.reclaim();
        if matches!(result, Ok(0)) && !out.is_empty() {
            let (resume, resumed) = bounded(1);
            batcher.send(Some(InputEnd::PipeClosed(resume)));
            resumed.recv().map_err(io::Error::other)?;
        }
        result
    }
}
