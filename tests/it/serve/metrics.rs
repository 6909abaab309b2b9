//! What a scrape says, and what it costs.

use super::client::*;
use super::protocol::groups::OffsetCommitRequest;
use super::*;

#[track_caller]
pub fn assert_samples(server: &Server, samples: &[&str]) {
    let page = server.scrape("/metrics");
    assert!(page.starts_with("HTTP/1.1 200 OK\r\n"), "{page}");
    for sample in samples {
        assert!(page.lines().any(|line| line == *sample), "no {sample} in {page}");
    }
}

#[test]
fn metrics_count_requests_and_describe_topics() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    client.produce(0, batch(&["a", "b", "c"]));
    client.fetch(1);
    let samples = [
        "lastword_connections 1",
        "lastword_requests_total{api=\"Produce\"} 1",
        "lastword_produced_messages_total 3",
        "lastword_fetched_messages_total 2",
        "lastword_memory_waiters 0",
        "lastword_queue_end_offset{topic=\"t\",queue=\"0\"} 3",
    ];
    assert_samples(&server, &samples);
    assert!(server.scrape("/").starts_with("HTTP/1.1 404"));
}

#[test]
fn a_scrape_does_not_go_through_the_keys_to_find_garbage() {
    let dir = with_topic(manual());
    // Its compactor is paused, so nothing else looks for any.
    let server = Server::start(&dir, &[]);
    server.connect().produce(0, batch(&["k"; 100]));
    let samples = [
        "lastword_queue_messages{topic=\"t\",queue=\"0\"} 100",
        "lastword_queue_garbage_bytes{topic=\"t\",queue=\"0\"} 0",
    ];
    assert_samples(&server, &samples);
}

#[test]
fn idle_connections_do_not_shut_a_scrape_out() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let _idle: Vec<_> = (0..20).map(|_| Client::connect(&server.metrics)).collect();
    assert_samples(&server, &["lastword_connections 0"]);
}

#[test]
fn a_groups_name_cannot_break_the_page() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (group_id, topics) = ("a\"b\\c\nd".into(), in_topic([Default::default()]));
    let commit = OffsetCommitRequest { group_id, generation_id: -1, topics, ..Default::default() };
    server.connect().call(commit);
    assert_samples(&server, &[r#"lastword_group_lost{group="a\"b\\c\nd"} 0"#]);
}

#[test]
fn the_page_is_in_prometheus_text_format_and_has_the_series_of_unused_apis() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let lines = [
        "Content-Type: text/plain; version=0.0.4; charset=utf-8",
        "# TYPE lastword_requests_total counter",
        "lastword_requests_total{api=\"DeleteGroups\"} 0",
        "# TYPE lastword_queue_bytes gauge",
    ];
    assert_samples(&server, &lines);
}

#[test]
fn a_scrape_whose_headers_do_not_end_is_refused_at_their_limit() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (mut stream, mut response) = (Client::connect(&server.metrics).stream, String::new());
    let unfinished = format!("{:x<1$}", "GET /metrics HTTP/1.1\r\nLong: ", 16 << 10);
    stream.write_all(unfinished.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 431"), "{response}");
    assert_samples(&server, &["lastword_connections 0"]);
}
