//! The `status` file, in which the writing process tells others the state of its compaction.
//!
//! It is valid only while that process lives, so it is not part of the stored format.
//!
//! ```text
//! envelope around: paused | list of queues being compacted | list of reports
//! report: queue 8 | pinned | [compacted to] [obsolete since] [kind, text, [file, [offsets]]]
//! ```

use std::collections::{BTreeMap, BTreeSet};

use super::wire::{Put, Reader, Unbounded, Wire, wire_struct, wire_value};
use super::{DecodeResult, envelope};
use crate::error::{Damage, Error, ErrorDetail, ErrorKind};

const MAGIC: [u8; 4] = *b"LWss";
pub(crate) const FILE_NAME: &str = "status";
/// Reports that do not fit in this length are left out.
pub(crate) const FILE_LEN: usize = 32 << 10;
/// The limit on the list of compacting queues, which leaves most of the file for the reports.
const MAX_COMPACTING: usize = 1024;
/// The error kinds, by their stored numbers. Any other kind is stored as the first.
const KINDS: [ErrorKind; 6] = [
    ErrorKind::Io,
    ErrorKind::Damaged,
    ErrorKind::DiskFull,
    ErrorKind::QueueFailed,
    ErrorKind::Unsupported,
    ErrorKind::Panicked,
];

/// Queues are named by their random ids.
#[derive(Default)]
pub(crate) struct WriterStatus {
    pub paused: bool,
    pub compacting: BTreeSet<u64>,
    pub queues: BTreeMap<u64, QueueReport>,
}

/// What is delaying one queue's compaction.
#[derive(Clone, Default)]
pub(crate) struct QueueReport {
    /// Whether a snapshot of it is open.
    pub pinned: bool,
    /// If obsolete segments are still on disk, the `fully_compacted_to` watermark that counts them.
    pub fully_compacted_to: Option<u64>,
    /// The append time since which values in those obsolete segments may have been superseded.
    pub obsolete_since: Option<u64>,
    pub error: Option<Error>,
}

impl QueueReport {
    pub(crate) fn is_empty(&self) -> bool {
        !self.pinned && self.fully_compacted_to.is_none() && self.error.is_none()
    }
}

impl WriterStatus {
    /// Encodes at most [`FILE_LEN`] bytes. Reports with an error go in first.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut reports: Vec<_> = self.queues.iter().collect();
        reports.sort_by_key(|(_, report)| report.error.is_none());
        envelope::encode(MAGIC, |out| {
            out.put_varint(self.paused.into());
            out.put_list(self.compacting.iter().copied().take(MAX_COMPACTING), Put::put_u64);
            // Leave room for the count of reports and for the envelope's checksum.
            let mut left = FILE_LEN - out.len() - 8;
            let fitting = reports.iter().map_while(|(queue, report)| {
                let mut bytes = queue.to_le_bytes().to_vec();
                bytes.put(*report);
                left = left.checked_sub(bytes.len())?;
                Some(bytes)
            });
            out.put_list(fitting.collect::<Vec<_>>(), Extend::extend);
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        let mut reader = envelope::decode(MAGIC, bytes)?;
        Ok(Self {
            paused: reader.flag()?,
            compacting: reader.list(Reader::u64)?,
            queues: reader.list(|reader| Ok((reader.u64()?, reader.get()?)))?,
        })
    }
}

wire_struct!(QueueReport {
    pinned, fully_compacted_to as Unbounded, obsolete_since as Unbounded, error,
});

wire_value!(
    Damage,
    |out, damage| {
        out.put_bytes(damage.file.to_string_lossy().as_bytes());
        Wire::<Unbounded>::write(&damage.offsets, out)
    },
    |reader| Ok(Self { file: reader.text()?.into(), offsets: Wire::<Unbounded>::read(reader)? })
);

wire_value!(
    Error,
    |out, error| {
        out.put_varint(KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or(0) as u64);
        out.put(&(error.to_string(), error.damage().cloned()))
    },
    |reader| {
        let kind = KINDS.get(reader.number::<usize>()?).unwrap_or(&KINDS[0]);
        let (text, damage): (String, Option<Damage>) = reader.get()?;
        Ok(Self::new(*kind, text)
            .with_detail(damage.map_or(ErrorDetail::None, ErrorDetail::Damage)))
    }
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_status_is_cut_to_the_file_and_keeps_errors_first() {
        let pinned =
            QueueReport { pinned: true, fully_compacted_to: Some(7), ..QueueReport::default() };
        let mut status = WriterStatus {
            paused: true,
            compacting: (0..10_000).collect(),
            queues: (0..10_000).map(|queue| (queue, pinned.clone())).collect(),
        };
        let damage = Damage { file: "a.seg".into(), offsets: Some(3..u64::MAX) };
        let error =
            Error::new(ErrorKind::Damaged, "why").with_detail(ErrorDetail::Damage(damage.clone()));
        status
            .queues
            .insert(u64::MAX, QueueReport { error: Some(error), ..QueueReport::default() });

        let bytes = status.encode();
        assert!((FILE_LEN - 100..=FILE_LEN).contains(&bytes.len()));
        let read = WriterStatus::decode(&bytes).unwrap();
        let error = read.queues[&u64::MAX].error.as_ref().unwrap();
        assert_eq!((error.kind(), error.damage()), (ErrorKind::Damaged, Some(&damage)));
        assert_eq!((read.paused, read.queues[&0].fully_compacted_to), (true, Some(7)));
    }
}
