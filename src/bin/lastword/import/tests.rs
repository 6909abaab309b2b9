use std::cell::Cell;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use std::rc::Rc;

use clap::Parser;

use super::{ImportOptions, InputKind, ParsedMessage, Sink};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: ImportOptions,
}

/// Each message as `line:key=value`, with what else it has.
#[derive(Default)]
struct Seen(Vec<String>);

impl Sink for Seen {
    fn push(&mut self, line: u64, message: ParsedMessage<'_>) {
        let show = |bytes: Option<&[u8]>| match bytes.map(|bytes| (bytes, str::from_utf8(bytes))) {
            None => "<none>".to_owned(),
            Some((_, Ok(text))) => text.to_owned(),
            Some((bytes, Err(_))) => format!("{bytes:02x?}"),
        };
        let (key, value) = (show(message.key.as_deref()), show(message.value.as_deref()));
        let mut text = format!("{line}:{key}={value}");
        text.extend(message.tag.map(|tag| format!(" #{tag}")));
        text.extend(message.timestamp.map(|millis| format!(" @{millis}")));
        text.extend(message.expires.map(|millis| format!(" until {millis}")));
        for (name, value) in &message.headers {
            text += &format!(" {}:{}", show(Some(name)), show(value.as_deref()));
        }
        self.0.push(text);
    }

    fn note(&mut self, _: &str) {}

    fn warn(&mut self, _: u64, _: &'static str) {}
}

/// What is read from a file, where `command` is its name and then the flags. A bad line is last.
fn read_from(command: &str, bytes: impl Read + 'static) -> Vec<String> {
    read_as(InputKind::File, command, bytes)
}

fn read_as(kind: InputKind, command: &str, bytes: impl Read + 'static) -> Vec<String> {
    let name = command.split(' ').next().map(Path::new);
    let options = Flags::parse_from(command.split(' ')).options;
    let mut seen = Seen::default();
    if let Err(bad) = super::read(bytes, kind, name, &options, 1 << 20, &mut seen) {
        seen.0.push(format!("line {}: {}", bad.line, bad.cause));
    }
    seen.0
}

fn read(command: &str, bytes: impl AsRef<[u8]>) -> Vec<String> {
    read_from(command, Cursor::new(bytes.as_ref().to_vec()))
}

#[track_caller]
fn assert_refused(command: &str, bytes: impl AsRef<[u8]>, kept: usize, line: u64, cause: &str) {
    let seen = read(command, bytes);
    assert_eq!(seen.len(), kept + 1, "{seen:?}");
    assert!(seen[kept].starts_with(&format!("line {line}: ")), "{seen:?}");
    assert!(seen[kept].contains(cause), "{seen:?}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

/// Gives one byte for each read, as the slowest of pipes would.
struct Trickle(Cursor<Vec<u8>>);

impl Read for Trickle {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(&mut out[..1])
    }
}

/// Stands for a pipe whose writer has gone quiet.
struct Silence;

impl Read for Silence {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("waited"))
    }
}

#[test]
fn a_line_gives_every_part_of_a_message() {
    let line = r#"{"queue":3,"offset":9,"timestamp":-5,"key":"k\n","value":"v","tag":"t",
        "expires":77,"headers":[["a","1"],["a",null],["b",{"base64":"/w=="}]]}"#;
    assert_eq!(read("-", line.replace('\n', "")), ["1:k\n=v #t @-5 until 77 a:1 a:<none> b:[ff]"]);
}

#[test]
fn json_other_than_a_string_is_kept_exactly_as_written() {
    let line = r#"{"key": 1.50e3 ,"value":{ "b" : [1.0,  99999999999999999999], "a":"\u00e9" }}"#;
    assert_eq!(
        read("-", line),
        [r#"1:1.50e3={ "b" : [1.0,  99999999999999999999], "a":"\u00e9" }"#]
    );
}

#[test]
fn null_empty_and_binary_stay_apart() {
    let lines = "{\"key\":\"\",\"value\":\"\"}\n\n{\"key\":\"a\",\"value\":null}\n\
                 {\"value\":\"null\"}\n{\"key_base64\":\"/g==\",\"value_base64\":\"/wA=\"}";
    assert_eq!(read("-", lines), ["1:=", "3:a=<none>", "4:<none>=null", "5:[fe]=[ff, 00]"]);
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    let deep = format!("{{\"value\":{}{}}}", "[".repeat(200), "]".repeat(200));
    let cases: [(&[u8], &str); 13] = [
        (br#"{"key":"a"}"#, "no \"value\" field"),
        (br#"{"key":"a","value_base64":null}"#, "no \"value\" field"),
        (br#"{"key":"a","value":"#, "ends inside"),
        (br#"{"key":"a","value":1} x"#, "trailing characters at column 23"),
        (br#"{"key":"a","value":1,"value":null}"#, "duplicate field"),
        (br#"{"key":"a","value":null,"value_base64":"YQ=="}"#, "both"),
        (br#"{"key":"a","value_base64":"*"}"#, "base64"),
        (br#"{"key":"\ud800","value":1}"#, "surrogate"),
        (br#"{"key":"a","value":1,"timestamp":1.5}"#, "milliseconds"),
        (br#"{"key":"a","value":1,"headers":[["a"]]}"#, "pairs"),
        (br#"["a","b"]"#, "expected a JSON object"),
        (b"{\"key\":\"\xe9\",\"value\":1}", "--encoding"),
        (deep.as_bytes(), "nested more than 128"),
    ];
    for (line, cause) in cases {
        let good = b"{\"key\":\"a\",\"value\":\"1\"}\n";
        assert_refused("-", [good, line, b"\n", good].concat(), 1, 2, cause);
    }
}

#[test]
fn an_endless_line_is_refused_without_reading_on() {
    for start in ["{\"value\":\"", "[{\"value\":\"", "key,value\na,\"", "x"] {
        let seen = read_from("-", Cursor::new(start).chain(io::repeat(b'x')));
        assert!(seen[0].contains("too long"), "{seen:?}");
    }
}

#[test]
fn a_complete_message_never_waits_for_more_input() {
    let lines = "{\"key\":\"a\",\"value\":\"1\"}\n";
    let inputs = [
        lines.into(),
        format!("[{}", lines.trim()).into_bytes(),
        b"key,value\na,\"1\"\r\n".to_vec(),
        utf16(&format!("\u{feff}{lines}"), u16::to_le_bytes),
    ];
    for input in inputs {
        let seen = read_as(InputKind::Pipe, "-", Trickle(Cursor::new(input)).chain(Silence));
        assert!(seen[0].ends_with(":a=1") && seen[1].ends_with("waited"), "{seen:?}");
    }
}

#[test]
fn every_way_of_saving_a_file_gives_the_same_messages() {
    let forms = [
        ("f.csv", "key,value\nZoë,\"1,50\"\n键😀,007\n"),
        ("f.CSV", "Key ; VALUE \nZoë;1,50\n键😀;007\n"),
        ("f.csv", "sep=|\nkey|value\nZoë|1,50\n键😀|007\n"),
        ("f.csv", "\"Prices\" of May,\nMade,today\n\nkey,value\nZoë,\"1,50\"\n键😀,007\n"),
        ("f.csv", "[Prices]\nvalue,key,\n\"1,50\",Zoë,\n\n  \n,,\n007,键😀,\n,,\n"),
        ("f.csv", "\"key\", \"value\"\nZoë, \"1,50\"\n键😀, 007\n"),
        ("f.tsv", "key\tnote\tvalue\nZoë\t5\" disk\t1,50\n键😀\t\t007\n"),
        ("-", "```csv\nkey;value\nZoë;1,50\n键😀;007\n```\n"),
        ("-", "key\tvalue\nZoë\t1,50\n键😀\t007\n"),
        ("f --columns key,value --delimiter ;", "Zoë;1,50\n键😀;007\n"),
        ("f --header-line 2 --columns key,value", "Title\na;b\nZoë;1,50\n键😀;007\n"),
        (
            "f.jsonl",
            "{\"key\":\"Zoë\",\"value\":\"1,50\"}\n \n{\"key\":\"键😀\",\"value\":\"007\"}\n",
        ),
        (
            "f.csv",
            "[{\"key\":\"Zoë\",\"value\":\"1,50\"},\n{\"key\":\"键😀\",\"value\":\"007\"}]\n",
        ),
        (
            "-",
            "{\n \"key\":\"Zoë\",\n \"value\":\"1,50\"\n}\n{\"key\":\"键😀\",\"value\":\"007\"}\n",
        ),
    ];
    for (command, text) in forms {
        let marked = format!("\u{feff}{text}");
        let (front, back) = text.as_bytes().split_at(9);
        let saved = [
            text.into(),
            text.trim_end().into(),
            text.replace('\n', "\r\n").into_bytes(),
            marked.clone().into_bytes(),
            utf16(&marked, u16::to_le_bytes),
            utf16(&marked, u16::to_be_bytes),
            gzip(&utf16(&marked, u16::to_le_bytes)),
            [gzip(front), gzip(back)].concat(),
        ];
        for bytes in saved {
            let seen = read(command, &bytes);
            let messages: Vec<_> = seen.iter().map(|s| s.split_once(':').unwrap().1).collect();
            assert_eq!(messages, ["Zoë=1,50", "键😀=007"], "{text:?} as {bytes:?}");
            assert_eq!(read_from(command, Trickle(Cursor::new(bytes))), seen);
        }
        let unmarked = utf16(text, u16::to_le_bytes);
        assert_eq!(read(&format!("{command} --encoding utf-16le"), unmarked), read(command, text));
    }
}

#[test]
fn utf16_with_no_mark_is_refused_with_the_flag_that_reads_it() {
    for command in ["f.csv", "f.csv --columns key,value", "f --format kafka"] {
        let text = "a,1\tb\n";
        assert_refused(command, utf16(text, u16::to_le_bytes), 0, 1, "--encoding utf-16le");
        assert_refused(command, utf16(text, u16::to_be_bytes), 0, 1, "--encoding utf-16be");
    }
}

#[test]
fn malformed_text_is_refused_on_its_line_and_a_real_replacement_character_is_kept() {
    let marked = |text| utf16(text, u16::to_le_bytes);
    let (start, end) = (marked("\u{feff}key,value\na,\u{fffd}\nb,"), marked("x\nc,3\n"));
    for surrogate in [[0, 0xd8], [0, 0xdc]] {
        let bytes = [&start, &surrogate[..], &end].concat();
        let seen = read("f.csv", &bytes);
        let error = "line 3: the text is not valid UTF-16LE; check --encoding";
        assert_eq!(seen, ["2:a=\u{fffd}", error]);
        assert_eq!(read_from("f.csv", Trickle(Cursor::new(bytes))), seen);
    }
    let bytes = b"key,value\na,1\nb,\x81\n";
    assert_refused("f.csv --encoding shift_jis", bytes, 1, 3, "not valid Shift_JIS");
    assert_refused("f.csv --encoding utf-8", bytes, 1, 3, "not UTF-8");
    assert_refused("f.csv", [b"\xef\xbb\xbf", &bytes[..]].concat(), 1, 3, "not UTF-8");
}

#[test]
fn a_mark_overrides_the_flag_and_is_no_part_of_a_key() {
    assert_eq!(read("f.csv --encoding latin1", "\u{feff}key,value\nZoë,1\n"), ["2:Zoë=1"]);
    let joined = "\u{feff}a,1\n\u{feff}\"b\",2\n\"\u{feff}c\",3\n";
    assert_eq!(read("f.csv --columns key,value", joined), ["1:a=1", "2:b=2", "3:\u{feff}c=3"]);
}

#[test]
fn only_spaces_may_follow_a_closing_quote() {
    assert_eq!(read("f.csv", "key,value\n\"a \"  ,\"\"\"\" "), ["2:a =\""]);
    for cell in [r#""a"b"#, r#""a"b""#, r#""a" ""#, r#""a" "b""#, r#"""a"#] {
        assert_refused("f.csv", format!("key,value\nk,{cell}"), 0, 2, "cell 2 goes on after");
    }
    for cell in [r#"""#, r#""a"""#, "\"a\n"] {
        assert_refused("f.csv", format!("key,value\nk,{cell}"), 0, 2, "cell 2 opens a quote");
    }
}

#[test]
fn a_flushed_gzip_stream_does_not_wait_for_more_input() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(b"key,value\na,1\n").and_then(|()| encoder.flush()).unwrap();
    let seen = read_as(InputKind::Pipe, "-", Cursor::new(encoder.get_ref().clone()).chain(Silence));
    assert!(seen[0] == "2:a=1" && seen[1].contains("waited"), "{seen:?}");
}

#[test]
fn a_bare_carriage_return_ends_a_line() {
    assert_eq!(read("f.csv", "key,value\ra,1\rb,2\r"), ["2:a=1", "3:b=2"]);
    let lines = "{\"key\":\"a\",\"value\":1}\r{\"key\":\"b\",\"value\":2}\r";
    assert_eq!(read("f.jsonl", lines), ["1:a=1", "2:b=2"]);
}

#[test]
fn quoted_cells_keep_their_line_breaks_quotes_and_spaces() {
    let text = "key,value\na,\"x\r\n\"\"y\"\"\"\n b , c \n";
    assert_eq!(read("f.csv", text), ["2:a=x\r\n\"y\"", "4: b = c "]);
}

#[test]
fn an_empty_cell_deletes_only_when_a_flag_says_so() {
    assert_eq!(read("f.csv", "key,value\na,\n,1\n"), ["2:a=", "3:=1"]);
    assert_eq!(read("f.csv --empty-deletes", "key,value\na,\n"), ["2:a=<none>"]);
    let seen = read("f.csv --empty-deletes --key-field id", "id,a,b\n1,,\n2,,x\n");
    assert_eq!(seen, ["2:1=<none>", r#"3:2={"id":"2","a":"","b":"x"}"#]);
}

#[test]
fn a_key_field_keeps_the_whole_row_or_object() {
    let seen =
        read("f.csv --key-field sku", "SKU\n\n, SKU ;\n; SKU ;\"Unit\nprice\"\n0;007;1,50\n");
    assert_eq!(seen, [r#"6:007={"column 1":"0","SKU":"007","Unit\nprice":"1,50"}"#]);
    let seen = read("f.json --key-field id", r#"[{"id":7, "x":"]}"} , {"ID":"b"}]"#);
    assert_eq!(seen, [r#"1:7={"id":7, "x":"]}"}"#, r#"1:b={"ID":"b"}"#]);
}

#[test]
fn an_ambiguous_table_names_the_flag_that_settles_it() {
    assert_refused("f.csv", "id,name\n1,a\n", 0, 1, "--key-field");
    assert_refused("f.csv", "a,1\nb,2\n", 0, 1, "--columns");
    assert_refused("f.csv", "key,value\na,1\nb,1,50\n", 1, 3, "--delimiter");
    assert_refused("f.csv --columns key,value", "a;1,50\n", 0, 1, "--delimiter");
    assert_refused("f.csv", "key,value\na,1\nb\n", 1, 3, "--short-rows");
    assert_refused("f.csv", "key,value\na,\"1\nb,2\n", 0, 2, "--no-quotes");
    assert_refused("f.tsv", "key\tvalue\na\t\"1\" or 2\n", 0, 2, "--no-quotes");
    assert_refused("f.csv", "key,value,value\na,1,2\n", 0, 1, "--columns");
    assert_refused("f.csv", b"key,value\na,1\nZo\xeb,2\n", 1, 3, "--encoding");
    assert_refused("f.csv --key-field id", "id,a;id\n1,2;3\n", 0, 1, "--delimiter");
    assert_refused("f.csv --key-field id", "id,Person\nid,name\n1,a\n", 0, 1, "--header-line");

    assert_eq!(read("f.csv --short-rows", "key,value\nb\n"), ["2:b="]);
    assert_eq!(read("f.tsv --no-quotes", "key\tvalue\na\t\"1\" or 2\n"), ["2:a=\"1\" or 2"]);
    assert_eq!(read("f.csv --encoding latin1", b"key,value\nZo\xeb,2\n"), ["2:Zoë=2"]);
    let seen = read("f.csv --key-field id --delimiter ;", "id,a;id\n1,2;3\n");
    assert_eq!(seen, [r#"2:3={"id,a":"1,2","id":"3"}"#]);
    let seen = read("f.csv --key-field id --header-line 2", "id,Person\nid,name\n1,a\n");
    assert_eq!(seen, [r#"3:1={"id":"1","name":"a"}"#]);
}

#[test]
fn input_that_is_cut_short_never_gives_half_a_message() {
    let whole = gzip(b"key,value\na,1\nb,23456\n");
    assert_refused("f.csv.gz", &whole[..whole.len() - 11], 1, 3, "gzip");
    let odd = [utf16("\u{feff}key,value\na,1\nb,2", u16::to_le_bytes), vec![b'3']].concat();
    assert_refused("f.csv", odd, 1, 3, "UTF-16");
    assert_refused("f.json", "[{\"value\":1},\n{\"value\":2}", 2, 2, "closing");
    assert_refused("f.json", "[{\"value\":1},\n{\"value\":2", 1, 2, "item 2");
}

#[test]
fn what_is_no_known_format_is_named() {
    assert_refused("f.xlsx", b"PK\x03\x04rest", 0, 1, "Excel");
    assert_refused("-", "oops\n{\"key\":\"a\",\"value\":1}\n", 0, 1, "not a JSON object");
    for name in ["f.jsonl", "f.json"] {
        assert_eq!(read(name, "// note\n"), ["line 1: expected a JSON object, found \"// note\""]);
    }
}

#[test]
fn blank_input_has_no_messages() {
    for command in ["-", "f.csv", "f.json", "f.jsonl"] {
        assert_eq!(read(command, ""), [""; 0]);
        assert_eq!(read(command, "\u{feff}\r\n \n"), [""; 0]);
    }
}

#[test]
fn kcat_output_is_recognised_by_its_fields() {
    let line = |rest: &[u8]| [br#"{"topic":"t","partition":0,"offset":4,"#, rest, b"}\n"].concat();
    let lines = [
        line(b"\"key\":\"\xc3\xa9\",\"payload\":\"\xff\\u0000\""),
        line(br#""ts":12,"headers":["a","1","a",null],"key":"k","payload":"v""#),
        line(br#""ts":-1,"headers":{"b":["1","2"],"a":"3"},"key":"k","payload":null"#),
    ];
    let expected = ["1:é=[ff, 00]", "2:k=v @12 a:1 a:<none>", "3:k=<none> b:1 b:2 a:3"];
    assert_eq!(read("dump.json", lines.concat()), expected);
    let undecoded = line(br#""key":"k","payload":null,"payload_error":"no schema""#);
    assert_refused("- --format kcat", undecoded, 0, 1, "no schema");
}

/// Gives each piece in a read of its own, as a pipe does whose writer pauses between them.
fn paused(front: &str, back: &str) -> impl Read + 'static {
    Cursor::new(front.to_owned()).chain(Cursor::new(back.to_owned()))
}

#[test]
fn a_pause_at_any_byte_changes_nothing() {
    let inputs = [
        "id\nmade today\nid;name\n1;a\n",
        "id\nmade today\nid;name\n",
        "id\n1\nx|id|y\na|b|c\n",
        "id\n1\n2\n",
        "id,Person\r\nid,name\r\n1,a\r\n",
        "Sorted by,id\nMade,today\nid,name,price\n1,a,2\n",
        "Sorted by,id,\n,,\nid,name,price\n1,a,2\n",
        "id\tlangs\n1\ten,id,fr\n2\tde,es,it\n",
        "id,note\n1,\"see\nid,name,price\n7,a,2\n\"\n2,b\n",
        "\n\nname,price\na,1\n",
        "[{\"id\":1},\r\n{\"id\":2} oops, more]",
        "{\"id\":1}\r{\"id\":2}\r",
    ];
    for (text, kind) in inputs.iter().flat_map(|it| [(it, InputKind::File), (it, InputKind::Pipe)])
    {
        let whole = read_as(kind, "- --key-field id", paused(text, ""));
        for (front, back) in (0..text.len()).map(|at| text.split_at(at)) {
            assert_eq!(read_as(kind, "- --key-field id", paused(front, back)), whole, "{front:?}");
        }
    }
    let seen =
        read_as(InputKind::Pipe, "- --key-field id", paused("id\nmade today\n", "id;name\n1;a\n"));
    assert!(seen.len() == 1 && seen[0].ends_with("choose with --header-line"), "{seen:?}");
}

#[test]
fn the_sizes_of_reads_do_not_decide_whether_a_line_is_too_long() {
    for (bytes, fits) in [(1 << 20, true), ((1 << 20) + 1, false)] {
        let text = format!("key,value\nk,{}\n", "v".repeat(bytes - 2));
        for at in [0, 100, 1 << 20, text.len() - 1] {
            let (front, back) = text.split_at(at);
            assert_eq!(read_from("-", paused(front, back))[0].starts_with("2:k=v"), fits, "{at}");
        }
    }
}

#[test]
fn rows_beyond_the_reach_of_a_look_ahead_are_read_all_the_same() {
    let rows = format!("1,{}\n", "v".repeat(300 << 10)).repeat(8);
    let seen = read("f.csv --key-field id", format!("id,x\n{rows}"));
    assert!(seen.len() == 8 && seen.iter().all(|row| row.len() > 300 << 10));
    let odd = [utf16("\u{feff}id,x\n1,a\n2,b", u16::to_le_bytes), vec![b'3']].concat();
    assert_refused("f.csv --key-field id", odd, 1, 3, "UTF-16");
}

#[test]
fn a_keyed_row_or_a_line_of_a_dump_does_not_wait_for_the_next() {
    let inputs = [
        ("- --key-field id", "id,name\n1,a\n"),
        ("- --key-field id --header-line 1", "id\n1\n"),
        ("- --format kafka", "1\ta\n"),
        ("- --format rpk", "{\n\"key\":\"1\"\n}"),
    ];
    for (command, text) in inputs {
        let has_waited = Rc::new(Cell::new(false));
        let (waited, mut seen) = (has_waited.clone(), Eager(has_waited, 0));
        let options = Flags::parse_from(command.split(' ')).options;
        let bytes = Cursor::new(text).chain(End(waited));
        super::read(bytes, InputKind::Pipe, None, &options, 1 << 20, &mut seen).unwrap();
        assert_eq!(seen.1, 1, "{text:?}");
    }
}

/// The end of a pipe, which notes that it was waited for.
struct End(Rc<Cell<bool>>);

impl Read for End {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.set(true);
        Ok(0)
    }
}

/// Counts the messages that came before the [`End`] was waited for.
struct Eager(Rc<Cell<bool>>, usize);

impl Sink for Eager {
    fn push(&mut self, _: u64, _: ParsedMessage<'_>) {
        self.1 += usize::from(!self.0.get());
    }

    fn note(&mut self, _: &str) {}

    fn warn(&mut self, _: u64, _: &'static str) {}
}

#[test]
fn a_stream_that_is_cut_at_any_byte_gives_only_whole_messages() {
    let inputs = [
        ("- --empty-deletes", "key,value\r\na,1000\r\nb,\"2\"\"0\"\r\n"),
        ("- --columns key,value --delimiter tab --short-rows", "a\t1000\nb\t2000\n"),
        ("- --key-field id", "id;x\na;1000\nb;2000\n"),
        ("- --format kafka", "a\t1000\nb\tnullify\n"),
        ("- --format kcat --delimiter : --empty-deletes", "a:1000\nb:2000\n"),
        ("-", "{\"key\":\"a\",\"value\":1000}\n{\"key\":\"b\",\"value\":2000}\n"),
        ("-", "[{\"key\":\"a\",\"value\":1000},\n{\"key\":\"b\",\"value\":2000}]"),
    ];
    for (command, text) in inputs {
        let whole = read_as(InputKind::Pipe, command, paused(text, ""));
        assert_eq!(whole.len(), 2, "{whole:?}");
        for cut in (0..text.len()).map(|at| &text[..at]) {
            let mut seen = read_as(InputKind::Pipe, command, paused(cut, ""));
            seen.pop_if(|last| last.starts_with("line "));
            assert!(whole.starts_with(&seen), "{cut:?} gave {seen:?}");
        }
    }
}

#[test]
fn a_document_is_held_to_the_same_grammar_as_a_line() {
    let item = r#"{"key":"a","value":1}"#;
    let cases = [
        ("[@,\n]", 1, 2, "trailing comma"),
        ("[@\n@]", 1, 2, "after item 1"),
        ("[,@]", 0, 1, "item 1"),
        ("[@,,@]", 1, 1, "item 2"),
        ("[@]]", 1, 1, "expected a JSON object"),
        ("[@,\n{\"value\":\n01}]", 1, 2, "on line 3"),
        ("[@,\n[@]]", 1, 2, "expected a JSON object"),
        ("[@,\x0c@]", 1, 1, "item 2"),
        ("@,\n@", 1, 1, "expected a JSON object"),
    ];
    for (text, kept, line, cause) in cases {
        assert_refused("- --format json", text.replace('@', item), kept, line, cause);
    }
    assert_eq!(read("-", format!("[]\n\u{feff}[{item}] {item}")), ["2:a=1", "2:a=1"]);
    assert_eq!(read("-", "{ \"key\": \"a\",\n  \"value\": 1 }"), ["1:a=1"]);
}
