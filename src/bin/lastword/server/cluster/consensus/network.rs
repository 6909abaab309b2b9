//! Raft's own requests: sending them, and answering them.

use std::sync::Arc;
use std::time::Duration;

use lastword::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    VoteRequest,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;

use super::super::peer::{Peers, Rpc};
use super::super::{Error, MemberId, Result};
use super::messages::{
    Append, Appended, Installed, SnapshotPart, TransferLeader, Transferred, Vote, Voted,
};
use super::quorum::Quorum;
use super::serve;
use super::types::{Raft, RaftVote, Snapshot, SnapshotMeta, Types};

/// It only bounds a peer whose disk hangs. A link that stalls fails sooner by itself.
const TIMEOUT: Duration = Duration::from_secs(10);
const PART_BYTES: usize = 4 << 20;
const MOST_SNAPSHOT_BYTES: usize = 2 << 30;

/// The snapshot that is arriving.
type Incoming = Option<(RaftVote, SnapshotMeta, Vec<u8>)>;

#[derive(Clone)]
pub(super) struct Network {
    pub peers: Peers,
    pub quorum: Arc<Quorum>,
}

pub(super) struct Client {
    network: Network,
    to: MemberId,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, to: MemberId, address: &String) -> Client {
        self.peers.set_address(to, address);
        Client { network: self.clone(), to }
    }
}

impl Client {
    /// openraft counts no failure as a vote or a pre-vote.
    async fn call<R: Rpc>(&self, request: R) -> Result<R::Reply, Unreachable<Types>> {
        let reply = self.network.peers.call(self.to, request, TIMEOUT).await;
        reply.map_err(Unreachable::from_string)
    }
}

type Sent<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendResult<Types>> {
        let append = Append { request, quorum_age: self.network.quorum.age() };
        Ok(self.call(append).await?.map_err(Into::into))
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Sent<Voted> {
        Ok(self.call(Vote::Real(request)).await?)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Sent<Voted> {
        Ok(self.call(Vote::Pre(request)).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Sent<Transferred> {
        Ok(self.call(TransferLeader(request)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: RaftVote,
        Snapshot { meta, snapshot }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let send = async {
            let mut installed = None;
            for start in (0..snapshot.len()).step_by(PART_BYTES) {
                let end = snapshot.len().min(start + PART_BYTES);
                let (bytes, is_last) = (snapshot.slice(start..end), end == snapshot.len());
                let (meta, offset) = (meta.clone(), start as u64);
                installed = self.call(SnapshotPart { vote, meta, offset, bytes, is_last }).await?;
            }
            installed.ok_or_else(|| Unreachable::from_string("the snapshot was not installed"))
        };
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            installed = send => Ok(installed?),
        }
    }
}

/// Answers the requests of other members' Raft.
#[derive(Clone)]
pub(super) struct Responder {
    raft: Raft,
    quorum: Arc<Quorum>,
    incoming: Arc<Mutex<Incoming>>,
}

impl Responder {
    pub fn serve(raft: Raft, Network { peers, quorum }: Network) {
        let this = Self { raft, quorum, incoming: Arc::default() };
        serve(&peers, &this, Self::on_append);
        serve(&peers, &this, Self::on_vote);
        serve(&peers, &this, Self::on_snapshot_part);
        serve(&peers, &this, |this, _, TransferLeader(request)| async move {
            this.raft.handle_transfer_leader(request).await.map_err(Error::unavailable)
        });
    }

    async fn on_append(self, _: MemberId, append: Append) -> Result<Appended> {
        let appended = self.raft.append_entries(append.request).await;
        let appended = appended.map_err(Error::unavailable)?;
        if let Some(age) = append.quorum_age
            && !matches!(appended, Err(AppendError::HigherVote(_)))
        {
            self.quorum.note(age);
        }
        Ok(appended.map_err(Into::into))
    }

    async fn on_vote(self, _: MemberId, vote: Vote) -> Result<Voted> {
        match vote {
            Vote::Pre(request) => self.raft.pre_vote(request).await,
            Vote::Real(request) => self.raft.vote(request).await,
        }
        .map_err(Error::unavailable)
    }

    async fn on_snapshot_part(self, _: MemberId, part: SnapshotPart) -> Result<Installed> {
        let Some((vote, meta, bytes)) = self.gather(part)? else { return Ok(None) };
        let snapshot = Snapshot { meta, snapshot: bytes.into() };
        self.raft.install_full_snapshot(vote, snapshot).await.map(Some).map_err(Error::unavailable)
    }

    /// Returns the snapshot once it is whole.
    fn gather(&self, part: SnapshotPart) -> Result<Incoming> {
        let SnapshotPart { vote, meta, offset, bytes, is_last } = part;
        let mut incoming = self.incoming.lock();
        if offset == 0 {
            *incoming = Some((vote, meta.clone(), Vec::new()));
        }
        let continued = incoming.as_mut().filter(|(their_vote, their_meta, so_far)| {
            *their_vote == vote
                && *their_meta == meta
                && so_far.len() as u64 == offset
                && so_far.len() + bytes.len() <= MOST_SNAPSHOT_BYTES
        });
        let misplaced = || Error::unavailable("a part of a snapshot is out of place");
        continued.ok_or_else(misplaced)?.2.extend_from_slice(&bytes);
        Ok(incoming.take_if(|_| is_last))
    }
}
