//! Trimming a queue from any node. Its leader checks the trim, and the metadata then records it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lastword::{ErrorKind, Queue, ReadOptions, Topic};
use serde::{Deserialize, Serialize};

use super::super::metadata::TopicState;
use super::super::peer::Rpc;
use super::super::replication::{ReadBarriers, Replicas};
use super::super::{Error, JobLength, QueueId, Result};

const PLAN_TIME: Duration = Duration::from_secs(10);
/// A count reads the whole table.
const COUNT_TIME: Duration = Duration::from_secs(600);

/// Asks for the starts that a trim before this offset gives the queue's ancestors, and last the
/// queue itself.
#[derive(Serialize, Deserialize)]
pub struct PlanTrim(QueueId, u64);

#[derive(Serialize, Deserialize)]
pub struct CountLiveKeys(QueueId, u64);

pub struct Trims {
    replicas: Arc<Replicas>,
    barriers: Arc<ReadBarriers>,
}

impl Trims {
    pub fn start(replicas: &Arc<Replicas>, barriers: &Arc<ReadBarriers>) -> Arc<Self> {
        let trims = Arc::new(Self { replicas: replicas.clone(), barriers: barriers.clone() });
        let (peers, planner, counter) = (replicas.consensus.peers(), trims.clone(), trims.clone());
        peers.serve(move |_, PlanTrim(queue, before)| {
            Arc::clone(&planner).read(queue, move |topic, queue| plan(topic, queue, before))
        });
        peers.serve(move |_, CountLiveKeys(queue, before)| {
            let count =
                move |_: &_, it: &Queue| Ok(count_live_keys(it.topic(), it.number(), before)?);
            Arc::clone(&counter).read(queue, count)
        });
        trims
    }

    /// Queues' numbers with their new starts, in the order in which they must be recorded.
    pub async fn plan(&self, topic: &Topic, number: u32, before: u64) -> Result<Vec<(u32, u64)>> {
        self.ask_leader(topic, number, |queue| PlanTrim(queue, before), PLAN_TIME).await
    }

    pub async fn count_live_keys(&self, topic: &Topic, number: u32, before: u64) -> Result<u64> {
        self.ask_leader(topic, number, |queue| CountLiveKeys(queue, before), COUNT_TIME).await
    }

    async fn ask_leader<R: Rpc>(
        &self,
        topic: &Topic,
        number: u32,
        request: impl Fn(QueueId) -> R,
        limit: Duration,
    ) -> Result<R::Reply> {
        let (peers, mut retries) = (self.replicas.consensus.peers(), self.replicas.retries());
        loop {
            let state = self.replicas.state_of(topic)?;
            let queue = state.queue(number)?;
            let reply = match queue.leader {
                Some(leader) => peers.call(leader, request(queue.id), limit).await,
                None => Err(Error::Moved),
            };
            match reply {
                Err(error) => retries.wait(error.repeatable()).await?,
                reply => return reply,
            }
        }
    }

    async fn read<T: Send + 'static>(
        self: Arc<Self>,
        id: QueueId,
        read: impl FnOnce(&TopicState, &Queue) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let topology = self.replicas.topology();
        let replica = self.barriers.pass(topology.queue(id).ok_or(Error::Moved)?.2).await?;
        let read = move || {
            let found = read(topology.queue(id).ok_or(Error::Moved)?.0, &replica.queue);
            if replica.is_dropped() { Err(Error::Moved) } else { found }
        };
        self.replicas.host.blocking(JobLength::ForClient, read).await
    }
}

/// An ancestor that compaction has emptied here is trimmed too, since other replicas may still hold
/// its messages.
fn plan(state: &TopicState, queue: &Queue, before: u64) -> Result<Vec<(u32, u64)>> {
    let (number, offsets) = (queue.number(), queue.offsets()?);
    if before > offsets.end {
        // The store's own error names the end.
        queue.read(before, ReadOptions::default().max_messages(1))?;
    }
    let parents = |number| state.parents(number).iter().map(|(parent, _)| *parent);
    let (mut starts, mut ancestors) = (Vec::new(), BTreeSet::from_iter(parents(number)));
    // A child's number is above those of its parents.
    while let Some(next) = ancestors.pop_last() {
        let ancestor = queue.topic().queue(next)?;
        let end = ancestor.offsets()?.end;
        if ancestor.count(0..end)? > 0 {
            let text = format_args!(
                "queue {number} cannot be trimmed while its ancestors hold messages; trim them first"
            );
            return Err(state.error(ErrorKind::InvalidInput, text));
        }
        starts.extend((state.queue(next)?.start < end).then_some((next, end)));
        ancestors.extend(parents(next));
    }
    starts.reverse();
    starts.push((number, before.max(offsets.start)));
    Ok(starts)
}

/// The keys whose latest message is in this queue, below the offset `before`.
pub fn count_live_keys(topic: &Topic, queue: u32, before: u64) -> lastword::Result<u64> {
    topic.snapshot()?.scan().pages().try_fold(0, |count, page| {
        let page = page?;
        let below = page.iter().filter(|row| row.queue() == queue && row.offset() < before);
        Ok(count + below.count() as u64)
    })
}
