//! From a directory to a member that has caught up.

use std::sync::Arc;

use lastword::{ErrorKind, Store};
use openraft::SnapshotPolicy;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use super::super::host::{Host, JobLength};
use super::super::metadata::TopologyCommand;
use super::super::peer::{Charter, Peers, PeersConfig, Refusal, Stage};
use super::super::{ClusterId, Error, MemberId, Result};
use super::forming::{Forming, POLL, Survey, has_data};
use super::messages::ChangeMembers;
use super::network::{Network, Responder};
use super::quorum::Quorum;
use super::requests::PATIENCE;
use super::storage::{self, Found, Log, Machine, Stored, Witness, Writer};
use super::types::{Raft, Runtime};
use super::{Consensus, ConsensusConfig, Founding, Inner};

/// A follower waits for the longest election timeout and then a random one, so a dead controller
/// is replaced after 1 to 1.4 seconds.
fn raft_config() -> openraft::Config {
    openraft::Config {
        heartbeat_interval: 100,
        election_timeout_min: 300,
        election_timeout_max: 700,
        enable_pre_vote: Some(true),
        // A leader without a majority falls silent at times, so that those it reaches can vote.
        quorum_loss_probe_interval: Some(1400),
        backoff: Some("50ms 100ms ...200ms".into()),
        install_snapshot_timeout: 600_000,
        // Snapshots and purges are asked for, since they go by bytes and by time as well.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        max_payload_entries: 4096,
        api_channel_size: Some(4096),
        notification_channel_size: Some(4096),
        ..Default::default()
    }
}

/// One start, under one member's id.
struct Attempt<'a> {
    forming: Forming<'a>,
    founding: Founding,
}

impl Consensus {
    /// Returns once this node is a voter of a founded cluster, and has applied all that was
    /// committed when it asked. So it may wait for a majority, and logs what it waits for.
    ///
    /// `founding` gives the commands that describe the store's own contents. Only the founder calls
    /// it, and again after a crash. This must run on the host's runtime.
    pub async fn start(
        config: ConsensusConfig,
        store: Store,
        host: Host,
        founding: Founding,
    ) -> Result<Self> {
        if !config.peers.contains_key(&config.node) {
            let text = format_args!("--peers has no entry for this node, {}", config.node);
            return Err(Error::refused(ErrorKind::InvalidInput, text));
        }
        loop {
            let (stored, stage, lost) = inspect(&config, &store, &host).await?;
            let new = || MemberId { node: config.node, incarnation: host.random() };
            let peers = PeersConfig {
                me: stored.identity.as_ref().map_or_else(new, |it| it.member),
                addresses: config.peers.clone(),
                stage: stage.clone(),
                generation: stored.generation,
                seen: stored.seen.clone(),
            };
            let peers = Peers::start(peers, host.clone());
            let closing = scopeguard::guard(&peers, Peers::close);
            let writer = Writer::start(store.clone(), peers.clone(), &host);
            let forming = Forming {
                config: &config,
                store: &store,
                host: &host,
                peers: &peers,
                writer: &writer,
            };
            let (attempt, mut running) = (Attempt { forming, founding }, None);
            let failure = tokio::select! {
                biased;
                refusal = peers.rejection() => Ok(refusal),
                started = attempt.run(stored, stage, lost, &mut running) => match started {
                    Ok(consensus) => {
                        scopeguard::ScopeGuard::into_inner(closing);
                        return Ok(consensus);
                    }
                    Err(error) => Err(error),
                },
            };
            if let Some(consensus) = running {
                consensus.shutdown().await;
            }
            let refusal = failure?;
            let error = note_rejection(&refusal, peers.cluster(), &store, &host).await;
            if !matches!(refusal, Refusal::RolledBack(_)) || error.kind() != Some(ErrorKind::Fenced)
            {
                return Err(error);
            }
        }
    }
}

/// The error with which a rejected member stops. If its directory has gone back, the next start
/// makes a new member of it.
pub(super) async fn note_rejection(
    refusal: &Refusal,
    cluster: Option<ClusterId>,
    store: &Store,
    host: &Host,
) -> Error {
    if let Refusal::RolledBack(_) = refusal {
        let (store, witness) = (store.clone(), Witness { cluster, is_lost: true });
        if let Err(error) = host.blocking(JobLength::Long, move || witness.write(&store)).await {
            return error;
        }
    }
    Error::refused(ErrorKind::Fenced, refusal)
}

/// What the directory holds, how far that takes it, and which cluster it has lost, if it knows.
async fn inspect(
    config: &ConsensusConfig,
    store: &Store,
    host: &Host,
) -> Result<(Stored, Stage, Option<ClusterId>)> {
    let (store, node, peers) = (store.clone(), config.node, config.peers.clone());
    let read = move || {
        let stored = match storage::load(&store)? {
            Found::Intact(stored) => *stored,
            Found::Lost { cluster, cause } => {
                tracing::warn!("node {node} must come back as a new member: {cause}");
                return Ok((Stored::default(), Stage::Lost, cluster));
            }
        };
        if let Some(found) =
            stored.identity.as_ref().map(|it| it.member).filter(|it| it.node != node)
        {
            let text = format_args!("this directory is that of {found}, but --node-id is {node}");
            return Err(Error::refused(ErrorKind::InvalidInput, text));
        }
        let is_stored = stored.identity.is_some();
        let stage = match stored.identity.clone().and_then(|it| it.charter) {
            Some(charter) => Stage::Joined { charter, controller: None },
            None => Stage::Blank { peers, has_data: has_data(&store)?, is_stored },
        };
        Ok((stored, stage, None))
    };
    host.blocking(JobLength::Long, read).await
}

impl Attempt<'_> {
    /// `running` gets what must be shut down if this fails or is dropped.
    async fn run(
        &self,
        stored: Stored,
        stage: Stage,
        lost: Option<ClusterId>,
        running: &mut Option<Consensus>,
    ) -> Result<Consensus> {
        let Forming { store, host, peers, writer, .. } = self.forming;
        let charter = match stage {
            Stage::Blank { has_data, is_stored, .. } => {
                self.forming.when_blank(has_data, is_stored).await?
            }
            Stage::Lost => self.forming.after_loss(lost).await?,
            Stage::Joined { charter, .. } => {
                // Peers may know that the directory has gone back, and must say so before it votes.
                self.survey().await;
                tokio::task::yield_now().await;
                writer.flush().await.map(|()| charter)?
            }
        };
        let (store, cluster) = (store.clone(), Some(charter.cluster));
        let witness = move || Witness { cluster, is_lost: false }.write(&store);
        host.blocking(JobLength::Long, witness).await?;
        peers.set_stage(Stage::Joined { charter: charter.clone(), controller: None });
        let consensus = running.insert(self.start_raft(stored, charter).await?);
        tokio::select! {
            biased;
            joined = self.join(consensus) => joined.map(|()| consensus.clone()),
            error = consensus.failure() => Err(error),
        }
    }

    async fn survey(&self) -> Survey {
        Survey::take(self.forming.config, |node, at| self.forming.peers.probe(node, at)).await
    }

    async fn start_raft(&self, mut stored: Stored, charter: Charter) -> Result<Consensus> {
        let Forming { store, host, peers, writer, .. } = self.forming;
        let failed = |error: &dyn std::fmt::Display| {
            Error::refused(ErrorKind::Io, format_args!("cannot start Raft: {error}"))
        };
        let config = Arc::new(raft_config().validate().map_err(|error| failed(&error))?);
        let log = Log::new(&mut stored, writer.clone());
        let machine = Machine::new(stored, writer.clone(), peers.clone(), host.clone());
        let (published, quorum) = (machine.published(), Arc::new(Quorum::unknown()));
        let network = Network { peers: peers.clone(), quorum: quorum.clone() };
        let raft = Runtime::scope(
            host.random(),
            Raft::new(peers.me(), config, network.clone(), log, machine),
        );
        let raft = raft.await.map_err(|error| failed(&error))?;
        // Each founding member writes the same first entry, so none depends on the founder for it.
        if charter.members.contains_key(&peers.me())
            && !raft.is_initialized().await.map_err(|error| failed(&error))?
        {
            raft.initialize(charter.members.clone()).await.map_err(|error| failed(&error))?;
        }
        Responder::serve(raft.clone(), network);
        let (readers, queue) = mpsc::unbounded_channel();
        let consensus = Consensus(Arc::new(Inner {
            raft,
            peers: peers.clone(),
            writer: writer.clone(),
            charter,
            published,
            quorum,
            controller: watch::Sender::new(None),
            readers,
            failure: watch::Sender::new(None),
            is_stopping: watch::Sender::new(false),
        }));
        consensus.serve_requests();
        host.spawn(consensus.clone().run(queue, store.clone(), host.clone()));
        Ok(consensus)
    }

    async fn join(&self, consensus: &Consensus) -> Result {
        let quiet_until = Instant::now() + PATIENCE / 2;
        loop {
            let mut changes = consensus.controller();
            match self.advance(consensus).await {
                Err(Error::Unavailable(reason) | Error::InDoubt(reason)) => {
                    if Instant::now() > quiet_until {
                        consensus.peers().warn(format_args!("waiting to start: {reason}"));
                    }
                    tokio::select! {
                        biased;
                        _ = changes.changed() => {}
                        () = sleep(POLL) => {}
                    }
                }
                done => return done,
            }
        }
    }

    /// Takes the steps that are left. It is unavailable while it must wait for one.
    async fn advance(&self, consensus: &Consensus) -> Result {
        let (me, peers) = (consensus.me(), consensus.peers());
        let is_listed = || {
            let members = consensus.metrics().membership_config;
            members.get_node(&me).is_some_and(|address| address == peers.address())
        };
        if !is_listed() {
            self.ask_to_join(consensus).await?;
        }
        consensus.sync().await?;
        let config = consensus.metrics().committed_membership_config;
        if !(is_listed()
            && matches!(&config.get_joint_config()[..], [voters] if voters.contains(&me)))
        {
            return Err(Error::unavailable("this node does not vote yet"));
        }
        let founder = consensus.0.charter.founder;
        if consensus.read(|state| state.topology.is_founded) {
            Ok(())
        } else if founder == me.node {
            self.found(consensus).await
        } else {
            Err(Error::unavailable(format!("node {founder} has yet to found the cluster")))
        }
    }

    async fn ask_to_join(&self, consensus: &Consensus) -> Result {
        let (peers, known) = (consensus.peers(), *consensus.controller().borrow());
        let controller = match known {
            Some(controller) => controller.member,
            None => {
                let survey = self.survey().await;
                let none =
                    || Error::unavailable("no peer knows of a controller; a majority must be up");
                let (id, address) = survey.controller(consensus.cluster_id()).ok_or_else(none)?;
                peers.set_address(*id, address);
                *id
            }
        };
        match peers.call(controller, ChangeMembers::Join(peers.address().into()), PATIENCE).await {
            Err(error) if error.kind() == Some(ErrorKind::NotFound) => {
                Err(Error::unavailable(error))
            }
            joined => joined.map(drop),
        }
    }

    async fn found(&self, consensus: &Consensus) -> Result {
        let (founding, store, me) = (self.founding, self.forming.store.clone(), consensus.me());
        let commands = self.forming.host.blocking(JobLength::Long, move || founding(&store, me));
        for command in commands.await?.into_iter().chain([TopologyCommand::Found.into()]) {
            match consensus.propose(command).await {
                // It was applied before a crash or a retry.
                Ok(_) | Err(Error::Moved) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
