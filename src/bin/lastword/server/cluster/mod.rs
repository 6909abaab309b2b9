//! One node of a cluster. Raft decides who leads each queue, and the engine's shipments carry the
//! messages.
//!
//! ```text
//! node          starts all of the below, and is the handle that the service uses
//! status        what each node holds, and how far it has come
//! writes        appending from any node
//! reads/        look-ups, ranges, watches, consumers and statistics from any node
//! admin         changing topics, settings and members from any node
//! transactions/ those of Kafka's producers, and one-shot ones
//! groups/       consumer groups, their coordinator, and the tombstones that they need
//! upkeep/       compacting and trimming from any node
//! backup/       copying the cluster, or one node's directory, into a plain store
//! adoption      making a plain store the cluster's first node
//! controller/   on Raft's leader: who is up, elections, and spreading the load
//! replication/  this node's replicas: their roles, shipping, and read barriers
//! consensus/    openraft: its storage and network, and forming and joining a cluster
//! peer/         calls between nodes
//! metadata/     the state that Raft replicates
//! ids, error, host
//! ```
//!
//! It imports nothing else of the binary, and reaches threads, sockets and randomness only through
//! its [`Host`], so that the simulation runs this very code.

pub mod admin;
mod adoption;
pub mod backup;
pub mod consensus;
pub mod controller;
mod error;
pub mod groups;
pub mod host;
mod ids;
pub mod metadata;
mod node;
pub mod peer;
pub mod reads;
pub mod replication;
pub mod status;
pub mod transactions;
pub mod upkeep;
pub mod writes;

pub use error::{Error, Result};
pub use host::{Host, JobLength};
pub use ids::{ClusterId, MemberId, NodeId, QueueEpoch, QueueId};
pub use node::{Node, NodeConfig};
