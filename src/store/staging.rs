//! The names of the directories in which backups are staged, inside the store's own.

use crate::error::Result;
use crate::fs::{Dir, TEMPORARY};

const PREFIX: &str = "backup-";

pub(crate) fn directory_name(id: u64) -> String {
    format!("{PREFIX}{id:016x}{TEMPORARY}")
}

/// The match is exact, since the store may share its directory with someone else's files.
fn is_directory_name(name: &str) -> bool {
    let digits = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(TEMPORARY));
    let id = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    id.is_some_and(|id| directory_name(id) == name)
}

/// Removes every staged backup, since it may hold values that are due for erasure. The caller has
/// the store's lock. A failure does not keep the store from opening or closing.
pub(super) fn remove_all(store: &Dir) {
    let remove_each = |names: Vec<String>| {
        let staged = names.iter().filter(|name| is_directory_name(name));
        staged.map(|name| remove(store, name)).fold(Ok(()), Result::and)
    };
    if let Err(error) = store.list().and_then(remove_each) {
        tracing::warn!(%error, "a staged backup may stay until the store is next opened");
    }
}

/// Removes one durably, so that a power cut does not bring its values back.
pub(crate) fn remove(store: &Dir, name: &str) -> Result<()> {
    store.remove_tree(name).and_then(|()| store.sync())
}
