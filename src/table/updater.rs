//! Applies a topic's changes to a view's map, and calls the view's listeners.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::thread::ThreadId;
use std::time::Duration;

use event_listener::Event;

use super::log_starts::LogStarts;
use super::unconfirmed_expiry::UnconfirmedExpiry;
use super::view_map::ViewMap;
use super::{RemovalReason, TableEvent};
use crate::api::Topic;
use crate::consumer::{Consumer, Polled, QueueState};
use crate::error::{Error, ErrorKind, Result};
use crate::log::Checkpoint;
use crate::message::Message;
use crate::sync::{AtomicBool, Mutex, RwLock, rank};
use crate::topic::QueueSet::All;

/// The longest wait for a message, since retention sends none. Also the delay before a retry.
pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) type ViewListener = Box<dyn FnMut(&TableEvent) -> ControlFlow<()> + Send>;

/// The state that the updater shares with the view's readers.
pub(super) struct ViewState {
    pub topic: Topic,
    pub contents: RwLock<ViewContents, rank::ViewContents>,
    /// Ends the updater's wait for messages.
    pub waker: Mutex<Waker>,
    /// The thread that is calling listeners.
    pub notifying_thread: Mutex<Option<ThreadId>>,
    /// A caller holds it to keep the view's thread from locking the updater again first.
    pub takeover: Mutex<(), rank::ViewTakeover>,
    pub stopping: AtomicBool,
    pub stopped: Event,
}

/// One lock covers all fields, so the checkpoint is never ahead of the entries.
pub(super) struct ViewContents {
    pub entries: ViewMap,
    pub checkpoint: Checkpoint,
    /// Why the entries may be out of date.
    pub error: Option<Error>,
}

pub(super) struct ViewUpdater {
    pub state: Arc<ViewState>,
    /// `None` until the table is built from a snapshot, and when it must be built again.
    consumer: Option<Consumer>,
    starts: LogStarts,
    expiry: UnconfirmedExpiry,
    listeners: Vec<ViewListener>,
}

impl ViewUpdater {
    pub(super) fn start(topic: &Topic) -> Result<Self> {
        let (entries, checkpoint) = (ViewMap::new(topic), Checkpoint::empty(topic.id()));
        let state = Arc::new(ViewState {
            topic: topic.clone(),
            contents: RwLock::new(ViewContents { entries, checkpoint, error: None }),
            waker: Mutex::new(Waker::noop().clone()),
            notifying_thread: Mutex::default(),
            takeover: Mutex::default(),
            stopping: AtomicBool::default(),
            stopped: Event::new(),
        });
        let (consumer, starts, expiry, listeners) = Default::default();
        let mut updater = Self { state, consumer, starts, expiry, listeners };
        updater.rebuild().map(|()| updater)
    }

    /// Applies new messages, and waits up to [`POLL_INTERVAL`] for some.
    pub(super) fn follow(&mut self) -> Result<()> {
        let stepped = self.step(POLL_INTERVAL);
        self.record_error(stepped.map(drop))
    }

    /// Applies all that was committed before the call.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let caught_up = self.apply_up_to_current_ends();
        self.record_error(caught_up)
    }

    /// It stops at the ends as they are now, so that continuous writes cannot keep it going.
    fn apply_up_to_current_ends(&mut self) -> Result<()> {
        self.state.topic.refresh()?;
        let queues = self.state.topic.queues()?;
        queues.iter().for_each(|queue| queue.log().transactions().finish_commits());
        let ends = queues.iter().map(|queue| Ok((queue.number(), queue.offsets()?.last_stable)));
        let (mut ends, mut stalls) = (ends.collect::<Result<Vec<_>>>()?, 0);
        loop {
            // One empty poll may just be the wake-up that was meant for the view's thread.
            let polled = self.step(if stalls > 1 { POLL_INTERVAL } else { Duration::ZERO })?;
            let checkpoint = &self.state.contents.read().checkpoint;
            ends.retain(|(queue, end)| checkpoint.get(*queue).is_none_or(|at| at.offset() < *end));
            let behind = polled.filter(|polled| !polled.is_caught_up() && !ends.is_empty());
            let Some(polled) = behind else { return Ok(()) };
            stalls = if polled.is_empty() { stalls + 1 } else { 0 };
        }
    }

    /// Records an error. It stays for as long as any queue cannot be read, even if others can.
    fn record_error(&self, result: Result<()>) -> Result<()> {
        let mut queues = self.consumer.iter().flat_map(Consumer::status);
        let stuck = queues.any(|queue| queue.state == QueueState::Failed);
        let error = &mut self.state.contents.write().error;
        *error = result.clone().err().or(error.take().filter(|_| stuck));
        result
    }

    /// Applies one poll and returns it, or rebuilds the map and returns `None`.
    fn step(&mut self, timeout: Duration) -> Result<Option<Polled>> {
        if let Some(consumer) = &mut self.consumer
            && !self.expiry.may_be_live(&self.state.topic)
        {
            match consumer.poll(usize::MAX, timeout) {
                Err(error) if error.kind() == ErrorKind::PositionLost => {
                    tracing::info!(%error, "a table view is being rebuilt");
                }
                Err(error) => return Err(error),
                Ok(polled) => {
                    // Without the starts the polled messages cannot be applied, so it rebuilds.
                    let checkpoint = consumer.checkpoint();
                    let starts = LogStarts::of(&self.state.topic, &All)
                        .inspect_err(|_| self.consumer = None)?;
                    if starts.has_all_queues_of(&self.starts) {
                        self.apply(&polled, checkpoint);
                        self.remove_trimmed(starts);
                        return Ok(Some(polled));
                    }
                }
            }
        }
        self.rebuild().map(|()| None)
    }

    fn apply(&mut self, polled: &Polled, checkpoint: Checkpoint) {
        let keyed = || polled.iter().filter(|message| message.key().is_some());
        // Copying comes first, so that lookups wait only for the map to change.
        let copies: Vec<_> = keyed().map(|message| message.to_message().detach()).collect();
        let (mut contents, mut events) = (self.state.contents.write(), Vec::new());
        for message in copies {
            if message.value().is_some() {
                contents.entries.insert(message.clone());
                events.push(TableEvent::Put(message));
            } else if contents.entries.remove(message.as_ref()) {
                let reason = RemovalReason::of_tombstone(message.as_ref());
                events.push(TableEvent::removal(message.as_ref(), reason));
            }
        }
        contents.checkpoint = checkpoint;
        drop(contents);
        self.notify(0, events);
    }

    /// Removes the entries that retention or a trim has dropped from the topic.
    fn remove_trimmed(&mut self, starts: LogStarts) {
        if std::mem::replace(&mut self.starts, starts).offsets == self.starts.offsets {
            return;
        }
        let contents = self.state.contents.read();
        let is_trimmed = |it: &&Message| self.starts.is_trimmed(it.queue(), it.offset());
        let gone: Vec<_> = contents.entries.iter().filter(is_trimmed).cloned().collect();
        drop(contents);
        let mut contents = self.state.contents.write();
        gone.iter().for_each(|message| _ = contents.entries.remove(message.as_ref()));
        drop(contents);
        let removal = |it: &Message| TableEvent::removal(it.as_ref(), RemovalReason::Trimmed);
        self.notify(0, gone.iter().map(removal));
    }

    /// Replaces the map with a snapshot's in one step, and tells the listeners the difference.
    fn rebuild(&mut self) -> Result<()> {
        self.consumer = None;
        let (starts, snapshot) =
            (LogStarts::of(&self.state.topic, &All)?, self.state.topic.stable_snapshot(&All)?);
        let (mut entries, mut events) = (ViewMap::new(&self.state.topic), Vec::new());
        let old = self.state.contents.read();
        for message in snapshot.scan() {
            let message = message?;
            let known =
                old.entries.replaced_by(message.as_ref()).filter(|known| **known == message);
            let copy = known.cloned().unwrap_or_else(|| message.detach());
            if known.is_none() && !self.listeners.is_empty() {
                events.push(TableEvent::Put(copy.clone()));
            }
            entries.insert(copy);
        }
        let gone =
            old.entries.iter().map(Message::as_ref).filter(|it| entries.replaced_by(*it).is_none());
        for message in gone.filter(|_| !self.listeners.is_empty()) {
            let reason = match snapshot.inner.latest_like(message)? {
                Some(it) if it.value().is_none() => RemovalReason::of_tombstone(it.as_ref()),
                Some(_) => RemovalReason::Expired,
                None if starts.has_lost(&self.starts, message) => RemovalReason::Trimmed,
                None => RemovalReason::Unknown,
            };
            events.push(TableEvent::removal(message, reason));
        }
        drop(old);

        let checkpoint = snapshot.checkpoint();
        let consumer =
            self.state.topic.consumer().checkpoint(checkpoint.clone()).whole_batches().open()?;
        *self.state.waker.lock() = consumer.waker();
        (self.consumer, self.starts, self.expiry) =
            (Some(consumer), starts, UnconfirmedExpiry::of(&snapshot));
        let contents = ViewContents { entries, checkpoint, error: None };
        let replaced = std::mem::replace(&mut *self.state.contents.write(), contents);
        drop((replaced, snapshot));
        self.notify(0, events);
        Ok(())
    }

    /// Gives a new listener the `current` values and `CaughtUp`, and registers it for changes.
    pub(super) fn add_listener(&mut self, listener: ViewListener, current: Vec<Message>) {
        let first = self.listeners.len();
        self.listeners.push(listener);
        self.notify(first, current.into_iter().map(TableEvent::Put).chain([TableEvent::CaughtUp]));
    }

    /// Calls the listeners from index `first` on, and drops those that break or panic.
    fn notify(&mut self, first: usize, events: impl IntoIterator<Item = TableEvent>) {
        *self.state.notifying_thread.lock() = Some(std::thread::current().id());
        for event in events {
            let is_done = |listener: &mut ViewListener| {
                let call = || rank::restart(|| listener(&event).is_break());
                let outcome = catch_unwind(AssertUnwindSafe(call));
                outcome.unwrap_or_else(|panic| {
                    tracing::error!(error = %Error::panicked(&*panic), "a view's listener is dropped");
                    true
                })
            };
            self.listeners.extract_if(first.., is_done).for_each(drop);
        }
        *self.state.notifying_thread.lock() = None;
    }
}
