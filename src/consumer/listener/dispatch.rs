//! A listener's thread, and what it shares with its deliveries and its handle.
//!
//! The host's executor, handler and error callback never run under the lock.

use std::collections::{HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;

use super::buffer::{DeliveryBuffer, DeliveryState};
use super::{Delivery, ErrorHandler, Handler, SubmitError};
use crate::consumer::Consumer;
use crate::consumer::poll::Fetched;
use crate::consumer::wakeup::wait_for_any;
use crate::error::{Error, ErrorKind, Result};
use crate::fs::Env;
use crate::message::Message;
use crate::sync::{self, Mutex, rank};

/// How soon an acknowledgement is committed, and how soon a failed commit is retried.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
const READ_RETRY_INTERVAL: Duration = Duration::from_secs(1);

type Executor = dyn FnMut(Delivery) -> Result<(), SubmitError>;

pub(super) struct ListenerShared {
    handler: Handler,
    env: Arc<Env>,
    state: Mutex<ListenerState, rank::Listener>,
    /// Fires when a handler returns, and whenever else the thread may have something to do.
    work: Event,
}

struct ListenerState {
    /// `None` once the listener is closed.
    consumer: Option<Consumer>,
    buffer: DeliveryBuffer,
    errors: VecDeque<Error>,
    commit_due: Option<Duration>,
    stopping: bool,
}

/// The listener's thread.
pub(super) fn run(
    shared: &Arc<ListenerShared>,
    executor: &mut Executor,
    mut on_error: ErrorHandler,
) {
    loop {
        let (mut state, now) = (shared.state.lock(), shared.now());
        if let Some(error) = state.errors.pop_front() {
            drop(state);
            _ = catch_unwind(AssertUnwindSafe(|| on_error(error)));
        } else if state.stopping {
            return;
        } else if let Some(id) = state.commit_and_dispatch(now) {
            drop(state);
            submit(shared, executor, id);
        } else if !state.fetch() {
            // To miss no event, it registers the listeners, fetches again, and only then waits.
            let (mut events, max) = (vec![shared.work.listen()], state.buffer.fetch_size());
            events.extend(state.consumer.iter().flat_map(|consumer| consumer.events(max)));
            if !state.fetch() {
                let deadline = state.next_deadline(now);
                drop(state);
                wait_for_any(&shared.env, events, deadline);
            }
        }
    }
}

fn submit(shared: &Arc<ListenerShared>, executor: &mut Executor, id: u64) {
    let delivery = Delivery { shared: Arc::downgrade(shared), id };
    // The cause may own the delivery, so it is dropped before the lock is taken.
    let outcome = catch_unwind(AssertUnwindSafe(|| match executor(delivery) {
        Ok(()) => Ok(()),
        Err(SubmitError::Full) => Err(None),
        Err(SubmitError::Failed(why)) => Err(Some(Error::new(ErrorKind::Io, why.to_string()))),
    }));
    let outcome = outcome.unwrap_or_else(|panic| Err(Some(Error::panicked(&*panic))));
    let (mut state, now) = (shared.state.lock(), shared.now());
    let Some(attempt) = state.buffer.attempt(id) else { return };
    match (attempt.state, outcome) {
        (DeliveryState::Submitting, Ok(())) => attempt.state = DeliveryState::Accepted,
        (DeliveryState::Dropped, Ok(())) => state.fail(id, never_run(), now),
        (DeliveryState::Running(_) | DeliveryState::Accepted, _) => {}
        (_, Err(None)) => state.buffer.retry(id, now),
        (_, Err(Some(error))) => state.fail(id, error.context("the executor"), now),
    }
}

fn never_run() -> Error {
    Error::new(ErrorKind::Interrupted, "the executor dropped a delivery that it had accepted")
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the listener is closed")
}

impl ListenerShared {
    pub(super) fn new(consumer: Consumer, handler: Handler, permits: usize) -> Self {
        let env = consumer.topic().inner.dir.env.clone();
        let state = Mutex::new(ListenerState {
            consumer: Some(consumer),
            buffer: DeliveryBuffer::new(permits),
            errors: VecDeque::new(),
            commit_due: None,
            stopping: false,
        });
        Self { handler, env, state, work: Event::new() }
    }

    fn now(&self) -> Duration {
        self.env.clock.elapsed()
    }

    /// The message for a delivery's handler, unless the delivery was cancelled.
    fn start_handler(&self, id: u64) -> Option<Message> {
        let ListenerState { consumer, buffer, stopping, .. } = &mut *self.state.lock();
        let attempt = buffer.attempt(id)?;
        if *stopping || !consumer.as_mut()?.awaits_ack(&attempt.message) {
            buffer.complete(id);
            self.work.notify(usize::MAX);
            return None;
        }
        attempt.state = DeliveryState::Running(std::thread::current().id());
        Some(attempt.message.clone())
    }

    pub(super) fn run_handler(&self, id: u64) {
        let Some(message) = self.start_handler(id) else { return };
        let handled = catch_unwind(AssertUnwindSafe(|| (self.handler)(&message)));
        let handled = handled.map_err(|panic| Error::panicked(&*panic));
        let (mut state, now) = (self.state.lock(), self.now());
        match handled {
            Ok(()) => state.acknowledge(id, now),
            Err(error) => state.fail(id, error.context("the handler"), now),
        }
        self.work.notify(usize::MAX);
    }

    /// Retries a delivery that was dropped without being run. One that was run is complete already.
    pub(super) fn delivery_dropped(&self, id: u64) {
        let mut state = self.state.lock();
        let Some(attempt) = state.buffer.attempt(id) else { return };
        if attempt.state == DeliveryState::Submitting {
            attempt.state = DeliveryState::Dropped;
        } else {
            state.fail(id, never_run(), self.now());
            self.work.notify(usize::MAX);
        }
    }

    pub(super) fn control<T>(&self, work: impl FnOnce(&mut Consumer) -> Result<T>) -> Result<T> {
        let ListenerState { consumer, buffer, .. } = &mut *self.state.lock();
        let consumer = consumer.as_mut().ok_or_else(closed)?;
        let done = rank::restart(|| work(consumer));
        buffer.cancel(|message| consumer.awaits_ack(message));
        self.work.notify(usize::MAX);
        done
    }

    pub(super) fn stop(&self) {
        self.state.lock().stopping = true;
        self.work.notify(usize::MAX);
    }

    pub(super) fn take(&self) -> Option<Consumer> {
        let mut state = self.state.lock();
        state.buffer.cancel(|_| false);
        state.consumer.take()
    }

    /// Takes the consumer once no other thread runs a handler. The listener is stopping.
    pub(super) fn take_when_idle(&self) -> Result<Consumer> {
        loop {
            let listener = self.work.listen();
            if !self.state.lock().buffer.has_handler_on_other_thread() {
                return self.take().ok_or_else(closed);
            }
            sync::wait(listener);
        }
    }
}

impl ListenerState {
    /// Refreshes the consumer and refills the buffer. True if anything changed.
    fn fetch(&mut self) -> bool {
        let Some(consumer) = &mut self.consumer else { return false };
        match consumer.fetch(self.buffer.fetch_size()) {
            Ok(Fetched { polled, more, assignment_changed }) => {
                if assignment_changed {
                    // The fetch may repeat a message of a queue that left and came back.
                    let new: HashSet<_> =
                        polled.iter().map(|it| (it.queue(), it.offset())).collect();
                    let repeated = |old: &Message| new.contains(&(old.queue(), old.offset()));
                    self.buffer.cancel(|old| consumer.awaits_ack(old) && !repeated(old));
                }
                polled.iter().for_each(|message| self.buffer.push(message.to_message()));
                !polled.is_empty() || more || assignment_changed || !self.errors.is_empty()
            }
            Err(error) => {
                // A read error in one queue is returned once. Any other would repeat for ever.
                self.stopping |= consumer.refresh().is_err();
                self.errors.push_back(error);
                true
            }
        }
    }

    fn acknowledge(&mut self, id: u64, now: Duration) {
        let attempt = self.buffer.complete(id).filter(|attempt| !attempt.cancelled);
        if let (Some(attempt), Some(consumer)) = (attempt, &mut self.consumer) {
            consumer.ack(attempt.message.as_ref());
            if consumer.has_group() {
                self.commit_due.get_or_insert(now.saturating_add(COMMIT_INTERVAL));
            }
        }
    }

    /// Reports a failed delivery, and schedules its message for a retry.
    fn fail(&mut self, id: u64, error: Error, now: Duration) {
        if let (Some(attempt), Some(consumer)) = (self.buffer.attempt(id), &self.consumer) {
            let (topic, message) = (consumer.topic().name(), &attempt.message);
            let (queue, offset) = (message.queue(), message.offset());
            let at = format_args!("topic {topic:?} queue {queue} offset {offset}");
            self.errors.push_back(error.context(at));
        }
        self.buffer.retry(id, now);
    }

    /// Commits if that is due, and returns the next delivery that may be submitted.
    fn commit_and_dispatch(&mut self, now: Duration) -> Option<u64> {
        let consumer = self.consumer.as_mut()?;
        if self.commit_due.take_if(|due| *due <= now).is_some()
            && let Err(error) = consumer.commit()
        {
            self.errors.push_back(error);
            self.commit_due = Some(now.saturating_add(COMMIT_INTERVAL));
        }
        self.buffer.dispatch(now, |message| consumer.awaits_ack(message))
    }

    fn next_deadline(&self, now: Duration) -> Duration {
        let Some(consumer) = &self.consumer else { return Duration::MAX };
        let reread =
            consumer.cursors.current_error().map(|_| now.saturating_add(READ_RETRY_INTERVAL));
        let deadlines = [self.buffer.next_retry(now), self.commit_due, reread];
        deadlines.into_iter().flatten().fold(consumer.next_timeout(), Duration::min)
    }
}
