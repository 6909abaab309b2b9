//! Reads a topic in order, from a checkpoint or in a group.

use std::time::Duration;

use lastword::{Checkpoint, Consumer, ErrorKind, Polled, QueueState, ReadOptions, Topic, Waiting};

use super::{Error, Guard, Resource, Result, Service, random_id};
use crate::model::{ConsumeParams, Operation, Place, Problem};

/// The most messages between two checkpoints.
const POLL_MESSAGES: usize = 50_000;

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
    /// With one queue chosen, the positions in the others stay as they were in this checkpoint.
    others: Option<Checkpoint>,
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
        service: &Service,
        topic: &str,
        params: &ConsumeParams,
        poll_bytes: usize,
    ) -> Result<Self> {
        let (guard, checkpoint) =
            (&service.guard, params.checkpoint.as_ref().map(|it| it.0.clone()));
        let topic = guard.topic(Operation::Read, topic)?;
        let start = match (params.from, params.since) {
            (Some(_), Some(_)) => return Err(Error::invalid("give either from or since")),
            (from, since) => from.or(since.map(Place::Time)).unwrap_or_default(),
        };
        check_start(start, params.queue, &topic)?;
        let mut options = topic
            .consumer()
            .start_at(start.seek(guard.now()))
            .tags(&params.tag)
            .max_poll_bytes(poll_bytes);
        if !params.follow {
            options = options.bounded();
        }
        if let Some(checkpoint) = &checkpoint {
            options = options.checkpoint(checkpoint.clone());
        }
        if let Some(queue) = params.queue {
            options = options.queues([queue]);
        }
        if let Some(group) = &params.group {
            guard.check(Operation::Read, Resource::Group(group))?;
            options = options.join(group, &format!("lastword-{:x}", random_id()));
        }
        let mut handle = Self {
            consumer: Some(options.open()?),
            guard: guard.clone(),
            group: params.group.clone(),
            follows: params.follow,
            left: params.max.unwrap_or(usize::MAX),
            is_done: false,
            first_damage: None,
            others: checkpoint.filter(|_| params.queue.is_some()),
            reached: None,
        };
        check_positions(handle.consumer()?).map(|()| handle)
    }

    fn consumer(&mut self) -> Result<&mut Consumer> {
        let closed = || Problem::new(ErrorKind::NotFound, "the consumer has ended").into();
        self.consumer.as_mut().ok_or_else(closed)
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
        let mut checkpoint = self.others.as_ref().unwrap_or(&own).clone();
        own.positions().try_for_each(|position| checkpoint.set(position))?;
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
    pub fn arrivals(&self) -> Vec<Waiting> {
        let Some(consumer) = self.consumer.as_ref().filter(|_| self.follows) else {
            return Vec::new();
        };
        let reading = consumer.status().into_iter().filter(|it| it.state == QueueState::Reading);
        let queues =
            reading.filter_map(|it| Some((consumer.topic().queue(it.queue).ok()?, it.offset)));
        queues
            .filter(|(queue, _)| !queue.is_sealed())
            .map(|(queue, offset)| queue.arrival(offset))
            .collect()
    }

    /// Commits all that was polled to its group.
    pub fn commit(&mut self) -> Result {
        let topic = self.consumer()?.topic().clone();
        let check = |resource| self.guard.check(Operation::Read, resource);
        check(Resource::Topic(topic.name()))?;
        self.group.as_deref().map(Resource::Group).map_or(Ok(()), check)?;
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

pub(super) fn check_start(start: Place, queue: Option<u32>, topic: &Topic) -> Result {
    if matches!(start, Place::Offset(_)) && queue.is_none() && topic.queues()?.len() > 1 {
        return Err(Error::invalid(
            "an offset belongs to one queue: pass --queue, or over HTTP queue",
        ));
    }
    Ok(())
}

/// A lost position invalidates all that was read, so it is reported before any message.
fn check_positions(consumer: &Consumer) -> Result {
    for mut position in consumer.checkpoint().positions() {
        let queue = consumer.topic().queue(position.queue())?;
        match queue.read_from(&mut position, ReadOptions::default().max_messages(1)) {
            Err(error) if error.kind() == ErrorKind::PositionLost => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}
