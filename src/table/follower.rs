//! Keeps a view's map up with its topic, and tells the listeners.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::thread::ThreadId;
use std::time::Duration;

use super::TableEvent;
use super::entries::Entries;
use super::hidden::Hidden;
use super::origins::Origins;
use crate::api::Topic;
use crate::consumer::{Consumer, Polled, QueueState};
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::queue::Checkpoint;
use crate::sync::{Mutex, RwLock};

/// The longest wait for a message. Retention sends none, and a failure is tried again after this.
pub(super) const ROUND: Duration = Duration::from_secs(1);

pub(super) type Listener = Box<dyn FnMut(&TableEvent) -> ControlFlow<()> + Send>;

/// What the follower changes and others look at.
pub(super) struct Board {
    pub table: RwLock<Table>,
    /// Ends the follower's wait for messages.
    pub waker: Mutex<Waker>,
    /// The thread that is calling listeners.
    pub announcer: Mutex<Option<ThreadId>>,
}

/// One lock covers all, so a checkpoint never claims what the entries lack.
pub(super) struct Table {
    pub entries: Entries,
    pub checkpoint: Checkpoint,
    /// Why the entries may be out of date.
    pub trouble: Option<Error>,
}

pub(super) struct Follower {
    topic: Topic,
    board: Arc<Board>,
    /// `None` until the table is built from a snapshot, and when it must be built again.
    consumer: Option<Consumer>,
    origins: Origins,
    hidden: Hidden,
    listeners: Vec<Listener>,
}

/// What one step came to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// The table has all that was committed before the step.
    CaughtUp,
    Advanced,
    /// There is more, but it cannot be read yet.
    Stalled,
}

impl Follower {
    pub(super) fn start(topic: &Topic) -> Result<(Self, Arc<Board>)> {
        let (entries, checkpoint) = (Entries::new(topic), Checkpoint::empty(topic.id()));
        let board = Arc::new(Board {
            table: RwLock::new(Table { entries, checkpoint, trouble: None }),
            waker: Mutex::new(Waker::noop().clone()),
            announcer: Mutex::default(),
        });
        let (consumer, origins, hidden, listeners) = Default::default();
        let mut follower = Self {
            topic: topic.clone(),
            board: board.clone(),
            consumer,
            origins,
            hidden,
            listeners,
        };
        follower.rebuild().map(|()| (follower, board))
    }

    /// Applies what has come, or what comes within a round.
    pub(super) fn follow(&mut self) -> Result<()> {
        let stepped = self.step(ROUND);
        self.note(stepped.map(drop))
    }

    /// Applies all that was committed before the call.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let caught_up = self.reach_the_ends();
        self.note(caught_up)
    }

    /// It aims at the ends as they are now, so that writers who never pause cannot keep it going.
    fn reach_the_ends(&mut self) -> Result<()> {
        self.topic.refresh()?;
        let queues = self.topic.queues()?;
        let ends = queues.iter().map(|queue| Ok((queue.number(), queue.offsets()?.end)));
        let (mut ends, mut stalls) = (ends.collect::<Result<Vec<_>>>()?, 0);
        loop {
            // One stall may be no more than the wake-up that was meant for the view's thread.
            let step = self.step(if stalls > 1 { ROUND } else { Duration::ZERO })?;
            let checkpoint = &self.board.table.read().checkpoint;
            ends.retain(|(queue, end)| checkpoint.get(*queue).is_none_or(|at| at.offset() < *end));
            if step == Step::CaughtUp || ends.is_empty() {
                return Ok(());
            }
            stalls = if step == Step::Stalled { stalls + 1 } else { 0 };
        }
    }

    /// Keeps an error for as long as any queue cannot be read, whatever the others bring.
    fn note(&self, result: Result<()>) -> Result<()> {
        let mut queues = self.consumer.iter().flat_map(Consumer::status);
        let stuck = queues.any(|queue| queue.state == QueueState::Failed);
        let trouble = &mut self.board.table.write().trouble;
        *trouble = result.clone().err().or(trouble.take().filter(|_| stuck));
        result
    }

    fn step(&mut self, timeout: Duration) -> Result<Step> {
        if let Some(consumer) = &mut self.consumer
            && !self.hidden.may_be_live(&self.topic)
        {
            match consumer.poll(usize::MAX, timeout) {
                Err(error) if error.kind() == ErrorKind::PositionLost => {
                    tracing::info!(%error, "a table view is being rebuilt");
                }
                Err(error) => return Err(error),
                Ok(polled) => {
                    // Without them what was polled cannot be applied, so it must be read again.
                    let checkpoint = consumer.checkpoint();
                    let origins = Origins::of(&self.topic).inspect_err(|_| self.consumer = None)?;
                    if origins.has_all_queues_of(&self.origins) {
                        let step = self.apply(&polled, checkpoint);
                        self.forget_trimmed(origins);
                        return Ok(step);
                    }
                }
            }
        }
        self.rebuild().map(|()| Step::CaughtUp)
    }

    fn apply(&mut self, polled: &Polled, checkpoint: Checkpoint) -> Step {
        let keyed = || polled.iter().filter(|message| message.key().is_some());
        // Copying comes first, so that look-ups wait only for the map to change.
        let copies: Vec<_> = keyed().map(|message| message.to_message().detach()).collect();
        let (mut table, mut events) = (self.board.table.write(), Vec::new());
        for message in copies {
            if message.value().is_some() {
                table.entries.insert(message.clone());
                events.push(TableEvent::Put(message));
            } else if table.entries.remove(message.as_ref()) {
                events.push(TableEvent::removal(message.as_ref()));
            }
        }
        table.checkpoint = checkpoint;
        drop(table);
        self.announce(events);
        match (polled.is_caught_up(), polled.is_empty()) {
            (true, _) => Step::CaughtUp,
            (false, false) => Step::Advanced,
            (false, true) => Step::Stalled,
        }
    }

    /// Removes the entries that retention or a trim has dropped from the topic.
    fn forget_trimmed(&mut self, origins: Origins) {
        if std::mem::replace(&mut self.origins, origins).has_starts_of(&self.origins) {
            return;
        }
        let table = self.board.table.read();
        let gone: Vec<_> = table
            .entries
            .iter()
            .filter(|it| self.origins.has_passed(it.queue(), it.offset()))
            .cloned()
            .collect();
        drop(table);
        let mut table = self.board.table.write();
        gone.iter().for_each(|message| _ = table.entries.remove(message.as_ref()));
        drop(table);
        self.announce(gone.iter().map(|message| TableEvent::removal(message.as_ref())));
    }

    /// Replaces the table with a snapshot's in one step, and announces the difference.
    fn rebuild(&mut self) -> Result<()> {
        self.consumer = None;
        let (origins, snapshot) = (Origins::of(&self.topic)?, self.topic.snapshot()?);
        let (mut entries, mut events) = (Entries::new(&self.topic), Vec::new());
        let old = self.board.table.read();
        for message in snapshot.scan() {
            let message = message?;
            let known = old.entries.rival(message.as_ref()).filter(|known| **known == message);
            let copy = known.cloned().unwrap_or_else(|| message.detach());
            if known.is_none() && !self.listeners.is_empty() {
                events.push(TableEvent::Put(copy.clone()));
            }
            entries.insert(copy);
        }
        let gone =
            old.entries.iter().map(Message::as_ref).filter(|it| entries.rival(*it).is_none());
        events.extend(gone.map(TableEvent::removal));
        drop(old);

        let checkpoint = snapshot.checkpoint();
        let consumer =
            self.topic.consumer().checkpoint(checkpoint.clone()).whole_batches().open()?;
        *self.board.waker.lock() = consumer.waker();
        (self.consumer, self.origins, self.hidden) =
            (Some(consumer), origins, Hidden::by(&snapshot));
        let table = Table { entries, checkpoint, trouble: None };
        let replaced = std::mem::replace(&mut *self.board.table.write(), table);
        drop((replaced, snapshot));
        self.announce(events);
        Ok(())
    }

    /// Shows a new listener `current` and the marker, and keeps it for what follows.
    pub(super) fn add_listener(&mut self, listener: Listener, current: Vec<Message>) {
        let mut newcomer = vec![listener];
        let events = current.into_iter().map(TableEvent::Put).chain([TableEvent::CaughtUp]);
        self.board.tell(&mut newcomer, events);
        self.listeners.extend(newcomer);
    }

    fn announce(&mut self, events: impl IntoIterator<Item = TableEvent>) {
        self.board.tell(&mut self.listeners, events);
    }
}

impl Board {
    /// Calls the listeners, and drops those that have had enough or that panic.
    fn tell(&self, listeners: &mut Vec<Listener>, events: impl IntoIterator<Item = TableEvent>) {
        *self.announcer.lock() = Some(std::thread::current().id());
        for event in events {
            listeners.retain_mut(|listener| {
                let answer = catch_unwind(AssertUnwindSafe(|| listener(&event)));
                let answer = answer.map_err(|panic| Error::panicked(&*panic));
                answer
                    .inspect_err(|error| tracing::error!(%error, "a view's listener is dropped"))
                    .is_ok_and(|answer| answer.is_continue())
            });
        }
        *self.announcer.lock() = None;
    }
}
