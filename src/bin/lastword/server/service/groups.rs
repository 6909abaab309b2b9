//! Operations on consumer groups. The store has their offsets, and each protocol their members.

use lastword::ErrorKind::{InvalidInput, NotFound};
use lastword::{GroupHold, GroupInfo, GroupOffset, Store};

use super::{Error, Result};
use crate::server::log::warn;

/// The store's limit on the metadata of one offset. One offset over it fails a whole commit.
pub const MAX_OFFSET_METADATA_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub struct Groups(pub(super) Store);

impl Groups {
    pub fn list(&self) -> Result<Vec<GroupInfo>> {
        self.0.groups().map_err(Error::Group)
    }

    pub fn exists(&self, name: &str) -> Result<bool> {
        match self.0.group(name).and_then(|group| group.offsets()) {
            Err(error) if matches!(error.kind(), NotFound | InvalidInput) => Ok(false),
            found => found.map(|_| true).map_err(Error::Group),
        }
    }

    /// Keeps a group's offsets from expiring until the hold is dropped, and makes the tombstones
    /// of `topics` wait for the group. Call it before a member can read those topics.
    pub fn hold(&self, name: &str, topics: impl IntoIterator<Item = String>) -> Result<GroupHold> {
        let group = self.0.group(name).map_err(Error::Group)?;
        let hold = group.hold().map_err(Error::Group)?;
        // A topic that is missing or cannot be opened yields nothing to read.
        let mut readable = topics.into_iter().filter(|topic| self.0.topic(topic).is_ok());
        readable.try_for_each(|topic| group.subscribe(&topic)).map(|()| hold).map_err(Error::Group)
    }

    /// Stores all of the offsets with one sync.
    pub fn commit(&self, name: &str, offsets: &[GroupOffset]) -> Result {
        self.0.group(name).and_then(|group| group.commit(offsets)).map_err(Error::Group)
    }

    /// An unknown group has none: a consumer asks before its first commit has created the group.
    pub fn offsets(&self, name: &str) -> Result<Vec<GroupOffset>> {
        match self.0.group(name).and_then(|group| group.offsets()) {
            Err(error) if error.kind() == NotFound => Ok(Vec::new()),
            found => found.map_err(Error::Group),
        }
    }

    /// The topics and queues for which an open transaction may yet commit an offset. Call it before
    /// [`Self::offsets`], so that a transaction that commits in between is in one answer or both.
    pub fn undecided_offsets(&self, name: &str) -> Result<Vec<(String, u32)>> {
        self.0.group(name).and_then(|group| group.undecided_offsets()).map_err(Error::Group)
    }

    pub fn delete(&self, name: &str) -> Result {
        self.0.group(name).and_then(|group| group.delete()).map_err(Error::Group)
    }

    /// Logs the groups that were marked as lost before this run. The store logs later ones.
    pub fn log_lost(&self) {
        let groups = self.list().map_err(warn).unwrap_or_default();
        for GroupInfo { name, .. } in groups.iter().filter(|group| group.lost) {
            tracing::warn!(
                "group {name:?} may have missed a delete; discard what it has built, and reset it"
            );
        }
    }
}
