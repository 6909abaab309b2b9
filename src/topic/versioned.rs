//! Versioned writes in a batch: each message is written only if its timestamp is above that of its
//! key's latest message, and is skipped otherwise.

use std::collections::HashMap;
use std::sync::Arc;

use super::conditions::{latest_written, once_decided};
use super::{Appended, Layout, TopicInner};
use crate::config::TopicConfig;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::log::{AppendOptions, AppendResult, Log, Pending, PreparedBatch};
use crate::message::{Condition, NewMessage};
use crate::time::AppendTime;

struct VersionedBatch<'a> {
    messages: &'a [NewMessage<'a>],
    config: TopicConfig,
    now: AppendTime,
    /// For each message, where it was written.
    appended: Vec<Option<Appended>>,
    pending: Vec<Pending>,
    /// The logs against which messages were judged, and their written ends after that.
    judged: Vec<(Arc<Log>, u64)>,
}

/// `named` is the queue that the caller chose. Stale messages get `None`.
pub(crate) fn append_newer(
    topic: &TopicInner,
    named: Option<&Log>,
    messages: &[NewMessage<'_>],
) -> Result<Vec<Option<Appended>>> {
    let config = topic.config();
    let valid = PreparedBatch::validate(messages, &config).and_then(|()| validate(messages));
    valid.map_err(|error| error.context(&topic.dir.owner))?;
    topic.dir.env.check_writable()?;
    let (now, appended) = (topic.dir.env.append_time()?, vec![None; messages.len()]);
    let (pending, judged) = Default::default();
    let mut batch = VersionedBatch { messages, config, now, appended, pending, judged };
    let has_written = |it: &VersionedBatch<'_>| !it.pending.is_empty();
    let outcome = |it: &_| if has_written(it) { Outcome::Unknown } else { Outcome::NotWritten };
    if let Err(error) = batch.write_all(topic, named) {
        let error = if has_written(&batch) { error.with_outcome(Outcome::Unknown) } else { error };
        // Nobody will wait for the parts that were written.
        batch.pending.into_iter().for_each(|pending| _ = pending.begin_sync());
        return Err(error);
    }
    Pending::wait_for_all(&batch.pending)?;
    // The caller will not send a skipped message again, so what made it stale must be as durable
    // as an acknowledgement.
    let durable = batch.judged.iter().try_for_each(|(log, end)| log.acknowledge(*end));
    durable.map_err(|error| error.with_outcome(outcome(&batch))).map(|()| batch.appended)
}

fn validate(messages: &[NewMessage<'_>]) -> Result<()> {
    for (index, message) in messages.iter().enumerate() {
        let flaw = match (message.key, message.condition) {
            (None, _) => "needs a key",
            // Two changes of a key would get the same time, and the second would be skipped.
            _ if message.timestamp.is_none() => "needs a timestamp",
            (_, None | Some(Condition::Newer)) => continue,
            _ => "can have no other condition",
        };
        let error = Error::invalid(format!("a message that is written only if newer {flaw}"));
        return Err(match messages.len() {
            1 => error,
            _ => error.context(format_args!("message {index} of the batch")),
        });
    }
    Ok(())
}

impl VersionedBatch<'_> {
    /// Judges and writes queue by queue, and routes again what a split or a merge turns away.
    fn write_all(&mut self, topic: &TopicInner, named: Option<&Log>) -> Result<()> {
        let mut left: Vec<_> = (0..self.messages.len()).collect();
        while !left.is_empty() {
            let layout = topic.layout()?;
            let named = named.map(|log| layout.index_of_log(log)).transpose()?;
            let route = |at: usize| {
                let (message, options) = (&self.messages[at..=at], AppendOptions::default());
                Ok((topic.router.route(&layout, named, message, &options)?, at))
            };
            let mut routes = left.drain(..).map(route).collect::<Result<Vec<_>>>()?;
            routes.sort_unstable();
            for part in routes.chunk_by(|a, b| a.0 == b.0) {
                let share: Vec<_> = part.iter().map(|(_, at)| *at).collect();
                if !once_decided(&layout.logs[part[0].0], || {
                    self.write(&layout, part[0].0, &share)
                })? {
                    left.extend(share);
                }
            }
            if !left.is_empty() {
                topic.wait_for_reshape()?;
            }
        }
        Ok(())
    }

    /// Writes the newer ones of a `share` of the messages to queue `index`, and says whether that
    /// took them. They are judged outside the append lock, and under it only if it has changed.
    fn write(&mut self, layout: &Layout, index: usize, share: &[usize]) -> Result<bool> {
        let (log, options) = (&layout.logs[index], AppendOptions::default());
        // A share that is all stale would otherwise pass, judged by what a follower happens to hold.
        log.check_leads()?;
        let state = || (log.ends.truncation_epoch(), log.ends.written());
        let (mut seen, mut newer) = (state(), self.newer(layout, index, share)?);
        while !newer.is_empty() {
            let messages = newer.iter().map(|at| &self.messages[*at]);
            let mut batch = PreparedBatch::encode_valid(messages, &self.config, &options, self.now);
            let written = log.append(&mut batch, &self.config, &options, || {
                if std::mem::replace(&mut seen, state()) == seen {
                    return Ok(());
                }
                let count = newer.len();
                newer = self.newer(layout, index, &newer)?;
                if newer.len() == count {
                    Ok(())
                } else {
                    Err(Error::new(ErrorKind::ConditionFailed, ""))
                }
            });
            let written = match written {
                Err(error) if error.kind() == ErrorKind::ConditionFailed => continue,
                written => written?,
            };
            let AppendResult::Written(offsets, _) = &written else { return Ok(false) };
            for (at, offset) in newer.iter().zip(offsets.clone()) {
                self.appended[*at] = Some(Appended { queue: log.number, offset });
            }
            self.pending.extend(written.pending(log, &self.config));
            return Ok(true);
        }
        self.judged.push((log.clone(), log.ends.written()));
        Ok(true)
    }

    /// Those of a `share` that are newer than their key's latest message in the log, and than the
    /// ones before them in the share.
    fn newer(&self, layout: &Layout, index: usize, share: &[usize]) -> Result<Vec<usize>> {
        let (mut versions, mut newer) = (HashMap::new(), Vec::new());
        for at in share {
            let message = &self.messages[*at];
            let (key, timestamp) =
                (message.key.unwrap_or_default(), message.timestamp_at(self.now.wall));
            let version = match versions.get(key) {
                Some(version) => Some(*version),
                None => latest_written(layout, index, key)?.map(|(_, it)| it.record().version()),
            };
            newer.extend((version < Some(timestamp)).then_some(*at));
            versions.insert(key, timestamp.max(version.unwrap_or(timestamp)));
        }
        Ok(newer)
    }
}
