//! What a scrape says, and what it costs.

use super::client::*;
use super::groups::{GROUP, OUTSIDER, commit, join_alone, leave, offset};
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

/// The value of one series.
#[track_caller]
fn value(page: &str, series: &str) -> f64 {
    let found = page.lines().find_map(|line| line.strip_prefix(&format!("lastword_{series} ")));
    found.unwrap_or_else(|| panic!("no {series} in {page}")).parse().unwrap()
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
        "lastword_request_duration_seconds_count{api=\"Produce\"} 1",
        "lastword_request_duration_seconds_bucket{api=\"Fetch\",le=\"+Inf\"} 1",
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

#[test]
fn a_groups_lag_counts_the_messages_that_are_left_and_not_the_gaps() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch(&[&["first", "second"][..], &["busy"; 98]].concat()));
    client.produce(1, batch(&["a", "b"]));
    commit(client, OUTSIDER, &[offset(0, 1)]);
    let of_queue = |name: &str, queue: u32| {
        format!("group_{name}{{group=\"readers\",topic=\"t\",queue=\"{queue}\"}}")
    };
    assert_eq!(value(&server.scrape("/metrics"), &of_queue("lag_messages", 0)), 99.0);

    server.run("compact t").ok();
    let page = server.scrape("/metrics");
    assert_eq!([0, 1].map(|queue| value(&page, &of_queue("lag_messages", queue))), [2.0, 2.0]);
    assert_eq!(value(&page, &of_queue("offset", 0)), 1.0);
    assert!(!page.contains(&of_queue("offset", 1)));
    assert_eq!(value(&page, "group_lost_positions{group=\"readers\"}"), 0.0);

    commit(client, OUTSIDER, &[offset(0, i64::MAX)]);
    assert_eq!(value(&server.scrape("/metrics"), &of_queue("lag_messages", 0)), 0.0);
}

#[test]
fn members_are_counted_whichever_protocol_they_came_by() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let members = || value(&server.scrape("/metrics"), "group_members{group=\"readers\"}");
    let client = &mut server.connect();
    client.produce(0, batch(&["k"]));
    commit(client, OUTSIDER, &[offset(0, 0)]);
    let member = join_alone(client);
    assert_eq!(members(), 1.0);
    leave(client, GROUP, member);
    assert_eq!(members(), 0.0);
    let mut follower = server.spawn("consume t --group readers --follow");
    follower.row();
    assert_eq!(members(), 1.0);
}

#[test]
fn a_group_whose_lines_would_swell_the_page_is_left_out_and_counted() {
    let dir = with_topic(manual().queues(300));
    let server = Server::start(&dir, &[]);
    for group_id in ["a".repeat(30_000), GROUP.into()] {
        let topics = in_topic([Default::default()]);
        let commit =
            OffsetCommitRequest { group_id, generation_id: -1, topics, ..Default::default() };
        assert_eq!(only(server.connect().call(commit).topics).error_code, protocol::Code::NONE);
    }
    let page = server.scrape("/metrics");
    assert_eq!(value(&page, "groups_omitted"), 1.0);
    assert_eq!(page.matches("\nlastword_group_lag_messages{").count(), 300);
    assert!(page.len() < 1 << 20);
}

#[test]
fn compaction_is_counted_and_the_counts_outlast_their_topic() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    server.run("topic create events --set cleanup.policy=delete").ok();
    server.connect().produce(0, batch(&["k"; 100]));
    let before = server.scrape("/metrics");
    let in_state = |state| value(&before, &format!("compaction_queues{{state=\"{state}\"}}"));
    assert_eq!(["paused", "off", "failing"].map(in_state), [2.0, 1.0, 0.0]);

    server.run("compact t").ok();
    let bytes = |page: &str| value(page, "queue_bytes{topic=\"t\",queue=\"0\"}");
    let left = bytes(&server.scrape("/metrics"));
    server.run("topic delete t").ok();
    let after = server.scrape("/metrics");
    let total = |name| value(&after, &format!("compaction_{name}_total"));
    assert_eq!(total("removed_messages"), 99.0);
    assert_eq!((total("written_bytes"), total("freed_bytes")), (left, bytes(&before) - left));
    assert!(total("passes") >= 1.0 && total("seconds") > 0.0);
}

#[cfg(target_os = "linux")]
#[test]
fn the_process_its_memory_and_its_disk_are_described() {
    let dir = with_topic(manual());
    let limited = after_script("ulimit -n 1500");
    let server = Server::start_as(limited, &dir, &["--max-memory-bytes=32MiB"]);
    let mut clients: Vec<_> = (0..50).map(|_| server.connect()).collect();
    join_alone(clients.last_mut().unwrap());
    let page = server.scrape("/metrics");
    let get = |series: &str| value(&page, series);
    let of_pool = |name, pool| get(&format!("memory_pool_{name}{{pool=\"{pool}\"}}"));
    let limits = ["received", "decoded", "working", "members", "streams", "sessions"]
        .map(|pool| of_pool("limit_bytes", pool) / f64::from(1 << 20));
    assert_eq!(limits, [9.0, 4.0, 12.0, 2.0, 4.0, 1.0]);
    assert_eq!(get("memory_limit_bytes"), f64::from(32 << 20));
    assert!(of_pool("bytes", "members") > 0.0 && of_pool("bytes", "streams") == 0.0);
    assert!(get("memory_bytes") >= of_pool("bytes", "members"));

    let anonymous = get("process_anonymous_bytes");
    assert!(100e3 < anonymous && anonymous < get("process_resident_bytes"));
    assert!((50.0..150.0).contains(&get("process_open_files")));
    assert_eq!(get("process_max_open_files"), 1500.0);
    assert!(get("disk_writable_bytes") > 0.0 && get("disk_free_bytes") > 0.0);
    assert_eq!(get(concat!("build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"}")), 1.0);
    assert!((1e9..=jiff::Timestamp::now().as_second() as f64).contains(&get("start_time_seconds")));
}

#[test]
fn the_manual_names_every_metric() {
    let text = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/operating.md"));
    let text = text.unwrap();
    let dir = with_topic(manual());
    let page = Server::start(&dir, &[]).scrape("/metrics");
    let names =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE lastword_")?.split(' ').next());
    let (named, missing): (Vec<_>, Vec<_>) =
        names.partition(|name| text.contains(&format!("`{name}`")));
    assert!(named.len() > 50 && missing.is_empty(), "{missing:?}");
}
