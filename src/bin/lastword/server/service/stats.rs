//! Sizes, counts, and why a queue is not more compacted than it is.

use lastword::CompactionState::{self, *};
use lastword::{ErrorKind, OpenTransaction, Overdue, QueueStats, Result, Topic, TopicConfig};

use super::{Error, Guard, Resource, STALE_RETRIES};
use crate::model::Operation::Describe;
use crate::model::{FailingTopic, HoldingTransaction, QueueReport, SegmentReport};
use crate::model::{StatsParams, StoreReport, TopicEntry, TopicReport, Trouble};
use crate::output::text;

pub fn of_store(guard: &Guard, params: StatsParams) -> super::Result<StoreReport> {
    let report = |name: &str| Ok(of_topic(guard, &guard.topic(Describe, name)?, params)?);
    let entry = |topic: String| match report(&topic) {
        Ok(report) => Some(TopicEntry::Open(report)),
        Err(Error::Store(error)) if error.kind() != ErrorKind::NotFound => {
            let (trouble, trouble_kind) = (error.to_string(), error.kind().into());
            Some(TopicEntry::Failing(FailingTopic { topic, trouble, trouble_kind }))
        }
        // It was deleted or hidden after it was listed.
        Err(_) => None,
    };
    let topics = guard.topic_names()?.into_iter().filter_map(entry).collect();
    let trouble = match guard.groups() {
        Err(Error::Group(error)) if guard.sees(Resource::Cluster) => Trouble::of(Some(&error)),
        _ => Trouble::default(),
    };
    Ok(StoreReport { topics, trouble })
}

/// The figures of each queue, without the names of what the caller does not see.
pub fn of_queues(guard: &Guard, topic: &Topic) -> Result<Vec<QueueStats>> {
    let mut queues = topic.stats()?;
    for queue in &mut queues {
        queue.held_by_group.take_if(|name| !guard.sees(Resource::Group(name)));
        if let Some(open) = &mut queue.held_by_transaction {
            open.name.take_if(|name| !guard.sees(Resource::TransactionalId(name)));
        }
    }
    Ok(queues)
}

pub fn of_topic(guard: &Guard, topic: &Topic, params: StatsParams) -> Result<TopicReport> {
    let is_stale =
        |queue: &QueueStats| queue.trouble.as_ref().is_some_and(|it| it.kind() == ErrorKind::Stale);
    let (mut queues, mut retries) = (of_queues(guard, topic)?, 0..STALE_RETRIES);
    while queues.iter().any(is_stale) && retries.next().is_some() {
        topic.refresh()?;
        queues = of_queues(guard, topic)?;
    }
    let (total, config) =
        (|figure: fn(&QueueStats) -> u64| queues.iter().map(figure).sum(), topic.config());
    Ok(TopicReport {
        topic: topic.name().into(),
        messages: total(|queue| queue.messages),
        segments: total(|queue| queue.segments.len() as u64),
        bytes: total(|queue| queue.bytes),
        garbage_bytes: total(|queue| queue.garbage_bytes),
        queues: queues.iter().map(|queue| of_queue(queue, &config, params)).collect(),
    })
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

/// Each state with its name.
pub const COMPACTION_STATES: [(CompactionState, &str); 14] = [
    (Clean, "clean"),
    (Off, "off"),
    (BelowRatio, "below_ratio"),
    (InsideLag, "inside_lag"),
    (AboveHighWatermark, "above_high_watermark"),
    (HeldBySnapshot, "held_by_snapshot"),
    (HeldByGroup, "held_by_group"),
    (HeldByTransaction, "held_by_transaction"),
    (Running, "running"),
    (Paused, "paused"),
    (Failing, "failing"),
    (SetAside, "set_aside"),
    (NotRunning, "not_running"),
    (Due, "due"),
];

pub fn state_name(state: CompactionState) -> &'static str {
    COMPACTION_STATES.into_iter().find(|it| it.0 == state).map_or("due", |it| it.1)
}

/// Whether even an explicit compaction leaves garbage behind.
pub fn is_held_back(state: CompactionState) -> bool {
    matches!(
        state,
        InsideLag | AboveHighWatermark | HeldBySnapshot | HeldByGroup | HeldByTransaction
    )
}

/// Says why the queue is not compacted further.
pub fn reason_for(queue: &QueueStats, config: &TopicConfig) -> String {
    let explain = |state| explain(state, queue, config);
    let mut reason = match queue.overdue {
        Some(Overdue { by, cause, .. }) => {
            format!("erasure is overdue by {}: {}", text::duration(by), explain(cause))
        }
        None => explain(queue.compaction),
    };
    let cause = queue.overdue.map_or(queue.compaction, |overdue| overdue.cause);
    let holds = [
        (HeldByGroup, queue.held_by_group.is_some()),
        (HeldByTransaction, queue.held_by_transaction.is_some()),
    ];
    for (hold, _) in holds.into_iter().filter(|(hold, is_held)| *is_held && *hold != cause) {
        reason += &format!("; {}", explain(hold));
    }
    reason
}

fn explain(state: CompactionState, queue: &QueueStats, config: &TopicConfig) -> String {
    let not_yet = |cause: &str| format!("not compacted yet, because {cause}");
    let ratio = config.min_cleanable_dirty_ratio;
    let [lag, retention] = [config.min_compaction_lag, config.delete_retention].map(text::duration);
    match state {
        Clean if queue.tombstones > 0 => {
            format!("nothing to compact; tombstones stay for delete.retention.ms ({retention})")
        }
        Clean => "nothing to compact".into(),
        Off => "never compacted, because cleanup.policy is delete".into(),
        BelowRatio => {
            not_yet(&format!("the dead share is below min.cleanable.dirty.ratio ({ratio})"))
        }
        InsideLag => not_yet(&format!("messages are younger than min.compaction.lag.ms ({lag})")),
        AboveHighWatermark => not_yet("messages are above the host's high watermark"),
        HeldBySnapshot => not_yet("an open snapshot holds its files"),
        HeldByGroup => format!(
            "tombstones wait for {}, which has not committed past them",
            queue.held_by_group.as_ref().map_or("a group".into(), |name| format!("group {name:?}"))
        ),
        HeldByTransaction => match &queue.held_by_transaction {
            Some(OpenTransaction { id, name, first_offset, since, .. }) => format!(
                "readers and compaction stop at offset {first_offset}, because transaction {id}{} has been open since {}",
                name.as_ref().map(|name| format!(" of producer {name:?}")).unwrap_or_default(),
                text::time(*since),
            ),
            None => not_yet("a transaction is open in a queue that it shares keys with"),
        },
        SetAside => "files that a repair set aside may hold old values".into(),
        Running => "being compacted now".into(),
        Paused => not_yet("the process that writes the store has compaction paused"),
        Failing => match &queue.trouble {
            Some(error) => format!("failing: {error}"),
            None => "not compacted, because a queue that it shares keys with is failing".into(),
        },
        NotRunning => not_yet("no process is writing the store; run \"lastword compact TOPIC\""),
        _ => "compaction is due, and about to start".into(),
    }
}
