//! Files in and out. The forms of input are each tested beside their reader.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use super::harness::{assert_has, lines};
use super::modes::{Mode, apply, test_in_every_mode};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut file = GzEncoder::new(Vec::new(), Compression::fast());
    file.write_all(bytes).unwrap();
    file.finish().unwrap()
}

#[apply(test_in_every_mode)]
fn a_spreadsheets_export_is_read_as_it_was_saved(mode: Mode) {
    let text = "\u{feff}sep=;\r\nStock;;\r\n\r\n SKU ;Name;Price\r\n007;\"Tür\n门\";1,50\r\n;;";
    let file = gzip(&text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let shell = mode.with_topic("");
    shell.write("STOCK.CSV.GZ", file);

    shell.run("produce t STOCK.CSV.GZ").fails(2, &["--key-field", "0 messages"]);
    let ended = shell.run("produce t STOCK.CSV.GZ --key-field sku --acks");
    assert_eq!(ended.rows()[0]["line"], 5);
    assert_has(&ended.stderr, &["header is on line 4"]);
    let row = r#"{"SKU":"007","Name":"Tür\n门","Price":"1,50"}"#;
    assert_eq!(shell.table(), [("007".into(), row.into())].into());
}

#[apply(test_in_every_mode)]
fn every_format_is_found_by_content_or_named_by_flag(mode: Mode) {
    let inputs = [
        ("jsonl", r#"{"key":"k","value":"v"}"#),
        ("json", r#"[{"key":"k","value":"v"}]"#),
        ("csv", "key,value\nk,v\n"),
        ("tsv", "key\tvalue\nk\tv\n"),
        ("kcat", r#"{"topic":"x","partition":2,"offset":5,"ts":9,"key":"k","payload":"v"}"#),
    ];
    let shell = mode.with_topic("");
    for (format, input) in inputs {
        shell.pipe(input, "--no-compactor produce t -").ok();
        shell.pipe(input, &format!("--no-compactor produce t --format {format}")).ok();
        shell.pipe(gzip(input.as_bytes()), "--no-compactor produce t").ok();
    }
    let rows = shell.run("consume t").rows();
    assert_eq!(rows.iter().filter(|row| row["key"] == "k" && row["value"] == "v").count(), 15);
}

#[apply(test_in_every_mode)]
fn a_name_in_any_case_settles_what_the_content_leaves_open(mode: Mode) {
    let (shell, text) = (mode.with_topic(""), "[Stock]\nkey\tvalue\nk\t1,50\n");
    shell.write("rows", text);
    shell.write("ROWS.TSV.GZ", gzip(text.as_bytes()));
    shell.run("produce t rows").fails(2, &["line 1", "JSON", "--format csv"]);
    shell.run("produce t rows --format csv").ok();
    shell.run("produce t ROWS.TSV.GZ").ok();
    assert_eq!(shell.table(), [("k".into(), "1,50".into())].into());
}

#[apply(test_in_every_mode)]
fn json_is_nested_128_levels_deep_and_no_more(mode: Mode) {
    let shell = mode.with_topic("");
    let line = |levels: usize| {
        format!(r#"{{"key":"k","value":{}{}}}"#, "[".repeat(levels - 1), "]".repeat(levels - 1))
    };
    for (before, after) in [("", ""), ("[", "]")] {
        shell.pipe(format!("{before}{}{after}", line(128)), "produce t").ok();
        let deeper = shell.pipe(format!("{before}{}{after}", line(129)), "produce t");
        deeper.fails(2, &["line 1", "nested more than 128"]);
    }
}

#[apply(test_in_every_mode)]
fn a_message_of_the_greatest_size_fits_a_line_however_it_is_spelt_and_a_longer_line_is_refused(
    mode: Mode,
) {
    let shell = mode.with_topic("");
    let line = |bytes| format!(r#"{{"key":"","value":"{}"}}"#, r"\u0000".repeat(bytes));
    shell.pipe(line(1 << 20), "produce t").ok();
    shell.pipe(line(2 << 20), "produce t").fails(2, &["line 1", "too long", "max.message.bytes"]);
    assert_eq!(shell.total("end"), 1);
}

#[apply(test_in_every_mode)]
fn a_formula_stays_text_unless_raw_is_given(mode: Mode) {
    let shell = mode.with_topic("");
    shell.pipe(r#"{"key":"@k","value":"=SUM(1,2)","timestamp":-5}"#, "produce t").ok();
    let header =
        "queue,offset,timestamp,key,value,tag,headers,expires,tombstone,key_base64,value_base64";
    let row = "0,0,-5,'@k,\"'=SUM(1,2)\",,,,false,,";
    assert_eq!(shell.run("table t --format csv").ok(), format!("{header}\n{row}\n"));
    shell.run("consume t --format tsv").prints(&["\t'@k\t'=SUM(1,2)\t"]);
    shell.run("consume t --format tsv --raw").prints(&["\t@k\t=SUM(1,2)\t"]);
}

#[apply(test_in_every_mode)]
fn csv_and_tsv_read_back_with_their_tombstones_formulas_and_bytes(mode: Mode) {
    let messages = [
        json!({"key": "=a", "value": "x,\"y\"\n\t", "tag": "t", "headers": [["h", null]]}),
        json!({"key": "@bob", "value": "+49 30 123", "tag": "\t", "expires": 9_000_000_000_000u64}),
        json!({"key": "'@bob", "value": "''=1", "tag": "'-x"}),
        json!({"key": "'quoted'", "value": "'-5"}),
        json!({"key_base64": "/w==", "value_base64": "+A=="}),
        json!({"key": "", "value": ""}),
        json!({"key": null, "value": "null"}),
        json!({"key": "gone", "value": null}),
    ];
    let shell = mode.with_topic("--set cleanup.policy=delete");
    shell.pipe(lines(&messages), "produce t").ok();
    for (copy, format) in ["csv", "tsv", "csv --raw", "tsv --raw"].iter().enumerate() {
        shell.run(&format!("topic create {copy} --set cleanup.policy=delete")).ok();
        let exported = shell.run(&format!("consume t --format {format}")).ok();
        shell.pipe(exported, &format!("produce {copy}")).ok();
        assert_eq!(shell.run(&format!("consume {copy}")).ok(), shell.run("consume t").ok());
    }
}

#[apply(test_in_every_mode)]
fn what_is_stored_but_may_be_a_mistake_is_noted_once(mode: Mode) {
    let shell = mode.with_topic("");
    let seconds = "{\"key\":\"a\",\"value\":1,\"timestamp\":1700000000}\n".repeat(2);
    let cases = [
        (seconds.as_str(), "not seconds"),
        ("key,value\n,1\n,2\n", "line 2 has an empty key"),
        ("key,value,colour\na,1,red\n", "--key-field"),
    ];
    for (input, note) in cases {
        let ended = shell.pipe(input, "produce t");
        ended.ok();
        assert_eq!(ended.stderr.matches(note).count(), 1, "{}", ended.stderr);
    }
}
