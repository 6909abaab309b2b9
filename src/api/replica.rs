//! The handles through which a host replicates a queue.

use std::sync::Arc;

use super::Queue;
use crate::config::Durability;
use crate::debug::impl_debug;
use crate::error::{ErrorKind, Result};
use crate::format::manifest::DeletesApplied;
use crate::format::shipment::Shipment;
use crate::format::transaction::{TransactionId, TransactionOutcome};
use crate::log::{Goal, Log, NewMarker, Pending, Role, Waiting};
use crate::queue::QueueInner;
use crate::replication::{self, EpochEnd, HostValue, SnapshotInstall};
use crate::store::erase_after;
use crate::topic::{Layout, TopicEdit};

/// A queue as one replica among several. The host elects leaders, moves the bytes and says what is
/// committed; the engine keeps the replicas' logs and tables the same.
///
/// Calls that take an epoch fail with [`ErrorKind::Fenced`] unless it is the current one, so a
/// thread that has missed a change of leader can do no harm.
///
/// ```
/// use lastword::{Shipment, Store, TopicConfig, TopicId};
///
/// # let (one, two) = (tempfile::tempdir()?, tempfile::tempdir()?);
/// let config = TopicConfig::default().id(Some(TopicId(7)));
/// let here = Store::open(one.path())?.create_topic("prices", config)?;
/// let there = Store::open(two.path())?.create_topic("prices", config)?;
/// let (leader, follower) = (here.queue(0)?.replica(), there.queue(0)?.replica());
/// leader.lead(1)?;
/// follower.follow(1)?;
///
/// here.put("AAPL", "190.1")?;
/// let bytes = leader.fetch(0, 1 << 20)?.to_bytes();
/// let shipment = Shipment::from_bytes(&bytes)?;
/// assert_eq!((shipment.offsets(), shipment.leader_end()), (0..1, 1));
/// let copied = follower.append(shipment)?;
/// copied.wait()?;
/// assert!(here.get("AAPL")?.is_none());
/// leader.set_high_watermark(1, copied.offsets().end)?;
/// assert!(here.get("AAPL")?.is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Replica(Queue);

impl Queue {
    /// The handle for a host that replicates the queue, or stores a value of its own in it. Taking
    /// the handle changes nothing.
    pub fn replica(&self) -> Replica {
        Replica(self.clone())
    }
}

impl Replica {
    fn log(&self) -> &Arc<Log> {
        self.0.log()
    }

    /// Its role now.
    pub fn role(&self) -> Role {
        self.log().fencing_token().role
    }

    /// The greatest leader epoch that it was given, which survives a restart.
    pub fn epoch(&self) -> u32 {
        self.log().fencing_token().leader_epoch
    }

    /// Makes it the leader, once the epoch is on disk. An epoch has one leader, once: after a
    /// restart it needs a later one. Repeating the call while it leads does nothing.
    ///
    /// A queue's first role makes it replicated permanently. All that it holds by then is
    /// committed, and from then on only what is below the [high
    /// watermark](Self::set_high_watermark).
    pub fn lead(&self, epoch: u32) -> Result<()> {
        if let Ok((layout, index)) = self.locate() {
            layout.check_ancestors_present(index)?;
        }
        self.0.inner.replica.set_role(Role::Leader, epoch)
    }

    /// Makes it a follower of this epoch's leader, once the epoch is on disk. An earlier epoch than
    /// its own is refused. Appends are refused from the moment of the call.
    pub fn follow(&self, epoch: u32) -> Result<()> {
        self.0.inner.replica.set_role(Role::Follower, epoch)
    }

    /// Commits all below `offset`, and returns the high watermark, which never falls and never
    /// passes what is written. Give it the end of an append, so that readers see batches whole.
    ///
    /// It does not wait for the disk. A power cut may set it back, but never below what compaction,
    /// retention or a trim has relied on.
    pub fn set_high_watermark(&self, epoch: u32, offset: u64) -> Result<u64> {
        self.0.inner.replica.set_high_watermark(epoch, offset)
    }

    /// Lets only tombstones below `bound` be dropped, or all if it is `None`, durably. A follower
    /// that has reached the bound needs no install, however long it is away.
    pub fn set_tombstone_bound(&self, bound: Option<u64>) -> Result<()> {
        self.0.inner.replica.set_bound(|replica| replica.tombstone_bound = bound)
    }

    /// Lets only the markers of transactions below `bound` be dropped, durably. With `None` each
    /// stays for `delete.retention.ms`. A follower that has reached the bound needs no install.
    pub fn set_marker_bound(&self, bound: Option<u64>) -> Result<()> {
        self.0.inner.replica.set_bound(|replica| replica.marker_bound = bound)
    }

    /// On the leader, writes the marker of a transaction that is coordinated elsewhere, and shows its
    /// outcome in this queue at once. A queue that is not replicated is in epoch 0.
    ///
    /// The decision must be one that no crash can take back. So a commit is refused while any of its
    /// messages here is not synced and committed. If the marker is lost, write it again.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// let (id, first) = (TransactionId { source: 7, number: 1 }, ProducerSequence { id: 7, epoch: 0, sequence: 0 });
    /// let options = AppendOptions::default().producer(first).transaction(id);
    /// queue.submit(&[NewMessage::new("AAPL", "190.1")], options)?.wait()?;
    /// queue.replica().end_transaction(0, id, TransactionOutcome::Committed)?.wait()?;
    /// assert!(topic.get("AAPL")?.is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "WriteTxnMarkers")]
    pub fn end_transaction(
        &self,
        epoch: u32,
        id: TransactionId,
        outcome: TransactionOutcome,
    ) -> Result<Pending> {
        let (log, transactions) = (self.log(), &self.0.topic.guard.0.transactions);
        log.env().check_writable()?;
        if transactions.owns(id) {
            let text = format_args!("transaction {id} is the store's own, which ends it itself");
            return Err(log.dir.error(ErrorKind::InvalidInput, text));
        }
        let marker = NewMarker { id, outcome, commit_number: 0, epoch: Some(epoch) };
        loop {
            if let Some(written) = marker.write(log)? {
                return Ok(written.begin_sync());
            }
            // No transaction is open in a queue that was split or merged.
            if self.0.is_sealed() {
                let end = log.ends.written();
                return Ok(Pending::new(
                    log.clone(),
                    end..end,
                    log.fencing_token(),
                    Durability::Sync,
                ));
            }
            self.0.topic.inner.wait_for_reshape()?;
        }
    }

    /// The latest epoch up to `epoch` in which anything here was written, and where that ends.
    /// With `u32::MAX` it tells how the log ends, which is what an election compares.
    #[doc(alias = "offset_for_leader_epoch")]
    pub fn end_of_epoch(&self, epoch: u32) -> Result<EpochEnd> {
        self.0.inner.replica.end_of_epoch(epoch)
    }

    /// The epoch in which an offset was written, and where that ends. Beyond the end it is the last.
    pub fn epoch_at(&self, offset: u64) -> EpochEnd {
        let (log, appender) = (self.log(), self.log().lock_appender());
        let epochs = &appender.history().epochs;
        let begun = epochs.partition_point(|(_, start)| *start <= offset);
        EpochEnd::among(epochs, begun, log.ends.written())
    }

    /// The latest [value](crate::AppendOptions::host_value) that was written, replicated or not.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// let options = AppendOptions::default().host_value(b"applied 41");
    /// queue.submit(&[NewMessage::new("AAPL", "190.1")], options)?.wait()?;
    /// assert!(queue.replica().host_value()?.is_some_and(|it| it.value == "applied 41"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn host_value(&self) -> Result<Option<HostValue>> {
        self.0.inner.replica.host_value()
    }

    /// On the leader, what is written from `offset` on, committed or not: at least one append if
    /// there is one, and no further one once `max_bytes` would be passed.
    ///
    /// An offset below the start fails with [`ErrorKind::PositionLost`].
    pub fn fetch(&self, offset: u64, max_bytes: usize) -> Result<Shipment> {
        replication::fetch(self.log(), Some(offset), max_bytes, &self.descendants_watermarks()?)
    }

    /// Waits until there is something to [`fetch`](Self::fetch) at `offset`, or never will be
    /// because the queue is sealed or does not lead. It resolves to the written end.
    pub fn arrival(&self, offset: u64) -> Waiting {
        Waiting::new(self.log(), Goal::Written(offset))
    }

    /// On a follower, appends a shipment from its own end, and adopts the leader's high watermark
    /// up to the shipment's end. [Wait](Pending::wait) before telling the leader.
    ///
    /// [`ErrorKind::Diverged`] calls for a [truncation](Self::truncate), and
    /// [`ErrorKind::PositionLost`] for an [install](Self::install).
    pub fn append(&self, shipment: Shipment) -> Result<Pending> {
        let pending = self.append_deferred(shipment)?;
        Ok(if pending.offsets().is_empty() { pending } else { pending.begin_sync() })
    }

    /// [Appends](Self::append) a shipment and starts no sync, so that one call of
    /// [`Store::flush_queues`](crate::Store::flush_queues) can sync the shipments of many queues.
    pub fn append_deferred(&self, shipment: Shipment) -> Result<Pending> {
        let watermark = self.ancestors_watermark()?;
        let pending = replication::append(&self.0.inner.replica, shipment, watermark)?;
        self.0.inner.index.load_newest();
        Ok(pending)
    }

    /// On a follower, drops all from `offset` on, durably. Below the high watermark it is refused.
    /// Appends that still wait for those offsets fail.
    pub fn truncate(&self, epoch: u32, offset: u64) -> Result<()> {
        let QueueInner { log, replica, index, .. } = &*self.0.inner;
        let is_cut = offset < log.ends.written();
        let truncate = || replication::truncate(replica, index, epoch, offset);
        erase_after(&self.0.topic.guard.0, is_cut.then(|| log.clone()).as_slice(), truncate)
    }

    /// On the leader, the first shipment of a whole copy, for [`install`](Self::install).
    pub fn export(&self, max_bytes: usize) -> Result<Shipment> {
        replication::fetch(self.log(), None, max_bytes, &self.descendants_watermarks()?)
    }

    /// On a follower that is too far behind, damaged or vacant, begins to replace all that it holds.
    pub fn install(&self, export: Shipment) -> Result<Install> {
        let (layout, index) = self.locate()?;
        if let Some(end) = layout.sealed_at(index).filter(|end| export.leader_end() > *end) {
            let text = format_args!(
                "its leader has gone past offset {end}, where its children begin here; delete the \
                 topic here and copy it afresh"
            );
            return Err(self.log().dir.error(ErrorKind::Diverged, text));
        }
        let trimmed = export.leader_start() > layout.file.nodes[index].first_offset;
        if trimmed && layout.ancestors_hold_messages(index) {
            let text = "the copy is trimmed, and would uncover values that its ancestors hold \
                        here; trim them first";
            return Err(self.log().dir.error(ErrorKind::InvalidInput, text));
        }
        let inner = SnapshotInstall::begin(self.log(), export, self.ancestors_watermark()?)?;
        Ok(Install { replica: self.clone(), inner })
    }

    /// Drops all that the queue holds, durably, even what is committed. It is then empty and passive
    /// at its first offset, and keeps its leader epoch unless that was lost with its manifest. This
    /// works in any role, and on a queue that is damaged or would not open.
    ///
    /// A queue's descendants must be discarded before it. Reads and waits that are under way fail
    /// with [`ErrorKind::Interrupted`], and a snapshot keeps what it has. Later reads find the queue
    /// empty, so the host must keep them away until it is copied again.
    ///
    /// ```
    #[doc = example_setup!(queue)]
    /// topic.put("AAPL", "190.1")?;
    /// queue.replica().discard()?;
    /// assert_eq!((queue.offsets()?.written, queue.replica().role()), (0, Role::Passive));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn discard(&self) -> Result<()> {
        erase_after(&self.0.topic.guard.0, std::slice::from_ref(self.log()), || {
            TopicEdit::begin(&self.0.topic.inner)?.discard(self.log())
        })
    }

    /// Whether it is sealed and lacks its messages, because it was [discarded](Self::discard), or
    /// was empty when it was [sealed](crate::Topic::apply_reshape). Only an
    /// [install](Self::install) fills it. Until then it cannot lead, and its descendants neither
    /// lead nor take shipments: they fail with [`ErrorKind::InUse`].
    pub fn is_vacant(&self) -> bool {
        self.log().ends.is_vacant()
    }

    fn locate(&self) -> Result<(Arc<Layout>, usize)> {
        let layout = self.0.topic.inner.layout()?;
        layout.index_of_log(self.log()).map(|index| (layout, index))
    }

    /// The `deletes_applied_to` watermark of each of the queue's descendants.
    fn descendants_watermarks(&self) -> Result<DeletesApplied> {
        let (layout, index) = self.locate()?;
        let logs = layout.descendants(index).into_iter().map(|index| &layout.queues[index].log);
        Ok(logs.map(|log| (log.number, log.current().watermarks.deletes_applied_to)).collect())
    }

    /// The offset below which none of its tombstones deletes a value that an ancestor holds here.
    fn ancestors_watermark(&self) -> Result<u64> {
        let (layout, index) = self.locate()?;
        layout.check_ancestors_present(index)?;
        let logs = layout.ancestors(index).into_iter().map(|index| &layout.queues[index].log);
        let applied = logs.map(|log| replication::deletes_applied_for(log, self.0.number()));
        Ok(applied.fold(u64::MAX, u64::min))
    }
}

/// A fresh copy of a leader's queue, growing beside what the follower holds. Readers see the old
/// content until it is finished. Dropping it, an error or a crash discards it and changes nothing.
///
/// ```
/// use lastword::{Replica, Result};
///
/// fn replace(follower: &Replica, leader: &Replica) -> Result<()> {
///     let mut install = follower.install(leader.export(1 << 20)?)?;
///     while !install.is_complete() {
///         let shipment = leader.fetch(install.end(), 1 << 20)?;
///         install = install.append(shipment)?;
///     }
///     install.finish()
/// }
/// ```
#[must_use = "an install changes nothing until it is finished"]
pub struct Install {
    replica: Replica,
    inner: SnapshotInstall,
}

impl Install {
    /// The offset to [fetch](Replica::fetch) next.
    pub fn end(&self) -> u64 {
        self.inner.end()
    }

    /// Whether it has enough to replace the old content. A vacant queue needs all of its leader's.
    pub fn is_complete(&self) -> bool {
        self.inner.is_complete()
    }

    /// Adds a shipment from its end.
    pub fn append(self, shipment: Shipment) -> Result<Self> {
        let inner = self.inner.append(shipment, self.replica.ancestors_watermark()?)?;
        Ok(Self { inner, ..self })
    }

    /// Puts a complete copy in place of the old content, in one commit. It waits for any compaction
    /// of the queue that is under way.
    pub fn finish(self) -> Result<()> {
        let queue = &self.replica.0.inner;
        erase_after(&self.replica.0.topic.guard.0, std::slice::from_ref(&queue.log), || {
            let _compaction = queue.compactor.lock();
            self.inner.finish(&queue.replica, &queue.index).inspect(|()| queue.reset_jobs())
        })
    }
}

impl_debug!(Install, |it| { queue: it.replica.0, end: it.end() });
