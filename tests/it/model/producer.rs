//! Transactional producers, whose transactions stay open while the history goes on.

use std::collections::BTreeMap;
use std::time::Duration;

use lastword::TransactionOutcome::{self, Aborted, Committed};
use lastword::{
    ErrorKind, GroupOffset, Outcome, ProducerEpoch, Result, TransactionState, TransactionalProducer,
};

use super::content::{Draft, with_messages};
use super::judge::has_aged;
use super::oracle::{Doubt, Tick, Writer};
use super::step::{Name, Request};
use super::time::ClockFaults;
use super::transaction::INPUT;
use super::world::World;

#[derive(Default)]
pub struct Producer {
    /// The epoch that the store was last seen to have.
    epoch: Option<ProducerEpoch>,
    /// Whether that was given to this producer, and not made to fence it.
    pub is_started: bool,
    /// The epoch before that.
    pub fenced: Option<ProducerEpoch>,
    timeout: Duration,
    /// The true time at which its open transaction began.
    pub began: Option<u64>,
    /// The offset that its open transaction is to commit.
    pub offset: Option<u64>,
    /// The next one for each queue, which is known by its number and its birth.
    sequences: BTreeMap<(Name, u32, Tick), u32>,
}

fn name_of(producer: u8) -> String {
    format!("producer-{producer}")
}

impl World {
    fn producer(&mut self, producer: u8) -> &mut Producer {
        self.producers.entry(producer).or_default()
    }

    pub(super) fn act_as_producer(&mut self, producer: u8, request: &Request) -> Result<()> {
        match self.request(producer, request) {
            Ok(()) if !self.is_dead() => Ok(()),
            Err(error) if error.kind() == ErrorKind::Fenced && !self.is_dead() => {
                self.observe_producers();
                assert!(!self.producer(producer).is_started, "{error:?}");
                Ok(())
            }
            unfinished => {
                self.interrupted = Some((producer, request.clone()));
                unfinished
            }
        }
    }

    fn request(&mut self, producer: u8, request: &Request) -> Result<()> {
        let (name, now, store) = (name_of(producer), self.now(), self.store().clone());
        let Producer { epoch, fenced, .. } = *self.producer(producer);
        let handle = || store.producer(&name, epoch.unwrap());
        match *request {
            Request::Start(timeout) => {
                let started = store.init_producer(&name, timeout, None)?.epoch();
                assert_ne!(Some(started), epoch, "an epoch was given out twice");
                if !self.is_dead() {
                    self.fence(producer, started);
                    let producer = self.producer(producer);
                    (producer.is_started, producer.timeout) = (true, timeout);
                }
            }
            Request::Send(name, queue, ref drafts) => {
                self.producer(producer).began.get_or_insert(now);
                self.send(producer, &handle(), (name, queue), drafts)?;
            }
            Request::Offset(offset) => {
                self.producer(producer).began.get_or_insert(now);
                let (handle, group) = (handle(), self.ledger()?);
                handle.add_group(&group)?;
                handle.add_offsets(&group, &[GroupOffset::new(INPUT, 0, offset)])?;
                self.producer(producer).offset = Some(offset);
            }
            Request::End(outcome) => {
                if outcome == Committed { handle().commit() } else { handle().abort() }?;
                if !self.is_dead() {
                    self.end_transaction(producer, outcome);
                }
            }
            Request::EndEpoch(outcome) => {
                let next = handle().end_epoch(outcome)?.epoch();
                assert_ne!(Some(next), epoch, "an epoch has outlived its end");
                if !self.is_dead() {
                    self.follow_end(producer, outcome, next);
                }
            }
            Request::CommitFenced => match store.producer(&name, fenced.unwrap()).commit() {
                Err(error) if error.kind() == ErrorKind::Fenced => {}
                refused => return Err(refused.expect_err("a fenced epoch has committed")),
            },
        }
        Ok(())
    }

    fn send(
        &mut self,
        producer: u8,
        handle: &TransactionalProducer,
        (name, number): (Name, u32),
        drafts: &[Draft],
    ) -> Result<()> {
        let (queue, time) = (self.queue(name, number)?, self.now());
        let stream = (name, number, self.topics[name].logs[&number].born);
        let sequence = self.next_sequence(producer, name, number);
        handle.add_queues([&queue])?;
        self.prepare_write(name);
        let sent = with_messages(drafts, |messages| handle.submit(&queue, messages, sequence));
        let sent = sent.and_then(|pending| pending.wait().map(|()| pending.offsets()));
        let contents: Vec<_> = drafts.iter().map(|draft| draft.content.clone()).collect();
        match &sent {
            Ok(offsets) if !self.is_dead() => {
                let log = &self.topics[name].logs[&number];
                match log.undecided.iter().find(|(_, (_, entry))| entry.content == contents[0]) {
                    Some((first, _)) => assert_eq!(offsets.start, *first, "a retry was stored"),
                    None => {
                        self.check_follows(name, number, offsets.start);
                        self.oracle(name).log(number).hold(producer, offsets.start, contents, time);
                    }
                }
                let log = self.oracle(name).log(number);
                log.durable = log.durable.max(offsets.end);
                self.producer(producer).sequences.insert(stream, sequence + drafts.len() as u32);
            }
            Err(error) if error.outcome() == Outcome::NotWritten && !self.is_dead() => {}
            _ => {
                let doubt = Doubt { contents, time, writer: Writer::Producer(producer) };
                self.oracle(name).log(number).doubts.push(doubt);
            }
        }
        sent.map(drop)
    }

    /// In a queue that is new to it, a producer goes on from where it was in the queue's ancestors.
    fn next_sequence(&self, producer: u8, name: Name, queue: u32) -> u32 {
        let log = &self.topics[name].logs[&queue];
        let inherited = log.parents.iter().map(|it| self.next_sequence(producer, name, *it));
        let own = self.producers[&producer].sequences.get(&(name, queue, log.born));
        own.copied().or_else(|| inherited.max()).unwrap_or(0)
    }

    fn end_transaction(&mut self, producer: u8, outcome: TransactionOutcome) {
        let (now, Producer { began, offset, .. }) = (self.now(), self.producer(producer));
        *began = None;
        self.ledger = offset.take().filter(|_| outcome == Committed).or(self.ledger);
        let logs = self.topics.values_mut().flat_map(|topic| topic.logs.values_mut());
        logs.for_each(|log| log.decide(producer, outcome, now));
    }

    /// Follows the store to a new epoch.
    fn fence(&mut self, producer: u8, epoch: ProducerEpoch) {
        self.end_transaction(producer, Aborted);
        let producer = self.producer(producer);
        *producer = Producer { epoch: Some(epoch), fenced: producer.epoch, ..Producer::default() };
    }

    /// Goes on in the epoch that an end has begun.
    fn follow_end(&mut self, producer: u8, outcome: TransactionOutcome, next: ProducerEpoch) {
        let timeout = self.producer(producer).timeout;
        self.end_transaction(producer, outcome);
        self.fence(producer, next);
        let producer = self.producer(producer);
        (producer.is_started, producer.timeout) = (true, timeout);
    }

    /// Takes in the timeouts, and the effect of a request that got no answer.
    pub(super) fn observe_producers(&mut self) {
        for producer in self.producers.keys().copied().collect::<Vec<_>>() {
            let Producer { epoch, began, timeout, .. } = self.producers[&producer];
            let Some(found) = self.store().describe_producer(&name_of(producer)).unwrap() else {
                assert_eq!(epoch, None, "a producer was forgotten");
                continue;
            };
            let request = self.interrupted.clone().filter(|it| it.0 == producer).map(|it| it.1);
            let is_due = began.is_some_and(|began| {
                has_aged(began, timeout, self.now())
                    || self.setup.clock_faults == ClockFaults::Restarts
            });
            match (request, found.state) {
                (Some(Request::EndEpoch(asked)), TransactionState::Ended(outcome))
                    if outcome == asked =>
                {
                    let handle = self.store().producer(&found.name, epoch.unwrap());
                    assert_ne!(handle.epoch(), found.producer, "an epoch has outlived its end");
                    assert_eq!(handle.end_epoch(asked).unwrap().epoch(), found.producer);
                    self.interrupted = None;
                    self.follow_end(producer, outcome, found.producer);
                }
                (request, state) if Some(found.producer) != epoch => {
                    let is_explained = is_due || matches!(request, Some(Request::Start(_)));
                    assert!(is_explained && state != TransactionState::Open, "{found:?}");
                    self.fence(producer, found.producer);
                }
                (Some(Request::End(asked)), TransactionState::Ended(outcome)) => {
                    assert_eq!(outcome, asked);
                    self.end_transaction(producer, outcome);
                }
                (Some(Request::Send(..) | Request::Offset(_)), _) => {}
                (_, state) => {
                    assert_eq!(state == TransactionState::Open, began.is_some(), "{found:?}")
                }
            }
        }
    }

    /// Has a producer ask again for what it got no answer to, as a client would, and says whether
    /// it has. After a restart an end that did not happen never will, so it may stay open.
    pub(super) fn repeat_request(&mut self, has_restarted: bool) -> bool {
        let Some((producer, request)) = self.interrupted.take() else { return false };
        let is_wanted = match request {
            Request::Start(_) => true,
            Request::End(_) | Request::EndEpoch(_)
                if has_restarted && self.tick.is_multiple_of(2) =>
            {
                false
            }
            _ => self.producer(producer).is_started,
        };
        if is_wanted {
            self.act_as_producer(producer, &request).unwrap();
        }
        is_wanted
    }

    /// After maintenance, no transaction has been open for longer than its timeout.
    pub(super) fn check_timeouts(&self) {
        for (number, Producer { began, timeout, .. }) in &self.producers {
            let is_overdue = began.is_some_and(|began| self.time.must_have_aged(began, *timeout));
            assert!(!is_overdue, "producer {number} is open since {began:?}");
        }
    }
}
