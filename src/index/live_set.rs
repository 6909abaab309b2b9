//! The set of messages in one segment that are the latest values of their keys.

use std::ops::Range;

pub(crate) struct LiveSet {
    base: u64,
    offsets: OffsetSet,
    /// The file position of each, while all are known and they are few enough that reading them one
    /// by one beats reading their batches.
    hints: Option<Vec<Hint>>,
    max_hints: usize,
}

enum OffsetSet {
    /// A bit for each offset from the base.
    Dense(Vec<u64>),
    /// Sorted. For a segment that is mostly gaps, so that their width costs nothing.
    Sparse(Vec<u64>),
}

#[derive(Clone, Copy, Default)]
struct Hint {
    past_base: u32,
    at: u32,
}

impl LiveSet {
    /// The most bytes that a set needs for a segment with `messages` over `span` offsets.
    pub(super) fn memory(span: u64, messages: u64) -> u64 {
        8 * span.div_ceil(64).min(messages)
    }

    pub(super) fn new(base: u64, span: u64, messages: u64) -> Self {
        let words = span.div_ceil(64);
        let dense = words <= messages;
        let bitmap = || OffsetSet::Dense(vec![0; words as usize]);
        let offsets = if dense { bitmap() } else { OffsetSet::Sparse(vec![]) };
        let hints = (dense && span <= u32::MAX.into()).then(Vec::new);
        Self { base, offsets, hints, max_hints: (messages * 7 / 8) as usize }
    }

    /// Adds an offset with its hint. `capacity` counts down the hints that all sets may hold.
    #[inline(always)]
    pub(super) fn insert(&mut self, offset: u64, at: Option<u32>, capacity: &mut usize) {
        let past_base = offset - self.base;
        match &mut self.offsets {
            OffsetSet::Dense(bits) => match bits.get_mut((past_base / 64) as usize) {
                Some(word) if *word >> (past_base % 64) & 1 == 0 => *word |= 1 << (past_base % 64),
                _ => return,
            },
            OffsetSet::Sparse(offsets) => offsets.push(offset),
        }
        let Some(hints) = &mut self.hints else { return };
        if let Some(at) = at.filter(|_| *capacity != 0 && hints.len() < self.max_hints) {
            hints.push(Hint { past_base: past_base as u32, at });
            *capacity -= 1;
        } else {
            *capacity += hints.len();
            self.hints = None;
        }
    }

    /// Sorts the set after the last insert.
    pub(super) fn finish(&mut self) {
        match (&mut self.offsets, &mut self.hints) {
            (OffsetSet::Sparse(offsets), _) => offsets.sort_unstable(),
            (OffsetSet::Dense(bits), Some(hints)) => {
                // A hint's rank is the number of set bits before its own.
                let count = |sum: &mut u32, word: &u64| {
                    Some(std::mem::replace(sum, *sum + word.count_ones()))
                };
                let before: Vec<_> = bits.iter().scan(0, count).collect();
                let mut sorted = vec![Hint::default(); hints.len()];
                for hint in &*hints {
                    let (word, bit) = ((hint.past_base / 64) as usize, hint.past_base % 64);
                    let rank = before[word] + (bits[word] & ((1 << bit) - 1)).count_ones();
                    sorted[rank as usize] = *hint;
                }
                *hints = sorted;
            }
            (OffsetSet::Dense(_), None) => {}
        }
    }

    /// Each offset from `from` on with its record's file position, if the set has those.
    pub(crate) fn hints(&self, from: u64) -> Option<impl Iterator<Item = (u64, u32)> + Clone> {
        let (hints, base) = (self.hints.as_ref()?, self.base);
        let offset = move |hint: &Hint| base + u64::from(hint.past_base);
        let rest = &hints[hints.partition_point(|hint| offset(hint) < from)..];
        Some(rest.iter().map(move |hint| (offset(hint), hint.at)))
    }

    pub(crate) fn drop_hints(&mut self) {
        self.hints = None;
    }

    #[inline]
    pub(crate) fn contains(&self, offset: u64) -> bool {
        match &self.offsets {
            OffsetSet::Dense(bits) => bits
                .get(((offset - self.base) / 64) as usize)
                .is_some_and(|word| word >> ((offset - self.base) % 64) & 1 != 0),
            OffsetSet::Sparse(offsets) => offsets.binary_search(&offset).is_ok(),
        }
    }

    /// Returns false only if none of these offsets is in the set.
    pub(crate) fn may_overlap(&self, range: Range<u64>) -> bool {
        match &self.offsets {
            OffsetSet::Dense(bits) => {
                let first = (range.start - self.base) / 64;
                let end = (range.end - self.base).div_ceil(64);
                bits.iter().take(end as usize).skip(first as usize).any(|word| *word != 0)
            }
            OffsetSet::Sparse(offsets) => offsets
                .get(offsets.partition_point(|offset| *offset < range.start))
                .is_some_and(|next| *next < range.end),
        }
    }
}
