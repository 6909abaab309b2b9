//! Groups' committed offsets.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use lastword::{ErrorKind, GroupOffset};

use super::Broker;
use super::groups::refuse;
use crate::server::wire::code::Code;
use crate::server::wire::data::{ByTopic, answer_each};
use crate::server::wire::groups::*;

/// The store's limit. It is checked here so that one partition's fault does not fail the others.
pub const MAX_METADATA_BYTES: usize = 4096;

pub async fn commit(broker: &Arc<Broker>, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let topics = match broker.groups.admit(&request).await {
        Ok(admission) => {
            let work = move |broker: &Broker| {
                let _until_stored = admission;
                store(broker, request)
            };
            broker.blocking(work).await
        }
        Err(error_code) => answer_each(request.topics, |_, asked| CommitResult {
            partition_index: asked.partition_index,
            error_code,
        }),
    };
    OffsetCommitResponse { topics, ..Default::default() }
}

/// Stores all the sound offsets with one sync.
fn store(broker: &Broker, request: OffsetCommitRequest) -> Vec<ByTopic<CommitResult>> {
    let mut sound = Vec::new();
    let checked = answer_each(request.topics, |topic, asked| {
        (asked.partition_index, check(broker, topic, asked).map(|offset| sound.push(offset)))
    });
    let stored = if sound.is_empty() {
        Ok(())
    } else {
        broker.store.group(&request.group_id).and_then(|group| group.commit(&sound)).map_err(refuse)
    };
    answer_each(checked, |_, (partition_index, checked)| CommitResult {
        partition_index,
        error_code: Code::of(checked.and(stored)),
    })
}

fn check(broker: &Broker, topic: &str, asked: CommitPartition) -> Result<GroupOffset, Code> {
    let queue = broker.queue(topic, asked.partition_index).map_err(|refusal| refusal.code)?;
    let metadata = asked.committed_metadata.unwrap_or_default();
    if metadata.len() > MAX_METADATA_BYTES {
        return Err(Code::OFFSET_METADATA_TOO_LARGE);
    }
    Ok(GroupOffset::signed(topic, queue.number(), asked.committed_offset).metadata(metadata))
}

pub fn committed(broker: &Broker, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let (stored, error_code) = match broker.store.group(&request.group_id).and_then(|g| g.offsets())
    {
        Ok(stored) => (stored, Code::NONE),
        // A consumer asks before its first commit has made the group.
        Err(error) if error.kind() == ErrorKind::NotFound => (Vec::new(), Code::NONE),
        Err(error) => (Vec::new(), refuse(error)),
    };
    let mut by_topic = BTreeMap::<&str, BTreeMap<i32, &GroupOffset>>::new();
    for offset in &stored {
        if let Ok(partition) = i32::try_from(offset.queue) {
            by_topic.entry(&offset.topic).or_default().insert(partition, offset);
        }
    }
    let everything = || {
        let topics = by_topic.iter();
        topics.map(|(&name, all)| ByTopic {
            name: name.into(),
            partitions: all.keys().copied().collect(),
        })
    };
    let asked = request.topics.map_or_else(|| everything().collect(), without_repeats);
    let topics = answer_each(asked, |topic, partition_index| {
        let none = FetchedOffset { partition_index, error_code, ..Default::default() };
        match by_topic.get(topic).and_then(|all| all.get(&partition_index)) {
            Some(found) => FetchedOffset {
                committed_offset: found.to_signed(),
                metadata: found.metadata.clone(),
                ..none
            },
            None => none,
        }
    });
    OffsetFetchResponse { topics, error_code, ..Default::default() }
}

/// Each repeat would cost the client four bytes, and the server a copy of the metadata.
fn without_repeats(mut topics: Vec<ByTopic<i32>>) -> Vec<ByTopic<i32>> {
    let mut seen = BTreeMap::<String, HashSet<i32>>::new();
    for topic in &mut topics {
        let seen = seen.entry(topic.name.clone()).or_default();
        topic.partitions.retain(|&partition| seen.insert(partition));
    }
    topics
}
