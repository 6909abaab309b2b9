//! Running the scheduler's jobs: on a worker, or on the thread of a host that calls `maintain`.

use std::sync::Arc;
use std::time::Duration;

use super::{StoreInner, journal, space};
use crate::compaction::{CompactionReport, Driver};
use crate::error::Result;
use crate::format::transaction::TransactionId;
use crate::fs::{Flusher, TimelineFile};
use crate::journal::{Retire, Retirement};
use crate::log;
use crate::queue::QueueInner;
use crate::runtime::{JobKind, NEVER, Subject};
use crate::sync::Mutex;
use crate::time::Now;
use crate::topic;

/// Runs jobs of one kind, whatever becomes of each, and returns the first error.
pub(super) fn run(
    store: &StoreInner,
    kind: JobKind,
    subjects: &[Subject],
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<()> {
    if kind == JobKind::Flush {
        let queues: Vec<_> = subjects.iter().filter_map(|it| find_queue(store, it)).collect();
        let logs = queues.iter().map(|it| &it.log).filter(|it| !it.health.has_failed());
        let flushed = log::flush(&logs.collect::<Vec<_>>());
        if subjects.contains(&Subject::Transactions) {
            store.transactions.advance_commits();
        }
        return flushed;
    }
    let run_one = |subject: &Subject| match subject {
        Subject::Store if kind == JobKind::Compact => {
            *report += space::reclaim_if_due(store);
            Ok(())
        }
        Subject::Store => tick(store),
        Subject::Journal => {
            journal::retire(store, Retirement::begin(&store.commit.journal), Retire::Due)
        }
        Subject::Memtables => {
            store.memtables.run(store);
            Ok(())
        }
        Subject::Queue(name, number) => {
            let Some(topic) = store.find_topic(name) else { return Ok(()) };
            let done = topic::jobs::run(&topic, *number, kind, driver, report);
            // Whatever can make a group miss a delete leads to a maintenance job in its topic.
            if kind == JobKind::Maintain { done.and(store.groups.check_topic(name)) } else { done }
        }
        Subject::Transactions => store.transactions.maintain(),
        Subject::AllGroups => store.groups.maintain_all(),
        Subject::Group(name) => store.groups.maintain(name),
    };
    subjects
        .iter()
        .take_while(|_| !store.control.is_stopping())
        .map(run_one)
        .fold(Ok(()), Result::and)
}

/// Does all that is due on the caller's thread. Jobs that only wait for more changes to collect
/// count as due, so that this sees everything that happened before the call.
pub(crate) fn maintain(store: &StoreInner) -> Result<CompactionReport> {
    let (env, mut report) = (&store.dir.env, CompactionReport::default());
    let mut run_due = |kind| {
        let lookahead =
            if kind == JobKind::Flush { Duration::ZERO } else { env.tuning.job_interval };
        let mut due = env.scheduler.take(kind, lookahead, usize::MAX);
        // The tick goes last, so that it measures the space that the queues have freed.
        due.sort_by_key(|subject| kind == JobKind::Maintain && *subject == Subject::Store);
        run(store, kind, &due, Driver::Host, &mut report)
    };
    store.monitor.check(store);
    env.blocking.run_waiting();
    use JobKind::{Compact, Flush, Index, Maintain, Writeback};
    let done = [Flush, Maintain, Writeback, Index, Compact, Index].map(&mut run_due);
    env.status.flush(env);
    done.into_iter().fold(Ok(()), Result::and).map(|()| report)
}

/// The one periodic job. It looks at what changes without any event: the clock and the free space.
fn tick(store: &StoreInner) -> Result<()> {
    let env = &store.dir.env;
    env.scheduler.schedule(JobKind::Maintain, &Subject::Store, env.tuning.job_interval);
    let saved = TimelineFile::save_if_due(&store.dir);
    // What changed queues have written is no longer free, so it must count as stored by now.
    let changed = env.scheduler.peek(JobKind::Maintain, env.tuning.job_interval);
    changed.iter().filter_map(|it| find_queue(store, it)).for_each(|queue| queue.report_bytes());
    env.space.update_allowance();
    env.space.schedule_reclaiming_if_due();
    // Low space lifts the throttle, and a pass that sleeps there holds up the reclaiming.
    store.control.wake();
    store.monitor.check(store);
    env.status.flush(env);
    saved
}

/// What all jobs' deadlines and decisions were last based on.
#[derive(Default)]
pub(super) struct ClockAndSpaceMonitor(Mutex<Option<Observed>>);

struct Observed {
    now: Now,
    /// How far append time is ahead of the scheduler's timer, which stands still in a suspend.
    skew_ms: i64,
    is_space_low: bool,
}

impl ClockAndSpaceMonitor {
    /// Schedules all queues and groups if the clock jumped, or space became or ceased to be low.
    pub(super) fn check(&self, store: &StoreInner) {
        let (env, now) = (&store.dir.env, store.dir.env.now());
        let skew_ms = now.append_time() as i64 - env.clock.elapsed().as_millis() as i64;
        let (is_space_low, mut last) = (env.space.was_low(), self.0.lock());
        let is_same = |last: &Observed| {
            now.has_same_timeline(&last.now)
                && is_space_low == last.is_space_low
                && skew_ms.abs_diff(last.skew_ms) < env.tuning.job_interval.as_millis() as u64 / 2
        };
        if !last.as_ref().is_some_and(is_same) {
            let is_first = last.replace(Observed { now, skew_ms, is_space_low }).is_none();
            drop(last);
            if !is_first {
                store.commit.journal.erase_soon();
            }
            store.for_each_queue(|queue| queue.log.jobs.schedule_all());
            store.groups.schedule_all();
            store.transactions.schedule_all();
        }
    }
}

fn find_queue(store: &StoreInner, subject: &Subject) -> Option<Arc<QueueInner>> {
    let Subject::Queue(topic, number) = subject else { return None };
    store.find_topic(topic)?.queue(*number).ok()
}

impl Flusher for StoreInner {
    fn flush_next(&self) -> bool {
        let (env, next) = (&self.dir.env, self.dir.env.scheduler.take(JobKind::Flush, NEVER, 1));
        // The writer may hold locks that a commit takes, and commits free no unsynced bytes.
        if next == [Subject::Transactions] {
            let has_flushed = self.flush_next();
            env.decisions.advance_commits_soon();
            return has_flushed;
        }
        // Another queue's failure is its own, and shows in its health.
        _ = run(self, JobKind::Flush, &next, Driver::Host, &mut CompactionReport::default());
        !next.is_empty()
    }

    fn flush_memtables(&self) {
        self.memtables.make_room(self);
    }

    fn finish_commit(&self, id: TransactionId) {
        self.transactions.finish_commit(id);
    }

    fn retire_journal(&self) {
        // The writer syncs in place if this fails, and the background tries again.
        if let Some(retirement) = Retirement::try_begin(&self.commit.journal) {
            _ = journal::retire(self, retirement, Retire::Due);
        }
    }
}
