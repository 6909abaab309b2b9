//! The error of a command, with its exit status.

use std::fmt::Display;

use lastword::ErrorKind;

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
}

impl Failure {
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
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
        let status = match error.kind() {
            ErrorKind::ConditionFailed => Status::NotMet,
            ErrorKind::InvalidInput
            | ErrorKind::TooLarge
            | ErrorKind::NotFound
            | ErrorKind::AlreadyExists
            | ErrorKind::BeyondEnd => Status::Usage,
            ErrorKind::Damaged => Status::Damaged,
            ErrorKind::PositionLost | ErrorKind::HistoryLost => Status::PositionLost,
            _ => Status::Other,
        };
        Self::new(status, error)
    }
}
