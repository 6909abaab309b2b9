//! A batch for a whole topic: it is written queue by queue, and all of it shares one sync.
//!
//! What it costs follows from its messages alone, however many queues the topic has.

use super::write::SubmittedBatch;
use super::{Appended, Layout, TopicInner};
use crate::config::{Durability, TopicConfig};
use crate::error::{Outcome, Result};
use crate::log::{
    AppendOptions, AppendResult, Pending, PreparedBatch, prefetch_append, prefetch_log,
};
use crate::message::NewMessage;
use crate::time::AppendTime;

/// How many queues ahead of the writes their memory is prefetched.
const PREFETCH_DISTANCE: usize = 2;

struct RoutedBatch<'a> {
    messages: &'a [NewMessage<'a>],
    config: TopicConfig,
    now: AppendTime,
    /// For each message that was written, where it is.
    appended: Vec<Appended>,
    /// The writes that wait for a sync.
    pending: Vec<Pending>,
    has_written: bool,
}

/// The index of a queue in its layout over that of a message in its batch, so that one sort groups
/// the messages by queue and keeps their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Route(u64);

impl Route {
    fn queue(self) -> usize {
        (self.0 >> 32) as usize
    }

    fn message(self) -> usize {
        self.0 as u32 as usize
    }
}

pub(super) fn submit(topic: &TopicInner, messages: &[NewMessage<'_>]) -> Result<SubmittedBatch> {
    let config = topic.config();
    PreparedBatch::validate(messages, &config).map_err(|it| it.context(&topic.dir.owner))?;
    let (now, appended) =
        (topic.dir.env.append_time()?, vec![Appended { queue: 0, offset: 0 }; messages.len()]);
    let mut batch =
        RoutedBatch { messages, config, now, appended, pending: Vec::new(), has_written: false };
    if let Err(error) = batch.write_all(topic) {
        // Nobody will wait for the parts that were written.
        batch.pending.into_iter().for_each(|pending| _ = pending.begin_sync());
        return Err(if batch.has_written { error.with_outcome(Outcome::Unknown) } else { error });
    }
    Ok(SubmittedBatch { appended: batch.appended, pending: batch.pending })
}

impl RoutedBatch<'_> {
    /// Writes every message, and routes those again that a split or a merge turns away.
    fn write_all(&mut self, topic: &TopicInner) -> Result<()> {
        let mut routes: Vec<_> = (0..self.messages.len() as u64).map(Route).collect();
        loop {
            let (layout, mut refused) = (topic.layout()?, Vec::new());
            for route in &mut routes {
                let key = self.messages[route.message()].key;
                let owner = key.map(|key| layout.owner_of(key));
                let queue = owner.unwrap_or_else(|| topic.router.next_for_keyless(&layout));
                *route = Route((queue as u64) << 32 | route.message() as u64);
            }
            routes.sort_unstable();
            if self.config.durability == Durability::Sync {
                self.pending.reserve(routes.len().min(layout.queues.len()));
            }
            let parts = || routes.chunk_by(|a, b| a.queue() == b.queue());
            let log_of = |part: &[Route]| &layout.logs[part[0].queue()];
            parts().take(2 * PREFETCH_DISTANCE).for_each(|part| prefetch_log(log_of(part)));
            let (mut far, mut near) =
                (parts().skip(2 * PREFETCH_DISTANCE), parts().skip(PREFETCH_DISTANCE));
            for part in parts() {
                far.next().inspect(|part| prefetch_log(log_of(part)));
                near.next().inspect(|part| prefetch_append(log_of(part), 256 * part.len().min(4)));
                if !self.write(&layout, part)? {
                    refused.extend_from_slice(part);
                }
            }
            if refused.is_empty() {
                return Ok(());
            }
            routes = refused;
            topic.wait_for_reshape()?;
        }
    }

    /// Writes the messages of one queue, and says whether that took them.
    #[inline]
    fn write(&mut self, layout: &Layout, part: &[Route]) -> Result<bool> {
        let (log, options) = (&layout.logs[part[0].queue()], AppendOptions::default());
        let messages = part.iter().map(|route| &self.messages[route.message()]);
        let mut batch = PreparedBatch::encode_valid(messages, &self.config, &options, self.now);
        let written = log.append(&mut batch, &self.config, &options, || Ok(()))?;
        let AppendResult::Written(offsets, _) = &written else { return Ok(false) };
        for (route, offset) in part.iter().zip(offsets.clone()) {
            self.appended[route.message()] = Appended { queue: log.number, offset };
        }
        if self.config.durability == Durability::Sync {
            self.pending.extend(written.pending(log, &self.config));
        }
        self.has_written = true;
        Ok(true)
    }
}
