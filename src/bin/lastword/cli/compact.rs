//! `compact`: compacts one topic now.

use lastword::{QueueStats, Topic};

use super::context::Context;
use super::stats::{self, total};
use crate::output::{self, progress, text};
use crate::process::failure::Result;
use crate::process::interrupt::Interrupt;

/// Expire, apply retention and compact all that a topic's settings allow, now
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword compact prices")]
pub struct CompactArgs {
    /// The topic's name
    topic: String,
}

pub fn run(context: &Context, args: &CompactArgs) -> Result {
    let interrupt = Interrupt::catch()?;
    output::say(context.write(|store| compact(&store.topic(&args.topic)?, &interrupt))?)
}

/// Returns the summary to print.
fn compact(topic: &Topic, interrupt: &Interrupt) -> Result<String> {
    let report = topic.compact_with(progress::compaction(interrupt))?;
    let queues = topic.stats()?;
    let mut summary = format!(
        "compacted topic {:?}: removed {} and freed {}; it holds {} in {}",
        topic.name(),
        text::counted(report.messages_removed, "message"),
        text::bytes(report.bytes_replaced.saturating_sub(report.bytes_written)),
        text::counted(total(&queues, |queue| queue.messages), "message"),
        text::bytes(total(&queues, |queue| queue.bytes)),
    );
    let held_back = |queue: &&QueueStats| stats::is_held_back(queue.compaction);
    for queue in queues.iter().filter(held_back) {
        summary +=
            &format!("\nqueue {}: {}", queue.queue, stats::reason_for(queue, &topic.config()));
    }
    Ok(summary)
}
