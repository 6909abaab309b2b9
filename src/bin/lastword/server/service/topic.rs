//! Describes one topic, and changes its settings and queues.

use lastword::{CleanupPolicy, Topic, TopicConfig};

use super::settings::{has_server_defaults, reset_to_server_default};
use super::{Guard, Resource, Result, stats};
use crate::model::Operation::{self, *};
use crate::model::{Children, Compacted, HeldBack, OnProgress, QueueDescription, StaleParams};
use crate::model::{SettingChanges, Settings, StatsParams, TopicDescription, TopicReport, Trimmed};
use crate::server::cluster::upkeep;

/// What `produce` and the console must know to write and read a topic.
const USAGE_SETTINGS: [&str; 4] =
    ["cleanup.policy", "max.message.bytes", "routing", "segment.bytes"];

pub struct TopicHandle {
    pub(super) name: String,
    pub(super) guard: Guard,
}

impl TopicHandle {
    fn open(&self, operation: Operation) -> Result<Topic> {
        self.guard.open_topic(operation, &self.name)
    }

    /// A caller who may not see its settings gets only the [`USAGE_SETTINGS`], and no properties.
    pub fn describe(&self, StaleParams { stale }: StaleParams) -> Result<TopicDescription> {
        let topic =
            if stale { self.guard.topic(Describe, &self.name) } else { self.open(Describe) }?;
        let queues = topic.lineage()?.into_iter().map(|node| QueueDescription {
            queue: node.queue,
            sealed: !node.children.is_empty(),
            parents: node.parents,
            children: node.children,
            first_offset: node.first_offset,
            hash_range: [node.hash_range.start, node.hash_range.end],
        });
        let config = topic.config();
        let is_shown = self.guard.allows(DescribeConfigs, Resource::Topic(&self.name));
        let mut settings = config.settings();
        settings.retain(|(name, _)| is_shown || USAGE_SETTINGS.contains(name));
        let properties = if is_shown { (*topic.properties()).clone() } else { Default::default() };
        Ok(TopicDescription {
            topic: self.name.clone(),
            id: topic.id().to_string(),
            replicas: self
                .guard
                .cluster()
                .and(Some(self.guard.catalog().replication(&topic)?.wanted)),
            settings: Settings::new(settings, |name| config.is_set(name)),
            properties,
            queues: queues.collect(),
        })
    }

    pub fn stats(&self, params: StatsParams) -> Result<TopicReport> {
        stats::of_topic(&self.guard, &self.name, params)
    }

    /// Stores all of the changes, or none.
    pub fn alter(&self, changes: &SettingChanges) -> Result {
        let of_store = self.guard.config();
        self.guard.catalog().alter_topic(&self.open(AlterConfigs)?, &|config, properties| {
            // The library's defaults would compact the events of a client's topic, or age them out.
            let is_served = has_server_defaults(*config);
            changes.unset.iter().try_for_each(|name| match is_served {
                true => reset_to_server_default(config, of_store, name),
                false => config.unset(name),
            })?;
            let mut given = TopicConfig::default();
            for (name, value) in &changes.set {
                config.set(name, &value.0).and_then(|()| given.set(name, &value.0))?;
            }
            // A property keeps the form in which a Kafka client gave the old value, such as gzip.
            properties.retain(|name, _| !given.is_set(name));
            Ok(config.validate()?)
        })?;
        tracing::info!(topic = self.name, %changes, "changed a topic's settings");
        Ok(())
    }

    pub fn split(&self, queue: u32) -> Result<Children> {
        Ok(Children { children: self.guard.catalog().split(&self.open(Alter)?, queue)? })
    }

    pub fn merge(&self, one: u32, other: u32) -> Result<Children> {
        Ok(Children { children: self.guard.catalog().merge(&self.open(Alter)?, one, other)? })
    }

    pub fn add_queue(&self, queue: u32) -> Result {
        self.guard.catalog().add_queues(&self.open(Alter)?, vec![queue])?;
        tracing::info!(topic = self.name, queue, "added a queue");
        Ok(())
    }

    pub fn drop_queue(&self, queue: u32) -> Result {
        self.guard.catalog().drop_queue(&self.open(Delete)?, queue)?;
        tracing::info!(topic = self.name, queue, "dropped a queue");
        Ok(())
    }

    /// A trim may be the way to be rid of damage, so a failed count does not prevent it.
    pub fn trim(&self, number: u32, before: u64) -> Result<Trimmed> {
        let topic = self.open(Delete)?;
        let queue = topic.queue(number)?;
        let is_compacted = topic.config().cleanup_policy != CleanupPolicy::Delete;
        let live = is_compacted.then(|| self.count_live_keys(&topic, number, before)).transpose();
        let start = self.guard.catalog().trim(&queue, before)?;
        let count_error = live.as_ref().err().map(ToString::to_string);
        Ok(Trimmed { start, live_keys: live.unwrap_or(None), count_error })
    }

    /// Checks that [`Self::compact`] can begin.
    pub fn check_compact(&self) -> Result {
        self.open(Alter).map(drop)
    }

    pub fn compact(&self, progress: OnProgress<'_>) -> Result<Compacted> {
        let topic = self.open(Alter)?;
        let removed = self.guard.catalog().compact(&topic, progress)?;
        let (queues, config) = (stats::of_queues(&self.guard, &topic)?, topic.config());
        let held_back = queues.iter().filter(|queue| stats::is_held_back(queue.compaction));
        let held_back =
            held_back.map(|it| HeldBack { queue: it.queue, why: stats::reason_for(it, &config) });
        Ok(Compacted {
            messages_removed: removed.messages,
            bytes_freed: removed.bytes,
            messages: queues.iter().map(|queue| queue.messages).sum(),
            bytes: queues.iter().map(|queue| queue.bytes).sum(),
            held_back: held_back.collect(),
        })
    }

    /// The keys whose latest message is in this queue, below the offset `before`.
    fn count_live_keys(&self, topic: &Topic, queue: u32, before: u64) -> Result<u64> {
        Ok(match self.guard.cluster() {
            Some(node) => node.host.block_on(node.trims.count_live_keys(topic, queue, before))?,
            None => upkeep::count_live_keys(topic, queue, before)?,
        })
    }
}
