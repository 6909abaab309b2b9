//! A topic's share of the store's background work.

use std::ops::ControlFlow;
use std::time::Duration;

use super::TopicInner;
use super::layout::Layout;
use crate::compaction::{
    self, Aim, Chore, CompactionProgress, CompactionReport, Driver, Effort, Member,
};
use crate::error::{ErrorKind, Result};
use crate::queue::{IndexWork, Log};

/// A queue that has had no append for this long has its index brought up to date.
const IDLE_MILLIS: u64 = 500;

/// Does `work` for each item, whatever becomes of the others, and returns the first error.
fn each<T>(items: impl IntoIterator<Item = T>, work: impl FnMut(T) -> Result<()>) -> Result<()> {
    items.into_iter().map(work).fold(Ok(()), Result::and)
}

/// Removes the files that compaction has given up or that retention has passed.
fn release_files(log: &Log, inherits: bool) -> Result<()> {
    let swept = log.sweep_if_unattended();
    swept.and(if inherits { Ok(()) } else { compaction::apply_retention(log) })
}

impl TopicInner {
    /// The part of upkeep that frees space and needs none. Upkeep meets and shows any failure.
    pub(crate) fn release_files(&self) {
        let Ok(layout) = self.layout() else { return };
        for (member, inherits) in layout.members.iter().zip(Self::inherits(&layout)) {
            _ = member.log.failure().is_none() && release_files(&member.log, inherits).is_ok();
        }
    }

    /// Writes the tombstones of all that has expired. Upkeep meets and shows any failure.
    pub(crate) fn expire_all(&self) {
        let sound = self.members().into_iter().filter(|member| member.log.failure().is_none());
        sound.for_each(|member| _ = self.expire(&member.log));
    }

    /// Its queues, grouped as they are compacted.
    pub(crate) fn families(&self) -> Vec<Vec<std::sync::Arc<Member>>> {
        self.layout().map(|layout| layout.current_families()).unwrap_or_default()
    }

    /// Drops all below `offset` in one of its queues. While space is low, that also frees the
    /// trimmed front of a segment, whose failure shows in the queue's health.
    pub(crate) fn trim(&self, member: &std::sync::Arc<Member>, offset: u64) -> Result<()> {
        member.log.trim(offset)?;
        if self.dir.env.is_space_low() {
            let pace = &mut |_| self.control.check(std::slice::from_ref(member), false);
            _ = compaction::reclaim_trimmed(member, pace);
        }
        Ok(())
    }

    /// While space is low, frees in all queues what is cheap to free, before any needs room.
    fn reclaim_if_low(&self, stopped: &mut dyn FnMut() -> bool) -> Result<CompactionReport> {
        let mut report = CompactionReport::default();
        if self.dir.env.is_space_low() {
            let (_hurry, aim) = (self.control.hurry(), Aim::all(Effort::Profitable));
            self.release_files();
            compaction::reclaim(&self.families(), aim, &self.control, stopped, &mut report)?;
        }
        Ok(report)
    }

    /// Rolls by age, expires, applies retention, and finishes what an error left undone.
    pub(crate) fn upkeep(&self) -> Result<()> {
        let Ok(layout) = self.layout() else { return Ok(()) };
        let inherits = Self::inherits(&layout);
        each(layout.members.iter().zip(inherits), |(member, inherits)| {
            member.attempt(Chore::Upkeep, || self.keep_up(&member.log, inherits))
        })
    }

    /// For each queue, whether an ancestor still holds messages.
    pub(crate) fn inherits(layout: &Layout) -> Vec<bool> {
        layout.inherits(|index| {
            layout.members[index].log.offsets().is_ok_and(|offsets| {
                offsets.start >= offsets.written
                    || layout.members[index].log.current().segments.is_empty()
            })
        })
    }

    /// What frees space comes first, since the rest may need it.
    fn keep_up(&self, log: &Log, inherits: bool) -> Result<()> {
        let released = release_files(log, inherits);
        log.list_segments();
        released.and(log.settle_late()).and(log.roll_if_old()).and(self.expire(log))
    }

    /// Whether an erasure deadline is drawing near in any queue.
    pub(crate) fn erasure_is_due(&self) -> bool {
        let sound = |member: &std::sync::Arc<Member>| member.trouble().is_none();
        let due = |member: &std::sync::Arc<Member>| {
            compaction::erasure_is_due(std::slice::from_ref(member)).unwrap_or(false)
        };
        self.config().max_compaction_lag.is_some()
            && self.members().iter().any(|member| sound(member) && due(member))
    }

    /// How often background work must look at it to meet its deadlines.
    pub(crate) fn round(&self) -> Duration {
        let config = self.config();
        config
            .max_compaction_lag
            .map_or(Duration::MAX, |most| (most - config.min_compaction_lag) / 8)
    }

    pub(crate) fn update_indexes(&self) -> Result<()> {
        let now = self.dir.env.stamp();
        let waits = |member: &Member| member.is_awaited() || member.is_racing();
        each(self.members().iter().filter(|member| !waits(member)), |member| {
            let last_time =
                member.log.current().segments.last().map_or(0, |last| last.summary().last_time);
            let work = if now.saturating_sub(last_time) >= IDLE_MILLIS {
                IndexWork::CatchUp
            } else {
                IndexWork::Routine
            };
            let pace = &mut |_| self.control.check(std::slice::from_ref(member), waits(member));
            member.attempt(Chore::Index, || member.log.update_index(work, pace))
        })
    }

    pub(crate) fn compact_if_due(
        &self,
        driver: Driver,
        report: &mut CompactionReport,
    ) -> Result<()> {
        let Ok(layout) = self.layout() else { return Ok(()) };
        each(layout.current_families(), |family| {
            let ancestors = &|number| layout.ancestors(number as usize);
            *report += compaction::compact_if_due(&family, ancestors, &self.control, driver)?;
            Ok(())
        })
    }

    /// Expires, applies retention and compacts all that the settings allow.
    pub(crate) fn compact(
        &self,
        progress: &mut dyn FnMut(CompactionProgress) -> ControlFlow<()>,
    ) -> Result<CompactionReport> {
        self.dir.env.check_writable()?;
        let layout = self.layout()?;
        let begun =
            CompactionProgress { done: 0, total: 2 * compaction::stored_bytes(&layout.members) };
        let mut report = self.reclaim_if_low(&mut || progress(begun).is_break())?;
        let kept_up = each(layout.members.iter().enumerate(), |(index, member)| {
            let inherits = layout.has_lineage() && Self::inherits(&layout)[index];
            member.record(Chore::Upkeep, || {
                member.log.as_compactor(Log::sync).and(self.keep_up(&member.log, inherits))
            })
        });
        // A survey reads everything, and the rewrite reads it again.
        let work = |family: &[std::sync::Arc<Member>]| -> u64 {
            let versions = family.iter().map(|member| member.log.current());
            versions
                .map(|version| {
                    version.segments.iter().map(|segment| 2 * segment.summary().len).sum::<u64>()
                })
                .sum()
        };
        let layout = self.layout()?;
        let ancestors = &|number| layout.ancestors(number as usize);
        let families: Vec<_> =
            layout.current_families().into_iter().map(|family| (work(&family), family)).collect();
        let (total, mut done) = (families.iter().map(|(work, _)| work).sum(), 0);
        let mut failure = kept_up.err();
        for (work, family) in families {
            let end = done + work;
            let mut advance = |bytes: u64| {
                done = end.min(done.saturating_add(bytes));
                progress(CompactionProgress { done, total })
            };
            match compaction::compact_now(&family, ancestors, &self.control, &mut advance) {
                Ok(part) => report += part,
                Err(error)
                    if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Closed) =>
                {
                    return Err(error);
                }
                Err(error) => _ = failure.get_or_insert(error),
            }
            _ = advance(u64::MAX);
        }
        failure.map_or(Ok(report), Err)
    }
}
