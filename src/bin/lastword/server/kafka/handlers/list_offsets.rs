//! ListOffsets: a queue's start, its end, or its first offset from a time on.

use super::{Broker, isolation, repeated_items::Duplicates};
use crate::model::Operation;
use crate::server::{kafka::protocol::*, service::MAX_TOPIC_NAME};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;

pub fn list(broker: &Broker, request: ListOffsetsRequest) -> ListOffsetsResponse {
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
            Ok(match timestamp {
                LATEST => Some((queue.end(isolation)?, -1)),
                EARLIEST => Some((queue.offsets()?.start, -1)),
                ..0 => return Err(Code::UNSUPPORTED_VERSION.error("no such special timestamp")),
                time => queue.first_since(time, isolation)?.map(|it| (it.offset(), it.timestamp())),
            })
        });
        match found {
            Ok(Some((at, timestamp))) => ListedOffset { offset: at as i64, timestamp, ..none },
            Ok(None) => none,
            Err(error) => ListedOffset { error_code: error.code, ..none },
        }
    });
    ListOffsetsResponse { topics, ..Default::default() }
}
