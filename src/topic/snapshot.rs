//! A topic's table, frozen.

use std::sync::Arc;

use super::TopicInner;
use super::layout::Layout;
use crate::error::Result;
use crate::index::IndexPin;
use crate::log;
use crate::log::Checkpoint;
use crate::message::Message;
use crate::time::{Now, Trust};

/// The files of all queues, pinned at one moment. Users have a [`Snapshot`](crate::Snapshot).
pub(crate) struct SnapshotInner {
    /// One for each queue of the layout.
    pub pins: Vec<IndexPin>,
    pub layout: Arc<Layout>,
    pub now: Now,
    pub topic: Arc<TopicInner>,
}

impl SnapshotInner {
    pub(crate) fn take(topic: &Arc<TopicInner>) -> Result<Arc<Self>> {
        topic.last_layout().queues.iter().for_each(|queue| queue.index.ensure_current());
        topic.consistently(|layout| {
            let pins = layout
                .queues
                .iter()
                .map(|member| member.index.versions.pin())
                .collect::<Result<_>>()?;
            // The time is read last, so that it knows the period of every message.
            let now = topic.dir.env.now();
            Ok(Arc::new(Self { pins, layout: layout.clone(), now, topic: topic.clone() }))
        })
    }

    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<Message>> {
        let Self { pins, layout, now, topic } = self;
        let env = &topic.dir.env;
        let hash = env.hasher.hash(key);
        self.checked(topic.value(
            layout,
            key,
            |index, message| pins[index].view.version.log.is_live(message, now),
            |index| pins[index].view.indexed().find(env, hash, key),
        ))
    }

    /// Under manual routing, the key's value in each queue that has one.
    pub(crate) fn get_in_each_queue(&self, key: &[u8]) -> Result<Vec<Message>> {
        let Self { pins, now, topic, .. } = self;
        let env = &topic.dir.env;
        let value = |IndexPin { pin, view }: &IndexPin| {
            let found = view.indexed().find(env, env.hasher.hash(key), key)?;
            let found = found.map(|found| found.into_message(pin.log.number));
            Ok(found.filter(|message| view.version.log.is_live(message, now)))
        };
        self.checked(pins.iter().filter_map(|pin| value(pin).transpose()).collect())
    }

    /// The wall time by which it takes values for expired, if for some that is not proven.
    pub(crate) fn unproven_time(&self) -> Option<i64> {
        let Self { pins, now, .. } = self;
        let segments = pins.iter().flat_map(|pin| pin.view.version.log.segments.iter());
        let hides_values = segments.map(|segment| segment.summary()).any(|summary| {
            let passed = || {
                *now.expiry_cutoffs(summary.first_time..=summary.last_time, Trust::Visible).end()
            };
            summary.min_expiry.is_some_and(|deadline| deadline <= passed())
        });
        let shown = now.trusted_wall(Trust::Visible);
        (hides_values && shown > now.trusted_wall(Trust::Confirmed)).then_some(shown)
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = Checkpoint::empty(self.topic.id());
        for IndexPin { pin, .. } in &self.pins {
            let (log, view) = (&pin.log, &pin.view);
            // The positions are this topic's, so none is refused.
            _ = checkpoint.set(log::position_in(log, view, view.end));
        }
        checkpoint
    }

    /// A snapshot's files go with its topic, its queues or its store's close, which is no damage.
    pub(super) fn checked<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            self.pins.iter().find_map(|it| it.pin.log.view().err()).unwrap_or(error)
        })
    }
}
