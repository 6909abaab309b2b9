//! What was measured.

use std::collections::BTreeMap;

use crate::contenders::Who;

macro_rules! measures {
    ($($name:ident: $title:literal, $unit:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Measure { $($name,)* }

        impl Measure {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn title(self) -> &'static str {
                match self { $(Self::$name => $title,)* }
            }

            pub fn unit(self) -> &'static str {
                match self { $(Self::$name => $unit,)* }
            }
        }
    };
}

measures! {
    AppendBatched: "Append, 100 a batch", "M/s";
    AppendSingle: "Append, one at a time", "M/s";
    SyncedOne: "Synced appends, 1 writer", "k/s";
    SyncedSixteen: "Synced appends, 16 writers", "k/s";
    Read: "Read in order", "M/s";
    ReadCold: "Read in order, cold cache", "M/s";
    Compact: "Compact", "s";
    LoadAndCompact: "Load, compact and get", "s";
    GetBefore: "Get, before compaction", "M/s";
    GetAfter: "Get, compacted", "M/s";
    ScanBefore: "Scan, before compaction", "M/s";
    ScanAfter: "Scan, compacted", "M/s";
    Disk: "Disk after compaction, over live data", "×";
    SyncedQuiet: "p99 at 1,000/s synced", "µs";
    SyncedCompacting: "p99 at 1,000/s synced, compacting", "µs";
    BufferedQuiet: "p99 at 100,000/s buffered", "µs";
    BufferedCompacting: "p99 at 100,000/s buffered, compacting", "µs";
    OpenClean: "10W: open and get, over a full read", "%";
    OpenKilled: "10W: the same after a kill", "%";
    ScaleAppend: "10W over W: time to append a message", "×";
    ScaleRead: "10W over W: time to read a message", "×";
    ScaleCompact: "10W over W: time to compact a message", "×";
    ScaleHit: "10W over W: time of a get that hits", "×";
    ScaleMiss: "10W over W: time of a get that misses", "×";
    Memory: "10W: anonymous memory", "MiB";
    MemoryOfGet: "10W: the same to open and get", "MiB";
    HotWritten: "Hot: bytes written in the background, over those appended", "×";
    HotDisk: "Hot: disk at the end, less a segment, over live data", "×";
    AppendLarge: "1 KiB values: append, 100 a batch", "M/s";
    ReadLarge: "1 KiB values: read in order", "M/s";
    CompactLarge: "1 KiB values: compact", "s";
    AppendWide: "64 queues: append, 100 a batch", "M/s";
    ReadWide: "64 queues: read in order", "M/s";
    CompactWide: "64 queues: compact", "s";
    GetWide: "64 queues: get, compacted", "M/s";
    Batches8: "E: synced batches of 100, 8 queues", "k/s";
    Batches64: "E: synced batches of 100, 64 queues", "k/s";
    Batches1000: "E: synced batches of 100, 1,000 queues", "k/s";
    Close8: "E: of that time, the close of 8 queues", "%";
    Close64: "E: of that time, the close of 64 queues", "%";
    Close1000: "E: of that time, the close of 1,000 queues", "%";
    DeviceBytes: "E: device's bytes for synced batches, 64 queues, over keys and values", "×";
    LoadAndGet1: "E: load and answer 1,000 gets, 1 queue", "M/s";
    LoadAndGet64: "E: load and answer 1,000 gets, 64 queues", "M/s";
    BesideAnswered: "Gets beside a writer: answered, of 1,000 a second", "%";
    BesideP99: "Gets beside a writer: p99", "µs";
    BesideQuiet: "Gets beside no writer: p99", "µs";
    BesideMemory: "Gets beside a writer: anonymous memory", "MiB";
    BesideWriter: "Gets beside a writer: the writer", "M/s";
    GetThenPut: "E: get then put", "M/s";
    PutIfAbsent: "E: put if absent", "M/s";
    PlainGet: "E: get, as loaded", "M/s";
    PlainGetCompacted: "E: get, compacted", "M/s";
    Lz4Get: "E with lz4: get, as loaded", "M/s";
    Lz4GetCompacted: "E with lz4: get, compacted", "M/s";
    GetMany: "E: get_many of 100, as loaded", "M/s";
    GetManyCompacted: "E: get_many of 100, compacted", "M/s";
    OrderedLoad: "E, ordered: load", "M/s";
    Prefix: "E, ordered: the 100 keys of a prefix, as loaded", "k/s";
    PrefixCompacted: "E, ordered: the same, compacted", "k/s";
    PrefixBeside: "E, ordered: the same, beside 100,000 writes a second", "k/s";
    HistoryLoad: "E, 3 versions: load", "M/s";
    HistoryRevisions: "E, 3 versions: revisions read, key by key", "M/s";
    HistoryAsOf: "E, 3 versions: get as of a checkpoint", "M/s";
    PutOne: "E: synced puts, 1 writer", "k/s";
    TransactionsOne: "E: transactions on two keys, 1 writer", "k/s";
    PutSixteen: "E: synced puts, 16 writers", "k/s";
    TransactionsSixteen: "E: transactions on two keys, 16 writers", "k/s";
    HttpGets: "E over the network: gets, 64 connections", "k/s";
    HttpLocalGets: "E over the network: the same, serializable in etcd", "k/s";
    HttpPuts: "E over the network: synced puts, 64 connections", "k/s";
    HttpPutsAsLoaded: "E over the network: the same, straight after the load", "k/s";
    HttpGetCpu: "E over the network: the server's CPU for a get", "µs";
    HttpPutCpu: "E over the network: the server's CPU for a put", "µs";
    HttpMixed: "E over the network: gets on 32 connections, beside puts on 32", "k/s";
    HttpMixedP99: "E over the network: p99 of those gets", "µs";
    ClusterGets: "E on three nodes: gets that are not stale, 64 connections", "k/s";
    ClusterGetsAtLeader: "E on three nodes: the same, all connected to Raft's leader", "k/s";
    ClusterPuts: "E on three nodes: puts, 64 connections", "k/s";
    ClusterPutsAtLeader: "E on three nodes: the same puts, all connected to Raft's leader", "k/s";
    ClusterPutsAsLoaded: "E on three nodes: the same puts, straight after the load", "k/s";
    ClusterGetCpu: "E on three nodes: the servers' CPU for a get", "µs";
    ClusterPutCpu: "E on three nodes: the servers' CPU for a put", "µs";
    FailoverOne: "From a leader's kill until writes are taken, 1 queue", "s";
    FailoverMany: "From a leader's kill until writes are taken, 1,000 queues", "s";
    SegmentsFew: "CPU to write 500 segments", "s";
    SegmentsMany: "CPU to write 5,000 segments", "s";
    CrowdRate: "5,000 synced queues: 16 writers", "k/s";
    CrowdRateLate: "5,000 synced queues: the same in the last third", "k/s";
    CrowdPeak: "5,000 synced queues: most disk use", "MiB";
    CrowdGrowth: "5,000 synced queues: disk use in the last third, over the middle third", "×";
}

#[derive(Default)]
pub struct Results(BTreeMap<(Measure, Who), Vec<f64>>);

/// The median of some runs, and their range.
#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Results {
    pub fn add(&mut self, measure: Measure, who: Who, value: f64) {
        eprintln!("  {:<70} {:<13} {value:>9.3} {}", measure.title(), who.name(), measure.unit());
        let runs = self.0.entry((measure, who)).or_default();
        runs.insert(runs.partition_point(|run| *run < value), value);
    }

    /// Adds a rate in millions a second.
    pub fn add_rate(&mut self, measure: Measure, who: Who, count: u64, seconds: f64) {
        self.add(measure, who, count as f64 / seconds / 1e6);
    }

    pub fn get(&self, measure: Measure, who: Who) -> Option<Spread> {
        let runs = self.0.get(&(measure, who))?;
        let median = runs[(runs.len() - 1) / 2].midpoint(runs[runs.len() / 2]);
        Some(Spread { median, low: runs[0], high: runs[runs.len() - 1] })
    }

    /// The contenders that were measured for `measure`.
    pub fn row(&self, measure: Measure) -> Vec<(Who, Spread)> {
        let contenders = self.0.keys().filter(|(other, _)| *other == measure);
        contenders.filter_map(|(_, who)| Some((*who, self.get(measure, *who)?))).collect()
    }
}
