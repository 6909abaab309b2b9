//! A sorted list of ranges of offsets. Its copies share what they do not change.

use std::ops::Range;
use std::sync::Arc;

use super::DecodeResult;
use super::wire::{Put, Reader, Wire, require};

const CHUNK_SPANS: usize = 64;

/// Some offsets, and what they belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span<T> {
    pub start: u64,
    pub end: u64,
    pub of: T,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct SpanList<T> {
    /// None is empty.
    chunks: Vec<Arc<Vec<Span<T>>>>,
}

impl<T: Copy + PartialEq> SpanList<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    fn chunk_of(&self, offset: u64) -> usize {
        self.chunks.partition_point(|chunk| chunk[chunk.len() - 1].end <= offset)
    }

    /// The spans that overlap `offsets`, in order.
    pub(crate) fn within(&self, offsets: Range<u64>) -> impl Iterator<Item = &Span<T>> {
        let Range { start, end } = offsets;
        let chunks = self.chunks[self.chunk_of(start)..].iter();
        let spans = chunks.flat_map(move |it| &it[it.partition_point(|it| it.end <= start)..]);
        spans.take_while(move |span| span.start.max(start) < end)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Span<T>> {
        self.within(0..u64::MAX)
    }

    pub(crate) fn find(&self, offset: u64) -> Option<&Span<T>> {
        self.within(offset..offset + 1).next()
    }

    /// How many of `offsets` it covers.
    pub(crate) fn count(&self, offsets: Range<u64>) -> u64 {
        let Range { start, end } = offsets;
        self.within(offsets).map(|span| span.end.min(end) - span.start.max(start)).sum()
    }

    /// Adds a span that follows all others.
    pub(crate) fn push(&mut self, span: Span<T>) {
        let Some(chunk) = self.chunks.last_mut() else {
            return self.chunks.push(Arc::new(vec![span]));
        };
        let last = chunk.len() - 1;
        if (chunk[last].end, chunk[last].of) == (span.start, span.of) {
            Arc::make_mut(chunk)[last].end = span.end;
        } else if chunk.len() < CHUNK_SPANS {
            Arc::make_mut(chunk).push(span);
        } else {
            self.chunks.push(Arc::new(vec![span]));
        }
    }

    /// Takes the spans that end after `from` out, with a few before them.
    fn take_from(&mut self, from: u64) -> Vec<Span<T>> {
        let chunks = self.chunks.split_off(self.chunk_of(from));
        chunks.iter().flat_map(|chunk| chunk.iter().copied()).collect()
    }

    /// Takes out the spans that belong to `owner`, none of which lies below `from`.
    pub(crate) fn extract(&mut self, owner: T, from: u64) -> Vec<Span<T>> {
        let first = self.chunk_of(from);
        let has_any = |chunk: &Arc<Vec<Span<T>>>| chunk.iter().any(|span| span.of == owner);
        let Some(last) = self.chunks[first..].iter().rposition(has_any) else { return Vec::new() };
        let later = self.chunks.split_off(first + last + 1);
        let mut spans = self.take_from(from);
        spans.extract_if(.., |span| span.of != owner).for_each(|span| self.push(span));
        self.chunks.extend(later);
        spans
    }

    /// Adds spans, in order, that overlap none of its own.
    pub(crate) fn insert(&mut self, mut spans: Vec<Span<T>>) {
        let Some(first) = spans.first() else { return };
        spans.extend(self.take_from(first.start));
        spans.sort_by_key(|span| span.start);
        spans.into_iter().for_each(|span| self.push(span));
    }

    /// Leaves none of `offsets` covered.
    pub(crate) fn remove(&mut self, offsets: Range<u64>) {
        if self.within(offsets.clone()).next().is_none() {
            return;
        }
        for span in self.take_from(offsets.start) {
            let before = Span { end: span.end.min(offsets.start), ..span };
            let after = Span { start: span.start.max(offsets.end), ..span };
            [before, after].into_iter().filter(|it| it.start < it.end).for_each(|it| self.push(it));
        }
    }
}

impl<T: Copy + PartialEq> PartialEq for SpanList<T> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<T: Copy + Eq> Eq for SpanList<T> {}

/// `count v | (offsets since the last v | length v | owner)...`
impl<T: Copy + Default + PartialEq + Wire> Wire for SpanList<T> {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_varint(self.iter().count() as u64);
        self.iter().fold(0, |last, span| {
            out.put(&(span.start - last, span.end - span.start));
            out.put(&span.of);
            span.end
        });
    }

    fn read(reader: &mut Reader<'_>) -> DecodeResult<Self> {
        let (mut list, mut last) = (Self::default(), 0);
        for _ in 0..reader.varint()? {
            let (gap, len): (u64, u64) = reader.get()?;
            let (start, end) = (last + gap, (last + gap).saturating_add(len));
            require(len != 0 && end < super::OFFSET_LIMIT, "a range of offsets is impossible")?;
            list.push(Span { start, end, of: reader.get()? });
            last = end;
        }
        Ok(list)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_list_covers_what_a_map_of_single_offsets_does_and_its_copies_stay() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut list, mut model, mut end) = (SpanList::<u32>::default(), BTreeMap::new(), 0);
        for _ in 0..3000 {
            let (copy, spans) = (list.clone(), list.iter().copied().collect::<Vec<_>>());
            let from = random.u64(..=end);
            let range = from..from + random.u64(..20);
            match random.u8(..20) {
                0 => {
                    list.remove(range.clone());
                    model.retain(|offset, _| !range.contains(offset));
                }
                1 => {
                    let taken = list.extract(random.u32(..3), 0);
                    assert!(taken.iter().all(|span| list.find(span.start).is_none()));
                    list.insert(taken);
                }
                _ => {
                    let (start, of) = (end + random.u64(..2), random.u32(..3));
                    end = start + random.u64(1..4);
                    list.push(Span { start, end, of });
                    model.extend((start..end).map(|offset| (offset, of)));
                }
            }
            assert!(copy.iter().eq(&spans));
            assert_eq!(list.find(from).map(|span| span.of), model.get(&from).copied());
            assert_eq!(list.count(range.clone()), model.range(range).count() as u64);
        }
        let mut bytes = Vec::new();
        bytes.put(&list);
        assert_eq!(Reader(&bytes).get(), Ok(list));
    }
}
