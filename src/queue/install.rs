//! Replacing all of a follower with a fresh copy of its leader.
//!
//! The copy grows beside the old content and takes its place in one commit. So readers never see
//! half a table, and a crash never costs a replica messages that a quorum has counted on.

use std::sync::Arc;

use super::follow::{Knowledge, take_in};
use super::recast::Staging;
use super::{Log, Role};
use crate::error::{ErrorKind, Result};
use crate::format::append_history::AppendHistory;
use crate::format::batch::BatchHeader;
use crate::format::manifest::Watermarks;
use crate::format::shipment::{FetchHeader, PrevEpoch, Shipment};
use crate::sync::Ordering;

pub(crate) struct Copying {
    log: Arc<Log>,
    /// The log's era at the beginning. A reopen removes the staged files as strays.
    era: usize,
    staging: Staging,
    knowledge: Knowledge,
    /// As of all that is staged, and as of the last excerpt of the leader's.
    ledger: AppendHistory,
    settled: AppendHistory,
    /// The append time of the last message that is staged.
    last_time: u64,
    /// The last shipment's.
    label: FetchHeader,
}

impl Copying {
    /// `inherited` is as for [`Log::receive`].
    pub(crate) fn begin(log: &Arc<Log>, export: Shipment, inherited: u64) -> Result<Self> {
        let label = export.header.clone();
        log.check_address(&label)?;
        if label.prev_epoch != PrevEpoch::None {
            return Err(log.dir.error(ErrorKind::InvalidInput, "an install begins with an export"));
        }
        let start = label.offsets.start;
        let horizons = Watermarks {
            log_start: start,
            deletes_applied_to: start,
            fully_compacted_to: start,
            ..Watermarks::default()
        };
        let copying = Self {
            log: log.clone(),
            era: log.era(),
            staging: Staging::new(log, start),
            knowledge: Knowledge { copied: label.deletes_applied.clone(), horizons },
            ledger: AppendHistory::default(),
            settled: AppendHistory::default(),
            last_time: 0,
            label,
        };
        copying.take(export, inherited)
    }

    pub(crate) fn end(&self) -> u64 {
        self.staging.end
    }

    /// Whether it has all that the follower has, or all that the leader had.
    pub(crate) fn is_complete(&self) -> bool {
        let committed = self.log.high_watermark.load(Ordering::Acquire);
        self.end() >= self.log.written().min(self.label.leader_end).max(committed)
    }

    pub(crate) fn append(self, shipment: Shipment, inherited: u64) -> Result<Self> {
        self.log.check_joint(&shipment.header, self.end(), &self.ledger)?;
        self.take(shipment, inherited)
    }

    fn take(mut self, shipment: Shipment, inherited: u64) -> Result<Self> {
        let log = &self.log;
        let Shipment { header: label, batches: packed } = log.import(shipment, self.last_time)?;
        self.last_time = packed.headers.last().map_or(self.last_time, BatchHeader::last_time);
        log.expect(&log.writer.lock(), &[Role::Follower], label.leader_epoch)?;
        if log.has_children() {
            return Err(log.sealed());
        }
        // No number of shipments from such a leader would complete the copy.
        let committed = log.high_watermark.load(Ordering::Acquire);
        if label.leader_end < committed && label.offsets.is_empty() {
            let text = format_args!(
                "its leader ends at offset {}, below what is committed here, which ends at \
                 {committed}; drop the queue and copy it afresh",
                label.leader_end
            );
            return Err(log.dir.error(ErrorKind::Diverged, text));
        }
        self.knowledge = log.knowledge_after(self.knowledge, &label, inherited)?;
        self.staging.add(&packed)?;
        self.settled = take_in(&mut self.ledger, &label, &packed).unwrap_or(self.settled);
        self.ledger.producers.evict_down_to(log.config().producer_id_max);
        Ok(Self { label, ..self })
    }

    /// The caller keeps compaction out, since what that knows of the old content is untrue of the new.
    pub(crate) fn finish(self) -> Result<()> {
        let log = self.log.clone();
        let _replicating = log.replicating.lock();
        log.expect(&log.writer.lock(), &[Role::Follower], self.label.leader_epoch)?;
        if !self.is_complete() {
            let text = format!(
                "the install ends at offset {}, short of what it would replace; append more first",
                self.end()
            );
            return Err(log.dir.error(ErrorKind::InvalidInput, text));
        }
        let Self { era, staging, knowledge, settled, label, .. } = self;
        let _indexing = log.indexing.lock();
        log.set_runs(&[])?;
        staging.commit(|segments| {
            log.recast(label.leader_epoch, |edit| {
                if log.era() != era {
                    let text = "it was reopened or truncated under the install; begin again";
                    return Err(log.dir.error(ErrorKind::Interrupted, text));
                }
                let facts = &mut edit.facts;
                Knowledge { copied: facts.leader_deletes_applied, horizons: facts.watermarks } =
                    knowledge;
                (facts.history, facts.losses) = (settled, label.losses.clone());
                // A snapshot may keep runs about the old content on disk until a crash.
                let runs_from = facts.rewrites + 1;
                facts.replica.iter_mut().for_each(|replica| replica.min_run_rewrites = runs_from);
                edit.sealed = segments.to_vec();
                let committed = log.high_watermark.load(Ordering::Acquire);
                edit.end_at(label.offsets.end, label.committed().max(committed));
                log.take_back_from(committed);
                Ok(())
            })
        })?;
        log.writer.lock().damage = None;
        tracing::info!(queue = log.dir.owner, end = label.offsets.end, "installed a copy");
        log.sweep()
    }
}
