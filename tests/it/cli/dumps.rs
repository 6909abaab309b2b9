//! What Kafka's common tools print loads with its deletes and headers, or the error names the flag.

use serde_json::{Value, json};

use super::harness::{Ended, assert_has, lines};
use super::modes::{Mode, apply, test_in_every_mode};

/// How `produce` ended, and the messages that it stored.
fn produce(mode: Mode, dump: impl AsRef<[u8]>, flags: &str) -> (Ended, Vec<Value>) {
    let shell = mode.with_topic("--set cleanup.policy=delete");
    let ended = shell.pipe(dump, &format!("produce t {flags}"));
    (ended, shell.run("consume t").rows())
}

/// These fields of each message that is stored.
#[track_caller]
fn load(mode: Mode, dump: impl AsRef<[u8]>, flags: &str, fields: &str) -> Value {
    let (ended, rows) = produce(mode, dump, flags);
    ended.ok();
    let pick = |row: &Value| fields.split(' ').map(|name| row[name].clone()).collect::<Value>();
    rows.iter().map(pick).collect()
}

#[track_caller]
fn assert_refused(mode: Mode, dump: impl AsRef<[u8]>, flags: &str, kept: usize, parts: &[&str]) {
    let (ended, rows) = produce(mode, dump, flags);
    ended.fails(2, parts);
    assert_eq!(rows.len(), kept);
}

#[apply(test_in_every_mode)]
fn the_console_consumers_null_is_a_delete(mode: Mode) {
    let dump = "a\t1\n\"b\"\t\"x\"\r\na\tnull\n  \nnull\t\nProcessed a total of 4 messages\n";
    let expected = json!([["a", "1"], ["\"b\"", "\"x\""], ["a", null], [null, ""]]);
    assert_eq!(load(mode, dump, "--format kafka", "key value"), expected);
    assert_refused(mode, dump, "", 0, &["--format kafka"]);
    assert_refused(mode, "a\tnull \n", "--format kafka", 0, &["spaces", "--no-null"]);

    let own_literal = "a => null\na => <none>\n";
    let shell = mode.with_topic("");
    shell.write("in", own_literal);
    let mut command = shell.command("--no-compactor produce t in --format kafka --null <none>");
    assert!(command.args(["--delimiter", " => "]).output().unwrap().status.success());
    let rows = shell.run("consume t").rows();
    assert_eq!([&rows[0]["value"], &rows[1]["value"]], [&json!("null"), &Value::Null]);
}

#[apply(test_in_every_mode)]
fn a_null_in_rows_with_no_header_is_not_stored_as_text_unasked(mode: Mode) {
    for (word, delimiter) in [("null", "\t"), ("NULL", ",")] {
        let dump = format!("a{delimiter}1\na{delimiter}{word}\n");
        let (columns, flag) = ("--columns key,value", format!("--null {word}"));
        assert_refused(mode, &dump, columns, 1, &["line 2", &flag, "--no-null"]);
        assert_eq!(
            load(mode, &dump, &format!("{columns} {flag}"), "value"),
            json!([["1"], [null]])
        );
        assert_eq!(
            load(mode, &dump, &format!("{columns} --no-null"), "value"),
            json!([["1"], [word]])
        );
    }
    let table = "key,value\na,null\nb,\"null\"\n";
    assert_eq!(load(mode, table, "", "value"), json!([["null"], ["null"]]));
    assert_has(&produce(mode, table, "").0.stderr, &["line 2", "--null"]);
    assert_eq!(load(mode, table, "--null null", "value"), json!([[null], ["null"]]));
}

#[apply(test_in_every_mode)]
fn the_console_consumers_timestamps_and_headers_are_kept(mode: Mode) {
    let types = r#"{"a":"java.lang.String","b":"java.lang.Long"}"#;
    let dump = [
        "CreateTime:1700000000001\tPartition:0\tOffset:7\tEpoch:NOT_PRESENT\tNO_HEADERS\ta\t1\n",
        &format!(
            "LogAppendTime:1700000000002\tPartition:1\tOffset:0\tEpoch:3\t\
             url:http://x,list:1,2,gone:null,types:{types}\ta\tnull\n"
        ),
    ];
    let headers = json!([["url", "http://x"], ["list", "1,2"], ["gone", null], ["types", types]]);
    let first = json!([1_700_000_000_001u64, null, "a", "1"]);
    let second = json!([1_700_000_000_002u64, headers, "a", null]);
    let fields = "timestamp headers key value";
    assert_eq!(load(mode, dump.concat(), "--format kafka", fields), json!([first, second]));

    // Without NO_HEADERS to go by, the third field may be the rest of a value.
    assert_refused(mode, dump[1], "--format kafka", 0, &["--columns headers,key,value"]);
    let flags = "--format kafka --columns headers,key,value";
    assert_eq!(load(mode, dump[1], flags, fields), json!([second]));
    let tabbed = load(mode, "user:1\ta\tb\n", "--format kafka --columns key,value", "key value");
    assert_eq!(tabbed, json!([["user:1", "a\tb"]]));
    let untimed =
        load(mode, "NO_TIMESTAMP\ta\t1\nCreateTime:-1\ta\t2\n", "--format kafka", "timestamp");
    assert!(untimed.as_array().unwrap().iter().all(|row| row[0].as_i64().unwrap() > 0));
}

#[apply(test_in_every_mode)]
fn a_line_of_a_dump_that_lacks_its_key_is_refused(mode: Mode) {
    for dump in ["v\n", "CreateTime:5\tv\n", "NO_HEADERS\tv\n"] {
        assert_refused(mode, dump, "--format kafka", 0, &["no key", "--columns value"]);
    }
    let keyless =
        load(mode, "CreateTime:5\tv\n", "--format kafka --columns value", "timestamp key value");
    assert_eq!(keyless, json!([[5, null, "v"]]));
    assert_refused(mode, "a\tone\ntwo\n", "--format kafka", 1, &["line 2", "cut short", "kcat -J"]);
    assert_refused(mode, "a\t{\n\t\"n\": 1\n}\n", "--format kafka", 0, &["line 1", "kcat -J"]);
    assert_refused(mode, "a\t1\n", "--format kafka --key-field id", 0, &["--key-field"]);
    assert_refused(mode, "a\t1\n", "--format kafka --no-quotes", 0, &["--no-quotes"]);
}

#[apply(test_in_every_mode)]
fn kcats_lines_need_a_flag_for_what_may_be_a_delete(mode: Mode) {
    let kcat = "--format kcat --delimiter :";
    for (word, flag) in [("", "--empty-deletes"), ("NULL", "--null NULL")] {
        let dump = format!("a:1\n{word}:2\na:{word}\n");
        assert_refused(mode, &dump, "", 0, &["--format kcat", "--delimiter"]);
        assert_refused(mode, &dump, kcat, 2, &["line 3", flag, "--no-null"]);
        let loaded = load(mode, &dump, &format!("{kcat} {flag}"), "key value");
        assert_eq!(loaded, json!([["a", "1"], [null, "2"], ["a", null]]));
        assert_eq!(load(mode, &dump, &format!("{kcat} --no-null"), "value")[2], json!([word]));
    }
    let binary = load(mode, b"a:\xff\xfe\n", kcat, "value_base64");
    assert_eq!(binary, json!([["//4="]]));
}

#[apply(test_in_every_mode)]
fn a_delimiter_inside_json_is_no_delimiter_and_elsewhere_is_a_doubt(mode: Mode) {
    let (kcat, dump) = ("--format kcat --delimiter :", "{\"id\":1}:{\"n\":\"a:b\"}\n");
    assert_eq!(load(mode, dump, kcat, "key value"), json!([["{\"id\":1}", "{\"n\":\"a:b\"}"]]));
    assert_refused(mode, dump, "", 0, &["--format kcat"]);
    assert_refused(mode, "{\"id\":1}\t{\"id\":1}\n", "--key-field id", 0, &["--format kafka"]);
    assert_refused(mode, "user:1:{}\n", kcat, 0, &["--columns key,value", "another delimiter"]);
}

fn rpk(fields: Value) -> Value {
    let mut object = json!({"topic": "x", "timestamp": 5, "partition": 0, "offset": 9});
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

#[apply(test_in_every_mode)]
fn rpks_objects_keep_their_headers_and_a_missing_value_deletes_when_the_format_is_named(
    mode: Mode,
) {
    let objects = [
        rpk(json!({"key": "a", "value": "1", "headers": [{"key": "h", "value": "x"}]})),
        rpk(json!({"value": ""})),
        rpk(json!({"key": "a"})),
    ];
    let expected = json!([[5, "a", "1", [["h", "x"]]], [5, null, "", null], [5, "a", null, null]]);
    let pretty = objects.each_ref().map(|object| format!("{object:#}\n")).concat();
    for dump in [pretty, lines(&objects)] {
        assert_eq!(load(mode, &dump, "--format rpk", "timestamp key value headers"), expected);
        assert_refused(mode, &dump, "", 2, &["--format rpk"]);
        assert_refused(mode, &dump, "--key-field key", 0, &["rpk", "--format json"]);
    }
}

#[apply(test_in_every_mode)]
fn what_rpk_has_lost_is_not_stored(mode: Mode) {
    let sizes = rpk(json!({"key": "a", "value_size": 3})).to_string();
    assert_refused(mode, sizes, "--format rpk", 0, &["--meta-only"]);
    let text = rpk(json!({"key": "a", "value": "\u{fffd} \\ufffd"})).to_string();
    assert_eq!(load(mode, &text, "", "value"), json!([["\u{fffd} \\ufffd"]]));
    assert_refused(mode, text.replace('\u{fffd}', "\\ufffd"), "", 0, &["not UTF-8", "kcat -J"]);
}

fn change(op: &str, before: Option<u32>, after: Option<u32>) -> Value {
    let row = |id: Option<u32>| id.map(|id| json!({"id": id, "name": op}));
    json!({"before": row(before), "after": row(after), "source": {"table": "people"}, "op": op})
}

#[apply(test_in_every_mode)]
fn debeziums_events_load_with_their_deletes_with_and_without_schemas(mode: Mode) {
    let bare =
        [change("r", None, Some(1)), change("u", Some(1), Some(1)), change("d", Some(1), None)];
    let wrapped = bare.each_ref().map(|it| json!({"schema": {"type": "struct"}, "payload": it}));
    let forms = [
        (&bare, Value::Null, "after.id"),
        (&wrapped, Value::Null, "after.id"),
        (&wrapped, json!({"schema": null, "payload": null}), "after.id"),
        (&wrapped, json!({"schema": null, "payload": null}), "payload.after.id"),
    ];
    for (events, tombstone, path) in forms {
        let expected =
            json!([["1", events[0].to_string()], ["1", events[1].to_string()], ["1", null]]);
        let all = [&events[..], &[tombstone]].concat();
        let (dump, flags) = (lines(&all), format!("--key-field {path}"));
        assert_eq!(load(mode, &dump, &flags, "key value"), expected);
        assert_eq!(load(mode, json!(all).to_string(), &flags, "key value"), expected);
        assert_refused(mode, &dump, "", 0, &["--key-field after.id"]);
        assert_refused(mode, &dump, "--key-field id", 0, &["\"after\"", "after.id"]);
    }
}

#[apply(test_in_every_mode)]
fn a_change_event_whose_delete_has_no_key_is_refused(mode: Mode) {
    let created = change("c", None, Some(1));
    let cases = [
        (Value::Null, "--format kafka"),
        (change("d", None, None), "--format kafka"),
        (change("t", None, None), "truncates"),
    ];
    for (event, cause) in cases {
        assert_refused(mode, format!("{created}\n{event}\n"), "--key-field after.id", 1, &[cause]);
    }
}

#[apply(test_in_every_mode)]
fn a_key_field_with_a_dot_is_first_a_name_and_then_a_path(mode: Mode) {
    let objects = "{\"a\":{\"b\":1},\"a.b\":2}\n{\"A\":{\"b\":\"x\"}}\n";
    assert_eq!(load(mode, objects, "--key-field a.b", "key"), json!([["2"], ["x"]]));
    assert_refused(mode, "{\"a\":7}\n", "--key-field a.b", 0, &["\"a\" must be an object"]);
}
