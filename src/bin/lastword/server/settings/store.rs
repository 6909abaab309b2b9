//! The store's settings under the server. To Kafka's clients the store is the broker.

use lastword::{GroupNames, StoreConfig};

use super::{
    Described, Entry, Kind, Source, TopicSettings, definitions, in_kafkas_words, value_in,
};

/// What the server takes for the settings that nobody set, so that stock clients start.
pub fn defaults() -> StoreConfig {
    StoreConfig::default().group_auto_create(true).group_names(GroupNames::Any)
}

/// The store's own settings, then the defaults of topics by Kafka's broker-wide names.
pub fn describe(store: StoreConfig) -> Vec<Described> {
    let mut all: Vec<_> =
        store.settings().into_iter().map(|(name, _)| described(levels(store, name))).collect();
    let topic = TopicSettings::new(store);
    for definition in definitions::ALL {
        let Some(name) = definition.broker_name else { continue };
        match all.iter_mut().find(|described| described.entry.name == name) {
            Some(described) => described.kind = definition.kind,
            None => all.push(Described {
                kind: definition.kind,
                ..fixed(name, topic.value(definition.name).unwrap_or_default())
            }),
        }
    }
    all
}

/// A setting of the broker that nobody can set.
pub fn fixed(name: &'static str, value: impl ToString) -> Described {
    described(vec![Entry { name, value: value.to_string(), source: Source::Default }])
}

/// The value that the store's setting was set to, if any, and then its default.
pub(super) fn levels(store: StoreConfig, name: &'static str) -> Vec<Entry> {
    let entry = |config: StoreConfig, source| {
        let value = in_kafkas_words(name, value_in(config.settings(), name)?);
        Some(Entry { name, value, source })
    };
    let set = entry(store, Source::Broker).filter(|_| store.is_set(name));
    set.into_iter().chain(entry(defaults(), Source::Default)).collect()
}

fn described(synonyms: Vec<Entry>) -> Described {
    let entry = synonyms[0].clone();
    Described { kind: Kind::of(&entry.value), entry, read_only: true, synonyms }
}
