//! Retiring the journal's files, which takes a sync of each queue that they hold.

use std::collections::HashSet;
use std::sync::Arc;

use super::StoreInner;
use crate::config::TopicId;
use crate::error::Result;
use crate::journal::{Retire, Retirement};
use crate::log::{Log, with_writeback_ahead};
use crate::topic::catalog::Catalog;

/// The store's logs at one moment.
pub(super) struct KnownLogs {
    logs: Vec<Arc<Log>>,
    /// If so, any other queue that the journal holds was deleted.
    is_complete: bool,
}

impl KnownLogs {
    pub(super) fn of(store: &StoreInner) -> Self {
        let mut logs = Vec::new();
        let is_complete =
            store.catalog.collect_logs(&mut logs) & store.internal.collect_logs(&mut logs);
        Self { logs, is_complete }
    }

    /// Syncs the queues with these ids in place, and returns those that still need the journal.
    pub(super) fn sync(mut self, ids: HashSet<u64>) -> HashSet<u64> {
        self.logs.retain(|log| ids.contains(&log.queue_id));
        let mut needed = if self.is_complete { HashSet::new() } else { ids };
        self.logs.iter().for_each(|log| _ = needed.remove(&log.queue_id));
        let logs = with_writeback_ahead(&self.logs, |log| log);
        needed.extend(logs.filter(|log| !log.leave_journal()).map(|log| log.queue_id));
        needed
    }
}

pub(super) fn retire(store: &StoreInner, retirement: Retirement<'_>, which: Retire) -> Result<()> {
    // After the close, the directory may be another process's.
    if store.dir.env.read_only || store.control.is_stopping() {
        return Ok(());
    }
    let retired = retirement.run(which, |ids| KnownLogs::of(store).sync(ids));
    retired.inspect_err(|error| tracing::warn!(%error, "the journal keeps its files for now"))
}

/// Removes all that the journal holds.
pub(super) fn erase(store: &StoreInner) -> Result<()> {
    retire(store, Retirement::begin(&store.commit.journal), Retire::All)
}

/// Runs `remove`, which removes values from `logs`, and then sees that the journal has none.
pub(crate) fn erase_after<T>(
    store: &StoreInner,
    logs: &[Arc<Log>],
    remove: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let removed = remove()?;
    if !logs.is_empty() {
        store.commit.wait_for_round();
    }
    erase_if_held(store, logs);
    Ok(removed)
}

fn erase_if_held(store: &StoreInner, logs: &[Arc<Log>]) {
    if store.commit.journal.holds_any(logs.iter().map(|log| log.queue_id)) {
        // The background tries again.
        _ = erase(store);
    }
}

/// [`erase_after`] for `delete`, which deletes `logs` themselves.
pub(crate) fn erase_after_deleting(
    store: &StoreInner,
    logs: &[Arc<Log>],
    delete: impl FnOnce() -> Result<()>,
) -> Result<()> {
    delete()?;
    store.commit.wait_for_round();
    store.commit.journal.forget_queues(logs.iter().map(|log| log.queue_id));
    erase_if_held(store, logs);
    Ok(())
}

/// Deletes a topic, and sees that the journal has nothing of it.
pub(crate) fn delete_topic(
    store: &StoreInner,
    catalog: &Catalog,
    name: &str,
    id: Option<TopicId>,
) -> Result<()> {
    let delete = || catalog.delete(name, id);
    match catalog.find(name).and_then(|topic| topic.logs()) {
        Ok(logs) => erase_after_deleting(store, &logs, delete),
        // It will not open, so any queue in the journal may be one of its own.
        Err(_) => delete().map(|()| _ = erase(store)),
    }
}
