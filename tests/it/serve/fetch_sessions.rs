//! Fetch sessions.

use std::ops::Range;

use super::client::*;
use super::messages::topic_ids::{delete_topic, id_of};
use super::protocol::{Code, data::*};
use super::transactional::Producer;
use super::*;

/// A client that numbers the requests of its session.
pub struct Consumer {
    pub client: Client,
    pub topic: TopicRef,
    id: i32,
    epoch: i32,
}

impl Consumer {
    pub fn new(client: Client) -> Self {
        Self { client, topic: TOPIC.into(), id: 0, epoch: 0 }
    }

    /// Opens a session at the start of each partition.
    fn open(server: &Server, partitions: Range<i32>) -> Self {
        let mut this = Self::new(server.connect());
        let wanted = Vec::from_iter(partitions.map(|partition| (partition, 0)));
        assert_eq!(this.fetch(&wanted).len(), wanted.len());
        this
    }

    /// Its next request, which names these partitions, each with an offset.
    fn request(&self, changed: &[(i32, i64)]) -> FetchRequest {
        let wanted = |&(partition, fetch_offset): &(i32, i64)| FetchPartition {
            partition,
            fetch_offset,
            partition_max_bytes: 1 << 20,
            ..Default::default()
        };
        let topic =
            ByTopic { name: self.topic.clone(), partitions: changed.iter().map(wanted).collect() };
        let topics = Vec::from_iter((!changed.is_empty()).then_some(topic));
        FetchRequest {
            session_id: self.id,
            session_epoch: self.epoch,
            topics,
            ..Default::default()
        }
    }

    fn call(&mut self, request: FetchRequest) -> Result<Vec<FetchResult>, Code> {
        let version = if matches!(self.topic, TopicRef::Id(_)) { 18 } else { 12 };
        let response = self.client.call_as(version, &request);
        if response.error_code != Code::NONE {
            assert_eq!((response.session_id, response.topics), (0, vec![]));
            return Err(response.error_code);
        }
        (self.id, self.epoch) = match response.session_id {
            0 => (0, 0),
            id => (id, request.session_epoch + 1),
        };
        Ok(response.topics.into_iter().flat_map(|topic| topic.partitions).collect())
    }

    #[track_caller]
    pub fn fetch(&mut self, changed: &[(i32, i64)]) -> Vec<FetchResult> {
        self.call(self.request(changed)).unwrap()
    }

    fn forget(&mut self, partitions: &[i32]) -> Vec<FetchResult> {
        self.call(FetchRequest { forgotten_topics: in_topic(partitions), ..self.request(&[]) })
            .unwrap()
    }
}

/// Each partition of a response, with the offsets of its messages.
fn outline(results: Vec<FetchResult>) -> Vec<(i32, Vec<u64>)> {
    results.iter().map(|result| (result.partition_index, offsets(result).0)).collect()
}

fn sample(server: &Server, name: &str) -> u64 {
    let (page, prefix) = (server.scrape("/metrics"), format!("lastword_{name} "));
    page.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
}

#[test]
fn a_response_has_only_the_partitions_with_messages_or_a_change() {
    let dir = with_topic(manual().queues(4).cleanup_policy(lastword::CleanupPolicy::Delete));
    let server = Server::start(&dir, &[]);
    let (writer, consumer) = (&mut server.connect(), &mut Consumer::open(&server, 0..3));
    assert_eq!(consumer.fetch(&[]), []);

    writer.produce(1, batch(&["a", "b"]));
    writer.produce(3, batch(&["c"]));
    // Only the client moves an offset.
    for _ in 0..2 {
        assert_eq!(outline(consumer.fetch(&[])), [(1, vec![0, 1])]);
    }
    assert_eq!(consumer.fetch(&[(1, 2)]), []);
    assert_eq!(outline(consumer.fetch(&[(3, 1)])), [(3, vec![])]);

    let topics = in_topic([DeleteRecordsPartition { partition_index: 1, offset: 2 }]);
    writer.call(DeleteRecordsRequest { topics, timeout_ms: 0 });
    let [trimmed] = consumer.fetch(&[]).try_into().unwrap();
    assert_eq!((trimmed.partition_index, trimmed.log_start_offset), (1, 2));

    writer.produce(0, batch(&["d"]));
    assert_eq!(consumer.forget(&[0, 7]), []);
    assert_eq!(outline(consumer.fetch(&[(0, 0)])), [(0, vec![0])]);
}

#[test]
fn a_reader_of_committed_messages_is_told_of_the_end_and_then_of_the_commit() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (consumer, mut producer) = (&mut Consumer::open(&server, 0..1), Producer::start(&server));
    let mut fetch = || {
        let isolation_level = IsolationLevel::ReadCommitted;
        let results = consumer.call(FetchRequest { isolation_level, ..consumer.request(&[]) });
        let ends = |it: &FetchResult| (offsets(it).0, it.last_stable_offset, it.high_watermark);
        Vec::from_iter(results.unwrap().iter().map(ends))
    };
    producer.write(0, &["k"]);
    assert_eq!([fetch(), fetch()], [vec![(vec![], 0, 1)], vec![]]);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(fetch(), [(vec![0], 2, 2)]);
}

#[test]
fn an_idle_fetch_of_a_thousand_partitions_is_tiny_and_wakes_for_any_of_them() {
    let dir = with_topic(manual().queues(1000));
    let server = Server::start(&dir, &[]);
    let consumer = &mut Consumer::open(&server, 0..1000);
    let traffic = || sample(&server, "received_bytes_total") + sample(&server, "sent_bytes_total");
    let before = traffic();
    assert_eq!(consumer.fetch(&[]), []);
    assert!(before > 50_000 && traffic() - before < 100);

    consumer.client.send(&messages::waiting(consumer.request(&[])));
    server.connect().produce(777, batch(&["k"]));
    let woken = only(consumer.client.receive::<FetchRequest>().topics);
    assert_eq!(outline(vec![woken]), [(777, vec![0])]);
}

#[test]
fn partitions_take_turns_when_the_byte_limit_cuts_a_response_short() {
    let dir = with_topic(manual().queues(3));
    let server = Server::start(&dir, &[]);
    for partition in 0..3 {
        server.connect().produce(partition, batch(&["k"; 5]));
    }
    let (consumer, mut served) = (&mut Consumer::new(server.connect()), Vec::new());
    let mut changed = vec![(0, 0), (1, 0), (2, 0)];
    for _ in 0..7 {
        let results = consumer.call(FetchRequest { max_bytes: 1, ..consumer.request(&changed) });
        let (partition, offsets) = outline(results.unwrap()).remove(0);
        served.push((partition, offsets[0]));
        changed = vec![(partition, offsets[0] as i64 + 1)];
    }
    assert_eq!(served, [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1), (0, 2)]);
}

#[test]
fn a_request_that_is_not_a_sessions_next_is_refused_and_changes_nothing() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let consumer = &mut Consumer::open(&server, 0..1);
    consumer.fetch(&[]);
    let next = consumer.request(&[(1, 0)]);
    for session_epoch in [1, 3, -2] {
        let refused = consumer.call(FetchRequest { session_epoch, ..next.clone() });
        assert_eq!(refused, Err(Code::INVALID_FETCH_SESSION_EPOCH));
    }
    let unknown = consumer.call(FetchRequest { session_id: next.session_id + 1, ..next.clone() });
    assert_eq!(unknown, Err(Code::FETCH_SESSION_ID_NOT_FOUND));
    let with_ids = consumer.client.call_as(13, &FetchRequest { topics: vec![], ..next.clone() });
    assert_eq!(with_ids.error_code, Code::FETCH_SESSION_TOPIC_ID_ERROR);

    // Another connection can neither use it nor close it, whether or not it has its own.
    for mut other in [Consumer::new(server.connect()), Consumer::open(&server, 0..1)] {
        assert_eq!(other.call(next.clone()), Err(Code::FETCH_SESSION_ID_NOT_FOUND));
        other.call(FetchRequest { session_epoch: -1, ..next.clone() }).unwrap();
    }
    assert_eq!(consumer.fetch(&[]), []);
}

#[test]
fn a_session_ends_when_it_is_closed_replaced_or_emptied_and_with_its_connection() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    type Ending = fn(&mut Consumer) -> Vec<FetchResult>;
    let endings: [(Ending, u64); 3] = [
        (|it| it.call(FetchRequest { session_epoch: -1, ..it.request(&[(0, 0)]) }).unwrap(), 0),
        (|it| it.forget(&[0]), 0),
        (|it| it.call(FetchRequest { session_epoch: 0, ..it.request(&[(0, 0)]) }).unwrap(), 1),
    ];
    for (end, left) in endings {
        let consumer = &mut Consumer::open(&server, 0..1);
        let next = consumer.request(&[]);
        end(consumer);
        assert_eq!((u64::from(consumer.id != 0), sample(&server, "fetch_sessions")), (left, left));
        assert_eq!(consumer.call(next), Err(Code::FETCH_SESSION_ID_NOT_FOUND));
    }
    while sample(&server, "memory_pool_bytes{pool=\"sessions\"}") != 0 {}
}

#[test]
fn an_error_is_repeated_and_a_session_by_id_never_reads_the_next_topic_of_that_name() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (client, consumer) = (&mut server.connect(), &mut Consumer::new(server.connect()));
    consumer.topic = id_of(client);
    consumer.fetch(&[(0, 0)]);
    delete_topic(client);
    assert_eq!(admin::create(client, admin::new_topic(TOPIC, 1, &[]), false), Code::NONE);
    client.produce(0, batch(&["new"]));
    for _ in 0..2 {
        let [result] = consumer.fetch(&[]).try_into().unwrap();
        assert_eq!((result.error_code, result.records.len()), (Code::UNKNOWN_TOPIC_ID, 0));
    }
    let name = std::mem::replace(&mut consumer.topic, id_of(client));
    let forgotten_topics = vec![ByTopic { name, partitions: vec![0] }];
    let results = consumer.call(FetchRequest { forgotten_topics, ..consumer.request(&[(0, 0)]) });
    assert_eq!(outline(results.unwrap()), [(0, vec![0])]);
}

#[test]
fn a_fetch_is_served_in_full_when_its_session_cannot_be_kept() {
    let dir = with_topic(manual().queues(200));
    let server = Server::start(&dir, &["--max-memory-bytes=1MiB"]);
    assert_eq!(Consumer::open(&server, 0..200).id, 0);
    let consumers = [(); 4].map(|()| Consumer::open(&server, 0..60));
    assert_eq!(consumers.each_ref().map(|it| it.id != 0), [true, true, true, false]);

    let [mut consumer, ..] = consumers;
    consumer.topic = "x".repeat(250)[..].into();
    assert_eq!(consumer.call(consumer.request(&[(0, 0)])), Err(Code::FETCH_SESSION_ID_NOT_FOUND));
    consumer.epoch = 0;
    assert_eq!(consumer.fetch(&[(0, 0)])[0].error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(consumer.id, 0);
}
