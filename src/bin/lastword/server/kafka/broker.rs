//! The state that all Kafka connections share.

use std::sync::Arc;

use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;
use tokio::task::{JoinError, spawn_blocking};

use super::protocol::{ApiResult, Code};
use super::{coordinator::Coordinator, metrics::Metrics};
use crate::server::service::{QueueHandle, Service};
use crate::server::{config::ServerConfig, memory::MemoryBudget};

/// This server's id in its cluster of one.
pub const NODE_ID: i32 = 1;
/// How many listings, such as Metadata responses, are built at once. Their memory is reserved only
/// afterwards, when their size is known.
const MAX_LISTINGS: usize = 2;

pub struct Broker {
    pub service: Service,
    pub config: ServerConfig,
    pub metrics: Metrics,
    pub memory: MemoryBudget,
    pub coordinator: Coordinator,
    pub listings: Semaphore,
}

impl Broker {
    pub fn new(service: Service, config: ServerConfig, registry: &mut Registry) -> Arc<Self> {
        let memory = MemoryBudget::new(config.max_memory_bytes);
        let coordinator = Coordinator::new(service.groups.clone(), memory.members.clone());
        let (metrics, listings) = (Metrics::new(registry), Semaphore::new(MAX_LISTINGS));
        Arc::new(Self { service, config, metrics, memory, coordinator, listings })
    }

    /// Runs `work` on a thread that may block.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let broker = Arc::clone(self);
        match spawn_blocking(move || work(&broker)).await.map_err(JoinError::try_into_panic) {
            Ok(value) => value,
            // A panic ends the task of the connection that caused it, and no other.
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this task as well.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    pub fn queue(&self, topic: &str, partition: i32) -> ApiResult<QueueHandle> {
        let negative = |_| Code::UNKNOWN_TOPIC_OR_PARTITION.error("a partition cannot be negative");
        Ok(self.service.topics.queue(topic, partition.try_into().map_err(negative)?)?)
    }
}
