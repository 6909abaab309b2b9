//! The simulated machine: its files, its running process, and the fault injection that every
//! operation passes through.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use fastrand::Rng;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::contents::PAGE;
use super::tree::{DirTree, Inode};
use super::{Effect, Fault, Keep, Operation, OperationKind};

/// What a [`SimDisk`](super::SimDisk) has seen since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Operations of every kind.
    pub operations: u64,
    /// Syncs of files and of directories.
    pub syncs: u64,
    /// Bytes written, to descriptors and to mappings.
    pub bytes_written: u64,
    /// Bytes read, from descriptors and from mappings.
    pub bytes_read: u64,
    /// Operations that triggered a fault or found the disk full.
    pub faults: u64,
    /// Kills.
    pub kills: u64,
    /// Power cuts, of the machine or of the volume alone.
    pub power_cuts: u64,
    /// Descriptors that are open now, locks included.
    pub descriptors: usize,
    /// The most descriptors that were open at once.
    pub peak_descriptors: usize,
    /// Mappings that are live now. Bytes that a reader holds keep theirs alive.
    pub mappings: usize,
    /// The most mappings that were live at once.
    pub peak_mappings: usize,
}

/// How much of its work an operation completes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Completion {
    Whole,
    Part,
    Nothing,
}

/// What the hardware and the system offer.
#[derive(Clone, Copy)]
pub(super) struct Features {
    pub(super) mapped_tails: bool,
    pub(super) boot_id: bool,
    pub(super) capacity: Option<u64>,
    pub(super) descriptor_limit: Option<usize>,
}

/// Bytes of a mapping that a reader holds, for as long as the token lives.
type HeldRange = (Range<usize>, Weak<()>);

/// The state that a kill discards. Handles own tokens, so a drop never needs the machine's lock.
#[derive(Default)]
pub(super) struct ProcessState {
    pub(super) id: u64,
    pub(super) locks: BTreeMap<Inode, Weak<()>>,
    pub(super) status_files: BTreeMap<PathBuf, Weak<Mutex<Vec<u8>>>>,
    pub(super) leases: BTreeMap<Inode, Vec<HeldRange>>,
    /// Cloned by each mapping of a file's unsynced bytes.
    pub(super) claims: BTreeMap<Inode, Arc<()>>,
    descriptors: Arc<()>,
    mappings: Arc<()>,
}

pub(super) struct MachineState {
    pub(super) tree: DirTree,
    pub(super) rng: Rng,
    pub(super) boot: u64,
    /// Counts the times that the cache was lost.
    pub(super) mounts: u64,
    pub(super) features: Features,
    pub(super) running: ProcessState,
    pub(super) faults: Vec<Fault>,
    pub(super) counts: Counts,
    pub(super) recorded: Option<Vec<Operation>>,
    pub(super) violations: Vec<String>,
    /// Operations that have hung since the last release.
    pub(super) hanging: usize,
    releases: u64,
}

impl MachineState {
    pub(super) fn new(tree: DirTree, rng: Rng, boot: u64, features: Features) -> Self {
        Self {
            tree,
            rng,
            boot,
            mounts: 0,
            features,
            running: ProcessState::default(),
            faults: Vec::new(),
            counts: Counts::default(),
            recorded: None,
            violations: Vec::new(),
            hanging: 0,
            releases: 0,
        }
    }

    pub(super) fn counts(&self) -> Counts {
        Counts {
            descriptors: Arc::strong_count(&self.running.descriptors) - 1,
            mappings: Arc::strong_count(&self.running.mappings) - 1,
            ..self.counts
        }
    }

    pub(super) fn new_descriptor(&mut self) -> io::Result<Arc<()>> {
        let open = self.counts().descriptors + 1;
        if self.features.descriptor_limit.is_some_and(|limit| open > limit) {
            return Err(io::Error::other("too many open files"));
        }
        self.counts.peak_descriptors = self.counts.peak_descriptors.max(open);
        Ok(self.running.descriptors.clone())
    }

    pub(super) fn new_mapping(&mut self) -> Arc<()> {
        self.counts.peak_mappings = self.counts.peak_mappings.max(self.counts().mappings + 1);
        self.running.mappings.clone()
    }

    /// How many of `pages` more pages there is room for.
    pub(super) fn room_for(&mut self, pages: usize) -> usize {
        let Some(capacity) = self.features.capacity.filter(|_| pages > 0) else { return pages };
        let free = capacity.saturating_sub(self.tree.used_bytes()) / PAGE as u64;
        self.counts.faults += u64::from(free < pages as u64);
        free.min(pages as u64) as usize
    }

    /// Reports what would be a signal or undefined behaviour on a real system. The record
    /// outlasts a caller that catches the panic.
    pub(super) fn violation(&mut self, path: &Path, what: &str) -> ! {
        let message = format!("{}: {what}", path.display());
        self.violations.push(message.clone());
        panic!("{message}");
    }

    pub(super) fn check_alive(&self, process: u64) -> io::Result<()> {
        if self.running.id == process { Ok(()) } else { Err(process_ended()) }
    }

    /// Counts an operation, and returns the effect of the fault that it triggers.
    fn count_operation(&mut self, kind: OperationKind, path: &Path) -> Option<Effect> {
        self.counts.operations += 1;
        self.counts.syncs +=
            u64::from(matches!(kind, OperationKind::Sync | OperationKind::SyncDir));
        if self.faults.is_empty() && self.recorded.is_none() {
            return None;
        }
        let operation = Operation { kind, path: path.to_owned() };
        // Every fault counts the operation, even if an earlier one takes effect.
        let triggered = |fault: &mut Fault| fault.triggers(&operation).then_some(fault.effect);
        let effect = self.faults.iter_mut().filter_map(triggered).reduce(|first, _| first);
        self.faults.retain(|fault| !fault.is_used_up());
        self.counts.faults += u64::from(effect.is_some());
        if let Some(recorded) = &mut self.recorded {
            recorded.push(operation);
        }
        effect
    }
}

fn process_ended() -> io::Error {
    io::Error::other("the simulated process has ended")
}

pub(super) struct Machine {
    pub(super) state: Mutex<MachineState>,
    /// Signals that an operation hangs, or that those which did may go on.
    pub(super) changed: Condvar,
}

impl Machine {
    /// Runs one operation of `process`. `begin` runs before any hang, and `finish` after it.
    pub(super) fn operate<Begun, T>(
        &self,
        (process, kind, path): (u64, OperationKind, &Path),
        begin: impl FnOnce(&mut MachineState) -> Begun,
        finish: impl FnOnce(&mut MachineState, Begun, Completion) -> io::Result<T>,
    ) -> io::Result<T> {
        use OperationKind::{MappedWrite, Sync, Write};

        // A system call takes time, so the model checker may run another thread first.
        #[cfg(shuttle)]
        shuttle::thread::sleep(std::time::Duration::ZERO);
        let mut state = self.state.lock();
        state.check_alive(process)?;
        let effect = state.count_operation(kind, path);
        let begun = begin(&mut state);
        match effect {
            None => finish(&mut state, begun, Completion::Whole),
            Some(Effect::Hang) => {
                self.hang(&mut state);
                state.check_alive(process)?;
                finish(&mut state, begun, Completion::Whole)
            }
            Some(Effect::Panic) => panic!("simulated panic in {kind:?} of {}", path.display()),
            Some(effect @ (Effect::Fail | Effect::FailPartway | Effect::Full)) => {
                if effect == Effect::FailPartway {
                    _ = finish(&mut state, begun, Completion::Part);
                } else if kind == Sync {
                    _ = finish(&mut state, begun, Completion::Nothing);
                }
                Err(match effect {
                    Effect::Full => ErrorKind::StorageFull.into(),
                    _ => io::Error::other("simulated I/O error"),
                })
            }
            Some(effect @ (Effect::Kill | Effect::PowerCut(_))) => {
                if matches!(kind, Write | MappedWrite) {
                    _ = finish(&mut state, begun, Completion::Part);
                }
                match effect {
                    Effect::PowerCut(keep) => self.cut_power(&mut state, keep),
                    _ => self.kill(&mut state),
                }
                Err(process_ended())
            }
        }
    }

    fn hang(&self, state: &mut MutexGuard<'_, MachineState>) {
        let releases = state.releases;
        state.hanging += 1;
        self.changed.notify_all();
        while state.releases == releases {
            self.changed.wait(state);
        }
    }

    pub(super) fn release(&self, state: &mut MachineState) {
        state.releases += 1;
        state.hanging = 0;
        self.changed.notify_all();
    }

    pub(super) fn kill(&self, state: &mut MachineState) {
        state.counts.kills += 1;
        state.tree.close_all();
        self.end_process(state);
    }

    pub(super) fn cut_power(&self, state: &mut MachineState, keep: Keep) {
        self.remount(state, keep);
        state.boot = state.rng.u64(..);
    }

    pub(super) fn remount(&self, state: &mut MachineState, keep: Keep) {
        state.counts.power_cuts += 1;
        state.tree.cut_power(keep, &mut state.rng);
        state.mounts += 1;
        self.end_process(state);
    }

    fn end_process(&self, state: &mut MachineState) {
        state.running = ProcessState { id: state.running.id + 1, ..ProcessState::default() };
        self.release(state);
    }
}
