//! The topic that a produce or a fetch means, by its name or by its id.

use std::sync::Arc;

use lastword::TopicId;

use super::Broker;
use crate::model::Operation;
use crate::server::kafka::protocol::{ApiError, ApiResult, Code, TopicRef};
use crate::server::service::QueueHandle;

pub struct ResolvedTopic {
    pub name: Arc<str>,
    /// The id that the request gave, if any.
    id: Option<TopicId>,
}

impl ResolvedTopic {
    pub fn resolve(broker: &Broker, topic: &TopicRef) -> ApiResult<Self> {
        match topic {
            TopicRef::Name(name) => Ok(Self { name: Arc::clone(name), id: None }),
            TopicRef::Id(id) => {
                let id = TopicId(id.0);
                let name = broker.service.topics.name_of(id)?.ok_or_else(unknown_id)?;
                Ok(Self { name: name.into(), id: Some(id) })
            }
        }
    }

    pub fn queue(
        &self,
        broker: &Broker,
        operation: Operation,
        partition: i32,
    ) -> ApiResult<QueueHandle> {
        let queue = broker.queue(operation, &self.name, partition)?;
        // The name may have passed to a new topic since the id was resolved.
        match self.id {
            Some(id) if id != queue.topic_id() => Err(unknown_id()),
            _ => Ok(queue),
        }
    }
}

pub fn unknown_id() -> ApiError {
    Code::UNKNOWN_TOPIC_ID.error("no topic has this id")
}
