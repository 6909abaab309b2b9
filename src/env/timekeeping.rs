//! Loading and saving the store's timeline.

use std::sync::Arc;

use super::{Dir, Env};
use crate::error::{Outcome, Result};
use crate::format::timeline::{FILE_NAME, Timeline};
use crate::time::{AppendTime, TimelineOrigin};

impl Env {
    /// Goes on from the stored timeline. `history` says what the store holds if there is none.
    pub(crate) fn load_timeline(self: &Arc<Self>, history: TimelineOrigin) -> Result<()> {
        match self.read_timeline()? {
            Some(Ok(timeline)) => self.time.resume(timeline),
            Some(Err(damage)) => {
                tracing::warn!(%damage, "the store's timeline is damaged, and begins anew");
                self.time.reset(TimelineOrigin::Lost);
            }
            None => self.time.reset(history),
        }
        if self.read_only {
            self.time.expose_unsaved_step();
        }
        Ok(())
    }

    /// Keeps a store that is only read up with the timeline of the process that writes it.
    pub(crate) fn refresh_timeline(self: &Arc<Self>) -> Result<()> {
        self.read_timeline()?.into_iter().flatten().for_each(|timeline| self.time.resume(timeline));
        Ok(())
    }

    fn read_timeline(
        self: &Arc<Self>,
    ) -> Result<Option<Result<Timeline, crate::format::DecodeError>>> {
        let dir = self.root();
        match dir.read(FILE_NAME)?.map(|bytes| Timeline::decode(&bytes)) {
            Some(Err(fault)) if fault.is_unsupported() => {
                Err(dir.undecodable(FILE_NAME, None, &fault))
            }
            decoded => Ok(decoded),
        }
    }

    /// The time for an append. After a step of the clock, it first saves the timeline.
    #[inline]
    pub(crate) fn append_time(self: &Arc<Self>) -> Result<AppendTime> {
        loop {
            if let Some(time) = self.time.append_time() {
                return Ok(time);
            }
            self.check_writable()?;
            self.save_timeline_if_due().map_err(|error| error.with_outcome(Outcome::NotWritten))?;
        }
    }

    /// Saves the timeline if it has a period that the stored one lacks, or time at risk.
    pub(crate) fn save_timeline_if_due(self: &Arc<Self>) -> Result<()> {
        self.save_timeline(|| self.time.timeline_to_save())
    }

    /// Saves how far time has come, if that is worth a write, and then never saves again.
    pub(crate) fn close_timeline(self: &Arc<Self>) -> Result<()> {
        let saved = self.save_timeline(|| self.time.timeline_worth_saving());
        *self.may_save_timeline.lock() = false;
        saved
    }

    #[cold]
    fn save_timeline(self: &Arc<Self>, due: impl FnOnce() -> Option<Timeline>) -> Result<()> {
        let may_save = self.may_save_timeline.lock();
        if let Some(timeline) = due() {
            // Once the store is closed its queues refuse whatever is stamped.
            if *may_save {
                self.root().replace(FILE_NAME, &timeline.encode())?;
            }
            self.time.mark_saved(timeline);
        }
        Ok(())
    }

    /// The store's own directory.
    pub(crate) fn root(self: &Arc<Self>) -> Dir {
        let owner = format!("store {}", self.path.display());
        Dir { env: self.clone(), path: self.path.clone(), owner, topic: None }
    }
}
