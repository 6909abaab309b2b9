//! The budget for all memory that the server holds on behalf of clients (`--max-memory-bytes`).
//!
//! ```text
//! scans --> received --> decoded --> working          members     streams     sessions
//! ```
//!
//! A request reserves from the pools in that order. It never waits for a pool that it already has
//! memory from, or for an earlier one, so there is no deadlock. A task that holds memory while it
//! waits for a client must watch [`Pool::contended`], and release the memory when that resolves.

mod pool;

use std::time::Duration;

use tokio::time::sleep;

use pool::PERMIT_BYTES;
pub use pool::{Pool, Reservation};

/// The sizes of the pools are given in this many parts of the budget.
const PARTS: usize = 32;
const MAX_SCANS: usize = 8;

/// While others starve, a client has [`CHUNK_TIMEOUT`] to transfer each chunk of at least this size.
pub const MIN_CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_PER_TRANSFER: usize = 32;
const CHUNK_TIMEOUT: Duration = Duration::from_secs(2);
/// Shorter waits for memory are part of any busy server's work, and no slow client causes them.
const STARVED_AFTER: Duration = Duration::from_secs(2);

/// The size of the chunks in which a request or a response of `size` bytes must be transferred.
pub fn chunk_bytes(size: usize) -> usize {
    size.div_ceil(CHUNKS_PER_TRANSFER).max(MIN_CHUNK_BYTES)
}

#[derive(Clone, Debug)]
pub struct MemoryBudget {
    /// The bytes of requests, from their arrival until they are handled.
    pub received: Pool,
    /// Decoded requests, and the responses whose size follows from theirs.
    pub decoded: Pool,
    /// Decompressed batches, and the responses whose size follows from what is stored.
    pub working: Pool,
    /// Subscriptions and assignments of group members. No request waits for this pool.
    pub members: Pool,
    /// What watches and consumers over HTTP keep between messages. No request waits for this pool.
    pub streams: Pool,
    /// What fetch sessions keep between fetches. No request waits for this pool.
    pub sessions: Pool,
    /// Places for scans of a table. What a scan holds is the store's, so this bounds their number.
    scans: Pool,
}

impl MemoryBudget {
    /// The smallest budget in which every pool has room for ordinary requests.
    pub const MIN_BYTES: usize = 1 << 20;

    pub fn new(limit: usize) -> Self {
        let pool = |fifo, bypass| Pool::new(limit / PARTS * fifo, limit / PARTS * bypass);
        Self {
            received: pool(6, 3),
            decoded: pool(3, 1),
            working: pool(9, 3),
            members: pool(2, 0),
            streams: pool(4, 0),
            sessions: pool(1, 0),
            scans: Pool::new(MAX_SCANS * PERMIT_BYTES, 0),
        }
    }

    /// The pools that share the budget, by name.
    pub fn pools(&self) -> [(&'static str, &Pool); 6] {
        let Self { received, decoded, working, members, streams, sessions, .. } = self;
        [
            ("received", received),
            ("decoded", decoded),
            ("working", working),
            ("members", members),
            ("streams", streams),
            ("sessions", sessions),
        ]
    }

    /// Resolves when a request has waited for `time` for either pool that holds responses.
    pub async fn responses_contended(&self, time: Duration) {
        tokio::select! {
            () = self.decoded.contended(time) => {}
            () = self.working.contended(time) => {}
        }
    }

    /// Resolves when a client has been too slow to send a chunk, while others starve for memory.
    pub async fn sender_stalled(&self) {
        sleep(CHUNK_TIMEOUT).await;
        self.received.contended(STARVED_AFTER).await;
    }

    /// The same for a client that is to take a chunk.
    pub async fn reader_stalled(&self) {
        sleep(CHUNK_TIMEOUT).await;
        self.responses_contended(STARVED_AFTER).await;
    }

    /// Waits for a place for a scan.
    pub async fn begin_scan(&self) -> Reservation {
        self.scans.reserve(PERMIT_BYTES).await
    }

    /// Resolves when the client of a scan has been too slow, while others starve for its place.
    pub async fn scan_stalled(&self) {
        sleep(CHUNK_TIMEOUT).await;
        self.scans.contended(STARVED_AFTER).await;
    }
}
