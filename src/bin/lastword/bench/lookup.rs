//! A thread that looks keys up, and checks that no answer is older than what was acknowledged.

use lastword::Routing;

use super::Bench;
use super::schedule::{RateSchedule, WorkerStats};
use super::verifier::{decode_message, verification_error};
use crate::process::failure::Result;

pub(super) fn run(bench: &Bench, schedule: &RateSchedule) -> Result<WorkerStats> {
    let Bench { plan, topic, queues, workload, verifier, clock, .. } = bench;
    let (mut key, mut stats) = (vec![0; workload.key_size()], WorkerStats::new());
    let mut now = clock.now();
    // However short the run, the first lookup is made.
    while stats.count == 0 || !clock.is_stopped() {
        let (sequence, due) = schedule.take(now);
        let number = workload.key_of_lookup(sequence);
        workload.write_key(number, &mut key);
        if due > now && !clock.wait_until(due) {
            break;
        }
        let min_offset = verifier.min_offset(number);
        let found = match plan.topic.routing {
            Routing::Manual => queues[workload.shard_of(number)].get(&key)?,
            _ => topic.get(&key)?,
        };
        now = clock.now();
        stats.record(1, now.saturating_sub(due), now);
        stats.absent += u64::from(found.is_none());

        if let Some(message) = &found
            && decode_message(workload, message.as_ref())?.0 != number
        {
            return Err(verification_error(format!("key {number} has another key's message")));
        }
        verifier.check_lookup(number, min_offset, found.map(|message| message.offset()))?;
    }
    Ok(stats)
}
