//! The server: one node that serves a store to Kafka clients, over HTTP, and to the command line.
//!
//! ```text
//! platform         the threads and sockets of a cluster's node
//! starting         what clients get while that node waits for its cluster
//! kafka/           the Kafka protocol, from connections to handlers
//! http/            the HTTP interface and the console, also on the store's own socket
//! metrics/         the metrics that are read from the service
//! net/             listening sockets, TLS, and the limit on connections
//! login/           checking passwords, and slowing those who guess
//! service/         the operations; only it calls the store
//! cluster/         replication between nodes, if this is one of several
//! memory/          the memory budget of all requests and responses
//! config, blocking, short_calls, log, allocator
//! ```
//!
//! Each line imports only those below it. Calls into the store that can block run on a bounded
//! pool of threads. Waits for a sync or for new messages are futures, and hold no thread.

mod allocator;
mod blocking;
pub mod cluster;
mod config;
mod http;
mod kafka;
mod log;
mod login;
mod memory;
mod metrics;
mod net;
mod platform;
pub mod service;
mod short_calls;
mod starting;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::registry::Registry;
use tokio::runtime::Builder;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::process::socket;
pub use allocator::release_large_buffers;
pub use config::{Address, DescriptorPlan, ServerConfig};
use login::Authenticator;
pub use memory::MemoryBudget;
use net::{Acceptor, ConnectionLimit};
pub use net::{PeerTls, PeerTlsFiles, Tls, is_loopback};
pub use platform::{NodeRuntime, PeerSecurity};
pub use service::settings::store::store_defaults;
use service::{Logins, Service};
pub use starting::while_starting;

pub struct Sockets {
    pub kafka: TcpListener,
    pub http: Option<TcpListener>,
    pub metrics: Option<TcpListener>,
    /// The one in the store's directory, unless its file system cannot hold one.
    pub store: Option<socket::Listener>,
}

pub struct Security {
    pub tls: Option<Arc<Tls>>,
    pub logins: Logins,
}

/// How long the requests in flight have to finish at the shutdown of a cluster's node, where one may
/// be waiting for an election.
pub const NODE_DRAIN_TIMEOUT: Duration = Duration::from_secs(8);

/// Serves until `shutdown` resolves, lets the requests finish, and then awaits `finish`. It returns
/// only when no call into the store is running, because dropping a runtime waits for its threads.
pub fn run<T>(
    service: Service,
    Security { tls, logins }: Security,
    config: ServerConfig,
    sockets: Sockets,
    shutdown: impl Future<Output = T>,
    finish: impl Future<Output = ()>,
) -> io::Result<T> {
    // One core is left to the threads that call the store and sync it.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = Builder::new_multi_thread()
        .worker_threads((cores - 1).max(1))
        .max_blocking_threads(config.descriptors.blocking_threads)
        .enable_all()
        .build()?;
    let mut registry = Registry::with_prefix(metrics::PREFIX);
    service.groups.log_lost();
    let (limit, (stop, stopping)) = (ConnectionLimit::new(&config), watch::channel(false));
    let authenticator = Arc::new(Authenticator::new(logins, &mut registry));
    let acceptor = Acceptor { limit, tls, authenticator, stopping };
    let broker = kafka::Broker::new(service.clone(), config.clone(), &mut registry);
    let app = http::App::new(service, config, broker.memory.clone(), registry, &acceptor);

    // Scrapes have a thread of their own, so that they and the clients never wait for each other.
    let start_metrics = |socket| {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(async { net::tcp_listener(socket) })?;
        runtime.spawn(http::serve_metrics(Arc::clone(&app), listener, acceptor.tls.clone()));
        io::Result::Ok(runtime)
    };
    let _metrics_runtime = sockets.metrics.map(start_metrics).transpose()?;
    runtime.block_on(async {
        let mut listeners = JoinSet::new();
        if let Some(socket) = sockets.http {
            listeners.spawn(http::serve_network(
                Arc::clone(&app),
                net::tcp_listener(socket)?,
                acceptor.clone(),
            ));
        }
        if let Some(socket) = sockets.store {
            listeners.spawn(http::serve_store(
                Arc::clone(&app),
                net::store_listener(socket)?,
                acceptor.limit.clone(),
            ));
        }
        listeners.spawn(kafka::serve(broker, net::tcp_listener(sockets.kafka)?, acceptor));
        let cause = shutdown.await;
        tracing::info!("stopping");
        stop.send_replace(true);
        listeners.join_all().await;
        finish.await;
        Ok(cause)
    })
}
