//! The arguments that make a server a node of a cluster, and starting and stopping that node.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use lastword::Store;

use super::listeners::ListenAddress;
use super::{address, positive_size};
use crate::cli::parse;
use crate::process::failure::{Failure, Result};
use crate::server::cluster::consensus::{ConsensusConfig, confirm_live_cluster};
use crate::server::cluster::metadata::ClientAddresses;
use crate::server::cluster::{Node, NodeConfig, NodeId};
use crate::server::{Address, NodeRuntime, PeerSecurity, PeerTls, PeerTlsFiles, Sockets};

type Peers = BTreeMap<NodeId, String>;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// This node's id in a cluster. It never changes for a directory
    #[arg(long, value_name = "ID", requires = "peers", value_parser = parse::node_id)]
    node_id: Option<NodeId>,

    /// The nodes, this one too, and where they listen for each other. Those that start with the same list form a cluster
    #[arg(long, value_name = "ID=ADDR,...", requires = "node_id", value_parser = peers)]
    peers: Option<Peers>,

    /// Use TLS between nodes, and take as a node whoever has a certificate of this authority. SIGHUP reads it again
    #[arg(long, value_name = "FILE", requires = "peers")]
    peer_ca: Option<PathBuf>,

    /// The certificate that this node shows to others, for its host in --peers [default: --tls-cert]
    #[arg(long, value_name = "FILE", requires_all = ["peer_ca", "peer_key"])]
    peer_cert: Option<PathBuf>,

    /// That certificate's private key [default: --tls-key]
    #[arg(long, value_name = "FILE", requires = "peer_cert")]
    peer_key: Option<PathBuf>,

    /// The most that it copies each second to a node that is new or has lost its replicas
    #[arg(long, value_name = "SIZE", default_value = "64MiB", requires = "peers", value_parser = positive_size)]
    copy_rate: usize,
}

/// A node whose arguments have been checked.
pub struct NodePlan {
    consensus: ConsensusConfig,
    listen: ListenAddress,
    security: PeerSecurity,
    copy_bytes_per_second: u64,
}

/// A node that listens for its peers.
pub struct ListeningNode {
    plan: NodePlan,
    runtime: NodeRuntime,
}

fn peers(text: &str) -> Result<Peers, String> {
    let mut peers = Peers::new();
    for entry in text.split(',') {
        let (id, address) = parse::peer(entry.trim()).map_err(|it| format!("{entry:?}: {it}"))?;
        if peers.values().any(|other| *other == address) {
            return Err(format!("two nodes have the address {address}"));
        }
        if peers.insert(id, address).is_some() {
            return Err(format!("node {id} is given twice"));
        }
    }
    Ok(peers)
}

impl ClusterArgs {
    /// The host of this node's own entry in `--peers`.
    pub fn own_host(&self) -> Option<String> {
        Some(address(self.peers.as_ref()?.get(&self.node_id?)?).ok()?.host)
    }

    /// `None` for a single node. `identity` is the certificate and the key for clients.
    pub fn plan(
        self,
        identity: Option<(PathBuf, PathBuf)>,
        insecure: bool,
    ) -> Result<Option<NodePlan>> {
        let Some((node, peers)) = self.node_id.zip(self.peers) else { return Ok(None) };
        let absent = || Failure::usage(format!("--peers has no entry for this node, {node}"));
        let listen = ListenAddress::resolve(peers.get(&node).ok_or_else(absent)?.clone())?;
        let security = match (self.peer_ca, self.peer_cert.zip(self.peer_key).or(identity)) {
            (Some(authority), Some((certificate, key))) => PeerSecurity::Tls(
                PeerTls::load(PeerTlsFiles { authority, certificate, key })?.into(),
            ),
            (Some(_), None) => {
                let text =
                    "--peer-ca needs --peer-cert and --peer-key, or --tls-cert and --tls-key";
                return Err(Failure::usage(text));
            }
            (None, _) => without_tls(&peers, insecure)?,
        };
        let (consensus, copy_bytes_per_second) =
            (ConsensusConfig { node, peers }, self.copy_rate as u64);
        Ok(Some(NodePlan { consensus, listen, security, copy_bytes_per_second }))
    }
}

/// A name that does not resolve yet is checked whenever it is dialled.
fn without_tls(peers: &Peers, insecure: bool) -> Result<PeerSecurity> {
    let is_exposed =
        |it: &&String| ListenAddress::resolve(it.to_string()).is_ok_and(|it| it.is_exposed());
    if let Some(address) = peers.values().find(is_exposed) {
        let text =
            format!("{address} is not a loopback address, and the peers lack TLS (--peer-ca)");
        if !insecure {
            return Err(Failure::usage(text).and("pass --insecure to go without it"));
        }
        tracing::warn!("{text}: whoever can reach them can read and delete everything");
    }
    Ok(if insecure { PeerSecurity::Insecure } else { PeerSecurity::Loopback })
}

impl NodePlan {
    pub fn tls(&self) -> Option<Arc<PeerTls>> {
        if let PeerSecurity::Tls(tls) = &self.security { Some(Arc::clone(tls)) } else { None }
    }

    pub fn listen(self) -> Result<ListeningNode> {
        let runtime = NodeRuntime::start(self.listen.bind()?, self.security.clone());
        let runtime =
            runtime.map_err(|error| Failure::other(format!("cannot start the node: {error}")))?;
        Ok(ListeningNode { plan: self, runtime })
    }
}

impl ListeningNode {
    /// Resolves once the other nodes have shown that the cluster works without this one.
    pub async fn confirm_live_cluster(&self) -> Result {
        let (config, host) = (self.plan.consensus.clone(), self.runtime.host.clone());
        Ok(self.runtime.run(async move { confirm_live_cluster(&config, &host).await }).await?)
    }

    /// Resolves once the node is in its cluster.
    pub async fn join(
        &self,
        store: &Store,
        sockets: &Sockets,
        advertise: Option<&Address>,
    ) -> Result<Arc<Node>> {
        let NodePlan { consensus, listen, copy_bytes_per_second, .. } = &self.plan;
        let own_host = address(&listen.given).map_err(Failure::usage)?.host;
        let reached_at = |socket: &TcpListener| {
            let host = advertise.map(|it| &*it.host);
            Some(client_address(socket.local_addr().ok()?, host, &own_host))
        };
        let kafka = advertise.cloned().or_else(|| reached_at(&sockets.kafka));
        let [kafka, http] =
            [kafka, sockets.http.as_ref().and_then(reached_at)].map(|it| Some(it?.to_string()));
        tracing::info!(node = %consensus.node, peers = listen.given, "looking for the cluster");
        let config = NodeConfig {
            consensus: consensus.clone(),
            clients: ClientAddresses { kafka, http },
            copy_bytes_per_second: *copy_bytes_per_second,
        };
        let start = self.runtime.run(Node::start(config, store.clone(), self.runtime.host.clone()));
        tokio::select! {
            node = start => Ok(node?),
            failure = self.panicked() => Err(failure),
        }
    }

    /// Resolves when the node is to stop serving: once it has handed over what it leads after
    /// `signal`, or at once when it has failed.
    pub async fn until_stopped(&self, node: &Node, signal: impl Future<Output = ()>) -> Result {
        let hand_over = async {
            signal.await;
            tracing::info!("handing over what this node leads");
            node.hand_over().await;
        };
        tokio::select! {
            () = hand_over => Ok(()),
            error = node.consensus.failure() => Err(error.into()),
            failure = self.panicked() => Err(failure),
        }
    }

    async fn panicked(&self) -> Failure {
        self.runtime.panicked().await;
        Failure::other("a task of the cluster has panicked, so this node stops")
    }
}

/// A wildcard is no address for clients, so they get the host by which the peers know the node.
fn client_address(bound: SocketAddr, advertised: Option<&str>, own_host: &str) -> Address {
    let listener = (!bound.ip().is_unspecified()).then(|| bound.ip().to_string());
    let host = advertised.map(String::from).or(listener).unwrap_or_else(|| own_host.into());
    Address { host, port: bound.port() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_peers_has_each_node_once_at_an_address_that_can_be_dialled() {
        assert_eq!(peers("1=a.example:1, 2=[::1]:2").unwrap().len(), 2);
        let bad =
            ["", "1", "1=a", "1=a:0", "1=0.0.0.0:1", "1=[::]:1", "1=a:1,1=b:1", "1=a:1,2=a:1"];
        assert!(bad.into_iter().chain(["2147483648=a:1"]).all(|it| peers(it).is_err()));
    }

    #[test]
    fn a_peer_beyond_loopback_needs_tls_or_insecure() {
        let [near, far] =
            ["1=127.0.0.1:1", "1=127.0.0.1:1,2=192.0.2.1:1"].map(|it| peers(it).unwrap());
        assert!(matches!(without_tls(&near, false), Ok(PeerSecurity::Loopback)));
        assert!(without_tls(&far, false).is_err_and(|it| it.to_string().contains("192.0.2.1:1")));
        assert!(matches!(without_tls(&far, true), Ok(PeerSecurity::Insecure)));
    }

    #[test]
    fn clients_are_never_sent_to_a_wildcard() {
        let told =
            |bound: &str, given| client_address(bound.parse().unwrap(), given, "own").to_string();
        assert_eq!(told("0.0.0.0:80", None), "own:80");
        assert_eq!(told("[::1]:80", None), "[::1]:80");
        assert_eq!(told("[::]:80", Some("given")), "given:80");
    }
}
