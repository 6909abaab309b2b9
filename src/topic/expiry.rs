//! Time to live. Expiry is a write: a tombstone, on the condition that the expired message is
//! still its key's latest. Until then the value stays in the log, and look-ups pass over it.

use std::collections::HashMap;

use super::TopicInner;
use super::schedule::Schedule;
use crate::config::TopicConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::format::batch::BatchEntry;
use crate::message::NewMessage;
use crate::queue::{AppendOptions, Draft, Log, Pending, Written};
use crate::sync::Ordering;

/// What is known of each queue's deadlines, by the queue's identity. It is rebuilt after a restart.
#[derive(Default)]
pub(super) struct Progress {
    /// If the topic's queues have taken messages back since, tombstones may be among them.
    cuts: u64,
    queues: HashMap<u64, Schedule>,
}

impl TopicInner {
    /// Appends a tombstone for each key whose latest message is in `log` and has expired.
    pub(super) fn expire(&self, log: &Log) -> Result<()> {
        let (mut progress, cuts) = (self.expiry.lock(), self.context.cuts.load(Ordering::SeqCst));
        if std::mem::replace(&mut progress.cuts, cuts) != cuts {
            progress.queues.clear();
        }
        if log.current().segments.iter().all(|segment| segment.summary().min_expiry.is_none()) {
            progress.queues.remove(&log.identity);
            return Ok(());
        }
        let schedule = progress.queues.entry(log.identity).or_default();
        let mut last_of_each: HashMap<u32, Pending> = HashMap::new();
        let expired = log.with_view(Log::view, |view| {
            // The time is read after the view, so that it knows the period of every message.
            schedule.for_each_due(view.extent(), &log.env().now(), &mut |entry| {
                self.control.check(&[], false)?;
                last_of_each.extend(self.bury(log, entry)?.map(|it| (it.queue(), it)));
                Ok(())
            })
        });
        let waited = last_of_each.values().map(Pending::wait).fold(Ok(()), Result::and);
        // A follower writes nothing of its own: its leader's tombstones will come.
        expired
            .or_else(|error| if error.kind() == ErrorKind::Fenced { Ok(()) } else { Err(error) })
            .and(waited)
    }

    /// Writes the tombstone of one expired message of `log`, unless another has superseded it.
    fn bury(&self, log: &Log, entry: BatchEntry<'_>) -> Result<Option<Pending>> {
        let Some(key) = entry.record.key() else { return Ok(None) };
        // It keeps the tag, so that a reader who filters by that sees the key go.
        let tombstone =
            entry.record.tag().into_iter().fold(NewMessage::tombstone(key), NewMessage::tag);
        let config = TopicConfig { max_message_bytes: u64::MAX, ..self.config() };
        let options = AppendOptions::default();
        let mut draft =
            Draft::encode(&[tombstone], &config, &options, self.dir.env.append_time()?)?;
        loop {
            let layout = self.layout()?;
            let index = if layout.is_keyed() {
                layout.owner(layout.point(key))
            } else {
                self.index_of_log(&layout, log)?
            };
            let owner = &layout.members[index].log;
            if !owner.leads() {
                return Err(owner.dir.error(ErrorKind::Fenced, "it does not lead"));
            }
            let still_latest = || match self.latest_written(&layout, index, key)? {
                Some(latest) if (latest.queue(), latest.offset()) == (log.number, entry.offset) => {
                    Ok(())
                }
                _ => Err(Error::new(ErrorKind::ConditionFailed, "the message was superseded")),
            };
            owner.serve_look_ups(owner.current().keys.take_lagging());
            match still_latest()
                .and_then(|()| owner.write(&mut draft, &config, &options, still_latest))
            {
                Ok(Written::Sealed) => self.await_change()?,
                Ok(written) => return Ok(written.pending(owner, &config)),
                Err(error) if error.kind() == ErrorKind::ConditionFailed => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}
