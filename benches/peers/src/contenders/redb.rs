//! redb, with its defaults. One read transaction serves all gets, which is its fastest way.

use std::path::Path;

use anyhow::Result;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::{CACHE_BYTES, Contender, Durability, Setup};
use crate::workload::{Digest, Key, Row, Shape, orders, random};

/// Its keys have a fixed length, which it finds faster.
struct Redb<const KEY_LEN: usize> {
    database: Database,
    durability: Durability,
}

pub fn open(dir: &Path, Setup { workload, durability, .. }: Setup) -> Result<Box<dyn Contender>> {
    let database = Database::builder().set_cache_size(CACHE_BYTES).create(dir.join("w.redb"))?;
    Ok(match workload.shape {
        Shape::Random(_) => Box::new(Redb::<{ random::KEY_LEN }> { database, durability }),
        Shape::Orders => Box::new(Redb::<{ orders::KEY_LEN }> { database, durability }),
    })
}

impl<const KEY_LEN: usize> Redb<KEY_LEN> {
    const TABLE: TableDefinition<'static, &'static [u8; KEY_LEN], &'static [u8]> =
        TableDefinition::new("w");

    fn fixed(key: &[u8]) -> Result<&[u8; KEY_LEN]> {
        Ok(key.try_into()?)
    }
}

impl<const KEY_LEN: usize> Contender for Redb<KEY_LEN> {
    fn append(&self, rows: &[Row]) -> Result<()> {
        let mut transaction = self.database.begin_write()?;
        if self.durability == Durability::Buffered {
            transaction.set_durability(redb::Durability::None)?;
        }
        let mut table = transaction.open_table(Self::TABLE)?;
        for row in rows {
            table.insert(Self::fixed(&row.key)?, row.value)?;
        }
        drop(table);
        Ok(transaction.commit()?)
    }

    fn get(&self, keys: &mut dyn Iterator<Item = Key>) -> Result<Digest> {
        let (table, mut digest) =
            (self.database.begin_read()?.open_table(Self::TABLE)?, Digest::default());
        for key in keys {
            if let Some(value) = ReadableTable::get(&table, Self::fixed(&key)?)? {
                digest.add(&key, value.value());
            }
        }
        Ok(digest)
    }

    fn scan(&self) -> Result<Digest> {
        let (table, mut digest) =
            (self.database.begin_read()?.open_table(Self::TABLE)?, Digest::default());
        for item in table.iter()? {
            let (key, value) = item?;
            digest.add(key.value(), value.value());
        }
        Ok(digest)
    }

    /// A tree never holds an old value, so all that is left to do is a durable commit.
    fn compact(&mut self) -> Result<()> {
        Ok(self.database.begin_write()?.commit()?)
    }
}
