//! A listener's thread, and what it shares with its deliveries and its handle.
//!
//! The executor, the handler and the reporter are the host's code, and never run under the lock.

use std::collections::{HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use event_listener::{Event, EventListener};
use parking_lot::{Condvar, Mutex};

use super::window::{Stage, Window};
use super::{Delivery, Handler, Reporter, SubmitError};
use crate::consumer::Consumer;
use crate::consumer::bell::wait_for_any;
use crate::env::Env;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;

/// How soon an acknowledgement is committed, and a read or a commit that failed is tried again.
const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    pub handler: Handler,
    env: Arc<Env>,
    state: Mutex<State>,
    /// Fires when the thread may have something to do.
    work: Event,
    /// Signalled when a handler has returned.
    handled: Condvar,
}

struct State {
    /// `None` once the listener is closed.
    consumer: Option<Consumer>,
    window: Window,
    errors: VecDeque<Error>,
    commit_due: Option<Duration>,
    stopping: bool,
}

/// What the thread does next.
enum Step {
    Submit(u64),
    Report(Error),
    Wait(Vec<EventListener>, Duration),
    Again,
    Stop,
}

pub(super) struct Dispatcher<E> {
    pub shared: Arc<Shared>,
    pub executor: E,
    pub on_error: Reporter,
}

impl<E: FnMut(Delivery) -> Result<(), SubmitError>> Dispatcher<E> {
    pub(super) fn run(mut self) {
        loop {
            match self.shared.next_step() {
                Step::Submit(ticket) => self.submit(ticket),
                Step::Report(error) => {
                    _ = catch_unwind(AssertUnwindSafe(|| (self.on_error)(error)))
                }
                Step::Wait(events, deadline) => wait_for_any(&self.shared.env, events, deadline),
                Step::Again => {}
                Step::Stop => return,
            }
        }
    }

    fn submit(&mut self, ticket: u64) {
        let delivery = Delivery { shared: Arc::downgrade(&self.shared), ticket };
        // The cause may own the delivery, so it is dropped before the lock is taken.
        let answer = catch_unwind(AssertUnwindSafe(|| match (self.executor)(delivery) {
            Ok(()) => Ok(()),
            Err(SubmitError::Full) => Err(None),
            Err(SubmitError::Failed(why)) => Err(Some(Error::new(ErrorKind::Io, why.to_string()))),
        }));
        let answer = answer.unwrap_or_else(|panic| Err(Some(Error::panicked(&*panic))));
        let (mut state, now) = (self.shared.state.lock(), self.shared.now());
        let Some(flight) = state.window.flight(ticket) else { return };
        match (flight.stage, answer) {
            (Stage::Submitting, Ok(())) => flight.stage = Stage::Accepted,
            (Stage::Dropped, Ok(())) => state.fail(ticket, never_run(), now),
            (Stage::Running(_) | Stage::Accepted, _) => {}
            (_, Err(None)) => state.window.retry(ticket, now),
            (_, Err(Some(error))) => state.fail(ticket, error.context("the executor"), now),
        }
    }
}

fn never_run() -> Error {
    Error::new(ErrorKind::Interrupted, "the executor dropped a delivery that it had accepted")
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the listener is closed")
}

impl Shared {
    pub(super) fn new(consumer: Consumer, handler: Handler, permits: usize) -> Self {
        let env = consumer.topic().inner.dir.env.clone();
        let state = Mutex::new(State {
            consumer: Some(consumer),
            window: Window::new(permits),
            errors: VecDeque::new(),
            commit_due: None,
            stopping: false,
        });
        Self { handler, env, state, work: Event::new(), handled: Condvar::new() }
    }

    fn now(&self) -> Duration {
        self.env.clock.elapsed()
    }

    fn next_step(&self) -> Step {
        let (mut state, now) = (self.state.lock(), self.now());
        if let Some(error) = state.errors.pop_front() {
            return Step::Report(error);
        }
        if state.stopping {
            return Step::Stop;
        }
        state.commit_if_due(now);
        if let Some(ticket) = state.launch(now) {
            return Step::Submit(ticket);
        }
        if state.fetch() {
            return Step::Again;
        }
        // It waits only after a look that came after the listening, so that it misses nothing.
        let (mut events, room) = (vec![self.work.listen()], state.window.room());
        events.extend(state.consumer.iter().flat_map(|consumer| consumer.events(room)));
        if state.fetch() { Step::Again } else { Step::Wait(events, state.next_timer(now)) }
    }

    /// The message for a delivery's handler, unless the delivery was cancelled.
    pub(super) fn begin(&self, ticket: u64) -> Option<Message> {
        let State { consumer, window, stopping, .. } = &mut *self.state.lock();
        let flight = window.flight(ticket)?;
        if *stopping || !consumer.as_mut()?.awaits(flight.message()) {
            window.land(ticket);
            self.work.notify(usize::MAX);
            return None;
        }
        flight.stage = Stage::Running(std::thread::current().id());
        Some(flight.message().clone())
    }

    pub(super) fn end(&self, ticket: u64, handled: Result<()>) {
        let (mut state, now) = (self.state.lock(), self.now());
        match handled {
            Ok(()) => state.acknowledge(ticket, now),
            Err(error) => state.fail(ticket, error.context("the handler"), now),
        }
        self.handled.notify_all();
        self.work.notify(usize::MAX);
    }

    /// A delivery is being dropped. If it was run, its flight is over already.
    pub(super) fn abandon(&self, ticket: u64) {
        let mut state = self.state.lock();
        match state.window.flight(ticket) {
            Some(flight) if flight.stage == Stage::Submitting => flight.stage = Stage::Dropped,
            Some(_) => {
                state.fail(ticket, never_run(), self.now());
                self.work.notify(usize::MAX);
            }
            None => {}
        }
    }

    pub(super) fn control<T>(&self, work: impl FnOnce(&mut Consumer) -> Result<T>) -> Result<T> {
        let State { consumer, window, .. } = &mut *self.state.lock();
        let consumer = consumer.as_mut().ok_or_else(closed)?;
        let done = work(consumer);
        window.cancel(|message| consumer.awaits(message));
        self.work.notify(usize::MAX);
        done
    }

    pub(super) fn stop(&self) {
        self.state.lock().stopping = true;
        self.work.notify(usize::MAX);
    }

    pub(super) fn take(&self) -> Option<Consumer> {
        let mut state = self.state.lock();
        state.window.cancel(|_| false);
        state.consumer.take()
    }

    /// Takes the consumer once no other thread runs a handler. The listener is stopping.
    pub(super) fn take_when_idle(&self) -> Result<Consumer> {
        self.handled.wait_while(&mut self.state.lock(), |state| state.window.runs_elsewhere());
        self.take().ok_or_else(closed)
    }
}

impl State {
    fn launch(&mut self, now: Duration) -> Option<u64> {
        let consumer = self.consumer.as_mut()?;
        self.window.launch(now, |message| consumer.awaits(message))
    }

    /// Keeps up with the topic and the group, and fills the window. True if anything came of it.
    fn fetch(&mut self) -> bool {
        let Some(consumer) = &mut self.consumer else { return false };
        match consumer.fetch(self.window.room()) {
            Ok(fetched) => {
                if fetched.stirred {
                    // What was just fetched may repeat a message of a queue that went and came back.
                    let places = fetched.polled.iter().map(|new| (new.queue(), new.offset()));
                    let places: HashSet<_> = places.collect();
                    let fresh = |old: &Message| places.contains(&(old.queue(), old.offset()));
                    self.window.cancel(|message| consumer.awaits(message) && !fresh(message));
                }
                fetched.polled.iter().for_each(|message| self.window.hold(message.to_message()));
                !fetched.polled.is_empty()
                    || fetched.more
                    || fetched.stirred
                    || !self.errors.is_empty()
            }
            Err(error) => {
                // Trouble in one queue is returned once. Any other would be returned for ever.
                self.stopping |= consumer.keep_up().is_err();
                self.errors.push_back(error);
                true
            }
        }
    }

    fn acknowledge(&mut self, ticket: u64, now: Duration) {
        let flight = self.window.land(ticket).filter(|flight| !flight.cancelled);
        if let (Some(flight), Some(consumer)) = (flight, &mut self.consumer) {
            consumer.ack(flight.message().as_ref());
            if consumer.has_group() {
                self.commit_due.get_or_insert(now.saturating_add(INTERVAL));
            }
        }
    }

    /// Reports a flight's failure, and has its message submitted again.
    fn fail(&mut self, ticket: u64, error: Error, now: Duration) {
        if let (Some(flight), Some(consumer)) = (self.window.flight(ticket), &self.consumer) {
            let (topic, message) = (consumer.topic().name(), flight.message());
            let (queue, offset) = (message.queue(), message.offset());
            self.errors.push_back(
                error.context(format_args!("topic {topic:?} queue {queue} offset {offset}")),
            );
        }
        self.window.retry(ticket, now);
    }

    fn commit_if_due(&mut self, now: Duration) {
        if self.commit_due.take_if(|due| *due <= now).is_some()
            && let Some(Err(error)) = self.consumer.as_mut().map(Consumer::commit)
        {
            self.errors.push_back(error);
            self.commit_due = Some(now.saturating_add(INTERVAL));
        }
    }

    fn next_timer(&self, now: Duration) -> Duration {
        let consumer = self.consumer.as_ref();
        let failing = consumer.and_then(|consumer| consumer.cursors.standing_trouble());
        let reread = failing.map(|_| now.saturating_add(INTERVAL));
        let timers =
            [self.window.next_retry(now), self.commit_due, reread, consumer.map(Consumer::timer)];
        timers.into_iter().flatten().min().unwrap_or(Duration::MAX)
    }
}
