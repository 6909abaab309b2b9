//! Which settings must not get their defaults only because a client has left them out.
//!
//! AlterConfigs resets whatever it does not name, and many programs name only what they want to
//! change. On Kafka that has emptied compacted topics.

use std::time::Duration;

use lastword::{CleanupPolicy, Durability, StoreConfig, TopicConfig};

use super::update::invalid;
use crate::server::service::Result;

/// Compares a topic's settings with the omitted ones `reset`, and with those `kept`.
pub fn check_topic(reset: &TopicConfig, kept: &TopicConfig) -> Result {
    let deletes = kept.cleanup_policy != CleanupPolicy::Compact;
    let compacts = kept.cleanup_policy != CleanupPolicy::Delete;
    let age = |it: &TopicConfig| it.retention.unwrap_or(Duration::MAX);
    let flushes_later = reset.flush_interval > kept.flush_interval;
    // The defaults of `retention.bytes` and `durability` are the safest values that they have.
    refuse_any(&[
        ("cleanup.policy", reset.cleanup_policy != kept.cleanup_policy),
        ("retention.ms", deletes && age(reset) < age(kept)),
        ("delete.retention.ms", compacts && reset.delete_retention < kept.delete_retention),
        ("min.compaction.lag.ms", compacts && reset.min_compaction_lag < kept.min_compaction_lag),
        ("history.versions", compacts && reset.history_versions < kept.history_versions),
        ("history.ms", compacts && reset.history < kept.history),
        ("flush.ms", reset.durability == Durability::Interval && flushes_later),
    ])
}

/// The same for the store's settings.
pub fn check_store(reset: &StoreConfig, kept: &StoreConfig) -> Result {
    let drops_offsets = reset.group_offsets_retention < kept.group_offsets_retention;
    refuse_any(&[("group.offsets.retention.ms", drops_offsets)])
}

fn refuse_any(losses: &[(&str, bool)]) -> Result {
    losses.iter().find(|(_, could_lose)| *could_lose).map_or(Ok(()), |(name, _)| {
        Err(invalid(format_args!(
            "AlterConfigs would reset {name}, which could lose data; give its value too, or use \
             IncrementalAlterConfigs"
        )))
    })
}
