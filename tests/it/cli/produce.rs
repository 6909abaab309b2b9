//! `produce` with JSON Lines.

use serde_json::json;

use super::harness::{assert_has, history, lines};
use super::modes::{Mode, apply, test_in_every_mode};

#[apply(test_in_every_mode)]
fn one_stores_output_is_anothers_input_with_nothing_lost(mode: Mode) {
    let printed = concat!(
        r#"{"queue":0,"offset":0,"timestamp":1700000000000,"key":"AAPL","value":"191.4","tag":"nasdaq","headers":[["source","feed"]]}"#,
        "\n",
        r#"{"queue":0,"offset":1,"timestamp":-1,"key_base64":"/w==","value_base64":"/gA=","tag":"","headers":[["a",null],["a",""],[{"base64":"/w=="},{"base64":"/g=="}]],"expires":9000000000000}"#,
        "\n",
        r#"{"queue":0,"offset":2,"timestamp":0,"key":"\u001b[2J\u009b键","value":null}"#,
        "\n",
        r#"{"queue":0,"offset":3,"timestamp":5,"key":"","value":""}"#,
        "\n",
    );
    let shell = mode.with_topic("");
    shell.pipe(printed.replace("\"queue\":0", "\"queue\":9"), "produce t").ok();
    assert_eq!(shell.run("consume t").ok(), printed);
}

#[apply(test_in_every_mode)]
fn a_keyless_message_needs_a_topic_that_is_not_compacted(mode: Mode) {
    let shell = mode.with_topic("");
    shell.pipe(r#"{"value":"v"}"#, "produce t").fails(2, &["line 1", "needs a key"]);
    shell.run("topic alter t --set cleanup.policy=delete").ok();
    shell.pipe(r#"{"value":"v"}"#, "produce t").ok();
    assert_eq!(shell.run("consume t").rows()[0].get("key"), Some(&json!(null)));
}

#[apply(test_in_every_mode)]
fn a_bad_line_keeps_all_before_it_and_nothing_after(mode: Mode) {
    let long_key = json!({"key": "k".repeat(65_537), "value": ""}).to_string();
    let long_value = json!({"key": "k", "value": "v".repeat(1 << 20)}).to_string();
    let long_tag = json!({"key": "k", "value": "", "tag": "t".repeat(256)}).to_string();
    let headers = json!({"key": "k", "value": "", "headers": vec![["a", "b"]; 1025]}).to_string();
    let cases = [
        (r#"{"key":"k"}"#, "no \"value\""),
        ("oops", "JSON"),
        (r#"{"value":"v"}"#, "needs a key"),
        (&long_key, "65536"),
        (&long_value, "1048576"),
        (&long_tag, "255"),
        (&headers, "1024"),
    ];
    for (bad, cause) in cases {
        let shell = mode.with_topic("--queues 3");
        let good = lines(&history(37, 20));
        shell.write("in.jsonl", format!("{good}\n{bad}\n{good}"));
        let ended = shell.run("--no-compactor produce t in.jsonl --acks");
        ended.fails(2, &["in.jsonl", "line 39", cause, "37 messages"]);
        assert_eq!(ended.printed().len(), 37);
        assert_eq!(shell.total("messages"), 37);
    }
}

#[apply(test_in_every_mode)]
fn standard_input_is_acknowledged_as_it_arrives(mode: Mode) {
    let shell = mode.with_topic("");
    let mut producer = shell.start("produce t --acks");
    producer.send("{\"key\":\"a\",\"value\":\"1\"}\n\n{\"key\":\"b\",");
    assert_eq!(producer.row(), json!({"line": 1, "queue": 0, "offset": 0}));
    assert_eq!(shell.run("get t a").ok(), "1\n");
    producer.send("\"value\":\"2\"}\n");
    assert_eq!(producer.row(), json!({"line": 3, "queue": 0, "offset": 1}));
    assert_has(&producer.wait().stderr, &["2 messages"]);
}

#[apply(test_in_every_mode)]
fn a_batch_holds_at_most_the_messages_asked_for(mode: Mode) {
    let shell = mode.with_topic("");
    shell.write("in", lines(&history(25, 1000)));
    assert_eq!(shell.run("--no-compactor produce t in --batch 10").ok(), "");
    let batches = shell.run(&format!("inspect --json {}", shell.segments()[0].display())).rows();
    let sizes: Vec<_> = batches.iter().map(|batch| batch["messages"].clone()).collect();
    assert_eq!(sizes, [10, 10, 5]);
    shell.run("produce t in --batch 0").fails(2, &["--batch"]);
}

#[apply(test_in_every_mode)]
fn input_that_cannot_be_opened_is_bad_usage(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("produce t missing.csv").fails(2, &["missing.csv"]);
    shell.run("produce t store").fails(2, &["directory"]);
    shell.run("produce t").ok();
}

#[apply(test_in_every_mode)]
fn everything_is_stored_though_nobody_reads_the_acks(mode: Mode) {
    let shell = mode.with_topic("");
    let mut producer = shell.start("--no-compactor produce t --acks --batch 10");
    producer.close_output();
    producer.send(&lines(&history(50, 50)));
    producer.wait().ok();
    assert_eq!(shell.total("messages"), 50);
}
