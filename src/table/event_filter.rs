//! Which messages a watch covers, and the events that they become.

use super::delivered_keys::DeliveredKeys;
use super::{RemovalReason, TableEvent};
use crate::format::wire::Put;
use crate::message::MessageRef;

#[derive(Clone, Debug)]
pub(super) enum KeySelector {
    One(Vec<u8>),
    Prefix(Vec<u8>),
}

pub(super) struct EventFilter {
    pub keys: KeySelector,
    pub tag: Option<String>,
    pub delivered: DeliveredKeys,
}

impl EventFilter {
    /// Tells it from other filters. Tokens hold it, so it must never change.
    pub(super) fn hash(&self) -> u64 {
        let (KeySelector::One(key) | KeySelector::Prefix(key)) = &self.keys;
        let mut bytes = vec![u8::from(matches!(self.keys, KeySelector::One(_)))];
        bytes.put_bytes(key);
        bytes.put(&self.tag);
        xxhash_rust::xxh3::xxh3_64(&bytes)
    }

    pub(super) fn event_for(&mut self, message: MessageRef<'_>) -> Option<TableEvent> {
        let key = message.key().filter(|key| match &self.keys {
            KeySelector::One(one) => key == one,
            KeySelector::Prefix(prefix) => key.starts_with(prefix),
        })?;
        if message.value().is_some() && (self.tag.is_none() || self.tag.as_deref() == message.tag())
        {
            self.delivered.insert(key, (message.queue(), message.offset()));
            return Some(TableEvent::Put(message.to_message()));
        }
        let every_tombstone = self.tag.is_none() && matches!(self.keys, KeySelector::Prefix(_));
        let reason = match message.value() {
            Some(_) => RemovalReason::TagChanged,
            None => RemovalReason::of_tombstone(message),
        };
        (self.delivered.remove(key, message.queue()) || every_tombstone)
            .then(|| TableEvent::removal(message, reason))
    }
}
