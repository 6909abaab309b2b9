//! What every member does in the background: following Raft, calling peers, and taking snapshots.

use std::time::Duration;

use futures_util::future::join_all;
use lastword::ErrorKind;
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, ServerState};
use tokio::time::{Instant, sleep, timeout};

use super::super::Error;
use super::super::peer::Stage;
use super::messages::Ping;
use super::types::Metrics;
use super::{Consensus, Controller};

const TICK: Duration = Duration::from_millis(250);
/// What a command has replaced, such as a password's verifier, leaves the log within this time.
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(30 * 60);
/// A node that is restarted often takes snapshots too.
const FIRST_SNAPSHOT: Duration = Duration::from_secs(10);

pub(super) struct Upkeep<'a> {
    pub consensus: &'a Consensus,
}

impl Upkeep<'_> {
    /// Publishes who the controller is. It returns if Raft fails.
    pub async fn follow_raft(&self) -> Error {
        let mut changes = self.consensus.0.raft.metrics();
        loop {
            {
                let metrics = changes.borrow_and_update();
                if let Err(fatal) = &metrics.running_state {
                    let text = format_args!("the cluster's state has failed here: {fatal}");
                    return Error::refused(ErrorKind::Io, text);
                }
                self.note_controller(&metrics);
            }
            if let Ok(Err(_)) = timeout(TICK, changes.changed()).await {
                return Error::refused(ErrorKind::Panicked, "Raft has stopped unexpectedly");
            }
        }
    }

    fn note_controller(&self, metrics: &Metrics) {
        if metrics.state == ServerState::Leader {
            if metrics.membership_config.voter_ids().eq([self.consensus.me()]) {
                self.consensus.0.quorum.note(Duration::ZERO);
            } else if let Some(acknowledged) = metrics.last_quorum_acked {
                self.consensus.0.quorum.note(acknowledged.elapsed());
            }
        }
        let leader = metrics.current_leader.filter(|_| self.consensus.has_quorum());
        let controller = leader.map(|member| Controller { member, term: metrics.current_term });
        if *self.consensus.0.controller.borrow() == controller {
            return;
        }
        if let Some(Controller { member, term }) = controller {
            tracing::info!(term, "{member} is the controller");
        }
        let located =
            leader.and_then(|id| Some((id, metrics.membership_config.get_node(&id)?.clone())));
        let charter = self.consensus.0.charter.clone();
        self.consensus.peers().set_stage(Stage::Joined { charter, controller: located });
        self.consensus.0.controller.send_replace(controller);
    }

    /// A node that hears from no controller may have moved, or been removed. Calling its peers
    /// tells them the one, and it the other.
    pub async fn call_when_alone(&self) {
        loop {
            if !self.consensus.has_quorum() {
                let members = self.consensus.metrics().membership_config;
                let ping = |(id, address): (&_, &String)| {
                    self.consensus.peers().set_address(*id, address);
                    self.consensus.peers().call(*id, Ping, 4 * TICK)
                };
                join_all(members.nodes().map(ping).collect::<Vec<_>>()).await;
            }
            sleep(2 * TICK).await;
        }
    }

    pub async fn take_snapshots(&self) {
        let (mut due, mut earlier) = (Instant::now() + FIRST_SNAPSHOT, None);
        loop {
            sleep(4 * TICK).await;
            let Metrics { snapshot, purged, last_applied, .. } = self.consensus.metrics();
            // Entries stay for a round, so that a follower that is a little behind needs no snapshot.
            if let Some(upto) =
                std::mem::replace(&mut earlier, snapshot).filter(|it| Some(*it) > purged)
            {
                _ = self.consensus.0.raft.trigger().purge_log(upto.index).await;
            }
            let is_late = Instant::now() >= due && last_applied > snapshot;
            if is_late || self.consensus.0.published.is_snapshot_due() {
                due = Instant::now() + SNAPSHOT_INTERVAL;
                _ = self.consensus.0.raft.trigger().snapshot().await;
            }
        }
    }
}
