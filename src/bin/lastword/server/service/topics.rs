//! Operations on whole topics.

use std::collections::BTreeMap;
use std::ops::Range;

use lastword::TopicId;
use lastword::{ErrorKind, Queue, QueueCounters, Routing, Store, Topic, TopicConfig};

use super::settings::{TopicSettings, Update};
use super::topic::TopicHandle;
use super::{Error, Guard, QueueFigures, QueueHandle, Resource, Result, Table, stats};
use crate::model::Operation::{self, *};
use crate::model::{NewTopic, StaleParams, StatsParams, StoreReport, TopicList};
use crate::server::cluster::Node;

pub const MAX_TOPIC_NAME: usize = 249;

#[derive(Clone, Debug)]
pub struct Topics(pub(super) Guard);

impl Topics {
    /// Those that the caller sees.
    pub fn names(&self) -> Vec<String> {
        // Only a store that is closed cannot list its topics.
        self.0.topic_names().unwrap_or_default()
    }

    /// It reads only what is in memory, on the nodes that hold the queues.
    pub fn list(&self, params: StaleParams) -> Result<TopicList> {
        stats::list(&self.0, params.stale)
    }

    pub fn stats(&self, params: StatsParams) -> Result<StoreReport> {
        stats::of_store(&self.0, params)
    }

    /// Nothing is checked until the handle is used.
    pub fn named(&self, name: &str) -> TopicHandle {
        TopicHandle { name: name.into(), guard: self.0.clone() }
    }

    pub fn table(&self, name: &str) -> Result<Table> {
        Ok(Table { topic: self.0.topic(Read, name)?, guard: self.0.clone() })
    }

    pub fn id(&self, name: &str) -> Result<TopicId> {
        Ok(self.topic(Describe, name)?.id())
    }

    /// `None` if no topic has this id.
    pub fn name_of(&self, id: TopicId) -> Result<Option<String>> {
        self.0.topic_name(id)
    }

    /// In ascending order. There may be holes.
    pub fn queue_numbers(&self, name: &str) -> Result<Vec<u32>> {
        Ok(self.layout(name)?.1)
    }

    /// The id and the queue numbers. They are one topic's, even if another takes its name meanwhile.
    pub fn layout(&self, name: &str) -> Result<(TopicId, Vec<u32>)> {
        let topic = self.topic(Describe, name)?;
        Ok((topic.id(), topic.queues()?.iter().map(Queue::number).collect()))
    }

    /// It fails early if the caller may not do `operation`. Each use of the handle is checked too.
    pub fn queue(&self, operation: Operation, topic: &str, number: u32) -> Result<QueueHandle> {
        Ok(QueueHandle {
            queue: self.topic(operation, topic)?.queue(number)?,
            guard: self.0.clone(),
        })
    }

    /// Those of the queues that this node holds.
    pub fn counters(&self, name: &str) -> Result<Vec<QueueCounters>> {
        let topic = self.topic(Describe, name)?;
        let mut all = topic.counters()?;
        if let Some(Node { replicas, .. }) = self.0.cluster().map(|node| &**node) {
            let state = replicas.state_of(&topic)?;
            all.retain(|it| state.queue(it.queue).is_ok_and(|it| replicas.get(it.id).is_some()));
        }
        Ok(all)
    }

    /// Those of each topic that the caller sees, or `None` if it will not open.
    pub fn all_counters(&self) -> BTreeMap<String, Option<QueueFigures<QueueCounters>>> {
        stats::counters(&self.0, false).into_iter().flatten().collect()
    }

    pub fn check_may_create(&self, name: &str) -> Result {
        self.0.store_to_create(name).map(drop)
    }

    /// Checks that the caller may create a topic of this name, and that no topic has it.
    pub fn check_new_name(&self, name: &str) -> Result {
        let store = self.0.store_to_create(name)?;
        check_topic_name(name)?;
        match store.topic(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            _ => Err(Error::TopicExists(name.into())),
        }
    }

    /// Those of a topic that a client creates, with this number of replicas or else the default.
    pub fn default_settings(&self, replicas: Option<u32>) -> Result<TopicSettings> {
        Ok(TopicSettings::new(self.0.config())
            .replicated(self.0.catalog().plan_replication(replicas)?))
    }

    pub fn create(&self, name: &str, settings: &TopicSettings) -> Result<TopicId> {
        self.check_may_create(name)?;
        let TopicSettings { config, properties, replicas, .. } = settings.clone();
        self.0.catalog().create_topic(name, config, properties, replicas)
    }

    /// Creates a topic with the library's defaults, under which it is a compacted table.
    pub fn create_table(&self, name: &str, topic: &NewTopic) -> Result {
        self.check_may_create(name)?;
        let (config, catalog) = (check_new_topic(name, topic)?, self.0.catalog());
        let replicas = catalog.plan_replication(topic.replicas)?;
        catalog.create_topic(name, config, Default::default(), replicas).map(drop)
    }

    /// Creates a topic with the default settings, unless another client has just created it.
    pub fn create_if_missing(&self, name: &str) -> Result {
        match self.create(name, &self.default_settings(None)?) {
            Err(Error::Store(error)) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created.map(drop),
        }
    }

    /// The numbers of the queues to add, so that a topic has `total` queues.
    pub fn queues_to_add(&self, name: &str, total: u32) -> Result<Range<u32>> {
        if self.topic(Alter, name)?.config().routing != Routing::Manual {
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
        self.0.catalog().add_queues(&self.open(Alter, name)?, numbers.clone().collect())?;
        tracing::info!(topic = name, queues = ?numbers, "added queues");
        Ok(())
    }

    pub fn check_may_delete(&self, name: &str) -> Result {
        self.0.check(Delete, Resource::Topic(name))
    }

    /// Deletes nothing unless the topic with this name is the one with this id.
    pub fn delete_with_id(&self, name: &str, id: TopicId) -> Result {
        if self.open(Delete, name)?.id() != id {
            return Err(Error::UnknownTopic);
        }
        self.0.catalog().delete_topic(name, Some(id)).map_err(unknown_if_not_found)
    }

    pub fn delete(&self, name: &str) -> Result {
        self.check_may_delete(name).and_then(|()| self.0.catalog().delete_topic(name, None))
    }

    pub fn settings(&self, name: &str) -> Result<TopicSettings> {
        self.settings_of(&self.topic(DescribeConfigs, name)?)
    }

    /// Checks what [`Self::alter_settings`] would, and stores nothing.
    pub fn check_settings(&self, name: &str, update: &Update) -> Result {
        self.settings_of(&self.topic(AlterConfigs, name)?)?.updated(update).map(drop)
    }

    /// Stores all of the changes, or none.
    pub fn alter_settings(&self, name: &str, update: &Update) -> Result {
        let (topic, catalog) = (self.open(AlterConfigs, name)?, self.0.catalog());
        let (store, replicas) = (self.0.config(), catalog.replication(&topic)?);
        catalog.alter_topic(&topic, &|config, properties| {
            let next = TopicSettings::of(store, *config, properties)
                .replicated(replicas)
                .updated(update)?;
            (*config, *properties) = (next.config, next.properties);
            Ok(())
        })?;
        tracing::info!(topic = name, changes = %update, "changed a topic's settings");
        Ok(())
    }

    fn settings_of(&self, topic: &Topic) -> Result<TopicSettings> {
        self.0.check_current()?;
        let settings = TopicSettings::of(self.0.config(), topic.config(), &topic.properties());
        Ok(settings.replicated(self.0.catalog().replication(topic)?))
    }

    /// For a change, on a thread that may block.
    fn open(&self, operation: Operation, name: &str) -> Result<Topic> {
        self.0.open_topic(operation, name).map_err(unknown_if_not_found)
    }

    fn topic(&self, operation: Operation, name: &str) -> Result<Topic> {
        self.0.topic(operation, name).map_err(unknown_if_not_found)
    }
}

fn unknown_if_not_found(error: Error) -> Error {
    match error {
        Error::Store(error) if error.kind() == ErrorKind::NotFound => Error::UnknownTopic,
        error => error,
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
