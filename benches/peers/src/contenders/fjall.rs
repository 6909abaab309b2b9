//! fjall, with a cache that holds the table, and compression only where a row asks for it.

use std::path::Path;

use anyhow::Result;
use fjall::config::CompressionPolicy;
use fjall::{CompressionType, Database, Keyspace, KeyspaceCreateOptions, PersistMode};

use super::{CACHE_BYTES, Contender, Durability, Setup};
use crate::workload::{Digest, Key, Row};

pub struct Fjall {
    items: Keyspace,
    database: Database,
    mode: PersistMode,
}

impl Fjall {
    pub fn open(dir: &Path, setup: Setup) -> Result<Self> {
        let database = Database::builder(dir).cache_size(CACHE_BYTES as u64).open()?;
        let codec = if setup.lz4 { CompressionType::Lz4 } else { CompressionType::None };
        let items = database.keyspace("w", || {
            KeyspaceCreateOptions::default()
                .data_block_compression_policy(CompressionPolicy::all(codec))
        })?;
        let mode = if setup.durability == Durability::Synced {
            PersistMode::SyncData
        } else {
            PersistMode::Buffer
        };
        Ok(Self { items, database, mode })
    }

    /// Faster than a batch of one. An insert reaches the page cache by itself.
    fn put(&self, row: &Row) -> Result<()> {
        self.items.insert(&*row.key, row.value)?;
        if self.mode != PersistMode::Buffer {
            self.database.persist(self.mode)?;
        }
        Ok(())
    }
}

impl Contender for Fjall {
    fn append(&self, rows: &[Row]) -> Result<()> {
        let mut batch = self.database.batch().durability(Some(self.mode));
        rows.iter().for_each(|row| batch.insert(&self.items, &*row.key, row.value));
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

    fn prefix(&self, prefix: &[u8], seen: &mut Digest) -> Result<()> {
        for item in self.items.prefix(prefix) {
            let (key, value) = item.into_inner()?;
            seen.add(&key, &value);
        }
        Ok(())
    }

    fn get_then_put(&self, row: &Row, seen: &mut Digest) -> Result<()> {
        if let Some(value) = self.items.get(row.key)? {
            seen.add(&row.key, &value);
        }
        self.put(row)
    }

    /// Unlike lastword's, this is not atomic. It is fjall's fastest way for one writer.
    fn put_if_absent(&self, row: &Row) -> Result<bool> {
        if self.items.contains_key(row.key)? { Ok(false) } else { self.put(row).map(|()| true) }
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
