//! Pushing a consumer's messages onto the host's executor. `dispatch` is the listener's thread, and
//! `buffer` tracks the messages that it has fetched and not yet acknowledged.

mod buffer;
mod dispatch;

use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use super::{AckMode, Consumer, ConsumerOptions};
use crate::debug::impl_debug;
use crate::error::{Error, IoContext, Result};
use crate::log::Checkpoint;
use crate::message::Message;
use dispatch::ListenerShared;

type Handler = Box<dyn Fn(&Message) + Send + Sync>;
type ErrorHandler = Box<dyn FnMut(Error) + Send>;

/// How to open a [`Listener`].
#[must_use = "the options do nothing until they are opened"]
pub struct ListenerOptions {
    consumer: ConsumerOptions,
    handler: Handler,
    permits: usize,
    on_error: ErrorHandler,
}

/// A consumer with a thread of its own, which hands each message to the host's executor.
///
/// A message is acknowledged when its handler returns, and none is submitted while an earlier one
/// of its key is unfinished. With a group, what is acknowledged is committed within a second.
///
/// Dropping it stops it, but neither waits for handlers, nor commits, nor leaves its group.
///
/// ```
#[doc = example_setup!(store)]
/// let orders = store.create_topic("orders", TopicConfig::default())?;
/// let (executor, work) = std::sync::mpsc::sync_channel::<Delivery>(16);
/// let listener = orders
///     .consumer()
///     .listen(|message| println!("{message:?}"))
///     .open(move |delivery| executor.try_send(delivery).map_err(|_| SubmitError::Full))?;
///
/// orders.put("order-1", "placed")?;
/// work.recv()?.run();
/// assert_eq!(listener.close()?.get(0).map(|position| position.offset()), Some(1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a listener stops when it is dropped"]
pub struct Listener {
    shared: Arc<ListenerShared>,
    thread: Option<JoinHandle<()>>,
}

/// One call of a listener's handler, for the executor to [run](Self::run) on any thread.
///
/// One that is dropped after it was accepted is reported, and its message is submitted again.
#[must_use = "a delivery does nothing until it is run"]
pub struct Delivery {
    shared: Weak<ListenerShared>,
    id: u64,
}

/// Why an executor did not take a [`Delivery`].
///
/// Either way the message is kept, and submitted again after a wait that doubles from 100 ms to
/// 1 s. Nothing after it is submitted until it is accepted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SubmitError {
    /// It has no room at present. This is not an error, and is not reported.
    #[error("the executor is full")]
    Full,
    /// Anything else, with the cause, which is [reported](ListenerOptions::on_error).
    #[error(transparent)]
    Failed(Box<dyn std::error::Error + Send + Sync>),
}

impl ConsumerOptions {
    /// Pushes messages to `handler`, instead of having them polled. If it panics, that is reported,
    /// and it gets the message again with the same back-off as for a full executor.
    pub fn listen(self, handler: impl Fn(&Message) + Send + Sync + 'static) -> ListenerOptions {
        ListenerOptions {
            consumer: self.ack_mode(AckMode::Explicit),
            handler: Box::new(handler),
            permits: 256,
            on_error: Box::new(|error| tracing::error!(%error, "a listener has met an error")),
        }
    }
}

impl ListenerOptions {
    /// The most messages that are submitted and unfinished at once: 256 by default. At most as
    /// many again wait to be submitted.
    pub fn permits(self, permits: usize) -> Self {
        Self { permits, ..self }
    }

    /// Sets the callback for errors, which runs on the listener's thread. By default errors are
    /// logged through `tracing`.
    ///
    /// The listener continues after an error, unless it was evicted or its topic or store is gone.
    pub fn on_error(self, on_error: impl FnMut(Error) + Send + 'static) -> Self {
        Self { on_error: Box::new(on_error), ..self }
    }

    /// Opens the consumer and starts the thread. `executor` must not wait for room: it takes the
    /// delivery, runs it on the spot, or says why not.
    pub fn open(
        self,
        mut executor: impl FnMut(Delivery) -> Result<(), SubmitError> + Send + 'static,
    ) -> Result<Listener> {
        if self.permits == 0 {
            return Err(Error::invalid("a listener needs at least one permit"));
        }
        let mut consumer = self.consumer.open()?;
        consumer.has_listener = true;
        let path = consumer.topic().inner.dir.path.clone();
        let shared = Arc::new(ListenerShared::new(consumer, self.handler, self.permits));
        let theirs = shared.clone();
        let run = move || dispatch::run(&theirs, &mut executor, self.on_error);
        let thread = std::thread::Builder::new().name("lastword-listener".into());
        let thread = thread.spawn(run).io_context("start a listener for", &path)?;
        Ok(Listener { shared, thread: Some(thread) })
    }
}

impl Listener {
    /// Runs `work` on its consumer, to seek, rebuild, pause, commit or take a checkpoint. A poll is
    /// refused. Nothing is submitted or acknowledged meanwhile.
    ///
    /// After a seek, no handler starts on or retries a message from before it.
    pub fn control<T>(&self, work: impl FnOnce(&mut Consumer) -> Result<T>) -> Result<T> {
        self.shared.control(work)
    }

    /// Stops submitting, waits for the handlers that are running, commits if it has a group, and
    /// leaves that. Returns where to resume: at the first message whose handler has not returned.
    ///
    /// Deliveries that the executor still has do nothing from then on.
    pub fn close(mut self) -> Result<Checkpoint> {
        self.stop();
        let mut consumer = self.shared.take_when_idle()?;
        let committed = if consumer.has_group() { consumer.commit() } else { Ok(()) };
        let checkpoint = consumer.checkpoint();
        committed.and(consumer.close()).map(|()| checkpoint)
    }

    fn stop(&mut self) {
        self.shared.stop();
        // A handler or the error callback may be closing the listener from its own thread.
        let other = |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
        self.thread.take().filter(other).map(JoinHandle::join);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop();
        drop(self.shared.take());
    }
}

impl Delivery {
    /// Calls the handler, unless a seek, a close or a rebalance cancelled that. It never panics.
    pub fn run(self) {
        let Some(shared) = self.shared.upgrade() else { return };
        shared.run_handler(self.id);
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            shared.delivery_dropped(self.id);
        }
    }
}

impl_debug!(ListenerOptions, |it| { consumer: it.consumer, permits: it.permits });
impl_debug!(Listener, |_| {});
impl_debug!(Delivery, |_| {});
