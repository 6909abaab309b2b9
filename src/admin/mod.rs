//! Administration of a store's files.
//!
//! [`backup`](mod@backup) copies a store that is open, and [`staged`] keeps such a copy inside
//! the store. [`repair`] verifies and repairs one from its files alone, and [`segment_file`] lists
//! the batches of a single segment. [`progress`] reports on the long calls.

mod backup;
mod progress;
mod repair;
mod segment_file;
mod staged;

pub use backup::BackupReport;
pub(crate) use backup::{Replicas, backup, create_backup_dir};
pub use progress::Progress;
pub use repair::{ManifestRepair, QueueRepair, RepairMode, RepairReport, VerifyReport};
pub use segment_file::{BatchInfo, SegmentFile};
pub use staged::{StagedBackup, StagingDir};
