//! A consumer for an async host. Its blocking calls run on the store's threads.
//!
//! A poll may be dropped after its messages were read. They then wait for the next poll, and until
//! they are handed over they count as unacknowledged, so no commit passes them.

use event_listener::EventListener;

use super::poll::{Fetched, check_max};
use super::wakeup::wait_for_any;
use super::{AckMode, Consumer, Polled};
use crate::api::Topic;
use crate::debug::impl_debug;
use crate::error::Result;
use crate::log::{Checkpoint, Messages};
use crate::message::MessageRef;
use crate::runtime::{JobKind, NEVER, Offloaded, Subject, any_event};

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
    topic: Topic,
}

struct Reader {
    consumer: Consumer,
    /// What the next poll returns.
    fetched: Option<Result<Polled>>,
    /// After a fetch that found nothing, the events that the next one waits for.
    listeners: Vec<EventListener>,
}

impl Consumer {
    /// Turns it into one whose calls are futures.
    pub fn into_async(mut self) -> AsyncConsumer {
        self.subscription.reads_ahead = true;
        let topic = self.topic().clone();
        let reader = Reader { consumer: self, fetched: None, listeners: Vec::new() };
        let reader = Offloaded::new(topic.inner.dir.env.blocking.clone(), reader);
        AsyncConsumer { reader, acks: Vec::new(), topic }
    }
}

impl AsyncConsumer {
    /// Its topic.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// Resolves to at least one message and at most `max`, also from a queue that it gains while it
    /// waits. If the future is dropped, the next poll has whatever it had read.
    ///
    /// An error in one queue stops only that queue, as in [`Consumer::poll`]. It is returned once at
    /// first, and again by each poll that would otherwise wait, until the queue is mended or paused.
    pub async fn poll(&mut self, max: usize) -> Result<Polled> {
        check_max(max)?;
        loop {
            let reader = self.reader.get().await?;
            if let Some(polled) = reader.hand_over()? {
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

    /// [`Consumer::checkpoint`]. It is never past a message that no poll has returned.
    pub async fn checkpoint(&mut self) -> Result<Checkpoint> {
        let reader = self.reader.get().await?;
        reader.take_acks(&mut self.acks);
        Ok(reader.consumer.checkpoint())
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
        let reader = self.reader.get().await?;
        reader.take_acks(&mut self.acks);
        reader.listeners.clear();
        self.reader.run(|reader| call(&mut reader.consumer)).await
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
        acks.drain(..).for_each(|message| _ = self.consumer.cursors.ack(message));
    }

    /// Reads until it has messages, or else has registered for all events that could bring some.
    fn fetch(&mut self, max: usize) -> Result<Option<Polled>> {
        let (consumer, mut listeners) = (&mut self.consumer, None);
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

    /// Waits for `listeners`. The end of a grace period fires one only if the group's job runs then.
    fn listen(&mut self, listeners: Vec<EventListener>) {
        let (env, timeout) = (&self.consumer.topic().inner.dir.env, self.consumer.next_timeout());
        match self.consumer.member().filter(|_| timeout != NEVER) {
            // A read-only store runs no jobs.
            Some(_) if env.read_only => return wait_for_any(env, listeners, timeout),
            Some(member) => {
                let (group, delay) =
                    (member.group.name().into(), timeout.saturating_sub(env.clock.elapsed()));
                env.scheduler.schedule(JobKind::Maintain, &Subject::Group(group), delay);
            }
            None => {}
        }
        self.listeners = listeners;
    }

    /// What was fetched, less the messages of queues that were sought in or lost since.
    fn hand_over(&mut self) -> Result<Option<Polled>> {
        let Some(mut polled) = self.fetched.take().transpose()? else { return Ok(None) };
        let (Consumer { cursors, subscription, .. }, reads) =
            (&mut self.consumer, polled.reads.len());
        polled.reads.retain(|read: &Messages| {
            let first = read.get(0).map(|first| (first.queue(), first.offset()));
            first.is_some_and(|first| match subscription.ack_mode {
                AckMode::OnPoll => cursors.ack(first),
                AckMode::Explicit => cursors.awaiting_ack(first).is_some(),
            })
        });
        polled.caught_up &= polled.reads.len() == reads;
        Ok((!polled.is_empty()).then_some(polled))
    }
}

impl_debug!(AsyncConsumer, |it| { topic: it.topic.name() });
