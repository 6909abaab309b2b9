//! What must be gone, and what must be synced, once the engine has had its turn.

use std::collections::BTreeSet;

use lastword::{Error, ErrorKind, Outcome, ReadOptions};

use super::content::{Content, serials_in};
use super::oracle::{Log, Place};
use super::step::Name;
use super::world::World;

impl World {
    /// After an explicit compaction, only what the settings protect is left.
    pub(super) fn check_compacted(&mut self, name: Name) {
        let (now, pinned) = (self.now(), self.held.iter().any(|held| held.name == name));
        let (time, oracle) = (&self.time, self.topics.get_mut(name).unwrap());
        let config = oracle.config;
        let is_settled = |&(queue, offset): &Place| oracle.logs[&queue].is_settled(offset);
        for history in oracle.histories().values() {
            let history = &history[..history.partition_point(|(place, _)| is_settled(place))];
            for (index, (place, entry)) in
                history.iter().enumerate().filter(|it| it.1.1.gone.is_none())
            {
                let (superseded, aged) =
                    (index + 1 < history.len(), |age| time.must_have_aged(entry.time, age));
                assert!(
                    superseded
                        || !entry.content.has_expired(now)
                        || time.has_just_started()
                        || oracle.has_undecided(),
                    "{entry:?} at {place:?} has no tombstone"
                );
                let newer: Vec<_> =
                    history[index + 1..].iter().filter(|it| it.1.gone.is_none()).collect();
                let is_outdated = newer.len() >= config.history_versions as usize
                    && time.must_have_aged(newer[0].1.time, config.history);
                let spent =
                    entry.content.is_tombstone() && aged(oracle.tombstone_retention()) && !pinned;
                let is_garbage = match oracle.keeps_history() {
                    true => is_outdated || (spent && !superseded),
                    false => superseded || spent,
                };
                let due = oracle.compacts() && aged(config.min_compaction_lag) && is_garbage;
                assert!(!due, "{entry:?} at {place:?} outlived a compaction at {now}");
            }
        }
        let retention = config.retention.filter(|_| oracle.deletes());
        let cleaned =
            oracle.compacts() && !oracle.keeps_history() && config.min_compaction_lag.is_zero();
        let compacts = oracle.compacts();
        for (queue, log) in &mut oracle.logs {
            let aborted = log.aborted_stored.first().filter(|at| compacts && log.is_settled(**at));
            assert_eq!(aborted, None, "an aborted message in queue {queue} outlived a compaction");
            let mut stable = log.entries.range(..log.last_stable()).map(|(_, entry)| entry);
            let oldest = stable.find(|entry| entry.gone.is_none() && log.parents.is_empty());
            // Expiry comes after retention, and may add a tombstone that is already too old.
            let outlived = |(entry, age): (&super::oracle::Entry, _)| {
                entry.time < now && time.must_have_aged(entry.time, age)
            };
            assert!(
                !oldest.zip(retention).is_some_and(outlived),
                "queue {queue} retains {oldest:?}"
            );
            if cleaned {
                log.clean = log.undecided.keys().next().map_or(log.end, |first| *first);
            }
        }
    }

    /// A write is refused for lack of space only once no superseded message is left that could go.
    pub(super) fn check_no_room_can_be_made(&self, refusal: &Error) {
        // What a part of a batch supersedes is not garbage before that part is synced.
        let is_clear =
            (refusal.kind(), refusal.outcome()) == (ErrorKind::DiskFull, Outcome::NotWritten);
        for (name, oracle) in self.topics.iter().filter(|_| is_clear) {
            let is_free = oracle.compacts()
                && !oracle.keeps_history()
                && oracle.config.min_compaction_lag.is_zero()
                && self.held.iter().all(|held| held.name != *name);
            for queue in self.topic(name).unwrap().queues().unwrap().iter().filter(|_| is_free) {
                let read = queue.read(0, ReadOptions::default().max_bytes(usize::MAX)).unwrap();
                let mut keys = BTreeSet::new();
                let log = &oracle.logs[&queue.number()];
                let mut settled = read.iter().take_while(|it| log.is_settled(it.offset()));
                let repeated = settled.find(|it| it.key().is_some_and(|key| !keys.insert(key)));
                assert!(repeated.is_none(), "{refusal}, though {repeated:?} supersedes a message");
            }
        }
    }

    /// After maintenance, no sync and no erasure is overdue.
    pub(super) fn check_deadlines(&mut self) {
        let (time, elapsed) = (&self.time, self.time.clock.elapsed());
        let mut erased = BTreeSet::new();
        for (name, oracle) in &mut self.topics {
            for (queue, log) in &mut oracle.logs {
                log.syncs_due.retain(|(_, end)| *end > log.durable);
                let overdue = log.syncs_due.iter().find(|(due, _)| *due <= elapsed);
                assert_eq!(overdue, None, "{name} queue {queue} is synced to {}", log.durable);
            }
            let free = oracle.compacts() && self.held.iter().all(|held| held.name != *name);
            let Some(lag) = oracle.config.max_compaction_lag.filter(|_| free) else { continue };
            let histories = oracle.histories();
            let pairs = histories.values().flat_map(|history| history.windows(2));
            let due = pairs.filter(|pair| {
                let ((queue, offset), successor) = pair[1];
                oracle.logs[&queue].is_settled(offset)
                    && time.must_have_aged(successor.settled, lag)
            });
            erased.extend(due.filter_map(|pair| pair[0].1.content.serial()));
            let is_due =
                |log: &&Log| log.undecided.is_empty() && time.must_have_aged(log.decided, lag);
            let aborted = oracle.logs.values().filter(is_due).flat_map(|log| &log.aborted);
            erased.extend(aborted.filter_map(Content::serial));
        }
        for file in
            self.disk.files().iter().filter(|file| !erased.is_empty() && !file.ends_with("reserve"))
        {
            let left =
                serials_in(&self.disk.read(file).unwrap()).find(|serial| erased.contains(serial));
            assert_eq!(left, None, "{file:?} holds a value past its erasure deadline");
        }
    }
}
