//! `stats` and `inspect`.

use std::time::Duration;

use lastword::{NewMessage, Store};

use super::harness::{Running, Shell, assert_has, history, lines};
use super::modes::{Mode, Server, apply, test_in_every_mode};

/// A topic that holds `count` messages for `keys` keys, never compacted.
fn written(mode: Mode, options: &str, count: usize, keys: usize) -> Shell {
    let shell = mode.with_topic(options);
    shell.write("in", lines(&history(count, keys)));
    shell.run("--no-compactor produce t in --batch 50").ok();
    shell
}

#[apply(test_in_every_mode)]
fn stats_draws_live_and_dead_shares_and_counts_truly(mode: Mode) {
    let shell = written(mode, "--set segment.bytes=4KiB", 1000, 20);
    let drawn = |shell: &Shell| shell.run("stats t").ok().lines().nth(3).unwrap().to_owned();
    assert_has(&drawn(&shell), &["1,000", "░│░", "█"]);
    assert_eq!(shell.total("segments"), shell.segments().len() as u64);
    assert!(shell.total("garbage_bytes") > shell.total("bytes") / 2);
    shell.run("stats").prints(&["could free", "1,000"]);
    assert_eq!(shell.run("stats --json").rows()[0]["topics"][0]["messages"], 1000);

    shell.run("compact t").ok();
    assert!(!drawn(&shell).contains('░'));
    assert_eq!(
        [shell.total("messages"), shell.total("end"), shell.total("garbage_bytes")],
        [20, 1000, 0]
    );
}

#[apply(test_in_every_mode)]
fn stats_gives_the_bytes_of_the_files_and_adds_up_its_queues(mode: Mode) {
    let shell = written(mode, "--queues 2 --set segment.bytes=4KiB", 300, 20);
    // A segment that a server appends to is padded until it is closed.
    shell.while_closed(|| ());
    let on_disk: u64 = shell.segments().iter().map(|file| file.metadata().unwrap().len()).sum();
    assert_eq!(shell.total("bytes"), on_disk);
    let topic = &shell.run("stats t --json").rows()[0];
    for figure in ["messages", "segments", "bytes", "garbage_bytes"] {
        assert_eq!(topic[figure], shell.total(figure), "{figure}");
    }
    assert!(topic["topic"] == "t" && topic["queues"][1]["queue"] == 1);
    let tombstones = history(300, 20).iter().filter(|sent| sent["value"].is_null()).count();
    assert_eq!(shell.total("tombstones"), tombstones as u64);
}

#[apply(test_in_every_mode)]
fn stats_shows_an_overdue_erasure_with_its_cause_until_it_is_done(mode: Mode) {
    let shell = written(mode, "", 100, 5);
    assert!(shell.queues()[0]["overdue_ms"].is_null());
    shell.run("topic alter t --set max.compaction.lag.ms=1").ok();
    shell.run("stats").prints(&["erasure overdue"]);
    let cause = if mode == Mode::Closed { "no process is writing" } else { "paused" };
    shell.run("stats t").prints(&["erasure is overdue by", cause]);
    assert!(shell.total("overdue_ms") > 0);
    shell.run("compact t").ok();
    assert!(shell.queues()[0]["overdue_ms"].is_null() && shell.total("erased_below") == 100);
}

#[apply(test_in_every_mode)]
fn stats_says_why_a_queue_is_not_compacted_yet(mode: Mode) {
    let shell = written(mode, "", 1000, 20);
    let (state, sentence) = match mode {
        Mode::Closed => ("not_running", "lastword compact"),
        Mode::Served | Mode::Remote => ("paused", "paused"),
    };
    let reasons = [
        ("min.cleanable.dirty.ratio=0.5", state, sentence),
        ("min.cleanable.dirty.ratio=1", "below_ratio", "below min.cleanable.dirty.ratio (1)"),
        ("min.compaction.lag.ms=1h", "inside_lag", "younger than min.compaction.lag.ms (1 h)"),
        ("cleanup.policy=delete", "off", "cleanup.policy"),
    ];
    for (setting, state, sentence) in reasons {
        shell.run(&format!("topic alter t --set {setting}")).ok();
        assert_eq!(shell.queues()[0]["compaction"], state);
        shell.run("stats t").prints(&[sentence]);
    }
}

#[cfg(unix)]
#[test]
fn stats_says_what_only_the_writing_process_knows() {
    let shell = written(Mode::Closed, "", 1000, 20);
    let says = |state: &str, sentence: &str| {
        assert_eq!(shell.queues()[0]["compaction"], state);
        shell.run("stats t").prints(&[sentence]);
    };
    let mut paused = shell.start("--no-compactor produce t --acks");
    paused.send(&lines(&history(1, 1)));
    paused.row();
    says("paused", "paused");
    assert_eq!(paused.signal("KILL").status, None);
    assert!(shell.path("store/status").exists());
    says("not_running", "no process is writing");

    let options = lastword::Store::options().config(|config| config.compaction_threads(0));
    let store = options.open(shell.path("store")).unwrap();
    let topic = store.topic("t").unwrap();
    says("due", "about to start");
    let (snapshot, mut looked) = (topic.snapshot().unwrap(), false);
    let compacted = topic.compact_with(|_| {
        if !std::mem::replace(&mut looked, true) {
            says("running", "being compacted now");
        }
        std::ops::ControlFlow::Continue(())
    });
    assert!(compacted.is_ok() && looked);
    store.maintain().unwrap();
    says("held_by_snapshot", "snapshot");
    drop(snapshot);
    store.close().unwrap();
    says("clean", "nothing to compact");
    assert!(!shell.path("store/status").exists());
}

#[apply(test_in_every_mode)]
fn compact_says_what_the_minimum_lag_held_back(mode: Mode) {
    let shell = written(mode, "--set min.compaction.lag.ms=1h", 100, 5);
    shell.run("compact t").prints(&["removed 0 messages", "min.compaction.lag.ms"]);
}

#[apply(test_in_every_mode)]
fn stats_shows_a_failing_queue_beside_the_sound_ones(mode: Mode) {
    let shell = written(mode, "--queues 2 --set segment.bytes=1KiB", 400, 20);
    shell.while_closed(|| std::fs::remove_file(&shell.segments()[0]).unwrap());
    let ended = shell.run("stats t --json");
    ended.fails(3, &["missing"]);
    let queues = &ended.printed()[0]["queues"];
    assert_eq!(queues[0]["compaction"], "failing");
    assert_has(queues[0]["why"].as_str().unwrap(), &["failing: ", ".seg", "missing"]);
    assert!(queues[1]["trouble"].is_null());
    assert!(!shell.run("consume t --queue 1").rows().is_empty());
}

#[apply(test_in_every_mode)]
fn stats_gives_each_reason_once_with_its_queues(mode: Mode) {
    let shell = mode.with_topic("--queues 7 --set routing=manual");
    shell.pipe(lines(&history(100, 5)), "--no-compactor produce t --queue 4").ok();
    shell.run("stats t").prints(&["queues 0-3, 5, 6: nothing", "queue 4: not compacted yet"]);
}

#[test]
fn stats_says_that_a_hosts_high_watermark_holds_a_queue_back() {
    let shell = Shell::with_topic("");
    let store = lastword::Store::open(shell.path("store")).unwrap();
    let topic = store.topic("t").unwrap();
    topic.queue(0).unwrap().replica().lead(1).unwrap();
    topic.put("k", "1").and(topic.put("k", "2")).unwrap();
    assert_eq!(shell.queues()[0]["compaction"], "above_high_watermark");
    shell.run("stats t").prints(&["above the host's high watermark"]);
}

#[apply(test_in_every_mode)]
fn colour_is_for_terminals_that_have_not_declined_it(mode: Mode) {
    let shell = written(mode, "", 100, 5);
    let coloured = |variables: &[(&str, &str)]| {
        let mut command = shell.command("stats t");
        command.envs(variables.iter().copied());
        Running::from(command).wait().ok().contains('\x1b')
    };
    assert!(!coloured(&[]));
    assert!(coloured(&[("CLICOLOR_FORCE", "1")]));
    assert!(!coloured(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]));
}

#[apply(test_in_every_mode)]
fn inspect_lists_batches_and_goes_on_past_a_damaged_one(mode: Mode) {
    let shell = written(mode, "--set compression.type=none", 150, 1000);
    let inspect = format!("inspect {}", shell.segments()[0].display());
    shell.run(&inspect).prints(&["0..50", "50..100", "100..150"]);

    shell.damage("value-00007");
    let ended = shell.run(&format!("{inspect} --json"));
    ended.fails(3, &["offsets 50..100"]);
    assert_eq!(ended.printed().len(), 2);

    shell.run("inspect in").fails(2, &["*.seg"]);
    shell.run("inspect missing.seg").fails(2, &["missing.seg"]);
    shell.write("empty.seg", "");
    shell.run("inspect empty.seg").fails(3, &["empty.seg"]);
}

#[apply(test_in_every_mode)]
fn stats_names_an_open_transaction_and_inspect_shows_its_marker(mode: Mode) {
    let shell = mode.with_topic("");
    shell.take_server().into_iter().for_each(Server::stop);
    let store = Store::open(shell.path("store")).unwrap();
    let queue = store.topic("t").unwrap().queue(0).unwrap();
    let producer = store.init_producer("importer", Duration::from_secs(600), None).unwrap();
    producer.add_queues([&queue]).unwrap();
    producer.submit(&queue, &[NewMessage::new("k", "v")], 0).unwrap().wait().unwrap();
    if mode != Mode::Closed {
        // A named producer's transaction stays open across a restart.
        store.close().unwrap();
        shell.start_server();
    }
    shell
        .run("stats t")
        .prints(&["stop at offset 0, because transaction", "producer \"importer\""]);
    let held = &shell.queues()[0];
    assert!(held["compaction"] == "held_by_transaction" && held["last_stable"] == 0, "{held}");
    assert!(held["held_by_transaction"]["producer"] == "importer" && held["messages"] == 0);
    assert!(shell.table().is_empty());

    match mode {
        Mode::Closed => producer.commit().and_then(|()| store.close()).unwrap(),
        _ => {
            shell.with_store(|store| store.producer("importer", producer.epoch()).commit().unwrap())
        }
    }
    assert!(shell.queues()[0]["held_by_transaction"].is_null() && shell.table().len() == 1);
    let segment =
        shell.segments().into_iter().find(|it| it.starts_with(shell.path("store/topics")));
    let batches = shell.run(&format!("inspect {} --json", segment.unwrap().display())).rows();
    assert!(batches.iter().all(|batch| batch["transaction"] == held["held_by_transaction"]["id"]));
    assert!(batches[0]["marker"].is_null() && batches[1]["marker"] == "committed");
}
