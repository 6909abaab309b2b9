//! `config`, and what it shares with a topic's settings.

use std::time::Duration;

use lastword::{CompactionStart, OpenMode, Store};
use serde_json::Value;

use super::context::Context;
use super::parse::{self, NameValue};
use crate::model::{SettingChanges, Settings, StoreSettings};
use crate::output::text::TextTable;
use crate::output::{self, text};
use crate::process::failure::{Result, Status};
use crate::server::service;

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
    let StoreSettings { mut stored, under_serve } = match shown {
        Some(Ok(backend)) => backend.settings()?,
        Some(Err(failure)) if failure.status != Status::Usage => return Err(failure),
        _ => change(context, &SettingChanges::new(&args.settings, &args.unset))?,
    };
    stored.settings.retain(|name, _| !args.only_set || stored.set.contains(name));
    if args.json {
        return output::print(Value::from_iter(stored.settings));
    }
    output::print(as_table(&stored, |name| {
        under_serve.get(name).map(|it| format!("{it} under serve"))
    }))
}

fn change(context: &Context, changes: &SettingChanges) -> Result<StoreSettings> {
    // A mistake must not leave a new store behind.
    service::check_store_changes(changes)?;
    let options = Store::options().mode(OpenMode::Create).compaction(CompactionStart::Paused);
    context.write_with(options, |backend| backend.alter_settings(changes))
}

/// It marks each setting that was set explicitly, even to its default. The others get their `note`.
pub fn as_table(settings: &Settings, note: impl Fn(&str) -> Option<String>) -> TextTable {
    let mut table = TextTable::new(&["setting", "value", "", ""]);
    for (name, value) in &settings.settings {
        let with_units = match value.parse() {
            Ok(ms @ 1000..) if name.ends_with(".ms") => text::duration(Duration::from_millis(ms)),
            Ok(bytes @ 1024..) if name.contains(".bytes") => text::bytes(bytes),
            _ => String::new(),
        };
        let note =
            if settings.is_set(name) { "set".into() } else { note(name).unwrap_or_default() };
        table.row(&[name, value, &with_units, &note]);
    }
    table
}
