//! A watch for an async host. Its reads run on the store's threads.

use std::collections::VecDeque;
use std::time::Duration;

use event_listener::EventListener;

use super::read_ahead::{ReadAhead, Step};
use super::watch_reader::{Outcome, ScanAhead, WatchReader};
use super::{TableEvent, Watch, WatchToken};
use crate::debug::impl_debug;
use crate::error::Result;
use crate::runtime::{Offloaded, any_event};

/// A [`Watch`] whose events are awaited, on any runtime. [`Watch::into_async`] makes one.
///
/// Its future never blocks the thread that polls it, and loses no event if it is dropped. The work
/// runs on the store's threads, or with `compaction.threads` at 0 in
/// [`Store::maintain`](crate::Store::maintain).
///
/// ```
/// use lastword::{Result, Topic};
///
/// async fn follow(config: &Topic) -> Result<()> {
///     let mut watch = config.watch().prefix("db/").open()?.into_async();
///     loop {
///         println!("{:?}", watch.next().await?);
///     }
/// }
/// ```
pub struct AsyncWatch {
    reader: Offloaded<Reader>,
    /// It stays here while the reader is lent, so that the token is always at hand.
    ahead: ReadAhead,
    topic: String,
}

struct Reader {
    watch: WatchReader,
    /// What the last read has brought.
    steps: VecDeque<Step>,
    /// After a read that found nothing, the events that the next one waits for.
    listeners: Vec<EventListener>,
}

impl Watch {
    /// Turns it into one whose events are awaited.
    pub fn into_async(self) -> AsyncWatch {
        let Self { reader: watch, ahead } = self;
        let (pool, topic) =
            (watch.topic().inner.dir.env.blocking.clone(), watch.topic().name().into());
        let reader = Reader { watch, steps: VecDeque::new(), listeners: Vec::new() };
        AsyncWatch { reader: Offloaded::new(pool, reader), ahead, topic }
    }
}

impl AsyncWatch {
    /// The next event, as from [`Watch::poll`] with no timeout.
    pub async fn next(&mut self) -> Result<TableEvent> {
        if let Some(event) = self.ahead.pop() {
            return event;
        }
        loop {
            let reader = self.reader.get().await?;
            self.ahead.steps = std::mem::take(&mut reader.steps);
            if let Some(event) = self.ahead.pop() {
                return event;
            }
            any_event(&mut reader.listeners).await;
            self.reader.lend(Reader::read);
        }
    }

    /// The next event if it is already read, so that a host can send several together. It starts no
    /// read: only [`next`](Self::next) does.
    pub fn try_next(&mut self) -> Option<Result<TableEvent>> {
        self.ahead.pop()
    }

    /// [`Watch::token`]. It moves past the messages of other keys while [`next`](Self::next) is
    /// awaited, even if that future is then dropped.
    pub fn token(&self) -> WatchToken {
        self.ahead.token.clone()
    }

    /// Drops it off the polling thread. A watch that has not caught up holds a snapshot, whose end
    /// may remove files.
    pub async fn close(self) -> Result<()> {
        self.reader.finish(|_| Ok(())).await
    }
}

impl Reader {
    /// Reads once, and if there is nothing more, registers for all that could bring an event.
    fn read(&mut self) {
        // To miss no event, it registers the listeners and then reads again.
        if self.finds_nothing() {
            let listeners = self.watch.events();
            if self.finds_nothing() {
                self.listeners = listeners;
            }
        }
    }

    fn finds_nothing(&mut self) -> bool {
        self.watch.read(Duration::ZERO, ScanAhead::ToLimit, &mut self.steps) == Outcome::Idle
            && !self.steps.iter().any(Step::is_returned)
            && !self.watch.take_has_more()
    }
}

impl_debug!(AsyncWatch, |it| { topic: it.topic });
