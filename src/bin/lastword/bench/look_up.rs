//! A thread that looks keys up, and checks that no answer is older than what was acknowledged.

use lastword::Routing;

use super::audit;
use super::load::Run;
use super::pace::Tally;
use crate::process::failure::Result;

pub fn run(run: &Run) -> Result<Tally> {
    let routing = run.topic.config().routing;
    let (mut key, mut tally) = (vec![0; run.workload.key_size()], Tally::new()?);
    let mut now = run.timer.now();
    // However short the run, the first look-up is made.
    while tally.count == 0 || !run.timer.is_stopped() {
        let (turn, due) = run.look_ups.take(now);
        let number = run.workload.key_of_look_up(turn);
        run.workload.write_key(number, &mut key);
        if due > now && !run.timer.wait_until(due) {
            break;
        }
        let floor = run.audit.floor(number);
        let found = match routing {
            Routing::Manual => run.queues[run.workload.lane_of(number)].get(&key)?,
            _ => run.topic.get(&key)?,
        };
        now = run.timer.now();
        tally.record(1, now.saturating_sub(due), now);
        tally.absent += u64::from(found.is_none());

        if let Some(message) = &found
            && audit::recognize(run.workload, message.as_ref())?.0 != number
        {
            return Err(audit::wrong(format_args!("key {number} has another key's message")));
        }
        run.audit.check_look_up(number, floor, found.map(|message| message.offset()))?;
    }
    Ok(tally)
}
