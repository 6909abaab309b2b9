//! The follower's half of replication: appending a leader's batches at their own offsets.

use super::ingest::{self, StagedSegments};
use super::role::{FollowerGuard, ReplicaState, require_role};
use super::validate::{self, apply_history, has_children_error};
use crate::config::Durability;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::append_history::AppendHistory;
use crate::format::batch::BatchHeader;
use crate::format::batch_builder::EncodedBatches;
use crate::format::shipment::Shipment;
use crate::format::transaction::TransactionOutcome::Committed;
use crate::log::{AppendGuard, FencingToken, Pending, Role, SpaceNeeded};

/// Appends a shipment. No tombstone of this queue below `inherited` deletes a value that one of its
/// ancestors holds here.
pub(crate) fn append(
    replica: &ReplicaState,
    shipment: Shipment,
    inherited: u64,
) -> Result<Pending> {
    let log = &replica.log;
    let mut follower = replica.lock_as_follower(shipment.header.leader_epoch)?;
    if log.ends.is_vacant() {
        let text = "it is sealed and vacant, so it takes only a whole copy; install an export";
        return Err(log.dir.error(ErrorKind::PositionLost, text));
    }
    let last_time = log.current().segments.last().map_or(0, |last| last.summary().last_time);
    let shipment = validate::import(log, shipment, last_time)?;
    let (header, token, appender) = (&shipment.header, follower.token, log.lock_appender());
    validate::check_continues(log, header, log.ends.written(), appender.history())?;
    validate::check_markers(log, &shipment, appender.history())?;
    let history = header.history.is_some().then(|| appender.history().clone());
    drop(appender);
    validate::apply_leader_watermarks(log, &shipment, inherited)?;

    let (offsets, committed) = (header.offsets.clone(), header.committed());
    if history.is_some_and(|history| needs_history(history, &shipment)) {
        drop(follower);
        let mut staged = StagedSegments::new(log, offsets.start);
        staged.add(&shipment.batches)?;
        follower = relock(replica, token, offsets.start)?;
        staged.commit(|segments| {
            ingest::commit(log, &follower, |edit| {
                edit.sealed.to_mut().extend_from_slice(segments);
                // Compaction may have removed aborted messages since the history was first read.
                let mut history = log.lock_appender().history().clone();
                edit.state.history = apply_history(&mut history, &shipment).unwrap_or(history);
                edit.end_at(offsets.end, committed);
                Ok(())
            })
        })?;
    } else {
        let parts = shipment.batches.split_by_size(log.segment_limit());
        for (index, part) in parts.into_iter().enumerate() {
            let partly =
                |it: Error| if index == 0 { it } else { it.with_outcome(Outcome::Unknown) };
            follower = write_part(replica, follower, part, committed).map_err(partly)?;
        }
    }
    replica.raise_high_watermark(committed);
    drop(follower);
    Ok(Pending::new(log.clone(), offsets, token, log.config().durability))
}

/// Compaction strips batches of their producers and hosts' values. A shipment must be committed with
/// its leader's history if its batches alone would give another.
fn needs_history(mut history: AppendHistory, shipment: &Shipment) -> bool {
    let mut from_batches = history.clone();
    from_batches.apply_all(&shipment.batches, u64::MAX);
    apply_history(&mut history, shipment).is_some() && history != from_batches
}

/// A marker shows its transaction at once, but readers see only what is acknowledged and below the
/// high watermark. So before the commit of one that was already open here, both ends pass all of its
/// messages. They pass those of any other in one step. The leader has `committed` that far.
fn write_part<'a>(
    replica: &'a ReplicaState,
    mut follower: FollowerGuard<'a>,
    mut batches: EncodedBatches,
    committed: u64,
) -> Result<FollowerGuard<'a>> {
    let (log, began) = (&replica.log, replica.log.ends.written());
    let partly = |error: Error| match log.ends.written() == began {
        true => error,
        false => error.with_outcome(Outcome::Unknown),
    };
    let mut from = 0;
    loop {
        let written = log.ends.written();
        let commits_earlier = |header: &BatchHeader| {
            header.marker().is_some_and(|it| it.outcome == Committed && it.first < written)
        };
        let Some(index) = batches.headers[from..].iter().position(commits_earlier) else {
            return write(replica, follower, batches).map_err(partly);
        };
        let (before, marker) = batches.headers.split_at(from + index);
        let id = marker[0].transaction.map(|tag| tag.id);
        let has_parts = before.iter().any(|it| it.transaction.map(|tag| tag.id) == id);
        replica.raise_high_watermark(committed);
        let is_behind =
            id.is_some_and(|id| log.transactions().is_undecided(id, log.ends.committed()));
        from += index + 1;
        if has_parts || is_behind {
            let rest = batches.split_off(from - 1);
            if !batches.headers.is_empty() {
                follower = write(replica, follower, batches).map_err(partly)?;
            }
            log.acknowledge(log.ends.written()).map_err(partly)?;
            replica.raise_high_watermark(committed);
            (batches, from) = (rest, 1);
        }
    }
}

/// Writes batches as an append is written. On a full disk it lets go of the follower's lock while
/// it waits for room, since making room takes locks that come before that one.
fn write<'a>(
    replica: &'a ReplicaState,
    follower: FollowerGuard<'a>,
    mut batches: EncodedBatches,
) -> Result<FollowerGuard<'a>> {
    let (log, token, mut held) = (&*replica.log, follower.token, Some(follower));
    let (config, from, space) = (log.config(), log.ends.written(), SpaceNeeded::of(&batches, None));
    log.env().space.with_room(space.purpose, space.bytes, || {
        let follower = held.take().map_or_else(|| relock(replica, token, from), Ok)?;
        let mut appender =
            AppendGuard::lock_for_writing(log, &config)?.ok_or_else(|| has_children_error(log))?;
        require_role(&appender, &[Role::Follower], token.leader_epoch)?;
        appender.write(&mut batches, space, &config)?;
        appender.unlock_and_acknowledge(log.ends.written(), &config)?;
        if config.durability != Durability::Sync {
            log.ends.notify();
        }
        Ok(follower)
    })
}

/// Takes the follower's lock again, provided that it still has `token` and still ends at `end`.
fn relock(replica: &ReplicaState, token: FencingToken, end: u64) -> Result<FollowerGuard<'_>> {
    let follower = replica.lock_as_follower(token.leader_epoch)?;
    if (follower.token, replica.log.ends.written()) != (token, end) {
        let text = "another call moved its end while this shipment was being appended; fetch again";
        return Err(replica.log.dir.error(ErrorKind::Interrupted, text));
    }
    Ok(follower)
}
