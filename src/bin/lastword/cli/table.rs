//! `table` and `history`: many messages of a table.

use std::ffi::OsString;

use lastword::ErrorKind;

use super::backend::{Backend, Rows};
use super::context::Context;
use super::keys::{KeyArgs, StaleArgs};
use crate::model::{HistoryParams, RangeParams};
use crate::output::{PrintOptions, Printer};
use crate::process::failure::{Failure, Result, Status};
use crate::server::service::STALE_RETRIES;

/// How much of a table with unsynced messages is read before any of it is printed.
const READ_AHEAD_BYTES: usize = 32 << 20;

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

    #[command(flatten)]
    freshness: StaleArgs,
}

pub fn table(context: &Context, args: &TableArgs) -> Result {
    let params = RangeParams {
        prefix: Some((&args.prefix).into()),
        after: args.after.as_ref().map(Into::into),
        before: args.before.as_ref().map(Into::into),
        limit: args.limit,
        reverse: args.reverse,
        unsorted: !args.sorted,
        stale: args.freshness.stale,
    };
    print(
        || context.read_long(),
        &args.topic,
        args.style,
        |backend| backend.range(&args.topic, &params),
    )
    .map(drop)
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

    #[command(flatten)]
    freshness: StaleArgs,
}

pub fn history(context: &Context, args: &HistoryArgs) -> Result {
    let KeyArgs { topic: name, key, queue } = &args.target;
    let params = HistoryParams {
        key: key.into(),
        queue: *queue,
        limit: args.limit,
        stale: args.freshness.stale,
    };
    let printed =
        print(|| context.read(), name, args.style, |backend| backend.history(name, &params))?;
    let absent =
        || Failure::new(Status::NotMet, format!("topic {name:?} has no message of key {key:?}"));
    (printed != 0).then_some(()).ok_or_else(absent)
}

/// Prints rows, and returns how many. A read that a writer makes stale starts again, as long as
/// nothing has been printed.
fn print(
    open: impl Fn() -> Result<Backend>,
    topic: &str,
    style: PrintOptions,
    rows: impl Fn(&Backend) -> Result<Rows<'_>>,
) -> Result<u64> {
    let is_stale = |failure: &Failure| failure.kind() == Some(ErrorKind::Stale);
    let mut retries = 0..STALE_RETRIES;
    loop {
        let (backend, mut printer) = (open()?, Printer::new(style));
        if backend.may_go_stale(topic)? {
            printer.delay_first_flush(READ_AHEAD_BYTES);
        }
        let mut rows = match rows(&backend) {
            Err(failure) if is_stale(&failure) && retries.next().is_some() => continue,
            rows => rows?,
        };
        let printed = rows.try_fold(0, |count, row| row?.print(&mut printer).map(|()| count + 1));
        if !printed.as_ref().is_err_and(is_stale)
            || printer.has_flushed()
            || retries.next().is_none()
        {
            let flushed = printer.flush();
            return printed.and_then(|count| flushed.map(|()| count));
        }
    }
}
