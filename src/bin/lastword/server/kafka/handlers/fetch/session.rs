//! One fetch session (KIP-227): what a client has asked for, and what it has been told.

use indexmap::IndexMap;

use crate::server::kafka::protocol::{codec::footprint, *};
use crate::server::service::MAX_TOPIC_NAME;

/// The bytes that a session keeps for a partition, without its topic's name.
const PARTITION_BYTES: usize = 160;

pub struct FetchSession {
    pub id: i32,
    next_epoch: i32,
    has_topic_ids: bool,
    /// In the order in which they are read.
    partitions: IndexMap<(TopicRef, i32), CachedPartition>,
}

#[derive(Default)]
struct CachedPartition {
    leader_epoch: i32,
    offset: i64,
    max_bytes: i32,
    /// The high watermark, the last stable offset and the start that the client knows.
    told: Option<[i64; 3]>,
    had_records: bool,
    is_forgotten: bool,
}

impl FetchSession {
    /// An empty one, whose first request is a full one.
    pub fn new(id: i32, version: i16) -> Self {
        let has_topic_ids = version >= TopicRef::FIRST_WITH_ID;
        Self { id, next_epoch: 0, has_topic_ids, partitions: IndexMap::new() }
    }

    /// Whether a session can take these topics. It hashes a name once for each partition, so it
    /// takes none that is too long to exist.
    pub fn can_hold(request: &FetchRequest) -> bool {
        let wanted = request.topics.iter().map(|topic| &topic.name);
        let mut names = wanted.chain(request.forgotten_topics.iter().map(|topic| &topic.name));
        names.all(|name| name_len(name) <= MAX_TOPIC_NAME)
    }

    /// Checks that a request is the session's next.
    pub fn check(&self, epoch: i32, version: i16) -> Result<(), Code> {
        if epoch != self.next_epoch {
            return Err(Code::INVALID_FETCH_SESSION_EPOCH);
        }
        if self.has_topic_ids != (version >= TopicRef::FIRST_WITH_ID) {
            return Err(Code::FETCH_SESSION_TOPIC_ID_ERROR);
        }
        Ok(())
    }

    /// Adds, changes and forgets the partitions that its next request names.
    pub fn update(&mut self, request: &FetchRequest) {
        self.next_epoch = self.next_epoch.checked_add(1).unwrap_or(1);
        for ByTopic { name, partitions } in &request.topics {
            for wanted in partitions {
                let cached = self.partitions.entry((name.clone(), wanted.partition)).or_default();
                cached.leader_epoch = wanted.current_leader_epoch;
                (cached.offset, cached.max_bytes) =
                    (wanted.fetch_offset, wanted.partition_max_bytes);
            }
        }
        // Removing them one by one would shift the rest each time.
        for ByTopic { name, partitions } in &request.forgotten_topics {
            for &number in partitions {
                if let Some(cached) = self.partitions.get_mut(&(name.clone(), number)) {
                    cached.is_forgotten = true;
                }
            }
        }
        self.partitions.retain(|_, cached| !cached.is_forgotten);
        self.partitions.shrink_to_fit();
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    /// The memory that it takes. Each partition may have come with its own copy of a name.
    pub fn bytes(&self) -> usize {
        let each = |(topic, _): &(TopicRef, i32)| PARTITION_BYTES + name_len(topic);
        size_of::<Self>() + self.partitions.keys().map(each).sum::<usize>()
    }

    /// The footprint of the full request that it stands for.
    pub fn footprint(&self) -> usize {
        let (mut elements, mut string_bytes, mut last) = (self.partitions.len(), 0, None);
        for (topic, _) in self.partitions.keys() {
            if last.replace(topic) != Some(topic) {
                (elements, string_bytes) = (elements + 1, string_bytes + name_len(topic));
            }
        }
        footprint(elements, string_bytes)
    }

    /// The topics of that request.
    pub fn topics(&self) -> Vec<ByTopicRef<FetchPartition>> {
        let mut topics: Vec<ByTopicRef<_>> = Vec::new();
        for ((name, partition), cached) in &self.partitions {
            let wanted = FetchPartition {
                partition: *partition,
                current_leader_epoch: cached.leader_epoch,
                fetch_offset: cached.offset,
                partition_max_bytes: cached.max_bytes,
                ..Default::default()
            };
            match topics.last_mut().filter(|last| last.name == *name) {
                Some(last) => last.partitions.push(wanted),
                None => topics.push(ByTopic { name: name.clone(), partitions: vec![wanted] }),
            }
        }
        topics
    }

    /// Takes the results for [`Self::topics`], and leaves out those that the client already knows.
    /// The partitions that had records go last, so that a byte limit starves none.
    pub fn keep_changes(&mut self, results: &mut Vec<ByTopicRef<FetchResult>>) {
        let mut cached = self.partitions.values_mut();
        results.retain_mut(|ByTopic { partitions, .. }| {
            partitions.retain(|result| cached.next().is_none_or(|it| it.take_note(result)));
            !partitions.is_empty()
        });
        self.partitions.sort_by(|_, a, _, b| a.had_records.cmp(&b.had_records));
    }
}

impl CachedPartition {
    /// Returns whether the client must be sent `result`. An error is sent each time.
    fn take_note(&mut self, result: &FetchResult) -> bool {
        let ends = [result.high_watermark, result.last_stable_offset, result.log_start_offset];
        let ends = (result.error_code == Code::NONE).then_some(ends);
        let is_known = ends.is_some() && ends == self.told;
        (self.told, self.had_records) = (ends, !result.records.is_empty());
        self.had_records || !is_known
    }
}

fn name_len(topic: &TopicRef) -> usize {
    match topic {
        TopicRef::Name(name) => name.len(),
        TopicRef::Id(_) => 0,
    }
}
