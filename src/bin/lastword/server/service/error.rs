//! The service's error type. Each protocol maps it to its own codes.

use lastword::ErrorKind;

use super::Denial;
use crate::model::{Kind, Problem};
use crate::process::failure::Failure;
use crate::server::cluster;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An operation on a topic or a queue failed in the store.
    #[error(transparent)]
    Store(#[from] lastword::Error),
    /// An operation on a group failed in the store, so "not found" and "invalid" mean the group.
    #[error(transparent)]
    Group(lastword::Error),
    /// An append failed in the store, so "invalid" means a message.
    #[error(transparent)]
    Append(lastword::Error),
    /// An operation on a transaction failed in the store, and its producer is not to blame.
    #[error(transparent)]
    Transaction(lastword::Error),
    /// A cluster lacks a majority or a leader. Its refusals are [`Self::Store`] instead.
    #[error(transparent)]
    Cluster(cluster::Error),
    /// The same in an operation on a group or a transaction, where "moved" means the coordinator.
    #[error(transparent)]
    Coordinator(cluster::Error),
    /// The service itself has refused a request, or has more to say than the store.
    #[error("{}", .0.detail)]
    Refused(Box<Problem>),
    #[error("{0}")]
    Denied(Denial),
    #[error(transparent)]
    Leader(#[from] super::LeaderError),
    /// A request may fail with this once for each of many queues, so it does not quote the name.
    #[error("there is no such topic")]
    UnknownTopic,
    #[error("topic {0:?} exists")]
    TopicExists(String),
    #[error(transparent)]
    InvalidTopicName(lastword::Error),
    #[error("group {0:?} is in use by consumers of the command line or HTTP; stop them first")]
    GroupHasOwnMembers(String),
    #[error(transparent)]
    GroupReadsTopic(lastword::Error),
    #[error("{0}")]
    InvalidQueueCount(String),
    #[error("{0}")]
    InvalidReplicaCount(String),
    #[error("{0}")]
    InvalidSetting(String),
    #[error("{0}")]
    InvalidTimestamp(String),
    #[error(transparent)]
    StaleProducerEpoch(lastword::Error),
    #[error(transparent)]
    InvalidProducerName(lastword::Error),
    #[error(transparent)]
    InvalidTransactionTimeout(lastword::Error),
    /// Like [`Self::UnknownTopic`], this and the next two quote no name.
    #[error("the transactional id has expired, or has another producer id")]
    UnknownProducer,
    #[error("the producer is fenced: another instance has started, or its transaction timed out")]
    FencedProducer,
    #[error("the producer has no open transaction that includes the queue")]
    NotInTransaction,
    #[error("{} is not from {start} to {end}", offset.cast_signed())]
    OffsetOutOfRange { offset: u64, start: u64, end: u64 },
    #[error(
        "its cleanup.policy is compact alone, so live keys would go; add delete to the policy, \
         or use \"lastword topic trim\""
    )]
    TrimOfCompactedTopic,
}

impl Error {
    pub(super) fn invalid(text: impl std::fmt::Display) -> Self {
        Problem::invalid(text).into()
    }
}

impl From<cluster::Error> for Error {
    fn from(error: cluster::Error) -> Self {
        match error {
            cluster::Error::Store(error) => Self::Store(error),
            error => Self::Cluster(error),
        }
    }
}

impl From<cluster::Error> for Problem {
    fn from(error: cluster::Error) -> Self {
        match error {
            cluster::Error::Store(error) => error.into(),
            cluster::Error::InDoubt(_) => {
                Self { outcome_unknown: true, ..Self::new(Kind::Unavailable, error) }
            }
            _ => Self::new(Kind::Unavailable, format_args!("{error} (nothing was changed)")),
        }
    }
}

impl From<cluster::Error> for Failure {
    fn from(error: cluster::Error) -> Self {
        Problem::from(error).into()
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Refused(Box::new(problem))
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        use Error::*;
        let kind = match error {
            Refused(problem) => return *problem,
            Cluster(error) | Coordinator(error) => return error.into(),
            Denied(Denial::LoggedOut) => return Self::new(Kind::Unauthenticated, error),
            Leader(_) => return Self::new(Kind::Unavailable, error),
            Denied(_) => return Self::new(Kind::Denied, error),
            Store(error)
            | Group(error)
            | GroupReadsTopic(error)
            | Append(error)
            | Transaction(error)
            | InvalidTopicName(error)
            | StaleProducerEpoch(error)
            | InvalidProducerName(error)
            | InvalidTransactionTimeout(error) => return error.into(),
            UnknownTopic | UnknownProducer => ErrorKind::NotFound,
            TopicExists(_) => ErrorKind::AlreadyExists,
            InvalidQueueCount(_)
            | InvalidReplicaCount(_)
            | InvalidSetting(_)
            | InvalidTimestamp(_)
            | TrimOfCompactedTopic => ErrorKind::InvalidInput,
            GroupHasOwnMembers(_) => ErrorKind::InUse,
            FencedProducer => ErrorKind::Fenced,
            NotInTransaction => ErrorKind::NoTransaction,
            OffsetOutOfRange { .. } => ErrorKind::BeyondEnd,
        };
        Self::new(kind, error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Problem::from(error).into()
    }
}
