//! A replicated queue's role, its leader epochs, and the bounds that its host sets.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use crate::error::{ErrorKind, Result};
use crate::format::manifest::{DeletesApplied, ReplicaMeta};
use crate::log::{AppendGuard, FencingToken, Goal, Log, ManifestGuard, Role, Waiting};
use crate::sync::{Mutex, MutexGuard, rank};

/// Where a leader epoch ends in one replica's log. It is ordered as an election compares logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct EpochEnd {
    /// The epoch. What was written before the queue was replicated is in epoch 0.
    pub epoch: u32,
    /// The first offset of the next epoch, or the end of all that is written.
    pub end: u64,
}

impl EpochEnd {
    /// That of the last of the first `count` epochs, which come with their first offsets.
    pub(crate) fn among(epochs: &[(u32, u64)], count: usize, written: u64) -> Self {
        let (until, later) = epochs.split_at(count);
        Self {
            epoch: until.last().map_or(0, |(epoch, _)| *epoch),
            end: later.first().map_or(written, |(_, start)| *start),
        }
    }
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

/// The role itself is kept under the log's append lock, where it fences appends.
pub(crate) struct ReplicaState {
    pub(super) log: Arc<Log>,
    lock: Mutex<(), rank::Replication>,
    /// The offsets above the high watermark that a failed condition has named in this role.
    uncommitted_conflicts: Mutex<BTreeSet<u64>>,
}

/// Checks that the log has not failed, and has one of `roles` in `epoch`. Returns its token.
pub(super) fn require_role(
    appender: &AppendGuard<'_>,
    roles: &[Role],
    epoch: u32,
) -> Result<FencingToken> {
    // A reopen changes both the health and the role, so they are read under one hold of the lock.
    let (log, token) = (appender.log, appender.fencing_token());
    log.health.check()?;
    let current = token.leader_epoch;
    if roles.contains(&token.role) && current == epoch {
        return Ok(token);
    }
    let needed = match roles {
        [Role::Leader] => "leader",
        [Role::Follower] => "follower",
        _ => "leader or follower",
    };
    let state = match token.role {
        Role::Alone => "is not replicated".into(),
        Role::Passive => format!("has had no role since epoch {current}"),
        Role::Leader => format!("leads in epoch {current}"),
        Role::Follower => format!("follows in epoch {current}"),
    };
    let text = format_args!("that needs a {needed} in epoch {epoch}, but it {state}");
    Err(log.dir.error(ErrorKind::Fenced, text))
}

/// A follower whose role, high watermark and end nobody else changes while this lives.
pub(super) struct FollowerGuard<'a> {
    pub token: FencingToken,
    _lock: MutexGuard<'a, ()>,
}

impl ReplicaState {
    pub(crate) fn new(log: Arc<Log>) -> Self {
        Self { log, lock: Mutex::default(), uncommitted_conflicts: Mutex::default() }
    }

    pub(super) fn lock_as_follower(&self, epoch: u32) -> Result<FollowerGuard<'_>> {
        let _lock = self.lock.lock();
        let token = require_role(&self.log.lock_appender(), &[Role::Follower], epoch)?;
        Ok(FollowerGuard { token, _lock })
    }

    /// Ends the old role at once, and leads or follows once the new epoch is durable.
    pub(crate) fn set_role(&self, role: Role, epoch: u32) -> Result<()> {
        let log = &*self.log;
        log.env().check_writable()?;
        let _lock = self.lock.lock();
        if require_role(&log.lock_appender(), &[role], epoch).is_ok() {
            return Ok(());
        }
        let mut manifest = log.lock_recovered()?;
        self.check_epoch(manifest.state().replica, role, epoch)?;
        if role == Role::Leader && log.ends.is_vacant() {
            let text = "it is vacant, so it cannot lead; follow, and install an export";
            return Err(log.dir.error(ErrorKind::InvalidInput, text));
        }
        let before = self.stop_appends();
        // Once it is replicated it skips no offsets, so those that it handed out are synced first.
        let synced = if before.role == Role::Alone { log.sync() } else { Ok(()) };
        let committed = synced.and_then(|()| self.commit_role(&mut manifest, role, epoch));
        let mut appender = log.lock_appender();
        if committed.is_ok() {
            appender.set_role(role, epoch);
        } else if before.role == Role::Alone {
            appender.set_role(Role::Alone, before.leader_epoch);
            log.ends.set_high_watermark(u64::MAX);
        }
        drop(appender);
        log.ends.notify();
        if log.ends.has_transactions() {
            log.env().decisions.request_search();
        }
        committed.inspect(|()| tracing::info!(queue = log.dir.owner, ?role, epoch, "took a role"))
    }

    /// A leader that stopped may have lost messages which its followers hold. Were it to go on in
    /// the same epoch, one offset of that epoch could name two messages.
    fn check_epoch(&self, stored: Option<ReplicaMeta>, role: Role, epoch: u32) -> Result<()> {
        let last_written = self.log.lock_appender().history().epochs.last().map(|last| last.0);
        // A standalone copy of a replica has messages of earlier epochs, and none of its own.
        let ReplicaMeta { leader_epoch, was_leader, .. } = stored.unwrap_or_default();
        let known = leader_epoch.max(last_written.unwrap_or(0));
        let has_had_leader = was_leader || last_written == Some(epoch);
        let text = if epoch < known {
            format!("epoch {epoch} is refused, because it has reached epoch {known}")
        } else if epoch == known && role == Role::Leader && has_had_leader {
            format!("epoch {epoch} has had a leader already, so leading needs a later epoch")
        } else {
            return Ok(());
        };
        Err(self.log.dir.error(ErrorKind::Fenced, text))
    }

    /// Makes the queue passive, with a high watermark. Returns its token from before.
    fn stop_appends(&self) -> FencingToken {
        let (ends, mut appender) = (&self.log.ends, self.log.lock_appender());
        let before = appender.fencing_token();
        appender.set_role(Role::Passive, before.leader_epoch);
        if before.role == Role::Alone {
            ends.set_high_watermark(ends.written());
        }
        self.uncommitted_conflicts.lock().clear();
        drop(appender);
        ends.notify();
        before
    }

    fn commit_role(&self, manifest: &mut ManifestGuard<'_>, role: Role, epoch: u32) -> Result<()> {
        self.log.sync_hint.begin(&self.log)?;
        manifest.commit(|edit| {
            let replica = edit.state.replica.get_or_insert_default();
            replica.was_leader =
                role == Role::Leader || (replica.was_leader && replica.leader_epoch == epoch);
            (replica.leader_epoch, replica.high_watermark) = (epoch, self.log.ends.committed());
            if role == Role::Leader {
                // What it knew of its old leader's later offsets is untrue of its own.
                edit.state.watermarks.truncate(self.log.ends.written());
                edit.state.leader_deletes_applied = DeletesApplied::default();
            }
            Ok(())
        })
    }

    /// What a child that begins at `first_offset` takes over from this queue.
    pub(crate) fn state_for_child(&self, first_offset: u64) -> Option<ReplicaMeta> {
        self.log.lock_manifest().state().replica.map(|replica| replica.starting_at(first_offset))
    }

    /// Has `empty` leave the log empty and passive at `first`, unless it only needs to be passive.
    pub(crate) fn discard(&self, first: u64, empty: impl FnOnce() -> Result<()>) -> Result<()> {
        let (log, _lock) = (&*self.log, self.lock.lock());
        let is_marked = |it: ReplicaMeta| it.vacant || !log.ends.has_children();
        if log.is_blank(first) && log.current().manifest.replica.is_some_and(is_marked) {
            self.stop_appends();
            return Ok(());
        }
        self.uncommitted_conflicts.lock().clear();
        empty()
    }

    /// Moves the high watermark up to `offset`, or as far as is written, and returns it.
    pub(crate) fn set_high_watermark(&self, epoch: u32, offset: u64) -> Result<u64> {
        let _lock = self.lock.lock();
        require_role(&self.log.lock_appender(), &[Role::Leader, Role::Follower], epoch)?;
        Ok(self.raise_high_watermark(offset))
    }

    /// The caller holds the lock. Nothing is synced: a power cut may set the high watermark back,
    /// but never below what a commit has relied on.
    pub(super) fn raise_high_watermark(&self, offset: u64) -> u64 {
        let ends = &self.log.ends;
        let (before, offset) = (ends.high_watermark(), offset.min(ends.written()));
        if offset > before {
            ends.set_high_watermark(offset);
            self.log.sync_hint.update(|hint| hint.high_watermark = offset);
            ends.notify();
            if self.log.transactions().has_undecided() {
                self.log.env().decisions.advance_commits_soon();
            }
        }
        offset.max(before)
    }

    /// Commits a change to one of the bounds on what compaction may drop.
    pub(crate) fn set_bound(&self, set: impl Fn(&mut ReplicaMeta)) -> Result<()> {
        let mut manifest = self.log.lock_recovered()?;
        let Some(before) = manifest.state().replica else {
            let text = "only a replicated queue has a bound for tombstones or markers; give it a role first";
            return Err(self.log.dir.error(ErrorKind::InvalidInput, text));
        };
        let mut after = before;
        set(&mut after);
        if after == before {
            return Ok(());
        }
        manifest.commit(|edit| {
            edit.state.replica.iter_mut().for_each(set);
            Ok(())
        })
    }

    pub(crate) fn end_of_epoch(&self, epoch: u32) -> Result<EpochEnd> {
        let _lock = self.lock.lock();
        self.log.view()?;
        let appender = self.log.lock_appender();
        let epochs = &appender.history().epochs;
        let until = epochs.partition_point(|(one, _)| *one <= epoch);
        Ok(EpochEnd::among(epochs, until, self.log.ends.written()))
    }

    pub(crate) fn host_value(&self) -> Result<Option<HostValue>> {
        self.log.view()?;
        let latest = self.log.lock_appender().history().host_value.clone();
        Ok(latest.map(|(end, value)| HostValue { value, end }))
    }

    /// Blocks appends if the queue has one of `roles`, and ends in one of the ways that are `wanted`.
    /// Says whether it does.
    pub(crate) fn block_if_ending(
        &self,
        roles: &[Role],
        wanted: impl FnOnce(EpochEnd) -> bool,
    ) -> Result<bool> {
        let (log, _lock) = (&*self.log, self.lock.lock());
        let mut appender = log.lock_appender();
        let token = appender.fencing_token();
        let allowed = if roles.contains(&token.role) { token.role } else { Role::Follower };
        require_role(&appender, &[allowed], token.leader_epoch)?;
        let end = log.ends.written();
        let is_wanted = wanted(EpochEnd { epoch: appender.history().epoch_before(end), end });
        if is_wanted {
            appender.block();
        }
        Ok(is_wanted)
    }

    /// For a writer whose condition has failed on the message at `offset`. While that is above the
    /// high watermark the writer is told only its offset. One who meets it again needs the message
    /// and would spin, so this waits for its commit. The wait is bounded, because the writer's own
    /// thread may be the one that moves the high watermark.
    pub(crate) fn wait_for_conflict_commit(&self, offset: u64) {
        let (token, mut uncommitted_conflicts, committed) = (
            self.log.fencing_token(),
            self.uncommitted_conflicts.lock(),
            self.log.ends.committed(),
        );
        *uncommitted_conflicts = uncommitted_conflicts.split_off(&committed);
        let is_repeat = offset >= committed && !uncommitted_conflicts.insert(offset);
        drop(uncommitted_conflicts);
        if is_repeat {
            // Whatever ends the wait early also fails the writer's next attempt.
            let timeout = self.log.env().tuning.conflict_commit_wait;
            _ = Waiting::new(&self.log, Goal::Committed(offset + 1, token)).wait_timeout(timeout);
        }
    }
}
