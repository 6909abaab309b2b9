//! One queue that this node holds.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lastword::{ErrorKind, Install, Queue};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::super::{Error, QueueEpoch, QueueId, Result};
use super::Leadership;

pub struct LocalReplica {
    pub id: QueueId,
    pub queue: Queue,
    /// It is held while the role or a follower's log changes, which may sync.
    log: Mutex<Following>,
    status: Mutex<Status>,
    health: Arc<Health>,
    is_dropped: AtomicBool,
    is_table_whole: AtomicBool,
}

/// What a follower keeps from one step of its leader to the next.
#[derive(Default)]
pub(super) struct Following {
    /// The epoch and the number of the last step. One that a network has delayed must not undo it.
    pub last_step: (u32, u64),
    pub install: Option<Install>,
}

struct Status {
    /// It takes nothing from earlier ones.
    epoch: u32,
    role: Role,
}

enum Role {
    None,
    /// It is current if the last shipment reached the leader's end. Until then its table may have
    /// holes, where the leader has compacted.
    Following {
        is_current: bool,
    },
    Leading(Arc<Leadership>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    /// A sync or its recovery has failed, and a reopen mends that.
    Failed,
    /// It must be copied afresh.
    Damaged,
}

/// Tells the reconciler of a replica's faults.
pub(super) struct Health {
    fault: Mutex<Option<Fault>>,
    reconciler: Arc<Notify>,
}

impl Health {
    pub(super) fn report(&self, error: &lastword::Error) {
        match error.kind() {
            ErrorKind::Damaged => self.set(Fault::Damaged, error),
            ErrorKind::QueueFailed => self.set(Fault::Failed, error),
            _ => {}
        }
    }

    pub(super) fn set(&self, fault: Fault, cause: &dyn Display) {
        let mut known = self.fault.lock();
        if *known < Some(fault) {
            tracing::error!(%cause, ?fault, "a replica is out of service until it is mended");
            *known = Some(fault);
            self.reconciler.notify_one();
        }
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        *self.fault.lock()
    }
}

impl LocalReplica {
    pub(super) fn new(at: QueueEpoch, queue: Queue, reconciler: &Arc<Notify>) -> Arc<Self> {
        let health = Arc::new(Health { fault: Mutex::default(), reconciler: reconciler.clone() });
        let status = Mutex::new(Status { epoch: at.epoch, role: Role::None });
        let (log, is_dropped, is_table_whole) = Default::default();
        Arc::new(Self { id: at.queue, queue, log, status, health, is_dropped, is_table_whole })
    }

    pub(super) fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// Takes note of an error that a call to its queue gave. Damage has it copied afresh.
    pub fn report(&self, error: &lastword::Error) {
        self.health.report(error);
    }

    pub fn leadership(&self) -> Option<Arc<Leadership>> {
        match &self.status.lock().role {
            Role::Leading(leadership) => Some(Arc::clone(leadership)),
            _ => None,
        }
    }

    pub fn at(&self) -> QueueEpoch {
        QueueEpoch { queue: self.id, epoch: self.status.lock().epoch }
    }

    /// Whether it has all but the latest appends, so that a read barrier will pass soon.
    pub fn is_current(&self) -> bool {
        let is_current = matches!(
            self.status.lock().role,
            Role::Leading(_) | Role::Following { is_current: true }
        );
        is_current && self.health.fault().is_none()
    }

    /// Whether its table is one that the queue has had, however long ago. Unlike being current, that
    /// outlasts its leader.
    pub fn is_table_whole(&self) -> bool {
        self.is_table_whole.load(Ordering::Acquire) && self.health.fault().is_none()
    }

    /// Whether the node has given it up. It is set before the messages go, so what was read is
    /// valid if this is still false afterwards.
    pub fn is_dropped(&self) -> bool {
        self.is_dropped.load(Ordering::SeqCst)
    }

    /// Takes note of whether what it is taking from its leader reaches the leader's end.
    pub(super) fn set_caught_up(&self, value: bool) {
        self.is_table_whole.store(value, Ordering::Release);
        self.set_current(value);
    }

    pub(super) fn set_current(&self, value: bool) {
        if let Role::Following { is_current } = &mut self.status.lock().role {
            *is_current = value;
        }
    }

    pub(super) fn follows(&self, epoch: u32) -> bool {
        let status = self.status.lock();
        status.epoch == epoch && matches!(status.role, Role::Following { .. })
    }

    /// Keeps it following in this epoch.
    pub(super) fn lock_as_follower(&self, epoch: u32) -> Result<MutexGuard<'_, Following>> {
        let log = self.log.lock();
        let is_usable = self.follows(epoch) && self.health.fault().is_none();
        is_usable.then_some(log).ok_or(Error::Moved)
    }

    /// Ends its role, and takes nothing from before `epoch` any more.
    fn stop(&self, epoch: u32) -> MutexGuard<'_, Following> {
        let mut log = self.log.lock();
        let old = std::mem::replace(&mut *self.status.lock(), Status { epoch, role: Role::None });
        if let Role::Leading(leadership) = old.role {
            leadership.end();
        }
        log.install = None;
        log
    }

    pub(super) fn follow(&self, epoch: u32) -> Result {
        if !self.follows(epoch) {
            let (_log, replica) = (self.stop(epoch), self.queue.replica());
            replica.follow(epoch)?;
            super::leadership::hold_deletes(&replica, false)?;
            self.status.lock().role = Role::Following { is_current: false };
        }
        Ok(())
    }

    pub(super) fn lead(
        &self,
        epoch: u32,
        begin: impl FnOnce() -> Result<Arc<Leadership>>,
    ) -> Result {
        let _log = self.stop(epoch);
        self.queue.replica().lead(epoch)?;
        let leadership = begin()?;
        self.status.lock().role = Role::Leading(leadership);
        self.set_caught_up(true);
        Ok(())
    }

    /// Ends its role, and stays in its epoch.
    pub(super) fn suspend(&self) {
        drop(self.stop(self.at().epoch));
    }

    /// Recovers from a failed sync. It then has no role.
    pub(super) fn reopen(&self) -> Result {
        let _log = self.stop(self.at().epoch);
        self.queue.reopen()?;
        self.health.fault.lock().take_if(|fault| *fault == Fault::Failed);
        Ok(())
    }

    /// Takes it out of service for good.
    pub(super) fn close(&self) {
        drop(self.stop(u32::MAX));
        self.is_dropped.store(true, Ordering::SeqCst);
    }
}
