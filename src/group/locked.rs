//! One group under the registry's lock: joining it, holding it, and committing positions to it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use super::name::{check_name, shell_word};
use super::offset_store::{PendingSync, put};
use super::registry::{ActiveGroup, RegistryState, schedule_soon};
use super::topic_offsets::start_info;
use super::{Assignment, GroupKind, HostedMembers, MemberSession, QueueShare, TopicOffsets};
use crate::config::TopicId;
use crate::error::{Error, ErrorKind, Result, check_limit};
use crate::format::group::{GroupEdit, GroupMeta, OffsetInfo, OffsetKind, StoredGroup};
use crate::format::transaction::TransactionTag;
use crate::log::{Pending, Position};
use crate::runtime::Subject;
use crate::sync::MutexGuard;
use crate::topic::TopicInner;

const MAX_METADATA_BYTES: u64 = 4096;

pub(crate) struct LockedGroup<'a> {
    pub(super) state: MutexGuard<'a, RegistryState>,
    pub(super) name: &'a str,
    /// The transaction that its commit belongs to, and what it has written for that.
    pub(super) part: Option<(TransactionTag, Option<Pending>)>,
}

/// A consumer's position in one queue, to be committed.
pub(crate) struct PositionCommit<'a> {
    pub position: Position,
    pub share: &'a QueueShare,
    pub metadata: &'a str,
}

pub(crate) fn group_error(kind: ErrorKind, group: &str, text: impl Display) -> Error {
    Error::new(kind, format!("group {group:?}: {text}"))
}

pub(super) fn check_metadata(metadata: &str) -> Result<()> {
    check_limit("the length of a commit's metadata", metadata.len() as u64, MAX_METADATA_BYTES)
}

impl LockedGroup<'_> {
    /// Loads the offsets if necessary, and applies the timeouts and expiries that are due.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        self.state.refresh(self.name)
    }

    /// Unlocks the registry. What was written so far is durable once the result was waited for.
    pub(crate) fn unlock(self) -> PendingSync {
        self.state.offsets.pending_sync()
    }

    /// Has the offsets of its next commit count only with a transaction.
    pub(crate) fn join_transaction(&mut self, tag: TransactionTag) {
        self.part = Some((tag, None));
    }

    /// Unlocks the registry, and returns what was written for the transaction.
    pub(crate) fn into_part(self) -> Option<Pending> {
        self.part?.1
    }

    /// The topics and queues for which undecided transactions have written offsets.
    pub(crate) fn undecided_queues(&self) -> impl Iterator<Item = &(String, u32)> {
        self.state.offsets.undecided.of_group(self.name)
    }

    /// `None` if there is no such group.
    pub(crate) fn kind(&self) -> Option<GroupKind> {
        self.state.kind(self.name)
    }

    pub(crate) fn member_count(&self) -> Result<usize> {
        self.kind().map(|_| self.state.member_count(self.name)).ok_or_else(|| self.not_found())
    }

    pub(crate) fn offsets_in<'a>(&'a self, topic: &'a TopicInner) -> TopicOffsets<'a> {
        TopicOffsets { state: &self.state, group: self.name, topic }
    }

    pub(super) fn stored(&self) -> Option<&StoredGroup> {
        self.state.stored(self.name)
    }

    pub(super) fn write(&mut self, edits: Vec<GroupEdit>) -> Result<()> {
        self.state.offsets.write(self.name, edits)
    }

    pub(super) fn error(&self, kind: ErrorKind, text: impl Display) -> Error {
        group_error(kind, self.name, text)
    }

    pub(super) fn not_found(&self) -> Error {
        Error::new(ErrorKind::NotFound, format!("there is no group {:?}", self.name))
    }

    /// Refuses a name that belongs to a group of the other kind.
    pub(super) fn check_kind(&self, wanted: GroupKind) -> Result<()> {
        let active = self.state.active.get(self.name).map(|active| active.kind);
        let text = match self.kind().or(active).filter(|kind| *kind != wanted) {
            Some(GroupKind::Stored) => {
                "it has stored offsets, so checkpoint consumers need another name"
            }
            Some(GroupKind::Checkpoint) => {
                "it is a group of checkpoint consumers, which stores nothing"
            }
            None => return Ok(()),
        };
        Err(self.error(ErrorKind::InvalidInput, text))
    }

    /// The group's records, or an error if it is not a stored group.
    pub(crate) fn require_stored(&self) -> Result<&StoredGroup> {
        self.check_kind(GroupKind::Stored)?;
        self.stored().ok_or_else(|| self.not_found())
    }

    /// Checks that the group exists or may be created automatically. `enabled` is the value of the
    /// setting named `setting`. Returns its metadata if it exists.
    fn check_auto_creation(&mut self, setting: &str, enabled: bool) -> Result<Option<GroupMeta>> {
        self.state.env.check_writable()?;
        self.check_kind(GroupKind::Stored)?;
        let config = self.state.config();
        let limit = config.group_auto_create_max as usize;
        if self.stored().is_none() && self.state.offsets.groups.len() >= limit {
            // Expired groups must not count toward the limit.
            self.state.refresh_all()?;
        }
        if let Some(group) = self.stored() {
            return Ok(Some(group.meta));
        }
        check_name(self.name, config.group_names)?;
        let counted = self.state.offsets.groups.iter().filter(|(name, group)| {
            group.meta.auto_created && (self.state.is_in_use(name) || group.has_offsets())
        });
        let why = if !enabled {
            format!("{setting} is off")
        } else if counted.count() >= limit {
            format!("the limit of {limit} automatic groups (group.auto.create.max) is reached")
        } else {
            return Ok(None);
        };
        let (unknown, name) = (self.not_found(), shell_word(self.name));
        let how = format!("create it first, as \"lastword group create {name}\" does");
        Err(Error::new(ErrorKind::NotFound, format!("{unknown}, and {why}; {how}")))
    }

    /// Creates the stored group if it does not exist and `group.auto.create` allows that.
    pub(crate) fn create_on_join(&mut self) -> Result<()> {
        let enabled = self.state.config().group_auto_create;
        let old = self.check_auto_creation("group.auto.create", enabled)?;
        if old.is_none() {
            let new = GroupMeta { auto_created: true, idle_since: None };
            self.write(vec![GroupEdit::Meta(Some(new))])?;
            self.log_auto_creation();
        }
        Ok(())
    }

    fn log_auto_creation(&self) {
        tracing::info!(group = self.name, "created a group on demand");
    }

    fn activate(&mut self, kind: GroupKind) -> &mut ActiveGroup {
        let new = ActiveGroup { kind, hold_count: 0, assignments: BTreeMap::new(), host: None };
        self.state.active.entry(self.name.into()).or_insert(new)
    }

    /// Keeps the group's offsets from expiring, whether or not it has any yet.
    pub(crate) fn hold(&mut self) -> Result<()> {
        self.check_kind(GroupKind::Stored)?;
        self.activate(GroupKind::Stored).hold_count += 1;
        _ = self.state.expire(self.name);
        Ok(())
    }

    pub(crate) fn release_hold(&mut self) {
        if let Some(active) = self.state.active.get_mut(self.name) {
            active.hold_count = active.hold_count.saturating_sub(1);
        }
        _ = self.refresh();
    }

    /// Adds a handle to the host's claim, and returns the members that all its handles share.
    pub(crate) fn claim_for_host(&mut self) -> Result<Arc<HostedMembers>> {
        self.create_on_join()?;
        if self.state.own_member_count(self.name) != 0 {
            let text = "it is in use by the store's own consumers; close or evict them first";
            return Err(self.error(ErrorKind::InUse, text));
        }
        let host = self.activate(GroupKind::Stored).host.get_or_insert_default();
        host.handle_count += 1;
        let members = host.members.clone();
        _ = self.state.expire(self.name);
        Ok(members)
    }

    pub(crate) fn release_host_claim(&mut self) {
        if let Some(active) = self.state.active.get_mut(self.name) {
            active.host.take_if(|host| {
                host.handle_count -= 1;
                host.handle_count == 0
            });
        }
        _ = self.refresh();
    }

    pub(super) fn check_not_hosted(&self) -> Result<()> {
        let text = "it is in use by clients of another protocol, such as Kafka's; stop them first";
        self.state.host(self.name).map_or(Ok(()), |_| Err(self.error(ErrorKind::InUse, text)))
    }

    /// The assignment that a new member of `topic` joins. It is created if there is none.
    pub(crate) fn assignment_to_join(
        &mut self,
        kind: GroupKind,
        topic: &TopicInner,
    ) -> Result<&mut Assignment> {
        self.check_kind(kind)?;
        self.check_not_hosted()?;
        if kind == GroupKind::Stored {
            self.create_on_join()?;
        } else if self.kind().is_none() {
            check_name(self.name, self.state.config().group_names)?;
        }
        let assignment = self.activate(kind).assignments.entry(topic.id());
        Ok(assignment.or_insert_with(|| Assignment::new(kind, &topic.name)))
    }

    /// A topic's assignment as it stands, with no timeout applied and no queue moved.
    pub(crate) fn assignment(&mut self, topic: TopicId) -> Option<&mut Assignment> {
        self.state.active.get_mut(self.name)?.assignments.get_mut(&topic)
    }

    /// A member's assignment, [advanced](Assignment::advance) to now. It fails for a fenced member.
    pub(crate) fn advance(&mut self, member: &Arc<MemberSession>) -> Result<&mut Assignment> {
        let (now, grace) = (self.state.env.clock.elapsed(), self.state.config().group_grace);
        let group = self.name;
        let fenced = || member.fenced(group, "was evicted, or replaced by a new one of its name");
        let assignment = self.assignment(member.topic).ok_or_else(fenced)?;
        if !assignment.members.get(&member.name).is_some_and(|it| Arc::ptr_eq(it, member)) {
            return Err(fenced());
        }
        assignment.advance(now, grace);
        Ok(assignment)
    }

    /// Starts the grace period of a member whose consumer was dropped, unless it has left.
    pub(crate) fn mark_vanished(&mut self, member: &Arc<MemberSession>) {
        if let Ok(assignment) = self.advance(member) {
            assignment.mark_vanished(member);
            schedule_soon(&self.state.env, &Subject::Group(self.name.into()));
        }
    }

    /// Refuses a commit by a non-member for a topic whose queues the group's members own.
    pub(crate) fn check_no_members(&self, topic: TopicId) -> Result<()> {
        let assignment = self.state.active.get(self.name).and_then(|it| it.assignments.get(&topic));
        assignment.filter(|it| it.kind == GroupKind::Stored).map_or(Ok(()), |assignment| {
            let text = format_args!("only its members can commit for topic {:?}", assignment.topic);
            Err(self.error(ErrorKind::InUse, text))
        })
    }

    /// Writes positions in one batch. Of two for one queue, the later counts.
    pub(crate) fn commit<'c>(
        &mut self,
        topic: &TopicInner,
        commits: impl Iterator<Item = PositionCommit<'c>>,
    ) -> Result<()> {
        let info = OffsetInfo { kind: OffsetKind::Position, ..OffsetInfo::default() };
        let latest: BTreeMap<_, _> = commits.map(|it| (it.position.queue(), it)).collect();
        let (offsets, mut edits) = (self.offsets_in(topic), Vec::new());
        for (queue, PositionCommit { position, share, metadata }) in latest {
            check_metadata(metadata)?;
            // Its record would replace the undecided one, and has the other tasks' old positions.
            if *share != QueueShare::Whole && offsets.is_undecided(queue) {
                let text = format_args!(
                    "another task is committing a transaction for queue {queue}; try again"
                );
                return Err(self.error(ErrorKind::InUse, text));
            }
            let (old, mut new) = (offsets.get(queue), offsets.new_record(position.place, info));
            new.key_ranges = share.commit(position.place, old);
            new.metadata = metadata.into();
            let old = old.map(|old| (&old.key_ranges, &old.metadata, old.info));
            if old != Some((&new.key_ranges, &new.metadata, info)) || offsets.is_undecided(queue) {
                edits.push(put(&topic.name, queue, new));
            }
        }
        self.write_commit(edits)
    }

    /// Records where consumers started reading, in queues where the group has no record, and
    /// unlocks the registry. They know values from then on, so after a restart the group must not
    /// be taken for a new reader.
    ///
    /// It waits for the sync, unless a commit is already waiting for one. A poll must not queue
    /// behind that, and the records are synced with the commit or right after it.
    pub(crate) fn record_starts<'s>(
        mut self,
        topic: &TopicInner,
        starts: impl Iterator<Item = (Position, &'s QueueShare)>,
    ) -> Result<()> {
        let (offsets, info) = (self.offsets_in(topic), start_info(OffsetKind::Position));
        let mut edits = Vec::new();
        for (Position { place, .. }, share) in starts {
            let old = offsets.get(place.queue);
            if old.is_none_or(|old| share.resume(old).is_none())
                && !offsets.is_undecided(place.queue)
            {
                let mut new = old.cloned().unwrap_or(offsets.new_record(place, info));
                new.key_ranges = share.commit(place, old);
                edits.push(put(&topic.name, place.queue, new));
            }
        }
        if edits.is_empty() {
            return Ok(());
        }
        self.write_commit(edits)?;
        if self.state.offsets.has_sync_waiters() { Ok(()) } else { self.unlock().wait() }
    }

    /// Checks that a commit would find the group, or could create it.
    pub(crate) fn check_commit(&mut self) -> Result<Option<GroupMeta>> {
        let enabled = self.state.config().group_auto_create_on_commit;
        self.check_auto_creation("group.auto.create.on.commit", enabled)
    }

    /// Writes edits as a use of the group, and creates it if `group.auto.create.on.commit` allows.
    pub(super) fn write_commit(&mut self, edits: Vec<GroupEdit>) -> Result<()> {
        let old = self.check_commit()?;
        let new = self.meta_after_use(old.is_none_or(|meta| meta.auto_created));
        let meta = (old != Some(new)).then_some(GroupEdit::Meta(Some(new)));
        if let Some((tag, part)) = self.part.as_mut().filter(|_| !edits.is_empty()) {
            self.state.offsets.write(self.name, Vec::from_iter(meta))?;
            *part = Some(self.state.offsets.write_part(self.name, &edits, *tag)?);
        } else {
            self.write(meta.into_iter().chain(edits).collect())?;
        }
        if old.is_none() {
            self.log_auto_creation();
        }
        Ok(())
    }

    pub(super) fn meta_after_use(&self, auto_created: bool) -> GroupMeta {
        let idle_since = (!self.state.is_in_use(self.name)).then(|| self.state.env.time.current());
        GroupMeta { auto_created, idle_since }
    }
}
