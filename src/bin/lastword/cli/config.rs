//! `config`, and what it shares with a topic's settings.

use std::time::Duration;

use lastword::{CompactionStart, OpenMode, Store, StoreConfig};
use serde_json::Value;

use super::context::Context;
use super::parse::{self, NameValue};
use crate::output::text::TextTable;
use crate::output::{self, text};
use crate::process::failure::{Result, Status};
use crate::server;

/// Show or change the store's settings
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword config
  lastword config --set compaction.memory.bytes=512MiB --set compaction.threads=2")]
pub struct ConfigArgs {
    /// Change a setting. Sizes and times take units
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse::setting)]
    settings: Vec<NameValue>,

    /// Give a setting its default again, as if it had never been set
    #[arg(long, value_name = "NAME")]
    unset: Vec<String>,

    /// Leave out the settings that nobody set
    #[arg(long)]
    only_set: bool,

    /// Print the settings as a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(context: &Context, args: &ConfigArgs) -> Result {
    let shown = (args.settings.is_empty() && args.unset.is_empty()).then(|| context.read());
    let config = match shown {
        Some(Ok(store)) => store.config(),
        Some(Err(failure)) if failure.status != Status::Usage => return Err(failure),
        _ => change(context, args)?,
    };
    let mut settings = config.settings();
    settings.retain(|(name, _)| !args.only_set || config.is_set(name));
    if args.json {
        return output::print(Value::from_iter(settings));
    }
    let served = config.with_defaults(server::store_defaults()).settings();
    let note = |name: &str, value: &str| match served.iter().find(|(other, _)| *other == name) {
        _ if config.is_set(name) => SET.into(),
        Some((_, served)) if served != value => format!("{served} under serve"),
        _ => String::new(),
    };
    output::print(as_table(settings, note))
}

fn change(context: &Context, args: &ConfigArgs) -> Result<StoreConfig> {
    let apply = |config: &mut StoreConfig| {
        args.unset.iter().try_for_each(|name| config.unset(name))?;
        args.settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
        config.validate()
    };
    // A mistake must not leave a new store behind.
    apply(&mut StoreConfig::default())?;
    let options = Store::options().mode(OpenMode::Create).compaction(CompactionStart::Paused);
    context.with_store(options, |store| {
        store.alter(apply)?;
        Ok(store.config())
    })
}

/// Marks a setting that was set explicitly, even to its default.
pub const SET: &str = "set";

pub fn as_table(settings: Vec<(&str, String)>, note: impl Fn(&str, &str) -> String) -> TextTable {
    let mut table = TextTable::new(&["setting", "value", "", ""]);
    for (name, value) in settings {
        let with_units = match value.parse() {
            Ok(ms @ 1000..) if name.ends_with(".ms") => text::duration(Duration::from_millis(ms)),
            Ok(bytes @ 1024..) if name.contains(".bytes") => text::bytes(bytes),
            _ => String::new(),
        };
        table.row(&[&name, &value, &with_units, &note(name, &value)]);
    }
    table
}
