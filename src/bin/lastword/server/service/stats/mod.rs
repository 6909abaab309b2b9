//! Sizes, counts, and why a queue is not more compacted than it is.

mod figures;
mod reasons;

use lastword::{ErrorKind, QueueCounters, QueueStats, Topic, TopicConfig};

use super::{Error, Guard, Resource, Result, STALE_RETRIES};
use crate::model::Operation::Describe;
use crate::model::{FailingTopic, HoldingTransaction, Kind, QueueReport, SegmentReport};
use crate::model::{StatsParams, StoreReport, TopicEntry, TopicList, TopicReport};
use crate::model::{TopicSummary, Trouble};
use crate::server::cluster::peer::Rpc;
use crate::server::cluster::reads::{Figures, Measure, Measured};
pub use figures::QueueFigures;
pub use reasons::{COMPACTION_STATES, is_held_back, reason_for, state_name};

/// A topic's name, with the topic and its queues' figures if it opens.
type OfTopic<F> = (String, lastword::Result<(Topic, QueueFigures<F>)>);

/// It leaves out a topic that was deleted or hidden after it was listed.
fn of_all_topics<F: Figures>(guard: &Guard, is_stale: bool) -> Result<Vec<OfTopic<F>>>
where
    Measure<F>: Rpc<Reply = Measured<F>>,
{
    let (mut all, mut open) = (Vec::new(), Vec::new());
    for name in guard.topic_names()? {
        match guard.topic(Describe, &name) {
            Ok(topic) => open.push(topic),
            Err(Error::Store(error)) => all.push((name, Err(error))),
            Err(_) => {}
        }
    }
    let figures = figures::of_topics(guard, &Vec::from_iter(&open), is_stale);
    let named = |(topic, queues): (Topic, lastword::Result<_>)| {
        (topic.name().to_owned(), queues.map(|queues| (topic, queues)))
    };
    all.extend(open.into_iter().zip(figures).map(named));
    all.retain(|(_, it)| !it.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound));
    all.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(all)
}

/// For each topic that the caller sees, its queues' counters, or `None` if it will not open.
pub fn counters(
    guard: &Guard,
    is_stale: bool,
) -> Result<impl Iterator<Item = (String, Option<QueueFigures<QueueCounters>>)>> {
    Ok(of_all_topics(guard, is_stale)?.into_iter().map(|(name, it)| (name, it.ok().map(|it| it.1))))
}

pub fn list(guard: &Guard, is_stale: bool) -> Result<TopicList> {
    check_fresh(guard, is_stale)?;
    let summary = |(topic, queues): (String, Option<QueueFigures<QueueCounters>>)| {
        let counters = || queues.iter().flatten().map(|(_, counters)| counters);
        let total = |figure: fn(&QueueCounters) -> u64| counters().flatten().map(figure).sum();
        TopicSummary {
            topic,
            queues: counters().count(),
            messages: total(|it| it.messages),
            bytes: total(|it| it.bytes),
            garbage_bytes: total(|it| it.garbage_bytes),
            failing: queues.is_none()
                || counters().any(|it| it.as_ref().is_none_or(|it| it.failing)),
        }
    };
    Ok(TopicList { topics: counters(guard, is_stale)?.map(summary).collect() })
}

/// Makes sure that a cluster's node knows of every topic and queue, unless the caller does not mind.
fn check_fresh(guard: &Guard, is_stale: bool) -> Result {
    let Some(node) = guard.cluster().filter(|_| !is_stale) else { return Ok(()) };
    guard.check_current()?;
    Ok(node.host.block_on(node.replicas.sync())?)
}

pub fn of_store(guard: &Guard, params: StatsParams) -> Result<StoreReport> {
    check_fresh(guard, params.stale)?;
    let entry = |(topic, found): OfTopic<QueueStats>| match found
        .and_then(|(it, queues)| report(guard, &it, queues, params))
    {
        Ok(report) => TopicEntry::Open(report),
        Err(error) => {
            let (trouble, trouble_kind) = (error.to_string(), error.kind().into());
            TopicEntry::Failing(FailingTopic { topic, trouble, trouble_kind })
        }
    };
    let topics = of_all_topics(guard, params.stale)?.into_iter().map(entry).collect();
    let trouble = match guard.group_store().list() {
        Err(Error::Group(error)) if guard.sees(Resource::Cluster) => Trouble::of(Some(&error)),
        _ => Trouble::default(),
    };
    Ok(StoreReport { topics, trouble })
}

pub fn of_topic(guard: &Guard, name: &str, params: StatsParams) -> Result<TopicReport> {
    guard.check(Describe, Resource::Topic(name))?;
    check_fresh(guard, params.stale)?;
    let topic = guard.topic(Describe, name)?;
    Ok(report(guard, &topic, measure(guard, &topic, params.stale)?, params)?)
}

/// The figures of the queues that answer, without the names of what the caller does not see.
pub fn of_queues(guard: &Guard, topic: &Topic) -> Result<Vec<QueueStats>> {
    let queues = measure(guard, topic, false)?.into_iter().filter_map(|(_, stats)| stats);
    Ok(queues.map(|stats| without_hidden_names(guard, stats)).collect())
}

fn measure(
    guard: &Guard,
    topic: &Topic,
    is_stale: bool,
) -> lastword::Result<QueueFigures<QueueStats>> {
    figures::of_topics(guard, &[topic], is_stale).remove(0)
}

fn without_hidden_names(guard: &Guard, mut queue: QueueStats) -> QueueStats {
    queue.held_by_group.take_if(|name| !guard.sees(Resource::Group(name)));
    if let Some(open) = &mut queue.held_by_transaction {
        open.name.take_if(|name| !guard.sees(Resource::TransactionalId(name)));
    }
    queue
}

/// It measures again while a writer in another process has made the figures stale.
fn report(
    guard: &Guard,
    topic: &Topic,
    mut figures: QueueFigures<QueueStats>,
    params: StatsParams,
) -> lastword::Result<TopicReport> {
    let is_stale = |(_, queue): &(_, Option<QueueStats>)| {
        queue.iter().flat_map(|it| &it.trouble).any(|it| it.kind() == ErrorKind::Stale)
    };
    let mut retries = 0..STALE_RETRIES;
    while figures.iter().any(is_stale) && retries.next().is_some() {
        topic.refresh()?;
        figures = measure(guard, topic, params.stale)?;
    }
    let config = topic.config();
    let queues = Vec::from_iter(figures.into_iter().map(|(number, stats)| match stats {
        Some(stats) => of_queue(&without_hidden_names(guard, stats), &config, params),
        None => of_unanswered_queue(topic, number),
    }));
    let total = |figure: fn(&QueueReport) -> u64| queues.iter().map(figure).sum();
    Ok(TopicReport {
        topic: topic.name().into(),
        messages: total(|queue| queue.messages),
        segments: total(|queue| queue.segments as u64),
        bytes: total(|queue| queue.bytes),
        garbage_bytes: total(|queue| queue.garbage_bytes),
        queues,
    })
}

fn of_unanswered_queue(topic: &Topic, queue: u32) -> QueueReport {
    let why = "no node that holds it has answered, so its figures are unknown";
    let trouble = Some(format!("topic {:?} queue {queue}: {why}", topic.name()));
    QueueReport {
        queue,
        sealed: topic.queue(queue).is_ok_and(|it| it.is_sealed()),
        compaction: "unknown".into(),
        why: why.into(),
        trouble: Trouble { trouble, trouble_kind: Some(Kind::Unavailable) },
        ..QueueReport::default()
    }
}

fn of_queue(queue: &QueueStats, config: &TopicConfig, params: StatsParams) -> QueueReport {
    let segments = queue.segments.iter().filter(|_| params.segments).map(|it| SegmentReport {
        start: it.offsets.start,
        end: it.offsets.end,
        messages: it.messages,
        bytes: it.bytes,
        garbage_bytes: it.garbage_bytes,
    });
    let transaction = queue.held_by_transaction.as_ref().map(|open| HoldingTransaction {
        id: open.id.to_string(),
        producer: open.name.clone(),
        first_offset: open.first_offset,
        since: open.since,
    });
    QueueReport {
        queue: queue.queue,
        sealed: queue.sealed,
        start: queue.start,
        end: queue.end,
        last_stable: queue.last_stable,
        synced: queue.synced,
        written: queue.written,
        messages: queue.messages,
        tombstones: queue.tombstones,
        segments: queue.segments.len(),
        bytes: queue.bytes,
        index_bytes: queue.index_bytes,
        garbage_bytes: queue.garbage_bytes,
        dropped_below: queue.dropped_below,
        erased_below: queue.erased_below,

        overdue_ms: queue.overdue.map(|overdue| overdue.by.as_millis() as u64),
        compaction: state_name(queue.compaction).into(),
        why: reason_for(queue, config),
        held_by_group: queue.held_by_group.clone(),
        held_by_transaction: transaction,
        set_aside: queue.set_aside.iter().map(|file| file.display().to_string()).collect(),
        trouble: Trouble::of(queue.trouble.as_ref()),
        segment_list: segments.collect(),
    }
}
