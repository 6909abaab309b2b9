//! A view's map: the latest message of each key, found by the key inside it.

use hashbrown::HashTable;

use super::table_of;
use crate::api::Topic;
use crate::config::Routing;
use crate::env::KeyHasher;
use crate::message::{Message, MessageRef};

pub(super) struct Entries {
    hasher: KeyHasher,
    routing: Routing,
    messages: HashTable<Message>,
}

impl Entries {
    pub(super) fn new(topic: &Topic) -> Self {
        let (hasher, routing) = (topic.inner.dir.env.hasher, topic.config().routing);
        Self { hasher, routing, messages: HashTable::new() }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Message> {
        self.messages.iter()
    }

    /// More than one only under manual routing.
    pub(super) fn of_key(&self, key: &[u8]) -> impl Iterator<Item = &Message> {
        self.messages.iter_hash(self.hasher.hash(key)).filter(move |it| it.key() == Some(key))
    }

    /// The entry that `message` would replace.
    pub(super) fn rival(&self, message: MessageRef<'_>) -> Option<&Message> {
        self.messages.find(hash(self.hasher, message), is_rival(self.routing, message))
    }

    pub(super) fn insert(&mut self, message: Message) {
        let (hasher, new) = (self.hasher, message.as_ref());
        let rehash = |other: &Message| hash(hasher, other.as_ref());
        let entry = self.messages.entry(hash(hasher, new), is_rival(self.routing, new), rehash);
        entry.insert(message);
    }

    /// Removes the entry that `message` would replace, and says whether there was one.
    pub(super) fn remove(&mut self, message: MessageRef<'_>) -> bool {
        let (hash, is_rival) = (hash(self.hasher, message), is_rival(self.routing, message));
        self.messages.find_entry(hash, is_rival).map(|entry| entry.remove().0).is_ok()
    }
}

fn hash(hasher: KeyHasher, message: MessageRef<'_>) -> u64 {
    hasher.hash(message.key().unwrap_or_default())
}

fn is_rival(routing: Routing, message: MessageRef<'_>) -> impl Fn(&Message) -> bool {
    move |other| {
        other.key() == message.key()
            && table_of(routing, &other.as_ref()) == table_of(routing, &message)
    }
}
