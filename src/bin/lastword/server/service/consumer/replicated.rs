//! A consumer of a cluster.

use std::sync::Arc;

use futures_util::FutureExt;

use super::super::{Error, Result, Table};
use super::{ASSIGNMENT_CHECK, Next, OtherQueues, check_may_read, ended, query_of};
use crate::model::ConsumeParams;
use crate::server::cluster::reads::{Batch, Consistency, GroupMember, Pages, Polled, Reads};

pub struct ReplicatedConsumer {
    /// `None` once it is closed.
    source: Option<Source>,
    table: Table,
    group: Option<String>,
    others: OtherQueues,
    left: usize,
    /// The batch with no messages, until it is polled.
    first: Option<Batch>,
}

enum Source {
    Alone(Pages<Batch>),
    Member(Box<GroupMember>),
}

impl ReplicatedConsumer {
    pub(super) async fn open(
        table: Table,
        reads: Arc<Reads>,
        consistency: Consistency,
        params: ConsumeParams,
        poll_bytes: usize,
    ) -> Result<Self> {
        let Table { topic, guard } = &table;
        let query = query_of(guard, topic, &params, poll_bytes)?;
        let others = OtherQueues::of(&query);
        let (source, first) = match params.group.as_ref().zip(guard.cluster()) {
            Some(_) if query.queues.is_some() => {
                let text = "a member's queues are its group's to choose, not its own";
                return Err(Error::invalid(text));
            }
            Some((group, node)) => {
                let joined = node.groups.join(group, topic).await?;
                let (member, first) = GroupMember::begin(reads, topic, joined, query).await?;
                (Source::Member(Box::new(member)), Some(first))
            }
            None => {
                let mut batches = reads.consume(topic, query, consistency);
                let first = batches.next().await?;
                (Source::Alone(batches), first)
            }
        };
        let left = params.max.unwrap_or(usize::MAX);
        Ok(Self { source: Some(source), table, group: params.group, others, left, first })
    }

    pub(super) async fn poll(&mut self) -> Result<Next> {
        let polled = match (self.first.take(), &mut self.source) {
            (Some(first), _) => Polled::Batch(first),
            (None, Some(source)) if self.left > 0 => source.poll(self.left).await?,
            (None, _) => Polled::End,
        };
        Ok(match polled {
            Polled::Batch(Batch { messages, checkpoint }) => {
                self.left -= messages.len();
                Next::Batch(messages, self.others.with(checkpoint)?)
            }
            Polled::Nothing => Next::Wait(std::future::ready(()).boxed()),
            Polled::End => Next::End,
        })
    }

    pub(super) async fn commit(&mut self) -> Result {
        let Some(Source::Member(member)) = &mut self.source else { return Err(ended()) };
        check_may_read(&self.table.guard, &self.table.topic, self.group.as_deref())?;
        Ok(member.commit().await?)
    }

    pub(super) async fn close(&mut self) -> Result {
        match self.source.take() {
            Some(Source::Member(member)) => Ok(member.leave().await?),
            _ => Ok(()),
        }
    }
}

impl Source {
    /// It waits only for a moment. Once `max` has cut a batch short, no poll may follow.
    async fn poll(&mut self, max: usize) -> Result<Polled> {
        Ok(match self {
            Self::Member(member) => member.poll(max, ASSIGNMENT_CHECK).await?,
            Self::Alone(batches) => batches.poll(max, ASSIGNMENT_CHECK).await?,
        })
    }
}
