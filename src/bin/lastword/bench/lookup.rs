//! A thread that looks keys up, and checks that no answer is older than what was acknowledged.

use lastword::Routing;

use super::load::LoadRun;
use super::schedule::WorkerStats;
use super::verifier;
use crate::process::failure::Result;

pub fn run(run: &LoadRun) -> Result<WorkerStats> {
    let routing = run.topic.config().routing;
    let (mut key, mut stats) = (vec![0; run.workload.key_size()], WorkerStats::new()?);
    let mut now = run.clock.now();
    // However short the run, the first look-up is made.
    while stats.count == 0 || !run.clock.is_stopped() {
        let (sequence, due) = run.lookups.take(now);
        let number = run.workload.key_of_lookup(sequence);
        run.workload.write_key(number, &mut key);
        if due > now && !run.clock.wait_until(due) {
            break;
        }
        let min_offset = run.verifier.min_offset(number);
        let found = match routing {
            Routing::Manual => run.queues[run.workload.shard_of(number)].get(&key)?,
            _ => run.topic.get(&key)?,
        };
        now = run.clock.now();
        stats.record(1, now.saturating_sub(due), now);
        stats.absent += u64::from(found.is_none());

        if let Some(message) = &found
            && verifier::recognize(run.workload, message.as_ref())?.0 != number
        {
            return Err(verifier::wrong_answer(format_args!(
                "key {number} has another key's message"
            )));
        }
        run.verifier.check_lookup(number, min_offset, found.map(|message| message.offset()))?;
    }
    Ok(stats)
}
