//! DeleteTopics, by name or by id.

use lastword::TopicId;

use super::super::{Broker, repeated_items::Duplicates};
use crate::server::kafka::handlers::resolved_topic::unknown_id;
use crate::server::kafka::protocol::{codec::Uuid, *};
use crate::server::service::{self, Topics};

pub fn delete(broker: &Broker, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let topics = &broker.service.topics;
    let by_name = |name| TopicToDelete { name: Some(name), topic_id: Uuid::NONE };
    let asked = request.topic_names.into_iter().map(by_name).chain(request.topics);
    // Ids become names first, so that a topic that is given in both ways counts as a duplicate.
    let named = Vec::from_iter(asked.map(|topic| (name_of(topics, &topic), topic)));
    let names = named.iter().filter_map(|(name, _)| name.as_ref().ok().cloned());
    let duplicates = Duplicates::new("a topic", names);
    let results = named.into_iter().map(|(found, TopicToDelete { name, topic_id })| {
        let name = found.as_ref().ok().cloned().or(name);
        let delete =
            |name| duplicates.check(&name).and_then(|()| delete_one(topics, &name, topic_id));
        match found.and_then(delete) {
            Ok(topic_id) => DeletedTopic { name, topic_id, ..Default::default() },
            Err(ApiError { code, message }) => {
                DeletedTopic { name, topic_id, error_code: code, error_message: Some(message) }
            }
        }
    });
    DeleteTopicsResponse { topics: results.collect(), ..Default::default() }
}

fn name_of(topics: &Topics, topic: &TopicToDelete) -> ApiResult<String> {
    match (&topic.name, topic.topic_id) {
        (Some(name), Uuid::NONE) => Ok(name.clone()),
        (None, Uuid(id @ 1..)) => topics.name_of(TopicId(id))?.ok_or_else(unknown_id),
        _ => Err(Code::INVALID_REQUEST.error("a topic needs either a name or an id")),
    }
}

/// Returns the id of the topic that it has deleted.
fn delete_one(topics: &Topics, name: &str, id: Uuid) -> ApiResult<Uuid> {
    if id != Uuid::NONE {
        return match topics.delete_with_id(name, TopicId(id.0)) {
            Err(service::Error::UnknownTopic) => Err(unknown_id()),
            deleted => Ok(deleted.map(|()| id)?),
        };
    }
    topics.check_may_delete(name)?;
    // A topic that is too damaged to give its id can still be deleted.
    let id = topics.id(name).map_or(Uuid::NONE, |id| Uuid(id.0));
    Ok(topics.delete(name).map(|()| id)?)
}
