//! Appending to a topic: routing, and rerouting around a split or merge.

use std::sync::Arc;

use super::conditions::append_if_met;
use super::producers::find_retry_in_lineage;
use super::{TopicEdit, TopicInner, routed};
use crate::config::Durability;
use crate::error::{ErrorKind, Outcome, Result};
use crate::log::producers::append_in_order;
use crate::log::{AppendOptions, AppendResult, Log, Pending, PreparedBatch};
use crate::message::NewMessage;

/// Where a message was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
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

/// A batch that is written, and not yet acknowledged.
#[derive(Default)]
pub(super) struct SubmittedBatch {
    pub appended: Vec<Appended>,
    /// Its parts that wait for a sync.
    pub pending: Vec<Pending>,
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
                true => append_if_met(&layout, index, messages, (mode, now.wall), |check| {
                    log.append(&mut batch, &config, options, check)
                }),
            };
            let written = match options.producer {
                Some(producer) => append_in_order(log, producer, messages.len() as u32, write)?,
                None => write()?,
            };
            if let Some(pending) = written.pending(log, &config) {
                // A part that was acknowledged and then lost would leave its transaction to commit without it.
                return Ok(if options.transaction.is_some() {
                    pending.always_synced()
                } else {
                    pending
                });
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
    pub(crate) fn wait_for_reshape(&self) -> Result<()> {
        TopicEdit::begin(self).map(drop).map_err(|error| error.with_outcome(Outcome::NotWritten))
    }

    /// Writes a batch for the whole topic, queue by queue, and then waits for all of it.
    pub(crate) fn append_batch(&self, messages: &[NewMessage<'_>]) -> Result<Vec<Appended>> {
        let SubmittedBatch { appended, pending } = self.submit_batch(messages)?;
        match &pending[..] {
            [only] => only.wait(),
            all => Pending::wait_for_all(all),
        }
        .map(|()| appended)
    }

    /// Writes a batch for the whole topic, queue by queue.
    pub(super) fn submit_batch(&self, messages: &[NewMessage<'_>]) -> Result<SubmittedBatch> {
        let layout = self.layout()?;
        if messages.is_empty() {
            return Ok(SubmittedBatch::default());
        }
        if layout.takes_any_key() || has_conditions(messages) {
            // A batch without conditions is partitioned if a concurrent split gets it refused.
            let was_split = || self.layout().is_ok_and(|it| it.has_lineage());
            let can_partition = || was_split() && !has_conditions(messages);
            match self.submit(None, messages, &AppendOptions::default(), AppendMode::Blocking) {
                Err(error) if error.kind() == ErrorKind::InvalidInput && can_partition() => {}
                pending => {
                    let pending = pending?;
                    let place = |offset| Appended { queue: pending.queue(), offset };
                    let appended = pending.offsets().map(place).collect();
                    let pending = Vec::from_iter(pending.needs_sync().then_some(pending));
                    return Ok(SubmittedBatch { appended, pending });
                }
            }
        }
        routed::submit(self, messages)
    }
}
