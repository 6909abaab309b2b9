//! The latest message of a key, through a topic's lineage.

use super::TopicInner;
use super::layout::Layout;
use crate::error::{Error, Result};
use crate::index::FoundRecord;
use crate::log;
use crate::message::Message;

impl Layout {
    /// Whether `message` gives its key a value, which `is_live` says for a queue at some place.
    #[inline]
    fn has_live(&self, message: &Message, is_live: impl Fn(usize, &Message) -> bool) -> bool {
        match message.expires().and_then(|_| self.index_of(message.queue())) {
            Some(index) => is_live(index, message),
            None => message.value().is_some(),
        }
    }

    /// Whether a message of the topic gives its key a value now.
    pub(super) fn is_live(&self, message: &Message) -> bool {
        self.has_live(message, |index, message| log::is_live(&self.queues[index].log, message))
    }

    /// The latest message of `key` that `find` gives from queue `index` or its ancestors.
    #[inline]
    pub(super) fn latest(
        &self,
        index: usize,
        point: u64,
        mut find: impl FnMut(usize) -> Result<Option<FoundRecord>>,
    ) -> Result<Option<Message>> {
        for index in self.owners(index, point) {
            if let Some(found) = find(index)? {
                return Ok(Some(found.into_message(self.file.nodes[index].number)));
            }
        }
        Ok(None)
    }
}

impl TopicInner {
    /// The key's value in the topic's table, by what `find` gives from each queue.
    #[inline]
    pub(super) fn value(
        &self,
        layout: &Layout,
        key: &[u8],
        is_live: impl Fn(usize, &Message) -> bool,
        mut find: impl FnMut(usize) -> Result<Option<FoundRecord>>,
    ) -> Result<Option<Message>> {
        let live = |message: &Message| layout.has_live(message, &is_live);
        if layout.is_keyed() {
            let point = layout.point(key);
            return Ok(layout.latest(layout.owner(point), point, find)?.filter(live));
        }
        let mut found = Vec::new();
        for index in 0..layout.queues.len() {
            found.extend(layout.latest(index, 0, &mut find)?.filter(live));
        }
        if found.len() > 1 { Err(self.ambiguous(&found)) } else { Ok(found.pop()) }
    }

    /// Whether a message of the topic gives its key a value now.
    pub(crate) fn is_live(&self, message: &Message) -> bool {
        message.record().is_live(|_| !self.last_layout().is_live(message))
    }

    pub(crate) fn ambiguous(&self, found: &[Message]) -> Error {
        let mut queues: Vec<_> = found.iter().map(Message::queue).collect();
        queues.sort_unstable();
        let queues: Vec<_> = queues.iter().map(u32::to_string).collect();
        self.last_layout().invalid(format_args!(
            "the key is live in queues {}; get it from one of them",
            queues.join(" and ")
        ))
    }

    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<Message>> {
        let hash = self.dir.env.hasher.hash(key);
        self.consistently(|layout| {
            let queue = |index: usize| &layout.queues[index];
            self.value(
                layout,
                key,
                |index, it| log::is_live(&queue(index).log, it),
                |index| queue(index).index.find(hash, key),
            )
        })
    }
}
