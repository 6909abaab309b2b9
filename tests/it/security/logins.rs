//! Logging in, and what a connection can do before that.

use std::io::{Read, Write};

use super::sasl::{MECHANISMS, SCRAM, exchange, handshake, prove};
use super::*;
use crate::http::socket::Socket;

const FAILED: Code = Code::SASL_AUTHENTICATION_FAILED;

fn is_served(client: &mut Kafka) -> bool {
    client.call(MetadataRequest::default()).brokers.len() == 1
}

#[test]
fn each_mechanism_takes_the_right_password_and_no_other_also_after_a_kill() {
    let server = Server::start("");
    let (user, secret) = ("a=b,c/é", "pass: wörd, =2C");
    server.shell.pipe(secret, &format!("user add {user}")).ok();
    let server = server.restart();
    for (mechanism, wrong) in MECHANISMS.into_iter().zip(["pass", "", "ann-s3cret"]) {
        let mut client = server.connect();
        sasl::log_in(&mut client, mechanism, user, secret).unwrap();
        assert!(is_served(&mut client));

        let mut client = server.connect();
        assert_eq!(sasl::log_in(&mut client, mechanism, user, wrong), Err(FAILED));
        client.expect_disconnect();
    }
    assert_eq!([secret, "pass"].map(|it| server.http_login(user, it)), [200, 401]);
}

#[test]
fn after_the_oldest_handshake_the_messages_are_bare_frames() {
    let server = Server::start("");
    for mechanism in MECHANISMS {
        let (mut client, request) =
            (server.connect(), SaslHandshakeRequest { mechanism: mechanism.into() });
        assert_eq!(client.call_as(0, &request).error_code, Code::NONE);
        let send = |message: &str| {
            let (stream, mut size) = (&mut client.stream, [0; 4]);
            stream
                .write_all(&[&(message.len() as u32).to_be_bytes(), message.as_bytes()].concat())
                .unwrap();
            stream.read_exact(&mut size).unwrap();
            Ok(std::io::read_to_string(stream.take(u32::from_be_bytes(size).into())).unwrap())
        };
        sasl::run(mechanism, "ann", &password("ann"), send).unwrap();
        assert!(is_served(&mut client));
    }
}

#[test]
fn an_unknown_user_is_answered_as_a_known_one_with_a_wrong_password() {
    let server = Server::start("");
    let challenge = |server: &Server, user: &str| {
        let mut client = server.connect();
        handshake(&mut client, SCRAM[0]);
        let text = exchange(&mut client, &format!("n,,n={user},r=x")).unwrap();
        text.split_once(",s=").unwrap().1.to_owned()
    };
    let (before, server) = (challenge(&server, "nobody"), server.restart());
    assert_eq!(challenge(&server, "nobody"), before);
    assert_eq!(challenge(&server, "ann").len(), before.len());
    assert_eq!(server.kafka_login(SCRAM[0], "nobody", "x"), Err(FAILED));
    let refusal =
        |user| server.http.send("GET", "/", &[("Authorization", &basic(user, "x"))], "").text();
    assert_eq!(refusal("nobody"), refusal("ann"));
}

#[test]
fn a_proof_is_good_for_its_own_exchange_only() {
    let server = Server::start("");
    let begin = || {
        let mut client = server.connect();
        handshake(&mut client, SCRAM[1]);
        let challenge = exchange(&mut client, "n,,n=ann,r=x").unwrap();
        (client, prove(SCRAM[1], &password("ann"), "n=ann,r=x", &challenge).0)
    };
    let ((mut first, proof), (mut second, _)) = (begin(), begin());
    assert!(exchange(&mut first, &proof).is_ok());
    assert_eq!(exchange(&mut second, &proof), Err(FAILED));

    let (mut late, proof) = begin();
    server.shell.pipe("new", "user password ann").ok();
    assert_eq!(exchange(&mut late, &proof), Err(FAILED));
}

#[test]
fn a_message_that_breaks_its_mechanism_is_refused_with_the_reason() {
    let server = Server::start("");
    let cases = [
        ("PLAIN", "root\0ann\0ann-s3cret", "another user"),
        ("PLAIN", "ann\0ann-s3cret", "not one of the mechanism"),
        (SCRAM[0], "n,a=root,n=ann,r=x", "another user"),
        (SCRAM[0], "p=tls-unique,,n=ann,r=x", "channel binding"),
        (SCRAM[0], "n,,n=ann,r=x,tokenauth=true", "tokens"),
        (SCRAM[0], "n,,n=an=n,r=x", "not one of the mechanism"),
        (SCRAM[0], "", "not one of the mechanism"),
    ];
    for (mechanism, message, reason) in cases {
        let mut client = server.connect();
        handshake(&mut client, mechanism);
        let answer = client.call(SaslAuthenticateRequest { auth_bytes: message.into() });
        assert_eq!(answer.error_code, FAILED);
        assert_has(&answer.error_message.unwrap(), &[reason]);
        client.expect_disconnect();
    }
    let mut client = server.connect();
    let answer = handshake(&mut client, "GSSAPI");
    assert_eq!(
        (answer.error_code, answer.mechanisms),
        (Code::UNSUPPORTED_SASL_MECHANISM, MECHANISMS.map(String::from).into())
    );
    client.expect_disconnect();
}

#[test]
fn sasl_is_refused_where_no_login_is_due() {
    let open = Server::start_in(Shell::new(), "");
    assert_eq!(handshake(&mut open.connect(), "PLAIN").error_code, Code::ILLEGAL_SASL_STATE);
    open.logged("the store has no users");

    let server = Server::start("");
    let mut ann = server.connect_as("ann");
    assert_eq!(handshake(&mut ann, "PLAIN").error_code, Code::ILLEGAL_SASL_STATE);
    assert_eq!(exchange(&mut ann, "\0root\0root-s3cret"), Err(Code::ILLEGAL_SASL_STATE));
    assert!(ann.call(MetadataRequest::default()).topics.is_empty());
}

#[test]
fn before_a_login_a_connection_gets_a_few_small_requests() {
    let server = Server::start("");
    let mut large = server.connect();
    large.stream.write_all(&(5_u32 << 10).to_be_bytes()).unwrap();
    large.expect_disconnect();
    server.logged("has not logged in with SASL");

    let mut chatty = server.connect();
    (0..5).for_each(|_| _ = chatty.call(ApiVersionsRequest::default()));
    chatty.expect_disconnect();

    let long = format!("GET /v1/topics/t/keys/{}", "k".repeat(17 << 10));
    Socket::request(&server.http, &long, &[]).reply().problem(414, "too_large", &["16384"]);

    // The refusal neither waits for the body nor asks for it.
    let headers = ["Content-Length: 30000000", "Expect: 100-continue"];
    let mut upload = Socket::request(&server.http, "PUT /v1/topics/t/keys/k", &headers);
    upload.reply().problem(401, "unauthenticated", &["Basic"]);
    upload.expect_end();
    let mut probe = Socket::request(&server.http, "GET /healthz", &[]);
    probe.reply().ok();
    probe.expect_end();
}

#[test]
fn a_connection_that_does_not_log_in_is_closed_and_one_that_has_stays() {
    let server = Server::start("");
    let (mut ann, silent, mut halfway) =
        (server.connect_as("ann"), server.connect(), server.connect());
    let login = format!("Authorization: {}", basic("ann", &password("ann")));
    let mut browser = Socket::request(&server.http, "GET /v1/topics", &[&login]);
    browser.reply().ok();
    let mut unfinished = Socket::connect(&server.http);
    unfinished.write("GET / HT");
    handshake(&mut halfway, "PLAIN");

    silent.expect_disconnect();
    halfway.expect_disconnect();
    unfinished.expect_end();
    server.logged("did not log in within 5 s");
    assert!(is_served(&mut ann));
    browser.write(format!("GET /v1/topics HTTP/1.1\r\n{login}\r\n\r\n")).reply().ok();
}

#[test]
fn connections_that_have_not_logged_in_cannot_shut_users_out() {
    let server = Server::start("--max-connections 4");
    let mut first = server.connect_as("ann");
    let _strangers = Vec::from_iter((0..20).map(|_| server.connect()));
    assert!(is_served(&mut server.connect_as("root")) && is_served(&mut first));
    assert_eq!(server.http_login("ann", &password("ann")), 200);
    server.logged("had not logged in, and the server is full");
}

#[test]
fn each_request_of_a_connection_is_its_own_users() {
    let server = Server::start("");
    let mut socket = Socket::connect(&server.http);
    let mut status = |login: Option<String>| {
        let header = login.map(|it| format!("Authorization: {it}\r\n")).unwrap_or_default();
        socket.write(format!("GET /v1/config HTTP/1.1\r\n{header}\r\n")).reply().status
    };
    let own = |user| Some(basic(user, &password(user)));
    let logins = [
        own("root"),
        own("ann"),
        None,
        Some(basic("root", "x")),
        Some("Bearer x".into()),
        own("root"),
    ];
    assert_eq!(logins.map(&mut status), [200, 403, 401, 401, 401, 200]);
}

#[test]
fn a_password_that_was_refused_is_taken_as_soon_as_it_is_the_right_one() {
    let server = Server::start("");
    for (user, command) in [("bob", "add"), ("ann", "password")] {
        assert_eq!(server.http_login(user, "new"), 401);
        server.shell.pipe("new", &format!("user {command} {user}")).ok();
        assert_eq!(server.http_login(user, "new"), 200);
    }
}

#[test]
fn denied_requests_cannot_keep_a_failed_login_out_of_the_log() {
    let server = Server::start("");
    (0..25).for_each(|n| _ = server.send("ann", &format!("GET t{n}"), "").is(403));
    assert_eq!(server.http_login("root", "guess"), 401);
    server.logged("refused a login of user \"root\"");
}

#[test]
fn the_listener_for_metrics_demands_a_user_too() {
    let server = Server::start("");
    server.metrics.get("/healthz").ok();
    server.metrics.get("/metrics").problem(401, "unauthenticated", &[]);
    assert_eq!(server.http_login("ann", "wrong"), 401);
    let page = server.metrics.send(
        "GET",
        "/metrics",
        &[("Authorization", &basic("root", &password("root")))],
        "",
    );
    assert_has(&page.ok().text(), &["lastword_logins_failed_total 1", "topic=\"t\""]);
}

#[test]
fn no_password_reaches_the_log_or_a_file() {
    let server = Server::start("--log-level debug");
    server.send("root", "PUT /v1/users/bob", json!({"password": "bob-s3cret"})).is(201);
    server.send("root", "PUT /v1/users/bob/password", json!({"password": "new-s3cret"})).is(204);
    server.connect_as("ann");
    // The password is typed where the name belongs.
    assert_eq!(server.http_login("typo-s3cret", "x"), 401);
    assert_eq!(server.kafka_login("PLAIN", "bob", "bob-s3cret"), Err(FAILED));
    let log = server.logged("refused a login of user \"bob\"");
    assert!(log.contains("an unknown user") && !log.contains("s3cret"), "{log}");
    let holds =
        |bytes: &Vec<u8>, text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    let files = server.shell.files();
    assert!(
        files.values().any(|it| holds(it, "stored_key"))
            && !files.values().any(|it| holds(it, "s3cret"))
    );
}
