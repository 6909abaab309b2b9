//! `group …`: groups with stored offsets.

use lastword::{ErrorKind, GroupDescription, GroupInfo, GroupQueue, Seek, Store};
use serde_json::{Value, json};

use super::context::Context;
use super::parse::{self, TimeArg};
use crate::output::text::TextTable;
use crate::output::{self, terminal, text};
use crate::process::failure::Result;

/// Create, list, describe, reset and delete groups of consumers
#[derive(clap::Subcommand)]
pub enum GroupCommand {
    /// Create a group
    #[command(after_help = "\
Examples:
  lastword group create billing
  lastword consume orders --group billing")]
    Create {
        /// 3 to 128 of A-Z a-z 0-9 _ -, or any name under group.names=any
        group: String,
    },
    /// List the groups
    #[command(after_help = "Examples:\n  lastword group list --topic orders")]
    List {
        /// Only those that read this topic
        #[arg(long, value_name = "T")]
        topic: Option<String>,
        /// Print one JSON object for each group
        #[arg(long)]
        json: bool,
    },
    /// Show a group's offset and lag in each queue, and any position that is lost
    #[command(after_help = "Examples:\n  lastword group describe billing")]
    Describe {
        /// The group's name
        group: String,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    Reset(ResetArgs),
    /// Delete a group and its offsets
    #[command(after_help = "Examples:\n  lastword group delete billing")]
    Delete {
        /// The group's name
        group: String,
    },
}

/// Move a group's offsets in a topic
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword group reset billing orders --to earliest
  lastword group reset billing orders --to 2024-05-01 --dry-run
  lastword group reset billing orders --queue 3 --to 1200")]
pub struct ResetArgs {
    /// The group's name
    group: String,
    /// The topic's name
    topic: String,

    /// earliest, latest, an offset of one queue, an RFC 3339 time, a date, or an age such as 2h
    #[arg(long, value_name = "PLACE", value_parser = reset_target)]
    to: ResetTarget,

    /// Only this queue
    #[arg(long, value_name = "Q")]
    queue: Option<u32>,

    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy)]
enum ResetTarget {
    Seek(Seek),
    Time(TimeArg),
}

/// A bare number is an offset.
fn reset_target(text: &str) -> Result<ResetTarget, &'static str> {
    let time = || parse::time(text).ok().filter(|_| !text.starts_with('-')).map(ResetTarget::Time);
    parse::start(text).ok().map(ResetTarget::Seek).or_else(time).ok_or(
        "expected earliest, latest, an offset, an RFC 3339 time, a date, or an age such as 2h",
    )
}

pub fn run(context: &Context, command: GroupCommand) -> Result {
    match command {
        GroupCommand::Create { group } => {
            context.write(|store| Ok(store.group(&group)?.create()?))?;
            output::print(format_args!("created group {group:?}"))
        }
        GroupCommand::List { topic, json } => list(&context.read()?, topic.as_deref(), json),
        GroupCommand::Describe { group, json } => describe(context, &group, json),
        GroupCommand::Reset(args) if args.dry_run => output::print(reset(&context.read()?, &args)?),
        GroupCommand::Reset(args) => output::print(context.write(|store| reset(store, &args))?),
        GroupCommand::Delete { group } => {
            context.write(|store| Ok(store.group(&group)?.delete()?))?;
            output::print(format_args!("deleted group {group:?}"))
        }
    }
}

fn list(store: &Store, topic: Option<&str>, json: bool) -> Result {
    let mut groups = store.groups()?;
    if let Some(name) = topic {
        store.topic(name)?;
        groups.retain(|group| group.topics.iter().any(|read| read == name));
    }
    if json {
        return groups.iter().try_for_each(|group| output::print_json(&info_as_json(group)));
    }
    let mut table = TextTable::new(&["group", "created", "state", "topics"]).names_first();
    for group in &groups {
        let (name, topics) = (quote_if_needed(&group.name), group.topics.join(", "));
        table.row(&[&name, &origin(group), &state(group), &topics]);
    }
    output::print(table)
}

/// An error in one queue is printed with the rest, and then decides the exit status.
fn describe(context: &Context, name: &str, json: bool) -> Result {
    let group = context.read_with_retries(|store| {
        let group = store.group(name)?.describe()?;
        let stale = group.trouble().filter(|error| error.kind() == ErrorKind::Stale).cloned();
        stale.map_or(Ok(group), Err)
    })?;
    if json { output::print_json(&as_json(&group)) } else { output::print(as_text(&group)) }?;
    group.trouble().map_or(Ok(()), |error| Err(error.clone().into()))
}

/// Returns the summary to print.
fn reset(store: &Store, args: &ResetArgs) -> Result<String> {
    let topic = store.topic(&args.topic)?;
    let to = match args.to {
        ResetTarget::Seek(seek) => seek,
        ResetTarget::Time(time) => Seek::Time(time.millis(store.now())),
    };
    super::consume::check_start(to, args.queue, &topic)?;
    let reset = store.group(&args.group)?.plan_reset(topic.name(), args.queue, to)?;
    let mut table = TextTable::new(&["queue", "from", "to"]).names_first();
    for step in reset.queues() {
        table.row(&[&step.queue, &or_blank(step.from), &step.to]);
    }
    if args.dry_run {
        return Ok(format!("{table}\nthis was a dry run: nothing was changed"));
    }
    reset.apply()?;
    Ok(table.to_string())
}

fn or_blank(number: Option<u64>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}

fn origin(group: &GroupInfo) -> &'static str {
    if group.auto_created { "automatically" } else { "on request" }
}

fn state(group: &GroupInfo) -> String {
    let idle = |since| format!("idle since {}", text::time(since));
    group.idle_since.map_or("in use".into(), idle) + if group.lost { ", position lost" } else { "" }
}

/// Quotes a name that could be mistaken for another, or act on a terminal. Clients choose names.
fn quote_if_needed(name: &str) -> String {
    let quoted = format!("{name:?}");
    let plain = quoted.len() == name.len() + 2 && !name.is_empty() && !name.contains(' ');
    if plain { name.into() } else { quoted }
}

fn as_text(GroupDescription { info, queues, .. }: &GroupDescription) -> String {
    let headline = format!("group {:?}, created {}, {}", info.name, origin(info), state(info));
    if queues.is_empty() {
        return format!("{headline}\nit has no offsets");
    }
    let mut table = TextTable::new(&["topic", "queue", "offset", "end", "lag", ""]).names_first();
    for queue in queues {
        let note = match queue {
            GroupQueue { lost: true, .. } => "position lost: rebuild, after a reset".to_owned(),
            GroupQueue { lag: None, .. } => "the queue cannot be read".to_owned(),
            _ => terminal::escape(queue.metadata.as_bytes(), &[]),
        };
        let [offset, end, lag] = [queue.offset, queue.end, queue.lag].map(or_blank);
        table.row(&[&queue.topic, &queue.queue, &offset, &end, &lag, &note]);
    }
    format!("{headline}\n\n{table}")
}

fn info_as_json(group: &GroupInfo) -> Value {
    json!({
        "group": group.name,
        "auto_created": group.auto_created,
        "topics": group.topics,
        "idle_since": group.idle_since,
        "lost": group.lost,
    })
}

fn as_json(group: &GroupDescription) -> Value {
    let queue = |queue: &GroupQueue| {
        json!({
            "topic": queue.topic,
            "queue": queue.queue,
            "offset": queue.offset,
            "end": queue.end,
            "lag": queue.lag,
            "lost": queue.lost,
            "metadata": queue.metadata,
        })
    };
    let mut object = info_as_json(&group.info);
    object["queues"] = group.queues.iter().map(queue).collect();
    object["trouble"] = json!(group.trouble().map(ToString::to_string));
    object
}
