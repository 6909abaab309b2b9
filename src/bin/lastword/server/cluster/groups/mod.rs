//! Consumer groups, from any node. Their state is in the [metadata](super::metadata::groups).
//!
//! ```text
//! term      this node's time as the coordinator of Kafka's groups
//! consumer  a member that reads through this node
//! holds     tells the compactor which tombstones groups need, and finds those that have missed one
//! queues    asks the queues' leaders for offsets and lags
//! report    describing groups
//! reset     resetting one
//! expiry    on the controller: advances the clock by which offsets age
//! transfer  between a store's own groups and the cluster's
//! ```

mod consumer;
mod expiry;
mod holds;
mod queues;
mod report;
mod reset;
mod term;
mod transfer;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lastword::{GroupOffset, TombstoneHolds, Topic};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::metadata::groups::{Commit, Committed, ConsumerId, Creation};
use super::metadata::groups::{GroupChange, GroupCommand};
use super::metadata::{Applied, State};
use super::replication::{Leadership, ReadBarriers, Replicas};
use super::{Error, MemberId, Result};
pub use consumer::{Consumer, Resume};
use holds::Watcher;
pub use queues::{Locate, Located, Measure, Measured, Patience};
pub use report::{Description, Offsets, Summary};
pub use term::{Claim, Term};
pub use transfer::{adopt, write_into};

const SYNC_INTERVAL: Duration = Duration::from_millis(500);
/// How far behind the controller a node may be, and still coordinate groups and drop tombstones.
const MAX_STALENESS: Duration = Duration::from_secs(4);

pub struct ClusterGroups {
    replicas: Arc<Replicas>,
    barriers: Arc<ReadBarriers>,
    /// The state here has all that was committed before this moment.
    synced_at: Mutex<Option<Instant>>,
    watcher: Watcher,
    term: Mutex<Option<Arc<Term>>>,
    /// The members that read through this process.
    consumers: Mutex<BTreeSet<ConsumerId>>,
}

/// An offset, with the leader epoch of the message before it if Kafka's client has sent one.
#[derive(Clone, Debug, PartialEq)]
pub struct EpochOffset {
    pub offset: GroupOffset,
    pub leader_epoch: Option<u32>,
}

impl ClusterGroups {
    /// Whether clients with bare offsets may read from a leader. Ask both before and after a read.
    pub fn may_serve(&self, leadership: &Leadership) -> lastword::Result<bool> {
        holds::may_serve(self, leadership)
    }

    pub fn start(replicas: &Arc<Replicas>, barriers: &Arc<ReadBarriers>) -> Arc<Self> {
        let (replicas, barriers) = (Arc::clone(replicas), Arc::clone(barriers));
        let (synced_at, watcher, term, consumers) = Default::default();
        let groups = Arc::new(Self { replicas, barriers, synced_at, watcher, term, consumers });
        let holds: Arc<dyn TombstoneHolds> = groups.clone();
        groups.replicas.store.set_tombstone_holds(Arc::downgrade(&holds));
        queues::serve(&groups);
        let this = Arc::clone(&groups);
        groups.replicas.host.spawn(async move {
            tokio::join!(
                this.stay_current(),
                holds::watch_queues(&this),
                term::coordinate(&this),
                consumer::remove_ended_consumers(&this),
                expiry::advance_clock(&this),
                transfer::forget_adopted(&this.replicas),
            );
        });
        groups
    }

    async fn stay_current(&self) {
        loop {
            let began = Instant::now();
            if self.replicas.consensus.sync().await.is_ok() {
                *self.synced_at.lock() = Some(began);
            }
            sleep(SYNC_INTERVAL).await;
        }
    }

    fn check_current(&self) -> Result {
        self.replicas.check_quorum()?;
        match self.synced_at.lock().is_some_and(|at| at.elapsed() < MAX_STALENESS) {
            true => Ok(()),
            false => Err(Error::unavailable(format_args!("{} is catching up", self.replicas.me))),
        }
    }

    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        self.replicas.consensus.read(read)
    }

    /// Reads a state that has all that was acknowledged before the call.
    async fn read_latest<T>(&self, read: impl FnOnce(&State) -> Result<T>) -> Result<T> {
        self.replicas.consensus.sync().await?;
        self.read(read)
    }

    async fn propose(&self, change: GroupChange) -> Result<Applied> {
        let time = self.replicas.store.now();
        self.replicas.consensus.propose(GroupCommand { time, change }).await
    }

    /// The node that Kafka's clients must send their groups' requests to.
    pub fn coordinator(&self) -> Result<MemberId> {
        self.replicas.check_quorum().and_then(|()| self.last_coordinator())
    }

    /// The same without a majority too, when it may be out of date.
    pub fn last_coordinator(&self) -> Result<MemberId> {
        let member = self.read(|state| state.groups.coordinator.member);
        member.ok_or_else(|| Error::unavailable("no node is ready to coordinate groups"))
    }

    /// `None` while this node is not the coordinator.
    pub fn term(&self) -> Option<Arc<Term>> {
        self.term.lock().clone()
    }

    /// The epoch in which this node is the coordinator, as far as it can know.
    fn own_epoch(&self) -> Option<u64> {
        self.check_current().ok()?;
        self.read(|State { groups, .. }| {
            (groups.coordinator.member == Some(self.replicas.me))
                .then_some(groups.coordinator.epoch)
        })
    }

    /// Refuses a name that `group.names` does not allow for a new group.
    fn check_name(&self, name: &str) -> lastword::Result<()> {
        self.replicas.store.config().group_names.check(name)
    }

    fn creation(&self, name: &str, refusal: Creation) -> Creation {
        let config = self.replicas.store.config();
        let is_on = match refusal {
            Creation::OffForJoins => config.group_auto_create,
            _ => config.group_auto_create_on_commit,
        };
        match self.check_name(name) {
            Err(error) => Creation::InvalidName(error.to_string()),
            Ok(()) if is_on => Creation::Allowed { limit: config.group_auto_create_max },
            Ok(()) => refusal,
        }
    }

    pub async fn create(&self, name: &str) -> Result {
        self.check_name(name)?;
        self.propose(GroupChange::Create(name.into())).await.map(drop)
    }

    pub async fn delete(&self, name: &str) -> Result {
        self.propose(GroupChange::Delete(name.into())).await.map(drop)
    }

    /// Creates the group if `group.auto.create` allows that.
    pub async fn join(self: &Arc<Self>, group: &str, topic: &Topic) -> Result<Consumer> {
        Consumer::join(self, group, topic).await
    }

    /// Checks offsets, and names their queues as the metadata does.
    pub fn prepare(&self, name: &str, offsets: &[EpochOffset]) -> Result<Commit> {
        let topology = self.replicas.topology();
        let resolve = |EpochOffset { offset, leader_epoch }: &EpochOffset| {
            offset.validate(name)?;
            let queue = topology.topic(&offset.topic)?.queue(offset.queue)?.id;
            let (leader_epoch, metadata) = (*leader_epoch, offset.metadata.clone());
            Ok((queue, Committed { offset: offset.to_signed(), leader_epoch, metadata }))
        };
        Ok(Commit {
            group: name.into(),
            creation: self.creation(name, Creation::OffForCommits),
            time: self.replicas.store.now(),
            offsets: offsets.iter().map(resolve).collect::<Result<_>>()?,
        })
    }
}
