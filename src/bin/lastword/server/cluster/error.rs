//! The cluster's error type, which also travels between nodes.

use std::fmt::Display;

use lastword::ErrorKind;
use serde::{Deserialize, Serialize};

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// A store or the metadata has refused the request, and would do so again.
    #[error(transparent)]
    Store(#[from] lastword::Error),
    /// Nothing was written, so the request may be repeated.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0} (the write may or may not have happened)")]
    InDoubt(String),
    /// The request went by an outdated leader, replica, epoch or layout. Nothing was written.
    #[error("the queue's leader or replicas have changed")]
    Moved,
}

impl Error {
    pub fn refused(kind: ErrorKind, text: impl Display) -> Self {
        Self::Store(lastword::Error::new(kind, text.to_string()))
    }

    pub fn unavailable(cause: impl Display) -> Self {
        Self::Unavailable(cause.to_string())
    }

    pub fn in_doubt(cause: impl Display) -> Self {
        Self::InDoubt(cause.to_string())
    }

    /// The kind of a refusal.
    pub fn kind(&self) -> Option<ErrorKind> {
        if let Self::Store(error) = self { Some(error.kind()) } else { None }
    }

    /// For a request that does no harm if it happens twice.
    pub fn repeatable(self) -> Self {
        if let Self::InDoubt(cause) = self { Self::Unavailable(cause) } else { self }
    }
}
