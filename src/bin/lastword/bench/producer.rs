//! A thread that appends batches as they fall due.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lastword::{NewMessage, Routing};

use super::load::LoadRun;
use super::schedule::WorkerStats;
use super::workload::SendStamp;
use crate::process::failure::Result;

/// The buffers of one batch, which are reused for the next.
struct ProducerBatch {
    keys: Vec<u64>,
    bytes: Vec<u8>,
    /// Whether the engine routes each message by its key, instead of all going to one queue.
    route_by_key: bool,
}

pub fn run(run: &LoadRun, index: usize) -> Result<WorkerStats> {
    let (size, total) = (run.load.batch, run.load.messages.unwrap_or(u64::MAX));
    let deadline = run.load.duration().unwrap_or(Duration::MAX);
    let (mut batch, mut stats) = (ProducerBatch::new(run), WorkerStats::new()?);
    let mut now = run.clock.now();
    while !run.clock.is_stopped() {
        let (sequence, due) = run.batches.take(now);
        let count = total.saturating_sub(sequence * size).min(size);
        if count == 0 || due.max(now) >= deadline {
            break;
        }
        batch.fill(run, sequence, count as usize, due);
        if due > now && !run.clock.wait_until(due) {
            break;
        }
        batch.append(run, sequence)?;
        now = run.clock.now();
        stats.record(count, now.saturating_sub(due), now);
        run.sent[index].store(stats.count, Relaxed);
    }
    Ok(stats)
}

impl ProducerBatch {
    fn new(run: &LoadRun) -> Self {
        Self {
            keys: Vec::new(),
            bytes: vec![0; run.load.batch as usize * run.workload.message_size()],
            route_by_key: run.queues.len() > 1 && run.topic.config().routing == Routing::Key,
        }
    }

    fn fill(&mut self, run: &LoadRun, sequence: u64, count: usize, due: Duration) {
        self.keys.clear();
        self.keys.extend(run.workload.keys_of_batch(sequence).take(count));
        let messages = self.bytes.chunks_exact_mut(run.workload.message_size());
        for (index, (&key, message)) in self.keys.iter().zip(messages).enumerate() {
            run.workload.write_message(key, SendStamp::new(due, index), message);
        }
    }

    fn append(&self, run: &LoadRun, sequence: u64) -> Result {
        let queue = &run.queues[run.workload.shard_of(sequence)];
        let message = |index: usize| {
            let size = run.workload.message_size();
            let (key, value) = self.bytes[index * size..][..size].split_at(run.workload.key_size());
            NewMessage::new(key, value)
        };
        let all = || (0..self.keys.len()).map(message).collect::<Vec<_>>();
        let first = match (self.route_by_key, self.keys.len()) {
            (false, 1) => queue.append(message(0))?,
            (false, _) => queue.append_batch(&all())?,
            (true, 1) => run.topic.append(message(0))?,
            (true, _) => {
                let appended = run.topic.append_batch(&all())?;
                run.verifier.acknowledge(&self.keys, appended.iter().map(|it| it.offset));
                return Ok(());
            }
        };
        run.verifier.acknowledge(&self.keys, first.offset..);
        Ok(())
    }
}
