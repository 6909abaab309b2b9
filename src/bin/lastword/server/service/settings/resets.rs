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
        ("producer.id.expiration.ms", reset.producer_id_expiration < kept.producer_id_expiration),
        ("producer.id.max", reset.producer_id_max < kept.producer_id_max),
        ("flush.ms", reset.durability == Durability::Interval && flushes_later),
    ])
}

/// None of the store's is reset so. They stand for Kafka's `server.properties` too, which that
/// request does not touch.
pub fn check_store(reset: &StoreConfig, kept: &StoreConfig) -> Result {
    let names = kept.settings().into_iter().map(|(name, _)| name);
    refuse_any(&Vec::from_iter(names.map(|name| (name, kept.is_set(name) && !reset.is_set(name)))))
}

fn refuse_any(losses: &[(&str, bool)]) -> Result {
    losses.iter().find(|(_, could_lose)| *could_lose).map_or(Ok(()), |(name, _)| {
        Err(invalid(format_args!(
            "AlterConfigs would reset {name}, which could lose or repeat data; give its value too, or use \
             IncrementalAlterConfigs"
        )))
    })
}
