//! A watch: a table's current values, a marker, and then every change.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use event_listener::EventListener;

use super::delivered_keys::DeliveredKeys;
use super::log_starts::LogStarts;
use super::unconfirmed_expiry::UnconfirmedExpiry;
use super::{RemovalReason, TableEvent};
use crate::api::Topic;
use crate::config::Routing;
use crate::consumer::Consumer;
use crate::debug::impl_debug;
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Message, MessageRef};

/// The most changes that are read ahead.
pub(super) const READ_AHEAD_MESSAGES: usize = 1024;
/// The memory for the keys that a watch with no tag has delivered.
const MAX_KEY_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
enum KeySelector {
    One(Vec<u8>),
    Prefix(Vec<u8>),
}

/// Which keys a [`Watch`] covers. By default it covers all.
#[derive(Clone, Debug)]
#[must_use = "the options do nothing until they are opened"]
pub struct WatchOptions {
    topic: Topic,
    keys: KeySelector,
    tag: Option<String>,
}

/// The current values of a topic's table, then [`TableEvent::CaughtUp`], then every change, with
/// each key's in order across splits and merges. It has no thread.
///
/// A watch that falls behind compaction skips values that were replaced. Keys that go without a
/// tombstone, by retention, a trim or a dropped queue, are reported as removed.
///
/// It fails with [`ErrorKind::PositionLost`] if it has missed a delete; if keys go without a
/// tombstone after a watch with no tag has delivered more than 8 MiB of keys; or if it left out
/// values as expired and the clock turns out to have been ahead. Then discard what it gave, and
/// open another.
///
/// ```
/// # use std::time::Duration;
#[doc = example_setup!(store)]
/// let config = store.create_topic("config", TopicConfig::default())?;
/// config.put("db/host", "alpha")?;
/// let mut watch = config.watch().prefix("db/").open()?;
/// config.delete("db/host")?;
///
/// let mut next = || watch.poll(Duration::from_secs(1));
/// assert!(matches!(next()?, Some(TableEvent::Put(_))));
/// assert!(matches!(next()?, Some(TableEvent::CaughtUp)));
/// assert!(matches!(next()?, Some(TableEvent::Removed { key, .. }) if key == "db/host"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Watch {
    filter: EventFilter,
    phase: WatchPhase,
    consumer: Consumer,
    starts: LogStarts,
    expiry: UnconfirmedExpiry,
    /// Whether keys in `delivered` may be below `starts`.
    trimmed: bool,
    changes: VecDeque<TableEvent>,
}

enum WatchPhase {
    /// The scan holds its snapshot, so tombstones that are written meanwhile stay readable.
    Current(Box<dyn Iterator<Item = Result<Message>> + Send + Sync>),
    Changes,
    /// Some current values or some removals were never given, so no event may follow.
    Failed(Error),
}

/// Turns messages into the events that the watcher is to see.
struct EventFilter {
    keys: KeySelector,
    tag: Option<String>,
    delivered: DeliveredKeys,
}

impl Topic {
    /// The options with which a [`Watch`] of this topic can be opened.
    pub fn watch(&self) -> WatchOptions {
        WatchOptions { topic: self.clone(), keys: KeySelector::Prefix(Vec::new()), tag: None }
    }
}

impl WatchOptions {
    /// Watches one key, in place of any prefix.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { keys: KeySelector::One(key.as_ref().to_vec()), ..self }
    }

    /// Watches the keys that start with `prefix`, in place of any one key.
    pub fn prefix(self, prefix: impl AsRef<[u8]>) -> Self {
        Self { keys: KeySelector::Prefix(prefix.as_ref().to_vec()), ..self }
    }

    /// Watches the keys whose value has this tag. One whose tag stops matching is reported as
    /// removed, for which the watch keeps the matching keys in memory.
    pub fn tag(self, tag: &str) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Opens the watch. Unless it is for one key, it holds a [`Snapshot`](crate::Snapshot) until
    /// it has given [`TableEvent::CaughtUp`].
    pub fn open(self) -> Result<Watch> {
        let Self { topic, keys, tag } = self;
        let (starts, snapshot, config) =
            (LogStarts::of(&topic)?, topic.stable_snapshot()?, topic.config());
        let mut consumer = topic.consumer().checkpoint(snapshot.checkpoint());
        let current: Box<dyn Iterator<Item = _> + Send + Sync> = match (&keys, config.routing) {
            (KeySelector::One(key), Routing::Key) => {
                consumer = consumer.task(crate::topic::origin(key, config.queues), config.queues);
                Box::new(snapshot.get(key)?.map(Ok).into_iter())
            }
            (KeySelector::One(key), _) => {
                Box::new(snapshot.inner.get_in_each_queue(key)?.into_iter().map(Ok))
            }
            (KeySelector::Prefix(prefix), _) => Box::new(snapshot.scan().prefix(prefix)),
        };
        // A message does not say what tag its key had before, so a watch by tag needs every key.
        let is_bounded = tag.is_none() && matches!(keys, KeySelector::Prefix(_));
        let max_bytes = if is_bounded { MAX_KEY_BYTES } else { usize::MAX };
        let delivered = DeliveredKeys::new(config.routing, max_bytes);
        Ok(Watch {
            filter: EventFilter { keys, tag, delivered },
            consumer: consumer.open()?,
            starts,
            expiry: UnconfirmedExpiry::of(&snapshot),
            trimmed: false,
            phase: WatchPhase::Current(current),
            changes: VecDeque::new(),
        })
    }
}

impl Watch {
    /// The next event. It waits at most `timeout` on the engine's clock for a change, and gives
    /// `None` if there was none or it was [woken](Self::waker).
    ///
    /// A message shares its bytes with its file: [detach](Message::detach) one that is kept.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<TableEvent>> {
        match &mut self.phase {
            WatchPhase::Current(current) => {
                let mut events = current.map(|it| it.map(|it| self.filter.event_for(it.as_ref())));
                let Some(next) = events.find_map(Result::transpose) else {
                    self.phase = WatchPhase::Changes;
                    return Ok(Some(TableEvent::CaughtUp));
                };
                next.map(Some).inspect_err(|error| self.phase = WatchPhase::Failed(error.clone()))
            }
            WatchPhase::Changes => self.next_change(timeout),
            WatchPhase::Failed(error) => Err(error.clone()),
        }
    }

    fn next_change(&mut self, timeout: Duration) -> Result<Option<TableEvent>> {
        if let Some(change) = self.changes.pop_front() {
            return Ok(Some(change));
        }
        let env = self.consumer.topic().inner.dir.env.clone();
        let deadline = env.deadline(timeout);
        loop {
            if self.expiry.may_be_live(self.consumer.topic()) {
                let why = "the clock was ahead when a watch left out values as expired";
                return Err(self.fail(why));
            }
            let changed = self.refresh_starts()?;
            let left = deadline.saturating_sub(env.clock.elapsed());
            // Removals that are due must not wait for a message.
            let hurry = changed && (self.trimmed || !self.changes.is_empty());
            let (wait, version) = (if hurry { Duration::ZERO } else { left }, self.starts.version);
            let polled =
                self.consumer.poll_unless_changed(READ_AHEAD_MESSAGES, wait, Some(version))?;
            let mut over = false;
            if let Some(polled) = polled {
                self.changes
                    .extend(polled.iter().filter_map(|message| self.filter.event_for(message)));
                // Only now is it known which of the trimmed keys have no newer value.
                if polled.is_caught_up() && std::mem::take(&mut self.trimmed) {
                    let removals = self.filter.delivered.remove_trimmed(&self.starts);
                    self.push_removals(removals)?;
                }
                over = (polled.is_empty() && wait == left)
                    || (polled.is_caught_up() && left.is_zero());
            }
            if over || !self.changes.is_empty() {
                return Ok(self.changes.pop_front());
            }
        }
    }

    /// Picks up trims and dropped queues. True if there may have been any.
    fn refresh_starts(&mut self) -> Result<bool> {
        if self.starts.version == self.consumer.topic().inner.changes() {
            return Ok(false);
        }
        let earlier = std::mem::replace(&mut self.starts, LogStarts::of(self.consumer.topic())?);
        self.trimmed |= self.filter.delivered.may_be_trimmed(&self.starts);
        let removals = self.filter.delivered.remove_dropped(&earlier, &self.starts);
        self.push_removals(removals).map(|()| true)
    }

    /// Queues the removals of keys that went without a tombstone, or fails if they are unknown.
    fn push_removals(&mut self, removals: Option<Vec<TableEvent>>) -> Result<()> {
        let why =
            "keys that a watch has shown may have gone by retention, a trim or a dropped queue";
        let removals = removals.ok_or_else(|| self.fail(why))?;
        self.changes.extend(removals);
        Ok(())
    }

    /// Fails the watch permanently.
    fn fail(&mut self, why: &str) -> Error {
        let text = format_args!("{why}; rebuild from the beginning");
        let error = self.consumer.topic().inner.dir.error(ErrorKind::PositionLost, text);
        self.phase = WatchPhase::Failed(error.clone());
        error
    }

    pub(super) fn topic(&self) -> &Topic {
        self.consumer.topic()
    }

    /// Whether polls since the last call have left more to read, or changed its [`Self::events`].
    pub(super) fn take_has_more(&mut self) -> bool {
        std::mem::take(&mut self.consumer.has_more)
    }

    /// The events after which a poll might bring something new.
    pub(super) fn events(&self) -> Vec<EventListener> {
        let trimmed = self.topic().inner.trimmed().listen();
        self.consumer.events(READ_AHEAD_MESSAGES).into_iter().chain([trimmed]).collect()
    }

    /// A waker for other threads. Waking it makes the poll that is waiting, or else the next that
    /// would wait, return `None` at once.
    pub fn waker(&self) -> Waker {
        self.consumer.waker()
    }
}

impl EventFilter {
    fn event_for(&mut self, message: MessageRef<'_>) -> Option<TableEvent> {
        let key = message.key().filter(|key| match &self.keys {
            KeySelector::One(one) => key == one,
            KeySelector::Prefix(prefix) => key.starts_with(prefix),
        })?;
        if message.value().is_some() && (self.tag.is_none() || self.tag.as_deref() == message.tag())
        {
            self.delivered.insert(key, &message);
            return Some(TableEvent::Put(message.to_message()));
        }
        let every_tombstone = self.tag.is_none() && matches!(self.keys, KeySelector::Prefix(_));
        let reason = match message.value() {
            Some(_) => RemovalReason::TagChanged,
            None => RemovalReason::of_tombstone(message),
        };
        (self.delivered.remove(key, &message) || every_tombstone)
            .then(|| TableEvent::removal(message, reason))
    }
}

impl_debug!(Watch, |it| { topic: it.consumer.topic().name() });
