//! Kafka's groups as the store's groups. The coordinator's timeouts have tests of their own.

use std::time::Duration;

use bytes::Bytes;

use super::client::*;
use super::protocol::Code;
use super::protocol::codec::{Wire, WireWriter};
use super::protocol::groups::*;
use super::protocol::records::Record;
use super::*;

pub const GROUP: &str = "readers";

/// A consumer's subscription to [`TOPIC`].
fn subscription() -> Bytes {
    let mut writer = WireWriter::new(0, false);
    0_i16.encode(&mut writer);
    vec![TOPIC.to_owned()].encode(&mut writer);
    writer.finish().into()
}

pub fn join_request(group: &str, member_id: &str) -> JoinGroupRequest {
    JoinGroupRequest {
        group_id: group.into(),
        session_timeout_ms: 600_000,
        member_id: member_id.into(),
        protocol_type: "consumer".into(),
        protocols: vec![Protocol { name: "range".into(), metadata: subscription() }],
        ..Default::default()
    }
}

/// Joins as the only member, and returns its id.
pub fn join_alone(client: &mut Client) -> String {
    join_as(client, GROUP)
}

fn join_as(client: &mut Client, group: &str) -> String {
    let invited = client.call(join_request(group, ""));
    assert_eq!(invited.error_code, Code::MEMBER_ID_REQUIRED);
    rejoin_as(client, group, &invited.member_id);
    invited.member_id
}

/// Starts the next generation as the only member, and returns its number.
pub fn rejoin_alone(client: &mut Client, member_id: &str) -> i32 {
    rejoin_as(client, GROUP, member_id)
}

/// Joins as the only member, takes these partitions as a consumer would, and returns its id.
pub fn join_with(client: &mut Client, partitions: &[i32]) -> String {
    let mut writer = WireWriter::new(0, false);
    0_i16.encode(&mut writer);
    in_topic::<_, String>(partitions).encode(&mut writer);
    let member_id = join_alone(client);
    assign(client, GROUP, &member_id, writer.finish().into());
    member_id
}

fn rejoin_as(client: &mut Client, group: &str, member_id: &str) -> i32 {
    assign(client, group, member_id, "all".into())
}

fn assign(client: &mut Client, group: &str, member_id: &str, share: Bytes) -> i32 {
    let JoinGroupResponse { generation_id, member_id, .. } =
        client.call(join_request(group, member_id));
    let assignment = MemberAssignment { member_id: member_id.clone(), assignment: share.clone() };
    let synced = client.call(SyncGroupRequest {
        group_id: group.into(),
        generation_id,
        member_id,
        assignments: vec![assignment],
        ..Default::default()
    });
    assert_eq!(synced.assignment, share);
    generation_id
}

pub fn leave(client: &mut Client, group: &str, member_id: String) {
    let members = vec![LeavingMember { member_id, ..Default::default() }];
    let left =
        client.call(LeaveGroupRequest { group_id: group.into(), members, ..Default::default() });
    assert_eq!(left.members[0].error_code, Code::NONE);
}

fn listed(client: &mut Client) -> Vec<String> {
    client.call(ListGroupsRequest::default()).groups.into_iter().map(|it| it.group_id).collect()
}

pub fn offset(partition_index: i32, committed_offset: i64) -> CommitPartition {
    let committed_metadata = Some("note".into());
    CommitPartition { partition_index, committed_offset, committed_metadata, ..Default::default() }
}

pub fn commit(client: &mut Client, member: (i32, &str), offsets: &[CommitPartition]) -> Vec<Code> {
    let request = OffsetCommitRequest {
        group_id: GROUP.into(),
        generation_id: member.0,
        member_id: member.1.into(),
        topics: in_topic(offsets),
        ..Default::default()
    };
    client.call(request).topics[0].partitions.iter().map(|result| result.error_code).collect()
}

pub const OUTSIDER: (i32, &str) = (-1, "");

pub fn query(group: &str, partitions: Option<&[i32]>) -> GroupQuery {
    GroupQuery { group_id: group.into(), topics: partitions.map(in_topic), ..Default::default() }
}

pub fn fetch_offsets(client: &mut Client, groups: Vec<GroupQuery>) -> Vec<FetchedGroup> {
    client.call(OffsetFetchRequest { groups, require_stable: true, ..Default::default() }).groups
}

pub fn delete_offsets(client: &mut Client, partitions: &[i32]) -> Result<Vec<Code>, Code> {
    let partitions =
        partitions.iter().map(|&partition_index| PartitionToForget { partition_index });
    let topics = in_topic(Vec::from_iter(partitions));
    let response = client.call(OffsetDeleteRequest { group_id: GROUP.into(), topics });
    let topic = response.topics.first().ok_or(response.error_code)?;
    Ok(topic.partitions.iter().map(|result| result.error_code).collect())
}

pub fn committed(client: &mut Client, partitions: Option<&[i32]>) -> Vec<(i32, i64, String)> {
    let response = fetch_offsets(client, vec![query(GROUP, partitions)]).remove(0);
    assert_eq!(response.error_code, Code::NONE);
    let partitions = response.topics.into_iter().flat_map(|topic| topic.partitions);
    partitions.map(|one| (one.partition_index, one.committed_offset, one.metadata)).collect()
}

pub fn delete(client: &mut Client) -> Code {
    client.call(DeleteGroupsRequest { groups_names: vec![GROUP.into()] }).groups[0].error_code
}

pub fn describe(client: &mut Client) -> DescribedGroup {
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
        commit(client, (1, &member), &[offset(0, 2), offset(5, 0), long]),
        [Code::NONE, Code::UNKNOWN_TOPIC_OR_PARTITION, Code::OFFSET_METADATA_TOO_LARGE]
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
    let mut listed = |state: &str| {
        client.call(ListGroupsRequest {
            states_filter: vec![state.into()],
            types_filter: vec!["Classic".into()],
        })
    };
    assert_eq!([listed("stable").groups.len(), listed("Empty").groups.len()], [1, 0]);
    let member = describe(client).members.remove(0);
    assert_eq!((&member.member_id, &member.member_assignment[..]), (&member_id, &b"all"[..]));
    assert_eq!(delete(client), Code::NON_EMPTY_GROUP);

    leave(client, GROUP, member_id);
    assert_eq!(describe(client).group_state, "Empty");
    assert_eq!([delete(client), delete(client)], [Code::NONE, Code::GROUP_ID_NOT_FOUND]);
    let request = DescribeGroupsRequest { groups: vec![GROUP.into()], ..Default::default() };
    for (version, code) in [(5, Code::NONE), (6, Code::GROUP_ID_NOT_FOUND)] {
        let group = client.call_as(version, &request).groups.remove(0);
        assert_eq!((group.error_code, &*group.group_state), (code, "Dead"));
    }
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

#[test]
fn a_group_may_have_any_name_and_only_the_empty_one_has_no_members() {
    let dir = with_topic(manual());
    let long = "x".repeat(32_767);
    let names = ["", "../up", "com.acme.orders", "g1", "shop::billing", "with space", &long, "键"];
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    for (name, number) in names.into_iter().zip(0..) {
        let mut request = OffsetCommitRequest {
            group_id: name.into(),
            topics: in_topic([offset(0, number)]),
            ..Default::default()
        };
        if !name.is_empty() {
            (request.generation_id, request.member_id) = (1, join_as(client, name));
        }
        assert_eq!(only(client.call(request).topics).error_code, Code::NONE);
    }
    let refusals = [
        client.call(join_request("", "")).error_code,
        client.call(SyncGroupRequest::default()).error_code,
        client.call(HeartbeatRequest::default()).error_code,
        client.call(LeaveGroupRequest::default()).error_code,
    ];
    assert_eq!(refusals, [Code::INVALID_GROUP_ID; 4]);
    drop(server);

    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(listed(client), names);
    for (name, number) in names.into_iter().zip(0..) {
        let request = OffsetFetchRequest { group_id: name.into(), ..Default::default() };
        assert_eq!(only(client.call_as(7, &request).topics).committed_offset, number);
    }
}

#[test]
fn groups_that_never_commit_leave_nothing_behind_after_a_leave_or_a_kill() {
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual()).unwrap();
        store.alter(|config| config.set("group.auto.create.max", "1")).unwrap();
    });
    let server = Server::start(&dir, &["--auto-create"]);
    let client = &mut server.connect();
    for group in (0..20).map(|number| format!("console-{number}")) {
        let member = join_as(client, &group);
        leave(client, &group, member);
    }
    assert_eq!(listed(client), [""; 0]);
    join_as(client, "abandoned");
    drop(server);
    // After the server is killed, a member has this long to join again.
    Store::open(&dir).unwrap().alter(|config| config.set("group.grace.ms", "0")).unwrap();

    let server = Server::start(&dir, &["--auto-create"]);
    let client = &mut server.connect();
    join_alone(client);
    assert_eq!(listed(client), [GROUP]);
}

#[test]
fn any_number_is_committed_and_comes_back_with_its_metadata() {
    let dir = with_topic(manual());
    for number in [5, -1, -1001, i64::MIN, i64::MAX, 0] {
        let server = Server::start(&dir, &[]);
        assert_eq!(commit(&mut server.connect(), OUTSIDER, &[offset(0, number)]), [Code::NONE]);
        drop(server);
        let server = Server::start(&dir, &[]);
        assert_eq!(committed(&mut server.connect(), None), [(0, number, "note".into())]);
    }
}

#[test]
fn coordinators_and_offsets_are_found_for_several_groups_at_once() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let mut find = |key_type| {
        let coordinator_keys = vec!["a".into(), "b".into()];
        let found = client.call(FindCoordinatorRequest {
            key_type,
            coordinator_keys,
            ..Default::default()
        });
        Vec::from_iter(found.coordinators.into_iter().map(|it| (it.key, it.node_id, it.error_code)))
    };
    assert_eq!(find(0), ["a", "b"].map(|key| (key.into(), 1, Code::NONE)));
    assert_eq!(find(2), ["a", "b"].map(|key| (key.into(), -1, Code::INVALID_REQUEST)));

    commit(client, OUTSIDER, &[offset(0, 4)]);
    let queries = vec![query("unknown", Some(&[0])), query(GROUP, None), query(GROUP, None)];
    let fetched = fetch_offsets(client, queries).into_iter();
    let fetched = Vec::from_iter(fetched.map(|it| (it.group_id, only(it.topics).committed_offset)));
    assert_eq!(fetched, [("unknown".into(), -1), (GROUP.into(), 4)]);
}

#[test]
fn offsets_are_deleted_for_good_unless_a_member_may_be_reading_their_topic() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(delete_offsets(client, &[0]), Err(Code::GROUP_ID_NOT_FOUND));
    commit(client, OUTSIDER, &[offset(0, 1), offset(1, 2)]);
    let member = join_alone(client);
    assert_eq!(delete_offsets(client, &[0]), Ok(vec![Code::GROUP_SUBSCRIBED_TO_TOPIC]));
    leave(client, GROUP, member);

    let worker = JoinGroupRequest { protocol_type: "connect".into(), ..join_request(GROUP, "") };
    let worker = client.call_as(3, &worker).member_id;
    assert_eq!(delete_offsets(client, &[0]), Err(Code::NON_EMPTY_GROUP));
    leave(client, GROUP, worker);

    let mut elsewhere = join_request(GROUP, "");
    elsewhere.protocols[0].metadata = Bytes::from_static(b"\0\0\0\0\0\x01\0\x01u");
    assert_eq!(client.call_as(3, &elsewhere).error_code, Code::NONE);
    assert_eq!(
        delete_offsets(client, &[0, 2]),
        Ok(vec![Code::NONE, Code::UNKNOWN_TOPIC_OR_PARTITION])
    );
    drop(server);
    assert_eq!(committed(&mut Server::start(&dir, &[]).connect(), None), [(1, 2, "note".into())]);
}

#[test]
fn members_that_arrive_within_the_initial_delay_share_the_first_generation() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    server.run("config --set group.initial.rebalance.delay.ms=20m").ok();
    let mut clients = [server.connect(), server.connect()];
    clients[0].send_as(3, &join_request(GROUP, ""));
    while describe(&mut clients[1]).members.is_empty() {}
    assert_eq!(describe(&mut clients[1]).group_state, "PreparingRebalance");

    // The wait ends one delay after the last arrival.
    server.run("config --set group.initial.rebalance.delay.ms=1").ok();
    clients[1].send_as(3, &join_request(GROUP, ""));
    let joined = clients.map(|mut client| client.receive_as::<JoinGroupRequest>(3));
    assert_eq!(joined.map(|it| (it.generation_id, it.members.len())), [(1, 2), (1, 0)]);
}

#[test]
fn only_from_version_9_a_restarted_static_leader_is_told_to_skip_the_assignment() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let (group_instance_id, reason) = (Some("host".into()), Some("it has started".into()));
    let join = JoinGroupRequest { group_instance_id, reason, ..join_request(GROUP, "") };
    let JoinGroupResponse { generation_id, member_id, .. } = client.call(join.clone());
    client.call(SyncGroupRequest {
        group_id: GROUP.into(),
        generation_id,
        member_id,
        ..Default::default()
    });
    for (version, leads) in [(8, false), (9, true)] {
        let joined = client.call_as(version, &join);
        assert_eq!(joined.generation_id, generation_id);
        assert_eq!((joined.skip_assignment, joined.leader == joined.member_id), (leads, leads));
    }
}

/// Writes "a" and "b", lets `read` act, deletes "a", and compacts with the server stopped.
pub fn delete_behind(dir: &TempDir, read: impl FnOnce(&mut Client)) {
    let server = Server::start(dir, &["--auto-create"]);
    let client = &mut server.connect();
    client.produce(0, batch(&["a", "b"]));
    read(client);
    client.produce(0, batch_of(&[Record { key: Some(b"a"), ..Default::default() }]));
    drop(server);
    compact(dir);
}

pub fn compact(dir: &TempDir) {
    Store::open(dir).unwrap().topic(TOPIC).unwrap().compact().unwrap();
}

#[test]
fn a_tombstone_waits_until_each_group_has_committed_past_it() {
    let readers: [fn(&mut Client); 2] = [
        |client| assert_eq!(commit(client, OUTSIDER, &[offset(0, 2)]), [Code::NONE]),
        |client| drop(join_alone(client)),
    ];
    for read in readers {
        let dir = prepared(|store| {
            store.create_topic(TOPIC, manual().delete_retention(Duration::ZERO)).unwrap();
            store.group(GROUP).unwrap().create().unwrap();
        });
        delete_behind(&dir, read);
        let server = Server::start(&dir, &[]);
        assert_eq!(offsets(&server.connect().fetch(0)).0, [1, 2]);
        commit(&mut server.connect(), OUTSIDER, &[offset(0, 3)]);
        drop(server);

        compact(&dir);
        assert_eq!(offsets(&Server::start(&dir, &[]).connect().fetch(0)).0, [1]);
    }
}

#[test]
fn a_group_that_missed_a_delete_is_logged_and_its_next_commit_does_not_clear_the_mark() {
    let dir = with_topic(manual().delete_retention(Duration::ZERO));
    delete_behind(&dir, |client| drop(commit(client, OUTSIDER, &[offset(0, 2)])));
    let erase = |config: &mut TopicConfig| config.set("max.compaction.lag.ms", "1");
    Store::open(&dir).unwrap().topic(TOPIC).unwrap().alter(erase).unwrap();
    compact(&dir);
    Store::open(&dir).unwrap().maintain().unwrap();

    let mut server = Server::start(&dir, &[]);
    server.logged("group \"readers\" may have missed a delete");
    let client = &mut server.connect();
    assert_eq!(offsets(&client.fetch(0)).0, [1]);
    commit(client, OUTSIDER, &[offset(0, 3)]);
    metrics::assert_samples(
        &server,
        &[
            "lastword_group_lost{group=\"readers\"} 1",
            "lastword_group_lost_positions{group=\"readers\"} 1",
        ],
    );
    drop(server);
    assert!(Store::open(&dir).unwrap().group(GROUP).unwrap().describe().unwrap().queues[0].lost);
}
