//! Groups under the consumer protocol of KIP-848. Its state machine has tests of its own.

use serde_json::json;

use super::admin::metadata;
use super::client::*;
use super::groups::*;
use super::protocol::{Code, groups::*};
use super::transactional::Producer;
use super::*;

/// A member that gives up and takes partitions as soon as it is told to.
pub struct Member {
    pub client: Client,
    pub next: ConsumerGroupHeartbeatRequest,
    pub assigned: Vec<PartitionsById>,
}

pub fn joining(member_id: &str, topics: &[&str]) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest {
        group_id: GROUP.into(),
        member_id: member_id.into(),
        rebalance_timeout_ms: 600_000,
        subscribed_topic_names: Some(topics.iter().map(|it| it.to_string()).collect()),
        topic_partitions: Some(Vec::new()),
        ..Default::default()
    }
}

pub fn by_pattern(member_id: &str, pattern: &str) -> ConsumerGroupHeartbeatRequest {
    let subscribed_topic_regex = Some(pattern.into());
    ConsumerGroupHeartbeatRequest { subscribed_topic_regex, ..joining(member_id, &[]) }
}

pub fn describe_consumers(client: &mut Client) -> DescribedConsumerGroup {
    let request =
        ConsumerGroupDescribeRequest { group_ids: vec![GROUP.into()], ..Default::default() };
    client.call(request).groups.remove(0)
}

impl Member {
    pub fn join(client: Client, request: ConsumerGroupHeartbeatRequest) -> Self {
        let mut member = Self { client, next: request, assigned: Vec::new() };
        member.beat();
        member
    }

    /// Sends only what has changed, and returns the numbers of its partitions in all topics.
    #[track_caller]
    pub fn beat(&mut self) -> Vec<i32> {
        let response = self.client.call(self.next.clone());
        assert_eq!(response.error_code, Code::NONE, "{:?}", response.error_message);
        self.next = ConsumerGroupHeartbeatRequest {
            group_id: GROUP.into(),
            member_id: response.member_id.unwrap(),
            member_epoch: response.member_epoch,
            topic_partitions: response.assignment.0.map(|it| it.topic_partitions),
            ..Default::default()
        };
        self.next.topic_partitions.iter().for_each(|told| self.assigned.clone_from(told));
        self.assigned.iter().flat_map(|topic| topic.partitions.clone()).collect()
    }

    fn leave(mut self) {
        self.next.member_epoch = -1;
        self.beat();
    }

    fn commit(&mut self, epoch: i32, partition: i32) -> Code {
        commit(&mut self.client, (epoch, &self.next.member_id), &[offset(partition, 1)])[0]
    }
}

#[test]
fn a_partition_moves_once_it_is_given_up_and_its_old_owner_then_commits_only_the_others() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let mut a = Member::join(server.connect(), joining("a", &[TOPIC]));
    assert_eq!(a.assigned[0].topic_id, metadata(&mut a.client, TOPIC, false).topic_id);
    assert_eq!(a.beat(), [0, 1]);
    let first = a.next.member_epoch;

    let mut b = Member::join(server.connect(), joining("b", &[TOPIC]));
    assert_eq!([a.beat(), b.beat()], [vec![0], vec![]]);
    assert_eq!(a.commit(first, 1), Code::NONE);
    assert_eq!([a.beat(), b.beat()], [[0], [1]]);
    assert_eq!([a.commit(first, 0), a.commit(first, 1)], [Code::NONE, Code::STALE_MEMBER_EPOCH]);
    assert_eq!(commit(&mut a.client, OUTSIDER, &[offset(0, 0)]), [Code::UNKNOWN_MEMBER_ID]);

    let mut producer = Producer::start(&server);
    for (member_id, epoch, fetched, sent) in [
        ("b", b.next.member_epoch, Code::NONE, Code::NONE),
        ("b", first, Code::STALE_MEMBER_EPOCH, Code::ILLEGAL_GENERATION),
        ("stranger", first, Code::UNKNOWN_MEMBER_ID, Code::UNKNOWN_MEMBER_ID),
    ] {
        let (member_id, request) = (member_id.to_owned(), producer.offset_request(GROUP, 5));
        let query = GroupQuery {
            member_id: Some(member_id.clone()),
            member_epoch: epoch,
            ..query(GROUP, None)
        };
        assert_eq!(fetch_offsets(&mut b.client, vec![query])[0].error_code, fetched);
        let request = TxnOffsetCommitRequest { member_id, generation_id: epoch, ..request };
        assert_eq!(only(producer.client.call(request).topics).error_code, sent);
    }
}

#[test]
fn after_a_restart_a_member_joins_again_and_its_old_epoch_commits_nothing() {
    let dir = with_topic(manual());
    let before = Member::join(Server::start(&dir, &[]).connect(), joining("a", &[TOPIC])).next;
    let server = Server::start(&dir, &[]);
    assert_eq!(server.connect().call(before.clone()).error_code, Code::UNKNOWN_MEMBER_ID);
    let mut member = Member::join(server.connect(), joining("a", &[TOPIC]));
    assert_eq!(member.beat(), [0]);
    assert_eq!(member.commit(before.member_epoch, 0), Code::STALE_MEMBER_EPOCH);
}

#[test]
fn a_member_follows_topics_that_are_created_grown_deleted_and_made_again() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut member = Member::join(server.connect(), by_pattern("a", "log-.*"));
    assert_eq!(member.beat(), [0; 0]);
    server.run("topic create syslog-1").ok();
    server.run("topic create log-1").ok();
    assert_eq!(member.beat(), [0]);
    server.run("topic split log-1 0").ok();
    assert_eq!(member.beat(), [0, 1, 2]);

    let old = member.assigned[0].topic_id;
    server.run("topic delete log-1").ok();
    server.run("topic create log-1 --queues 2").ok();
    assert_eq!([member.beat(), member.beat()], [vec![], vec![0, 1]]);
    assert_ne!(member.assigned[0].topic_id, old);

    member.next.subscribed_topic_regex = Some(String::new());
    member.next.subscribed_topic_names = Some(vec![TOPIC.into()]);
    assert_eq!([member.beat(), member.beat()], [vec![], vec![0]]);
}

#[test]
fn a_tombstone_waits_for_a_group_whose_pattern_matches_its_topic_only_later() {
    let dir = prepared(|store| store.group(GROUP).unwrap().create().unwrap());
    let server = Server::start(&dir, &[]);
    let mut member = Member::join(server.connect(), by_pattern("a", "[s-u]"));
    server.run("topic create t --set delete.retention.ms=0").ok();
    assert_eq!(member.beat(), [0]);
    drop(server);

    delete_behind(&dir, |_| {});
    let server = Server::start(&dir, &[]);
    assert_eq!(offsets(&server.connect().fetch(0)).0, [1, 2]);
    assert_eq!(delete_offsets(&mut server.connect(), &[0]), Ok(vec![Code::NONE]));
    drop(server);
    compact(&dir);
    assert_eq!(offsets(&Server::start(&dir, &[]).connect().fetch(0)).0, [1]);
}

#[test]
fn a_group_is_described_by_its_own_request_and_by_the_command_line_and_is_in_use() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let (mut client, mut request) = (server.connect(), joining("a", &[TOPIC, "missing"]));
    (client.id, request.server_assignor) = ("billing-app", Some("range".into()));
    let mut member = Member::join(client, request);
    assert_eq!(member.commit(member.next.member_epoch, 0), Code::NONE);
    let client = &mut server.connect();

    let group = describe_consumers(client);
    assert_eq!((&*group.group_state, &*group.assignor_name), ("Stable", "range"));
    let [shown] = &group.members[..] else { panic!("{group:?}") };
    assert_eq!((&*shown.client_id, &*shown.client_host), ("billing-app", "/127.0.0.1"));
    assert_eq!(shown.subscribed_topic_names, ["missing", TOPIC]);
    let topic = &shown.assignment.topic_partitions[0];
    assert_eq!((&*topic.topic_name, &topic.partitions[..]), (TOPIC, &[0, 1][..]));
    assert_eq!(describe(client).error_code, Code::GROUP_ID_NOT_FOUND);
    let listed = ["classic", "Consumer"].map(|kind| {
        client
            .call(ListGroupsRequest { types_filter: vec![kind.into()], ..Default::default() })
            .groups
            .len()
    });
    assert_eq!(listed, [0, 1]);

    let expected = json!([{"member": "a", "client_id": "billing-app", "host": "127.0.0.1", "assignment": {"t": [0, 1]}}]);
    assert_eq!(server.run("group describe readers --json").rows()[0]["members"], expected);
    metrics::assert_samples(&server, &["lastword_group_members{group=\"readers\"} 1"]);
    server.run("consume t --group readers").fails(5, &["in use"]);
    assert_eq!(delete(client), Code::NON_EMPTY_GROUP);
    assert_eq!(delete_offsets(client, &[0]), Ok(vec![Code::GROUP_SUBSCRIBED_TO_TOPIC]));

    member.leave();
    assert_eq!(describe_consumers(client).error_code, Code::GROUP_ID_NOT_FOUND);
    assert_eq!((&*describe(client).group_state, delete(client)), ("Empty", Code::NONE));
}

#[test]
fn a_running_group_changes_to_the_consumer_protocol_and_back() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let old = join_with(client, &[0, 1]);
    let mut generation_id = 2;
    let heartbeat = |client: &mut Client, generation_id| {
        let (group_id, member_id) = (GROUP.into(), old.clone());
        client
            .call(HeartbeatRequest { group_id, generation_id, member_id, ..Default::default() })
            .error_code
    };

    let mut new = Member::join(server.connect(), joining("new", &[TOPIC]));
    let types = describe_consumers(client).members.into_iter().map(|it| it.member_type);
    assert_eq!((Vec::from_iter(types), new.beat()), (vec![0, 1], vec![]));
    assert_eq!(heartbeat(client, generation_id), Code::REBALANCE_IN_PROGRESS);
    assert_eq!(commit(client, (generation_id, &old), &[offset(1, 1)]), [Code::NONE]);
    let joined = client.call(join_request(GROUP, &old));
    assert_eq!((joined.error_code, &*joined.leader), (Code::NONE, ""));
    assert_eq!(commit(client, (generation_id, &old), &[offset(1, 2)]), [Code::ILLEGAL_GENERATION]);
    generation_id = joined.generation_id;
    assert_eq!((heartbeat(client, generation_id), new.beat()), (Code::NONE, vec![1]));
    let shown = server.run("group describe readers --json").rows().remove(0);
    assert_eq!([0, 1].map(|queue| shown["queues"][queue]["member"].clone()), [&*old, "new"]);

    new.leave();
    assert!((0..1_000_000).any(|_| describe(client).group_state == "PreparingRebalance"));
    assert_eq!(commit(client, (generation_id, &old), &[offset(0, 1)]), [Code::NONE]);
    assert_eq!(rejoin_alone(client, &old), generation_id + 1);
}

#[test]
fn a_classic_group_is_not_converted_while_it_rebalances_or_if_its_assignments_are_its_own() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let classic = client.call_as(3, &join_request(GROUP, "")).member_id;
    assert_eq!(client.call(joining("a", &[TOPIC])).error_code, Code::COORDINATOR_LOAD_IN_PROGRESS);
    rejoin_alone(client, &classic);
    assert_eq!(client.call(joining("a", &[TOPIC])).error_code, Code::INCONSISTENT_GROUP_PROTOCOL);
    server.logged("group.protocol=classic");
    assert_eq!(describe(client).group_state, "Stable");
    leave(client, GROUP, classic);

    let _member = Member::join(server.connect(), joining("a", &[TOPIC]));
    let worker = JoinGroupRequest { protocol_type: "connect".into(), ..join_request(GROUP, "") };
    assert_eq!(client.call(worker).error_code, Code::INCONSISTENT_GROUP_PROTOCOL);
}

#[test]
fn a_static_member_that_is_away_is_removed_by_an_admin_client_or_when_its_session_ends() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let go_away = |id| {
        let instance_id = Some("host".to_owned());
        let request = ConsumerGroupHeartbeatRequest { instance_id, ..joining(id, &[TOPIC]) };
        let client = &mut server.connect();
        assert_eq!(client.call(request.clone()).error_code, Code::NONE);
        client.call(ConsumerGroupHeartbeatRequest { member_epoch: -2, ..request });
    };
    let client = &mut server.connect();
    go_away("a");
    assert_eq!(describe_consumers(client).members[0].member_epoch, -2);
    let members =
        vec![LeavingMember { group_instance_id: Some("host".into()), ..Default::default() }];
    client.call(LeaveGroupRequest { group_id: GROUP.into(), members, ..Default::default() });
    assert_eq!(describe_consumers(client).members, []);

    server.run("config --set group.consumer.heartbeat.interval.ms=10 --set group.consumer.session.timeout.ms=100").ok();
    go_away("b");
    assert!((0..1_000_000).any(|_| describe_consumers(client).members.is_empty()));
}

#[test]
fn a_faulty_heartbeat_is_refused_with_its_reason_and_leaves_no_group() {
    type Fault = fn(&mut ConsumerGroupHeartbeatRequest);
    let faults: [(Fault, _, _); 11] = [
        (|it| it.group_id.clear(), Code::INVALID_REQUEST, "group id"),
        (|it| it.member_id.clear(), Code::INVALID_REQUEST, "member id"),
        (|it| it.member_epoch = -3, Code::INVALID_REQUEST, "epoch"),
        (|it| it.member_epoch = -2, Code::INVALID_REQUEST, "static"),
        (|it| it.rebalance_timeout_ms = -1, Code::INVALID_REQUEST, "timeout"),
        (|it| it.subscribed_topic_names = None, Code::INVALID_REQUEST, "topic names"),
        (
            |it| it.subscribed_topic_names = Some(vec![TOPIC.into(); 10_001]),
            Code::INVALID_REQUEST,
            "10,000",
        ),
        (|it| it.topic_partitions = None, Code::INVALID_REQUEST, "partitions"),
        (|it| it.server_assignor = Some("mine".into()), Code::UNSUPPORTED_ASSIGNOR, "uniform"),
        (
            |it| it.subscribed_topic_regex = Some("(".into()),
            Code::INVALID_REGULAR_EXPRESSION,
            "unclosed",
        ),
        (|it| it.member_epoch = 1, Code::UNKNOWN_MEMBER_ID, "join again"),
    ];
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    for (fault, code, reason) in faults {
        let mut request = joining("a", &[TOPIC]);
        fault(&mut request);
        let response = client.call(request);
        assert!(
            response.error_code == code
                && response.error_message.as_ref().unwrap().contains(reason),
            "{response:?}"
        );
    }
    assert_eq!(client.call(ListGroupsRequest::default()).groups, []);
    // In version 0 the server makes the id.
    assert!(client.call_as(0, &joining("", &[TOPIC])).member_id.is_some_and(|id| !id.is_empty()));
}

#[test]
fn members_are_refused_once_their_subscriptions_fill_their_share_and_until_one_leaves() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &["--max-memory-bytes=16MiB"]);
    let names = Vec::from_iter((0..20).map(|n| format!("{n:020000}")));
    let heavy = |id| ConsumerGroupHeartbeatRequest {
        subscribed_topic_names: Some(names.clone()),
        ..joining(id, &[])
    };
    let [a, _b] = ["a", "b"].map(|id| Member::join(server.connect(), heavy(id)));
    assert_eq!(server.connect().call(heavy("c")).error_code, Code::COORDINATOR_NOT_AVAILABLE);
    a.leave();
    Member::join(server.connect(), heavy("c"));
}
