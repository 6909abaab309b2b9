//! A store's settings.

use std::time::Duration;

use super::value::{Keyword, Millis, OrNone, Size, within};
use super::{CleanupPolicy, MAX_OPEN_QUEUES, settings};
use crate::error::Result;

const MAX_GROUP_WAIT_MS: u128 = 30 * 60 * 1000;

/// Which names a new group may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupNames {
    /// 3 to 128 of `A-Z a-z 0-9 _ -`, with at least one letter or digit.
    Strict,
    /// Every name that Kafka takes.
    Any,
}

impl Keyword for GroupNames {
    const WORDS: &[(&str, Self)] = &[("strict", Self::Strict), ("any", Self::Any)];
}

settings! {
    /// A store's settings. All can be [altered](crate::Store::alter) while it runs, or
    /// [changed for one run](crate::OpenOptions::config).
    ///
    /// ```
    /// use lastword::StoreConfig;
    ///
    /// let mut config = StoreConfig::default().compaction_threads(2);
    /// config.set("compaction.memory.bytes", "1GiB")?;
    /// assert_eq!(config.compaction_memory_bytes, 1 << 30);
    /// # Ok::<(), lastword::Error>(())
    /// ```
    pub struct StoreConfig {
        /// The memory for all compactions together, from 64 KiB.
        compaction_memory_bytes: u64 = 128 << 20, "compaction.memory.bytes" as Size;
        /// How many compactions run at once. With none the store has no thread at all, and the
        /// host calls [`Store::maintain`](crate::Store::maintain).
        compaction_threads: u32 = 1, "compaction.threads" as u32;
        /// The most bytes that background compaction reads and writes in a second.
        compaction_bytes_per_second: Option<u64> = None, "compaction.bytes.per.second" as OrNone<Size>;
        /// Under `interval` and `buffered`, writers wait at this many unsynced bytes.
        unsynced_max_bytes: u64 = 1 << 30, "unsynced.max.bytes" as Size;
        /// The memory in which all queues' newest messages are indexed, from 64 KiB.
        index_memory_bytes: u64 = 32 << 20, "index.memory.bytes" as Size;
        /// Whether joining an unknown group creates it.
        group_auto_create: bool = false, "group.auto.create" as bool;
        /// Whether a commit by a consumer with assigned queues creates its group.
        group_auto_create_on_commit: bool = true, "group.auto.create.on.commit" as bool;
        /// The most groups that may be created automatically.
        group_auto_create_max: u32 = 1000, "group.auto.create.max" as u32;
        /// How long an empty group's offsets are kept.
        group_offsets_retention: Duration = Duration::from_secs(7 * 24 * 60 * 60), "group.offsets.retention.ms" as Millis;
        /// How long a member that has vanished keeps its assignment.
        group_grace: Duration = Duration::from_secs(60), "group.grace.ms" as Millis;
        /// Which names a new group may have. It is checked only when a group is made.
        group_names: GroupNames = GroupNames::Strict, "group.names" as GroupNames;
        /// How long the server lets an empty group of Kafka's classic protocol wait for more members.
        group_initial_rebalance_delay: Duration = Duration::from_secs(3), "group.initial.rebalance.delay.ms" as Millis;
        /// How often the server asks the members of Kafka's consumer protocol for a heartbeat.
        group_consumer_heartbeat_interval: Duration = Duration::from_secs(1), "group.consumer.heartbeat.interval.ms" as Millis;
        /// How long the server keeps such a member after its last heartbeat.
        group_consumer_session_timeout: Duration = Duration::from_secs(45), "group.consumer.session.timeout.ms" as Millis;
        /// The longest timeout that a transactional producer may ask for.
        transaction_max_timeout: Duration = Duration::from_secs(15 * 60), "transaction.max.timeout.ms" as Millis;
        /// How long a transactional producer is remembered after its last transaction.
        transactional_id_expiration: Duration = Duration::from_secs(7 * 24 * 60 * 60), "transactional.id.expiration.ms" as Millis;
        /// The most transactional producers that the store remembers.
        transactional_id_max: u32 = 100_000, "transactional.id.max" as u32;
        /// Whether the server creates a missing topic when a client asks for it.
        auto_create_topics: bool = true, "auto.create.topics.enable" as bool;
        /// The number of queues in a topic that a client of the server creates without giving one.
        num_partitions: u32 = 1, "num.partitions" as u32;
        /// The cleanup policy of a topic that a client of the server creates without giving one.
        log_cleanup_policy: CleanupPolicy = CleanupPolicy::Delete, "log.cleanup.policy" as CleanupPolicy;
        /// The retention of a topic that a client of the server creates without giving a policy.
        log_retention: Option<Duration> = None, "log.retention.ms" as OrNone<Millis>;
    }
}

impl StoreConfig {
    /// Checks each setting's range, as opening or altering a store does.
    pub fn validate(&self) -> Result<()> {
        within("compaction.memory.bytes", self.compaction_memory_bytes, 64 << 10..=u64::MAX)?;
        within("compaction.threads", self.compaction_threads, 0..=256)?;
        within("index.memory.bytes", self.index_memory_bytes, 64 << 10..=16 << 30)?;
        let rate = self.compaction_bytes_per_second.unwrap_or(1);
        within("compaction.bytes.per.second", rate, 1..=u64::MAX)?;
        let (delay, session) =
            (self.group_initial_rebalance_delay, self.group_consumer_session_timeout.as_millis());
        within("group.initial.rebalance.delay.ms", delay.as_millis(), 0..=MAX_GROUP_WAIT_MS)?;
        within("group.consumer.session.timeout.ms", session, 100..=MAX_GROUP_WAIT_MS)?;
        let interval = self.group_consumer_heartbeat_interval.as_millis();
        within("group.consumer.heartbeat.interval.ms", interval, 10..=session / 2)?;
        within("num.partitions", self.num_partitions, 1..=MAX_OPEN_QUEUES)?;
        within("unsynced.max.bytes", self.unsynced_max_bytes, 1..=u64::MAX)
    }
}
