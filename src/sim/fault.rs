//! The faults that can be injected, and the operations that trigger them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::debug::impl_debug;

/// How much of what was not synced a power cut keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// No unsynced change survives.
    Nothing,
    /// Every change survives, except the pages that a failed sync lost.
    Everything,
    /// A random part: blocks out of order, torn sectors, any length between the old and the new,
    /// zeros where data did not arrive, and any of the creates, renames and removals.
    Random,
}

/// What a fault does to the operation that triggers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// The operation does nothing and returns an I/O error. A sync loses its pages: the cache
    /// still shows them, but no later sync writes them unless they are written again.
    Fail,
    /// The operation returns an I/O error after doing some or all of its work: a write is short,
    /// a sync loses only some pages, a rename has happened.
    FailPartway,
    /// The operation does nothing and reports a full disk. A sync loses its pages.
    Full,
    /// The operation blocks until [`SimDisk::release`](super::SimDisk::release), then goes on.
    Hang,
    /// The operation panics.
    Panic,
    /// The process is killed before the operation, or in the middle of a write.
    Kill,
    /// The power is cut before the operation, or in the middle of a write.
    PowerCut(Keep),
}

/// The kinds of operation that the disk counts and that can trigger a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum OperationKind {
    /// Making a directory.
    CreateDir,
    /// Listing a directory.
    List,
    /// Syncing a directory's names.
    SyncDir,
    /// Making a file.
    Create,
    /// Opening a file that exists.
    Open,
    /// Moving a file or a directory. The path is the new one.
    Rename,
    /// Making a hard link. The path is the new one.
    Link,
    /// Removing a file, or a directory with all that it holds.
    Remove,
    /// Taking a lock.
    Lock,
    /// Asking for a file's length.
    Len,
    /// Reading from a descriptor. Reading from a mapping is not an operation.
    Read,
    /// Writing to a descriptor.
    Write,
    /// Writing to a mapping. It cannot report an error, so faults that return one skip it.
    MappedWrite,
    /// Setting a file's length.
    SetLen,
    /// Allocating space for a file.
    Reserve,
    /// Syncing a file's bytes and length.
    Sync,
    /// Mapping a file.
    Map,
}

impl OperationKind {
    /// Whether it can change what the disk holds, now or after a power cut.
    pub fn changes_disk(self) -> bool {
        !matches!(self, Self::List | Self::Open | Self::Len | Self::Read | Self::Map)
    }
}

/// One call to the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    pub(super) kind: OperationKind,
    pub(super) path: PathBuf,
}

impl Operation {
    /// The kind of call.
    pub fn kind(&self) -> OperationKind {
        self.kind
    }

    /// The file or directory. An open file goes by the name under which it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.kind, self.path.display())
    }
}

type OperationFilter = Arc<dyn Fn(&Operation) -> bool + Send + Sync>;

/// A rule that makes matching operations fail: by default the next one, once.
///
/// ```
/// use lastword::sim::{Effect, Fault, OperationKind, SimDisk};
///
/// // The third sync of a segment fails.
/// let disk = SimDisk::new(7);
/// disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".seg").after(2));
/// ```
#[derive(Clone)]
#[must_use = "a fault does nothing until it is injected"]
pub struct Fault {
    pub(super) effect: Effect,
    filters: Vec<OperationFilter>,
    skip: u64,
    times: u64,
}

impl Fault {
    /// A fault with this effect.
    pub fn new(effect: Effect) -> Self {
        Self { effect, filters: Vec::new(), skip: 0, times: 1 }
    }

    /// Matches only operations of this kind.
    pub fn on(self, kind: OperationKind) -> Self {
        self.when(move |operation| operation.kind == kind)
    }

    /// Matches only paths that contain this text.
    pub fn path(self, part: impl Into<String>) -> Self {
        let part = part.into();
        self.when(move |operation| operation.path.to_string_lossy().contains(&part))
    }

    /// Matches what `filter` accepts. It runs on the operation's thread, and must not use the disk.
    pub fn when(mut self, filter: impl Fn(&Operation) -> bool + Send + Sync + 'static) -> Self {
        self.filters.push(Arc::new(filter));
        self
    }

    /// Lets this many matching operations pass first.
    pub fn after(mut self, operations: u64) -> Self {
        self.skip = operations;
        self
    }

    /// Triggers on this many matching operations in a row.
    pub fn times(mut self, operations: u64) -> Self {
        self.times = operations;
        self
    }

    /// Triggers on every matching operation until the disk is healed.
    pub fn always(self) -> Self {
        self.times(u64::MAX)
    }

    /// Counts `operation` against the rule, and returns whether it triggers the fault.
    pub(super) fn triggers(&mut self, operation: &Operation) -> bool {
        let is_error = matches!(self.effect, Effect::Fail | Effect::FailPartway | Effect::Full);
        if self.times == 0
            || (is_error && operation.kind == OperationKind::MappedWrite)
            || !self.filters.iter().all(|filter| filter(operation))
        {
            return false;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        self.times -= 1;
        true
    }

    pub(super) fn is_used_up(&self) -> bool {
        self.times == 0
    }
}

impl_debug!(Fault, |it| { effect: it.effect, after: it.skip, times: it.times });
