//! `group …`: groups with stored offsets.

use super::backend::Backend;
use super::context::{Context, retry_if_stale};
use crate::model::{GroupListParams, GroupQueueReport, GroupReport, GroupSummary, MemberReport};
use crate::model::{Kind, Place, Reset};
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
    /// Show a group's members, its offset and lag in each queue, and any position that is lost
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
    #[arg(long, value_name = "PLACE")]
    to: Place,

    /// Only this queue
    #[arg(long, value_name = "Q")]
    queue: Option<u32>,

    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(context: &Context, command: GroupCommand) -> Result {
    match command {
        GroupCommand::Create { group } => {
            context.write(|backend| backend.create_group(&group))?;
            output::print(format_args!("created group {group:?}"))
        }
        GroupCommand::List { topic, json } => list(&context.read()?, topic, json),
        GroupCommand::Describe { group, json } => describe(context, &group, json),
        GroupCommand::Reset(args) if args.dry_run => output::print(reset(&context.read()?, args)?),
        GroupCommand::Reset(args) => output::print(context.write(|backend| reset(backend, args))?),
        GroupCommand::Delete { group } => {
            context.write(|backend| backend.delete_group(&group))?;
            output::print(format_args!("deleted group {group:?}"))
        }
    }
}

fn list(backend: &Backend, topic: Option<String>, json: bool) -> Result {
    let groups = backend.groups(&GroupListParams { topic, lag: false })?.groups;
    if json {
        return groups.iter().try_for_each(output::print_json);
    }
    let mut table = TextTable::new(&["group", "created", "state", "topics"]).names_first();
    for group in &groups {
        let (name, topics) = (quote_if_needed(&group.group), group.topics.join(", "));
        table.row(&[&name, &origin(group), &state(group), &topics]);
    }
    output::print(table)
}

/// An error in one queue is printed with the rest, and then decides the exit status.
fn describe(context: &Context, name: &str, json: bool) -> Result {
    let group = retry_if_stale(|| {
        let group = context.read()?.describe_group(name)?;
        if group.trouble.trouble_kind == Some(Kind::Store(lastword::ErrorKind::Stale)) {
            group.trouble.check()?;
        }
        Ok(group)
    })?;
    if json { output::print_json(&group) } else { output::print(as_text(&group)) }?;
    Ok(group.trouble.check()?)
}

/// Returns the summary to print.
fn reset(
    backend: &Backend,
    ResetArgs { group, topic, to, queue, dry_run }: ResetArgs,
) -> Result<String> {
    let mut table = TextTable::new(&["queue", "from", "to"]).names_first();
    for step in backend.reset_group(&group, &Reset { topic, to, queue, dry_run })?.queues {
        table.row(&[&step.queue, &or_blank(step.from), &step.to]);
    }
    Ok(format!("{table}{}", if dry_run { "\nthis was a dry run: nothing was changed" } else { "" }))
}

fn or_blank(number: Option<u64>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}

fn origin(group: &GroupSummary) -> &'static str {
    if group.auto_created { "automatically" } else { "on request" }
}

fn state(group: &GroupSummary) -> String {
    let idle = |since| format!("idle since {}", text::time(since));
    group.idle_since.map_or("in use".into(), idle) + if group.lost { ", position lost" } else { "" }
}

/// Quotes a name that could be mistaken for another, or act on a terminal. Clients choose names.
fn quote_if_needed(name: &str) -> String {
    let quoted = format!("{name:?}");
    let plain = quoted.len() == name.len() + 2 && !name.is_empty() && !name.contains(' ');
    if plain { name.into() } else { quoted }
}

fn as_text(GroupReport { summary, members, queues, .. }: &GroupReport) -> String {
    let mut headline =
        format!("group {:?}, created {}, {}", summary.group, origin(summary), state(summary));
    if !members.is_empty() {
        headline += &format!("\n\n{}", members_table(members));
    }
    if queues.is_empty() {
        return format!("{headline}\nit has no offsets");
    }
    let mut table = TextTable::new(&["topic", "queue", "offset", "end", "lag", ""]).names_first();
    for queue in queues {
        let note = match queue {
            GroupQueueReport { lost: true, .. } => {
                "position lost: rebuild, after a reset".to_owned()
            }
            GroupQueueReport { lag: None, .. } => "the queue cannot be read".to_owned(),
            _ => terminal::escape(queue.metadata.as_bytes(), &[]),
        };
        let [offset, end, lag] = [queue.offset, queue.end, queue.lag].map(or_blank);
        table.row(&[&queue.topic, &queue.queue, &offset, &end, &lag, &note]);
    }
    format!("{headline}\n\n{table}")
}

fn members_table(members: &[MemberReport]) -> TextTable {
    let mut table = TextTable::new(&["member", "client id", "host", "queues"]).names_first();
    for MemberReport { member, client_id, host, assignment } in members {
        let queues = assignment.iter().map(|(topic, queues)| {
            let mut queues = queues.clone();
            queues.sort_unstable();
            format!("{} {}", quote_if_needed(topic), text::number_ranges(&queues))
        });
        let [client_id, host] =
            [client_id, host].map(|it| it.as_deref().map(quote_if_needed).unwrap_or_default());
        table.row(&[
            &quote_if_needed(member),
            &client_id,
            &host,
            &Vec::from_iter(queues).join("; "),
        ]);
    }
    table
}
