//! How a directory finds its cluster, or founds one.
//!
//! A cluster is founded only when every peer is blank, has stored its incarnation and has the same
//! list of peers. So a node that is merely cut off from a cluster never founds a second one.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use futures_util::future::join_all;
use lastword::{ErrorKind, Store};
use tokio::time::{sleep, timeout};

use super::super::host::{Host, JobLength};
use super::super::peer::{self, Charter, DialError, Notices, Peers, Stage, Status};
use super::super::{ClusterId, Error, MemberId, NodeId, Result};
use super::ConsensusConfig;
use super::storage::{Identity, Witness, Writer};

pub(super) const POLL: Duration = Duration::from_millis(100);
/// The host table whose rows make a store one with data, as topics and groups do.
const USERS: &str = "access";

/// What the other entries of `--peers` have said of themselves.
pub(super) struct Survey(BTreeMap<NodeId, Result<Status, DialError>>);

/// What a blank node is to do next.
enum Step {
    Wait(String),
    StoreIncarnation,
    Enter(Charter),
}

fn refused(text: impl Display) -> Error {
    Error::refused(ErrorKind::InvalidInput, text)
}

pub(super) fn has_data(store: &Store) -> Result<bool> {
    Ok(!(store.topic_names()?.is_empty()
        && store.groups()?.is_empty()
        && store.host_table(USERS)?.rows()?.is_empty()))
}

/// For a node whose store will not open. It returns once the peers confirm that the cluster works
/// without this node, so that its directory may be set aside.
pub async fn confirm_live_cluster(config: &ConsensusConfig, host: &Host) -> Result {
    let notices = Notices::default();
    let probe = |node, address| peer::probe_unnamed(host, node, address);
    live_cluster(config, None, probe, |text| notices.warn(text)).await.map(drop)
}

async fn live_cluster<'a, F: Future<Output = Result<Status, DialError>>>(
    config: &'a ConsensusConfig,
    cluster: Option<ClusterId>,
    probe: impl Fn(NodeId, &'a str) -> F,
    warn: impl Fn(&str),
) -> Result<Charter> {
    if config.peers.len() == 1 {
        let text = "this node's data is damaged, and --peers names no other node to copy it from";
        return Err(Error::refused(ErrorKind::Damaged, text));
    }
    loop {
        let survey = Survey::take(config, &probe).await;
        if let Some(charter) =
            survey.charter()?.filter(|it| cluster.is_none_or(|id| id == it.cluster))
            && survey.controller(charter.cluster).is_some_and(|(id, _)| id.node != config.node)
        {
            return Ok(charter.clone());
        }
        warn(
            "waiting for a majority of the other nodes, from which to copy this node's data afresh",
        );
        sleep(POLL).await;
    }
}

impl Survey {
    pub async fn take<'a, F: Future<Output = Result<Status, DialError>>>(
        config: &'a ConsensusConfig,
        probe: impl Fn(NodeId, &'a str) -> F,
    ) -> Self {
        let mut probes = Vec::new();
        for (node, address) in config.peers.iter().filter(|it| *it.0 != config.node) {
            let answer = timeout(10 * POLL, probe(*node, address));
            let silent = |late| Err(std::io::Error::from(late).into());
            probes.push(async move { (*node, answer.await.unwrap_or_else(silent)) });
        }
        Self(join_all(probes).await.into_iter().collect())
    }

    fn stages(&self) -> impl Iterator<Item = (NodeId, &Stage)> {
        self.0.iter().filter_map(|(node, status)| Some((*node, &status.as_ref().ok()?.stage)))
    }

    /// The cluster that any of them is in.
    fn charter(&self) -> Result<Option<&Charter>> {
        let mut joined = self.stages().filter_map(|(node, stage)| match stage {
            Stage::Joined { charter, .. } => Some((node, charter)),
            _ => None,
        });
        let Some((first, charter)) = joined.next() else { return Ok(None) };
        match joined.find(|(_, other)| other.cluster != charter.cluster) {
            None => Ok(Some(charter)),
            Some((second, other)) => Err(refused(format_args!(
                "--peers names nodes of two clusters: node {first} is in {}, and node {second} in {}",
                charter.cluster, other.cluster
            ))),
        }
    }

    /// The controller of a cluster, with its address.
    pub fn controller(&self, cluster: ClusterId) -> Option<&(MemberId, String)> {
        self.stages().find_map(|(_, stage)| match stage {
            Stage::Joined { charter, controller } if charter.cluster == cluster => {
                controller.as_ref()
            }
            _ => None,
        })
    }
}

/// A node that is in no cluster yet.
pub(super) struct Forming<'a> {
    pub config: &'a ConsensusConfig,
    pub store: &'a Store,
    pub host: &'a Host,
    pub peers: &'a Peers,
    pub writer: &'a Writer,
}

impl Forming<'_> {
    async fn store_identity(&self, charter: Option<Charter>) -> Result {
        self.writer.set_identity(&Identity { member: self.peers.me(), charter }).await
    }

    /// Waits for the cluster to work without this node, and then becomes a new member's directory.
    pub async fn after_loss(&self, cluster: Option<ClusterId>) -> Result<Charter> {
        let probe = |node, address| self.peers.probe(node, address);
        let charter =
            live_cluster(self.config, cluster, probe, |text| self.peers.warn(text)).await?;
        let (store, cluster) = (self.store.clone(), Some(charter.cluster));
        let clear = move || {
            Witness { cluster, is_lost: true }.write(&store)?;
            Writer::clear(&store)
        };
        self.host.blocking(JobLength::Long, clear).await?;
        self.store_identity(Some(charter.clone())).await.map(|()| charter)
    }

    pub async fn when_blank(&self, has_data: bool, mut is_stored: bool) -> Result<Charter> {
        // Peers that start together are not worth a warning.
        let quiet_until = tokio::time::Instant::now() + 10 * POLL;
        loop {
            let survey = Survey::take(self.config, |node, at| self.peers.probe(node, at)).await;
            match self.next_step(&survey, has_data, is_stored)? {
                Step::Enter(charter) => {
                    return self.store_identity(Some(charter.clone())).await.map(|()| charter);
                }
                Step::StoreIncarnation => {
                    self.store_identity(None).await?;
                    is_stored = true;
                    let peers = self.config.peers.clone();
                    self.peers.set_stage(Stage::Blank { peers, has_data, is_stored });
                }
                Step::Wait(reason) => {
                    if tokio::time::Instant::now() > quiet_until {
                        self.peers.warn(format_args!("waiting to form the cluster: {reason}"));
                    }
                    sleep(POLL).await;
                }
            }
        }
    }

    fn next_step(&self, survey: &Survey, has_data: bool, is_stored: bool) -> Result<Step> {
        let me = self.peers.me();
        if let Some(charter) = survey.charter()? {
            return match has_data {
                false => Ok(Step::Enter(charter.clone())),
                true => Err(refused(format_args!(
                    "this store has topics, groups or users of its own, so it cannot join the \
                     cluster {}; start {me} with an empty directory",
                    charter.cluster
                ))),
            };
        }
        if has_data
            && let Some((other, _)) =
                survey.stages().find(|it| matches!(it.1, Stage::Blank { has_data: true, .. }))
        {
            return Err(refused(format_args!(
                "{me} and node {other} both have topics, groups or users, but a cluster is founded \
                 from one store; start the others with empty directories"
            )));
        }
        let mut members = BTreeMap::from([(me, self.peers.address().to_string())]);
        let (mut with_data, mut are_stored) = (has_data.then_some(me.node), true);
        for (node, status) in &survey.0 {
            let address = &self.config.peers[node];
            let wait =
                |cause: &dyn Display| Ok(Step::Wait(format!("node {node} at {address}: {cause}")));
            let Status { from, stage } = match status {
                Ok(status) => status,
                Err(error) => return wait(error),
            };
            let Stage::Blank { peers, has_data, is_stored } = stage else {
                return wait(&"it was in a cluster, and has lost its data");
            };
            if *peers != self.config.peers {
                return wait(&"its --peers differ from this node's");
            }
            with_data = with_data.or(has_data.then_some(*node));
            are_stored &= is_stored;
            members.insert(from.member, address.clone());
        }
        let founder = with_data.or(self.config.peers.keys().next().copied()).unwrap_or(me.node);
        Ok(if !is_stored {
            Step::StoreIncarnation
        } else if founder == me.node && are_stored {
            let cluster = u128::from(self.host.random()) << 64 | u128::from(self.host.random());
            Step::Enter(Charter { cluster: ClusterId(cluster), founder, members })
        } else {
            Step::Wait(format!("node {founder} is to found it"))
        })
    }
}
