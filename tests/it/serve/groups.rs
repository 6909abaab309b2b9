//! Kafka's groups as the store's groups. The coordinator's timeouts have tests of their own.

use bytes::Bytes;

use super::client::*;
use super::wire::code::Code;
use super::wire::groups::*;
use super::*;

const GROUP: &str = "readers";

fn join_request(group: &str, member_id: &str) -> JoinGroupRequest {
    JoinGroupRequest {
        group_id: group.into(),
        session_timeout_ms: 600_000,
        member_id: member_id.into(),
        protocol_type: "consumer".into(),
        protocols: vec![Protocol { name: "range".into(), metadata: Bytes::from_static(b"topics") }],
        ..Default::default()
    }
}

/// Joins as the only member, and returns its id.
fn join_alone(client: &mut Client) -> String {
    let invited = client.call(join_request(GROUP, ""));
    assert_eq!(invited.error_code, Code::MEMBER_ID_REQUIRED);
    let JoinGroupResponse { generation_id, member_id, .. } =
        client.call(join_request(GROUP, &invited.member_id));
    let assignment = MemberAssignment { member_id: member_id.clone(), assignment: "all".into() };
    let synced = client.call(SyncGroupRequest {
        group_id: GROUP.into(),
        generation_id,
        member_id: member_id.clone(),
        assignments: vec![assignment],
        ..Default::default()
    });
    assert_eq!(synced.assignment, "all");
    member_id
}

fn offset(partition_index: i32, committed_offset: i64) -> CommitPartition {
    let committed_metadata = Some("note".into());
    CommitPartition { partition_index, committed_offset, committed_metadata, ..Default::default() }
}

fn commit(client: &mut Client, member: (i32, &str), offsets: &[CommitPartition]) -> Vec<Code> {
    let request = OffsetCommitRequest {
        group_id: GROUP.into(),
        generation_id: member.0,
        member_id: member.1.into(),
        topics: in_topic(offsets),
        ..Default::default()
    };
    client.call(request).topics[0].partitions.iter().map(|result| result.error_code).collect()
}

const OUTSIDER: (i32, &str) = (-1, "");

fn committed(client: &mut Client, partitions: Option<&[i32]>) -> Vec<(i32, i64, String)> {
    let topics = partitions.map(in_topic);
    let response =
        client.call(OffsetFetchRequest { group_id: GROUP.into(), topics, require_stable: true });
    assert_eq!(response.error_code, Code::NONE);
    let partitions = response.topics.into_iter().flat_map(|topic| topic.partitions);
    partitions.map(|one| (one.partition_index, one.committed_offset, one.metadata)).collect()
}

fn delete(client: &mut Client) -> Code {
    client.call(DeleteGroupsRequest { groups_names: vec![GROUP.into()] }).groups[0].error_code
}

fn describe(client: &mut Client) -> DescribedGroup {
    let request = DescribeGroupsRequest { groups: vec![GROUP.into()], ..Default::default() };
    client.call(request).groups.remove(0)
}

#[test]
fn a_members_commit_survives_a_kill_and_its_membership_does_not() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch(&["a", "b"]));
    let member = join_alone(client);
    let long = CommitPartition { committed_metadata: Some("x".repeat(5000)), ..offset(1, 0) };
    assert_eq!(
        commit(client, (1, &member), &[offset(0, 2), offset(5, 0), long, offset(1, -7)]),
        [
            Code::NONE,
            Code::UNKNOWN_TOPIC_OR_PARTITION,
            Code::OFFSET_METADATA_TOO_LARGE,
            Code::OFFSET_OUT_OF_RANGE
        ]
    );
    assert_eq!(commit(client, (0, &member), &[offset(0, 1)]), [Code::ILLEGAL_GENERATION]);
    assert_eq!(commit(client, OUTSIDER, &[offset(0, 1)]), [Code::UNKNOWN_MEMBER_ID]);
    drop(server);

    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(commit(client, (1, &member), &[offset(0, 1)]), [Code::UNKNOWN_MEMBER_ID]);
    assert_eq!(committed(client, None), [(0, 2, "note".into())]);
    assert_eq!(committed(client, Some(&[0, 1, 0])), [(0, 2, "note".into()), (1, -1, "".into())]);
    assert_ne!(join_alone(client), member);
}

#[test]
fn where_the_store_says_so_only_a_commit_or_the_flag_makes_a_group() {
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual()).unwrap();
        store.alter(|config| config.set("group.auto.create", "false")).unwrap();
        store.alter(|config| config.set("group.names", "strict")).unwrap();
    });
    let server = Server::start(&dir, &["--auto-create"]);
    assert_eq!(
        server.connect().call(join_request("other", "")).error_code,
        Code::MEMBER_ID_REQUIRED
    );
    drop(server);
    let mut server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(client.call(join_request(GROUP, "")).error_code, Code::GROUP_ID_NOT_FOUND);
    server.logged("group create");
    assert_eq!(client.call(join_request("a.b", "")).error_code, Code::INVALID_GROUP_ID);
    assert_eq!(committed(client, Some(&[0])), [(0, -1, "".into())]);

    assert_eq!(commit(client, OUTSIDER, &[offset(0, 0)]), [Code::NONE]);
    join_alone(client);
}

#[test]
fn the_stores_settings_limit_automatic_groups() {
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual()).unwrap();
        store.alter(|config| config.set("group.auto.create.on.commit", "false")).unwrap();
        store.alter(|config| config.set("group.auto.create.max", "1")).unwrap();
    });
    let mut server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(commit(client, OUTSIDER, &[offset(0, 0)]), [Code::GROUP_ID_NOT_FOUND]);
    join_alone(client);
    assert_eq!(client.call(join_request("second", "")).error_code, Code::GROUP_ID_NOT_FOUND);
    server.logged("group.auto.create.max");
}

#[test]
fn a_group_is_listed_and_described_and_is_deleted_only_when_empty() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let member_id = join_alone(client);
    commit(client, (1, &member_id), &[offset(0, 0)]);
    let mut listed =
        |state: &str| client.call(ListGroupsRequest { states_filter: vec![state.into()] });
    assert_eq!([listed("stable").groups.len(), listed("Empty").groups.len()], [1, 0]);
    let member = describe(client).members.remove(0);
    assert_eq!((&member.member_id, &member.member_assignment[..]), (&member_id, &b"all"[..]));
    assert_eq!(delete(client), Code::NON_EMPTY_GROUP);

    let members = vec![LeavingMember { member_id, group_instance_id: None }];
    let left =
        client.call(LeaveGroupRequest { group_id: GROUP.into(), members, ..Default::default() });
    assert_eq!(left.members[0].error_code, Code::NONE);
    assert_eq!(describe(client).group_state, "Empty");
    assert_eq!([delete(client), delete(client)], [Code::NONE, Code::GROUP_ID_NOT_FOUND]);
    assert_eq!(describe(client).group_state, "Dead");
    assert_eq!(committed(client, None), []);
}

#[test]
fn a_member_that_vanishes_stops_holding_up_the_next_one() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    // Before version 4 a member joins in one step.
    for _ in 0..2 {
        client
            .send_as(1, &JoinGroupRequest { rebalance_timeout_ms: 50, ..join_request(GROUP, "") });
        let joined = client.receive_as::<JoinGroupRequest>(1);
        assert_eq!((joined.leader, joined.members.len()), (joined.member_id, 1));
    }
}
