//! Commands while their server works, ends and starts again.

use lastword::NewMessage;
use serde_json::json;

use super::harness::{Shell, history, lines, wait_until};
use super::modes::{Mode, Server, apply, test_with_a_server};

#[apply(test_with_a_server)]
fn ctrl_c_stops_the_servers_compaction(mode: Mode) {
    const QUEUES: usize = 200;
    let shell = mode.with_topic(&format!("--queues {QUEUES} --set routing=manual"));
    shell.with_store(|store| {
        for queue in store.topic("t").unwrap().queues().unwrap() {
            queue.append_batch(&[NewMessage::new("k", "1"), NewMessage::new("k", "2")]).unwrap();
        }
    });
    let (first, mut compact) = (shell.segments().remove(0), shell.start("compact t"));
    wait_until(|| !first.exists());
    // The server is held in mid-work until its client has gone.
    shell.signal_server("STOP");
    compact.signal("INT").fails(5, &["interrupted"]);
    let left = shell.run("--dir store consume t").rows().len() - QUEUES;
    shell.signal_server("CONT");

    // Had the first gone on, it would have done half of the rest or more.
    let report = shell.run("compact t").ok();
    let removed = report.split_once("removed ").unwrap().1.split(' ').next().unwrap();
    assert!(removed.parse::<usize>().unwrap() > left * 3 / 4, "of {left}: {report}");
}

#[apply(test_with_a_server)]
fn produce_says_what_it_stored_before_its_server_ended(mode: Mode) {
    let shell = mode.with_topic("");
    for (signal, stored) in [("KILL", 1), ("TERM", 2)] {
        let mut producer = shell.start("produce t --acks");
        producer.send(&lines(&history(1, 1)));
        producer.row();
        let mut server = shell.take_server().unwrap();
        server.process.send_signal(signal);
        server.process.child.wait().unwrap();
        producer.send(&lines(&history(1, 1)));
        let ended = producer.wait();
        ended.fails(5, &["line 2", "the server", "stored 1 message before that"]);
        shell.start_server();
        assert_eq!((ended.printed().len(), shell.total("end")), (0, stored));
    }
}

#[test]
fn a_follower_of_the_files_outlasts_its_servers_restart_and_death() {
    let shell = Mode::Served.with_topic("");
    let mut follower = shell.start("consume t --follow");
    let mut put_and_see = |value: &str| {
        shell.run(&format!("put t k {value}")).ok();
        assert_eq!(follower.row()["value"], value);
    };
    put_and_see("served");
    shell.while_closed(|| put_and_see("closed"));
    put_and_see("restarted");
    drop(shell.take_server());
    assert!(shell.path("store/socket").exists());
    put_and_see("killed");
    shell.start_server();
    put_and_see("recovered");
}

#[test]
fn the_socket_takes_a_message_above_the_request_limit() {
    let shell = Mode::Served.with_topic("--set max.message.bytes=34MiB");
    let value = "v".repeat(33 << 20);
    shell.write("in", format!(r#"{{"key":"k","value":"{value}"}}"#));
    shell.run("produce t in").ok();
    assert!(shell.run("get t k").ok().trim_end() == value);
}

#[test]
fn a_store_whose_path_is_too_long_for_a_sockets_address_is_still_reached() {
    let (shell, dir) = (Shell::new(), "d".repeat(200));
    let _server = Server::start(shell.command(&format!("--dir {dir} serve")));
    shell.run(&format!("--dir {dir} topic create t")).ok();
}

#[apply(test_with_a_server)]
fn a_setting_takes_effect_in_the_server_but_cannot_take_away_its_threads(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("config --set compaction.threads=0 --set group.auto.create=false").ok();
    assert_eq!(shell.run("put t k v").rows(), [json!({"queue": 0, "offset": 0})]);
    shell.run("consume t --group new").fails(2, &["group create"]);
    shell.run("config --unset group.auto.create").ok();
    assert_eq!(shell.run("consume t --group new").offsets(), [0]);
}
