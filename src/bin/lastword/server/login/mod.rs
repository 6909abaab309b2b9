//! Logging in, for every protocol: the service checks the password, and `throttle` sets the pace.

mod throttle;

use std::net::IpAddr;
use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use super::service::{Challenge, Guard, Logins};
use super::{blocking, log, metrics::register};
use throttle::{Attempt, Throttle};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    #[error("the user or the password is wrong")]
    Wrong,
    /// The password was not looked at.
    #[error("too many logins from this address have failed; try again later")]
    Throttled,
}

pub struct Authenticator {
    pub logins: Logins,
    throttle: Throttle,
    /// One password is hashed at a time, so that guesses take no more than one core.
    hashing: Arc<Semaphore>,
    failed: Counter,
    pub expired: Counter,
}

impl Authenticator {
    pub fn new(logins: Logins, registry: &mut Registry) -> Self {
        Self {
            logins,
            throttle: Throttle::default(),
            hashing: Arc::new(Semaphore::new(1)),
            failed: register(registry, "logins_failed", "Wrong, or throttled after wrong ones"),
            expired: register(registry, "logins_expired", "Connections closed before a login"),
        }
    }

    pub async fn with_password(
        &self,
        user: &str,
        password: &[u8],
        host: IpAddr,
    ) -> Result<Guard, LoginError> {
        let challenge = self.logins.challenge(user, None, host);
        let check = async {
            if let Some(guard) = challenge.meet_with_known_password(password) {
                return Some(guard);
            }
            let permit = Arc::clone(&self.hashing).acquire_owned().await;
            let (challenge, password) = (challenge.clone(), password.to_vec());
            blocking::run(move || (challenge.meet_with_password(&password), drop(permit)).0).await
        };
        self.attempt(&challenge, password, check).await
    }

    /// For SCRAM. It also returns the server's own proof.
    pub async fn with_proof(
        &self,
        challenge: &Challenge,
        exchange: &[u8],
        proof: &[u8],
    ) -> Result<(Guard, Vec<u8>), LoginError> {
        self.attempt(challenge, proof, async { challenge.meet_with_proof(exchange, proof) }).await
    }

    async fn attempt<T>(
        &self,
        challenge: &Challenge,
        guess: &[u8],
        check: impl Future<Output = Option<T>>,
    ) -> Result<T, LoginError> {
        let Challenge { user, host, verifier, .. } = challenge;
        let report = |error| {
            self.failed.inc();
            // What was typed for a name may be a password, unless there is such a user.
            let name = self.logins.has_user(user).then(|| format!("user {user:?}"));
            let name = name.as_deref().unwrap_or("an unknown user");
            log::failed_login(format_args!("refused a login of {name} from {host}: {error}"));
        };
        // A wrong password may become the right one, and then has another verifier.
        let guess = (verifier.fingerprint(), guess);
        self.throttle.attempt(Attempt { host: *host, user, guess }, check, report).await
    }
}
