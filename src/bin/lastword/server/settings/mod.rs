//! The store's and its topics' settings, as Kafka's clients name, write and read them.
//!
//! ```text
//! definitions  Kafka's topic settings: their values, defaults and broker-wide names
//! topic        one topic's settings, kept partly by the engine and partly as properties
//! timestamps   what the timestamp settings mean for a produce
//! store        the store's settings under the server, and as those of a broker
//! ```

mod definitions;
pub mod store;
mod timestamps;
mod topic;

pub use definitions::Kind;
pub use timestamps::Timestamps;
pub use topic::{TopicSettings, has_servers_defaults, unset};

/// Where a value comes from, by Kafka's numbers. A mirror copies all but the defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    Broker = 2,
    Default = 5,
}

/// A setting's value at one level.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

/// A setting as DescribeConfigs reports it.
pub struct Described {
    pub entry: Entry,
    pub kind: Kind,
    pub read_only: bool,
    /// Its value at each level that has one, from the one in force down.
    pub synonyms: Vec<Entry>,
}

/// One of the engine's values, in the spelling that Kafka's tools parse and its brokers take.
fn in_kafkas_words(name: &str, value: String) -> String {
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
