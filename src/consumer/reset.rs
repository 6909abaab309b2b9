//! Resetting a group's offsets while it is not in use.

use super::Seek;
use super::lineage::LineageSnapshot;
use crate::api::{Group, Topic};
use crate::error::Result;
use crate::log::{Checkpoint, Position};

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
    /// A key's older message must not be the last one delivered. So if the reset leaves a sealed
    /// queue with messages to read, its descendants go to their starts, and a reset of just one of
    /// them to a later offset is refused.
    ///
    /// ```
    #[doc = example_setup!(topic)]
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
        let group = self.lock_refreshed()?;
        group.require_stored()?;
        let before = group.offsets_in(&topic.inner).checkpoint();
        // Resolving a time reads the log, which no commit should wait for.
        drop(group);
        let lineage = LineageSnapshot::of(topic)?;
        let position_in = |queue: u32, to: Seek| to.position_in(&lineage.node(queue)?.queue);
        let mut after = Checkpoint::empty(topic.id());
        for queue in queue.map_or_else(|| lineage.nodes.keys().copied().collect(), |it| vec![it]) {
            after.put(position_in(queue, to)?);
        }
        if let Some(queue) = queue.filter(|it| lineage.blocked(|n| before.get(n)).contains(it)) {
            to.check_not_ahead(&lineage.node(queue)?.queue)?;
        }
        for child in lineage.blocked(|queue| after.get(queue)) {
            after.put(position_in(child, Seek::Earliest)?);
        }
        let group = self.lock_refreshed()?;
        group.require_stored()?;
        let describe = |position: Position| QueueReset {
            queue: position.queue(),
            from: group.offsets_in(&topic.inner).committed_offset(position.queue()),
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

    /// Stores the new offsets, all or none, and clears their [lost](crate::GroupQueue::lost) marks.
    /// While the group is in use, it fails with [`ErrorKind::InUse`](crate::ErrorKind::InUse).
    pub fn apply(&self) -> Result<()> {
        self.group.lock_refreshed()?.reset(&self.topic.inner, &self.after)
    }
}
