//! Changes to the topics and settings of a single node.

use lastword::{Properties, Queue, Store, StoreConfig, Topic, TopicConfig, TopicId};

use super::{Catalog, Removed, Replication, Result, StoreEdit, TopicEdit};
use crate::model::{OnProgress, Progress};

impl Catalog for Store {
    fn plan_replication(&self, count: Option<u32>) -> Result<Replication> {
        Replication::single(count)
    }

    fn replication(&self, _: &Topic) -> Result<Replication> {
        Ok(Replication::SINGLE)
    }

    fn create_topic(
        &self,
        name: &str,
        config: TopicConfig,
        properties: Properties,
        _: Replication,
    ) -> Result<TopicId> {
        Ok(self.create_topic_with_properties(name, config, properties)?.id())
    }

    fn delete_topic(&self, name: &str, id: Option<TopicId>) -> Result {
        Ok(id.map_or_else(|| Store::delete_topic(self, name), |id| self.delete_topic_with_id(id))?)
    }

    fn alter_topic(&self, topic: &Topic, edit: TopicEdit<'_>) -> Result {
        topic.alter_with_properties(edit)
    }

    fn alter_store(&self, edit: StoreEdit<'_>) -> Result<StoreConfig> {
        Ok(self.alter(edit).map(|()| self.stored_config())?)
    }

    fn add_queues(&self, topic: &Topic, numbers: Vec<u32>) -> Result {
        Ok(numbers.into_iter().try_for_each(|number| topic.add_queue(number).map(drop))?)
    }

    fn drop_queue(&self, topic: &Topic, number: u32) -> Result {
        Ok(topic.drop_queue(number)?)
    }

    fn split(&self, topic: &Topic, queue: u32) -> Result<Vec<u32>> {
        Ok(topic.split(queue)?.into())
    }

    fn merge(&self, topic: &Topic, one: u32, other: u32) -> Result<Vec<u32>> {
        Ok(vec![topic.merge(one, other)?])
    }

    fn trim(&self, queue: &Queue, before: u64) -> Result<u64> {
        queue.trim(before)?;
        Ok(queue.offsets()?.start)
    }

    fn compact(&self, topic: &Topic, progress: OnProgress<'_>) -> Result<Removed> {
        let report =
            topic.compact_with(|it| progress(Progress { done: it.done, total: it.total }))?;
        let bytes = report.bytes_replaced.saturating_sub(report.bytes_written);
        Ok(Removed { messages: report.messages_removed, bytes })
    }
}
