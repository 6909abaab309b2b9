//! Which names a group may have.

use crate::config::GroupNames;
use crate::error::{Error, Result};

/// Kafka's protocol gives a name a signed 16-bit length.
const MAX_NAME_BYTES: usize = i16::MAX as usize;

fn is_strict(name: &str) -> bool {
    (3..=128).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        && name.bytes().any(|byte| byte.is_ascii_alphanumeric())
}

impl GroupNames {
    /// Refuses a name that a new group may not have.
    pub fn check(self, name: &str) -> Result<()> {
        check_name(name, self)
    }
}

/// Refuses a name that a new group may not have.
pub(crate) fn check_name(name: &str, names: GroupNames) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        let text = format!("a group's name is at most {MAX_NAME_BYTES} bytes, not {}", name.len());
        return Err(Error::invalid(text));
    }
    if names == GroupNames::Strict && !is_strict(name) {
        return Err(Error::invalid(format!(
            "{name:?} cannot name a group: a name is 3 to 128 of A-Z a-z 0-9 _ -, with at least one \
             letter or digit, unless group.names is \"any\""
        )));
    }
    Ok(())
}

/// The name to print in a suggested command. Clients choose names, so one that a shell or a
/// terminal could interpret is replaced by a placeholder.
pub(super) fn shell_word(name: &str) -> &str {
    if is_strict(name) { name } else { "GROUP" }
}
