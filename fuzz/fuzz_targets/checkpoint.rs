//! A checkpoint or a watch token, which comes from the application, and reading on from it.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use lastword::sim::{SimClock, SimDisk};
use lastword::{
    Checkpoint, ErrorKind, ReadOptions, Store, Topic, TopicConfig, TopicId, WatchToken,
};

static TOPIC: LazyLock<Topic> = LazyLock::new(|| {
    let options = Store::options().disk(&SimDisk::new(0)).clock(&SimClock::default());
    let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
    let config = TopicConfig::default().queues(2).id(Some(TopicId(0)));
    let topic = store.create_topic("topic", config).unwrap();
    for index in 0..40u8 {
        topic.put([index % 16], [index]).unwrap();
    }
    topic.compact().unwrap();
    topic
});

/// The start of the content of this topic's tokens: its id, and the hash of a filter.
static TOKEN_ORIGIN: LazyLock<Vec<u8>> =
    LazyLock::new(|| TOPIC.watch().open().unwrap().token().to_bytes()[16..40].to_vec());

fn resume_watch(input: &[u8]) {
    _ = WatchToken::from_bytes(input);
    let bytes = lastword::fuzzing::frame(*b"LWwt", &[&TOKEN_ORIGIN[..], input].concat());
    let Ok(token) = WatchToken::from_bytes(&bytes) else { return };
    assert_eq!(WatchToken::from_bytes(&token.to_bytes()).unwrap().to_bytes(), token.to_bytes());
    match TOPIC.watch().resume(token).open() {
        Ok(mut watch) => while watch.poll(Duration::ZERO).unwrap().is_some() {},
        Err(error) => assert_eq!(error.kind(), ErrorKind::PositionLost),
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    resume_watch(input);
    _ = Checkpoint::from_bytes(input);
    let Ok(checkpoint) = Checkpoint::from_bytes(&lastword::fuzzing::frame(*b"LWcp", input)) else {
        return;
    };
    assert_eq!(Checkpoint::from_bytes(&checkpoint.to_bytes()).unwrap(), checkpoint);
    for mut position in checkpoint.positions() {
        let from = position.offset();
        let queue = TOPIC.queue(position.queue() % 2).unwrap();
        match queue.read_from(&mut position, ReadOptions::default()) {
            Ok(read) => assert!(read.iter().all(|message| message.offset() >= from)),
            Err(error) => assert!(matches!(
                error.kind(),
                ErrorKind::InvalidInput | ErrorKind::PositionLost | ErrorKind::BeyondEnd
            )),
        }
    }
});
