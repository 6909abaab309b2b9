//! The engine's tuning constants, in one place.
//!
//! They trade memory, latency and throughput, and never change a result or a stored format.

/// Thresholds and buffer sizes that users do not set. Every layer reads them from `Env::tuning`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// Bytes that a segment cursor reads at once from a file that is not mapped. It must exceed
    /// the longest batch header.
    pub segment_read_ahead_bytes: usize,
    /// Record bytes in each batch of a rewritten segment: few enough that a seek checks little,
    /// and enough that the header costs little.
    pub rewrite_batch_bytes: usize,
    /// A segment of fewer bytes has no offset index file, since a scan is faster than an open.
    pub offset_index_min_segment_bytes: u64,

    /// The most messages in a queue's memtable. A lookup scans any that are beyond it.
    pub memtable_messages: u64,
    /// Bytes for the keys of a run that is being built. More keys make more runs.
    pub run_build_memory_bytes: u64,
    /// The most entries in a run that is built from keys that are known to be distinct.
    pub run_distinct_entries: usize,
    /// Bytes that a merge or a verify reads at once from a run that is not mapped.
    pub run_read_ahead_bytes: usize,
    /// A run's writer checks for free space again after this many entries.
    pub run_space_check_entries: u64,
    /// A merge of runs pauses to build a new run whenever this many offsets have been appended.
    pub merge_yield_offsets: u64,
    /// The most bytes in a sealed queue's Bloom filter.
    pub filter_bytes: u64,
    /// The most index entries that a table scan holds for messages that no run covers.
    pub scan_unindexed_entries: usize,
    /// The most bytes of live-offset bitmaps that a table scan holds.
    pub scan_live_set_bytes: u64,
    /// The most record positions that a table scan holds.
    pub scan_hints: usize,

    /// Keys are hashed and prefetched in groups of about this many messages.
    pub key_group_messages: u64,
    /// A group of keys also ends after this many payload bytes.
    pub key_group_bytes: u64,
    /// A dedup pass over fewer messages ends before a second thread would pay for itself.
    pub dedup_thread_min_messages: u64,
    /// The reverse scan reads the batch headers under this many offset index entries at a time.
    pub dedup_stride_entries: usize,
    /// The read-ahead thread hands over a chunk of keys once it takes this many bytes of memory.
    pub dedup_chunk_memory_bytes: usize,
    /// A chunk also ends after this many bytes were read, to stay close to the throttle.
    pub dedup_chunk_read_bytes: u64,
    /// The most chunks that wait between the two dedup threads.
    pub dedup_queued_chunks: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            segment_read_ahead_bytes: 32 << 10,
            rewrite_batch_bytes: 16 << 10,
            offset_index_min_segment_bytes: 64 << 10,
            memtable_messages: 1 << 20,
            run_build_memory_bytes: 32 << 20,
            run_distinct_entries: 3 << 19,
            run_read_ahead_bytes: 64 << 10,
            run_space_check_entries: 1 << 14,
            merge_yield_offsets: 1 << 18,
            filter_bytes: 2 << 20,
            scan_unindexed_entries: 2 << 20,
            scan_live_set_bytes: 8 << 20,
            scan_hints: 1 << 20,
            key_group_messages: 512,
            key_group_bytes: 64 << 10,
            dedup_thread_min_messages: 1 << 16,
            dedup_stride_entries: 32,
            dedup_chunk_memory_bytes: 256 << 10,
            dedup_chunk_read_bytes: 2 << 20,
            dedup_queued_chunks: 4,
        }
    }
}

impl Tuning {
    /// Limits so low that a test with a few thousand messages reaches the overflow paths.
    #[cfg(feature = "sim")]
    pub(crate) fn small() -> Self {
        Self {
            segment_read_ahead_bytes: 1 << 10,
            rewrite_batch_bytes: 2 << 10,
            offset_index_min_segment_bytes: 1 << 10,
            memtable_messages: 64,
            run_build_memory_bytes: 64 << 10,
            run_distinct_entries: 512,
            run_read_ahead_bytes: 256,
            run_space_check_entries: 64,
            merge_yield_offsets: 16,
            filter_bytes: 64,
            scan_unindexed_entries: 1 << 10,
            scan_live_set_bytes: 64,
            scan_hints: 64,
            key_group_messages: 64,
            key_group_bytes: 8 << 10,
            dedup_thread_min_messages: 1,
            dedup_stride_entries: 2,
            dedup_chunk_memory_bytes: 1 << 10,
            dedup_chunk_read_bytes: 16 << 10,
            dedup_queued_chunks: 2,
        }
    }
}
