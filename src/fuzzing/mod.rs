//! The decoders, for the targets in `fuzz/`. It is built only under `--cfg fuzzing`.
//!
//! Each entry point makes the input's checksums right first, since a fuzzer cannot guess them, and
//! panics if a decoder breaks a promise.

mod reseal;

use std::cmp::Reverse;
use std::fmt::Debug;

use bytes::Bytes;

pub use reseal::reseal;

use crate::config::Compression;
use crate::format::DecodeError;
use crate::format::append_history::AppendHistory;
use crate::format::batch::BatchHeader;
use crate::format::batch_builder::{BatchAttributes, BatchBuilder, EncodedBatches};
use crate::format::catalog::{StoreFile, TopicFile};
use crate::format::envelope;
use crate::format::group::{GroupEdit, StoredGroup};
use crate::format::journal::{self, Frame, FrameBuilder};
use crate::format::key_run::{ENTRY_LEN, KeyEntry, RunHeader};
use crate::format::key_tree::{Block, OrderedHeader, child_of};
use crate::format::lineage;
use crate::format::manifest::Manifest;
use crate::format::offset_index::{self, OffsetIndexBuilder};
use crate::format::record::Record;
use crate::format::segment::{SegmentHeader, SegmentSummary};
use crate::format::shipment::{self, Shipment};
use crate::format::sync_hint::{self, SyncHint};
use crate::format::timeline::Timeline;
use crate::format::transaction_record::StateEdit;
use crate::format::wire::Put;

/// `content` as a small file of the kind `magic`.
pub fn frame(magic: [u8; 4], content: &[u8]) -> Vec<u8> {
    envelope::encode(magic, |out| out.extend_from_slice(content))
}

/// Decodes a batch, and checks that encoding its messages again changes none of them.
pub fn batch(input: &[u8]) {
    _ = (BatchHeader::decode(input, 0), Record::parse_verified(input));
    let mut stored = input.to_vec();
    reseal::body_to_the_end(&mut stored);
    reseal::batch(&mut stored, 0);
    let Ok((header, payload)) = open(&stored) else { return };
    OffsetIndexBuilder::empty(0).add(&header);
    AppendHistory::default().apply(&header, header.host_value(&stored[header.header_len.into()..]));

    let (mut builder, mut packed, mut entries) =
        (BatchBuilder::default(), EncodedBatches::default(), Vec::new());
    if header.for_each_entry(&payload, |entry| entries.push(entry)).is_err() || entries.is_empty() {
        return;
    }
    assert!(entries.is_sorted_by(|a, b| a.offset < b.offset));
    for entry in &entries {
        assert!((header.base..header.end()).contains(&entry.offset));
        _ = (entry.record.key(), entry.record.value(), entry.record.tag());
        entry.record.headers().for_each(drop);
        builder.add_existing(*entry, &mut packed);
    }
    let codec = [Compression::None, Compression::Lz4, Compression::Zstd][input.len() % 3];
    builder.finish(codec, BatchAttributes::default(), &mut packed);
    packed.write_headers(0, 0, 0);
    let mut expected = entries.iter().map(|entry| (entry.offset, entry.time, entry.record));
    let walked = open(&packed.bytes).and_then(|(header, payload)| {
        header.for_each_entry(&payload, |entry| {
            assert!(expected.next() == Some((entry.offset, entry.time, entry.record)))
        })
    });
    assert_eq!((walked, expected.next()), (Ok(()), None));
}

fn open(stored: &[u8]) -> Result<(BatchHeader, Bytes), DecodeError> {
    let header = BatchHeader::decode(stored, 0)?;
    let body = stored
        .get(header.header_len.into()..header.len() as usize)
        .ok_or(DecodeError::Truncated)?;
    header.check_body(body)?;
    Ok((header, header.payload(Bytes::copy_from_slice(body))?))
}

/// Decodes a frame of the journal, and checks that its entries make the same frame again.
pub fn journal_frame(input: &[u8]) {
    _ = Frame::decode(input, 0, 0);
    let Some((data_len, content)) = input.split_first() else { return };
    let (data, entries) = content.split_at(content.len().min((*data_len).into()));
    let stored = journal::raw_frame(data, entries);
    let Ok(frame) = Frame::decode(&stored, 0, 0) else { return };
    assert_eq!(frame.data, Some(data));
    let (mut builder, mut rest) = (FrameBuilder::default(), data);
    for entry in &frame.entries {
        builder
            .add(*entry)
            .copy_from_slice(rest.split_off(..entry.len as usize).unwrap_or_default());
    }
    builder.finish(7, 8, |bytes| {
        assert_eq!(Frame::stated_len(bytes, 7), Ok(bytes.len()));
        let again = Frame::decode(bytes, 7, 8).map(|again| (again.entries, again.data));
        assert_eq!(again, Ok((frame.entries.clone(), frame.data)));
    });
}

/// Decodes the kind of file that the first byte picks.
pub fn file(input: &[u8]) {
    let Some((kind, content)) = input.split_first() else { return };
    match kind % 15 {
        0 => round_trip(*b"LWsg", content, SegmentHeader::decode, SegmentHeader::encode),
        1 => round_trip(*b"LWqm", content, Manifest::decode, Manifest::encode),
        2 => round_trip(*b"LWtp", content, TopicFile::decode, TopicFile::encode),
        3 => round_trip(*b"LWst", content, StoreFile::decode, StoreFile::encode),
        4 => {
            round_trip(*b"LWmk", content, SyncHint::decode, SyncHint::encode);
            sync_hint::decode_acknowledged(content);
        }
        5 => {
            let summary = SegmentSummary {
                len: 127,
                end: 1 << 40,
                messages: 100,
                ..SegmentSummary::empty(0)
            };
            let decode = |bytes: &[u8]| offset_index::decode(bytes, 0, &summary);
            round_trip(*b"LWix", content, decode, |all| offset_index::encode(0, summary.len, all));
        }
        6 => key_run(content),
        7 => round_trip(*b"LWln", content, lineage::decode, |(id, all)| lineage::encode(*id, all)),
        8 => {
            let import = |bytes: &[u8]| {
                StoredGroup::import(bytes)
                    .map(|(name, group, clock)| (name.to_owned(), group, clock))
            };
            round_trip(*b"LWgx", content, import, |(name, group, clock)| {
                group.export(name, *clock)
            });
        }
        9 => {
            let (key, value) = content.split_at(content.len().min(8));
            _ = GroupEdit::decode(key, &frame(*b"LWgr", value));
        }
        10 => round_trip(*b"LWtl", content, Timeline::decode, Timeline::encode),
        11 => round_trip(*b"LWjn", content, journal::decode_manifest, |it| {
            journal::encode_manifest(it)
        }),
        12 => manifest_with_edit(content),
        13 => transaction_record(content),
        _ => shipment(content),
    }
}

/// Whatever decodes must encode to bytes that decode to an equal value.
fn round_trip<T: PartialEq + Debug>(
    magic: [u8; 4],
    content: &[u8],
    decode: impl Fn(&[u8]) -> Result<T, DecodeError>,
    encode: impl Fn(&T) -> Vec<u8>,
) {
    _ = decode(content);
    if let Ok(decoded) = decode(&frame(magic, content)) {
        assert_eq!(decode(&encode(&decoded)), Ok(decoded));
    }
}

/// The first two bytes are its key.
fn transaction_record(content: &[u8]) {
    let (key, value) = content.split_at(content.len().min(2));
    let encode = |edit: &StateEdit| edit.encode().1.unwrap_or_default();
    round_trip(*b"LWtx", value, |bytes| StateEdit::decode(key, bytes), encode);
}

/// The first byte says where the snapshot ends and the edit begins.
fn manifest_with_edit(content: &[u8]) {
    let Some((len, content)) = content.split_first() else { return };
    let (snapshot, edit) = content.split_at(content.len().min((*len).into()));
    for edit in [&frame(*b"LWqe", edit), edit] {
        if let Ok(decoded) = Manifest::decode(&[&frame(*b"LWqm", snapshot), edit].concat()) {
            assert_eq!(Manifest::decode(&decoded.encode()), Ok(decoded));
        }
    }
}

/// The first byte says where the fetch header ends and the batches begin.
fn shipment(content: &[u8]) {
    let Some((label_len, content)) = content.split_first() else { return };
    let (label, batches) = content.split_at(content.len().min((*label_len).into()));
    let mut bytes = envelope::encode(shipment::MAGIC, |out| {
        out.put_varint(batches.len() as u64);
        out.extend_from_slice(label);
    });
    let (salt, from) = (shipment::salt(&bytes), bytes.len());
    bytes.extend_from_slice(batches);
    reseal::batches(&mut bytes, from, salt);
    if let Ok(shipment) = Shipment::from_bytes(&bytes) {
        let bytes = shipment.to_bytes();
        assert_eq!(Shipment::from_bytes(&bytes).ok().map(|again| again.to_bytes()), Some(bytes));
    }
}

fn key_tree(content: &[u8]) {
    round_trip(*b"LWko", content, OrderedHeader::decode, OrderedHeader::encode);
    let Ok(block) = Block::decode([&[0; 4], content].concat().into(), |_| 0) else { return };
    for index in 0..block.count() {
        let (key, child) =
            ([block.prefix(), block.suffix(index)].concat(), child_of(block.item(index)));
        assert!(block.count_before((&key, Reverse(child.start))) <= block.count());
    }
}

fn key_run(content: &[u8]) {
    key_tree(content);
    round_trip(*b"LWky", content, RunHeader::decode, RunHeader::encode);
    let Ok(header) = RunHeader::decode(&frame(*b"LWky", content)) else { return };
    for chunk in content.as_chunks::<ENTRY_LEN>().0 {
        if let Ok((bytes, _)) = header.read_bucket(chunk) {
            assert!(bytes.start <= bytes.end && bytes.end <= header.entries_end());
        }
        let entry = KeyEntry::unpack(u128::from_le_bytes(*chunk), header.base);
        assert!(header.bucket_of(entry.hash) < header.buckets);
    }
}
