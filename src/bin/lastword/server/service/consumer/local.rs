//! A consumer of this store.

use std::time::Duration;

use lastword::{Checkpoint, Consumer, ErrorKind, Polled, Waiting};

use super::super::{Guard, Result, Table, Topics, random_id};
use super::{OtherQueues, check_may_read, ended, query_of};
use crate::model::ConsumeParams;
use crate::server::cluster::reads::queries::{self, POLL_MESSAGES};

/// It leaves its group when it is dropped, and commits nothing then.
pub struct ConsumerHandle {
    /// `None` once it is closed.
    consumer: Option<Consumer>,
    guard: Guard,
    group: Option<String>,
    follows: bool,
    left: usize,
    is_done: bool,
    first_damage: Option<lastword::Error>,
    others: OtherQueues,
    /// The checkpoint of the last batch.
    reached: Option<Checkpoint>,
}

pub enum Step {
    /// Messages, and the checkpoint to keep once they are handled. The first batch has no messages,
    /// so that a checkpoint that cannot be kept is found out in time.
    Batch(Polled, Checkpoint),
    /// There is nothing now. Poll again later.
    Wait,
    End,
}

impl ConsumerHandle {
    pub fn open(
        topics: &Topics,
        topic: &str,
        params: &ConsumeParams,
        poll_bytes: usize,
    ) -> Result<Self> {
        let Table { topic, guard } = topics.table(topic)?;
        let query = query_of(&guard, &topic, params, poll_bytes)?;
        let (others, mut options) = (OtherQueues::of(&query), query.options(&topic));
        if let Some(group) = &params.group {
            options = options.join(group, &format!("lastword-{:x}", random_id()));
        }
        let mut handle = Self {
            consumer: Some(options.open()?),
            guard,
            group: params.group.clone(),
            follows: params.follow,
            left: params.max.unwrap_or(usize::MAX),
            is_done: false,
            first_damage: None,
            others,
            reached: None,
        };
        queries::check_positions(handle.consumer()?, &[ErrorKind::PositionLost])?;
        Ok(handle)
    }

    fn consumer(&mut self) -> Result<&mut Consumer> {
        self.consumer.as_mut().ok_or_else(ended)
    }

    /// Whether it will bring no more messages.
    pub fn is_exhausted(&self) -> bool {
        self.left == 0 || self.is_done || self.consumer.is_none()
    }

    /// It does not wait for messages.
    pub fn poll(&mut self) -> Result<Step> {
        if self.reached.is_none() {
            return self.batch(Polled::default());
        }
        while !self.is_exhausted() {
            let max = self.left.min(POLL_MESSAGES);
            match self.consumer()?.poll(max, Duration::ZERO) {
                Ok(polled) => {
                    self.left -= polled.len();
                    self.is_done = polled.is_caught_up() && !self.follows;
                    match self.batch(polled)? {
                        Step::Wait if self.is_done => {}
                        step => return Ok(step),
                    }
                }
                Err(error) => match (error.kind(), &self.first_damage) {
                    (ErrorKind::Stale, _) => self.refresh()?,
                    // Damage in one queue ends the read only when a poll reports damage again: by
                    // then the others have nothing left, or are damaged too.
                    (ErrorKind::Damaged, None) => self.first_damage = Some(error),
                    _ => return Err(error.into()),
                },
            }
        }
        self.first_damage.take().map_or(Ok(Step::End), |error| Err(error.into()))
    }

    /// A poll with no messages is still a batch if it has moved the checkpoint.
    fn batch(&mut self, polled: Polled) -> Result<Step> {
        let own = self.consumer()?.checkpoint();
        let checkpoint = self.others.with(own)?;
        if polled.is_empty() && self.reached.as_ref() == Some(&checkpoint) {
            return Ok(Step::Wait);
        }
        Ok(Step::Batch(polled, self.reached.insert(checkpoint).clone()))
    }

    /// In a read-only store, catches up with the process that writes it.
    pub fn refresh(&mut self) -> Result {
        Ok(self.consumer()?.topic().refresh()?)
    }

    /// Each resolves when a poll would bring more from one queue. None tells of a new assignment.
    pub(super) fn arrivals(&self) -> Vec<Waiting> {
        self.consumer.as_ref().filter(|_| self.follows).map(queries::arrivals).unwrap_or_default()
    }

    /// Commits all that was polled to its group.
    pub fn commit(&mut self) -> Result {
        let topic = self.consumer()?.topic().clone();
        check_may_read(&self.guard, &topic, self.group.as_deref())?;
        Ok(self.consumer()?.commit()?)
    }

    pub fn close(&mut self) -> Result {
        Ok(self.consumer.take().map_or(Ok(()), Consumer::close)?)
    }
}

impl Drop for ConsumerHandle {
    fn drop(&mut self) {
        // If this fails, the member keeps its queues until `group.grace.ms` has passed.
        _ = self.close();
    }
}
