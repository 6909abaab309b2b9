//! Input that is easy to misread. Each gives the right result, or a message that says why not.

use serde_json::{Value, json};

use super::harness::{Ended, assert_has};
use super::modes::{Mode, apply, test_in_every_mode};

/// How `produce` ended on a file, and each message that it stored as `[key, value]`.
fn produce(mode: Mode, text: &str, flags: &str) -> (Ended, Value) {
    let shell = mode.with_topic("");
    shell.write("in", text);
    let ended = shell.run(&format!("--no-compactor produce t in {flags}"));
    let rows = shell.run("consume t").rows();
    let pair = |row: &Value| json!([row.get("key_base64").unwrap_or(&row["key"]), row["value"]]);
    (ended, rows.iter().map(pair).collect())
}

/// The messages of a file that is read with this one note, or with none.
#[track_caller]
fn stored(mode: Mode, text: &str, flags: &str, note: Option<&str>) -> Value {
    let (ended, messages) = produce(mode, text, flags);
    ended.ok();
    assert_eq!(ended.stderr.matches("note:").count(), note.iter().len(), "{}", ended.stderr);
    assert_has(&ended.stderr, note.as_slice());
    messages
}

#[track_caller]
fn assert_refused(mode: Mode, text: &str, flags: &str, parts: &[&str]) {
    produce(mode, text, flags).0.fails(2, parts);
}

fn keys(messages: &Value) -> Vec<&str> {
    messages.as_array().unwrap().iter().map(|pair| pair[0].as_str().unwrap()).collect()
}

#[cfg(unix)]
#[apply(test_in_every_mode)]
fn a_last_line_that_an_interrupt_cut_short_is_dropped(mode: Mode) {
    let line = r#"{"key":"a","value":"1"}"#;
    let inputs = [
        "key,value\na,1\nb,12".to_owned(),
        "key,value\na,1\nb".to_owned(),
        "key,value\na,1\nb,\"12\n".to_owned(),
        format!("{line}\n{{\"key\":\"b\",\"val"),
        format!("[{line},\n"),
    ];
    for input in inputs {
        let shell = mode.with_topic("");
        let mut producer = shell.start("produce t --acks");
        producer.send(&input);
        producer.row();
        producer.send_signal("INT");
        // This closes the pipe, as the death of its writer would.
        producer.wait().ok();
        assert_eq!(shell.table(), [("a".into(), "1".into())].into(), "{input:?}");
    }
}

#[apply(test_in_every_mode)]
fn a_piped_row_with_no_line_end_is_not_stored_though_a_files_is(mode: Mode) {
    let inputs = [
        ("key,value\nacct1,5\nacct2,20", ""),
        ("key,value\nacct1,5\nacct2,", "--empty-deletes"),
        ("key\tvalue\nacct1\t5\nacct2\t\"20\"", ""),
        ("\nacct1\t5\nacct2\t20", "--format kafka"),
    ];
    for (text, flags) in inputs {
        let shell = mode.with_topic("");
        shell.run("put t acct2 1000000").ok();
        let ended = shell.pipe(text, &format!("produce t {flags}"));
        ended.fails(2, &["line 3", "no line end", "newline", "stored 1 message"]);
        assert_eq!(shell.run("get t acct2").ok(), "1000000\n");

        shell.write("in", text);
        let mut command = shell.command(&format!("produce t {flags}"));
        command.stdin(std::fs::File::open(shell.path("in")).unwrap());
        assert_has(&super::harness::Running::from(command).wait().stderr, &["stored 2 messages"]);
    }
}

#[apply(test_in_every_mode)]
fn an_expiry_in_seconds_does_not_delete_the_key(mode: Mode) {
    let line = r#"{"key":"a","value":"1","expires":1900000000}"#;
    for text in [line, &format!("{EXPORTED}\n0,0,5,a,1,,,1900000000,false,,\n")] {
        assert_refused(mode, text, "", &["expires", "not seconds", "stored 0"]);
    }
}

#[apply(test_in_every_mode)]
fn an_array_with_a_trailing_comma_is_not_json(mode: Mode) {
    assert_refused(mode, r#"[{"key":"a","value":1},]"#, "", &["line 1", "trailing comma"]);
}

#[cfg(unix)]
#[apply(test_in_every_mode)]
fn a_file_on_standard_input_that_is_left_unfinished_is_a_failure(mode: Mode) {
    let shell = mode.with_topic("");
    // Its acks are more than a pipe holds, so it cannot finish before they are read.
    shell.write("in", format!("key,value\n{}", "k,v\n".repeat(100_000)));
    let mut command = shell.command("produce t --acks --batch 100");
    command.stdin(std::fs::File::open(shell.path("in")).unwrap());
    let mut producer = super::harness::Running::from(command);
    producer.row();
    producer.signal("INT").fails(5, &["interrupted"]);
}

#[apply(test_in_every_mode)]
fn a_row_that_holds_the_key_fields_name_does_not_replace_the_header(mode: Mode) {
    let files = [
        ("id\tlangs\n1\ten,fr\n2\ten,id,fr\n3\tde,es,it\n", "--format tsv"),
        ("id\tlangs\n1\ten,id,fr\n2\tde,es,it\n3\ten\n", ""),
        ("id,tags\n1,a\n2,x|id|y\n3,z", ""),
        ("id,tags\n1,a\n2,z\n3,x|id|y", ""),
        ("id;note\n1;ok\n2;sort by name, id, date\n3;z", ""),
        ("id,note\n1,\"see\nid,name,price\n7,a,2\n\"\n2,b\n3,c\n", ""),
        ("id,a,b\n1,x|id|y|z\n2,p|q|r|s\n3,c\n", "--short-rows"),
    ];
    for (text, flags) in files {
        let messages = stored(mode, text, &format!("--key-field id {flags}"), None);
        assert_eq!(keys(&messages), ["1", "2", "3"], "{text:?}");
    }
    let broken = "id,name\n1,a\n2,id,b\n3,c\n";
    assert_refused(mode, broken, "--key-field id", &["line 3", "in quotes", "stored 1 message"]);
}

#[apply(test_in_every_mode)]
fn a_title_that_holds_the_key_fields_name_is_skipped(mode: Mode) {
    let files = [
        "id\n\nid,name\n1,a\n",
        "id\nMade today\nid,name\n1,a\n",
        "id\n\nid;name\n1;a\n",
        "id\n\n\"id\";\"name\"\n1;a\n",
        "Sorted by,id,\n,,\nid,name,price\n1,a,2\n",
        "Stock\nSorted by,id\nid;name;price\n\n1;a;2,50\n",
    ];
    for text in files {
        let messages = stored(mode, text, "--key-field id", Some("the header is on line 3"));
        assert_eq!(keys(&messages), ["1"], "{text:?}");
    }
}

#[apply(test_in_every_mode)]
fn two_likely_headers_are_left_to_the_user(mode: Mode) {
    let files = [
        "id,name\n1,a\nid,name,price\n2,b,3\n",
        "id\n1\nx|id|y\na|b|c\n",
        "Sorted by,id\n\nid;name;price, net\n1;a;2\n",
        "id,name\n\n1,id,b\n",
    ];
    for text in files {
        assert_refused(mode, text, "--key-field id", &["line 3", "--header-line", "stored 0"]);
    }
    assert_eq!(keys(&stored(mode, files[2], "--key-field id --header-line 3", None)), ["1"]);
}

const EXPORTED: &str =
    "queue,offset,timestamp,key,value,tag,headers,expires,tombstone,key_base64,value_base64";

#[apply(test_in_every_mode)]
fn only_an_export_loses_the_mark_before_a_formula(mode: Mode) {
    let export = format!("{EXPORTED}\n0,0,5,'@a,'tis,,,,false,,\n");
    assert_eq!(stored(mode, &export, "", None), json!([["@a", "'tis"]]));
    assert_eq!(stored(mode, "key,value\n'@a,1\n", "", None), json!([["'@a", "1"]]));
}

#[apply(test_in_every_mode)]
fn an_edit_beside_a_base64_cell_is_not_ignored(mode: Mode) {
    let export = format!("{EXPORTED}\n0,0,5,a,typed,,,,false,,/w==\n");
    assert_refused(mode, &export, "", &["line 2", "value_base64", "typed"]);
}

#[apply(test_in_every_mode)]
fn a_tombstone_cell_is_true_false_or_empty(mode: Mode) {
    let file = |cell| format!("{EXPORTED}\n0,0,5,a,,,,,{cell},,\n");
    assert_eq!(stored(mode, &file("TRUE"), "", None), json!([["a", null]]));
    for cell in ["False", ""] {
        assert_eq!(stored(mode, &file(cell), "", None), json!([["a", ""]]));
    }
    for cell in ["1", "0", "WAHR"] {
        assert_refused(mode, &file(cell), "", &["line 2", "tombstone", cell, "stored 0"]);
    }
}

#[apply(test_in_every_mode)]
fn an_exports_columns_go_by_their_names(mode: Mode) {
    let expected = json!([["a", null], ["/w==", "1"]]);
    let added = format!("mine,{EXPORTED}\nx,0,0,5,a,,,,,true,,\ny,0,1,5,,1,,,,false,/w==,\n");
    assert_eq!(stored(mode, &added, "", Some("\"mine\"")), expected);
    let fewer = "Tombstone,key_base64,value,key\ntrue,,,a\nfalse,/w==,1,\n";
    assert_eq!(stored(mode, fewer, "", None), expected);
}

#[apply(test_in_every_mode)]
fn a_row_that_needs_a_column_removed_from_an_export_is_named(mode: Mode) {
    let no_tombstone = "key,value,key_base64,value_base64\na,1,,\na,,,\n";
    assert_refused(mode, no_tombstone, "", &["line 3", "tombstone", "--empty-deletes"]);
    assert_eq!(
        stored(mode, no_tombstone, "--empty-deletes", None),
        json!([["a", "1"], ["a", null]])
    );
    assert_refused(mode, "key,value,tombstone\n,1,false\n", "", &["line 2", "key_base64"]);
    stored(mode, "key,value,tombstone\na,,false\n", "", Some("value_base64"));
}

#[apply(test_in_every_mode)]
fn a_repeated_header_is_no_message(mode: Mode) {
    let expected = json!([["a", "1"], ["b", "2"]]);
    for again in ["key,value", "Key, Value", "\u{feff}key,value", "\u{feff}\"key\",\"value\""] {
        let joined = format!("key,value\na,1\n{again}\nb,2\n{again}\n");
        assert_eq!(stored(mode, &joined, "", Some("line 3 only names the columns")), expected);
    }
    assert_eq!(
        stored(mode, "key,value\na,1\nb,2\n", "--columns key,value", Some("line 1")),
        expected
    );
    let renamed = "--header-line 1 --columns key,value";
    assert_eq!(stored(mode, "k,v\na,1\nk,v\nb,2\n", renamed, Some("line 3")), expected);
    let keyed = stored(mode, "id,x\na,1\nid,x\nb,2\n", "--key-field id", Some("line 3"));
    assert_eq!(keys(&keyed), ["a", "b"]);

    assert_refused(mode, "key,value\na,1\nvalue,key\n2,b\n", "", &["line 3", "another order"]);
    assert_eq!(keys(&stored(mode, "key,value\nkey,key\nvalue,\n", "", None)), ["key", "value"]);
    assert_eq!(keys(&stored(mode, "id\nen\nid\n", "--key-field id", Some("line 3"))), ["en", "id"]);
}

#[apply(test_in_every_mode)]
fn a_flag_that_would_be_ignored_is_refused(mode: Mode) {
    let line = r#"{"key":"a","value":""}"#;
    for text in [line.to_owned(), format!("[{line}]"), format!("{EXPORTED}\n0,0,5,a,,,,,,,\n")] {
        assert_refused(mode, &text, "--empty-deletes", &["--empty-deletes", "stored 0"]);
    }
    assert_refused(mode, line, "--format jsonl --header-line 2", &["--header-line", "JSON"]);
}

#[apply(test_in_every_mode)]
fn a_key_field_does_not_swallow_deletes(mode: Mode) {
    let kcat = r#"{"topic":"x","partition":0,"offset":5,"key":"k","payload":null}"#;
    assert_refused(mode, kcat, "--format kcat --key-field key", &["--format kcat", "--key-field"]);
    assert_refused(mode, kcat, "--key-field key", &["kcat", "--format json"]);
    assert_eq!(stored(mode, kcat, "--format json --key-field key", None), json!([["k", kcat]]));

    let line = r#"{"queue":0,"offset":0,"key":"a","value":null}"#;
    for export in [line, &format!("{EXPORTED}\n0,0,5,a,,,,,true,,\n")] {
        assert_eq!(stored(mode, export, "--key-field key", None), json!([["a", null]]));
    }
}

#[apply(test_in_every_mode)]
fn an_empty_key_field_is_noted_in_every_format(mode: Mode) {
    for text in ["id,x\n,1\n,2\n", "\n{\"id\":\"\"}\n{\"id\":\"\"}\n", "[\n{\"id\":\"\"}]"] {
        stored(mode, text, "--key-field id", Some("line 2 has an empty key"));
    }
}
