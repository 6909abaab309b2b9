//! The records that are to blame for a refused batch (KIP-467).

use crate::server::kafka::protocol::RecordError;
use crate::server::memory::{Pool, Reservation};
use crate::server::service::Error;

const FIRST_WITH_RECORD_ERRORS: i16 = 8;
const MAX_PER_BATCH: usize = 100;
const MAX_PER_REQUEST: usize = 1000;
/// A reason is in memory twice while its response is encoded.
const COPIES: usize = 2;

/// Lists them for each batch of a request, within its limits and while there is memory.
pub struct RecordErrors {
    /// Those of the batch at hand.
    listed: Vec<RecordError>,
    /// How many more the request may have.
    left: usize,
    memory: Reservation,
}

impl RecordErrors {
    pub fn new(version: i16, pool: &Pool) -> Self {
        let left = if version >= FIRST_WITH_RECORD_ERRORS { MAX_PER_REQUEST } else { 0 };
        Self { listed: Vec::new(), left, memory: pool.reserve_none() }
    }

    /// Takes the index of each refused message with the reason, in order, as librdkafka needs them.
    pub fn list(&mut self, refusals: impl Iterator<Item = (usize, Error)>) {
        let (mut listed, mut bytes) = (Vec::new(), 0);
        for (index, error) in refusals.take(self.left.min(MAX_PER_BATCH)) {
            let reason = error.to_string();
            bytes += COPIES * (size_of::<RecordError>() + reason.len());
            let (batch_index, batch_index_error_message) = (index as i32, Some(reason));
            listed.push(RecordError { batch_index, batch_index_error_message });
        }
        self.left -= listed.len();
        // The request already holds some of this pool, so it may not wait for more.
        if self.memory.try_grow(bytes) {
            self.listed = listed;
        }
    }

    /// What was listed since the last call.
    pub fn take(&mut self) -> Vec<RecordError> {
        std::mem::take(&mut self.listed)
    }

    /// The memory for all that was listed.
    pub fn into_memory(self) -> Reservation {
        self.memory
    }
}
