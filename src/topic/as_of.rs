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
use crate::format::removals::{Bound, Removals, Successors};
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
    let is_value = candidate.as_ref().is_some_and(|(_, found)| !found.record().is_tombstone());
    if ago != Some(0) && !question.is_settled(is_value)? {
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
    /// Whether no message of the key that would change the answer can have been removed from within
    /// the cuts. `is_value` says whether the candidate is one.
    fn is_settled(&self, is_value: bool) -> Result<bool> {
        let cuts = || self.cuts.iter().filter(|cut| !cut.offsets.is_empty());
        if cuts().any(Cut::is_trimmed) {
            return Ok(false);
        }
        if let Some(successors) = self.successors()
            && (self.precede(&successors, |it| it.all)?
                || self.is_among_versions(&successors, is_value)?)
        {
            return Ok(true);
        }
        // Counting may read two batches, so it goes last.
        cuts().try_fold(true, |all, cut| {
            let Range { start, end } = cut.offsets;
            Ok(all && cut.count(start..end)? == end - start)
        })
    }

    /// Where the successors of all that was removed from the cuts' queues are, in those queues.
    /// `None` if that is not known, or some are in a queue that this copy does not have yet.
    fn successors(&self) -> Option<Vec<(&Cut<'_>, Successors)>> {
        let mut all = Vec::new();
        for cut in &self.cuts {
            for (number, successors) in &cut.removals()?.successors {
                let index = self.log.layout.index_of(*number)?;
                let cut = self.cuts.iter().find(|cut| cut.queue.index == index);
                all.extend(cut.map(|cut| (cut, *successors)));
            }
        }
        Some(all)
    }

    /// Whether all of a queue up to a bound came before the moment.
    fn is_before(&self, cut: &Cut<'_>, Bound { end, time }: Bound) -> Result<bool> {
        let is_empty = end <= self.log.layout.file.nodes[cut.queue.index].first_offset;
        let is_old = self.later_from.is_none_or(|later| time < later);
        Ok(is_empty
            || (end <= cut.offsets.end && (is_old || cut.count(end - 1..cut.offsets.end)? != 0)))
    }

    /// Whether some of the successors all came before the moment.
    fn precede(
        &self,
        all: &[(&Cut<'_>, Successors)],
        some: fn(&Successors) -> Bound,
    ) -> Result<bool> {
        all.iter()
            .try_fold(true, |precede, (cut, it)| Ok(precede && self.is_before(cut, some(it))?))
    }

    /// Whether the key has so few messages after the moment that the one before them was kept.
    fn is_among_versions(
        &self,
        successors: &[(&Cut<'_>, Successors)],
        is_value: bool,
    ) -> Result<bool> {
        // A follower may have copied over a gap whose successor has not come yet.
        let has_arrived = |(cut, it): &(&Cut<'_>, Successors)| it.all.end <= cut.queue.view().end;
        if !successors.iter().all(has_arrived) || !self.precede(successors, |it| it.unknown)? {
            return Ok(false);
        }
        // With a trim, or a tombstone that was dropped since, all of the key's values may have gone.
        for cut in self.cuts.iter().filter(|_| !is_value) {
            let end = cut.queue.view().version.log.watermarks.tombstones_dropped_to;
            if cut.is_trimmed() || !self.is_before(cut, Bound { end, time: u64::MAX })? {
                return Ok(false);
            }
        }
        let versions = self.cuts.iter().filter_map(Cut::removals).map(|it| it.versions).min();
        let mut left =
            if self.precede(successors, |it| it.early)? { versions.unwrap_or(1) } else { 1 };
        for cut in &self.cuts {
            let due = successors.iter().filter(|(of, _)| of.queue.index == cut.queue.index);
            let due_below = due.map(|(_, it)| it.tombstones_end).max().unwrap_or(0);
            let mut revisions = self.log.revisions(cut.queue, u64::MAX)?;
            while let Some(later) = revisions.next()?.filter(|it| it.offset >= cut.offsets.end) {
                left = left.saturating_sub(1);
                if left == 0 || (later.record().is_tombstone() && later.offset < due_below) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// Gives the queue at `index` a bound on what was removed from it, if it has none. Until then a read
/// of its past can be proved only by its offsets.
pub(super) fn bound_unknown_removals(layout: &Layout, index: usize) -> Result<()> {
    let log = &layout.logs[index];
    // A follower's leader may have removed messages for successors that have yet to come.
    let has_all = |index: usize| layout.has_children[index] || layout.logs[index].leads();
    let queues = || [index].into_iter().chain(layout.descendants(index));
    if log.current().manifest.removals.is_some() || !queues().all(has_all) {
        return Ok(());
    }
    log.commit(|edit| {
        // This runs under the manifest's lock, so a removal either came before or will add itself.
        let (view, time) = (log.written_view()?, log.env().time.current());
        let has_gaps = view.slice().count()? != view.end.saturating_sub(view.slice().start);
        let logs = queues().map(|index| &layout.logs[index]);
        let ends = logs.map(|log| (log.number, Bound { end: log.ends.written(), time }));
        edit.state.removals.get_or_insert(if has_gaps {
            Removals::unknown(ends)
        } else {
            Removals::NONE
        });
        Ok(())
    })
}
