//! Conditional writes: testing a batch's conditions, and saying what a failed one met.

use super::layout::Layout;
use super::write::Caller;
use crate::error::{Conflict, Error, ErrorDetail, ErrorKind, Outcome, Result};
use crate::log::AppendResult;
use crate::message::{Condition, Message, NewMessage};
use crate::queue::QueueInner;

/// The test that an append runs under its lock.
pub(super) type Precondition<'a> = &'a mut dyn FnMut() -> Result<()>;

/// Has `write` append `messages` to queue `index`, if their conditions hold.
pub(super) fn append_if_met(
    layout: &Layout,
    index: usize,
    messages: &[NewMessage<'_>],
    caller: Caller,
    write: impl FnOnce(Precondition<'_>) -> Result<AppendResult>,
) -> Result<AppendResult> {
    let QueueInner { log, index: keys, .. } = &*layout.queues[index];
    // A first look fills the index and warms the files, outside the append lock.
    match caller {
        Caller::Blocks => keys.ensure_current(),
        Caller::Pipelines => keys.ensure_current_soon(),
    }
    unmet_condition(layout, index, messages)?;
    let mut unmet = None;
    let written = write(&mut || {
        unmet = unmet_condition(layout, index, messages)?.map(|unmet| (unmet, log.ends.written()));
        unmet.as_ref().map_or(Ok(()), |_| Err(Error::new(ErrorKind::ConditionFailed, "")))
    });
    let Some(((place, value), end)) = unmet else { return written };
    let holder = value.as_ref().and_then(|value| layout.index_of(value.queue()));
    let holder = &layout.queues[holder.unwrap_or(index)];
    let offset = value.as_ref().map(Message::offset);
    // The state that a blocking caller is shown is as durable as an acknowledgement. The other
    // kind can wait for it to arrive, since whoever wrote it has asked for its sync.
    if caller == Caller::Blocks {
        log.acknowledge(end).map_err(|error| error.with_outcome(Outcome::NotWritten))?;
        offset.into_iter().for_each(|offset| holder.replica.wait_if_withheld(offset));
    }
    let message = value.filter(|value| value.offset() < holder.log.ends.committed());
    let state = offset.map_or("the key is absent".into(), |offset| {
        format!("the key's latest message has offset {offset}")
    });
    let text = format_args!("the condition is not met: {state}");
    let error = log.dir.error(ErrorKind::ConditionFailed, text);
    Err(error.with_detail(ErrorDetail::Conflict(Conflict { index: place, offset, message })))
}

/// The latest message of `key` among all that is written, acknowledged or not.
pub(super) fn latest_written(layout: &Layout, index: usize, key: &[u8]) -> Result<Option<Message>> {
    let hash = layout.dir.env.hasher.hash(key);
    layout.latest(index, layout.point(key), |index| {
        layout.queues[index].index.find_written(hash, key)
    })
}

/// The place of the first message whose condition does not hold, with its key's value.
fn unmet_condition(
    layout: &Layout,
    index: usize,
    messages: &[NewMessage<'_>],
) -> Result<Option<(usize, Option<Message>)>> {
    for (place, message) in messages.iter().enumerate() {
        let (Some(condition), Some(key)) = (message.condition, message.key) else { continue };
        let latest = latest_written(layout, index, key)?;
        let live = latest.as_ref().is_some_and(|latest| layout.is_live(latest));
        let holds = match condition {
            Condition::Absent => !live,
            Condition::Offset(offset) => latest.as_ref().is_some_and(|latest| {
                latest.offset() == offset && (live || latest.value().is_none())
            }),
        };
        if !holds {
            return Ok(Some((place, latest.filter(|_| live))));
        }
    }
    Ok(None)
}
