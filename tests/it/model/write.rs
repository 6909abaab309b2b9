//! Appends, trims and maintenance.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::pin::pin;

use lastword::{Appended, Condition, Durability, ErrorKind, Outcome, Result, Topic};

use super::content::{Content, Draft, with_messages};
use super::futures::drive;
use super::oracle::{Doubt, Writer};
use super::step::Name;
use super::world::World;

/// A write whose condition is on a key that an open transaction has written is refused.
fn check_held<T: std::fmt::Debug>(appended: Result<T>) -> Result<()> {
    let error = appended.expect_err("a condition was judged under an open transaction");
    if error.kind() == ErrorKind::InUse { Ok(()) } else { Err(error) }
}

impl World {
    pub(super) fn append(
        &mut self,
        name: Name,
        queue: Option<u32>,
        drafts: &[Draft],
    ) -> Result<()> {
        let (is_async, store) = (self.setup.is_async, self.store().clone());
        self.append_by(name, queue, drafts, |topic| {
            with_messages(drafts, |messages| match queue {
                Some(queue) => {
                    let Appended { queue, offset } = topic.queue(queue)?.append_batch(messages)?;
                    let offsets = (offset..).take(drafts.len());
                    Ok(offsets.map(|offset| Appended { queue, offset }).collect())
                }
                None if is_async => {
                    let mut appended = pin!(topic.append_batch_async(messages));
                    drive(&store, appended.as_mut()).unwrap_or_else(|| {
                        // Whatever fails this sync fails the append too, if it needs it.
                        topic.queues()?.iter().for_each(|queue| _ = queue.flush());
                        drive(&store, appended).expect("an append outlasts its sync")
                    })
                }
                None => topic.append_batch(messages),
            })
        })
    }

    pub(super) fn append_newer(
        &mut self,
        name: Name,
        queue: Option<u32>,
        drafts: &[Draft],
    ) -> Result<()> {
        let topic = self.topic(name)?;
        for draft in drafts {
            let key = draft.content.key.as_ref().unwrap();
            let owner = queue.map_or_else(|| topic.queue_for(key), |queue| topic.queue(queue))?;
            if self.topics[name].is_held(owner.number(), draft) {
                return check_held(with_messages(std::slice::from_ref(draft), |it| {
                    owner.append_newer(it)
                }));
            }
        }
        let are_newer = self.topics[name].are_newer(queue.unwrap_or(0), drafts);
        let newer = drafts.iter().zip(&are_newer).filter(|it| *it.1).map(|it| it.0.clone());
        self.append_by(name, queue, &newer.collect::<Vec<_>>(), |topic| {
            let appended = with_messages(drafts, |messages| match queue {
                Some(queue) => topic.queue(queue)?.append_newer(messages),
                None => topic.append_newer(messages),
            })?;
            assert!(appended.iter().map(Option::is_some).eq(are_newer), "{appended:?}");
            Ok(appended.into_iter().flatten().collect())
        })
    }

    /// Takes into the model what `append` does with `drafts`.
    fn append_by(
        &mut self,
        name: Name,
        queue: Option<u32>,
        drafts: &[Draft],
        append: impl FnOnce(&Topic) -> Result<Vec<Appended>>,
    ) -> Result<()> {
        let (topic, time) = (self.topic(name)?, self.now());
        let mut parts = BTreeMap::<u32, Vec<usize>>::new();
        for (index, draft) in drafts.iter().enumerate() {
            let owner =
                || topic.queue_for(draft.content.key.as_ref().unwrap()).map(|it| it.number());
            parts.entry(queue.map_or_else(owner, Ok)?).or_default().push(index);
        }
        let unmet = queue.and_then(|queue| self.topics[name].first_unmet(queue, drafts, time));
        self.prepare_write(name);
        let appended = append(&topic);
        let conditional = drafts.iter().find(|draft| draft.condition.is_some());
        if queue.zip(conditional).is_some_and(|(queue, it)| self.topics[name].is_held(queue, it)) {
            return check_held(appended);
        }

        let contents =
            |part: &[usize]| part.iter().map(|&index| drafts[index].content.clone()).collect();
        match &appended {
            Err(error) if error.kind() == ErrorKind::ConditionFailed => {
                let conflict = error.conflict().map(|conflict| (conflict.index, conflict.offset));
                match (conflict, queue) {
                    // Making room may have removed the key's latest message.
                    (Some((index, None)), Some(queue))
                        if self.excuses.made_room
                            && unmet.is_none_or(|(at, met)| at == index && met.is_some()) =>
                    {
                        self.find_gone(name, queue, &drafts[index]);
                    }
                    _ => assert_eq!(conflict, unmet),
                }
                return Ok(());
            }
            Err(error) if error.outcome() == Outcome::NotWritten && !self.is_dead() => {}
            Ok(places) if !self.is_dead() => {
                match (unmet, queue) {
                    // For the same reason, the key may have become absent.
                    (Some((index, Some(_))), Some(queue))
                        if self.excuses.made_room
                            && drafts[index].condition == Some(Condition::Absent) =>
                    {
                        self.find_gone(name, queue, &drafts[index]);
                    }
                    _ => assert_eq!(unmet, None, "a condition was passed over"),
                }
                for (queue, part) in parts {
                    let first = places[part[0]].offset;
                    let expected = (first..).map(|offset| Appended { queue, offset });
                    assert!(
                        expected.zip(&part).all(|(place, &index)| places[index] == place),
                        "{places:?}"
                    );
                    self.acknowledge(name, queue, first, contents(&part));
                }
            }
            _ => {
                for (queue, part) in parts.into_iter().filter(|_| unmet.is_none()) {
                    self.oracle(name).log(queue).doubts.push(Doubt {
                        contents: contents(&part),
                        time,
                        writer: Writer::Plain,
                    });
                }
            }
        }
        appended.map(drop)
    }

    /// Has the audit check that the latest message of a draft's key is gone, and was free to go.
    fn find_gone(&mut self, name: Name, queue: u32, draft: &Draft) {
        let oracle = self.oracle(name);
        let cell = oracle.cell(queue, draft.content.key.as_ref().unwrap());
        let ((queue, offset), _) = oracle.latest(&cell).unwrap();
        oracle.log(queue).found_gone.push(offset);
    }

    /// Notes which topics a write to this one may append to.
    pub(super) fn prepare_write(&mut self, name: Name) {
        self.note_writes(name);
        let expiring = self.topics.iter().filter(|(_, it)| self.may_expire_for_room(it));
        let expiring: Vec<Name> = expiring.map(|(name, _)| *name).collect();
        expiring.into_iter().for_each(|name| self.note_writes(name));
    }

    /// Checks the first offset that an append was given.
    pub(super) fn check_follows(&mut self, name: Name, queue: u32, first: u64) {
        let expired_first = self.may_expire_for_room(&self.topics[name]);
        let (may_skip, log) = (self.excuses.may_skip, self.oracle(name).log(queue));
        let may_skip = expired_first || !log.doubts.is_empty() || (may_skip && log.relaxed);
        let follows = first >= log.end && (first <= log.end + log.slack || may_skip);
        assert!(follows, "queue {queue} assigned offset {first} at its end of {}", log.end);
    }

    pub(super) fn acknowledge(
        &mut self,
        name: Name,
        queue: u32,
        first: u64,
        contents: Vec<Content>,
    ) {
        let (time, elapsed, config) =
            (self.now(), self.time.clock.elapsed(), self.topics[name].config);
        self.check_follows(name, queue, first);
        let log = self.oracle(name).log(queue);
        log.insert(first, contents, time);
        match config.durability {
            Durability::Sync => log.durable = log.end,
            Durability::Interval => log.syncs_due.push((elapsed + config.flush_interval, log.end)),
            _ => {}
        }
    }

    /// Whether a write that meets a full disk may append tombstones of expiry to a topic.
    fn may_expire_for_room(&self, topic: &super::oracle::Oracle) -> bool {
        let mut entries = topic.logs.values().flat_map(|log| log.entries.values());
        self.excuses.made_room
            && entries.any(|it| it.gone.is_none() && it.content.has_expired(self.now()))
    }

    /// Notes that a topic's queues may be written under its present durability.
    fn note_writes(&mut self, name: Name) {
        let oracle = self.oracle(name);
        let relaxed = oracle.config.durability != Durability::Sync;
        oracle.logs.values_mut().for_each(|log| log.relaxed |= relaxed && !log.sealed);
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.store().flush()?;
        if !self.is_dead() {
            let logs = self.topics.values_mut().flat_map(|topic| topic.logs.values_mut());
            logs.for_each(|log| log.durable = log.end);
        }
        Ok(())
    }

    pub(super) fn trim(&mut self, name: Name, queue: u32, offset: u64) -> Result<()> {
        let (trimmed, alive) = (self.queue(name, queue)?.trim(offset), !self.is_dead());
        let log = self.oracle(name).log(queue);
        if trimmed.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
            assert!(!log.parents.is_empty(), "{trimmed:?}");
            return Ok(());
        }
        log.trimmed = log.trimmed.max(offset);
        if trimmed.is_ok() && alive {
            assert!(self.queue(name, queue)?.offsets()?.start >= offset);
        }
        trimmed
    }

    pub(super) fn compact(&mut self, name: Name, mut reports: u64) -> Result<()> {
        self.excuses.only = (!self.excuses.maintained).then_some(name);
        self.excuses.maintained = true;
        self.note_writes(name);
        let compacted = self.topic(name)?.compact_with(|progress| {
            assert!(progress.done <= progress.total);
            reports = reports.saturating_sub(1);
            if reports == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        match compacted {
            Err(error) if error.kind() == ErrorKind::Interrupted && reports == 0 => Ok(()),
            compacted => compacted.map(drop),
        }
    }

    pub(super) fn maintain(&mut self) -> Result<()> {
        (self.excuses.maintained, self.excuses.only) = (true, None);
        let names: Vec<Name> = self.topics.keys().copied().collect();
        names.into_iter().for_each(|name| self.note_writes(name));
        self.store().maintain().map(drop)
    }
}
