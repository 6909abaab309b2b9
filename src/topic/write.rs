//! Appending to a topic: routing, and rerouting around a split or merge.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::conditions::append_if_met;
use super::producers::find_retry_in_lineage;
use super::{TopicEdit, TopicInner};
use crate::config::{Durability, TopicConfig};
use crate::error::{ErrorKind, Outcome, Result};
use crate::log::producers::append_in_order;
use crate::log::{AppendOptions, AppendResult, Log, Pending, PreparedBatch};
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
pub(crate) enum AppendMode {
    Blocking,
    Pipelined,
}

/// Waits for the acknowledgement, and says where the first message is.
#[inline]
fn acknowledged(pending: &Pending) -> Result<Appended> {
    pending.wait().map(|()| Appended { queue: pending.queue(), offset: pending.offsets().start })
}

#[inline]
fn has_conditions(messages: &[NewMessage<'_>]) -> bool {
    messages.iter().any(|message| message.condition.is_some())
}

impl TopicInner {
    /// Writes one atomic batch to the queue that its keys belong to. `named` is the queue that the
    /// caller chose, which must own those keys, or have owned them.
    pub(crate) fn submit(
        &self,
        named: Option<&Log>,
        messages: &[NewMessage<'_>],
        options: &AppendOptions<'_>,
        mode: AppendMode,
    ) -> Result<Pending> {
        let (config, now) = (self.config(), self.dir.env.append_time()?);
        let mut batch = PreparedBatch::encode(messages, &config, options, now)
            .map_err(|error| error.context(&self.dir.owner))?;
        loop {
            let layout = self.layout()?;
            let named = named.map(|log| layout.index_of_log(log)).transpose()?;
            if let (Some(named), Some(producer)) = (named, options.producer)
                && layout.has_lineage()
                && let Some(first) = find_retry_in_lineage(&layout, named, messages, producer)?
            {
                return Ok(first);
            }
            let index = self.router.route(&layout, named, messages, options)?;
            let log = &layout.queues[index].log;
            let mut write = || match has_conditions(messages) {
                false => log.append(&mut batch, &config, options, || Ok(())),
                true => append_if_met(&layout, index, messages, mode, |check| {
                    log.append(&mut batch, &config, options, check)
                }),
            };
            let written = match options.producer {
                Some(producer) => append_in_order(log, producer, messages.len() as u32, write)?,
                None => write()?,
            };
            if let Some(pending) = written.pending(log, &config) {
                return Ok(pending);
            }
            self.wait_for_reshape()?;
        }
    }

    /// [Submits](Self::submit) a batch, and waits for its acknowledgement.
    #[inline]
    pub(crate) fn append(&self, named: Option<&Log>, batch: &[NewMessage<'_>]) -> Result<Appended> {
        acknowledged(&self.submit(named, batch, &AppendOptions::default(), AppendMode::Blocking)?)
    }

    /// A faster [`append`](Self::append) for a queue that takes any key. It does not load the
    /// layout, so it touches no shared reference count unless the queue has been split or merged.
    pub(crate) fn append_unrouted(
        &self,
        log: &Arc<Log>,
        messages: &[NewMessage<'_>],
    ) -> Result<Appended> {
        if !has_conditions(messages) {
            let (config, now) = (self.config(), self.dir.env.append_time()?);
            let options = AppendOptions::default();
            let mut batch = PreparedBatch::encode(messages, &config, &options, now)
                .map_err(|error| error.context(&self.dir.owner))?;
            let written = log.append(&mut batch, &config, &options, || Ok(()))?;
            if let AppendResult::Written(offsets, _) = &written
                && config.durability != Durability::Sync
            {
                return Ok(Appended { queue: log.number, offset: offsets.start });
            }
            if let Some(pending) = written.pending(log, &config) {
                return acknowledged(&pending);
            }
        }
        self.append(Some(log), messages)
    }

    /// Waits for the split, merge or drop that has blocked an append.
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
        if layout.takes_any_key() || has_conditions(messages) {
            // A batch without conditions is partitioned if a concurrent split gets it refused.
            let was_split = || self.layout().is_ok_and(|it| it.has_lineage());
            let can_partition = || was_split() && !has_conditions(messages);
            match self.submit(None, messages, &AppendOptions::default(), AppendMode::Blocking) {
                Err(error) if error.kind() == ErrorKind::InvalidInput && can_partition() => {}
                pending => {
                    let Appended { queue, offset } = acknowledged(&pending?)?;
                    let offsets = (offset..).take(messages.len());
                    return Ok(offsets.map(|offset| Appended { queue, offset }).collect());
                }
            }
        }
        let (config, mut parts) = (self.config(), Vec::new());
        PreparedBatch::validate(messages, &config).map_err(|it| it.context(&self.dir.owner))?;
        match self.write_partitioned(messages, &config, &mut parts) {
            Err(error) if !parts.is_empty() => return Err(error.with_outcome(Outcome::Unknown)),
            written => written?,
        }
        Pending::wait_for_all(&Vec::from_iter(parts.iter().map(|it| it.0.clone())))?;
        let mut appended = vec![Appended { queue: 0, offset: 0 }; messages.len()];
        for (pending, indexes) in parts {
            let Appended { queue, offset } = acknowledged(&pending)?;
            for (index, offset) in indexes.into_iter().zip(offset..) {
                appended[index] = Appended { queue, offset };
            }
        }
        Ok(appended)
    }

    /// Writes each queue's messages, and adds each write to `parts` with its indexes in the batch.
    fn write_partitioned(
        &self,
        messages: &[NewMessage<'_>],
        config: &TopicConfig,
        parts: &mut Vec<(Pending, Vec<usize>)>,
    ) -> Result<()> {
        let (options, now) = (AppendOptions::default(), self.dir.env.append_time()?);
        let (mut unwritten, mut part) = (Vec::from_iter(0..messages.len()), Vec::new());
        loop {
            let layout = self.layout()?;
            let mut by_queue = BTreeMap::<usize, Vec<usize>>::new();
            for index in unwritten.drain(..) {
                let owner = messages[index].key.map(|key| layout.owner(layout.point(key)));
                let queue = owner.unwrap_or_else(|| self.router.next_for_keyless(&layout));
                by_queue.entry(queue).or_default().push(index);
            }
            for (queue, indexes) in by_queue {
                part.clear();
                part.extend(indexes.iter().map(|index| messages[*index]));
                let mut batch = PreparedBatch::encode(&part, config, &options, now)?;
                let log = &layout.queues[queue].log;
                let written = log.append(&mut batch, config, &options, || Ok(()));
                if written.is_err() {
                    // Nobody will wait for the parts that were written.
                    parts.iter().for_each(|(pending, _)| _ = pending.clone().in_background());
                }
                match written?.pending(log, config) {
                    Some(pending) => parts.push((pending, indexes)),
                    None => unwritten.extend(indexes),
                }
            }
            if unwritten.is_empty() {
                return Ok(());
            }
            unwritten.sort_unstable();
            self.wait_for_reshape()?;
        }
    }
}
