//! A copy of the table in memory.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use event_listener::Event;

use super::TableEvent;
use super::entries::Entries;
use super::follower::{Board, Follower, ROUND};
use crate::api::Topic;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::message::Message;
use crate::queue::Checkpoint;
use crate::sync::{AtomicBool, Mutex, Ordering};

/// A topic's table as a map in memory, which follows the topic and owns copies of its messages.
///
/// It has a thread of its own, unless it was made in a store that has none or is read-only. There
/// it moves only when it is [refreshed](Self::refresh). If it has missed a delete, it rebuilds
/// itself from a snapshot. While it cannot follow, its look-ups fail with the reason.
///
/// ```
/// # use lastword::{Store, TopicConfig};
/// # let dir = tempfile::tempdir()?;
/// # let store = Store::open(dir.path())?;
/// let prices = store.create_topic("prices", TopicConfig::default().queues(4))?;
/// let view = prices.view()?;
/// prices.put("AAPL", "190.1")?;
///
/// view.refresh()?;
/// assert_eq!(view.get("AAPL")?.and_then(|price| price.value_bytes()), Some("190.1".into()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct TableView {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    topic: Topic,
    board: Arc<Board>,
    /// The view's thread holds it while it waits for messages.
    follower: Mutex<Follower>,
    /// A caller holds it to keep the view's thread from taking the follower again.
    turnstile: Mutex<()>,
    stopping: AtomicBool,
    stopped: Event,
}

impl Topic {
    /// Loads its table into a [`TableView`], which has every committed write when this returns.
    pub fn view(&self) -> Result<TableView> {
        let (follower, board) = Follower::start(self)?;
        let (follower, topic) = (Mutex::new(follower), self.clone());
        let (turnstile, stopping, stopped) = Default::default();
        let shared = Arc::new(Shared { topic, board, follower, turnstile, stopping, stopped });
        let thread = self.inner.has_threads().then(|| {
            let shared = shared.clone();
            thread::Builder::new().name("lastword-view".into()).spawn(move || shared.follow())
        });
        let thread = thread.transpose().io_context("start a thread for", &self.inner.dir.path)?;
        Ok(TableView { shared, thread })
    }
}

impl TableView {
    /// The message that holds a key's value, as [`Topic::get`] gives it. It does no I/O, except
    /// to look up when a time to live began where the clock has been wrong.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        let core = &self.shared.topic.inner;
        self.look(|entries| {
            let all = entries.of_key(key.as_ref());
            let mut live = all.filter(|it| core.is_live(it)).cloned();
            match (live.next(), live.next()) {
                (Some(a), Some(b)) => {
                    Err(core.ambiguous(&[a, b].into_iter().chain(live).collect::<Vec<_>>()))
                }
                (found, _) => Ok(found),
            }
        })
    }

    /// The latest message of every live key at one moment, in no promised order. Their bytes are
    /// shared with the view.
    pub fn messages(&self) -> Result<Vec<Message>> {
        let core = &self.shared.topic.inner;
        self.look(|all| Ok(all.iter().filter(|it| core.is_live(it)).cloned().collect()))
    }

    /// How far it has come: look-ups from now on reflect every message below these positions.
    pub fn checkpoint(&self) -> Checkpoint {
        self.shared.board.table.read().checkpoint.clone()
    }

    /// Returns once all that was committed before the call is applied, and the listeners have
    /// been told.
    pub fn refresh(&self) -> Result<()> {
        self.take_over(Follower::catch_up)
    }

    /// Shows `listener` the view's values and [`TableEvent::CaughtUp`] now, and from then on each
    /// change after it is applied, until it breaks or panics. A rebuild shows as its difference.
    ///
    /// It runs on the thread that moves the view, and holds that up. It may look at the view, but
    /// is refused a refresh or another listener.
    ///
    /// ```
    /// # use std::ops::ControlFlow;
    /// # use lastword::{Store, TableEvent, TopicConfig};
    /// # let dir = tempfile::tempdir()?;
    /// # let store = Store::open(dir.path())?;
    /// # let topic = store.create_topic("prices", TopicConfig::default())?;
    /// let (view, (sender, events)) = (topic.view()?, std::sync::mpsc::channel());
    /// view.listen(move |event| match sender.send(event.clone()) {
    ///     Ok(()) => ControlFlow::Continue(()),
    ///     Err(_) => ControlFlow::Break(()),
    /// })?;
    /// topic.put("AAPL", "190.1")?;
    ///
    /// assert_eq!(events.recv()?, TableEvent::CaughtUp);
    /// assert!(matches!(events.recv()?, TableEvent::Put(_)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn listen(
        &self,
        listener: impl FnMut(&TableEvent) -> ControlFlow<()> + Send + 'static,
    ) -> Result<()> {
        self.take_over(|follower| {
            follower.add_listener(Box::new(listener), self.messages()?);
            Ok(())
        })
    }

    fn look<T>(&self, look: impl FnOnce(&Entries) -> Result<T>) -> Result<T> {
        let table = self.shared.board.table.read();
        table.trouble.clone().map_or_else(|| look(&table.entries), Err)
    }

    fn take_over(&self, work: impl FnOnce(&mut Follower) -> Result<()>) -> Result<()> {
        let Shared { board, follower, turnstile, .. } = &*self.shared;
        if *board.announcer.lock() == Some(thread::current().id()) {
            return Err(Error::invalid(
                "a view's listener can neither refresh it nor listen to it",
            ));
        }
        let _turnstile = turnstile.lock();
        board.waker.lock().wake_by_ref();
        work(&mut follower.lock())
    }
}

impl Shared {
    /// The work of the view's thread. It ends with the view, its topic or its store.
    fn follow(&self) {
        let (env, stopping) = (&self.topic.inner.dir.env, || self.stopping.load(Ordering::SeqCst));
        while !stopping() {
            drop(self.turnstile.lock());
            let followed = self.follower.lock().follow();
            match followed.map_err(|error| error.kind()) {
                Ok(()) => {}
                Err(ErrorKind::Closed | ErrorKind::NotFound) if self.topic.refresh().is_err() => {
                    return;
                }
                Err(_) => {
                    env.wait_for(&self.stopped, env.deadline(ROUND), || stopping().then_some(()));
                }
            }
        }
    }
}

impl Drop for TableView {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::SeqCst);
        self.shared.stopped.notify(usize::MAX);
        self.shared.board.waker.lock().wake_by_ref();
        // A listener can drop the view on that very thread.
        if let Some(own) =
            self.thread.take().filter(|it| it.thread().id() != thread::current().id())
        {
            _ = own.join();
        }
    }
}

impl fmt::Debug for TableView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableView")
            .field("topic", &self.shared.topic.name())
            .finish_non_exhaustive()
    }
}
