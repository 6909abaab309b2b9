//! Maps the append times of stored batches onto another store's timeline.

use bytes::Bytes;

use super::DecodeResult;
use super::batch::{BatchEntry, BatchHeader};
use super::batch_builder::{BatchAttributes, BatchBuilder, EncodedBatches};
use super::record::Record;
use super::wire::{Put, Reader, require, wire_struct};

/// The result of mapping one append time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retimed {
    pub time: u64,
    /// Milliseconds to add to the deadline of a time to live that began at that time.
    pub deadline_shift: i64,
}

/// A sender's clock at the moment of sending, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SenderClock {
    pub wall: u64,
    /// How much of `wall` comes from jumps that the sender has not confirmed.
    pub unconfirmed: u64,
}

wire_struct!(SenderClock { wall, unconfirmed });

impl SenderClock {
    /// The clock is the last field of a message, because the first release does not send one.
    pub(super) fn encode_last(clock: Option<Self>, out: &mut Vec<u8>) {
        clock.iter().for_each(|clock| out.put(clock));
    }

    pub(super) fn decode_last(reader: &mut Reader<'_>) -> DecodeResult<Option<Self>> {
        (!reader.0.is_empty()).then(|| reader.get()).transpose()
    }
}

impl EncodedBatches {
    /// Maps every append time with `retime`, which keeps their order. Usually only headers change.
    pub(crate) fn retime(&mut self, retime: impl Fn(u64) -> Retimed) -> DecodeResult<()> {
        let moved = |header: &BatchHeader| {
            let (first, span) = (retime(header.time), header.time_span);
            let is_whole = match header.min_expiry {
                Some(_) => span == 0 && first.deadline_shift == 0,
                None => span == 0 || retime(header.last_time()).time == first.time + span,
            };
            (is_whole || header.count == 0).then_some(BatchHeader { time: first.time, ..*header })
        };
        if let Some(headers) = self.headers.iter().map(moved).collect() {
            self.headers = headers;
            return Ok(());
        }
        let (mut out, mut rest) = (Self::default(), &self.bytes[..]);
        for header in &self.headers {
            let stored;
            (stored, rest) = rest.split_at(header.len() as usize);
            let body = &stored[header.header_len.into()..];
            match moved(header) {
                Some(header) => out.push(header, stored),
                None => rebuild_batch(header, body, &retime, &mut out)?,
            }
        }
        *self = out;
        Ok(())
    }
}

fn rebuild_batch(
    header: &BatchHeader,
    body: &[u8],
    retime: impl Fn(u64) -> Retimed,
    out: &mut EncodedBatches,
) -> DecodeResult<()> {
    let mut builder = BatchBuilder::default();
    header.for_each_entry(&header.payload(Bytes::copy_from_slice(body))?, |entry| {
        let Retimed { time, deadline_shift } = retime(entry.time);
        let shifted = entry.record.with_ttl_shifted(deadline_shift);
        let record =
            Record { bytes: shifted.as_deref().unwrap_or(entry.record.bytes), ..entry.record };
        builder.add_existing(BatchEntry { time, record, ..entry }, out);
    })?;
    builder.finish(header.codec, BatchAttributes::of(header, body), out);
    let same_end = out.headers.last().is_some_and(|last| last.end() == header.end());
    require(same_end, "a batch does not end with its last message")
}
