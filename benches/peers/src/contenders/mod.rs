//! The contenders, behind one interface.

pub mod bare;
mod commitlog;
mod fjall;
pub mod lastword;
mod redb;
#[cfg(feature = "rocksdb")]
mod rocksdb;

use std::path::Path;

use anyhow::{Result, bail};

use crate::workload::{Digest, Key, Row};

/// The cache of each peer that has its own: room for all of W's table, as the page cache has.
const CACHE_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// An append has reached the page cache when it returns. redb alone may keep it in memory.
    Buffered,
    /// An append is on disk when it returns.
    Synced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Who {
    Lastword,
    Commitlog,
    Fjall,
    Redb,
    Rocksdb,
    /// Plain system calls, with no engine.
    Bare,
    /// A copy into a mapped, reserved file.
    BareMapped,
}

impl Who {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lastword => "lastword",
            Self::Commitlog => "commitlog",
            Self::Fjall => "fjall",
            Self::Redb => "redb",
            Self::Rocksdb => "RocksDB",
            Self::Bare => "bare",
            Self::BareMapped => "bare, mapped",
        }
    }

    pub fn is_built(self) -> bool {
        self != Self::Rocksdb || cfg!(feature = "rocksdb")
    }

    /// Opens it in an empty directory, for about `bytes` of keys and values.
    pub fn open(
        self,
        dir: &Path,
        durability: Durability,
        bytes: u64,
    ) -> Result<Box<dyn Contender>> {
        Ok(match self {
            Self::Lastword => Box::new(lastword::Lastword::create(dir, durability, 1)?),
            Self::Commitlog => Box::new(commitlog::Commitlog::open(dir)?),
            Self::Fjall => Box::new(fjall::Fjall::open(dir, durability)?),
            Self::Redb => Box::new(redb::Redb::open(dir, durability)?),
            #[cfg(feature = "rocksdb")]
            Self::Rocksdb => Box::new(rocksdb::Rocksdb::open(dir, durability)?),
            #[cfg(not(feature = "rocksdb"))]
            Self::Rocksdb => bail!("RocksDB needs the feature \"rocksdb\""),
            Self::Bare => Box::new(bare::Write::open(dir, durability)?),
            Self::BareMapped => Box::new(bare::Mapped::open(dir, bytes)?),
        })
    }
}

/// An experiment asks of each contender only what it can do.
pub trait Contender: Sync {
    /// Appends one atomic batch.
    fn append(&self, rows: &[Row]) -> Result<()>;

    /// Reads every message in order.
    fn read(&self) -> Result<Digest> {
        bail!("it is not a log")
    }

    fn get(&self, _keys: &mut dyn Iterator<Item = Key>) -> Result<Digest> {
        bail!("it is not a table")
    }

    /// Reads the latest value of every key.
    fn scan(&self) -> Result<Digest> {
        bail!("it is not a table")
    }

    /// Leaves one value for each key, on disk.
    fn compact(&mut self) -> Result<()> {
        bail!("it does not compact")
    }
}
