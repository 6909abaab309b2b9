//! OffsetCommit, TxnOffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::{BTreeMap, HashSet};

use lastword::GroupOffset;

use super::repeated_items::{distinct, distinct_partitions};
use super::{Broker, RequestContext, Response, transactions};
use crate::model::Operation;
use crate::server::kafka::coordinator::{CommitKind, DeleteAccess, DescribeAccess};
use crate::server::kafka::coordinator::{MemberAccess, MemberIdentity};
use crate::server::kafka::protocol::*;
use crate::server::service::{
    EpochOffset, MAX_OFFSET_METADATA_BYTES, MAX_TOPIC_NAME, Offsets, Resource,
};

const FIRST_COMMIT_WITH_EPOCH: i16 = 9;
/// The first version of TxnOffsetCommit that has the code `TRANSACTION_ABORTABLE`.
const FIRST_WITH_ABORTABLE: i16 = 4;
/// The first that needs no AddOffsetsToTxn before it.
const FIRST_THAT_ADDS_GROUP: i16 = 5;
/// Before this version of OffsetFetch, a group's error is given for each of its partitions.
const FIRST_WITH_GROUP_ERROR: i16 = 2;
const FIRST_BATCHED_FETCH: i16 = 8;

pub async fn commit(cx: RequestContext, request: OffsetCommitRequest) -> Response {
    let has_epoch = cx.header.version >= FIRST_COMMIT_WITH_EPOCH;
    let kind = if has_epoch { CommitKind::Plain } else { CommitKind::BeforeMemberEpochs };
    let guard = cx.broker.coordinator.commits.begin(&request.group_id).await;
    let commit = move |broker: &Broker, request: OffsetCommitRequest| {
        let OffsetCommitRequest { ref group_id, ref member_id, ref group_instance_id, .. } =
            request;
        let caller =
            MemberIdentity { generation_id: request.generation_id, member_id, group_instance_id };
        let access = MemberAccess::new(broker, group_id);
        let topics = store_valid(broker, request.topics, access, |access, offsets| {
            access.check_commit(caller, kind, offsets)?;
            access.commit(offsets)
        });
        drop(guard);
        OffsetCommitResponse { topics, ..Default::default() }
    };
    cx.blocking(request, commit).await
}

/// Stores offsets in a transaction. A partition's new owner waits until they are stored, and then,
/// if it asks for stable offsets, for the transaction's end.
pub async fn stage(cx: RequestContext, request: TxnOffsetCommitRequest) -> Response {
    let guard = cx.broker.coordinator.commits.begin(&request.group_id).await;
    let version = cx.header.version;
    let stage = move |broker: &Broker, request: TxnOffsetCommitRequest| {
        let TxnOffsetCommitRequest { ref group_id, ref member_id, ref group_instance_id, .. } =
            request;
        let caller =
            MemberIdentity { generation_id: request.generation_id, member_id, group_instance_id };
        let partitions = map_partitions(request.topics, |_, it| CommitPartition {
            partition_index: it.partition_index,
            committed_offset: it.committed_offset,
            committed_leader_epoch: it.committed_leader_epoch,
            committed_metadata: it.committed_metadata,
            ..Default::default()
        });
        let (name, id) = (&request.transactional_id, request.producer_id);
        let producer = transactions::producer(broker, name, id, request.producer_epoch);
        let both = producer
            .map_err(ApiError::from)
            .and_then(|it| Ok((it, MemberAccess::new(broker, group_id)?)));
        let topics = store_valid(broker, partitions, both, |(producer, access), offsets| {
            let check_member = || access.check_commit(caller, CommitKind::Transactional, offsets);
            check_member()?;
            let adds_group = version >= FIRST_THAT_ADDS_GROUP;
            let included =
                if adds_group { producer.add_group_implicitly(group_id) } else { Ok(()) };
            let added = included.and_then(|()| producer.add_offsets(group_id, offsets));
            match transactions::logged(name, added) {
                Err(Code::INVALID_TXN_STATE) if version >= FIRST_WITH_ABORTABLE => {
                    Err(Code::TRANSACTION_ABORTABLE)
                }
                // A generation may have ended during the sync. The client then aborts.
                added => added.and_then(|()| check_member()),
            }
        });
        drop(guard);
        TxnOffsetCommitResponse { topics, ..Default::default() }
    };
    cx.blocking(request, stage).await
}

/// Each offset is checked first, so that an invalid one does not fail the others.
fn store_valid<A>(
    broker: &Broker,
    topics: Vec<ByTopic<CommitPartition>>,
    access: ApiResult<A>,
    store: impl FnOnce(A, &[EpochOffset]) -> Result<(), Code>,
) -> Vec<ByTopic<CommitResult>> {
    let (mut valid, access) = (Vec::new(), access.map_err(|error| error.code));
    let checked = map_partitions(topics, |topic, partition| {
        let partition_index = partition.partition_index;
        let offset =
            access.as_ref().map_err(|code| *code).and_then(|_| check(broker, topic, partition));
        (partition_index, offset.map(|offset| valid.push(offset)))
    });
    let stored = if valid.is_empty() { Ok(()) } else { access.and_then(|it| store(it, &valid)) };
    map_partitions(checked, |_, (index, checked)| outcome(index, checked.and(stored)))
}

fn outcome(partition_index: i32, result: Result<(), Code>) -> CommitResult {
    CommitResult { partition_index, error_code: Code::of(result) }
}

fn check(broker: &Broker, topic: &str, partition: CommitPartition) -> Result<EpochOffset, Code> {
    let queue = readable_queue(broker, topic, partition.partition_index)?;
    let metadata = partition.committed_metadata.unwrap_or_default();
    if metadata.len() > MAX_OFFSET_METADATA_BYTES {
        return Err(Code::OFFSET_METADATA_TOO_LARGE);
    }
    let offset = GroupOffset::signed(topic, queue, partition.committed_offset).metadata(metadata);
    Ok(EpochOffset { offset, leader_epoch: partition.committed_leader_epoch.try_into().ok() })
}

fn readable_queue(broker: &Broker, topic: &str, partition: i32) -> Result<u32, Code> {
    let queue = broker.queue(Operation::Read, topic, partition);
    queue.map(|_| partition.cast_unsigned()).map_err(|error| error.code)
}

pub async fn fetch(cx: RequestContext, request: OffsetFetchRequest) -> Response {
    for group in request.groups.iter().map(|it| &it.group_id).chain([&request.group_id]) {
        cx.broker.coordinator.commits.await_earlier(group).await;
    }
    cx.listing(request, fetch_groups).await
}

fn fetch_groups(cx: &RequestContext, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let OffsetFetchRequest { group_id, topics, groups, require_stable } = request;
    let fetch = |query: &GroupQuery| fetch_group(&cx.broker, query, require_stable);
    if cx.header.version >= FIRST_BATCHED_FETCH {
        let groups = distinct(groups, |it| it.group_id.clone()).into_iter().map(|query| {
            let (fetched, group_id) = (fetch(&query), query.group_id);
            match fetched {
                Ok(topics) => FetchedGroup { group_id, topics, ..Default::default() },
                Err(error_code) => FetchedGroup { group_id, error_code, ..Default::default() },
            }
        });
        return OffsetFetchResponse { groups: groups.collect(), ..Default::default() };
    }
    let query = GroupQuery { group_id, topics, ..Default::default() };
    match fetch(&query) {
        Ok(topics) => OffsetFetchResponse { topics, ..Default::default() },
        Err(error_code) => {
            let named = query.topics.filter(|_| cx.header.version < FIRST_WITH_GROUP_ERROR);
            let topics =
                map_partitions(named.unwrap_or_default(), |_, it| no_offset(it, error_code));
            OffsetFetchResponse { topics, error_code, ..Default::default() }
        }
    }
}

fn no_offset(partition_index: i32, error_code: Code) -> FetchedOffset {
    FetchedOffset { partition_index, error_code, ..Default::default() }
}

fn fetch_group(
    broker: &Broker,
    query: &GroupQuery,
    require_stable: bool,
) -> Result<Vec<ByTopic<FetchedOffset>>, Code> {
    let (groups, name) = (&broker.service.groups, &query.group_id);
    let access = DescribeAccess::new(broker, name).map_err(|error| error.code)?;
    access.check_fetch(query.member_id.as_deref().unwrap_or_default(), query.member_epoch)?;
    let Offsets { committed, undecided } = groups.offsets(name, require_stable)?;
    let undecided: HashSet<_> =
        undecided.iter().map(|(topic, queue)| (topic.as_str(), i64::from(*queue))).collect();
    let mut by_topic = BTreeMap::<&str, BTreeMap<i32, &EpochOffset>>::new();
    for stored @ EpochOffset { offset, .. } in &committed {
        if let Ok(partition) = i32::try_from(offset.queue) {
            by_topic.entry(&offset.topic).or_default().insert(partition, stored);
        }
    }
    let everything = by_topic.iter().map(|(&name, all)| ByTopic {
        name: name.into(),
        partitions: all.keys().copied().collect(),
    });
    let wanted = query.topics.clone().map_or_else(|| everything.collect(), distinct_partitions);
    let find = |topic: &str, index: i32| {
        if topic.len() <= MAX_TOPIC_NAME && undecided.contains(&(topic, index.into())) {
            return no_offset(index, Code::UNSTABLE_OFFSET_COMMIT);
        }
        let none = no_offset(index, Code::NONE);
        let Some(it) = by_topic.get(topic).and_then(|all| all.get(&index)) else { return none };
        FetchedOffset {
            committed_offset: it.offset.to_signed(),
            committed_leader_epoch: it.leader_epoch.map_or(-1, u32::cast_signed),
            metadata: it.offset.metadata.clone(),
            ..none
        }
    };
    let of_topic = |ByTopic { name, partitions }: ByTopic<i32>| {
        let seen = broker.service.guard.check(Operation::Describe, Resource::Topic(&name));
        let partitions = match seen.map_err(Code::from) {
            Ok(()) => partitions.into_iter().map(|index| find(&name, index)).collect(),
            Err(code) => partitions.into_iter().map(|index| no_offset(index, code)).collect(),
        };
        ByTopic { name, partitions }
    };
    Ok(wanted.into_iter().map(of_topic).collect())
}

pub fn delete(broker: &Broker, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let access = match DeleteAccess::to_delete_offsets(broker, &request.group_id) {
        Ok(access) => access,
        Err(error) => return OffsetDeleteResponse { error_code: error.code, ..Default::default() },
    };
    let of_topic = |ByTopic { name, partitions }: ByTopic<PartitionToForget>| {
        let indexes = partitions.iter().map(|it| it.partition_index);
        let checked = Vec::from_iter(indexes.map(|it| (it, readable_queue(broker, &name, it))));
        let queues = Vec::from_iter(checked.iter().filter_map(|(_, queue)| queue.ok()));
        let deleted =
            if queues.is_empty() { Ok(()) } else { access.delete_offsets(&name, &queues) };
        let partitions =
            checked.into_iter().map(|(index, queue)| outcome(index, queue.and(deleted)));
        ByTopic { partitions: partitions.collect(), name }
    };
    OffsetDeleteResponse {
        topics: request.topics.into_iter().map(of_topic).collect(),
        ..Default::default()
    }
}
