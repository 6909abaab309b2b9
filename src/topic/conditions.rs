//! Conditional writes: checking a batch's conditions, and reporting a conflict.

use std::collections::HashMap;

use super::lookup::Latest;
use super::{AppendMode, Layout};
use crate::error::{Conflict, Error, ErrorDetail, ErrorKind, Outcome, Result};
use crate::log::{AppendResult, Log};
use crate::message::{Condition, NewMessage};

/// Appends `messages` to queue `index` at wall time `now` if their conditions hold. `append` does
/// the write, and runs the check that it is given under the append lock.
pub(super) fn append_if_met(
    layout: &Layout,
    index: usize,
    messages: &[NewMessage<'_>],
    (mode, now): (AppendMode, i64),
    mut append: impl FnMut(&mut dyn FnMut() -> Result<()>) -> Result<AppendResult>,
) -> Result<AppendResult> {
    let log = &layout.queues[index].log;
    let mut unmet = None;
    let written = once_decided(log, || {
        // A first check, outside the append lock, warms the page cache.
        Unmet::find(layout, index, messages, now)?;
        append(&mut || {
            unmet = Unmet::find(layout, index, messages, now)?;
            unmet.as_ref().map_or(Ok(()), |_| Err(Error::new(ErrorKind::ConditionFailed, "")))
        })
    });
    unmet.map_or(written, |unmet| Err(unmet.into_error(layout, mode)))
}

/// Runs `attempt`, and again each time that it has met a transaction in `log` which has since been
/// decided. One that is being committed soon is.
pub(crate) fn once_decided<T>(log: &Log, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        let result = attempt();
        let Some(id) = result.as_ref().err().and_then(Error::undecided) else { return result };
        log.transactions().finish_commit(id);
        if log.transactions().is_undecided(id, 0) {
            return result;
        }
    }
}

/// A condition that does not hold.
pub(crate) struct Unmet {
    /// The index of its message.
    pub message: usize,
    /// The index of its queue in the layout, and that queue's written end at the time.
    queue: usize,
    end: u64,
    /// The key's live value, or for [`Condition::Newer`] its latest message.
    latest: Option<Latest>,
    /// For that condition, the timestamp that was refused.
    timestamp: Option<i64>,
}

impl Unmet {
    /// The first among `messages` for queue `index`, at wall time `now`.
    pub(crate) fn find(
        layout: &Layout,
        index: usize,
        messages: &[NewMessage<'_>],
        now: i64,
    ) -> Result<Option<Self>> {
        Ok(first_unmet(layout, index, messages, now)?.map(|(message, latest)| {
            let is_versioned = messages[message].condition == Some(Condition::Newer);
            let timestamp = is_versioned.then(|| messages[message].timestamp_at(now));
            Self {
                message,
                queue: index,
                end: layout.logs[index].ends.written(),
                latest,
                timestamp,
            }
        }))
    }

    /// The caller holds no append lock, since this may wait for a sync.
    pub(crate) fn into_error(self, layout: &Layout, mode: AppendMode) -> Error {
        let (log, (holder, value)) = (&layout.logs[self.queue], self.latest.unzip());
        let holder = &layout.queues[holder.unwrap_or(self.queue)];
        let offset = value.as_ref().map(|value| value.offset());
        let state = match (&value, self.timestamp) {
            (latest, Some(timestamp)) => {
                let stored = latest.as_ref().map(|latest| latest.record().version());
                match stored.filter(|stored| *stored >= timestamp) {
                    Some(stored) => format!("the key was last written with timestamp {stored}"),
                    None => "an earlier message of the batch is as new".into(),
                }
            }
            (None, _) => "the key is absent".into(),
            (Some(it), _) => format!("the key's latest message has offset {}", it.offset()),
        };
        // The state that a blocking caller is shown must be as durable as an acknowledgement. A
        // pipelined caller can wait for its arrival, since whoever wrote it has asked for its sync.
        if mode == AppendMode::Blocking {
            if let Err(error) = log.acknowledge(offset.map_or(self.end, |offset| offset + 1)) {
                return error.with_outcome(Outcome::NotWritten);
            }
            offset.into_iter().for_each(|offset| holder.replica.wait_for_conflict_commit(offset));
        }
        let message = value.filter(|value| value.offset() < holder.log.ends.committed());
        let text = format_args!("the condition is not met: {state}");
        let conflict = Conflict { index: self.message, offset, message };
        log.dir.error(ErrorKind::ConditionFailed, text).with_detail(ErrorDetail::Conflict(conflict))
    }
}

/// The latest message of `key` among all that is written, acknowledged or not. It fails with
/// [`ErrorKind::InUse`] if that is undecided.
pub(super) fn latest_written(layout: &Layout, index: usize, key: &[u8]) -> Result<Option<Latest>> {
    let hash = layout.dir.env.hasher.hash(key);
    let find = |index: usize| layout.queues[index].index.find_decided(hash, key);
    layout.find_latest(index, layout.point(key), find)
}

/// The index in the batch of the first message whose condition fails, and the message that it
/// conflicts with: its key's live value, or for [`Condition::Newer`] its key's latest message.
fn first_unmet(
    layout: &Layout,
    index: usize,
    messages: &[NewMessage<'_>],
    now: i64,
) -> Result<Option<(usize, Option<Latest>)>> {
    let mut versions = None;
    for (at, message) in messages.iter().enumerate() {
        let (Some(condition), Some(key)) = (message.condition, message.key) else { continue };
        let latest = latest_written(layout, index, key)?;
        let live = latest.as_ref().map_or(Ok(false), |(holder, it)| layout.is_live(*holder, it))?;
        let holds = match condition {
            Condition::Absent => !live,
            Condition::Offset(offset) => latest.as_ref().is_some_and(|(_, latest)| {
                latest.offset() == offset && (live || latest.value().is_none())
            }),
            Condition::Newer => {
                // An older version later in the batch would become the key's value.
                let timestamp = message.timestamp_at(now);
                let in_batch = versions.get_or_insert_with(HashMap::new).insert(key, timestamp);
                let stored = latest.as_ref().map(|(_, latest)| latest.record().version());
                stored.max(in_batch) < Some(timestamp)
            }
        };
        if !holds {
            return Ok(Some((at, latest.filter(|_| live || condition == Condition::Newer))));
        }
    }
    Ok(None)
}
