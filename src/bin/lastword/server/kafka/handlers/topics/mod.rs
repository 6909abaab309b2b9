//! CreateTopics, CreatePartitions, DeleteTopics and DeleteRecords.

mod create;
mod delete;

use super::{Broker, brokers, repeated_items::Duplicates};
use crate::model::Operation;
use crate::server::kafka::protocol::*;
pub use create::create;
pub use delete::delete;

const METADATA_TOPIC: &str = "__cluster_metadata";
/// The topics in which Kafka keeps its own state. Tools ask for them to see whether they exist.
pub const INTERNAL_TOPICS: [&str; 4] =
    [METADATA_TOPIC, "__consumer_offsets", "__share_group_state", "__transaction_state"];

/// The cluster places replicas itself, so it can keep only an assignment that leaves it no choice.
fn check_replicas(broker: &Broker, assigned: &[i32]) -> ApiResult {
    let (all, mut assigned) = (brokers::all_ids(&broker.service), assigned.to_vec());
    assigned.sort_unstable();
    match &all[..] {
        all if all == assigned => Ok(()),
        [only] => Err(Code::INVALID_REPLICA_ASSIGNMENT.error(format!("the only broker is {only}"))),
        all => Err(Code::INVALID_REPLICA_ASSIGNMENT.error(format_args!(
            "the cluster places replicas itself: give a replication factor, or name all of {all:?}"
        ))),
    }
}

pub fn create_partitions(
    broker: &Broker,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let duplicates = Duplicates::new("a topic", request.topics.iter().map(|it| it.name.clone()));
    let topics = request.topics.into_iter().map(|topic| {
        let (error_code, error_message) =
            duplicates.apply(&topic.name, || grow(broker, &topic, request.validate_only));
        CreatePartitionsResult { name: topic.name, error_code, error_message }
    });
    CreatePartitionsResponse { topics: topics.collect(), ..Default::default() }
}

fn grow(broker: &Broker, topic: &NewPartitions, validate_only: bool) -> ApiResult {
    let topics = &broker.service.topics;
    let added = topics.queues_to_add(&topic.name, topic.count.try_into().unwrap_or(0))?;
    topic.assignments.iter().flatten().try_for_each(|it| check_replicas(broker, &it.broker_ids))?;
    if topic.assignments.as_ref().is_some_and(|assignments| assignments.len() != added.len()) {
        let reason = format!("each of the {} new partitions needs one assignment", added.len());
        return Err(Code::INVALID_REPLICA_ASSIGNMENT.error(reason));
    }
    if validate_only { Ok(()) } else { Ok(topics.add_queues(&topic.name, added)?) }
}

pub fn delete_records(broker: &Broker, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let trim = |topic: &str, DeleteRecordsPartition { partition_index, offset }| {
        // -1 means the end. Any other negative offset becomes one that is out of range.
        let before = (offset != -1).then_some(offset.cast_unsigned());
        let trimmed = broker
            .queue(Operation::Delete, topic, partition_index)
            .and_then(|it| Ok(it.led(None)?.trim(before)?));
        let (low_watermark, error_code) = match trimmed {
            Ok(start) => (start as i64, Code::NONE),
            Err(error) => (-1, error.logged("trim", topic).code),
        };
        DeleteRecordsResult { partition_index, low_watermark, error_code }
    };
    DeleteRecordsResponse { topics: map_partitions(request.topics, trim), ..Default::default() }
}
