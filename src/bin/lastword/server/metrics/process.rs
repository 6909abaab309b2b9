//! The metrics of the process, and of its memory budget.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Page;
use crate::process::usage::Usage;
use crate::server::memory::{MemoryBudget, Pool};

pub fn encode(page: &mut Page, started: SystemTime) -> fmt::Result {
    let (usage, started) = (Usage::now(), started.duration_since(UNIX_EPOCH).unwrap_or_default());
    page.gauges("build_info", "Always 1.", [([("version", env!("CARGO_PKG_VERSION"))], 1)])?;
    page.gauge("start_time_seconds", "When it began to serve, since 1970.", started.as_secs())?;
    page.gauge("process_resident_bytes", "Mapped segments included.", usage.resident_bytes)?;
    page.gauge("process_anonymous_bytes", "Resident, and of no file.", usage.anonymous_bytes)?;
    page.gauge("process_open_files", "Descriptors, sockets included.", usage.open_files)?;
    page.gauge("process_max_open_files", "The limit on descriptors.", usage.max_open_files)
}

pub fn encode_budget(page: &mut Page, budget: &MemoryBudget) -> fmt::Result {
    let each = |figure: fn(&Pool) -> usize| {
        budget.pools().map(|(name, pool)| ([("pool", name)], figure(pool) as u64))
    };
    let total = |figure| each(figure).iter().map(|(_, value)| value).sum::<u64>();
    page.gauge("memory_limit_bytes", "--max-memory-bytes.", total(Pool::limit_bytes))?;
    page.gauge("memory_bytes", "In use of --max-memory-bytes.", total(Pool::used_bytes))?;
    page.gauge("memory_waiters", "Requests that wait for memory.", total(Pool::waiter_count))?;
    page.gauges("memory_pool_limit_bytes", "The pool's share.", each(Pool::limit_bytes))?;
    page.gauges("memory_pool_bytes", "In use of the pool's share.", each(Pool::used_bytes))
}
