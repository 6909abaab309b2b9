//! From trouble back to a working store.

use std::collections::BTreeSet;

use lastword::{Offsets, Queue, Result};

use super::step::{Action, Aftermath, Change, Ending};
use super::world::World;

impl World {
    pub(super) fn close(&mut self) -> Result<()> {
        let store = self.store().clone();
        self.drop_store();
        let faults = self.disk.counts().faults;
        store.close()?;
        // On a full disk it syncs what it cannot recover, and the next open may still skip.
        let unfinished = self.recovery_put_off && self.disk.counts().faults != faults;
        if !self.is_dead() {
            for log in self.topics.values_mut().flat_map(|topic| topic.logs.values_mut()) {
                (log.durable, log.relaxed) = (log.end, log.relaxed && unfinished);
            }
        }
        Ok(())
    }

    pub(super) fn recover(&mut self, aftermath: &Aftermath) {
        // An append would write over what maintenance has left for the audit to judge.
        if self.store.is_some() && !self.is_dead() && !self.excuses.maintained {
            // A topic whose handle can be had is there for good.
            if let Some((name, Change::Create(_))) = self.undecided
                && self.topic(name).is_ok()
            {
                self.decide();
            }
            for append in &aftermath.appends {
                // It was made up before the action, which may have sealed its queue.
                let sealed = |name, queue| {
                    self.topics
                        .get(name)
                        .is_some_and(|it| it.open_queues().all(|open| open != queue))
                };
                if !matches!(append, Action::Append(name, Some(queue), _) if sealed(name, *queue)) {
                    _ = self.perform(append);
                }
            }
        }
        self.end(aftermath.ending);
        if aftermath.evict {
            self.held.clear();
            self.disk.evict_cache();
            self.excuses.lost_cache = true;
        }
        for &trouble in &aftermath.relapses {
            self.excuses.may_skip |= self.under(Some(trouble), Self::attempt_recovery);
        }
        if self.setup.capacity.is_some() {
            self.excuses.may_skip |= self.under(None, Self::attempt_recovery);
        }
        // The last attempt must succeed, so it has all the room that it needs.
        let (opens_afresh, capacity) = (self.needs_restart(), self.setup.capacity.take());
        self.under(None, Self::attempt_recovery);
        self.setup.capacity = capacity;
        self.excuses.lost_cache |= self.power_cuts_seen != self.disk.counts().power_cuts;
        self.power_cuts_seen = self.disk.counts().power_cuts;
        self.excuses.may_skip |= self.excuses.lost_cache || !self.setup.boot_id;

        // A part of a batch that nobody waits for shows at the next sync, as does a tombstone of
        // expiry whose outcome is unknown.
        let expiry_in_doubt = (self.excuses.maintained || self.excuses.made_room)
            && self.any_queue(|it| it.end < it.written);
        if expiry_in_doubt || self.topics.values().any(|topic| topic.has_doubts()) {
            self.store().flush().unwrap();
        }
        self.decide();
        if opens_afresh {
            self.recovery_put_off = self.any_queue(|ends| ends.synced < ends.end);
        }
        let has_restarted = self.excuses.restarted;
        self.observe_producers();
        self.audit();
        let is_absent = self.check_whole() == Some(false);
        self.resolve_member(!is_absent);
        self.check_tables();
        self.check_commits();
        self.check_ledger();
        // A recovery that was put off removes its strays when it is done.
        if opens_afresh && !self.recovery_put_off {
            self.check_no_strays();
        }
        if self.repeat_request(has_restarted) {
            self.observe_producers();
            self.audit();
            self.check_tables();
            self.check_ledger();
        }
    }

    fn end(&mut self, ending: Ending) {
        match ending {
            Ending::Reopen if self.undecided.is_none() => return,
            Ending::Reopen | Ending::Close => {}
            Ending::Kill => self.disk.kill(),
            Ending::PowerCut(keep) => self.disk.cut_power(keep),
            Ending::Remount(keep) => self.disk.remount(keep),
        }
        self.drop_store();
    }

    fn drop_store(&mut self) {
        self.held.clear();
        self.audiences.values_mut().for_each(|audience| audience.open.clear());
        self.mirrors.clear();
        self.store = None;
    }

    fn needs_restart(&self) -> bool {
        self.store.is_none() || self.is_dead()
    }

    fn attempt_recovery(&mut self) -> Result<()> {
        if self.needs_restart() {
            self.drop_store();
            self.excuses.restarted = true;
            self.excuses.may_skip |= std::mem::take(&mut self.marks_torn);
            return self.open();
        }
        for name in self.store().topic_names()? {
            self.store().topic(&name)?.queues()?.iter().try_for_each(Queue::reopen)?;
        }
        self.store().groups().map(drop)
    }

    fn any_queue(&self, holds: impl Fn(Offsets) -> bool) -> bool {
        let topics = self.store().topic_names().unwrap().into_iter();
        let queues = topics.flat_map(|name| self.store().topic(&name).unwrap().queues().unwrap());
        queues.map(|queue| queue.offsets().unwrap()).any(holds)
    }

    fn check_no_strays(&self) {
        let stats = self.topics.keys().flat_map(|name| self.topic(name).unwrap().stats().unwrap());
        let listed = stats.flat_map(|stats| stats.segments).map(|segment| segment.file);
        let listed: BTreeSet<_> = listed.map(|file| std::path::Path::new("/").join(file)).collect();
        for file in self.disk.files().iter().filter(|file| file.starts_with("/var/data/topics")) {
            let is_segment =
                file.extension().is_some_and(|ending| ending == "seg" || ending == "idx");
            let is_stray = is_segment && !listed.contains(&file.with_extension("seg"));
            assert!(!is_stray && !file.to_string_lossy().contains(".tmp"), "{file:?} is left over");
        }
    }
}
