//! Every request between nodes, with its reply and its lane. A kind's number is never used again.

use std::io;

use lastword::EpochEnd;

use super::super::{
    Result, admin, backup, consensus, controller, groups, reads, replication, status, transactions,
    upkeep, writes,
};
use super::{Lane, Rpc, frame};

macro_rules! messages {
    ($($kind:literal => $request:ty: $reply:ty, $lane:ident;)*) => {
        $(impl Rpc for $request {
            type Reply = $reply;
            const KIND: u8 = $kind;
            const LANE: Lane = Lane::$lane;
        })*

        /// Decodes a body as the request and as the reply of a kind, for the fuzzer.
        #[allow(dead_code)]
        #[deny(unreachable_patterns)]
        pub fn decode_any(kind: u8, body: &[u8]) -> Option<[io::Result<()>; 2]> {
            match kind {
                $($kind => Some([
                    frame::decode::<$request>(body).map(drop),
                    frame::decode::<Result<$reply>>(body).map(drop),
                ]),)*
                _ => None,
            }
        }
    };
}

messages! {
    0 => consensus::messages::Append: consensus::messages::Appended, Control;
    1 => consensus::messages::Vote: consensus::messages::Voted, Control;
    2 => consensus::messages::TransferLeader: consensus::messages::Transferred, Control;
    3 => consensus::messages::SnapshotPart: consensus::messages::Installed, Bulk;
    4 => consensus::messages::Propose: consensus::messages::Proposed, Control;
    5 => consensus::messages::ReadIndex: u64, Control;
    6 => consensus::messages::ChangeMembers: u64, Control;
    7 => consensus::messages::Ping: (), Control;
    16 => controller::Heartbeat: (), Control;
    17 => replication::Survey: Vec<Option<EpochEnd>>, Control;
    18 => replication::Replicate: replication::Shipped, Data;
    19 => replication::Copy: replication::Shipped, Bulk;
    20 => replication::ReadIndex: Vec<Option<u64>>, Control;
    21 => replication::Confirm: Vec<bool>, Control;
    22 => writes::Append: Vec<Option<u64>>, Data;
    23 => admin::AwaitIndex: (), Control;
    24 => status::Report: status::Progress, Bulk;
    48 => groups::Locate: Vec<Result<groups::Located>>, Reads;
    49 => groups::Measure: Vec<Result<groups::Measured>>, Reads;
    64 => transactions::Prepare: transactions::Prepared, Data;
    65 => transactions::AwaitPart: (), Data;
    80 => reads::LookUp: reads::Found, Reads;
    81 => reads::CursorCall: reads::CursorReply, Reads;
    82 => reads::Measure<lastword::QueueCounters>: reads::Measured<lastword::QueueCounters>, Reads;
    83 => reads::Measure<lastword::QueueStats>: reads::Measured<lastword::QueueStats>, Reads;
    96 => upkeep::Compact: upkeep::Compaction, Control;
    97 => upkeep::PlanTrim: Vec<(u32, u64)>, Control;
    98 => upkeep::CountLiveKeys: u64, Control;
    112 => backup::Fetch: lastword::Bytes, Bulk;
}
