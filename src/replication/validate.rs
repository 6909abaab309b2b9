//! What a follower checks and learns before it takes a shipment.
//!
//! A follower is a reader, and must miss no delete. It may copy over a tombstone that its leader
//! has dropped only if it cannot hold the deleted value. It knows that from how far its leaders had
//! applied deletes since it began to copy. It then takes the drop over as its own, so that it
//! judges positions from other replicas as they would.

use std::collections::BTreeSet;

use crate::error::{Error, ErrorDetail, ErrorKind, Result};
use crate::format::append_history::AppendHistory;
use crate::format::manifest::{DeletesApplied, Watermarks};
use crate::format::removals::Removals;
use crate::format::shipment::{FetchHeader, Settled, Shipment};
use crate::log::{Log, Version};

/// Gives a shipment this store's append times, from `floor` on.
pub(super) fn import(log: &Log, mut shipment: Shipment, floor: u64) -> Result<Shipment> {
    let (now, sender) = (log.env().now(), shipment.header.clock);
    // Deadlines are read by their period of the timeline, so that must be on disk first.
    log.dir.env.append_time()?;
    let imported = shipment.retime(|time| now.import(time, sender, floor));
    imported.map_err(|error| error.to_input_error("shipment").context(&log.dir.owner))?;
    Ok(shipment)
}

pub(super) fn check_address(log: &Log, header: &FetchHeader) -> Result<()> {
    if (header.topic, header.queue) != (log.context.id, log.number) {
        let text = format_args!(
            "the shipment is for queue {} of the topic with id {}, and this topic's id is {}",
            header.queue, header.topic, log.context.id
        );
        return Err(log.dir.error(ErrorKind::InvalidInput, text));
    }
    Ok(())
}

/// Checks that a shipment continues a log at `end`: both wrote the offset before in one epoch.
pub(super) fn check_continues(
    log: &Log,
    header: &FetchHeader,
    end: u64,
    history: &AppendHistory,
) -> Result<()> {
    check_address(log, header)?;
    let (from, ours) = (header.offsets.start, history.epoch_before(end));
    let (kind, text) = match header.prev_epoch {
        None => (ErrorKind::InvalidInput, "an export only begins an install".into()),
        _ if from != end => {
            let flaw = if from < end { "overlap" } else { "leave a hole after" };
            let text = format!("a shipment from offset {from} would {flaw} what ends at {end}");
            (ErrorKind::InvalidInput, text)
        }
        Some(theirs) if theirs != ours => {
            let text = format!(
                "it reached offset {end} in epoch {ours}, and its leader in epoch {theirs}; \
                 truncate it to where they agree"
            );
            (ErrorKind::Diverged, text)
        }
        Some(_) => return Ok(()),
    };
    Err(log.dir.error(kind, text).with_detail(ErrorDetail::End(end)))
}

/// Checks that a copy with this `history` would get the marker of each of its open transactions.
/// Its leader may have dropped one, and only that tells the outcome.
pub(super) fn check_markers(log: &Log, shipment: &Shipment, history: &AppendHistory) -> Result<()> {
    let Settled { began_below, ended_below } = shipment.header.settled;
    let open = history.transactions.open.iter().filter(|(_, open)| open.first < began_below);
    let mut ended: BTreeSet<_> = open.map(|(id, _)| *id).collect();
    if ended.is_empty() || shipment.header.offsets.end < ended_below {
        return Ok(());
    }
    let markers = shipment.batches.headers.iter().filter(|header| header.marker().is_some());
    markers.filter_map(|header| header.transaction).for_each(|tag| _ = ended.remove(&tag.id));
    ended.first().map_or(Ok(()), |id| {
        let text = format_args!(
            "its leader has dropped the marker of transaction {id}, which this copy lacks; \
             install an export"
        );
        Err(log.dir.error(ErrorKind::PositionLost, text))
    })
}

pub(super) fn has_children_error(log: &Log) -> Error {
    let text = "it was split or merged here, so its content is final; to follow a leader that \
                differs, delete the topic here and copy it afresh";
    log.dir.error(ErrorKind::Diverged, text)
}

/// What a copy of a leader's queue knows of deletes.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct DeleteWatermarks {
    /// No tombstone below these offsets deletes a value that the copy holds.
    pub leaders: DeletesApplied,
    pub own: Watermarks,
}

impl DeleteWatermarks {
    /// What the copy knows once it has a shipment, unless it would then have missed a delete. No
    /// tombstone below `inherited` deletes a value that one of its ancestors holds here.
    pub(super) fn after(mut self, log: &Log, header: &FetchHeader, inherited: u64) -> Result<Self> {
        // A leader that is less compacted sends values which the one before it had removed.
        if !header.offsets.is_empty() {
            self.leaders = self.leaders.lowered_to(&header.deletes_applied);
        }
        let (end, applied) = (header.offsets.start, self.leaders.get(log.number).min(inherited));
        if header.tombstones_dropped_to > end.max(applied) {
            let remedy = if header.tombstones_dropped_to > inherited {
                "an ancestor may hold its value, so delete the topic here and copy it afresh"
            } else {
                "install an export"
            };
            let text = format_args!(
                "its leader has dropped a tombstone past offset {end}, where this copy ends; {remedy}"
            );
            return Err(log.dir.error(ErrorKind::PositionLost, text));
        }
        self.own.truncate(end);
        if applied > end {
            self.own.deletes_applied_to = applied;
        }
        if header.tombstones_dropped_to > end {
            self.own.tombstones_dropped_to = header.tombstones_dropped_to;
        }
        Ok(self)
    }
}

/// What has been removed from a copy, once it has a shipment too.
pub(super) fn removals_after(
    log: &Log,
    own: Option<Removals>,
    shipment: &Shipment,
) -> Option<Removals> {
    if !shipment.has_gaps() {
        return own;
    }
    let (mut own, leaders) = own.zip(shipment.header.removals.as_ref())?;
    own.add_leaders(leaders, log.env().time.current());
    Some(own)
}

/// Commits what a shipment tells of deletes, losses and removals, before any of its messages are
/// visible.
pub(super) fn apply_leader_watermarks(
    log: &Log,
    shipment: &Shipment,
    inherited: u64,
) -> Result<()> {
    let (header, version) = (&shipment.header, log.current());
    let removals = &version.manifest.removals;
    let has_removals =
        shipment.has_gaps() && removals_after(log, removals.clone(), shipment) != *removals;
    let known = &version.manifest.leader_deletes_applied;
    let leaders = if is_empty(&version) { &header.deletes_applied } else { known };
    let after =
        |own| DeleteWatermarks { leaders: leaders.clone(), own }.after(log, header, inherited);
    let before = DeleteWatermarks { leaders: known.clone(), own: version.watermarks };
    if after(version.watermarks)? == before
        && version.manifest.losses == header.losses
        && !has_removals
    {
        return Ok(());
    }
    log.commit(|edit| {
        let DeleteWatermarks { leaders, own } = after(edit.state.watermarks)?;
        (edit.state.leader_deletes_applied, edit.state.watermarks) = (leaders, own);
        edit.state.losses.clone_from(&header.losses);
        edit.state.removals = removals_after(log, edit.state.removals.take(), shipment);
        Ok(())
    })
}

/// The offset below which no tombstone of queue `descendant` deletes a value that `log` holds.
pub(crate) fn deletes_applied_for(log: &Log, descendant: u32) -> u64 {
    let version = log.current();
    let applied = version.manifest.leader_deletes_applied.get(descendant);
    if is_empty(&version) { u64::MAX } else { applied }
}

fn is_empty(version: &Version) -> bool {
    let mut summaries = version.segments.iter().map(|segment| segment.summary());
    version.error.is_none()
        && summaries.all(|it| it.messages == 0 || it.end <= version.watermarks.log_start)
}

/// Applies a shipment to `history`. If the shipment has a part of its leader's history, returns
/// `history` as it stood at the end of that part, up to where everything is committed.
pub(super) fn apply_history(
    history: &mut AppendHistory,
    shipment: &Shipment,
) -> Option<AppendHistory> {
    let committed = shipment.header.history.as_ref().map(|part| {
        history.apply_all(&shipment.batches, part.end);
        history.merge(shipment.header.history_start(), part);
        history.clone()
    });
    history.apply_all(&shipment.batches, u64::MAX);
    committed
}
