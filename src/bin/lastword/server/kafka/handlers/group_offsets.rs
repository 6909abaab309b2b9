//! OffsetCommit and OffsetFetch.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use lastword::GroupOffset;

use crate::server::kafka::{Broker, coordinator::MemberIdentity, protocol::*};
use crate::server::service::MAX_OFFSET_METADATA_BYTES;

pub async fn commit(broker: &Arc<Broker>, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let OffsetCommitRequest { group_id, generation_id, topics, .. } = request;
    let (member_id, group_instance_id) = (&request.member_id, &request.group_instance_id);
    let caller = MemberIdentity { generation_id, member_id, group_instance_id };
    let topics = match broker.coordinator.begin_commit(&group_id, caller).await {
        Ok(guard) => {
            let work = move |broker: &Broker| {
                let _until_stored = guard;
                commit_valid(broker, &group_id, topics)
            };
            broker.blocking(work).await
        }
        Err(error_code) => map_partitions(topics, |_, CommitPartition { partition_index, .. }| {
            CommitResult { partition_index, error_code }
        }),
    };
    OffsetCommitResponse { topics, ..Default::default() }
}

/// Each offset is checked first, so that an invalid one does not fail the others.
fn commit_valid(
    broker: &Broker,
    group: &str,
    topics: Vec<ByTopic<CommitPartition>>,
) -> Vec<ByTopic<CommitResult>> {
    let mut valid = Vec::new();
    let checked = map_partitions(topics, |topic, sent| {
        (sent.partition_index, check(broker, topic, sent).map(|offset| valid.push(offset)))
    });
    let commit = || broker.service.groups.commit(group, &valid).map_err(Code::from);
    let stored = if valid.is_empty() { Ok(()) } else { commit() };
    map_partitions(checked, |_, (partition_index, checked)| CommitResult {
        partition_index,
        error_code: Code::of(checked.and(stored)),
    })
}

fn check(broker: &Broker, topic: &str, sent: CommitPartition) -> Result<GroupOffset, Code> {
    broker.queue(topic, sent.partition_index).map_err(|error| error.code)?;
    let metadata = sent.committed_metadata.unwrap_or_default();
    if metadata.len() > MAX_OFFSET_METADATA_BYTES {
        return Err(Code::OFFSET_METADATA_TOO_LARGE);
    }
    Ok(GroupOffset::signed(topic, sent.partition_index as u32, sent.committed_offset)
        .metadata(metadata))
}

pub fn fetch(broker: &Broker, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let stored = broker.service.groups.offsets(&request.group_id).map_err(Code::from);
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
