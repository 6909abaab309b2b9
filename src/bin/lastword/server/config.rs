//! The server's own configuration. docs/kafka.md explains each limit.

use std::time::Duration;

use super::descriptor_plan::DescriptorPlan;

pub struct ServerConfig {
    /// The address that clients are told to use, in place of the one that they connected to.
    pub advertise: Option<Address>,
    pub max_memory_bytes: usize,
    pub max_request_bytes: usize,
    pub max_decompressed_bytes: usize,
    /// The configured limit. `descriptors` has the one in force, which may be lower.
    pub max_connections: usize,
    pub idle_timeout: Duration,
    pub descriptors: DescriptorPlan,
}

/// An address for clients. The host may be a name that only they can resolve.
#[derive(Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
}
