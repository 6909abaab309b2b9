//! `table --sorted`, `history`, `get --at` and `--if-newer`.

use serde_json::{Value, json};

use super::harness::{history, lines, replay};
use super::modes::{Mode, apply, test_in_every_mode};

fn column(rows: &[Value], name: &str) -> Vec<Value> {
    rows.iter().map(|row| row[name].clone()).collect()
}

#[apply(test_in_every_mode)]
fn pages_of_a_sorted_table_make_up_the_table_in_either_direction(mode: Mode) {
    for setting in ["index.ordered=false", "index.ordered=true"] {
        let (shell, messages) =
            (mode.with_topic(&format!("--queues 3 --set {setting}")), history(300, 60));
        shell.pipe(lines(&messages), "produce t").ok();
        let mut expected: Vec<_> = replay(&messages).into_keys().map(Value::from).collect();
        for (direction, bound) in [("", "--after"), ("--reverse", "--before")] {
            let mut keys = Vec::<Value>::new();
            while keys.len() < expected.len() {
                let resume = keys.last().map(|key| format!("{bound} {}", key.as_str().unwrap()));
                let page = shell.run(&format!(
                    "table t --sorted --limit 25 {direction} {}",
                    resume.unwrap_or_default()
                ));
                assert_eq!(page.rows().len(), 25.min(expected.len() - keys.len()));
                keys.extend(column(&page.rows(), "key"));
            }
            assert_eq!(keys, expected);
            expected.reverse();
        }
        shell.run("table t --limit 3").fails(2, &["--sorted"]);
    }
}

#[apply(test_in_every_mode)]
fn history_prints_what_compaction_keeps_and_get_at_refuses_what_it_does_not(mode: Mode) {
    let shell = mode.with_topic("--set history.versions=3");
    for command in ["put t k 1", "put t k 2", "delete t k", "put t k 3"] {
        shell.run(command).ok();
    }
    let times = column(&shell.run("history t k").rows(), "timestamp");
    let get_at = |index: usize| shell.run(&format!("get t k --at {}", times[index]));
    assert_eq!(get_at(3).ok(), "1\n");
    shell.run("compact t").ok();
    assert_eq!(
        column(&shell.run("history t k").rows(), "value"),
        [json!("3"), json!(null), json!("2")]
    );
    assert_eq!(shell.run("history t k --limit 1").offsets(), [3]);
    assert_eq!(
        [get_at(0).ok(), get_at(2).ok(), shell.run("get t k --at 0s").ok()],
        ["3\n", "2\n", "3\n"]
    );
    get_at(1).fails(1, &["had no key"]);
    get_at(3).fails(4, &["history.versions"]);
    shell.run("history t other").fails(1, &["\"other\""]);
}

#[apply(test_in_every_mode)]
fn a_write_that_is_not_newer_is_status_1_also_after_a_delete(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t k 1 --timestamp -5 --if-newer").ok();
    shell.run("delete t k --timestamp -5 --if-newer").fails(1, &["timestamp -5"]);
    shell.run("delete t k --timestamp 9 --if-newer").ok();
    shell.run("put t k 2 --timestamp 8 --if-newer").fails(1, &["timestamp 9"]);
    shell.run("put t k 2 --if-newer").fails(2, &["--timestamp"]);
    assert_eq!(shell.run("history t k").offsets(), [1, 0]);
}

#[apply(test_in_every_mode)]
fn shuffled_changes_that_are_produced_if_newer_give_the_same_table(mode: Mode) {
    let (shell, mut messages) = (mode.with_topic("--queues 3"), history(500, 40));
    (0..).zip(&mut messages).for_each(|(number, message)| message["timestamp"] = json!(number));
    let expected = replay(&messages);
    fastrand::Rng::with_seed(1).shuffle(&mut messages);
    let produced = shell.pipe(lines(&messages), "produce t --if-newer --acks --batch 64");
    let stale = produced.rows().iter().filter(|ack| ack["stale"] == true).count();
    let summary =
        format!("stored {} messages in topic \"t\", and skipped {stale} stale", 500 - stale);
    assert!(stale > 300 && produced.stderr.contains(&summary), "{}", produced.stderr);
    assert_eq!(shell.table(), expected);

    let unversioned = lines(&[
        json!({"key": "x", "value": "1", "timestamp": 1}),
        json!({"key": "y", "value": "1"}),
    ]);
    shell
        .pipe(unversioned, "produce t --if-newer")
        .fails(2, &["line 2", "needs a timestamp", "stored 1 message"]);
}
