//! From a name and a proof of its password to a guard. Nothing else makes one for a client.

use std::sync::Arc;

use super::Guard;
use super::control::AccessControl;
use super::policy::Caller;
use super::verifier::Verifier;
use crate::model::{Host, Mechanism};
use crate::server::service::Result;

pub struct Logins {
    control: Arc<AccessControl>,
}

/// What a client must meet. It looks alike whether or not the user exists.
#[derive(Clone)]
pub struct Challenge {
    control: Arc<AccessControl>,
    pub user: String,
    pub host: Host,
    pub verifier: Arc<Verifier>,
}

impl Logins {
    /// Reads the users and the access control list. It takes an admin's guard.
    pub fn load(guard: &Guard) -> Result<Self> {
        let control = Arc::clone(guard.control_for_admin()?);
        if control.read(|policy| !policy.admits_anonymous && policy.users.is_empty())? {
            tracing::error!(
                "the store has lost its users, so no client is admitted; add one with \"lastword user add\""
            );
        }
        Ok(Self { control })
    }

    /// Lets no client in without a user in this run, even if the store has none.
    pub fn refuse_anonymous(&self) {
        self.control.policy.send_modify(|policy| policy.admits_anonymous = false);
    }

    pub fn admits_anonymous(&self) -> bool {
        self.control.policy.borrow().admits_anonymous
    }

    pub fn has_user(&self, name: &str) -> bool {
        self.control.policy.borrow().users.contains_key(name)
    }

    /// The guard of a client that names no user, as long as the server admits those.
    pub fn anonymous(&self) -> Option<Guard> {
        self.admits_anonymous().then(|| Guard::new(Arc::clone(&self.control), Caller::Anonymous))
    }

    /// With no `mechanism`, the client sends the password itself: the one that was set last.
    pub fn challenge(&self, user: &str, mechanism: Option<Mechanism>, host: Host) -> Challenge {
        let policy = self.control.policy.borrow();
        // It is made in any case, so that the time of the answer tells nothing.
        let decoy = Verifier::decoy(mechanism.unwrap_or(Mechanism::Sha256), &policy.secret, user);
        let mut verifiers = policy.users.get(user).into_iter().flat_map(|it| &it.verifiers);
        let real = verifiers.find(|it| mechanism.is_none_or(|wanted| wanted == it.mechanism));
        let verifier = real.cloned().unwrap_or(Arc::new(decoy));
        let (control, host) = (Arc::clone(&self.control), host.to_canonical());
        Challenge { control, user: user.into(), host, verifier }
    }
}

impl Challenge {
    /// It is quick, but knows only a password that [`Self::meet_with_password`] has accepted.
    pub fn meet_with_known_password(&self, password: &[u8]) -> Option<Guard> {
        self.verifier.remembers(password).then(|| self.guard())?
    }

    /// It takes some milliseconds.
    pub fn meet_with_password(&self, password: &[u8]) -> Option<Guard> {
        self.verifier.accepts_password(password).then(|| self.guard())?
    }

    /// Checks the proof of a SCRAM exchange, and also returns the server's own.
    pub fn meet_with_proof(&self, exchange: &[u8], proof: &[u8]) -> Option<(Guard, Vec<u8>)> {
        let signature = self.verifier.accepts_proof(exchange, proof)?;
        Some((self.guard()?, signature))
    }

    /// `None` if the password has changed since the challenge.
    fn guard(&self) -> Option<Guard> {
        let Self { control, user: name, host, verifier } = self.clone();
        Some(Guard::new(control, Caller::User { name, verifier, host })).filter(Guard::is_logged_in)
    }
}
