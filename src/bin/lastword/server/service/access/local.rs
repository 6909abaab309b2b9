//! The policy of a single node, in its store's host tables.

use lastword::{HostTable, Message, NewMessage, Store};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::watch::Sender;

use super::control::Plan;
use super::policy::{Edit, Policy};
use super::rows::{ACCESS, LOGIN, SECRET, decode, encode};
use crate::server::service::Result;

/// `None` until the policy is read, so that damage to it stops no command that needs none. Its lock
/// is held from the reading of the policy for a change until the change is in force.
#[derive(Default)]
pub struct LocalTables(Mutex<Option<Loaded>>);

struct Loaded {
    access: HostTable,
    login: HostTable,
    is_secret_stored: bool,
}

impl LocalTables {
    pub fn load(&self, store: &Store, policy: &Sender<Policy>) -> Result {
        self.lock(store, policy).map(drop)
    }

    pub fn change(&self, store: &Store, policy: &Sender<Policy>, plan: Plan<'_>) -> Result {
        let mut tables = self.lock(store, policy)?;
        let edits = plan(&policy.borrow())?;
        if edits.is_empty() {
            return Ok(());
        }
        let changes_users = edits.iter().any(|edit| matches!(edit, Edit::User(..)));
        if changes_users && !tables.is_secret_stored {
            let secret = policy.borrow().secret.clone();
            tables.login.write(&[NewMessage::new(SECRET, &secret)])?;
            tables.is_secret_stored = true;
        }
        let rows = Vec::from_iter(edits.iter().map(encode));
        let messages = rows.iter().map(|(key, value)| {
            NewMessage::from_parts(Some(key.as_bytes()), value.as_ref().map(String::as_bytes))
        });
        tables.access.write(&Vec::from_iter(messages))?;
        policy.send_modify(|policy| edits.into_iter().for_each(|edit| policy.apply(edit)));
        if changes_users && policy.borrow().users.is_empty() {
            tables.is_secret_stored = false;
            tables.login.write(&[NewMessage::tombstone(SECRET)])?;
        }
        Ok(())
    }

    fn lock(&self, store: &Store, policy: &Sender<Policy>) -> Result<MappedMutexGuard<'_, Loaded>> {
        let mut loaded = self.0.lock();
        let tables = loaded.take().map_or_else(|| read(store, policy), Ok)?;
        Ok(MutexGuard::map(loaded, |loaded| loaded.insert(tables)))
    }
}

fn read(store: &Store, in_force: &Sender<Policy>) -> Result<Loaded> {
    let (access, login) = (store.host_table(ACCESS)?, store.host_table(LOGIN)?);
    let (secrets, mut policy) = (login.rows()?, Policy::without_users());
    secrets.first().and_then(Message::value).inspect(|secret| policy.set_secret(secret));
    for row in access.rows()? {
        policy.apply(decode(row.key().unwrap_or_default(), row.value())?);
    }
    in_force.send_replace(policy);
    Ok(Loaded { access, login, is_secret_stored: !secrets.is_empty() })
}
