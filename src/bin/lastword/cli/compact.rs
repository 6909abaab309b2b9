//! `compact`: compacts one topic now.

use super::context::Context;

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
    let report = context.write(|backend| {
        backend
            .compact(
                &args.topic,
                &interrupt,
                &mut progress::follow(progress::percent("compacting"), &interrupt),
            )
            .map_err(|failure| interrupt.explain(failure))
    })?;
    output::print(format_args!(
        "compacted topic {:?}: removed {} and freed {}; it holds {} in {}",
        args.topic,
        text::counted(report.messages_removed, "message"),
        text::bytes(report.bytes_freed),
        text::counted(report.messages, "message"),
        text::bytes(report.bytes),
    ))?;
    report
        .held_back
        .iter()
        .try_for_each(|it| output::print(format_args!("queue {}: {}", it.queue, it.why)))
}
