//! The state that all Kafka connections share.

use std::sync::Arc;

use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use super::protocol::{ApiResult, Code};
use super::{coordinator::Coordinator, metrics::Metrics};
use crate::server::service::{QueueHandle, Service};
use crate::server::{blocking, config::ServerConfig, memory::MemoryBudget};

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
    pub coordinator: Arc<Coordinator>,
    pub listings: Semaphore,
}

impl Broker {
    pub fn new(service: Service, config: ServerConfig, registry: &mut Registry) -> Arc<Self> {
        let memory = MemoryBudget::new(config.max_memory_bytes);
        let coordinator =
            Arc::new(Coordinator::new(service.groups.clone(), memory.members.clone()));
        let (metrics, listings) = (Metrics::new(registry), Semaphore::new(MAX_LISTINGS));
        Arc::new(Self { service, config, metrics, memory, coordinator, listings })
    }

    /// Runs `work` on a thread that may block.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let broker = Arc::clone(self);
        blocking::run(move || work(&broker)).await
    }

    pub fn queue(&self, topic: &str, partition: i32) -> ApiResult<QueueHandle> {
        let negative = |_| Code::UNKNOWN_TOPIC_OR_PARTITION.error("a partition cannot be negative");
        Ok(self.service.topics.queue(topic, partition.try_into().map_err(negative)?)?)
    }
}
