//! Appending to a topic: routing, and rerouting around a split or merge.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::TopicEdit;
use super::TopicInner;
use super::conditions::{self, Precondition};
use super::producers::find_retry_in_lineage;
use crate::config::{Durability, TopicConfig};
use crate::error::{ErrorKind, Outcome, Result};
use crate::log::{AppendOptions, AppendResult, Log, Pending, PreparedBatch, producers};
use crate::message::NewMessage;

/// Where a message was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Appended {
    /// The number of its queue.
    pub queue: u32,
    /// Its offset there.
    pub offset: u64,
}

/// Whether the caller of an append is going to block until it is acknowledged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Blocks,
    Pipelines,
}

impl Pending {
    /// Waits for the acknowledgement, and says where the first message is.
    #[inline]
    pub(crate) fn acknowledged(&self) -> Result<Appended> {
        self.wait().map(|()| Appended { queue: self.queue(), offset: self.offsets().start })
    }
}

impl TopicInner {
    /// Writes one atomic batch to the queue that its keys belong to. `named` is the queue that the
    /// caller chose, which must own those keys, or have owned them.
    pub(crate) fn submit(
        &self,
        named: Option<&Log>,
        messages: &[NewMessage<'_>],
        options: &AppendOptions<'_>,
        caller: Caller,
    ) -> Result<Pending> {
        let config = self.config();
        let mut batch =
            PreparedBatch::encode(messages, &config, options, self.dir.env.append_time()?)
                .map_err(|error| error.context(&self.dir.owner))?;
        loop {
            let layout = self.layout()?;
            let named = named.map(|log| layout.index_of_log(log)).transpose()?;
            if let (Some(named), Some(producer), true) =
                (named, options.producer, layout.has_lineage())
                && let Some(first) = find_retry_in_lineage(&layout, named, messages, producer)?
            {
                return Ok(first);
            }
            let index = self.router.route(&layout, named, messages, options)?;
            let log = &layout.queues[index].log;
            let mut write = || {
                if messages.iter().all(|message| message.condition.is_none()) {
                    return log.append(&mut batch, &config, options, || Ok(()));
                }
                let write = |precondition: Precondition<'_>| {
                    log.append(&mut batch, &config, options, precondition)
                };
                conditions::append_if_met(&layout, index, messages, caller, write)
            };
            let written = match options.producer {
                Some(producer) => {
                    producers::append_in_order(log, producer, messages.len() as u32, write)
                }
                None => write(),
            }?;
            if let Some(pending) = written.pending(log, &config) {
                return Ok(pending);
            }
            self.wait_for_reshape()?;
        }
    }

    /// Appends to a queue that takes any key, and waits for the acknowledgement. There is nothing
    /// to route, so unless the queue turns out to be sealed, no shared count is touched.
    pub(crate) fn append_unrouted(
        &self,
        log: &Arc<Log>,
        messages: &[NewMessage<'_>],
    ) -> Result<Appended> {
        let (config, options) = (self.config(), AppendOptions::default());
        if messages.iter().all(|message| message.condition.is_none()) {
            let mut batch =
                PreparedBatch::encode(messages, &config, &options, self.dir.env.append_time()?)
                    .map_err(|error| error.context(&self.dir.owner))?;
            let written = log.append(&mut batch, &config, &options, || Ok(()))?;
            if let (AppendResult::Written(offsets, _), false) =
                (&written, config.durability == Durability::Sync)
            {
                return Ok(Appended { queue: log.number, offset: offsets.start });
            }
            if let Some(pending) = written.pending(log, &config) {
                return pending.acknowledged();
            }
        }
        self.submit(Some(log), messages, &options, Caller::Blocks)?.acknowledged()
    }

    /// Waits for the split, merge or drop that has turned a writer away.
    #[cold]
    pub(super) fn wait_for_reshape(&self) -> Result<()> {
        TopicEdit::begin(self).map(drop).map_err(|error| error.with_outcome(Outcome::NotWritten))
    }

    /// Writes a batch for the whole topic, queue by queue, and then waits for all of it.
    pub(crate) fn append_batch(&self, messages: &[NewMessage<'_>]) -> Result<Vec<Appended>> {
        let layout = self.layout()?;
        if messages.is_empty() {
            return Ok(Vec::new());
        }
        if !layout.is_keyed()
            || layout.queues.len() == 1
            || messages.iter().any(|message| message.condition.is_some())
        {
            // A split that overtakes a batch without conditions must not get it refused.
            let whole = self.submit(None, messages, &AppendOptions::default(), Caller::Blocks);
            let overtaken = || {
                self.layout().is_ok_and(|now| now.has_lineage())
                    && messages.iter().all(|message| message.condition.is_none())
            };
            if !whole
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::InvalidInput && overtaken())
            {
                let Appended { queue, offset } = whole?.acknowledged()?;
                return Ok((offset..)
                    .take(messages.len())
                    .map(|offset| Appended { queue, offset })
                    .collect());
            }
        }
        let config = self.config();
        PreparedBatch::validate(messages, &config)
            .map_err(|error| error.context(&self.dir.owner))?;
        let mut parts = Vec::new();
        let scattered = self.scatter(messages, &config, &mut parts);
        scattered.map_err(|error| {
            if parts.is_empty() { error } else { error.with_outcome(Outcome::Unknown) }
        })?;
        parts.iter().skip(1).for_each(|(pending, _)| pending.start_writeback());
        let mut appended = vec![Appended { queue: 0, offset: 0 }; messages.len()];
        for (pending, places) in parts {
            let Appended { queue, offset } = pending.acknowledged()?;
            places
                .into_iter()
                .zip(offset..)
                .for_each(|(place, offset)| appended[place] = Appended { queue, offset });
        }
        Ok(appended)
    }

    /// Writes each queue's messages, and adds them to `parts` by their places in the batch.
    fn scatter(
        &self,
        messages: &[NewMessage<'_>],
        config: &TopicConfig,
        parts: &mut Vec<(Pending, Vec<usize>)>,
    ) -> Result<()> {
        let (options, now) = (AppendOptions::default(), self.dir.env.append_time()?);
        let mut left: Vec<usize> = (0..messages.len()).collect();
        let mut part = Vec::new();
        while !left.is_empty() {
            let layout = self.layout()?;
            let mut by_queue = BTreeMap::<usize, Vec<usize>>::new();
            for place in left.drain(..) {
                let owner = messages[place].key.map(|key| layout.owner(layout.point(key)));
                by_queue
                    .entry(owner.unwrap_or_else(|| self.router.next_for_keyless(&layout)))
                    .or_default()
                    .push(place);
            }
            for (index, places) in by_queue {
                part.clear();
                part.extend(places.iter().map(|place| messages[*place]));
                let mut batch = PreparedBatch::encode(&part, config, &options, now)?;
                let log = &layout.queues[index].log;
                let written = log.append(&mut batch, config, &options, || Ok(()));
                match written.map(|written| written.pending(log, config)) {
                    Ok(Some(pending)) => parts.push((pending, places)),
                    Ok(None) => left.extend(places),
                    Err(error) => {
                        // Nobody will wait for the parts that were written.
                        parts.iter().for_each(|(pending, _)| _ = pending.clone().in_background());
                        return Err(error);
                    }
                }
            }
            if !left.is_empty() {
                left.sort_unstable();
                self.wait_for_reshape()?;
            }
        }
        Ok(())
    }
}
