//! Kafka's requests for SCRAM credentials.

use super::sasl::{SCRAM, salted};
use super::*;

/// `mechanism` is Kafka's number: 1 for SHA-256, and 2 for SHA-512.
pub fn upsertion(name: &str, mechanism: i8, password: &str) -> CredentialUpsertion {
    let salted_password = salted(SCRAM[mechanism as usize - 1], password, b"salt", 4096).into();
    CredentialUpsertion {
        name: name.into(),
        mechanism,
        iterations: 4096,
        salt: "salt".into(),
        salted_password,
    }
}

fn set(client: &mut Kafka, upsertions: impl Into<Vec<CredentialUpsertion>>) -> Vec<Code> {
    let request =
        AlterUserScramCredentialsRequest { upsertions: upsertions.into(), deletions: Vec::new() };
    client.call(request).results.iter().map(|it| it.error_code).collect()
}

fn remove(client: &mut Kafka, name: &str, mechanism: i8) -> Code {
    let deletions = vec![CredentialDeletion { name: name.into(), mechanism }];
    client.call(AlterUserScramCredentialsRequest { deletions, upsertions: Vec::new() }).results[0]
        .error_code
}

/// Each mechanism with its iterations.
type Credentials = Vec<(i8, i32)>;

fn describe(client: &mut Kafka, names: &[&str]) -> Vec<(String, Code, Credentials)> {
    let users = Some(names.iter().map(|name| UserName { name: name.to_string() }).collect());
    let results = client.call(DescribeUserScramCredentialsRequest { users }).results;
    let infos = |it: &DescribedUser| {
        it.credential_infos.iter().map(|it| (it.mechanism, it.iterations)).collect()
    };
    results.iter().map(|it| (it.user.clone(), it.error_code, infos(it))).collect()
}

#[test]
fn a_user_comes_with_its_first_credential_and_goes_with_its_last() {
    let server = Server::start("");
    let mut root = server.connect_as("root");
    assert_eq!(set(&mut root, [upsertion("bob", 2, "one")]), [Code::NONE]);
    let mut bob = server.connect();
    sasl::log_in(&mut bob, SCRAM[1], "bob", "one").unwrap();
    assert_eq!(server.kafka_login(SCRAM[0], "bob", "one"), Err(Code::SASL_AUTHENTICATION_FAILED));
    assert_eq!(server.http_login("bob", "one"), 200);

    // A second mechanism leaves the first alone. HTTP takes the password that was set last.
    set(&mut root, [upsertion("bob", 1, "two")]);
    assert_eq!(bob.call(MetadataRequest::default()).topics, []);
    assert_eq!(["two", "one"].map(|it| server.http_login("bob", it)), [200, 401]);
    assert_eq!(
        describe(&mut root, &["bob"]),
        [("bob".into(), Code::NONE, vec![(1, 4096), (2, 4096)])]
    );

    assert_eq!(
        [2, 2, 1].map(|it| remove(&mut root, "bob", it)),
        [Code::NONE, Code::RESOURCE_NOT_FOUND, Code::NONE]
    );
    bob.expect_disconnect();
    let both = vec![(1, 16384), (2, 16384)];
    assert_eq!(
        describe(&mut root, &[]),
        ["ann", "root"].map(|it| (it.into(), Code::NONE, both.clone()))
    );
    let codes = describe(&mut root, &["bob", "ann", "ann"]).into_iter().map(|it| it.1);
    assert_eq!(Vec::from_iter(codes), [Code::RESOURCE_NOT_FOUND, Code::DUPLICATE_RESOURCE]);
}

#[test]
fn a_password_from_the_command_line_is_replaced_under_both_mechanisms() {
    let server = Server::start("");
    // The admin changes its own, and still gets the answer.
    let mut root = server.connect_as("root");
    assert_eq!(set(&mut root, [upsertion("root", 2, "new")]), [Code::NONE]);
    root.expect_disconnect();
    assert_eq!(
        server.kafka_login(SCRAM[0], "root", &password("root")),
        Err(Code::SASL_AUTHENTICATION_FAILED)
    );
    server.http.send("GET", "/v1/config", &[("Authorization", &basic("root", "new"))], "").ok();
}

#[test]
fn a_credential_that_is_weak_or_malformed_is_refused() {
    let server = Server::start("");
    let (mut root, good) = (server.connect_as("root"), |name| upsertion(name, 1, "x"));
    let all = [
        CredentialUpsertion { iterations: 4095, ..good("a") },
        CredentialUpsertion { iterations: i32::MAX, ..good("b") },
        CredentialUpsertion { salt: "".into(), ..good("c") },
        CredentialUpsertion { mechanism: 2, ..good("d") },
        good(""),
        CredentialUpsertion { mechanism: 3, ..good("e") },
        good("f"),
        upsertion("f", 2, "x"),
    ];
    let expected = [
        &[Code::UNACCEPTABLE_CREDENTIAL; 5][..],
        &[Code::UNSUPPORTED_SASL_MECHANISM, Code::DUPLICATE_RESOURCE],
    ];
    assert_eq!(set(&mut root, all), expected.concat());
    assert_eq!(describe(&mut root, &[]).len(), 2);

    server.run("acl add ann alter --cluster");
    let codes = set(&mut server.connect_as("ann"), [good("root"), good("bob")]);
    assert_eq!(codes, [Code::CLUSTER_AUTHORIZATION_FAILED, Code::NONE]);
}
