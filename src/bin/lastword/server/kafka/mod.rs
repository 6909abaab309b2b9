//! The Kafka protocol, on top of the service.
//!
//! ```text
//! listener      accepts TCP connections, up to a limit, until shutdown
//! connection    one client on any byte stream: the order of its requests, and its idle timeout
//! login         a connection until its client has logged in
//! sasl          the mechanisms of a login
//! frames        size-prefixed frames, within the memory budget
//! handlers/     each request as calls to the service
//! broker        the broker as one caller uses it, and the state that all connections share
//! brokers       the nodes of the cluster, as its clients see them
//! coordinator/  the members of consumer groups
//! errors        the service's errors as Kafka's codes
//! acl_codes     the access control list in Kafka's numbers
//! metrics       the counters of connections, requests, bytes and messages
//! protocol/     bytes to requests, and responses to bytes
//! ```

mod acl_codes;
mod broker;
mod brokers;
mod connection;
mod coordinator;
mod errors;
mod frames;
mod handlers;
mod listener;
mod login;
mod metrics;
mod pattern;
mod protocol;
mod sasl;

pub use broker::Broker;
pub use listener::serve;
