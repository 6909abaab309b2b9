//! Opens a store whose files were changed, and uses it. Any error may come, but no panic, no hang,
//! and no use of a mapping that would raise a signal.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use lastword::sim::{Keep, SimClock, SimDisk};
use lastword::{
    AppendOptions, AsOf, Compression, Durability, Error, ErrorKind, Header, NewMessage, OpenOptions,
    ProducerSequence, Queue, ReadOptions, RepairMode, Result, Store, Topic, TopicConfig,
};
use libfuzzer_sys::arbitrary::Unstructured;

const KEYS: u8 = 12;

/// The same store after a close, after a kill, and after a power cut that leaves it to its journal.
static ORIGINALS: LazyLock<[SimDisk; 3]> = LazyLock::new(|| {
    let (disk, clock) = (SimDisk::new(0), SimClock::default());
    let store = options(&disk, &clock).open("store").unwrap();
    fill(&store).unwrap();
    let (killed, cut) = (disk.fork(0), disk.fork(0));
    cut.cut_power(Keep::Nothing);
    store.close().unwrap();
    [disk, killed, cut]
});

fn options(disk: &SimDisk, clock: &SimClock) -> OpenOptions {
    Store::options().disk(disk).clock(clock).config(|config| config.compaction_threads(0))
}

fn fill(store: &Store) -> Result<()> {
    let config = TopicConfig::default().segment_bytes(1024);
    let topic = store.create_topic("topic", config.durability(Durability::Buffered))?;
    let headers = [Header::new("name", "value")];
    for (round, codec) in (0..).zip([Compression::None, Compression::Lz4, Compression::None]) {
        topic.alter(|config| {
            (config.compression, config.index_ordered) = (codec, round != 0);
            config.history_versions = 1 + u32::from(round / 2);
            Ok(())
        })?;
        for key in round..KEYS {
            let (key, value) = ([key], [round; 60]);
            let message = NewMessage::new(&key, &value).tag("tag").headers(&headers);
            topic.append(message.ttl(Duration::from_secs(u64::from(key[0]) * 3600 + 1)))?;
        }
        topic.delete([KEYS - 1 - round])?;
        topic.get([0])?;
        match round {
            0 => _ = topic.compact()?,
            1 => _ = topic.split(0)?,
            _ => store.flush()?,
        }
    }
    let mut transaction = store.transaction();
    transaction.put(&topic, [2], "committed").delete(&topic, [3]);
    transaction.commit()?;
    let queue = topic.queue_for([4])?;
    for name in ["aborted", "open"] {
        let producer = store.init_producer(name, Duration::from_secs(60), None)?;
        producer.add_queues([&queue])?;
        producer.submit(&queue, &[NewMessage::new(&[4], name)], 0)?.wait()?;
        if name == "aborted" {
            producer.abort()?;
        }
    }
    let producer =
        AppendOptions::default().producer(ProducerSequence { id: 1, epoch: 0, sequence: 0 });
    topic.queue_for([1])?.submit(&[NewMessage::new(&[1], "last")], producer).map(drop)
}

/// Changes one file as the input says.
fn mutate(disk: &SimDisk, input: &mut Unstructured<'_>) -> Option<()> {
    let mut files = disk.files();
    files.retain(|path| !path.ends_with("reserve") && !path.ends_with("lock"));
    let (path, other) = (input.choose(&files).ok()?, input.choose(&files).ok()?);
    let mut bytes = disk.read(path).unwrap();
    let (how, at): (u8, u16) = input.arbitrary().ok()?;
    let at = usize::from(at) % (bytes.len().min(2048) + 1);
    let patch = input.bytes(usize::from(how >> 4) % 10 + 1).ok()?;
    match how % 8 {
        0 => return disk.remove(path).ok(),
        1 => bytes = disk.read(other).unwrap(),
        2 => bytes.truncate(at),
        3 => _ = bytes.splice(at..bytes.len().min(at + 1), patch.iter().copied()),
        _ => bytes[at..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = *new),
    }
    if how & 8 == 0 {
        let grown = bytes.len() as i64 - disk.read(path).unwrap().len() as i64;
        lastword::fuzzing::reseal(&mut bytes, if how % 8 == 3 { grown } else { 0 });
    }
    disk.write(path, &bytes).ok()
}

/// The engine contains a compaction's panic, which must not hide one here.
fn allow<T>(result: Result<T>) -> Option<T> {
    result
        .inspect_err(|error: &Error| assert_ne!(error.kind(), ErrorKind::Panicked, "{error}"))
        .ok()
}

fn read_all(queue: &Queue) -> Result<()> {
    let mut position = queue.position(0)?;
    loop {
        let from = position.offset();
        let read = queue.read_from(&mut position, ReadOptions::default().max_messages(7))?;
        for message in &read {
            assert!((from..position.offset()).contains(&message.offset()));
            _ = (message.tag(), message.timestamp(), message.expires(), message.headers().count());
        }
        if read.is_caught_up() {
            return Ok(());
        }
        assert!(position.offset() > from, "a read does not advance");
    }
}

fn look(topic: &Topic) {
    for queue in allow(topic.queues()).unwrap_or_default() {
        allow(read_all(&queue));
        allow(queue.count(3..20));
        allow(queue.offset_for_time(1));
    }
    (0..KEYS).for_each(|key| _ = allow(topic.get([key])));
    allow(topic.snapshot().and_then(|table| table.scan().try_for_each(|found| found.map(drop))));
    allow(topic.snapshot().and_then(|table| table.sorted().reverse().try_for_each(|it| it.map(drop))));
    allow(topic.history([3]).and_then(|mut history| history.try_for_each(|it| it.map(drop))));
    allow(topic.get_as_of([3], AsOf::Time(0)));
    allow(topic.stats());
}

fn exercise(disk: &SimDisk, clock: &SimClock) -> Option<()> {
    let store = allow(options(disk, clock).open("store"))?;
    let topic = allow(store.topic("topic"))?;
    look(&topic);
    allow(topic.put([1], "new"));
    allow(topic.delete([2]));
    clock.advance(Duration::from_secs(4 * 3600));
    allow(store.maintain());
    allow(topic.compact());
    allow(topic.merge(1, 2));
    look(&topic);
    allow(store.close())
}

/// Whatever a repair accepts is sound afterwards, and can be read to its end.
fn repair(disk: &SimDisk, clock: &SimClock) -> Option<()> {
    let options = options(disk, clock);
    allow(options.repair("store", None, RepairMode::Apply))?;
    let found = options.verify("store", None).unwrap();
    assert!(found.is_sound(), "{found:?}");
    let topic = options.open("store").unwrap().topic("topic").unwrap();
    // Horizons that were changed under a right checksum may still turn a position away.
    for error in topic.queues().unwrap().iter().filter_map(|queue| read_all(queue).err()) {
        assert!(matches!(error.kind(), ErrorKind::PositionLost | ErrorKind::BeyondEnd), "{error}");
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = Unstructured::new(input);
    let (disk, clock) = (input.choose(&*ORIGINALS).unwrap().fork(0), SimClock::default());
    while mutate(&disk, &mut input).is_some() {}
    let repaired = disk.fork(0);
    exercise(&disk, &clock);
    repair(&repaired, &clock);
    assert_eq!(disk.violations(), [""; 0]);
});
