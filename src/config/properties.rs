//! What a host keeps beside a topic's settings.

use std::collections::BTreeMap;

use crate::error::{Result, check_limit};

/// Properties are rewritten with each change to their topic's file, so they must stay small.
const MAX_BYTES: u64 = 64 << 10;

/// Names and values that a host keeps with a topic, such as settings of its own: up to 64 KiB in
/// all. The engine stores them with the topic's settings, and gives them no meaning.
pub type Properties = BTreeMap<String, String>;

pub(crate) fn check_properties(properties: &Properties) -> Result<()> {
    let bytes = properties.iter().map(|(name, value)| (name.len() + value.len()) as u64);
    check_limit("the size of a topic's properties", bytes.sum(), MAX_BYTES)
}
