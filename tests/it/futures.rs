//! The futures for an async host: they wake when they should, never block, and are safe to drop.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{
    AckMode, AsyncConsumer, Condition, ErrorKind, GroupOffset, Header, NewMessage, OpenMode,
    Outcome, Polled, Reads, Seek, TableEvent, Topic,
};

use crate::support::rig::*;

struct Signal(AtomicBool, Thread);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
        self.1.unpark();
    }
}

/// A future as a runtime holds it: after the first time it is polled only when it was woken.
struct Task<'a, T>(Pin<Box<dyn Future<Output = T> + Send + 'a>>, Arc<Signal>);

impl<'a, T> Task<'a, T> {
    fn new(future: impl Future<Output = T> + Send + 'a) -> Self {
        Self(Box::pin(future), Arc::new(Signal(true.into(), thread::current())))
    }

    fn poll(&mut self) -> Option<T> {
        let waker = self.1.0.swap(false, Ordering::SeqCst).then(|| Waker::from(self.1.clone()))?;
        match self.0.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    /// In a store with no threads, its result once all work is done. `None` if it still waits.
    fn run(&mut self, rig: &Rig) -> Option<T> {
        (0..8).find_map(|_| self.poll().or_else(|| rig.store.maintain().ok().and(None)))
    }

    /// In a store with threads.
    fn wait(mut self) -> T {
        loop {
            match self.poll() {
                Some(output) => return output,
                None => thread::park(),
            }
        }
    }
}

fn run<T>(rig: &Rig, future: impl Future<Output = T> + Send) -> T {
    Task::new(future).run(rig).expect("it waits")
}

/// Has a poll read, and drops it before it returns that.
fn abandon(rig: &Rig, consumer: &mut AsyncConsumer) {
    assert!(Task::new(consumer.poll(100)).poll().is_none());
    rig.store.maintain().unwrap();
}

fn keys(polled: &Polled) -> String {
    polled.iter().map(|message| text(message.key())).collect::<Vec<_>>().join(" ")
}

fn member(topic: &Topic, name: &str) -> AsyncConsumer {
    topic.consumer().join("team", name).open().unwrap().into_async()
}

#[test]
fn a_poll_waits_for_a_message_even_in_a_queue_that_a_split_makes_meanwhile() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut consumer = topic.consumer().open().unwrap().into_async();
    let mut task = Task::new(consumer.poll(10));
    assert!(task.run(&rig).is_none());
    topic.split(0).unwrap();
    assert!(task.run(&rig).is_none());
    write(&topic, "a=1");
    assert_eq!(keys(&task.run(&rig).unwrap().unwrap()), "a");
}

#[test]
fn a_poll_wakes_when_it_gains_a_queue_from_a_member_that_leaves_or_vanishes() {
    for vanishes in [false, true] {
        let rig = Rig::new();
        let topic = rig.topic("");
        rig.store.group("team").unwrap().create().unwrap();
        let (first, mut second) = (member(&topic, "first"), member(&topic, "second"));
        write(&topic, "a=1");
        let mut task = Task::new(second.poll(10));
        assert!(task.run(&rig).is_none());
        if vanishes {
            drop(first);
            assert!(task.run(&rig).is_none());
            rig.pass(MINUTE);
        } else {
            run(&rig, first.close()).unwrap();
        }
        assert_eq!(keys(&task.run(&rig).unwrap().unwrap()), "a");
    }
}

#[test]
fn in_a_read_only_store_a_poll_wakes_at_a_refresh_and_at_the_end_of_a_grace_period() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let reader =
        rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap().topic("t").unwrap();
    let join = |name| reader.consumer().join_checkpoint_group("caches", name).open().unwrap();
    let (first, mut second) = (join("first"), join("second").into_async());
    write(&topic, "a=1");
    reader.refresh().unwrap();
    drop(first);
    thread::scope(|scope| {
        scope.spawn(|| {
            rig.clock.wait_for_sleepers(1);
            rig.clock.advance(MINUTE);
        });
        assert_eq!(keys(&Task::new(second.poll(10)).wait().unwrap()), "a");
    });
    let mut task = Task::new(second.poll(10));
    assert!(task.poll().is_none());
    write(&topic, "b=1");
    reader.refresh().unwrap();
    assert_eq!(keys(&task.wait().unwrap()), "b");
}

#[test]
fn a_dropped_poll_loses_nothing_and_no_commit_or_checkpoint_passes_what_it_read() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1 c=1");
    let mut consumer = topic.consumer().commit_to("team").open().unwrap().into_async();
    abandon(&rig, &mut consumer);
    run(&rig, consumer.commit()).unwrap();
    assert_eq!(rig.store.group("team").unwrap().offsets().unwrap()[0].offset, 0);
    assert_eq!(run(&rig, consumer.checkpoint()).unwrap().get(0).unwrap().offset(), 0);
    assert_eq!(keys(&run(&rig, consumer.poll(1)).unwrap()), "a");
    // A poll that is dropped each time after one try still gets there, whatever comes between.
    abandon(&rig, &mut consumer);
    run(&rig, consumer.commit()).unwrap();
    assert_eq!(rig.store.group("team").unwrap().offsets().unwrap()[0].offset, 1);
    assert_eq!(keys(&Task::new(consumer.poll(100)).poll().unwrap().unwrap()), "b c");
}

#[test]
fn a_late_acknowledgement_takes_nothing_from_a_dropped_poll() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1");
    let options = topic.consumer().commit_to("team").ack_mode(AckMode::Explicit);
    let mut consumer = options.open().unwrap().into_async();
    let first = run(&rig, consumer.poll(1)).unwrap();
    run(&rig, consumer.with(|it| it.seek(0, Seek::Earliest))).unwrap();
    abandon(&rig, &mut consumer);
    first.iter().for_each(|message| consumer.ack(message));
    run(&rig, consumer.commit()).unwrap();
    let again = run(&rig, consumer.poll(10)).unwrap();
    assert_eq!(keys(&again), "a b");
    again.iter().for_each(|message| consumer.ack(message));
    assert_eq!(run(&rig, consumer.checkpoint()).unwrap().get(0).unwrap().offset(), 2);
}

#[test]
fn what_a_dropped_poll_read_is_not_delivered_once_another_member_has_the_queue() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let group = rig.store.group("team").unwrap();
    group.create().unwrap();
    write(&topic, "a=1");
    let mut first = member(&topic, "first");
    abandon(&rig, &mut first);
    group.evict("first").unwrap();
    assert_eq!(keys(&run(&rig, member(&topic, "second").poll(10)).unwrap()), "a");
    refused(run(&rig, first.poll(100)), ErrorKind::Fenced, "evicted");
}

#[test]
fn a_dropped_poll_at_the_end_of_a_parent_keeps_its_keys_in_order() {
    let rig = Rig::new();
    let topic = rig.topic("cleanup.policy=delete");
    write(&topic, "a=1");
    topic.split(0).unwrap();
    write(&topic, "a=2");
    let mut consumer = topic.consumer().open().unwrap().into_async();
    abandon(&rig, &mut consumer);
    run(&rig, consumer.checkpoint()).unwrap();
    let mut values = Vec::new();
    while let Some(polled) = Task::new(consumer.poll(10)).run(&rig) {
        values.extend(polled.unwrap().iter().map(|message| text(message.value())));
    }
    assert_eq!(values, ["1", "2"]);
}

#[test]
fn a_lost_position_fails_each_poll_until_the_queue_is_rebuilt() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut consumer = topic.consumer().open().unwrap().into_async();
    write(&topic, "a=1 b=1");
    queue.trim(1).unwrap();
    (0..2).for_each(|_| _ = refused(run(&rig, consumer.poll(10)), ErrorKind::PositionLost, "trim"));
    refused(
        run(&rig, consumer.with(|it| it.poll(1, Duration::ZERO))),
        ErrorKind::InvalidInput,
        "async",
    );
    refused(
        run(&rig, consumer.with::<()>(|_| panic!("in the host"))),
        ErrorKind::Panicked,
        "in the host",
    );
    run(&rig, consumer.with(|it| it.rebuild(0))).unwrap();
    assert_eq!(keys(&run(&rig, consumer.poll(10)).unwrap()), "b");
}

#[test]
fn a_watch_wakes_for_a_change_after_a_split_and_for_a_trim_and_loses_nothing_when_dropped() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    write(&topic, "a=1");
    let mut watch = topic.watch().open().unwrap().into_async();
    assert!(Task::new(watch.next()).poll().is_none());
    assert!(matches!(run(&rig, watch.next()), Ok(TableEvent::Put(_))));
    assert!(matches!(run(&rig, watch.next()), Ok(TableEvent::CaughtUp)));
    let mut task = Task::new(watch.next());
    assert!(task.run(&rig).is_none());
    queue.trim(1).unwrap();
    assert!(matches!(task.run(&rig), Some(Ok(TableEvent::Removed { .. }))));
    drop(task);
    let mut task = Task::new(watch.next());
    topic.split(0).unwrap();
    assert!(task.run(&rig).is_none());
    write(&topic, "b=1");
    assert!(matches!(task.run(&rig), Some(Ok(TableEvent::Put(_)))));
}

#[test]
fn a_watchs_token_covers_what_was_returned_or_passed_over_and_not_what_was_read_ahead() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let options = || topic.watch().prefix("k");
    let keys_after = |token| {
        let mut watch = options().resume(token).open().unwrap();
        let puts = std::iter::from_fn(|| match watch.poll(Duration::ZERO).unwrap()? {
            TableEvent::Put(message) => Some(text(message.key())),
            _ => None,
        });
        puts.collect::<Vec<_>>().join(" ")
    };
    let mut watch = options().open().unwrap().into_async();
    assert!(matches!(run(&rig, watch.next()), Ok(TableEvent::CaughtUp)));
    write(&topic, "k1=1 k2=1 k3=1");
    assert!(watch.try_next().is_none());
    assert!(Task::new(watch.next()).poll().is_none());
    assert_eq!(keys_after(watch.token()), "k1 k2 k3");
    run(&rig, watch.next()).unwrap();
    for later in ["k2 k3", "k3"] {
        assert_eq!(keys_after(watch.token()), later);
        assert!(matches!(watch.try_next(), Some(Ok(TableEvent::Put(_)))));
    }
    assert!(watch.try_next().is_none());

    write(&topic, "other=1 other");
    assert!(Task::new(watch.next()).run(&rig).is_none());
    assert_eq!(rig.pass(DAY).tombstones_dropped, 1);
    assert_eq!(keys_after(watch.token()), "");
}

#[test]
fn a_resumed_watch_catches_up_and_then_wakes_for_a_change() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut watch = topic.watch().open().unwrap().into_async();
    run(&rig, watch.next()).unwrap();
    let mut watch = topic.watch().resume(watch.token()).open().unwrap().into_async();
    assert!(matches!(run(&rig, watch.next()), Ok(TableEvent::CaughtUp)));
    let mut task = Task::new(watch.next());
    assert!(task.run(&rig).is_none());
    write(&topic, "a=1");
    assert!(matches!(task.run(&rig), Some(Ok(TableEvent::Put(_)))));
}

#[test]
fn a_watch_reads_ahead_no_more_than_its_memory_and_one_message() {
    for (limit, value_bytes, most) in [(64 << 10, 4000, 8), (64 << 10, 100_000, 1), (0, 1, 1)] {
        let rig = Rig::new();
        let topic = rig.topic("queues=2");
        let put_all =
            || (0..30).for_each(|key| _ = topic.put([key], vec![0; value_bytes]).unwrap());
        put_all();
        let mut watch = topic.watch().max_memory_bytes(limit).open().unwrap().into_async();
        put_all();
        let mut events = 0;
        let next = |watch: &mut lastword::AsyncWatch| Task::new(watch.next()).run(&rig);
        while let Some(event) = next(&mut watch) {
            event.unwrap();
            let read_ahead = 1 + std::iter::from_fn(|| watch.try_next()).count();
            assert!(read_ahead <= most, "{read_ahead} values of {value_bytes} bytes");
            events += read_ahead;
        }
        assert_eq!(events, 61);
    }
}

#[test]
fn appends_keep_the_order_of_their_first_polls_share_a_sync_and_keep_every_field() {
    let mut rig = Rig::new();
    let topic = rig.topic("queues=4");
    fill(&topic, 0..20, 0);
    let headers = [Header::new("h", "1"), Header { name: b"null", value: None }];
    let append = |value: u32| {
        let value = value.to_string();
        let full = NewMessage::new("a", &value).tag("t").headers(&headers).timestamp(7).ttl(HOUR);
        Task::new(
            topic.append_batch_async(&[NewMessage::new(&value, "").headers(&headers[1..]), full]),
        )
    };
    let mut tasks: Vec<_> = (0..20).map(append).collect();
    tasks.reverse();
    tasks.iter_mut().for_each(|task| assert!(task.poll().is_none()));
    let (_, operations) = rig.disk.record(|| rig.store.maintain().unwrap());
    assert!(operations.iter().filter(|it| it.kind() == OperationKind::Sync).count() <= 4);
    assert!(tasks.iter_mut().map(|task| task.poll().unwrap().unwrap()[1].offset).is_sorted());
    drop(tasks);
    let last = rig.cut_power().get("a").unwrap().unwrap();
    assert_eq!((last.value(), last.tag(), last.timestamp()), (Some(&b"0"[..]), Some("t"), 7));
    assert!(last.headers().eq(headers) && last.expires().is_some());
}

#[test]
fn an_append_that_is_dropped_is_written_whole_or_not_at_all() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let batch = |keys: [&str; 2]| {
        Task::new(topic.append_batch_async(&keys.map(|key| NewMessage::new(key, "1"))))
    };
    drop(batch(["a", "b"]));
    assert!(batch(["c", "d"]).poll().is_none());
    let mut written = batch(["e", "f"]);
    assert!(written.poll().is_none() && rig.store.run_futures());
    drop(written);
    rig.store.maintain().unwrap();
    assert_eq!(table(&topic), pairs("e=1 f=1"));
}

#[test]
fn commits_keep_the_order_of_their_first_polls_and_survive_a_power_cut() {
    let mut rig = Rig::new();
    let (topic, group) = (rig.topic(""), rig.store.group("bare").unwrap());
    write(&topic, "a=1 b=1 c=1");
    let commit = |offset| Task::new(group.commit_async(&[GroupOffset::new("t", 0, offset)]));
    let (mut last, mut first) = (commit(1), commit(2));
    assert!(first.poll().is_none() && last.poll().is_none() && commit(3).poll().is_none());
    last.run(&rig).unwrap().unwrap();
    first.poll().unwrap().unwrap();
    let mut consumer = topic.consumer().commit_to("team").open().unwrap().into_async();
    run(&rig, consumer.poll(2)).unwrap();
    run(&rig, consumer.commit()).unwrap();
    rig.cut_power();
    let offset = |group| rig.store.group(group).unwrap().offsets().unwrap()[0].offset;
    assert_eq!([offset("bare"), offset("team")], [1, 2]);
}

#[test]
fn an_append_fails_as_a_blocking_one_does() {
    let rig = Rig::without_journal();
    let topic = rig.topic("max.message.bytes=10");
    let append = |message| run(&rig, topic.append_async(message));
    refused(
        append(NewMessage::new("a", "much too long")),
        ErrorKind::TooLarge,
        "max.message.bytes",
    );
    append(NewMessage::new("a", "1")).unwrap();
    let error = refused(
        append(NewMessage::new("a", "2").when(Condition::Absent)),
        ErrorKind::ConditionFailed,
        "",
    );
    assert_eq!(error.conflict().unwrap().message, topic.get("a").unwrap());
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".seg"));
    assert_eq!(append(NewMessage::new("a", "3")).unwrap_err().outcome(), Outcome::Unknown);
}

/// A poll that blocked on the disk would never return, and so neither would this test.
#[test]
fn no_future_blocks_its_thread_while_the_disk_hangs() {
    let rig = Rig::with(|options| options.reads(Reads::Plain).config(|config| config));
    let (topic, group) = (rig.topic(""), rig.store.group("bare").unwrap());
    write(&topic, "a=1");
    let mut consumer = topic.consumer().commit_to("team").open().unwrap().into_async();
    let mut committer = topic.consumer().commit_to("other").open().unwrap().into_async();
    let mut watch = topic.watch().open().unwrap().into_async();
    rig.disk.inject(Fault::new(Effect::Hang).always());
    let mut tasks = [
        Task::new(async { consumer.poll(1).await.map(drop) }),
        Task::new(committer.commit()),
        Task::new(async { watch.next().await.map(drop) }),
        Task::new(async { topic.append_async(NewMessage::new("b", "1")).await.map(drop) }),
        Task::new(group.commit_async(&[GroupOffset::new("t", 0, 1)])),
    ];
    tasks.iter_mut().for_each(|task| assert!(task.poll().is_none()));
    rig.disk.wait_until_hanging();
    for task in &mut tasks {
        assert!(
            pin!(&mut task.0).poll(&mut Context::from_waker(&task.1.clone().into())).is_pending()
        );
    }
    rig.disk.heal();
    rig.disk.release();
    tasks.into_iter().for_each(|task| task.wait().unwrap());
    assert_eq!((table(&topic), group.offsets().unwrap()[0].offset), (pairs("a=1 b=1"), 1));
}

#[test]
fn closing_the_store_ends_every_future_that_waits() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let (mut consumer, mut watch) =
        (topic.consumer().open().unwrap().into_async(), topic.watch().open().unwrap().into_async());
    run(&rig, watch.next()).unwrap();
    let (mut polling, mut watching) = (Task::new(consumer.poll(1)), Task::new(watch.next()));
    assert!(polling.run(&rig).is_none() && watching.run(&rig).is_none());
    let mut appending = Task::new(topic.append_async(NewMessage::new("a", "1")));
    assert!(appending.poll().is_none());
    rig.store.close().unwrap();
    refused(polling.poll().unwrap(), ErrorKind::Closed, "");
    refused(watching.poll().unwrap(), ErrorKind::Closed, "");
    assert_eq!(
        refused(appending.poll().unwrap(), ErrorKind::Closed, "").outcome(),
        Outcome::NotWritten
    );
}

#[test]
fn tasks_of_a_real_runtime_get_every_message_once_although_their_polls_are_cancelled() {
    let topic = Rig::threaded().topic("queues=3 cleanup.policy=delete");
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    let write = |writer: u32| {
        let topic = topic.clone();
        runtime.spawn(async move {
            for count in 0..200 {
                topic.append_async(NewMessage::new(&writer.to_string(), &[count])).await.unwrap();
                if (writer, count) == (0, 100) {
                    topic.split(0).unwrap();
                }
            }
        })
    };
    let (writers, mut consumer) =
        ((0..8).map(write).collect::<Vec<_>>(), topic.consumer().open().unwrap().into_async());
    let (mut counts, mut random) = ([0; 8], fastrand::Rng::with_seed(1));
    runtime.block_on(async {
        while counts != [200; 8] {
            tokio::select! {
                polled = consumer.poll(7) => for message in &polled.unwrap() {
                    let count = &mut counts[usize::from(message.key().unwrap()[0] - b'0')];
                    assert_eq!(message.value(), Some(&[*count][..]));
                    *count += 1;
                },
                () = tokio::task::yield_now() => if random.u8(..4) == 0 {
                    consumer.checkpoint().await.unwrap();
                },
            }
        }
        for writer in writers {
            writer.await.unwrap();
        }
    });
}
