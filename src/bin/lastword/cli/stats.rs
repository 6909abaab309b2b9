//! `stats`: sizes, counts, and why a queue is not more compacted than it is.

use std::collections::BTreeMap;

use super::context::Context;
use super::diagrams;
use super::keys::StaleArgs;
use crate::model::{Problem, QueueReport, StatsParams, StoreReport, TopicEntry, TopicReport};
use crate::output::text::TextTable;
use crate::output::{self, progress, text};
use crate::process::failure::Result;

/// Show sizes, counts and health, and why anything is not compacted yet
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword stats
  lastword stats prices
  lastword stats prices --json")]
pub struct StatsArgs {
    /// The topic to show queue by queue [default: a line for every topic]
    topic: Option<String>,

    /// Print a JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    freshness: StaleArgs,
}

/// An error in one queue is printed with the rest, and then decides the exit status.
pub fn run(context: &Context, args: &StatsArgs) -> Result {
    let (backend, spinner) = (context.read()?, progress::spinner("counting"));
    let stale = args.freshness.stale;
    let Some(name) = &args.topic else {
        let report = backend.store_stats(StatsParams { segments: false, stale })?;
        drop(spinner);
        if args.json { output::print_json(&report) } else { output::print(topic_table(&report)) }?;
        report.topics.iter().try_for_each(|entry| match entry {
            TopicEntry::Open(topic) => topic.check(),
            TopicEntry::Failing(topic) => Err(Problem::new(topic.trouble_kind, &topic.trouble)),
        })?;
        return Ok(report.trouble.check()?);
    };
    let report = backend.topic_stats(name, StatsParams { segments: !args.json, stale })?;
    drop(spinner);
    if args.json { output::print_json(&report) } else { output::print(as_text(&report)) }?;
    Ok(report.check()?)
}

fn topic_table(report: &StoreReport) -> TextTable {
    let titles = ["topic", "queues", "messages", "segments", "size", "could free", "health"];
    let mut table = TextTable::new(&titles).names_first();
    for entry in &report.topics {
        match entry {
            TopicEntry::Open(topic) => add_row(&mut table, topic),
            TopicEntry::Failing(it) => table.row(&[&it.topic, &"", &"", &"", &"", &"", &"failing"]),
        }
    }
    table
}

fn add_row(table: &mut TextTable, report: &TopicReport) {
    let health = match report.check() {
        Err(_) => "failing",
        Ok(()) if report.queues.iter().any(|queue| queue.overdue_ms.is_some()) => "erasure overdue",
        Ok(()) => "ok",
    };
    let open = report.queues.iter().filter(|queue| !queue.sealed).count();
    let [messages, segments] = [report.messages, report.segments].map(text::count);
    let [bytes, garbage] = [report.bytes, report.garbage_bytes].map(text::bytes);
    table.row(&[&report.topic, &open, &messages, &segments, &bytes, &garbage, &health]);
}

fn as_text(report: &TopicReport) -> String {
    let (name, segments) = (&report.topic, text::counted(report.segments, "segment"));
    let held = format!("{} in {segments}", text::counted(report.messages, "message"));
    let [size, garbage] = [report.bytes, report.garbage_bytes].map(text::bytes);
    let headline = format!("topic {name:?}: {held}, {size}; compaction could free {garbage}");
    let (queues, reasons) = (queue_table(&report.queues), reasons(&report.queues));
    format!("{headline}\n\n{queues}\n{}\n\n{reasons}", diagrams::LEGEND)
}

fn queue_table(queues: &[QueueReport]) -> TextTable {
    let titles = ["queue", "start", "end", "messages", "segments", "size", "dead", ""];
    let mut table = TextTable::new(&titles).names_first();
    let largest = queues.iter().map(|queue| queue.bytes).max().unwrap_or(0);
    for queue in queues {
        let QueueReport { start, end, segments, .. } = queue;
        let name = format!("{}{}", queue.queue, if queue.sealed { " sealed" } else { "" });
        let (messages, size) = (text::count(queue.messages), text::bytes(queue.bytes));
        let dead = format!("{}%", queue.garbage_bytes * 100 / queue.bytes.max(1));
        let bar = diagrams::segments(&queue.segment_list, largest);
        table.row(&[&name, start, end, &messages, segments, &size, &dead, &bar]);
    }
    table
}

/// Each distinct reason once, with the queues that it applies to.
fn reasons(all_queues: &[QueueReport]) -> String {
    let mut by_reason = BTreeMap::<&str, Vec<u32>>::new();
    for queue in all_queues {
        by_reason.entry(&queue.why).or_default().push(queue.queue);
    }
    let lines = by_reason.into_iter().map(|(reason, queues)| match &queues[..] {
        [only] => format!("queue {only}: {reason}"),
        all if all.len() == all_queues.len() => format!("all queues: {reason}"),
        some => format!("queues {}: {reason}", text::number_ranges(some)),
    });
    let set_aside = all_queues.iter().flat_map(|queue| &queue.set_aside);
    let lines = lines.chain(set_aside.map(|file| format!("set aside: {file}")));
    output::terminal::escape(lines.collect::<Vec<_>>().join("\n").as_bytes(), &['\n'])
}
