//! A consumer for an async host. Its blocking calls run on the store's threads.
//!
//! A poll may be dropped after its messages were read. They then wait for the next poll. If any
//! other call comes first, or the group changes, the read is taken back as if it had never been.
//! Such a call ends by reading again, so that frequent ones cannot starve the polls.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use event_listener::EventListener;

use super::poll::{Fetched, check_max};
use super::wakeup::wait_for_any;
use super::{Consumer, Polled};
use crate::api::{Topic, Transaction};
use crate::debug::impl_debug;
use crate::error::Result;
use crate::log::Checkpoint;
use crate::message::MessageRef;
use crate::runtime::{JobKind, NEVER, Offloaded, Subject, any_event};
use crate::topic::Appended;

/// A [`Consumer`] whose calls are futures, for any runtime. [`Consumer::into_async`] makes one.
///
/// No future blocks the thread that polls it, and each is safe to drop, as in a `select!` or under a
/// timeout. The work runs on the store's threads, or with `compaction.threads` at 0 in
/// [`Store::maintain`](crate::Store::maintain).
///
/// ```
/// use lastword::{Result, Topic};
///
/// async fn bill(orders: &Topic) -> Result<()> {
///     let mut consumer = orders.consumer().join("billing", "first").open()?.into_async();
///     loop {
///         for message in &consumer.poll(100).await? {
///             println!("{message:?}");
///         }
///         consumer.commit().await?;
///     }
/// }
/// ```
pub struct AsyncConsumer {
    reader: Offloaded<Reader>,
    /// The queue and offset of each message that was acknowledged since the last call.
    acks: Vec<(u32, u64)>,
    /// Whether a transaction was dropped before its commit began. The next call then goes back.
    has_dropped_transaction: bool,
    topic: Topic,
}

struct Reader {
    consumer: Consumer,
    /// What the next poll returns.
    fetched: Option<Result<Polled>>,
    /// For a member, fires if its group has changed since just before that was read.
    group_changed: Option<EventListener>,
    /// The last end of a grace period for which a timer was set.
    timer: Duration,
    /// After a fetch that found nothing, the events that the next one waits for.
    listeners: Vec<EventListener>,
}

impl Consumer {
    /// Turns it into one whose calls are futures.
    pub fn into_async(mut self) -> AsyncConsumer {
        self.subscription.reads_ahead = true;
        let (topic, (fetched, group_changed, listeners)) =
            (self.topic().clone(), Default::default());
        let reader = Reader { consumer: self, fetched, group_changed, timer: NEVER, listeners };
        let reader = Offloaded::new(topic.inner.dir.env.blocking.clone(), reader);
        AsyncConsumer { reader, acks: Vec::new(), has_dropped_transaction: false, topic }
    }
}

impl AsyncConsumer {
    /// Its topic.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// Resolves to at least one message and at most `max`, also from a queue that it gains while it
    /// waits. If the future is dropped, the consumer is as if it had never been polled.
    ///
    /// An error in one queue stops only that queue, as in [`Consumer::poll`]. It is returned once at
    /// first, and again by each poll that would otherwise wait, until the queue is mended or paused.
    pub async fn poll(&mut self, max: usize) -> Result<Polled> {
        check_max(max)?;
        self.roll_back_if_dropped().await?;
        loop {
            let reader = self.reader.get().await?;
            if let Some(polled) = reader.hand_over(max)? {
                return Ok(polled);
            }
            // An acknowledgement may finish a queue, or let it move.
            if self.acks.is_empty() {
                any_event(&mut reader.listeners).await;
            }
            reader.take_acks(&mut self.acks);
            self.reader.lend(move |reader| reader.fetched = reader.fetch(max).transpose());
        }
    }

    /// [`Consumer::ack`], which takes effect with the next call.
    pub fn ack(&mut self, message: MessageRef<'_>) {
        self.acks.push((message.queue(), message.offset()));
    }

    /// [`Consumer::commit`]. If the future is dropped, the commit may still happen, and then does so
    /// before any later call.
    pub async fn commit(&mut self) -> Result<()> {
        self.with(Consumer::commit).await
    }

    /// [`Consumer::commit_transaction`]. If the future is dropped, the transaction either commits
    /// before any later call, or has its messages delivered again.
    pub fn commit_transaction(
        &mut self,
        transaction: Transaction,
    ) -> impl Future<Output = Result<Vec<Appended>>> + Send {
        // The future may never be polled, and a later commit must not pass what it was to write.
        let earlier = std::mem::replace(&mut self.has_dropped_transaction, true);
        async move {
            self.reader.get().await?;
            self.has_dropped_transaction = earlier;
            self.with(move |consumer| consumer.commit_transaction(transaction)).await
        }
    }

    async fn roll_back_if_dropped(&mut self) -> Result<()> {
        if self.has_dropped_transaction {
            let reader = self.reader.get().await?;
            reader.take_back();
            reader.take_acks(&mut self.acks);
            reader.listeners.clear();
            self.has_dropped_transaction = false;
            self.reader.lend(|reader| reader.consumer.abandon_transaction());
        }
        Ok(())
    }

    /// [`Consumer::checkpoint`]. It is never past a message that no poll has returned.
    pub async fn checkpoint(&mut self) -> Result<Checkpoint> {
        self.with(|consumer| Ok(consumer.checkpoint())).await
    }

    /// Runs any other call of the consumer off the polling thread, such as a seek or a rebuild.
    ///
    /// ```
    /// use lastword::{AsyncConsumer, Result, Seek};
    ///
    /// async fn start_over(consumer: &mut AsyncConsumer) -> Result<()> {
    ///     consumer.with(|consumer| consumer.seek_all(Seek::Earliest)).await
    /// }
    /// ```
    pub async fn with<T: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut Consumer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.roll_back_if_dropped().await?;
        let reader = self.reader.get().await?;
        let taken_back = reader.take_back();
        reader.take_acks(&mut self.acks);
        reader.listeners.clear();
        let call_and_read_again = move |reader: &mut Reader| {
            let result = call(&mut reader.consumer);
            if let Some(max) = taken_back {
                reader.fetched = reader.fetch(max).transpose();
            }
            result
        };
        self.reader.run(call_and_read_again).await
    }

    /// [`Consumer::close`].
    pub async fn close(self) -> Result<()> {
        let Self { reader, topic, .. } = self;
        // The last handle closes the store, which blocks too.
        reader.finish(move |reader| (reader.consumer.close(), topic).0).await
    }
}

impl Reader {
    fn take_acks(&mut self, acks: &mut Vec<(u32, u64)>) {
        if !acks.is_empty() {
            self.listeners.clear();
        }
        acks.drain(..).for_each(|message| self.consumer.cursors.ack(message));
    }

    /// Reads until it has messages, or else has registered for all events that could bring some.
    fn fetch(&mut self, max: usize) -> Result<Option<Polled>> {
        let (consumer, mut listeners) = (&mut self.consumer, None);
        consumer.cursors.open.values_mut().for_each(|cursor| cursor.before_read = None);
        self.group_changed = consumer.member().map(|member| member.session.changed.listen());
        loop {
            let Fetched { polled, more, assignment_changed } = consumer.fetch(max)?;
            if !polled.is_empty() {
                return Ok(Some(polled));
            }
            if more || assignment_changed {
                // A tag filter may pass over much, and other calls must not wait for all of it.
                return Ok(None);
            }
            if let Some(error) = consumer.cursors.current_error() {
                return Err(error);
            }
            match listeners {
                None => listeners = Some(consumer.events(max)),
                Some(listeners) => {
                    self.listen(listeners);
                    return Ok(None);
                }
            }
        }
    }

    /// Waits for `listeners`. The end of a grace period fires one only if something runs then.
    fn listen(&mut self, listeners: Vec<EventListener>) {
        self.listeners = listeners;
        let (env, timeout) = (&self.consumer.topic().inner.dir.env, self.consumer.next_timeout());
        let Some(member) = self.consumer.member().filter(|_| timeout != NEVER) else { return };
        if !env.read_only {
            let (group, delay) =
                (member.group.name().into(), timeout.saturating_sub(env.clock.elapsed()));
            env.scheduler.schedule(JobKind::Maintain, &Subject::Group(group), delay);
        } else if std::mem::replace(&mut self.timer, timeout) != timeout {
            // A read-only store runs no jobs.
            let (env, waker) = (env.clone(), self.consumer.waker());
            let timer = move || {
                wait_for_any(&env, Vec::new(), timeout);
                waker.wake();
            };
            if let Err(error) =
                std::thread::Builder::new().name("lastword-timer".into()).spawn(timer)
            {
                tracing::warn!(%error, "a member may be late to take over a vanished one's queues");
            }
        }
    }

    /// What was fetched, if a poll for `max` messages would still have brought it.
    fn hand_over(&mut self, max: usize) -> Result<Option<Polled>> {
        let has_fired =
            |it: EventListener| pin!(it).poll(&mut Context::from_waker(Waker::noop())).is_ready();
        if self.group_changed.take().is_some_and(has_fired)
            || self.fetched.iter().flatten().any(|polled| polled.len() > max)
        {
            self.take_back();
        }
        self.consumer.must_poll &= self.fetched.is_none();
        self.fetched.take().transpose()
    }

    /// Returns the number of messages. An error stays, since it may not be reported again.
    fn take_back(&mut self) -> Option<usize> {
        let polled = self.fetched.take_if(|fetched| fetched.is_ok())?.ok()?;
        self.consumer.cursors.take_back(&polled.reads);
        Some(polled.len())
    }
}

impl_debug!(AsyncConsumer, |it| { topic: it.topic.name() });
