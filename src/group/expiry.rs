//! Timeouts of members, and expiry of offsets and of groups.
//!
//! Whatever is due for a group is applied both by its background job and whenever the group is
//! used, so no answer depends on when the job last ran.

use std::time::Duration;

use super::Assignment;
use super::offset_store::{delete_group, delete_offsets, put};
use super::registry::RegistryState;
use super::registry::schedule_soon;
use super::topic_offsets::start_info;
use crate::error::{ErrorKind, Result};
use crate::format::group::{CommittedOffset, GroupEdit, GroupMeta, OffsetInfo, StoredGroup};
use crate::runtime::{JobKind, NEVER, Subject};

impl RegistryState {
    /// Whether `group.offsets.retention.ms` has passed since a record's time.
    pub(super) fn is_past_retention(&self, time: u64) -> bool {
        self.env.now().has_aged(time, self.config().group_offsets_retention)
    }

    /// Whether `group.grace.ms` has passed since a record's time.
    pub(super) fn is_past_grace(&self, time: u64) -> bool {
        self.env.now().has_aged(time, self.config().group_grace)
    }

    /// Times out a group's members, records whether it is in use, and expires its offsets. It
    /// also schedules the group's job for its next deadline.
    pub(super) fn expire(&mut self, name: &str) -> Result<()> {
        let just_emptied = self.expire_members(name);
        // This comes before the checks, so that a deadline that passes in between is not missed.
        if let Some(delay) = self.time_until_due(name) {
            self.env.scheduler.schedule(JobKind::Maintain, &Subject::Group(name.into()), delay);
        }
        if self.offsets.undecided.of_group(name).next().is_some() {
            schedule_soon(&self.env, &Subject::Group(name.into()));
            return Ok(());
        }
        let Some(group) = self.stored(name) else { return Ok(()) };
        let meta = GroupMeta { idle_since: self.idle_since(name, group.meta), ..group.meta };
        // Members that were reading when the store last stopped never left. They get the grace
        // period to come back to their start positions.
        let may_return =
            |since| !just_emptied && !group.offsets.is_empty() && !self.is_past_grace(since);
        let edits = match meta.idle_since {
            Some(since) if meta.auto_created && !group.has_offsets() && !may_return(since) => {
                self.expiry_edits(group)
            }
            _ if meta != group.meta => vec![GroupEdit::Meta(Some(meta))],
            Some(since) if self.is_past_retention(since) => self.expiry_edits(group),
            // A replica may import a topic's offsets before it has the topic, so they stay a while.
            _ => delete_offsets(group, |topic| {
                self.is_missing(topic)
                    && group.offsets[topic].values().all(|it| self.is_past_retention(it.time))
            }),
        };
        if self.env.read_only {
            edits.into_iter().for_each(|edit| self.offsets.apply(name, edit));
            return Ok(());
        }
        self.offsets.write(name, edits)
    }

    pub(super) fn is_missing(&self, topic: &str) -> bool {
        self.catalog.find(topic).is_err_and(|it| it.kind() == ErrorKind::NotFound)
    }

    /// How long until time alone may make something due for a group.
    fn time_until_due(&self, name: &str) -> Option<Duration> {
        let (now, config) = (self.env.now(), self.config());
        let timeouts =
            self.assignments(name).map(Assignment::next_timeout).filter(|it| *it != NEVER);
        let timeout = timeouts.min().map(|it| it.saturating_sub(self.env.clock.elapsed()));
        let Some(group) = self.stored(name) else { return timeout };
        let missing = group.offsets.iter().filter(|(topic, _)| self.is_missing(topic));
        let last_commits = missing.filter_map(|(_, all)| all.values().map(|it| it.time).max());
        let retained = last_commits.chain(group.meta.idle_since);
        let retention =
            retained.map(|time| now.time_until_aged(time, config.group_offsets_retention));
        let grace = group.meta.idle_since.filter(|_| !group.has_offsets());
        let grace = grace.map(|since| now.time_until_aged(since, config.group_grace));
        retention.chain(grace).filter(|delay| !delay.is_zero()).chain(timeout).min()
    }

    /// Applies the assignments' timeouts. True if that has removed the group's in-memory half.
    fn expire_members(&mut self, name: &str) -> bool {
        let (now, grace) = (self.env.clock.elapsed(), self.config().group_grace);
        let Some(active) = self.active.get_mut(name) else { return false };
        active.assignments.retain(|_, assignment| {
            assignment.advance(now, grace);
            !assignment.is_expired()
        });
        let is_empty =
            active.hold_count == 0 && active.host.is_none() && active.assignments.is_empty();
        is_empty && self.active.remove(name).is_some()
    }

    fn idle_since(&self, name: &str, meta: GroupMeta) -> Option<u64> {
        // A read-only store cannot see who uses the group in the writing process.
        match (self.env.read_only, self.is_in_use(name)) {
            (true, _) => meta.idle_since,
            (false, true) => None,
            (false, false) => meta.idle_since.or(Some(self.env.time.current())),
        }
    }

    /// The edits that delete an auto-created group, or any other's offsets but for lost marks.
    fn expiry_edits(&self, group: &StoredGroup) -> Vec<GroupEdit> {
        if group.meta.auto_created {
            return delete_group(group);
        }
        let edit = |(topic, queue, old): (&str, u32, &CommittedOffset)| {
            let mark = old.info.missed_delete.filter(|_| self.is_for_current_topic(topic, old));
            let Some(place) = mark else { return Some(put(topic, queue, None)) };
            let info = OffsetInfo { missed_delete: mark, ..start_info(old.info.kind) };
            let new = CommittedOffset::new(old.topic, old.time, place, info);
            (new != *old).then(|| put(topic, queue, new))
        };
        group.entries().filter_map(edit).collect()
    }
}
