//! The store's settings under the server. To Kafka's clients the store is the broker.

use lastword::{GroupNames, StoreConfig};

use super::{Level, SettingInfo, SettingValue, TopicSettings, ValueType};
use super::{definitions, to_kafka_value, value_in};

/// The server's defaults for the store's settings, which let stock clients create their own groups.
pub fn store_defaults() -> StoreConfig {
    StoreConfig::default().group_auto_create(true).group_names(GroupNames::Any)
}

/// The store's own settings, then the defaults of topics by Kafka's broker-wide names.
pub fn describe(store: StoreConfig) -> Vec<SettingInfo> {
    let names = store.settings().into_iter().map(|(name, _)| name);
    let mut all: Vec<_> = names.map(|name| read_only_setting(levels(store, name))).collect();
    let topic = TopicSettings::new(store);
    for definition in definitions::ALL {
        let Some(name) = definition.broker_name else { continue };
        match all.iter_mut().find(|setting| setting.entry.name == name) {
            Some(setting) => setting.kind = definition.kind,
            None => all.push(SettingInfo {
                kind: definition.kind,
                ..fixed(name, topic.value(definition.name).unwrap_or_default())
            }),
        }
    }
    all
}

/// Describes a broker setting whose value cannot be changed.
pub fn fixed(name: &'static str, value: impl ToString) -> SettingInfo {
    read_only_setting(vec![SettingValue { name, value: value.to_string(), source: Level::Default }])
}

/// The value that the store's setting was set to, if any, and then its default.
pub(super) fn levels(store: StoreConfig, name: &'static str) -> Vec<SettingValue> {
    let entry = |config: StoreConfig, source| {
        let value = to_kafka_value(name, value_in(config.settings(), name)?);
        Some(SettingValue { name, value, source })
    };
    let set = entry(store, Level::Store).filter(|_| store.is_set(name));
    set.into_iter().chain(entry(store_defaults(), Level::Default)).collect()
}

fn read_only_setting(synonyms: Vec<SettingValue>) -> SettingInfo {
    let entry = synonyms[0].clone();
    SettingInfo { kind: ValueType::infer(&entry.value), entry, read_only: true, synonyms }
}
