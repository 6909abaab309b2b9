//! The second half of recovery: makes what was found durable, so that the queue can take writes.
//!
//! Nothing is recovered in place. Appending over a cut tail could revive a stale batch behind it,
//! and after a failed sync the cache shows bytes that the disk lacks. So every open segment is
//! sealed, and whatever nothing vouches for is first copied into a new file.

use std::sync::Arc;

use super::Log;
use super::backlog::LOSS_WINDOW;
use super::inspect::Recovery;
use crate::env::Unwanted;
use crate::error::{Damage, Error, ErrorKind, IoContext, Outcome, Result};
use crate::format::manifest::ManifestState;
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::{HEADER_LEN, SegmentId, SegmentOrigin};
use crate::segment::{Segment, SegmentCursor};
use crate::sync::{MutexGuard, Ordering};

/// Copying is put off beyond this many bytes, or beyond this share of what may be unsynced.
const WORTH_PUTTING_OFF: (u64, u64) = (8 << 20, 128);

/// Whether anyone may hold bytes of the segments that are being recovered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Readers {
    /// Then only the unvouched tail is copied, and its old place is cut off.
    None,
    /// Then no file may shrink under them, so a segment with such a tail is copied whole.
    Possible,
    /// They may hold bytes past all that was found, so every open segment is copied whole.
    Ahead,
}

impl Log {
    /// Settles a queue that could not be settled when it was opened, as on a full disk.
    #[inline]
    pub(crate) fn settle_late(&self) -> Result<()> {
        if self.writer.lock().unsettled.is_none() {
            return Ok(());
        }
        self.settle(&mut self.facts.lock(), Readers::Possible)
    }

    /// The right to commit, in a queue that is sound and settled. Only a holder of that right can
    /// unsettle it, so the caller may sync, which would otherwise need the right in order to settle.
    pub(super) fn lock_settled(&self) -> Result<MutexGuard<'_, ManifestState>> {
        let mut facts = self.facts.lock();
        self.settle(&mut facts, Readers::Possible)?;
        self.failure().map_or(Ok(facts), Err)
    }

    /// Whether an open should leave the copying to the background, or to the first write. After a
    /// kill in a relaxed mode there can be much, and readers are no worse off than before it.
    pub(super) fn can_settle_later(&self, facts: &ManifestState) -> bool {
        let unvouched = |segment: &Arc<Segment>| {
            segment.summary().len - segment.synced().map_or(HEADER_LEN, |synced| synced.len)
        };
        let nothing_lost =
            self.writer.lock().unsettled.as_ref().is_some_and(|unsettled| !unsettled.lost);
        let much = WORTH_PUTTING_OFF.0.min(self.context.backlog.limit() / WORTH_PUTTING_OFF.1);
        facts.dirty
            && nothing_lost
            && self.current().open().iter().map(unvouched).sum::<u64>() > much
    }

    /// Puts what could not be settled on the disk where it lies. Nothing vouches for it even then,
    /// so the next open still copies it.
    pub(super) fn sync_unsettled(&self) -> Result<()> {
        for segment in self.current().open() {
            segment
                .file
                .file()
                .and_then(|file| file.sync())
                .io_context("sync", &segment.file.path())?;
        }
        self.dir.sync()
    }

    pub(super) fn settle(&self, facts: &mut ManifestState, readers: Readers) -> Result<()> {
        let Some(unsettled) = self.writer.lock().unsettled.clone() else { return Ok(()) };
        self.failure().map_or(Ok(()), Err)?;
        let (version, end) = (self.current(), self.written());
        let skipped = (unsettled.lost && facts.replica.is_none()).then_some(end..end + LOSS_WINDOW);
        let resume = skipped.as_ref().map_or(end, |skipped| skipped.end);

        let readers = if unsettled.readers_ahead { Readers::Ahead } else { readers };
        if self.env().is_space_low() {
            // The copies may need the room of what a compaction that was cut short has left.
            let is_spent = |id: SegmentId| id.rewrite != 0 || id.sequence < facts.open_sequence;
            let is_spent = |name: &&String| SegmentId::parse(name, ".seg").is_some_and(is_spent);
            let spent: Vec<_> = unsettled.strays.iter().filter(is_spent).cloned().collect();
            self.tidy(&[], &spent);
        }
        let mut sealed = Vec::new();
        let copied = version
            .open()
            .iter()
            .try_for_each(|segment| self.reseat(segment, readers, &mut sealed))
            .map_err(|error| self.unless_evicted(error));
        let committed = copied.and_then(|()| {
            self.commit_holding(facts, |edit| {
                edit.open.clear();
                edit.sealed.extend(sealed.iter().cloned());
                let facts = &mut edit.facts;
                facts.rewrites = sealed
                    .iter()
                    .map(|segment| segment.id.rewrite)
                    .fold(facts.rewrites.max(unsettled.rewrites), u64::max);
                (facts.open_sequence, facts.sealed_end, facts.dirty) =
                    (unsettled.next_sequence, resume, false);
                if skipped.is_some() {
                    facts.record_loss(end);
                }
                Ok(())
            })
        });
        if let Err(error) = committed {
            let copies = sealed.iter().filter(|segment| {
                segment.id.rewrite != 0 && error.outcome() == Outcome::NotWritten
            });
            copies.for_each(|copy| copy.remove_files());
            return Err(error);
        }

        let recovery = Recovery { cut: unsettled.cut, skipped };
        if recovery != Recovery::default() {
            tracing::warn!(queue = self.dir.owner, cut = ?recovery.cut, skipped = ?recovery.skipped, "recovered a queue");
        }
        self.tidy(&sealed, &unsettled.strays);
        let mut writer = self.writer.lock();
        [&self.written, &self.acknowledged, &self.synced]
            .iter()
            .for_each(|at| at.store(resume, Ordering::Release));
        (writer.unsettled, writer.recovery) = (None, Some(recovery));
        // The marks get the new generation, which shows if the manifest ever loses this edit.
        _ = self.begin_marks();
        drop(writer);
        self.notify();
        Ok(())
    }

    /// What an earlier process failed to sync can leave the cache between the inspection and the
    /// copy. That is a failed sync found late, and no damage: a reopen cuts it as a torn tail.
    fn unless_evicted(&self, error: Error) -> Error {
        let unvouched = |damage: &Damage| {
            damage.offsets.as_ref().is_some_and(|offsets| offsets.start >= self.synced())
        };
        if !error.damage().is_some_and(unvouched) {
            return error;
        }
        self.fail(&Error::new(ErrorKind::Io, "messages that were never synced have left the cache"))
    }

    /// Adds to `sealed` what stands for an open segment: itself as far as it is vouched for, and
    /// a synced copy of the rest.
    fn reseat(
        &self,
        segment: &Segment,
        readers: Readers,
        sealed: &mut Vec<Arc<Segment>>,
    ) -> Result<()> {
        let whole = segment.summary();
        let kept = segment.synced().filter(|kept| match readers {
            Readers::None => kept.len > HEADER_LEN,
            Readers::Possible => kept.len > HEADER_LEN && kept.len == whole.len,
            Readers::Ahead => false,
        });
        sealed.extend(kept.map(|kept| Arc::new(Segment::sealed(&self.dir, segment.meta(kept)))));
        let from = kept.as_ref().map_or(segment.first_index_entry(), OffsetIndexEntry::after);
        if u64::from(from.file_pos) == whole.len {
            return Ok(());
        }
        let copy = self.dir.on_reserve(|| {
            let mut copy = self.start_rewrite(
                segment.id.sequence,
                from.offset,
                SegmentOrigin::Recovered { end: 0 },
            )?;
            let mut cursor = SegmentCursor::new(segment, from)?;
            while let Some(place) = cursor.next_header()? {
                copy.add_batch(place.header, cursor.read_raw(&place)?)?;
            }
            copy.finish(whole.end)
        })?;
        sealed.push(copy);
        Ok(())
    }

    /// Removes what the commit made needless.
    fn tidy(&self, sealed: &[Arc<Segment>], strays: &[String]) {
        let cuts = sealed
            .iter()
            .filter(|segment| segment.id.rewrite == 0)
            .map(|segment| segment.truncate_unused());
        let strays = strays.iter().filter(|name| !self.retired.lock().holds(name));
        let remove = |name: &String| match SegmentId::parse(name, ".seg") {
            Some(_) => self.dir.discard(name, Unwanted::All),
            None => self.dir.remove(name),
        };
        for error in cuts.chain(strays.map(remove)).chain([self.sweep()]).filter_map(Result::err) {
            tracing::warn!(%error, "recovery left a file behind");
        }
    }
}
