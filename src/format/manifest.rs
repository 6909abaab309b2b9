//! A queue's manifest. It and the segments are the only source of truth about the queue.
//!
//! ```text
//! file:     snapshot | edit...
//! snapshot: state | sealed segments | open segment | tail
//! edit:     state | first replaced v | count replaced v | segments in their place | open segment | tail
//! ```
//!
//! The tail has the parts of the state that the first release neither writes nor reads.
//!
//! Each of them is in an envelope of its own, and each edit is one commit. An edit is synced before
//! the next is written, so only the last can be torn.

use std::collections::BTreeMap;
use std::ops::Range;

use super::append_history::AppendHistory;
use super::envelope::{self, FormatVersion};
use super::removals::Removals;
use super::segment::{SegmentId, SegmentSummary};
use super::wire::{Fixed, Put, Reader, Unbounded, Wire, require, wire_struct, wire_value};
use super::{DecodeError, DecodeResult};

const MAGIC: [u8; 4] = *b"LWqm";
const EDIT_MAGIC: [u8; 4] = *b"LWqe";
pub(crate) const FILE_NAME: &str = "manifest";

/// How far retention and compaction have progressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Watermarks {
    /// Retention and trimming have removed everything below this offset.
    pub log_start: u64,
    /// Every expired tombstone that was removed had a lower offset.
    pub tombstones_dropped_to: u64,
    /// The values that tombstones below this offset delete are all gone, here and in the ancestors.
    pub deletes_applied_to: u64,
    /// The messages that those below this offset supersede are all gone, here and in the ancestors.
    pub fully_compacted_to: u64,
    /// The append time of the first message from `fully_compacted_to` on, once that message is
    /// itself old enough to remove.
    pub uncompacted_since: Option<u64>,
    /// The tombstones that are left below this offset are superseded, and kept as history.
    pub tombstones_checked_to: u64,
}

/// A loss of messages. It starts a loss epoch, and invalidates earlier positions past `from`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DataLoss {
    pub epoch: u64,
    pub from: u64,
}

/// The durable state of a queue that its host replicates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ReplicaMeta {
    /// The greatest leader epoch that it has been given.
    pub leader_epoch: u32,
    /// Whether it has been the leader in that epoch.
    pub was_leader: bool,
    pub high_watermark: u64,
    /// Only tombstones below this offset may be dropped.
    pub tombstone_bound: Option<u64>,
    /// Only markers below this offset may be dropped. Without it they wait as tombstones do.
    pub marker_bound: Option<u64>,
    /// A run of the key index with a lower rewrite count describes data that an install replaced.
    pub min_run_rewrites: u64,
    /// Whether it lacks what its leader's queue held when that was split or merged. It counts only
    /// in a queue that has children, and is set or cleared just before the queue gets those.
    pub vacant: bool,
}

/// By queue number, an offset below which none of that queue's tombstones deletes a value that one
/// given replica still holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DeletesApplied(BTreeMap<u32, u64>);

/// Everything in a manifest except its segments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ManifestState {
    /// The queue's random id, which each of its files repeats.
    pub queue_id: u64,
    /// The number of commits so far.
    pub generation: u64,
    /// The highest rewrite number that any committed segment can have.
    pub rewrites: u64,
    /// Appended segments from this sequence on belong to the queue, whether they are listed or not.
    pub open_sequence: u64,
    /// The offset at which the sealed segments end and the open ones begin.
    pub sealed_end: u64,
    /// The store's append time at the commit.
    pub time: u64,
    /// Whether appends may have been acknowledged before their sync since the last close.
    pub dirty: bool,
    pub watermarks: Watermarks,
    pub losses: Vec<DataLoss>,
    pub replica: Option<ReplicaMeta>,
    /// On a follower, its leaders' delete watermarks for this queue and its descendants. Each is
    /// the lowest that was seen since the follower was last empty.
    pub leader_deletes_applied: DeletesApplied,
    pub history: AppendHistory,
    /// `None` if they are not known: the first release compacted it, or a repair found holes.
    pub removals: Option<Removals>,
}

/// A segment's entry in the manifest. Everything that the summary covers is synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentMeta {
    pub id: SegmentId,
    pub salt: u64,
    pub base: u64,
    pub summary: SegmentSummary,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Manifest {
    pub state: ManifestState,
    /// In offset order.
    pub sealed: Vec<SegmentMeta>,
    /// The segment of sequence `open_sequence`, which may have grown since.
    pub open: Option<SegmentMeta>,
}

/// One commit, as a change to the manifest before it.
pub(crate) struct ManifestEdit<'a> {
    pub state: &'a ManifestState,
    /// The places among the sealed segments that `added` take.
    pub replaced: Range<usize>,
    pub added: Vec<SegmentMeta>,
    pub open: Option<SegmentMeta>,
}

wire_struct!(Watermarks {
    log_start,
    tombstones_dropped_to,
    deletes_applied_to,
    fully_compacted_to,
    uncompacted_since,
} skip tombstones_checked_to);
wire_struct!(DataLoss { epoch, from });
wire_struct!(ReplicaMeta {
    leader_epoch, was_leader, high_watermark, tombstone_bound as Unbounded, min_run_rewrites,
} skip marker_bound, vacant);
wire_value!(DeletesApplied, |out, it| out.put(&it.0), |reader| reader.get().map(Self));
wire_struct!(ManifestState {
    queue_id as Fixed, generation, rewrites, open_sequence, sealed_end, time, dirty,
    watermarks, losses, replica, history,
} skip leader_deletes_applied, removals);
wire_struct!(SegmentMeta { id, salt as Fixed, base, summary } check |meta| {
    let fits = meta.base + meta.summary.messages <= meta.summary.end;
    require(fits, "a segment has more messages than offsets")
});

impl ManifestEdit<'_> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        envelope::encode_as(FormatVersion::V2, EDIT_MAGIC, 0, |out| {
            self.state.write_whole(out);
            out.put(&(self.replaced.start as u64, self.replaced.len() as u64));
            out.put(&self.added);
            out.put(&self.open);
            self.state.write_tail(out);
        })
    }
}

impl Manifest {
    /// A snapshot, which edits may follow.
    pub(crate) fn encode(&self) -> Vec<u8> {
        envelope::encode(MAGIC, |out| {
            self.state.write_whole(out);
            out.put(&self.sealed);
            out.put(&self.open);
            self.state.write_tail(out);
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        let envelope::Opened { content: mut reader, mut rest, .. } = envelope::open(MAGIC, bytes)?;
        let state = ManifestState::read_whole(&mut reader)?;
        let mut manifest = Self { state, sealed: reader.get()?, open: reader.get()? };
        manifest.state.read_tail(&mut reader)?;
        while !rest.is_empty() {
            match envelope::open(EDIT_MAGIC, rest) {
                Ok(edit) => rest = manifest.apply(edit.content).map(|()| edit.rest)?,
                Err(cause) if cause.is_unsupported() => return Err(cause),
                Err(_) if manifest.has_edit_within(rest) => return Err(DecodeError::Checksum),
                Err(_) => break,
            }
        }
        require(manifest.is_in_order(), "the manifest's segments are out of order")?;
        Ok(manifest)
    }

    /// How many of a file's bytes come before its edits.
    pub(crate) fn snapshot_len(bytes: &[u8]) -> usize {
        bytes.len() - envelope::open(MAGIC, bytes).map_or(0, |snapshot| snapshot.rest.len())
    }

    fn apply(&mut self, mut edit: Reader<'_>) -> DecodeResult<()> {
        let state = ManifestState::read_whole(&mut edit)?;
        let (first, count): (u64, u64) = edit.get()?;
        let follows =
            (state.queue_id, state.generation) == (self.state.queue_id, self.state.generation + 1);
        let fits = first + count <= self.sealed.len() as u64;
        require(follows && fits, "an edit does not follow the manifest before it")?;
        self.sealed.splice(first as usize..(first + count) as usize, edit.get::<Vec<_>>()?);
        (self.state, self.open) = (state, edit.get()?);
        self.state.read_tail(&mut edit)
    }

    /// Whether a later edit begins after the start of `bytes`, which shows that the one there was
    /// synced. No host's value can pass for one, since the queue's id is random.
    fn has_edit_within(&self, bytes: &[u8]) -> bool {
        let is_edit = |start: &[u8]| {
            start.starts_with(&EDIT_MAGIC) && start.ends_with(&self.state.queue_id.to_le_bytes())
        };
        bytes.windows(envelope::HEAD + 8).skip(1).any(is_edit)
    }

    fn is_in_order(&self) -> bool {
        let ManifestState { open_sequence, sealed_end, rewrites, .. } = self.state;
        let offsets = self.sealed.iter().flat_map(|meta| [meta.base, meta.summary.end]);
        let open = SegmentId { sequence: open_sequence, rewrite: 0 };
        let is_older = |id: SegmentId| id.sequence < open_sequence && id.rewrite <= rewrites;
        offsets.chain([sealed_end]).is_sorted()
            && self.sealed.iter().all(|meta| is_older(meta.id))
            && self.open.is_none_or(|meta| meta.id == open && meta.base == sealed_end)
    }
}

impl ManifestState {
    fn write_whole(&self, out: &mut Vec<u8>) {
        out.put(self);
        if self.replica.is_some() {
            out.put(&self.leader_deletes_applied);
        }
    }

    fn read_whole(reader: &mut Reader<'_>) -> DecodeResult<Self> {
        let mut state: Self = reader.get()?;
        if state.replica.is_some() {
            state.leader_deletes_applied = reader.get()?;
        }
        Ok(state)
    }

    fn write_tail(&self, out: &mut Vec<u8>) {
        out.put(&self.watermarks.tombstones_checked_to);
        out.put(&self.removals);
        out.put(&*self.history.transactions);
        Wire::<Unbounded>::write(&self.replica.and_then(|replica| replica.marker_bound), out);
        out.put(&self.is_vacant());
    }

    fn read_tail(&mut self, reader: &mut Reader<'_>) -> DecodeResult<()> {
        if !reader.0.is_empty() {
            (self.watermarks.tombstones_checked_to, self.removals) = reader.get()?;
            *self.history.transactions = reader.get()?;
            let bound = Wire::<Unbounded>::read(reader)?;
            self.replica.iter_mut().for_each(|replica| replica.marker_bound = bound);
        }
        if !reader.0.is_empty() {
            self.set_vacant(reader.get()?);
        }
        Ok(())
    }

    /// That of a log which has nothing, and begins at offset `first`.
    pub(crate) fn empty(queue_id: u64, first: u64, time: u64) -> Self {
        Self {
            queue_id,
            open_sequence: 1,
            sealed_end: first,
            time,
            watermarks: Watermarks::starting_at(first),
            removals: Some(Removals::NONE),
            ..Self::default()
        }
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.replica.is_some_and(|replica| replica.vacant)
    }

    pub(crate) fn set_vacant(&mut self, vacant: bool) {
        self.replica.iter_mut().for_each(|replica| replica.vacant = vacant);
    }

    /// Whether recovery records a loss if committed messages were unsynced and are gone. A
    /// replicated queue records none, and gets those offsets again from its leader.
    pub(crate) fn records_losses(&self) -> bool {
        self.dirty && self.replica.is_none()
    }

    /// Starts a new loss epoch, which invalidates every position past `from`.
    pub(crate) fn record_loss(&mut self, from: u64) {
        self.losses.push(DataLoss { epoch: DataLoss::current_epoch(&self.losses) + 1, from });
    }
}

impl ReplicaMeta {
    /// What an empty log that begins at `first` takes over from this one.
    pub(crate) fn starting_at(self, first: u64) -> Self {
        Self {
            leader_epoch: self.leader_epoch,
            high_watermark: first,
            tombstone_bound: self.tombstone_bound.map(|_| first),
            marker_bound: self.marker_bound.map(|_| first),
            ..Self::default()
        }
    }
}

impl Watermarks {
    /// Those of a log that has nothing below `start`.
    pub(crate) fn starting_at(start: u64) -> Self {
        let (log_start, deletes_applied_to, fully_compacted_to) = (start, start, start);
        Self { log_start, deletes_applied_to, fully_compacted_to, ..Self::default() }
    }

    /// Lowers to `end` the watermarks that a follower took from its leader.
    pub(crate) fn truncate(&mut self, end: u64) {
        (self.tombstones_dropped_to, self.deletes_applied_to) =
            (self.tombstones_dropped_to.min(end), self.deletes_applied_to.min(end));
    }
}

impl DeletesApplied {
    /// Zero for a queue of which nothing is known.
    pub(crate) fn get(&self, queue: u32) -> u64 {
        self.0.get(&queue).copied().unwrap_or(0)
    }

    pub(crate) fn with(&self, queue: u32, deletes_applied_to: u64) -> Self {
        self.0.clone().into_iter().chain([(queue, deletes_applied_to)]).collect()
    }

    pub(crate) fn lowered_to(&self, other: &Self) -> Self {
        self.0.iter().map(|(queue, offset)| (*queue, other.get(*queue).min(*offset))).collect()
    }
}

impl FromIterator<(u32, u64)> for DeletesApplied {
    fn from_iter<I: IntoIterator<Item = (u32, u64)>>(points: I) -> Self {
        Self(points.into_iter().collect())
    }
}

impl DataLoss {
    /// The loss epoch of a queue with these losses.
    pub(crate) fn current_epoch(losses: &[Self]) -> u64 {
        losses.last().map_or(0, |loss| loss.epoch)
    }
}
