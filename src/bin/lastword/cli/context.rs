//! The options that every command shares, and the ways to open the store that they name.

use std::path::PathBuf;

use lastword::{CompactionStart, ErrorKind, OpenMode, OpenOptions, Store};

use crate::output;
use crate::process::descriptors;
use crate::process::failure::{Failure, Result};

/// How often a read is retried when a concurrent writer has made it stale.
pub const STALE_RETRIES: usize = 20;
/// The descriptors that a reader keeps for everything but the store's file cache.
const SPARE_DESCRIPTORS: usize = 32;

#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub struct Context {
    /// The store's directory
    #[arg(long, global = true, env = "LASTWORD_DIR", default_value = "./lastword-data")]
    pub dir: PathBuf,

    /// Do not compact in the background during `produce` and `serve`
    #[arg(long, global = true)]
    pub no_compactor: bool,
}

impl Context {
    /// Opens the store read-only, which works beside a process that writes it.
    pub fn read(&self) -> Result<Store> {
        let mut options = Store::options().mode(OpenMode::ReadOnly);
        // Unsynced messages survive the writer's compaction only while their file is kept open.
        if let Some(limit) = descriptors::raise_limit() {
            options = options.max_open_files(limit.saturating_sub(SPARE_DESCRIPTORS));
        }
        self.open(&options)
    }

    fn open(&self, options: &OpenOptions) -> Result<Store> {
        if self.dir.is_file() {
            let dir = self.dir.display();
            return Err(Failure::usage(format!("{dir} is a file, and a store is a directory")));
        }
        options.open(&self.dir).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Failure::from(error)
                .and("name one with --dir, or make one with \"lastword topic create\""),
            ErrorKind::Locked => Failure::from(error)
                .and("stop that process first; commands that only read work beside it"),
            _ => error.into(),
        })
    }

    /// Runs `work` on a read-only store, and again on a fresh one if a writer made it stale.
    pub fn read_with_retries<T>(&self, work: impl Fn(&Store) -> lastword::Result<T>) -> Result<T> {
        for _ in 0..STALE_RETRIES {
            match work(&self.read()?) {
                Err(error) if error.kind() == ErrorKind::Stale => {}
                result => return Ok(result?),
            }
        }
        Ok(work(&self.read()?)?)
    }

    /// Makes one change to an existing store, with no background work.
    pub fn write<T>(&self, change: impl FnOnce(&Store) -> Result<T>) -> Result<T> {
        self.with_store(without_threads(OpenMode::Existing), change)
    }

    /// The options for a long-running command: the compactor runs unless `--no-compactor` is given.
    pub fn running(&self, mode: OpenMode) -> OpenOptions {
        let compaction =
            if self.no_compactor { CompactionStart::Paused } else { CompactionStart::Running };
        Store::options().mode(mode).compaction(compaction)
    }

    /// Opens the store for writing, runs `work`, and closes the store even if that fails.
    pub fn with_store<T>(
        &self,
        options: OpenOptions,
        work: impl FnOnce(&Store) -> Result<T>,
    ) -> Result<T> {
        output::show_engine_warnings();
        let store = self.open(&options)?;
        match (work(&store), store.close()) {
            (result, Ok(())) => result,
            (Ok(_), Err(error)) => Err(error.into()),
            (Err(failure), Err(error)) => Err(failure.then(error.into())),
        }
    }
}

/// The options for a command that makes one change, and so needs no background work.
pub fn without_threads(mode: OpenMode) -> OpenOptions {
    Store::options().mode(mode).config(|config| config.compaction_threads(0))
}
