//! The store's errors as Kafka's codes, chosen for what a client does with each.

use lastword::{Error, ErrorKind, Outcome};

use super::MAX_TOPIC_NAME;
use crate::server::log::warn;
use crate::server::wire::code::{Code, Refusal};

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            // The one code that every client takes to mean "perhaps written".
            _ if error.outcome() == Outcome::Unknown => Code::REQUEST_TIMED_OUT,
            ErrorKind::InvalidInput => Code::INVALID_REQUEST,
            ErrorKind::TooLarge => Code::MESSAGE_TOO_LARGE,
            ErrorKind::NotFound => Code::UNKNOWN_TOPIC_OR_PARTITION,
            ErrorKind::AlreadyExists => Code::TOPIC_ALREADY_EXISTS,
            ErrorKind::BeyondEnd => Code::OFFSET_OUT_OF_RANGE,
            // Clients look for the leader again, and retry.
            ErrorKind::Fenced | ErrorKind::Closed | ErrorKind::Interrupted => {
                Code::NOT_LEADER_OR_FOLLOWER
            }
            ErrorKind::OutOfSequence => Code::OUT_OF_ORDER_SEQUENCE_NUMBER,
            // Consumers retry a storage error in silence, and report this one.
            ErrorKind::Damaged => Code::CORRUPT_MESSAGE,
            ErrorKind::DiskFull | ErrorKind::Io | ErrorKind::QueueFailed => {
                Code::KAFKA_STORAGE_ERROR
            }
            _ => Code::UNKNOWN_SERVER_ERROR,
        };
        if matches!(
            code,
            Code::REQUEST_TIMED_OUT
                | Code::CORRUPT_MESSAGE
                | Code::KAFKA_STORAGE_ERROR
                | Code::UNKNOWN_SERVER_ERROR
        ) {
            warn(&error);
        }
        code.because(error)
    }
}

/// Maps errors as usual, except that bad input gets `code`: Kafka has one for each kind of input.
pub fn invalid_as(code: Code) -> impl Fn(Error) -> Refusal {
    move |error| match error.kind() {
        ErrorKind::InvalidInput => code.because(error),
        _ => error.into(),
    }
}

impl Code {
    /// This code for a client from before `KAFKA_STORAGE_ERROR`, which would not retry that one.
    pub(super) fn without_storage_error(self) -> Self {
        if self == Self::KAFKA_STORAGE_ERROR { Self::NOT_LEADER_OR_FOLLOWER } else { self }
    }
}

impl Refusal {
    /// Gives the reason on standard error too, for a client whose response has no place for it.
    pub(super) fn logged(self, action: &str, name: &str) -> Self {
        warn(format_args!("refused to {action} \"{name:.MAX_TOPIC_NAME$}\": {}", self.reason));
        self
    }
}
