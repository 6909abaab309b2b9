//! Whether a segment costs more in a queue that already has many.

use anyhow::{Result, ensure};
use lastword::TopicConfig;

use super::{BATCH, Bench, limit};
use crate::contenders::{Contender, Who, lastword::Lastword};
use crate::machine;
use crate::results::Measure::*;
use crate::workload::Digest;

/// About one batch of E, so that each batch has a segment of its own.
const SEGMENT_BYTES: u64 = 16 << 10;

pub fn run(bench: &mut Bench) -> Result<()> {
    let few = ((500.0 * bench.scale) as usize).max(10);
    let mut sizes = [(SegmentsFew, few), (SegmentsMany, few * 10)];
    sizes.rotate_left(bench.round % 2);
    for (measure, segments) in sizes {
        let seconds = cpu_to_write(bench, segments)?;
        bench.results.add(measure, Who::Lastword, seconds);
    }
    Ok(())
}

/// The processor time of all threads, from the first append until the background work is done and
/// the store is closed. It is infinite if the appends run out of time. The keys are distinct, so
/// that every segment stays.
fn cpu_to_write(bench: &Bench, segments: usize) -> Result<f64> {
    let workload = bench.e().filled((segments * BATCH) as u64, 0);
    let (rows, limit) = (workload.rows(), limit::scaled(120.0, bench.scale));
    let dir = bench.fresh(workload.bytes())?;
    let mut config = TopicConfig::default().queues(1);
    config.segment_bytes = SEGMENT_BYTES;
    let log = Lastword::create_with(dir.path(), config)?;
    let before = machine::cpu_seconds();
    let written = limit::feed(&rows, limit, |batch| log.append(batch))?;
    if written < rows.len() {
        eprintln!("  out of time after {} of {segments} segments", written / BATCH);
        return Ok(f64::INFINITY);
    }
    let oldest = log.get(&mut [rows[0].key].into_iter())?;
    machine::wait_until_idle(limit);
    log.store.close()?;
    let seconds = machine::cpu_seconds() - before;

    oldest.expect(Digest::of(&rows[..1]), "lastword")?;
    let log = Lastword::reopen(dir.path())?;
    log.read()?.expect_in_order(Digest::of(&rows), "lastword")?;
    let made = log.queues[0].stats()?.segments.len();
    ensure!(made >= segments, "lastword made {made} segments, not {segments}");
    Ok(seconds)
}
