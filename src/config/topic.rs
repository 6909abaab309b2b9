//! A topic's settings.

use std::fmt;
use std::time::Duration;

use super::settings;
use super::value::{Keyword, Millis, OrNone, Size, within};
use crate::error::{Error, ErrorKind, Result};

pub(crate) const MAX_OPEN_QUEUES: u32 = 65_536;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A duration in milliseconds, saturating at `u64::MAX`.
pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

/// A topic's unique id. A new topic with the name of a deleted one gets a different id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct TopicId(pub u128);

impl fmt::Display for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// How a topic removes old messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CleanupPolicy {
    /// Keep the latest message of each key.
    Compact,
    /// Drop the oldest messages by age and size.
    Delete,
    /// Compact, and also drop the oldest messages by age and size.
    CompactAndDelete,
}

impl CleanupPolicy {
    pub(crate) fn compacts(self) -> bool {
        self != Self::Delete
    }

    pub(crate) fn deletes(self) -> bool {
        self != Self::Compact
    }
}

impl Keyword for CleanupPolicy {
    const WORDS: &[(&str, Self)] = &[
        ("compact", Self::Compact),
        ("delete", Self::Delete),
        ("compact,delete", Self::CompactAndDelete),
    ];
    const ALIASES: &[(&str, Self)] =
        &[("compaction", Self::Compact), ("delete,compact", Self::CompactAndDelete)];
}

/// Who picks a message's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Routing {
    /// The engine picks it from the key, as Kafka's Java producer does.
    Key,
    /// The caller picks it. Each queue is then its own table.
    Manual,
}

impl Keyword for Routing {
    const WORDS: &[(&str, Self)] = &[("key", Self::Key), ("manual", Self::Manual)];
}

/// When an append is acknowledged. Every mode survives a killed process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// After it is synced to disk. A power cut loses nothing.
    Sync,
    /// Before it is synced. A power cut loses at most the last `flush.ms`, plus one sync's time.
    Interval,
    /// Before it is synced. A power cut loses what came after the last flush or the last synced
    /// roll, and at most `unsynced.max.bytes`.
    Buffered,
}

impl Keyword for Durability {
    const WORDS: &[(&str, Self)] =
        &[("sync", Self::Sync), ("interval", Self::Interval), ("buffered", Self::Buffered)];
}

/// How batches are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// No compression, so reads copy nothing.
    #[default]
    None,
    /// LZ4: fast.
    Lz4,
    /// Zstandard: small. It needs the crate's `zstd` feature.
    Zstd,
}

impl Keyword for Compression {
    const WORDS: &[(&str, Self)] =
        &[("none", Self::None), ("lz4", Self::Lz4), ("zstd", Self::Zstd)];
    const ALIASES: &[(&str, Self)] = &[("uncompressed", Self::None)];
}

settings! {
    /// A topic's settings. All but `queues`, `id` and `routing` can be altered while it runs.
    ///
    /// ```
    /// use lastword::{Durability, TopicConfig};
    ///
    /// let mut config = TopicConfig::default().queues(8).durability(Durability::Interval);
    /// config.set("segment.bytes", "16MiB")?;
    /// assert_eq!(config.segment_bytes, 16 << 20);
    /// # Ok::<(), lastword::Error>(())
    /// ```
    pub struct TopicConfig {
        /// How many queues the topic starts with. Under manual routing it may be none.
        queues: u32 = 1;
        /// The id for a new topic, which replicas must share. By default it is random.
        id: Option<TopicId> = None;
        /// How the topic removes old messages.
        cleanup_policy: CleanupPolicy = CleanupPolicy::Compact, "cleanup.policy" as CleanupPolicy;
        /// Who picks a message's queue.
        routing: Routing = Routing::Key, "routing" as Routing;
        /// When an append is acknowledged.
        durability: Durability = Durability::Sync, "durability" as Durability;
        /// How soon an append is synced under [`Durability::Interval`].
        flush_interval: Duration = Duration::from_secs(1), "flush.ms" as Millis;
        /// The size at which a segment rolls, from 1 KiB to 2 GiB.
        segment_bytes: u64 = 64 << 20, "segment.bytes" as Size;
        /// The age at which a segment rolls.
        segment_age: Duration = 7 * DAY, "segment.ms" as Millis;
        /// The share of garbage at which background compaction starts.
        min_cleanable_dirty_ratio: f64 = 0.5, "min.cleanable.dirty.ratio" as f64;
        /// Compaction never removes a message younger than this.
        min_compaction_lag: Duration = Duration::ZERO, "min.compaction.lag.ms" as Millis;
        /// A value is gone from every file within this time of being replaced or deleted.
        max_compaction_lag: Option<Duration> = None, "max.compaction.lag.ms" as OrNone<Millis>;
        /// How long a tombstone stays readable.
        delete_retention: Duration = DAY, "delete.retention.ms" as Millis;
        /// The age at which messages are dropped, where the policy has `delete`.
        retention: Option<Duration> = Some(7 * DAY), "retention.ms" as OrNone<Millis>;
        /// The size that a queue is cut back to, by whole segments, where the policy has `delete`.
        retention_bytes: Option<u64> = None, "retention.bytes" as OrNone<Size>;
        /// The most that a message's key, value, tag and headers may hold, up to 64 MiB.
        max_message_bytes: u64 = 1 << 20, "max.message.bytes" as Size;
        /// How new and rewritten batches are compressed.
        compression: Compression = Compression::None, "compression.type" as Compression;
        /// How long a queue remembers an idempotent producer that has stopped.
        producer_id_expiration: Duration = DAY, "producer.id.expiration.ms" as Millis;
        /// The most idempotent producers that a queue remembers. The longest idle go first.
        producer_id_max: u32 = 10_000, "producer.id.max" as u32;
        /// Keeps an index in key order, so that a range or a prefix costs what it returns.
        index_ordered: bool = false, "index.ordered" as bool;
        /// Compaction keeps this many of each key's latest messages.
        history_versions: u32 = 1, "history.versions" as u32;
        /// Compaction also keeps each message for this long after it was replaced.
        history: Duration = Duration::ZERO, "history.ms" as Millis;
    }
}

impl TopicConfig {
    /// How long a replaced value may wait for its erasure.
    pub(crate) fn erasure_lag(&self) -> Option<Duration> {
        self.max_compaction_lag.filter(|_| self.cleanup_policy.compacts())
    }

    /// Whether it asks for more than the latest message of each key.
    pub(crate) fn keeps_history(&self) -> bool {
        self.history_versions > 1 || !self.history.is_zero()
    }

    /// Checks each setting's range, as creating or altering a topic does.
    pub fn validate(&self) -> Result<()> {
        let min_queues = u32::from(self.routing == Routing::Key);
        within("the number of queues", self.queues, min_queues..=MAX_OPEN_QUEUES)?;
        within("flush.ms", millis(self.flush_interval), 1..=u64::MAX)?;
        within("segment.bytes", self.segment_bytes, 1 << 10..=2 << 30)?;
        within("segment.ms", millis(self.segment_age), 1..=u64::MAX)?;
        within("min.cleanable.dirty.ratio", self.min_cleanable_dirty_ratio, 0.0..=1.0)?;
        within("max.message.bytes", self.max_message_bytes, 1..=64 << 20)?;
        within("producer.id.expiration.ms", millis(self.producer_id_expiration), 1..=u64::MAX)?;
        within("producer.id.max", self.producer_id_max, 1..=u32::MAX)?;
        within("history.versions", self.history_versions, 1..=u32::MAX)?;
        let min = millis(self.min_compaction_lag);
        if let Some(max) = self.max_compaction_lag.map(millis).filter(|max| *max <= min) {
            return Err(Error::invalid(format!(
                "max.compaction.lag.ms ({max}) must exceed min.compaction.lag.ms ({min})"
            )));
        }
        if self.compression == Compression::Zstd && !cfg!(feature = "zstd") {
            let text = "compression.type zstd needs a build with the \"zstd\" feature";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(())
    }
}
