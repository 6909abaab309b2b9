//! Why a key was removed, as watches and views tell it.

use std::ops::ControlFlow;
use std::sync::mpsc;
use std::time::Duration;

use lastword::RemovalReason::{self, *};
use lastword::{NewMessage, TableEvent};

use crate::support::rig::*;

fn removals(events: impl Iterator<Item = TableEvent>) -> Vec<(String, RemovalReason)> {
    let removal = |event| match event {
        TableEvent::Removed { key, reason, .. } => Some((text(Some(&key)), reason)),
        _ => None,
    };
    let mut all: Vec<_> = events.filter_map(removal).collect();
    all.sort_by_key(|(key, _)| key.clone());
    all
}

fn named<const N: usize>(all: [(&str, RemovalReason); N]) -> [(String, RemovalReason); N] {
    all.map(|(key, reason)| (key.into(), reason))
}

#[test]
fn a_watch_tells_a_delete_from_an_expiry_a_trim_and_a_change_of_tag() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let red = |key| NewMessage::new(key, "1").tag("red");
    topic.append_batch(&[red("a"), red("b"), red("c").ttl(HOUR), red("d")]).unwrap();
    let mut watch = topic.watch().tag("red").open().unwrap();
    queue.trim(1).unwrap();
    write(&topic, "b d=2");
    rig.pass(HOUR);
    let events = std::iter::from_fn(|| watch.poll(Duration::ZERO).unwrap());
    assert_eq!(
        removals(events),
        named([("a", Trimmed), ("b", Deleted), ("c", Expired), ("d", TagChanged)])
    );
}

#[test]
fn a_view_that_rebuilds_tells_as_much_as_the_log_still_does() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("delete.retention.ms=1h");
    write(&topic, "a=1 b=1 c=1");
    topic.append(NewMessage::new("d", "1").ttl(2 * HOUR)).unwrap();
    let (view, (sender, events)) = (topic.view().unwrap(), mpsc::channel());
    let tell = move |event: &TableEvent| {
        sender.send(event.clone()).unwrap();
        ControlFlow::Continue(())
    };
    view.listen(tell).unwrap();
    queue.trim(1).unwrap();
    write(&topic, "b");
    rig.pass(2 * HOUR);
    write(&topic, "c");
    view.refresh().unwrap();
    assert_eq!(
        removals(events.try_iter()),
        named([("a", Trimmed), ("b", Unknown), ("c", Deleted), ("d", Expired)])
    );
}
