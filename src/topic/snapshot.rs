//! A topic's table at one moment.

use std::sync::Arc;

use super::{Layout, QueueSet, TopicInner};
use crate::error::{Error, Result};
use crate::index::IndexPin;
use crate::log::{self, Checkpoint};
use crate::message::{Message, MessageRef};
use crate::time::{Now, Trust};

/// The files of all queues, pinned at one moment. It is behind the public
/// [`Snapshot`](crate::Snapshot).
pub(crate) struct SnapshotInner {
    /// One for each queue of the layout, or of the set that it was taken of.
    pub pins: Vec<IndexPin>,
    pub layout: Arc<Layout>,
    pub now: Now,
    pub topic: Arc<TopicInner>,
}

impl SnapshotInner {
    pub(crate) fn take(topic: &Arc<TopicInner>) -> Result<Arc<Self>> {
        Self::take_of(topic, &QueueSet::All)
    }

    /// Unless the set has all queues, it is only for scans and for [`Self::get`].
    pub(crate) fn take_of(topic: &Arc<TopicInner>, queues: &QueueSet) -> Result<Arc<Self>> {
        Self::check_no_doubt(topic, queues).and_then(|()| Self::pin_visible(topic, queues))
    }

    /// One that does without the transactions that are in doubt, for those who decide them.
    pub(crate) fn take_decided(topic: &Arc<TopicInner>) -> Result<Arc<Self>> {
        Self::pin_visible(topic, &QueueSet::All)
    }

    fn pin_visible(topic: &Arc<TopicInner>, queues: &QueueSet) -> Result<Arc<Self>> {
        Self::prepare(topic, queues);
        let _visibility = topic.dir.env.decisions.visibility.read();
        Self::pin(topic, queues).map(Arc::new)
    }

    /// One for each of a store's `topics`, which together show no part of a transaction.
    pub(crate) fn take_all(topics: &[&Arc<TopicInner>]) -> Result<Vec<Arc<Self>>> {
        super::refresh(&Vec::from_iter(topics.iter().map(|topic| &***topic)))?;
        topics.iter().try_for_each(|topic| Self::check_no_doubt(topic, &QueueSet::All))?;
        topics.iter().for_each(|topic| Self::prepare(topic, &QueueSet::All));
        let _visibility = topics.first().map(|first| first.dir.env.decisions.visibility.read());
        topics.iter().map(|topic| Self::pin(topic, &QueueSet::All).map(Arc::new)).collect()
    }

    /// One for a reader who will follow the log from its checkpoint. It ends at each queue's last
    /// stable offset, so that nothing comes twice.
    pub(crate) fn take_stable(topic: &Arc<TopicInner>, queues: &QueueSet) -> Result<Arc<Self>> {
        Self::prepare(topic, queues);
        queues.of(&topic.last_layout()).for_each(|it| it.log.transactions().finish_commits());
        let mut snapshot = Self::pin(topic, queues)?;
        for IndexPin { pin, view } in &mut snapshot.pins {
            view.end = pin.view.last_stable();
            pin.view.end = view.end;
        }
        Ok(Arc::new(snapshot))
    }

    fn check_no_doubt(topic: &TopicInner, queues: &QueueSet) -> Result<()> {
        queues.of(&topic.last_layout()).try_for_each(|it| it.log.transactions().check_no_doubt())
    }

    fn prepare(topic: &TopicInner, queues: &QueueSet) {
        queues.of(&topic.last_layout()).for_each(|queue| queue.index.prepare_secondary());
    }

    /// Pins the queues one after another.
    pub(crate) fn pin(topic: &Arc<TopicInner>, queues: &QueueSet) -> Result<Self> {
        topic.read_consistently(|layout| {
            queues.check_closed(layout)?;
            let pins = queues.of(layout).map(|queue| queue.index.versions.pin());
            let pins = pins.collect::<Result<_>>()?;
            // The time is read last, so that its timeline covers every pinned message.
            let now = topic.dir.env.now();
            Ok(Self { pins, layout: layout.clone(), now, topic: topic.clone() })
        })
    }

    /// Where a queue is in `pins`, given its index in the layout.
    #[inline]
    pub(super) fn pin_index(&self, index: usize) -> Option<usize> {
        if self.pins.len() == self.layout.queues.len() {
            return Some(index);
        }
        let number = self.layout.file.nodes[index].number;
        self.pins.binary_search_by_key(&number, |it| it.pin.log.number).ok()
    }

    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<Message>> {
        let Self { pins, layout, now, topic } = self;
        let hash = topic.dir.env.hasher.hash(key);
        let view = |index| self.pin_index(index).map(|index| &pins[index].view);
        let is_live = |index, it: &Message| {
            view(index).map_or(Ok(false), |view| view.version.log.is_live(it, now))
        };
        let find = |index| view(index).map_or(Ok(None), |view| view.indexed().find(hash, key));
        layout.find_value(key, is_live, find).map_err(|error| self.root_cause(error))
    }

    pub(crate) fn latest(&self, key: &[u8]) -> Result<Option<Message>> {
        let hash = self.topic.dir.env.hasher.hash(key);
        let find = |index: usize| self.pins[index].view.indexed().find(hash, key);
        self.layout.find_value(key, |_, _| Ok(true), find).map_err(|error| self.root_cause(error))
    }

    /// The latest message of the key of `message`, in the table that it belongs to.
    pub(crate) fn latest_like(&self, message: MessageRef<'_>) -> Result<Option<Message>> {
        let (key, queue) = (message.key().unwrap_or_default(), message.queue());
        if self.layout.is_keyed() {
            return self.latest(key);
        }
        let Some(index) = self.layout.index_of(queue) else { return Ok(None) };
        let found = self.pins[index].view.indexed().find(self.topic.dir.env.hasher.hash(key), key);
        Ok(found.map_err(|error| self.root_cause(error))?.map(|it| it.into_message(queue)))
    }

    /// Under manual routing, the key's value in each queue that has one.
    pub(crate) fn get_in_each_queue(&self, key: &[u8]) -> Result<Vec<Message>> {
        let (env, mut values) = (&self.topic.dir.env, Vec::new());
        for IndexPin { pin, view } in &self.pins {
            let found = view.indexed().find(env.hasher.hash(key), key);
            let found = found.map_err(|error| self.root_cause(error))?;
            let Some(message) = found.map(|it| it.into_message(pin.log.number)) else { continue };
            values.extend(view.version.log.is_live(&message, &self.now)?.then_some(message));
        }
        Ok(values)
    }

    /// The wall time by which it expires values, if that is unconfirmed and may hide one.
    pub(crate) fn unconfirmed_time(&self) -> Option<i64> {
        let Self { pins, now, .. } = self;
        let segments = pins.iter().flat_map(|pin| pin.view.version.log.segments.iter());
        let hides_values = segments.map(|segment| segment.summary()).any(|summary| {
            let cutoffs =
                || now.expiry_cutoffs(summary.first_time..=summary.last_time, Trust::Visible);
            summary.min_expiry.is_some_and(|deadline| deadline <= *cutoffs().end())
        });
        let visible = now.trusted_wall(Trust::Visible);
        (hides_values && visible > now.trusted_wall(Trust::Confirmed)).then_some(visible)
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = Checkpoint::empty(self.topic.id());
        for IndexPin { pin, .. } in &self.pins {
            // The positions are this topic's, so none is refused.
            _ = checkpoint.set(log::position_in(&pin.log, &pin.view, pin.view.last_stable()));
        }
        checkpoint
    }

    /// If a queue was deleted or closed, that explains a failed read, which is then not damage.
    pub(super) fn root_cause(&self, error: Error) -> Error {
        self.pins.iter().find_map(|it| it.pin.log.view().err()).unwrap_or(error)
    }
}
