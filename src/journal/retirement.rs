//! Freeing the journal's files once their queues' segments are synced, and erasing what they held.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::file::{ActiveFile, ClosedFile};
use super::{FrameError, Journal};
use crate::error::{ErrorKind, IoContext, Result};
use crate::format::journal::{FrameBuilder, JournalFileId};
use crate::fs::{Cleanup, Dir, Priority, Purpose, free_blocks};
use crate::runtime::NEVER;
use crate::sync::MutexGuard;

/// Which files a retirement takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Retire {
    /// Those that are closed, or all if their erasure is due.
    Due,
    /// All, and it erases what they hold.
    All,
}

/// The right to retire files, which one thread has at a time.
pub(crate) struct Retirement<'a> {
    journal: &'a Journal,
    _lock: MutexGuard<'a, ()>,
}

impl<'a> Retirement<'a> {
    pub(crate) fn begin(journal: &'a Journal) -> Self {
        Self { journal, _lock: journal.retiring.lock() }
    }

    pub(crate) fn try_begin(journal: &'a Journal) -> Option<Self> {
        Some(Self { journal, _lock: journal.retiring.try_lock()? })
    }

    /// Retires files, and schedules the next retirement. `sync` syncs the segments of the queues
    /// with the given ids, and returns the ids of those that still need the journal.
    pub(crate) fn run(
        self,
        mut which: Retire,
        sync: impl FnOnce(HashSet<u64>) -> HashSet<u64>,
    ) -> Result<()> {
        let (journal, env) = (self.journal, &self.journal.dir.env);
        let mut state = journal.state.lock();
        if state.erase_at.is_some_and(|deadline| deadline <= env.clock.elapsed()) {
            which = Retire::All;
        }
        if which == Retire::All {
            let open = [state.active.take(), state.spare.take()].into_iter().flatten();
            state.closed.extend(open.map(|file| Arc::new(file.close())));
            state.erase_at = None;
        }
        let files = state.closed.clone();
        let mut queues: HashSet<_> = files.iter().flat_map(|file| &file.queues).copied().collect();
        queues.retain(|id| !state.deleted.contains(id));
        drop(state);

        let needed = if queues.is_empty() { queues } else { sync(queues) };
        let retired = self.retire(files, &needed, which).and(journal.dir.retry_cleanups());

        let mut state = journal.state.lock();
        state.deleted = state.deleted.iter().copied().filter(|id| state.holds(*id)).collect();
        if which == Retire::All && retired.is_ok() {
            state.unerased.clear();
        } else if which == Retire::All {
            state.erase_at = Some(env.clock.elapsed());
        }
        let left = |deadline: Duration| deadline.saturating_sub(env.clock.elapsed());
        journal.schedule(state.erase_at.filter(|_| retired.is_ok()).map_or(NEVER, left));
        if !state.closed.is_empty() || retired.is_err() {
            journal.schedule(env.tuning.job_interval);
        }
        retired
    }

    fn retire(
        &self,
        mut files: Vec<Arc<ClosedFile>>,
        needed: &HashSet<u64>,
        which: Retire,
    ) -> Result<()> {
        let (journal, dir) = (self.journal, &self.journal.dir);
        // While the manifest cannot be replaced, each try would leave more copies behind.
        let abandoned: Vec<_> = files.extract_if(.., |file| file.is_abandoned()).collect();
        if !abandoned.is_empty() && !files.is_empty() {
            self.retire(abandoned, needed, which)?;
        } else {
            files.extend(abandoned);
        }
        let (mut copies, mut copied) = (Vec::new(), Ok(()));
        files.retain(|file| {
            if file.queues.is_disjoint(needed) {
                return true;
            }
            if file.is_retained && file.queues.is_subset(needed) {
                return false;
            }
            let copy = self.copy_needed(file, needed).map(|copy| copies.push(copy));
            copy.map_err(|error| copied = Err(error)).is_ok()
        });
        if files.is_empty() {
            return copied;
        }
        // A queue's recovery may be reading a file that was copied, so its bytes must stay.
        let is_idle = |file: &ClosedFile| file.queues.is_disjoint(needed);
        let spare = self.pick_spare(files.iter().filter(|file| is_idle(file)), which);
        let removed: Vec<_> = files.iter().map(|file| file.id).collect();
        let added = copies.iter().map(|copy| copy.id).chain(spare.as_ref().map(|spare| spare.id));
        let committed = journal.manifest.commit(dir, &removed, &added.collect::<Vec<_>>());

        let mut state = journal.state.lock();
        if committed.is_err() {
            // The manifest may list the copies, so they go the way of all others.
            state.closed.extend(copies.into_iter().map(|copy| Arc::new(copy.abandoned())));
            return committed;
        }
        state.closed.retain(|file| !removed.contains(&file.id));
        state.closed.extend(copies.into_iter().map(Arc::new));
        if let Some(index) = spare.as_ref().and_then(|spare| position_of(&files, spare.id)) {
            state.unerased.extend(&files.swap_remove(index).queues);
            state.spare = spare;
        }
        drop(state);
        let remove = |file: Arc<ClosedFile>| match is_idle(&file) {
            true => remove_and_free(dir, file),
            false => dir.discard(&file.id.file_name(), Cleanup::Delete),
        };
        files.into_iter().map(remove).fold(copied, Result::and)
    }

    /// One of `files` under a new salt, if the journal needs a spare one.
    fn pick_spare<'f>(
        &self,
        files: impl Iterator<Item = &'f Arc<ClosedFile>>,
        which: Retire,
    ) -> Option<ActiveFile> {
        let (state, dir) = (self.journal.state.lock(), &self.journal.dir);
        let is_wanted = state.is_writable && state.spare.is_none() && which == Retire::Due;
        let reusable = files.filter_map(|file| Some((file.reusable?, file)));
        let (allocated, file) = reusable.max_by_key(|(len, _)| *len).filter(|_| is_wanted)?;
        let id = JournalFileId { salt: dir.disk().random(), ..file.id };
        Some(ActiveFile::empty(id, file.file.clone(), allocated))
    }

    /// A new file with what `file` has for the `needed` queues, so that a queue that has failed
    /// keeps no other queue's values from being erased.
    fn copy_needed(&self, file: &ClosedFile, needed: &HashSet<u64>) -> Result<ClosedFile> {
        let dir = &self.journal.dir;
        let (contents, mut frame) = (file.contents(dir)?, FrameBuilder::default());
        let mut copy =
            ActiveFile::create(dir, self.journal.manifest.next_id(dir), Purpose::Records)?;
        let mut write = |frame: &mut FrameBuilder| match copy.write(dir, frame) {
            Ok(()) => Ok(()),
            Err(FrameError::SyncFailed(error) | FrameError::Unavailable(Some(error))) => Err(error),
            Err(_) => Err(dir.error(ErrorKind::Io, "a file of its journal cannot be copied")),
        };
        let copied = file.queues.intersection(needed).try_for_each(|queue_id| {
            contents.for_each_piece(dir, *queue_id, |entry, bytes| {
                frame.add(entry).copy_from_slice(bytes);
                let is_full = frame.data_len() >= dir.env.tuning.journal_frame_bytes;
                if is_full { write(&mut frame) } else { Ok(()) }
            })
        });
        let copied = copied.and_then(|()| write(&mut frame));
        copied.inspect_err(|_| _ = dir.discard(&copy.id.file_name(), Cleanup::Delete))?;
        Ok(copy.close().retained())
    }
}

fn position_of(files: &[Arc<ClosedFile>], id: JournalFileId) -> Option<usize> {
    files.iter().position(|file| file.id.number == id.number)
}

fn remove_and_free(dir: &Dir, closed: Arc<ClosedFile>) -> Result<()> {
    let (name, file) = (closed.id.file_name(), closed.file.clone());
    drop(closed);
    dir.discard(&name, Cleanup::Delete)?;
    let len = file.len().io_context("read", &dir.path.join(name))?;
    if len >= dir.env.tuning.async_delete_min_bytes && !dir.env.space.was_low() {
        free_blocks(&dir.env, file, Priority::Foreground);
    }
    Ok(())
}
