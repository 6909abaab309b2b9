//! Administration of a group: create, delete, evict, reset, export, import and restore.
//!
//! Each method that consumes the [`LockedGroup`] unlocks it, and then waits for its own sync.

use std::sync::Arc;

use super::name::check_name;
use super::offset_store::{delete_group, put};
use super::{GroupKind, GroupOrigin, GroupRecord, LockedGroup};
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{CommittedOffset, GroupEdit, OffsetInfo, OffsetKind, StoredGroup};
use crate::format::retime::SenderClock;
use crate::log::{Checkpoint, Position};
use crate::topic::TopicInner;

impl LockedGroup<'_> {
    pub(crate) fn create(mut self) -> Result<()> {
        if self.kind().is_some() {
            let text = format!("there already is a group {:?}", self.name);
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        check_name(self.name, self.state.config().group_names)?;
        self.write(vec![GroupEdit::Meta(Some(self.meta_after_use(false)))])?;
        self.unlock().wait()
    }

    pub(crate) fn delete(mut self) -> Result<()> {
        self.kind().ok_or_else(|| self.not_found())?;
        self.check_unused()?;
        self.state.active.remove(self.name);
        self.write(self.stored().map(delete_group).unwrap_or_default())?;
        self.unlock().wait()
    }

    fn check_unused(&self) -> Result<()> {
        self.check_not_hosted()?;
        let (members, holds) =
            (self.state.member_count(self.name), self.state.hold_count(self.name));
        if members + holds == 0 {
            return self.check_decided();
        }
        let users = format_args!("{members} members and {holds} other consumers");
        let text = format_args!("it is in use, by {users}; close or evict them first");
        Err(self.error(ErrorKind::InUse, text))
    }

    fn check_decided(&self) -> Result<()> {
        let text = "a transaction is committing offsets for it; try again once that has ended";
        self.undecided_queues().next().map_or(Ok(()), |_| Err(self.error(ErrorKind::InUse, text)))
    }

    /// Removes the member of this name from every topic's assignment.
    pub(crate) fn evict(&mut self, member: &str) -> Result<()> {
        self.kind().ok_or_else(|| self.not_found())?;
        if self.state.host(self.name).is_some_and(|host| host.members.contains(member)) {
            let text = format_args!("only its host's protocol can remove member {member:?}");
            return Err(self.error(ErrorKind::InvalidInput, text));
        }
        let active = self.state.active.get_mut(self.name);
        let assignments = active.into_iter().flat_map(|active| active.assignments.values_mut());
        if !assignments.fold(false, |found, assignment| assignment.remove(member) | found) {
            let text = format_args!("it has no member {member:?}");
            return Err(self.error(ErrorKind::NotFound, text));
        }
        self.refresh()
    }

    /// Overwrites the group's offsets in a topic, which also clears the marks of missed deletes.
    pub(crate) fn reset(mut self, topic: &TopicInner, positions: &Checkpoint) -> Result<()> {
        let records = self.require_stored()?.offsets.get(&topic.name);
        self.check_unused()?;
        // The next reader is unknown. It is assumed to use bare offsets, so that tombstones wait
        // for it, unless only the library's consumers have committed in this topic.
        let has_positions =
            records.is_some_and(|all| all.values().all(|it| it.info.kind == OffsetKind::Position));
        let kind = if has_positions { OffsetKind::Position } else { OffsetKind::Bare };
        let info = OffsetInfo { kind, ..OffsetInfo::default() };
        let record = |place| self.offsets_in(topic).new_record(place, info);
        let edit = |it: Position| put(&topic.name, it.queue(), record(it.place));
        self.write_commit(positions.positions().map(edit).collect())?;
        self.unlock().wait()
    }

    /// Deletes the group's records for some queues of a topic that nobody in it reads.
    pub(crate) fn delete_offsets(mut self, topic: &TopicInner, queues: &[u32]) -> Result<()> {
        self.require_stored()?;
        let (state, name) = (&self.state, self.name);
        // Whoever holds the group may be reading any topic.
        let is_read = state.hold_count(name) != 0
            || state.assignments(name).any(|it| it.topic == topic.name)
            || state.hosted_members(name).iter().any(|it| it.topics.contains_key(&topic.name));
        let offsets = self.offsets_in(topic);
        if is_read || queues.iter().any(|queue| offsets.is_undecided(*queue)) {
            let text = format_args!("it is reading topic {:?}; stop its readers first", topic.name);
            return Err(self.error(ErrorKind::InUse, text));
        }
        let stored = queues.iter().filter(|queue| offsets.get(**queue).is_some());
        let edits = stored.map(|queue| put(&topic.name, *queue, None)).collect();
        self.write(edits)?;
        self.refresh()?;
        self.unlock().wait()
    }

    pub(crate) fn export(self) -> Result<Vec<u8>> {
        let now = self.state.env.now();
        let group = self.require_stored()?.clone().retimed(|time| now.export(time));
        let bytes = group.export(self.name, Some(now.sender_clock()));
        self.unlock().wait().map(|()| bytes)
    }

    /// Replaces the group's records with those that another store has exported.
    pub(crate) fn import(self, sent: StoredGroup, sender: Option<SenderClock>) -> Result<()> {
        let now = self.state.env.now();
        self.replace(&sent.retimed(|time| now.import(time, sender, 0)))
    }

    pub(crate) fn records(&self) -> Result<Vec<GroupRecord>> {
        let mut records = Vec::new();
        for name in self.require_stored()?.offsets.keys().filter(|it| !self.state.is_missing(it)) {
            let topic = self.state.catalog.find(name)?;
            let logs = topic.logs()?;
            records
                .extend(logs.iter().filter_map(|it| GroupRecord::of(self.offsets_in(&topic), it)));
        }
        Ok(records)
    }

    /// Each record comes with its topic.
    pub(crate) fn restore(
        self,
        origin: GroupOrigin,
        records: &[(&GroupRecord, Arc<TopicInner>)],
    ) -> Result<()> {
        let mut group = StoredGroup {
            meta: self.meta_after_use(origin == GroupOrigin::Automatic),
            ..Default::default()
        };
        for (record, topic) in records {
            let stored =
                record.to_stored(self.offsets_in(topic), &topic.queue(record.queue)?.log)?;
            group.offsets.entry(record.topic.clone()).or_default().insert(record.queue, stored);
        }
        self.replace(&group)
    }

    fn replace(mut self, new: &StoredGroup) -> Result<()> {
        self.check_kind(GroupKind::Stored)?;
        if self.state.member_count(self.name) != 0 {
            return Err(self.error(ErrorKind::InUse, "it has members; close or evict them first"));
        }
        self.check_decided()?;
        self.write(diff(self.stored(), new))?;
        self.refresh()?;
        self.unlock().wait()
    }
}

/// The edits that turn one state of a group into another.
fn diff(old: Option<&StoredGroup>, new: &StoredGroup) -> Vec<GroupEdit> {
    fn find<'a>(group: &'a StoredGroup, topic: &str, queue: u32) -> Option<&'a CommittedOffset> {
        group.offsets.get(topic)?.get(&queue)
    }
    let entries = old.into_iter().flat_map(StoredGroup::entries);
    let removed = entries.filter(|(topic, queue, _)| find(new, topic, *queue).is_none());
    let changed = new.entries().filter(|(topic, queue, record)| {
        old.and_then(|old| find(old, topic, *queue)) != Some(record)
    });
    let edit = |(topic, queue, _)| put(topic, queue, find(new, topic, queue).cloned());
    removed.chain(changed).map(edit).chain([GroupEdit::Meta(Some(new.meta))]).collect()
}
