//! OffsetForLeaderEpoch, by which a consumer checks its position after a change of leader.

use super::{Broker, brokers::known_epoch};
use crate::model::Operation;
use crate::server::kafka::protocol::*;

pub fn find_ends(
    broker: &Broker,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let topics = map_partitions(request.topics, |topic, query| {
        let EpochQuery { partition, current_leader_epoch, leader_epoch } = query;
        let found = broker.queue(Operation::Describe, topic, partition).and_then(|queue| {
            let queue = queue.led(known_epoch(current_leader_epoch))?;
            Ok(known_epoch(leader_epoch).map_or(Ok(None), |epoch| queue.end_of_epoch(epoch))?)
        });
        let none = EpochEndOffset { partition, ..Default::default() };
        match found {
            Ok(Some(it)) => EpochEndOffset {
                leader_epoch: it.epoch.cast_signed(),
                end_offset: it.end as i64,
                ..none
            },
            Ok(None) => none,
            Err(error) => EpochEndOffset { error_code: error.code, ..none },
        }
    });
    OffsetForLeaderEpochResponse { topics, ..Default::default() }
}
