//! ListOffsets: a queue's start, its end, or its first offset from a time on.

use lastword::{Queue, ReadOptions};

use super::repeats::Repeats;
use super::{Broker, MAX_TOPIC_NAME};
use crate::server::wire::code::{Code, Refusal};
use crate::server::wire::data::*;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;

pub fn answer(broker: &Broker, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let possible = request.topics.iter().filter(|topic| topic.name.len() <= MAX_TOPIC_NAME);
    let repeats = Repeats::among(possible.flat_map(|topic| {
        topic.partitions.iter().map(|query| (topic.name.as_str(), query.partition_index))
    }));
    let topics = answer_each(request.topics.clone(), |topic, query| {
        let listed = broker.queue(topic, query.partition_index).and_then(|queue| {
            repeats.check(&(topic, query.partition_index), "a partition")?;
            look_up(&queue, query.timestamp)
        });
        let refused =
            |refusal: Refusal| ListedOffset { error_code: refusal.code, ..Default::default() };
        let listed = listed.unwrap_or_else(refused);
        ListedOffset { partition_index: query.partition_index, ..listed }
    });
    ListOffsetsResponse { topics, ..Default::default() }
}

fn look_up(queue: &Queue, timestamp: i64) -> Result<ListedOffset, Refusal> {
    let (offset, timestamp) = match timestamp {
        LATEST => (queue.offsets()?.end, -1),
        EARLIEST => (queue.offsets()?.start, -1),
        ..0 => return Err(Code::UNSUPPORTED_VERSION.because("no such special timestamp")),
        time => {
            let Some(offset) = queue.offset_for_time(time)? else {
                return Ok(ListedOffset::default());
            };
            let read = queue.read(offset, ReadOptions::default().max_messages(1))?;
            let Some(message) = read.iter().next() else { return Ok(ListedOffset::default()) };
            (message.offset(), message.timestamp())
        }
    };
    Ok(ListedOffset { offset: offset as i64, timestamp, ..Default::default() })
}
