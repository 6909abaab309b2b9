//! The group coordinator, which runs the protocols by which Kafka's clients divide partitions.
//!
//! ```text
//! access      the only way in: what a caller may do to a group, once its permission is checked
//! group       a group under either protocol, and what both protocols have in common
//! classic/    the state machine of the protocol in which the group's leader assigns
//! commits     the order of offset commits around a change of owners
//! consumer/   the state machine of KIP-848, in which the server assigns
//! embedded    the subscriptions and assignments that classic consumers send as bytes
//! roster      the groups that have members, with the clock and the memory budget
//! stored      the encoding in which a cluster keeps a group for its next coordinator
//! ```
//!
//! In a cluster one node at a time is the coordinator. Each of its terms has a roster of its own, so
//! that no request from one term changes the groups of the next.

mod access;
mod classic;
mod commits;
mod consumer;
mod embedded;
mod group;
mod roster;
mod stored;

use std::sync::Arc;

use parking_lot::RwLock;

use super::protocol::*;
use crate::server::memory::Pool;
use crate::server::service::{CoordinatorPlace, Service};
pub use access::{DeleteAccess, DescribeAccess, MemberAccess};
pub use classic::{JoinContext, SESSION_TIMEOUTS_MS};
use commits::CommitOrder;
pub use consumer::Heartbeat;
use consumer::Timing;
pub use group::{Client, CommitKind, MAX_MEMBERS, MemberIdentity};
use roster::Roster;

pub struct Coordinator {
    memory: Pool,
    /// `None` while another node has the role.
    roster: RwLock<Option<Arc<Roster>>>,
    pub commits: CommitOrder,
}

impl Coordinator {
    pub fn new(memory: Pool, service: &Service) -> Self {
        let coordinator =
            Self { memory, roster: RwLock::default(), commits: CommitOrder::default() };
        coordinator.maintain(service);
        coordinator
    }

    fn has_other_term(&self, service: &Service) -> bool {
        self.roster.read().as_ref().map(|it| &it.term) != service.groups.term().as_ref()
    }

    /// Applies timeouts, and returns whether [`Self::maintain`] has work.
    pub fn tick(&self, service: &Service) -> bool {
        self.commits.prune();
        let roster = self.roster.read().clone();
        roster.is_some_and(|it| it.tick()) || self.has_other_term(service)
    }

    /// Follows the beginning or the end of a term, and drops the idle groups. It blocks.
    pub fn maintain(&self, service: &Service) {
        if self.has_other_term(service) {
            // The old groups give their memory back first.
            *self.roster.write() = None;
            let timing = Timing::of(&service.store_config());
            let roster =
                service.groups.term().map(|it| Roster::new(it, self.memory.clone(), timing));
            *self.roster.write() = roster.map(Arc::new);
        }
        let roster = self.roster.read().clone();
        roster.inspect(|it| it.release_idle());
    }

    fn roster(&self, service: &Service) -> ApiResult<Arc<Roster>> {
        let roster = self.roster.read().clone().filter(|it| it.term.is_active());
        roster.ok_or_else(|| match service.groups.coordinator() {
            Ok(CoordinatorPlace::Here) => {
                Code::COORDINATOR_LOAD_IN_PROGRESS.error("this node is taking the groups over")
            }
            Ok(CoordinatorPlace::Node(node)) => {
                Code::NOT_COORDINATOR.error(format_args!("node {node} coordinates the groups"))
            }
            Err(error) => error.into(),
        })
    }

    /// Fails with the code that a request about any group would get from this node.
    pub fn check_serving(&self, service: &Service) -> Result<(), Code> {
        self.roster(service).map(drop).map_err(|error| error.code)
    }
}
