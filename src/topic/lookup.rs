//! Finding the latest message of a key, through a topic's lineage.

use super::{Layout, TopicInner};
use crate::error::{Error, Result};
use crate::index::FoundRecord;
use crate::log;
use crate::message::Message;

/// A key's latest message, after the index of the queue that holds it.
pub(super) type Latest = (usize, Message);

impl Layout {
    /// Whether a message of queue `index` is a value that has not expired.
    #[inline]
    pub(super) fn is_live(&self, index: usize, message: &Message) -> Result<bool> {
        log::is_live(&self.queues[index].log, message)
    }

    /// Calls `find` on queue `index` and then on the ancestors that owned `point`, until one hits.
    #[inline]
    pub(super) fn find_latest(
        &self,
        index: usize,
        point: u64,
        find: impl Fn(usize) -> Result<Option<FoundRecord>>,
    ) -> Result<Option<Latest>> {
        for index in self.owners(index, point) {
            if let Some(found) = find(index)? {
                return Ok(Some((index, found.into_message(self.file.nodes[index].number))));
            }
        }
        Ok(None)
    }

    /// The key's latest message in the topic's table, if it `is_live`. `find` looks the key up in
    /// one queue.
    #[inline]
    pub(super) fn find_value(
        &self,
        key: &[u8],
        is_live: impl Fn(usize, &Message) -> Result<bool>,
        find: impl Fn(usize) -> Result<Option<FoundRecord>>,
    ) -> Result<Option<Message>> {
        let if_live = |(index, message): Latest| Ok(is_live(index, &message)?.then_some(message));
        if self.is_keyed() {
            let point = self.point(key);
            return self.find_latest(self.owner(point), point, find)?.map_or(Ok(None), if_live);
        }
        let mut found = Vec::new();
        for index in 0..self.queues.len() {
            found.extend(self.find_latest(index, 0, &find)?.map_or(Ok(None), if_live)?);
        }
        if found.len() > 1 { Err(self.ambiguous(&found)) } else { Ok(found.pop()) }
    }

    /// The error for a key that is live in several queues.
    pub(crate) fn ambiguous(&self, found: &[Message]) -> Error {
        self.ambiguous_in(found.iter().map(Message::queue).collect())
    }

    pub(super) fn ambiguous_in(&self, mut queues: Vec<u32>) -> Error {
        queues.sort_unstable();
        let queues = queues.iter().map(u32::to_string).collect::<Vec<_>>().join(" and ");
        self.invalid(format_args!("the key is in queues {queues}; get it from one of them"))
    }
}

impl TopicInner {
    /// Whether one of its messages is an unexpired value. Only a deadline needs the layout.
    pub(crate) fn is_live(&self, message: &Message) -> Result<bool> {
        message.record().is_live(|_| {
            let layout = self.last_layout();
            let Some(index) = layout.index_of(message.queue()) else { return Ok(false) };
            Ok(!layout.is_live(index, message)?)
        })
    }

    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<Message>> {
        let hash = self.dir.env.hasher.hash(key);
        self.read_consistently(|layout| {
            let find = |index: usize| layout.queues[index].index.find(hash, key);
            layout.find_value(key, |index, message| layout.is_live(index, message), find)
        })
    }

    pub(crate) fn latest(&self, key: &[u8]) -> Result<Option<Message>> {
        let hash = self.dir.env.hasher.hash(key);
        self.read_consistently(|layout| {
            layout.find_value(key, |_, _| Ok(true), |it| layout.queues[it].index.find(hash, key))
        })
    }
}
