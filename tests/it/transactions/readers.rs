//! Every way to read sees only what is committed.

use std::time::Duration;

use lastword::{AsOf, Condition, ErrorKind, TableEvent, Watch};

use super::*;

fn events(watch: &mut Watch) -> String {
    let word = |event| match event {
        TableEvent::Put(message) => shown([message]),
        TableEvent::Removed { key, .. } => format!("-{}", text(Some(&key))),
        _ => "|".into(),
    };
    let events = std::iter::from_fn(|| watch.poll(Duration::ZERO).unwrap());
    events.map(word).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_only_the_first_shows(rig: &Rig, topic: &Topic) {
    let (snapshot, queue) = (topic.snapshot().unwrap(), topic.queue(0).unwrap());
    let all =
        |messages: &mut dyn Iterator<Item = Result<Message>>| shown(messages.map(Result::unwrap));
    let polled = topic.consumer().open().unwrap().poll(100, Duration::ZERO).unwrap();
    let found = [
        ("get", shown(topic.get("k").unwrap())),
        ("latest", shown(topic.latest("k").unwrap())),
        ("get_many", shown(topic.get_many(&["k", "new"]).unwrap().into_iter().flatten())),
        ("as of", shown(topic.get_as_of("k", AsOf::Time(rig.store.now())).unwrap())),
        ("history", all(&mut topic.history("k").unwrap())),
        ("snapshot", shown(snapshot.get("k").unwrap())),
        ("scan", all(&mut snapshot.scan())),
        ("range", all(&mut snapshot.sorted())),
        ("reverse range", all(&mut snapshot.sorted().reverse())),
        ("view", shown(topic.view().unwrap().messages().unwrap())),
        ("watch", events(&mut topic.watch().open().unwrap()).replace(" |", "")),
        ("read", committed(&queue)),
        ("consumer", shown(polled.iter().map(|message| message.to_message()))),
    ];
    found.iter().for_each(|(way, found)| assert_eq!(found, "k=1", "{way}"));
    let (stats, counters) = (stats(&queue), &topic.counters().unwrap()[0]);
    let lag = topic.consumer().open().unwrap().lag().unwrap();
    assert_eq!(
        [queue.count(0..stats.end).unwrap(), stats.messages, counters.messages, lag],
        [1; 4]
    );
}

#[test]
fn a_committed_value_outlasts_an_aborted_and_an_undecided_one_through_compaction_and_reopens() {
    for settings in ["", "index.ordered=true", "history.versions=3", "compression.type=lz4"] {
        let mut rig = Rig::new();
        let mut topic = rig.topic(settings);
        let mut client = Client::new(&rig, "importer");
        client.send(&topic, "k=1").commit().unwrap();
        client.send(&topic, "k=2 new=2 k").abort().unwrap();
        client.send(&topic, "k=3 new=3");
        let steps: [fn(&mut Rig) -> Topic; 6] = [
            |rig| rig.store.topic("t").unwrap(),
            Rig::cut_power,
            reopen_without_indexes,
            |rig| rig.store.topic("t").inspect(|it| _ = it.compact().unwrap()).unwrap(),
            reopen_without_indexes,
            Rig::reopen,
        ];
        for step in steps {
            topic = step(&mut rig);
            assert_only_the_first_shows(&rig, &topic);
        }
        assert_eq!(read(&topic.queue(0).unwrap(), Isolation::Uncommitted), "k=1 k=3 new=3");
        client.reconnect(&rig);
        client.producer.commit().unwrap();
        assert_eq!(table(&topic), pairs("k=3 new=3"));
    }
}

#[test]
fn the_table_shows_what_is_committed_behind_an_open_transaction_and_the_log_decides_the_order() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=early b=early");
    write(&topic, "a=late");
    collect(&rig, &topic, "c=late").commit().unwrap();
    let before = topic.snapshot().unwrap();
    assert_eq!((value(&topic, "a"), committed(&queue)), (Some("late".into()), "".into()));
    client.producer.commit().unwrap();
    assert_eq!(scanned(before.scan()), pairs("a=late c=late"));
    assert_eq!(table(&topic), pairs("a=late b=early c=late"));

    let mut resumed = topic.consumer().checkpoint(before.checkpoint()).open().unwrap();
    assert_eq!(resumed.poll(100, Duration::ZERO).unwrap().len(), 4);
}

#[test]
fn a_watch_and_a_view_follow_commits_and_pass_over_aborts() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1");
    write(&topic, "b=1");
    let (mut watch, view) = (topic.watch().open().unwrap(), topic.view().unwrap());
    assert_eq!(events(&mut watch), "|");
    client.producer.commit().unwrap();
    client.send(&topic, "a b=2").abort().unwrap();
    collect(&rig, &topic, "b c=3").commit().unwrap();
    assert_eq!(events(&mut watch), "a=1 b=1 -b c=3");
    view.refresh().unwrap();
    assert_eq!(scanned(view.messages().unwrap().into_iter().map(Ok)), pairs("a=1 c=3"));
}

#[test]
fn a_condition_is_refused_while_its_key_is_undecided_and_ignores_what_was_aborted() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let (old, mut client) = (topic.put("a", "1").unwrap(), Client::new(&rig, "importer"));
    client.send(&topic, "a=2 b=2");
    let swap = || topic.append(message("a=3").when(Condition::Offset(old.offset)));
    let guarded = || {
        let mut transaction = collect(&rig, &topic, "c=3");
        transaction.check(&topic, "b", Condition::Absent);
        transaction.commit()
    };
    refused(swap(), ErrorKind::InUse, "not decided");
    refused(guarded(), ErrorKind::InUse, "not decided");
    topic.append(message("d=3").when(Condition::Absent)).unwrap();
    client.producer.abort().unwrap();
    swap().and(guarded()).unwrap();
    assert_eq!(table(&topic), pairs("a=3 c=3 d=3"));
}

#[test]
fn only_committed_values_expire_and_no_expiry_deletes_a_value_that_commits_later() {
    for commits in [false, true] {
        let rig = Rig::new();
        let topic = rig.topic("");
        let mut client = Client::new(&rig, "importer");
        write(&topic, "lasting=1");
        topic.append(message("brief=1").ttl(MINUTE)).unwrap();
        client.try_send(&topic, message("lasting=2").ttl(MINUTE), "lasting").unwrap();
        client.send(&topic, "brief=2");
        rig.pass(2 * MINUTE);
        assert_eq!(scanned(topic.snapshot().unwrap().scan()), pairs("lasting=1"));
        if commits { client.producer.commit() } else { client.producer.abort() }.unwrap();
        rig.pass(MINUTE);
        rig.pass(MINUTE);
        assert_eq!(table(&topic), pairs(if commits { "brief=2" } else { "lasting=1" }));
    }
}

#[test]
fn snapshots_of_several_topics_never_show_half_of_a_transaction() {
    let rig = Rig::threaded();
    let (topic, other) = (rig.topic("queues=2"), rig.store.create_topic("o", config("")).unwrap());
    let [a, b] = [0, 1].map(|queue| key_in(&topic, queue));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut client = Client::new(&rig, "importer");
            for n in (0..300).step_by(2) {
                let mut transaction = collect(&rig, &topic, &format!("{a}={n} {b}={n}"));
                transaction.put(&other, "x", n.to_string());
                transaction.commit().unwrap();
                client.send(&topic, &format!("{a}={} {b}={0}", n + 1));
                client.send(&other, &format!("x={}", n + 1)).commit().unwrap();
            }
        });
        while !writer.is_finished() {
            let both = rig.store.snapshots([&topic, &other]).unwrap();
            let [a, b, x] = [(0, &*a), (0, &b), (1, "x")]
                .map(|(topic, key)| both[topic].get(key).unwrap().map(|it| text(it.value())));
            assert!(a == b && b == x, "{a:?} {b:?} {x:?}");
        }
    });
    assert_eq!(table(&other), pairs("x=299"));
}
