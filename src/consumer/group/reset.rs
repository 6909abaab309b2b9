//! Moving a group's offsets from outside.

use super::Group;
use super::journal::replacement;
use super::registry::offset;
use crate::consumer::Seek;
use crate::consumer::tree::Tree;
use crate::error::Result;
use crate::format::group::{CommittedOffset, OffsetInfo, OffsetKind};
use crate::queue::{Checkpoint, Position};
use crate::topic::Topic;

/// A change to a group's offsets that is not made until it is [applied](Self::apply).
#[derive(Debug)]
#[must_use = "a reset changes nothing until it is applied"]
pub struct ResetPlan {
    group: Group,
    topic: Topic,
    queues: Vec<QueueReset>,
    after: Checkpoint,
}

/// What a [`ResetPlan`] does in one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueReset {
    /// The queue's number.
    pub queue: u32,
    /// The committed offset, if there is one.
    pub from: Option<u64>,
    /// The new offset.
    pub to: u64,
}

impl Group {
    /// Works out a reset of its offsets in one queue of a topic, or in all, and changes nothing.
    ///
    /// A key's older message must not be the last that is seen. So if a sealed queue is left with
    /// messages to read, its descendants go to their starts, and one of them alone is refused any
    /// later place.
    ///
    /// ```
    /// # use lastword::{Seek, Store, TopicConfig};
    /// # let dir = tempfile::tempdir()?;
    /// # let store = Store::open(dir.path())?;
    /// # let topic = store.create_topic("prices", TopicConfig::default())?;
    /// topic.put("AAPL", "190.1")?;
    /// let billing = store.group("billing")?;
    /// billing.create()?;
    ///
    /// let plan = billing.plan_reset("prices", None, Seek::Latest)?;
    /// assert_eq!((plan.queues()[0].from, plan.queues()[0].to), (None, 1));
    /// plan.apply()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn plan_reset(&self, topic: &str, queue: Option<u32>, to: Seek) -> Result<ResetPlan> {
        let topic = &self.store.topic(topic)?;
        let before = self.stored_session()?.checkpoint(self.name(), topic);
        let tree = Tree::of(topic)?;
        let place = |queue: u32, to: Seek| to.position_in(&tree.node(queue)?.queue);
        let asked = queue.map_or_else(|| tree.nodes.keys().copied().collect(), |queue| vec![queue]);
        let mut after = Checkpoint::empty(topic.id());
        for queue in asked {
            after.put(place(queue, to)?);
        }
        if let Some(queue) = queue.filter(|it| tree.waiting(|n| before.get(n)).contains(it)) {
            to.check_not_ahead(&tree.node(queue)?.queue)?;
        }
        for child in tree.waiting(|queue| after.get(queue)) {
            after.put(place(child, Seek::Earliest)?);
        }
        let session = self.stored_session()?;
        let record = |queue| session.committed(self.name(), (topic.name(), topic.id()), queue);
        let describe = |position: Position| QueueReset {
            queue: position.queue(),
            from: record(position.queue()).and_then(offset),
            to: position.offset(),
        };
        let queues = after.positions().map(describe).collect();
        Ok(ResetPlan { group: self.clone(), topic: topic.clone(), queues, after })
    }
}

impl ResetPlan {
    /// What it would do, in order of queue.
    pub fn queues(&self) -> &[QueueReset] {
        &self.queues
    }

    /// Stores the new offsets, all or none, and ends their being [lost](crate::GroupQueue::lost).
    /// While the group is in use, that fails with [`ErrorKind::InUse`](crate::ErrorKind::InUse).
    pub fn apply(&self) -> Result<()> {
        let mut session = self.group.stored_session()?;
        self.group.check_unused(&session)?;
        let (name, topic, time) = (self.group.name(), self.topic.name(), session.now());
        // Who reads from here is not known. Tombstones wait, unless it was the library's consumers.
        let records = session.stored(name).and_then(|group| group.offsets.get(topic));
        let told =
            records.is_some_and(|all| all.values().all(|it| it.info.kind == OffsetKind::Position));
        let notes = OffsetInfo {
            kind: if told { OffsetKind::Position } else { OffsetKind::Bare },
            ..OffsetInfo::default()
        };
        let edit = |Position { topic: id, place }| {
            replacement(topic, place.queue, CommittedOffset::new(id, time, place, notes))
        };
        session.write_commit(name, self.after.positions().map(edit).collect())?;
        session.finish().wait()
    }
}
