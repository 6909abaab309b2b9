//! What each node holds, and how far it has come.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::replication::Replicas;
use super::{MemberId, QueueId};

const REPORT_TIME: Duration = Duration::from_secs(1);

/// Asks a node for the progress of the queues that lead there.
#[derive(Serialize, Deserialize)]
pub struct Report;

/// A queue as its leader sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueProgress {
    pub epoch: u32,
    pub start: u64,
    pub committed: u64,
    pub written: u64,
    /// How far each replica has synced, if it has answered in this epoch.
    pub synced: BTreeMap<MemberId, u64>,
}

pub type Progress = BTreeMap<QueueId, QueueProgress>;

pub struct Reports {
    replicas: Arc<Replicas>,
}

impl Reports {
    pub fn start(replicas: &Arc<Replicas>) -> Self {
        let served = Self { replicas: Arc::clone(replicas) };
        replicas.consensus.peers().serve(move |_, Report| std::future::ready(Ok(served.own())));
        Self { replicas: Arc::clone(replicas) }
    }

    /// The queues that lead here. It does not block.
    pub fn own(&self) -> Progress {
        let reports = self.replicas.leaderships().into_iter().filter_map(|leadership| {
            let (offsets, at) = (leadership.queue.offsets().ok()?, leadership.at);
            let (start, committed, written) = (offsets.start, offsets.end, offsets.written);
            let synced = leadership.synced_ends();
            Some((at.queue, QueueProgress { epoch: at.epoch, start, committed, written, synced }))
        });
        reports.collect()
    }

    /// The queues of all leaders that answer in time.
    pub async fn all(&self) -> Progress {
        let (topology, peers) = (self.replicas.topology(), self.replicas.consensus.peers());
        let members = topology.members.iter().filter(|(id, it)| it.is_up || **id == peers.me());
        let reports = join_all(members.map(|(id, _)| peers.call(*id, Report, REPORT_TIME))).await;
        let mut all = Vec::from_iter(reports.into_iter().flatten().flatten());
        all.sort_by_key(|(_, progress)| progress.epoch);
        all.into_iter().collect()
    }
}
