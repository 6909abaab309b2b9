//! Choosing what a watch covers, and opening it.

use std::collections::{BTreeMap, VecDeque};

use super::delivered_keys::DeliveredKeys;
use super::event_filter::{EventFilter, KeySelector};
use super::log_starts::LogStarts;
use super::read_ahead::{ReadAhead, Step};
use super::unconfirmed_expiry::UnconfirmedExpiry;
use super::watch_reader::{
    Backlog, CLOCK_WAS_AHEAD, CurrentValues, UNNAMED_KEYS, WatchReader, position_lost,
};
use super::{Watch, WatchToken, resume};
use crate::api::{Selection, Snapshot, Topic};
use crate::config::Routing;
use crate::consumer::{Consumer, ConsumerOptions};
use crate::error::Result;
use crate::format::watch_token::StoredToken;
use crate::message::Message;
use crate::topic::QueueSet;

/// The default memory for the keys that a watch with no tag has delivered.
const MAX_KEY_BYTES: usize = 8 << 20;

/// Which keys a [`Watch`] covers, and where it begins. By default it covers all, from their
/// current values.
#[derive(Clone, Debug)]
#[must_use = "the options do nothing until they are opened"]
pub struct WatchOptions {
    topic: Topic,
    queues: QueueSet,
    keys: KeySelector,
    tag: Option<String>,
    token: Option<WatchToken>,
    max_memory_bytes: Option<usize>,
}

impl Topic {
    /// The options with which a [`Watch`] of this topic can be opened.
    pub fn watch(&self) -> WatchOptions {
        let (topic, keys) = (self.clone(), KeySelector::Prefix(Vec::new()));
        let queues = QueueSet::All;
        WatchOptions { topic, queues, keys, tag: None, token: None, max_memory_bytes: None }
    }
}

impl Selection {
    /// [`Topic::watch`] of these queues. It does not follow them into a later split or merge:
    /// select afresh then, and resume.
    ///
    /// Any other queue that its token names counts as dropped, so [narrow](WatchToken::retain) a
    /// token of the whole topic first.
    pub fn watch(&self) -> WatchOptions {
        WatchOptions { queues: self.queues.clone(), ..self.topic.watch() }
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

    /// Goes on from the [token](Watch::token) of a watch with the same key or prefix and tag. It
    /// gives the changes since, then [`CaughtUp`](crate::TableEvent::CaughtUp) at the end as it was
    /// when it was opened, and then every change.
    ///
    /// If the token is from among the current values, those that have not changed come first, even
    /// if they were given. Until it has caught up, a watch by tag may report the removal of a key
    /// that it never gave.
    pub fn resume(self, token: WatchToken) -> Self {
        Self { token: Some(token), ..self }
    }

    /// Limits its memory to about this many bytes, and one message. Half is for the keys that it
    /// has delivered, by default 8 MiB, and half for what it reads ahead, by default 1,024 messages
    /// of any size. The scan for the current values has memory of its own.
    ///
    /// A watch by tag has no limit on its keys by default. Past this one it reports a removal for
    /// every message without the tag.
    pub fn max_memory_bytes(self, bytes: usize) -> Self {
        Self { max_memory_bytes: Some(bytes), ..self }
    }

    /// Opens the watch. Unless it is for one key, it holds a [`Snapshot`] while it gives the
    /// current values.
    ///
    /// With a token it fails with [`ErrorKind::PositionLost`](crate::ErrorKind::PositionLost) if a
    /// change would be missed, and with [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput)
    /// if the token is for other keys.
    pub fn open(mut self) -> Result<Watch> {
        let (filter, token) = (self.filter(), self.token.take());
        token.iter().try_for_each(|token| resume::check_origin(&self.topic, token, &filter))?;
        // A client that was given nothing has nothing to lose.
        match token.filter(|token| !(token.0.is_partial && token.0.lowest_held.is_empty())) {
            Some(token) => self.open_resumed(filter, token),
            None => self.open_new(filter),
        }
    }

    fn open_new(&self, filter: EventFilter) -> Result<Watch> {
        let starts = LogStarts::of(&self.topic, &self.queues)?;
        let snapshot = self.topic.stable_snapshot(&self.queues)?;
        let consumer = self.consumer().checkpoint(snapshot.checkpoint()).open()?;
        let mut token = WatchToken(StoredToken {
            topic: self.topic.id(),
            filter: filter.hash(),
            is_partial: true,
            unconfirmed_time: None,
            positions: BTreeMap::new(),
            lowest_held: BTreeMap::new(),
        });
        token.set_positions(&consumer.checkpoint());
        let reader = WatchReader {
            current: Some(self.current_values(&snapshot)?),
            ..self.reader(filter, consumer, starts, UnconfirmedExpiry::of(&snapshot))
        };
        Ok(self.watch(reader, token))
    }

    fn open_resumed(&self, mut filter: EventFilter, token: WatchToken) -> Result<Watch> {
        let topic = &self.topic;
        topic.refresh()?;
        self.queues.check_closed(&*topic.inner.layout()?)?;
        let covered = topic.queues()?.into_iter().filter(|it| self.queues.contains(it.number()));
        covered.for_each(|queue| queue.log().transactions().finish_commits());
        let checkpoint = token.checkpoint();
        resume::check_positions(topic, &checkpoint)?;
        let has_recalled_keys = resume::restore_keys(topic, &token, &mut filter)?;
        // Only now, since a trim may have hidden keys while they were read from the log.
        let starts = LogStarts::of(topic, &self.queues)?;
        let is_dropped = |queue| checkpoint.get(queue).and(starts.offsets.get(&queue)).is_none();
        let is_lost = filter.delivered.has_unnamed(|(queue, at)| starts.is_trimmed(queue, at));
        let dropped = filter.delivered.remove_where(|(queue, _)| is_dropped(queue));
        let dropped =
            dropped.filter(|_| !is_lost).ok_or_else(|| position_lost(topic, UNNAMED_KEYS))?;
        let mut expiry = UnconfirmedExpiry::at(token.0.unconfirmed_time);
        if expiry.may_be_live(topic) {
            return Err(position_lost(topic, CLOCK_WAS_AHEAD));
        }

        // The log gives every key that has changed since the token, so a scan adds only the rest.
        let mut current = None;
        if token.0.is_partial {
            let (snapshot, reached) = (topic.stable_snapshot(&self.queues)?, checkpoint.clone());
            resume::check_snapshot(topic, &token, &snapshot.checkpoint())?;
            let is_unchanged = move |it: &Message| {
                reached.get(it.queue()).is_some_and(|position| it.offset() < position.offset())
            };
            let values = self.current_values(&snapshot)?;
            let values = values.filter(move |it| it.as_ref().map_or(true, &is_unchanged));
            current = Some(Box::new(values) as CurrentValues);
            expiry = expiry.max(UnconfirmedExpiry::of(&snapshot));
        }
        let consumer = self.consumer().checkpoint(checkpoint).bounded().open()?;
        // It also has positions in the queues that are newer than the token.
        resume::check_positions(topic, &consumer.checkpoint())?;
        let backlog = Backlog { starts: starts.clone(), has_recalled_keys, is_stalled: false };
        let reader = self.reader(filter, consumer, starts, expiry);
        let mut watch =
            self.watch(WatchReader { current, backlog: Some(backlog), ..reader }, token);
        watch.ahead.steps.extend(dropped.into_iter().map(Step::of));
        Ok(watch)
    }

    fn filter(&self) -> EventFilter {
        let max_bytes = match (&self.keys, self.max_memory_bytes) {
            (KeySelector::One(_), _) => usize::MAX,
            (KeySelector::Prefix(_), Some(bytes)) => bytes / 2,
            // A message does not say what tag its key had before, so a watch by tag needs every key.
            (KeySelector::Prefix(_), None) if self.tag.is_some() => usize::MAX,
            (KeySelector::Prefix(_), None) => MAX_KEY_BYTES,
        };
        let delivered = DeliveredKeys::new(self.topic.config().routing, max_bytes);
        EventFilter { keys: self.keys.clone(), tag: self.tag.clone(), delivered }
    }

    /// Of the half for reading ahead, half again is for the events that hold the messages.
    fn read_ahead_bytes(&self) -> Option<usize> {
        self.max_memory_bytes.map(|bytes| bytes / 4)
    }

    fn consumer(&self) -> ConsumerOptions {
        let (mut consumer, config) = (self.topic.consumer(), self.topic.config());
        if self.queues != QueueSet::All {
            consumer = consumer.among(self.queues.clone());
        } else if let (KeySelector::One(key), Routing::Key) = (&self.keys, config.routing) {
            consumer = consumer.task(crate::topic::origin(key, config.queues), config.queues);
        }
        match self.read_ahead_bytes() {
            Some(bytes) => consumer.max_poll_bytes(bytes),
            None => consumer,
        }
    }

    fn current_values(&self, snapshot: &Snapshot) -> Result<CurrentValues> {
        Ok(match (&self.keys, self.topic.config().routing) {
            (KeySelector::One(key), Routing::Key) => {
                Box::new(snapshot.get(key)?.map(Ok).into_iter())
            }
            (KeySelector::One(key), _) => {
                Box::new(snapshot.inner.get_in_each_queue(key)?.into_iter().map(Ok))
            }
            (KeySelector::Prefix(prefix), _) => Box::new(snapshot.scan().prefix(prefix)),
        })
    }

    fn reader(
        &self,
        filter: EventFilter,
        consumer: Consumer,
        starts: LogStarts,
        expiry: UnconfirmedExpiry,
    ) -> WatchReader {
        let (current, backlog, trimmed, failure) = Default::default();
        let max_bytes = self.read_ahead_bytes();
        WatchReader {
            filter,
            current,
            backlog,
            consumer,
            starts,
            expiry,
            trimmed,
            max_bytes,
            failure,
        }
    }

    fn watch(&self, reader: WatchReader, mut token: WatchToken) -> Watch {
        token.0.unconfirmed_time = reader.expiry.time();
        let one_key = matches!(self.keys, KeySelector::One(_)).then(|| self.topic.config().routing);
        Watch { reader, ahead: ReadAhead { steps: VecDeque::new(), token, one_key } }
    }
}
