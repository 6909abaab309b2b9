//! `lastword bench`: its counts, its fields and its errors, and never a speed.

use std::fs;

use serde_json::{Value, json};

use crate::cli::harness::Shell;

/// The report of a run that must succeed.
#[track_caller]
fn report(options: &str) -> Value {
    Shell::new().run(&format!("bench --json {options}")).rows().remove(0)
}

#[track_caller]
fn figure(report: &Value, path: &str) -> u64 {
    report.pointer(path).and_then(Value::as_u64).unwrap_or_else(|| panic!("{path} in {report}"))
}

/// The offsets that consumers went through, whether or not compaction had been there first.
fn offsets_consumed(report: &Value) -> u64 {
    figure(report, "/consume/count") + figure(report, "/consume/absent")
}

fn entries(shell: &Shell, dir: &str) -> Vec<String> {
    let entries = fs::read_dir(shell.path(dir)).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_run_appends_consumes_and_looks_up_and_accounts_for_every_message() {
    let run =
        report("--messages 2050 --keys 40 --queues 3 --producers 3 --consumers 2 --lookups 2");
    assert_eq!(figure(&run, "/append/count"), 2050);
    assert_eq!(offsets_consumed(&run), 2050);
    assert_eq!(figure(&run, "/check/rows"), 40);
    assert_eq!(figure(&run, "/disk/appended_bytes"), 2050 * 116);
    assert_eq!(figure(&run, "/disk/live_bytes"), 40 * 116);
    assert!(figure(&run, "/disk/peak_bytes") >= figure(&run, "/disk/bytes"));
    assert!(run["disk"]["space_amplification"].as_f64().unwrap() > 1.0);
    for kind in ["append", "consume", "lookup"] {
        let latency = ["p50", "p90", "p99", "p999", "max"].map(|p| &run[kind]["latency_us"][p]);
        assert!(latency.map(|micros| micros.as_f64().unwrap()).is_sorted(), "{kind} in {run}");
        assert!(run[kind]["per_second"].is_number());
    }
    let last = run["timeline"].as_array().unwrap().last().unwrap();
    assert_eq!((&last["messages"], &last["written_keys"]), (&json!(2050), &json!(40)));
    assert_eq!((&run["interrupted"], &run["compaction"]), (&json!(false), &Value::Null));
    if cfg!(target_os = "linux") {
        assert!(figure(&run, "/memory/peak_anonymous_bytes") > 0);
        assert!(figure(&run, "/memory/peak_resident_bytes") > 0);
    }
}

#[test]
fn sequential_keys_are_all_distinct_and_an_explicit_compaction_removes_only_repeats() {
    for (messages, removed) in [(1000, 0), (1300, 300)] {
        let run = report(&format!(
            "--messages {messages} --keys 1k --order sequential --producers 2 --compactors 0 --compact"
        ));
        assert_eq!(figure(&run, "/check/rows"), 1000);
        assert_eq!(figure(&run, "/compaction/messages_removed"), removed);
        assert_eq!(figure(&run, "/disk/rewritten_bytes"), 0);
        assert!(run["compaction"]["seconds"].is_number());
    }
}

#[test]
fn manual_routing_writes_every_queue_in_turn() {
    let run = report("--routing manual --queues 20 --messages 20 --batch 1 --keys 50 --skew 1");
    assert_eq!(figure(&run, "/append/queues_written"), 20);
    assert_eq!(figure(&run, "/check/rows"), 20);
    assert_eq!(offsets_consumed(&run), 20);
}

#[test]
fn more_consumers_than_queues_each_read_a_whole_queue_and_none_is_allowed_too() {
    let run = report("--messages 300 --consumers 3 --lookups 0");
    assert_eq!((offsets_consumed(&run), &run["lookup"]), (900, &Value::Null));
    assert_eq!(report("--messages 1 --consumers 0")["consume"], Value::Null);
}

#[test]
fn at_a_set_rate_every_message_that_was_due_is_sent_or_reported() {
    let run = report("--duration 50ms --rate 2k --batch 10 --durability interval --interval 10ms");
    assert_eq!(figure(&run, "/append/count") + figure(&run, "/append/unsent"), 100);
}

#[test]
fn compression_shrinks_only_values_that_are_compressible() {
    for (share, expected) in [(0.0, 1_040_000..1_100_000), (0.5, 520_000..600_000)] {
        let shell = Shell::new();
        let options = "--messages 1k --value-size 1KiB --compression lz4 --keep";
        shell.run(&format!("bench {options} --compressible {share}")).ok();
        let kept = entries(&shell, "").remove(0);
        let stats = shell.run(&format!("--dir {kept} stats bench --json")).rows().remove(0);
        assert!(expected.contains(&figure(&stats, "/queues/0/bytes")), "{stats}");
    }
}

#[test]
fn any_setting_of_the_topic_or_the_store_can_be_given() {
    let settings = "--set segment.bytes=4KiB --set compaction.memory.bytes=1MiB";
    for policy in ["compact", "delete"] {
        let run = report(&format!(
            "--messages 500 --keys 9 --batch 7 --compact {settings} --set cleanup.policy={policy}"
        ));
        assert_eq!(run["settings"]["segment.bytes"], "4096");
        assert_eq!(run["settings"]["compaction.memory.bytes"], "1048576");
        assert_eq!(figure(&run, "/check/rows"), 9);
    }
}

/// What the kernel says that the device under `dir` has written, if there is such a device.
#[cfg(target_os = "linux")]
fn device_bytes(dir: &std::path::Path) -> Option<u64> {
    let device = rustix::fs::stat(dir).unwrap().st_dev;
    let numbers = [rustix::fs::major(device), rustix::fs::minor(device)].map(|n| n.to_string());
    let all = fs::read_to_string("/proc/diskstats").ok()?;
    let mut rows = all.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    Some(rows.find(|row| row[..2] == numbers)?[9].parse::<u64>().unwrap() * 512)
}

#[cfg(target_os = "linux")]
#[test]
fn write_amplification_is_what_the_device_wrote_or_is_left_out() {
    let shell = Shell::new();
    for dir in [shell.path(""), "/dev/shm".into()].iter().filter(|dir| dir.is_dir()) {
        let before = device_bytes(dir);
        let line = format!("bench --json --messages 60k --lookups 0 --dir {}", dir.display());
        let run = shell.run(&line).rows().remove(0);
        match device_bytes(dir).zip(before).map(|(after, before)| after - before) {
            None | Some(0) => assert_eq!(run["disk"]["write_amplification"], Value::Null),
            Some(written) => {
                let plausible = figure(&run, "/disk/appended_bytes")..=written;
                let reported = figure(&run, "/disk/device_bytes");
                assert!(plausible.contains(&reported), "{reported} is not in {plausible:?}");
            }
        }
    }
}

#[test]
fn the_table_for_people_names_each_figure() {
    Shell::new().run("bench --messages 1200 --keys 10 --compact").prints(&[
        "10 keys of 16 bytes",
        "durability sync",
        "p99.9",
        "1,200",
        "consume",
        "look up",
        "Space amplification",
        "Explicit compaction",
        "10 rows",
    ]);
}

#[test]
fn a_run_leaves_nothing_behind_and_an_existing_store_as_it_was() {
    let shell = Shell::new();
    shell.run("bench --messages 10").ok();
    assert_eq!(entries(&shell, ""), [""; 0]);

    shell.run("topic create bench").ok();
    shell.run("put bench precious 1").ok();
    let before = (shell.files(), entries(&shell, "store").len());
    shell.run("bench --messages 10 --compact").prints(&["store/lastword-bench-"]);
    assert_eq!((shell.files(), entries(&shell, "store").len()), before);
}

#[test]
fn a_kept_store_holds_what_the_report_says() {
    let shell = Shell::new();
    let run = shell.run("bench --json --messages 300 --skew 1.2 --keep").rows().remove(0);
    let kept = entries(&shell, "").remove(0);
    assert!(run["dir"].as_str().unwrap().ends_with(&kept));
    let rows = shell.run(&format!("--dir {kept} table bench")).rows();
    assert_eq!(rows.len() as u64, figure(&run, "/check/rows"));
}

#[cfg(unix)]
#[test]
fn an_interrupt_ends_the_run_with_a_report_of_what_was_done() {
    use std::io::{BufRead, BufReader};

    let shell = Shell::new();
    let mut running = shell.start("bench --json --keep --duration 1h --rate 100 --batch 1");
    // It says where the store is once it catches signals.
    let stderr = running.child.stderr.as_mut().unwrap();
    BufReader::new(stderr).read_line(&mut String::new()).unwrap();
    let run = running.signal("INT").rows().remove(0);
    assert_eq!((&run["interrupted"], &run["check"]), (&json!(true), &Value::Null));
    assert_eq!(figure(&run, "/append/unsent"), 0);
}

#[cfg(unix)]
#[test]
fn a_failed_write_ends_every_thread_with_its_cause_and_leaves_nothing_behind() {
    let shell = Shell::new();
    // A limit on the size of a file stands in for a full disk.
    let script = "trap '' XFSZ; ulimit -f 8192; exec \"$0\" --dir \"$1\" bench \
                  --duration 1h --value-size 64KiB --batch 4 --producers 2 --compactors 0";
    let mut command = std::process::Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_lastword")]).arg(shell.path(""));
    let ended = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.code() == Some(5) && stderr.contains(".seg"), "{stderr}");
    assert_eq!(entries(&shell, ""), [""; 0]);
}

#[test]
fn a_run_that_cannot_be_made_is_refused_with_the_cause_before_any_file_is() {
    let shell = Shell::new();
    for (options, cause) in [
        ("--keys 0", "from 1 to 1,000,000,000"),
        ("--messages 99999999999G", "whole number"),
        ("--rate fast", "or max"),
        ("--producers 0", "--producers"),
        ("--duration 0", "from 1ms"),
        ("--key-size 4", "from 8 bytes"),
        ("--skew NaN", "from 0 to 10"),
        ("--skew 1 --order sequential", "--order random"),
        ("--value-size 2MiB", "max.message.bytes"),
        ("--value-size 512KiB --batch 1k", "lower --batch"),
        ("--queues 70000", "65536"),
        ("--routing manual --queues 8 --keys 7", "raise --keys"),
        ("--durability never", "buffered"),
        ("--compression rar", "lz4"),
        ("--set segment.size=1", "segment.bytes"),
        ("--set compaction.threads=0", "--compactors"),
        ("--dir no/such/disk", "no/such is not a directory"),
    ] {
        shell.run(&format!("bench {options}")).fails(2, &[cause]);
    }
    assert_eq!(entries(&shell, ""), [""; 0]);
}
