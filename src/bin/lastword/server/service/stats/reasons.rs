//! Why a queue is not more compacted than it is.

use lastword::CompactionState::{self, *};
use lastword::{OpenTransaction, Overdue, QueueStats, TopicConfig};

use crate::output::text;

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
