//! A consumer whose queues its group assigns. It is opened afresh whenever they change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use lastword::{Checkpoint, ErrorKind, Position, Seek, Topic};
use tokio::time::sleep;

use super::super::groups::{Consumer, Resume};
use super::super::{Error, Result};
use super::queries::ConsumeQuery;
use super::{Batch, Consistency, Pages, Polled, Reads};

/// How many queues' positions are looked for at once.
const SEEKS: usize = 32;

pub struct GroupMember {
    reads: Arc<Reads>,
    topic: Topic,
    membership: Consumer,
    query: ConsumeQuery,
    /// Where it is in each of its queues, after the last batch that was polled.
    positions: BTreeMap<u32, Position>,
    /// `None` once it has read its queues to their ends.
    batches: Option<Pages<Batch>>,
}

impl GroupMember {
    /// Also returns its first batch, which has no messages.
    pub async fn begin(
        reads: Arc<Reads>,
        topic: &Topic,
        membership: Consumer,
        query: ConsumeQuery,
    ) -> Result<(Self, Batch)> {
        let (topic, (positions, batches)) = (topic.clone(), Default::default());
        let mut member = Self { reads, topic, membership, query, positions, batches };
        let open = async {
            let share = member.membership.rebalance().await?;
            member.open(&share.queues).await
        };
        match open.await {
            Ok(first) => Ok((member, first)),
            Err(error) => {
                _ = member.leave().await;
                Err(error)
            }
        }
    }

    /// As [`Pages::poll`]. The last batch must have been committed, since its queues may move now.
    pub async fn poll(&mut self, max: usize, time: Duration) -> Result<Polled> {
        let share = self.membership.rebalance().await?;
        if !share.queues.keys().eq(self.positions.keys()) {
            return self.open(&share.queues).await.map(Polled::Batch);
        }
        let Some(batches) = &mut self.batches else {
            if share.is_complete {
                return Ok(Polled::End);
            }
            sleep(time).await;
            return Ok(Polled::Nothing);
        };
        match batches.poll(max, time).await {
            Ok(Polled::Batch(batch)) => Ok(Polled::Batch(self.reach(batch))),
            Ok(Polled::Nothing) => Ok(Polled::Nothing),
            Ok(Polled::End) => {
                self.batches = None;
                Ok(Polled::Nothing)
            }
            // One of its queues may have been dropped.
            Err(error) if error.kind() == Some(ErrorKind::NotFound) => {
                let share = self.membership.rebalance().await?;
                self.open(&share.queues).await.map(Polled::Batch)
            }
            Err(error) => Err(error),
        }
    }

    /// Commits all that was polled.
    pub async fn commit(&self) -> Result {
        self.membership.commit(&Vec::from_iter(self.positions.values().copied())).await
    }

    pub async fn leave(self) -> Result {
        self.membership.leave().await
    }

    fn reach(&mut self, batch: Batch) -> Batch {
        self.positions = batch.checkpoint.positions().map(|it| (it.queue(), it)).collect();
        batch
    }

    async fn open(&mut self, queues: &BTreeMap<u32, Resume>) -> Result<Batch> {
        let mut known = self.known_positions(queues).await?.into_iter();
        let mut checkpoint = known.next().map(Checkpoint::from);
        if let Some(checkpoint) = &mut checkpoint {
            known.try_for_each(|position| checkpoint.set(position))?;
        }
        let is_fresh = queues.values().all(|resume| *resume == Resume::Fresh);
        let query = ConsumeQuery {
            queues: Some(queues.keys().copied().collect()),
            start: if is_fresh { self.query.start } else { Seek::Earliest },
            checkpoint,
            ..self.query.clone()
        };
        let (batches, first) = self.consume(query).await?;
        let is_new = |it: &Position| {
            let resume = queues.get(&it.queue());
            matches!(resume, Some(Resume::Fresh | Resume::Earliest | Resume::Inherited))
        };
        self.membership.begin(&Vec::from_iter(first.checkpoint.positions().filter(is_new))).await?;
        self.batches = Some(batches);
        Ok(self.reach(first))
    }

    /// The library begins a queue as one that is inherited if it has a position in a parent. So
    /// there are also some in parents that the group has finished, which are not read.
    async fn known_positions(&self, queues: &BTreeMap<u32, Resume>) -> Result<Vec<Position>> {
        let state = self.reads.replicas.state_of(&self.topic)?;
        let (mut known, mut seeks) = (Vec::new(), BTreeMap::new());
        for (&number, resume) in queues {
            match (self.positions.get(&number), resume) {
                (Some(at), _) | (_, Resume::Began(at) | Resume::Committed(at)) => known.push(*at),
                (_, Resume::Fresh | Resume::Earliest) => {}
                (_, Resume::Offset(offset)) => _ = seeks.insert(number, Seek::Offset(*offset)),
                (_, Resume::Inherited) => {
                    let parents = state.parents(number).iter().map(|(parent, _)| *parent);
                    let finished = parents.filter(|parent| !queues.contains_key(parent));
                    seeks.extend(finished.map(|parent| (parent, Seek::Latest)));
                }
                (_, Resume::Lost) => {
                    let text = format_args!(
                        "the group's position in queue {number} is lost, because it may have \
                         missed a delete; rebuild from the beginning"
                    );
                    return Err(state.error(ErrorKind::PositionLost, text));
                }
            }
        }
        for seeks in Vec::from_iter(seeks).chunks(SEEKS) {
            let seek = |&(queue, start): &(u32, Seek)| {
                self.consume(ConsumeQuery {
                    queues: Some(vec![queue]),
                    start,
                    ..self.query.clone()
                })
            };
            let opened = try_join_all(Vec::from_iter(seeks.iter().map(seek))).await?;
            known.extend(opened.iter().flat_map(|(_, first)| first.checkpoint.positions()));
        }
        Ok(known)
    }

    async fn consume(&self, query: ConsumeQuery) -> Result<(Pages<Batch>, Batch)> {
        let mut batches = self.reads.consume(&self.topic, query, Consistency::Linearizable);
        let first = batches.next().await?;
        Ok((batches, first.ok_or_else(|| Error::unavailable("the consumer could not begin"))?))
    }
}
