//! `compact`: compacts one topic now.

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
    let (report, queues, config) = context.write(|store| {
        let topic = store.topic(&args.topic)?;
        Ok((topic.compact_with(progress::compaction(&interrupt))?, topic.stats()?, topic.config()))
    })?;
    output::print(format_args!(
        "compacted topic {:?}: removed {} and freed {}; it holds {} in {}",
        args.topic,
        text::counted(report.messages_removed, "message"),
        text::bytes(report.bytes_replaced.saturating_sub(report.bytes_written)),
        text::counted(total(&queues, |queue| queue.messages), "message"),
        text::bytes(total(&queues, |queue| queue.bytes)),
    ))?;
    for queue in queues.iter().filter(|queue| stats::is_held_back(queue.compaction)) {
        let reason = stats::reason_for(queue, &config);
        output::print(format_args!("queue {}: {reason}", queue.queue))?;
    }
    Ok(())
}
