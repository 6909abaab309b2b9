//! A thread that follows its share of the queues, and checks every message.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use crossbeam_channel::{Sender, unbounded};
use lastword::{Queue, ReadOptions, Waiting};

use super::Bench;
use super::schedule::WorkerStats;
use super::verifier::{decode_message, verification_error};
use crate::process::failure::Result;
use crate::process::interrupt::POLL;

/// Marks a queue as ready to read, so that idle queues cost nothing even among thousands.
struct QueueWaker {
    index: usize,
    ready_sender: Sender<usize>,
}

impl Wake for QueueWaker {
    fn wake(self: Arc<Self>) {
        // This fails only after the consumer has ended.
        _ = self.ready_sender.send(self.index);
    }
}

struct QueueCursor<'a> {
    queue: &'a Queue,
    next: u64,
    waker: Waker,
    /// Dropping this future would unregister the waker.
    arrival: Option<Waiting>,
}

pub(super) fn run(bench: &Bench, index: usize) -> Result<WorkerStats> {
    // With more consumers than queues, several read each.
    let shares = bench.queues.len().min(bench.plan.load.consumers as usize);
    let queues = bench.queues.iter().skip(index % shares).step_by(shares);
    let (ready_sender, ready) = unbounded();
    let follow = |(index, queue)| {
        let waker = Waker::from(Arc::new(QueueWaker { index, ready_sender: ready_sender.clone() }));
        QueueCursor { queue, next: 0, waker, arrival: None }
    };
    let mut cursors: Vec<_> = queues.enumerate().map(follow).collect();
    cursors.iter_mut().for_each(QueueCursor::register_waker);

    let mut stats = WorkerStats::new();
    while !bench.clock.is_stopped() {
        if let Ok(index) = ready.recv_timeout(POLL) {
            cursors[index].read(bench, &mut stats)?;
            cursors[index].register_waker();
        }
    }
    for cursor in &mut cursors {
        let end = cursor.queue.offsets()?.end;
        while cursor.next < end && !bench.interrupt.requested() {
            cursor.read(bench, &mut stats)?;
        }
    }
    Ok(stats)
}

impl QueueCursor<'_> {
    fn register_waker(&mut self) {
        let arrival = Pin::new(self.arrival.insert(self.queue.arrival(self.next)));
        // An error counts as ready too: the read will report it.
        if arrival.poll(&mut Context::from_waker(&self.waker)).is_ready() {
            self.waker.wake_by_ref();
        }
    }

    fn read(&mut self, bench: &Bench, stats: &mut WorkerStats) -> Result {
        let read = self.queue.read(self.next, ReadOptions::default())?;
        let (now, from) = (bench.clock.now(), self.next);
        let mut stamps = Vec::with_capacity(read.len());
        for message in &read {
            self.advance(message.offset(), message.offset() + 1)?;
            stamps.push(decode_message(&bench.workload, message)?.1.batch_start());
        }
        // Messages of one batch are equally late, so they are recorded together.
        for batch in stamps.chunk_by(PartialEq::eq) {
            stats.record(batch.len() as u64, batch[0].age(now), now);
        }
        self.advance(read.next_offset(), read.next_offset())?;
        stats.absent += self.next - from - read.len() as u64;
        Ok(())
    }

    /// Moves on to `next`. Fails if the read went back to an `offset` that was already passed.
    #[inline]
    fn advance(&mut self, offset: u64, next: u64) -> Result {
        if offset < self.next {
            let (queue, passed) = (self.queue.number(), self.next);
            let what = format!("queue {queue} went back from offset {passed} to {offset}");
            return Err(verification_error(what));
        }
        self.next = next;
        Ok(())
    }
}
