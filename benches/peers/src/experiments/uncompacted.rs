//! Logs that still hold every message, for the rows that time reading or compacting all of them.
//! No row times these loads.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::load;
use crate::contenders::{Contender, Setup, lastword::Lastword};
use crate::machine::timed;
use crate::workload::Workload;

/// Leaves a closed store to be read with the compactor running. As for any reader that must see
/// every message, `min.compaction.lag.ms` keeps them.
pub fn load_to_read(dir: &Path, workload: &Workload, queues: u32) -> Result<()> {
    let log = Lastword::create(dir, Setup { queues, ..Setup::buffered(*workload) })?;
    log.set_compaction_lag(Duration::from_secs(24 * 60 * 60))?;
    load(&log, workload)?;
    Ok(log.store.close()?)
}

/// The compactor is paused, or it would do much of the work before the clock starts.
pub fn load_to_compact(dir: &Path, workload: &Workload) -> Result<Lastword> {
    let log = Lastword::create(dir, Setup::buffered(*workload))?;
    log.store.pause_compaction();
    load(&log, workload)?;
    log.store.close()?;
    Lastword::reopen_paused(dir)
}

/// The seconds to compact what [`load_to_read`] left. The compactor is paused meanwhile, for the
/// reason that [`load_to_compact`] gives.
pub fn time_compaction(log: &mut Lastword, workload: &Workload) -> Result<f64> {
    log.store.pause_compaction();
    log.set_compaction_lag(Duration::ZERO)?;
    ensure!(log.messages()? == workload.messages, "the log was compacted before the clock started");
    let (seconds, ()) = timed(|| log.compact())?;
    log.store.resume_compaction();
    Ok(seconds)
}
