//! A thread that appends batches as they fall due.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lastword::{NewMessage, Routing};

use super::Bench;
use super::schedule::{RateSchedule, WorkerStats};
use super::workload::SendStamp;
use crate::process::failure::Result;

/// Keeps `sent` at the number of its messages that were acknowledged.
pub(super) fn run(bench: &Bench, batches: &RateSchedule, sent: &AtomicU64) -> Result<WorkerStats> {
    let Bench { plan, workload, clock, .. } = bench;
    let (size, total) = (plan.load.batch, plan.load.messages.unwrap_or(u64::MAX));
    let deadline = plan.load.duration().unwrap_or(Duration::MAX);
    let (mut keys, mut bytes) = (Vec::new(), vec![0; size as usize * workload.message_size()]);
    let (mut stats, mut now) = (WorkerStats::new(), clock.now());
    while !clock.is_stopped() {
        let (sequence, due) = batches.take(now);
        let count = total.saturating_sub(sequence * size).min(size);
        if count == 0 || due.max(now) >= deadline {
            break;
        }
        keys.clear();
        keys.extend(workload.keys_of_batch(sequence).take(count as usize));
        let messages = bytes.chunks_exact_mut(workload.message_size());
        for (index, (&key, message)) in keys.iter().zip(messages).enumerate() {
            workload.write_message(key, SendStamp::new(due, index), message);
        }
        if due > now && !clock.wait_until(due) {
            break;
        }
        append(bench, sequence, &keys, &bytes)?;
        now = clock.now();
        stats.record(count, now.saturating_sub(due), now);
        sent.store(stats.count, Ordering::Relaxed);
    }
    Ok(stats)
}

/// Appends batch number `sequence`. `bytes` holds the message of each of `keys`, end to end.
fn append(bench: &Bench, sequence: u64, keys: &[u64], bytes: &[u8]) -> Result {
    let Bench { plan, topic, queues, workload, verifier, .. } = bench;
    let (queue, size) = (&queues[workload.shard_of(sequence)], workload.message_size());
    let message = |index: usize| {
        let (key, value) = bytes[index * size..][..size].split_at(workload.key_size());
        NewMessage::new(key, value)
    };
    let all = || (0..keys.len()).map(message).collect::<Vec<_>>();
    let route_by_key = queues.len() > 1 && plan.topic.routing == Routing::Key;
    let first = match (route_by_key, keys.len()) {
        (false, 1) => queue.append(message(0))?,
        (false, _) => queue.append_batch(&all())?,
        (true, 1) => topic.append(message(0))?,
        (true, _) => {
            verifier.acknowledge(keys, topic.append_batch(&all())?.iter().map(|it| it.offset));
            return Ok(());
        }
    };
    verifier.acknowledge(keys, first.offset..);
    Ok(())
}
