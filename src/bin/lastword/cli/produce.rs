//! `produce`: appends a file, or standard input as it arrives.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use lastword::OpenMode;

use super::backend::Backend;
use super::context::Context;
use crate::import::batcher::{BatchItem, BatchReceiver, ImportBatch, ImportLimits, InputEnd};
use crate::import::{ImportOptions, InputKind};
use crate::model::{Ack, AppendParams, StaleParams, TopicDescription, Write};
use crate::output::{self, json, progress, text};
use crate::process::failure::{Failure, Result, Status};
use crate::process::interrupt::{self, Interrupt};

const MAINTAIN_INTERVAL: Duration = Duration::from_secs(1);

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
pub struct ProduceArgs {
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

    /// Skip each line whose timestamp is not above that of its key's latest message, a tombstone
    /// included
    #[arg(long)]
    if_newer: bool,

    #[command(flatten)]
    input: ImportOptions,
}

pub fn run(context: &Context, args: &ProduceArgs) -> Result {
    args.input.check().map_err(Failure::usage)?;
    let interrupt = Interrupt::catch()?;
    let (stored, skipped) = context.write_with(context.running(OpenMode::Existing), |backend| {
        let (topic, params) =
            (&*args.topic, AppendParams { queue: args.queue, if_newer: args.if_newer });
        backend.append(topic, params, &[])?;
        let path = args.file.clone().filter(|path| path.as_os_str() != "-");
        let name = path.as_ref().map_or("standard input".into(), |path| path.display().to_string());
        let (bytes, kind, bar) = open(path.as_deref())
            .map_err(|error| Failure::usage(format!("cannot read {name}: {error}")))?;
        let limits = limits(&backend.describe_topic(topic, StaleParams::default())?, args)?;
        let batches = BatchReceiver::spawn(bytes, kind, path, args.input.clone(), limits)
            .map_err(|error| Failure::other(format!("cannot start a thread: {error}")))?;
        let (acks, stale) = (args.acks, args.if_newer.then_some(0));
        let mut importer =
            Importer { backend, topic, params, name, kind, bar, acks, stored: 0, stale };
        let appended = importer.run(&batches, &interrupt);
        importer.bar.finish_and_clear();
        let stored = text::counted(importer.stored, "message");
        let skipped = |stale| format!(", and skipped {}", text::counted(stale, "stale message"));
        let skipped = importer.stale.map(skipped).unwrap_or_default();
        appended.map_err(|it| it.and(format_args!("stored {stored} before that{skipped}")))?;
        Ok((stored, skipped))
    })?;
    output::eprint(format_args!("stored {stored} in topic {:?}{skipped}", args.topic));
    Ok(())
}

fn limits(topic: &TopicDescription, args: &ProduceArgs) -> Result<ImportLimits> {
    let size = |name| {
        topic
            .settings
            .get::<usize>(name)
            .ok_or_else(|| Failure::other(format!("the topic has no {name}")))
    };
    // JSON may spell one byte with six, and the fields around a message need room too.
    let line_bytes = 6 * size("max.message.bytes")? + (1 << 20);
    if let Some(batch_messages) = args.batch.map(NonZeroUsize::get) {
        // With one more message of the greatest size, this is still within the engine's limit.
        return Ok(ImportLimits { batch_messages, batch_bytes: 32 << 20, line_bytes });
    }
    // A queue's share of a batch is never split, so a large one would overrun small segments.
    let open = topic.queues.iter().filter(|queue| !queue.sealed).count();
    let share = (size("segment.bytes")? / 2).max(8 << 10);
    let bytes = share.saturating_mul(if args.queue.is_some() { 1 } else { open }).min(4 << 20);
    Ok(ImportLimits { batch_messages: 10_000, batch_bytes: bytes, line_bytes })
}

/// Opens a file, or else standard input, with the progress bar that suits it.
fn open(path: Option<&Path>) -> io::Result<(Box<dyn Read + Send>, InputKind, ProgressBar)> {
    if path.is_none() && io::stdin().is_terminal() {
        output::eprint("reading standard input; end it with Ctrl-D");
        return Ok((Box::new(io::stdin()), InputKind::Pipe, ProgressBar::hidden()));
    }
    let Some(mut file) = path.map(File::open).transpose()?.or_else(stdin_as_file) else {
        return Ok((Box::new(io::stdin()), InputKind::Pipe, progress::spinner("producing")));
    };
    let (kind, bar) = match file.metadata()? {
        found if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        found if found.is_file() => {
            // The shell may have read a part of standard input already.
            let left = found.len().saturating_sub(file.stream_position().unwrap_or(0));
            (InputKind::File, progress::bytes("producing", left))
        }
        _ => (InputKind::Pipe, progress::spinner("producing")),
    };
    Ok((Box::new(bar.wrap_read(file)), kind, bar))
}

#[cfg(unix)]
fn stdin_as_file() -> Option<File> {
    std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned().ok().map(File::from)
}

#[cfg(not(unix))]
fn stdin_as_file() -> Option<File> {
    None
}

struct Importer<'a> {
    backend: &'a Backend,
    topic: &'a str,
    params: AppendParams,
    name: String,
    kind: InputKind,
    bar: ProgressBar,
    acks: bool,
    stored: u64,
    /// With `--if-newer`, how many lines were skipped.
    stale: Option<u64>,
}

impl Importer<'_> {
    fn run(&mut self, batches: &BatchReceiver, interrupt: &Interrupt) -> Result {
        let (mut batch, mut maintained) = (ImportBatch::default(), Instant::now());
        loop {
            let stopping = interrupt.requested();
            let end = batches.recv(&mut batch, interrupt::POLL);
            self.append(&batch.items, &batch.writes())?;
            match end {
                // Ctrl-C also kills the pipe's writer, perhaps in the middle of a line. Only this
                // thread can tell: the signal's handler runs on it, and may have had to wait for a
                // sync to end.
                Some(InputEnd::PipeClosed(_)) if interrupt.requested() => return Ok(()),
                Some(InputEnd::PipeClosed(resume)) => _ = resume.send(()),
                Some(InputEnd::Finished(end)) => {
                    return end.map_err(|bad| self.at(bad.line, Failure::usage(bad.cause)));
                }
                // A signal is the normal way to end a pipe, but it leaves a file unfinished.
                None if stopping && self.kind == InputKind::Pipe => return Ok(()),
                None if stopping => return interrupt.check(),
                None => {}
            }
            if maintained.elapsed() >= MAINTAIN_INTERVAL {
                self.backend.maintain_if_unattended();
                maintained = Instant::now();
            }
        }
    }

    /// The engine refuses a whole batch for one bad message, and a server one that is too large.
    /// Bisecting finds the message that is to blame, and stores all those before it.
    fn append(&mut self, items: &[BatchItem], messages: &[Write<'_>]) -> Result {
        let (Some(first), Some(last)) = (items.first(), items.last()) else { return Ok(()) };
        match self.backend.append(self.topic, self.params, messages) {
            Ok(appended) => return self.acknowledge(items, &appended),
            Err(failure) if items.len() == 1 => return Err(self.at(first.line, failure)),
            Err(failure) if failure.is_bad_input() => {}
            Err(failure) => {
                return Err(
                    failure.at(format_args!("{} lines {} to {}", self.name, first.line, last.line))
                );
            }
        }
        let half = items.len() / 2;
        self.append(&items[..half], &messages[..half])?;
        self.append(&items[half..], &messages[half..])
    }

    fn acknowledge(&mut self, items: &[BatchItem], appended: &[Ack]) -> Result {
        let stored = appended.iter().filter(|ack| matches!(ack, Ack::Stored { .. })).count();
        self.stored += stored as u64;
        self.stale = self.stale.map(|stale| stale + (items.len() - stored) as u64);
        self.bar.set_message(text::counted(self.stored, "message"));
        if !self.acks {
            return Ok(());
        }
        let mut lines = Vec::new();
        for (item, appended) in items.iter().zip(appended) {
            let mut ack = json::LineWriter::new(&mut lines);
            ack.field("line", &item.line);
            match appended {
                Ack::Stored { queue, offset } => ack.field("queue", queue).field("offset", offset),
                Ack::Skipped { stale } => ack.field("stale", stale),
            }
            .end();
        }
        match self.bar.suspend(|| output::write(&lines)) {
            // Status 0 must mean that all was stored, so a closed pipe ends only the printing.
            Err(failure) if failure.status == Status::Done => self.acks = false,
            written => written?,
        }
        Ok(())
    }

    fn at(&self, line: u64, failure: Failure) -> Failure {
        failure.at(format_args!("{} line {line}", self.name))
    }
}
