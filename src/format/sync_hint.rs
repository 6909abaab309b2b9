//! A queue's `marks` file: a hint of how far it was synced and acknowledged. It is never synced.
//!
//! It may be old, torn or missing, but a hint that decodes was once true. It shows that the last
//! batch was synced, which no later batch can, and it tells a killed process from a power cut.
//!
//! ```text
//! 0 envelope around the hint | 128 acknowledged end 8 | its complement 8
//! 144 and 168: sum 4 | length 4 | sequence 8 | end 8
//! ```
//!
//! The last two say in turn how far the journal has the queue, so a torn write spares the other.

use super::wire::{Fixed, Put, Reader, wire_struct};
use super::{envelope, short_checksum};
use crate::disk::MountId;

const MAGIC: [u8; 4] = *b"LWmk";
/// An ignorable flag: the hint ends with a mount id, as `is a mount point 1 | id 8`.
const HAS_MOUNT: u32 = 1;
pub(crate) const FILE_NAME: &str = "marks";
/// The acknowledged end has a fixed position, because each unsynced append updates it.
pub(crate) const ACKNOWLEDGED_POS: u64 = 128;
pub(crate) const JOURNALED_POS: u64 = ACKNOWLEDGED_POS + 16;
pub(crate) const JOURNALED_LEN: usize = 24;
pub(crate) const FILE_LEN: u64 = JOURNALED_POS + 2 * JOURNALED_LEN as u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SyncHint {
    pub queue_id: u64,
    /// A generation of the manifest that was durable.
    pub generation: u64,
    /// The boot during which the file was written.
    pub boot_id: Option<u64>,
    /// The file's mount at that time.
    pub mount_id: Option<MountId>,
    /// An appended segment's sequence and synced length. All earlier ones are fully synced.
    pub synced: Option<(u64, u64)>,
    /// The synced end offset. It tells a repair where the queue ended if nothing else does.
    pub end: u64,
    pub high_watermark: u64,
}

wire_struct!(SyncHint {
    queue_id as Fixed, generation, boot_id as Fixed, synced, end, high_watermark,
} skip mount_id);

impl SyncHint {
    pub(crate) fn encode(&self) -> Vec<u8> {
        envelope::encode_with_flags(MAGIC, self.mount_id.map_or(0, |_| HAS_MOUNT), |out| {
            out.put(self);
            if let Some(mount @ (MountId::FileSystem(id) | MountId::Point(id))) = self.mount_id {
                out.push(matches!(mount, MountId::Point(_)).into());
                out.put_u64(id);
            }
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> super::DecodeResult<Self> {
        let (mut reader, features) = envelope::decode_with_flags(MAGIC, bytes)?;
        let mut hint: Self = reader.get()?;
        if features & HAS_MOUNT != 0 {
            let kind = if reader.flag()? { MountId::Point } else { MountId::FileSystem };
            hint.mount_id = Some(kind(reader.u64()?));
        }
        Ok(hint)
    }
}

#[inline]
pub(crate) fn encode_acknowledged(end: u64) -> [u8; 16] {
    (u128::from(!end) << 64 | u128::from(end)).to_le_bytes()
}

/// Reads the acknowledged end from the whole file.
pub(crate) fn decode_acknowledged(file: &[u8]) -> Option<u64> {
    let mut reader = Reader(file.get(ACKNOWLEDGED_POS as usize..)?);
    let end = reader.u64().ok()?;
    (reader.u64().ok()? == !end && end < super::OFFSET_LIMIT).then_some(end)
}

/// How far a sync of the journal has made a queue durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Journaled {
    /// An appended segment's sequence and length. All earlier ones are durable too.
    pub sequence: u64,
    pub len: u32,
    pub end: u64,
}

impl Journaled {
    #[inline]
    pub(crate) fn encode(&self, queue_id: u64) -> [u8; JOURNALED_LEN] {
        let mut bytes = [0; JOURNALED_LEN];
        bytes[4..8].copy_from_slice(&self.len.to_le_bytes());
        bytes[8..].copy_from_slice([self.sequence, self.end].map(u64::to_le_bytes).as_flattened());
        let sum = short_checksum(&bytes[4..], queue_id);
        bytes[..4].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    /// Reads the later of the two from the whole file.
    pub(crate) fn decode(file: &[u8], queue_id: u64) -> Option<Self> {
        let slots = file.get(JOURNALED_POS as usize..FILE_LEN as usize)?.as_chunks().0;
        let decode = |bytes: &[u8; JOURNALED_LEN]| {
            let mut reader = Reader(&bytes[4..]);
            let (len, sequence, end) = (reader.u32().ok()?, reader.u64().ok()?, reader.u64().ok()?);
            let slot = Self { sequence, len, end };
            (slot.encode(queue_id) == *bytes && sequence.max(end) < super::OFFSET_LIMIT)
                .then_some(slot)
        };
        slots.iter().filter_map(decode).max()
    }
}
