//! `stats`: sizes, counts, and why a queue is not more compacted than it is.

use std::collections::BTreeMap;

use lastword::CompactionState::{self, *};
use lastword::{Error, ErrorKind, OpenTransaction, Overdue, QueueStats, Store, Topic, TopicConfig};
use serde_json::{Value, json};

use super::context::{Context, STALE_RETRIES};
use super::diagrams;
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
}

/// An error in one queue is printed with the rest, and then decides the exit status.
pub fn run(context: &Context, args: &StatsArgs) -> Result {
    let store = context.read()?;
    let Some(name) = &args.topic else { return all_topics(&store, args) };
    let report = TopicReport::new(&store, name)?;
    if args.json {
        output::print_json(&report.as_json())
    } else {
        output::print(report.as_text())
    }?;
    report.error().map_or(Ok(()), |error| Err(error.clone().into()))
}

fn all_topics(store: &Store, args: &StatsArgs) -> Result {
    let titles = ["topic", "queues", "messages", "segments", "size", "could free", "health"];
    let (mut table, mut objects) = (TextTable::new(&titles).names_first(), Vec::new());
    let mut first_error = None;
    for name in store.topic_names()? {
        match TopicReport::new(store, &name) {
            Ok(report) => {
                report.add_row(&mut table);
                objects.push(report.as_json());
                first_error = first_error.or(report.error().cloned());
            }
            Err(error) => {
                table.row(&[&name, &"", &"", &"", &"", &"", &"failing"]);
                objects.push(json!({"topic": name, "trouble": error.to_string()}));
                first_error.get_or_insert(error);
            }
        }
    }
    first_error = first_error.or_else(|| store.groups().err());
    if args.json { output::print_json(&json!({"topics": objects})) } else { output::print(table) }?;
    first_error.map_or(Ok(()), |error| Err(error.into()))
}

pub fn total(queues: &[QueueStats], figure: impl Fn(&QueueStats) -> u64) -> u64 {
    queues.iter().map(figure).sum()
}

struct TopicReport {
    topic: Topic,
    queues: Vec<QueueStats>,
}

impl TopicReport {
    fn new(store: &Store, name: &str) -> lastword::Result<Self> {
        let _spinner = progress::spinner("counting");
        let (topic, mut retries) = (store.topic(name)?, 0..STALE_RETRIES);
        let mut report = Self { queues: topic.stats()?, topic };
        while report.error().is_some_and(|error| error.kind() == ErrorKind::Stale)
            && retries.next().is_some()
        {
            report.topic.refresh()?;
            report.queues = report.topic.stats()?;
        }
        Ok(report)
    }

    fn error(&self) -> Option<&Error> {
        self.queues.iter().find_map(|queue| queue.trouble.as_ref())
    }

    /// Messages, segments, bytes, and the bytes that compaction could free.
    fn totals(&self) -> [u64; 4] {
        let figures =
            |q: &QueueStats| [q.messages, q.segments.len() as u64, q.bytes, q.garbage_bytes];
        std::array::from_fn(|index| total(&self.queues, |queue| figures(queue)[index]))
    }

    fn add_row(&self, table: &mut TextTable) {
        let [messages, segments, bytes, garbage] = self.totals();
        let health = match self.error() {
            Some(_) => "failing",
            None if self.queues.iter().any(|queue| queue.overdue.is_some()) => "erasure overdue",
            None => "ok",
        };
        let open = self.queues.iter().filter(|queue| !queue.sealed).count();
        let [messages, segments] = [messages, segments].map(text::count);
        let [bytes, garbage] = [bytes, garbage].map(text::bytes);
        table.row(&[&self.topic.name(), &open, &messages, &segments, &bytes, &garbage, &health]);
    }

    fn as_json(&self) -> Value {
        let [messages, segments, bytes, garbage] = self.totals();
        let config = self.topic.config();
        json!({
            "topic": self.topic.name(),
            "messages": messages,
            "segments": segments,
            "bytes": bytes,
            "garbage_bytes": garbage,
            "queues": self.queues.iter().map(|queue| queue_as_json(queue, &config)).collect::<Value>(),
        })
    }

    fn as_text(&self) -> String {
        let [messages, segments, bytes, garbage] = self.totals();
        let (name, segments) = (self.topic.name(), text::counted(segments, "segment"));
        let held = format!("{} in {segments}", text::counted(messages, "message"));
        let [size, garbage] = [bytes, garbage].map(text::bytes);
        let headline = format!("topic {name:?}: {held}, {size}; compaction could free {garbage}");
        format!("{headline}\n\n{}\n{}\n\n{}", self.queue_table(), diagrams::LEGEND, self.reasons())
    }

    fn queue_table(&self) -> TextTable {
        let titles = ["queue", "start", "end", "messages", "segments", "size", "dead", ""];
        let mut table = TextTable::new(&titles).names_first();
        let largest = self.queues.iter().map(|queue| queue.bytes).max().unwrap_or(0);
        for queue in &self.queues {
            let QueueStats { start, end, segments, .. } = queue;
            let name = format!("{}{}", queue.queue, if queue.sealed { " sealed" } else { "" });
            let (messages, size) = (text::count(queue.messages), text::bytes(queue.bytes));
            let dead = format!("{}%", queue.garbage_bytes * 100 / queue.bytes.max(1));
            let bar = diagrams::segments(segments, largest);
            table.row(&[&name, start, end, &messages, &segments.len(), &size, &dead, &bar]);
        }
        table
    }

    /// Each distinct reason once, with the queues that it applies to.
    fn reasons(&self) -> String {
        let mut by_reason = BTreeMap::<String, Vec<u32>>::new();
        for queue in &self.queues {
            let reason = reason_for(queue, &self.topic.config());
            by_reason.entry(reason).or_default().push(queue.queue);
        }
        let lines = by_reason.into_iter().map(|(reason, queues)| match &queues[..] {
            [only] => format!("queue {only}: {reason}"),
            all if all.len() == self.queues.len() => format!("all queues: {reason}"),
            some => format!("queues {}: {reason}", number_ranges(some)),
        });
        let set_aside = self.queues.iter().flat_map(|queue| &queue.set_aside);
        let lines = lines.chain(set_aside.map(|file| format!("set aside: {}", file.display())));
        output::terminal::escape(lines.collect::<Vec<_>>().join("\n").as_bytes(), &['\n'])
    }
}

/// Rising numbers, with runs shortened: `0-4, 7, 8`.
fn number_ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{first}-{last}")],
        few => few.iter().map(u32::to_string).collect(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

fn queue_as_json(queue: &QueueStats, config: &TopicConfig) -> Value {
    json!({
        "queue": queue.queue,
        "sealed": queue.sealed,
        "start": queue.start,
        "end": queue.end,
    "last_stable": queue.last_stable,
        "synced": queue.synced,
        "written": queue.written,
        "messages": queue.messages,
        "tombstones": queue.tombstones,
        "segments": queue.segments.len(),
        "bytes": queue.bytes,
        "index_bytes": queue.index_bytes,
        "garbage_bytes": queue.garbage_bytes,
        "dropped_below": queue.dropped_below,
        "erased_below": queue.erased_below,
        "overdue_ms": queue.overdue.map(|overdue| overdue.by.as_millis() as u64),
        "compaction": state_name(queue.compaction),
        "held_by_group": queue.held_by_group,
        "held_by_transaction": queue.held_by_transaction.as_ref().map(|open| json!({
            "id": open.id.to_string(),
            "producer": open.name,
            "first_offset": open.first_offset,
            "since": open.since,
        })),
        "why": reason_for(queue, config),
        "set_aside": queue.set_aside.iter().map(|file| file.to_string_lossy()).collect::<Vec<_>>(),
        "trouble": queue.trouble.as_ref().map(Error::to_string),
    })
}

fn state_name(state: CompactionState) -> &'static str {
    match state {
        Clean => "clean",
        Off => "off",
        BelowRatio => "below_ratio",
        InsideLag => "inside_lag",
        AboveHighWatermark => "above_high_watermark",
        HeldBySnapshot => "held_by_snapshot",
        HeldByGroup => "held_by_group",
        HeldByTransaction => "held_by_transaction",
        Running => "running",
        Paused => "paused",
        Failing => "failing",
        SetAside => "set_aside",
        NotRunning => "not_running",
        _ => "due",
    }
}

/// Whether even an explicit compaction leaves garbage behind.
pub fn is_held_back(state: CompactionState) -> bool {
    matches!(
        state,
        InsideLag | AboveHighWatermark | HeldBySnapshot | HeldByGroup | HeldByTransaction
    )
}

/// Says why the queue is not compacted further.
pub fn reason_for(queue: &QueueStats, config: &TopicConfig) -> String {
    let explain = |state| explain(state, queue, config);
    let mut reason = match queue.overdue {
        Some(Overdue { by, cause, .. }) => {
            format!("erasure is overdue by {}: {}", text::duration(by), explain(cause))
        }
        None => explain(queue.compaction),
    };
    let cause = queue.overdue.map_or(queue.compaction, |overdue| overdue.cause);
    let holds = [
        (HeldByGroup, queue.held_by_group.is_some()),
        (HeldByTransaction, queue.held_by_transaction.is_some()),
    ];
    for (hold, _) in holds.into_iter().filter(|(hold, is_held)| *is_held && *hold != cause) {
        reason += &format!("; {}", explain(hold));
    }
    reason
}

fn explain(state: CompactionState, queue: &QueueStats, config: &TopicConfig) -> String {
    let not_yet = |cause: &str| format!("not compacted yet, because {cause}");
    let ratio = config.min_cleanable_dirty_ratio;
    let [lag, retention] = [config.min_compaction_lag, config.delete_retention].map(text::duration);
    match state {
        Clean if queue.tombstones > 0 => {
            format!("nothing to compact; tombstones stay for delete.retention.ms ({retention})")
        }
        Clean => "nothing to compact".into(),
        Off => "never compacted, because cleanup.policy is delete".into(),
        BelowRatio => {
            not_yet(&format!("the dead share is below min.cleanable.dirty.ratio ({ratio})"))
        }
        InsideLag => not_yet(&format!("messages are younger than min.compaction.lag.ms ({lag})")),
        AboveHighWatermark => not_yet("messages are above the host's high watermark"),
        HeldBySnapshot => not_yet("an open snapshot holds its files"),
        HeldByGroup => format!(
            "tombstones wait for group {:?}, which has not committed past them",
            queue.held_by_group.as_deref().unwrap_or_default()
        ),
        HeldByTransaction => match &queue.held_by_transaction {
            Some(OpenTransaction { id, name, first_offset, since, .. }) => format!(
                "readers and compaction stop at offset {first_offset}, because transaction {id}{} has been open since {}",
                name.as_ref().map(|name| format!(" of producer {name:?}")).unwrap_or_default(),
                text::time(*since),
            ),
            None => not_yet("a transaction is open in a queue that it shares keys with"),
        },
        SetAside => "files that a repair set aside may hold old values".into(),
        Running => "being compacted now".into(),
        Paused => not_yet("the process that writes the store has compaction paused"),
        Failing => match &queue.trouble {
            Some(error) => format!("failing: {error}"),
            None => "not compacted, because a queue that it shares keys with is failing".into(),
        },
        NotRunning => not_yet("no process is writing the store; run \"lastword compact TOPIC\""),
        _ => "compaction is due, and about to start".into(),
    }
}
