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

impl Consensus {
    /// Publishes who the controller is. It returns if Raft fails.
    pub(super) async fn follow_raft(&self) -> Error {
        let mut changes = self.0.raft.metrics();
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
            if metrics.membership_config.voter_ids().eq([self.me()]) {
                self.0.quorum.note(Duration::ZERO);
            } else if let Some(acknowledged) = metrics.last_quorum_acked {
                self.0.quorum.note(acknowledged.elapsed());
            }
        }
        let leader = metrics.current_leader.filter(|_| self.has_quorum());
        let controller = leader.map(|member| Controller { member, term: metrics.current_term });
        if *self.0.controller.borrow() == controller {
            return;
        }
        if let Some(Controller { member, term }) = controller {
            tracing::info!(term, "{member} is the controller");
        }
        let located =
            leader.and_then(|id| Some((id, metrics.membership_config.get_node(&id)?.clone())));
        let charter = self.0.charter.clone();
        self.peers().set_stage(Stage::Joined { charter, controller: located });
        self.0.controller.send_replace(controller);
    }

    /// A node that hears from no controller may have moved, or been removed. Calling its peers
    /// tells them the one, and it the other.
    pub(super) async fn call_when_alone(&self) {
        loop {
            if !self.has_quorum() {
                let members = self.metrics().membership_config;
                let ping = |(id, address): (&_, &String)| {
                    self.peers().set_address(*id, address);
                    self.peers().call(*id, Ping, 4 * TICK)
                };
                join_all(members.nodes().map(ping).collect::<Vec<_>>()).await;
            }
            sleep(2 * TICK).await;
        }
    }

    pub(super) async fn take_snapshots(&self) {
        let (mut due, mut earlier) = (Instant::now() + FIRST_SNAPSHOT, None);
        loop {
            sleep(4 * TICK).await;
            let Metrics { snapshot, purged, last_applied, .. } = self.metrics();
            // Entries stay for a round, so that a follower that is a little behind needs no snapshot.
            if let Some(upto) =
                std::mem::replace(&mut earlier, snapshot).filter(|it| Some(*it) > purged)
            {
                _ = self.0.raft.trigger().purge_log(upto.index).await;
            }
            let is_late = Instant::now() >= due && last_applied > snapshot;
            if is_late || self.0.published.is_snapshot_due() {
                due = Instant::now() + SNAPSHOT_INTERVAL;
                _ = self.0.raft.trigger().snapshot().await;
            }
        }
    }
}
