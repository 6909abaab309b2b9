//! Whether the compactor keeps up with many writers on thousands of synced queues.
//!
//! Routing is manual and each batch goes to one queue, which is how writers make garbage fastest.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lastword::{Routing, TopicConfig};

use super::{BATCH, Bench};
use crate::contenders::{Contender, Who, lastword::Lastword};
use crate::machine::{self, MIB};
use crate::results::Measure::*;
use crate::workload::{Digest, Row, Workload, mix};

const QUEUES: usize = 5000;
const WRITERS: usize = 16;
const SECONDS: f64 = 90.0;

/// A queue is given so many different batches, over and over.
const BATCHES: usize = 4;

struct Sample {
    seconds: f64,
    messages: u64,
    mib: f64,
}

/// Only the duration goes with the scale. The table is always all of E's.
pub fn run(bench: &mut Bench) -> Result<()> {
    let (workload, time) = (Workload::e(1.0), (SECONDS * bench.scale).max(1.0));
    let shares: Vec<_> = (0..QUEUES).map(|queue| share(&workload, queue)).collect();
    let dir = bench.fresh(bench.e().bytes())?;
    let config = TopicConfig::default().queues(QUEUES as u32).routing(Routing::Manual);
    let log = Lastword::create_with(dir.path(), config)?;

    let batches: Vec<_> = (0..QUEUES).map(|_| AtomicU64::new(0)).collect();
    let (start, time) = (Instant::now(), Duration::from_secs_f64(time));
    // Each queue has one writer, so that what it holds does not depend on the writers' order.
    let write = |writer: usize| {
        let own: Vec<_> = (writer..QUEUES).step_by(WRITERS).collect();
        for turn in (writer as u64..).step_by(WRITERS).take_while(|_| start.elapsed() < time) {
            let queue = own[mix(turn) as usize % own.len()];
            log.append_to(queue, batch(&shares[queue], batches[queue].load(Ordering::Relaxed)))?;
            batches[queue].fetch_add(1, Ordering::Relaxed);
        }
        anyhow::Ok(())
    };
    let samples = std::thread::scope(|scope| {
        let writers: Vec<_> = (0..WRITERS).map(|it| scope.spawn(move || write(it))).collect();
        let samples = sample(dir.path(), &batches, start, time);
        writers.into_iter().try_for_each(|it| it.join().ok().context("a writer panicked")?)?;
        samples
    })?;
    check(&log, &shares, batches.into_iter().map(AtomicU64::into_inner))?;
    report(bench, &samples);
    Ok(())
}

/// The rows of one queue, whose keys are drawn from its part of the table.
fn share(workload: &Workload, queue: usize) -> Vec<Row> {
    let (keys, len) = (workload.keys / QUEUES as u64, (BATCHES * BATCH) as u64);
    let row = |number| {
        let key = workload.key(queue as u64 * keys + mix(number) % keys);
        Row { key, ..workload.row(number) }
    };
    (queue as u64 * len..).take(len as usize).map(row).collect()
}

fn batch(share: &[Row], number: u64) -> &[Row] {
    &share[number as usize % BATCHES * BATCH..][..BATCH]
}

/// Samples at even intervals. Each walks all the files, so there is at most about one a second.
fn sample(
    dir: &Path,
    batches: &[AtomicU64],
    start: Instant,
    time: Duration,
) -> Result<Vec<Sample>> {
    let count = 3 * (time.as_secs() as u32 / 3).clamp(1, 10);
    let take = |number| {
        std::thread::sleep((time * number / count).saturating_sub(start.elapsed()));
        let seconds = start.elapsed().min(time).as_secs_f64();
        let messages = batches.iter().map(|it| it.load(Ordering::Relaxed) * BATCH as u64).sum();
        let mib = machine::disk_allocated(dir)? as f64 / MIB;
        eprintln!("  {seconds:>6.1} s {messages:>11} messages {mib:>8.0} MiB");
        Ok(Sample { seconds, messages, mib })
    };
    (1..=count).map(take).collect()
}

fn check(log: &Lastword, shares: &[Vec<Row>], batches: impl Iterator<Item = u64>) -> Result<()> {
    let mut latest = HashMap::new();
    for ((queue, share), count) in log.queues.iter().zip(shares).zip(batches) {
        let (end, right) = (queue.offsets()?.end, count * BATCH as u64);
        ensure!(end == right, "queue {} ends at {end}, not {right}", queue.number());
        let last = (count.saturating_sub(BATCHES as u64)..count).flat_map(|it| batch(share, it));
        latest.extend(last.map(|row| (&*row.key, row)));
    }
    log.scan()?.expect(Digest::of(latest.into_values()), "lastword")
}

/// The late rate shows whether disk use levelled off only because the writers were held up.
fn report(bench: &mut Bench, samples: &[Sample]) {
    let third = samples.len() / 3;
    let (middle, last) = samples[third..].split_at(third);
    let (from, end) = (&middle[third - 1], &last[third - 1]);
    let total = |samples: &[Sample]| samples.iter().map(|it| it.mib).sum::<f64>();
    let mut add = |measure, value| bench.results.add(measure, Who::Lastword, value);
    add(CrowdRate, end.messages as f64 / end.seconds / 1e3);
    if from.seconds < end.seconds {
        let messages = (end.messages - from.messages) as f64;
        add(CrowdRateLate, messages / (end.seconds - from.seconds) / 1e3);
    }
    add(CrowdPeak, samples.iter().map(|it| it.mib).fold(0.0, f64::max));
    add(CrowdGrowth, total(last) / total(middle));
}
