//! The one commit point: every change to a queue's files is one replacement of its manifest.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::retire::Erasure;
use super::sync::give_back_slack;
use super::{Log, Version, View};
use crate::error::{ErrorKind, Outcome, Result};
use crate::format::append_history::AppendHistory;
use crate::format::manifest::{self, Manifest, ManifestState, Watermarks};
use crate::format::segment::{SegmentHeader, SegmentId, SegmentOrigin};
use crate::segment::{LogSlice, Segment, SegmentBuilder};
use crate::sync::Ordering;

/// A queue as it is about to be committed.
pub(crate) struct Edit {
    pub facts: ManifestState,
    pub sealed: Vec<Arc<Segment>>,
    /// Only someone who keeps writers and syncs out may change these.
    pub open: Vec<Arc<Segment>>,
    /// Whether the queue is to end at `sealed_end`, with the high watermark of these facts.
    pub moves_ends: bool,
    /// One of `sealed` that is only the front of the segment that it was.
    shortened: Option<Arc<Segment>>,
}

impl Log {
    /// Commits what `change` makes of the queue, shows it to readers, and only then removes the
    /// files that it gave up. After an error whose outcome is unknown, the queue has failed.
    pub(crate) fn commit(&self, change: impl FnOnce(&mut Edit) -> Result<()>) -> Result<()> {
        self.commit_holding(&mut self.facts.lock(), change)?;
        self.sweep()
    }

    /// The same for one who holds `facts`, and who sweeps afterwards.
    pub(super) fn commit_holding(
        &self,
        facts: &mut ManifestState,
        change: impl FnOnce(&mut Edit) -> Result<()>,
    ) -> Result<()> {
        self.env().check_writable()?;
        self.failure().map_or(Ok(()), Err)?;
        let was_unlisted = self.unlisted.swap(false, Ordering::AcqRel);
        let committed = self.try_commit(facts, change);
        match &committed {
            Err(error) if error.outcome() == Outcome::Unknown => _ = self.fail(error),
            Err(_) => _ = self.unlisted.fetch_or(was_unlisted, Ordering::AcqRel),
            Ok(()) => {}
        }
        committed
    }

    fn try_commit(
        &self,
        facts: &mut ManifestState,
        change: impl FnOnce(&mut Edit) -> Result<()>,
    ) -> Result<()> {
        let stable = self.stable_view()?;
        let before = &*stable.version;
        let mut edit = self.begin_edit(facts, before);
        let replayed = self.replay(&mut edit.facts.history, &before.segments, stable.end);
        change(&mut edit)?;
        let kept: HashSet<SegmentId> =
            edit.sealed.iter().chain(&edit.open).map(|segment| segment.id).collect();
        let gone: Vec<_> =
            before.segments.iter().filter(|segment| !kept.contains(&segment.id)).cloned().collect();
        // Damage that hides batches from the ledger stops only a commit that would destroy them.
        // One that moves the ends reads for itself all that it keeps.
        let unread = |segment: &Arc<Segment>| {
            segment.summary().has_append_history && segment.summary().end > edit.facts.history.end
        };
        let is_shortened = |old: &&Arc<Segment>| edit.shortened.iter().any(|it| it.id == old.id);
        let mut losing = gone.iter().chain(before.segments.iter().filter(is_shortened)).peekable();
        let loses = losing.peek().is_some();
        if losing.any(unread) && !edit.moves_ends {
            replayed?;
        }
        let horizon = self.producer_horizon();
        edit.facts.history.producers.expire_before(horizon);
        edit.facts.history.producers.evict_down_to(self.config().producer_id_max);
        let waiting = || stable.unerased_since().unwrap_or_else(|_| stable.oldest_time());
        let since = loses.then(waiting).flatten().unwrap_or(edit.facts.time);
        let erasure = Erasure { below: before.horizons.fully_compacted_to, since };
        let manifest = edit.manifest();
        if edit.facts.rewrites != facts.rewrites {
            // A manifest must never reach the disk before the names of the files that it lists.
            self.dir.sync().map_err(|error| self.fail(&error))?;
        }
        // Panicking from here on could leave the disk ahead of what is in memory.
        let _unwinding = FailOnPanic(self);
        self.dir
            .replace(manifest::FILE_NAME, &manifest.encode())
            .map_err(|error| error.context(&self.dir.owner))?;

        self.generation.store(edit.facts.generation, Ordering::Release);
        self.marks.update(|marks| {
            marks.generation = edit.facts.generation;
            marks.end = if edit.moves_ends { edit.facts.sealed_end } else { marks.end };
        });
        self.show(&edit, before, gone, erasure);
        let mut writer = self.writer.lock();
        writer.ledger.producers.expire_before(horizon);
        writer.ledger.producers.evict_down_to(self.config().producer_id_max);
        let fenced = writer.torn.take_if(|torn| torn.id.sequence < edit.facts.open_sequence);
        drop(writer);
        fenced.iter().for_each(|segment| give_back_slack(segment));
        *facts = edit.facts;
        Ok(())
    }

    fn begin_edit(&self, facts: &ManifestState, version: &Version) -> Edit {
        // A sync may be sealing segments just now, so each is asked only once.
        let count = version.segments.iter().take_while(|segment| segment.is_sealed()).count();
        let (sealed, open) = version.segments.split_at(count);
        let mut facts = facts.clone();
        facts.generation += 1;
        facts.time = self.env().stamp();
        (facts.open_sequence, facts.sealed_end) = match open.first() {
            Some(first) => (first.id.sequence, first.base),
            None => (version.next_sequence, version.end()),
        };
        if let Some(replica) = &mut facts.replica {
            replica.high_watermark = self.committed();
        }
        Edit {
            facts,
            sealed: sealed.to_vec(),
            open: open.to_vec(),
            moves_ends: false,
            shortened: None,
        }
    }

    /// Publishes a committed edit, with any segments that appends have begun since `before`.
    fn show(&self, edit: &Edit, before: &Version, gone: Vec<Arc<Segment>>, erasure: Erasure) {
        let (facts, ledger) = (&edit.facts, Arc::new(edit.facts.history.clone()));
        // Whoever holds this sees no version without the files that it gave up.
        let mut retired = self.retired.lock();
        self.publish(|version| {
            if version.fault.is_some() {
                return;
            }
            let begun = version.segments.split_off(before.segments.len());
            version.segments = edit.sealed.iter().chain(&edit.open).cloned().chain(begun).collect();
            version.next_sequence = version.next_sequence.max(facts.open_sequence);
            if !gone.is_empty()
                || edit.shortened.is_some()
                || version.rewrites != facts.rewrites
                || version.horizons.log_start != facts.watermarks.log_start
            {
                version.removals += 1;
                version.keys.clear_memtable();
                self.context.changes.fetch_add(1, Ordering::SeqCst);
            }
            (version.floor, version.rewrites, version.horizons) =
                (facts.sealed_end, facts.rewrites, facts.watermarks);
            version.losses.clone_from(&facts.losses);
            version.tombstone_bound = facts.replica.and_then(|replica| replica.tombstone_bound);
            version.copied.clone_from(&facts.leader_deletes_applied);
            version.ledger = ledger;
            if let Some(replica) = facts.replica.filter(|_| edit.moves_ends) {
                for end in [&self.written, &self.acknowledged, &self.synced] {
                    end.store(facts.sealed_end, Ordering::Release);
                }
                self.high_watermark.store(replica.high_watermark, Ordering::Release);
            }
        });
        retired.add_segments(gone, erasure);
        edit.shortened.iter().for_each(|front| retired.add_end(front, erasure));
        if before.horizons.log_start != facts.watermarks.log_start {
            self.context.trimmed.notify(usize::MAX);
        }
    }

    /// Lists new and newly sealed segments in the manifest, unless someone else is committing.
    /// Recovery finds them anyway, so nothing waits for this and no failure matters.
    pub(crate) fn list_segments(&self) {
        if self.unlisted.load(Ordering::Acquire)
            && let Some(mut facts) = self.facts.try_lock()
            && let Err(error) = self.commit_holding(&mut facts, |_| Ok(()))
        {
            tracing::debug!(%error, "new segments are not listed yet");
        }
    }

    /// Starts a segment to stand in for others from offset `base` on.
    pub(crate) fn start_rewrite(
        &self,
        sequence: u64,
        base: u64,
        origin: SegmentOrigin,
    ) -> Result<SegmentBuilder> {
        let id = SegmentId { sequence, rewrite: self.rewrites.fetch_add(1, Ordering::AcqRel) + 1 };
        let (salt, generation) =
            (self.dir.disk().random(), self.generation.load(Ordering::Acquire));
        let header = SegmentHeader { queue_id: self.identity, id, salt, base, generation, origin };
        SegmentBuilder::new(&self.dir, header, self.config().compression)
    }

    /// Drops everything below `offset`, which is synced and committed.
    pub(crate) fn trim(&self, offset: u64) -> Result<()> {
        let version = self.stable_view()?.version;
        let passed = |segment: &Arc<Segment>| segment.summary().end <= offset;
        for segment in version.open().iter().filter(|segment| passed(segment)) {
            self.seal_segment(segment)?;
        }
        if offset <= version.horizons.log_start && !version.segments.first().is_some_and(passed) {
            return Ok(());
        }
        self.commit(|edit| {
            edit.facts.watermarks.log_start = edit.facts.watermarks.log_start.max(offset);
            edit.sealed.retain(|segment| !passed(segment));
            Ok(())
        })?;
        tracing::info!(queue = self.dir.owner, start = offset, "trimmed a queue");
        Ok(())
    }

    /// Commits `outputs` in place of the neighbouring sealed segments `inputs`, if those are still
    /// there and no other rewrite has come between. Otherwise the outputs are removed. A `front`
    /// of the first input stays before them.
    pub(crate) fn replace(
        &self,
        inputs: &[Arc<Segment>],
        front: Option<&Arc<Segment>>,
        outputs: &[Arc<Segment>],
        advance: impl FnOnce(&mut Watermarks),
    ) -> Result<()> {
        let committed = self.commit_holding(&mut self.facts.lock(), |edit| {
            let first = edit
                .sealed
                .iter()
                .position(|segment| inputs.first().is_some_and(|first| first.id == segment.id));
            let first = first.unwrap_or(0);
            let present = edit.sealed.get(first..first + inputs.len());
            let unchanged = present
                .is_some_and(|present| present.iter().zip(inputs).all(|(a, b)| Arc::ptr_eq(a, b)));
            // The key index tells old files from new by their numbers, so those commit in order.
            if !unchanged || outputs.iter().any(|output| output.id.rewrite <= edit.facts.rewrites) {
                return Err(self.overtaken());
            }
            edit.sealed
                .splice(first..first + inputs.len(), front.into_iter().chain(outputs).cloned());
            edit.shortened = front.cloned();
            edit.facts.rewrites =
                outputs.last().map_or(edit.facts.rewrites, |last| last.id.rewrite);
            let bound = edit.facts.replica.and_then(|replica| replica.tombstone_bound);
            let allowed = bound
                .map_or(u64::MAX, |bound| bound.max(edit.facts.watermarks.tombstones_dropped_to));
            advance(&mut edit.facts.watermarks);
            // The host may have lowered its bound since the rewrite began.
            if edit.facts.watermarks.tombstones_dropped_to > allowed {
                return Err(self.overtaken());
            }
            Ok(())
        });
        if committed.as_ref().is_err_and(|error| error.outcome() == Outcome::NotWritten) {
            outputs.iter().for_each(|output| output.remove_files());
        }
        committed.and_then(|()| self.sweep_gently())
    }

    /// Brings a ledger up to `end` from the batches' headers.
    pub(super) fn replay(
        &self,
        ledger: &mut AppendHistory,
        segments: &[Arc<Segment>],
        end: u64,
    ) -> Result<()> {
        let most_producers = self.config().producer_id_max;
        ledger.producers.evict_down_to(most_producers);
        let rest = LogSlice { all_segments: segments, start: ledger.end, end };
        for segment in rest.segments().iter().filter(|segment| segment.summary().has_append_history)
        {
            LogSlice { all_segments: std::slice::from_ref(segment), ..rest }.for_each_batch(
                |cursor, place| {
                    let header = &place.header;
                    if header.end() <= end {
                        let stored =
                            header.host_value_len.map(|_| cursor.read_raw(&place)).transpose()?;
                        ledger.apply(
                            header,
                            stored.and_then(|stored| {
                                header.host_value(&stored[header.header_len.into()..])
                            }),
                        );
                        ledger.producers.evict_down_to(most_producers);
                    }
                    Ok(ControlFlow::<()>::Continue(()))
                },
            )?;
        }
        ledger.end = ledger.end.max(end);
        Ok(())
    }

    fn overtaken(&self) -> crate::Error {
        self.dir
            .error(ErrorKind::Interrupted, "its segments changed while they were being rewritten")
    }

    /// `error`, unless it is about a file of `view` that a commit has removed since.
    pub(crate) fn unless_overtaken(&self, view: &View, error: crate::Error) -> crate::Error {
        let has = |version: &Version| {
            error.damage().is_some_and(|damage| {
                version.segments.iter().any(|segment| segment.file.path() == damage.file)
            })
        };
        if has(&view.version) && !has(&self.current()) { self.overtaken() } else { error }
    }
}

impl Edit {
    fn manifest(&self) -> Manifest {
        Manifest {
            state: self.facts.clone(),
            sealed: self.sealed.iter().map(|segment| segment.meta(segment.summary())).collect(),
            open: self.open.first().and_then(|segment| Some(segment.meta(segment.synced()?))),
        }
    }
}

struct FailOnPanic<'a>(&'a Log);

impl Drop for FailOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail(&crate::Error::new(ErrorKind::Panicked, "a commit panicked"));
        }
    }
}
