//! Proposals, read barriers and changes of the members, which any node takes and the controller serves.

use std::time::Duration;

use lastword::ErrorKind;
use openraft::ReadPolicy;
use openraft::errors::{ClientWriteError, RaftError};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use super::super::metadata::{Applied, Command};
use super::super::peer::frame;
use super::super::{Error, MemberId, NodeId, Result};
use super::messages::{ChangeMembers, Ping, Propose, Proposed, ReadIndex};
use super::types::{Proposal, Types};
use super::{Consensus, serve};

/// How long a request is retried while it has changed nothing.
pub(super) const PATIENCE: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(50);
const MOST_COMMAND_BYTES: usize = 8 << 20;

/// Waits for the next round of [`ReadIndex`].
pub(super) type Reader = oneshot::Sender<Result<u64>>;

pub(super) fn write_error(error: RaftError<Types, ClientWriteError<Types>>) -> Error {
    match error {
        RaftError::APIError(ClientWriteError::ForwardToLeader(_)) => no_controller(),
        RaftError::APIError(ClientWriteError::ChangeMembershipError(it)) => Error::unavailable(it),
        RaftError::APIError(_) => Error::in_doubt("the controller has changed"),
        RaftError::Fatal(_) => Error::in_doubt("the controller has stopped"),
    }
}

fn no_controller() -> Error {
    Error::unavailable(
        "the cluster has no controller at the moment; a majority of its nodes must be up",
    )
}

fn check_size(proposal: &Proposal) -> Result {
    let refusal = || format!("{proposal} is over the cluster's limit of {MOST_COMMAND_BYTES}");
    match proposal.0.len() <= MOST_COMMAND_BYTES {
        true => Ok(()),
        false => Err(Error::refused(ErrorKind::TooLarge, refusal())),
    }
}

impl Consensus {
    /// From any node. It returns once the command is applied here, and retries for a few seconds
    /// while nothing was written.
    pub async fn propose(&self, command: impl Into<Command>) -> Result<Applied> {
        let encoded = postcard::to_stdvec(&command.into());
        let encoded = encoded.map_err(|error| Error::refused(ErrorKind::InvalidInput, error))?;
        let request = Propose(Proposal(encoded.into()));
        check_size(&request.0)?;
        let propose = |to| self.peers().call(to, request.clone(), PATIENCE);
        let (index, outcome) = self.at_controller(propose).await?;
        self.wait_for_applied(index).await.map_err(Error::in_doubt)?;
        outcome.0
    }

    /// Returns once all that was committed before the call is applied here. Concurrent calls share
    /// a round.
    pub async fn sync(&self) -> Result {
        let index = self.at_controller(|_| async {
            let (reader, index) = oneshot::channel();
            _ = self.0.readers.send(reader);
            index.await.unwrap_or_else(|_| Err(no_controller()))
        });
        self.wait_for_applied(index.await?).await
    }

    /// From any node. The node at the address must be running, blank, and have that id.
    pub async fn add(&self, node: NodeId, address: String) -> Result {
        self.change_members(ChangeMembers::Add(node, address)).await
    }

    /// From any node. A member that is gone already is no error.
    pub async fn remove(&self, member: MemberId) -> Result {
        self.change_members(ChangeMembers::Remove(member)).await
    }

    async fn change_members(&self, change: ChangeMembers) -> Result {
        let ask = |to| self.peers().call(to, change.clone(), 3 * PATIENCE);
        let index = self.at_controller(ask).await?;
        self.wait_for_applied(index).await.map_err(Error::in_doubt)
    }

    async fn wait_for_applied(&self, index: u64) -> Result {
        let mut applied = self.0.published.applied.subscribe();
        match timeout(PATIENCE, applied.wait_for(|next| *next > index)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(Error::unavailable(format!("{} is behind the controller", self.me()))),
        }
    }

    /// Repeats an attempt while it is unavailable, and a majority may yet be found in time.
    async fn at_controller<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn(MemberId) -> F,
    ) -> Result<T> {
        let (deadline, mut changes) = (Instant::now() + PATIENCE, self.controller());
        loop {
            let controller = *changes.borrow_and_update();
            let result = match controller {
                Some(controller) => attempt(controller.member).await,
                None => Err(no_controller()),
            };
            match result {
                Err(Error::Unavailable(_)) if !self.has_quorum() => return Err(no_controller()),
                Err(Error::Unavailable(_)) if Instant::now() < deadline => {}
                result => return result,
            }
            _ = timeout_at(Instant::now() + RETRY, changes.changed()).await;
        }
    }

    /// A round serves only those who asked before it began.
    pub(super) async fn run_read_rounds(&self, mut queue: mpsc::UnboundedReceiver<Reader>) {
        let (mut readers, mut changes) = (Vec::new(), self.controller());
        while queue.recv_many(&mut readers, usize::MAX).await > 0 {
            let controller = *changes.borrow_and_update();
            let index = match controller {
                None => Err(no_controller()),
                Some(controller) => tokio::select! {
                    biased;
                    index = self.peers().call(controller.member, ReadIndex, PATIENCE / 2) => {
                        index.map_err(Error::repeatable)
                    }
                    _ = changes.changed() => Err(no_controller()),
                },
            };
            readers.drain(..).for_each(|reader| _ = reader.send(index.clone()));
        }
    }

    pub(super) fn serve_requests(&self) {
        serve(self.peers(), self, Self::on_propose);
        serve(self.peers(), self, |_, _, Ping| async { Ok(()) });
        serve(self.peers(), self, |this, _, ReadIndex| async move { this.read_index().await });
    }

    async fn on_propose(self, _: MemberId, Propose(proposal): Propose) -> Result<Proposed> {
        // An entry that cannot be decoded would stop every node.
        check_size(&proposal)?;
        frame::decode::<Command>(&proposal.0).map_err(|error| {
            let text = format_args!("the controller does not know this command: {error}");
            Error::refused(ErrorKind::Unsupported, text)
        })?;
        let written = self.0.raft.client_write(proposal).await.map_err(write_error)?;
        Ok((written.log_id.index, written.data))
    }

    /// Fails unless a majority confirms that this node is the controller.
    pub(super) async fn read_index(&self) -> Result<u64> {
        let confirmed = self.0.raft.ensure_linearizable(ReadPolicy::ReadIndex).await;
        confirmed.map(|it| it.index()).map_err(|_| no_controller())
    }
}
