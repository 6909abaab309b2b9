//! Each request as calls to the service. A handler's comment and attribute are its description.
//!
//! ```text
//! keys        one key: get, put, delete and history; and ranges of keys
//! messages    messages by offset, batches and transactions
//! consume     a topic in order, from a checkpoint or in a group
//! watch       a table's values and changes, as server-sent events
//! topics      topics and their queues
//! groups      groups and their offsets
//! store       the store's settings and statistics
//! access      users and the access control list
//! cluster     a cluster's status, and adding and removing nodes
//! jobs        long work with progress: compacting and verifying
//! backup      the store as an archive
//! monitoring  liveness and metrics
//! ```

mod access;
mod backup;
mod cluster;
mod consume;
mod groups;
mod jobs;
mod keys;
mod messages;
mod monitoring;
mod store;
mod topics;
mod watch;

use std::sync::Arc;

use super::{App, openapi::Described};
pub use consume::Consumers;
pub use monitoring::{health, on_own_thread as monitoring};

/// The server as the request's user may use it. A handler has no other way to the service.
type Caller = axum::Extension<Arc<App>>;

pub fn all() -> Described {
    let areas = [
        keys::routes,
        messages::routes,
        consume::routes,
        watch::routes,
        topics::routes,
        groups::routes,
        store::routes,
        access::routes,
        cluster::routes,
        jobs::routes,
        backup::routes,
        monitoring::routes,
    ];
    areas.into_iter().fold(Described::new(), |all, area| all.merge(area()))
}
