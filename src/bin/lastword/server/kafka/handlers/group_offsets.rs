//! OffsetCommit, TxnOffsetCommit and OffsetFetch.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use lastword::GroupOffset;

use super::repeated_items::distinct_partitions;
use super::{Broker, RequestContext, Response, transactions};
use crate::model::Operation;
use crate::server::kafka::coordinator::MemberIdentity;
use crate::server::kafka::protocol::*;
use crate::server::service::{MAX_OFFSET_METADATA_BYTES, MAX_TOPIC_NAME};

pub async fn commit(cx: RequestContext, request: OffsetCommitRequest) -> Response {
    let guard = cx.broker.coordinator.begin_commit().await;
    let commit = move |broker: &Broker, request: OffsetCommitRequest| {
        let OffsetCommitRequest { ref group_id, ref member_id, ref group_instance_id, .. } =
            request;
        let caller =
            MemberIdentity { generation_id: request.generation_id, member_id, group_instance_id };
        let allowed =
            broker.coordinator.with_group(group_id, |it| it.check_commit(Instant::now(), caller));
        let topics = store_valid(broker, request.topics, allowed, |offsets| {
            Ok(broker.service.groups.commit(group_id, offsets)?)
        });
        drop(guard);
        OffsetCommitResponse { topics, ..Default::default() }
    };
    cx.blocking(request, commit).await
}

/// Stores offsets in a transaction. No partition has a new owner before they are stored, and from
/// then on an owner that asks for stable offsets waits for the transaction's end.
pub async fn stage(cx: RequestContext, request: TxnOffsetCommitRequest) -> Response {
    let guard = cx.broker.coordinator.begin_commit().await;
    let stage = move |broker: &Broker, request: TxnOffsetCommitRequest| {
        let TxnOffsetCommitRequest { ref group_id, ref member_id, ref group_instance_id, .. } =
            request;
        let caller =
            MemberIdentity { generation_id: request.generation_id, member_id, group_instance_id };
        let check_member =
            || broker.coordinator.with_group(group_id, |it| it.check_transactional_commit(caller));
        let partitions = map_partitions(request.topics, |_, it| CommitPartition {
            partition_index: it.partition_index,
            committed_offset: it.committed_offset,
            committed_metadata: it.committed_metadata,
            ..Default::default()
        });
        let topics = store_valid(broker, partitions, check_member(), |offsets| {
            let (name, id) = (&request.transactional_id, request.producer_id);
            let producer = transactions::producer(broker, name, id, request.producer_epoch);
            transactions::logged(name, producer.and_then(|it| it.add_offsets(group_id, offsets)))?;
            // A generation may have ended during the sync. The client then aborts.
            check_member()
        });
        drop(guard);
        TxnOffsetCommitResponse { topics, ..Default::default() }
    };
    cx.blocking(request, stage).await
}

/// Each offset is checked first, so that an invalid one does not fail the others.
fn store_valid(
    broker: &Broker,
    topics: Vec<ByTopic<CommitPartition>>,
    allowed: Result<(), Code>,
    store: impl FnOnce(&[GroupOffset]) -> Result<(), Code>,
) -> Vec<ByTopic<CommitResult>> {
    let mut valid = Vec::new();
    let checked = map_partitions(topics, |topic, partition| {
        let partition_index = partition.partition_index;
        let offset = allowed.and_then(|()| check(broker, topic, partition));
        (partition_index, offset.map(|offset| valid.push(offset)))
    });
    let stored = if valid.is_empty() { Ok(()) } else { store(&valid) };
    map_partitions(checked, |_, (partition_index, checked)| CommitResult {
        partition_index,
        error_code: Code::of(checked.and(stored)),
    })
}

fn check(broker: &Broker, topic: &str, partition: CommitPartition) -> Result<GroupOffset, Code> {
    broker.queue(Operation::Read, topic, partition.partition_index).map_err(|error| error.code)?;
    let metadata = partition.committed_metadata.unwrap_or_default();
    if metadata.len() > MAX_OFFSET_METADATA_BYTES {
        return Err(Code::OFFSET_METADATA_TOO_LARGE);
    }
    Ok(GroupOffset::signed(topic, partition.partition_index as u32, partition.committed_offset)
        .metadata(metadata))
}

pub fn fetch(cx: &RequestContext, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let (groups, name) = (&cx.broker.service.groups, &request.group_id);
    let undecided =
        if request.require_stable { groups.undecided_offsets(name) } else { Ok(Vec::new()) };
    let ((undecided, stored), error_code) =
        match undecided.and_then(|undecided| Ok((undecided, groups.offsets(name)?))) {
            Ok(both) => (both, Code::NONE),
            Err(error) => (Default::default(), error.into()),
        };
    let undecided: HashSet<_> =
        undecided.iter().map(|(topic, queue)| (topic.as_str(), i64::from(*queue))).collect();
    let mut by_topic = BTreeMap::<&str, BTreeMap<i32, &GroupOffset>>::new();
    for offset in &stored {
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
        if topic.len() <= MAX_TOPIC_NAME && undecided.contains(&(topic, partition_index.into())) {
            return FetchedOffset { error_code: Code::UNSTABLE_OFFSET_COMMIT, ..none };
        }
        let found = by_topic.get(topic).and_then(|all| all.get(&partition_index));
        let Some(it) = found else { return none };
        FetchedOffset { committed_offset: it.to_signed(), metadata: it.metadata.clone(), ..none }
    });
    OffsetFetchResponse { topics, error_code, ..Default::default() }
}

pub fn delete(_: &Broker, _: OffsetDeleteRequest) -> OffsetDeleteResponse {
    Default::default()
}
