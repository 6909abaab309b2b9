//! What a queue's batches have said about transactions: which are open, and which offsets hold
//! messages that no reader of the table may see.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::batch::BatchHeader;
use super::spans::{Span, SpanList};
use super::transaction::{
    Marker, ProducerEpoch, TagKind, TransactionId, TransactionOutcome, TransactionTag,
};
use super::wire::{Unbounded, Wire, wire_struct, wire_value};

/// The offsets of undecided and aborted messages. Each of them has a message in the log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct HiddenOffsets {
    pub undecided: SpanList<TransactionId>,
    /// They are forgotten when their messages are removed.
    pub aborted: SpanList<()>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct TransactionStates {
    /// Those that have parts and no marker.
    pub open: BTreeMap<TransactionId, OpenState>,
    pub hidden: HiddenOffsets,
    /// The last transaction of each source that has a marker. It takes no more parts.
    ended: EndedBySource,
    /// The end of the last [`TagKind::CommitPart`]. A log loses only its tail, so it had all such
    /// parts below this.
    pub commit_parts_end: u64,
    /// The marker with the greatest commit number.
    pub last_commit: Option<LastCommit>,
    /// The end of the parts of all that have a marker of commit, which a leader writes only once
    /// they are below its high watermark. It is not stored, since a manifest has that watermark.
    pub committed_end: u64,
    /// From the first part to the end of the marker, where that might still be lost. It is not
    /// stored, since a manifest has only what cannot be.
    recently_ended: VecDeque<Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpenState {
    /// The offset and the append time of its first part.
    pub first: u64,
    pub time: u64,
    pub producer: Option<ProducerEpoch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LastCommit {
    pub number: u64,
    pub id: TransactionId,
    /// The offset after its marker.
    pub end: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct EndedBySource(BTreeMap<u64, Ended>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Ended {
    number: u64,
    /// The append time of the marker.
    time: u64,
}

impl HiddenOffsets {
    pub(crate) fn is_empty(&self) -> bool {
        self.undecided.is_empty() && self.aborted.is_empty()
    }

    /// If `offset` is hidden, an offset up to which all that follow are too.
    #[inline(never)]
    pub(crate) fn hidden_until(&self, offset: u64) -> Option<u64> {
        let aborted = || self.aborted.find(offset).map(|span| span.end);
        self.undecided.find(offset).map(|span| span.end).or_else(aborted)
    }

    pub(crate) fn count(&self, offsets: Range<u64>) -> u64 {
        self.undecided.count(offsets.clone()) + self.aborted.count(offsets)
    }

    pub(crate) fn apply(&mut self, TransactionTag { id, kind }: TransactionTag, at: Range<u64>) {
        match kind {
            TagKind::Marker(Marker { outcome, first, .. }) => self.decide(id, outcome, first),
            _ => self.undecided.push(Span { start: at.start, end: at.end, of: id }),
        }
    }

    /// Whether any of a transaction's messages is undecided. It has none below `from`.
    pub(crate) fn has_undecided(&self, id: TransactionId, from: u64) -> bool {
        self.undecided.within(from..u64::MAX).any(|span| span.of == id)
    }

    /// The end of a transaction's undecided messages, or else 0. It has none below `from`.
    pub(crate) fn undecided_end(&self, id: TransactionId, from: u64) -> u64 {
        let spans = self.undecided.within(from..u64::MAX);
        spans.filter(|span| span.of == id).last().map_or(0, |span| span.end)
    }

    /// Shows or hides for good the messages of a transaction. It has none below `from`.
    pub(crate) fn decide(&mut self, id: TransactionId, outcome: TransactionOutcome, from: u64) {
        let spans = self.undecided.extract(id, from).into_iter();
        if outcome == TransactionOutcome::Aborted {
            let aborted = spans.map(|Span { start, end, .. }| Span { start, end, of: () });
            self.aborted.insert(aborted.collect());
        }
    }

    /// Forgets `offsets`, whose hidden messages have gone, and what is aborted below `log_start`.
    pub(crate) fn purge(&mut self, offsets: Range<u64>, log_start: u64) {
        self.undecided.remove(offsets.clone());
        self.aborted.remove(offsets);
        self.aborted.remove(0..log_start);
    }
}

impl TransactionStates {
    /// Applies the next batch, which has this `tag`.
    pub(super) fn apply(&mut self, tag: TransactionTag, batch: &BatchHeader) {
        let (id, end) = (tag.id, batch.end());
        if let Some(Marker { outcome: TransactionOutcome::Committed, first, .. }) = tag.marker() {
            self.committed_end = self.committed_end.max(self.hidden.undecided_end(id, *first));
        }
        self.hidden.apply(tag, batch.base..end);
        if let Some(marker) = tag.marker() {
            self.recently_ended.extend(self.open.remove(&id).map(|open| open.first..end));
            let ended = self.ended.0.entry(id.source).or_default();
            *ended = Ended { number: ended.number.max(id.number), time: batch.time };
            if marker.commit_number > self.last_commit.map_or(0, |last| last.number) {
                self.last_commit = Some(LastCommit { number: marker.commit_number, id, end });
            }
            return;
        }
        let new = OpenState { first: batch.base, time: batch.time, producer: None };
        let open = self.open.entry(id).or_insert(new);
        let producer = batch.producer.map(|(it, _)| ProducerEpoch { id: it.id, epoch: it.epoch });
        open.producer = producer.or(open.producer);
        if tag.kind == TagKind::CommitPart {
            self.commit_parts_end = end;
        }
    }

    /// Whether this transaction, or a later one of its source, has had its marker.
    pub(crate) fn has_ended(&self, id: TransactionId) -> bool {
        self.ended.0.get(&id.source).is_some_and(|ended| ended.number >= id.number)
    }

    /// The first open transaction of a producer.
    pub(crate) fn open_by(&self, producer: u64) -> Option<&OpenState> {
        let theirs =
            self.open.values().filter(|it| it.producer.is_some_and(|it| it.id == producer));
        theirs.min_by_key(|open| open.first)
    }

    /// The first offset of any transaction that has no marker below `stable`, or else `u64::MAX`.
    pub(crate) fn unsettled_from(&self, stable: u64) -> u64 {
        let ended = self.recently_ended.iter().rev().take_while(|offsets| offsets.end > stable);
        let open = self.open.values().map(|open| open.first);
        ended.map(|offsets| offsets.start).chain(open).fold(u64::MAX, u64::min)
    }

    /// Whether a transaction has its marker at `offset` or above, where that might still be lost.
    pub(crate) fn has_marker_from(&self, offset: u64) -> bool {
        self.recently_ended.back().is_some_and(|offsets| offsets.end > offset)
    }

    /// Notes that no marker below `stable` can be lost.
    pub(crate) fn settle_below(&mut self, stable: u64) {
        self.recently_ended.drain(..self.recently_ended.partition_point(|it| it.end <= stable));
    }

    /// Forgets the sources whose last marker is older than `cutoff`, and the oldest beyond `max`.
    pub(crate) fn forget_sources(&mut self, mut cutoff: u64, max: u32) {
        if let Some(surplus) = self.ended.0.len().checked_sub(max as usize + 1) {
            let mut times: Vec<_> = self.ended.0.values().map(|ended| ended.time).collect();
            cutoff = cutoff.max(times.select_nth_unstable(surplus).1.saturating_add(1));
        }
        self.ended.0.retain(|_, ended| ended.time >= cutoff);
    }
}

wire_struct!(HiddenOffsets { undecided, aborted });
wire_struct!(OpenState { first, time, producer });
wire_struct!(LastCommit { number, id, end });
wire_struct!(Ended { number as Unbounded, time });
wire_value!(EndedBySource, |out, it| Wire::<Unbounded>::write(&it.0, out), |reader| {
    Wire::<Unbounded>::read(reader).map(Self)
});
wire_struct!(TransactionStates {
    open, hidden, ended, commit_parts_end, last_commit,
} skip committed_end, recently_ended);
