//! ListOffsets: a queue's start, its end, or the offset of a message that a timestamp picks.
//!
//! Replicas do not use it, so a request that claims to be from one is served as any consumer's is.

use lastword::{Isolation, Message};

use super::brokers::{epoch_field, known_epoch};
use super::{Broker, isolation, repeated_items::Duplicates};
use crate::model::Operation;
use crate::server::kafka::protocol::*;
use crate::server::service::{Error, LeaderError, LedQueue, MAX_TOPIC_NAME};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
/// The first version that has the code `OFFSET_NOT_AVAILABLE`.
const FIRST_WITH_NOT_AVAILABLE: i16 = 5;

pub fn list(broker: &Broker, request: ListOffsetsRequest, version: i16) -> ListOffsetsResponse {
    // A name is hashed once for each partition, so names that are too long to exist are left out.
    let possible = request.topics.iter().filter(|topic| topic.name.len() <= MAX_TOPIC_NAME);
    let keys = possible.flat_map(|it| it.partitions.iter().map(|p| (&*it.name, p.partition_index)));
    let duplicates = Duplicates::new("a partition", keys);
    let isolation = isolation(request.isolation_level);
    let opened = map_partitions(request.topics.clone(), |topic, query| {
        let queue = broker.queue(Operation::Describe, topic, query.partition_index);
        let queue = queue.and_then(|queue| {
            duplicates.check(&(topic, query.partition_index))?;
            queue.led(known_epoch(query.current_leader_epoch)).map_err(|it| explain(it, version))
        });
        (query, queue.map_err(|error| error.code))
    });
    let queues = opened.iter().flat_map(|topic| &topic.partitions).flat_map(|(_, queue)| queue);
    let mut confirmed = LedQueue::confirm_all(queues).into_iter();
    let topics = map_partitions(opened, |_, (query, queue)| {
        let none = ListedOffset { partition_index: query.partition_index, ..Default::default() };
        let listed = queue.and_then(|queue| {
            confirmed.next().transpose()?;
            let found = find(&queue, query.timestamp, isolation, version).map_err(|it| it.code)?;
            let Some((at, timestamp)) = found else { return Ok(none.clone()) };
            let leader_epoch = epoch_field(match query.timestamp {
                LATEST => queue.leader_epoch(),
                _ => queue.epoch_at(at).map(|it| it.epoch),
            });
            Ok(ListedOffset { offset: at as i64, timestamp, leader_epoch, ..none })
        });
        listed.unwrap_or_else(|error_code| ListedOffset { error_code, ..none })
    });
    ListOffsetsResponse { topics, ..Default::default() }
}

fn explain(error: Error, version: i16) -> ApiError {
    match (error, version) {
        (error @ Error::Leader(LeaderError::Starting), FIRST_WITH_NOT_AVAILABLE..) => {
            Code::OFFSET_NOT_AVAILABLE.error(error)
        }
        (error, _) => error.into(),
    }
}

/// The offset that `timestamp` asks for, with the timestamp there if it is a message's.
fn find(
    queue: &LedQueue,
    timestamp: i64,
    isolation: Isolation,
    version: i16,
) -> ApiResult<Option<(u64, i64)>> {
    let place = |message: Message| (message.offset(), message.timestamp());
    Ok(match (timestamp, version) {
        (0.., _) => queue.first_since(timestamp, isolation)?.map(place),
        (LATEST, _) => Some((queue.end(isolation)?, -1)),
        (MAX_TIMESTAMP, 7..) => queue.max_by_timestamp(isolation)?.map(place),
        // With no remote storage, all of a queue is local and none of it is tiered.
        (EARLIEST, _) | (EARLIEST_LOCAL, 8..) => Some((queue.offsets()?.start, -1)),
        (LATEST_TIERED, 9..) => None,
        _ => return Err(Code::UNSUPPORTED_VERSION.error("no such special timestamp")),
    })
}
