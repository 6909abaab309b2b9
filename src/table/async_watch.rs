//! A watch for an async host. Its reads run on the store's threads.

use std::collections::VecDeque;
use std::time::Duration;

use event_listener::EventListener;

use super::watch::READ_AHEAD_MESSAGES;
use super::{TableEvent, Watch};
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
    topic: String,
}

struct Reader {
    watch: Watch,
    /// What was read ahead. An error can only be the last.
    events: VecDeque<Result<TableEvent>>,
    /// After a read that found nothing, the events that the next one waits for.
    listeners: Vec<EventListener>,
}

impl Watch {
    /// Turns it into one whose events are awaited.
    pub fn into_async(self) -> AsyncWatch {
        let (pool, topic) =
            (self.topic().inner.dir.env.blocking.clone(), self.topic().name().into());
        let reader = Reader { watch: self, events: VecDeque::new(), listeners: Vec::new() };
        AsyncWatch { reader: Offloaded::new(pool, reader), topic }
    }
}

impl AsyncWatch {
    /// The next event, as from [`Watch::poll`] with no timeout.
    pub async fn next(&mut self) -> Result<TableEvent> {
        loop {
            let reader = self.reader.get().await?;
            if let Some(event) = reader.events.pop_front() {
                return event;
            }
            any_event(&mut reader.listeners).await;
            self.reader.lend(Reader::read);
        }
    }

    /// Drops it off the polling thread. A watch that has not caught up holds a snapshot, whose end
    /// may remove files.
    pub async fn close(self) -> Result<()> {
        self.reader.finish(|_| Ok(())).await
    }
}

impl Reader {
    /// Reads some events, or else registers for all that could bring one.
    fn read(&mut self) {
        let mut listeners = None;
        while self.events.len() < READ_AHEAD_MESSAGES {
            match self.watch.poll(Duration::ZERO) {
                Ok(Some(event)) => self.events.push_back(Ok(event)),
                Err(error) => return self.events.push_back(Err(error)),
                Ok(None) if !self.events.is_empty() || self.watch.take_has_more() => return,
                Ok(None) => match listeners {
                    None => listeners = Some(self.watch.events()),
                    Some(listeners) => return self.listeners = listeners,
                },
            }
        }
    }
}

impl_debug!(AsyncWatch, |it| { topic: it.topic });
