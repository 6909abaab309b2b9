//! The record, apart from Raft's table, that a store has been in a cluster.

use lastword::{ErrorKind, NewMessage, Store};
use serde::{Deserialize, Serialize};

use super::super::super::{ClusterId, Result};
use super::table::{decode, encode};

pub(super) const TABLE: &str = "cluster.witness";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Witness {
    pub cluster: Option<ClusterId>,
    /// Whether Raft's table must not be believed, whatever it looks like.
    pub is_lost: bool,
}

impl Witness {
    pub(super) fn read(store: &Store) -> lastword::Result<Option<Self>> {
        let rows = store.host_table(TABLE)?.rows()?;
        rows.first().map(|row| decode(row.value().unwrap_or_default())).transpose()
    }

    pub fn write(self, store: &Store) -> Result {
        let table = store.host_table(TABLE)?;
        match Self::read(store) {
            Ok(Some(stored)) if stored == self => return Ok(()),
            Err(error) if error.kind() == ErrorKind::Damaged => table.delete()?,
            read => drop(read?),
        }
        Ok(table.write(&[NewMessage::new("witness", &encode(&self))])?)
    }
}
