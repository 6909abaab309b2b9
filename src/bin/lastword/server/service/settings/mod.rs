//! Settings of the store and of topics, under the names and in the text form that Kafka uses.
//!
//! ```text
//! definitions  Kafka's topic settings: their values, defaults and broker-wide names
//! topic        one topic's settings, kept partly by the engine and partly as properties
//! timestamps   what the timestamp settings mean for a produce
//! store        the server's defaults for the store's settings, and their form as broker settings
//! update       the changes that a client asks for
//! resets       the settings that must not get their defaults unasked
//! ```

mod definitions;
mod resets;
pub mod store;
mod timestamps;
mod topic;
mod update;

pub use definitions::ValueType;
pub use timestamps::TimestampPolicy;
pub use topic::{TopicSettings, compression_type, has_server_defaults, reset_to_server_default};
pub use update::{Change, Omitted, Update};

/// The level at which a value was set. MirrorMaker copies all values except the defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Topic,
    Store,
    Default,
}

/// A setting's value at one level.
#[derive(Clone, Debug)]
pub struct SettingValue {
    pub name: &'static str,
    pub value: String,
    pub source: Level,
}

pub struct SettingInfo {
    pub entry: SettingValue,
    pub kind: ValueType,
    pub read_only: bool,
    /// Its value at each level that has one, starting with the one in force.
    pub synonyms: Vec<SettingValue>,
}

/// Converts one of the engine's values to the form that Kafka's tools and brokers accept.
fn to_kafka_value(name: &str, value: String) -> String {
    match (name, value.as_str()) {
        ("compression.type", "none") => "uncompressed".into(),
        ("max.compaction.lag.ms", "none") => definitions::NO_LIMIT.into(),
        (_, "none") => "-1".into(),
        _ => value,
    }
}

fn value_in(settings: Vec<(&'static str, String)>, name: &str) -> Option<String> {
    settings.into_iter().find(|(other, _)| *other == name).map(|(_, value)| value)
}
