//! What a client asks to have done to the settings of a topic or of the store.

use std::collections::BTreeSet;
use std::fmt;

use crate::server::service::Error;

/// A change to one setting. `Append` and `Subtract` take items of a list, separated by commas.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Set(&'a str),
    Unset,
    Append(&'a str),
    Subtract(&'a str),
}

/// What becomes of the settings that an update does not name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Omitted {
    Kept,
    /// They get their defaults, unless that could lose data, which fails the update.
    Reset,
}

pub struct Update<'a> {
    pub changes: Vec<(&'a str, Change<'a>)>,
    pub omitted: Omitted,
}

impl<'a> Update<'a> {
    /// Its changes, after the resets that it implies for the settings that are `set`.
    pub(super) fn with_resets(
        &self,
        set: impl Iterator<Item = &'a str>,
    ) -> Vec<(&'a str, Change<'a>)> {
        let is_reset = |name: &&str| {
            self.omitted == Omitted::Reset && self.changes.iter().all(|(other, _)| other != name)
        };
        let resets = set.filter(is_reset).map(|name| (name, Change::Unset));
        resets.chain(self.changes.iter().copied()).collect()
    }
}

impl fmt::Display for Update<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resets = (self.omitted == Omitted::Reset).then(|| "unset all others".into());
        let changes = self.changes.iter().map(|(name, change)| match change {
            Change::Set(value) => format!("set {name}={value}"),
            Change::Unset => format!("unset {name}"),
            Change::Append(items) => format!("append {name}={items}"),
            Change::Subtract(items) => format!("subtract {name}={items}"),
        });
        write!(f, "{:?}", Vec::from_iter(changes.chain(resets)))
    }
}

impl Change<'_> {
    /// The value of a setting after this change, or `None` for its default. `list` gives its present
    /// value, if it is a list.
    pub(super) fn value(
        self,
        name: &str,
        list: impl FnOnce() -> Option<String>,
    ) -> Result<Option<String>, Error> {
        let list =
            || list().map(|it| split(&it)).ok_or_else(|| invalid(format!("{name} is not a list")));
        let items = match self {
            Self::Set(value) => return Ok(Some(value.into())),
            Self::Unset => return Ok(None),
            Self::Append(items) => &list()? | &split(items),
            Self::Subtract(items) => &list()? - &split(items),
        };
        Ok(Some(Vec::from_iter(items).join(",")))
    }
}

fn split(list: &str) -> BTreeSet<String> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}

pub(super) fn invalid(reason: impl ToString) -> Error {
    Error::InvalidSetting(reason.to_string())
}
