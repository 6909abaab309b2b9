//! `put`, `delete` and `get`: one key of a table.

use std::ffi::OsString;
use std::time::Duration;

use lastword::{Appended, AsOf, Condition, Header, NewMessage};

use super::context::Context;
use super::destination::Destination;
use super::parse::{self, NameValue, TimeArg};
use crate::output::{self, PrintOptions, Printer, terminal};
use crate::process::failure::{Failure, Result, Status};

#[derive(clap::Args)]
pub struct KeyArgs {
    /// The topic's name
    pub topic: String,

    /// The key. Put -- before a key or value that starts with a dash
    #[arg(allow_negative_numbers = true)]
    pub key: OsString,

    /// The key's queue, for a topic with manual routing
    #[arg(long, value_name = "Q")]
    pub queue: Option<u32>,
}

#[derive(clap::Args)]
struct VersionArgs {
    /// The message's timestamp, in milliseconds since 1970 [default: now]
    #[arg(long, value_name = "MS", allow_negative_numbers = true)]
    timestamp: Option<i64>,

    /// Only if the timestamp is above that of the key's latest message, a tombstone included
    #[arg(long, requires = "timestamp", conflicts_with = "if_offset")]
    if_newer: bool,
}

impl VersionArgs {
    fn apply<'a>(&self, message: NewMessage<'a>) -> NewMessage<'a> {
        let message = self.timestamp.map_or(message, |timestamp| message.timestamp(timestamp));
        if self.if_newer { message.when(Condition::Newer) } else { message }
    }
}

/// Set a key's value, and print the message's queue and offset
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword put prices AAPL 191.4
  lastword put locks nightly-job host-7 --if-absent --ttl 10m
  lastword put counters visits 42 --if-offset 7
  lastword put stock sku-9 12 --timestamp 1714521600000 --if-newer")]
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
    #[arg(long, conflicts_with_all = ["if_offset", "if_newer"])]
    if_absent: bool,

    #[command(flatten)]
    version: VersionArgs,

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
    let message = args.version.apply(NewMessage::new(key, value).headers(&headers));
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

    #[command(flatten)]
    version: VersionArgs,
}

pub fn delete(context: &Context, args: &DeleteArgs) -> Result {
    let tombstone = args.version.apply(NewMessage::tombstone(args.target.key.as_encoded_bytes()));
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
#[command(after_help = "\
Examples:
  lastword get prices AAPL
  lastword get prices AAPL --json
  lastword get prices AAPL --at 2024-05-01T12:00:00Z")]
pub struct GetArgs {
    #[command(flatten)]
    target: KeyArgs,

    /// Print the whole message as JSON
    #[arg(long)]
    json: bool,

    /// The value as of this time of append: a time, a date, milliseconds since 1970, or an age such
    /// as 2h. Exit status 4 if compaction may have removed it
    #[arg(long, value_name = "TIME", value_parser = parse::time, allow_negative_numbers = true)]
    at: Option<TimeArg>,
}

pub fn get(context: &Context, GetArgs { target, json, at }: &GetArgs) -> Result {
    let KeyArgs { topic, key, queue } = target;
    let found = context.read_with_retries(|store| {
        let moment = at.map(|at| AsOf::Time(at.millis(store.now())));
        let (topic, key) = (store.topic(topic)?, key.as_encoded_bytes());
        match (queue.map(|number| topic.queue(number)).transpose()?, moment) {
            (Some(queue), Some(moment)) => queue.get_as_of(key, moment),
            (Some(queue), None) => queue.get(key),
            (None, Some(moment)) => topic.get_as_of(key, moment),
            (None, None) => topic.get(key),
        }
    })?;
    let text = if at.is_some() {
        format!("had no key {key:?} then")
    } else {
        format!("has no key {key:?}")
    };
    let absent = || Failure::new(Status::NotMet, format!("topic {topic:?} {text}"));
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
