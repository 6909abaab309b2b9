//! Limits on time, so that a row ends soon however slow a contender is.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::BATCH;
use crate::contenders::Contender;
use crate::workload::{Digest, Key, Row};

/// A limit of so many seconds at full scale. It is never less than a tenth of that.
pub fn scaled(seconds: f64, scale: f64) -> Duration {
    Duration::from_secs_f64(seconds * scale.max(0.1))
}

/// Hands `work` a batch of rows at a time, until they end or `limit` has passed. Returns how many.
pub fn feed(
    rows: &[Row],
    limit: Duration,
    mut work: impl FnMut(&[Row]) -> Result<()>,
) -> Result<usize> {
    let (start, mut done) = (Instant::now(), 0);
    for batch in rows.chunks(BATCH) {
        work(batch)?;
        done += batch.len();
        if start.elapsed() >= limit {
            break;
        }
    }
    Ok(done)
}

/// Gets keys until they end or `limit` has passed, and looks at the clock once in each `stride`.
/// Returns how many, and their answers.
pub fn get(
    contender: &dyn Contender,
    keys: &[Key],
    stride: usize,
    limit: Duration,
) -> Result<(usize, Digest)> {
    let (start, mut asked) = (Instant::now(), 0);
    let in_time = keys.chunks(stride).take_while(|_| start.elapsed() < limit);
    let digest = contender.get(&mut in_time.inspect(|it| asked += it.len()).flatten().copied())?;
    Ok((asked, digest))
}
