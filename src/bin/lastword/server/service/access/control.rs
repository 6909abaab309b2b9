//! The policy in force, and the host tables that store it.
//!
//! In `access`, each user and each entry is a row, in JSON:
//!
//! ```text
//! {"user":"ann"}                          {"admin":false,"verifiers":[...],"one_password":true}
//! {"acl":{"user":"ann","resource":...}}   (empty)
//! ```
//!
//! `login` has the one row `secret`, from before the first user is added until the last has been
//! removed. It is in files of its own, so that a store that loses its users stays shut.

use lastword::{ErrorKind, HostTable, Message, NewMessage, Store};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::policy::{Edit, Policy};
use super::verifier::random_bytes;
use crate::model::{Acl, Problem};
use crate::output::json;
use crate::server::service::Result;

/// The name by which `verify` and `repair` know the table of users and entries.
pub const ACCESS_TOPIC: &str = "internal/host.access";
const SECRET: &str = "secret";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RowKey {
    User(String),
    Acl(Acl),
}

pub struct AccessControl {
    pub store: Store,
    pub policy: watch::Sender<Policy>,
    /// `None` until the policy is read, so that damage to it stops no command that needs none. Its
    /// lock is held from the reading of the policy for a change until the change is in force.
    tables: Mutex<Option<Tables>>,
}

struct Tables {
    access: HostTable,
    login: HostTable,
    secret: Vec<u8>,
    is_secret_stored: bool,
}

impl AccessControl {
    pub fn new(store: Store) -> Self {
        Self { store, policy: watch::Sender::default(), tables: Mutex::default() }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Policy) -> T) -> Result<T> {
        self.load().map(|_| read(&self.policy.borrow()))
    }

    /// Random bytes that outlast a restart of a store with users.
    pub fn secret(&self) -> Result<Vec<u8>> {
        self.load().map(|tables| tables.secret.clone())
    }

    /// Stores all of the edits that `plan` gives, or none, and then puts them in force.
    pub fn change(&self, plan: impl FnOnce(&Policy) -> Result<Vec<Edit>>) -> Result {
        let mut tables = self.load()?;
        let edits = plan(&self.policy.borrow())?;
        if edits.is_empty() {
            return Ok(());
        }
        let changes_users = edits.iter().any(|edit| matches!(edit, Edit::User(..)));
        if changes_users && !tables.is_secret_stored {
            tables.login.write(&[NewMessage::new(SECRET, &tables.secret)])?;
            tables.is_secret_stored = true;
        }
        let rows = Vec::from_iter(edits.iter().map(encode));
        let messages = rows.iter().map(|(key, value)| {
            NewMessage::from_parts(Some(key.as_bytes()), value.as_ref().map(String::as_bytes))
        });
        tables.access.write(&Vec::from_iter(messages))?;
        self.policy.send_modify(|policy| edits.into_iter().for_each(|edit| policy.apply(edit)));
        if changes_users && self.policy.borrow().users.is_empty() {
            tables.is_secret_stored = false;
            tables.login.write(&[NewMessage::tombstone(SECRET)])?;
        }
        Ok(())
    }

    fn load(&self) -> Result<MappedMutexGuard<'_, Tables>> {
        let mut loaded = self.tables.lock();
        let tables = loaded.take().map_or_else(|| self.read_tables(), Ok)?;
        Ok(MutexGuard::map(loaded, |loaded| loaded.insert(tables)))
    }

    fn read_tables(&self) -> Result<Tables> {
        let (access, login) = (self.store.host_table("access")?, self.store.host_table("login")?);
        let secret = login.rows()?.first().and_then(Message::value).map(Vec::from);
        let mut policy = Policy { admits_anonymous: secret.is_none(), ..Policy::default() };
        for row in access.rows()? {
            // A row that is skipped might be one that denies.
            policy.apply(decode(&row).map_err(|error| {
                let text = "a user or a permission is from a later release of lastword";
                Problem::new(ErrorKind::Unsupported, format_args!("{text}: {error}"))
            })?);
        }
        self.policy.send_replace(policy);
        let is_secret_stored = secret.is_some();
        let secret = secret.unwrap_or_else(|| random_bytes::<32>().into());
        Ok(Tables { access, login, secret, is_secret_stored })
    }
}

fn encode(edit: &Edit) -> (String, Option<String>) {
    let (key, value) = match edit {
        Edit::User(name, user) => (RowKey::User(name.clone()), user.as_ref().map(json::to_string)),
        Edit::AddAcl(acl) => (RowKey::Acl(acl.clone()), Some(String::new())),
        Edit::RemoveAcl(acl) => (RowKey::Acl(acl.clone()), None),
    };
    (json::to_string(&key), value)
}

fn decode(row: &Message) -> serde_json::Result<Edit> {
    Ok(match serde_json::from_slice(row.key().unwrap_or_default())? {
        RowKey::User(name) => {
            Edit::User(name, Some(serde_json::from_slice(row.value().unwrap_or_default())?))
        }
        RowKey::Acl(acl) => Edit::AddAcl(acl),
    })
}
