//! All of a store's transactional producers, with their timeouts and their expiry.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::producer::ProducerState;
use super::{Coordinator, LockedProducer};
use crate::error::{Error, ErrorKind, Result};
use crate::format::transaction::{ProducerEpoch, TransactionId, TransactionOutcome};
use crate::format::transaction_record::ProducerRecord;
use crate::runtime::NEVER;
use crate::sync::{Mutex, rank};
use crate::time::Now;

/// Where a transactional producer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionState {
    /// It has begun no transaction in this epoch.
    Empty,
    /// It has one open.
    Open,
    /// Its last one has ended so.
    Ended(TransactionOutcome),
}

/// A transactional producer, with its transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProducerDescription {
    /// Its name, which Kafka calls the transactional id.
    pub name: String,
    /// Its id and its current epoch.
    pub producer: ProducerEpoch,
    /// How long one of its transactions may stay open.
    pub timeout: Duration,
    /// Where it stands.
    pub state: TransactionState,
    /// When its open transaction began, in milliseconds since 1970.
    pub began: Option<i64>,
    /// The topics and queues of its open transaction, in order.
    pub queues: Vec<(String, u32)>,
    /// The groups of its open transaction, in order.
    pub groups: Vec<String>,
}

type Slot = Arc<Mutex<ProducerState, rank::TransactionalProducer>>;

#[derive(Default)]
pub(super) struct Producers(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    /// A producer's own lock is held while it appends, so its record can be read from here too.
    by_name: BTreeMap<Arc<str>, (Slot, Option<Arc<ProducerRecord>>)>,
    names: HashMap<u64, Arc<str>>,
    /// The names of those that have a transaction open.
    open: BTreeMap<TransactionId, Arc<str>>,
    /// No producer expires before this time, by [`Clock::elapsed`](crate::clock::Clock::elapsed).
    next_expiry: Duration,
}

impl Registry {
    fn record(&self, name: &str) -> Option<&Arc<ProducerRecord>> {
        self.by_name.get(name)?.1.as_ref()
    }
}

impl Producers {
    pub(super) fn restore(&self, name: &str, record: ProducerRecord) {
        let record = Arc::new(record);
        let slot = Arc::new(Mutex::new(ProducerState::of(record.clone())));
        self.0.lock().by_name.insert(name.into(), (slot, None));
        self.update(name, Some(record));
    }

    /// Follows a durable change of a producer, whose lock the caller holds.
    pub(super) fn update(&self, name: &str, record: Option<Arc<ProducerRecord>>) {
        let Registry { by_name, names, open, .. } = &mut *self.0.lock();
        let Some((name, (slot, old))) = by_name.remove_entry(name) else { return };
        if let Some(old) = old {
            names.remove(&old.producer.id);
            open.remove(&old.transaction());
        }
        if let Some(new) = &record {
            names.insert(new.producer.id, name.clone());
            open.extend(new.open.is_some().then(|| (new.transaction(), name.clone())));
        }
        by_name.insert(name, (slot, record));
    }

    /// Runs `work` under a producer's lock. One that has no record afterwards is forgotten.
    pub(super) fn with<T>(
        &self,
        coordinator: &Coordinator,
        name: &str,
        work: impl FnOnce(&mut LockedProducer<'_>) -> Result<T>,
    ) -> Result<T> {
        loop {
            let slot = self.0.lock().by_name.entry(name.into()).or_default().0.clone();
            let state = &mut *slot.lock();
            if self.0.lock().by_name.get(name).is_some_and(|(now, _)| Arc::ptr_eq(now, &slot)) {
                let done = work(&mut LockedProducer { coordinator, name, state });
                let mut registry = self.0.lock();
                if registry.record(name).is_none() {
                    registry.by_name.remove(name);
                }
                return done;
            }
        }
    }

    /// Checks that there is room for one more, and sees to it that it will expire.
    pub(super) fn admit(&self, coordinator: &Coordinator) -> Result<()> {
        let (config, mut registry) = (coordinator.control.config(), self.0.lock());
        if registry.names.len() >= config.transactional_id_max as usize {
            let limit = config.transactional_id_max;
            let text = format!(
                "the limit of {limit} transactional producers (transactional.id.max) is reached"
            );
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        let expiry = coordinator.env.deadline(config.transactional_id_expiration);
        registry.next_expiry = registry.next_expiry.min(expiry);
        drop(registry);
        coordinator.schedule(config.transactional_id_expiration);
        Ok(())
    }

    pub(super) fn has_id(&self, id: u64) -> bool {
        self.0.lock().names.contains_key(&id)
    }

    pub(super) fn name_of(&self, id: u64) -> Option<String> {
        self.0.lock().names.get(&id).map(|name| name.to_string())
    }

    pub(super) fn is_open(&self, id: TransactionId) -> bool {
        self.0.lock().open.contains_key(&id)
    }

    pub(super) fn pending_offsets(&self, group: &str) -> BTreeSet<(String, u32)> {
        let registry = self.0.lock();
        let open = registry.open.values().filter_map(|name| registry.record(name)?.open.as_ref());
        open.filter_map(|open| open.groups.get(group)).flat_map(BTreeMap::keys).cloned().collect()
    }

    pub(super) fn describe(&self, now: &Now, only: Option<&str>) -> Vec<ProducerDescription> {
        let registry = self.0.lock();
        let describe = |name: &str| {
            let record = registry.record(name)?;
            let (open, ended) =
                (record.open.as_ref(), record.last_outcome.map(TransactionState::Ended));
            Some(ProducerDescription {
                name: name.into(),
                producer: record.producer,
                timeout: Duration::from_millis(record.timeout_ms),
                state: open
                    .map(|_| TransactionState::Open)
                    .or(ended)
                    .unwrap_or(TransactionState::Empty),
                began: open.map(|open| now.wall_at(open.began)),
                queues: open.iter().flat_map(|open| open.queues.keys()).cloned().collect(),
                groups: open.iter().flat_map(|open| open.groups.keys()).cloned().collect(),
            })
        };
        match only {
            Some(name) => describe(name).into_iter().collect(),
            None => registry.by_name.keys().filter_map(|name| describe(name)).collect(),
        }
    }

    pub(super) fn forget_deadline(&self) {
        self.0.lock().next_expiry = Duration::ZERO;
    }

    /// Aborts the transactions whose time is up, and forgets the producers that have long been
    /// idle. Returns how long until more may be due.
    pub(super) fn maintain(&self, coordinator: &Coordinator) -> Result<Duration> {
        let expiration = coordinator.control.config().transactional_id_expiration;
        let (env, mut registry) = (&coordinator.env, self.0.lock());
        let visits_all = registry.next_expiry <= env.clock.elapsed();
        let names = match visits_all {
            true => Vec::from_iter(registry.by_name.keys().cloned()),
            false => registry.open.values().cloned().collect(),
        };
        if visits_all {
            // One that is in use now expires no sooner than this.
            registry.next_expiry = if names.is_empty() { NEVER } else { env.deadline(expiration) };
        }
        drop(registry);
        let (mut next, mut done) = (NEVER, Ok(()));
        for name in names {
            // One that is busy may be waiting for room, or for a high watermark.
            let slot = self.0.lock().by_name.get(&name).map(|(slot, _)| slot.clone());
            let is_busy = slot.is_some_and(|slot| slot.try_lock().is_none());
            let visit = || self.with(coordinator, &name, |producer| producer.maintain(expiration));
            let left = if is_busy { Ok(env.tuning.job_interval) } else { visit() };
            let left = left.map_err(|error| done = Err(error)).unwrap_or(env.tuning.job_interval);
            let mut registry = self.0.lock();
            if registry.record(&name).is_some_and(|record| record.open.is_none()) {
                // Those that expire close together are found in one visit.
                registry.next_expiry =
                    registry.next_expiry.min(env.deadline(left.max(expiration / 64)));
            } else {
                next = next.min(left);
            }
        }
        let expiry = Some(self.0.lock().next_expiry).filter(|deadline| *deadline != NEVER);
        done.map(|()| next.min(expiry.map_or(NEVER, |it| it.saturating_sub(env.clock.elapsed()))))
    }
}
