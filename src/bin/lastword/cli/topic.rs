//! `topic …`: creates, describes, changes and deletes topics and their queues.

use lastword::OpenMode;

use super::backend::Backend;
use super::context::{Context, without_threads};
use super::parse::{self, NameValue};
use super::{config, diagrams};
use crate::model::{Children, NewTopic, SettingChanges, StaleParams, TopicDescription, Trimmed};
use crate::output::{self, terminal, text};
use crate::process::failure::Result;
use crate::server::service;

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
        /// In a cluster, how many nodes hold each queue [default: 3, or all if there are fewer]
        #[arg(long, value_name = "N")]
        replicas: Option<u32>,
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
    let change =
        |change: &dyn Fn(&Backend) -> Result<String>| output::print(context.write(change)?);
    let numbers =
        |it: Children| Vec::from_iter(it.children.iter().map(u32::to_string)).join(" and ");
    match command {
        Create { topic, queues, replicas, settings } => {
            create(context, &topic, queues, replicas, &settings)
        }
        List => context.read()?.topics()?.topics.iter().try_for_each(|it| output::print(&it.topic)),
        Describe { topic, json: false } => {
            describe(&context.read()?.describe_topic(&topic, StaleParams::default())?)
        }
        Describe { topic, json: true } => {
            output::print_json(&context.read()?.describe_topic(&topic, StaleParams::default())?)
        }
        Alter { topic, settings, unset } => change(&|backend| {
            backend.alter_topic(&topic, &SettingChanges::new(&settings, &unset))?;
            Ok(format!("altered topic {topic:?}"))
        }),
        Delete { topic } => change(&|backend| {
            backend.delete_topic(&topic).map(|()| format!("deleted topic {topic:?}"))
        }),
        Split { topic, queue } => change(&|backend| {
            Ok(format!(
                "split queue {queue} into queues {}",
                numbers(backend.split(&topic, queue)?)
            ))
        }),
        Merge { topic, queue1, queue2 } => change(&|backend| {
            let merged = numbers(backend.merge(&topic, queue1, queue2)?);
            Ok(format!("merged queues {queue1} and {queue2} into queue {merged}"))
        }),
        Trim { topic, queue, before } => {
            change(&|backend| Ok(trim_summary(queue, backend.trim(&topic, queue, before)?)))
        }
        AddQueue { topic, queue } => change(&|backend| {
            backend.add_queue(&topic, queue).map(|()| format!("added queue {queue}"))
        }),
        DropQueue { topic, queue } => change(&|backend| {
            backend.drop_queue(&topic, queue).map(|()| format!("dropped queue {queue}"))
        }),
    }
}

fn create(
    context: &Context,
    name: &str,
    queues: u32,
    replicas: Option<u32>,
    settings: &[NameValue],
) -> Result {
    let topic =
        NewTopic { queues: Some(queues), replicas, set: SettingChanges::new(settings, &[]).set };
    // Checked first, so that a mistake leaves no new store behind.
    service::check_new_topic(name, &topic)?;
    if context.server.is_none() && !context.dir.exists() {
        service::Replication::single(replicas)?;
    }
    context.write_with(without_threads(OpenMode::Create), |backend| {
        backend.create_topic(name, &topic)
    })?;
    let queues = text::counted(queues.into(), "queue");
    output::print(format_args!("created topic {name:?} with {queues}"))
}

fn trim_summary(queue: u32, Trimmed { start, live_keys, count_error }: Trimmed) -> String {
    let start = format!("queue {queue} starts at offset {start}");
    match (live_keys, count_error) {
        (Some(count), _) => format!("{start}; removed {}", text::counted(count, "live key")),
        (_, Some(error)) => format!("{start}; the live keys removed could not be counted: {error}"),
        _ => start,
    }
}

fn describe(
    TopicDescription { topic, id, replicas, settings, properties, queues }: &TopicDescription,
) -> Result {
    let mut settings = config::as_table(settings, |_| None);
    for (name, value) in properties {
        let [name, value] = [name, value].map(|text| terminal::escape(text.as_bytes(), &[]));
        settings.row(&[&name, &value, &"", &"property"]);
    }
    let replicas = replicas.map(|count| format!(", {}", text::counted(count.into(), "replica")));
    let replicas = replicas.unwrap_or_default();
    output::print(format_args!(
        "topic {topic:?}, id {id}{replicas}\n\n{settings}\n\n{}",
        diagrams::lineage(queues)
    ))
}
