//! Describes one topic, and changes its settings and queues.

use lastword::{CleanupPolicy, Topic, TopicConfig};

use super::settings::{has_server_defaults, reset_to_server_default};
use super::{Guard, Resource, Result, stats};
use crate::model::Operation::{self, *};
use crate::model::{Children, Compacted, HeldBack, OnProgress, Progress, QueueDescription};
use crate::model::{SettingChanges, Settings, StatsParams, TopicDescription, TopicReport, Trimmed};

/// What `produce` and the console must know to write and read a topic.
const USAGE_SETTINGS: [&str; 4] =
    ["cleanup.policy", "max.message.bytes", "routing", "segment.bytes"];

pub struct TopicHandle {
    pub(super) name: String,
    pub(super) guard: Guard,
}

impl TopicHandle {
    fn open(&self, operation: Operation) -> Result<Topic> {
        self.guard.topic(operation, &self.name)
    }

    /// A caller who may not see its settings gets only the [`USAGE_SETTINGS`], and no properties.
    pub fn describe(&self) -> Result<TopicDescription> {
        let topic = self.open(Describe)?;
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
            settings: Settings::new(settings, |name| config.is_set(name)),
            properties,
            queues: queues.collect(),
        })
    }

    pub fn stats(&self, params: StatsParams) -> Result<TopicReport> {
        Ok(stats::of_topic(&self.guard, &self.open(Describe)?, params)?)
    }

    /// Stores all of the changes, or none.
    pub fn alter(&self, changes: &SettingChanges) -> Result {
        let of_store = self.guard.config();
        self.open(AlterConfigs)?.alter_with_properties(|config, properties| {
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
            config.validate()
        })?;
        tracing::info!(topic = self.name, %changes, "changed a topic's settings");
        Ok(())
    }

    pub fn split(&self, queue: u32) -> Result<Children> {
        Ok(Children { children: self.open(Alter)?.split(queue)?.into() })
    }

    pub fn merge(&self, one: u32, other: u32) -> Result<Children> {
        Ok(Children { children: vec![self.open(Alter)?.merge(one, other)?] })
    }

    pub fn add_queue(&self, queue: u32) -> Result {
        self.open(Alter)?.add_queue(queue)?;
        tracing::info!(topic = self.name, queue, "added a queue");
        Ok(())
    }

    pub fn drop_queue(&self, queue: u32) -> Result {
        self.open(Delete)?.drop_queue(queue)?;
        tracing::info!(topic = self.name, queue, "dropped a queue");
        Ok(())
    }

    /// A trim may be the way to be rid of damage, so a failed count does not prevent it.
    pub fn trim(&self, number: u32, before: u64) -> Result<Trimmed> {
        let topic = self.open(Delete)?;
        let queue = topic.queue(number)?;
        let is_compacted = topic.config().cleanup_policy != CleanupPolicy::Delete;
        let live = is_compacted.then(|| count_live_keys(&topic, number, before)).transpose();
        queue.trim(before)?;
        let count_error = live.as_ref().err().map(ToString::to_string);
        Ok(Trimmed { start: queue.offsets()?.start, live_keys: live.unwrap_or(None), count_error })
    }

    /// Checks that [`Self::compact`] can begin.
    pub fn check_compact(&self) -> Result {
        self.open(Alter).map(drop)
    }

    pub fn compact(&self, progress: OnProgress<'_>) -> Result<Compacted> {
        let topic = self.open(Alter)?;
        let report =
            topic.compact_with(|it| progress(Progress { done: it.done, total: it.total }))?;
        let (queues, config) = (stats::of_queues(&self.guard, &topic)?, topic.config());
        let held_back = queues.iter().filter(|queue| stats::is_held_back(queue.compaction));
        let held_back =
            held_back.map(|it| HeldBack { queue: it.queue, why: stats::reason_for(it, &config) });
        Ok(Compacted {
            messages_removed: report.messages_removed,
            bytes_freed: report.bytes_replaced.saturating_sub(report.bytes_written),
            messages: queues.iter().map(|queue| queue.messages).sum(),
            bytes: queues.iter().map(|queue| queue.bytes).sum(),
            held_back: held_back.collect(),
        })
    }
}

/// The keys whose latest message is in this queue, below the offset `before`.
fn count_live_keys(topic: &Topic, queue: u32, before: u64) -> lastword::Result<u64> {
    topic.snapshot()?.scan().pages().try_fold(0, |count, page| {
        let page = page?;
        let below = page.iter().filter(|row| row.queue() == queue && row.offset() < before);
        Ok(count + below.count() as u64)
    })
}
