//! One topic's settings under Kafka's names.
//!
//! The engine holds those that it acts on. The rest are the topic's properties, and so is a value
//! that the engine holds in another form, such as a codec that it lacks.

use lastword::{Compression, Durability, Properties, Routing, StoreConfig, TopicConfig};

use super::definitions::{self, Definition, NO_LIMIT};
use super::update::{Change, Update, invalid};
use super::{Level, SettingInfo, SettingValue, ValueType, resets, store, to_kafka_value, value_in};
use crate::server::service::{Replication, Result};

const ROUTING: &str = "routing";
const POLICY: &str = "cleanup.policy";
const RETENTION: &str = "retention.ms";
/// The limit on one value, chosen so that all values together fit in a topic's properties.
const MAX_VALUE_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct TopicSettings {
    pub config: TopicConfig,
    pub properties: Properties,
    pub replicas: Replication,
    /// Where the default policy and retention come from.
    store: StoreConfig,
}

impl TopicSettings {
    /// The default settings of a topic that a client creates.
    pub fn new(store: StoreConfig) -> Self {
        let config = TopicConfig::default().queues(store.num_partitions);
        Self::of(store, config.with_defaults(defaults(store)), &Properties::new())
    }

    pub fn replicated(self, replicas: Replication) -> Self {
        Self { replicas, ..self }
    }

    /// Applies the settings that a client gives for a new topic.
    pub fn with<'a>(mut self, settings: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        for (name, value) in settings {
            self.set(name, value)?;
        }
        if !self.config.is_set(RETENTION) {
            self.unset(RETENTION)?;
        }
        self.validate().map(|()| self)
    }

    pub fn of(store: StoreConfig, config: TopicConfig, properties: &Properties) -> Self {
        Self { config, properties: properties.clone(), replicas: Replication::SINGLE, store }
    }

    /// Applies an update to the settings of an existing topic, and stores nothing.
    pub fn updated(self, update: &Update) -> Result<Self> {
        let is_own = |it: &SettingInfo| it.entry.source == Level::Topic && !it.read_only;
        let own = self.describe().into_iter().filter(is_own).map(|it| it.entry.name);
        let reset = self.clone().changed(update.with_resets(own))?;
        resets::check_topic(&reset.config, &self.changed(update.changes.clone())?.config)?;
        reset.validate().map(|()| reset)
    }

    fn changed(mut self, mut changes: Vec<(&str, Change)>) -> Result<Self> {
        // The default retention depends on the policy, so that changes first.
        changes.sort_by_key(|&(name, _)| name != POLICY);
        for (name, change) in changes {
            let list = || self.value(name).filter(|_| definitions::is_list(name));
            match change.value(name, list)? {
                // Programs write back all that they have read.
                value if name == ROUTING && value == self.value(name) => Ok(()),
                _ if name == ROUTING => Err(invalid("routing cannot be changed")),
                Some(value) => self.set(name, &value),
                None => self.unset(name),
            }?;
        }
        Ok(self)
    }

    fn set(&mut self, name: &str, value: &str) -> Result {
        check_known(name)?;
        let value = value.trim();
        if value.len() > MAX_VALUE_BYTES {
            return Err(invalid(format!("{name} is over the limit of {MAX_VALUE_BYTES} bytes")));
        }
        if let Some(Definition { kind, default: Some(_), .. }) = definitions::find(name) {
            let bad = || invalid(format_args!("{name} cannot be {value:?}: it takes {kind}"));
            self.properties.insert(name.into(), kind.parse(value).ok_or_else(bad)?);
            return Ok(());
        }
        let substitute = substitute(name, value);
        self.config.set(name, substitute.unwrap_or(value)).map_err(invalid)?;
        match substitute {
            Some(_) => self.properties.insert(name.into(), value.into()),
            None => self.properties.remove(name),
        };
        Ok(())
    }

    fn unset(&mut self, name: &str) -> Result {
        check_known(name)?;
        self.properties.remove(name);
        if is_property(name) {
            return Ok(());
        }
        reset_to_server_default(&mut self.config, self.store, name).map_err(invalid)
    }

    /// Rejects settings that ask for a guarantee which the server does not give.
    fn validate(&self) -> Result {
        self.config.validate().map_err(invalid)?;
        let is = |name, value: &str| self.value(name).is_some_and(|own| own == value);
        let relaxed = self.config.durability != Durability::Sync;
        self.check_min_insync_replicas()?;
        Err(invalid(if is("remote.storage.enable", "true") {
            "remote.storage.enable must be false: there is no remote storage"
        } else if relaxed && !is("flush.messages", NO_LIMIT) {
            "flush.messages needs durability=sync: the other modes do not count messages"
        } else if relaxed && is("flush.ms", "0") {
            "flush.ms=0 needs durability=sync: the other modes acknowledge before they sync"
        } else {
            return Ok(());
        }))
    }

    fn check_min_insync_replicas(&self) -> Result {
        let least = self.value("min.insync.replicas").and_then(|it| it.parse::<u8>().ok());
        Err(invalid(match (self.replicas.placed, self.replicas.majority()) {
            (_, most) if least.is_some_and(|least| least <= most) => return Ok(()),
            (1, _) => "min.insync.replicas must be 1: a single node holds the topic".into(),
            (all, most) => format!(
                "min.insync.replicas can be at most {most}: a write is acknowledged once {most} of \
                 the {all} replicas have it"
            ),
        }))
    }

    /// A setting's value, in the form that the client gave unless it has been changed since.
    pub fn value(&self, name: &str) -> Option<String> {
        let kept = self.properties.get(name);
        let Some(engine) = value_in(self.config.settings(), name) else {
            return kept.cloned().or(definitions::find(name)?.default.map(String::from));
        };
        // The library changes the engine's value alone.
        let given = kept.filter(|given| substitute(name, given) == Some(&engine));
        Some(given.cloned().unwrap_or_else(|| to_kafka_value(name, engine)))
    }

    pub fn describe(&self) -> Vec<SettingInfo> {
        let defaults = Self::new(self.store);
        let engine = self.config.settings().into_iter().map(|(name, _)| name);
        let properties = definitions::ALL.iter().filter_map(|it| it.default.and(Some(it.name)));
        engine.chain(properties).map(|name| self.describe_one(name, &defaults)).collect()
    }

    fn describe_one(&self, name: &'static str, defaults: &Self) -> SettingInfo {
        let (definition, value) = (definitions::find(name), self.value(name).unwrap_or_default());
        let broker_name = definition.and_then(|it| it.broker_name).unwrap_or(name);
        let default = |value: Option<String>| {
            let value = value.unwrap_or_default();
            vec![SettingValue { name: broker_name, value, source: Level::Default }]
        };
        let mut synonyms = match name {
            RETENTION if has_own_policy(self.config, self.store) => {
                default(value_in(TopicConfig::default().settings(), name))
            }
            POLICY | RETENTION => store::levels(self.store, broker_name),
            _ => default(defaults.value(name)),
        };
        // MirrorMaker does not copy defaults. So a value that differs from the server's default is
        // reported as the topic's own, even if nobody set it, such as the library's `compact`.
        let is_set =
            self.config.is_set(name) || is_property(name) && self.properties.contains_key(name);
        if is_set || synonyms[0].value != value {
            synonyms.insert(0, SettingValue { name, value: value.clone(), source: Level::Topic });
        }
        SettingInfo {
            kind: definition.map_or_else(|| ValueType::infer(&value), |it| it.kind),
            entry: SettingValue { name, value, source: synonyms[0].source },
            read_only: name == ROUTING,
            synonyms,
        }
    }
}

/// Whether the topic took its defaults from the server, as every topic that a client creates does.
pub fn has_server_defaults(config: TopicConfig) -> bool {
    let mut both = config.settings().into_iter().zip(TopicConfig::default().settings());
    both.any(|((name, value), (_, default))| value != default && !config.is_set(name))
}

/// Unsets one of the engine's settings, and gives it the default of a topic that a client creates.
pub fn reset_to_server_default(
    config: &mut TopicConfig,
    store: StoreConfig,
    name: &str,
) -> lastword::Result<()> {
    // The engine takes several spellings of a name, so this asks it which setting is meant.
    let is = |setting| {
        let mut marked = defaults(store);
        marked.unset(name).is_ok() && !marked.is_set(setting)
    };
    config.unset(name)?;
    let mut default = TopicConfig::default();
    if is(POLICY) {
        default = default.cleanup_policy(store.log_cleanup_policy);
        // A week's retention that nobody chose must not start to drop messages.
        if !config.is_set(RETENTION) {
            config.unset(RETENTION)?;
            default = default.retention(store.log_retention);
        }
    } else if is(RETENTION) && !has_own_policy(*config, store) {
        default = default.retention(store.log_retention);
    }
    *config = config.with_defaults(default);
    Ok(())
}

fn has_own_policy(config: TopicConfig, store: StoreConfig) -> bool {
    config.is_set(POLICY) || config.cleanup_policy != store.log_cleanup_policy
}

/// This check comes before the engine's, whose error would list only the engine's settings.
fn check_known(name: &str) -> Result {
    if is_property(name) || TopicConfig::default().unset(name).is_ok() {
        return Ok(());
    }
    let text = "it is neither one of Kafka's topic settings nor one of lastword's";
    Err(invalid(format_args!("unknown setting {name:?}: {text}")))
}

/// Routing is manual because Kafka's clients choose partitions, and their partitioners differ.
fn defaults(store: StoreConfig) -> TopicConfig {
    let config = TopicConfig::default().routing(Routing::Manual);
    config.cleanup_policy(store.log_cleanup_policy).retention(store.log_retention)
}

fn is_property(name: &str) -> bool {
    definitions::find(name).is_some_and(|definition| definition.default.is_some())
}

/// Kafka's name of the codec that a topic was given, if it is compressed.
pub fn compression_type(stored: Compression, properties: &Properties) -> Option<&'static str> {
    match (stored, properties.get("compression.type").map(String::as_str)) {
        (Compression::Lz4, Some("snappy")) => Some("snappy"),
        (Compression::Lz4, _) => Some("lz4"),
        (Compression::Zstd, Some("gzip")) => Some("gzip"),
        (Compression::Zstd, _) => Some("zstd"),
        _ => None,
    }
}

/// The engine's substitute for a Kafka value that it lacks.
fn substitute(name: &str, value: &str) -> Option<&'static str> {
    match (name, value, value.parse::<i64>()) {
        // Batches are unpacked when they arrive, and a fetch compresses them with the codec
        // that was set.
        ("compression.type", "producer", _) => Some("none"),
        ("compression.type", "snappy", _) => Some("lz4"),
        ("compression.type", "gzip", _) => Some("zstd"),
        ("flush.ms", _, Ok(0)) => Some("1"),
        ("segment.bytes", _, Ok(14..1024)) => Some("1024"),
        ("max.compaction.lag.ms", _, Ok(i64::MAX)) | ("retention.bytes", _, Ok(..-1)) => {
            Some("none")
        }
        _ => None,
    }
}
