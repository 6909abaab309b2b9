//! The disk as one process sees it. Once that process has ended, none of its handles work.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::OperationKind as Kind;
use super::contents::PAGE;
use super::machine::Completion::{Part, Whole};
use super::machine::{Completion, Machine, MachineState};
use super::tree::Inode;
use crate::disk::{
    Access, Capacity, Disk, File, LockResult, Mapping, MountId, Sharing, StatusFile,
    WritableMapping,
};

/// The minimum that a read from a mapping copies, where its range allows.
const READ_AHEAD: usize = 16 << 10;

/// What an operation does to the machine, as far as a fault lets it.
trait Work<T>: FnOnce(&mut MachineState, Completion) -> io::Result<T> {}
impl<T, F: FnOnce(&mut MachineState, Completion) -> io::Result<T>> Work<T> for F {}

#[derive(Clone)]
pub(super) struct Process {
    pub(super) machine: Arc<Machine>,
    pub(super) id: u64,
}

impl Process {
    fn run<T>(&self, kind: Kind, path: &Path, work: impl Work<T>) -> io::Result<T> {
        let finish = |state: &mut _, (), completion| work(state, completion);
        self.machine.operate((self.id, kind, path), |_| (), finish)
    }
}

impl Disk for Process {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.run(Kind::CreateDir, path, |state, _| {
            full_unless(state.tree.find(path).is_ok() || state.room_for(1) == 1)?;
            state.tree.create_dir(path)
        })
    }

    /// The simulation has no symbolic links, and its working directory is the root.
    fn resolve(&self, path: &Path) -> PathBuf {
        let mut resolved = PathBuf::from("/");
        for component in path.components() {
            match component {
                Component::ParentDir => _ = resolved.pop(),
                component => resolved.push(component),
            }
        }
        resolved
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.run(Kind::List, dir, |state, _| state.tree.list(dir))
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let kind = if access == Access::Create { Kind::Create } else { Kind::Open };
        self.run(kind, path, |state, _| {
            let _descriptor = state.new_descriptor()?;
            let inode = match access {
                Access::Create => state.tree.create_file(path)?,
                Access::Read | Access::Write => state.tree.find_file(path)?,
            };
            let (process, _hold) = (self.clone(), state.tree.hold(inode));
            let target = Arc::new(OpenInode { process, inode, path: path.to_owned(), _hold });
            Ok(Arc::new(OpenFile { target, access, _descriptor }) as Arc<dyn File>)
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.run(Kind::Rename, to, |state, _| state.tree.rename(from, to))
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.run(Kind::Link, to, |state, _| state.tree.link(from, to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.run(Kind::Remove, path, |state, _| {
            state.tree.find_file(path)?;
            state.tree.unlink(path)
        })
    }

    fn remove_tree(&self, path: &Path) -> io::Result<()> {
        self.run(Kind::Remove, path, |MachineState { tree, rng, .. }, completion| {
            tree.remove_tree(path, || completion == Whole || rng.bool())
        })
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.run(Kind::SyncDir, dir, |state, _| state.tree.sync_dir(dir))
    }

    fn lock(&self, path: &Path) -> io::Result<LockResult> {
        self.run(Kind::Lock, path, |state, _| {
            let descriptor = state.new_descriptor()?;
            let inode = state.tree.find_file(path).or_else(|_| state.tree.create_file(path))?;
            let holder = state.running.locks.entry(inode).or_default();
            if holder.strong_count() > 0 {
                return Ok(LockResult::Busy(Some(std::process::id())));
            }
            let token = Arc::new(());
            *holder = Arc::downgrade(&token);
            Ok(LockResult::Acquired(Box::new((token, descriptor))))
        })
    }

    /// A status file ends with its process, so it is kept in memory and counts as no operation.
    fn create_status_file(&self, path: &Path, _: usize) -> io::Result<Box<dyn StatusFile>> {
        let (mut state, content) = (self.machine.state.lock(), Arc::default());
        state.check_alive(self.id)?;
        state.running.status_files.insert(path.into(), Arc::downgrade(&content));
        Ok(Box::new(content))
    }

    fn read_status_file(&self, path: &Path, _: usize) -> Option<Vec<u8>> {
        let content = self.machine.state.lock().running.status_files.get(path)?.upgrade()?;
        Some(content.lock().clone())
    }

    fn capacity(&self, _: &Path) -> Option<Capacity> {
        let state = self.machine.state.lock();
        let total = state.features.capacity?;
        let free = total.saturating_sub(state.tree.used_bytes());
        Some(Capacity { total, free: free - free % PAGE as u64 })
    }

    fn boot_id(&self) -> Option<u64> {
        let state = self.machine.state.lock();
        state.features.boot_id.then_some(state.boot)
    }

    fn mount_id(&self, file: &Path) -> Option<MountId> {
        let state = self.machine.state.lock();
        Some(MountId::FileSystem(state.mounts << 32 ^ state.tree.find_file(file).ok()?))
    }

    fn random(&self) -> u64 {
        self.machine.state.lock().rng.u64(..)
    }
}

impl StatusFile for Arc<Mutex<Vec<u8>>> {
    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        *self.lock() = bytes.into();
        Ok(())
    }
}

/// The file behind a descriptor or a mapping.
struct OpenInode {
    process: Process,
    inode: Inode,
    path: PathBuf,
    _hold: Arc<()>,
}

impl OpenInode {
    fn run<T>(&self, kind: Kind, work: impl Work<T>) -> io::Result<T> {
        self.process.run(kind, &self.path, work)
    }

    fn check_no_reader_holds(&self, state: &mut MachineState, changed: &Range<usize>) {
        let leases = state.running.leases.get(&self.inode).into_iter().flatten();
        let mut held = leases.filter(|(_, token)| token.strong_count() > 0);
        if held.any(|(held, _)| held.start.max(changed.start) < held.end.min(changed.end)) {
            state.violation(&self.path, "bytes that a reader holds were overwritten or cut off");
        }
    }

    fn write(&self, state: &mut MachineState, at: usize, bytes: &[u8]) {
        let range = at..at + bytes.len();
        self.check_no_reader_holds(state, &range);
        state.counts.bytes_written += bytes.len() as u64;
        state.tree.copied_pages += state.tree.contents(self.inode).shared_pages(&range);
        state.tree.contents(self.inode).write(at, bytes, &mut state.rng);
    }

    fn truncate(&self, state: &mut MachineState, len: u64) {
        self.check_no_reader_holds(state, &(len as usize..usize::MAX));
        state.tree.contents(self.inode).set_len(len as usize);
    }

    /// Whether there is room to copy the shared pages of `range`.
    fn can_unshare(&self, state: &mut MachineState, range: &Range<usize>) -> bool {
        let shared = state.tree.contents(self.inode).shared_pages(range);
        state.room_for(shared) == shared
    }

    /// The longest prefix of `range` that there is room for.
    fn fitting(&self, state: &mut MachineState, range: Range<usize>) -> Range<usize> {
        let needed = state.tree.contents(self.inode).unallocated_pages(&range);
        let missing = needed - state.room_for(needed);
        if missing == 0 {
            return range;
        }
        range.start..range.start.max((range.end.div_ceil(PAGE) - missing) * PAGE)
    }
}

/// The prefix of `range` that an operation completes.
fn reached(state: &mut MachineState, range: Range<usize>, completion: Completion) -> Range<usize> {
    match completion {
        Whole => range,
        _ => range.start..state.rng.u64(range.start as u64..=range.end as u64) as usize,
    }
}

fn full_unless(fits: bool) -> io::Result<()> {
    if fits { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
}

struct OpenFile {
    target: Arc<OpenInode>,
    access: Access,
    _descriptor: Arc<()>,
}

impl OpenFile {
    /// Runs an operation that needs a writable descriptor.
    fn change<T>(&self, kind: Kind, work: impl Work<T>) -> io::Result<T> {
        if self.access == Access::Read {
            return Err(ErrorKind::PermissionDenied.into());
        }
        self.target.run(kind, work)
    }

    fn new_map(&self, state: &mut MachineState, len: u64) -> SimMapping {
        let (target, _mapping) = (self.target.clone(), state.new_mapping());
        SimMapping { target, len: len as usize, _mapping, _claim: None }
    }
}

impl File for OpenFile {
    fn len(&self) -> io::Result<u64> {
        self.target
            .run(Kind::Len, |state, _| Ok(state.tree.contents(self.target.inode).len() as u64))
    }

    fn read_at(&self, at: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.target.run(Kind::Read, |state, _| {
            let contents = state.tree.contents(self.target.inode);
            let end = at.saturating_add(buffer.len() as u64);
            if !buffer.is_empty() && end > contents.len() as u64 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            contents.read(at as usize, buffer);
            state.counts.bytes_read += buffer.len() as u64;
            Ok(())
        })
    }

    fn write_at(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(Kind::Write, |state, completion| {
            let range = reached(state, at as usize..at as usize + bytes.len(), completion);
            full_unless(self.target.can_unshare(state, &range))?;
            let range = self.target.fitting(state, range);
            self.target.write(state, range.start, &bytes[..range.len()]);
            full_unless(range.len() == bytes.len())
        })
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.change(Kind::SetLen, |state, _| {
            self.target.truncate(state, len);
            Ok(())
        })
    }

    fn sharing(&self) -> io::Result<Sharing> {
        self.target.run(Kind::Len, |state, _| Ok(state.tree.sharing(self.target.inode)))
    }

    fn truncate_unless_shared(&self, len: u64) -> io::Result<bool> {
        self.change(Kind::SetLen, |state, _| {
            let alone = state.tree.sharing(self.target.inode) == Sharing::Exclusive;
            if alone {
                self.target.truncate(state, len);
            }
            Ok(alone)
        })
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        self.change(Kind::Reserve, |state, completion| {
            let allocated = reached(state, range.start as usize..range.end as usize, completion);
            let allocated = self.target.fitting(state, allocated);
            state.tree.contents(self.target.inode).reserve(&allocated);
            full_unless(allocated.end as u64 == range.end)
        })
    }

    fn sync(&self) -> io::Result<()> {
        let OpenInode { process, inode, path, .. } = &*self.target;
        process.machine.operate(
            (process.id, Kind::Sync, path),
            |state| state.tree.contents(*inode).begin_sync(),
            |MachineState { tree, rng, .. }, sync, completion| {
                let arrives = || completion == Whole || (completion == Part && rng.bool());
                tree.contents(*inode).end_sync(sync, arrives);
                Ok(())
            },
        )
    }

    /// This does nothing, since a simulated power cut may keep unsynced bytes anyway.
    fn start_writeback(&self, _: Range<u64>) {}

    fn map(&self, len: u64) -> io::Result<Arc<dyn Mapping>> {
        self.target.run(Kind::Map, |state, _| Ok(Arc::new(self.new_map(state, len)) as _))
    }

    fn map_unsynced(&self, len: u64) -> io::Result<Arc<dyn Mapping>> {
        self.target.run(Kind::Map, |state, _| {
            let _claim = Some(state.running.claims.entry(self.target.inode).or_default().clone());
            Ok(Arc::new(SimMapping { _claim, ..self.new_map(state, len) }) as _)
        })
    }

    fn is_mapped_unsynced(&self) -> io::Result<bool> {
        let state = self.target.process.machine.state.lock();
        let claims = state.running.claims.get(&self.target.inode);
        Ok(claims.is_some_and(|claims| Arc::strong_count(claims) > 1))
    }

    fn map_writable(&self, len: u64) -> io::Result<Option<Box<dyn WritableMapping>>> {
        self.change(Kind::Map, |state, _| {
            Ok(state.features.mapped_tails.then(|| Box::new(self.new_map(state, len)) as _))
        })
    }
}

struct SimMapping {
    target: Arc<OpenInode>,
    len: usize,
    _mapping: Arc<()>,
    _claim: Option<Arc<()>>,
}

/// A copy that stands for bytes of a mapping.
struct MappedCopy {
    copy: Vec<u8>,
    _lease: Arc<()>,
    _map: Arc<SimMapping>,
}

impl AsRef<[u8]> for MappedCopy {
    fn as_ref(&self) -> &[u8] {
        &self.copy
    }
}

impl Mapping for SimMapping {
    fn bytes(self: Arc<Self>, range: Range<u64>, min_len: usize) -> io::Result<Bytes> {
        let OpenInode { process, inode, path, .. } = &*self.target;
        let mut state = process.machine.state.lock();
        state.check_alive(process.id)?;
        if range.start > range.end || range.end > self.len as u64 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let range = range.start as usize..range.end as usize;
        if !range.is_empty() && range.end > state.tree.contents(*inode).len() {
            state.violation(path, "a mapping was read past the file's end");
        }
        let mut copy = vec![0; range.len().min(min_len.max(READ_AHEAD))];
        state.tree.contents(*inode).read(range.start, &mut copy);
        state.counts.bytes_read += copy.len() as u64;

        // A real mapping hands out the whole range, so all of it must stay as it is.
        let lease = Arc::new(());
        let leases = state.running.leases.entry(*inode).or_default();
        if leases.len() == leases.capacity() {
            leases.retain(|(_, token)| token.strong_count() > 0);
        }
        leases.push((range, Arc::downgrade(&lease)));
        Ok(Bytes::from_owner(MappedCopy { copy, _lease: lease, _map: self.clone() }))
    }
}

impl WritableMapping for SimMapping {
    fn read_at(&self, at: u64, buffer: &mut [u8]) {
        let OpenInode { process, inode, path, .. } = &*self.target;
        let mut state = process.machine.state.lock();
        if state.check_alive(process.id).is_err() {
            return;
        }
        if at as usize + buffer.len() > self.len.min(state.tree.contents(*inode).len()) {
            state.violation(path, "a mapping was read past the file's end");
        }
        state.tree.contents(*inode).read(at as usize, buffer);
    }

    fn write_at(&mut self, at: u64, bytes: &[u8]) {
        let (target, range) = (&self.target, at as usize..at as usize + bytes.len());
        // Only a process that has ended gets an error here, so it can be ignored.
        _ = target.run(Kind::MappedWrite, |state, completion| {
            let contents = state.tree.contents(target.inode);
            if range.end > self.len.min(contents.len()) || contents.unallocated_pages(&range) > 0 {
                state.violation(&target.path, "a mapped write passed the reserved space");
            }
            if !target.can_unshare(state, &range) {
                state.violation(&target.path, "a mapped write to a shared block found no space");
            }
            // A copy in memory may run in either direction.
            let len = reached(state, range.clone(), completion).len();
            let skip = if len < bytes.len() && state.rng.bool() { bytes.len() - len } else { 0 };
            target.write(state, range.start + skip, &bytes[skip..skip + len]);
            Ok(())
        });
    }
}
