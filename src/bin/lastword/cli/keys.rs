//! `put`, `delete`, `get` and `table`: a topic as a table.

use std::ffi::OsString;
use std::time::Duration;

use lastword::{Appended, Condition, ErrorKind, Header, NewMessage, Queue};

use super::context::{Context, STALE_RETRIES};
use super::destination::Destination;
use super::parse::{self, NameValue};
use crate::output::{self, PrintOptions, Printer, terminal};
use crate::process::failure::{Failure, Result, Status};

/// How much of a table with unsynced messages is read before any of it is printed.
const READ_AHEAD_BYTES: usize = 32 << 20;

#[derive(clap::Args)]
struct KeyArgs {
    /// The topic's name
    topic: String,

    /// The key. Put -- before a key or value that starts with a dash
    #[arg(allow_negative_numbers = true)]
    key: OsString,

    /// The key's queue, for a topic with manual routing
    #[arg(long, value_name = "Q")]
    queue: Option<u32>,
}

/// Set a key's value, and print the message's queue and offset
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword put prices AAPL 191.4
  lastword put locks nightly-job host-7 --if-absent --ttl 10m
  lastword put counters visits 42 --if-offset 7")]
pub struct PutArgs {
    #[command(flatten)]
    target: KeyArgs,

    /// The value, which may be empty
    #[arg(allow_negative_numbers = true)]
    value: OsString,

    /// Only if the key's latest message has this offset
    #[arg(long, value_name = "N")]
    if_offset: Option<u64>,

    /// Only if the key has no value
    #[arg(long, conflicts_with = "if_offset")]
    if_absent: bool,

    /// Delete the key after this long, such as 30s or 7d
    #[arg(long, value_name = "TIME", value_parser = lastword::parse_duration)]
    ttl: Option<Duration>,

    /// Give the message a tag
    #[arg(long)]
    tag: Option<String>,

    /// Give the message a header
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = parse::header)]
    headers: Vec<NameValue>,
}

pub fn put(context: &Context, args: &PutArgs) -> Result {
    let headers: Vec<_> =
        args.headers.iter().map(|(name, value)| Header::new(name, value)).collect();
    let (key, value) = (args.target.key.as_encoded_bytes(), args.value.as_encoded_bytes());
    let message = NewMessage::new(key, value).headers(&headers);
    let message = args.tag.as_ref().map_or(message, |tag| message.tag(tag));
    let message = args.ttl.map_or(message, |ttl| message.ttl(ttl));
    let absent = args.if_absent.then_some(Condition::Absent);
    let condition = args.if_offset.map(Condition::Offset).or(absent);
    append(context, &args.target, condition.map_or(message, |condition| message.when(condition)))
}

/// Delete a key, and print the tombstone's queue and offset
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword delete prices TWTR")]
pub struct DeleteArgs {
    #[command(flatten)]
    target: KeyArgs,

    /// Only if the key's latest message has this offset
    #[arg(long, value_name = "N")]
    if_offset: Option<u64>,
}

pub fn delete(context: &Context, args: &DeleteArgs) -> Result {
    let tombstone = NewMessage::tombstone(args.target.key.as_encoded_bytes());
    let if_offset = |offset| tombstone.when(Condition::Offset(offset));
    append(context, &args.target, args.if_offset.map_or(tombstone, if_offset))
}

fn append(context: &Context, target: &KeyArgs, message: NewMessage<'_>) -> Result {
    let appended = context.write(|store| {
        Ok(Destination::new(store.topic(&target.topic)?, target.queue)?.append(&[message])?)
    })?;
    let Appended { queue, offset } = appended[0];
    output::print(format_args!("{{\"queue\":{queue},\"offset\":{offset}}}"))
}

/// Print a key's latest value
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword get prices AAPL\n  lastword get prices AAPL --json")]
pub struct GetArgs {
    #[command(flatten)]
    target: KeyArgs,

    /// Print the whole message as JSON
    #[arg(long)]
    json: bool,
}

pub fn get(context: &Context, GetArgs { target, json }: &GetArgs) -> Result {
    let KeyArgs { topic, key, queue } = target;
    let found = context.read_with_retries(|store| match *queue {
        Some(number) => store.topic(topic)?.queue(number)?.get(key.as_encoded_bytes()),
        None => store.topic(topic)?.get(key.as_encoded_bytes()),
    })?;
    let absent = || Failure::new(Status::NotMet, format!("topic {topic:?} has no key {key:?}"));
    let message = found.ok_or_else(absent)?;
    let value = message.value().unwrap_or_default();
    if *json {
        let mut printer = Printer::new(PrintOptions::default());
        printer.print(message.as_ref()).and_then(|()| printer.flush())
    } else if output::is_terminal() {
        output::print(terminal::escape(value, &['\n', '\t']))
    } else {
        output::write(&[value, b"\n"].concat())
    }
}

/// Print the latest message of every live key, in no promised order
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword table prices
  lastword table settings --prefix db/ --format csv > db.csv")]
pub struct TableArgs {
    /// The topic's name
    topic: String,

    /// Only keys that start with this
    #[arg(long, value_name = "P", default_value = "", hide_default_value = true)]
    prefix: OsString,

    #[command(flatten)]
    style: PrintOptions,
}

/// A scan that a writer makes stale starts again, as long as nothing has been printed.
pub fn table(context: &Context, args: &TableArgs) -> Result {
    let mut retries = 0..STALE_RETRIES;
    loop {
        let (topic, mut printer) = (context.read()?.topic(&args.topic)?, Printer::new(args.style));
        // A writer that recovers from a kill moves unsynced messages out of the files that are
        // held.
        let unsynced = |queue: &Queue| queue.offsets().is_ok_and(|at| at.synced < at.end);
        if topic.queues()?.iter().any(unsynced) {
            printer.delay_first_flush(READ_AHEAD_BYTES);
        }
        let mut is_stale = false;
        let printed =
            topic.snapshot()?.scan().prefix(args.prefix.as_encoded_bytes()).try_for_each(|row| {
                is_stale = row.as_ref().is_err_and(|error| error.kind() == ErrorKind::Stale);
                printer.print(row?.as_ref())
            });
        if !is_stale || printer.has_flushed() || retries.next().is_none() {
            return printed.and(printer.flush());
        }
    }
}
