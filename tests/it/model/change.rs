//! Changes to topics, each of which happens whole or not at all.

use std::collections::BTreeMap;

use lastword::{ErrorKind, Outcome, Result, Topic};

use super::oracle::{Log, Oracle};
use super::step::{Change, Name};
use super::world::World;

impl World {
    pub(super) fn change(&mut self, name: Name, change: &Change) -> Result<()> {
        if matches!(change, Change::Delete | Change::DropQueue(_)) {
            self.held.retain(|held| held.name != name);
            self.mirrors.remove(name);
            self.audiences.get_mut(name).into_iter().for_each(|audience| audience.open.clear());
        }
        let topic = || self.topic(name);
        let done = match *change {
            Change::Create(ref config) => self.store().create_topic(name, **config).map(drop),
            Change::Delete => self.store().delete_topic(name),
            Change::Alter(ref new) => topic()?.alter(|config| {
                *config = **new;
                Ok(())
            }),
            Change::Split(queue) => topic()?.split(queue).map(drop),
            Change::Merge(a, b) => topic()?.merge(a, b).map(drop),
            Change::AddQueue(queue) => topic()?.add_queue(queue).map(drop),
            Change::DropQueue(queue) => topic()?.drop_queue(queue),
        };
        let is_held = |queue| !self.topics[name].logs[&queue].undecided.is_empty();
        let is_held = match *change {
            Change::Split(queue) => is_held(queue),
            Change::Merge(a, b) => is_held(a) || is_held(b),
            _ => false,
        };
        if is_held {
            let error = done.expect_err("a queue was sealed under an open transaction");
            return if error.kind() == ErrorKind::InUse { Ok(()) } else { Err(error) };
        }
        if self.is_dead() || done.as_ref().is_err_and(|error| error.outcome() == Outcome::Unknown) {
            self.undecided = Some((name, change.clone()));
        } else if done.is_ok() {
            self.apply(name, change);
        }
        done
    }

    /// Takes a change of unknown outcome into the model if the store shows it.
    pub(super) fn decide(&mut self) {
        let Some((name, change)) = self.undecided.take() else { return };
        let topic = self.topic(name).ok();
        let queues = topic.as_ref().map(|topic| topic.queues().unwrap().len());
        let happened = match change {
            Change::Alter(ref config) => topic.unwrap().config() == config.id(None),
            _ => queues != self.topics.get(name).map(|oracle| oracle.logs.len()),
        };
        if happened {
            self.apply(name, &change);
        }
    }

    fn apply(&mut self, name: Name, change: &Change) {
        let tick = self.tick;
        if matches!(change, Change::Delete | Change::DropQueue(_)) {
            self.audiences.remove(name);
        }
        match *change {
            Change::Create(ref config) => {
                let id = self.topic(name).unwrap().id();
                let logs: BTreeMap<_, _> =
                    (0..config.queues).map(|queue| (queue, Log::starting_at(0, tick))).collect();
                let (config, moments) = (config.id(Some(id)), Vec::new());
                self.topics.insert(name, Oracle { id, config, logs, is_altered: false, moments });
            }
            Change::Delete => _ = self.topics.remove(name),
            Change::Alter(ref config) => {
                let oracle = self.oracle(name);
                (oracle.config, oracle.is_altered) = (**config, true);
            }
            Change::Split(queue) => self.succeed(name, &[queue], 2),
            Change::Merge(a, b) => self.succeed(name, &[a.min(b), a.max(b)], 1),
            Change::AddQueue(queue) => {
                _ = self.oracle(name).logs.insert(queue, Log::starting_at(0, tick))
            }
            Change::DropQueue(queue) => {
                self.oracle(name).logs.remove(&queue);
                self.oracle(name).moments.clear();
            }
        }
    }

    fn succeed(&mut self, name: Name, parents: &[u32], children: usize) {
        parents.iter().for_each(|&parent| self.follow_markers_in(name, parent));
        let (tick, oracle) = (self.tick, self.oracle(name));
        for &parent in parents {
            let log = oracle.log(parent);
            (log.sealed, log.durable, log.relaxed) = (true, log.end, false);
        }
        let first = parents.iter().map(|parent| oracle.logs[parent].end).max().unwrap();
        let child =
            Log { parents: parents.to_vec(), start: first, ..Log::starting_at(first, tick) };
        for _ in 0..children {
            oracle.logs.insert(oracle.logs.len() as u32, child.clone());
        }
    }
}

pub fn check_shape(topic: &Topic, oracle: &Oracle) {
    assert_eq!((topic.id(), topic.config()), (oracle.id, oracle.config.id(None)));
    for queue in topic.lineage().unwrap() {
        let log = &oracle.logs[&queue.queue];
        let first = log.parents.iter().map(|parent| oracle.logs[parent].end).max().unwrap_or(0);
        let shape = (&queue.parents, !queue.children.is_empty(), queue.first_offset);
        assert_eq!(shape, (&log.parents, log.sealed, first), "queue {}", queue.queue);
    }
}
