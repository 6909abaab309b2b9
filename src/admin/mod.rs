//! Administration of a store's files.
//!
//! [`backup`](mod@backup) copies a store that is open. [`repair`] verifies and repairs one from its
//! files alone, and [`segment_file`] lists the batches of a single segment.

mod backup;
mod repair;
mod segment_file;

pub use backup::BackupReport;
pub(crate) use backup::backup;
pub use repair::{ManifestRepair, QueueRepair, RepairMode, RepairReport, VerifyReport};
pub use segment_file::{BatchInfo, SegmentFile};
