//! Reads one topic by key and by offset.

use lastword::{AsOf, CleanupPolicy, Message, Queue, ReadOptions, Topic, WatchOptions};

use super::{Error, Guard, Result, etag::etag_of};
use crate::model::{ETag, HistoryParams, LookupParams, PageParams, RangeParams};

const DEFAULT_PAGE_MESSAGES: usize = 100;
/// How much of a page is read at once.
const PAGE_READ_BYTES: usize = 64 << 10;

/// After an error it yields nothing more.
pub type Rows = Box<dyn Iterator<Item = lastword::Result<Message>> + Send>;

/// It is for one request of a caller who may read the topic.
pub struct Table {
    pub(super) topic: Topic,
    pub(super) guard: Guard,
}

impl Table {
    pub fn etag(&self, message: &Message) -> ETag {
        etag_of(&self.guard, &self.topic, message.queue(), message.offset())
    }

    pub fn get(&self, LookupParams { key, queue, at }: &LookupParams) -> Result<Option<Message>> {
        let moment = at.map(|at| AsOf::Time(at.millis(self.guard.now())));
        Ok(match (queue.map(|number| self.topic.queue(number)).transpose()?, moment) {
            (Some(queue), Some(moment)) => queue.get_as_of(&key.0, moment),
            (Some(queue), None) => queue.get(&key.0),
            (None, Some(moment)) => self.topic.get_as_of(&key.0, moment),
            (None, None) => self.topic.get(&key.0),
        }?)
    }

    pub fn history(&self, HistoryParams { key, queue, limit }: &HistoryParams) -> Result<Rows> {
        let history = match *queue {
            Some(number) => self.topic.queue(number)?.history(&key.0),
            None => self.topic.history(&key.0),
        };
        Ok(Box::new(history?.take(limit.map_or(usize::MAX, usize::from))))
    }

    pub fn range(&self, range: &RangeParams) -> Result<Rows> {
        let prefix = range.prefix.as_ref().map_or(&[][..], |prefix| &prefix.0);
        if range.unsorted {
            let RangeParams { after: None, before: None, limit: None, reverse: false, .. } = range
            else {
                return Err(Error::invalid("after, before, limit and reverse need sorted rows"));
            };
            return Ok(Box::new(self.topic.snapshot()?.scan().prefix(prefix)));
        }
        let rows =
            self.topic.snapshot()?.sorted().prefix(prefix).limit(range.limit.unwrap_or(usize::MAX));
        let rows = range.after.iter().fold(rows, |rows, key| rows.after(&key.0));
        let rows = range.before.iter().fold(rows, |rows, key| rows.before(&key.0));
        Ok(Box::new(if range.reverse { rows.reverse() } else { rows }))
    }

    /// Consecutive messages of one queue, however wide the gaps between them.
    pub fn page(&self, page: &PageParams) -> Result<Rows> {
        let queue = match (page.queue, &self.topic.queues()?[..]) {
            (Some(number), _) => self.topic.queue(number)?,
            (None, [only]) => only.clone(),
            (None, _) => {
                return Err(Error::invalid("an offset belongs to one queue: pass ?queue="));
            }
        };
        let (limit, end) =
            (page.limit.map_or(DEFAULT_PAGE_MESSAGES, usize::from), queue.offsets()?.last_stable);
        let end = page.before.map_or(end, |before| before.min(end));
        let start = match (page.offset, page.before) {
            (Some(_), Some(_)) => return Err(Error::invalid("give either offset or before")),
            (None, Some(_)) => start_of_last(&queue, limit as u64, end)?,
            (offset, None) => offset.unwrap_or(0),
        };
        let options = ReadOptions::default().max_messages(limit).max_bytes(PAGE_READ_BYTES);
        let reads = std::iter::successors(Some(queue.read(start, options)), move |last| {
            let next = last.as_ref().ok().filter(|it| !it.is_caught_up())?.next_offset();
            (next < end).then(|| queue.read(next, options))
        });
        let rows = reads.flat_map(move |read| match read {
            Ok(read) => Vec::from_iter(
                read.iter().filter(|it| it.offset() < end).map(|it| Ok(it.to_message())),
            ),
            Err(error) => vec![Err(error)],
        });
        Ok(Box::new(rows.take(limit)))
    }

    pub fn watch(&self) -> WatchOptions {
        self.topic.watch()
    }

    pub fn queue_count(&self) -> Result<usize> {
        Ok(self.topic.queues()?.len())
    }

    /// Whether retention can remove keys, which it does without a tombstone.
    pub fn has_retention(&self) -> bool {
        let config = self.topic.config();
        let has_limit = config.retention.is_some() || config.retention_bytes.is_some();
        has_limit && config.cleanup_policy != CleanupPolicy::Compact
    }

    pub fn has_unsynced_messages(&self) -> Result<bool> {
        let is_unsynced = |queue: &Queue| queue.offsets().is_ok_and(|at| at.synced < at.end);
        Ok(self.topic.queues()?.iter().any(is_unsynced))
    }
}

/// The highest offset that has `count` messages between it and `end`, or else 0.
fn start_of_last(queue: &Queue, count: u64, end: u64) -> lastword::Result<u64> {
    let (mut low, mut high) = (0, end.saturating_sub(count));
    while low < high {
        let middle = high - (high - low) / 2;
        if queue.count(middle..end)? >= count { low = middle } else { high = middle - 1 }
    }
    Ok(low)
}
