//! The controls of the simulated disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::contents::Contents;
use super::machine::{Features, Machine, MachineState};
use super::process::Process;
use super::tree::DirTree;
use super::{Counts, Fault, Keep, Operation};
use crate::debug::impl_debug;
use crate::disk::Disk;

/// A file system in memory that loses what was not synced, and fails on demand.
///
/// Clones share one disk. It starts with an empty root directory, where relative paths also begin.
/// A kill or a power cut ends every store that is open on it: their calls fail from then on, and
/// dropping them changes nothing. Open a new store to recover.
///
/// ```
/// use lastword::sim::{Keep, SimDisk};
///
/// let disk = SimDisk::new(7);
/// disk.write("notes", b"kept")?;
/// disk.cut_power(Keep::Nothing);
/// assert_eq!(disk.read("notes")?, b"kept");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct SimDisk(Arc<Machine>);

impl SimDisk {
    /// An empty disk of no set size, which makes all of its choices from `seed`.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let boot = rng.u64(..);
        let features =
            Features { mapped_tails: true, boot_id: true, capacity: None, descriptor_limit: None };
        Self::with_state(MachineState::new(DirTree::new(), rng, boot, features))
    }

    fn with_state(state: MachineState) -> Self {
        Self(Arc::new(Machine { state: Mutex::new(state), changed: Condvar::new() }))
    }

    fn state(&self) -> MutexGuard<'_, MachineState> {
        self.0.state.lock()
    }

    /// Acts like a copy-on-write file system, on which the engine does not write through mappings.
    #[must_use]
    pub fn without_mapped_tails(self) -> Self {
        self.state().features.mapped_tails = false;
        self
    }

    /// Acts like a system on which the engine cannot tell a kill from a power cut.
    #[must_use]
    pub fn without_boot_id(self) -> Self {
        self.state().features.boot_id = false;
        self
    }

    /// An independent copy, as a kill would leave this disk: unsynced data is still unsynced. It
    /// has no faults, counts from zero, and makes its choices from `seed`.
    pub fn fork(&self, seed: u64) -> Self {
        let state = self.state();
        let mut tree = state.tree.clone();
        tree.close_all();
        // Mixed with this disk's own state, so that no seed replays a boot id or an identity.
        let rng = Rng::with_seed(state.rng.clone().u64(..) ^ seed);
        let mut forked = MachineState::new(tree, rng, state.boot, state.features);
        forked.mounts = state.mounts;
        Self::with_state(forked)
    }

    /// Ends the process. The cache keeps all that was written, and locks are freed.
    pub fn kill(&self) {
        self.0.kill(&mut self.state());
    }

    /// Ends the process and restarts the machine, with what was synced and `keep` of the rest.
    pub fn cut_power(&self, keep: Keep) {
        self.0.cut_power(&mut self.state(), keep);
    }

    /// Ends the process and mounts the volume again, as after it was detached. It loses what a
    /// power cut would, but the machine stays up and keeps its boot id.
    pub fn remount(&self, keep: Keep) {
        self.0.remount(&mut self.state(), keep);
    }

    /// Shares every file's blocks with a copy that is kept elsewhere, as a reflink or a snapshot
    /// does. The first write to each block then needs space. The copy is never removed.
    pub fn share_blocks(&self) {
        self.state().tree.all_contents().for_each(Contents::share);
    }

    /// Drops clean pages from the cache, which uncovers what failed syncs have lost.
    pub fn evict_cache(&self) {
        self.state().tree.all_contents().for_each(Contents::evict);
    }

    /// Adds a fault. It outlasts kills and power cuts. If several trigger on one operation, the one
    /// that was added first takes effect.
    pub fn inject(&self, fault: Fault) {
        self.state().faults.push(fault);
    }

    /// Removes every fault, and resumes the operations that hang.
    pub fn heal(&self) {
        let mut state = self.state();
        state.faults.clear();
        self.0.release(&mut state);
    }

    /// Blocks until some operation hangs.
    pub fn wait_until_hanging(&self) {
        let mut state = self.state();
        while state.hanging == 0 {
            self.0.changed.wait(&mut state);
        }
    }

    /// Resumes the operations that hang now. A fault that has triggers left stays in place.
    pub fn release(&self) {
        self.0.release(&mut self.state());
    }

    /// Sets the disk's size in bytes. A write past it fills the free space, then fails.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.state().features.capacity = bytes;
    }

    /// Sets how many descriptors can be open at once.
    pub fn set_descriptor_limit(&self, descriptors: Option<usize>) {
        self.state().features.descriptor_limit = descriptors;
    }

    /// The space in use, in whole pages of 4 KiB. A removed file counts while it is open or mapped.
    pub fn used_bytes(&self) -> u64 {
        self.state().tree.used_bytes()
    }

    /// The counts of operations and faults so far.
    pub fn counts(&self) -> Counts {
        self.state().counts()
    }

    /// Runs `work`, and also returns the operations that any thread made meanwhile.
    pub fn record<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<Operation>) {
        self.state().recorded = Some(Vec::new());
        let result = work();
        (result, self.state().recorded.take().unwrap_or_default())
    }

    /// Every use of a mapping that would cause a signal or undefined behaviour on a real system:
    /// changing bytes that a reader holds, reading past a file's end, writing outside allocated
    /// space. Each also panicked when it happened.
    pub fn violations(&self) -> Vec<String> {
        self.state().violations.clone()
    }

    /// The absolute path of every file.
    pub fn files(&self) -> Vec<PathBuf> {
        self.state().tree.file_paths()
    }

    /// A file's bytes, as the cache shows them. This is not an operation, and triggers no fault.
    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let tree = &mut self.state().tree;
        let contents = tree.contents(tree.find_file(path.as_ref())?);
        let mut bytes = vec![0; contents.len()];
        contents.read(0, &mut bytes);
        Ok(bytes)
    }

    /// Replaces a file's bytes in place, or creates it, durably and unknown to any store.
    pub fn write(&self, path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
        let (path, MachineState { tree, rng, .. }) = (path.as_ref(), &mut *self.state());
        let inode = tree.find_file(path).or_else(|_| tree.create_file(path))?;
        tree.contents(inode).replace(bytes, rng);
        tree.sync_name(path)
    }

    /// Makes a directory whose parent exists, durably.
    pub fn create_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let tree = &mut self.state().tree;
        tree.create_dir(path.as_ref())?;
        tree.sync_name(path.as_ref())
    }

    /// Removes a file, or a directory with all that it holds, durably.
    pub fn remove(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let tree = &mut self.state().tree;
        tree.unlink(path.as_ref())?;
        tree.sync_name(path.as_ref())
    }

    /// The disk as the current simulated process sees it.
    pub(crate) fn shared(&self) -> Arc<dyn Disk> {
        Arc::new(Process { machine: self.0.clone(), id: self.state().running.id })
    }
}

impl_debug!(SimDisk, |it| { counts: it.counts() });
