//! Recomputes the checksums of mutated bytes, as far as their length fields can be followed.

use crate::format::batch::{self, BatchHeader};
use crate::format::key_run::RunHeader;
use crate::format::record::RecordLayout;
use crate::format::segment::{HEADER_LEN, SegmentHeader};
use crate::format::short_checksum;

/// Recomputes every checksum in a file of any kind. Its first frame has grown by `grown` bytes.
pub fn reseal(file: &mut [u8], grown: i64) {
    envelope(file, grown);
    if let Ok(header) = SegmentHeader::decode(file) {
        batches(file, HEADER_LEN as usize, header.salt);
    } else if let Ok(header) = RunHeader::decode(file) {
        _ = (0..header.buckets).try_for_each(|number| bucket(file, &header, number));
    }
}

/// Recomputes the checksums of the batches from byte `at` on.
pub(super) fn batches(file: &mut [u8], mut at: usize, salt: u64) -> Option<()> {
    loop {
        at += batch(file.get_mut(at..)?, batch::checksum_seed(salt, at as u64))?;
    }
}

fn get<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn set(bytes: &mut [u8], at: usize, value: u32) -> Option<()> {
    bytes.get_mut(at..at + 4).map(|field| field.copy_from_slice(&value.to_le_bytes()))
}

fn envelope(file: &mut [u8], grown: i64) -> Option<()> {
    let len = u32::from_le_bytes(get(file, 12)?).wrapping_add(grown as u32);
    set(file, 12, len)?;
    let end = 16 + len as usize;
    set(file, end, crc32fast::hash(file.get(..end)?))
}

fn header_len(stored: &[u8]) -> Option<usize> {
    Some(usize::from(u16::from_le_bytes(get(stored, 6)?))).filter(|len| *len >= batch::FIXED_LEN)
}

/// Makes all that follows a batch's header its body.
pub(super) fn body_to_the_end(stored: &mut [u8]) -> Option<()> {
    set(stored, 8, stored.len().checked_sub(header_len(stored)?)? as u32)
}

/// Recomputes the checksums of the batch at the start of `stored`, and returns its length.
pub(super) fn batch(stored: &mut [u8], seed: u64) -> Option<usize> {
    let start = header_len(stored)?;
    let end = start + u32::from_le_bytes(get(stored, 8)?) as usize;
    let seal_header =
        |stored: &mut [u8]| set(stored, 0, short_checksum(stored.get(4..start)?, seed));
    seal_header(stored)?;
    if let Ok(header) = BatchHeader::decode(stored, seed)
        && header.codec == crate::Compression::None
    {
        let from = start + header.host_value_len.unwrap_or(0) as usize;
        records(stored.get_mut(from..end)?, header.count);
    }
    set(stored, 12, crc32fast::hash(stored.get(start..end)?))?;
    seal_header(stored).map(|()| end)
}

fn records(mut payload: &mut [u8], count: u32) -> Option<()> {
    (0..count).try_for_each(|_| {
        let record = payload.split_off_mut(..RecordLayout::read(payload).ok()?.len as usize)?;
        set(record, 0, short_checksum(&record[4..], 0))
    })
}

fn bucket(file: &mut [u8], header: &RunHeader, number: u64) -> Option<()> {
    let at = header.bucket_at(number) as usize;
    let (bytes, _) = header.read_bucket(file.get(at..)?).ok()?;
    let sum = header.bucket_sum(number, file.get(bytes.start as usize..bytes.end as usize)?);
    set(file, at + 4, sum)
}
