//! Loading and saving the store's timeline. Each function takes the store's own directory.

use super::Dir;
use crate::error::Result;
use crate::format::DecodeError;
use crate::format::timeline::{FILE_NAME, Timeline};
use crate::sync::{Mutex, rank};
use crate::time::TimelineOrigin;

#[derive(Default)]
pub(crate) struct TimelineFile {
    /// Held while the timeline is saved. It is true once this process has let go of the store.
    closed: Mutex<bool, rank::Timeline>,
}

impl TimelineFile {
    /// Continues the stored timeline. `origin` says what the store holds if there is none.
    pub(crate) fn load(store: &Dir, origin: TimelineOrigin) -> Result<()> {
        let time = &store.env.time;
        match read(store)? {
            Some(Ok(timeline)) => time.resume(timeline),
            Some(Err(damage)) => {
                tracing::warn!(%damage, "the store's timeline is damaged, and begins anew");
                time.reset(TimelineOrigin::Lost);
            }
            None => time.reset(origin),
        }
        if store.env.read_only {
            time.expose_unsaved_step();
        }
        Ok(())
    }

    /// In a read-only store, takes over the timeline of the process that writes it.
    pub(crate) fn refresh(store: &Dir) -> Result<()> {
        read(store)?.into_iter().flatten().for_each(|timeline| store.env.time.resume(timeline));
        Ok(())
    }

    /// Saves the timeline if it has a new period, or elapsed time that a power cut must not lose.
    pub(crate) fn save_if_due(store: &Dir) -> Result<()> {
        Self::save(store, || store.env.time.timeline_to_save())
    }

    /// Saves the timeline if that is worth a write, and then never saves it again.
    pub(crate) fn close(store: &Dir) -> Result<()> {
        let saved = Self::save(store, || store.env.time.timeline_worth_saving());
        *store.env.timeline.closed.lock() = true;
        saved
    }

    #[cold]
    fn save(store: &Dir, due: impl FnOnce() -> Option<Timeline>) -> Result<()> {
        let closed = store.env.timeline.closed.lock();
        if let Some(timeline) = due() {
            // After the close, the queues refuse whatever is stamped with an unsaved period.
            if !*closed && !store.env.read_only {
                store.replace(FILE_NAME, &timeline.encode())?;
            }
            store.env.time.mark_saved(timeline);
        }
        Ok(())
    }
}

fn read(store: &Dir) -> Result<Option<Result<Timeline, DecodeError>>> {
    match store.read(FILE_NAME)?.map(|bytes| Timeline::decode(&bytes)) {
        Some(Err(error)) if error.is_unsupported() => {
            Err(store.decode_error(FILE_NAME, None, &error))
        }
        decoded => Ok(decoded),
    }
}
