//! Items that a request names more than once.

use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;

use crate::server::kafka::protocol::{ApiResult, ByTopic, Code, code_and_message};

/// Keeps the first item with each key. Duplicates could make a small request's response huge.
pub fn distinct<T, K: Eq + Hash>(mut items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut seen = HashSet::new();
    items.retain(|item| seen.insert(key(item)));
    items
}

/// Each duplicate would cost the client four bytes, and the server a whole entry of the response.
pub fn distinct_partitions(mut topics: Vec<ByTopic<i32>>) -> Vec<ByTopic<i32>> {
    let mut seen = BTreeMap::<String, HashSet<i32>>::new();
    for topic in &mut topics {
        let seen = seen.entry(topic.name.clone()).or_default();
        topic.partitions.retain(|&partition| seen.insert(partition));
    }
    topics
}

/// Kafka rejects both of two changes to one item, because their order is undefined.
pub struct Duplicates<K> {
    what: &'static str,
    keys: HashSet<K>,
}

impl<K: Eq + Hash> Duplicates<K> {
    /// `what` names the type of item in the error, such as "a topic".
    pub fn new(what: &'static str, keys: impl Iterator<Item = K>) -> Self {
        let mut seen = HashSet::new();
        Self { what, keys: keys.filter_map(|key| seen.replace(key)).collect() }
    }

    pub fn check(&self, key: &K) -> ApiResult {
        let twice = || Code::INVALID_REQUEST.error(format_args!("it names {} twice", self.what));
        if self.keys.contains(key) { Err(twice()) } else { Ok(()) }
    }

    /// Makes a change unless its key is a duplicate. Returns `error_code` and `error_message`.
    pub fn apply(&self, key: &K, change: impl FnOnce() -> ApiResult) -> (Code, Option<String>) {
        code_and_message(self.check(key).and_then(|()| change()))
    }
}
