//! Opening a store, and creating a new one.

use std::any::Any;
use std::io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
use std::path::Path;
use std::sync::Arc;

use super::nesting::check_outside_topics;
use super::options::{CompactionStart, OpenMode, OpenOptions};
use super::{CloseGuard, StoreInner, staging};
use crate::compaction::CompactionControl;
use crate::disk::{Access, Disk, LOCK_LEN, LockResult};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::format::catalog::{STORE_FILE, StoreFile};
use crate::format::envelope::FormatVersion;
use crate::format::journal::{JournalFileId, MANIFEST_NAME, decode_manifest};
use crate::format::{status, timeline};
use crate::fs::{Dir, Env, EnvMode, Platform, RESERVE_FILE, TimelineFile, create_dir_all};
use crate::group::GroupRegistry;
use crate::journal::Journal;
use crate::log::JournalCommit;
use crate::runtime::{JobKind, NEVER, Subject};
use crate::sync::Mutex;
use crate::time::TimelineOrigin;
use crate::topic::catalog::{Catalog, INTERNAL, TOPICS};
use crate::transaction::Coordinator;

const LOCK_FILE: &str = "lock";

impl OpenOptions {
    pub(crate) fn open_inner(&self, path: &Path) -> Result<Arc<CloseGuard>> {
        let (platform, read_only) = (self.platform(), self.mode == OpenMode::ReadOnly);
        let (disk, may_create) = (&*platform.disk, self.mode == OpenMode::Create);
        let has_topics = || disk.list(&path.join(TOPICS)).is_ok_and(|topics| !topics.is_empty());
        if may_create {
            check_outside_topics(disk, path)?;
            create_dir_all(disk, path)?;
            if !has_topics() {
                check_names_are_free(disk, path)?;
            }
        } else if !has_store_file(disk, path)? && !has_topics() {
            return Err(no_store(path));
        }
        let lock = (!read_only).then(|| lock(disk, path)).transpose()?;

        let directory = |seed| store_dir(&platform, path, seed, read_only);
        let is_new = may_create && !has_store_file(disk, path)? && !has_topics();
        if is_new {
            let file = StoreFile::new(disk.random());
            sync_ancestors(disk, path)?;
            Journal::create(&directory(0))?;
            directory(0).replace(STORE_FILE, &file.encode())?;
        }
        let mut file = directory(0).load(STORE_FILE, StoreFile::decode)?;
        if file.version == FormatVersion::V1 && !read_only {
            file = upgrade(&directory(0), file)?;
        }
        let (dir, config) = (directory(file.seed), self.overrides.apply(file.config)?);
        let origin = if is_new { TimelineOrigin::NewStore } else { TimelineOrigin::Unrecorded };
        if !read_only {
            // This comes before recovery, which may need the space, and cuts no file that is linked.
            staging::remove_all(&dir);
        }
        TimelineFile::load(&dir, origin)?;
        let control = Arc::new(CompactionControl::new(&dir.env, config));
        control.set_paused(self.compaction == CompactionStart::Paused);
        dir.env.configure(&config);
        let commit = Arc::new(JournalCommit::new(Journal::open(&dir, file.version)?));
        let catalog = Arc::new(Catalog::open(&dir, TOPICS, &control, &commit)?);
        let internal = Arc::new(Catalog::open(&dir, INTERNAL, &control, &commit)?);
        commit.journal.forget_read();
        let groups = GroupRegistry::new(&dir.env, &control, &catalog, &internal);
        if self.awaits_tombstone_holds {
            groups.await_external_holds();
        }
        let catalogs = [catalog.clone(), internal.clone()];
        let transactions = Coordinator::new(&dir.env, &control, catalogs, &groups, file.version);
        if !read_only {
            catalog.make_directory(&dir)?;
            // On a full disk the store still opens. Each write that needs the reserve tries again.
            _ = dir.env.space.reserve.hold();
            _ = TimelineFile::save_if_due(&dir);
        }
        let (file, overrides, lock) = (Mutex::new(file), self.overrides.clone(), Mutex::new(lock));
        let store = Arc::new(StoreInner {
            dir,
            control,
            commit,
            catalog,
            internal,
            groups,
            transactions,
            file,
            overrides,
            workers: Default::default(),
            monitor: Default::default(),
            memtables: Default::default(),
            lock,
        });
        let (env, control) = (&store.dir.env, &store.control);
        _ = control.holds.set(Arc::<GroupRegistry>::downgrade(&store.groups));
        if !read_only {
            env.status.open(path);
            env.status.update(env, |status| status.paused = control.is_paused());
            env.space.update_allowance();
            _ = env.space.reclaimer.set(Arc::<StoreInner>::downgrade(&store));
            _ = env.unsynced.flusher.set(Arc::<StoreInner>::downgrade(&store));
            env.scheduler.schedule_overdue(JobKind::Maintain, &Subject::Store, NEVER);
            // What an earlier process has left goes now, or else in the background.
            _ = super::journal::erase(&store);
        }
        store.transactions.recover();
        let guard = Arc::new(CloseGuard(store));
        guard.0.workers.adjust(&guard.0).map(|()| guard)
    }
}

/// Gives a store of format 1 a journal. On a full disk it stays as it is, and does without.
fn upgrade(dir: &Dir, file: StoreFile) -> Result<StoreFile> {
    if is_foreign_journal(dir.disk(), &dir.path) {
        let text = format_args!(
            "it needs the name {MANIFEST_NAME:?} for a file of its own; move that away"
        );
        return Err(dir.error(ErrorKind::AlreadyExists, text));
    }
    let upgraded = StoreFile { version: FormatVersion::V2, ..file };
    match Journal::create(dir).and_then(|()| dir.replace(STORE_FILE, &upgraded.encode())) {
        Err(error) if error.kind() == ErrorKind::DiskFull => Ok(file),
        replaced => replaced.map(|()| upgraded),
    }
}

/// Whether the name of the journal's manifest is taken by anything but an empty one.
fn is_foreign_journal(disk: &dyn Disk, path: &Path) -> bool {
    let bytes = Dir::read_at_path(disk, &path.join(MANIFEST_NAME));
    let is_foreign = |bytes: Vec<u8>| decode_manifest(&bytes) != Ok(Vec::new());
    bytes.is_ok_and(|bytes| bytes.is_some_and(is_foreign))
}

/// Refuses to create a store that would overwrite someone else's file. An interrupted creation
/// leaves only a lock file with a process id and an empty journal, since the others are written
/// after the store's file.
fn check_names_are_free(disk: &dyn Disk, path: &Path) -> Result<()> {
    let names = disk.list(path).io_context("list", path)?;
    let is_foreign = |name: &&String| match name.as_str() {
        RESERVE_FILE | status::FILE_NAME | timeline::FILE_NAME => true,
        MANIFEST_NAME => is_foreign_journal(disk, path),
        LOCK_FILE => {
            let len = disk.open(&path.join(name), Access::Read).and_then(|file| file.len());
            len.is_ok_and(|len| len != 0 && len != LOCK_LEN as u64)
        }
        _ => JournalFileId::parse_number(name).is_some(),
    };
    match names.iter().find(is_foreign) {
        Some(name) if !has_store_file(disk, path)? => {
            let why = format!("holds no store, and a new one would write over its file {name:?}");
            let text = format!("{} {why}; choose an empty directory", path.display());
            Err(Error::new(ErrorKind::AlreadyExists, text))
        }
        _ => Ok(()),
    }
}

fn has_store_file(disk: &dyn Disk, path: &Path) -> Result<bool> {
    Ok(Dir::read_at_path(disk, &path.join(STORE_FILE))?.is_some())
}

/// The directory of the store at `path`, whose keys are hashed with `seed`.
pub(crate) fn store_dir(platform: &Platform, path: &Path, seed: u64, read_only: bool) -> Dir {
    let mode = if read_only { EnvMode::Secondary } else { EnvMode::Primary };
    Env::open(platform.clone(), path, seed, mode)
}

pub(crate) fn no_store(path: &Path) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no store at {}", path.display()))
}

pub(crate) fn lock(disk: &dyn Disk, dir: &Path) -> Result<Box<dyn Any + Send + Sync>> {
    let path = dir.join(LOCK_FILE);
    match disk.lock(&path).io_context("lock", &path)? {
        LockResult::Acquired(guard) => Ok(guard),
        LockResult::Busy(holder) => {
            let holder = holder.map_or("another process".into(), |id| format!("process {id}"));
            let text = format!("the store at {} is locked by {holder}", dir.display());
            Err(Error::new(ErrorKind::Locked, text))
        }
    }
}

/// Makes a new store's path durable, no matter who created its directories or when.
pub(crate) fn sync_ancestors(disk: &dyn Disk, path: &Path) -> Result<()> {
    for (level, parent) in path.ancestors().skip(1).enumerate() {
        let parent = if parent == Path::new("") { Path::new(".") } else { parent };
        let synced = disk.sync_dir(parent);
        match synced.as_ref().map_err(|error| error.kind()) {
            // A directory that this user cannot sync is not one that this user has created.
            Err(PermissionDenied) => break,
            Err(InvalidInput | ReadOnlyFilesystem) if level != 0 => break,
            _ => synced.io_context("sync", parent)?,
        }
    }
    Ok(())
}
