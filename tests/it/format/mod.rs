//! Format version 1, as it is stored in `tests/format-v1`: every release must read it like this.

mod generate;
mod v2;

use std::path::{Path, PathBuf};
use std::time::Duration;

use lastword::sim::{SimClock, SimDisk};
use lastword::{
    AppendOptions, Checkpoint, ErrorKind, GroupOffset, Header, Messages, NewMessage,
    ProducerSequence, Queue, ReadOptions, Role, Shipment, Store, Topic,
};

use crate::support::files_ending;
use crate::support::rig::{
    DAY, HOUR, Rig, config, messages, pairs, refused, stats, table, text, twin_of, value,
};

/// The time of the first append, and of all those after the clock had moved.
const START: i64 = 1_800_000_000_000;
const LATER: i64 = START + 2 * DAY.as_millis() as i64;
const PRODUCER: ProducerSequence = ProducerSequence { id: 11, epoch: 2, sequence: 0 };
/// Each setting that no other topic changes, and each of the store's.
const TOPIC_SETTINGS: &str = "cleanup.policy=compact,delete flush.ms=2 segment.ms=3
    min.cleanable.dirty.ratio=0.25 min.compaction.lag.ms=4 delete.retention.ms=5 retention.ms=none
    retention.bytes=6 max.message.bytes=7 producer.id.expiration.ms=8";
const STORE_SETTINGS: &str = "compaction.memory.bytes=1048576 compaction.threads=0
    compaction.bytes.per.second=9000000 unsynced.max.bytes=8000000 group.auto.create=true
    group.auto.create.on.commit=false group.auto.create.max=9 group.offsets.retention.ms=7000000000
    group.grace.ms=5000";

fn directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-v1")
}

fn repetitive() -> String {
    "again.".repeat(60)
}

fn large_value() -> String {
    "0123456789".repeat(6600)
}

fn load(disk: &SimDisk, from: &Path, relative: &Path) {
    for entry in std::fs::read_dir(from.join(relative)).unwrap().map(Result::unwrap) {
        let path = relative.join(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            disk.create_dir(&path).unwrap();
            load(disk, from, &path);
        } else {
            disk.write(&path, &std::fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}

/// A copy of the directory, opened at the time at which it was made.
fn stored() -> Rig {
    open_copy_of(&directory())
}

fn open_copy_of(directory: &Path) -> Rig {
    let (disk, clock) = (SimDisk::new(2), SimClock::new());
    clock.set_wall(LATER);
    load(&disk, directory, Path::new(""));
    let options = Store::options().disk(&disk).clock(&clock);
    let options = options.config(|config| config.compaction_threads(0));
    Rig { store: options.open("store").unwrap(), disk, clock, options }
}

fn checkpoint(rig: &Rig, file: &str) -> Checkpoint {
    Checkpoint::from_bytes(&rig.disk.read(file).unwrap()).unwrap()
}

fn resume(rig: &Rig, file: &str, queue: &Queue) -> lastword::Result<Messages> {
    let mut position = checkpoint(rig, file).get(queue.number()).unwrap();
    queue.read_from(&mut position, ReadOptions::default())
}

/// Checks a topic's settings and its messages, which are written as `offset:key=value`.
#[track_caller]
fn holds(rig: &Rig, name: &str, settings: &str, expected: &str) -> Topic {
    let topic = rig.store.topic(name).unwrap();
    assert_eq!(topic.config(), config(settings));
    let show = |message: lastword::Message| {
        let value = message.value().map(|value| format!("={}", text(Some(value))));
        format!("{}:{}{}", message.offset(), text(message.key()), value.unwrap_or_default())
    };
    let found: Vec<_> = topic.queues().unwrap().iter().flat_map(messages).map(show).collect();
    assert_eq!(found.join(" "), expected);
    topic
}

#[test]
fn every_byte_of_it_is_sound_and_its_indexes_are_usable() {
    let found = Store::options().verify(directory().join("store"), None).unwrap();
    assert!(found.is_sound() && found.rebuildable.is_empty(), "{found:?}");
    let rig = stored();
    let names = "compacted fields follower large lineage lz4 power-cut recovered repaired \
                 replicated settings sparse stopped t tasks unsynced zstd";
    assert_eq!(rig.store.topic_names().unwrap().join(" "), names);
    assert_eq!(files_ending(&rig.disk, ".idx").len(), 1);
    assert_ne!(stats(&rig.store.topic("compacted").unwrap().queue(0).unwrap()).index_bytes, 0);
}

#[test]
fn its_compacted_topic_has_its_gaps_its_horizons_and_its_checkpoints() {
    let (rig, long) = (stored(), repetitive());
    let settings = "segment.bytes=1KiB max.compaction.lag.ms=30d";
    let expected = format!("3:c=1 5:a=2 6:long={long} 7:b 8:d=1 9:c=2");
    let topic = holds(&rig, "compacted", settings, &expected);
    assert_eq!(table(&topic), pairs(&format!("a=2 c=2 d=1 long={long}")));
    let queue = topic.queue(0).unwrap();
    let stats = stats(&queue);
    assert_eq!((stats.end, stats.dropped_below, stats.erased_below), (10, 5, 9));
    assert_eq!(queue.offset_for_time(START + 1).unwrap(), Some(7));

    let resume = |file| resume(&rig, file, &queue);
    refused(resume("early.checkpoint"), ErrorKind::PositionLost, "tombstone");
    assert_eq!(resume("late.checkpoint").unwrap().get(0).unwrap().offset(), 9);
    // The kept tombstone has its own append time, though it shares a batch with older messages.
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 0);
    rig.clock.advance(DAY);
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 1);
}

#[test]
fn its_messages_have_every_field() {
    let found = messages(&stored().store.topic("fields").unwrap().queue(0).unwrap());
    let (some, now) = (|bytes: &'static [u8]| Some(bytes), LATER);
    let expected = [
        (some(b"all"), some(b"v"), 7, Some("tag"), Some(now + HOUR.as_millis() as i64), 3),
        (some(b""), some(b""), -1, None, None, 0),
        (some(b"\xff\x00"), some(b"\x80"), now, None, None, 0),
        (some(b"deleted"), None, now, None, None, 0),
        (None, some(b"keyless"), now, None, None, 0),
    ];
    let fields = found
        .iter()
        .map(|m| (m.key(), m.value(), m.timestamp(), m.tag(), m.expires(), m.headers().count()));
    assert_eq!(fields.collect::<Vec<_>>(), expected);
    let null = Header { name: b"null", value: None };
    assert!(found[0].headers().eq([Header::new("h", "1"), null, Header::new("h", "2")]));
}

#[test]
fn its_compressed_and_large_batches_read_back() {
    let rig = stored();
    for codec in ["lz4", "zstd"] {
        let settings = format!("compression.type={codec}");
        let topic = holds(&rig, codec, &settings, &format!("0:k={}", repetitive()));
        assert!(stats(&topic.queue(0).unwrap()).bytes < 300);
    }
    let topic = holds(&rig, "large", "", &format!("0:large={} 1:small=1", large_value()));
    assert_eq!(value(&topic, "small").as_deref(), Some("1"));
}

#[test]
fn its_split_and_merged_queues_make_one_table() {
    let topic = holds(&stored(), "lineage", "", "0:a=1 1:b=1 2:c=1 3:a=2 4:b");
    assert_eq!(table(&topic), pairs("a=2 c=1"));
    let (half, all) = (1 << 30, 1 << 31);
    let lineage =
        topic.lineage().unwrap().into_iter().map(|q| (q.parents, q.first_offset, q.hash_range));
    let expected = [
        (vec![], 0, 0..all),
        (vec![0], 3, 0..half),
        (vec![0], 3, half..all),
        (vec![1, 2], 4, 0..all),
    ];
    assert_eq!(lineage.collect::<Vec<_>>(), expected);

    let rig = stored();
    let saved = checkpoint(&rig, "lineage.checkpoint");
    assert_eq!(saved.topic_id(), topic.id());
    assert!(saved.positions().map(|it| (it.queue(), it.offset())).eq([
        (0, 3),
        (1, 4),
        (2, 3),
        (3, 5)
    ]));
    let export = rig.disk.read("lineage.export").unwrap();
    assert_eq!(rig.store.topic("lineage").unwrap().apply_lineage(&export).unwrap(), [0; 0]);
    let empty = Rig::new().store.create_topic("t", twin_of(&topic)).unwrap();
    empty.queue(0).unwrap().replica().follow(1).unwrap();
    assert_eq!(empty.apply_lineage(&export).unwrap(), [0]);
}

#[test]
fn its_replicated_queue_remembers_its_epochs_its_producer_and_its_host() {
    let rig = stored();
    let topic = holds(&rig, "replicated", "routing=manual", "1:a=1 2:b=1");
    refused(topic.queue(0), ErrorKind::NotFound, "no queue 0");
    let queue = topic.queue(7).unwrap();
    let (offsets, replica) = (queue.offsets().unwrap(), queue.replica());
    assert_eq!((offsets.start, offsets.end, offsets.written), (1, 3, 4));
    assert_eq!((replica.role(), replica.epoch()), (Role::Passive, 5));
    let host = replica.host_value().unwrap().unwrap();
    assert_eq!((&host.value[..], host.end), (&b"host"[..], 2));
    refused(replica.lead(5), ErrorKind::Fenced, "has had a leader");
    replica.lead(6).unwrap();
    assert_eq!(replica.end_of_epoch(3).unwrap().end, 2);
    let retry = AppendOptions::default().producer(PRODUCER);
    assert_eq!(queue.submit(&[NewMessage::new("a", "1")], retry).unwrap().offsets(), 1..2);

    let shipment = Shipment::from_bytes(&rig.disk.read("shipment").unwrap()).unwrap();
    assert_eq!((shipment.offsets(), shipment.epoch(), shipment.leader_start()), (1..4, 5, 1));
}

#[test]
fn its_hosts_bound_still_keeps_tombstones_and_its_dropped_queue_still_ends_positions() {
    let rig = stored();
    let topic = rig.store.topic("replicated").unwrap();
    let queue = topic.queue(7).unwrap();
    queue.replica().lead(6).unwrap();
    let deleted = queue.append(NewMessage::tombstone("a")).unwrap();
    queue.replica().set_high_watermark(6, deleted.offset + 1).unwrap();
    rig.clock.advance(2 * DAY);
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 0);
    queue.replica().set_tombstone_bound(None).unwrap();
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 1);

    let successor = topic.add_queue(0).unwrap();
    successor.append(NewMessage::new("a", "1")).unwrap();
    refused(resume(&rig, "dropped.checkpoint", &successor), ErrorKind::PositionLost, "were lost");
}

#[test]
fn its_sparse_copy_and_that_copys_shipment_know_the_leaders_gaps_and_its_loss() {
    let (rig, fresh) = (stored(), Rig::new());
    let (settings, a) = ("durability=buffered compression.type=lz4", repetitive());
    let installed = holds(&rig, "sparse", settings, &format!("0:a={a} 2:b=2"));
    let empty = fresh.store.create_topic("t", twin_of(&installed)).unwrap();
    let replica = empty.queue(0).unwrap().replica();
    replica.follow(1).unwrap();
    let export = Shipment::from_bytes(&rig.disk.read("sparse.shipment").unwrap()).unwrap();
    replica.install(export).unwrap().finish().unwrap();
    for topic in [installed, empty] {
        let queue = topic.queue(0).unwrap();
        assert_eq!(table(&topic), pairs(&format!("a={a} b=2")));
        assert_eq!(stats(&queue).end, 3 + (1 << 32));
        refused(resume(&rig, "lost.checkpoint", &queue), ErrorKind::PositionLost, "were lost");
        assert!(resume(&rig, "resumed.checkpoint", &queue).unwrap().is_caught_up());
    }
}

#[test]
fn its_stopped_compaction_knows_since_when_erasure_has_waited() {
    let rig = stored();
    let queue = rig.store.topic("stopped").unwrap().queue(0).unwrap();
    assert!(messages(&queue).iter().all(|message| message.timestamp() == LATER));
    assert_eq!(stats(&queue).overdue.unwrap().by, DAY);
}

#[test]
fn its_follower_knows_what_its_leader_did_and_takes_that_leaders_shipments() {
    let (rig, fresh) = (stored(), Rig::new());
    let shipment = |file| Shipment::from_bytes(&rig.disk.read(file).unwrap()).unwrap();
    let installed = holds(&rig, "follower", "", "4:a=3");
    let empty = fresh.store.create_topic("t", twin_of(&installed)).unwrap();
    let replica = empty.queue(0).unwrap().replica();
    replica.follow(1).unwrap();
    replica.install(shipment("export.shipment")).unwrap().finish().unwrap();
    for topic in [installed, empty] {
        let queue = topic.queue(0).unwrap();
        queue.replica().follow(1).unwrap();
        queue.replica().append(shipment("next.shipment")).unwrap().wait().unwrap();
        assert_eq!((table(&topic), stats(&queue).dropped_below), (pairs("a=3 b=1"), 3));
        assert_eq!(&queue.replica().host_value().unwrap().unwrap().value[..], b"host");
    }
}

#[test]
fn its_tasks_each_resume_in_their_own_share_of_a_merged_queue() {
    let topic = stored().store.topic("tasks").unwrap();
    let unread = [0, 1].map(|task| {
        let mut consumer = topic.consumer().task(task, 2).commit_to("tasks").open().unwrap();
        let mut keys = String::new();
        for _ in 0..3 {
            keys.extend(consumer.poll(100, Duration::ZERO).unwrap().iter().map(|m| text(m.key())));
        }
        keys
    });
    assert_eq!(unread, ["", "df"]);
}

#[test]
fn its_groups_and_its_settings_are_there() {
    let rig = stored();
    let config = rig.store.config();
    let settings = config.settings().into_iter().filter(|(name, _)| config.is_set(name));
    assert!(
        settings
            .map(|(name, value)| format!("{name}={value}"))
            .eq(STORE_SETTINGS.split_whitespace())
    );
    holds(&rig, "settings", TOPIC_SETTINGS, "");
    let groups = rig.store.groups().unwrap().into_iter().map(|it| (it.name, it.auto_created));
    let expected = [("by-hand", false), ("readers", true), ("tasks", true)];
    assert!(groups.eq(expected.map(|(name, auto)| (name.to_owned(), auto))));
    let readers = rig.store.group("readers").unwrap();
    let committed = [GroupOffset::new("compacted", 0, 9).metadata("note")];
    assert_eq!(readers.offsets().unwrap(), committed);
    readers.delete().unwrap();
    readers.apply(&rig.disk.read("readers.export").unwrap()).unwrap();
    assert_eq!(readers.offsets().unwrap(), committed);
}

#[test]
fn what_a_repair_a_power_cut_and_a_kill_left_in_it_is_understood() {
    let rig = stored();
    let stats = |topic: &Topic| stats(&topic.queue(0).unwrap());
    assert_eq!(stats(&holds(&rig, "repaired", "", "0:a=1 2:c=1")).set_aside.len(), 1);
    assert_eq!(stats(&holds(&rig, "power-cut", "durability=buffered", "0:a=1")).end, 1 + (1 << 32));
    holds(&rig, "recovered", "durability=buffered", "0:a=1");
    let rolled = format!("0:a={0} 1:b={0} 2:c={0}", repetitive());
    let unsynced = holds(&rig, "unsynced", "durability=interval segment.bytes=1KiB", &rolled);
    assert_eq!(stats(&unsynced).segments.len(), 2);
    let killed = holds(&rig, "t", "", "0:a=1 1:b=unclosed");
    assert_eq!(stats(&killed).recovery.unwrap().cut[0].bytes.end, 410);
    assert_eq!(killed.put("c", "1").unwrap().offset, 2);
}

#[test]
fn its_past_is_refused_where_it_was_compacted_and_known_from_the_upgrade_on() {
    let rig = stored();
    let topic = rig.store.topic("compacted").unwrap();
    topic.alter(|config| config.set("history.versions", "2")).unwrap();
    refused(topic.get_as_of("never", lastword::AsOf::Time(START - 1)), ErrorKind::HistoryLost, "");
    rig.clock.advance(DAY / 24);
    for key in ["a", "c", "c", "c"] {
        topic.put(key, "new").unwrap();
    }
    topic.compact().unwrap();
    let then = topic.get_as_of("a", lastword::AsOf::Time(LATER + 1)).unwrap();
    assert_eq!(then.unwrap().value(), Some(&b"2"[..]));
}
