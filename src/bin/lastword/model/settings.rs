//! The settings of the store and of topics.

use std::fmt;
use std::str::FromStr;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Scalar;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Settings {
    /// Every setting with its value.
    pub settings: IndexMap<String, String>,
    /// The names of those that were set explicitly.
    pub set: Vec<String>,
}

impl Settings {
    pub fn new(all: Vec<(&str, String)>, is_set: impl Fn(&str) -> bool) -> Self {
        let settings: IndexMap<_, _> =
            all.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        Self { set: settings.keys().filter(|name| is_set(name)).cloned().collect(), settings }
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.set.iter().any(|set| set == name)
    }

    pub fn get<T: FromStr>(&self, name: &str) -> Option<T> {
        self.settings.get(name)?.parse().ok()
    }
}

/// The store's settings, as they are stored.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct StoreSettings {
    #[serde(flatten)]
    pub stored: Settings,
    /// Those that nobody set, and that have another default under `serve`.
    pub under_serve: IndexMap<String, String>,
}

/// Changes to settings, which are made all or none.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SettingChanges {
    /// New values. Sizes and times take units.
    #[schema(value_type = IndexMap<String, String>)]
    pub set: IndexMap<String, Scalar>,
    /// The settings that get their defaults again.
    pub unset: Vec<String>,
}

impl fmt::Display for SettingChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unset = self.unset.iter().map(|name| format!("unset {name}"));
        let set = self.set.iter().map(|(name, value)| format!("set {name}={}", value.0));
        write!(f, "{:?}", Vec::from_iter(unset.chain(set)))
    }
}

impl SettingChanges {
    pub fn new(set: &[(String, String)], unset: &[String]) -> Self {
        let set = set.iter().map(|(name, value)| (name.clone(), Scalar(value.clone()))).collect();
        Self { set, unset: unset.to_vec() }
    }
}
