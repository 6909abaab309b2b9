//! `produce`: appends a file, or standard input as it arrives.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use lastword::{Appended, ErrorKind, Header, NewMessage, OpenMode, Outcome, Store, Topic};

use super::context::Context;
use super::destination::Destination;
use crate::import::feed::{Batch, Feed, Halt, Item, Limits};
use crate::import::{self, BadLine, Origin};
use crate::output::{self, json, progress, text};
use crate::process::failure::{Failure, Result, Status};
use crate::process::interrupt::{self, Interrupt};

/// Append a file, or standard input as it arrives
///
/// Reads JSON Lines as `consume` prints them, a JSON array, CSV, TSV, Debezium's events, and the
/// output of Kafka's console consumer, kcat and rpk, plain or gzipped. At a bad line it stops, and
/// keeps all the lines before it.
#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  echo '{"key":"AAPL","value":"191.4"}' | lastword produce prices
  lastword produce stock export.csv --key-field sku
  lastword produce prices console-consumer.txt --format kafka
  lastword produce customers debezium.jsonl --key-field after.id
  lastword --dir old consume prices | lastword --dir new produce prices"#)]
pub struct Args {
    /// The topic's name
    topic: String,

    /// The file to read [default: standard input]
    file: Option<PathBuf>,

    /// The queue to append to, for a topic with manual routing
    #[arg(long, value_name = "Q")]
    queue: Option<u32>,

    /// The most messages in a batch [default: 10000, or fewer to fit the segments]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    /// Print each message's line, queue and offset once it is acknowledged
    #[arg(long)]
    acks: bool,

    #[command(flatten)]
    input: import::Options,
}

pub fn run(context: &Context, args: &Args) -> Result {
    args.input.check().map_err(Failure::usage)?;
    let interrupt = Interrupt::catch()?;
    let stored = context.with_store(context.running(OpenMode::Existing), |store| {
        let topic = store.topic(&args.topic)?;
        let destination = Destination::new(topic.clone(), args.queue)?;
        let input = Input::open(args.file.as_deref().filter(|path| path.as_os_str() != "-"))?;
        let mut producer = Producer {
            destination,
            name: name(input.path.as_deref()),
            origin: input.origin,
            bar: input.bar.clone(),
            acks: args.acks,
            stored: 0,
        };
        let feed = Feed::new(limits(&topic, args, input.origin)?);
        input.read_into(feed.clone(), args.input.clone(), line_limit(&topic))?;
        let drained = producer.drain(&feed, &interrupt, &mut Upkeep::new(store));
        producer.bar.finish_and_clear();
        let stored = text::counted(producer.stored, "message");
        drained.map_err(|failure| failure.and(format_args!("stored {stored} before that")))?;
        Ok(stored)
    })?;
    output::tell(format_args!("stored {stored} in topic {:?}", args.topic));
    Ok(())
}

fn limits(topic: &Topic, args: &Args, origin: Origin) -> Result<Limits> {
    if let Some(messages) = args.batch {
        // With one more message of the greatest size, this is still within the engine's limit.
        return Ok(Limits { messages: messages.get(), bytes: 32 << 20, origin });
    }
    // A queue's share of a batch is never split, so a large one would overrun small segments.
    let open = topic.queues()?.iter().filter(|queue| !queue.is_sealed()).count();
    let share = (topic.config().segment_bytes / 2).max(8 << 10) as usize;
    let bytes = share.saturating_mul(if args.queue.is_some() { 1 } else { open }).min(4 << 20);
    Ok(Limits { messages: 10_000, bytes, origin })
}

/// JSON may spell a byte with six, and the fields around a message need room too.
fn line_limit(topic: &Topic) -> usize {
    6 * topic.config().max_message_bytes as usize + (1 << 20)
}

struct Input {
    bytes: Box<dyn Read + Send>,
    path: Option<PathBuf>,
    origin: Origin,
    bar: ProgressBar,
}

impl Input {
    fn open(path: Option<&Path>) -> Result<Self> {
        let opened = match path {
            Some(path) => File::open(path).and_then(|file| Self::of_file(file, Some(path))),
            None => Self::standard(),
        };
        opened.map_err(|error| Failure::usage(format!("cannot read {}: {error}", name(path))))
    }

    fn standard() -> io::Result<Self> {
        let bar = if io::stdin().is_terminal() {
            output::tell("reading standard input; end it with Ctrl-D");
            ProgressBar::hidden()
        } else if let Some(file) = standard_input_as_file() {
            return Self::of_file(file, None);
        } else {
            progress::spinner("producing")
        };
        Ok(Self { bytes: Box::new(io::stdin()), path: None, origin: Origin::Stream, bar })
    }

    fn of_file(mut file: File, path: Option<&Path>) -> io::Result<Self> {
        let (origin, bar) = match file.metadata()? {
            found if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            found if found.is_file() => {
                // The shell may have read a part of standard input already.
                let left = found.len().saturating_sub(file.stream_position().unwrap_or(0));
                (Origin::File, progress::bytes("producing", left))
            }
            _ => (Origin::Stream, progress::spinner("producing")),
        };
        Ok(Self { bytes: Box::new(bar.wrap_read(file)), path: path.map(Into::into), origin, bar })
    }

    /// The thread is never joined: it may be waiting for input that will not come.
    fn read_into(self, mut feed: Feed, options: import::Options, line_limit: usize) -> Result {
        let read = move || {
            let bytes: Box<dyn Read> = match self.origin {
                Origin::File => self.bytes,
                Origin::Stream => Box::new(feed.halting(self.bytes)),
            };
            let end = panic::catch_unwind(AssertUnwindSafe(|| {
                import::read(
                    bytes,
                    self.origin,
                    self.path.as_deref(),
                    &options,
                    line_limit,
                    &mut feed,
                )
            }));
            let end = end.unwrap_or_else(|_| Err(BadLine::new(0, "the reader panicked")));
            feed.halt(Halt::Finished(end));
        };
        let started = std::thread::Builder::new().name("input".into()).spawn(read);
        started.map(drop).map_err(|error| Failure::other(format!("cannot start a thread: {error}")))
    }
}

fn name(path: Option<&Path>) -> String {
    path.map_or("standard input".into(), |path| path.display().to_string())
}

#[cfg(unix)]
fn standard_input_as_file() -> Option<File> {
    std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned().ok().map(File::from)
}

#[cfg(not(unix))]
fn standard_input_as_file() -> Option<File> {
    None
}

struct Producer {
    destination: Destination,
    name: String,
    origin: Origin,
    bar: ProgressBar,
    acks: bool,
    stored: u64,
}

impl Producer {
    fn drain(&mut self, feed: &Feed, interrupt: &Interrupt, upkeep: &mut Upkeep<'_>) -> Result {
        let mut batch = Batch::default();
        loop {
            let stopping = interrupt.requested();
            let halt =
                feed.take(&mut batch, if stopping { Duration::ZERO } else { interrupt::POLL });
            self.store(&batch)?;
            match halt {
                // Ctrl-C also kills whatever writes to the pipe, in the middle of a line. The
                // reader cannot judge that: the handler runs on this thread, and may have had to
                // wait for a sync to end.
                Some(Halt::Closed(_)) if interrupt.requested() => return Ok(()),
                Some(Halt::Closed(reader)) => reader.resume(),
                Some(Halt::Finished(end)) => {
                    return end.map_err(|bad| self.at(bad.line, Failure::usage(bad.cause)));
                }
                // A stream has no other end, but a file is left unfinished.
                None if stopping && self.origin == Origin::Stream => return Ok(()),
                None if stopping => return interrupt.check(),
                None => upkeep.run_if_due(),
            }
        }
    }

    fn store(&mut self, batch: &Batch) -> Result {
        let headers: Vec<Vec<_>> = batch.items().iter().map(headers).collect();
        let items = batch.items().iter().zip(&headers);
        let messages: Vec<_> = items.map(|(item, headers)| message(batch, item, headers)).collect();
        self.append(batch.items(), &messages)
    }

    /// The engine refuses a whole batch for one bad message. Halving finds that message, and
    /// stores all before it.
    fn append(&mut self, items: &[Item], messages: &[NewMessage<'_>]) -> Result {
        let [first, .., last] = items else {
            return items.first().map_or(Ok(()), |only| {
                let appended = self.destination.append(messages);
                self.acknowledge(
                    items,
                    &appended.map_err(|error| self.at(only.line, error.into()))?,
                )
            });
        };
        match self.destination.append(messages) {
            Ok(appended) => self.acknowledge(items, &appended),
            Err(error)
                if error.outcome() == Outcome::NotWritten
                    && matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::TooLarge) =>
            {
                let half = items.len() / 2;
                self.append(&items[..half], &messages[..half])?;
                self.append(&items[half..], &messages[half..])
            }
            Err(error) => {
                let lines = format!("{} lines {} to {}", self.name, first.line, last.line);
                Err(Failure::from(error).at(lines))
            }
        }
    }

    fn acknowledge(&mut self, items: &[Item], appended: &[Appended]) -> Result {
        self.stored += items.len() as u64;
        self.bar.set_message(text::counted(self.stored, "message"));
        if !self.acks {
            return Ok(());
        }
        let mut lines = Vec::new();
        for (item, Appended { queue, offset }) in items.iter().zip(appended) {
            lines.extend_from_slice(b"{\"line\":");
            json::number(&mut lines, item.line);
            lines.extend_from_slice(b",\"queue\":");
            json::number(&mut lines, *queue);
            lines.extend_from_slice(b",\"offset\":");
            json::number(&mut lines, *offset);
            lines.extend_from_slice(b"}\n");
        }
        match self.bar.suspend(|| output::write(&lines)) {
            // Status 0 must mean that all was stored, so a closed pipe ends only the printing.
            Err(failure) if failure.status() == Status::Done => self.acks = false,
            written => written?,
        }
        Ok(())
    }

    fn at(&self, line: u64, failure: Failure) -> Failure {
        failure.at(format_args!("{} line {line}", self.name))
    }
}

fn headers(item: &Item) -> Vec<Header<'_>> {
    item.headers.iter().map(|(name, value)| Header { name, value: value.as_deref() }).collect()
}

fn message<'a>(batch: &'a Batch, item: &'a Item, headers: &'a [Header<'a>]) -> NewMessage<'a> {
    let message = NewMessage::from_parts(batch.key(item), batch.value(item)).headers(headers);
    let message = item.tag.as_ref().map_or(message, |tag| message.tag(tag));
    let message = item.timestamp.map_or(message, |millis| message.timestamp(millis));
    item.expires.map_or(message, |millis| message.expires(millis))
}

/// With `compaction.threads` at 0 the store has no thread to sync, expire and compact, so that
/// falls to its host.
struct Upkeep<'a> {
    store: &'a Store,
    last: Instant,
}

impl<'a> Upkeep<'a> {
    const EVERY: Duration = Duration::from_secs(1);

    fn new(store: &'a Store) -> Self {
        Self { store, last: Instant::now() }
    }

    fn run_if_due(&mut self) {
        if self.last.elapsed() >= Self::EVERY && self.store.config().compaction_threads == 0 {
            // The engine warns of a queue's trouble, which need not stop appends to the others.
            let _ = self.store.maintain();
            self.last = Instant::now();
        }
    }
}
