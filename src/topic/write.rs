//! Appending to a topic: routing, and rerouting around a split or merge.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::TopicInner;
use super::conditions::Allowed;
use super::layout::Layout;
use crate::config::{Durability, TopicConfig};
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::message::NewMessage;
use crate::queue::{AppendOptions, Draft, Log, Pending, Written};
use crate::sync::Ordering;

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
        let mut draft = Draft::encode(messages, &config, options, self.dir.env.append_time()?)
            .map_err(|error| error.context(&self.dir.owner))?;
        loop {
            let layout = self.layout()?;
            let named = named.map(|log| self.index_of_log(&layout, log)).transpose()?;
            if let (Some(named), Some(producer), true) =
                (named, options.producer, layout.has_lineage())
                && let Some(first) = layout.attempt_before_sealing(named, messages, producer)?
            {
                return Ok(first);
            }
            let index = self.route(&layout, named, messages, options)?;
            let log = &layout.members[index].log;
            let mut write = || {
                if messages.iter().all(|message| message.condition.is_none()) {
                    return log.write(&mut draft, &config, options, || Ok(()));
                }
                let write = |allowed: Allowed<'_>| log.write(&mut draft, &config, options, allowed);
                self.write_if_met(&layout, index, messages, caller, write)
            };
            let written = match options.producer {
                Some(producer) => log.write_in_order(producer, messages.len() as u32, write),
                None => write(),
            }?;
            if let Some(pending) = written.pending(log, &config) {
                return Ok(pending);
            }
            self.await_change()?;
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
            let mut draft = Draft::encode(messages, &config, &options, self.dir.env.append_time()?)
                .map_err(|error| error.context(&self.dir.owner))?;
            let written = log.write(&mut draft, &config, &options, || Ok(()))?;
            if let (Written::At(offsets, _), false) =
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
    pub(super) fn await_change(&self) -> Result<()> {
        self.begin_change().map(drop).map_err(|error| error.with_outcome(Outcome::NotWritten))
    }

    #[inline]
    fn route(
        &self,
        layout: &Layout,
        named: Option<usize>,
        messages: &[NewMessage<'_>],
        options: &AppendOptions<'_>,
    ) -> Result<usize> {
        if !layout.is_keyed() {
            return named
                .or((layout.members.len() == 1).then_some(0))
                .ok_or_else(|| self.needs_a_queue());
        }
        if layout.members.len() == 1 {
            return Ok(0);
        }
        let mut owner = None;
        for point in messages.iter().filter_map(|message| message.key).map(|key| layout.point(key))
        {
            let its_owner = layout.owner(point);
            if let Some(named) =
                named.filter(|named| !layout.file.nodes[*named].key_range.contains(&point))
            {
                return Err(self.refuse(format_args!(
                    "a key that was sent to queue {named} belongs to queue {its_owner}: keys are placed as by Kafka's murmur2 partitioner"
                )));
            }
            if *owner.get_or_insert(its_owner) != its_owner {
                return Err(
                    self.refuse("a batch that must be atomic has keys in more than one queue")
                );
            }
        }
        match named {
            Some(named) if !layout.sealed[named] => Ok(named),
            Some(named) if options.producer.is_some() || options.host_value.is_some() || options.epoch.is_some() => {
                Err(self.refuse(format_args!("queue {named} was split or merged, so a batch with a producer, an epoch or a host's value must be sent to its child")))
            }
            _ => Ok(owner.unwrap_or_else(|| self.next_for_keyless(layout))),
        }
    }

    /// The place of a handle's queue, unless that queue was dropped.
    #[inline]
    pub(crate) fn index_of_log(&self, layout: &Layout, log: &Log) -> Result<usize> {
        let index = layout
            .index_of(log.number)
            .filter(|index| layout.file.nodes[*index].queue_id == log.identity);
        index.ok_or_else(|| log.dir.error(ErrorKind::NotFound, "it was dropped"))
    }

    pub(crate) fn needs_a_queue(&self) -> Error {
        self.refuse("its routing is manual, so the caller must pick the queue")
    }

    fn next_for_keyless(&self, layout: &Layout) -> usize {
        layout.nth_open(self.keyless.fetch_add(1, Ordering::Relaxed))
    }

    /// Writes a batch for the whole topic, queue by queue, and then waits for all of it.
    pub(crate) fn append_batch(&self, messages: &[NewMessage<'_>]) -> Result<Vec<Appended>> {
        let layout = self.layout()?;
        if messages.is_empty() {
            return Ok(Vec::new());
        }
        if !layout.is_keyed()
            || layout.members.len() == 1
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
        Draft::check(messages, &config).map_err(|error| error.context(&self.dir.owner))?;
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
                    .entry(owner.unwrap_or_else(|| self.next_for_keyless(&layout)))
                    .or_default()
                    .push(place);
            }
            for (index, places) in by_queue {
                part.clear();
                part.extend(places.iter().map(|place| messages[*place]));
                let mut draft = Draft::encode(&part, config, &options, now)?;
                let log = &layout.members[index].log;
                let written = log.write(&mut draft, config, &options, || Ok(()));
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
                self.await_change()?;
            }
        }
        Ok(())
    }
}
