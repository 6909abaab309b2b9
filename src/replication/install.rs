//! Replacing all of a follower with a fresh copy of its leader.
//!
//! The copy grows beside the old content and takes its place in one commit. So readers never see
//! half a table, and a crash never costs a replica messages that a quorum has counted on.

use std::sync::Arc;

use super::ingest::{self, StagedSegments};
use super::role::{ReplicaState, require_role};
use super::validate::{self, DeleteWatermarks, apply_history, has_children_error};
use crate::error::{ErrorKind, Result};
use crate::format::append_history::AppendHistory;
use crate::format::batch::BatchHeader;
use crate::format::manifest::Watermarks;
use crate::format::removals::Removals;
use crate::format::shipment::{FetchHeader, Shipment};
use crate::index::{IndexWork, KeyIndex};
use crate::log::{Log, Purge, Role};

pub(crate) struct SnapshotInstall {
    log: Arc<Log>,
    /// As it was at the beginning. A reopen changes it, and removes the staged files as orphans.
    truncation_epoch: u64,
    staged: StagedSegments,
    deletes: DeleteWatermarks,
    removals: Option<Removals>,
    /// As of all that is staged.
    history: AppendHistory,
    /// As of the last part of the leader's history that has come.
    committed_history: AppendHistory,
    /// The append time of the last message that is staged.
    last_time: u64,
    last_header: FetchHeader,
}

impl SnapshotInstall {
    /// `inherited` is as for [`append`](super::append).
    pub(crate) fn begin(log: &Arc<Log>, export: Shipment, inherited: u64) -> Result<Self> {
        let header = export.header.clone();
        validate::check_address(log, &header)?;
        if header.prev_epoch.is_some() {
            return Err(log.dir.error(ErrorKind::InvalidInput, "an install begins with an export"));
        }
        let (leaders, start) = (header.deletes_applied.clone(), header.offsets.start);
        let install = Self {
            log: log.clone(),
            truncation_epoch: log.ends.truncation_epoch(),
            staged: StagedSegments::new(log, start),
            deletes: DeleteWatermarks { leaders, own: Watermarks::starting_at(start) },
            removals: Some(Removals::NONE),
            history: AppendHistory::default(),
            committed_history: AppendHistory::default(),
            last_time: 0,
            last_header: header,
        };
        install.stage(export, inherited)
    }

    pub(crate) fn end(&self) -> u64 {
        self.staged.end
    }

    /// Whether it has all that the follower has, or all that the leader had. A vacant queue is
    /// sealed, so nothing could be appended to its copy.
    pub(crate) fn is_complete(&self) -> bool {
        let ends = &self.log.ends;
        let replaced = if ends.is_vacant() { u64::MAX } else { ends.written() };
        self.end() >= replaced.min(self.last_header.leader_end).max(ends.high_watermark())
    }

    pub(crate) fn append(self, shipment: Shipment, inherited: u64) -> Result<Self> {
        validate::check_continues(&self.log, &shipment.header, self.end(), &self.history)?;
        self.stage(shipment, inherited)
    }

    fn stage(mut self, shipment: Shipment, inherited: u64) -> Result<Self> {
        let log = &self.log;
        let shipment = validate::import(log, shipment, self.last_time)?;
        let Shipment { header, batches } = &shipment;
        self.last_time = batches.headers.last().map_or(self.last_time, BatchHeader::last_time);
        require_role(&log.lock_appender(), &[Role::Follower], header.leader_epoch)?;
        if log.ends.has_children() && !log.ends.is_vacant() {
            return Err(has_children_error(log));
        }
        // No number of shipments from such a leader would complete the copy.
        let committed = log.ends.high_watermark();
        if header.leader_end < committed && header.offsets.is_empty() {
            let text = format_args!(
                "its leader ends at offset {}, below what is committed here, which ends at \
                 {committed}; drop the queue and copy it afresh",
                header.leader_end
            );
            return Err(log.dir.error(ErrorKind::Diverged, text));
        }
        validate::check_markers(log, &shipment, &self.history)?;
        self.deletes = self.deletes.after(log, header, inherited)?;
        self.removals = validate::removals_after(log, self.removals, &shipment);
        self.staged.add(batches)?;
        self.committed_history =
            apply_history(&mut self.history, &shipment).unwrap_or(self.committed_history);
        self.history.evict_producers(log.config().producer_id_max);
        Ok(Self { last_header: shipment.header, ..self })
    }

    /// The caller keeps compaction out, since what it knows is true only of the old content.
    pub(crate) fn finish(self, replica: &ReplicaState, index: &KeyIndex) -> Result<()> {
        let (log, follower) =
            (&*replica.log, replica.lock_as_follower(self.last_header.leader_epoch)?);
        if !self.is_complete() {
            let text = format!(
                "the install ends at offset {}, short of what it would replace; append more first",
                self.end()
            );
            return Err(log.dir.error(ErrorKind::InvalidInput, text));
        }
        let Self {
            truncation_epoch,
            staged,
            deletes,
            removals,
            committed_history,
            last_header,
            ..
        } = self;
        let runs = index.lock();
        runs.drop_all_runs()?;
        staged.commit(|segments| {
            ingest::commit(log, &follower, |edit| {
                if log.ends.truncation_epoch() != truncation_epoch {
                    let text = "it was reopened or truncated under the install; begin again";
                    return Err(log.dir.error(ErrorKind::Interrupted, text));
                }
                let (state, committed) = (&mut edit.state, log.ends.high_watermark());
                (state.leader_deletes_applied, state.watermarks) = (deletes.leaders, deletes.own);
                (state.history, state.losses) = (committed_history, last_header.losses.clone());
                state.removals = removals;
                state.set_vacant(false);
                // A snapshot may keep runs of the old content on disk until a crash.
                state.replica.iter_mut().for_each(|it| it.min_run_rewrites = state.rewrites + 1);
                edit.sealed = segments.to_vec().into();
                edit.end_at(last_header.offsets.end, last_header.committed().max(committed));
                log.record_truncation(committed);
                Ok(())
            })
        })?;
        drop(runs);
        log.health.clear_damage();
        // Lookups would scan the copy meanwhile. The background tries again after a failure.
        _ = index.update(IndexWork::Routine, &mut |_| Ok(()));
        tracing::info!(queue = log.dir.owner, end = last_header.offsets.end, "installed a copy");
        log.purge_obsolete(Purge::Foreground)
    }
}
