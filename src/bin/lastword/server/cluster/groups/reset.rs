//! Resetting a group's offsets while it is not in use.

use std::collections::BTreeMap;

use lastword::{ErrorKind, Seek};

use super::super::Result;
use super::super::metadata::TopicState;
use super::super::metadata::groups::{GroupChange, Reader, Record, descendants};
use super::ClusterGroups;
use super::queues::{Locate, Located, Patience, Target, ask};

/// A change that is not made until it is [applied](ClusterGroups::reset).
pub struct ResetPlan {
    /// In order of queue: its number, the committed offset, and the new one.
    pub steps: Vec<(u32, Option<u64>, u64)>,
    change: GroupChange,
}

/// Whether a reader at an offset has messages left in a queue, which come before its children's.
fn is_unfinished(topic: &TopicState, number: u32, offset: Option<u64>) -> bool {
    let sealed = topic.queues.get(&number).and_then(|queue| queue.sealed);
    offset.zip(sealed).is_some_and(|(offset, sealed)| offset < sealed.end)
}

impl ClusterGroups {
    /// As the library's [`plan_reset`](lastword::Group::plan_reset).
    pub async fn plan_reset(
        &self,
        name: &str,
        topic: &str,
        only: Option<u32>,
        to: Seek,
    ) -> Result<ResetPlan> {
        let (topic, before) = self
            .read_latest(|state| {
                let (topic, group) = (state.topology.topic(topic)?, state.groups.get(name)?);
                let records = topic.queues.iter().filter_map(|(number, queue)| {
                    Some((*number, group.records.get(&queue.id)?.clone()))
                });
                Ok((topic.clone(), BTreeMap::from_iter(records)))
            })
            .await?;
        let committed = |number| before.get(&number).and_then(Record::committed_offset);
        let chosen = only.map_or_else(|| topic.queues.keys().copied().collect(), |it| vec![it]);
        let mut after = self.locate(&topic, chosen, to.try_into()?).await?;

        let waiting = descendants(&topic, |it| is_unfinished(&topic, it, committed(it)));
        let skips = |number| after.get(&number).is_some_and(|it| it.offset > it.earliest);
        if let Some(number) = only.filter(|it| waiting.contains(it) && skips(*it)) {
            let text = format_args!(
                "queue {number} cannot move ahead while its ancestors are unfinished; move them to \
                 their ends first"
            );
            return Err(topic.error(ErrorKind::InvalidInput, text));
        }
        let offset = |number| after.get(&number).map(|it| it.offset);
        let blocked = descendants(&topic, |it| is_unfinished(&topic, it, offset(it)));
        after.extend(self.locate(&topic, blocked.into_iter().collect(), Target::Earliest).await?);

        // Tombstones wait for the next reader, unless only members with positions have been here.
        let has_positions = !before.is_empty() && !before.values().any(Record::is_bare);
        let (mut steps, mut records) = (Vec::new(), Vec::new());
        for (number, Located { offset, position, floor, .. }) in after {
            let reader =
                if has_positions { Reader::Position(position) } else { Reader::unsettled(floor) };
            steps.push((number, committed(number), offset));
            records.push((topic.queue(number)?.id, Record::committed(offset, reader)));
        }
        Ok(ResetPlan { steps, change: GroupChange::Reset(name.into(), records) })
    }

    /// Stores the new offsets, all or none, and clears their lost marks.
    pub async fn reset(&self, plan: &ResetPlan) -> Result {
        self.propose(plan.change.clone()).await.map(drop)
    }

    async fn locate(
        &self,
        topic: &TopicState,
        numbers: Vec<u32>,
        target: Target,
    ) -> Result<BTreeMap<u32, Located>> {
        let questions = numbers.iter().map(|number| Ok((topic.queue(*number)?.id, target)));
        let questions = questions.collect::<Result<Vec<_>>>()?;
        let answers = ask(self, Locate, &questions, Patience::Retry).await;
        numbers.into_iter().zip(answers).map(|(number, answer)| Ok((number, answer?))).collect()
    }
}
