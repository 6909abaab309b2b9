//! A range of keys, and the order in which it is read.

use std::cmp::Ordering;

use crate::format::key_tree::Revisions;

/// The keys from `from` up to, but not including, `to`. Each change only narrows it.
#[derive(Clone, Debug, Default)]
pub(crate) struct KeyRange {
    pub(super) from: Vec<u8>,
    pub(super) to: Option<Vec<u8>>,
}

/// The least key above `key`.
fn successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

impl KeyRange {
    pub(crate) fn of_prefix(prefix: &[u8]) -> Self {
        let mut range = Self::default();
        range.keep_prefix(prefix);
        range
    }

    pub(super) fn of_key(key: &[u8]) -> Self {
        Self { from: key.to_vec(), to: Some(successor(key)) }
    }

    pub(crate) fn start_at(&mut self, key: &[u8]) {
        if *key > *self.from {
            self.from = key.to_vec();
        }
    }

    pub(crate) fn start_after(&mut self, key: &[u8]) {
        self.start_at(&successor(key));
    }

    pub(crate) fn end_before(&mut self, key: &[u8]) {
        if self.to.as_deref().is_none_or(|to| key < to) {
            self.to = Some(key.to_vec());
        }
    }

    pub(crate) fn end_at(&mut self, key: &[u8]) {
        self.end_before(&successor(key));
    }

    pub(crate) fn keep_prefix(&mut self, prefix: &[u8]) {
        self.start_at(prefix);
        if let Some(last) = prefix.iter().rposition(|byte| *byte != u8::MAX) {
            self.end_before(&[&prefix[..last], &[prefix[last] + 1]].concat());
        }
    }

    #[inline]
    pub(super) fn contains(&self, key: &[u8]) -> bool {
        *key >= *self.from && self.to.as_deref().is_none_or(|to| key < to)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Direction {
    #[default]
    Forward,
    Reverse,
}

impl Direction {
    /// Turns the order of two keys' bytes into the order in which they are read.
    #[inline(always)]
    pub(super) fn order(self, of_bytes: Ordering) -> Ordering {
        if self == Self::Forward { of_bytes } else { of_bytes.reverse() }
    }
}

/// What the cursors of one merge read. Within a key they always go from its newest message.
pub(super) struct Query {
    pub keys: KeyRange,
    /// Only the latest messages can be read in reverse.
    pub direction: Direction,
    pub revisions: Revisions,
}

impl Query {
    pub(super) fn forward(keys: KeyRange, revisions: Revisions) -> Self {
        Self { keys, direction: Direction::Forward, revisions }
    }

    /// Whether a key, which is not before the range, lies beyond it.
    #[inline]
    pub(super) fn is_past(&self, key: &[u8]) -> bool {
        match self.direction {
            Direction::Forward => self.keys.to.as_deref().is_some_and(|to| key >= to),
            Direction::Reverse => *key < *self.keys.from,
        }
    }
}
