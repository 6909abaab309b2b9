//! The store as one caller may use it.
//!
//! The rest of the service reaches the store only by naming an operation and a resource here, and
//! [`Guard::allows`] decides for all of them.

use std::fmt::{self, Display};

use lastword::{ErrorKind, Group, GroupInfo, Store, StoreConfig, Topic, TopicId};

use crate::model::{CLUSTER_NAME, Operation, ResourceType};
use crate::server::log::warn;
use crate::server::service::{Error, MAX_TOPIC_NAME, Result};

/// A request may be denied once for each of many queues, so a denial quotes only so much of a name.
const MAX_QUOTED_CHARACTERS: usize = 100;

#[derive(Clone, Copy, Debug)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
    Cluster,
}

impl<'a> Resource<'a> {
    pub fn parts(self) -> (ResourceType, &'a str) {
        match self {
            Self::Topic(name) => (ResourceType::Topic, name),
            Self::Group(name) => (ResourceType::Group, name),
            Self::TransactionalId(name) => (ResourceType::TransactionalId, name),
            Self::Cluster => (ResourceType::Cluster, CLUSTER_NAME),
        }
    }
}

/// A missing permission. It is the same whether or not the resource exists.
#[derive(Debug)]
pub struct Denial {
    pub resource: ResourceType,
    operation: Operation,
    /// Only a name that the caller has given.
    name: Option<String>,
}

impl Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource, operation, name } = self;
        match name {
            Some(name) => write!(f, "that needs the permission {operation} on {resource} {name:?}"),
            None => write!(f, "that needs the permission {operation} on the {resource}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Guard {
    store: Store,
}

impl Guard {
    pub(in crate::server::service) fn for_operator(store: Store) -> Self {
        Self { store }
    }

    /// Whether the caller has a permission now. It does not block.
    pub fn allows(&self, _: Operation, _: Resource<'_>) -> bool {
        true
    }

    /// The same as an error, which is logged.
    pub fn check(&self, operation: Operation, resource: Resource<'_>) -> Result {
        if self.allows(operation, resource) {
            return Ok(());
        }
        let (resource, name) = resource.parts();
        let name = (resource != ResourceType::Cluster)
            .then(|| name.chars().take(MAX_QUOTED_CHARACTERS).collect());
        Err(self.deny(Denial { resource, operation, name }))
    }

    fn deny(&self, denial: Denial) -> Error {
        warn(format_args!("denied a request: {denial}"));
        Error::Denied(denial)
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
        self.check(Operation::IdempotentWrite, Resource::Cluster)
    }

    /// The whole store, for one operation on one resource.
    pub(in crate::server::service) fn store(
        &self,
        operation: Operation,
        resource: Resource<'_>,
    ) -> Result<&Store> {
        self.check(operation, resource).map(|()| &self.store)
    }

    /// The store, for work on all that it holds.
    pub(in crate::server::service) fn store_for_admin(&self) -> Result<&Store> {
        Ok(&self.store)
    }

    pub(in crate::server::service) fn topic(
        &self,
        operation: Operation,
        name: &str,
    ) -> Result<Topic> {
        let store = self.store(operation, Resource::Topic(name))?;
        // The store would copy an overlong name into each error.
        if name.len() > MAX_TOPIC_NAME {
            return Err(Error::UnknownTopic);
        }
        Ok(store.topic(name)?)
    }

    /// `None` if no topic has this id.
    pub(in crate::server::service) fn topic_name(&self, id: TopicId) -> Result<Option<String>> {
        let (operation, resource) = (Operation::Describe, ResourceType::Topic);
        match self.store.topic_with_id(id) {
            Ok(topic) if self.sees(Resource::Topic(topic.name())) => Ok(Some(topic.name().into())),
            Ok(_) => Err(self.deny(Denial { resource, operation, name: None })),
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
        let mut names = self.store.topic_names()?;
        names.retain(|name| self.sees(Resource::Topic(name)));
        Ok(names)
    }

    /// The groups that the caller sees, each with the topics that it sees.
    pub(in crate::server::service) fn groups(&self) -> Result<Vec<GroupInfo>> {
        let mut groups = self.store.groups().map_err(Error::Group)?;
        groups.retain(|group| self.sees(Resource::Group(&group.name)));
        for group in &mut groups {
            group.topics.retain(|topic| self.sees(Resource::Topic(topic)));
        }
        Ok(groups)
    }

    /// The transactional producers that the caller sees.
    pub(in crate::server::service) fn producers(
        &self,
    ) -> Result<Vec<lastword::ProducerDescription>> {
        let mut all = self.store.describe_producers().map_err(Error::Transaction)?;
        all.retain(|it| self.sees(Resource::TransactionalId(&it.name)));
        Ok(all)
    }

    /// A transaction can use only the queues that it is given.
    pub(in crate::server::service) fn transaction(&self) -> lastword::Transaction {
        self.store.transaction()
    }

    /// For the server's own use. A caller is shown them only with a permission.
    pub(in crate::server::service) fn config(&self) -> StoreConfig {
        self.store.config()
    }

    pub(in crate::server::service) fn now(&self) -> i64 {
        self.store.now()
    }
}
