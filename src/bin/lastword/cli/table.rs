//! `table` and `history`: many messages of a table.

use std::ffi::OsString;

use lastword::{ErrorKind, Message, Queue, Topic};

use super::context::{Context, STALE_RETRIES};
use super::keys::KeyArgs;
use crate::output::{PrintOptions, Printer};
use crate::process::failure::{Failure, Result, Status};

/// How much of a table with unsynced messages is read before any of it is printed.
const READ_AHEAD_BYTES: usize = 32 << 20;

type Rows = Box<dyn Iterator<Item = lastword::Result<Message>>>;

/// Print the latest message of every live key
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword table prices
  lastword table settings --prefix db/ --format csv > db.csv
  lastword table prices --sorted --after AAPL --limit 100")]
pub struct TableArgs {
    /// The topic's name
    topic: String,

    /// Only keys that start with this
    #[arg(long, value_name = "P", default_value = "", hide_default_value = true)]
    prefix: OsString,

    /// In the order of the keys' bytes, which the setting index.ordered makes fast
    #[arg(long)]
    sorted: bool,

    /// Only keys above this one
    #[arg(long, value_name = "KEY", requires = "sorted", allow_hyphen_values = true)]
    after: Option<OsString>,

    /// Only keys below this one
    #[arg(long, value_name = "KEY", requires = "sorted", allow_hyphen_values = true)]
    before: Option<OsString>,

    /// At most this many rows
    #[arg(long, value_name = "N", requires = "sorted")]
    limit: Option<usize>,

    /// From the highest key to the lowest. The next page is then --before the last key
    #[arg(long, requires = "sorted")]
    reverse: bool,

    #[command(flatten)]
    style: PrintOptions,
}

impl TableArgs {
    fn rows(&self, topic: &Topic) -> lastword::Result<Rows> {
        let (snapshot, prefix) = (topic.snapshot()?, self.prefix.as_encoded_bytes());
        if !self.sorted {
            return Ok(Box::new(snapshot.scan().prefix(prefix)));
        }
        let rows = snapshot.sorted().prefix(prefix).limit(self.limit.unwrap_or(usize::MAX));
        let rows = self.after.iter().fold(rows, |rows, key| rows.after(key.as_encoded_bytes()));
        let rows = self.before.iter().fold(rows, |rows, key| rows.before(key.as_encoded_bytes()));
        Ok(Box::new(if self.reverse { rows.reverse() } else { rows }))
    }
}

pub fn table(context: &Context, args: &TableArgs) -> Result {
    print(context, &args.topic, args.style, |topic| args.rows(topic)).map(drop)
}

/// Print a key's stored messages, newest first, tombstones too
///
/// The settings history.versions and history.ms say which ones compaction keeps.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lastword history prices AAPL")]
pub struct HistoryArgs {
    #[command(flatten)]
    target: KeyArgs,

    /// At most this many messages
    #[arg(long, value_name = "N")]
    limit: Option<std::num::NonZeroUsize>,

    #[command(flatten)]
    style: PrintOptions,
}

pub fn history(context: &Context, args: &HistoryArgs) -> Result {
    let KeyArgs { topic: name, key, queue } = &args.target;
    let printed = print(context, name, args.style, |topic| {
        let history = match *queue {
            Some(number) => topic.queue(number)?.history(key.as_encoded_bytes()),
            None => topic.history(key.as_encoded_bytes()),
        };
        Ok(Box::new(history?.take(args.limit.map_or(usize::MAX, usize::from))))
    })?;
    let absent =
        || Failure::new(Status::NotMet, format!("topic {name:?} has no message of key {key:?}"));
    (printed != 0).then_some(()).ok_or_else(absent)
}

/// Prints rows, and returns how many. A read that a writer makes stale starts again, as long as
/// nothing has been printed.
fn print(
    context: &Context,
    topic: &str,
    style: PrintOptions,
    rows: impl Fn(&Topic) -> lastword::Result<Rows>,
) -> Result<u64> {
    let mut retries = 0..STALE_RETRIES;
    loop {
        let (topic, mut printer) = (context.read()?.topic(topic)?, Printer::new(style));
        // A writer that recovers from a kill moves unsynced messages out of the files that are
        // held.
        let unsynced = |queue: &Queue| queue.offsets().is_ok_and(|at| at.synced < at.end);
        if topic.queues()?.iter().any(unsynced) {
            printer.delay_first_flush(READ_AHEAD_BYTES);
        }
        let mut rows = match rows(&topic) {
            Err(error) if error.kind() == ErrorKind::Stale && retries.next().is_some() => continue,
            rows => rows?,
        };
        let mut is_stale = false;
        let printed = rows.try_fold(0, |count, row| {
            is_stale = row.as_ref().is_err_and(|error| error.kind() == ErrorKind::Stale);
            printer.print(row?.as_ref()).map(|()| count + 1)
        });
        if !is_stale || printer.has_flushed() || retries.next().is_none() {
            let flushed = printer.flush();
            return printed.and_then(|count| flushed.map(|()| count));
        }
    }
}
