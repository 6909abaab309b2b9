//! The handle of a host that has a group protocol of its own.

use std::sync::Arc;

use super::Group;
use crate::debug::impl_debug;
use crate::error::Result;
use crate::group::{HostedMember, HostedMembers};

/// A group whose members come through the host's own protocol, from [`Group::host`].
///
/// While it lives the group is in use, as under a [hold](Group::hold), and the library's own
/// members cannot join. All handles on one group share their members, which go with the last one.
/// Dropping a handle may wait for the disk, and its other calls never do.
#[must_use = "the group is hosted only until this is dropped"]
pub struct HostedGroup {
    group: Group,
    members: Arc<HostedMembers>,
}

impl Group {
    /// Claims it for members whose queues the host assigns. That fails with
    /// [`InUse`](crate::ErrorKind::InUse) while it has [members](crate::ConsumerOptions::join) of
    /// the library's own. It counts as joining, as [`hold`](Self::hold) does.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// let orders = store.create_topic("orders", TopicConfig::default())?;
    /// let billing = store.group("billing")?;
    /// billing.create()?;
    /// let hosted = billing.host()?;
    ///
    /// billing.subscribe("orders")?;
    /// let mut member = HostedMember::new("client-1");
    /// member.topics.insert("orders".into(), vec![0]);
    /// hosted.set_member(member);
    /// assert_eq!(billing.describe()?.queues[0].member.as_deref(), Some("client-1"));
    ///
    /// let own = orders.consumer().join("billing", "own").open();
    /// assert_eq!(own.unwrap_err().kind(), ErrorKind::InUse);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn host(&self) -> Result<HostedGroup> {
        let mut group = self.lock_refreshed()?;
        let members = group.claim_for_host()?;
        let (sync, hosted) = (group.unlock(), HostedGroup { group: self.clone(), members });
        sync.wait().map(|()| hosted)
    }
}

impl HostedGroup {
    /// Adds a member, or replaces the one of the same name.
    pub fn set_member(&self, member: HostedMember) {
        self.members.insert(member);
    }

    /// Removes the member of this name, if there is one.
    pub fn remove_member(&self, name: &str) {
        self.members.remove(name);
    }
}

impl Drop for HostedGroup {
    fn drop(&mut self) {
        if let Ok(mut group) = self.group.lock() {
            group.release_host_claim();
        }
    }
}

impl_debug!(HostedGroup, |it| { name: it.group.name() });
