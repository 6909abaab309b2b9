//! The figures of a run. Their names here are their names in JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use super::pace::Tally;
use super::plan::{Load, Shape};

#[derive(Serialize)]
pub struct Report {
    pub dir: String,
    pub interrupted: bool,
    pub load: Load,
    pub shape: Shape,
    pub queues: u32,
    pub settings: BTreeMap<&'static str, String>,
    pub append: Appends,
    pub consume: Option<Work>,
    pub lookup: Option<Work>,
    pub disk: Disk,
    pub compaction: Option<Compaction>,
    pub check: Option<Check>,
    pub memory: Memory,
    pub timeline: Vec<Sample>,
}

/// What the threads of one kind did.
#[derive(Serialize)]
pub struct Work {
    pub count: u64,
    /// Offsets that were gone before a consumer came, or look-ups of absent keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub absent: Option<u64>,
    pub seconds: f64,
    pub per_second: f64,
    /// Of keys and values.
    pub bytes_per_second: f64,
    pub latency_us: Option<Latency>,
}

#[derive(Serialize)]
pub struct Appends {
    #[serde(flatten)]
    pub work: Work,
    pub unsent: u64,
    pub queues_written: u64,
    /// The sync of what was left unsynced, which the rate leaves out.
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

/// How the store stood at the end of the load, before any explicit compaction.
#[derive(Serialize)]
pub struct Disk {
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
pub struct Compaction {
    pub seconds: f64,
    pub messages_removed: u64,
    pub rewritten_bytes: u64,
    pub disk_bytes: u64,
    pub space_amplification: Option<f64>,
}

/// The check of the final table.
#[derive(Serialize)]
pub struct Check {
    pub rows: u64,
    pub seconds: f64,
}

#[derive(Default, Serialize)]
pub struct Memory {
    pub peak_anonymous_bytes: Option<u64>,
    pub peak_resident_bytes: Option<u64>,
}

/// The run so far, at one moment.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Sample {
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

impl Work {
    /// `bytes` is how many bytes of keys and values the work moved.
    pub fn new(tally: &Tally, bytes: u64) -> Self {
        let micros = |quantile| tally.latency.value_at_quantile(quantile) as f64 / 1000.0;
        let [p50, p90, p99, p999, max] = [0.5, 0.9, 0.99, 0.999, 1.0].map(micros);
        let seconds = tally.ended.as_secs_f64();
        Self {
            count: tally.count,
            absent: Some(tally.absent),
            seconds,
            per_second: per_second(tally.count, seconds),
            bytes_per_second: per_second(bytes, seconds),
            latency_us: (tally.count != 0).then_some(Latency { p50, p90, p99, p999, max }),
        }
    }
}
