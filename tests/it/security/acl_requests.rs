//! Kafka's requests for the access control list.

use super::*;

const ANY: i8 = 1;
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;

/// Allows `ann` to read a topic.
pub fn creation(name: &str, resource_pattern_type: i8) -> AclCreation {
    AclCreation {
        resource_type: 2,
        resource_name: name.into(),
        resource_pattern_type,
        principal: "User:ann".into(),
        host: "*".into(),
        operation: 3,
        permission_type: 3,
    }
}

pub fn filter(name: Option<&str>, pattern_type_filter: i8) -> AclFilter {
    AclFilter {
        resource_type_filter: ANY,
        resource_name_filter: name.map(String::from),
        pattern_type_filter,
        operation: ANY,
        permission_type: ANY,
        ..Default::default()
    }
}

fn create(client: &mut Kafka, creations: impl Into<Vec<AclCreation>>) -> Vec<Code> {
    let results = client.call(CreateAclsRequest { creations: creations.into() }).results;
    results.iter().map(|it| it.error_code).collect()
}

fn names(client: &mut Kafka, filter: AclFilter) -> Vec<String> {
    let found = client.call(filter);
    assert_eq!(found.error_code, Code::NONE);
    found.resources.into_iter().map(|it| it.resource_name).collect()
}

#[test]
fn entries_are_the_command_lines_and_are_in_force_at_once_and_after_a_kill() {
    let server = Server::start("");
    let (mut root, mut ann) = (server.connect_as("root"), server.connect_as("ann"));
    assert_eq!(ann.fetch(0).error_code, Code::TOPIC_AUTHORIZATION_FAILED);
    assert_eq!(
        create(&mut root, [AclCreation { host: "127.0.0.1".into(), ..creation("t", PREFIXED) }]),
        [Code::NONE]
    );
    assert_eq!(ann.fetch(0).error_code, Code::NONE);

    let server = server.restart();
    server.send("ann", "GET t/keys", "").ok();
    server.run("acl remove ann read --topic t --prefix --host 127.0.0.1");
    server.run("acl add ann write --transactional-id x --deny --host ::1");
    let mut found = server.connect_as("root").call(filter(None, ANY)).resources;
    let entry = AclDescription {
        principal: "User:ann".into(),
        host: "::1".into(),
        operation: 4,
        permission_type: 2,
    };
    assert_eq!(
        found.pop(),
        Some(ResourceAcls {
            resource_type: 5,
            resource_name: "x".into(),
            pattern_type: LITERAL,
            acls: vec![entry]
        })
    );
    assert_eq!(found, []);
}

#[test]
fn a_filter_matches_as_in_kafka() {
    let server = Server::start("");
    let mut root = server.connect_as("root");
    create(
        &mut root,
        [("*", LITERAL), ("a", PREFIXED), ("ab", LITERAL), ("ab", PREFIXED), ("b", PREFIXED)]
            .map(|(name, it)| creation(name, it)),
    );
    assert_eq!(names(&mut root, filter(Some("ab"), MATCH)), ["*", "a", "ab", "ab"]);
    assert_eq!(names(&mut root, filter(Some("ab"), ANY)), ["ab", "ab"]);
    assert_eq!(names(&mut root, filter(None, PREFIXED)), ["a", "ab", "b"]);
    let all = || filter(None, ANY);
    for none in [
        AclFilter { principal_filter: Some("User:*".into()), ..all() },
        AclFilter { host_filter: Some("127.0.0.1".into()), ..all() },
        AclFilter { resource_type_filter: 6, ..all() },
        AclFilter { operation: 8, ..all() },
        AclFilter { permission_type: 2, ..all() },
    ] {
        assert_eq!(names(&mut root, none), [""; 0]);
    }
    // The oldest version knows only whole names.
    assert_eq!(root.call_as(0, &all()).resources.len(), 2);

    let filters = vec![filter(Some("a"), MATCH), AclFilter::default(), filter(None, LITERAL)];
    let results = root.call(DeleteAclsRequest { filters }).filter_results;
    let counts = Vec::from_iter(results.iter().map(|it| (it.error_code, it.matching_acls.len())));
    assert_eq!(counts, [(Code::NONE, 2), (Code::INVALID_REQUEST, 0), (Code::NONE, 1)]);
    assert_eq!(names(&mut root, all()), ["ab", "b"]);
}

#[test]
fn a_bad_entry_fails_alone() {
    let server = Server::start("");
    let (mut root, good) = (server.connect_as("root"), || creation("t", LITERAL));
    let bad = [
        AclCreation { principal: "Group:ops".into(), ..good() },
        AclCreation { principal: "User:".into(), ..good() },
        AclCreation { host: "db.example".into(), ..good() },
        AclCreation { operation: ANY, ..good() },
        AclCreation { resource_type: 4, ..good() },
        AclCreation { resource_type: 3, operation: 4, permission_type: 2, ..good() },
        creation("t", MATCH),
        creation("", LITERAL),
    ];
    let codes = create(&mut root, [&bad[..], &[good()]].concat());
    assert_eq!(codes, [&[Code::INVALID_REQUEST; 8][..], &[Code::NONE]].concat());
    assert_eq!(names(&mut root, filter(None, ANY)), ["t"]);
}

#[test]
fn the_list_takes_entries_up_to_its_limit_and_gives_them_all_up_in_one_step() {
    let server = Server::start("");
    let mut root = server.connect_as("root");
    let many = Vec::from_iter((0..50_000).map(|n| creation(&format!("t{n}"), PREFIXED)));
    assert!(create(&mut root, many).iter().all(|code| *code == Code::NONE));
    server.shell.run("acl add ann read --topic t").fails(2, &["at most 50000"]);
    server.send("ann", "GET t7x/keys", "").is(404);
    server.send("ann", "GET t/keys", "").is(403);

    let refused = root.call(DeleteAclsRequest { filters: vec![filter(None, ANY); 1001] });
    assert_eq!(refused.filter_results[0].error_code, Code::INVALID_REQUEST);
    server.run("user remove ann");
    assert_eq!(names(&mut root, filter(None, ANY)), [""; 0]);
}
