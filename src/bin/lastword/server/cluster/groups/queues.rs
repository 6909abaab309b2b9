//! Asks the queues' leaders for offsets and lags.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lastword::{Bytes, Checkpoint, ErrorKind, Queue, Seek};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::super::peer::Rpc;
use super::super::replication::LocalReplica;
use super::super::{Error, JobLength, QueueId, Result};
use super::ClusterGroups;
use super::holds::check_queues;

const ANSWER_TIME: Duration = Duration::from_secs(4);

/// Asks a leader where a reader would begin in each queue.
#[derive(Serialize, Deserialize)]
pub struct Locate(pub(super) Vec<(QueueId, Target)>);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Target {
    Earliest,
    Latest,
    Offset(u64),
    Time(i64),
}

#[derive(Serialize, Deserialize)]
pub struct Located {
    pub(super) offset: u64,
    /// A checkpoint of the reader's position.
    pub(super) position: Bytes,
    /// The reader needs no tombstone below this.
    pub(super) floor: u64,
    /// The offset of the queue's first message.
    pub(super) earliest: u64,
}

/// Asks a leader for the lag of an offset in each queue.
#[derive(Serialize, Deserialize)]
pub struct Measure(pub(super) Vec<(QueueId, u64)>);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Measured {
    pub end: u64,
    pub lag: u64,
}

/// Whether a queue that has no leader is waited for.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    Retry,
    Once,
}

impl TryFrom<Seek> for Target {
    type Error = Error;

    fn try_from(seek: Seek) -> Result<Self> {
        Ok(match seek {
            Seek::Earliest => Self::Earliest,
            Seek::Latest => Self::Latest,
            Seek::Offset(offset) => Self::Offset(offset),
            Seek::Time(time) => Self::Time(time),
            _ => return Err(Error::refused(ErrorKind::Unsupported, "a cluster cannot seek there")),
        })
    }
}

fn locate(queue: &Queue, target: Target) -> lastword::Result<Located> {
    let (end, floor) = (queue.offsets()?.last_stable, queue.delete_watermarks()?.applied_to);
    let position = queue.position(match target {
        Target::Earliest => 0,
        Target::Latest => end,
        Target::Offset(offset) => offset,
        Target::Time(time) => queue.offset_for_time(time)?.map_or(end, |it| it.min(end)),
    })?;
    let (offset, position) = (position.offset(), Checkpoint::from(position).to_bytes().into());
    Ok(Located { offset, position, floor, earliest: queue.earliest()? })
}

fn measure(queue: &Queue, offset: u64) -> lastword::Result<Measured> {
    let end = queue.offsets()?.end;
    Ok(Measured { end, lag: queue.count(offset.min(end)..end)? })
}

pub(super) fn serve(groups: &Arc<ClusterGroups>) {
    let (peers, locating, measuring) =
        (groups.replicas.consensus.peers(), Arc::clone(groups), Arc::clone(groups));
    peers.serve(move |_, Locate(questions)| check_and_answer(locating.clone(), questions, locate));
    peers.serve(move |_, Measure(questions)| {
        check_and_answer(measuring.clone(), questions, measure)
    });
}

/// It first stores what is to be found of the groups. So a record that was made from an earlier
/// leader's answer is corrected before its group reads here.
async fn check_and_answer<Q: Send + 'static, A: Send + 'static>(
    groups: Arc<ClusterGroups>,
    questions: Vec<(QueueId, Q)>,
    answer: fn(&Queue, Q) -> lastword::Result<A>,
) -> Result<Vec<Result<A>>> {
    // In a task of its own, since a caller that gives up must not cut a check short.
    let (sender, answers) = tokio::sync::oneshot::channel();
    groups.replicas.host.clone().spawn(async move {
        let checked = async {
            groups.replicas.consensus.sync().await?;
            check_queues(&groups).await.map_err(Error::repeatable)?;
            Ok(answer_all(&groups, questions, answer).await)
        };
        _ = sender.send(checked.await);
    });
    answers.await.map_err(Error::unavailable)?
}

async fn answer_all<Q: Send + 'static, A: Send + 'static>(
    groups: &ClusterGroups,
    questions: Vec<(QueueId, Q)>,
    answer: fn(&Queue, Q) -> lastword::Result<A>,
) -> Vec<Result<A>> {
    let topology = groups.replicas.topology();
    let queues = BTreeMap::from_iter(questions.iter().map(|it| (it.0, topology.queue(it.0))));
    let passes = queues
        .into_iter()
        .map(|(id, found)| async move { Some((id, groups.barriers.pass(found?.2).await)) });
    let passed = BTreeMap::from_iter(join_all(Vec::from_iter(passes)).await.into_iter().flatten());
    let read = move |replica: &LocalReplica, question| {
        let answer = answer(&replica.queue, question).inspect_err(|it| replica.report(it));
        if replica.is_dropped() { Err(Error::Moved) } else { Ok(answer?) }
    };
    let all = move || {
        let one = |(id, question)| {
            let replica = passed.get(&id).ok_or(Error::Moved)?;
            read(replica.as_ref().map_err(Error::clone)?, question)
        };
        questions.into_iter().map(one).collect()
    };
    groups.replicas.host.blocking(JobLength::ForClient, all).await
}

/// The answers, in the order of the questions.
pub(super) async fn ask<R, Q: Copy, A: DeserializeOwned>(
    groups: &ClusterGroups,
    request: fn(Vec<(QueueId, Q)>) -> R,
    questions: &[(QueueId, Q)],
    patience: Patience,
) -> Vec<Result<A>>
where
    R: Rpc<Reply = Vec<Result<A>>>,
{
    let mut answers = Vec::from_iter(questions.iter().map(|_| Err(Error::Moved)));
    let is_open = |it: &Result<A>| matches!(it, Err(Error::Moved | Error::Unavailable(_)));
    let (peers, mut retries) = (groups.replicas.consensus.peers(), groups.replicas.retries());
    loop {
        let (topology, mut by_leader) = (groups.replicas.topology(), BTreeMap::<_, Vec<_>>::new());
        for (index, answer) in answers.iter_mut().enumerate().filter(|it| is_open(it.1)) {
            match topology.queue(questions[index].0).map(|(.., queue)| queue.leader) {
                Some(Some(leader)) => by_leader.entry(leader).or_default().push(index),
                Some(None) => *answer = Err(Error::Moved),
                None => *answer = Err(Error::refused(ErrorKind::NotFound, "the queue is gone")),
            }
        }
        let calls = Vec::from_iter(by_leader.iter().map(|(leader, indexes)| {
            let request = request(indexes.iter().map(|index| questions[*index]).collect());
            peers.call(*leader, request, ANSWER_TIME)
        }));
        for (reply, indexes) in join_all(calls).await.into_iter().zip(by_leader.values()) {
            match reply.map_err(Error::repeatable) {
                Ok(all) => indexes.iter().zip(all).for_each(|(at, it)| answers[*at] = it),
                Err(error) => indexes.iter().for_each(|at| answers[*at] = Err(error.clone())),
            }
        }
        let open =
            answers.iter().filter(|it| is_open(it)).find_map(|it| it.as_ref().err().cloned());
        let Some(error) = open.filter(|_| patience == Patience::Retry) else { return answers };
        if let Err(error) = retries.wait(error).await {
            answers.iter_mut().filter(|it| is_open(it)).for_each(|it| *it = Err(error.clone()));
            return answers;
        }
    }
}
