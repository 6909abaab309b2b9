//! One topic's settings under Kafka's names.
//!
//! The engine holds those that it acts on. The rest are the topic's properties, and so is a value
//! that the engine holds in another form, such as a codec that it lacks.

use std::collections::BTreeSet;

use lastword::{Durability, Properties, Routing, StoreConfig, Topic, TopicConfig};

use super::definitions::{self, Definition, NO_LIMIT};
use super::{Described, Entry, Kind, Source, in_kafkas_words, store, value_in};
use crate::server::wire::code::{Code, Refusal};

const POLICY: &str = "cleanup.policy";
const RETENTION: &str = "retention.ms";
/// The longest text that is kept, so that all of them together fit in a topic's properties.
const MAX_VALUE_BYTES: usize = 16 << 10;

pub struct TopicSettings {
    pub config: TopicConfig,
    pub properties: Properties,
    /// Where the default policy and retention come from.
    store: StoreConfig,
}

impl TopicSettings {
    /// Those of a topic that a client makes and sets nothing for.
    pub fn new(store: StoreConfig) -> Self {
        let config = TopicConfig::default().queues(store.num_partitions);
        Self { config: config.with_defaults(defaults(store)), properties: Properties::new(), store }
    }

    /// Those of a topic that a client makes with these settings.
    pub fn given<'a>(
        store: StoreConfig,
        settings: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Refusal> {
        let mut this = Self::new(store);
        settings.into_iter().try_for_each(|(name, value)| this.set(name, value))?;
        if !this.config.is_set(RETENTION) {
            this.unset(RETENTION)?;
        }
        this.validate().map(|()| this)
    }

    pub fn of(store: StoreConfig, topic: &Topic) -> Self {
        Self { config: topic.config(), properties: Properties::clone(&topic.properties()), store }
    }

    /// Stores what `change` makes of a topic's settings, all or nothing.
    pub fn alter(
        store: StoreConfig,
        topic: &Topic,
        change: impl FnOnce(&mut Self) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        topic.alter_with_properties(|config, properties| {
            let mut next = Self { config: *config, properties: properties.clone(), store };
            change(&mut next)?;
            (*config, *properties) = (next.config, next.properties);
            Ok(())
        })
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Refusal> {
        check_known(name)?;
        let value = value.trim();
        if value.len() > MAX_VALUE_BYTES {
            return Err(invalid(format_args!(
                "{name} is over the limit of {MAX_VALUE_BYTES} bytes"
            )));
        }
        let kept = match definitions::find(name) {
            Some(Definition { kind, default: Some(_), .. }) => {
                let bad = || invalid(format_args!("{name} cannot be {value:?}: it takes {kind}"));
                kind.parse(value).ok_or_else(bad)?
            }
            _ => {
                let stand_in = stand_in(name, value);
                self.config.set(name, stand_in.unwrap_or(value)).map_err(invalid)?;
                if stand_in.is_none() {
                    self.properties.remove(name);
                    return Ok(());
                }
                value.into()
            }
        };
        self.properties.insert(name.into(), kept);
        Ok(())
    }

    /// Adds to a list those of `items` that it lacks.
    pub fn append(&mut self, name: &str, items: &str) -> Result<(), Refusal> {
        self.edit_list(name, |list| list.extend(split(items)))
    }

    pub fn subtract(&mut self, name: &str, items: &str) -> Result<(), Refusal> {
        self.edit_list(name, |list| split(items).for_each(|item| _ = list.remove(&item)))
    }

    fn edit_list(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut BTreeSet<String>),
    ) -> Result<(), Refusal> {
        if !matches!(definitions::find(name), Some(Definition { kind: Kind::List, .. })) {
            return Err(invalid(format_args!("{name} is not a list")));
        }
        let mut list = split(&self.value(name).unwrap_or_default()).collect();
        edit(&mut list);
        self.set(name, &Vec::from_iter(list).join(","))
    }

    /// Gives a setting its default again.
    pub fn unset(&mut self, name: &str) -> Result<(), Refusal> {
        check_known(name)?;
        self.properties.remove(name);
        if is_property(name) {
            return Ok(());
        }
        unset(&mut self.config, self.store, name).map_err(invalid)
    }

    /// Refuses settings that promise what is not done.
    pub fn validate(&self) -> Result<(), Refusal> {
        self.config.validate().map_err(invalid)?;
        let is = |name, value: &str| self.value(name).is_some_and(|own| own == value);
        let relaxed = self.config.durability != Durability::Sync;
        Err(invalid(if !is("min.insync.replicas", "1") {
            "min.insync.replicas must be 1: this is a single node, so there is one replica"
        } else if is("remote.storage.enable", "true") {
            "remote.storage.enable must be false: there is no remote storage"
        } else if relaxed && !is("flush.messages", NO_LIMIT) {
            "flush.messages needs durability=sync: the other modes do not count messages"
        } else if relaxed && is("flush.ms", "0") {
            "flush.ms=0 needs durability=sync: the other modes acknowledge before they sync"
        } else {
            return Ok(());
        }))
    }

    /// A setting's value, as it was given where that still holds.
    pub fn value(&self, name: &str) -> Option<String> {
        let kept = self.properties.get(name);
        let Some(engine) = value_in(self.config.settings(), name) else {
            return kept.cloned().or(definitions::find(name)?.default.map(String::from));
        };
        // The library and the command line change the engine's value alone.
        let given = kept.filter(|given| stand_in(name, given) == Some(&engine));
        Some(given.cloned().unwrap_or_else(|| in_kafkas_words(name, engine)))
    }

    pub fn describe(&self) -> Vec<Described> {
        let plain = Self::new(self.store);
        self.names().map(|name| self.describe_one(name, &plain)).collect()
    }

    fn describe_one(&self, name: &'static str, plain: &Self) -> Described {
        let (definition, value) = (definitions::find(name), self.value(name).unwrap_or_default());
        let broker_name = definition.and_then(|it| it.broker_name).unwrap_or(name);
        let default = |value: Option<String>| {
            let value = value.unwrap_or_default();
            vec![Entry { name: broker_name, value, source: Source::Default }]
        };
        let mut synonyms = match name {
            RETENTION if has_own_policy(self.config, self.store) => {
                default(value_in(TopicConfig::default().settings(), name))
            }
            POLICY | RETENTION => store::levels(self.store, broker_name),
            _ => default(plain.value(name)),
        };
        // A mirror does not copy a default. So a value that this server would not supply is the
        // topic's own, even if nobody set it: the library's `compact` is one.
        let is_set =
            self.config.is_set(name) || is_property(name) && self.properties.contains_key(name);
        if is_set || synonyms[0].value != value {
            synonyms.insert(0, Entry { name, value: value.clone(), source: Source::Topic });
        }
        Described {
            kind: definition.map_or_else(|| Kind::of(&value), |it| it.kind),
            entry: Entry { name, value, source: synonyms[0].source },
            read_only: name == "routing",
            synonyms,
        }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        let engine = self.config.settings().into_iter().map(|(name, _)| name);
        let properties = definitions::ALL.iter().filter(|it| it.default.is_some());
        engine.chain(properties.map(|it| it.name))
    }
}

/// Whether the topic took defaults from the server, as each that a client makes does.
pub fn has_servers_defaults(config: TopicConfig) -> bool {
    let mut both = config.settings().into_iter().zip(TopicConfig::default().settings());
    both.any(|((name, value), (_, default))| value != default && !config.is_set(name))
}

/// Gives one of the engine's settings the server's default again.
pub fn unset(config: &mut TopicConfig, store: StoreConfig, name: &str) -> lastword::Result<()> {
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

/// The engine's own refusal would list only the engine's settings.
fn check_known(name: &str) -> Result<(), Refusal> {
    if is_property(name) || TopicConfig::default().unset(name).is_ok() {
        return Ok(());
    }
    let text = "it is neither one of Kafka's topic settings nor one of lastword's";
    Err(invalid(format_args!("unknown setting {name:?}: {text}")))
}

/// Kafka's clients choose partitions themselves, each in its own way.
fn defaults(store: StoreConfig) -> TopicConfig {
    let config = TopicConfig::default().routing(Routing::Manual);
    config.cleanup_policy(store.log_cleanup_policy).retention(store.log_retention)
}

fn is_property(name: &str) -> bool {
    definitions::find(name).is_some_and(|definition| definition.default.is_some())
}

/// What the engine is given for a value of Kafka's that it does not have. No client can tell.
fn stand_in(name: &str, value: &str) -> Option<&'static str> {
    match (name, value, value.parse::<i64>()) {
        // Batches are unpacked when they arrive, and are fetched uncompressed.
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

fn split(list: &str) -> impl Iterator<Item = String> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from)
}

fn invalid(reason: impl ToString) -> Refusal {
    Code::INVALID_CONFIG.because(reason)
}
