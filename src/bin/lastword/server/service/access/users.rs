//! Operations on users.

use std::sync::Arc;

use lastword::ErrorKind;

use super::policy::{Edit, Policy, User};
use super::{Guard, Verifier, acls::log_removed};
use crate::model::Operation::{Alter, Describe};
use crate::model::{CredentialSummary, Mechanism, NewUser, Password, Problem};
use crate::model::{UserList, UserSummary, WILDCARD};
use crate::output::terminal;
use crate::server::service::{Error, Result};

const MAX_PASSWORD_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;
const MAX_USERS: usize = 10_000;

#[derive(Clone, Debug)]
pub struct Users(pub(in crate::server::service) Guard);

/// A change to one mechanism of a user, as Kafka's clients make it.
pub enum CredentialChange {
    /// It creates the user, who is then no admin.
    Set(Verifier),
    /// With its last mechanism the user goes. As in Kafka, its entries stay.
    Remove(Mechanism),
}

impl Users {
    pub fn list(&self) -> Result<UserList> {
        let summary = |(name, user): (&String, &User)| {
            let credentials = user.verifiers.iter().map(|it| CredentialSummary {
                mechanism: it.mechanism,
                iterations: it.iterations.get(),
            });
            let mut credentials = Vec::from_iter(credentials);
            credentials.sort_by_key(|it| it.mechanism);
            UserSummary { user: name.clone(), admin: user.admin, credentials }
        };
        let list = |policy: &Policy| UserList { users: policy.users.iter().map(summary).collect() };
        self.0.control(Describe)?.read(list)
    }

    /// Checks what every change needs, before the work of preparing one.
    pub fn check_may_change(&self) -> Result {
        self.0.control(Alter).map(drop)
    }

    pub fn add(&self, name: &str, NewUser { password, admin }: &NewUser) -> Result {
        let user = self.with_password(password, *admin)?;
        self.change(name, |_, old| match old {
            None => Ok(vec![Edit::User(name.into(), Some(user.clone()))]),
            Some(_) => {
                let text = format_args!("there already is a user {name:?}");
                Err(Problem::new(ErrorKind::AlreadyExists, text).into())
            }
        })?;
        tracing::info!(user = name, admin, by = %self.0, "added a user");
        Ok(())
    }

    /// It ends the user's connections.
    pub fn set_password(&self, name: &str, password: &Password) -> Result {
        let user = self.with_password(password, false)?;
        self.change(name, |_, old| {
            let admin = old.ok_or_else(|| unknown(name))?.admin;
            Ok(vec![Edit::User(name.into(), Some(User { admin, ..user.clone() }))])
        })?;
        tracing::info!(user = name, by = %self.0, "changed a user's password");
        Ok(())
    }

    /// The entries that name the user go too, so that a later one of that name inherits nothing.
    pub fn remove(&self, name: &str) -> Result {
        let mut entries = Vec::new();
        self.change(name, |policy, old| {
            old.ok_or_else(|| unknown(name))?;
            entries = policy.acls.of_user(name).cloned().collect();
            let removals = entries.iter().cloned().map(Edit::RemoveAcl);
            Ok(removals.chain([Edit::User(name.into(), None)]).collect())
        })?;
        log_removed(&self.0, &entries);
        tracing::info!(user = name, by = %self.0, "removed a user");
        Ok(())
    }

    pub fn change_credential(&self, name: &str, change: CredentialChange) -> Result {
        let (mechanism, new, done) = match change {
            CredentialChange::Set(verifier) => {
                (verifier.mechanism, Some(Arc::new(verifier)), "set")
            }
            CredentialChange::Remove(mechanism) => (mechanism, None, "removed"),
        };
        self.change(name, |_, old| {
            let all = old.map_or(&[][..], |it| &it.verifiers);
            if new.is_none() && all.iter().all(|it| it.mechanism != mechanism) {
                let text = format_args!("user {name:?} has no credential for {mechanism}");
                return Err(Problem::new(ErrorKind::NotFound, text).into());
            }
            // A password that is replaced must not live on under the other mechanism.
            let replaces_all = new.is_some() && old.is_some_and(|it| it.one_password);
            let kept = all.iter().filter(|it| it.mechanism != mechanism && !replaces_all);
            let verifiers = Vec::from_iter(new.iter().chain(kept).cloned());
            let one_password = new.is_none() && old.is_some_and(|it| it.one_password);
            let user = User { admin: old.is_some_and(|it| it.admin), verifiers, one_password };
            Ok(vec![Edit::User(name.into(), Some(user).filter(|it| !it.verifiers.is_empty()))])
        })?;
        tracing::info!(user = name, %mechanism, by = %self.0, "{done} a user's credential");
        Ok(())
    }

    fn with_password(&self, password: &Password, admin: bool) -> Result<User> {
        self.check_may_change()?;
        check_password(password)?;
        let verifier = |it| Arc::new(Verifier::of_password(it, password.0.as_bytes()));
        let verifiers = [Mechanism::Sha256, Mechanism::Sha512].map(verifier).into();
        Ok(User { admin, verifiers, one_password: true })
    }

    /// `plan` is given the user as it is. Only an admin can make or change an admin.
    fn change(
        &self,
        name: &str,
        mut plan: impl FnMut(&Policy, Option<&User>) -> Result<Vec<Edit>>,
    ) -> Result {
        let control = self.0.control(Alter)?;
        check_user_name(name)?;
        control.change(|policy| {
            let old = policy.users.get(name);
            let edits = plan(policy, old)?;
            let makes_admin = |edit: &Edit| matches!(edit, Edit::User(_, Some(it)) if it.admin);
            if old.is_some_and(|it| it.admin) || edits.iter().any(makes_admin) {
                self.0.check_admin_under(policy)?;
            }
            if old.is_none() && policy.users.len() >= MAX_USERS {
                let text = format_args!("a store has at most {MAX_USERS} users");
                return Err(Problem::new(ErrorKind::TooLarge, text).into());
            }
            Ok(edits)
        })
    }
}

fn unknown(name: &str) -> Problem {
    Problem::new(ErrorKind::NotFound, format_args!("there is no user {name:?}"))
}

/// HTTP's Basic ends a name at its first colon, and no path can hold `.` or `..`.
pub fn check_user_name(name: &str) -> Result {
    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && ![WILDCARD, ".", ".."].contains(&name)
        && !name.contains(|it| it == ':' || terminal::is_unsafe(it));
    is_valid.then_some(()).ok_or_else(|| {
        Error::invalid(format_args!(
            "a user's name has 1 to {MAX_NAME_BYTES} bytes, with no colon and no control character, \
             and is not *, . or .."
        ))
    })
}

pub fn check_password(Password(password): &Password) -> Result {
    let is_valid =
        (1..=MAX_PASSWORD_BYTES).contains(&password.len()) && !password.contains(char::is_control);
    is_valid.then_some(()).ok_or_else(|| {
        Error::invalid(format_args!(
            "a password is one line of 1 to {MAX_PASSWORD_BYTES} bytes, with no control character"
        ))
    })
}
