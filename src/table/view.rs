//! A copy of the table in memory.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::TableEvent;
use super::updater::{POLL_INTERVAL, ViewState, ViewUpdater};
use super::view_map::ViewMap;
use crate::api::Topic;
use crate::debug::impl_debug;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::log::Checkpoint;
use crate::message::Message;
use crate::sync::{Mutex, Ordering, rank};

/// A topic's table as a map in memory, which follows the topic and owns copies of its messages.
///
/// It has a background thread, unless its store has no threads or is read-only. In that case it
/// advances only when it is [refreshed](Self::refresh). If it has missed a delete, it rebuilds
/// itself from a snapshot. While it cannot follow the topic, its lookups fail with the reason.
///
/// ```
#[doc = example_setup!(store)]
/// let prices = store.create_topic("prices", TopicConfig::default().queues(4))?;
/// let view = prices.view()?;
/// prices.put("AAPL", "190.1")?;
///
/// view.refresh()?;
/// assert_eq!(view.get("AAPL")?.and_then(|price| price.value_bytes()), Some("190.1".into()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct TableView {
    state: Arc<ViewState>,
    /// The view's thread holds it while it waits for messages.
    updater: Arc<Mutex<ViewUpdater, rank::ViewUpdater>>,
    thread: Option<JoinHandle<()>>,
}

impl Topic {
    /// Loads its table into a [`TableView`], which has every committed write when this returns.
    pub fn view(&self) -> Result<TableView> {
        let updater = ViewUpdater::start(self)?;
        let (state, updater) = (updater.state.clone(), Arc::new(Mutex::new(updater)));
        let thread = self.inner.has_threads().then(|| {
            let (state, updater) = (state.clone(), updater.clone());
            thread::Builder::new().name("lastword-view".into()).spawn(move || run(&state, &updater))
        });
        let thread = thread.transpose().io_context("start a thread for", &self.inner.dir.path)?;
        Ok(TableView { state, updater, thread })
    }
}

impl TableView {
    /// The message that holds a key's value, as [`Topic::get`] gives it. It does no I/O, except
    /// to look up when a time to live began where the clock has been wrong.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        self.with_map(|entries| {
            let live = || entries.of_key(key.as_ref()).filter_map(|it| self.if_live(it));
            let mut found = live();
            let (first, None) = (found.next(), found.next()) else {
                let all = live().collect::<Result<Vec<_>>>()?;
                return Err(self.state.topic.inner.last_layout().ambiguous(&all));
            };
            first.transpose()
        })
    }

    /// The latest message of every live key at one moment, in any order. They share its bytes.
    pub fn messages(&self) -> Result<Vec<Message>> {
        self.with_map(|entries| entries.iter().filter_map(|it| self.if_live(it)).collect())
    }

    /// How far it has come: lookups from now on reflect every message below these positions.
    pub fn checkpoint(&self) -> Checkpoint {
        self.state.contents.read().checkpoint.clone()
    }

    /// Returns once all that was committed before the call is applied, and listeners were told.
    pub fn refresh(&self) -> Result<()> {
        self.take_over(ViewUpdater::catch_up)
    }

    /// Calls `listener` with the view's current values and [`TableEvent::CaughtUp`], and from then
    /// on with each change after it is applied, until it breaks or panics. After a rebuild it gets
    /// the difference.
    ///
    /// It runs on the thread that updates the view, and delays the updates. It may read the view,
    /// but cannot refresh it or add a listener.
    ///
    /// ```
    /// # use std::ops::ControlFlow;
    #[doc = example_setup!(topic)]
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
        self.take_over(|updater| {
            updater.add_listener(Box::new(listener), self.messages()?);
            Ok(())
        })
    }

    fn if_live(&self, message: &Message) -> Option<Result<Message>> {
        self.state.topic.inner.is_live(message).map(|it| it.then(|| message.clone())).transpose()
    }

    fn with_map<T>(&self, read: impl FnOnce(&ViewMap) -> Result<T>) -> Result<T> {
        let contents = self.state.contents.read();
        contents.error.clone().map_or_else(|| read(&contents.entries), Err)
    }

    fn take_over(&self, work: impl FnOnce(&mut ViewUpdater) -> Result<()>) -> Result<()> {
        let Self { state, updater, .. } = self;
        if *state.notifying_thread.lock() == Some(thread::current().id()) {
            let text = "a view's listener can neither refresh it nor listen to it";
            return Err(Error::invalid(text));
        }
        let _takeover = state.takeover.lock();
        state.waker.lock().wake_by_ref();
        work(&mut updater.lock())
    }
}

/// The work of the view's thread. It ends with the view, its topic or its store.
fn run(state: &ViewState, updater: &Mutex<ViewUpdater, rank::ViewUpdater>) {
    let (topic, stopping) = (&state.topic, || state.stopping.load(Ordering::SeqCst));
    while !stopping() {
        drop(state.takeover.lock());
        let Err(error) = updater.lock().follow() else { continue };
        if matches!(error.kind(), ErrorKind::Closed | ErrorKind::NotFound)
            && topic.refresh().is_err()
        {
            return;
        }
        let env = &topic.inner.dir.env;
        let deadline = env.deadline(POLL_INTERVAL);
        env.wait_for(|| state.stopped.listen(), deadline, || stopping().then_some(()));
    }
}

impl Drop for TableView {
    fn drop(&mut self) {
        self.state.stopping.store(true, Ordering::SeqCst);
        self.state.stopped.notify(usize::MAX);
        self.state.waker.lock().wake_by_ref();
        // A listener can drop the view on that very thread.
        let is_other = |it: &JoinHandle<()>| it.thread().id() != thread::current().id();
        self.thread.take().filter(is_other).map(JoinHandle::join);
    }
}

impl_debug!(TableView, |it| { topic: it.state.topic.name() });
