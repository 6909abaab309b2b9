//! When a group's members, its offsets and the group itself go.
//!
//! Whatever is due for a group is done whenever the group is looked at, and by upkeep. So nothing
//! depends on how often upkeep runs.

use std::time::Duration;

use super::journal::{removals, replacement};
use super::registry::Session;
use crate::error::{ErrorKind, Result};
use crate::format::group::{
    CommitState, CommittedOffset, GroupEdit, GroupMeta, OffsetInfo, StoredGroup,
};

impl Session<'_> {
    /// Whether `period` has passed since a stored time. Every expiry of a group's is decided here.
    pub(super) fn has_passed(&self, period: Duration, since: u64) -> bool {
        self.store.dir.env.now().has_aged(since, period)
    }

    /// Lets time pass for a group's members, records whether it is in use, and expires its offsets.
    pub(super) fn tidy(&mut self, name: &str) -> Result<()> {
        let (elapsed, grace) = (self.store.dir.env.clock.elapsed(), self.config().group_grace);
        let mut left = false;
        if let Some(live) = self.state.live.get_mut(name) {
            live.teams.retain(|_, team| {
                team.advance(elapsed, grace);
                !team.is_over(elapsed, grace)
            });
            left = live.holds == 0 && live.teams.is_empty();
        }
        if left {
            self.state.live.remove(name);
        }
        let Some(group) = self.stored(name) else { return Ok(()) };
        let head = GroupMeta { idle_since: self.idle_since(name, group.meta), ..group.meta };
        // Members that the store's last run ended under have not left. They get their grace period
        // to come back to where they began.
        let awaited = |since| !left && !group.offsets.is_empty() && !self.has_passed(grace, since);
        let retention = self.config().group_offsets_retention;
        let edits = match head.idle_since {
            Some(since) if head.auto_created && !group.has_offsets() && !awaited(since) => {
                self.expiry(group)
            }
            _ if head != group.meta => vec![GroupEdit::Meta(Some(head))],
            Some(since) if self.has_passed(retention, since) => self.expiry(group),
            _ => self.removals_for_unknown_topics(group),
        };
        if self.store.dir.env.read_only {
            edits.into_iter().for_each(|edit| self.state.journal.apply(name, edit));
            return Ok(());
        }
        self.write(name, edits)
    }

    fn idle_since(&self, name: &str, head: GroupMeta) -> Option<u64> {
        // A store that only reads cannot see who uses the group in the process that writes.
        match (self.store.dir.env.read_only, self.is_in_use(name)) {
            (true, _) => head.idle_since,
            (false, true) => None,
            (false, false) => head.idle_since.or(Some(self.now())),
        }
    }

    /// The edits that remove an automatic group, or the offsets of another. That one still has
    /// missed what it has missed.
    fn expiry(&self, group: &StoredGroup) -> Vec<GroupEdit> {
        if group.meta.auto_created {
            return [removals(group, |_| true), vec![GroupEdit::Meta(None)]].concat();
        }
        let edit = |(topic, queue, old): (&str, u32, &CommittedOffset)| {
            let Some(place) = old.info.missed_delete.filter(|_| self.is_current(topic, old)) else {
                return Some(GroupEdit::Offset { topic: topic.into(), queue, committed: None });
            };
            let notes = OffsetInfo { state: CommitState::Begun, ..old.info };
            let mark = CommittedOffset::new(old.topic, old.time, place, notes);
            (mark != *old).then(|| replacement(topic, queue, mark))
        };
        group.entries().filter_map(edit).collect()
    }

    /// A replica may be given a topic's offsets before the topic, so they are not removed at once.
    fn removals_for_unknown_topics(&self, group: &StoredGroup) -> Vec<GroupEdit> {
        let retention = self.config().group_offsets_retention;
        removals(group, |topic| {
            self.store.catalog.find(topic).is_err_and(|error| error.kind() == ErrorKind::NotFound)
                && group.offsets[topic].values().all(|it| self.has_passed(retention, it.time))
        })
    }
}
