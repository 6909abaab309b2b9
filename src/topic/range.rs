//! A snapshot's latest values in the order of their keys.

use std::sync::Arc;

use super::SnapshotInner;
use crate::error::Result;
use crate::index::{Direction, KeyRange, RangeRows, Tables};
use crate::message::Message;

/// Which rows to give, and in which order.
#[derive(Clone, Default)]
pub(crate) struct RangeOptions {
    pub keys: KeyRange,
    pub direction: Direction,
    /// The rows up to this key, in the order of the scan, were given before.
    pub resume_after: Option<Vec<u8>>,
    pub limit: Option<usize>,
}

pub(crate) struct RangeScanner {
    snapshot: Arc<SnapshotInner>,
    /// `None` after the last row, or an error.
    rows: Option<RangeRows>,
    left: usize,
    /// Under manual routing, the last row within the limit, whose key other queues may have too.
    last: Option<Message>,
}

impl RangeScanner {
    pub(crate) fn new(snapshot: Arc<SnapshotInner>, options: RangeOptions) -> Self {
        let RangeOptions { mut keys, direction, resume_after, limit } = options;
        match (resume_after, direction) {
            (Some(key), Direction::Forward) => keys.start_after(&key),
            (Some(key), Direction::Reverse) => keys.end_before(&key),
            (None, _) => {}
        }
        let tables = if snapshot.layout.is_keyed() { Tables::One } else { Tables::OneForEachLog };
        let (views, left) =
            (snapshot.pins.iter().map(|pin| &pin.view), limit.unwrap_or(usize::MAX));
        let rows =
            RangeRows::new(views, tables, (keys, direction), left, &snapshot.topic.dir.env.tuning);
        Self { snapshot, rows: Some(rows), left, last: None }
    }

    /// Whether it would give more than about this many rows.
    pub(super) fn has_more_than(self, rows: u64) -> Result<bool> {
        self.rows.map_or(Ok(false), |all| all.has_more_than(rows))
    }

    #[inline]
    fn next_row(&mut self) -> Result<Option<Message>> {
        let SnapshotInner { pins, now, layout, .. } = &*self.snapshot;
        let Some(rows) = self.rows.as_mut().filter(|_| self.left != 0 || self.last.is_some())
        else {
            return Ok(None);
        };
        while let Some((index, found)) = rows.next(|index| &pins[index].view)? {
            let message = found.into_message(pins[index].pin.log.number);
            if self.last.as_ref().is_some_and(|last| last.key() != message.key()) {
                break;
            }
            if pins[index].view.version.log.is_live(&message, now)? {
                // The next page resumes after the key, so this one must have all of its rows.
                self.left = self.left.saturating_sub(1);
                self.last = (self.left == 0 && !layout.is_keyed()).then(|| message.clone());
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}

impl Iterator for RangeScanner {
    type Item = Result<Message>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_row().map_err(|error| self.snapshot.root_cause(error)).transpose();
        if !matches!(next, Some(Ok(_))) {
            self.rows = None;
        }
        next
    }
}
