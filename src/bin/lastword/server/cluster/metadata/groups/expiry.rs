//! The clock by which offsets age.
//!
//! It counts the time that controllers have measured on their monotonic clocks. So no wall clock
//! moves it, and a restart loses only the time since the last tick.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{GroupId, GroupTable, Record, Usage};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    pub now: Duration,
    /// `group.offsets.retention.ms` as of the last tick.
    retention: Option<Duration>,
    /// That of the last command's proposer.
    pub(super) wall_time: i64,
}

/// The clock's reading at the first tick after an event, so that nothing ages early.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp(Option<Duration>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tick {
    /// It is ignored unless the clock still reads this, so that no time counts twice.
    pub from: Duration,
    pub elapsed: Duration,
    pub retention: Duration,
}

impl Clock {
    pub fn age(&self, stamp: Stamp) -> Duration {
        stamp.0.map_or(Duration::ZERO, |then| self.now.saturating_sub(then))
    }

    pub(super) fn is_past_retention(&self, stamp: Stamp) -> bool {
        stamp.0.is_some() && self.retention.is_some_and(|it| self.age(stamp) >= it)
    }

    pub(super) fn idle(&self) -> Usage {
        Usage::Idle { since: Stamp::default(), time: self.wall_time }
    }
}

pub(super) fn tick(table: &mut GroupTable, Tick { from, elapsed, retention }: Tick) {
    if from != table.clock.now {
        return;
    }
    let (now, mut expired) = (from.saturating_add(elapsed), Vec::new());
    (table.clock.now, table.clock.retention) = (now, Some(retention));
    for group in table.groups.values_mut() {
        group.records.values_mut().for_each(|it| _ = it.written.0.get_or_insert(now));
        if let Usage::Idle { since, .. } = &mut group.usage {
            since.0.get_or_insert(now);
            expired.extend(table.clock.is_past_retention(*since).then_some(group.id));
        }
    }
    expired.into_iter().for_each(|id| expire(table, id));
}

/// Deletes an automatic group, and any other's offsets but for its lost marks.
fn expire(table: &mut GroupTable, id: GroupId) {
    let Some(group) = table.groups.get_mut(&id) else { return };
    let mut gone = Vec::new();
    for (queue, record) in &mut group.records {
        record.committed = None;
        gone.extend((!Record::has_missed_delete(record)).then_some(*queue));
    }
    gone.into_iter().for_each(|queue| table.remove_record(id, queue));
    table.remove_if_empty(id);
}
