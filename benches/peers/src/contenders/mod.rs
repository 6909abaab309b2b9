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

use crate::workload::{Digest, Key, Row, Shape, Workload};

/// The cache of each peer that has its own: room for all of W's table, as the page cache has.
const CACHE_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// An append has reached the page cache when it returns. redb alone may keep it in memory.
    Buffered,
    /// An append is on disk when it returns.
    Synced,
}

/// What a contender is opened for.
#[derive(Clone, Copy)]
pub struct Setup {
    pub workload: Workload,
    pub durability: Durability,
    /// Only lastword has queues.
    pub queues: u32,
    /// Only lastword and fjall are asked to compress.
    pub lz4: bool,
    /// Whether lastword keeps an ordered index, as the other tables always do.
    pub ordered: bool,
}

impl Setup {
    pub fn new(workload: Workload, durability: Durability) -> Self {
        let queues = match workload.shape {
            Shape::Random(_) => 1,
            Shape::Orders => 8,
        };
        Self { workload, durability, queues, lz4: false, ordered: false }
    }

    pub fn buffered(workload: Workload) -> Self {
        Self::new(workload, Durability::Buffered)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Who {
    Lastword,
    Commitlog,
    Fjall,
    Redb,
    Rocksdb,
    /// A server, unlike the others.
    Etcd,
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
            Self::Etcd => "etcd",
            Self::Bare => "bare",
            Self::BareMapped => "bare, mapped",
        }
    }

    pub fn is_available(self) -> bool {
        match self {
            Self::Rocksdb => cfg!(feature = "rocksdb"),
            Self::Etcd => crate::servers::etcd::is_installed(),
            _ => true,
        }
    }

    /// Opens it in an empty directory.
    pub fn open(self, dir: &Path, setup: Setup) -> Result<Box<dyn Contender>> {
        let Setup { workload, durability, .. } = setup;
        Ok(match self {
            Self::Lastword => Box::new(lastword::Lastword::create(dir, setup)?),
            Self::Commitlog => Box::new(commitlog::Commitlog::open(dir)?),
            Self::Fjall => Box::new(fjall::Fjall::open(dir, setup)?),
            Self::Redb => redb::open(dir, setup)?,
            #[cfg(feature = "rocksdb")]
            Self::Rocksdb => Box::new(rocksdb::Rocksdb::open(dir, durability)?),
            #[cfg(not(feature = "rocksdb"))]
            Self::Rocksdb => bail!("RocksDB needs the feature \"rocksdb\""),
            Self::Etcd => bail!("etcd is a server"),
            Self::Bare => Box::new(bare::Write::open(dir, durability)?),
            Self::BareMapped => Box::new(bare::Mapped::open(dir, workload.bytes())?),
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

    /// Gets keys a batch at a time.
    fn get_many(&self, _keys: &[Key], _batch: usize) -> Result<Digest> {
        bail!("it gets one key at a time")
    }

    /// Adds the rows of a prefix to `seen`, in order and as they are at one moment.
    fn prefix(&self, _prefix: &[u8], _seen: &mut Digest) -> Result<()> {
        bail!("it has no ranges")
    }

    /// Adds the key's value to `seen`, if it has one, and then writes the row.
    fn get_then_put(&self, _row: &Row, _seen: &mut Digest) -> Result<()> {
        bail!("it does not update single keys")
    }

    /// Writes the row unless its key has a value, and says whether it did.
    fn put_if_absent(&self, _row: &Row) -> Result<bool> {
        bail!("it does not update single keys")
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
