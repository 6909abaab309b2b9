//! The policy in force, and where it is stored.

use std::sync::Arc;

use lastword::Store;
use tokio::sync::watch;

use super::local::LocalTables;
use super::policy::{Edit, Policy};
use super::replicated::ReplicatedTables;
use crate::server::cluster::Node;
use crate::server::service::Result;

/// The name by which `verify` and `repair` know the table of users and entries.
pub const ACCESS_TOPIC: &str = "internal/host.access";

/// Gives the edits of one change. In a cluster it runs again if another change came between.
pub type Plan<'a> = &'a mut dyn FnMut(&Policy) -> Result<Vec<Edit>>;

pub struct AccessControl {
    pub store: Store,
    pub policy: watch::Sender<Policy>,
    tables: Tables,
}

enum Tables {
    Local(LocalTables),
    Replicated(ReplicatedTables),
}

impl AccessControl {
    pub fn new(store: Store) -> Self {
        let tables = Tables::Local(LocalTables::default());
        Self { store, policy: watch::Sender::default(), tables }
    }

    pub fn on_node(node: Arc<Node>) -> Result<Arc<Self>> {
        let (store, policy) = (node.replicas.store.clone(), watch::Sender::default());
        let tables = Tables::Replicated(ReplicatedTables::follow(node, &policy)?);
        Ok(Arc::new(Self { store, policy, tables }))
    }

    pub fn node(&self) -> Option<&Arc<Node>> {
        match &self.tables {
            Tables::Local(_) => None,
            Tables::Replicated(tables) => Some(&tables.node),
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Policy) -> T) -> Result<T> {
        if let Tables::Local(tables) = &self.tables {
            tables.load(&self.store, &self.policy)?;
        }
        Ok(read(&self.policy.borrow()))
    }

    /// Stores all of the edits that `plan` gives, or none, and then puts them in force.
    pub fn change(&self, mut plan: impl FnMut(&Policy) -> Result<Vec<Edit>>) -> Result {
        match &self.tables {
            Tables::Local(tables) => tables.change(&self.store, &self.policy, &mut plan),
            Tables::Replicated(tables) => tables.change(&self.policy, &mut plan),
        }
    }
}
