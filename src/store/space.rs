//! Making room when the disk runs low, in the background or for a writer that is stalled.
//!
//! A stalled writer does the work itself unless another thread is doing it, so the behaviour is the
//! same with and without background threads.

use super::{StoreInner, journal};
use crate::compaction::{self, Admission, CompactionReport, ReclaimGoal, ReclaimLevel};
use crate::error::{Error, ErrorKind, Result};
use crate::fs::{Purpose, Reclaimer, Shortage};
use crate::queue::QueueInner;
use crate::topic::jobs;

/// Recounts the bytes of all segments, and returns them.
fn measure_space(store: &StoreInner) -> u64 {
    store.for_each_queue(QueueInner::report_bytes);
    store.dir.env.space.update_allowance()
}

/// The background job that frees what is cheap to free while space is low.
pub(super) fn reclaim_if_due(store: &StoreInner) -> CompactionReport {
    let (space, mut report) = (&store.dir.env.space, CompactionReport::default());
    let is_done = || !space.is_reclaiming_due();
    if space.is_reclaiming_due()
        && let Admission::Granted { _guards } = store.control.enter_exclusive(&is_done)
    {
        let goal = ReclaimGoal {
            level: ReclaimLevel::Profitable,
            spare: (Purpose::Data, space.reclaim_target()),
        };
        // It is stopped only by a pause or a close.
        if reclaim(store, goal, &mut report).is_ok() {
            space.record_reclaimed();
        }
    }
    report
}

fn reclaim(store: &StoreInner, goal: ReclaimGoal, report: &mut CompactionReport) -> Result<()> {
    let families: Vec<_> =
        store.topics().iter().flat_map(|topic| topic.last_layout().families()).collect();
    let stopped = &mut || store.control.is_suspended();
    let done = compaction::reclaim(&families, goal, &store.control, stopped, report);
    measure_space(store);
    done
}

/// Frees space by ever costlier steps until the shortage is over, and returns whether it is. If
/// compaction is refused, as while it is paused, the other steps are still tried.
fn free_space(store: &StoreInner, shortage: Shortage, may_compact: bool) -> bool {
    let env = &store.dir.env;
    let (purpose, bytes) = match shortage {
        Shortage::Bytes(purpose, bytes) => (purpose, bytes),
        Shortage::Unexplained => (Purpose::Data, u64::MAX),
    };
    let _earmark = (bytes != u64::MAX).then(|| env.space.earmark(bytes));
    let stored = measure_space(store);
    let is_over = || match shortage {
        Shortage::Bytes(..) => env.space.spare_bytes(purpose) >= bytes,
        Shortage::Unexplained => measure_space(store) < stored,
    };
    let compact = |level, more: u64| {
        let goal = ReclaimGoal { level, spare: (purpose, bytes.saturating_add(more)) };
        if may_compact {
            _ = reclaim(store, goal, &mut CompactionReport::default());
        }
    };
    // With threads the background does the rest, while the writer goes on.
    let has_threads = store.control.config().compaction_threads != 0;
    let more = if has_threads { env.space.step() } else { env.space.reclaim_target() };
    _ = journal::erase(store);
    env.io_worker.cancel();
    store.topics().iter().for_each(|topic| jobs::free_all_files(&topic.last_layout()));
    let steps: [&dyn Fn(); 4] = [
        &|| compact(ReclaimLevel::Profitable, more),
        &|| store.for_each_queue(|queue| _ = queue.log.lock_appender().release_preallocated()),
        &|| compact(ReclaimLevel::Exhaustive, env.space.step() / 2),
        &|| store.for_each_queue(|queue| _ = queue.index.lock_runs().drop_outdated_runs()),
    ];
    steps.iter().any(|free| {
        free();
        // The write would first have to refill the reserve.
        env.space.reserve.refill();
        is_over()
    })
}

impl Reclaimer for StoreInner {
    fn make_room(&self, shortage: Shortage) -> Result<()> {
        let (env, control) = (&self.dir.env, &self.control);
        let others_made_room = || match shortage {
            Shortage::Bytes(purpose, bytes) => env.space.available_bytes(purpose) >= bytes,
            Shortage::Unexplained => false,
        };
        // Whether the shortage is over, and whether compaction could run.
        let attempt = || match control.enter_exclusive(&others_made_room) {
            Admission::NotNeeded => (true, true),
            Admission::Granted { _guards } => (free_space(self, shortage, true), true),
            Admission::Refused => (free_space(self, shortage, false), false),
        };
        let (is_over, may_compact) = attempt();
        control.check(&[], false)?;
        if is_over {
            return Ok(());
        }
        // Expired values are garbage only once they have tombstones. Those may have to wait for
        // room themselves, so they are written between attempts, and only on behalf of data.
        if may_compact && matches!(shortage, Shortage::Bytes(Purpose::Data, _)) {
            self.topics().iter().for_each(|topic| jobs::expire_all(topic));
            if attempt().0 {
                return Ok(());
            }
        }
        control.check(&[], false)?;
        let text = if control.is_paused() {
            "compaction is paused: resume it, trim a queue, delete a topic or add space"
        } else {
            "compaction can free no more: delete keys, trim a queue, delete a topic or add space"
        };
        Err(Error::new(ErrorKind::DiskFull, text))
    }
}
