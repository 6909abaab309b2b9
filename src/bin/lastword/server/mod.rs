//! The server: one node that serves a store to Kafka clients.
//!
//! ```text
//! kafka/           the Kafka protocol, from connections to handlers
//! http, metrics    the Prometheus endpoint, and the gauges that it reads from the service
//! service/         the operations on topics, groups and transactions; only it calls the store
//! memory           the memory budget of all requests and responses
//! config, net, log, allocator
//! ```
//!
//! Each line imports only those below it. Calls into the store that can block run on a bounded
//! pool of threads. Waits for a sync or for new messages are futures, and hold no thread.

mod allocator;
mod config;
mod http;
mod kafka;
mod log;
mod memory;
mod metrics;
mod net;
mod service;

use std::io;
use std::net::TcpListener;

use lastword::Store;
use prometheus_client::registry::Registry;
use tokio::runtime::Builder;

pub use allocator::release_large_buffers;
pub use config::{Address, DescriptorPlan, ServerConfig};
pub use memory::MemoryBudget;
use metrics::Gauges;
use net::Listener;
use service::Service;
pub use service::settings::{has_server_defaults, reset_to_server_default, store::store_defaults};

/// Serves until `shutdown` resolves. It returns only when no call into the store is running,
/// because dropping a runtime waits for its threads.
pub fn run(
    store: Store,
    config: ServerConfig,
    kafka_socket: TcpListener,
    http_socket: Option<TcpListener>,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()> {
    let runtime = Builder::new_multi_thread()
        .max_blocking_threads(config.descriptors.blocking_threads)
        .enable_all()
        .build()?;
    let (service, mut registry) = (Service::new(store), Registry::with_prefix("lastword"));
    service.groups.log_lost();
    let broker = kafka::Broker::new(service.clone(), config, &mut registry);
    registry.register_collector(Box::new(Gauges { service, memory: broker.memory.clone() }));

    // Scrapes have a thread of their own, so that they and the clients never wait for each other.
    let start_http = |socket| {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        runtime.spawn(http::serve(Listener::new(socket, &runtime)?, registry));
        io::Result::Ok(runtime)
    };
    let _http_runtime = http_socket.map(start_http).transpose()?;
    runtime.block_on(kafka::serve(broker, Listener::new(kafka_socket, &runtime)?, shutdown));
    Ok(())
}
