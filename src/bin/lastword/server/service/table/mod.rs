//! Reads one topic by key and by offset, in this store or through a [`reader`] in a cluster too.

mod reader;
mod watch;

use lastword::{AsOf, CleanupPolicy, Message, Queue, Topic};

use super::{Error, Guard, Result, etag::etag_of};
use crate::model::{ETag, HistoryParams, LookupParams, PageParams, RangeParams};
pub use crate::server::cluster::reads::queries::Rows;
use crate::server::cluster::reads::queries::{OffsetQuery, RangeQuery};
pub(super) use reader::consistency;
pub use reader::{Reader, RowPages, Shape};
pub use watch::Watch;

const DEFAULT_PAGE_MESSAGES: usize = 100;

/// It is for one request of a caller who may read the topic.
pub struct Table {
    pub(super) topic: Topic,
    pub(super) guard: Guard,
}

impl Table {
    fn with_etag(&self, message: Message) -> (ETag, Message) {
        (etag_of(&self.guard, &self.topic, message.queue(), message.offset()), message)
    }

    pub fn get(&self, params: &LookupParams) -> Result<Option<Message>> {
        let (key, moment) = (&params.key.0, self.time_of(params).map(AsOf::Time));
        Ok(match (params.queue.map(|number| self.topic.queue(number)).transpose()?, moment) {
            (Some(queue), Some(moment)) => queue.get_as_of(key, moment),
            (Some(queue), None) => queue.get(key),
            (None, Some(moment)) => self.topic.get_as_of(key, moment),
            (None, None) => self.topic.get(key),
        }?)
    }

    fn time_of(&self, params: &LookupParams) -> Option<i64> {
        params.at.map(|at| at.millis(self.guard.now()))
    }

    pub fn history(&self, params: &HistoryParams) -> Result<Rows> {
        let history = match params.queue {
            Some(number) => self.topic.queue(number)?.history(&params.key.0),
            None => self.topic.history(&params.key.0),
        };
        Ok(Box::new(history?.take(params.limit.map_or(usize::MAX, usize::from))))
    }

    pub fn range(&self, params: &RangeParams) -> Result<Rows> {
        let (range, snapshot) = (range_query(params)?, self.topic.snapshot()?);
        Ok(match params.unsorted {
            true => Box::new(snapshot.scan().prefix(range.prefix)),
            false => range.read(snapshot.sorted()),
        })
    }

    fn page(&self, params: &PageParams) -> Result<Rows> {
        let (number, query) = self.offset_query(params)?;
        Ok(query.read(self.topic.queue(number)?)?)
    }

    fn offset_query(&self, params: &PageParams) -> Result<(u32, OffsetQuery)> {
        let PageParams { queue, offset, before, limit, .. } = *params;
        let number = match (queue, &self.topic.queues()?[..]) {
            (Some(number), _) => number,
            (None, [only]) => only.number(),
            (None, _) => {
                return Err(Error::invalid("an offset belongs to one queue: pass ?queue="));
            }
        };
        if offset.is_some() && before.is_some() {
            return Err(Error::invalid("give either offset or before"));
        }
        let limit = limit.map_or(DEFAULT_PAGE_MESSAGES, usize::from);
        Ok((number, OffsetQuery { offset, before, limit }))
    }

    /// Whether retention can remove keys, which it does without a tombstone.
    fn has_retention(&self) -> bool {
        let config = self.topic.config();
        let has_limit = config.retention.is_some() || config.retention_bytes.is_some();
        has_limit && config.cleanup_policy != CleanupPolicy::Compact
    }

    pub fn has_unsynced_messages(&self) -> Result<bool> {
        let is_unsynced = |queue: &Queue| queue.offsets().is_ok_and(|at| at.synced < at.end);
        Ok(self.topic.queues()?.iter().any(is_unsynced))
    }
}

fn range_query(params: &RangeParams) -> Result<RangeQuery> {
    let RangeParams { prefix, after, before, limit, reverse, unsorted, .. } = params;
    if *unsorted && (after.is_some() || before.is_some() || limit.is_some() || *reverse) {
        return Err(Error::invalid("after, before, limit and reverse need sorted rows"));
    }
    let [prefix, after, before] = [prefix, after, before].map(|key| Some(key.as_ref()?.0.clone()));
    let prefix = prefix.unwrap_or_default();
    Ok(RangeQuery { prefix, after, before, limit: *limit, is_reverse: *reverse })
}
