//! What the operations take and give. The service, HTTP and the command line all use these types,
//! and the OpenAPI description is made from them, so their comments are written for users.
//!
//! ```text
//! message   messages as they are read and written, and their ETags
//! table     the parameters of reads and writes
//! consume   the parameters of a consumer, and the lines between its messages
//! topic     topics and their queues
//! settings  the settings of the store and of topics
//! stats     sizes, counts and health
//! group     groups, their members and their offsets
//! access    users and their permissions
//! cluster   a cluster's nodes and replicas
//! job       the progress and results of long work
//! problem   errors
//! scalar    bytes, times and places, as they are typed
//! ```

mod access;
mod cluster;
mod consume;
mod group;
mod job;
mod message;
mod problem;
mod scalar;
mod settings;
mod stats;
mod table;
mod topic;

pub use access::*;
pub use cluster::*;
pub use consume::*;
pub use group::*;
pub use job::*;
pub use message::*;
pub use problem::*;
pub use scalar::*;
pub use settings::*;
pub use stats::*;
pub use table::*;
pub use topic::*;
