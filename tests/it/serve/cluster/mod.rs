//! The requests about the cluster as a whole, and about its topics' ids and partitions.

mod pages;
mod permissions;
mod topic_ids;

use super::admin::{create, metadata, new_topic};
use super::client::*;
use super::protocol::{codec::Uuid, *};
use super::*;

#[test]
fn the_features_have_the_transactions_of_kip_890_in_the_form_that_each_version_reads() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let [old, new] = [3, 4].map(|it| server.connect().call_as(it, &ApiVersionsRequest::default()));
    let name = String::from("transaction.version");
    let level = FinalizedFeature { name: name.clone(), max_version_level: 2, min_version_level: 2 };
    assert!(new.finalized_features.contains(&level) && new.finalized_features_epoch >= 0);
    assert!(new.supported_features.contains(&SupportedFeature {
        name,
        min_version: 0,
        max_version: 2
    }));
    assert_eq!(old, ApiVersionsResponse { supported_features: Vec::new(), ..new });

    // A client that sees this level sends no AddPartitionsToTxn and no AddOffsetsToTxn.
    for (api, needed) in [(Api::Produce, 12), (Api::TxnOffsetCommit, 5), (Api::EndTxn, 5)] {
        assert!(old.api_keys.iter().any(|it| it.api_key == api.key() && it.max_version >= needed));
    }
}

#[test]
fn the_cluster_is_described_as_metadata_describes_it_and_has_no_controller_endpoint() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &["--advertise=localhost:19092"]);
    let client = &mut server.connect();
    let request =
        MetadataRequest { include_cluster_authorized_operations: true, ..Default::default() };
    let expected = client.call_as(10, &request);
    let request = DescribeClusterRequest {
        include_cluster_authorized_operations: true,
        ..Default::default()
    };
    for version in 0..=2 {
        let cluster = client.call_as(version, &request);
        assert_eq!(
            (Some(cluster.cluster_id), cluster.controller_id),
            (expected.cluster_id.clone(), 1)
        );
        assert_eq!(cluster.cluster_authorized_operations, expected.cluster_authorized_operations);
        let (host, port) = ("localhost".into(), 19092);
        assert_eq!(
            cluster.brokers,
            [DescribedBroker { broker_id: 1, host, port, ..Default::default() }]
        );
    }
    let codes = [2, 3].map(|endpoint_type| {
        client.call(DescribeClusterRequest { endpoint_type, ..Default::default() }).error_code
    });
    assert_eq!(codes, [Code::MISMATCHED_ENDPOINT_TYPE, Code::UNSUPPORTED_ENDPOINT_TYPE]);
}

fn log_dir(client: &mut Client, topics: Option<Vec<ByTopic<i32>>>) -> LogDir {
    let [dir] = client.call(DescribeLogDirsRequest { topics }).results.try_into().unwrap();
    dir
}

#[test]
fn the_store_is_the_one_log_directory_with_the_size_of_each_partition() {
    let dir = with_topic(manual().queues(3));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(1, batch(&[&"k".repeat(5000)]));
    let all = log_dir(client, None);
    assert_eq!(Path::new(&all.log_dir), dir.path());
    #[cfg(unix)]
    assert!(0 < all.usable_bytes && all.usable_bytes <= all.total_bytes, "{all:?}");
    let [topic] = all.topics.try_into().unwrap();
    let is_large = |it: &PartitionSize| (it.partition_index, it.partition_size >= 10_000);
    assert_eq!(
        Vec::from_iter(topic.partitions.iter().map(is_large)),
        [(0, false), (1, true), (2, false)]
    );

    let missing = vec![ByTopic { name: "missing".into(), partitions: vec![0] }];
    let asked = [in_topic([1, 7]), missing, in_topic([1, 2])].concat();
    assert_eq!(log_dir(client, Some(asked)).topics, in_topic(&topic.partitions[1..]));
    assert_eq!(log_dir(client, Some(Vec::new())).topics, []);
}

/// The code of the request, and then those of the partitions.
fn elect(client: &mut Client, election_type: i8, topics: Option<Vec<ByTopic<i32>>>) -> Vec<Code> {
    let response =
        client.call(ElectLeadersRequest { election_type, topic_partitions: topics, timeout_ms: 0 });
    let partitions = response.topics.iter().flat_map(|it| &it.partitions).map(|it| it.error_code);
    [response.error_code].into_iter().chain(partitions).collect()
}

#[test]
fn no_partition_needs_an_election_or_is_being_reassigned() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let expected = [Code::NONE, Code::ELECTION_NOT_NEEDED, Code::UNKNOWN_TOPIC_OR_PARTITION];
    for election_type in [0, 1] {
        assert_eq!(elect(client, election_type, Some(in_topic([0, 1]))), expected);
        assert_eq!(elect(client, election_type, None), [Code::NONE]);
    }
    assert_eq!(elect(client, 2, Some(in_topic([0]))), [Code::INVALID_REQUEST; 2]);

    let request = ListPartitionReassignmentsRequest { timeout_ms: 0, topics: Some(in_topic([0])) };
    assert_eq!(client.call(request), ListPartitionReassignmentsResponse::default());
}

#[test]
fn a_valid_filter_finds_no_quotas_and_a_bad_one_is_refused() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let cases: [(&[_], _); 7] = [
        (&[], Code::NONE),
        (&[("user", 0, Some("ann")), ("client-id", 2, None)], Code::NONE),
        (&[("user", 0, None)], Code::INVALID_REQUEST),
        (&[("user", 3, None)], Code::INVALID_REQUEST),
        (&[("user", 1, None), ("user", 2, None)], Code::INVALID_REQUEST),
        (&[("user", 1, None), ("ip", 2, None)], Code::INVALID_REQUEST),
        (&[("planet", 2, None)], Code::UNSUPPORTED_VERSION),
    ];
    for (filters, code) in cases {
        let components = filters.iter().map(|&(entity_type, match_type, name)| QuotaFilter {
            entity_type: entity_type.into(),
            match_type,
            name: name.map(String::from),
        });
        let request =
            DescribeClientQuotasRequest { components: components.collect(), strict: true };
        let found = server.connect().call(request);
        let expected = (code, (code == Code::NONE).then(Vec::new));
        assert_eq!((found.error_code, found.entries), expected, "{filters:?}");
    }
}
