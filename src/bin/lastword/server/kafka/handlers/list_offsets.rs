//! ListOffsets: a queue's start, its end, or the offset of a message that a timestamp picks.
//!
//! There are no replicas, so a request that claims to be from one is served as any consumer's is.

use lastword::{Isolation, Message};

use super::{Broker, isolation, repeated_items::Duplicates};
use crate::model::Operation;
use crate::server::kafka::protocol::*;
use crate::server::service::{MAX_TOPIC_NAME, QueueHandle};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

pub fn list(broker: &Broker, request: ListOffsetsRequest, version: i16) -> ListOffsetsResponse {
    // A name is hashed once for each partition, so names that are too long to exist are left out.
    let possible = request.topics.iter().filter(|topic| topic.name.len() <= MAX_TOPIC_NAME);
    let keys = possible.flat_map(|it| it.partitions.iter().map(|p| (&*it.name, p.partition_index)));
    let duplicates = Duplicates::new("a partition", keys);
    let isolation = isolation(request.isolation_level);
    let topics = map_partitions(request.topics.clone(), |topic, query| {
        let OffsetQuery { partition_index, timestamp, .. } = query;
        let none = ListedOffset { partition_index, ..Default::default() };
        let found = broker.queue(Operation::Describe, topic, partition_index).and_then(|queue| {
            duplicates.check(&(topic, partition_index))?;
            find(&queue, timestamp, isolation, version)
        });
        match found {
            Ok(Some((at, timestamp))) => ListedOffset { offset: at as i64, timestamp, ..none },
            Ok(None) => none,
            Err(error) => ListedOffset { error_code: error.code, ..none },
        }
    });
    ListOffsetsResponse { topics, ..Default::default() }
}

/// The offset that `timestamp` asks for, with the timestamp there if it is a message's.
fn find(
    queue: &QueueHandle,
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
