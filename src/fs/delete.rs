//! Deleting and truncating files: retries after a failure, and freeing large files in steps.

use std::io;
use std::sync::Arc;

use event_listener::Event;

use super::{Dir, Env};
use crate::clock::Clock;
use crate::disk::{Access, DeleteRate, File};
use crate::error::{IoContext, Result};

/// What must go of a file whose name is never used again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cleanup {
    Delete,
    TruncateTo(u64),
}

/// Which kind of thread deletes a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    /// The compactor's, which can afford to wait.
    Background,
    /// Perhaps a reader's or a writer's, which must not be kept waiting.
    Foreground,
}

/// The cleanups in one directory that failed. They may hold values that must be erased, so their
/// queue retries them, and shows the failure in its health until that works.
#[derive(Default)]
pub(crate) struct PendingDeletes(parking_lot::Mutex<Vec<(String, Cleanup)>>);

impl Dir {
    /// Deletes or truncates a file now, or else at a later [`Dir::retry_cleanups`].
    pub(crate) fn discard(&self, name: &str, cleanup: Cleanup) -> Result<()> {
        self.clean_up(name, cleanup).inspect_err(|_| {
            self.pending_deletes.0.lock().push((name.into(), cleanup));
            self.jobs.iter().for_each(|jobs| jobs.notify());
        })
    }

    /// The lock is held throughout, so that nothing is truncated once it has been forgotten.
    pub(crate) fn retry_cleanups(&self) -> Result<()> {
        let mut pending = self.pending_deletes.0.lock();
        while let Some((name, cleanup)) = pending.first() {
            self.clean_up(name, *cleanup).map_err(|error| error.context(&self.owner))?;
            pending.remove(0);
        }
        Ok(())
    }

    /// Gives up, because the directory is about to be recovered afresh, or is no longer ours.
    pub(crate) fn forget_cleanups(&self) {
        self.pending_deletes.0.lock().clear();
    }

    fn clean_up(&self, name: &str, cleanup: Cleanup) -> Result<()> {
        let Cleanup::TruncateTo(len) = cleanup else { return self.remove(name) };
        let path = self.path.join(name);
        let truncate = |file: Arc<dyn File>| match file.len()? {
            now if now > len => file.set_len(len),
            _ => Ok(()),
        };
        match self.disk().open(&path, Access::Write).and_then(truncate) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            truncated => truncated.io_context("shorten", &path),
        }
    }
}

/// Closes the last descriptor of a large file that was removed. Freeing all its blocks at once can
/// hold up every sync on the device, so beside slow writers it is truncated in steps. The compactor
/// does that itself, which takes no other core and keeps it from getting ahead.
pub(crate) fn free_blocks(env: &Env, file: Arc<dyn File>, priority: Priority) {
    match (env.throttle.delete_rate(), priority) {
        (None, _) => env.io_worker.offer(move || drop(file)),
        (Some(rate), Priority::Foreground) => {
            let clock = env.clock.clone();
            env.io_worker.offer(move || while truncate_step(&*file, rate, &*clock) {});
        }
        (Some(rate), Priority::Background) => {
            while truncate_step(&*file, rate, &*env.clock) {
                env.throttle.maybe_yield();
            }
        }
    }
}

/// Says whether more is left. At the slow rate the device then idles for as long as it was busy.
fn truncate_step(file: &dyn File, rate: DeleteRate, clock: &dyn Clock) -> bool {
    let start = clock.elapsed();
    let more = file.truncate_step(rate);
    if more && rate == DeleteRate::Slow {
        let (now, never) = (clock.elapsed(), Event::new());
        clock.wait(never.listen(), now + (now - start));
    }
    more
}
