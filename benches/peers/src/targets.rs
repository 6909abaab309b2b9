//! The targets, each a ratio within one run.

use crate::contenders::Who::{self, *};
use crate::results::Measure::{self, *};
use crate::results::Results;

/// The default compaction budget, and what is allowed beside it.
const MEMORY_MIB: f64 = 128.0 + 64.0;

/// What lastword's figure is divided by.
#[derive(Clone, Copy)]
enum Against {
    Nothing,
    Peer(Who),
    /// The fastest of the peers that can sync.
    BestPeer,
    /// Another of its own figures, and what to call that.
    Own(Measure, &'static str),
    /// Its own figure, or 250 µs if that is more: so a bound of 20 is 20 times, or 5 ms.
    OwnOrFloor(Measure),
    /// Its own figure, or half of that plus 50 µs: so a bound of 2 is twice, or 100 µs more.
    OwnLatency(Measure),
}

#[derive(Clone, Copy)]
enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

use Against::*;
use Bound::*;

const TARGETS: &[(u8, Measure, Against, Bound)] = &[
    (1, AppendBatched, Peer(Commitlog), AtLeast(1.5)),
    (2, AppendSingle, Peer(Commitlog), AtLeast(4.0)),
    (3, SyncedOne, Peer(Bare), AtLeast(0.9)),
    (3, SyncedOne, BestPeer, AtLeast(1.0)),
    (4, SyncedSixteen, Own(SyncedOne, "1 writer"), AtLeast(6.0)),
    (4, SyncedSixteen, BestPeer, AtLeast(1.0)),
    (5, Read, Peer(Commitlog), AtLeast(1.5)),
    (6, Compact, Peer(Bare), AtMost(1.0)),
    (7, LoadAndCompact, Peer(Fjall), AtMost(1.0 / 7.0)),
    (7, LoadAndCompact, Peer(Rocksdb), AtMost(1.0 / 7.0)),
    (8, GetAfter, Peer(Redb), AtLeast(2.0)),
    (8, GetBefore, Peer(Redb), AtLeast(1.0)),
    (9, ScanAfter, Peer(Redb), AtLeast(2.0)),
    (9, ScanBefore, Peer(Fjall), AtLeast(10.0)),
    (10, SyncedCompacting, OwnLatency(SyncedQuiet), AtMost(2.0)),
    (10, BufferedCompacting, OwnLatency(BufferedQuiet), AtMost(2.0)),
    (11, OpenClean, Nothing, AtMost(2.0)),
    (11, OpenKilled, Nothing, AtMost(10.0)),
    (12, ScaleAppend, Nothing, AtMost(1.5)),
    (12, ScaleRead, Nothing, AtMost(1.5)),
    (12, ScaleCompact, Nothing, AtMost(1.5)),
    (12, ScaleHit, Nothing, AtMost(2.0)),
    (12, ScaleMiss, Nothing, AtMost(2.0)),
    (13, Memory, Nothing, AtMost(MEMORY_MIB)),
    (14, Disk, Nothing, AtMost(1.3)),
    (15, HotWritten, Nothing, AtMost(0.15)),
    (15, HotDisk, Nothing, AtMost(2.0)),
    (16, Batches8, Peer(Fjall), AtLeast(1.0)),
    (16, Batches64, Peer(Fjall), AtLeast(1.0)),
    (16, Batches1000, Peer(Fjall), AtLeast(1.0)),
    (17, DeviceBytes, Nothing, AtMost(4.0)),
    (18, LoadAndGet1, Peer(Commitlog), AtLeast(1.0)),
    (18, LoadAndGet64, Peer(Commitlog), AtLeast(0.5)),
    (19, BesideAnswered, Nothing, AtLeast(100.0)),
    (19, BesideP99, OwnOrFloor(BesideQuiet), AtMost(20.0)),
    (19, BesideMemory, Nothing, AtMost(MEMORY_MIB)),
    (19, BesideWriter, Peer(Fjall), AtLeast(5.0)),
    (20, GetThenPut, Peer(Fjall), AtLeast(4.0)),
    (20, PutIfAbsent, Peer(Fjall), AtLeast(4.0)),
    (21, PlainGet, Peer(Redb), AtLeast(2.0)),
    (21, PlainGetCompacted, Peer(Redb), AtLeast(2.0)),
    (21, Lz4Get, Peer(Fjall), AtLeast(1.5)),
    (21, Lz4GetCompacted, Peer(Fjall), AtLeast(1.5)),
    (22, SegmentsMany, Own(SegmentsFew, "500"), AtMost(15.0)),
    // Steady growth from nothing comes to 1.67.
    (23, CrowdGrowth, Nothing, AtMost(1.1)),
    (26, Prefix, Peer(Fjall), AtLeast(0.5)),
    (26, PrefixCompacted, Peer(Fjall), AtLeast(0.5)),
    (26, PrefixBeside, Peer(Fjall), AtLeast(0.5)),
    (26, OrderedLoad, Peer(Fjall), AtLeast(3.0)),
    (27, TransactionsOne, Own(PutOne, "synced puts"), AtLeast(0.7)),
    (28, HttpGets, Peer(Etcd), AtLeast(3.0)),
    (28, HttpLocalGets, Peer(Etcd), AtLeast(3.0)),
    (28, HttpPuts, Peer(Etcd), AtLeast(3.0)),
    (28, HttpPutsAsLoaded, Peer(Etcd), AtLeast(3.0)),
    (29, ClusterGets, Peer(Etcd), AtLeast(2.0)),
    (29, ClusterGetsAtLeader, Peer(Etcd), AtLeast(2.0)),
    (29, ClusterPuts, Peer(Etcd), AtLeast(2.0)),
    (29, ClusterPutsAtLeader, Peer(Etcd), AtLeast(2.0)),
    (29, ClusterPutsAsLoaded, Peer(Etcd), AtLeast(2.0)),
    (30, FailoverOne, Nothing, AtMost(3.0)),
    (30, FailoverMany, Nothing, AtMost(5.0)),
];

pub struct Verdict {
    pub number: u8,
    pub what: String,
    pub wanted: String,
    /// The figure, and whether it meets the target. `None` if a side of it was not measured.
    pub outcome: Option<(f64, bool)>,
}

pub fn judge(results: &Results) -> Vec<Verdict> {
    let median = |measure, who| results.get(measure, who).map(|spread| spread.median);
    let verdict = |&(number, measure, against, bound): &(u8, Measure, Against, Bound)| {
        let (divisor, over) = match against {
            Nothing => (Some(1.0), String::new()),
            Peer(who) => (median(measure, who), format!(", over {}", who.name())),
            BestPeer => {
                let mut peers = [Fjall, Redb, Rocksdb].into_iter().map(|who| median(measure, who));
                (
                    peers.try_fold(0.0, |best, peer| Some(peer?.max(best))),
                    ", over the best peer".into(),
                )
            }
            Own(other, name) => (median(other, Lastword), format!(", over {name}")),
            OwnOrFloor(other) => (
                median(other, Lastword).map(|quiet| quiet.max(250.0)),
                ", over that beside none (or 5 ms in all)".into(),
            ),
            OwnLatency(other) => (
                median(other, Lastword).map(|quiet| quiet.max(quiet / 2.0 + 50.0)),
                ", over quiet (or 100 µs more)".into(),
            ),
        };
        let figure = median(measure, Lastword).zip(divisor).map(|(own, divisor)| own / divisor);
        let (wanted, met) = match bound {
            AtLeast(least) => (format!("≥ {least}"), figure.is_some_and(|figure| figure >= least)),
            AtMost(most) => (
                format!("≤ {}", (most * 1e3).round() / 1e3),
                figure.is_some_and(|figure| figure <= most),
            ),
        };
        Verdict {
            number,
            what: format!("{}{over}", measure.title()),
            wanted,
            outcome: figure.map(|figure| (figure, met)),
        }
    };
    TARGETS.iter().map(verdict).collect()
}
