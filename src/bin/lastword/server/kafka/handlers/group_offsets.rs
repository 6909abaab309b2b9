//! OffsetCommit and OffsetFetch.

use std::collections::{BTreeMap, HashSet};

use lastword::GroupOffset;

use super::{Broker, RequestContext, Response};
use crate::server::kafka::coordinator::{CommitGuard, MemberIdentity};
use crate::server::kafka::protocol::*;
use crate::server::service::MAX_OFFSET_METADATA_BYTES;

pub async fn commit(cx: RequestContext, request: OffsetCommitRequest) -> Response {
    let OffsetCommitRequest { generation_id, ref member_id, ref group_instance_id, .. } = request;
    let caller = MemberIdentity { generation_id, member_id, group_instance_id };
    let guard = cx.broker.coordinator.begin_commit(&request.group_id, caller).await;
    cx.blocking(request, |broker, request| commit_valid(broker, request, guard)).await
}

/// Each offset is checked first, so that an invalid one does not fail the others.
fn commit_valid(
    broker: &Broker,
    OffsetCommitRequest { group_id, topics, .. }: OffsetCommitRequest,
    guard: Result<CommitGuard, Code>,
) -> OffsetCommitResponse {
    let (allowed, mut valid) = (guard.as_ref().map_err(|code| *code), Vec::new());
    let checked = map_partitions(topics, |topic, partition| {
        let partition_index = partition.partition_index;
        let offset = allowed.and_then(|_| check(broker, topic, partition));
        (partition_index, offset.map(|offset| valid.push(offset)))
    });
    let commit = || broker.service.groups.commit(&group_id, &valid).map_err(Code::from);
    let stored = if valid.is_empty() { Ok(()) } else { commit() };
    let topics = map_partitions(checked, |_, (partition_index, checked)| CommitResult {
        partition_index,
        error_code: Code::of(checked.and(stored)),
    });
    OffsetCommitResponse { topics, ..Default::default() }
}

fn check(broker: &Broker, topic: &str, partition: CommitPartition) -> Result<GroupOffset, Code> {
    broker.queue(topic, partition.partition_index).map_err(|error| error.code)?;
    let metadata = partition.committed_metadata.unwrap_or_default();
    if metadata.len() > MAX_OFFSET_METADATA_BYTES {
        return Err(Code::OFFSET_METADATA_TOO_LARGE);
    }
    Ok(GroupOffset::signed(topic, partition.partition_index as u32, partition.committed_offset)
        .metadata(metadata))
}

pub fn fetch(cx: &RequestContext, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let stored = cx.broker.service.groups.offsets(&request.group_id).map_err(Code::from);
    let error_code = Code::of(stored.as_ref().map_err(|code| *code));
    let mut by_topic = BTreeMap::<&str, BTreeMap<i32, &GroupOffset>>::new();
    for offset in stored.iter().flatten() {
        if let Ok(partition) = i32::try_from(offset.queue) {
            by_topic.entry(&offset.topic).or_default().insert(partition, offset);
        }
    }
    let everything = by_topic.iter().map(|(&name, all)| ByTopic {
        name: name.into(),
        partitions: all.keys().copied().collect(),
    });
    let wanted = request.topics.map_or_else(|| everything.collect(), distinct_partitions);
    let topics = map_partitions(wanted, |topic, partition_index| {
        let none = FetchedOffset { partition_index, error_code, ..Default::default() };
        let found = by_topic.get(topic).and_then(|all| all.get(&partition_index));
        let Some(it) = found else { return none };
        FetchedOffset { committed_offset: it.to_signed(), metadata: it.metadata.clone(), ..none }
    });
    OffsetFetchResponse { topics, error_code, ..Default::default() }
}

/// Each duplicate would cost the client four bytes, and the server a copy of the metadata.
fn distinct_partitions(mut topics: Vec<ByTopic<i32>>) -> Vec<ByTopic<i32>> {
    let mut seen = BTreeMap::<String, HashSet<i32>>::new();
    for topic in &mut topics {
        let seen = seen.entry(topic.name.clone()).or_default();
        topic.partitions.retain(|&partition| seen.insert(partition));
    }
    topics
}
