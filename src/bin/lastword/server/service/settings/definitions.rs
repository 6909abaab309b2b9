//! The type, default and broker-wide name of each of Kafka's topic settings.

use std::fmt;

use ValueType::*;

/// How Kafka says that a time or a count has no limit.
pub const NO_LIMIT: &str = "9223372036854775807";

#[derive(Clone, Copy, Debug)]
pub enum ValueType {
    Boolean,
    /// The minimum and the maximum.
    Int(i32, i32),
    /// The minimum.
    Long(i64),
    Double,
    Choice(&'static [&'static str]),
    Text,
    List,
}

impl ValueType {
    /// Infers from its value the type of a setting that Kafka does not define.
    pub fn infer(value: &str) -> Self {
        [Boolean, Long(i64::MIN)].into_iter().find(|it| it.parse(value).is_some()).unwrap_or(Text)
    }

    /// The canonical form of `text`, if it is a valid value of this type.
    pub fn parse(self, text: &str) -> Option<String> {
        let text = text.trim();
        let number = |min, max| text.parse::<i64>().ok().filter(|n| (min..=max).contains(n));
        match self {
            Boolean => Some(text.to_ascii_lowercase()).filter(|it| it.parse::<bool>().is_ok()),
            Int(min, max) => number(min.into(), max.into()).map(|n| n.to_string()),
            Long(min) => number(min, i64::MAX).map(|n| n.to_string()),
            Double => text.parse::<f64>().ok().map(|n| n.to_string()),
            Choice(words) => words.contains(&text).then(|| text.into()),
            Text | List => Some(text.into()),
        }
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Boolean => f.write_str("true or false"),
            Int(min, max) => write!(f, "a whole number from {min} to {max}"),
            Long(min) => write!(f, "a whole number from {min} to {NO_LIMIT}"),
            Double => f.write_str("a number"),
            Choice(words) => write!(f, "one of {}", words.join(", ")),
            Text => f.write_str("any text"),
            List => f.write_str("a list with commas"),
        }
    }
}

pub struct Definition {
    pub name: &'static str,
    pub kind: ValueType,
    /// The broker's setting that gives its default.
    pub broker_name: Option<&'static str>,
    /// Present only if the setting is stored as a topic property, and not in `TopicConfig`.
    pub default: Option<&'static str>,
}

pub fn find(name: &str) -> Option<&'static Definition> {
    ALL.iter().find(|definition| definition.name == name)
}

/// Whether a topic's setting, or the broker's that gives its default, is a list.
pub fn is_list(name: &str) -> bool {
    ALL.iter()
        .any(|it| matches!(it.kind, List) && (it.name == name || it.broker_name == Some(name)))
}

const fn engine(name: &'static str, kind: ValueType, broker_name: &'static str) -> Definition {
    Definition { name, kind, broker_name: Some(broker_name), default: None }
}

const fn property(name: &'static str, kind: ValueType, default: &'static str) -> Definition {
    Definition { name, kind, broker_name: None, default: Some(default) }
}

impl Definition {
    const fn on_broker(self, name: &'static str) -> Self {
        Self { broker_name: Some(name), ..self }
    }

    const fn also_on_broker(self) -> Self {
        Self { broker_name: Some(self.name), ..self }
    }
}

const fn int_from(min: i32) -> ValueType {
    Int(min, i32::MAX)
}

const CODECS: ValueType = Choice(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]);

pub const ALL: &[Definition] = &[
    engine("cleanup.policy", List, "log.cleanup.policy"),
    engine("compression.type", CODECS, "compression.type"),
    engine("delete.retention.ms", Long(0), "log.cleaner.delete.retention.ms"),
    engine("flush.ms", Long(0), "log.flush.interval.ms"),
    engine("max.compaction.lag.ms", Long(1), "log.cleaner.max.compaction.lag.ms"),
    engine("max.message.bytes", int_from(0), "message.max.bytes"),
    engine("min.cleanable.dirty.ratio", Double, "log.cleaner.min.cleanable.ratio"),
    engine("min.compaction.lag.ms", Long(0), "log.cleaner.min.compaction.lag.ms"),
    engine("retention.bytes", Long(i64::MIN), "log.retention.bytes"),
    engine("retention.ms", Long(-1), "log.retention.ms"),
    engine("segment.bytes", int_from(14), "log.segment.bytes"),
    engine("segment.ms", Long(1), "log.roll.ms"),
    // The server acts on these.
    property("message.timestamp.type", Choice(&["CreateTime", "LogAppendTime"]), "CreateTime")
        .on_broker("log.message.timestamp.type"),
    property("message.timestamp.before.max.ms", Long(0), NO_LIMIT)
        .on_broker("log.message.timestamp.before.max.ms"),
    property("message.timestamp.after.max.ms", Long(0), NO_LIMIT)
        .on_broker("log.message.timestamp.after.max.ms"),
    property("message.timestamp.difference.max.ms", Long(0), NO_LIMIT)
        .on_broker("log.message.timestamp.difference.max.ms"),
    // These are accepted only with values that the store satisfies anyway.
    property("flush.messages", Long(1), NO_LIMIT).on_broker("log.flush.interval.messages"),
    property("min.insync.replicas", int_from(1), "1").also_on_broker(),
    property("remote.storage.enable", Boolean, "false"),
    // These tune Kafka's own files, replicas and remote storage, and cannot change a result.
    property("compression.gzip.level", Int(-1, 9), "-1").also_on_broker(),
    property("compression.lz4.level", Int(1, 17), "9").also_on_broker(),
    property("compression.zstd.level", Int(-131_072, 22), "3").also_on_broker(),
    property("file.delete.delay.ms", Long(0), "60000").on_broker("log.segment.delete.delay.ms"),
    property("follower.replication.throttled.replicas", List, ""),
    property("index.interval.bytes", int_from(0), "4096").on_broker("log.index.interval.bytes"),
    property("leader.replication.throttled.replicas", List, ""),
    property("local.retention.bytes", Long(-2), "-2").on_broker("log.local.retention.bytes"),
    property("local.retention.ms", Long(-2), "-2").on_broker("log.local.retention.ms"),
    property("message.downconversion.enable", Boolean, "true")
        .on_broker("log.message.downconversion.enable"),
    property("message.format.version", Text, "3.0-IV1").on_broker("log.message.format.version"),
    property("preallocate", Boolean, "false").on_broker("log.preallocate"),
    property("remote.log.copy.disable", Boolean, "false"),
    property("remote.log.delete.on.disable", Boolean, "false"),
    property("segment.index.bytes", int_from(4), "10485760").on_broker("log.index.size.max.bytes"),
    property("segment.jitter.ms", Long(0), "0").on_broker("log.roll.jitter.ms"),
    property("unclean.leader.election.enable", Boolean, "false").also_on_broker(),
];
