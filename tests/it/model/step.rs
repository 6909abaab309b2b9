//! What can happen in a history.

use std::time::Duration;

use lastword::sim::{Effect, Keep};
use lastword::{TopicConfig, TransactionOutcome};

use super::content::{Draft, Key};

pub type Name = &'static str;

/// A change to the set of topics, or to one's settings or queues.
#[derive(Clone, Debug)]
pub enum Change {
    Create(Box<TopicConfig>),
    Delete,
    Alter(Box<TopicConfig>),
    Split(u32),
    Merge(u32, u32),
    AddQueue(u32),
    DropQueue(u32),
}

#[derive(Clone, Debug)]
pub struct Read {
    pub offset: u64,
    pub max_messages: usize,
    pub max_bytes: usize,
    pub tag: Option<&'static str>,
}

/// What a member of a group does.
#[derive(Clone, Copy, Debug)]
pub enum Member {
    Poll(usize),
    Commit,
    Leave,
    Vanish,
}

/// A transaction's write or check, in one queue or wherever its key belongs.
#[derive(Clone, Debug)]
pub struct Operation {
    pub name: Name,
    pub queue: Option<u32>,
    pub draft: Draft,
    pub is_write: bool,
}

/// What a transactional producer asks for.
#[derive(Clone, Debug)]
pub enum Request {
    /// A new epoch, with this timeout.
    Start(Duration),
    Send(Name, u32, Vec<Draft>),
    Offset(u64),
    End(TransactionOutcome),
    /// An end that also starts the next epoch.
    EndEpoch(TransactionOutcome),
    /// A commit from the epoch before the present one.
    CommitFenced,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// A batch for one queue, or for the whole topic.
    Append(Name, Option<u32>, Vec<Draft>),
    /// The same, less the messages that are stale.
    AppendNewer(Name, Option<u32>, Vec<Draft>),
    /// A transaction, which may commit an offset too.
    Transact(Vec<Operation>, Option<u64>),
    /// A transaction that a member of a topic's group commits with its positions.
    TransactAsMember(Name, u8, Vec<Operation>),
    Producer(u8, Request),
    Change(Name, Change),
    Trim(Name, u32, u64),
    Flush,
    /// An explicit compaction, stopped after this many reports of progress.
    Compact(Name, u64),
    Maintain,
    Advance(Duration),
    /// Puts the wall clock this many milliseconds ahead of the true time.
    SetClock(i64),
    /// Closes the store, and goes on to the aftermath on a machine that was off for this long and
    /// whose clock is this far ahead.
    Restart(Duration, i64),
    Read(Name, u32, Read),
    /// Checks a key's value, its history, and its value at some earlier moments.
    Get(Name, u32, Key),
    /// Checks counts, the earliest offset and the offset for a timestamp.
    Inspect(Name, u32, i64),
    /// Takes a snapshot and keeps it, with the bytes of a read.
    Hold(Name),
    /// Checks the oldest snapshot, and lets it go.
    Release,
    /// Starts a reader of each queue at its beginning.
    ReadFromStart(Name),
    /// Starts a reader of each queue at a snapshot's checkpoint.
    ReadFromSnapshot(Name),
    /// Has a reader resume, and read at most this many messages.
    Resume(usize, usize),
    /// Has the consumer with a checkpoint poll for at most this many messages.
    Consume(Name, usize),
    Member(Name, u8, Member),
    /// Opens a watch and a view, or checks those that are open.
    Mirror(Name),
    /// Closes the store, and goes on to the aftermath.
    Close,
    /// Goes straight on to the aftermath.
    Crash,
}

/// What goes wrong during an action or a recovery.
#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    /// Lets `after` operations pass, and strikes the next `times`.
    Strike { effect: Effect, after: u64, times: u64 },
    /// The disk has only this many bytes free.
    Room(u64),
}

/// How the store gets to its recovery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// It stays open, and its queues are reopened.
    #[default]
    Reopen,
    Close,
    Kill,
    PowerCut(Keep),
    /// The volume loses its cache, and the machine stays up.
    Remount(Keep),
}

/// What follows an action that met trouble.
#[derive(Clone, Debug, Default)]
pub struct Aftermath {
    /// Appends that are tried first. They may be refused, but what is acknowledged must stay.
    pub appends: Vec<Action>,
    pub ending: Ending,
    /// Whether the cache is dropped, with the pages that failed syncs left in it.
    pub evict: bool,
    /// The trouble that each attempt at recovery meets, before one that meets none.
    pub relapses: Vec<Trouble>,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub action: Action,
    pub trouble: Option<Trouble>,
    pub aftermath: Aftermath,
}

impl Action {
    /// Whether an aftermath follows it even if it meets no trouble.
    pub fn stops(&self) -> bool {
        matches!(self, Self::Close | Self::Crash | Self::Restart(..))
    }

    pub fn is_transactional(&self) -> bool {
        matches!(self, Self::Transact(..) | Self::TransactAsMember(..) | Self::Producer(..))
    }
}

impl From<Action> for Step {
    fn from(action: Action) -> Self {
        Self { action, trouble: None, aftermath: Aftermath::default() }
    }
}
