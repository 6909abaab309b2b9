//! Transactions that are written at once. Each is whole or absent, with its group's offset.

use std::collections::BTreeMap;

use lastword::{
    Appended, Destination, ErrorKind, Group, GroupOffset, Outcome, Result, Transaction,
};

use super::content::{Content, with_messages};
use super::oracle::{Doubt, Writer};
use super::step::{Name, Operation};
use super::world::World;

/// The topic in which transactions commit offsets. It has no tombstone that those could hold back.
pub const INPUT: Name = "input";

/// A transaction's messages in each of its queues.
type Parts = BTreeMap<(Name, u32), Vec<Content>>;

/// A transaction of unknown outcome, which the next recovery decides.
pub struct InDoubt {
    parts: Parts,
    offset: Option<u64>,
}

impl World {
    /// The group whose offset transactions commit, which this makes if need be.
    pub(super) fn ledger(&self) -> Result<Group> {
        let group = self.store().group("ledger")?;
        match group.create() {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(group),
        }
    }

    pub(super) fn transact(&mut self, operations: &[Operation], offset: Option<u64>) -> Result<()> {
        let mut transaction = self.collect(operations)?;
        if let Some(offset) = offset {
            transaction.offsets(&self.ledger()?, &[GroupOffset::new(INPUT, 0, offset)]);
        }
        let places = self.queues_of(operations)?;
        let committed = transaction.commit();
        self.judge_commit((operations, &places), offset, committed).map(drop)
    }

    pub(super) fn collect(&mut self, operations: &[Operation]) -> Result<Transaction> {
        let mut transaction = self.store().transaction();
        for Operation { name, queue, draft, is_write } in operations {
            let topic = self.topic(name)?;
            let to: Destination = match queue {
                Some(queue) => (&topic.queue(*queue)?).into(),
                None => (&topic).into(),
            };
            self.prepare_write(name);
            if *is_write {
                with_messages(std::slice::from_ref(draft), |it| _ = transaction.append(to, it[0]));
            } else {
                let key = draft.content.key.as_ref().unwrap();
                transaction.check(to, key, draft.condition.unwrap());
            }
        }
        Ok(transaction)
    }

    pub(super) fn queues_of(&self, operations: &[Operation]) -> Result<Vec<u32>> {
        let queue = |Operation { name, queue, draft, .. }: &Operation| match queue {
            Some(queue) => Ok(*queue),
            None => Ok(self.topic(name)?.queue_for(draft.content.key.as_ref().unwrap())?.number()),
        };
        operations.iter().map(queue).collect()
    }

    /// Takes the result of a commit into the model, and says whether it is known to have committed.
    pub(super) fn judge_commit(
        &mut self,
        (operations, queues): (&[Operation], &[u32]),
        offset: Option<u64>,
        committed: Result<Vec<Appended>>,
    ) -> Result<bool> {
        let (mut parts, mut unmet, mut is_held) = (Parts::new(), Vec::new(), false);
        for (index, (operation, &queue)) in operations.iter().zip(queues).enumerate() {
            let Operation { name, draft, is_write, .. } = operation;
            let (oracle, drafts) = (&self.topics[name], std::slice::from_ref(draft));
            if draft.condition.is_some() && oracle.is_held(queue, draft) {
                is_held = true;
            } else {
                unmet.extend(oracle.first_unmet(queue, drafts, self.now()).map(|it| (index, it.1)));
            }
            if *is_write {
                parts.entry((name, queue)).or_default().push(draft.content.clone());
            }
        }
        let time = self.now();
        let may_commit = unmet.is_empty() && !is_held;
        match committed {
            Err(error) if error.kind() == ErrorKind::ConditionFailed => {
                let conflict = error.conflict().unwrap();
                assert!(unmet.contains(&(conflict.index, conflict.offset)), "{error:?}: {unmet:?}");
                Ok(false)
            }
            Err(error) if error.kind() == ErrorKind::InUse && is_held => Ok(false),
            Ok(appended) if !self.is_dead() => {
                assert!(may_commit, "a condition was passed over: {unmet:?}");
                self.keep_checked(operations, queues);
                let writes = operations.iter().filter(|it| it.is_write);
                let places: Vec<_> = writes.map(|it| it.name).zip(appended).collect();
                for ((name, queue), contents) in parts {
                    let own = places.iter().filter(|it| (it.0, it.1.queue) == (name, queue));
                    let offsets: Vec<_> = own.map(|it| it.1.offset).collect();
                    assert!(offsets.iter().copied().eq((offsets[0]..).take(contents.len())));
                    self.acknowledge(name, queue, offsets[0], contents);
                    let log = self.oracle(name).log(queue);
                    log.durable = log.end;
                    log.expect_marker(time);
                }
                self.ledger = offset.or(self.ledger);
                Ok(true)
            }
            failed => {
                let is_unknown = self.is_dead()
                    || failed.as_ref().is_err_and(|error| error.outcome() == Outcome::Unknown);
                for ((name, queue), contents) in parts.clone().into_iter().filter(|_| may_commit) {
                    let log = self.oracle(name).log(queue);
                    log.slack += contents.len() as u64;
                    log.expect_marker(time);
                    log.aborted.extend(contents.iter().cloned());
                    let doubt = Doubt { contents, time, writer: Writer::Transaction };
                    log.doubts.extend(is_unknown.then_some(doubt));
                }
                self.in_doubt = (is_unknown && may_commit).then_some(InDoubt { parts, offset });
                failed.map(|_| false)
            }
        }
    }

    /// No power cut may take a message by which a committed transaction's condition was judged.
    fn keep_checked(&mut self, operations: &[Operation], queues: &[u32]) {
        for (Operation { name, draft, .. }, &queue) in operations.iter().zip(queues) {
            let (oracle, key) = (self.oracle(name), draft.content.key.as_ref().unwrap());
            let latest = oracle.latest(&oracle.cell(queue, key)).filter(|it| it.1.gone.is_none());
            if let Some(((queue, offset), _)) = latest.filter(|_| draft.condition.is_some()) {
                let log = oracle.log(queue);
                log.durable = log.durable.max(offset + 1);
            }
        }
    }

    /// After the audit has looked for each part of a transaction in doubt: all or none must have
    /// shown. Returns which, if it has any.
    pub(super) fn check_whole(&mut self) -> Option<bool> {
        let InDoubt { parts, offset } = self.in_doubt.take()?;
        let shows = |((name, queue), contents): (&(Name, u32), &Vec<Content>)| {
            self.topics[name].logs[queue].entries.values().any(|it| it.content == contents[0])
        };
        let has_offset = offset.map(|offset| self.stored_offset() == Some(offset));
        let shown: Vec<bool> = parts.iter().map(shows).chain(has_offset).collect();
        assert!(shown.iter().all(|it| *it == shown[0]), "{shown:?} of {parts:?} and {offset:?}");
        self.ledger = offset.filter(|_| shown[0]).or(self.ledger);
        shown.first().copied()
    }

    fn stored_offset(&self) -> Option<u64> {
        match self.store().group("ledger").unwrap().offsets() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            offsets => offsets.unwrap().first().map(|it| it.offset),
        }
    }

    /// The group's offset is that of the last transaction that has committed one.
    pub(super) fn check_ledger(&self) {
        if !self.topics.contains_key(INPUT) {
            return;
        }
        assert_eq!(self.stored_offset(), self.ledger, "the group's offset");
        if self.interrupted.is_none() {
            let undecided = self.store().group("ledger").unwrap().undecided_offsets().unwrap();
            let is_expected = self.producers.values().any(|producer| producer.offset.is_some());
            assert_eq!(!undecided.is_empty(), is_expected, "{undecided:?} are undecided");
        }
    }

    /// Follows the ends of the queues whose markers a step may have written or synced.
    pub(super) fn follow_markers(&mut self) {
        let queues =
            self.topics.iter().flat_map(|(name, it)| it.logs.keys().map(|at| (*name, *at)));
        Vec::from_iter(queues).into_iter().for_each(|(name, at)| self.follow_markers_in(name, at));
    }

    pub(super) fn follow_markers_in(&mut self, name: Name, number: u32) {
        if self.topics[name].logs[&number].slack == 0 {
            return;
        }
        let (queue, oracle) = (self.queue(name, number).unwrap(), self.oracle(name));
        oracle.note_markers();
        let (ends, log) = (queue.offsets().unwrap(), oracle.log(number));
        let fits = log.end <= ends.end && ends.written <= log.end + log.slack;
        assert!(fits, "{queue:?} went from {} and {} more to {ends:?}", log.end, log.slack);
        log.adopt_ends(ends, queue.open_transactions().unwrap().len());
    }
}
