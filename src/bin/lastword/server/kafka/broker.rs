//! The broker as one caller uses it, and the state that all Kafka connections share.

use std::ops::Deref;
use std::sync::Arc;

use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use super::handlers::SessionCache;
use super::protocol::{ApiResult, Code, NO_OPERATIONS};
use super::{acl_codes::operation_code, coordinator::Coordinator, metrics::Metrics};
use crate::model::Operation;
use crate::server::service::{Guard, QueueHandle, Resource, Service};
use crate::server::{blocking, config::ServerConfig, memory::MemoryBudget};

/// How many listings, such as Metadata responses, are built at once. Their memory is reserved only
/// afterwards, when their size is known.
const MAX_LISTINGS: usize = 2;

pub struct Broker {
    /// It does only what the caller may do.
    pub service: Service,
    shared: Arc<BrokerState>,
}

pub struct BrokerState {
    pub config: ServerConfig,
    pub metrics: Metrics,
    pub memory: MemoryBudget,
    pub coordinator: Coordinator,
    pub listings: Semaphore,
    pub fetch_sessions: SessionCache,
}

impl Broker {
    pub fn new(service: Service, config: ServerConfig, registry: &mut Registry) -> Arc<Self> {
        let memory = MemoryBudget::new(config.max_memory_bytes);
        let coordinator = Coordinator::new(memory.members.clone(), &service);
        let (metrics, listings) = (Metrics::new(registry), Semaphore::new(MAX_LISTINGS));
        let fetch_sessions = SessionCache::new(memory.sessions.clone(), registry);
        let shared = Arc::new(BrokerState {
            config,
            metrics,
            memory,
            coordinator,
            listings,
            fetch_sessions,
        });
        Arc::new(Self { service, shared })
    }

    /// The same broker for another caller.
    pub fn with_guard(&self, guard: Guard) -> Arc<Self> {
        Arc::new(Self { service: Service::behind(guard), shared: Arc::clone(&self.shared) })
    }

    /// Runs `work` on a thread that may block.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let broker = Arc::clone(self);
        blocking::run(move || work(&broker)).await
    }

    pub fn queue(
        &self,
        operation: Operation,
        topic: &str,
        partition: i32,
    ) -> ApiResult<QueueHandle> {
        let negative = |_| Code::UNKNOWN_TOPIC_OR_PARTITION.error("a partition cannot be negative");
        Ok(self.service.topics.queue(operation, topic, partition.try_into().map_err(negative)?)?)
    }

    /// The field `authorized_operations`: a bit for each operation that the caller may do.
    pub fn authorized_operations(&self, requested: bool, resource: Resource<'_>) -> i32 {
        let bits = || self.service.guard.operations(resource).map(|it| 1 << operation_code(it));
        if requested { bits().sum() } else { NO_OPERATIONS }
    }
}

impl Deref for Broker {
    type Target = BrokerState;

    fn deref(&self) -> &BrokerState {
        &self.shared
    }
}
