//! TLS on the listeners, and the command line as its client.

use std::io::{Read, Write};
use std::net::TcpStream;

use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair, date_time_ymd};

use super::*;
use crate::cli::harness::Ended;

const WITH_TLS: &str = "--tls-cert cert.pem --tls-key key.pem";

fn params(name: &str) -> CertificateParams {
    CertificateParams::new([name.to_owned()]).unwrap()
}

/// As `openssl req -x509` makes it: signed by itself, and marked as an authority's.
fn write_own(
    shell: &Shell,
    prefix: &str,
    mut params: CertificateParams,
) -> Issuer<'static, KeyPair> {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate().unwrap();
    shell.write(&format!("{prefix}cert.pem"), params.self_signed(&key).unwrap().pem());
    shell.write(&format!("{prefix}key.pem"), key.serialize_pem());
    Issuer::new(params, key)
}

/// Writes `cert.pem` and `key.pem`, with a prefix before those names.
pub fn write_certificate(shell: &Shell, prefix: &str) {
    write_own(shell, prefix, params("127.0.0.1"));
}

fn start(options: &str) -> Server {
    let shell = Shell::with_topic("");
    write_certificate(&shell, "");
    Server::start_in(shell, &format!("{WITH_TLS} {options}"))
}

fn run(server: &Server, trusted: &str, line: &str) -> Ended {
    server.shell.run(&format!("--server https://{} --tls-ca {trusted} {line}", server.http.address))
}

#[test]
fn commands_work_over_tls_also_with_more_data_than_any_buffer() {
    let server = start("");
    let value = "v".repeat(900 << 10);
    let line = format!("--server https://{} --tls-ca cert.pem produce t", server.http.address);
    let messages = (0..8).map(|n| format!("{}\n", json!({"key": n.to_string(), "value": value})));
    server.shell.pipe(String::from_iter(messages), &line).ok();
    let rows = run(&server, "cert.pem", "table t").rows();
    assert!(rows.len() == 8 && rows.iter().all(|row| row["value"] == *value));
    server.logged("console at https://");
}

#[test]
fn a_client_trusts_only_a_certificate_that_is_known_current_and_for_that_name() {
    let server = start("");
    let serve = |trusted: &str| {
        let reloads = || server.logged("").matches("read the certificate again").count();
        let before = reloads();
        server.process.send_signal("HUP");
        wait_until(|| reloads() > before);
        run(&server, trusted, "topic list")
    };
    write_certificate(&server.shell, "other-");
    serve("other-cert.pem").fails(5, &["UnknownIssuer", "--tls-ca"]);
    write_own(&server.shell, "", params("db.example"));
    serve("cert.pem").fails(5, &["not valid for name"]);
    let mut old = params("127.0.0.1");
    old.not_after = date_time_ymd(2001, 1, 1);
    write_own(&server.shell, "", old);
    serve("cert.pem").fails(5, &["expired"]);

    let (authority, key) =
        (write_own(&server.shell, "ca-", params("ca.example")), KeyPair::generate().unwrap());
    let mut signed = params("127.0.0.1");
    signed.distinguished_name.push(rcgen::DnType::CommonName, "server");
    server.shell.write("cert.pem", signed.signed_by(&key, &authority).unwrap().pem());
    server.shell.write("key.pem", key.serialize_pem());
    serve("ca-cert.pem").prints(&["t"]);
}

#[test]
fn a_reload_of_bad_files_keeps_the_old_certificate_and_a_good_one_keeps_the_connections() {
    let server = start("");
    std::fs::copy(server.shell.path("cert.pem"), server.shell.path("old.pem")).unwrap();
    let url = format!("--server https://{} --tls-ca old.pem", server.http.address);
    let mut follower = server.shell.start(&format!("{url} consume t --follow"));
    server.run("put t k first");
    assert_eq!(follower.row()["value"], "first");

    server.shell.write("key.pem", "half written");
    server.process.send_signal("HUP");
    server.logged("the old certificate stays in use");
    run(&server, "old.pem", "topic list").ok();

    write_certificate(&server.shell, "");
    server.process.send_signal("HUP");
    server.logged("read the certificate again");
    run(&server, "cert.pem", "put t k second").ok();
    run(&server, "old.pem", "topic list").fails(5, &["certificate"]);
    assert_eq!(follower.row()["value"], "second");
}

#[test]
fn files_that_are_no_good_are_refused_by_name_before_anything_is_made() {
    let shell = Shell::new();
    write_certificate(&shell, "");
    write_certificate(&shell, "other-");
    for (flags, reasons) in [
        ("--tls-cert cert.pem", ["--tls-key", "required"]),
        ("--tls-cert none.pem --tls-key key.pem", ["none.pem", "No such file"]),
        ("--tls-cert key.pem --tls-key cert.pem", ["key.pem", "no certificate"]),
        ("--tls-cert cert.pem --tls-key cert.pem", ["cert.pem", "no private key"]),
        ("--tls-cert cert.pem --tls-key other-key.pem", ["other-key.pem", "not the key"]),
    ] {
        shell.run(&format!("serve --listen 127.0.0.1:0 {flags}")).fails(2, &reasons);
    }
    assert!(!shell.path("store").exists());
}

#[test]
fn one_file_with_both_parts_as_windows_saves_it_is_as_good() {
    let shell = Shell::new();
    write_certificate(&shell, "");
    let read = |name| std::fs::read_to_string(shell.path(name)).unwrap();
    shell.write(
        "both.pem",
        format!("\u{feff}{}\n{}", read("cert.pem"), read("key.pem")).replace('\n', "\r\n"),
    );
    let server = Server::start_in(shell, "--tls-cert both.pem --tls-key both.pem");
    run(&server, "both.pem", "topic list").ok();
}

#[test]
fn a_client_of_the_wrong_kind_gets_nothing_and_is_told_why() {
    let server = start("");
    for listener in [&server.http, &server.metrics] {
        let line = format!("--server http://{} topic list", listener.address);
        server.shell.run(&line).fails(5, &["use https://"]);
    }
    let mut plain = server.connect();
    plain.send(&ApiVersionsRequest::default());
    // All that comes back is an alert of TLS.
    let mut answer = Vec::new();
    _ = plain.stream.read_to_end(&mut answer);
    assert!(answer.len() < 8, "{answer:?}");
    server.logged("a client must use TLS here");

    let open = Server::start_in(Shell::new(), "");
    write_certificate(&open.shell, "");
    run(&open, "cert.pem", "topic list").fails(5, &["use http://"]);
}

#[test]
fn a_handshake_has_only_a_few_kilobytes() {
    let server = start("");
    let mut stream = TcpStream::connect(&server.kafka).unwrap();
    // A greeting that claims 60 KiB, in records of 1 KiB.
    let record = |first: [u8; 4]| [&[22, 3, 1, 4, 0][..], &first, &[0; 1020]].concat();
    let sent = [record([1, 0, 240, 0]), record([0; 4]).repeat(17)].concat();
    _ = stream.write_all(&sent);
    _ = stream.read_to_end(&mut Vec::new());
    let line = format!("--server https://{} --tls-ca cert.pem topic list", server.http.address);
    server.shell.run(&line).ok();
    assert!(!server.logged("serving").contains("did not log in"));
}
