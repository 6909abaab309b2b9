//! Kafka's codes for the service's errors, by what clients do with each, and disconnect reasons.

use lastword::{ErrorKind, Outcome};

use super::protocol::{ApiError, Code, codec::DecodeError};
use crate::model::ResourceType;
use crate::server::cluster;
use crate::server::log::{self, warn};
use crate::server::service::{Error, LeaderError, MAX_TOPIC_NAME};

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub enum Disconnect {
    #[error("the client has left")]
    Closed(#[from] std::io::Error),
    #[error("the idle timeout has passed")]
    Idle(#[from] tokio::time::error::Elapsed),
    #[error(
        "a request claims {size} bytes, over the limit of {limit} (--max-request-bytes); \
         a client that uses TLS needs serve --tls-cert"
    )]
    TooLarge { size: u32, limit: usize },
    #[error("a request is malformed: {0}")]
    Malformed(#[from] DecodeError),
    #[error("the store has users, and it has not logged in with SASL")]
    NoLogin,
    #[error("it asks for a mechanism other than SCRAM-SHA-256, SCRAM-SHA-512, or PLAIN over TLS")]
    UnknownMechanism,
    #[error("its login has failed: {0}")]
    LoginRefused(super::sasl::Refusal),
    #[error("its login has ended: the users or their passwords have changed")]
    LoggedOut,
    /// With no response to carry an error, this is how Kafka reports one.
    #[error("a produce with acks=0 was refused")]
    FailedWithoutAcks,
    #[error(
        "it was too slow to send a request or to take a response, and others wait for the memory \
         (--max-memory-bytes)"
    )]
    Stalled,
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Append(it) if it.kind() == ErrorKind::InvalidInput => Code::INVALID_RECORD,
            // To a producer `CORRUPT_MESSAGE` would say that its own batch is corrupt.
            Error::Append(it) if it.kind() == ErrorKind::Damaged => {
                log::error(it);
                Code::KAFKA_STORAGE_ERROR
            }
            Error::Store(error) | Error::Append(error) => store_code(error),
            Error::Cluster(cluster::Error::InDoubt(_)) => Code::REQUEST_TIMED_OUT,
            Error::Cluster(_) => Code::NOT_LEADER_OR_FOLLOWER,
            Error::Group(error) => group_code(error),
            Error::Coordinator(cluster::Error::Moved) => Code::NOT_COORDINATOR,
            Error::Coordinator(_) => Code::COORDINATOR_NOT_AVAILABLE,
            // The response to a join has no field for a message.
            Error::GroupHasOwnMembers(_) => {
                log::warn(&error);
                Code::INCONSISTENT_GROUP_PROTOCOL
            }
            Error::GroupReadsTopic(_) => Code::GROUP_SUBSCRIBED_TO_TOPIC,
            Error::Transaction(error) => transaction_code(error),
            Error::Denied(denial) => match denial.resource() {
                ResourceType::Topic => Code::TOPIC_AUTHORIZATION_FAILED,
                ResourceType::Group => Code::GROUP_AUTHORIZATION_FAILED,
                ResourceType::Cluster => Code::CLUSTER_AUTHORIZATION_FAILED,
                ResourceType::TransactionalId => Code::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
            },
            Error::Leader(error) => match error {
                LeaderError::NotLeader | LeaderError::Starting | LeaderError::CheckingGroups => {
                    Code::NOT_LEADER_OR_FOLLOWER
                }
                LeaderError::OldEpoch => Code::FENCED_LEADER_EPOCH,
                LeaderError::UnknownEpoch => Code::UNKNOWN_LEADER_EPOCH,
                LeaderError::NoMajority(_) => Code::NOT_ENOUGH_REPLICAS,
            },
            Error::UnknownTopic => Code::UNKNOWN_TOPIC_OR_PARTITION,
            Error::TopicExists(_) => Code::TOPIC_ALREADY_EXISTS,
            Error::InvalidTopicName(_) => Code::INVALID_TOPIC,
            Error::InvalidQueueCount(_) => Code::INVALID_PARTITIONS,
            Error::InvalidReplicaCount(_) => Code::INVALID_REPLICATION_FACTOR,
            Error::InvalidSetting(_) => Code::INVALID_CONFIG,
            Error::InvalidTimestamp(_) => Code::INVALID_TIMESTAMP,
            Error::StaleProducerEpoch(_) | Error::FencedProducer => Code::INVALID_PRODUCER_EPOCH,
            Error::InvalidProducerName(_) | Error::Refused(_) => Code::INVALID_REQUEST,
            Error::InvalidTransactionTimeout(_) => Code::INVALID_TRANSACTION_TIMEOUT,
            Error::UnknownProducer => Code::INVALID_PRODUCER_ID_MAPPING,
            Error::NotInTransaction => Code::INVALID_TXN_STATE,
            Error::OffsetOutOfRange { .. } => Code::OFFSET_OUT_OF_RANGE,
            Error::TrimOfCompactedTopic => Code::POLICY_VIOLATION,
        };
        code.error(error)
    }
}

impl From<Error> for Code {
    fn from(error: Error) -> Self {
        ApiError::from(error).code
    }
}

/// Also logs the errors that the client did not cause.
fn store_code(error: &lastword::Error) -> Code {
    use ErrorKind::*;
    let code = match error.kind() {
        // This is the one code that every client takes to mean "perhaps written".
        _ if error.outcome() == Outcome::Unknown => Code::REQUEST_TIMED_OUT,
        InvalidInput => return Code::INVALID_REQUEST,
        TooLarge => return Code::MESSAGE_TOO_LARGE,
        NotFound => return Code::UNKNOWN_TOPIC_OR_PARTITION,
        AlreadyExists => return Code::TOPIC_ALREADY_EXISTS,
        BeyondEnd => return Code::OFFSET_OUT_OF_RANGE,
        OutOfSequence => return Code::OUT_OF_ORDER_SEQUENCE_NUMBER,
        // Clients look for the leader again, and retry.
        Fenced | Closed | Interrupted => return Code::NOT_LEADER_OR_FOLLOWER,
        // Consumers silently retry `KAFKA_STORAGE_ERROR`, but they report this code.
        Damaged => Code::CORRUPT_MESSAGE,
        DiskFull | Io | QueueFailed => Code::KAFKA_STORAGE_ERROR,
        _ => Code::UNKNOWN_SERVER_ERROR,
    };
    log::failure(error.kind(), error);
    code
}

/// Also logs the error, because responses about groups have no field for a message.
fn group_code(error: &lastword::Error) -> Code {
    use ErrorKind::*;
    log::failure(error.kind(), error);
    match error.kind() {
        NotFound => Code::GROUP_ID_NOT_FOUND,
        InvalidInput => Code::INVALID_GROUP_ID,
        InUse => Code::NON_EMPTY_GROUP,
        TooLarge => Code::INVALID_COMMIT_OFFSET_SIZE,
        // Clients retry after this code.
        DiskFull | Io | QueueFailed | Closed => Code::COORDINATOR_NOT_AVAILABLE,
        _ => Code::UNKNOWN_SERVER_ERROR,
    }
}

/// Also logs the errors that the client did not cause.
fn transaction_code(error: &lastword::Error) -> Code {
    use ErrorKind::*;
    if log::is_fault(error.kind()) {
        log::error(error);
    }
    match error.kind() {
        // Clients retry after this code, and so learn how their transaction has ended.
        _ if error.outcome() == Outcome::Unknown => Code::COORDINATOR_NOT_AVAILABLE,
        DiskFull | Io | QueueFailed | Closed | Fenced | Interrupted => {
            Code::COORDINATOR_NOT_AVAILABLE
        }
        NoTransaction => Code::INVALID_TXN_STATE,
        InUse => Code::CONCURRENT_TRANSACTIONS,
        TooLarge => Code::POLICY_VIOLATION,
        NotFound => Code::GROUP_ID_NOT_FOUND,
        InvalidInput => Code::INVALID_GROUP_ID,
        _ => Code::UNKNOWN_SERVER_ERROR,
    }
}

impl Code {
    /// Replaces `INVALID_PRODUCER_EPOCH` for a client that knows the code that succeeded it.
    pub fn fenced_since(self, version: i16, first_with_fenced: i16) -> Self {
        let is_replaced = self == Self::INVALID_PRODUCER_EPOCH && version >= first_with_fenced;
        if is_replaced { Self::PRODUCER_FENCED } else { self }
    }

    /// Replaces `KAFKA_STORAGE_ERROR` for a client that predates it, and would not retry it.
    pub fn for_version(self, version: i16, first_with_storage_error: i16) -> Self {
        let is_unknown = self == Self::KAFKA_STORAGE_ERROR && version < first_with_storage_error;
        if is_unknown { Self::NOT_LEADER_OR_FOLLOWER } else { self }
    }
}

impl ApiError {
    /// Logs the message, for responses that have no field for it and clients that drop it.
    pub fn logged(self, action: &str, name: &str) -> Self {
        warn(format_args!("refused to {action} \"{name:.MAX_TOPIC_NAME$}\": {}", self.message));
        self
    }
}
