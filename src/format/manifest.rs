//! A queue's manifest. It and the segments are the only source of truth about the queue.
//!
//! It is replaced whole at each commit, so it never reflects half of an edit.

use std::collections::BTreeMap;

use super::DecodeError;
use super::append_history::AppendHistory;
use super::envelope::{self, Magic};
use super::segment::{SegmentId, SegmentSummary};
use super::wire::{Put, Reader, require};

const MAGIC: Magic = Magic(*b"LWqm");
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
}

/// A loss of messages, which starts a new loss epoch. A position from an earlier epoch that is past
/// `from` is invalid.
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
    /// A run of the key index with a lower rewrite count describes data that an install replaced.
    pub min_run_rewrites: u64,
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

impl Manifest {
    pub(crate) fn encode(&self) -> Vec<u8> {
        envelope::encode(MAGIC, |out| {
            self.state.encode(out);
            out.put_list(&self.sealed, SegmentMeta::encode);
            out.put_option(self.open.as_ref(), SegmentMeta::encode);
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let reader = &mut envelope::decode(MAGIC, bytes)?;
        let facts = ManifestState::decode(reader)?;
        let manifest = Self {
            state: facts,
            sealed: reader.list(SegmentMeta::decode)?,
            open: reader.option(SegmentMeta::decode)?,
        };
        require(manifest.is_in_order(), "the manifest's segments are out of order")?;
        Ok(manifest)
    }

    fn is_in_order(&self) -> bool {
        let ManifestState { open_sequence, sealed_end, rewrites, .. } = self.state;
        let offsets = self.sealed.iter().flat_map(|listed| [listed.base, listed.summary.end]);
        let open = SegmentId { sequence: open_sequence, rewrite: 0 };
        offsets.chain([sealed_end]).is_sorted()
            && self
                .sealed
                .iter()
                .all(|listed| listed.id.sequence < open_sequence && listed.id.rewrite <= rewrites)
            && self.open.is_none_or(|listed| listed.id == open && listed.base == sealed_end)
    }
}

impl ManifestState {
    fn encode(&self, out: &mut Vec<u8>) {
        let Self { generation, rewrites, open_sequence, sealed_end, time, dirty: relaxed, .. } =
            *self;
        let Watermarks {
            log_start: start,
            tombstones_dropped_to: dropped,
            deletes_applied_to: clean,
            fully_compacted_to: erased,
            uncompacted_since: unerased_since,
        } = self.watermarks;
        out.put_u64(self.queue_id);
        for field in [generation, rewrites, open_sequence, sealed_end, time, relaxed.into()] {
            out.put_varint(field);
        }
        [start, dropped, clean, erased].into_iter().for_each(|field| out.put_varint(field));
        out.put_option(unerased_since, Put::put_varint);
        out.put_list(&self.losses, DataLoss::encode);
        out.put_option(self.replica, |out, replica| {
            out.put_varint(replica.leader_epoch.into());
            out.put_varint(replica.was_leader.into());
            out.put_varint(replica.high_watermark);
            out.put_option(replica.tombstone_bound, Put::put_varint);
            out.put_varint(replica.min_run_rewrites);
        });
        self.history.encode(out);
        if self.replica.is_some() {
            self.leader_deletes_applied.encode(out);
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let mut facts = Self {
            queue_id: reader.u64()?,
            generation: reader.offset()?,
            rewrites: reader.offset()?,
            open_sequence: reader.offset()?,
            sealed_end: reader.offset()?,
            time: reader.offset()?,
            dirty: reader.flag()?,
            watermarks: Watermarks {
                log_start: reader.offset()?,
                tombstones_dropped_to: reader.offset()?,
                deletes_applied_to: reader.offset()?,
                fully_compacted_to: reader.offset()?,
                uncompacted_since: reader.option(Reader::offset)?,
            },
            losses: reader.list(DataLoss::decode)?,
            replica: reader.option(|reader| {
                Ok(ReplicaMeta {
                    leader_epoch: reader.number()?,
                    was_leader: reader.flag()?,
                    high_watermark: reader.offset()?,
                    tombstone_bound: reader.option(Reader::varint)?,
                    min_run_rewrites: reader.offset()?,
                })
            })?,
            history: AppendHistory::decode(reader)?,
            leader_deletes_applied: DeletesApplied::default(),
        };
        if facts.replica.is_some() {
            facts.leader_deletes_applied = DeletesApplied::decode(reader)?;
        }
        Ok(facts)
    }

    /// Starts a new loss epoch, which invalidates every position past `from`.
    pub(crate) fn record_loss(&mut self, from: u64) {
        self.losses.push(DataLoss { epoch: DataLoss::current_epoch(&self.losses) + 1, from });
    }
}

impl Watermarks {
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

    pub(crate) fn with(&self, queue: u32, clean: u64) -> Self {
        self.0.clone().into_iter().chain([(queue, clean)]).collect()
    }

    pub(crate) fn lowered_to(&self, other: &Self) -> Self {
        self.0.iter().map(|(queue, clean)| (*queue, other.get(*queue).min(*clean))).collect()
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_list(&self.0, |out, (queue, clean)| {
            out.put_varint((*queue).into());
            out.put_varint(*clean);
        });
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        reader.list(|reader| Ok((reader.number()?, reader.offset()?)))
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

    pub(crate) fn encode(out: &mut Vec<u8>, loss: &Self) {
        out.put_varint(loss.epoch);
        out.put_varint(loss.from);
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self { epoch: reader.offset()?, from: reader.offset()? })
    }
}

impl SegmentMeta {
    fn encode(out: &mut Vec<u8>, listed: &Self) {
        out.put_varint(listed.id.sequence);
        out.put_varint(listed.id.rewrite);
        out.put_u64(listed.salt);
        out.put_varint(listed.base);
        listed.summary.encode(out);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let id = SegmentId { sequence: reader.offset()?, rewrite: reader.offset()? };
        let (salt, base, summary) =
            (reader.u64()?, reader.offset()?, SegmentSummary::decode(reader)?);
        require(
            base + summary.messages <= summary.end,
            "a segment has more messages than offsets",
        )?;
        Ok(Self { id, salt, base, summary })
    }
}
