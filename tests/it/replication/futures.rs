//! Waiting without a thread, and syncing many queues together.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{
    AppendOptions, Condition, ErrorKind, NewMessage, Outcome, Pending, Queue, Replica, Result,
    Waiting,
};

use super::Node;
use crate::support::rig::{HOUR, Rig, refused, write};

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

/// A future that was polled and is not ready, as a runtime would hold it.
struct Task(Waiting, Arc<Wakes>);

impl Task {
    #[track_caller]
    fn spawn(waiting: Waiting) -> Self {
        let mut task = Self(waiting, Arc::default());
        assert!(task.poll().is_pending());
        task
    }

    fn poll(&mut self) -> Poll<Result<u64>> {
        Pin::new(&mut self.0).poll(&mut Context::from_waker(&Waker::from(self.1.clone())))
    }

    /// Its result, which it must have been woken for.
    #[track_caller]
    fn result(mut self) -> Result<u64> {
        assert_ne!(self.1.0.load(Ordering::SeqCst), 0, "it was not woken");
        let Poll::Ready(result) = self.poll() else { panic!("it is not ready") };
        result
    }
}

fn submit(queue: &Queue) -> Pending {
    queue.submit(&[NewMessage::new("k", "v")], AppendOptions::default()).unwrap()
}

#[test]
fn thousands_of_waiting_fetches_are_woken_by_one_append() {
    fn sendable<T: Send + 'static>(future: T) -> T {
        future
    }
    let node = Node::new("");
    let mut tasks: Vec<_> =
        (0..4000).map(|_| Task::spawn(sendable(node.queue.arrival(0)))).collect();
    drop(tasks.split_off(2000));
    write(&node.topic, "a=1");
    assert!(tasks.into_iter().all(|task| task.result().unwrap() == 1));
}

#[test]
fn pipelined_appends_share_one_sync_and_polling_does_no_io() {
    let node = Node::new("");
    write(&node.topic, "first=1");
    let appends: Vec<_> = (0..50).map(|_| submit(&node.queue)).collect();
    let spawn = |append: &Pending| Task::spawn(append.synced());
    let (tasks, polled) = node.disk().record(|| appends.iter().map(spawn).collect::<Vec<_>>());
    assert!(polled.is_empty(), "{polled:?}");
    let (_, operations) = node.disk().record(|| node.rig.store.maintain().unwrap());
    let on_log = operations.iter().filter(|operation| operation.path().ends_with("00000001.seg"));
    assert_eq!(on_log.filter(|operation| operation.kind() == OperationKind::Sync).count(), 1);
    assert!(tasks.into_iter().all(|task| task.result().unwrap() == 51));
}

#[test]
fn the_stores_threads_sync_what_a_future_waits_for() {
    let mut node = Node::on(Rig::threaded(), "durability=buffered");
    assert_eq!(submit(&node.queue).synced().wait_timeout(HOUR).unwrap(), Some(1));
    node.cut_power(Keep::Nothing);
    assert!(node.topic.get("k").unwrap().is_some());
}

#[test]
fn deferred_appends_are_committed_once_their_sync_is_begun_or_waited_for() {
    let mut node = Node::on(Rig::threaded(), "");
    let defer = |key| {
        node.queue
            .submit(&[NewMessage::new(key, "v")], AppendOptions::default().defer_sync())
            .unwrap()
    };
    let begun = ["a", "b"].map(defer).map(|it| it.begin_sync().committed());
    assert_eq!(begun.map(|it| it.wait_timeout(HOUR).unwrap()), [Some(2); 2]);
    defer("c").wait().unwrap();
    node.cut_power(Keep::Nothing);
    assert!(["a", "b", "c"].iter().all(|key| node.topic.get(key).unwrap().is_some()));
}

#[test]
fn a_commit_needs_both_the_sync_and_the_high_watermark() {
    let node = Node::leader("");
    let (first, second) = (submit(&node.queue), submit(&node.queue));
    let mut tasks = [first.committed(), node.queue.arrival(0)].map(Task::spawn);
    node.replica.set_high_watermark(1, 1).unwrap();
    assert!(tasks.iter_mut().all(|task| task.poll().is_pending()));
    node.queue.flush().unwrap();
    assert_eq!(tasks.map(|task| task.result().unwrap()), [1, 1]);
    let last = Task::spawn(second.committed());
    node.replica.set_high_watermark(1, 2).unwrap();
    assert_eq!(last.result().unwrap(), 2);
}

#[test]
fn a_followers_fetch_wakes_before_the_leaders_sync_and_when_it_stops_leading() {
    let node = Node::leader("");
    let fetch = Task::spawn(node.replica.arrival(0));
    let _append = submit(&node.queue);
    assert_eq!((fetch.result().unwrap(), node.ends().synced), (1, 0));
    let fetch = Task::spawn(node.replica.arrival(1));
    node.replica.follow(2).unwrap();
    assert_eq!(fetch.result().unwrap(), 1);
}

#[test]
fn a_deposed_leaders_appends_fail_unless_they_were_committed() {
    let changes: [fn(&Replica) -> Result<()>; 2] = [|it| it.follow(2), |it| it.lead(2)];
    for depose in changes {
        let node = Node::leader("");
        let (first, second) = (submit(&node.queue), submit(&node.queue));
        let [safe, doubtful] = [first, second].map(|append| Task::spawn(append.committed()));
        node.replica.set_high_watermark(1, 1).unwrap();
        depose(&node.replica).unwrap();
        let error = refused(doubtful.result(), ErrorKind::Fenced, "role or epoch changed");
        assert_eq!(error.outcome(), Outcome::Unknown);
        node.queue.flush().unwrap();
        assert_eq!(safe.result().unwrap(), 1);
    }
}

#[test]
fn a_commit_is_not_awaited_past_a_reopen_or_a_deletion() {
    let node = Node::leader("");
    let append = submit(&node.queue);
    append.wait().unwrap();
    node.disk().inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".journal"));
    submit(&node.queue).wait().unwrap_err();
    node.queue.reopen().unwrap();
    refused(append.committed().wait_timeout(Duration::ZERO), ErrorKind::Fenced, "role");

    node.replica.lead(2).unwrap();
    let append = submit(&node.queue);
    let waits = [append.committed(), append.synced(), node.replica.arrival(9)].map(Task::spawn);
    node.rig.store.delete_topic("t").unwrap();
    waits.into_iter().for_each(|task| _ = refused(task.result(), ErrorKind::NotFound, "deleted"));
}

#[test]
fn a_truncation_that_fails_still_wakes_the_appends_that_it_gave_up() {
    let (leader, follower) = (Node::leader(""), Node::follower(""));
    write(&leader.topic, "a=1");
    let copied = follower.replica.append(leader.replica.fetch(0, 1).unwrap()).unwrap();
    follower.queue.flush().unwrap();
    let failing = Fault::new(Effect::Fail).on(OperationKind::Create).path("manifest");
    follower
        .disk()
        .inject(Fault::new(Effect::Full).on(OperationKind::Reserve).path("manifest").always());
    follower.disk().inject(failing.always());
    let committed = Task::spawn(copied.committed());
    follower.replica.truncate(1, 0).unwrap_err();
    refused(committed.result(), ErrorKind::Interrupted, "truncated");
}

#[test]
fn a_conditional_submit_syncs_nothing_whether_it_fails_or_its_index_is_far_behind() {
    let node = Node::new("");
    write(&node.topic, "first=1");
    let many = vec![NewMessage::new("k", "v"); 300_000];
    let _unsynced = node.queue.submit(&many, AppendOptions::default()).unwrap();
    let once = [NewMessage::new("k", "w").when(Condition::Absent)];
    let syncs = node.disk().counts().syncs;
    let error = node.queue.submit(&once, AppendOptions::default()).unwrap_err();
    let conflict = error.conflict().unwrap();
    assert_eq!((conflict.offset, conflict.message.is_some()), (Some(300_000), false));
    assert_eq!(node.disk().counts().syncs, syncs);
}

#[test]
fn an_update_of_a_key_above_the_high_watermark_waits_and_then_succeeds() {
    let node = Node::leader("");
    node.commit("k=1");
    write(&node.topic, "k=2");
    let update = || {
        let mut seen = node.topic.get("k").unwrap();
        for _ in 0..3 {
            let condition = seen.map_or(Condition::Absent, |it| Condition::Offset(it.offset()));
            match node.topic.append(NewMessage::new("k", "3").when(condition)) {
                Ok(appended) => return Some(appended.offset),
                Err(error) => seen = error.conflict().unwrap().message.clone(),
            }
        }
        None
    };
    std::thread::scope(|scope| {
        let updating = scope.spawn(update);
        node.rig.clock.wait_for_sleepers(1);
        node.commit_all();
        assert_eq!(updating.join().unwrap(), Some(2));
    });
}

#[test]
fn futures_fail_with_their_sync_and_with_the_store() {
    let node = Node::new("");
    let synced = Task::spawn(submit(&node.queue).synced());
    let arrival = Task::spawn(node.queue.arrival(5));
    node.disk().inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".journal"));
    refused(node.queue.flush(), ErrorKind::QueueFailed, "sync");
    let failed = refused(synced.result(), ErrorKind::QueueFailed, "reopened");
    assert_eq!(failed.outcome(), Outcome::Unknown);
    node.queue.reopen().unwrap();
    assert_eq!(node.queue.arrival(5).wait_timeout(Duration::ZERO).unwrap(), None);
    node.rig.store.close().unwrap();
    refused(arrival.result(), ErrorKind::Closed, "closed");
}

#[test]
fn flush_queues_syncs_those_named_whatever_becomes_of_one() {
    let mut node = Node::on(Rig::without_journal(), "routing=manual queues=4 durability=buffered");
    let queues = node.topic.queues().unwrap();
    queues.iter().for_each(|queue| drop(submit(queue)));
    node.disk().inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".seg"));
    refused(node.rig.store.flush_queues(&queues[..3]), ErrorKind::QueueFailed, "queue 0");
    refused(node.rig.store.flush_queues(&queues[..3]), ErrorKind::QueueFailed, "queue 0");
    node.cut_power(Keep::Nothing);
    let kept = |queue: &Queue| queue.get("k").unwrap().is_some();
    let kept: Vec<_> = node.topic.queues().unwrap().iter().map(kept).collect();
    assert_eq!(kept, [false, true, true, false]);
}
