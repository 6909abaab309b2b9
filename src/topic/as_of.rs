//! A key's value at a moment in the past.
//!
//! The moment *cuts* each of the key's queues at an offset, and the newest stored message before
//! the cuts is the candidate. That is the answer only if no message of the key between it and the
//! cuts has been removed. Any one of three things proves this: no offset there is missing, all that
//! was removed had been replaced by then, or the candidate is among the versions that are kept.

use std::ops::Range;

use super::Layout;
use super::history::{KeyLog, PinnedQueue};
use crate::error::{ErrorKind, Result};
use crate::format::removals::{Removals, Successors};
use crate::log::{self, Checkpoint};
use crate::message::Message;
use crate::time::Trust;

/// A moment in a topic's past.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum AsOf<'a> {
    /// After all that was appended up to this time, in milliseconds since 1970. It goes by the
    /// store's clock, and never by messages' timestamps. A value that had expired by then is absent.
    Time(i64),
    /// After all that a snapshot or a consumer had seen at this checkpoint. A checkpoint has no
    /// time, so a value counts as expired only once it has its tombstone.
    Checkpoint(&'a Checkpoint),
}

/// One of the key's queues, and the part of it that may have a better answer than the candidate.
struct Cut<'a> {
    queue: &'a PinnedQueue,
    /// From above the candidate, or from the queue's first offset, up to the cut.
    offsets: Range<u64>,
}

/// The question for one table.
struct Question<'a> {
    log: &'a KeyLog,
    /// From the newest queue back to the candidate's.
    cuts: Vec<Cut<'a>>,
    /// If the moment is a time: the append time from which messages came after it. A cut may then
    /// truly lie anywhere in the gap that ends at it.
    later_from: Option<u64>,
}

pub(crate) fn get_as_of(log: &KeyLog, moment: AsOf<'_>) -> Result<Option<Message>> {
    if matches!(moment, AsOf::Checkpoint(it) if it.topic_id() != log.layout.file.id()) {
        let text = "the checkpoint belongs to another topic, or to a deleted one of the same name";
        return Err(log.layout.invalid(text));
    }
    let values = log.tables.iter().filter_map(|table| value_in(log, table, moment).transpose());
    let mut values = values.collect::<Result<Vec<_>>>().map_err(|error| log.root_cause(error))?;
    if values.len() > 1 { Err(log.layout.ambiguous(&values)) } else { Ok(values.pop()) }
}

fn value_in(log: &KeyLog, table: &[PinnedQueue], moment: AsOf<'_>) -> Result<Option<Message>> {
    let ago = match moment {
        AsOf::Time(time) => Some(log.now.wall().saturating_sub(time).max(0)),
        AsOf::Checkpoint(_) => None,
    };
    let later_from = ago.map(|ago| log.now.aged_before(ago as u64, Trust::Reported));
    let (mut question, mut candidate) = (Question { log, cuts: Vec::new(), later_from }, None);
    for queue in table {
        let (view, first) = (queue.view(), log.layout.file.nodes[queue.index].first_offset);
        let end = match moment {
            AsOf::Time(_) => view.slice().appended_before(later_from.unwrap_or_default())?,
            // A reader who has begun a queue has finished its ancestors.
            AsOf::Checkpoint(_) if question.cuts.iter().any(|cut| !cut.offsets.is_empty()) => {
                view.end
            }
            AsOf::Checkpoint(checkpoint) => match checkpoint.get(queue.log().number) {
                Some(position) => {
                    log::offset_reached(queue.log(), &view.version.log, view.end, &position)?
                }
                None => first,
            },
        };
        candidate = log.revisions(queue, end)?.next()?.map(|found| (queue, found));
        let start = candidate.as_ref().map_or(first, |(_, found)| found.offset + 1);
        question.cuts.push(Cut { queue, offsets: start..end });
        if candidate.is_some() {
            break;
        }
    }
    if ago != Some(0) && !question.is_settled(candidate.is_some())? {
        let text = "compaction or retention may have removed the value that the key had then; \
                    history.versions and history.ms keep more";
        return Err(log.layout.dir.error(ErrorKind::HistoryLost, text));
    }
    let Some((queue, found)) = candidate else { return Ok(None) };
    let (slice, offset) = (queue.view().slice(), found.offset);
    let is_live = found.record().is_live(|deadline| {
        let Some(ago) = ago else { return Ok(false) };
        let trust = if ago == 0 { Trust::Visible } else { Trust::Reported };
        let left = slice
            .starting_at(offset)
            .first()?
            .map(|it| log.now.time_left(deadline, it.time, trust));
        Ok(left.is_some_and(|left| left <= -ago))
    })?;
    Ok(is_live.then(|| found.into_message(queue.log().number)))
}

impl Cut<'_> {
    fn count(&self, offsets: Range<u64>) -> Result<u64> {
        self.queue.view().slice().within(offsets).count()
    }

    fn is_trimmed(&self) -> bool {
        self.queue.view().slice().start > self.offsets.start
    }

    fn removals(&self) -> Option<&Removals> {
        self.queue.view().version.log.manifest.removals.as_ref()
    }
}

impl Question<'_> {
    /// Whether no message of the key can have been removed from within the cuts.
    fn is_settled(&self, has_candidate: bool) -> Result<bool> {
        let cuts = || self.cuts.iter().filter(|cut| !cut.offsets.is_empty());
        if cuts().any(Cut::is_trimmed) {
            return Ok(false);
        }
        let is_whole = |all, cut: &Cut<'_>| {
            let Range { start, end } = cut.offsets;
            Ok(all && cut.count(start..end)? == end - start)
        };
        // Counting may read two batches, so it goes last.
        Ok(self.was_all_replaced()?
            || self.is_among_versions(has_candidate)?
            || cuts().try_fold(true, is_whole)?)
    }

    /// Where the successors of all that was removed from the cuts' queues are, in those queues.
    /// `None` if some are in a queue that this copy of the topic does not have yet.
    fn successors(&self) -> Option<Vec<(&Cut<'_>, Successors)>> {
        let layout: &Layout = &self.log.layout;
        let mut all = Vec::new();
        for (number, successors) in
            self.cuts.iter().filter_map(Cut::removals).flat_map(|it| &it.successors)
        {
            let index = layout.index_of(*number)?;
            let cut = self.cuts.iter().find(|cut| cut.queue.index == index);
            all.extend(cut.map(|cut| (cut, *successors)));
        }
        Some(all)
    }

    /// Whether all of a queue below offset `end` came before the moment. None of it was appended
    /// after `time`.
    fn is_before(&self, cut: &Cut<'_>, end: u64, time: u64) -> Result<bool> {
        let is_empty = end <= self.log.layout.file.nodes[cut.queue.index].first_offset;
        let is_old = self.later_from.is_none_or(|later| time < later);
        Ok(is_empty
            || (end <= cut.offsets.end && (is_old || cut.count(end - 1..cut.offsets.end)? != 0)))
    }

    /// Whether every message that was removed had been replaced before the moment.
    fn was_all_replaced(&self) -> Result<bool> {
        let is_known = self.cuts.iter().all(|cut| cut.removals().is_some());
        let Some(successors) = self.successors().filter(|_| is_known) else { return Ok(false) };
        successors
            .iter()
            .try_fold(true, |all, (cut, it)| Ok(all && self.is_before(cut, it.end, it.time)?))
    }

    /// Whether the key has so few messages after the moment that the one before them was kept.
    fn is_among_versions(&self, has_candidate: bool) -> Result<bool> {
        // A follower may have copied over a gap whose successor has not come yet.
        let has_arrived = |(cut, it): &(&Cut<'_>, Successors)| it.end <= cut.queue.view().end;
        let Some(successors) = self.successors().filter(|all| all.iter().all(has_arrived)) else {
            return Ok(false);
        };
        // With a trim, or a tombstone that was dropped since, all of the key may have gone.
        for cut in self.cuts.iter().filter(|_| !has_candidate) {
            let dropped_to = cut.queue.view().version.log.watermarks.tombstones_dropped_to;
            if cut.is_trimmed() || !self.is_before(cut, dropped_to, u64::MAX)? {
                return Ok(false);
            }
        }
        let kept = |cut: &Cut<'_>| match cut.removals() {
            Some(removals) if removals.versions_from <= cut.offsets.start => removals.versions,
            _ => 1,
        };
        let mut left = self.cuts.iter().map(kept).min().unwrap_or(1);
        for cut in &self.cuts {
            let due = successors.iter().filter(|(of, _)| of.queue.index == cut.queue.index);
            let due_below = due.map(|(_, it)| it.tombstones_end).max().unwrap_or(0);
            let mut revisions = self.log.revisions(cut.queue, u64::MAX)?;
            while let Some(later) = revisions.next()?.filter(|it| it.offset >= cut.offsets.end) {
                left -= 1;
                if left == 0 || (later.record().is_tombstone() && later.offset < due_below) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// Gives the queue at `index` a bound on what was removed from it, if it has none and keeps history.
/// Until then a read of its past can be proved only by its offsets.
pub(super) fn bound_unknown_removals(layout: &Layout, index: usize) -> Result<()> {
    let log = &layout.logs[index];
    let has_all = || log.leads() || log.ends.has_children();
    if log.current().manifest.removals.is_some() || !log.config().keeps_history() || !has_all() {
        return Ok(());
    }
    log.commit(|edit| {
        // This runs under the manifest's lock, so a removal either came before or will add itself.
        let (view, now) = (log.written_view()?, log.env().time.current());
        let has_gaps = view.slice().count()? != view.end.saturating_sub(view.slice().start);
        let queues =
            [index].into_iter().chain(layout.descendants(index)).map(|it| &layout.logs[it]);
        let ends = queues.map(|log| (log.number, log.ends.written(), now));
        let bound = if has_gaps { Removals::any_below(view.end, ends) } else { Removals::NONE };
        edit.state.removals.get_or_insert(bound);
        Ok(())
    })
}
