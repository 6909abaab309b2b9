//! Operations on whole topics.

use std::ops::Range;

use lastword::{ErrorKind, Queue, QueueCounters, Routing, Store, Topic, TopicConfig};

use super::settings::{Change, TopicSettings};
use super::topic::TopicHandle;
use super::{Error, QueueHandle, Result, Table, stats};
use crate::model::{NewTopic, StatsParams, StoreReport, TopicList, TopicSummary};

pub const MAX_TOPIC_NAME: usize = 249;

#[derive(Clone, Debug)]
pub struct Topics(pub(super) Store);

impl Topics {
    pub fn names(&self) -> Vec<String> {
        // Only a store that is closed cannot list its topics.
        self.0.topic_names().unwrap_or_default()
    }

    /// It reads only what is in memory.
    pub fn list(&self) -> Result<TopicList> {
        let summary = |topic: String| {
            let counters = match self.counters(&topic) {
                Err(Error::UnknownTopic) => return None,
                counters => counters,
            };
            let total =
                |figure: fn(&QueueCounters) -> u64| counters.iter().flatten().map(figure).sum();
            Some(TopicSummary {
                topic,
                queues: counters.iter().flatten().count(),
                messages: total(|it| it.messages),
                bytes: total(|it| it.bytes),
                garbage_bytes: total(|it| it.garbage_bytes),
                failing: !counters.is_ok_and(|all| all.iter().all(|it| !it.failing)),
            })
        };
        Ok(TopicList { topics: self.0.topic_names()?.into_iter().filter_map(summary).collect() })
    }

    pub fn stats(&self, params: StatsParams) -> Result<StoreReport> {
        Ok(stats::of_store(&self.0, params)?)
    }

    pub fn open(&self, name: &str) -> Result<TopicHandle> {
        Ok(TopicHandle { topic: self.0.topic(name)?, store: self.0.clone() })
    }

    pub fn table(&self, name: &str) -> Result<Table> {
        Ok(Table { topic: self.0.topic(name)?, store: self.0.clone() })
    }

    /// In ascending order. There may be holes.
    pub fn queue_numbers(&self, name: &str) -> Result<Vec<u32>> {
        Ok(self.topic(name)?.queues()?.iter().map(Queue::number).collect())
    }

    pub fn queue(&self, topic: &str, number: u32) -> Result<QueueHandle> {
        Ok(QueueHandle { queue: self.topic(topic)?.queue(number)?, store: self.0.clone() })
    }

    pub fn counters(&self, name: &str) -> Result<Vec<QueueCounters>> {
        Ok(self.topic(name)?.counters()?)
    }

    /// Checks that `name` is valid, and that no topic has it.
    pub fn check_new_name(&self, name: &str) -> Result {
        check_topic_name(name)?;
        match self.topic(name) {
            Err(Error::UnknownTopic) => Ok(()),
            _ => Err(Error::TopicExists(name.into())),
        }
    }

    pub fn create(&self, name: &str, settings: TopicSettings) -> Result {
        self.0.create_topic_with_properties(name, settings.config, settings.properties)?;
        Ok(())
    }

    /// Creates a topic with the library's defaults, under which it is a compacted table.
    pub fn create_table(&self, name: &str, topic: &NewTopic) -> Result {
        Ok(self.0.create_topic(name, check_new_topic(name, topic)?).map(drop)?)
    }

    /// Creates a topic with the default settings, unless another client has just created it.
    pub fn create_if_missing(&self, name: &str) -> Result {
        match self.create(name, TopicSettings::new(self.0.config())) {
            Err(Error::Store(error)) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created,
        }
    }

    /// The numbers of the queues to add, so that a topic has `total` queues.
    pub fn queues_to_add(&self, name: &str, total: u32) -> Result<Range<u32>> {
        if self.topic(name)?.config().routing != Routing::Manual {
            let text = "a topic with routing=key grows by \"lastword topic split\"";
            return Err(Error::InvalidQueueCount(text.into()));
        }
        check_queue_count(total)?;
        let present = self.queue_numbers(name)?.last().map_or(0, |last| last.saturating_add(1));
        if total <= present {
            return Err(Error::InvalidQueueCount(format!("it already has {present} partitions")));
        }
        Ok(present..total)
    }

    pub fn add_queues(&self, name: &str, numbers: Range<u32>) -> Result {
        let topic = self.topic(name)?;
        numbers.clone().try_for_each(|number| topic.add_queue(number).map(drop))?;
        tracing::info!(topic = name, queues = ?numbers, "added queues");
        Ok(())
    }

    pub fn delete(&self, name: &str) -> Result {
        Ok(self.0.delete_topic(name)?)
    }

    pub fn settings(&self, name: &str) -> Result<TopicSettings> {
        let topic = self.topic(name)?;
        Ok(TopicSettings::of(self.0.config(), topic.config(), &topic.properties()))
    }

    /// Stores all of the changes, or none.
    pub fn alter_settings(&self, name: &str, changes: Vec<(&str, Change)>) -> Result {
        let store = self.0.config();
        let described = Vec::from_iter(changes.iter().map(|(name, change)| match change {
            Change::Set(value) => format!("set {name}={value}"),
            Change::Unset => format!("unset {name}"),
            Change::Append(items) => format!("append {name}={items}"),
            Change::Subtract(items) => format!("subtract {name}={items}"),
        }));
        self.topic(name)?.alter_with_properties(|config, properties| {
            let next = TopicSettings::of(store, *config, properties).changed(changes)?;
            (*config, *properties) = (next.config, next.properties);
            Ok::<_, Error>(())
        })?;
        tracing::info!(topic = name, changes = ?described, "changed a topic's settings");
        Ok(())
    }

    /// The store never sees an overlong name, which it would copy into each error.
    fn topic(&self, name: &str) -> Result<Topic> {
        match (name.len() <= MAX_TOPIC_NAME).then(|| self.0.topic(name)) {
            Some(Ok(topic)) => Ok(topic),
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Err(Error::UnknownTopic),
        }
    }
}

/// Checks all that can be checked without a store, and returns the topic's settings.
pub fn check_new_topic(name: &str, topic: &NewTopic) -> Result<TopicConfig> {
    check_topic_name(name)?;
    let mut config = TopicConfig::default().queues(topic.queues.unwrap_or(1));
    topic.set.iter().try_for_each(|(name, value)| config.set(name, &value.0))?;
    Ok(config.validate().map(|()| config)?)
}

pub fn check_topic_name(name: &str) -> Result {
    Store::validate_topic_name(name).map_err(Error::InvalidTopicName)
}

pub fn check_queue_count(count: u32) -> Result {
    if count == 0 {
        return Err(Error::InvalidQueueCount("a topic needs at least one partition".into()));
    }
    let config = TopicConfig::default().queues(count);
    config.validate().map_err(|error| Error::InvalidQueueCount(error.to_string()))
}
