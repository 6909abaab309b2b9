//! `consume`: prints a topic's messages in order.

use std::path::PathBuf;

use super::backend::Backend;
use super::checkpoint::CheckpointFile;
use super::context::Context;
use super::feed::{self, Fed, Feed};
use super::keys::StaleArgs;
use super::parse;
use crate::model::{CheckpointText, ConsumeParams, Moment, Place, StaleParams};
use crate::output::{self, PrintOptions, Printer};
use crate::process::failure::{Failure, Result, Status};
use crate::process::interrupt::Interrupt;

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
    from: Place,

    /// Start at this timestamp: an RFC 3339 time, a date, milliseconds since 1970, or an age
    #[arg(long, value_name = "TIME", conflicts_with = "from")]
    since: Option<Moment>,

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

    /// Join this group, resume from its offsets, and commit there. Without a server this locks the store
    #[arg(long, value_name = "G", conflicts_with_all = ["checkpoint", "queue", "stale"])]
    group: Option<String>,

    #[command(flatten)]
    style: PrintOptions,

    #[command(flatten)]
    freshness: StaleArgs,
}

pub fn run(context: &Context, args: &ConsumeArgs) -> Result {
    let interrupt = Interrupt::catch()?;
    let consume = |backend: &Backend| consume(backend, args, &interrupt);
    let result =
        if args.group.is_some() { context.write(consume) } else { consume(&context.read_long()?) };
    result.map_err(|failure| with_hint(failure, args))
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

fn consume(backend: &Backend, args: &ConsumeArgs, interrupt: &Interrupt) -> Result {
    // A year, a date with no dashes, or seconds since 1970, is also a number of milliseconds.
    if let Some(Moment::At(millis)) = args.since
        && matches!(millis, 1900..2100 | 19_000_101..21_000_101 | 1_000_000_000..4_000_000_000)
    {
        output::eprint("note: --since names a time in early 1970; a number is milliseconds");
    }
    let file = args.checkpoint.as_deref().map(CheckpointFile::new).transpose()?;
    let stale = args.freshness.stale;
    let describe = || backend.describe_topic(&args.topic, StaleParams { stale });
    let saved = file.as_ref().map(|file| file.load(&describe()?.id));
    let params = ConsumeParams {
        queue: args.queue,
        from: args.since.is_none().then_some(args.from),
        since: args.since,
        max: args.max,
        tag: args.tag.clone(),
        follow: args.follow,
        checkpoints: file.is_some(),
        checkpoint: saved.transpose()?.flatten().map(CheckpointText),
        group: args.group.clone(),
        stale,
    };
    let mut feed = feed::open(backend, &args.topic, &params)?;
    if args.follow && args.group.is_some() && matches!(backend, Backend::Local(_)) {
        output::eprint("note: no other process can write the store while a group is followed");
    }
    print(&mut *feed, file.as_ref(), args, interrupt).and(feed.close())
}

/// A position is saved only after its messages have left the process, so none is skipped.
fn print(
    feed: &mut dyn Feed,
    file: Option<&CheckpointFile<'_>>,
    args: &ConsumeArgs,
    interrupt: &Interrupt,
) -> Result {
    let mut printer = Printer::new(args.style);
    loop {
        let fed = feed.feed(&mut printer);
        if !matches!(fed, Ok(Fed::Partial)) {
            let flushed = printer.flush();
            match fed.and_then(|fed| flushed.map(|()| fed))? {
                Fed::Batch(checkpoint) => match file.zip(checkpoint) {
                    Some((file, checkpoint)) => file.save(&checkpoint)?,
                    None if args.group.is_some() => feed.commit()?,
                    None => {}
                },
                Fed::End => return Ok(()),
                Fed::Partial | Fed::Pause => {}
            }
            if interrupt.requested() {
                return if args.follow || feed.is_finished()? { Ok(()) } else { interrupt.check() };
            }
        }
    }
}
