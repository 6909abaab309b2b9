//! The limit on the connections of all listeners, and on how long one may take to log in.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;

use super::network_of;
use crate::server::{config::ServerConfig, log::warn};

/// For the handshake of TLS and the login together.
const LOGIN_TIME: Duration = Duration::from_secs(5);
/// How long a new connection waits for the slot of one that was told to give way.
const EVICTION_TIME: Duration = Duration::from_millis(100);

/// Kafka and HTTP share it, since they share the descriptors.
#[derive(Clone)]
pub struct ConnectionLimit {
    slots: Arc<Semaphore>,
    /// For the store's socket only, so that an operator can reach a server that is full.
    reserved: Arc<Semaphore>,
    pending: Arc<Mutex<PendingLogins>>,
    refusal: Arc<str>,
}

/// The connections that have not logged in, oldest first.
#[derive(Default)]
struct PendingLogins {
    next_id: u64,
    all: BTreeMap<u64, (IpAddr, watch::Sender<LoginState>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LoginState {
    Pending,
    LoggedIn,
    Evicted,
}

/// The place of one network connection.
pub struct Slot {
    _permit: OwnedSemaphorePermit,
    id: u64,
    pending: Arc<Mutex<PendingLogins>>,
    state: watch::Receiver<LoginState>,
}

impl ConnectionLimit {
    const RESERVED: usize = 4;

    pub fn new(config: &ServerConfig) -> Self {
        let limit = config.descriptors.connections;
        let cause = if limit < config.max_connections { "ulimit -Hn" } else { "--max-connections" };
        Self::of(limit, cause)
    }

    fn of(limit: usize, cause: &str) -> Self {
        Self {
            slots: Arc::new(Semaphore::new(limit)),
            reserved: Arc::new(Semaphore::new(Self::RESERVED)),
            pending: Arc::default(),
            refusal: format!("refused a connection: {limit} are open ({cause})").into(),
        }
    }

    /// At the limit a connection that has not logged in gives way, so that those cannot shut users
    /// out. Logs a refusal, and returns its reason.
    pub async fn admit(&self, client: IpAddr) -> Result<Slot, &str> {
        let mut permit = Arc::clone(&self.slots).try_acquire_owned().ok();
        if permit.is_none() && self.pending.lock().evict() {
            let freed = timeout(EVICTION_TIME, Arc::clone(&self.slots).acquire_owned()).await;
            permit = freed.ok().and_then(Result::ok);
        }
        let _permit = permit.ok_or(&*self.refusal).inspect_err(|text| warn(text))?;
        let (id, state) = self.pending.lock().add(network_of(client));
        Ok(Slot { _permit, id, pending: Arc::clone(&self.pending), state })
    }

    /// Waits for a place for the store's socket.
    pub async fn admit_operator(&self) -> OwnedSemaphorePermit {
        tokio::select! {
            biased;
            Ok(slot) = Arc::clone(&self.reserved).acquire_owned() => slot,
            Ok(slot) = Arc::clone(&self.slots).acquire_owned() => slot,
        }
    }
}

impl PendingLogins {
    fn add(&mut self, network: IpAddr) -> (u64, watch::Receiver<LoginState>) {
        let (sender, state) = watch::channel(LoginState::Pending);
        self.next_id += 1;
        self.all.insert(self.next_id, (network, sender));
        (self.next_id, state)
    }

    fn end(&mut self, id: u64, state: LoginState) {
        self.all.remove(&id).inspect(|(_, sender)| _ = sender.send(state));
    }

    /// Evicts the oldest of the network that has the most. Returns whether there was any.
    fn evict(&mut self) -> bool {
        let mut counts = HashMap::<_, usize>::new();
        self.all.values().for_each(|(network, _)| *counts.entry(*network).or_default() += 1);
        let oldest = self.all.iter().rev().max_by_key(|(_, (network, _))| counts[network]);
        oldest.map(|(id, _)| *id).inspect(|id| self.end(*id, LoginState::Evicted)).is_some()
    }
}

impl Slot {
    pub fn logged_in(&self) {
        self.pending.lock().end(self.id, LoginState::LoggedIn);
    }

    /// Resolves, with the reason, when the connection must close because it has not logged in.
    pub async fn expired(&self) -> &'static str {
        let mut state = self.state.clone();
        let ended = timeout(LOGIN_TIME, state.wait_for(|it| *it != LoginState::Pending)).await;
        match ended.ok().and_then(|it| it.ok().map(|state| *state)) {
            Some(LoginState::LoggedIn) => std::future::pending().await,
            Some(_) => "it had not logged in, and the server is full (--max-connections)",
            None => "it did not log in within 5 s",
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pending.lock().all.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::Instant;

    use super::*;

    fn host(last: u8) -> IpAddr {
        [127, 0, 0, last].into()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_connection_that_has_not_logged_in_expires() {
        let (limit, start) = (ConnectionLimit::of(2, ""), Instant::now());
        let (silent, user) =
            (limit.admit(host(1)).await.unwrap(), limit.admit(host(1)).await.unwrap());
        user.logged_in();
        assert!(silent.expired().await.contains("5 s"));
        assert_eq!(start.elapsed(), LOGIN_TIME);
        assert!(timeout(100 * LOGIN_TIME, user.expired()).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn at_the_limit_the_oldest_stranger_of_the_busiest_address_gives_way() {
        let (limit, mut slots) = (ConnectionLimit::of(4, ""), Vec::new());
        for last in [2, 1, 2, 2] {
            slots.push(limit.admit(host(last)).await.unwrap());
        }
        slots[0].logged_in();
        let victim = slots.remove(2);
        let (admitted, ()) = tokio::join!(limit.admit(host(3)), async move {
            assert!(victim.expired().await.contains("full"));
        });
        slots.push(admitted.unwrap());
        assert!(slots.iter().all(|slot| slot.expired().now_or_never().is_none()));

        slots.iter().for_each(Slot::logged_in);
        assert!(limit.admit(host(3)).await.is_err());
    }
}
