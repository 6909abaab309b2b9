//! A thread that appends batches as they fall due.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lastword::{NewMessage, Routing};

use super::load::Run;
use super::pace::Tally;
use super::workload::Stamp;
use crate::process::failure::Result;

/// One batch at a time, in memory that is used again for the next.
struct Batch {
    keys: Vec<u64>,
    bytes: Vec<u8>,
    /// Whether the engine must spread it over the queues.
    spread: bool,
}

pub fn run(run: &Run, place: usize) -> Result<Tally> {
    let (size, total) = (run.load.batch, run.load.messages.unwrap_or(u64::MAX));
    let deadline = run.load.duration().unwrap_or(Duration::MAX);
    let (mut batch, mut tally) = (Batch::new(run), Tally::new()?);
    let mut now = run.timer.now();
    while !run.timer.is_stopped() {
        let (turn, due) = run.batches.take(now);
        let count = total.saturating_sub(turn * size).min(size);
        if count == 0 || due.max(now) >= deadline {
            break;
        }
        batch.fill(run, turn, count as usize, due);
        if due > now && !run.timer.wait_until(due) {
            break;
        }
        batch.append(run, turn)?;
        now = run.timer.now();
        tally.record(count, now.saturating_sub(due), now);
        run.sent[place].store(tally.count, Relaxed);
    }
    Ok(tally)
}

impl Batch {
    fn new(run: &Run) -> Self {
        Self {
            keys: Vec::new(),
            bytes: vec![0; run.load.batch as usize * run.workload.message_size()],
            spread: run.queues.len() > 1 && run.topic.config().routing == Routing::Key,
        }
    }

    fn fill(&mut self, run: &Run, turn: u64, count: usize, due: Duration) {
        self.keys.clear();
        self.keys.extend(run.workload.keys_of_batch(turn).take(count));
        let messages = self.bytes.chunks_exact_mut(run.workload.message_size());
        for (place, (&key, message)) in self.keys.iter().zip(messages).enumerate() {
            run.workload.write_message(key, Stamp::new(due, place), message);
        }
    }

    fn append(&self, run: &Run, turn: u64) -> Result {
        let queue = &run.queues[run.workload.lane_of(turn)];
        let message = |place: usize| {
            let size = run.workload.message_size();
            let (key, value) = self.bytes[place * size..][..size].split_at(run.workload.key_size());
            NewMessage::new(key, value)
        };
        let all = || (0..self.keys.len()).map(message).collect::<Vec<_>>();
        let first = match (self.spread, self.keys.len()) {
            (false, 1) => queue.append(message(0))?,
            (false, _) => queue.append_batch(&all())?,
            (true, 1) => run.topic.append(message(0))?,
            (true, _) => {
                let places = run.topic.append_batch(&all())?;
                run.audit.acknowledge(&self.keys, places.iter().map(|place| place.offset));
                return Ok(());
            }
        };
        run.audit.acknowledge(&self.keys, first.offset..);
        Ok(())
    }
}
