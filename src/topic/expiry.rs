//! Time to live. Expiry is a write: a tombstone, on the condition that the expired message is still
//! its key's latest. Until then the value stays in the log, and lookups skip it.

use std::collections::HashMap;
use std::time::Duration;

use super::{TopicInner, conditions};
use crate::config::TopicConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::format::batch::BatchEntry;
use crate::log::{AppendOptions, AppendResult, Log, Pending, PreparedBatch};
use crate::message::NewMessage;
use crate::queue::QueueInner;

/// Appends a tombstone for each key whose latest message is in `queue` and has expired. Returns how
/// long until the next one expires.
pub(super) fn expire(topic: &TopicInner, queue: &QueueInner) -> Result<Duration> {
    let mut last_by_queue: HashMap<u32, Pending> = HashMap::new();
    let next = queue.expiry.for_each_due(&queue.log, &mut |entry| {
        topic.control.check(&[], false)?;
        last_by_queue
            .extend(append_tombstone(topic, &queue.log, entry)?.map(|it| (it.queue(), it)));
        Ok(())
    });
    let waited = last_by_queue.values().map(Pending::wait).fold(Ok(()), Result::and);
    // A follower writes nothing of its own: its leader's tombstones will come. And a tombstone must
    // not delete the value that an undecided transaction has written.
    let must_wait = |error: &Error| matches!(error.kind(), ErrorKind::Fenced | ErrorKind::InUse);
    let next = next.or_else(|it| if must_wait(&it) { Ok(Duration::ZERO) } else { Err(it) });
    next.and_then(|next| waited.map(|()| next))
}

/// Writes the tombstone of one expired message of `log`, unless another has superseded it.
fn append_tombstone(
    topic: &TopicInner,
    log: &Log,
    entry: BatchEntry<'_>,
) -> Result<Option<Pending>> {
    let Some(key) = entry.record.key() else { return Ok(None) };
    let tombstone = NewMessage::expiry_of(&entry.record);
    let config = TopicConfig { max_message_bytes: u64::MAX, ..topic.config() };
    let (options, now) = (AppendOptions::default(), topic.dir.env.append_time()?);
    let mut batch = PreparedBatch::encode(&[tombstone], &config, &options, now)?;
    loop {
        let layout = topic.layout()?;
        let index = if layout.is_keyed() {
            layout.owner(layout.point(key))
        } else {
            layout.index_of_log(log)?
        };
        let owner = &layout.queues[index];
        if !owner.log.leads() {
            return Err(owner.log.dir.error(ErrorKind::Fenced, "it does not lead"));
        }
        let check_latest = || match conditions::latest_written(&layout, index, key)? {
            Some((_, it)) if (it.queue(), it.offset()) == (log.number, entry.offset) => Ok(()),
            _ => Err(Error::new(ErrorKind::ConditionFailed, "the message was superseded")),
        };
        let mut append = || owner.log.append(&mut batch, &config, &options, check_latest);
        match check_latest().and_then(|()| append()) {
            Ok(AppendResult::Blocked) => topic.wait_for_reshape()?,
            Ok(written) => return Ok(written.pending(&owner.log, &config)),
            Err(error) if error.kind() == ErrorKind::ConditionFailed => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}
