//! A group's offsets as a part of a transaction.

use super::client::*;
use super::groups::{GROUP, join_alone, leave, query, rejoin_alone};
use super::protocol::{Code, groups::*};
use super::transactional::*;
use super::*;

const UNSTABLE: (Code, i64) = (Code::UNSTABLE_OFFSET_COMMIT, -1);

/// The answers for partitions 0 and 1.
fn fetched(server: &Server, require_stable: bool) -> [(Code, i64); 2] {
    let groups = vec![query(GROUP, Some(&[0, 1]))];
    let request = OffsetFetchRequest { groups, require_stable, ..Default::default() };
    let response = server.connect().call(request).groups.remove(0);
    assert_eq!(response.error_code, Code::NONE);
    let partitions = &response.topics[0].partitions;
    [0, 1].map(|index| (partitions[index].error_code, partitions[index].committed_offset))
}

fn stable(offset: i64) -> (Code, i64) {
    (Code::NONE, offset)
}

#[track_caller]
fn stage(producer: &mut Producer, offset: i64) {
    assert_eq!([producer.add_group(GROUP), producer.send_offset(GROUP, offset)], [Code::NONE; 2]);
}

#[test]
fn an_offset_is_unstable_until_its_transaction_ends_and_counts_only_if_that_commits() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    assert_eq!(producer.send_offset(GROUP, 5), Code::INVALID_TXN_STATE);
    stage(&mut producer, 5);
    assert_eq!(fetched(&server, true), [UNSTABLE, stable(-1)]);
    assert_eq!(fetched(&server, false), [stable(-1); 2]);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(fetched(&server, true)[0], stable(5));

    stage(&mut producer, 9);
    assert_eq!([true, false].map(|it| fetched(&server, it)[0]), [UNSTABLE, stable(5)]);
    assert_eq!(producer.abort(), Code::NONE);
    assert_eq!(fetched(&server, true)[0], stable(5));

    stage(&mut producer, 9);
    Producer::start(&server);
    assert_eq!(fetched(&server, true)[0], stable(5));
}

#[test]
fn an_offset_stays_unstable_through_a_kill_and_commits_with_the_messages() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.write(1, &["result"]);
    stage(&mut producer, 5);
    drop(server);

    let server = Server::start(&dir, &[]);
    assert_eq!(fetched(&server, true)[0], UNSTABLE);
    producer.client = server.connect();
    assert_eq!(producer.commit(), Code::NONE);
    drop(server);

    let server = Server::start(&dir, &[]);
    assert_eq!((fetched(&server, true)[0], read_committed(&server, 1).0), (stable(5), vec![0]));
}

#[test]
fn only_a_member_of_the_current_generation_or_no_member_at_all_may_send_offsets() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let (mut producer, client) = (Producer::start(&server), &mut server.connect());
    let member = join_alone(client);
    assert_eq!(producer.add_group(GROUP), Code::NONE);
    let mut send = |generation_id, member_id: &str, offset| {
        let (member_id, request) = (member_id.into(), producer.offset_request(GROUP, offset));
        let request = TxnOffsetCommitRequest { generation_id, member_id, ..request };
        only(producer.client.call(request).topics).error_code
    };
    assert_eq!(send(0, &member, 1), Code::ILLEGAL_GENERATION);
    assert_eq!(send(1, "stranger", 2), Code::UNKNOWN_MEMBER_ID);
    assert_eq!(fetched(&server, true)[0], stable(-1));
    assert_eq!([send(-1, "", 3), send(1, &member, 4)], [Code::NONE; 2]);

    // The next owner waits for what its predecessor has sent, which can send no more.
    leave(client, GROUP, member.clone());
    join_alone(client);
    assert_eq!(fetched(&server, true)[0], UNSTABLE);
    assert_eq!(send(1, &member, 5), Code::UNKNOWN_MEMBER_ID);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(fetched(&server, true)[0], stable(4));
}

#[test]
fn offsets_add_their_group_to_the_transaction_only_from_version_5() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    let request = producer.offset_request(GROUP, 7);
    let codes = [3, 4, 5].map(|it| only(producer.client.call_as(it, &request).topics).error_code);
    assert_eq!(codes, [Code::INVALID_TXN_STATE, Code::TRANSACTION_ABORTABLE, Code::NONE]);
    assert_eq!(fetched(&server, true)[0], UNSTABLE);
    assert_eq!(producer.end_epoch(true), Code::NONE);

    // A delayed copy is of the epoch that has ended, and begins no transaction.
    assert_eq!(only(producer.client.call(request).topics).error_code, Code::INVALID_PRODUCER_EPOCH);
    assert_eq!(fetched(&server, true)[0], stable(7));
}

#[test]
fn offsets_that_race_a_rebalance_are_refused_or_make_the_next_owner_wait() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let (mut producer, client) = (Producer::start(&server), &mut server.connect());
    let mut member_id = join_alone(client);
    for offset in 0..30 {
        assert_eq!(producer.add_group(GROUP), Code::NONE);
        let generation_id = rejoin_alone(client, &member_id);
        let request = producer.offset_request(GROUP, offset);
        producer.client.send(&TxnOffsetCommitRequest {
            generation_id,
            member_id: member_id.clone(),
            ..request
        });
        leave(client, GROUP, member_id);
        member_id = join_alone(client);
        let seen = fetched(&server, true)[0];
        let sent = only(producer.client.receive::<TxnOffsetCommitRequest>().topics).error_code;
        assert!(sent == Code::UNKNOWN_MEMBER_ID || (sent, seen) == (Code::NONE, UNSTABLE));

        // Even a client that commits after a refusal changes no offset that was given as stable.
        assert_eq!(producer.commit(), Code::NONE);
        assert_eq!(fetched(&server, true)[0], if seen == UNSTABLE { stable(offset) } else { seen });
    }
}

#[test]
fn a_bad_offset_does_not_fail_the_others_and_an_unknown_group_is_named() {
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual().queues(2)).unwrap();
        store.alter(|config| config.set("group.auto.create.on.commit", "false")).unwrap();
        store.group(GROUP).unwrap().create().unwrap();
    });
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    assert_eq!([GROUP, "unknown"].map(|group| producer.add_group(group)), [Code::NONE; 2]);
    assert_eq!(producer.send_offset("unknown", 1), Code::GROUP_ID_NOT_FOUND);

    let offsets =
        [(0, 4096), (1, 4097), (2, 0)].map(|(partition_index, size)| TxnCommitPartition {
            partition_index,
            committed_offset: 7,
            committed_metadata: Some("m".repeat(size)),
            ..Default::default()
        });
    let request = producer.offset_request(GROUP, 0);
    let sent =
        producer.client.call(TxnOffsetCommitRequest { topics: in_topic(offsets), ..request });
    let expected = [Code::NONE, Code::OFFSET_METADATA_TOO_LARGE, Code::UNKNOWN_TOPIC_OR_PARTITION];
    assert!(sent.topics[0].partitions.iter().map(|it| it.error_code).eq(expected));
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(fetched(&server, true), [stable(7), stable(-1)]);
}
