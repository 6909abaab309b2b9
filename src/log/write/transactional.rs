//! Writing a transaction's batches: parts in several logs at once, and markers.

use std::ops::Range;
use std::sync::Arc;

use super::{AppendGuard, PreparedBatch, SpaceNeeded, backpressure};
use crate::config::{Durability, TopicConfig};
use crate::error::{ErrorKind, Result};
use crate::format::batch::OffsetTime;
use crate::format::batch_builder::EncodedBatches;
use crate::format::transaction::{
    Marker, TagKind, TransactionId, TransactionOutcome, TransactionTag,
};
use crate::fs::Purpose;
use crate::log::{Log, Pending};

/// A marker that is to be written.
#[derive(Clone, Copy)]
pub(crate) struct NewMarker {
    pub id: TransactionId,
    pub outcome: TransactionOutcome,
    /// It is 0 unless the store itself has decided to commit.
    pub commit_number: u64,
    /// The leader epoch that the caller believes in.
    pub epoch: Option<u32>,
}

impl<'a> AppendGuard<'a> {
    /// Takes the append locks of several logs in the given order, once each is ready for an
    /// append. `None` if appends to one of them are blocked.
    pub(crate) fn lock_all(logs: &[(&'a Log, &TopicConfig)]) -> Result<Option<Vec<Self>>> {
        logs.iter().try_for_each(|(log, _)| backpressure::wait_for_background(log))?;
        loop {
            let all = logs.iter().map_while(|(log, _)| Self::lock_if_ready(log));
            let all: Vec<_> = all.collect();
            let Some((log, config)) = logs.get(all.len()) else { return Ok(Some(all)) };
            drop(all);
            if Self::lock_when_ready(log, config)?.is_none() {
                return Ok(None);
            }
        }
    }

    /// Checks a part before it is written. False if it must wait for a split or a merge.
    pub(crate) fn admits(&self, TransactionTag { id, kind }: TransactionTag) -> Result<bool> {
        let (dir, states) = (&self.log.dir, &self.history().transactions);
        if states.open.contains_key(&id) && kind == TagKind::ProducerPart {
            return Ok(true);
        }
        match kind {
            TagKind::ProducerPart if states.has_ended(id) => {
                let text = format_args!("transaction {id} has ended, so it takes no more messages");
                Err(dir.error(ErrorKind::NoTransaction, text))
            }
            TagKind::CommitPart if !self.takes_commit_parts() => {
                Err(dir
                    .error(ErrorKind::QueueFailed, "it failed during the commit, and was reopened"))
            }
            _ => Ok(!self.is_draining()),
        }
    }

    /// Makes sure of room for a part, so that a full disk is met before any part is written.
    pub(crate) fn reserve(&mut self, part: &mut PreparedBatch, config: &TopicConfig) -> Result<()> {
        let time = part.time().max(self.last_time());
        self.allocate(SpaceNeeded::of(part.encoded(), None), time, config)
    }

    /// Writes a part. The caller notifies, and has it synced.
    pub(crate) fn write_part(
        &mut self,
        part: &mut PreparedBatch,
        config: &TopicConfig,
    ) -> Result<Range<u64>> {
        let offsets = part.assign(self.log, self.last_time(), self.fencing_token().leader_epoch)?;
        let space = SpaceNeeded::of(part.encoded(), None);
        self.write(part.encoded(), space, config).map(|()| offsets)
    }
}

impl NewMarker {
    /// Ends its transaction in `log`. It waits for neither room nor a sync. `None` if appends are blocked.
    pub(crate) fn write(self, log: &Arc<Log>) -> Result<Option<Pending>> {
        let (config, now) = (log.config(), log.dir.env.append_time()?);
        let Some(mut appender) = AppendGuard::lock_when_ready(log, &config)? else {
            return Ok(None);
        };
        let Self { id, outcome, commit_number, epoch } = self;
        appender.check_leads(epoch)?;
        let (token, offset) = (appender.fencing_token(), log.ends.written());
        let first = appender.history().transactions.open.get(&id).map_or(offset, |it| it.first);
        let hidden = &appender.history().transactions.hidden;
        if outcome == TransactionOutcome::Committed
            && commit_number == 0
            && hidden.has_undecided(id, log.ends.stable())
        {
            let text = format_args!(
                "transaction {id} cannot commit before its messages here are synced and committed"
            );
            return Err(log.dir.error(ErrorKind::InvalidInput, text));
        }
        let kind = TagKind::Marker(Marker { outcome, first, commit_number });
        let at = OffsetTime { offset, time: now.time.max(appender.last_time()) };
        let mut batches = EncodedBatches::default();
        batches.push_marker(TransactionTag { id, kind }, at, token.leader_epoch);
        let space = SpaceNeeded::of(&batches, Some(Purpose::Records));
        appender.write(&mut batches, space, &config)?;
        drop(appender);
        log.ends.notify();
        Ok(Some(Pending::new(log.clone(), offset..offset + 1, token, Durability::Sync)))
    }
}
