//! The users and the entries as rows of two host tables.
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

use lastword::ErrorKind;
use serde::{Deserialize, Serialize};

use super::policy::Edit;
use crate::model::{Acl, Problem};
use crate::output::json;
use crate::server::service::Result;

pub const ACCESS: &str = "access";
pub const LOGIN: &str = "login";
pub const SECRET: &str = "secret";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RowKey {
    User(String),
    Acl(Acl),
}

pub fn encode(edit: &Edit) -> (String, Option<String>) {
    let (key, value) = match edit {
        Edit::User(name, user) => (RowKey::User(name.clone()), user.as_ref().map(json::to_string)),
        Edit::AddAcl(acl) => (RowKey::Acl(acl.clone()), Some(String::new())),
        Edit::RemoveAcl(acl) => (RowKey::Acl(acl.clone()), None),
    };
    (json::to_string(&key), value)
}

/// With no `value`, it gives the edit that removes the row. A row that cannot be read is an error,
/// since it might be one that denies.
pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Edit> {
    let edit = || {
        Ok(match (serde_json::from_slice(key)?, value) {
            (RowKey::User(name), _) => {
                Edit::User(name, value.map(serde_json::from_slice).transpose()?)
            }
            (RowKey::Acl(acl), Some(_)) => Edit::AddAcl(acl),
            (RowKey::Acl(acl), None) => Edit::RemoveAcl(acl),
        })
    };
    edit().map_err(|error: serde_json::Error| {
        let text = "a user or a permission is from a later release of lastword";
        Problem::new(ErrorKind::Unsupported, format_args!("{text}: {error}")).into()
    })
}
