//! The log of `serve`: one line for each event, with its time and its level.
//!
//! A thread of its own writes the lines, so that a standard error that nobody reads holds up
//! nothing else.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use super::terminal;

/// How much may wait to be written before lines are dropped. Errors have as much again.
const MAX_WAITING_BYTES: usize = 2 << 20;
/// A line may quote a client, so it is cut here.
const MAX_LINE_BYTES: usize = 4 << 10;
/// How long the end of the process waits for standard error to take the last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

/// Dropping it waits for the lines that are not written yet.
pub struct ServerLog(Backlog);

impl ServerLog {
    pub fn start(level: LogLevel) -> io::Result<Self> {
        let (backlog, entries) = Backlog::new();
        let counts = Arc::clone(&backlog.counts);
        let write = move || write_entries(&entries, &counts, io::stderr());
        std::thread::Builder::new().name("lastword-log".into()).spawn(write)?;
        // Raft's library reports each of its steps, and the cluster logs those that matter itself.
        let (own, raft) = match level {
            LogLevel::Error => (Level::ERROR, LevelFilter::OFF),
            LogLevel::Warn => (Level::WARN, LevelFilter::OFF),
            LogLevel::Info => (Level::INFO, LevelFilter::OFF),
            LogLevel::Debug => (Level::DEBUG, LevelFilter::INFO),
        };
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(own)
            .with_target(false)
            .with_writer(backlog.clone())
            .finish()
            .with(Targets::new().with_default(own).with_target("openraft", raft));
        tracing::subscriber::set_global_default(subscriber).map_err(io::Error::other)?;
        Ok(Self(backlog))
    }

    /// Prints a line that scripts wait for: bare, at every level, and after all earlier events.
    pub fn announce(&self, line: impl Display) {
        self.0.push(format!("{line}\n"));
    }
}

impl Drop for ServerLog {
    fn drop(&mut self) {
        let (done, flushed) = crossbeam_channel::bounded(1);
        _ = self.0.entries.send(Entry::Flush(done));
        _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

enum Entry {
    Line(String),
    Flush(Sender<()>),
}

/// The lines that wait to be written.
#[derive(Clone)]
struct Backlog {
    entries: Sender<Entry>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    waiting_bytes: AtomicUsize,
    dropped_lines: AtomicUsize,
}

impl Backlog {
    fn new() -> (Self, Receiver<Entry>) {
        let (entries, receiver) = crossbeam_channel::unbounded();
        (Self { entries, counts: Arc::default() }, receiver)
    }

    fn push(&self, line: String) {
        self.counts.waiting_bytes.fetch_add(line.len(), Relaxed);
        _ = self.entries.send(Entry::Line(line));
    }
}

impl<'a> MakeWriter<'a> for Backlog {
    type Writer = EventWriter<'a>;

    fn make_writer(&'a self) -> EventWriter<'a> {
        EventWriter { backlog: self, level: Level::INFO }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> EventWriter<'a> {
        EventWriter { backlog: self, level: *event.level() }
    }
}

/// The subscriber hands it a whole event in one write.
struct EventWriter<'a> {
    backlog: &'a Backlog,
    level: Level,
}

impl Write for EventWriter<'_> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let limit = MAX_WAITING_BYTES * if self.level == Level::ERROR { 2 } else { 1 };
        if self.backlog.counts.waiting_bytes.load(Relaxed) < limit {
            let line = event[..event.len().min(MAX_LINE_BYTES)].trim_ascii_end();
            self.backlog.push(terminal::escape(line, &[]) + "\n");
        } else {
            self.backlog.counts.dropped_lines.fetch_add(1, Relaxed);
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_entries(entries: &Receiver<Entry>, counts: &Counts, mut output: impl Write) {
    for entry in entries {
        match entry {
            Entry::Line(line) => {
                // There is nowhere left to report this failure.
                _ = output.write_all(line.as_bytes());
                counts.waiting_bytes.fetch_sub(line.len(), Relaxed);
            }
            Entry::Flush(done) => _ = done.send(()),
        }
        if entries.is_empty()
            && let lines @ 1.. = counts.dropped_lines.swap(0, Relaxed)
        {
            tracing::error!(lines, "standard error was too slow, so the log has a gap");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is written, if nothing is until `log` has returned. Also how many lines were dropped.
    fn written(log: impl FnOnce()) -> (String, usize) {
        let ((backlog, entries), mut output) = (Backlog::new(), Vec::new());
        let counts = Arc::clone(&backlog.counts);
        let subscriber = tracing_subscriber::fmt().with_writer(backlog).finish();
        tracing::subscriber::with_default(subscriber, log);
        let dropped = counts.dropped_lines.load(Relaxed);
        write_entries(&entries, &counts, &mut output);
        assert_eq!(counts.waiting_bytes.load(Relaxed), 0);
        (String::from_utf8(output).unwrap(), dropped)
    }

    #[test]
    fn an_event_is_one_line_of_bounded_length_whatever_it_quotes() {
        let (text, _) = written(|| tracing::warn!("a\nb\rc\u{202e}{}", "d".repeat(10_000)));
        assert!(text.contains(r"a\nb\rc\u{202e}d"), "{text}");
        assert!(text.lines().count() == 1 && text.len() < MAX_LINE_BYTES + 16);
    }

    #[test]
    fn a_backlog_that_is_full_of_warnings_drops_those_and_still_takes_an_error() {
        let (text, dropped) = written(|| {
            (0..3000).for_each(|_| tracing::warn!("{}", "noise".repeat(200)));
            tracing::error!("a fault");
        });
        assert!(dropped > 0 && text.len() < MAX_WAITING_BYTES + MAX_LINE_BYTES);
        assert_eq!(text.lines().count(), 3001 - dropped);
        assert!(text.ends_with("a fault\n"));
    }
}
