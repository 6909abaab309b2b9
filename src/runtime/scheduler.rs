//! The store's pending background jobs, by deadline.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use event_listener::{Event, EventListener};

use crate::clock::Clock;
use crate::sync::Mutex;

/// The delay of a job that only an event will start.
pub(crate) const NEVER: Duration = Duration::MAX;

/// Each kind has workers of its own, so that a long compaction delays no sync and no expiry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum JobKind {
    Flush,
    /// Short work: retention, expiry, rolling by age, and removing obsolete files.
    Maintain,
    Index,
    Compact,
    /// Moving what all queues share into their own files.
    Writeback,
}

/// What a job works on. Among jobs with one deadline, this is also their order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Subject {
    Store,
    Journal,
    Memtables,
    Transactions,
    /// A topic's full name, and the number of one of its queues.
    Queue(Arc<str>, u32),
    /// Every consumer group, after something has happened that may change all their deadlines.
    AllGroups,
    Group(Arc<str>),
}

/// A job is a kind and a subject. It is pending at most once, with its earliest deadline.
pub(crate) struct Scheduler {
    pub(super) clock: Arc<dyn Clock>,
    kinds: [(Mutex<PendingJobs>, Event); 5],
}

#[derive(Default)]
struct PendingJobs {
    by_deadline: BTreeSet<(Duration, Subject)>,
    by_subject: HashMap<Subject, Duration>,
}

impl PendingJobs {
    fn due_by(&self, until: Duration) -> impl Iterator<Item = Subject> {
        let due = self.by_deadline.iter().take_while(move |(deadline, _)| *deadline <= until);
        due.map(|(_, subject)| subject.clone())
    }

    fn remove(&mut self, subject: &Subject) {
        if let Some((subject, deadline)) = self.by_subject.remove_entry(subject) {
            self.by_deadline.remove(&(deadline, subject));
        }
    }
}

impl Scheduler {
    pub(crate) fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, kinds: Default::default() }
    }

    /// Has a job run after `delay`, or sooner if that was asked before.
    pub(crate) fn schedule(&self, kind: JobKind, subject: &Subject, delay: Duration) {
        self.schedule_at(kind, subject, self.clock.elapsed().saturating_add(delay));
    }

    /// Has a job run as if it had been due for `waited` already. So it goes ahead of newer work,
    /// but cannot starve older work. [`NEVER`] puts it first.
    pub(crate) fn schedule_overdue(&self, kind: JobKind, subject: &Subject, waited: Duration) {
        self.schedule_at(kind, subject, self.clock.elapsed().saturating_sub(waited));
    }

    fn schedule_at(&self, kind: JobKind, subject: &Subject, deadline: Duration) {
        let (jobs, changed) = &self.kinds[kind as usize];
        let mut jobs = jobs.lock();
        if jobs.by_subject.get(subject).is_some_and(|earlier| *earlier <= deadline) {
            return;
        }
        jobs.remove(subject);
        jobs.by_subject.insert(subject.clone(), deadline);
        jobs.by_deadline.insert((deadline, subject.clone()));
        drop(jobs);
        if deadline != NEVER {
            changed.notify_additional(1);
        }
    }

    pub(super) fn cancel(&self, subject: &Subject) {
        self.kinds.iter().for_each(|(jobs, _)| jobs.lock().remove(subject));
    }

    /// Takes up to `limit` jobs that are due within `lookahead` from now, earliest first.
    pub(crate) fn take(&self, kind: JobKind, lookahead: Duration, limit: usize) -> Vec<Subject> {
        let until = self.clock.elapsed().saturating_add(lookahead);
        let mut jobs = self.kinds[kind as usize].0.lock();
        let due: Vec<_> = jobs.due_by(until).take(limit).collect();
        due.iter().for_each(|subject| jobs.remove(subject));
        due
    }

    /// The jobs that are due within `lookahead` from now. They stay pending.
    pub(crate) fn peek(&self, kind: JobKind, lookahead: Duration) -> Vec<Subject> {
        let until = self.clock.elapsed().saturating_add(lookahead);
        self.kinds[kind as usize].0.lock().due_by(until).collect()
    }

    /// Fires when a job of this kind is added or brought forward.
    pub(crate) fn listen(&self, kind: JobKind) -> EventListener {
        self.kinds[kind as usize].1.listen()
    }

    /// Blocks until the next job of this kind is due, or `listener` fires.
    pub(crate) fn wait(&self, kind: JobKind, listener: EventListener) {
        let next = self.kinds[kind as usize].0.lock().by_deadline.first().map(|first| first.0);
        self.clock.wait(listener, next.unwrap_or(NEVER));
    }

    pub(crate) fn wake_workers(&self) {
        self.kinds.iter().for_each(|(_, changed)| _ = changed.notify(usize::MAX));
    }
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use super::*;
    use crate::sim::SimClock;

    #[test]
    fn a_job_is_pending_once_with_its_earliest_deadline() {
        let (clock, seconds) = (SimClock::new(), Duration::from_secs);
        let scheduler = Scheduler::new(clock.shared());
        let [a, b, c] = [0, 1, 2].map(|number| Subject::Queue("t".into(), number));
        for (subject, delay) in [(&a, 5), (&b, 3), (&a, 2), (&b, 4), (&c, 1)] {
            scheduler.schedule(JobKind::Index, subject, seconds(delay));
        }
        scheduler.cancel(&c);
        assert_eq!(scheduler.take(JobKind::Index, seconds(1), 9), []);
        clock.advance(seconds(3));
        scheduler.schedule_overdue(JobKind::Index, &Subject::Store, NEVER);
        assert_eq!(scheduler.take(JobKind::Compact, NEVER, 9), []);
        assert_eq!(scheduler.take(JobKind::Index, Duration::ZERO, 9), [Subject::Store, a, b]);
        assert_eq!(scheduler.take(JobKind::Index, NEVER, 9), []);
    }

    #[test]
    fn overdue_jobs_go_first_in_turn_and_starve_no_other() {
        let (clock, seconds) = (SimClock::new(), Duration::from_secs);
        let scheduler = Scheduler::new(clock.shared());
        let [a, b, c, ordinary] = [0, 1, 2, 3].map(|number| Subject::Queue("t".into(), number));
        clock.advance(seconds(100));
        scheduler.schedule(JobKind::Compact, &ordinary, Duration::ZERO);
        // Each job takes a second, after which all three are overdue again.
        let next = |_| {
            for subject in [&a, &b, &c] {
                scheduler.schedule_overdue(JobKind::Compact, subject, seconds(3));
            }
            clock.advance(seconds(1));
            scheduler.take(JobKind::Compact, Duration::ZERO, 1).remove(0)
        };
        let order: Vec<_> = (0..7).map(next).collect();
        assert!(order.iter().eq([&a, &b, &c, &a, &b, &c, &ordinary]), "{order:?}");
    }
}
