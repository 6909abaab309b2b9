//! Hands batches from the thread that reads the input to the one that appends.
//!
//! The reader fills one batch while the writer appends the one before. From a pipe the writer
//! takes whatever has arrived, so a lone message is stored at once and a flood shares its syncs.

use std::io::{self, Read};
use std::mem;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::fields::SECONDS;
use super::{BadLine, Entry, Header, Origin, Sink};
use crate::output;

/// When a batch is handed over.
#[derive(Clone, Copy)]
pub struct Limits {
    pub messages: usize,
    pub bytes: usize,
    /// Batches from a file are filled.
    pub origin: Origin,
}

/// Messages whose keys and values share one allocation.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    /// The bytes of tags and headers, which are kept in the items.
    other_bytes: usize,
    items: Vec<Item>,
}

pub struct Item {
    pub line: u64,
    key: Option<Range<usize>>,
    value: Option<Range<usize>>,
    pub tag: Option<String>,
    pub headers: Vec<Header>,
    pub timestamp: Option<i64>,
    pub expires: Option<i64>,
}

impl Batch {
    pub fn items(&self) -> &[Item] {
        &self.items
    }

    pub fn key(&self, item: &Item) -> Option<&[u8]> {
        item.key.clone().map(|range| &self.bytes[range])
    }

    pub fn value(&self, item: &Item) -> Option<&[u8]> {
        item.value.clone().map(|range| &self.bytes[range])
    }

    fn push(&mut self, line: u64, entry: Entry<'_>) {
        let Entry { key, value, tag, headers, timestamp, expires } = entry;
        let [key, value] = [key, value].map(|part| {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(&part?);
            Some(start..self.bytes.len())
        });
        let header_bytes = |(name, value): &Header| {
            size_of::<Header>() + name.len() + value.as_ref().map_or(0, Vec::len)
        };
        self.other_bytes += headers.iter().map(header_bytes).sum::<usize>();
        self.other_bytes += tag.as_ref().map_or(0, |tag| tag.len());
        let tag = tag.map(String::from);
        self.items.push(Item { line, key, value, tag, headers, timestamp, expires });
    }

    fn is_full(&self, limits: Limits) -> bool {
        self.items.len() >= limits.messages || self.bytes.len() + self.other_bytes >= limits.bytes
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.other_bytes = 0;
        self.items.clear();
    }
}

/// Why the reader has stopped.
pub enum Halt {
    /// The stream was closed, perhaps in the middle of a line. Only once the reader is resumed
    /// does it take that for the end of the input, and so of the line.
    Closed(Resume),
    Finished(Result<(), BadLine>),
}

pub struct Resume(mpsc::Sender<()>);

impl Resume {
    pub fn resume(self) {
        // The reader waits for this, so it is still there.
        let _ = self.0.send(());
    }
}

/// A stream that halts its reader at its end.
struct Halting<R> {
    stream: R,
    feed: Feed,
}

impl<R: Read> Read for Halting<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(out)?;
        if count == 0 && !out.is_empty() {
            let (resume, resumed) = mpsc::channel();
            self.feed.halt(Halt::Closed(Resume(resume)));
            resumed.recv().map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

#[derive(Clone)]
pub struct Feed(Arc<Shared>);

struct Shared {
    limits: Limits,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    filling: Batch,
    halt: Option<Halt>,
    noted_seconds: bool,
}

impl State {
    fn is_ready(&self, limits: Limits) -> bool {
        self.halt.is_some()
            || self.filling.is_full(limits)
            || (limits.origin == Origin::Stream && !self.filling.items.is_empty())
    }
}

impl Feed {
    pub fn new(limits: Limits) -> Self {
        Self(Arc::new(Shared { limits, state: Mutex::default(), changed: Condvar::new() }))
    }

    /// The same stream, whose end is first reported as [`Halt::Closed`].
    pub fn halting<R: Read>(&self, stream: R) -> impl Read + use<R> {
        Halting { stream, feed: self.clone() }
    }

    pub fn halt(&self, halt: Halt) {
        self.0.state.lock().halt = Some(halt);
        self.0.changed.notify_all();
    }

    /// Refills `batch`, or leaves it empty if none is ready within `patience`. With the last batch
    /// before a halt comes its reason.
    pub fn take(&self, batch: &mut Batch, patience: Duration) -> Option<Halt> {
        let Shared { limits, state, changed } = &*self.0;
        batch.clear();
        let mut state = state.lock();
        changed.wait_while_for(&mut state, |state| !state.is_ready(*limits), patience);
        if state.is_ready(*limits) {
            mem::swap(batch, &mut state.filling);
            changed.notify_all();
        }
        state.halt.take()
    }
}

impl Sink for Feed {
    fn entry(&mut self, line: u64, entry: Entry<'_>) {
        let Shared { limits, state, changed } = &*self.0;
        let mut state = state.lock();
        changed.wait_while(&mut state, |state| state.filling.is_full(*limits));
        let in_seconds = entry.timestamp.is_some_and(|millis| SECONDS.contains(&millis));
        if in_seconds && !mem::replace(&mut state.noted_seconds, true) {
            output::tell(format_args!(
                "note: line {line} has a time in early 1970; times are milliseconds, not seconds"
            ));
        }
        state.filling.push(line, entry);
        if state.is_ready(*limits) {
            changed.notify_all();
        }
    }

    fn note(&mut self, text: String) {
        output::tell(format_args!("note: {text}"));
    }
}
