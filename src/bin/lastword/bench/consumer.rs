//! A thread that follows its share of the queues, and checks every message.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Wake, Waker};

use lastword::{Queue, ReadOptions, Waiting};

use super::audit;
use super::load::Run;
use super::pace::Tally;
use super::workload::Stamp;
use crate::process::failure::Result;
use crate::process::interrupt::POLL;

/// Puts a queue in line to be read, so that following thousands costs nothing for the idle ones.
struct Bell {
    place: usize,
    line: Sender<usize>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // The line is gone only when its consumer is.
        _ = self.line.send(self.place);
    }
}

struct Follower<'a> {
    queue: &'a Queue,
    next: u64,
    bell: Waker,
    /// Rings the bell only while it is kept.
    arrival: Option<Waiting>,
}

pub fn run(run: &Run, place: usize) -> Result<Tally> {
    // With more consumers than queues, several read each.
    let shares = run.queues.len().min(run.load.consumers as usize);
    let queues = run.queues.iter().skip(place % shares).step_by(shares);
    let (line, ready) = mpsc::channel();
    let follow = |(place, queue)| {
        let bell = Waker::from(Arc::new(Bell { place, line: line.clone() }));
        Follower { queue, next: 0, bell, arrival: None }
    };
    let mut followers: Vec<_> = queues.enumerate().map(follow).collect();
    followers.iter_mut().for_each(Follower::listen);

    let mut tally = Tally::new()?;
    while !run.timer.is_stopped() {
        if let Ok(place) = ready.recv_timeout(POLL) {
            followers[place].read(run, &mut tally)?;
            followers[place].listen();
        }
    }
    for follower in &mut followers {
        let end = follower.queue.offsets()?.end;
        while follower.next < end && !run.interrupt.requested() {
            follower.read(run, &mut tally)?;
        }
    }
    Ok(tally)
}

impl Follower<'_> {
    fn listen(&mut self) {
        let arrival = Pin::new(self.arrival.insert(self.queue.arrival(self.next)));
        // An error counts as ready too: the read will report it.
        if arrival.poll(&mut Context::from_waker(&self.bell)).is_ready() {
            self.bell.wake_by_ref();
        }
    }

    fn read(&mut self, run: &Run, tally: &mut Tally) -> Result {
        let read = self.queue.read(self.next, ReadOptions::default())?;
        let (now, from) = (run.timer.now(), self.next);
        // Messages of one batch are equally late, so they are recorded together.
        let mut batch = None;
        let mut record = |batch: Option<(Stamp, u64)>| {
            batch.into_iter().for_each(|(stamp, count)| tally.record(count, stamp.age(now), now));
        };
        for message in &read {
            self.advance(message.offset(), message.offset() + 1)?;
            let stamp = audit::recognize(run.workload, message)?.1.of_batch();
            match &mut batch {
                Some((same, count)) if *same == stamp => *count += 1,
                _ => record(batch.replace((stamp, 1))),
            }
        }
        record(batch);
        self.advance(read.next_offset(), read.next_offset())?;
        tally.absent += self.next - from - read.len() as u64;
        Ok(())
    }

    /// Moves on to `next`, unless the read has gone back to an `offset` that was passed.
    #[inline]
    fn advance(&mut self, offset: u64, next: u64) -> Result {
        if offset < self.next {
            let (queue, passed) = (self.queue.number(), self.next);
            return Err(audit::wrong(format_args!(
                "queue {queue} went back from offset {passed} to {offset}"
            )));
        }
        self.next = next;
        Ok(())
    }
}
