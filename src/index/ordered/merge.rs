//! Merges cursors in key order. Of one key's messages, those of later logs come first, and then
//! those with higher offsets.

use std::cmp::Reverse;

use super::cursor::{Cursor, ScanMemory, Span, spans};
use super::entries::head;
use super::key_range::Query;
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::format::key_tree::shared_len;
use crate::index::IndexView;
use crate::runtime::ThrottleFn;

/// What a cursor over the log is given at least, however many there are.
const MIN_SCAN_BYTES: usize = 1 << 10;

pub(super) struct OrderedMerge {
    query: Query,
    cursors: Vec<Cursor>,
    /// A binary heap of the cursors that have an entry, each after the [`head`] of its key.
    heap: Vec<(u64, usize)>,
    /// How many bytes all keys of the range share. A head is taken from the rest.
    shared: usize,
    has_started: bool,
}

/// One message of a merge.
pub(super) struct Merged<'a> {
    pub key: &'a [u8],
    pub entry: KeyEntry,
    /// The number of its log.
    pub log: usize,
    /// The rewrite count that its hint belongs to.
    pub rewrites: u64,
}

impl OrderedMerge {
    pub(super) fn new(query: Query, cursors: Vec<Cursor>) -> Self {
        let shared = query.keys.to.as_deref().map_or(0, |to| shared_len(&query.keys.from, to));
        Self { heap: Vec::with_capacity(cursors.len()), query, cursors, shared, has_started: false }
    }

    /// Of all messages in `views`, which are oldest first. Where the log must be read, the first
    /// read keeps about `first_bytes` of keys.
    pub(super) fn of_views<'a>(
        views: impl Iterator<Item = &'a IndexView>,
        query: Query,
        first_bytes: usize,
        max_bytes: usize,
    ) -> Self {
        let mut all: Vec<(usize, &IndexView, Span)> = Vec::new();
        for (log, view) in views.enumerate() {
            all.extend(spans(view, query.revisions).into_iter().map(|it| (log, view, it)));
        }
        let scans = all.iter().filter(|(.., (_, source))| source.is_none()).count();
        let limit = (max_bytes / scans.max(1)).max(MIN_SCAN_BYTES.min(max_bytes));
        let (memory, mut cursors) =
            (ScanMemory { first: first_bytes, limit }, Vec::with_capacity(all.len()));
        for (log, view, span) in all {
            cursors.extend(Cursor::of_span(
                (log, &view.version.log),
                span,
                query.revisions,
                memory,
            ));
        }
        Self::new(query, cursors)
    }

    /// The next message. If a damaged run is read from the log instead, one can come twice.
    #[inline]
    pub(super) fn next(&mut self, throttle: ThrottleFn<'_>) -> Result<Option<Merged<'_>>> {
        if !std::mem::replace(&mut self.has_started, true) {
            self.start(throttle)?;
        } else if let Some(&(_, top)) = self.heap.first() {
            match self.advance(top, throttle)? {
                Some(head) => self.heap[0].0 = head,
                None => _ = self.heap.swap_remove(0),
            }
            self.sift_down(0);
        }
        Ok(self.heap.first().map(|(_, top)| {
            let cursor @ Cursor { log, rewrites, .. } = &self.cursors[*top];
            let (key, entry) = cursor.current();
            Merged { key, entry: *entry, log: *log, rewrites: *rewrites }
        }))
    }

    fn start(&mut self, throttle: ThrottleFn<'_>) -> Result<()> {
        for index in 0..self.cursors.len() {
            let head = self.advance(index, throttle)?;
            self.heap.extend(head.map(|head| (head, index)));
        }
        (0..self.heap.len() / 2).rev().for_each(|at| self.sift_down(at));
        Ok(())
    }

    /// Moves a cursor on, and returns the head of its key.
    #[inline(always)]
    fn advance(&mut self, index: usize, throttle: ThrottleFn<'_>) -> Result<Option<u64>> {
        let cursor = &mut self.cursors[index];
        let has_entry = cursor.advance(&self.query, throttle)?;
        Ok(has_entry.then(|| head(cursor.current().0.get(self.shared..).unwrap_or_default())))
    }

    #[inline(always)]
    fn is_before(&self, a: (u64, usize), b: (u64, usize)) -> bool {
        let direction = self.query.direction;
        let whole = || {
            let (a, b) = (&self.cursors[a.1], &self.cursors[b.1]);
            let age = |it: &Cursor| Reverse((it.log, it.current().1.offset));
            direction.order(a.current().0.cmp(b.current().0)).then_with(|| age(a).cmp(&age(b)))
        };
        direction.order(a.0.cmp(&b.0)).then_with(whole).is_lt()
    }

    #[inline]
    fn sift_down(&mut self, mut at: usize) {
        while let Some(&left) = self.heap.get(2 * at + 1) {
            let is_right =
                self.heap.get(2 * at + 2).is_some_and(|right| self.is_before(*right, left));
            let child = 2 * at + 1 + usize::from(is_right);
            if !self.is_before(self.heap[child], self.heap[at]) {
                break;
            }
            self.heap.swap(at, child);
            at = child;
        }
    }
}

/// Follows a merge, to tell where each key begins.
#[derive(Default)]
pub(super) struct LastKey {
    key: Vec<u8>,
    /// The log and the offset of the last message. `None` before the first.
    place: Option<(usize, u64)>,
}

/// How a message of a merge relates to the one before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    NewKey,
    /// The same key, in an earlier log.
    EarlierLog,
    /// The same key in the same log.
    Older,
    /// It has come before.
    Repeat,
}

impl LastKey {
    #[inline]
    pub(super) fn step(&mut self, Merged { key, entry, log, .. }: &Merged<'_>) -> Step {
        let step = match self.place.filter(|_| self.key == *key) {
            None => Step::NewKey,
            Some(place) if place <= (*log, entry.offset) => return Step::Repeat,
            Some((last_log, _)) if last_log != *log => Step::EarlierLog,
            Some(_) => Step::Older,
        };
        if step == Step::NewKey {
            (*key).clone_into(&mut self.key);
        }
        self.place = Some((*log, entry.offset));
        step
    }
}
