//! A replicated queue's role, its leader epochs, and the two bounds that its host sets.

use bytes::Bytes;

use super::Log;
use super::append::Writer;
use crate::error::{ErrorKind, Result};
use crate::format::manifest::{DeletesApplied, ManifestState, ReplicaMeta};
use crate::sync::Ordering;

/// What a queue is to its replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It is not replicated. A message is committed once it is acknowledged.
    #[default]
    Alone,
    /// It is replicated, and was given no role since it was opened or made. It takes no messages.
    Passive,
    /// It takes appends, and gives shipments.
    Leader,
    /// It takes shipments, and writes nothing of its own.
    Follower,
}

/// Where a leader epoch ends in one replica's log. It is ordered as an election compares logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EpochEnd {
    /// The epoch. What was written before the queue was replicated is in epoch 0.
    pub epoch: u32,
    /// The first offset of the next epoch, or the end of all that is written.
    pub end: u64,
}

/// The value that a host stored with an append.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostValue {
    /// The bytes.
    pub value: Bytes,
    /// The end of that append, which tells whether the value is yet synced or committed.
    pub end: u64,
}

impl Log {
    /// Its role, and the greatest epoch that it was given.
    pub(crate) fn role(&self) -> (Role, u32) {
        let writer = self.writer.lock();
        (writer.role, writer.epoch)
    }

    /// Checks that the queue is sound, and has one of `roles` in `epoch`.
    pub(super) fn expect(&self, writer: &Writer, roles: &[Role], epoch: u32) -> Result<()> {
        writer.failure.clone().map_or(Ok(()), Err)?;
        if roles.contains(&writer.role) && writer.epoch == epoch {
            return Ok(());
        }
        let needed = match roles {
            [Role::Leader] => "leader",
            [Role::Follower] => "follower",
            _ => "leader or follower",
        };
        let state = match writer.role {
            Role::Alone => "is not replicated".into(),
            Role::Passive => format!("has had no role since epoch {}", writer.epoch),
            Role::Leader => format!("leads in epoch {}", writer.epoch),
            Role::Follower => format!("follows in epoch {}", writer.epoch),
        };
        let text = format_args!("that needs a {needed} in epoch {epoch}, but it {state}");
        Err(self.dir.error(ErrorKind::Fenced, text))
    }

    /// Becomes the leader or a follower. The old role ends at once, and the new one begins when
    /// its epoch is durable.
    pub(crate) fn assume(&self, role: Role, epoch: u32) -> Result<()> {
        self.env().check_writable()?;
        let _replicating = self.replicating.lock();
        if self.expect(&self.writer.lock(), &[role], epoch).is_ok() {
            return Ok(());
        }
        let mut facts = self.lock_settled()?;
        self.check_epoch(&facts, role, epoch)?;
        let was_alone = self.stand_down();
        // Once it is replicated it skips no offsets, so those that it handed out must be safe.
        let safe = if was_alone { self.sync() } else { Ok(()) };
        let committed = safe.and_then(|()| self.commit_role(&mut facts, role, epoch));
        let mut writer = self.writer.lock();
        if committed.is_ok() {
            (writer.role, writer.epoch) = (role, epoch);
        } else if was_alone {
            writer.role = Role::Alone;
            self.high_watermark.store(u64::MAX, Ordering::Release);
        }
        drop(writer);
        self.notify();
        committed.inspect(|()| tracing::info!(queue = self.dir.owner, ?role, epoch, "took a role"))
    }

    /// A leader that stopped may have lost messages which its followers hold. Were it to go on
    /// in the same epoch, one offset of that epoch could name two messages.
    fn check_epoch(&self, facts: &ManifestState, role: Role, epoch: u32) -> Result<()> {
        let Some(ReplicaMeta { leader_epoch: known, was_leader: led, .. }) = facts.replica else {
            return Ok(());
        };
        let copied = self.writer.lock().ledger.epochs.last().is_some_and(|last| last.0 == epoch);
        let text = if epoch < known {
            format!("epoch {epoch} is refused, because it has reached epoch {known}")
        } else if epoch == known && (led || copied) && role == Role::Leader {
            format!("epoch {epoch} has had a leader already, so leading needs a later epoch")
        } else {
            return Ok(());
        };
        Err(self.dir.error(ErrorKind::Fenced, text))
    }

    /// Stops appends, and takes the high watermark over. Says whether the queue was alone.
    fn stand_down(&self) -> bool {
        let mut writer = self.writer.lock();
        let was_alone = std::mem::replace(&mut writer.role, Role::Passive) == Role::Alone;
        if was_alone {
            self.high_watermark.store(self.written(), Ordering::Release);
        }
        writer.withheld.clear();
        drop(writer);
        self.notify();
        was_alone
    }

    fn commit_role(&self, facts: &mut ManifestState, role: Role, epoch: u32) -> Result<()> {
        self.begin_marks()?;
        self.commit_holding(facts, |edit| {
            let facts = &mut edit.facts;
            let replica = facts.replica.get_or_insert_default();
            replica.was_leader =
                role == Role::Leader || (replica.was_leader && replica.leader_epoch == epoch);
            replica.leader_epoch = epoch;
            replica.high_watermark = self.committed();
            if role == Role::Leader {
                // What it knew of its old leader's later offsets is untrue of its own.
                facts.watermarks.truncate(self.written());
                facts.leader_deletes_applied = DeletesApplied::default();
            }
            Ok(())
        })
    }

    /// What a child that begins at `first_offset` takes over from it.
    pub(crate) fn bequest(&self, first_offset: u64) -> Option<ReplicaMeta> {
        self.facts.lock().replica.map(|replica| ReplicaMeta {
            leader_epoch: replica.leader_epoch,
            was_leader: false,
            high_watermark: first_offset,
            tombstone_bound: replica.tombstone_bound.map(|_| first_offset),
            min_run_rewrites: 0,
        })
    }

    /// Moves the high watermark up to `offset`, or as far as is written, and returns it.
    pub(crate) fn set_high_watermark(&self, epoch: u32, offset: u64) -> Result<u64> {
        let _replicating = self.replicating.lock();
        self.expect(&self.writer.lock(), &[Role::Leader, Role::Follower], epoch)?;
        Ok(self.raise_high_watermark(offset))
    }

    /// The same for one who holds `replicating`. It syncs nothing: a power cut may set it back, but
    /// never below what a commit has relied on.
    pub(super) fn raise_high_watermark(&self, offset: u64) -> u64 {
        let offset = offset.min(self.written());
        let before = self.high_watermark.fetch_max(offset, Ordering::AcqRel);
        if offset > before {
            self.marks.update(|marks| marks.high_watermark = offset);
            self.notify();
        }
        offset.max(before)
    }

    pub(crate) fn set_tombstone_bound(&self, bound: Option<u64>) -> Result<()> {
        let mut facts = self.lock_settled()?;
        let Some(replica) = facts.replica else {
            let text = "only a replicated queue has a tombstone bound; give it a role first";
            return Err(self.dir.error(ErrorKind::InvalidInput, text));
        };
        if replica.tombstone_bound == bound {
            return Ok(());
        }
        self.commit_holding(&mut facts, |edit| {
            edit.facts.replica.iter_mut().for_each(|replica| replica.tombstone_bound = bound);
            Ok(())
        })
    }

    pub(crate) fn end_of_epoch(&self, epoch: u32) -> Result<EpochEnd> {
        let _replicating = self.replicating.lock();
        self.view()?;
        let writer = self.writer.lock();
        let epochs = &writer.ledger.epochs;
        let (until, later) = epochs.split_at(epochs.partition_point(|(one, _)| *one <= epoch));
        Ok(EpochEnd {
            epoch: until.last().map_or(0, |(epoch, _)| *epoch),
            end: later.first().map_or(self.written(), |(_, start)| *start),
        })
    }

    pub(crate) fn host_value(&self) -> Result<Option<HostValue>> {
        self.view()?;
        let latest = self.writer.lock().ledger.host_value.clone();
        Ok(latest.map(|(end, value)| HostValue { value, end }))
    }

    /// Turns shipments away if the queue ends exactly as its leader's did. Says whether it does.
    pub(crate) fn seal_if_whole(&self, (end, epoch): (u64, u32)) -> Result<bool> {
        let _replicating = self.replicating.lock();
        let writer = self.writer.lock();
        let allowed = if writer.role == Role::Passive { Role::Passive } else { Role::Follower };
        self.expect(&writer, &[allowed], writer.epoch)?;
        let whole = self.written() == end && writer.ledger.epoch_before(end) == epoch;
        drop(writer);
        if whole {
            self.set_sealed(true);
        }
        Ok(whole)
    }
}
