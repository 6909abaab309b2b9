//! One-shot transactions.

use super::super::etag::{condition_for, etag_of};
use super::super::settings::TimestampPolicy;
use super::key::queue_of;
use super::{Error, Result, Writer, explain, reopen_after, stamped};
use crate::import::request::{self, Operations};
use crate::model::{Operation, Written};

impl Writer {
    /// Returns where each write went, once all of them are on disk and visible.
    pub fn commit(&self, Operations { writes, checks }: &Operations<'_>) -> Result<Vec<Written>> {
        if self.0.cluster().is_some() {
            return Err(Error::invalid("a cluster does not take one-shot transactions"));
        }
        let (mut transaction, mut topics, now) = (self.0.transaction(), Vec::new(), self.0.now());
        for (index, request::Operation { topic, queue, if_match, write }) in
            writes.iter().chain(checks).enumerate()
        {
            let Some(key) = &write.key else {
                return Err(Error::invalid("each write and check of a transaction needs a key"));
            };
            let is_write = index < writes.len();
            if if_match.is_some() || write.condition.is_some() {
                self.check_condition(topic)?;
            }
            let operation = if is_write { Operation::Write } else { Operation::Read };
            let topic = self.0.topic(operation, topic)?;
            let queue = queue_of(&topic, *queue, key)?;
            let condition =
                if_match.map(|etag| condition_for(&self.0, etag, &queue)).or(write.condition);
            if is_write {
                let (message, headers) =
                    (stamped(write, TimestampPolicy::of(&topic), now)?, write.borrowed_headers());
                transaction.append(
                    &queue,
                    condition.map_or(message, |it| message.when(it)).headers(&headers),
                );
            } else if let Some(condition) = condition {
                transaction.check(&queue, key, condition);
            }
            topics.push(topic);
        }
        let appended = transaction.commit().map_err(|error| match error.conflict() {
            Some(conflict) => explain(&self.0, &topics[conflict.index], error),
            None => {
                topics.dedup_by_key(|topic| topic.id());
                topics.iter().for_each(|topic| reopen_after(&error, topic));
                error.into()
            }
        })?;
        let written = topics
            .iter()
            .zip(appended)
            .map(|(topic, at)| etag_of(&self.0, topic, at.queue, at.offset).into());
        Ok(written.collect())
    }
}
