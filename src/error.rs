//! The one error type.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::format::transaction::TransactionId;
use crate::message::Message;

/// The result of any call to the engine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, named for what the caller should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request breaks a rule. Correct it.
    InvalidInput,
    /// A message or a batch is over a limit. Make it smaller.
    TooLarge,
    /// There is no such store, topic, queue or group, or it was deleted.
    NotFound,
    /// The name or number is taken.
    AlreadyExists,
    /// The group has members or other consumers: close or evict them first. Or a transaction that is
    /// not decided is in the way: try again once it has ended.
    InUse,
    /// Another process writes the store.
    Locked,
    /// Stored bytes are not what was written. See [`Error::damage`], and repair the topic.
    Damaged,
    /// The files need a later release, or a feature that this build lacks.
    Unsupported,
    /// The reader may have missed a delete or other messages. Rebuild from a snapshot.
    PositionLost,
    /// Compaction or retention may have removed the value that a key had then. Ask for a later
    /// moment, or keep more history.
    HistoryLost,
    /// The offset is past the queue's end, which [`Error::end`] gives.
    BeyondEnd,
    /// A write's condition did not hold. [`Error::conflict`] gives the current state.
    ConditionFailed,
    /// The caller's role or epoch is out of date. Stop, and learn the new one.
    Fenced,
    /// A follower's history is not its leader's. Truncate it to where they agree.
    Diverged,
    /// A producer skipped or repeated a sequence number. See [`Error::expected_sequence`].
    OutOfSequence,
    /// The transaction is not open, or does not include the queue or the group. Abort it.
    NoTransaction,
    /// There is no room. Free some and try again.
    DiskFull,
    /// The system refused an operation. It may work if tried again.
    Io,
    /// A sync or a commit failed, so the queue takes no writes. Reopen it.
    QueueFailed,
    /// The store was opened only for reading.
    ReadOnly,
    /// The store was closed.
    Closed,
    /// The work was stopped early, by its caller or by a concurrent truncation, reopen or install.
    /// What it had already committed stays.
    Interrupted,
    /// The process that writes the store has replaced files that a read-only store was reading.
    /// Refresh the topic, and read again.
    Stale,
    /// The engine or a host's callback panicked. The panic was contained; please report it.
    Panicked,
}

/// What a failed write left behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Outcome {
    /// Nothing was written, so trying again makes no duplicate.
    NotWritten,
    /// The write may or may not become visible, now or after a reopen.
    Unknown,
}

/// Where stored data is damaged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Damage {
    /// The file that is damaged or missing.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize_path"))]
    pub file: PathBuf,
    /// The offsets that cannot be read, where they are known. An end of `u64::MAX` means that it
    /// is not known how far they went.
    pub offsets: Option<Range<u64>>,
}

/// The key's state when a write's condition failed.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Conflict {
    /// The index in the batch of the message whose condition failed. In a transaction, writes and
    /// checks are counted together.
    pub index: usize,
    /// The offset of the key's value, or `None` if the key is absent. For
    /// [`Condition::Newer`](crate::Condition::Newer) it is that of the key's latest message, which
    /// may be a tombstone.
    pub offset: Option<u64>,
    /// The message at that offset, unless it is not committed yet.
    pub message: Option<Message>,
}

/// An error: its [kind](Error::kind), and a text that says what happened, where, and what to do.
///
/// ```
#[doc = example_setup!(queue)]
/// let error = queue.read(5, ReadOptions::default()).unwrap_err();
/// assert_eq!((error.kind(), error.end()), (ErrorKind::BeyondEnd, Some(0)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Error(Box<ErrorInner>);

#[derive(Clone)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
struct ErrorInner {
    kind: ErrorKind,
    text: String,
    outcome: Outcome,
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize_detail"))]
    detail: ErrorDetail,
}

#[derive(Clone)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum ErrorDetail {
    None,
    End(u64),
    Sequence(u32),
    Damage(Damage),
    Conflict(Conflict),
    /// The transaction that is in the way.
    Undecided(TransactionId),
    /// The system's own words are in the error's text, so only the kind is kept.
    #[cfg_attr(feature = "serde", serde(skip))]
    Io(io::ErrorKind),
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For a failed write, whether it may have happened anyway.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome
    }

    /// The queue's end, for [`ErrorKind::BeyondEnd`] and for a shipment that does not fit.
    pub fn end(&self) -> Option<u64> {
        if let ErrorDetail::End(end) = self.0.detail { Some(end) } else { None }
    }

    /// The sequence number that was expected, for [`ErrorKind::OutOfSequence`].
    pub fn expected_sequence(&self) -> Option<u32> {
        if let ErrorDetail::Sequence(sequence) = self.0.detail { Some(sequence) } else { None }
    }

    /// The file and offsets, for [`ErrorKind::Damaged`].
    pub fn damage(&self) -> Option<&Damage> {
        if let ErrorDetail::Damage(damage) = &self.0.detail { Some(damage) } else { None }
    }

    /// The key's current state, for [`ErrorKind::ConditionFailed`].
    pub fn conflict(&self) -> Option<&Conflict> {
        if let ErrorDetail::Conflict(conflict) = &self.0.detail { Some(conflict) } else { None }
    }

    /// An error of a host's own, after which [nothing was written](Outcome::NotWritten).
    #[cold]
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        let (text, outcome) = (text.into(), Outcome::NotWritten);
        Self(Box::new(ErrorInner { kind, text, outcome, detail: ErrorDetail::None }))
    }

    #[cold]
    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    /// The system refused to `action` the file at `path`.
    #[cold]
    pub(crate) fn io(action: &str, path: &Path, error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::DiskFull,
            _ => ErrorKind::Io,
        };
        Self::new(kind, format!("cannot {action} {}: {error}", path.display()))
            .with_detail(ErrorDetail::Io(error.kind()))
    }

    /// The error for a panic that was caught.
    pub(crate) fn panicked(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self::new(ErrorKind::Panicked, format!("panicked: {}", text.unwrap_or("no message")))
    }

    pub(crate) fn with_detail(mut self, detail: ErrorDetail) -> Self {
        self.0.detail = detail;
        self
    }

    pub(crate) fn with_outcome(mut self, outcome: Outcome) -> Self {
        self.0.outcome = outcome;
        self
    }

    /// Prefixes the text with where the error happened.
    pub(crate) fn context(mut self, location: impl fmt::Display) -> Self {
        self.0.text = format!("{location}: {}", self.0.text);
        self
    }

    /// Appends a further clause to the text.
    pub(crate) fn with_note(mut self, more: impl fmt::Display) -> Self {
        self.0.text = format!("{}; {more}", self.0.text);
        self
    }

    pub(crate) fn undecided(&self) -> Option<TransactionId> {
        if let ErrorDetail::Undecided(id) = self.0.detail { Some(id) } else { None }
    }

    /// The kind of the underlying I/O error, if there is one.
    pub(crate) fn io_kind(&self) -> Option<io::ErrorKind> {
        if let ErrorDetail::Io(kind) = self.0.detail { Some(kind) } else { None }
    }
}

/// A path that is not UTF-8 must not keep its error from being sent.
#[cfg(feature = "serde")]
fn serialize_path<S: serde::Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&path.display())
}

#[cfg(feature = "serde")]
fn serialize_detail<S: serde::Serializer>(detail: &ErrorDetail, out: S) -> Result<S::Ok, S::Error> {
    let sent = if matches!(detail, ErrorDetail::Io(_)) { &ErrorDetail::None } else { detail };
    serde::Serialize::serialize(sent, out)
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)?;
        match self.0.outcome {
            Outcome::NotWritten => Ok(()),
            Outcome::Unknown => f.write_str(" (the write may or may not have happened)"),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// Names the action and the file of a failed system call.
pub(crate) trait IoContext<T> {
    fn io_context(self, action: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    #[inline]
    fn io_context(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::io(action, path, error))
    }
}

/// Fails with [`ErrorKind::TooLarge`] if `amount` is over `limit`.
#[inline]
pub(crate) fn check_limit(what: &str, amount: u64, limit: u64) -> Result<()> {
    #[cold]
    fn refuse(what: &str, amount: u64, limit: u64) -> Error {
        Error::new(ErrorKind::TooLarge, format!("{what} is {amount}, over the limit of {limit}"))
    }
    if amount <= limit { Ok(()) } else { Err(refuse(what, amount, limit)) }
}
