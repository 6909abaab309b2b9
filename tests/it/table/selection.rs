//! Reading only some of a topic's queues.

use std::time::Duration;

use lastword::{ErrorKind, TopicConfig, Watch};

use super::*;

fn events(watch: &mut Watch) -> Vec<String> {
    std::iter::from_fn(|| watch.poll(Duration::ZERO).unwrap()).map(|it| word(&it)).collect()
}

#[test]
fn selections_share_a_table_between_them_and_their_tokens_split_and_combine() {
    let rig = Rig::new();
    let topic = rig.store.create_topic("t", TopicConfig::default().queues(3)).unwrap();
    let put_all = |value| (0..30).for_each(|key| _ = topic.put(key.to_string(), value).unwrap());
    put_all("old");
    let [left, right] = topic.split(1).unwrap();
    put_all("new");
    let halves = [vec![0, 2], vec![1, left, right]];
    for half in &halves {
        let is_inside = |it: &Result<Message>| half.contains(&it.as_ref().unwrap().queue());
        let selection = topic.select(half.clone());
        let expected = words(topic.snapshot().unwrap().sorted().filter(is_inside));
        assert!(!expected.is_empty());
        assert_eq!(words(selection.sorted().unwrap()), expected);
        let expected = words(topic.snapshot().unwrap().scan().filter(is_inside));
        assert_eq!(words(selection.scan().unwrap()), expected);
    }
    assert_eq!(topic.select([1, left]).scan().unwrap_err().kind(), ErrorKind::InvalidInput);

    let mut watches = halves.clone().map(|half| topic.select(half).watch().open().unwrap());
    assert_eq!(watches.iter_mut().flat_map(events).filter(|it| it != "|").count(), 30);
    let mut token = watches[0].token();
    token.combine(&watches[1].token()).unwrap();
    let queue = topic.delete("7").unwrap().queue;
    assert_eq!(events(&mut topic.watch().resume(token.clone()).open().unwrap()), ["-7", "|"]);
    for half in [vec![0], vec![1, 2, left, right]] {
        let mut token = token.clone();
        token.retain(|it| half.contains(&it));
        let expected: &[_] = if half.contains(&queue) { &["-7", "|"] } else { &["|"] };
        assert_eq!(events(&mut topic.select(half).watch().resume(token).open().unwrap()), expected);
    }
}
