//! The error of a command, with its exit status.

use std::fmt::Display;

use lastword::{ErrorKind, Outcome};

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// The exit statuses. Their numbers never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done = 0,
    /// No such key, or a condition was not met.
    NotMet = 1,
    /// Bad usage or input, or an unknown store, topic or group.
    Usage = 2,
    Damaged = 3,
    PositionLost = 4,
    Other = 5,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub status: Status,
    message: String,
    /// What the store said, if it is the store that has failed.
    cause: Option<(ErrorKind, Outcome)>,
}

impl Failure {
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string(), cause: None }
    }

    pub fn of_store(kind: ErrorKind, outcome: Outcome, message: impl Display) -> Self {
        Self { cause: Some((kind, outcome)), ..Self::new(kind.into(), message) }
    }

    pub fn kind(&self) -> Option<ErrorKind> {
        self.cause.map(|(kind, _)| kind)
    }

    /// Whether the store has refused a write for what is in it, and stored none of it.
    pub fn is_bad_input(&self) -> bool {
        matches!(
            self.cause,
            Some((ErrorKind::InvalidInput | ErrorKind::TooLarge, Outcome::NotWritten))
        )
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Status::Usage, message)
    }

    pub fn other(message: impl Display) -> Self {
        Self::new(Status::Other, message)
    }

    /// Appends `more` to the message.
    pub fn and(self, more: impl Display) -> Self {
        Self::new(self.status, format!("{self}; {more}"))
    }

    /// Prefixes the message with where the failure happened.
    pub fn at(self, location: impl Display) -> Self {
        Self::new(self.status, format!("{location}: {self}"))
    }

    /// Adds a failure from the clean-up after this one. Its status wins, except over damage.
    pub fn then(self, next: Self) -> Self {
        match self.status {
            Status::Done => next,
            Status::Damaged => self.and(next),
            _ => Self::new(next.status, self.and(next)),
        }
    }
}

impl From<lastword::Error> for Failure {
    fn from(error: lastword::Error) -> Self {
        Self::of_store(error.kind(), error.outcome(), error)
    }
}

impl From<ErrorKind> for Status {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::ConditionFailed => Status::NotMet,
            ErrorKind::InvalidInput
            | ErrorKind::TooLarge
            | ErrorKind::NotFound
            | ErrorKind::AlreadyExists
            | ErrorKind::BeyondEnd => Status::Usage,
            ErrorKind::Damaged => Status::Damaged,
            ErrorKind::PositionLost | ErrorKind::HistoryLost => Status::PositionLost,
            _ => Status::Other,
        }
    }
}
