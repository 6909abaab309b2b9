//! What Kafka's requests get from each node, and HTTP's transactions. `tests/clients` has real clients.

#[allow(dead_code, unused_imports, reason = "the server uses the rest")]
#[path = "../../src/bin/lastword/server/kafka/protocol/mod.rs"]
mod protocol;
#[allow(dead_code, reason = "it is shared with tests/it")]
#[path = "../it/serve/client.rs"]
mod wire;

use super::{Cluster, eventually, items, json};
use protocol::groups::FindCoordinatorRequest;
use protocol::*;
use wire::{Client, batch, batches, fetch_request, in_topic, offsets, only, patched};

const TOPIC: &str = "t";

fn sequenced(sequence: i32) -> Vec<u8> {
    let fields = [&7_i64.to_be_bytes()[..], &0_i16.to_be_bytes(), &sequence.to_be_bytes()];
    patched(batch(&["k"]), 43, &fields.concat())
}

fn partition(client: &mut Client) -> PartitionMetadata {
    client.call(MetadataRequest::default()).topics.remove(0).partitions.remove(0)
}

/// Retries as a producer does, until the node leads and has taken it.
fn produce(client: &mut Client, sequence: i32) -> i64 {
    let mut result = ProduceResult::default();
    eventually("the node takes the batch", || {
        result = client.produce(0, sequenced(sequence));
        ![Code::NOT_LEADER_OR_FOLLOWER, Code::NOT_ENOUGH_REPLICAS].contains(&result.error_code)
    });
    assert_eq!(result.error_code, Code::NONE, "{result:?}");
    result.base_offset
}

#[test]
fn only_the_leader_serves_a_partition_and_clients_can_tell_its_epochs() {
    let cluster = Cluster::with_topic(json!({"set": {"cleanup.policy": "delete"}}));
    cluster.settle();
    let connect = |id| Client::connect(&cluster.node(id).kafka);
    let first = cluster.leader(TOPIC, 0);
    let (mut leader, mut follower) = (connect(first), connect(cluster.other_than(first).id));
    eventually("it knows of all replicas", || partition(&mut follower).isr_nodes.len() == 3);
    let before = partition(&mut follower);
    assert_eq!(before.leader_id, first as i32);
    let refused = follower.call(wire::produce_request(0, sequenced(0)));
    let port: i32 = cluster.node(first).kafka.rsplit(':').next().unwrap().parse().unwrap();
    assert_eq!(Vec::from_iter(refused.node_endpoints.iter().map(|it| it.port)), [port]);
    let hint = CurrentLeader { leader_id: before.leader_id, leader_epoch: before.leader_epoch };
    let (refused, fetched) = (only(refused.topics), follower.fetch(0));
    assert_eq!(
        (refused.error_code, &refused.current_leader),
        (Code::NOT_LEADER_OR_FOLLOWER, &hint)
    );
    assert_eq!(
        (fetched.error_code, &fetched.current_leader),
        (Code::NOT_LEADER_OR_FOLLOWER, &hint)
    );
    assert_eq!([0, 1].map(|sequence| produce(&mut leader, sequence)), [0, 1]);

    // A long poll ends with the leadership.
    leader.send(&FetchRequest { max_wait_ms: i32::MAX, min_bytes: 1, ..fetch_request(2) });
    cluster.node(first).signal("TERM");
    assert_eq!(
        only(leader.receive::<FetchRequest>().topics).error_code,
        Code::NOT_LEADER_OR_FOLLOWER
    );
    cluster.node(first).await_exit();
    let second = cluster.leader(TOPIC, 0);
    // This connection may be the one that was refused sequence 0.
    let mut leader =
        if second == cluster.other_than(first).id { follower } else { connect(second) };
    assert_eq!(produce(&mut leader, 1), 1);
    let offset = produce(&mut leader, 2);
    let after = partition(&mut leader);
    assert_eq!((after.offline_replicas, after.isr_nodes.len()), (vec![first as i32], 2));
    let fetched = leader.fetch(0);
    assert_eq!(offsets(&fetched).0, [0, 1, offset as u64]);
    let epochs = batches(fetched.records)
        .into_iter()
        .map(|it| i32::from_be_bytes(it[12..16].try_into().unwrap()));
    assert_eq!(Vec::from_iter(epochs), [before.leader_epoch, after.leader_epoch]);

    let mut end_of = |current_leader_epoch, leader_epoch| {
        let topics = in_topic([EpochQuery { partition: 0, current_leader_epoch, leader_epoch }]);
        let found =
            only(leader.call(OffsetForLeaderEpochRequest { replica_id: -1, topics }).topics);
        (found.error_code, found.leader_epoch, found.end_offset)
    };
    let (old, new) = (before.leader_epoch, after.leader_epoch);
    assert_eq!(end_of(new, old), (Code::NONE, old, 2));
    assert_eq!(end_of(-1, new), (Code::NONE, new, offset + 1));
    assert_eq!(end_of(new, new + 1), (Code::NONE, -1, -1));
    assert_eq!(end_of(old, old).0, Code::FENCED_LEADER_EPOCH);
    assert_eq!(end_of(new + 1, old).0, Code::UNKNOWN_LEADER_EPOCH);
    let list = |client: &mut Client, timestamp| {
        let topics = in_topic([OffsetQuery { timestamp, ..Default::default() }]);
        let found = only(client.call(ListOffsetsRequest { topics, ..Default::default() }).topics);
        (found.error_code, found.offset, found.leader_epoch)
    };
    assert_eq!(list(&mut leader, -2), (Code::NONE, 0, old));
    assert_eq!(list(&mut leader, -1), (Code::NONE, offset + 1, new));
    assert_eq!(leader.fetch(offset + 2).error_code, Code::OFFSET_OUT_OF_RANGE);

    // Alone, it acknowledges nothing, vouches for no end, and sends its clients elsewhere.
    cluster.other_than(second).kill();
    assert_eq!(list(&mut leader, -1).0, Code::NOT_LEADER_OR_FOLLOWER);
    assert_ne!(leader.produce(0, sequenced(3)).error_code, Code::NONE);
    eventually("it names no leader", || partition(&mut leader).leader_id == -1);
    // librdkafka's transactions hang if this is refused for long.
    let found = leader.call_as(3, &FindCoordinatorRequest::default());
    assert!(found.error_code == Code::NONE && (1..=3).contains(&found.node_id), "{found:?}");
}

/// "Out of order" would have librdkafka begin a new epoch, and repeat what is in doubt.
#[test]
fn batches_behind_one_that_the_leader_lacks_get_an_error_that_is_retried() {
    let cluster = Cluster::with_topic(json!({"set": {"cleanup.policy": "delete"}}));
    cluster.settle();
    let mut leader = Client::connect(&cluster.node(cluster.leader(TOPIC, 0)).kafka);
    eventually("it leads", || leader.fetch(0).error_code == Code::NONE);
    let mut send = |sequences: &[i32]| {
        Vec::from_iter(sequences.iter().map(|it| leader.produce(0, sequenced(*it)).error_code))
    };
    let (stored, retry) = (Code::NONE, Code::NOT_ENOUGH_REPLICAS);
    // The queue does not know the producer, whose first batch has gone to another leader.
    assert_eq!(send(&[1, 2, 0, 1, 2]), [retry, retry, stored, stored, stored]);
    // Sequence 3 is lost with a leader, and then 4 as well.
    assert_eq!(send(&[4, 5, 3, 5, 4, 5]), [retry, retry, stored, retry, stored, stored]);
    // A gap that stays is the producer's own.
    assert_eq!(send(&[7, 7]), [retry, Code::OUT_OF_ORDER_SEQUENCE_NUMBER]);
    assert_eq!(offsets(&leader.fetch(0)).0, [0, 1, 2, 3, 4, 5]);

    // One that the queue has forgotten goes on.
    let forgotten = || patched(sequenced(40), 43, &8_i64.to_be_bytes());
    assert_eq!([(); 2].map(|()| leader.produce(0, forgotten()).error_code), [retry, stored]);
}

#[test]
fn a_transaction_over_http_has_the_same_answers_on_every_node() {
    let cluster = Cluster::with_topic(json!({"queues": 3}));
    cluster.node(1).create("single", json!({"queues": 3, "replicas": 1}));
    let write = |topic, key| json!({"topic": topic, "key": key, "value": "v", "if_absent": true});
    let writes = ["ada", "bob", "cy"].map(|key| [write(TOPIC, key), write("single", key)]).concat();
    let written = cluster.node(1).post("/v1/transactions", json!({"writes": writes})).ok().json();
    let etags = Vec::from_iter(items(&written["writes"]).map(|it| it["etag"].clone()));
    for node in cluster.nodes() {
        assert_eq!(node.get("single/keys/cy").ok().etag(), etags[5]);
        let met = json!({"topic": TOPIC, "key": "bob", "if_match": etags[2]});
        let unmet = json!({"topic": TOPIC, "key": "cy", "if_absent": true});
        let body = json!({"writes": [write("single", "new")], "checks": [met, unmet]});
        let problem = node.post("/v1/transactions", body).problem(412, "condition_failed", &[]);
        assert_eq!((&problem["index"], &problem["etag"]), (&json!(2), &etags[4]));
        node.get("single/keys/new").is(404);
    }
    let only_checks =
        json!({"writes": [], "checks": [{"topic": TOPIC, "key": "new", "if_absent": true}]});
    cluster.node(2).post("/v1/transactions", only_checks).ok();
}
