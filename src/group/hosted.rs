//! The members that a host brings into a group through a protocol of its own, such as Kafka's.
//!
//! The host divides the queues among them. A group has either such members or the library's own,
//! since neither kind knows of the other's queues, and the registry's lock decides who came first.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::sync::{Mutex, rank};

/// A member whose queues its [host](crate::Group::host) assigns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostedMember {
    /// Its name, which is unique in the group.
    pub name: String,
    /// What its client calls itself.
    pub client_id: Option<String>,
    /// Where its client has connected from.
    pub address: Option<String>,
    /// The topics that it reads, each with the queues that it owns there, which may be none.
    pub topics: BTreeMap<String, Vec<u32>>,
}

impl HostedMember {
    /// A member that reads nothing yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), client_id: None, address: None, topics: BTreeMap::new() }
    }
}

/// A group's hosted members. They have a lock of their own, so that a host can change them without
/// waiting for the registry, whose holder may be at the disk.
#[derive(Default)]
pub(crate) struct HostedMembers(Mutex<BTreeMap<String, Arc<HostedMember>>, rank::Leaf>);

impl HostedMembers {
    pub(crate) fn insert(&self, member: HostedMember) {
        self.0.lock().insert(member.name.clone(), Arc::new(member));
    }

    pub(crate) fn remove(&self, name: &str) {
        self.0.lock().remove(name);
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.0.lock().contains_key(name)
    }

    pub(super) fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// In order of name.
    pub(super) fn all(&self) -> Vec<Arc<HostedMember>> {
        self.0.lock().values().cloned().collect()
    }
}

/// A host's claim on a group, which lasts for as long as any of its handles.
#[derive(Default)]
pub(super) struct HostClaim {
    pub handle_count: usize,
    pub members: Arc<HostedMembers>,
}
