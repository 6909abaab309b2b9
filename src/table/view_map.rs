//! A view's map: the latest message of each key. The key is not stored apart from its message.

use hashbrown::HashTable;

use super::table_of;
use crate::api::Topic;
use crate::config::Routing;
use crate::fs::KeyHasher;
use crate::message::{Message, MessageRef};

pub(super) struct ViewMap {
    hasher: KeyHasher,
    routing: Routing,
    messages: HashTable<Message>,
}

impl ViewMap {
    pub(super) fn new(topic: &Topic) -> Self {
        let (hasher, routing) = (topic.inner.dir.env.hasher, topic.config().routing);
        Self { hasher, routing, messages: HashTable::new() }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Message> {
        self.messages.iter()
    }

    /// The entries of a key. There can be more than one only under manual routing.
    pub(super) fn of_key(&self, key: &[u8]) -> impl Iterator<Item = &Message> {
        self.messages.iter_hash(self.hasher.hash(key)).filter(move |it| it.key() == Some(key))
    }

    /// The entry that `message` would replace.
    pub(super) fn replaced_by(&self, message: MessageRef<'_>) -> Option<&Message> {
        self.messages.find(hash(self.hasher, message), has_same_key(self.routing, message))
    }

    pub(super) fn insert(&mut self, message: Message) {
        let (hasher, new) = (self.hasher, message.as_ref());
        let rehash = |other: &Message| hash(hasher, other.as_ref());
        let entry = self.messages.entry(hash(hasher, new), has_same_key(self.routing, new), rehash);
        entry.insert(message);
    }

    /// Removes the entry that `message` would replace, and says whether there was one.
    pub(super) fn remove(&mut self, message: MessageRef<'_>) -> bool {
        let is_same = has_same_key(self.routing, message);
        let entry = self.messages.find_entry(hash(self.hasher, message), is_same);
        entry.map(|it| it.remove()).is_ok()
    }
}

fn hash(hasher: KeyHasher, message: MessageRef<'_>) -> u64 {
    hasher.hash(message.key().unwrap_or_default())
}

fn has_same_key(routing: Routing, message: MessageRef<'_>) -> impl Fn(&Message) -> bool {
    move |other| {
        other.key() == message.key()
            && table_of(routing, other.queue()) == table_of(routing, message.queue())
    }
}
