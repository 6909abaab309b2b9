//! The follower's half of replication: taking a leader's batches at their own offsets.
//!
//! A follower is a reader, and must miss no delete. It may copy over a tombstone that its leader
//! has dropped only if it cannot hold the value, which it knows from the leader's clean points when
//! it began to copy. It then takes that drop over as its own, so that it judges positions from other
//! replicas as they would.

use std::sync::Arc;

use super::recast::Staging;
use super::tail::Demand;
use super::{Log, Pending, Role, Version};
use crate::config::Durability;
use crate::error::{ErrorDetail, ErrorKind, Outcome, Result};
use crate::format::append_history::AppendHistory;
use crate::format::batch_builder::EncodedBatches;
use crate::format::manifest::{DeletesApplied, Watermarks};
use crate::format::shipment::{FetchHeader, PrevEpoch, Shipment};

/// What a copy of a leader's queue knows of deletes.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Knowledge {
    /// No tombstone below these points deletes a value that the copy holds.
    pub copied: DeletesApplied,
    pub horizons: Watermarks,
}

impl Log {
    /// Appends a shipment. `inherited` is the offset below which no tombstone of this queue
    /// deletes a value that an ancestor holds here.
    pub(crate) fn receive(self: &Arc<Self>, shipment: Shipment, inherited: u64) -> Result<Pending> {
        let _replicating = self.replicating.lock();
        let last = self.current().segments.last().map(|last| last.summary().last_time);
        let Shipment { header: label, batches: packed } =
            self.import(shipment, last.unwrap_or(0))?;
        let writer = self.writer.lock();
        self.expect(&writer, &[Role::Follower], label.leader_epoch)?;
        self.check_joint(&label, self.written(), &writer.ledger)?;
        // Going through the batches twice is cheap beside the commit that it mostly spares.
        let ledger = label.history.is_some().then(|| writer.ledger.clone());
        let term = writer.term();
        drop(writer);
        self.learn(&label, inherited)?;
        match ledger.and_then(|ledger| ledger_to_commit(ledger, &label, &packed)) {
            Some(settled) => self.graft(&label, &packed, settled)?,
            None => self.write_copies(&label, packed)?,
        }
        self.raise_high_watermark(label.committed());
        Ok(Pending::new(self.clone(), label.offsets, term, self.config().durability))
    }

    /// Gives a shipment this store's append times, from `floor` on.
    pub(super) fn import(&self, mut shipment: Shipment, floor: u64) -> Result<Shipment> {
        let (now, sender) = (self.env().now(), shipment.header.clock);
        // Deadlines are read by their period, so as for an append that must be on disk first.
        self.dir.env.append_time()?;
        let imported = shipment.retime(|time| now.import(time, sender, floor));
        imported
            .map(|()| shipment)
            .map_err(|fault| fault.to_input_error("shipment").context(&self.dir.owner))
    }

    pub(super) fn check_address(&self, label: &FetchHeader) -> Result<()> {
        if (label.topic, label.queue) != (self.context.id, self.number) {
            let text = format_args!(
                "the shipment is for queue {} of the topic with id {}, and this topic's id is {}",
                label.queue, label.topic, self.context.id
            );
            return Err(self.dir.error(ErrorKind::InvalidInput, text));
        }
        Ok(())
    }

    /// Checks that a shipment continues a log that ends at `end`. Two logs that wrote one offset
    /// in one epoch agree up to there.
    pub(super) fn check_joint(
        &self,
        label: &FetchHeader,
        end: u64,
        ledger: &AppendHistory,
    ) -> Result<()> {
        self.check_address(label)?;
        let (from, ours) = (label.offsets.start, ledger.epoch_before(end));
        let (kind, text) = match label.prev_epoch {
            PrevEpoch::None => (ErrorKind::InvalidInput, "an export only begins an install".into()),
            _ if from != end => {
                let flaw = if from < end { "overlap" } else { "leave a hole after" };
                let text = format!("a shipment from offset {from} would {flaw} what ends at {end}");
                (ErrorKind::InvalidInput, text)
            }
            PrevEpoch::Epoch(theirs) if theirs != ours => {
                let text = format!(
                    "it reached offset {end} in epoch {ours}, and its leader in epoch {theirs}; \
                     truncate it to where they agree"
                );
                (ErrorKind::Diverged, text)
            }
            PrevEpoch::Epoch(_) => return Ok(()),
        };
        Err(self.dir.error(kind, text).with_detail(ErrorDetail::End(end)))
    }

    /// The offset below which no tombstone of `descendant` deletes a value that this queue holds.
    pub(crate) fn clean_for(&self, descendant: u32) -> u64 {
        let version = self.current();
        if holds_nothing(&version) { u64::MAX } else { version.copied.get(descendant) }
    }

    /// Commits what a shipment tells of deletes and losses, before any of its messages can show.
    fn learn(&self, label: &FetchHeader, inherited: u64) -> Result<()> {
        let version = self.current();
        let before = Knowledge { copied: version.copied.clone(), horizons: version.horizons };
        let copied = if holds_nothing(&version) {
            label.deletes_applied.clone()
        } else {
            before.copied.clone()
        };
        let with = |horizons| {
            self.knowledge_after(Knowledge { copied: copied.clone(), horizons }, label, inherited)
        };
        if with(before.horizons)? == before && version.losses == label.losses {
            return Ok(());
        }
        self.commit(|edit| {
            let facts = &mut edit.facts;
            Knowledge { copied: facts.leader_deletes_applied, horizons: facts.watermarks } =
                with(facts.watermarks)?;
            facts.losses.clone_from(&label.losses);
            Ok(())
        })
    }

    /// What a copy knows once it has a shipment, unless it would then have missed a delete.
    pub(super) fn knowledge_after(
        &self,
        Knowledge { copied, mut horizons }: Knowledge,
        label: &FetchHeader,
        inherited: u64,
    ) -> Result<Knowledge> {
        // A leader that is less compacted sends values which the one before it had removed.
        let copied = if label.offsets.is_empty() {
            copied
        } else {
            copied.lowered_to(&label.deletes_applied)
        };
        let (end, clean) = (label.offsets.start, copied.get(self.number).min(inherited));
        if label.tombstones_dropped_to > end.max(clean) {
            let remedy = if label.tombstones_dropped_to > inherited {
                "an ancestor may hold its value, so delete the topic here and copy it afresh"
            } else {
                "install an export"
            };
            let text = format_args!(
                "its leader has dropped a tombstone past offset {end}, where this copy ends; {remedy}"
            );
            return Err(self.dir.error(ErrorKind::PositionLost, text));
        }
        horizons.truncate(end);
        if clean > end {
            horizons.deletes_applied_to = clean;
        }
        if label.tombstones_dropped_to > end {
            horizons.tombstones_dropped_to = label.tombstones_dropped_to;
        }
        Ok(Knowledge { copied, horizons })
    }

    /// Writes a shipment as appends are written, a segment's worth of whole appends at a time.
    fn write_copies(&self, label: &FetchHeader, packed: EncodedBatches) -> Result<()> {
        let config = self.config();
        for (index, mut part) in packed.split_by_size(self.segment_limit()).into_iter().enumerate()
        {
            let demand = Demand::of(&part, None);
            let written = self.env().with_room(demand.purpose, demand.bytes, || {
                let mut writer = self.lock_for_writing(&config)?.ok_or_else(|| self.sealed())?;
                self.expect(&writer, &[Role::Follower], label.leader_epoch)?;
                let from = self.written();
                self.write_batches(&mut writer, &mut part, demand, &config)?;
                self.unlock_after(writer, from..self.written(), &config)
            });
            let partly = |error: crate::Error| error.with_outcome(Outcome::Unknown);
            written.map_err(|error| if index == 0 { error } else { partly(error) })?;
            if config.durability != Durability::Sync {
                self.notify();
            }
        }
        Ok(())
    }

    /// Adds a shipment as sealed segments, in one commit with a ledger that its batches lack.
    fn graft(
        self: &Arc<Self>,
        label: &FetchHeader,
        packed: &EncodedBatches,
        settled: AppendHistory,
    ) -> Result<()> {
        let mut staging = Staging::new(self, label.offsets.start);
        staging.add(packed)?;
        staging.commit(|segments| {
            self.recast(label.leader_epoch, |edit| {
                edit.sealed.extend_from_slice(segments);
                edit.facts.history = settled;
                edit.end_at(label.offsets.end, label.committed());
                Ok(())
            })
        })
    }
}

fn holds_nothing(version: &Version) -> bool {
    let mut summaries = version.segments.iter().map(|segment| segment.summary());
    version.fault.is_none()
        && summaries
            .all(|summary| summary.messages == 0 || summary.end <= version.horizons.log_start)
}

/// Takes a shipment into a ledger. If the shipment has an excerpt of its leader's, returns the
/// ledger as it stood at the end of that, up to where everything is committed.
pub(super) fn take_in(
    ledger: &mut AppendHistory,
    label: &FetchHeader,
    packed: &EncodedBatches,
) -> Option<AppendHistory> {
    let settled = label.history.as_ref().map(|excerpt| {
        ledger.apply_all(packed, excerpt.end);
        ledger.merge(label.history_start(), excerpt);
        ledger.clone()
    });
    ledger.apply_all(packed, u64::MAX);
    settled
}

/// The ledger that must be committed with a shipment, if its batches alone would give another.
fn ledger_to_commit(
    mut ledger: AppendHistory,
    label: &FetchHeader,
    packed: &EncodedBatches,
) -> Option<AppendHistory> {
    let mut from_batches = ledger.clone();
    from_batches.apply_all(packed, u64::MAX);
    take_in(&mut ledger, label, packed).filter(|_| ledger != from_batches)
}
