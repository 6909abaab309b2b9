//! Errors, in the form of RFC 9457.

use std::fmt::{self, Display};
use std::str::FromStr;

use hyper::StatusCode;
use lastword::{ErrorKind, Outcome};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ETag, scalar::textual};
use crate::process::failure::Failure;

/// Each of the library's error kinds, with its name and its HTTP status.
const KINDS: [(ErrorKind, &str, u16); 24] = {
    use ErrorKind::*;
    [
        (InvalidInput, "invalid_input", 400),
        (BeyondEnd, "beyond_end", 400),
        (NotFound, "not_found", 404),
        (AlreadyExists, "already_exists", 409),
        (InUse, "in_use", 409),
        (Locked, "locked", 409),
        (Fenced, "fenced", 409),
        (Diverged, "diverged", 409),
        (OutOfSequence, "out_of_sequence", 409),
        (NoTransaction, "no_transaction", 409),
        (ReadOnly, "read_only", 409),
        (PositionLost, "position_lost", 410),
        (HistoryLost, "history_lost", 410),
        (ConditionFailed, "condition_failed", 412),
        (TooLarge, "too_large", 413),
        (Damaged, "damaged", 500),
        (Unsupported, "unsupported", 500),
        (Panicked, "panicked", 500),
        (QueueFailed, "queue_failed", 503),
        (Closed, "closed", 503),
        (Interrupted, "interrupted", 503),
        (Stale, "stale", 503),
        (DiskFull, "disk_full", 507),
        UNKNOWN_KIND,
    ]
};
/// It also stands for any kind that a later release adds.
const UNKNOWN_KIND: (ErrorKind, &str, u16) = (ErrorKind::Io, "io", 500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Store(ErrorKind),
    /// The request names no user, or has a wrong password.
    Unauthenticated,
    /// The user lacks a permission.
    Denied,
    /// A cluster lacks the majority or the leader that the request needs.
    Unavailable,
}
textual!(Kind, "not_found");

impl Kind {
    /// Its name and its HTTP status.
    fn entry(self) -> (&'static str, u16) {
        match self {
            Self::Store(kind) => {
                let known = KINDS.into_iter().find(|entry| entry.0 == kind);
                let (_, name, status) = known.unwrap_or(UNKNOWN_KIND);
                (name, status)
            }
            Self::Unauthenticated => ("unauthenticated", 401),
            Self::Denied => ("denied", 403),
            Self::Unavailable => ("unavailable", 503),
        }
    }
}

impl From<ErrorKind> for Kind {
    fn from(kind: ErrorKind) -> Self {
        Self::Store(kind)
    }
}

impl PartialEq<ErrorKind> for Kind {
    fn eq(&self, kind: &ErrorKind) -> bool {
        *self == Self::Store(*kind)
    }
}

impl FromStr for Kind {
    type Err = std::convert::Infallible;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let of_store = KINDS.into_iter().map(|entry| Self::Store(entry.0));
        let mut all = of_store.chain([Self::Unauthenticated, Self::Denied, Self::Unavailable]);
        Ok(all.find(|kind| kind.entry().0 == name).unwrap_or(Self::Store(UNKNOWN_KIND.0)))
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.entry().0)
    }
}

/// Why a request has failed.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    /// The name of the HTTP status.
    #[schema(value_type = String)]
    pub title: Box<str>,
    pub status: u16,
    /// The library's error kind, or `unauthenticated`, `denied` or `unavailable`.
    pub kind: Kind,
    /// What happened, where, and what to do.
    #[schema(value_type = String)]
    pub detail: Box<str>,
    /// True if a write may have happened anyway. Otherwise nothing was written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub outcome_unknown: bool,
    /// True for a 404 where the topic exists, and the key has no value.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub key_absent: bool,
    /// The message that is malformed or whose condition has failed, counting from 0. In a
    /// transaction the checks follow the writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    /// After a failed condition, the ETag of the key's value if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etag: Option<ETag>,
    /// The queue's end, for an offset that is beyond it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<u64>,
}

impl Problem {
    pub fn new(kind: impl Into<Kind>, detail: impl Display) -> Self {
        let kind = kind.into();
        let problem = Self {
            title: Box::default(),
            status: 0,
            kind,
            detail: detail.to_string().into(),
            outcome_unknown: false,
            key_absent: false,
            index: None,
            etag: None,
            end: None,
        };
        problem.with_status(StatusCode::from_u16(kind.entry().1).unwrap_or_default())
    }

    pub fn invalid(detail: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, detail)
    }

    pub fn precondition_failed(current: Option<ETag>) -> Self {
        let state = current.map_or("has no value".into(), |etag| format!("has the ETag {etag}"));
        let detail = format_args!("the condition does not hold: the key {state}");
        Self { etag: current, ..Self::new(ErrorKind::ConditionFailed, detail) }
    }

    /// Replaces the status that goes with its kind.
    pub fn with_status(self, status: StatusCode) -> Self {
        let title = status.canonical_reason().unwrap_or_default().into();
        Self { title, status: status.as_u16(), ..self }
    }
}

impl From<&lastword::Error> for Problem {
    fn from(error: &lastword::Error) -> Self {
        Self {
            outcome_unknown: error.outcome() == Outcome::Unknown,
            index: error.conflict().map(|conflict| conflict.index),
            end: error.end(),
            ..Self::new(error.kind(), error)
        }
    }
}

impl From<lastword::Error> for Problem {
    fn from(error: lastword::Error) -> Self {
        Self::from(&error)
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        let outcome = if problem.outcome_unknown { Outcome::Unknown } else { Outcome::NotWritten };
        match problem.kind {
            Kind::Store(kind) => Self::of_store(kind, outcome, problem.detail),
            Kind::Unauthenticated | Kind::Denied | Kind::Unavailable => Self::other(problem.detail),
        }
    }
}

/// The last line of a response that has failed after it began.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ErrorLine {
    pub error: Problem,
}

/// What is wrong with one part of a report that is otherwise whole.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Trouble {
    /// The error, if there is one.
    pub trouble: Option<String>,
    /// Its kind.
    pub trouble_kind: Option<Kind>,
}

impl Trouble {
    pub fn of(error: Option<&lastword::Error>) -> Self {
        Self {
            trouble: error.map(ToString::to_string),
            trouble_kind: error.map(|it| it.kind().into()),
        }
    }

    pub fn check(&self) -> Result<(), Problem> {
        let both = self.trouble_kind.zip(self.trouble.as_ref());
        both.map_or(Ok(()), |(kind, text)| Err(Problem::new(kind, text)))
    }
}
