//! The figures of a run. Their names here are their names in JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use super::plan::{LoadOptions, MessageShape};
use super::schedule::WorkerStats;

#[derive(Serialize)]
pub struct BenchReport {
    pub dir: String,
    pub interrupted: bool,
    pub load: LoadOptions,
    pub shape: MessageShape,
    pub queues: u32,
    pub settings: BTreeMap<&'static str, String>,
    pub append: AppendReport,
    pub consume: Option<WorkReport>,
    pub lookup: Option<WorkReport>,
    pub disk: DiskReport,
    pub compaction: Option<CompactReport>,
    pub check: Option<TableCheck>,
    pub memory: MemoryReport,
    pub timeline: Vec<TimelineSample>,
}

/// What the threads of one kind did.
#[derive(Serialize)]
pub struct WorkReport {
    pub count: u64,
    /// Offsets that were gone before a consumer came, or lookups of absent keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub absent: Option<u64>,
    pub seconds: f64,
    pub per_second: f64,
    /// Counts keys and values only.
    pub bytes_per_second: f64,
    pub latency_us: Option<Latency>,
}

#[derive(Serialize)]
pub struct AppendReport {
    #[serde(flatten)]
    pub work: WorkReport,
    pub unsent: u64,
    pub queues_written: u64,
    /// The time of the final sync, which the rate leaves out.
    pub flush_seconds: f64,
}

#[derive(Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

/// Disk use at the end of the load, before any explicit compaction.
#[derive(Serialize)]
pub struct DiskReport {
    /// The keys and values of all messages.
    pub appended_bytes: u64,
    /// What the device wrote meanwhile, for this and any other process.
    pub device_bytes: Option<u64>,
    /// Device bytes over appended bytes.
    pub write_amplification: Option<f64>,
    /// What background compaction wrote.
    pub rewritten_bytes: Option<u64>,
    /// The keys and values of the table.
    pub live_bytes: u64,
    pub bytes: u64,
    pub peak_bytes: u64,
    /// Bytes over live bytes.
    pub space_amplification: Option<f64>,
}

/// The explicit compaction.
#[derive(Serialize)]
pub struct CompactReport {
    pub seconds: f64,
    pub messages_removed: u64,
    pub rewritten_bytes: u64,
    pub disk_bytes: u64,
    pub space_amplification: Option<f64>,
}

/// The check of the final table.
#[derive(Serialize)]
pub struct TableCheck {
    pub rows: u64,
    pub seconds: f64,
}

#[derive(Default, Serialize)]
pub struct MemoryReport {
    pub peak_anonymous_bytes: Option<u64>,
    pub peak_resident_bytes: Option<u64>,
}

/// The run so far, at one moment.
#[derive(Clone, Copy, Default, Serialize)]
pub struct TimelineSample {
    pub seconds: f64,
    pub messages: u64,
    pub written_keys: u64,
    pub disk_bytes: u64,
    pub anonymous_bytes: Option<u64>,
}

pub fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole != 0).then(|| part as f64 / whole as f64)
}

pub fn per_second(amount: u64, seconds: f64) -> f64 {
    if seconds > 0.0 { amount as f64 / seconds } else { 0.0 }
}

impl WorkReport {
    /// `bytes` is how many bytes of keys and values the work moved.
    pub fn new(stats: &WorkerStats, bytes: u64) -> Self {
        let micros = |quantile| stats.latency.value_at_quantile(quantile) as f64 / 1000.0;
        let [p50, p90, p99, p999, max] = [0.5, 0.9, 0.99, 0.999, 1.0].map(micros);
        let seconds = stats.ended.as_secs_f64();
        Self {
            count: stats.count,
            absent: Some(stats.absent),
            seconds,
            per_second: per_second(stats.count, seconds),
            bytes_per_second: per_second(bytes, seconds),
            latency_us: (stats.count != 0).then_some(Latency { p50, p90, p99, p999, max }),
        }
    }
}
