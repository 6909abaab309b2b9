//! The requests that read and change settings. To Kafka's clients the store is the broker.

mod alter;
mod describe;

use super::{Broker, brokers};
use crate::model::Operation;
use crate::server::kafka::protocol::{ApiResult, Code};
use crate::server::service::{Resource, check_topic_name};
pub use alter::{alter, replace};
pub use describe::{describe, source_code};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const GROUP: i8 = 32;

/// Whose settings a request means.
#[derive(Clone, Copy)]
enum Owner<'a> {
    Topic(&'a str),
    Broker,
    /// The broker with an empty name. It has those of the store's settings that were set.
    AllBrokers,
    Group,
}

impl<'a> Owner<'a> {
    /// Checks the caller's permission, and only then the name.
    fn admit(broker: &Broker, operation: Operation, kind: i8, name: &'a str) -> ApiResult<Self> {
        let resource = match kind {
            TOPIC => Resource::Topic(name),
            GROUP => Resource::Group(name),
            _ => Resource::Cluster,
        };
        broker.service.guard.check(operation, resource)?;
        let me = brokers::own_id(&broker.service);
        match kind {
            TOPIC => Ok(check_topic_name(name).map(|()| Self::Topic(name))?),
            BROKER if name.is_empty() => Ok(Self::AllBrokers),
            BROKER if name == me.to_string() => Ok(Self::Broker),
            GROUP if !name.is_empty() => Ok(Self::Group),
            _ => {
                let reason = format!("only topics, named groups and broker {me} have settings");
                Err(Code::INVALID_REQUEST.error(reason))
            }
        }
    }
}
