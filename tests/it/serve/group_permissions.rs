//! What members and describers of a group get of topics that their users may not see or read.

use std::time::Duration;

use super::client::*;
use super::consumer_groups::{Member, by_pattern, describe_consumers, joining};
use super::groups::*;
use super::protocol::*;
use super::*;

/// With the admin `root`, and `ann`, who may use the group and read only the topic `open`. Each of
/// `open` and [`TOPIC`] has one partition.
fn start() -> (TempDir, Server) {
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual().delete_retention(Duration::ZERO)).unwrap();
        store.create_topic("open", manual()).unwrap();
    });
    let server = Server::start(&dir, &[]);
    for user in ["root --admin", "ann"] {
        let mut command = server.spawn(&format!("user add {user}"));
        command.send("a-password\n");
        command.wait().ok();
    }
    server.run("acl add ann read,delete --group readers").ok();
    server.run("acl add ann read --topic open").ok();
    (dir, server)
}

fn connect_as(server: &Server, user: &str) -> Client {
    let mut client = server.connect();
    client.call(SaslHandshakeRequest { mechanism: "PLAIN".into() });
    let auth_bytes = format!("\0{user}\0a-password").into();
    assert_eq!(client.call(SaslAuthenticateRequest { auth_bytes }).error_code, Code::NONE);
    client
}

#[test]
fn a_member_has_a_topic_only_while_its_user_may_describe_it() {
    let (_dir, server) = start();
    for name in [TOPIC, "missing"] {
        let refused = connect_as(&server, "ann").call(joining("a", &["open", name]));
        assert_eq!(refused.error_code, Code::TOPIC_AUTHORIZATION_FAILED);
    }
    let mut ann = Member::join(connect_as(&server, "ann"), by_pattern("a", ".*"));
    assert_eq!(ann.beat(), [0]);
    server.run("acl add ann describe --topic t").ok();
    assert_eq!(ann.beat(), [0, 0]);
    server.run("acl remove ann describe --topic t").ok();
    assert_eq!([ann.beat(), ann.beat()], [[0], [0]]);

    let mut root = Member::join(connect_as(&server, "root"), by_pattern("r", ".*"));
    assert_eq!([root.beat(), ann.beat()], [[0], [0]]);
    assert_ne!(root.assigned, ann.assigned);

    // Another's member id tells her nothing of its topics.
    let hidden = root.assigned.clone();
    let mut impostor = Member { client: connect_as(&server, "ann"), ..root };
    impostor.beat();
    assert_ne!(impostor.assigned, hidden);

    server.run("acl remove ann read --group readers").ok();
    assert_eq!(ann.client.call(ann.next).error_code, Code::GROUP_AUTHORIZATION_FAILED);
}

#[test]
fn a_description_of_members_names_no_hidden_topic() {
    let (_dir, server) = start();
    let [mut root, mut ann] = ["root", "ann"].map(|user| connect_as(&server, user));
    let member = join_with(&mut root, &[0]);
    let names_topic = |client: &mut Client| {
        let DescribedMember { member_metadata, member_assignment, .. } =
            describe(client).members.remove(0);
        [member_metadata, member_assignment].map(|bytes| bytes.contains(&TOPIC.as_bytes()[0]))
    };
    assert_eq!([names_topic(&mut root), names_topic(&mut ann)], [[true; 2], [false; 2]]);
    leave(&mut root, GROUP, member);

    let names = Some(vec!["open".into(), TOPIC.into()]);
    let request =
        ConsumerGroupHeartbeatRequest { subscribed_topic_names: names, ..by_pattern("r", TOPIC) };
    assert_eq!(root.call(request).error_code, Code::NONE);
    let mentions = |client| format!("{:?}", describe_consumers(client)).matches("\"t\"").count();
    assert_eq!([mentions(&mut root), mentions(&mut ann)], [4, 0]);
}

#[test]
fn a_member_holds_no_tombstone_in_a_topic_that_its_user_may_not_read() {
    let joins: [fn(Client); 2] = [
        |mut client| drop(join_alone(&mut client)),
        |client| assert_eq!(Member::join(client, joining("a", &[TOPIC])).beat(), [0]),
    ];
    for join in joins {
        for (operation, tombstones) in [("describe", 0), ("read", 1)] {
            let (dir, server) = start();
            server.run("group create readers").ok();
            server.run(&format!("acl add ann {operation} --topic t")).ok();
            server.run("put t k v --queue 0").ok();
            join(connect_as(&server, "ann"));
            server.run("delete t k --queue 0").ok();
            drop(server);
            compact(&dir);
            let stats = Store::open(&dir).unwrap().topic(TOPIC).unwrap().stats().unwrap();
            assert_eq!(stats[0].tombstones, tombstones, "{operation}");
        }
    }
}

#[test]
fn the_offsets_of_a_hidden_topic_and_a_hidden_group_are_left_out_or_refused() {
    let (_dir, server) = start();
    let [mut root, mut ann] = ["root", "ann"].map(|user| connect_as(&server, user));
    server.run("group create others").ok();
    commit(&mut root, OUTSIDER, &[offset(0, 7)]);

    assert_eq!(committed(&mut ann, None), []);
    let named = only(fetch_offsets(&mut ann, vec![query(GROUP, Some(&[0]))]).remove(0).topics);
    assert_eq!((named.error_code, named.committed_offset), (Code::TOPIC_AUTHORIZATION_FAILED, -1));
    assert_eq!(delete_offsets(&mut ann, &[0, 9]), Ok(vec![Code::TOPIC_AUTHORIZATION_FAILED; 2]));

    let others = fetch_offsets(&mut ann, vec![query("others", None), query("missing", None)]);
    assert!(others.iter().all(|it| it.error_code == Code::GROUP_AUTHORIZATION_FAILED));
    let listed = ann.call(ListGroupsRequest::default()).groups;
    assert_eq!(Vec::from_iter(listed.into_iter().map(|it| it.group_id)), [GROUP]);
}
