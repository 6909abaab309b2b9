//! The store's settings under the server. To Kafka's clients the store is the broker.

use lastword::{GroupNames, StoreConfig};

use super::update::{Change, Update, invalid};
use super::{Level, SettingInfo, SettingValue, TopicSettings, ValueType};
use super::{definitions, resets, to_kafka_value, value_in};
use crate::model::SettingChanges;
use crate::server::service::Result;

/// The server's defaults for the store's settings, which let stock clients create their own groups.
pub fn store_defaults() -> StoreConfig {
    StoreConfig::default().group_auto_create(true).group_names(GroupNames::Any)
}

/// The store's own settings, then the defaults of topics by Kafka's broker-wide names.
pub fn describe(store: StoreConfig) -> Vec<SettingInfo> {
    let names = store.settings().into_iter().map(|(name, _)| name);
    let mut all: Vec<_> = names.map(|name| setting(levels(store, name))).collect();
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
    let value = SettingValue { name, value: value.to_string(), source: Level::Default };
    SettingInfo { read_only: true, ..setting(vec![value]) }
}

/// What Kafka lets each group set for itself. Here all groups have the store's values.
pub fn describe_for_group(store: StoreConfig) -> Vec<SettingInfo> {
    let describe = |(broker_name, _): (&'static str, _)| {
        let name = broker_name.strip_prefix("group.").filter(|it| it.starts_with("consumer."))?;
        let info = setting(levels(store, broker_name));
        Some(SettingInfo { entry: SettingValue { name, ..info.entry }, read_only: true, ..info })
    };
    store.settings().into_iter().filter_map(describe).collect()
}

/// Checks an update of the `stored` settings, and returns the changes that make it.
pub fn plan(stored: StoreConfig, update: &Update) -> Result<SettingChanges> {
    let set = stored.settings().into_iter().map(|(name, _)| name).filter(|it| stored.is_set(it));
    let (reset, changes) = changed(stored, &update.with_resets(set))?;
    resets::check_store(&reset, &changed(stored, &update.changes)?.0)?;
    reset.validate().map(|()| changes).map_err(invalid)
}

fn changed(
    mut config: StoreConfig,
    changes: &[(&str, Change)],
) -> Result<(StoreConfig, SettingChanges)> {
    let (mut set, mut unset) = (Vec::new(), Vec::new());
    for &(name, change) in changes {
        let list = || value_in(config.settings(), name).filter(|_| definitions::is_list(name));
        match change.value(name, list)? {
            Some(value) => config.set(name, &value).map(|()| set.push((name.into(), value))),
            None => config.unset(name).map(|()| unset.push(name.into())),
        }
        .map_err(invalid)?;
    }
    Ok((config, SettingChanges::new(&set, &unset)))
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

fn setting(synonyms: Vec<SettingValue>) -> SettingInfo {
    let entry = synonyms[0].clone();
    SettingInfo { kind: ValueType::infer(&entry.value), entry, read_only: false, synonyms }
}
