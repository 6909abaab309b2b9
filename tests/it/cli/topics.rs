//! `config`, `topic` and `compact`.

use serde_json::json;

use super::harness::{history, lines, replay};
use super::modes::{Mode, apply, test_in_every_mode};

#[apply(test_in_every_mode)]
fn store_settings_are_kept_and_take_units(mode: Mode) {
    let shell = mode.shell();
    shell.run("config --set compaction.memory.bytes=1MiB --set group.grace.ms=5s").ok();
    let settings = &shell.run("config --json").rows()[0];
    assert_eq!(settings["compaction.memory.bytes"], "1048576");
    assert_eq!(settings["group.grace.ms"], "5000");
    shell.run("config").prints(&["compaction.threads", "group.auto.create.max"]);
}

#[apply(test_in_every_mode)]
fn a_bad_setting_is_refused_with_the_valid_ones_and_changes_nothing(mode: Mode) {
    let shell = mode.shell();
    shell.run("config --set colour=red").fails(2, &["colour", "compaction.threads"]);
    shell.run("topic create t --set durability=fast").fails(2, &["fast", "buffered"]);
    shell.run("topic create t --set segment.bytes=10").fails(2, &["1024"]);
    shell.run("topic create t --set segment.bytes").fails(2, &["NAME=VALUE"]);
    shell.run("topic create t --queues 65537").fails(2, &["65536"]);
    shell.run("topic create ..").fails(2, &["1 to 249"]);
    match mode {
        Mode::Closed => assert!(!shell.path("store").exists()),
        Mode::Served | Mode::Remote => assert_eq!(shell.run("topic list").ok(), ""),
    }

    shell.run("topic create t").ok();
    shell.run("topic alter t --set segment.ms=1h --set nope=1").fails(2, &["nope"]);
    shell.run("topic alter t --set routing=manual").fails(2, &["routing"]);
    assert_eq!(
        shell.run("topic describe t --json").rows()[0]["settings"]["segment.ms"],
        "604800000"
    );
}

#[apply(test_in_every_mode)]
fn a_topic_is_created_listed_altered_and_deleted(mode: Mode) {
    let shell = mode.with_topic("--queues 3 --set +cleanup.policy=COMPACTION");
    shell.run("topic create T").ok();
    shell.run("topic create t").fails(2, &["already"]);
    shell.run("topic create a/b").fails(2, &["a/b"]);
    assert_eq!(shell.run("topic list").ok(), "T\nt\n");
    assert_eq!(shell.queues().len(), 3);

    shell.run("topic alter t --set segment.bytes=16KiB").ok();
    shell.run("topic describe t").prints(&["segment.bytes", "16384", "compact"]);

    shell.run("put t k v").ok();
    shell.run("topic delete t").ok();
    shell.run("topic delete t").fails(2, &["\"t\""]);
    shell.run("topic create t").ok();
    assert_eq!(shell.queues().len(), 1);
    assert_eq!(shell.run("consume t").ok(), "");
}

#[apply(test_in_every_mode)]
fn compaction_leaves_one_message_a_key_at_its_acknowledged_offset(mode: Mode) {
    let shell = mode.with_topic("--queues 4 --set segment.bytes=2KiB");
    let history = history(2000, 60);
    let acks = shell.pipe(lines(&history), "--no-compactor produce t --acks --batch 200").rows();
    assert_eq!(shell.total("messages"), 2000);
    assert_eq!(shell.table(), replay(&history));

    shell.run("compact t").prints(&["removed 1,940 messages", "holds 60 messages"]);
    assert_eq!(shell.total("messages"), 60);
    shell.run("topic alter t --set delete.retention.ms=0").ok();
    shell.run("compact t").ok();

    let left = shell.run("consume t").rows();
    assert_eq!(replay(&left), replay(&history));
    assert_eq!(left.len(), shell.table().len());
    for message in left {
        let ack = &acks[history.iter().rposition(|sent| sent["key"] == message["key"]).unwrap()];
        assert_eq!([&message["queue"], &message["offset"]], [&ack["queue"], &ack["offset"]]);
    }
    assert_eq!(shell.total("end"), 2000);
}

#[apply(test_in_every_mode)]
fn splits_and_merges_keep_the_table_and_are_drawn(mode: Mode) {
    let shell = mode.with_topic("--queues 2");
    let history = history(300, 40);
    shell.pipe(lines(&history[..100]), "produce t").ok();
    shell.run("topic split t 0").prints(&["2 and 3"]);
    shell.pipe(lines(&history[100..200]), "produce t").ok();
    shell.run("topic merge t 2 1").fails(2, &[]);
    shell.run("topic merge t 3 1").prints(&["queue 4"]);
    shell.run("topic split t 0").fails(2, &["0"]);
    shell.pipe(lines(&history[200..]), "produce t").ok();

    assert_eq!(shell.table(), replay(&history));
    assert_eq!(replay(&shell.run("consume t").rows()), replay(&history));
    let sealed: Vec<_> = shell.queues().iter().map(|queue| queue["sealed"].clone()).collect();
    assert_eq!(sealed, [true, true, false, true, false]);
    shell.run("topic describe t").prints(&["├─ 2", "└─ 3", "└─ 4", "merged from"]);
}

#[apply(test_in_every_mode)]
fn a_split_gives_the_lower_range_the_lower_number(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t k v").ok();
    shell.run("topic split t 0").ok();
    shell.run("topic describe t").prints(&["from 0% to 50%", "split from 0"]);
    let queue = |queue, parents: &[u32], children: &[u32], keys: [u32; 2]| {
        json!({"queue": queue, "sealed": queue == 0, "parents": parents, "children": children,
            "first_offset": parents.len(), "hash_range": keys})
    };
    let expected = [
        queue(0, &[], &[1, 2], [0, 1 << 31]),
        queue(1, &[0], &[], [0, 1 << 30]),
        queue(2, &[0], &[], [1 << 30, 1 << 31]),
    ];
    assert_eq!(shell.run("topic describe t --json").rows()[0]["queues"], json!(expected));
}

#[apply(test_in_every_mode)]
fn compact_applies_retention(mode: Mode) {
    let shell = mode.with_topic("--set cleanup.policy=compact,delete");
    shell.pipe("key,value\na,1\nb,1\n", "produce t").ok();
    shell.run("topic alter t --set retention.ms=0").ok();
    // A server applies it unasked, and may have done so already.
    if mode == Mode::Closed {
        assert_eq!(shell.total("messages"), 2);
    }
    shell.run("compact t").ok();
    assert_eq!(["messages", "start", "end"].map(|figure| shell.total(figure)), [0, 2, 2]);
}

#[apply(test_in_every_mode)]
fn trimming_drops_a_prefix(mode: Mode) {
    let shell = mode.with_topic("");
    shell.pipe(lines(&history(10, 100)), "produce t").ok();
    shell.run("topic trim t 0 --before 11").fails(2, &["10"]);
    shell.run("topic trim t 0 --before 7").ok();
    assert_eq!(shell.run("consume t").offsets(), [7, 8, 9]);
    assert_eq!(shell.total("start"), 7);
}

#[apply(test_in_every_mode)]
fn trimming_a_compacted_topic_says_how_many_live_keys_went(mode: Mode) {
    let shell = mode.with_topic("--queues 2");
    shell.pipe(lines(&history(300, 100)), "--no-compactor produce t").ok();
    shell.run("topic split t 0").ok();
    shell.pipe(lines(&history(40, 100)), "--no-compactor produce t").ok();
    for (queue, before) in [(0, 100), (1, 120)] {
        let keys = shell.table().len();
        let trimmed = shell.run(&format!("topic trim t {queue} --before {before}"));
        let gone = keys - shell.table().len();
        assert!(gone > 1);
        trimmed.prints(&[&format!("starts at offset {before}; removed {gone} live keys")]);
    }
    shell.run("topic trim t 1 --before 120").prints(&["removed 0 live keys"]);
}

#[apply(test_in_every_mode)]
fn damage_is_trimmed_away_though_its_keys_cannot_be_counted(mode: Mode) {
    let shell = mode.with_topic("--set segment.bytes=1KiB");
    shell.run("put t k precious").ok();
    shell.pipe(lines(&history(200, 50)), "--no-compactor produce t --batch 20").ok();
    let file = shell.damage("precious");
    shell.run("topic trim t 0 --before 201").prints(&["could not be counted", &file]);
    shell.run("verify").ok();
}

#[apply(test_in_every_mode)]
fn flags_and_settings_take_the_same_times_and_sizes(mode: Mode) {
    let shell = mode.with_topic("");
    let stored = |name: &str, text: &str| {
        shell.run(&format!("topic alter t --set {name}={text}")).ok();
        shell.run("topic describe t --json").rows()[0]["settings"][name].clone()
    };
    for (text, millis) in [("1h30m", 5_400_000), ("1.5d", 129_600_000), ("2hours", 7_200_000)] {
        assert_eq!(stored("delete.retention.ms", text), millis.to_string());
        shell.run(&format!("put t k v --ttl {text}")).ok();
        let row = shell.run("get t k --json").rows().remove(0);
        assert_eq!(row["expires"].as_i64().unwrap() - row["timestamp"].as_i64().unwrap(), millis);
    }
    for (text, bytes) in [("2k", 2000), ("2Ki", 2048), ("1.1KiB", 1126)] {
        assert_eq!(stored("segment.bytes", text), bytes.to_string());
        let run = shell.run(&format!("--dir . bench --messages 1 --json --value-size {text}"));
        assert_eq!(run.rows()[0]["shape"]["value_size"], bytes);
    }
    for text in ["60.000", "1h30", "1month"] {
        shell.run(&format!("topic alter t --set segment.ms={text}")).fails(2, &[text, "1h30m"]);
        shell.run(&format!("put t k v --ttl {text}")).fails(2, &[text, "1h30m"]);
    }
}

#[apply(test_in_every_mode)]
fn queues_of_a_manual_topic_are_added_and_dropped(mode: Mode) {
    let shell = mode.with_topic("--queues 2 --set routing=manual");
    shell.run("topic split t 0").fails(2, &["manual"]);
    shell.run("topic add-queue t 7").ok();
    shell.run("topic drop-queue t 0").ok();
    assert_eq!(shell.run("put t k v --queue 7").rows(), [json!({"queue": 7, "offset": 0})]);
    shell.run("put t k v --queue 0").fails(2, &["queue 0"]);
}

#[apply(test_in_every_mode)]
fn a_setting_is_shown_as_set_even_at_its_default_until_it_is_unset(mode: Mode) {
    let shell = mode.with_topic("--set cleanup.policy=compact --set segment.ms=1h");
    let set = || shell.run("topic describe t --json").rows()[0]["set"].clone();
    assert_eq!(set(), json!(["cleanup.policy", "segment.ms"]));
    shell.run("topic alter t --unset segment.ms").ok();
    assert_eq!(set(), json!(["cleanup.policy"]));
    shell.run("topic alter t --unset colour").fails(2, &["colour"]);

    let remark = |command: &str, name: &str| {
        let table = shell.run(command).ok();
        let row = table.lines().find(|row| row.split_whitespace().next() == Some(name)).unwrap();
        row.split_whitespace().skip(2).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(remark("topic describe t", "cleanup.policy"), "set");
    assert_eq!(remark("topic describe t", "durability"), "");
    assert_eq!(remark("config --set group.auto.create=false", "group.auto.create"), "set");
    assert_eq!(
        shell.run("config --only-set --json").rows(),
        [json!({"group.auto.create": "false"})]
    );
    assert_eq!(remark("config --unset group.auto.create", "group.auto.create"), "true under serve");
}
