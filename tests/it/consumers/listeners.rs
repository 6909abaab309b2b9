//! Listeners, on an executor whose every step the test takes itself.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, mpsc};

use lastword::{ConsumerOptions, Delivery, Error, ErrorKind, Listener, Seek, SubmitError};
use parking_lot::Mutex;

use super::*;
use crate::support::rig::{HOUR, SECOND, fill, refused, write};

const MILLI: Duration = Duration::from_millis(1);

/// A bounded executor, and all that its listener was seen to do.
#[derive(Default)]
struct Pool {
    capacity: usize,
    queued: VecDeque<Delivery>,
    /// When each submission came, in milliseconds.
    attempts: Vec<u128>,
    /// What to do with the next submissions instead of the usual.
    script: VecDeque<fn(Delivery) -> Result<(), SubmitError>>,
    /// How many more times the handler panics.
    panics: u32,
    handled: Vec<Message>,
    errors: Vec<Error>,
}

struct Bench {
    rig: Rig,
    topic: Topic,
    pool: Arc<Mutex<Pool>>,
}

impl Bench {
    fn new(settings: &str, capacity: usize) -> Self {
        let rig = Rig::new();
        let pool = Arc::new(Mutex::new(Pool { capacity, ..Pool::default() }));
        Self { topic: with_group(&rig, settings), rig, pool }
    }

    fn start(&self, options: ConsumerOptions, permits: usize) -> Listener {
        let [for_handler, for_errors, pool] = [(); 3].map(|()| self.pool.clone());
        let handler = move |message: &Message| {
            let mut pool = for_handler.lock();
            if pool.panics != 0 {
                pool.panics -= 1;
                panic!("the handler's own bug");
            }
            pool.handled.push(message.clone());
        };
        let clock = self.rig.clock.clone();
        let executor = move |delivery| {
            let mut pool = pool.lock();
            pool.attempts.push(clock.elapsed().as_millis());
            match pool.script.pop_front() {
                Some(scripted) => scripted(delivery),
                None if pool.queued.len() >= pool.capacity => Err(SubmitError::Full),
                None => {
                    pool.queued.push_back(delivery);
                    Ok(())
                }
            }
        };
        let on_error = move |error| for_errors.lock().errors.push(error);
        let options = options.listen(handler).permits(permits).on_error(on_error);
        options.open(executor).inspect(|_| self.settle()).unwrap()
    }

    fn settle(&self) {
        self.rig.clock.wait_for_sleepers(1);
    }

    fn pass(&self, time: Duration) {
        self.rig.clock.advance(time);
        self.settle();
    }

    fn take_queued(&self) -> VecDeque<Delivery> {
        std::mem::take(&mut self.pool.lock().queued)
    }

    /// Runs deliveries, and lets time pass, until no more come.
    fn run_all(&self) {
        loop {
            self.pass(SECOND);
            let queued = self.take_queued();
            if queued.is_empty() {
                return;
            }
            queued.into_iter().for_each(Delivery::run);
            self.settle();
        }
    }

    fn handled(&self) -> String {
        shown(&self.pool.lock().handled)
    }

    fn errors(&self) -> Vec<ErrorKind> {
        self.pool.lock().errors.iter().map(Error::kind).collect()
    }
}

#[test]
fn no_more_is_submitted_than_there_are_permits_and_never_two_of_one_key() {
    let bench = Bench::new("", 99);
    write(&bench.topic, "a=1 b=1 c=1 d=1 d=2 e=1");
    let listener = bench.start(bench.topic.consumer(), 3);
    for submitted in [3, 1, 2] {
        let queued = bench.take_queued();
        assert_eq!(queued.len(), submitted);
        // Backwards, which would reorder a key if two of it were there.
        queued.into_iter().rev().for_each(Delivery::run);
        bench.settle();
    }
    assert_eq!(bench.handled(), "c=1 b=1 a=1 d=1 e=1 d=2");
    assert_eq!(listener.close().unwrap().get(0).unwrap().offset(), 6);
}

#[test]
fn a_rejected_message_is_retried_with_back_off_and_nothing_passes_it() {
    let bench = Bench::new("", 1);
    write(&bench.topic, "a=1 b=2 c=3");
    let _listener = bench.start(bench.topic.consumer(), 8);
    (0..70).for_each(|_| bench.pass(50 * MILLI));
    assert_eq!(bench.pool.lock().attempts, [0, 0, 100, 300, 700, 1500, 2500, 3500]);

    bench.run_all();
    assert_eq!((bench.handled(), bench.errors()), ("a=1 b=2 c=3".into(), vec![]));
    // No permit has leaked.
    bench.pool.lock().capacity = 99;
    fill(&bench.topic, 0..20, 0);
    bench.settle();
    assert_eq!(bench.pool.lock().queued.len(), 8);
}

#[test]
fn a_seek_cancels_the_retry_and_what_the_executor_has_not_begun() {
    let bench = Bench::new("", 1);
    write(&bench.topic, "a=1 b=2 c=3 d=4");
    let listener = bench.start(bench.topic.consumer(), 2);
    bench.pool.lock().capacity = 99;
    listener.control(|consumer| consumer.seek(0, Seek::Offset(2))).unwrap();
    bench.settle();
    assert_eq!(bench.pool.lock().queued.len(), 3, "both permits are free, and no time has passed");
    bench.run_all();
    assert_eq!(bench.handled(), "c=3 d=4");
}

#[test]
fn a_listeners_consumer_cannot_be_polled() {
    let bench = Bench::new("", 1);
    write(&bench.topic, "a=1 b=2 c=3 d=4");
    let listener = bench.start(bench.topic.consumer(), 2);
    let polled = listener.control(|consumer| consumer.poll(9, std::time::Duration::ZERO));
    refused(polled, ErrorKind::InvalidInput, "listener");
}

#[test]
fn a_handler_that_seeks_back_does_not_acknowledge_its_own_redelivery() {
    let bench = Bench::new("", 0);
    write(&bench.topic, "a=1");
    let (slot, (seen, calls)) = (Arc::new(OnceLock::<Listener>::new()), mpsc::channel());
    let (executor, queued) = mpsc::channel::<Delivery>();
    let (own, clock, first) =
        (Arc::downgrade(&slot), bench.rig.clock.clone(), std::sync::Once::new());
    let options = bench.topic.consumer().listen(move |message| {
        first.call_once(|| {
            own.upgrade().unwrap().wait().control(|it| it.seek_all(Seek::Earliest)).unwrap();
            clock.wait_for_sleepers(1);
        });
        seen.send(message.offset()).unwrap();
    });
    let submit = move |it| executor.send(it).map_err(|_| SubmitError::Full);
    slot.set(options.open(submit).unwrap()).unwrap();
    queued.iter().take(2).for_each(Delivery::run);
    assert_eq!(Vec::from_iter(calls.try_iter()), [0, 0]);
}

#[test]
fn close_cancels_the_retry_and_a_held_message_counts_as_undelivered() {
    let bench = Bench::new("", 3);
    write(&bench.topic, "a=1 b=2 c=3 d=4 e=5");
    let listener = bench.start(bench.topic.consumer().commit_to("team"), 8);
    let [a, b, c] = Vec::from(bench.take_queued()).try_into().unwrap();
    [a, c].into_iter().for_each(Delivery::run);
    let checkpoint = listener.close().unwrap();
    b.run();
    bench.rig.clock.advance(HOUR);

    assert_eq!((bench.handled(), bench.pool.lock().attempts.len()), ("a=1 c=3".into(), 4));
    assert_eq!((checkpoint.get(0).unwrap().offset(), committed(&bench.rig)), (1, vec![1]));
    assert_eq!(Arc::strong_count(&bench.pool), 1, "the handler and the executor were let go");
}

#[test]
fn the_restart_position_is_that_of_the_rejected_message() {
    let bench = Bench::new("", 1);
    write(&bench.topic, "a=1 b=2 c=3");
    let listener = bench.start(bench.topic.consumer(), 8);
    bench.take_queued().into_iter().for_each(Delivery::run);
    let mut resumed = bench.topic.consumer().checkpoint(listener.close().unwrap()).open().unwrap();
    assert_eq!(shown(&drain(&mut resumed)), "b=2 c=3");
}

#[test]
fn close_waits_for_a_handler_that_is_running() {
    let bench = Bench::new("", 0);
    write(&bench.topic, "a=1");
    let (began, release) = (mpsc::channel(), Arc::new(std::sync::Barrier::new(2)));
    // The executor is dropped when the listener's thread ends, which is just before close waits.
    let (alive, ended) = mpsc::channel::<()>();
    let held = release.clone();
    let options = bench.topic.consumer().listen(move |_| _ = (began.0.send(()), held.wait()));
    let listener = options.open(move |delivery| {
        std::thread::spawn(|| delivery.run());
        alive.send(()).map_err(|_| SubmitError::Full)
    });
    began.1.recv().unwrap();
    let closing = std::thread::spawn(|| listener.unwrap().close().unwrap());
    assert_eq!(ended.iter().count(), 1);
    release.wait();
    assert_eq!(closing.join().unwrap().get(0).unwrap().offset(), 1);
}

#[test]
fn every_other_failure_is_reported_and_loses_no_message() {
    let bench = Bench::new("", 1);
    write(&bench.topic, "a=1 a=2");
    let script: [fn(Delivery) -> _; 3] = [
        |_| Err(SubmitError::Failed("it is shut down".into())),
        |_| panic!("the executor's own bug"),
        |_| Ok(()),
    ];
    bench.pool.lock().script = script.into();
    bench.pool.lock().panics = 2;
    let _listener = bench.start(bench.topic.consumer(), 8);
    (0..3).for_each(|_| bench.pass(SECOND));
    drop(bench.take_queued());
    bench.settle();
    bench.run_all();

    use ErrorKind::{Interrupted, Io, Panicked};
    assert_eq!(bench.errors(), [Io, Panicked, Interrupted, Interrupted, Panicked, Panicked]);
    assert_eq!(bench.handled(), "a=1 a=2");
    let text = bench.pool.lock().errors[5].to_string();
    assert!(text.contains("queue 0 offset 0") && text.contains("the handler's own bug"), "{text}");
}

#[test]
fn a_lost_position_is_reported_once_and_can_be_rebuilt() {
    let bench = Bench::new("delete.retention.ms=0", 9);
    write(&bench.topic, "a=1");
    let stale = bench.topic.snapshot().unwrap().checkpoint();
    write(&bench.topic, "a b=2");
    bench.topic.compact().unwrap();
    let listener = bench.start(bench.topic.consumer().checkpoint(stale), 8);
    (0..3).for_each(|_| bench.pass(SECOND));
    listener.control(|consumer| consumer.rebuild(0)).unwrap();
    bench.settle();
    bench.run_all();
    assert_eq!((bench.errors(), bench.handled()), (vec![ErrorKind::PositionLost], "b=2".into()));
}

#[test]
fn a_member_commits_by_itself_follows_a_split_and_hands_a_queue_over_without_repeats() {
    let bench = Bench::new("", 99);
    fill(&bench.topic, 0..20, 0);
    let listener = bench.start(bench.topic.consumer().join("team", "a"), 4);
    bench.topic.split(0).unwrap();
    fill(&bench.topic, 0..20, 1);
    bench.settle();
    bench.run_all();
    assert_eq!(committed(&bench.rig).iter().map(|end| end - 20).sum::<u64>(), 20);

    let written = fill(&bench.topic, 0..20, 2);
    bench.settle();
    let (mut other, mut sink) = (member(&bench.topic, "b"), Sink::default());
    bench.settle();
    bench.run_all();
    sink.apply(&bench.pool.lock().handled);
    sink.apply(&drain(&mut other));
    assert_eq!((sink.table, sink.count, queues(&other)), (written, 60, vec![2]));
    listener.close().unwrap();
}

#[test]
fn an_evicted_listener_says_so_and_stops() {
    let bench = Bench::new("", 0);
    let options = || bench.topic.consumer().join("team", "a").listen(|_| {});
    let inline = |delivery: Delivery| {
        delivery.run();
        Ok(())
    };
    refused(options().permits(0).open(inline), ErrorKind::InvalidInput, "permit");
    let (report, errors) = mpsc::channel();
    let listener =
        options().on_error(move |it| report.send(it.kind()).unwrap()).open(inline).unwrap();
    bench.rig.store.group("team").unwrap().evict("a").unwrap();
    assert_eq!(Vec::from_iter(errors), [ErrorKind::Fenced]);
    refused(listener.close(), ErrorKind::Fenced, "evicted");
}
