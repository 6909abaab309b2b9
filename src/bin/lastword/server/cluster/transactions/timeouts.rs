//! Aborts the transactions that have been open for too long, and forgets idle producers.
//!
//! Every node times them by its own monotonic clock, from when it first saw them, and the controller
//! acts. So no wall clock matters, and a new controller does not begin to count again.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use lastword::TransactionId;
use tokio::time::{Instant, sleep};

use super::super::consensus::Consensus;
use super::super::metadata::{Open, State, TransactionCommand};

const INTERVAL: Duration = Duration::from_millis(100);
/// A producer is forgotten at most this fraction of its time too late.
const EXPIRY_STEPS: u32 = 64;

#[derive(Default)]
struct Ages {
    first_seen: BTreeMap<TransactionId, Instant>,
    /// How far the state had come at each of these times, the oldest first.
    indexes: VecDeque<(Instant, u64)>,
}

pub(super) async fn run(consensus: Consensus) {
    let (mut ages, controller) = (Ages::default(), consensus.controller());
    loop {
        sleep(INTERVAL).await;
        let now = Instant::now();
        let due = consensus.read(|state| [ages.overdue(state, now), ages.expired(state, now)]);
        let is_controller = controller.borrow().is_some_and(|it| it.member == consensus.me());
        for command in due.into_iter().flatten().filter(|_| is_controller) {
            if let TransactionCommand::Abort(ids) = &command {
                tracing::warn!(
                    count = ids.len(),
                    "aborting transactions that cannot commit in time"
                );
            }
            // What is due stays so.
            _ = consensus.propose(command).await;
        }
    }
}

impl Ages {
    fn overdue(&mut self, state: &State, now: Instant) -> Option<TransactionCommand> {
        let table = &state.transactions;
        self.first_seen.retain(|id, _| table.open.contains_key(id));
        let is_overdue = |(id, open): &(&TransactionId, &Open)| {
            now - *self.first_seen.entry(**id).or_insert(now) >= table.timeout(open)
        };
        let ids = Vec::from_iter(table.open.iter().filter(is_overdue).map(|(id, _)| *id));
        (!ids.is_empty()).then_some(TransactionCommand::Abort(ids))
    }

    fn expired(&mut self, state: &State, now: Instant) -> Option<TransactionCommand> {
        let expiration = state.topology.config.value.transactional_id_expiration;
        if self.indexes.back().is_none_or(|(then, _)| now - *then >= expiration / EXPIRY_STEPS) {
            self.indexes.push_back((now, state.transactions.index));
        }
        let passed = self.indexes.partition_point(|(then, _)| now - *then >= expiration);
        let (_, index) = self.indexes.drain(..passed).next_back()?;
        state.transactions.idle_since(index).next().map(|_| TransactionCommand::Expire(index))
    }
}
