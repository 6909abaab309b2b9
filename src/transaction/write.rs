//! Writing all parts of a transaction at once, if its conditions hold.
//!
//! The append locks of all its queues are held from the check to the last write. So a transaction
//! whose condition fails writes nothing. From then on its undecided messages keep other conditions
//! on the same keys waiting.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::commit::Progress;
use super::{Commit, Coordinator};
use crate::config::Durability;
use crate::error::{Error, Result, check_limit};
use crate::format::transaction::{TagKind, TransactionTag};
use crate::fs::Purpose;
use crate::log::{AppendGuard, AppendOptions, Log, MAX_APPEND_BYTES, Pending, PreparedBatch};
use crate::message::{Condition, NewMessage};
use crate::sync::MutexGuard;
use crate::time::AppendTime;
use crate::topic::{AppendMode, Appended, QueuePart, TopicInner, Unmet, once_decided};

/// What to do with one of a transaction's messages.
pub(crate) struct Operation {
    pub topic: Arc<TopicInner>,
    /// The queue that the caller has chosen.
    pub queue: Option<Arc<Log>>,
    /// Otherwise only its condition counts.
    pub is_write: bool,
}

/// Writes one group's offsets as a part of the transaction, unless none has changed.
pub(crate) type WriteOffsets<'a> = Box<dyn FnOnce(TransactionTag) -> Result<Option<Pending>> + 'a>;

/// One queue's share, with its writes encoded. It has none if it is only checked.
struct EncodedPart<'a> {
    part: QueuePart<'a>,
    batch: Option<PreparedBatch>,
}

enum Attempt<'a> {
    /// The commit has begun, and this is where the messages went, by their places.
    Written(MutexGuard<'a, Progress>, Result<Vec<Option<Appended>>>),
    /// A condition has failed in the part with this index.
    Unmet(usize, Unmet),
    /// A split or a merge has turned a part away.
    Blocked,
    /// A queue was reopened, or another transaction has just written one of the keys.
    Overtaken,
}

/// Writes a transaction, whose `messages` go with its `operations`. Returns its commit, and where
/// its writes are.
pub(crate) fn begin_commit(
    coordinator: &Coordinator,
    (operations, messages): (&[Operation], &[NewMessage<'_>]),
    offsets: Vec<WriteOffsets<'_>>,
) -> Result<(Arc<Commit>, Vec<Appended>)> {
    let env = &coordinator.env;
    env.check_writable()?;
    let (purpose, bytes) = validate(coordinator, operations, messages)?;
    coordinator.load()?;
    coordinator.settlement.settle_if_many(&coordinator.finder(), &coordinator.table);
    coordinator.table.open()?;
    if !offsets.is_empty() {
        coordinator.prepare_log(&*coordinator.groups.log()?)?;
    }
    let commit = Commit::new(coordinator.ids.next_transaction());
    let most = env.tuning.max_waiting_commits;
    // Those that wait for a high watermark stay, so not every commit tries.
    if commit.id.number.is_multiple_of(most) && coordinator.commits.lock().len() as u64 >= most {
        coordinator.advance_commits();
    }
    let tag = TransactionTag { id: commit.id, kind: TagKind::CommitPart };
    let (mut progress, written) = loop {
        let now = env.append_time()?;
        let mut parts = encode(operations, messages, tag, now)?;
        for (index, EncodedPart { part, batch }) in parts.iter().enumerate() {
            part.log().check_leads()?;
            if batch.is_some() {
                coordinator.prepare_log(part.log())?;
            }
            // A first check, outside the locks, warms the page cache and waits for other commits.
            if let Some(unmet) = once_decided(part.log(), || part.unmet(now.wall))? {
                return Err(unmet.into_error(&parts[index].part.layout, AppendMode::Blocking));
            }
        }
        let attempt = || try_write(coordinator, &commit, &mut parts, (operations, now));
        match env.space.with_room(purpose, bytes, attempt)? {
            Attempt::Written(progress, written) => break (progress, written),
            Attempt::Unmet(index, unmet) => {
                return Err(unmet.into_error(&parts[index].part.layout, AppendMode::Blocking));
            }
            Attempt::Blocked => parts.iter().try_for_each(|it| it.part.topic.wait_for_reshape())?,
            Attempt::Overtaken => {}
        }
    };
    // The groups' lock comes before any append lock, and its holder must not wait for room.
    let (appended, written) = match written {
        Ok(appended) => {
            let add = |write: WriteOffsets<'_>| {
                write(tag).map(|part| part.into_iter().for_each(|part| progress.add_part(part)))
            };
            (appended.into_iter().flatten().collect(), offsets.into_iter().try_for_each(add))
        }
        Err(error) => (Vec::new(), Err(error)),
    };
    commit.written(coordinator, &mut progress, written);
    drop(progress);
    Ok((commit, appended))
}

/// Checks every limit, and returns what room the writes need.
fn validate(
    coordinator: &Coordinator,
    operations: &[Operation],
    messages: &[NewMessage<'_>],
) -> Result<(Purpose, u64)> {
    let (mut bytes, mut overhead, mut purpose) = (0, 0, Purpose::Tombstones);
    for (index, (Operation { topic, is_write, .. }, message)) in
        operations.iter().zip(messages).enumerate()
    {
        let size = match message.condition {
            _ if !Arc::ptr_eq(&topic.dir.env, &coordinator.env) => {
                Err(Error::invalid("it belongs to another store"))
            }
            Some(Condition::Newer) if !is_write => {
                Err(Error::invalid("a check has no timestamp that could be newer"))
            }
            _ => message.validate(&topic.config()),
        };
        let context = format_args!("operation {index} of the transaction: {}", topic.dir.owner);
        let size = size.map_err(|error| error.context(context))?;
        (bytes, overhead) = (bytes + size, overhead + message.overhead());
        if *is_write && !message.is_tombstone() {
            purpose = Purpose::Data;
        }
    }
    check_limit("a transaction's size in bytes", bytes, MAX_APPEND_BYTES)?;
    check_limit(
        "the overhead of a transaction's messages in bytes",
        overhead,
        8 * MAX_APPEND_BYTES,
    )?;
    Ok((purpose, bytes + overhead))
}

/// Sorts the messages by queue, in the order in which the queues are locked.
fn encode<'a>(
    operations: &'a [Operation],
    messages: &[NewMessage<'a>],
    tag: TransactionTag,
    now: AppendTime,
) -> Result<Vec<EncodedPart<'a>>> {
    let mut parts = BTreeMap::new();
    for (place, (Operation { topic, queue, .. }, message)) in
        operations.iter().zip(messages).enumerate()
    {
        let layout = topic.layout()?;
        let index = QueuePart::route(topic, &layout, queue.as_deref(), *message)?;
        let order = (&topic.name, layout.logs[index].number, layout.logs[index].queue_id);
        let part = parts.entry(order).or_insert_with(|| QueuePart::new(topic, layout, index));
        part.messages.push(*message);
        part.places.push(place);
    }
    let options = AppendOptions { transaction: Some(tag), ..AppendOptions::default() };
    let encode = |part: QueuePart<'a>| {
        let writes = part.places.iter().filter(|place| operations[**place].is_write);
        let writes: Vec<_> = writes.map(|place| &messages[*place]).collect();
        let encode =
            || PreparedBatch::encode_valid(writes.iter().copied(), &part.config, &options, now);
        EncodedPart { batch: (!writes.is_empty()).then(encode), part }
    };
    Ok(parts.into_values().map(encode).collect())
}

/// An error means that nothing was written.
fn try_write<'a>(
    coordinator: &Coordinator,
    commit: &'a Arc<Commit>,
    parts: &mut [EncodedPart<'_>],
    (operations, now): (&[Operation], AppendTime),
) -> Result<Attempt<'a>> {
    let (parts, mut batches): (Vec<_>, Vec<_>) =
        parts.iter_mut().map(|it| (&it.part, &mut it.batch)).unzip();
    let logs: Vec<_> = parts.iter().map(|part| (&**part.log(), &part.config)).collect();
    let Some(mut appenders) = AppendGuard::lock_all(&logs)? else { return Ok(Attempt::Blocked) };
    let mut dependencies = Vec::new();
    for (index, appender) in appenders.iter().enumerate() {
        appender.check_leads(None)?;
        let (part, has_writes) = (parts[index], batches[index].is_some());
        if has_writes && !appender.takes_commit_parts() {
            return Ok(Attempt::Overtaken);
        }
        if has_writes && appender.is_draining() {
            return Ok(Attempt::Blocked);
        }
        match part.unmet(now.wall) {
            Err(error) if error.undecided().is_some() => return Ok(Attempt::Overtaken),
            Ok(Some(unmet)) => return Ok(Attempt::Unmet(index, unmet)),
            checked => _ = checked?,
        }
        if !has_writes && let Some(end) = part.unstable_end()? {
            let token = appender.fencing_token();
            dependencies.push(Pending::new(part.log().clone(), end..end, token, Durability::Sync));
        }
    }
    for ((appender, batch), part) in appenders.iter_mut().zip(&mut batches).zip(&parts) {
        batch.iter_mut().try_for_each(|batch| appender.reserve(batch, &part.config))?;
    }
    let (mut progress, mut appended) = (commit.begin(coordinator), vec![None; operations.len()]);
    dependencies.into_iter().for_each(|messages| progress.add_dependency(messages));
    let written =
        appenders.iter_mut().zip(batches).zip(&parts).try_for_each(|((appender, batch), part)| {
            let Some(batch) = batch else { return Ok(()) };
            let log = part.log();
            progress.add_queue(log, log.ends.written());
            let offsets = appender.write_part(batch, &part.config)?;
            let places = part.places.iter().filter(|place| operations[**place].is_write);
            for (place, offset) in places.zip(offsets.clone()) {
                appended[*place] = Some(Appended { queue: log.number, offset });
            }
            progress.add_part(Pending::new(
                log.clone(),
                offsets,
                appender.fencing_token(),
                Durability::Sync,
            ));
            Ok(())
        });
    drop(appenders);
    parts.iter().for_each(|part| part.log().ends.notify());
    Ok(Attempt::Written(progress, written.map(|()| appended)))
}
