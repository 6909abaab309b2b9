//! The store as one caller may use it.
//!
//! The rest of the service reaches the store only by naming an operation and a resource here, and
//! [`Policy::decide`] decides for all of them.

use std::collections::BTreeSet;
use std::fmt::{self, Debug, Display};
use std::sync::Arc;

use lastword::{ErrorKind, Group, Store, StoreConfig, Topic, TopicId};
use parking_lot::Mutex;

use super::control::AccessControl;
use super::policy::{Caller, Policy, Resource, Standing};
use crate::model::{Operation, ResourceType};
use crate::server::cluster::Node;
use crate::server::log::warn;
use crate::server::service::catalog::Catalog;
use crate::server::service::groups::GroupStore;
use crate::server::service::transactions::TransactionCoordinator;
use crate::server::service::{Error, Result};

/// A request may be denied once for each of many queues, so a denial quotes only so much of a name.
const MAX_QUOTED_CHARACTERS: usize = 100;

/// Why a caller may not do something. It is the same whether or not the resource exists.
#[derive(Debug, thiserror::Error)]
pub enum Denial {
    /// It quotes only a name that the caller has given.
    #[error("that needs the permission {0} on {1} {2:?}")]
    Named(Operation, ResourceType, String),
    #[error("that needs the permission {0} on the {1}")]
    Unnamed(Operation, ResourceType),
    #[error("only an admin may do that")]
    NoAdmin,
    #[error("the login has ended: the users or their passwords have changed")]
    LoggedOut,
}

impl Denial {
    fn of(operation: Operation, resource: Resource<'_>) -> Self {
        match resource.parts() {
            (kind @ ResourceType::Cluster, _) => Self::Unnamed(operation, kind),
            (kind, name) => {
                Self::Named(operation, kind, name.chars().take(MAX_QUOTED_CHARACTERS).collect())
            }
        }
    }

    pub fn resource(&self) -> ResourceType {
        match self {
            Self::Named(_, kind, _) | Self::Unnamed(_, kind) => *kind,
            Self::NoAdmin | Self::LoggedOut => ResourceType::Cluster,
        }
    }
}

#[derive(Clone)]
pub struct Guard(Arc<GuardInner>);

struct GuardInner {
    control: Arc<AccessControl>,
    caller: Caller,
    /// What was checked, if that is recorded.
    checked: Option<Mutex<BTreeSet<(Operation, ResourceType, String)>>>,
}

impl Guard {
    pub(super) fn new(control: Arc<AccessControl>, caller: Caller) -> Self {
        Self(Arc::new(GuardInner { control, caller, checked: None }))
    }

    pub(in crate::server::service) fn for_operator(store: Store) -> Self {
        Self::new(Arc::new(AccessControl::new(store)), Caller::Operator)
    }

    pub(in crate::server::service) fn for_operator_of(node: Arc<Node>) -> Result<Self> {
        Ok(Self::new(AccessControl::on_node(node)?, Caller::Operator))
    }

    /// `None` on a single node. It checks no permission.
    pub(in crate::server::service) fn cluster(&self) -> Option<&Arc<Node>> {
        self.0.control.node()
    }

    /// What changes topics and settings. It checks no permission.
    pub(in crate::server::service) fn catalog(&self) -> &dyn Catalog {
        self.cluster().map_or(&self.0.control.store, |node| &**node)
    }

    /// Fails on a node that is cut off, whose topics, settings and permissions may be out of date.
    pub(in crate::server::service) fn check_current(&self) -> Result {
        self.cluster().map_or(Ok(()), |node| Ok(node.replicas.check_quorum()?))
    }

    /// A guard for one long response, which remembers what it has checked for [`Self::revoked`].
    pub fn recording(&self) -> Self {
        let (control, caller) = (Arc::clone(&self.0.control), self.0.caller.clone());
        Self(Arc::new(GuardInner { control, caller, checked: Some(Mutex::default()) }))
    }

    /// Resolves when the caller's login ends, or it loses a permission that was recorded.
    pub fn revoked(&self) -> impl Future<Output = Error> + use<> {
        let (inner, mut policy) = (Arc::clone(&self.0), self.0.control.policy.subscribe());
        async move {
            loop {
                if let Some(denial) = inner.lost(&policy.borrow_and_update()) {
                    return Error::Denied(denial);
                }
                // The sender lives as long as the guard.
                _ = policy.changed().await;
            }
        }
    }

    /// `None` for the operator, and for a client of a server that has no users.
    pub fn user(&self) -> Option<&str> {
        if let Caller::User { name, .. } = &self.0.caller { Some(name) } else { None }
    }

    pub fn is_logged_in(&self) -> bool {
        self.0.control.policy.borrow().standing(&self.0.caller) != Standing::LoggedOut
    }

    /// Whether the caller has a permission now. It does not block.
    pub fn allows(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.0.control.policy.borrow().allows(&self.0.caller, operation, resource)
    }

    /// The same as an error, which is logged.
    pub fn check(&self, operation: Operation, resource: Resource<'_>) -> Result {
        // It is recorded first, so that no change can come between the check and the record.
        if let Some(checked) = &self.0.checked {
            let (kind, name) = resource.parts();
            checked.lock().insert((operation, kind, name.into()));
        }
        let is_allowed = self.allows(operation, resource);
        is_allowed.then_some(()).ok_or_else(|| self.deny(Denial::of(operation, resource)))
    }

    pub(super) fn check_admin_under(&self, policy: &Policy) -> Result {
        let is_admin = policy.standing(&self.0.caller) == Standing::Admin;
        is_admin.then_some(()).ok_or_else(|| self.deny(Denial::NoAdmin))
    }

    fn deny(&self, denial: Denial) -> Error {
        warn(format_args!("denied a request of {self}: {denial}"));
        Error::Denied(denial)
    }

    /// The users and the access control list, which count as part of the cluster.
    pub(super) fn control(&self, operation: Operation) -> Result<&AccessControl> {
        self.check(operation, Resource::Cluster)?;
        self.check_current().map(|()| &*self.0.control)
    }

    pub(super) fn control_for_admin(&self) -> Result<&Arc<AccessControl>> {
        self.check_admin_under(&self.0.control.policy.borrow()).map(|()| &self.0.control)
    }

    /// Whether the caller may know that a resource exists.
    pub fn sees(&self, resource: Resource<'_>) -> bool {
        self.allows(Operation::Describe, resource)
    }

    /// All that the caller may do to a resource.
    pub fn operations(&self, resource: Resource<'_>) -> impl Iterator<Item = Operation> {
        let all = resource.parts().0.operations().iter().copied();
        all.filter(move |operation| self.allows(*operation, resource))
    }

    /// For an idempotent producer's id, which is not bound to any topic.
    pub fn check_may_produce(&self) -> Result {
        let may_write = self.0.control.policy.borrow().allows_some_write(&self.0.caller);
        if may_write { Ok(()) } else { self.check(Operation::IdempotentWrite, Resource::Cluster) }
    }

    /// The whole store, for one operation on one resource.
    pub(in crate::server::service) fn store(
        &self,
        operation: Operation,
        resource: Resource<'_>,
    ) -> Result<&Store> {
        self.check(operation, resource).map(|()| &self.0.control.store)
    }

    /// The permission on the cluster stands for that on every topic for which it is not denied.
    pub(in crate::server::service) fn store_to_create(&self, topic: &str) -> Result<&Store> {
        let (create, topic) = (Operation::Create, Resource::Topic(topic));
        let is_open =
            self.0.control.policy.borrow().decide(&self.0.caller, create, topic).is_none();
        let is_free = is_open && self.allows(create, Resource::Cluster);
        self.store(create, if is_free { Resource::Cluster } else { topic })
    }

    /// The store, for work on all that it holds.
    pub(in crate::server::service) fn store_for_admin(&self) -> Result<&Store> {
        self.control_for_admin().map(|control| &control.store)
    }

    pub(in crate::server::service) fn topic(
        &self,
        operation: Operation,
        name: &str,
    ) -> Result<Topic> {
        Ok(self.store(operation, Resource::Topic(name))?.topic(name)?)
    }

    /// As [`Self::topic`], but it also finds one that another node has only just created.
    pub(in crate::server::service) async fn find_topic(
        &self,
        operation: Operation,
        name: &str,
    ) -> Result<Topic> {
        match (self.topic(operation, name), self.cluster()) {
            (Err(Error::Store(error)), Some(node)) if error.kind() == ErrorKind::NotFound => {
                node.replicas.sync().await?;
                self.topic(operation, name)
            }
            (found, _) => found,
        }
    }

    /// [`Self::find_topic`] for a thread that may block, on a node that is not cut off.
    pub(in crate::server::service) fn open_topic(
        &self,
        operation: Operation,
        name: &str,
    ) -> Result<Topic> {
        let Some(node) = self.cluster() else { return self.topic(operation, name) };
        let topic = node.host.block_on(self.find_topic(operation, name))?;
        self.check_current().map(|()| topic)
    }

    /// `None` if no topic has this id.
    pub(in crate::server::service) fn topic_name(&self, id: TopicId) -> Result<Option<String>> {
        match self.0.control.store.topic_with_id(id) {
            Ok(topic) if self.sees(Resource::Topic(topic.name())) => Ok(Some(topic.name().into())),
            Ok(_) => Err(self.deny(Denial::Unnamed(Operation::Describe, ResourceType::Topic))),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub(in crate::server::service) fn group(
        &self,
        operation: Operation,
        name: &str,
    ) -> Result<Group> {
        self.store(operation, Resource::Group(name))?.group(name).map_err(Error::Group)
    }

    /// The topics that the caller sees.
    pub(in crate::server::service) fn topic_names(&self) -> Result<Vec<String>> {
        let mut names = self.0.control.store.topic_names()?;
        names.retain(|name| self.sees(Resource::Topic(name)));
        Ok(names)
    }

    /// Where the groups are kept. It checks no permission.
    pub(in crate::server::service) fn group_store(&self) -> &dyn GroupStore {
        self.cluster().map_or(&self.0.control.store, |node| &**node)
    }

    /// Its caller checks the permission on each transactional id.
    pub(in crate::server::service) fn transaction_coordinator(
        &self,
    ) -> &dyn TransactionCoordinator {
        self.cluster().map_or(&self.0.control.store, |node| &**node)
    }

    /// A transaction can use only the queues that it is given.
    pub(in crate::server::service) fn transaction(&self) -> lastword::Transaction {
        self.0.control.store.transaction()
    }

    /// For the server's own use. A caller is shown them only with a permission.
    pub(in crate::server::service) fn config(&self) -> StoreConfig {
        self.0.control.store.config()
    }

    pub(in crate::server::service) fn now(&self) -> i64 {
        self.0.control.store.now()
    }
}

impl GuardInner {
    fn lost(&self, policy: &Policy) -> Option<Denial> {
        if policy.standing(&self.caller) == Standing::LoggedOut {
            return Some(Denial::LoggedOut);
        }
        let checked = self.checked.as_ref()?.lock();
        let mut all = checked.iter().map(|(it, kind, name)| (*it, Resource::new(*kind, name)));
        let lost = all.find(|(it, resource)| !policy.allows(&self.caller, *it, *resource));
        lost.map(|(operation, resource)| Denial::of(operation, resource))
    }
}

/// Names the caller, for the log.
impl Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.0.caller, f)
    }
}

impl Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}
