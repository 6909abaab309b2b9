//! What the store keeps for the layer above it: topics that users cannot reach, and one piece of
//! state that takes part in upkeep.

use std::any::Any;
use std::sync::Arc;

use super::{Owner, Shared, Store};
use crate::config::{TopicConfig, TopicId};
use crate::env::{TombstoneHold, TombstoneHolds};
use crate::error::{ErrorKind, Result};
use crate::topic::{Core, Topic};

/// The directory of the engine's own topics. It is made with the first of them.
pub(super) const INTERNAL: &str = "internal";

/// What errors, `verify` and `repair` call a topic of the directory `namespace`. No user's topic
/// has a slash in its name.
pub(super) fn full_name(namespace: &str, name: &str) -> String {
    if namespace == INTERNAL { format!("{INTERNAL}/{name}") } else { name.into() }
}

/// State that lives as long as the store. It must hold no [`Store`], which would then never close.
pub(crate) trait Tenant: Any + Send + Sync {
    /// Does what is due. It runs with the store's own upkeep.
    fn upkeep(&self, store: &Shared) -> Result<()>;

    /// The lowest offset from which it needs the tombstones of a user's queue to stay.
    fn lowest_hold(
        &self,
        store: &Shared,
        topic: &Core,
        queue: u32,
    ) -> Result<Option<TombstoneHold>>;

    /// Removes what it keeps about a topic that was deleted.
    fn forget_topic(&self, store: &Shared, name: &str, id: TopicId) -> Result<()>;

    /// Returns once all that it has written is on disk.
    fn sync(&self, store: &Shared) -> Result<()>;
}

impl TombstoneHolds for Shared {
    fn lowest_hold(&self, topic: &str, queue: u32) -> Result<Option<TombstoneHold>> {
        let ask = |topic: Arc<Core>| self.tenant.lowest_hold(self, &topic, queue);
        self.users_topic(topic)?.map_or(Ok(None), ask)
    }

    fn sync_holds(&self, topic: &str) -> Result<()> {
        self.users_topic(topic)?.map_or(Ok(()), |_| self.tenant.sync(self))
    }
}

impl Store {
    /// The store that a user's handle on a topic keeps open.
    pub(crate) fn of(topic: &Topic) -> Result<Self> {
        let owner = topic.store.clone().downcast::<Owner>();
        owner.map(Self).map_err(|_| topic.core.dir.error(ErrorKind::NotFound, "it is internal"))
    }
}

impl Shared {
    /// `None` for the engine's own topics, which no group reads.
    fn users_topic(&self, name: &str) -> Result<Option<Arc<Core>>> {
        match self.catalog.find(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// The store's tenant, as what it is.
    pub(crate) fn tenant<T: Tenant>(&self) -> Result<Arc<T>> {
        let tenant: Arc<dyn Any + Send + Sync> = self.tenant.clone();
        tenant.downcast().map_err(|_| self.dir.error(ErrorKind::NotFound, "it has no such tenant"))
    }

    /// One of the engine's own topics, if it was ever made. The handle keeps nothing open.
    pub(crate) fn internal_topic(&self, name: &str) -> Result<Option<Topic>> {
        match self.internal.get(name) {
            Ok(core) => Ok(Some(Topic::new(core, Arc::new(())))),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Makes one of the engine's own topics, which the caller has found not to be there.
    pub(crate) fn create_internal_topic(&self, name: &str, config: TopicConfig) -> Result<Topic> {
        // An earlier try may have left it there, empty, under a name that is not known to be durable.
        if self.internal.names()?.iter().any(|left| left == name) {
            self.internal.delete(name)?;
        }
        self.internal.make_directory(&self.dir)?;
        self.internal
            .create(name, config, Default::default())
            .map(|core| Topic::new(core, Arc::new(())))
    }
}
