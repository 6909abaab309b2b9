//! Large stores in a process to which the system gives only 256 descriptors, or little memory.

use lastword::{CompactionStart, NewMessage, Store};

use crate::support::child;
use crate::support::rig::{config, offsets, stats, value};

/// In memory where there is room, since tens of thousands of syncs would prove nothing here.
fn scratch() -> tempfile::TempDir {
    let free_kib = || -> Option<u64> {
        let printed =
            std::process::Command::new("df").args(["-Pk", "/dev/shm"]).output().ok()?.stdout;
        String::from_utf8(printed).ok()?.lines().nth(1)?.split_whitespace().nth(3)?.parse().ok()
    };
    let in_memory = (free_kib() > Some(256 << 10)).then(|| tempfile::tempdir_in("/dev/shm").ok());
    in_memory.flatten().unwrap_or_else(|| tempfile::tempdir().unwrap())
}

/// Runs the calling test in a child with the limit, where `test` gets a way to open one store.
fn with_256_descriptors(test: fn(&dyn Fn() -> Store)) {
    if let Some(dir) = child::role() {
        let held: Vec<_> = (0..300).map_while(|_| std::fs::File::open(&dir).ok()).collect();
        assert!(held.len() < 256, "the limit is not in force");
        drop(held);
        test(&|| Store::options().compaction(CompactionStart::Paused).open(&dir).unwrap());
        return assert!(Store::options().verify(&dir, None).unwrap().is_sound());
    }
    let dir = scratch();
    let limit = ["sh", "-c", "ulimit -n 256 && exec \"$@\"", "sh"];
    child::passes(child::command(&limit, dir.path().to_str().unwrap()));
}

#[test]
fn a_thousand_queues_work_with_256_real_descriptors() {
    with_256_descriptors(|open| {
        let settings = config("queues=1000 routing=manual durability=buffered");
        let store = open();
        for queue in store.create_topic("t", settings).unwrap().queues().unwrap() {
            queue
                .append_batch(&[NewMessage::new("k", "old"), NewMessage::new("k", "new")])
                .unwrap();
        }
        store.close().unwrap();
        let topic = open().topic("t").unwrap();
        topic.compact().unwrap();
        for queue in topic.queues().unwrap() {
            assert_eq!(offsets(&queue), [1]);
            assert_eq!(queue.get("k").unwrap().unwrap().value(), Some(&b"new"[..]));
        }
    });
}

#[test]
fn ten_thousand_segments_work_with_256_real_descriptors() {
    with_256_descriptors(|open| {
        let (store, padded) = (open(), |number: u32| format!("{number:600}"));
        let topic =
            store.create_topic("t", config("segment.bytes=1KiB durability=buffered")).unwrap();
        (0..10_000)
            .for_each(|number| _ = topic.put((number % 20).to_string(), padded(number)).unwrap());
        store.close().unwrap();
        let topic = open().topic("t").unwrap();
        let queue = topic.queue(0).unwrap();
        assert_eq!((stats(&queue).segments.len(), offsets(&queue).len()), (10_000, 10_000));
        assert_eq!(value(&topic, "7"), Some(padded(9987)));
        topic.compact().unwrap();
        assert_eq!(offsets(&queue), (9980..10_000).collect::<Vec<_>>());
    });
}

/// The memory that this process has touched, apart from files.
#[cfg(target_os = "linux")]
fn anonymous_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// The keys take 10 MB, and the small budget holds about 120 of them.
#[cfg(target_os = "linux")]
#[test]
fn a_segment_with_more_keys_than_the_budget_holds_is_compacted_within_it() {
    let open = |dir: &str, budget| {
        let options = Store::options().compaction(CompactionStart::Paused);
        options.config(move |config| config.compaction_memory_bytes(budget)).open(dir).unwrap()
    };
    if let Some(role) = child::role() {
        let (budget, dir) = role.split_once(' ').unwrap();
        let topic = open(dir, budget.parse().unwrap()).topic("t").unwrap();
        let (before, mut most) = (anonymous_kib(), 0);
        let report = topic.compact_with(|_| {
            most = anonymous_kib().max(most);
            std::ops::ControlFlow::Continue(())
        });
        assert_eq!(report.unwrap().messages_removed, 10_000);
        return println!("\ngrowth={}", most.saturating_sub(before));
    }
    let growth_kib = |budget: u64| -> u64 {
        let scratch = scratch();
        let dir = scratch.path().to_str().unwrap();
        let store = open(dir, budget);
        let topic = store.create_topic("t", config("durability=buffered")).unwrap();
        let padding = ".".repeat(1019);
        let keys: Vec<_> = (0..10_000).map(|key| format!("{key:05}{padding}")).collect();
        let round: Vec<_> = keys.iter().map(|key| NewMessage::new(key, "")).collect();
        (0..2).for_each(|_| _ = topic.append_batch(&round).unwrap());
        assert_eq!(stats(&topic.queue(0).unwrap()).segments.len(), 1);
        store.close().unwrap();
        let printed = child::passes(child::command(&[], &format!("{budget} {dir}")));
        printed.lines().find_map(|line| line.strip_prefix("growth=")).unwrap().parse().unwrap()
    };
    // Beside the budget there are the 2 MiB of output that are written at once.
    let (tight, ample) = (growth_kib(128 << 10), growth_kib(128 << 20));
    assert!(tight < 6 << 10 && ample > 9 << 10, "{tight} KiB and {ample} KiB");
}
