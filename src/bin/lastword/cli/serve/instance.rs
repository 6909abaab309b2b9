//! A server from the opening of its store until it has closed it.

use std::cell::OnceCell;
use std::io;
use std::sync::Arc;

use lastword::{ErrorKind, OpenOptions, Store};
use tokio::time::{Instant, timeout_at};

use super::cluster::ListeningNode;
use super::{announce, damaged};
use crate::cli::context::{Context, close_after};
use crate::cli::repair::is_node;
use crate::output::log::ServerLog;
use crate::process::failure::{Failure, Result, Status};
use crate::process::interrupt::{Hangup, Interrupt, POLL};
use crate::process::socket::{self, SocketFile};
use crate::server::service::{Logins, Service};
use crate::server::{self, NODE_DRAIN_TIMEOUT, PeerTls, Security, ServerConfig, Sockets, Tls};

pub struct Instance<'a> {
    pub context: &'a Context,
    pub log: &'a ServerLog,
    pub config: ServerConfig,
    pub sockets: Sockets,
    pub signals: &'a Signals,
    /// Whether it faces a network, and so admits nobody without a user.
    pub needs_user: bool,
}

pub struct Signals {
    interrupt: Interrupt,
    /// `None` if there is nothing to read again.
    hangup: Option<Hangup>,
    tls: Option<Arc<Tls>>,
    peer_tls: Option<Arc<PeerTls>>,
}

impl Signals {
    pub fn new(
        interrupt: Interrupt,
        tls: Option<Arc<Tls>>,
        peer_tls: Option<Arc<PeerTls>>,
    ) -> Result<Self> {
        let hangup = (tls.is_some() || peer_tls.is_some()).then(Hangup::catch).transpose()?;
        Ok(Self { interrupt, hangup, tls, peer_tls })
    }

    /// Until then it reads the certificates again at each SIGHUP.
    async fn stop_requested(&self) {
        while !self.interrupt.requested() {
            tokio::time::sleep(POLL).await;
            if self.hangup.as_ref().is_some_and(Hangup::take) {
                self.tls.iter().for_each(|tls| tls.reload());
                self.peer_tls.iter().for_each(|tls| tls.reload());
            }
        }
    }
}

impl Instance<'_> {
    pub fn run_alone(mut self, options: &OpenOptions) -> Result {
        let (store, signals) = (self.context.open(options)?, self.signals);
        close_after(&store, || {
            let advice = "start it with its --node-id and --peers";
            self.context.check_standalone(&store, advice)?;
            let _socket = self.bind_socket();
            self.serve(Service::new(store.clone()), signals.stop_requested(), async {})
        })
    }

    pub fn run_as(mut self, listening: ListeningNode, options: &OpenOptions) -> Result {
        let options = &options.clone().await_tombstone_holds();
        let (store, signals) = (self.open_replica(&listening, options)?, self.signals);
        close_after(&store, || {
            // Its tasks end before the store closes.
            let (listening, _socket) = (listening, self.bind_socket());
            let node =
                self.wait(listening.join(&store, &self.sockets, self.config.advertise.as_ref()))?;
            // A node that has failed has none, and waits for no other node's reads.
            let deadline = OnceCell::new();
            let stopped = async {
                let stopped = listening.until_stopped(&node, signals.stop_requested()).await;
                stopped.inspect(|()| _ = deadline.set(Instant::now() + NODE_DRAIN_TIMEOUT))
            };
            let finish = async {
                if let Some(deadline) = deadline.get() {
                    _ = timeout_at(*deadline, node.reads.drained()).await;
                }
                node.shutdown().await;
            };
            self.serve(Service::on_node(Arc::clone(&node))?, stopped, finish)?
        })
    }

    /// A node's store that will not open is set aside, once the other nodes have shown that they
    /// work. They have no copy of any other store.
    fn open_replica(&self, listening: &ListeningNode, options: &OpenOptions) -> Result<Store> {
        let dir = &self.context.dir;
        let is_of_node = || is_node(dir) || damaged::is_nearly_set_aside(dir);
        let open = || match self.context.open(options) {
            Err(damage) if damage.kind() == Some(ErrorKind::Damaged) && is_of_node() => {
                Ok(Err(damage))
            }
            opened => opened.map(Ok),
        };
        match open()? {
            Ok(store) => return Ok(store),
            Err(damage) => tracing::error!("{damage}; it is copied afresh if the other nodes work"),
        }
        self.wait(listening.confirm_live_cluster())?;
        // It may have been repaired during the wait.
        open()?.or_else(|damage| {
            let aside = damaged::set_aside(dir)
                .map_err(|error| damage.and(format_args!("it cannot be set aside: {error}")))?;
            tracing::warn!(
                dir = ?aside,
                "the damaged store is set aside; keep it until \"lastword cluster status\" shows no \
                 queue leaderless or short of replicas, since it may have a queue's only copy"
            );
            self.context.open(options)
        })
    }

    /// Refuses clients until `step` is done. A signal ends the command, which is no failure.
    fn wait<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let unless_stopped = async {
            tokio::select! {
                done = step => done,
                () = self.signals.stop_requested() => Err(Failure::new(Status::Done, "stopped")),
            }
        };
        server::while_starting(&self.sockets, self.signals.tls.as_ref(), unless_stopped)
            .map_err(cannot_serve)?
    }

    fn bind_socket(&mut self) -> Option<SocketFile> {
        let socket = socket::bind(&self.context.dir).inspect_err(|error| {
            tracing::warn!(
                "cannot make a socket in the store's directory, so other commands can change the \
                 store only with --server: {error}"
            );
        });
        let file;
        (self.sockets.store, file) = socket.ok().unzip();
        file
    }

    fn serve<T>(
        self,
        service: Service,
        shutdown: impl Future<Output = T>,
        finish: impl Future<Output = ()>,
    ) -> Result<T> {
        let security =
            Security { tls: self.signals.tls.clone(), logins: Logins::load(&service.guard)? };
        let has_open_peers = service.writer.is_replicated() && self.signals.peer_tls.is_none();
        if has_open_peers && !security.logins.admits_anonymous() {
            tracing::warn!(
                "the cluster has users, but its peers lack TLS (--peer-ca): any user of this \
                 machine can pass as a node, and read and delete everything"
            );
        }
        // A cluster may have no user yet, and a store's last may have gone since it was checked.
        if self.needs_user && security.logins.admits_anonymous() {
            tracing::warn!(
                "no client is admitted until there is a user; add one with \"lastword user add\""
            );
            security.logins.refuse_anonymous();
        }
        announce(self.log, &self.sockets, &security)?;
        server::run(service, security, self.config, self.sockets, shutdown, finish)
            .map_err(cannot_serve)
    }
}

fn cannot_serve(error: io::Error) -> Failure {
    Failure::other(format!("cannot serve: {error}"))
}
