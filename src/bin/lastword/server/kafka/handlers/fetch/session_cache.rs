//! Who holds fetch sessions, and for how long.
//!
//! A connection has at most one, which only it can name, and so only its user. While a fetch is in
//! progress, that holds the session. Between fetches the cache does, so that it can evict it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use prometheus_client::registry::Registry;

use super::session::FetchSession;
use crate::server::kafka::protocol::{Code, FetchRequest};
use crate::server::memory::{Pool, Reservation};
use crate::server::metrics::register;

/// The epochs of full fetches: one that asks for a session, and one that wants none.
const INITIAL_EPOCH: i32 = 0;
const FINAL_EPOCH: i32 = -1;
/// A session that is in use is never evicted, or else clients would evict each other's in turn.
const EVICTABLE_AFTER: Duration = Duration::from_secs(120);
/// One session may take one part in this many of the pool.
const MAX_SHARE: usize = 2;

/// The time of a session's last response, and its serial number.
type Key = (Instant, u64);
type Idle = Arc<Mutex<BTreeMap<Key, HeldSession>>>;

pub struct SessionCache {
    pool: Pool,
    idle: Idle,
    opened: AtomicU64,
    open: Gauge,
    evicted: Counter,
}

/// A session with its memory. Dropping it closes it.
pub struct HeldSession {
    pub session: FetchSession,
    serial: u64,
    memory: Reservation,
    open: Gauge,
}

/// A connection's place for its session between fetches.
#[derive(Default)]
pub struct SessionSlot(Mutex<Option<IdleSession>>);

/// Dropping it closes the session, unless that was evicted.
struct IdleSession {
    idle: Idle,
    key: Key,
    id: i32,
}

impl SessionCache {
    pub fn new(pool: Pool, registry: &mut Registry) -> Self {
        let open = register(registry, "fetch_sessions", "Open fetch sessions");
        let evicted =
            register(registry, "fetch_sessions_evicted", "Idle sessions closed for others");
        Self { pool, idle: Idle::default(), opened: AtomicU64::new(0), open, evicted }
    }

    /// The session that a request opens or continues, with the request applied. With `None` the
    /// request stands by itself. After an error a client sends a full one.
    pub fn begin(
        &self,
        slot: &SessionSlot,
        request: &FetchRequest,
        version: i16,
        now: Instant,
    ) -> Result<Option<HeldSession>, Code> {
        let mut slot = slot.0.lock();
        let is_named = |idle: &mut IdleSession| idle.id == request.session_id;
        match request.session_epoch {
            FINAL_EPOCH => {
                slot.take_if(is_named);
                Ok(None)
            }
            INITIAL_EPOCH => {
                *slot = None;
                Ok(self.apply(self.open(version), request, now).unwrap_or(None))
            }
            epoch => {
                let key = slot.as_mut().and_then(|idle| is_named(idle).then_some(idle.key));
                let held =
                    self.resume(key.ok_or(Code::FETCH_SESSION_ID_NOT_FOUND)?, epoch, version)?;
                *slot = None;
                self.apply(held, request, now)
            }
        }
    }

    /// Keeps a session for the connection's next fetch.
    pub fn end(&self, slot: &SessionSlot, held: HeldSession, now: Instant) {
        let (key, id) = ((now, held.serial), held.session.id);
        self.idle.lock().insert(key, held);
        *slot.0.lock() = Some(IdleSession { idle: Arc::clone(&self.idle), key, id });
    }

    fn open(&self, version: i16) -> HeldSession {
        let serial = self.opened.fetch_add(1, Ordering::Relaxed);
        // The id 0 stands for no session.
        let session = FetchSession::new((serial % i32::MAX as u64) as i32 + 1, version);
        self.open.inc();
        HeldSession { session, serial, memory: self.pool.reserve_none(), open: self.open.clone() }
    }

    /// A request that is not the session's next leaves it as it is.
    fn resume(&self, key: Key, epoch: i32, version: i16) -> Result<HeldSession, Code> {
        let mut idle = self.idle.lock();
        idle.get(&key).map_or(Ok(()), |held| held.session.check(epoch, version))?;
        idle.remove(&key).ok_or(Code::FETCH_SESSION_ID_NOT_FOUND)
    }

    /// Closes the session if the request leaves it empty, and also fails if it cannot be kept.
    fn apply(
        &self,
        mut held: HeldSession,
        request: &FetchRequest,
        now: Instant,
    ) -> Result<Option<HeldSession>, Code> {
        let is_kept = FetchSession::can_hold(request) && {
            held.session.update(request);
            self.resize(&mut held.memory, held.session.bytes(), now)
        };
        match is_kept {
            true => Ok(Some(held).filter(|held| !held.session.is_empty())),
            false => Err(Code::FETCH_SESSION_ID_NOT_FOUND),
        }
    }

    /// Evicts the sessions that have been idle the longest, if that is what it takes.
    fn resize(&self, memory: &mut Reservation, bytes: usize, now: Instant) -> bool {
        if bytes > self.pool.limit_bytes() / MAX_SHARE {
            return false;
        }
        while bytes > memory.bytes() && !memory.try_grow(bytes - memory.bytes()) {
            let mut idle = self.idle.lock();
            let is_stale = |(used, _): &Key| now.duration_since(*used) >= EVICTABLE_AFTER;
            let Some(oldest) = idle.first_entry().filter(|it| is_stale(it.key())) else {
                return false;
            };
            oldest.remove();
            self.evicted.inc();
        }
        memory.shrink_to(bytes);
        true
    }
}

impl Drop for HeldSession {
    fn drop(&mut self) {
        self.open.dec();
    }
}

impl Drop for IdleSession {
    fn drop(&mut self) {
        self.idle.lock().remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::kafka::protocol::{ByTopic, FetchPartition};
    use crate::server::memory::MemoryBudget;

    /// Its pool has room for three sessions that [`Consumer::open`] makes.
    fn cache() -> SessionCache {
        let pool = MemoryBudget::new(MemoryBudget::MIN_BYTES).sessions;
        SessionCache::new(pool, &mut Registry::default())
    }

    #[derive(Default)]
    struct Consumer {
        slot: SessionSlot,
        id: i32,
        epoch: i32,
    }

    impl Consumer {
        fn open(cache: &SessionCache, now: Instant) -> Self {
            let mut this = Self::default();
            this.fetch(cache, 0..60, now).unwrap();
            this
        }

        fn fetch(
            &mut self,
            cache: &SessionCache,
            added: std::ops::Range<i32>,
            now: Instant,
        ) -> Result<(), Code> {
            let wanted = |partition| FetchPartition { partition, ..Default::default() };
            let topics =
                vec![ByTopic { name: "t".into(), partitions: added.map(wanted).collect() }];
            let (session_id, session_epoch) = (self.id, self.epoch);
            let request = FetchRequest { session_id, session_epoch, topics, ..Default::default() };
            if let Some(held) = cache.begin(&self.slot, &request, 12, now)? {
                (self.id, self.epoch) = (held.session.id, self.epoch + 1);
                cache.end(&self.slot, held, now);
            }
            Ok(())
        }
    }

    #[test]
    fn only_a_session_that_has_long_been_idle_is_evicted_and_only_for_another() {
        let (cache, start) = (cache(), Instant::now());
        let [mut busy, mut oldest, mut old] = [(); 3].map(|()| Consumer::open(&cache, start));
        let (almost, later) = (start + EVICTABLE_AFTER / 2, start + EVICTABLE_AFTER);
        assert_eq!(busy.fetch(&cache, 0..0, almost), Ok(()));
        assert_eq!(Consumer::open(&cache, almost).id, 0);

        let newcomer = Consumer::open(&cache, later);
        assert_ne!(newcomer.id, 0);
        let outcomes = [&mut busy, &mut oldest, &mut old].map(|it| it.fetch(&cache, 0..0, later));
        assert_eq!(outcomes, [Ok(()), Err(Code::FETCH_SESSION_ID_NOT_FOUND), Ok(())]);
        assert_eq!((cache.open.get(), cache.evicted.get()), (3, 1));
    }

    #[test]
    fn a_session_that_outgrows_its_share_is_closed_and_evicts_none() {
        let (cache, start) = (cache(), Instant::now());
        let [mut growing, mut other] = [(); 2].map(|()| Consumer::open(&cache, start));
        let later = start + EVICTABLE_AFTER;
        assert_eq!(growing.fetch(&cache, 60..90, later), Ok(()));
        assert_eq!(growing.fetch(&cache, 90..200, later), Err(Code::FETCH_SESSION_ID_NOT_FOUND));
        assert_eq!(other.fetch(&cache, 0..0, later), Ok(()));
        drop(other);
        assert_eq!((cache.open.get(), cache.pool.used_bytes()), (0, 0));
    }
}
