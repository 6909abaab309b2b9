//! The types that a host sends between its nodes.

use lastword::{
    Checkpoint, Condition, Error, ErrorKind, Header, Message, NewMessage, OwnedMessage,
    StoreConfig, TopicConfig, TopicId,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::support::rig::{HOUR, Rig, config};

/// The value after a trip. No cut or flipped bit of its bytes makes decoding panic.
fn sent<T: Serialize + DeserializeOwned + std::fmt::Debug>(value: &T) -> T {
    let bytes = postcard::to_stdvec(value).unwrap();
    for at in 0..bytes.len() {
        assert!(postcard::from_bytes::<T>(&bytes[..at]).is_err());
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        _ = format!("{:?}", postcard::from_bytes::<T>(&flipped));
    }
    postcard::from_bytes(&bytes).unwrap()
}

#[test]
fn messages_and_errors_arrive_with_all_their_parts() {
    let rig = Rig::new();
    let (topic, headers) = (rig.topic(""), [Header::new("source", "feed")]);
    let new = NewMessage::new("a", "1").tag("t").headers(&headers).timestamp(-7).ttl(HOUR);
    let owned = [sent(&OwnedMessage::new(&new.when(Condition::Absent)))];
    assert_eq!((owned[0].key(), owned[0].has_condition()), (Some(&b"a"[..]), true));
    assert!(postcard::to_stdvec(&owned).unwrap().len() <= owned[0].size());
    let append = || OwnedMessage::lend_all(&owned, |messages| topic.append_batch(messages));
    assert_eq!(sent(&append().unwrap())[0].offset, 0);

    let stored: Message = topic.get("a").unwrap().unwrap();
    assert_eq!((stored.tag(), stored.timestamp(), stored.headers().count()), (Some("t"), -7, 1));
    assert!(stored.expires().is_some() && sent(&stored) == stored);
    let mut bytes = postcard::to_stdvec(&stored).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    assert!(postcard::from_bytes::<Message>(&bytes).is_err());

    let conflict = sent(&append().unwrap_err());
    assert_eq!(conflict.conflict().unwrap().message, Some(stored));
    assert_eq!(
        sent(&topic.queue(0).unwrap().read(9, Default::default()).unwrap_err()).end(),
        Some(1)
    );
    let checkpoint: Checkpoint = topic.snapshot().unwrap().checkpoint();
    assert_eq!(sent(&checkpoint), checkpoint);

    rig.disk.inject(lastword::sim::Fault::new(lastword::sim::Effect::Fail).always());
    let failed: Error = rig.store.create_topic("u", config("")).unwrap_err();
    assert_eq!(
        (sent(&failed).kind(), sent(&failed).to_string()),
        (ErrorKind::Io, failed.to_string())
    );
}

#[test]
fn settings_arrive_knowing_which_were_set() {
    let own = config("queues=3 durability=sync index.ordered=true").id(Some(TopicId(u128::MAX)));
    let own = own.with_defaults(config("retention.ms=none"));
    let arrived: TopicConfig = sent(&own);
    assert_eq!(arrived, own);
    let names = ["durability", "index.ordered", "retention.ms", "segment.ms"];
    assert_eq!(names.map(|name| arrived.is_set(name)), [true, true, false, false]);
    assert_eq!(sent(&config("segment.bytes=1")), config("segment.bytes=1"));

    let store = sent(&StoreConfig::default().num_partitions(1).group_auto_create(true));
    assert!(
        store.group_auto_create && store.is_set("num.partitions") && !store.is_set("group.names")
    );
}
