//! The socket in the store's directory.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use super::client::{batch, offsets};
use super::*;

/// A write can reach a served store only through the socket.
#[track_caller]
fn assert_takes_a_command(server: &Server) {
    let end = server.connect().produce(0, batch(&["k"])).base_offset + 1;
    server.run("put t k v").ok();
    assert_eq!(offsets(&server.connect().fetch(end)).0, [end as u64]);
}

#[test]
fn only_its_owner_can_use_it_under_any_umask() {
    for umask in ["000", "022", "077"] {
        let dir = with_topic(manual());
        let server = Server::start_as(after_script(&format!("umask {umask}")), &dir, &[]);
        let found = dir.path().join("socket").metadata().unwrap();
        assert!(found.file_type().is_socket());
        assert_eq!(found.permissions().mode() & 0o777, 0o600, "umask {umask}");
        assert_takes_a_command(&server);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn it_works_in_a_directory_whose_path_is_too_long_for_a_socket() {
    let parent = TempDir::new().unwrap();
    let dir = parent.path().join("d".repeat(200));
    let server = Server::start(&dir, &[]);
    server.run("topic create t").ok();
    assert_takes_a_command(&server);
    server.stop();
    assert!(!dir.join("socket").exists());
}

#[test]
fn one_that_a_kill_has_left_stops_no_command_and_no_server_and_a_clean_stop_leaves_none() {
    let dir = with_topic(manual());
    let (socket, mut killed) = (dir.path().join("socket"), Server::start(&dir, &[]));
    killed.process.kill().unwrap();
    killed.process.wait().unwrap();
    assert!(socket.exists());
    killed.run("put t k before").ok();
    killed.run("get t k").prints(&["before"]);

    let server = Server::start(&dir, &[]);
    assert_takes_a_command(&server);
    server.stop();
    assert!(!socket.exists());
}

#[test]
fn a_second_server_is_refused_and_does_not_take_it_away() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let holder = format!("process {}", server.process.id());
    server.run("serve --listen 127.0.0.1:0").fails(5, &[&holder]);
    assert_takes_a_command(&server);
}

#[test]
fn a_command_works_when_clients_have_taken_every_connection() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &["--max-connections=1"]);
    let mut client = server.connect();
    client.produce(0, batch(&["k"]));
    server.connect().expect_disconnect();
    server.run("put t k v").ok();
    assert_eq!(offsets(&client.fetch(1)).0, [1]);
}
