//! `topic …`: creates, describes, changes and deletes topics and their queues.

use lastword::{CleanupPolicy, OpenMode, Store, Topic, TopicConfig};
use serde_json::{Value, json};

use super::context::{Context, without_threads};
use super::parse::{self, NameValue};
use super::{config, diagrams};
use crate::output::{self, terminal, text};
use crate::process::failure::Result;
use crate::server;

/// Create, list, describe, change and delete topics
#[derive(clap::Subcommand)]
pub enum TopicCommand {
    /// Create a topic, and the store if there is none
    #[command(after_help = "\
Examples:
  lastword topic create prices --queues 8
  lastword topic create events --set cleanup.policy=delete --set retention.ms=30d")]
    Create {
        /// 1 to 249 of A-Z a-z 0-9 . _ -
        topic: String,
        /// How many queues it starts with
        #[arg(long, value_name = "N", default_value_t = 1)]
        queues: u32,
        /// Give it a setting. Sizes and times take units
        #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse::setting)]
        settings: Vec<NameValue>,
    },
    /// Print the name of each topic
    #[command(after_help = "Examples:\n  lastword topic list")]
    List,
    /// Show a topic's settings, and how its queues were split and merged
    #[command(after_help = "Examples:\n  lastword topic describe prices")]
    Describe {
        /// The topic's name
        topic: String,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Change a topic's settings
    #[command(after_help = "Examples:\n  lastword topic alter prices --set delete.retention.ms=1h")]
    Alter {
        /// The topic's name
        topic: String,
        /// Change a setting. Sizes and times take units
        #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse::setting, required_unless_present = "unset")]
        settings: Vec<NameValue>,
        /// Give a setting its default again, as if it had never been set
        #[arg(long, value_name = "NAME")]
        unset: Vec<String>,
    },
    /// Delete a topic and all its messages
    #[command(after_help = "Examples:\n  lastword topic delete prices")]
    Delete {
        /// The topic's name
        topic: String,
    },
    /// Seal a queue, and divide its keys between two new ones
    #[command(after_help = "Examples:\n  lastword topic split prices 3")]
    Split {
        /// The topic's name
        topic: String,
        /// An open queue
        queue: u32,
    },
    /// Seal two neighbouring queues, and give their keys to a new one
    #[command(after_help = "Examples:\n  lastword topic merge prices 8 9")]
    Merge {
        /// The topic's name
        topic: String,
        /// An open queue
        queue1: u32,
        /// One whose keys are next to its own, as `topic describe` shows
        queue2: u32,
    },
    /// Drop the start of a queue, and with it the keys whose latest message is there
    #[command(after_help = "Examples:\n  lastword topic trim events 0 --before 1000")]
    Trim {
        /// The topic's name
        topic: String,
        /// The queue's number
        queue: u32,
        /// The first offset to keep
        #[arg(long, value_name = "OFFSET")]
        before: u64,
    },
    /// Add an empty queue to a topic with manual routing
    #[command(after_help = "Examples:\n  lastword topic add-queue events 12")]
    AddQueue {
        /// The topic's name
        topic: String,
        /// A number that is not in use
        queue: u32,
    },
    /// Delete a queue, and its messages, from a topic with manual routing
    #[command(after_help = "Examples:\n  lastword topic drop-queue events 12")]
    DropQueue {
        /// The topic's name
        topic: String,
        /// The queue's number
        queue: u32,
    },
}

pub fn run(context: &Context, command: TopicCommand) -> Result {
    use TopicCommand::*;
    let change = |name: &str, change: &dyn Fn(&Topic) -> lastword::Result<String>| {
        output::print(context.write(|store| Ok(change(&store.topic(name)?)?))?)
    };
    match command {
        Create { topic, queues, settings } => create(context, &topic, queues, &settings),
        List => context.read()?.topic_names()?.iter().try_for_each(output::print),
        Describe { topic, json: false } => describe(&context.read()?.topic(&topic)?),
        Describe { topic, json: true } => describe_as_json(&context.read()?.topic(&topic)?),
        Alter { topic, settings, unset } => {
            context.write(|store| alter(store, &topic, &settings, &unset))?;
            output::print(format_args!("altered topic {topic:?}"))
        }
        Delete { topic } => {
            context.write(|store| Ok(store.delete_topic(&topic)?))?;
            output::print(format_args!("deleted topic {topic:?}"))
        }
        Split { topic, queue } => change(&topic, &|topic| {
            let [lower, upper] = topic.split(queue)?;
            Ok(format!("split queue {queue} into queues {lower} and {upper}"))
        }),
        Merge { topic, queue1, queue2 } => change(&topic, &|topic| {
            let merged = topic.merge(queue1, queue2)?;
            Ok(format!("merged queues {queue1} and {queue2} into queue {merged}"))
        }),
        Trim { topic, queue, before } => change(&topic, &|topic| trim(topic, queue, before)),
        AddQueue { topic, queue } => {
            change(&topic, &|topic| topic.add_queue(queue).map(|_| format!("added queue {queue}")))
        }
        DropQueue { topic, queue } => change(&topic, &|topic| {
            topic.drop_queue(queue).map(|()| format!("dropped queue {queue}"))
        }),
    }
}

fn alter(store: &Store, topic: &str, settings: &[NameValue], unset: &[String]) -> Result {
    let of_store = store.config();
    Ok(store.topic(topic)?.alter(|config| {
        // The library's defaults would compact the events of a client's topic, or age them out.
        let is_served = server::has_server_defaults(*config);
        unset.iter().try_for_each(|name| match is_served {
            true => server::reset_to_server_default(config, of_store, name),
            false => config.unset(name),
        })?;
        apply(settings, config)
    })?)
}

fn apply(settings: &[NameValue], config: &mut TopicConfig) -> lastword::Result<()> {
    settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
    config.validate()
}

fn create(context: &Context, name: &str, queues: u32, settings: &[NameValue]) -> Result {
    let mut config = TopicConfig::default().queues(queues);
    // Checked first, so that a mistake leaves no new store behind.
    Store::validate_topic_name(name).and_then(|()| apply(settings, &mut config))?;
    let options = without_threads(OpenMode::Create);
    context.with_store(options, |store| Ok(store.create_topic(name, config).map(drop)?))?;
    let queues = text::counted(queues.into(), "queue");
    output::print(format_args!("created topic {name:?} with {queues}"))
}

fn trim(topic: &Topic, number: u32, before: u64) -> lastword::Result<String> {
    let queue = topic.queue(number)?;
    let is_compacted = topic.config().cleanup_policy != CleanupPolicy::Delete;
    let live = is_compacted.then(|| count_live_keys(topic, number, before));
    queue.trim(before)?;
    let start = format!("queue {number} starts at offset {}", queue.offsets()?.start);
    Ok(match live {
        None => start,
        Some(Ok(count)) => format!("{start}; removed {}", text::counted(count, "live key")),
        // A trim may be the way to be rid of damage, so a failed count does not prevent it.
        Some(Err(error)) => format!("{start}; the live keys removed could not be counted: {error}"),
    })
}

/// The keys whose latest message is in this queue, below the offset `before`.
fn count_live_keys(topic: &Topic, queue: u32, before: u64) -> lastword::Result<u64> {
    topic.snapshot()?.scan().pages().try_fold(0, |count, page| {
        let page = page?;
        let below = page.iter().filter(|row| row.queue() == queue && row.offset() < before);
        Ok(count + below.count() as u64)
    })
}

fn describe(topic: &Topic) -> Result {
    let (config, properties) = (topic.config(), topic.properties());
    let note = |name: &str, _: &str| if config.is_set(name) { config::SET } else { "" }.into();
    let mut settings = config::as_table(config.settings(), note);
    for (name, value) in properties.iter() {
        let [name, value] = [name, value].map(|text| terminal::escape(text.as_bytes(), &[]));
        settings.row(&[&name, &value, &"", &"property"]);
    }
    let (name, id, lineage) = (topic.name(), topic.id(), diagrams::lineage(&topic.lineage()?));
    output::print(format_args!("topic {name:?}, id {id}\n\n{settings}\n\n{lineage}"))
}

fn describe_as_json(topic: &Topic) -> Result {
    let queues = topic.lineage()?.into_iter().map(|node| {
        json!({
            "queue": node.queue,
            "sealed": !node.children.is_empty(),
            "parents": node.parents,
            "children": node.children,
            "first_offset": node.first_offset,
            "hash_range": [node.hash_range.start, node.hash_range.end],
        })
    });
    let config = topic.config();
    let names = config.settings().into_iter().map(|(name, _)| name);
    output::print_json(&json!({
        "topic": topic.name(),
        "id": topic.id().to_string(),
        "settings": Value::from_iter(config.settings()),
        "set": names.filter(|name| config.is_set(name)).collect::<Vec<_>>(),
        "properties": *topic.properties(),
        "queues": queues.collect::<Vec<_>>(),
    }))
}
