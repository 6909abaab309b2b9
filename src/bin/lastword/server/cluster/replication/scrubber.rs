//! Reads every replica in turn, so that damage is mended before the other copies are needed.

use std::sync::Arc;
use std::time::Duration;

use lastword::{Isolation, ReadOptions};
use tokio::time::{Instant, sleep};

use super::super::JobLength;
use super::{LocalReplica, Replicas};

const READ_BYTES: usize = 1 << 20;
/// With the size of a read, this bounds the rate to 16 MiB a second.
const READ_INTERVAL: Duration = Duration::from_micros(62_500);
/// How many reads a node does before it takes part in any election. The rest follow at once.
const READS_AT_START: usize = 256;
const PASS_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
/// How often it looks for queues whose background work has failed, perhaps on damage.
const HEALTH_INTERVAL: Duration = Duration::from_secs(5);

/// Checks the bytes from `offset` on, and returns where to go on unless that was all.
fn check(replica: &LocalReplica, offset: u64) -> Option<u64> {
    let options = ReadOptions::default().max_bytes(READ_BYTES).isolation(Isolation::Uncommitted);
    let read =
        replica.queue.read(offset, options).inspect_err(|error| replica.report(error)).ok()?;
    (!read.is_caught_up()).then(|| read.next_offset())
}

pub(super) async fn check_at_start(replicas: &Arc<Replicas>) {
    let (shared, topology) = (Arc::clone(replicas), replicas.topology());
    let check_all = move || {
        let mut reads = 0..READS_AT_START;
        for (topic, number, state) in topology.queues().filter(|it| it.2.is_sound(shared.me)) {
            let found = shared.store.topic_with_id(topic.id).and_then(|topic| topic.queue(number));
            let Ok(queue) = found else { continue };
            let replica = shared.hold(state.current(), &queue);
            let mut next = check(&replica, 0);
            while let Some((offset, _)) = next.zip(next.and_then(|_| reads.next())) {
                next = check(&replica, offset);
            }
        }
    };
    replicas.host.blocking(JobLength::Long, check_all).await;
}

pub(super) async fn run(replicas: Arc<Replicas>) {
    let mut next_pass = Instant::now();
    loop {
        let is_due = Instant::now() >= next_pass;
        if is_due {
            next_pass = Instant::now() + PASS_INTERVAL;
        }
        let shared = Arc::clone(&replicas);
        let choose = move || if is_due { shared.all() } else { failing(&shared) };
        for replica in replicas.host.blocking(JobLength::Long, choose).await {
            let mut next = Some(0);
            while let Some(offset) = next.filter(|_| !replica.is_dropped()) {
                let replica = Arc::clone(&replica);
                next =
                    replicas.host.blocking(JobLength::Long, move || check(&replica, offset)).await;
                sleep(READ_INTERVAL).await;
            }
        }
        sleep(HEALTH_INTERVAL).await;
    }
}

fn failing(replicas: &Replicas) -> Vec<Arc<LocalReplica>> {
    let (topology, mut found) = (replicas.topology(), Vec::new());
    for state in topology.topics.values() {
        let counters = replicas.store.topic(&state.name).and_then(|topic| topic.counters());
        let failing = counters.iter().flatten().filter(|it| it.failing);
        found.extend(failing.filter_map(|it| replicas.get(state.queues.get(&it.queue)?.id)));
    }
    found
}
