//! The policy in force, and the host table that stores it.
//!
//! Each user and each entry is a row, in JSON:
//!
//! ```text
//! {"user":"ann"}                          {"admin":false,"verifiers":[...],"one_password":true}
//! {"acl":{"user":"ann","resource":...}}   (empty)
//! ```

use lastword::{ErrorKind, HostTable, Message, NewMessage, Store};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::policy::{Edit, Policy};
use crate::model::{Acl, Problem};
use crate::output::json;
use crate::server::service::Result;

const TABLE: &str = "access";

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
    table: Mutex<Option<HostTable>>,
}

impl AccessControl {
    pub fn new(store: Store) -> Self {
        Self { store, policy: watch::Sender::default(), table: Mutex::default() }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Policy) -> T) -> Result<T> {
        self.load().map(|_| read(&self.policy.borrow()))
    }

    /// Stores all of the edits that `plan` gives, or none, and then puts them in force.
    pub fn change(&self, plan: impl FnOnce(&Policy) -> Result<Vec<Edit>>) -> Result {
        let table = self.load()?;
        let edits = plan(&self.policy.borrow())?;
        let Some(table) = table.as_ref().filter(|_| !edits.is_empty()) else { return Ok(()) };
        let rows = Vec::from_iter(edits.iter().map(encode));
        let messages = rows.iter().map(|(key, value)| {
            NewMessage::from_parts(Some(key.as_bytes()), value.as_ref().map(String::as_bytes))
        });
        table.write(&Vec::from_iter(messages))?;
        self.policy.send_modify(|policy| edits.into_iter().for_each(|edit| policy.apply(edit)));
        Ok(())
    }

    fn load(&self) -> Result<MutexGuard<'_, Option<HostTable>>> {
        let mut loaded = self.table.lock();
        if loaded.is_none() {
            let table = self.store.host_table(TABLE)?;
            let mut policy = Policy { admits_anonymous: true, ..Policy::default() };
            for row in table.rows()? {
                // A row that is skipped might be one that denies.
                policy.apply(decode(&row).map_err(|error| {
                    let text = "a user or a permission is from a later release of lastword";
                    Problem::new(ErrorKind::Unsupported, format_args!("{text}: {error}"))
                })?);
            }
            self.policy.send_replace(policy);
            *loaded = Some(table);
        }
        Ok(loaded)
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
