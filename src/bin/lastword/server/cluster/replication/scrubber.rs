//! Reads every replica in turn, so that damage is mended before the other copies are needed.

use std::sync::Arc;
use std::time::Duration;

use lastword::{Isolation, ReadOptions};
use tokio::time::{Instant, sleep};

use super::super::JobLength;
use super::{LocalReplica, Replicas};

const READ_BYTES: usize = 1 << 20;
const BYTES_PER_SECOND: f64 = (16 << 20) as f64;
/// How much a node checks before it takes part in any election. The rest follows at once.
const BYTES_AT_START: usize = 256 << 20;
const PASS_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
/// How often it looks for queues whose background work has failed, perhaps on damage.
const HEALTH_INTERVAL: Duration = Duration::from_secs(5);

/// One replica, and where its check goes on.
struct Scrub {
    replica: Arc<LocalReplica>,
    next: Option<u64>,
}

impl Scrub {
    fn new(replica: Arc<LocalReplica>) -> Self {
        Self { replica, next: Some(0) }
    }

    /// Checks some more, and returns about how many bytes that was. `None` once it is done.
    fn step(&mut self) -> Option<usize> {
        let offset = self.next.take().filter(|_| !self.replica.is_dropped())?;
        let options =
            ReadOptions::default().max_bytes(READ_BYTES).isolation(Isolation::Uncommitted);
        let read = self.replica.queue.read(offset, options);
        let read = read.inspect_err(|error| self.replica.report(error)).ok()?;
        self.next = (!read.is_caught_up()).then(|| read.next_offset());
        let last =
            read.iter().flat_map(|it| it.key().into_iter().chain(it.value())).map(<[u8]>::len);
        Some(if read.is_caught_up() { last.sum() } else { READ_BYTES })
    }
}

pub(super) async fn check_at_start(replicas: &Arc<Replicas>) {
    let (shared, topology) = (Arc::clone(replicas), replicas.topology());
    let check_all = move || {
        let mut bytes = 0;
        for (topic, number, state) in topology.queues().filter(|it| it.2.is_sound(shared.me)) {
            let found = shared.store.topic_with_id(topic.id).and_then(|topic| topic.queue(number));
            let Ok(queue) = found else { continue };
            let mut scrub = Scrub::new(shared.hold(state.current(), &queue));
            while bytes < BYTES_AT_START
                && let Some(checked) = scrub.step()
            {
                bytes += checked;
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
            let mut scrub = Scrub::new(replica);
            while scrub.next.is_some() {
                let bytes;
                let step = move || (scrub.step(), scrub);
                (bytes, scrub) = replicas.host.blocking(JobLength::Long, step).await;
                sleep(Duration::from_secs_f64(bytes.unwrap_or(0) as f64 / BYTES_PER_SECOND)).await;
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
