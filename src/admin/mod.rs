//! Looking after a store's files: [`backup`], verify and [`repair`], and reading one [`segment_file`].

mod backup;
mod repair;
mod segment_file;

pub use backup::BackupReport;
pub(crate) use backup::backup;
pub use repair::{ManifestRepair, QueueRepair, RepairMode, RepairReport, VerifyReport};
pub use segment_file::{BatchInfo, SegmentFile};
