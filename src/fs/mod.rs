//! The file layer: directories, cached files, free space, and the store's own small files.
//!
//! A [`Dir`] is one directory of a store, and gives errors that name their owner. Each holds the
//! store's [`Env`], which is how higher layers reach what the whole store shares: the
//! [`cache`] of descriptors and mappings, the free [`space`], and the [`delete`]s to retry.

mod cache;
mod cached_file;
mod decisions;
mod delete;
mod dir;
mod env;
mod file_writer;
mod links;
mod memtable_budget;
mod patch;
mod reserve;
mod space;
mod status_file;
mod timeline_file;
mod unsynced;

pub(crate) use cache::{Cache, CacheSlot};
pub(crate) use cached_file::{CachedFile, ReadWindow};
pub(crate) use delete::{Cleanup, Priority, free_blocks};
pub(crate) use dir::{Dir, TEMPORARY, create_dir_all};
pub use env::Reads;
pub(crate) use env::{Env, EnvMode, KeyHasher, Platform};
pub(crate) use file_writer::FileWriter;
pub(crate) use links::{CopyMethod, link_or_copy, parse_quarantined, quarantine};
pub(crate) use patch::Patch;
pub(crate) use reserve::FILE_NAME as RESERVE_FILE;
pub(crate) use space::{Purpose, Reclaimer, Shortage};
pub(crate) use status_file::StatusWriter;
pub(crate) use timeline_file::TimelineFile;
pub(crate) use unsynced::Flusher;
