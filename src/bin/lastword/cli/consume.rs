//! `consume`: prints a topic's messages in order.

use std::path::PathBuf;
use std::time::Duration;

use lastword::{Checkpoint, Consumer, ErrorKind, ReadOptions, Seek, Store, Topic};

use super::checkpoint::CheckpointFile;
use super::context::Context;
use super::parse::{self, TimeArg};
use crate::output::{self, PrintOptions, Printer};
use crate::process::failure::{Failure, Result, Status};
use crate::process::interrupt::{self, Interrupt};

/// The most messages that are printed between two saves of the checkpoint.
const POLL_MESSAGES: usize = 50_000;

/// Print messages in order, up to the end as it was at the start
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword consume prices --follow
  lastword consume prices --queue 3 --from 1200 --max 10
  lastword consume prices --since 2h --format csv
  lastword consume prices --checkpoint prices.checkpoint
  lastword consume prices --group billing")]
pub struct ConsumeArgs {
    /// The topic's name
    topic: String,

    /// Only this queue
    #[arg(long, value_name = "Q")]
    queue: Option<u32>,

    /// Where to start: earliest, latest, or an offset of one queue
    #[arg(long, value_name = "START", value_parser = parse::start, default_value = "earliest")]
    from: Seek,

    /// Start at this timestamp: an RFC 3339 time, a date, milliseconds since 1970, or an age
    #[arg(long, value_name = "TIME", value_parser = parse::time, conflicts_with = "from")]
    since: Option<TimeArg>,

    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    max: Option<usize>,

    /// Only messages with this tag
    #[arg(long)]
    tag: Option<String>,

    /// Do not stop at the end, but wait for new messages
    #[arg(long)]
    follow: bool,

    /// Resume from this file if it is there, and save the place in it
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,

    /// Join this group, resume from its offsets, and commit there. This locks the store
    #[arg(long, value_name = "G", conflicts_with_all = ["checkpoint", "queue"])]
    group: Option<String>,

    #[command(flatten)]
    style: PrintOptions,
}

pub fn run(context: &Context, args: &ConsumeArgs) -> Result {
    let interrupt = Interrupt::catch()?;
    let consume = |store: &Store| {
        let mut session = ConsumeSession::open(context, store, args)?;
        let printed = session.print(&interrupt);
        printed.and(session.consumer.close().map_err(Failure::from))
    };
    let result =
        if args.group.is_some() { context.write(consume) } else { consume(&context.read()?) };
    result.map_err(|failure| with_hint(failure, args))
}

pub fn check_start(start: Seek, queue: Option<u32>, topic: &Topic) -> Result {
    if matches!(start, Seek::Offset(_)) && queue.is_none() && topic.queues()?.len() > 1 {
        return Err(Failure::usage("an offset belongs to one queue: pass --queue"));
    }
    Ok(())
}

fn with_hint(failure: Failure, args: &ConsumeArgs) -> Failure {
    let topic = &args.topic;
    let step = match (&args.checkpoint, &args.group) {
        _ if failure.status != Status::PositionLost => return failure,
        (Some(path), _) => format!("remove {}", path.display()),
        (_, Some(group)) => format!("run \"lastword group reset {group} {topic} --to earliest\""),
        _ => "start again".to_owned(),
    };
    failure.and(format_args!("to do so, discard what was read and {step}"))
}

struct ConsumeSession<'a> {
    args: &'a ConsumeArgs,
    consumer: Consumer,
    file: Option<CheckpointFile<'a>>,
    /// The checkpoint that was last saved or committed.
    saved: Option<Checkpoint>,
}

impl<'a> ConsumeSession<'a> {
    fn open(context: &Context, store: &Store, args: &'a ConsumeArgs) -> Result<Self> {
        let topic = store.topic(&args.topic)?;
        check_start(args.from, args.queue, &topic)?;
        // A year, a date with no dashes, or seconds since 1970, is also a number of milliseconds.
        if let Some(TimeArg::At(millis)) = args.since
            && matches!(millis, 1900..2100 | 19_000_101..21_000_101 | 1_000_000_000..4_000_000_000)
        {
            output::eprint("note: --since names a time in early 1970; a number is milliseconds");
        }
        let start = args.since.map_or(args.from, |time| Seek::Time(time.millis(store.now())));
        let mut options = topic.consumer().start_at(start).tags(&args.tag);
        let file = args.checkpoint.as_deref().map(|path| CheckpointFile::new(path, &context.dir));
        let file = file.transpose()?;
        let saved = file.as_ref().map(|file| file.load(&topic)).transpose()?.flatten();
        if let Some(checkpoint) = &saved {
            options = options.checkpoint(checkpoint.clone());
        }
        if let Some(queue) = args.queue {
            options = options.queues([queue]);
        }
        if let Some(group) = &args.group {
            options = options.join(group, &format!("lastword-{}", std::process::id()));
        }
        Ok(Self { args, consumer: options.open()?, file, saved })
    }

    fn print(&mut self, interrupt: &Interrupt) -> Result {
        self.check_positions()?;
        // Fail before anything is printed if the checkpoint cannot be saved.
        self.save()?;
        if self.args.follow && self.args.group.is_some() {
            output::eprint("note: no other process can write the store while a group is followed");
        }
        let mut printer = Printer::new(self.args.style);
        let (mut left, mut first_damage) = (self.args.max.unwrap_or(usize::MAX), None);
        printer.flush()?;
        while left > 0 && !interrupt.requested() {
            let polled = match self.consumer.poll(left.min(POLL_MESSAGES), Duration::ZERO) {
                Ok(polled) => polled,
                Err(error) => {
                    match (error.kind(), &first_damage) {
                        (ErrorKind::Stale, _) => self.consumer.topic().refresh()?,
                        // Damage in one queue ends the command only when a poll reports damage
                        // again: by then the others have nothing left to print, or are damaged too.
                        (ErrorKind::Damaged, None) => first_damage = Some(Failure::from(error)),
                        _ => return Err(error.into()),
                    }
                    continue;
                }
            };
            polled.iter().try_for_each(|message| printer.print(message))?;
            printer.flush()?;
            self.save()?;
            left -= polled.len();
            if polled.is_caught_up() && left > 0 {
                if !self.args.follow {
                    return first_damage.map_or(Ok(()), Err);
                }
                std::thread::sleep(interrupt::POLL);
                self.consumer.topic().refresh()?;
            }
        }
        first_damage.map_or(Ok(()), Err)?;
        if self.args.follow || left == 0 { Ok(()) } else { interrupt.check() }
    }

    /// A lost position invalidates all that was read, so it is reported before more is printed.
    fn check_positions(&self) -> Result {
        for mut position in self.consumer.checkpoint().positions() {
            let queue = self.consumer.topic().queue(position.queue())?;
            match queue.read_from(&mut position, ReadOptions::default().max_messages(1)) {
                Err(error) if error.kind() == ErrorKind::PositionLost => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    /// Saves the checkpoint. The caller has flushed all that was polled, so no message is skipped.
    fn save(&mut self) -> Result {
        let reached = self.consumer.checkpoint();
        // With --queue, the saved positions of the other queues stay as they were.
        let others = self.saved.as_ref().filter(|_| self.args.queue.is_some());
        let mut checkpoint = others.unwrap_or(&reached).clone();
        reached.positions().try_for_each(|position| checkpoint.set(position))?;
        if self.saved.as_ref() == Some(&checkpoint) {
            return Ok(());
        }
        if let Some(file) = &self.file {
            file.save(&checkpoint)?;
        } else if self.args.group.is_some() {
            self.consumer.commit()?;
        }
        self.saved = Some(checkpoint);
        Ok(())
    }
}
