//! `config`, and what it shares with a topic's settings.

use lastword::{CompactionStart, OpenMode, Store, StoreConfig};
use serde_json::Value;

use crate::context::Context;
use crate::failure::{Result, Status};
use crate::output::{self, text};
use crate::parse::{self, Setting};

/// Show or change the store's settings
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword config
  lastword config --set compaction.memory.bytes=512MiB --set compaction.threads=2")]
pub struct Args {
    /// Change a setting. Sizes and times take units
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse::setting)]
    settings: Vec<Setting>,

    /// Print the settings as a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(context: &Context, args: &Args) -> Result {
    let shown = args.settings.is_empty().then(|| context.read());
    let config = match shown {
        Some(Ok(store)) => store.config(),
        Some(Err(failure)) if failure.status() != Status::Usage => return Err(failure),
        _ => change(context, &args.settings)?,
    };
    if args.json {
        return output::say(as_json(config.settings()));
    }
    output::say(as_table(config.settings(), StoreConfig::default().settings()))
}

fn change(context: &Context, settings: &[Setting]) -> Result<StoreConfig> {
    let apply = |config: &mut StoreConfig| {
        settings.iter().try_for_each(|setting| config.set(&setting.name, &setting.value))?;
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

type Settings = Vec<(&'static str, String)>;

pub fn as_json(settings: Settings) -> Value {
    settings.into_iter().collect()
}

pub fn as_table(settings: Settings, defaults: Settings) -> text::Table {
    let mut table = text::Table::new(&["setting", "value", "", ""]);
    for ((name, value), (_, default)) in settings.into_iter().zip(defaults) {
        let with_units = match value.parse() {
            Ok(millis @ 1000..) if name.ends_with(".ms") => {
                text::duration(std::time::Duration::from_millis(millis))
            }
            Ok(bytes @ 1024..) if name.contains(".bytes") => text::bytes(bytes),
            _ => String::new(),
        };
        table.row(&[&name, &value, &with_units, &if value == default { "" } else { "changed" }]);
    }
    table
}
