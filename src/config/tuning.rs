//! The engine's tuning constants, in one place.
//!
//! They trade memory, latency and throughput, and never change a result or a stored format.

use std::time::Duration;

/// Each line gives a constant's value, and after a comma any other value for `Tuning::SMALL`.
macro_rules! tuning {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr $(, $small:expr)?;)*) => {
        /// Thresholds and sizes that users do not set. Every layer reads them from `Env::tuning`.
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct Tuning { $($(#[$doc])* pub $name: $type,)* }

        impl Tuning {
            pub(crate) const DEFAULT: Self = Self { $($name: $value,)* };
            /// Limits so low that a test with a few dozen keys reaches the overflow paths. A key
            /// map's buckets take the first 2048 bytes of its budget.
            #[cfg(feature = "sim")]
            pub(crate) const SMALL: Self = Self { $($($name: $small,)?)* ..Self::DEFAULT };
        }
    };
}

tuning! {
    /// How long changes to a queue are collected before its jobs run, and the store's tick.
    job_interval: Duration = Duration::from_secs(1);
    /// A short erasure deadline shortens a queue's interval, but not below this.
    min_job_interval: Duration = Duration::from_millis(5);
    /// The wait after a task's first failure. It doubles with each further one, up to the next.
    min_back_off: Duration = Duration::from_secs(1);
    max_back_off: Duration = Duration::from_secs(32);
    flush_threads: u32 = 2;
    /// The most threads that run the calls behind futures.
    blocking_threads: usize = 8;
    /// The most queues that a flush thread syncs together.
    flush_batch: usize = 1024;
    /// The most queues whose writeback is started before any is waited for.
    writeback_batch: usize = 64;

    /// Writers count as active for this long after an append.
    writer_active_ms: u64 = 1000;
    /// Background work that yields still keeps up with writers of this rate.
    slow_writer_bytes_per_ms: u64 = 64 << 10;
    /// Background work yields at most this often.
    yield_interval: Duration = Duration::from_micros(25);
    /// It loses at most its time divided by this to yields, but may lose the next at a stretch.
    yield_divisor: u32 = 4;
    yield_burst: Duration = Duration::from_millis(40);
    /// Compaction may run this far ahead of its rate, so that it sleeps seldom.
    throttle_burst: Duration = Duration::from_millis(20);
    /// A removed file of this size has its blocks freed off the caller's thread, or in steps.
    async_delete_min_bytes: u64 = 8 << 20;
    /// The store's memory for sealed segments' offset indexes.
    offset_index_cache_bytes: usize = 24 << 20, 4 << 10;
    /// The store's memory for Bloom filters.
    filter_cache_bytes: usize = 16 << 20, 1 << 10;

    /// A sync stops waiting for more writers after this long without a new one. An idle core can
    /// take half of that to start.
    group_commit_wait: Duration = Duration::from_micros(150);
    /// The largest step in which a slow writer's space is preallocated.
    max_preallocation_bytes: u64 = 16 << 20;
    /// The largest step for a fast writer, for whom preallocating can wait behind its own syncs.
    fast_preallocation_bytes: u64 = 64 << 20;
    /// A writer is fast if it fills each MiB within this time.
    fast_write_per_mib: Duration = Duration::from_millis(500);
    /// A queue's sync goes through the journal if it covers fewer bytes than this. Writing more of
    /// them twice costs more than a sync of their own.
    journal_max_sync_bytes: u64 = 256 << 10, 2 << 10;
    /// The least and the most that a file of the journal takes before the next one is begun.
    journal_min_bytes: u64 = 8 << 20, 4 << 10;
    journal_max_bytes: u64 = 128 << 20, 8 << 10;
    /// A frame takes no more queues once it has this many bytes.
    journal_frame_bytes: usize = 2 << 20, 1 << 10;
    /// All that the journal holds is erased at least this often.
    journal_max_age: Duration = Duration::from_secs(60);
    /// Zeros are written ahead of the journal's frames in steps of about this size.
    zero_fill_bytes: u64 = 256 << 10;
    /// After a sync that seals a segment of this size, the queue's jobs run at once.
    large_roll_bytes: u64 = 1 << 20;
    /// An open leaves it to the background to copy more unsynced bytes than this.
    deferred_recovery_bytes: u64 = 8 << 20, 4 << 10;
    /// How long a failed condition waits for a message above the high watermark to be committed.
    conflict_commit_wait: Duration = Duration::from_secs(1);
    /// How long a commit waits for the high watermark to pass its messages.
    replicated_commit_wait: Duration = Duration::from_secs(30);
    /// How long a split or a merge waits for open transactions to end.
    reshape_transaction_wait: Duration = Duration::from_secs(5);
    /// How long markers are collected before they are synced.
    settle_interval: Duration = Duration::from_millis(100);
    /// After this many commits the committer settles them, in case no background job does.
    settle_commits: u64 = 4096, 16;
    /// With this many commits under way, a committer ends them first. Each costs more the more there are.
    max_waiting_commits: u64 = 512, 4;
    /// With more ranges of aborted offsets than this, a queue's are removed under any policy.
    max_aborted_spans: usize = 1024, 4;
    /// A segment is rewritten for its markers alone only if it can lose this many.
    min_dropped_markers: u32 = 1024, 2;
    /// Expiry finds a deadline again by reading about this many bytes around it.
    expiry_chunk_bytes: u64 = 256 << 10, 256;

    /// A cursor's read from an unmapped segment. It must exceed the longest batch header.
    segment_read_ahead_bytes: usize = 32 << 10, 1 << 10;
    /// Record bytes in each batch of a rewritten segment: few enough that a seek checks little,
    /// and enough that the header costs little.
    rewrite_batch_bytes: usize = 16 << 10, 2 << 10;
    /// A segment of fewer bytes has no offset index file, since a scan is faster than an open.
    offset_index_min_segment_bytes: u64 = 64 << 10, 1 << 10;

    /// The most of `index.memory.bytes` that is used.
    max_index_memory_bytes: u64 = u64::MAX, 2 << 10;
    /// Bytes for the keys of a run that is being built. More keys make more runs.
    run_build_memory_bytes: u64 = 16 << 20, 2200;
    /// The most entries in a run that is built from keys that are known to be distinct.
    run_distinct_entries: usize = 3 << 19, 8;
    /// Spills are merged up to this many offsets. A writer may have to wait for that.
    max_merged_spill_offsets: u64 = 1 << 18, 8;
    /// Bytes that a merge or a verify reads at once from a run that is not mapped.
    run_read_ahead_bytes: usize = 64 << 10, 256;
    /// A run's writer checks for free space again after this many entries.
    run_space_check_entries: u64 = 1 << 14, 64;
    /// A run that replaces others is synced if it has this many entries. A smaller one is soon
    /// rebuilt after a power cut.
    run_sync_entries: u64 = 1 << 16, 16;
    /// The most segments that a merge of runs keeps open to compare keys.
    merge_open_segments: usize = 256;
    /// At a close, fewer bytes of messages than this get no run: they are indexed faster than one
    /// is opened.
    min_run_bytes: u64 = 32 << 10, 256;
    /// While the store is open, a memtable of fewer is flushed only to free its memory.
    idle_run_bytes: u64 = 1 << 20, 256;
    /// A run is merged with all newer ones once it is at most this many times their size.
    run_fan_out: u64 = 3;
    /// While appends go on, runs are merged only once a queue has more than this.
    max_runs: usize = 6, 2;
    /// With this many, a flush merges before it adds another, which slows the writers.
    stall_runs: usize = 32, 3;
    /// A queue that has had no append for this long has its index brought up to date.
    index_idle_ms: u64 = 500;
    /// The fewest lookups in a queue with children that earn it a Bloom filter.
    filter_min_lookups: u64 = 16, 2;
    /// The most bytes in a sealed queue's Bloom filter.
    filter_bytes: u64 = 2 << 20, 64;
    /// The most index entries that a table scan holds for messages that no run covers.
    scan_unindexed_entries: usize = 2 << 20, 4;
    /// The most bytes of live-offset bitmaps that a table scan holds.
    scan_live_set_bytes: u64 = 8 << 20, 64;
    /// The most record positions that a table scan holds.
    scan_hints: usize = 1 << 20, 64;
    /// A table scan's page ends after this many bytes of batches were read for it.
    scan_page_bytes: u64 = 128 << 10, 2 << 10;
    /// The most records that are read by position for one page.
    scan_page_messages: usize = 1024, 16;
    /// The rows that a scan of a prefix takes from an ordered index at once.
    scan_range_rows: usize = 128, 4;
    /// A table scan's memory for a dedup pass, which it needs when the index is far behind.
    scan_dedup_memory_bytes: u64 = 32 << 20, 2120;

    /// A block of an ordered run ends at about this size.
    tree_block_bytes: usize = 1 << 10, 64;
    /// The most bytes of keys that a range holds for messages that no ordered index covers. It
    /// reads those messages again for each such portion.
    range_scan_bytes: usize = 32 << 20, 512;
    /// The least that a range with a limit keeps of its first such read.
    range_first_scan_bytes: usize = 64 << 10, 128;

    /// Keys are hashed and prefetched in groups of about this many messages.
    key_group_messages: u64 = 512, 64;
    /// A group of keys also ends after this many payload bytes.
    key_group_bytes: u64 = 64 << 10, 8 << 10;
    /// A dedup pass over fewer messages ends before a second thread would pay for itself. The
    /// model checker cannot run that thread.
    dedup_thread_min_messages: u64 = 1 << 16, if cfg!(shuttle) { u64::MAX } else { 1 };
    /// Whether that thread also needs a core that no compaction thread or writer would use.
    dedup_needs_idle_core: bool = true, false;
    /// The reverse scan reads the batch headers under this many offset index entries at a time.
    dedup_stride_entries: usize = 32, 2;
    /// The read-ahead thread hands over a chunk of keys once it takes this many bytes of memory.
    dedup_chunk_memory_bytes: usize = 256 << 10, 1 << 10;
    /// A chunk also ends after this many bytes were read, to stay close to the throttle.
    dedup_chunk_read_bytes: u64 = 2 << 20, 16 << 10;
    /// The most chunks that wait between the two dedup threads.
    dedup_queued_chunks: usize = 4, 2;
    /// After a pass a family is left alone for this long, so that a trickle of garbage or of due
    /// tombstones is handled in batches.
    compaction_cooldown: Duration = Duration::from_secs(5);
    /// An estimate of garbage over more messages than this is followed by a cooldown too.
    costly_estimate_messages: u64 = 50_000;
    /// A segment of at most this size is merged with any neighbour that it fits with.
    tiny_segment_bytes: u64 = 256 << 10;
    /// The least and the most of the store's budget that one compaction is given.
    min_compaction_memory_bytes: u64 = 64 << 10;
    max_compaction_memory_bytes: u64 = u64::MAX, 2120;
    /// How often a compaction that the host waits for is tried, while other commits overtake it.
    max_compaction_attempts: usize = 16;
    /// The least distance between two places at which a rewrite on a full disk may split a segment.
    split_spacing_bytes: u64 = 16 << 10;
    /// With less free space it does not split, since each output rounds up to a whole block.
    min_split_space_bytes: u64 = 64 << 10;
    /// How often a writer who lacks room asks whether others have made it.
    room_recheck_interval: Duration = Duration::from_millis(5);
}
