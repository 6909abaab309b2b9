//! The server's own configuration. docs/operating.md explains each limit.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone)]
pub struct ServerConfig {
    /// The store's directory.
    pub dir: PathBuf,
    /// The names by which HTTP clients may address the server, besides `localhost` and addresses.
    pub hosts: Vec<String>,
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

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// For the standard streams, listeners, runtimes, scrapes, refusals and the commands of an operator,
/// and the store's `lock` and `status`.
const FIXED_FILES: usize = 32;
const CACHED_FILES_PER_THREAD: usize = 4;
/// Each blocking thread adds three files that a call into the store may open, and some cached ones.
const FILES_PER_THREAD: usize = 3 + CACHED_FILES_PER_THREAD;
pub const MAX_THREADS: usize = 32;
const MIN_THREADS: usize = 4;

/// How the process's file descriptors are divided, so that clients cannot exhaust the store's.
#[derive(Clone, Copy)]
pub struct DescriptorPlan {
    pub connections: usize,
    /// The most calls into the store at once.
    pub blocking_threads: usize,
    pub cached_files: usize,
}

impl DescriptorPlan {
    /// The lowest limit that leaves room for one connection.
    pub const MIN_LIMIT: usize = FIXED_FILES + MIN_THREADS * FILES_PER_THREAD + 1;

    /// If `limit` is too low for the `wanted` number of connections, the store gets about half.
    pub fn new(limit: usize, wanted: usize) -> Option<Self> {
        let for_store = limit.saturating_sub(wanted).max(limit / 2).saturating_sub(FIXED_FILES);
        let blocking_threads = (for_store / FILES_PER_THREAD).clamp(MIN_THREADS, MAX_THREADS);
        let connections =
            limit.saturating_sub(FIXED_FILES + blocking_threads * FILES_PER_THREAD).min(wanted);
        let cached_files = blocking_threads * CACHED_FILES_PER_THREAD;
        (connections > 0).then_some(Self { connections, blocking_threads, cached_files })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_get_only_what_the_store_can_spare() {
        let plan = |limit| {
            let plan = DescriptorPlan::new(limit, 768)?;
            Some((plan.connections, plan.blocking_threads, plan.cached_files))
        };
        assert_eq!(plan(usize::MAX), Some((768, 32, 128)));
        assert_eq!(plan(1024), Some((768, 32, 128)));
        assert_eq!(plan(256), Some((133, 13, 52)));
        assert_eq!(plan(DescriptorPlan::MIN_LIMIT), Some((1, 4, 16)));
        assert_eq!(plan(DescriptorPlan::MIN_LIMIT - 1), None);
    }
}
