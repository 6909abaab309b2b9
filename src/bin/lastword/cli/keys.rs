//! `put`, `delete` and `get`: one key of a table.

use std::ffi::OsString;
use std::time::Duration;

use lastword::Condition;

use super::context::{Context, retry_if_stale};
use super::parse::{self, NameValue};
use crate::model::{AppendParams, LookupParams, Moment, Write};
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

#[derive(clap::Args, Clone, Copy)]
pub struct StaleArgs {
    /// In a cluster, take what a replica has, which may be out of date but needs no majority
    #[arg(long)]
    pub stale: bool,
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
    /// A tombstone for the key, on the condition that these flags or `if_offset` give.
    fn write<'a>(&self, target: &'a KeyArgs, if_offset: Option<u64>) -> Write<'a> {
        let condition =
            if_offset.map(Condition::Offset).or(self.if_newer.then_some(Condition::Newer));
        let key = Some(target.key.as_encoded_bytes().into());
        Write { key, timestamp: self.timestamp, condition, ..Write::default() }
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
    let headers =
        args.headers.iter().cloned().map(|(name, value)| (name.into(), Some(value.into())));
    let write = args.version.write(&args.target, args.if_offset);
    let write = Write {
        value: Some(args.value.as_encoded_bytes().into()),
        tag: args.tag.as_ref().map(Into::into),
        headers: headers.collect(),
        ttl: args.ttl,
        condition: write.condition.or(args.if_absent.then_some(Condition::Absent)),
        ..write
    };
    append(context, &args.target, write)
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
    append(context, &args.target, args.version.write(&args.target, args.if_offset))
}

fn append(context: &Context, target: &KeyArgs, write: Write<'_>) -> Result {
    let params = AppendParams { queue: target.queue, if_newer: false };
    let acks = context.write(|backend| backend.append(&target.topic, params, &[write]))?;
    acks.iter().try_for_each(output::print_json)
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
    #[arg(long, value_name = "TIME", allow_negative_numbers = true)]
    at: Option<Moment>,

    #[command(flatten)]
    freshness: StaleArgs,
}

pub fn get(context: &Context, GetArgs { target, json, at, freshness }: &GetArgs) -> Result {
    let KeyArgs { topic, key, queue } = target;
    let params = LookupParams { key: key.into(), queue: *queue, at: *at, stale: freshness.stale };
    let found = retry_if_stale(|| context.read()?.get(topic, &params))?;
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
        message.print(&mut printer).and_then(|()| printer.flush())
    } else if output::is_terminal() {
        output::print(terminal::escape(value, &['\n', '\t']))
    } else {
        output::write(&[value, b"\n"].concat())
    }
}
