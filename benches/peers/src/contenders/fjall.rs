//! fjall, with a cache that holds the table, and no compression of values that do not compress.

use std::path::Path;

use anyhow::Result;
use fjall::config::CompressionPolicy;
use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode};

use super::{CACHE_BYTES, Contender, Durability};
use crate::workload::{Digest, Key, Row};

pub struct Fjall {
    items: Keyspace,
    database: Database,
    mode: PersistMode,
}

impl Fjall {
    pub fn open(dir: &Path, durability: Durability) -> Result<Self> {
        let database = Database::builder(dir).cache_size(CACHE_BYTES as u64).open()?;
        let items = database.keyspace("w", || {
            KeyspaceCreateOptions::default()
                .data_block_compression_policy(CompressionPolicy::disabled())
        })?;
        let mode = if durability == Durability::Synced {
            PersistMode::SyncData
        } else {
            PersistMode::Buffer
        };
        Ok(Self { items, database, mode })
    }
}

impl Contender for Fjall {
    fn append(&self, rows: &[Row]) -> Result<()> {
        let mut batch = self.database.batch().durability(Some(self.mode));
        rows.iter().for_each(|row| batch.insert(&self.items, row.key, row.value));
        Ok(batch.commit()?)
    }

    fn get(&self, keys: &mut dyn Iterator<Item = Key>) -> Result<Digest> {
        let mut digest = Digest::default();
        for key in keys {
            if let Some(value) = self.items.get(key)? {
                digest.add(&key, &value);
            }
        }
        Ok(digest)
    }

    fn scan(&self) -> Result<Digest> {
        let mut digest = Digest::default();
        for item in self.items.iter() {
            let (key, value) = item.into_inner()?;
            digest.add(&key, &value);
        }
        Ok(digest)
    }

    fn compact(&mut self) -> Result<()> {
        self.items.rotate_memtable_and_wait()?;
        Ok(self.items.major_compact()?)
    }
}
