//! One directory of a store, with errors that say whose it is.

use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Env;
use super::delete::PendingDeletes;
use crate::disk::{Access, Disk, File};
use crate::error::{Damage, Error, ErrorDetail, ErrorKind, IoContext, Outcome, Result};
use crate::format::DecodeError;
use crate::runtime::QueueJobs;

/// Ends the name of a file or directory that nothing relies on yet.
pub(crate) const TEMPORARY: &str = ".tmp";
/// No file that is read whole is anywhere near this long.
const MAX_WHOLE_FILE: u64 = 1 << 30;

pub(crate) struct Dir {
    pub env: Arc<Env>,
    pub path: PathBuf,
    /// Whose it is, as in `topic "prices" queue 3`.
    pub owner: String,
    /// The topic that it belongs to.
    pub topic: Option<String>,
    /// In the directory of an open queue, that queue's background jobs.
    pub jobs: Option<Arc<QueueJobs>>,
    pub pending_deletes: PendingDeletes,
}

impl Dir {
    pub(super) fn new(env: Arc<Env>, path: PathBuf, owner: String) -> Self {
        Self { env, path, owner, topic: None, jobs: None, pending_deletes: Default::default() }
    }

    pub(crate) fn disk(&self) -> &dyn Disk {
        &*self.env.disk
    }

    pub(crate) fn error(&self, kind: ErrorKind, text: impl Display) -> Error {
        Error::new(kind, format!("{}: {text}", self.owner))
    }

    /// The file `name` is damaged, and with it `offsets`.
    #[cold]
    pub(crate) fn damaged(
        &self,
        name: &str,
        offsets: Option<Range<u64>>,
        why: impl Display,
    ) -> Error {
        let file = self.path.join(name);
        let what = match &offsets {
            Some(Range { start, end: u64::MAX }) => {
                format!("offsets from {start} on are damaged ({}: {why})", file.display())
            }
            Some(offsets) => format!("offsets {offsets:?} are damaged ({}: {why})", file.display()),
            None => format!("{} is damaged ({why})", file.display()),
        };
        let topic = self.topic.as_ref().map(|topic| format!(" {topic}")).unwrap_or_default();
        self.error(ErrorKind::Damaged, format!("{what}; run \"lastword repair{topic}\""))
            .with_detail(ErrorDetail::Damage(Damage { file, offsets }))
    }

    /// The file `name` could not be decoded.
    #[cold]
    pub(crate) fn decode_error(
        &self,
        name: &str,
        offsets: Option<Range<u64>>,
        cause: &DecodeError,
    ) -> Error {
        if cause.is_unsupported() {
            let text = format!("{}: {cause}", self.path.join(name).display());
            return self.error(ErrorKind::Unsupported, text);
        }
        self.damaged(name, offsets, cause)
    }

    /// The error for a reader whose files the process that writes the store has replaced.
    #[cold]
    pub(crate) fn stale_error(&self) -> Error {
        let text =
            "the process that writes the store replaced its files during the read; read again";
        self.error(ErrorKind::Stale, text)
    }

    /// Whether the directory itself was removed or renamed.
    pub(crate) fn is_gone(&self) -> bool {
        matches!(found(self.disk().list(&self.path)), Ok(None))
    }

    pub(crate) fn list(&self) -> Result<Vec<String>> {
        self.disk().list(&self.path).io_context("list", &self.path)
    }

    /// [`Dir::list`], with no names if the directory is missing.
    pub(crate) fn list_if_there(&self) -> Result<Vec<String>> {
        Ok(found(self.disk().list(&self.path)).io_context("list", &self.path)?.unwrap_or_default())
    }

    /// A directory in it, with the same owner.
    pub(crate) fn child(&self, name: &str) -> Self {
        let child = Self::new(self.env.clone(), self.path.join(name), self.owner.clone());
        Self { topic: self.topic.clone(), ..child }
    }

    /// In a topic's directory, the directory of one of its queues.
    pub(crate) fn of_queue(&self, number: u32) -> Self {
        Self { owner: format!("{} queue {number}", self.owner), ..self.child(&number.to_string()) }
    }

    /// The directory in it that holds the topic `name`.
    pub(crate) fn of_topic(&self, name: &str, directory: &str) -> Self {
        Self { owner: format!("topic {name:?}"), topic: Some(name.into()), ..self.child(directory) }
    }

    /// Creates the directory itself, which must not exist yet.
    pub(crate) fn create_dir(&self) -> Result<()> {
        self.disk().create_dir(&self.path).io_context("create", &self.path)
    }

    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<()> {
        let from = self.path.join(from);
        self.disk().rename(&from, &self.path.join(to)).io_context("rename", &from)
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.disk().sync_dir(&self.path).io_context("sync", &self.path)
    }

    /// Opens a file, or returns `None` if there is none.
    pub(crate) fn open(&self, name: &str, access: Access) -> Result<Option<Arc<dyn File>>> {
        let path = self.path.join(name);
        found(self.disk().open(&path, access)).io_context("open", &path)
    }

    /// Makes an empty file, in place of any that an attempt before this one left.
    pub(crate) fn create(&self, name: &str) -> Result<Arc<dyn File>> {
        let path = self.path.join(name);
        let mut made = self.disk().open(&path, Access::Create);
        if made.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists) {
            self.remove(name)?;
            made = self.disk().open(&path, Access::Create);
        }
        made.io_context("create", &path)
    }

    /// Removes a file, if it is there.
    pub(crate) fn remove(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        found(self.disk().remove_file(&path)).map(drop).io_context("remove", &path)
    }

    /// Removes a directory and all in it, if it is there.
    pub(crate) fn remove_tree(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        found(self.disk().remove_tree(&path)).map(drop).io_context("remove", &path)
    }

    /// A whole small file, or `None` if there is none.
    pub(crate) fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Self::read_at_path(self.disk(), &self.path.join(name))
    }

    /// Decodes a file that must be there.
    pub(crate) fn load<T>(
        &self,
        name: &str,
        decode: impl FnOnce(&[u8]) -> Result<T, DecodeError>,
    ) -> Result<T> {
        let bytes =
            self.read(name)?.ok_or_else(|| self.damaged(name, None, "the file is missing"))?;
        decode(&bytes).map_err(|cause| self.decode_error(name, None, &cause))
    }

    /// Replaces the file `name` atomically and durably. On a full disk it uses the reserve.
    ///
    /// After an error whose outcome is unknown, either content may be found after a restart.
    pub(crate) fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let temporary = format!("{name}{TEMPORARY}");
        let written = self.env.space.reserve.use_if_full(|| self.write_synced(&temporary, bytes));
        written.inspect_err(|_| _ = self.remove(&temporary))?;
        let path = self.path.join(name);
        let renamed =
            self.disk().rename(&self.path.join(temporary), &path).io_context("replace", &path);
        renamed.and_then(|()| self.sync()).map_err(|error| error.with_outcome(Outcome::Unknown))
    }

    fn write_synced(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let (file, path) = (self.create(name)?, self.path.join(name));
        file.write_at(0, bytes).io_context("write", &path)?;
        file.sync().io_context("sync", &path)
    }

    /// [`Dir::read`] for a file that is read before there is a store to own it.
    pub(crate) fn read_at_path(disk: &dyn Disk, path: &Path) -> Result<Option<Vec<u8>>> {
        let read = |file: Arc<dyn File>| {
            let mut bytes = vec![0; file.len()?.min(MAX_WHOLE_FILE) as usize];
            file.read_at(0, &mut bytes).map(|()| bytes)
        };
        let opened = found(disk.open(path, Access::Read));
        opened.and_then(|file| file.map(read).transpose()).io_context("read", path)
    }
}

/// Creates a directory and any that are missing above it.
pub(crate) fn create_dir_all(disk: &dyn Disk, path: &Path) -> Result<()> {
    let mut created = disk.create_dir(path);
    if created.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        && let Some(parent) = path.parent().filter(|parent| *parent != Path::new(""))
    {
        create_dir_all(disk, parent)?;
        created = disk.create_dir(path);
    }
    match created {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created.io_context("create", path),
    }
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
