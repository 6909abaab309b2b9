//! Makes `tests/format-v1`. Once the format is released, that directory must never change.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use lastword::sim::Keep;
use lastword::{AppendOptions, GroupOffset, Header, NewMessage, RepairMode, Topic, TopicId};

use super::{PRODUCER, START, STORE_SETTINGS, TOPIC_SETTINGS, directory, large_value, repetitive};
use crate::support::rig::{DAY, HOUR, Rig, config, fill, twin_of, write};
use crate::support::{files_holding, tamper};

fn create(rig: &Rig, name: &str, settings: &str) -> Topic {
    rig.store.create_topic(name, config(settings)).unwrap()
}

/// Stores the place of a reader who has read all of `topic`.
fn save(rig: &Rig, file: &str, topic: &Topic) {
    rig.disk.write(file, &topic.snapshot().unwrap().checkpoint().to_bytes()).unwrap();
}

/// Rewritten segments with gaps, a dropped tombstone and a kept one, and a key index.
fn compacted(rig: &Rig) {
    let topic = create(rig, "compacted", "segment.bytes=1KiB max.compaction.lag.ms=30d");
    write(&topic, "a=1 gone=1 b=1 c=1");
    save(rig, "early.checkpoint", &topic);
    write(&topic, &format!("gone a=2 long={}", repetitive()));
    rig.clock.advance(2 * DAY);
    write(&topic, "b d=1");
    topic.compact().unwrap();
    save(rig, "late.checkpoint", &topic);
    write(&topic, "c=2");
}

fn fields(rig: &Rig) {
    let headers =
        [Header::new("h", "1"), Header { name: b"null", value: None }, Header::new("h", "2")];
    let messages = [
        NewMessage::new("all", "v").tag("tag").headers(&headers).timestamp(7).ttl(HOUR),
        NewMessage::new("", "").timestamp(-1),
        NewMessage::new(b"\xff\x00", b"\x80"),
        NewMessage::tombstone("deleted"),
        NewMessage::from_parts(None, Some(b"keyless")),
    ];
    create(rig, "fields", "cleanup.policy=delete").append_batch(&messages).unwrap();
}

/// Both codecs, and an append that is stored in pieces and earns an offset index.
fn sizes(rig: &Rig) {
    for codec in ["lz4", "zstd"] {
        create(rig, codec, &format!("compression.type={codec}")).put("k", repetitive()).unwrap();
    }
    let large = large_value();
    let pieces = [NewMessage::new("large", &large), NewMessage::new("small", "1")];
    create(rig, "large", "").append_batch(&pieces).unwrap();
}

fn lineage(rig: &Rig) {
    let topic = create(rig, "lineage", "");
    write(&topic, "a=1 b=1 c=1");
    topic.split(0).unwrap();
    write(&topic, "a=2");
    topic.merge(1, 2).unwrap();
    write(&topic, "b");
    rig.disk.write("lineage.export", &topic.export_lineage().unwrap()).unwrap();
    save(rig, "lineage.checkpoint", &topic);
}

fn settings(rig: &Rig) {
    create(rig, "settings", TOPIC_SETTINGS);
    let pairs = STORE_SETTINGS.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    rig.store
        .alter(|config| { pairs }.try_for_each(|(name, value)| config.set(name, value)))
        .unwrap();
}

/// A follower that has installed a copy of a compacted leader, and that leader's shipments.
fn follower(rig: &Rig) {
    let elsewhere = Rig::new();
    elsewhere.clock.set_wall(START);
    let topic = elsewhere.store.create_topic("t", config("").id(Some(TopicId(7)))).unwrap();
    let (queue, leader) = (topic.queue(0).unwrap(), topic.queue(0).unwrap().replica());
    let commit = |batch| {
        write(&topic, batch);
        leader.set_high_watermark(1, queue.offsets().unwrap().written).unwrap();
    };
    let copy = rig.store.create_topic("follower", twin_of(&topic)).unwrap();
    let replica = copy.queue(0).unwrap().replica();
    leader.lead(1).and(replica.follow(1)).unwrap();
    commit("gone=1 a=1");
    replica.append(leader.fetch(0, 1 << 20).unwrap()).unwrap().wait().unwrap();
    commit("gone");
    elsewhere.clock.advance(2 * DAY);
    let options = AppendOptions::default().producer(PRODUCER).host_value(b"host");
    queue.submit(&[NewMessage::new("a", "2")], options).unwrap().wait().unwrap();
    commit("a=3");
    topic.compact().unwrap();
    let export = leader.export(1 << 20).unwrap();
    rig.disk.write("export.shipment", &export.to_bytes()).unwrap();
    replica.install(export).unwrap().finish().unwrap();
    commit("b=1");
    rig.disk.write("next.shipment", &leader.fetch(5, 1 << 20).unwrap().to_bytes()).unwrap();
}

/// A copy of a leader that lost messages: gaps in a compressed batch, a batch with no messages, and
/// the loss in a shipment and in positions.
fn sparse(rig: &Rig) {
    let mut elsewhere = Rig::new();
    elsewhere.clock.set_wall(rig.clock.wall());
    let settings = config("durability=buffered compression.type=lz4").id(Some(TopicId(8)));
    let topic = elsewhere.store.create_topic("t", settings).unwrap();
    write(&topic, &format!("a={} b=1 b=2", repetitive()));
    elsewhere.store.flush().unwrap();
    write(&topic, "lost=1");
    save(rig, "lost.checkpoint", &topic);
    let topic = elsewhere.cut_power();
    topic.compact().unwrap();
    save(rig, "resumed.checkpoint", &topic);
    let leader = topic.queue(0).unwrap().replica();
    leader.lead(1).unwrap();
    let export = leader.export(1 << 20).unwrap();
    rig.disk.write("sparse.shipment", &export.to_bytes()).unwrap();
    let replica = rig.store.create_topic("sparse", settings).unwrap().queue(0).unwrap().replica();
    replica.follow(1).unwrap();
    replica.install(export).unwrap().finish().unwrap();
}

/// A compaction that was stopped when only the manifest still knew since when erasure had waited.
fn stopped(rig: &Rig) {
    let topic = rig.store.topic("stopped").unwrap();
    fill(&topic, 0..40, 1);
    fill(&topic, 35..40, 2);
    let begun = |_| match files_holding(&rig.disk, b"round-0").is_empty() {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };
    topic.compact_with(begun).unwrap_err();
}

/// A group in which one of two tasks has read its share of a merged queue.
fn tasks(rig: &Rig) {
    let topic = create(rig, "tasks", "queues=2");
    topic.merge(0, 1).unwrap();
    write(&topic, "a=1 b=1 c=1 d=1 e=1 f=1");
    let mut first = topic.consumer().task(0, 2).commit_to("tasks").open().unwrap();
    while !first.poll(100, Duration::ZERO).unwrap().is_caught_up() {}
    first.commit().unwrap();
    first.close().unwrap();
}

/// Queues added and dropped, a trim, and all that a broker stores.
fn replicated(rig: &Rig) {
    let topic = create(rig, "replicated", "routing=manual");
    let queue = topic.add_queue(7).unwrap();
    topic.queue(0).unwrap().append(NewMessage::new("dropped", "1")).unwrap();
    save(rig, "dropped.checkpoint", &topic);
    topic.drop_queue(0).unwrap();
    let replica = queue.replica();
    let send = |key: &str, options| queue.submit(&[NewMessage::new(key, "1")], options)?.wait();
    replica.lead(3).unwrap();
    send("trimmed", AppendOptions::default()).unwrap();
    send("a", AppendOptions::default().producer(PRODUCER).host_value(b"host")).unwrap();
    replica.lead(5).unwrap();
    ["b", "uncommitted"].iter().for_each(|key| send(key, AppendOptions::default()).unwrap());
    replica.set_high_watermark(5, 3).unwrap();
    replica.set_tombstone_bound(Some(2)).unwrap();
    queue.trim(1).unwrap();
    rig.disk.write("shipment", &replica.fetch(1, 1 << 20).unwrap().to_bytes()).unwrap();
}

fn groups(rig: &Rig) {
    rig.store.group("by-hand").unwrap().create().unwrap();
    let deleted = rig.store.group("deleted").unwrap();
    deleted.commit(&[GroupOffset::new("compacted", 0, 3)]).and(deleted.delete()).unwrap();
    let readers = rig.store.group("readers").unwrap();
    readers.commit(&[GroupOffset::new("compacted", 0, 9).metadata("note")]).unwrap();
    rig.disk.write("readers.export", &readers.export().unwrap()).unwrap();
}

/// What a repair, a recovery and a power cut leave.
fn mishaps(rig: &mut Rig) {
    let repaired = create(rig, "repaired", "");
    ["a=1", "b=flipped", "c=1"].iter().for_each(|batch| write(&repaired, batch));
    create(rig, "t", "");
    create(rig, "power-cut", "durability=buffered");
    rig.store.close().unwrap();
    tamper(&rig.disk, &files_holding(&rig.disk, b"flipped")[0], |bytes| {
        let at = bytes.windows(7).position(|window| window == b"flipped").unwrap();
        bytes[at] ^= 1;
    });
    rig.options.repair("store", Some("repaired"), RepairMode::Apply).unwrap();

    rig.open();
    write(&create(rig, "recovered", "durability=buffered"), "a=1");
    rig.disk.kill();

    rig.open();
    let relaxed = rig.store.topic("power-cut").unwrap();
    write(&relaxed, "a=1");
    rig.store.flush().unwrap();
    write(&relaxed, "lost=1");
    rig.disk.cut_power(Keep::Nothing);
    rig.open();
}

/// Leaves the store not closed, with a torn tail, a group in use, and unsynced segments that no
/// manifest lists.
fn kill(rig: &mut Rig) {
    let killed = rig.reopen();
    ["a=1", "b=unclosed"].iter().for_each(|batch| write(&killed, batch));
    let unsynced = create(rig, "unsynced", "durability=interval segment.bytes=1KiB");
    ["a", "b", "c"].iter().for_each(|key| _ = unsynced.put(key, repetitive()).unwrap());
    let _in_use = rig.store.group("by-hand").unwrap().hold().unwrap();
    rig.disk.kill();
    tamper(&rig.disk, &files_holding(&rig.disk, b"unclosed")[0], |bytes| bytes[400..410].fill(1));
}

#[test]
#[ignore = "it replaces tests/format-v1"]
fn the_stored_directory_is_made_anew() {
    let mut rig = Rig::new();
    rig.clock.set_wall(START);
    mishaps(&mut rig);
    fill(&create(&rig, "stopped", "segment.bytes=1KiB max.compaction.lag.ms=1d"), 0..10, 0);
    for make in [compacted, stopped, fields, sizes, lineage, replicated, follower, sparse] {
        make(&rig);
    }
    [groups, tasks, settings].iter().for_each(|make| make(&rig));
    kill(&mut rig);
    save_files(&rig, &directory());
}

pub(super) fn save_files(rig: &Rig, directory: &Path) {
    _ = std::fs::remove_dir_all(directory.join("store"));
    for path in rig.disk.files().iter().filter(|path| !path.ends_with("reserve")) {
        let target = directory.join(path.strip_prefix(Path::new("/")).unwrap());
        std::fs::create_dir_all(target.parent().unwrap()).unwrap();
        std::fs::write(target, rig.disk.read(path).unwrap()).unwrap();
    }
}
