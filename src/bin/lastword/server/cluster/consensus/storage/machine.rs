//! Raft's state machine. It is in memory, and is rebuilt from the last snapshot and the log.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::{Stream, TryStreamExt};
use lastword::Bytes;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use super::super::super::MemberId;
use super::super::super::host::{Host, JobLength};
use super::super::super::metadata::{Applied, Members, State};
use super::super::super::peer::{Departure, Peers};
use super::super::types::{
    Entry, LogId, Membership, Outcome, Snapshot, SnapshotMeta, Types, weight,
};
use super::table::{Key, Row, SnapshotHead, decode, encode, parts, row};
use super::{Stored, Writer};

/// The least that the log must grow by before a snapshot is worth its sync.
const LEAST_GROWTH: usize = 32 << 10;

/// What a snapshot holds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Image {
    departed: BTreeMap<MemberId, Departure>,
    state: State,
}

/// What the rest of the node sees of the machine.
#[derive(Default)]
pub struct Published {
    pub state: watch::Sender<State>,
    /// The index after the last that was applied.
    pub applied: watch::Sender<u64>,
    /// The weight of the entries that were applied since the last snapshot.
    growth: AtomicUsize,
    snapshot_bytes: AtomicUsize,
}

impl Published {
    /// Whether the log outweighs a snapshot, which keeps their cost for each entry constant.
    pub fn is_snapshot_due(&self) -> bool {
        let threshold = self.snapshot_bytes.load(Ordering::Relaxed).max(LEAST_GROWTH);
        self.growth.load(Ordering::Relaxed) >= threshold
    }
}

#[derive(Clone)]
struct Snapshots {
    /// With its number. The lock is held while it is being replaced.
    current: Arc<Mutex<Option<(u64, Snapshot)>>>,
    published: Arc<Published>,
    writer: Writer,
    host: Host,
}

pub struct Machine {
    last: Option<LogId>,
    membership: Membership,
    departed: BTreeMap<MemberId, Departure>,
    published: Arc<Published>,
    snapshots: Snapshots,
    peers: Peers,
}

pub struct Builder {
    meta: SnapshotMeta,
    image: Arc<Image>,
    snapshots: Snapshots,
}

fn snapshot_rows(number: u64, bytes: &Bytes) -> impl Iterator<Item = Row> {
    parts(bytes, move |part| Key::SnapshotPart { number, part })
}

impl Snapshots {
    /// Makes it the current one, durably, unless that is as new.
    async fn store(&self, snapshot: Snapshot) -> io::Result<()> {
        let mut current = self.current.lock().await;
        if current.as_ref().is_some_and(|it| it.1.meta.last_log_id > snapshot.meta.last_log_id) {
            return Ok(());
        }
        let number = current.as_ref().map_or(0, |it| it.0 + 1);
        snapshot_rows(number, &snapshot.snapshot).for_each(|part| self.writer.defer(vec![part]));
        let old = current.iter().flat_map(|(number, old)| snapshot_rows(*number, &old.snapshot));
        let mut rows = Vec::from_iter(old.map(|(key, _)| (key, None)));
        rows.push(row(Key::Snapshot, &SnapshotHead { number, meta: snapshot.meta.clone() }));
        self.writer.write(rows).await?;
        self.published.snapshot_bytes.store(snapshot.snapshot.len(), Ordering::Relaxed);
        *current = Some((number, snapshot));
        Ok(())
    }
}

impl Machine {
    pub fn new(stored: Stored, writer: Writer, peers: Peers, host: Host) -> Self {
        writer.defer(stored.orphans.into_iter().map(|key| (key, None)).collect());
        let (current, image) = stored.snapshot.map(|it| ((it.0, it.1), it.2)).unzip();
        let restored = current.as_ref().map(|it| it.1.meta.clone()).zip(image);
        let bytes = current.as_ref().map_or(0, |it| it.1.snapshot.len());
        let published = Arc::new(Published { snapshot_bytes: bytes.into(), ..Default::default() });
        let current = Arc::new(Mutex::new(current));
        let snapshots = Snapshots { current, published: published.clone(), writer, host };
        let (last, membership, departed) = Default::default();
        let mut machine = Self { last, membership, departed, published, snapshots, peers };
        if let Some((meta, image)) = restored {
            machine.restore(meta, image);
        }
        machine
    }

    pub fn published(&self) -> Arc<Published> {
        self.published.clone()
    }

    fn restore(&mut self, meta: SnapshotMeta, image: Image) {
        (self.last, self.membership) = (meta.last_log_id, meta.last_membership);
        self.departed = image.departed;
        self.tell_peers();
        self.published.state.send_replace(image.state);
        self.published.growth.store(0, Ordering::Relaxed);
        self.publish_applied();
    }

    fn tell_peers(&self) {
        self.membership.nodes().for_each(|(id, address)| self.peers.set_address(*id, address));
        self.departed.iter().for_each(|(id, departure)| self.peers.depart(*id, *departure));
    }

    fn publish_applied(&self) {
        self.published.applied.send_replace(self.last.map_or(0, |it| it.index + 1));
    }

    fn apply_entry(&mut self, state: &mut State, entry: Entry) -> io::Result<Outcome> {
        self.published.growth.fetch_add(weight(&entry), Ordering::Relaxed);
        let outcome = apply(state, &mut self.departed, &entry)?;
        if let EntryPayload::Membership(membership) = entry.payload {
            self.membership = Membership::new(Some(entry.log_id), membership);
            self.tell_peers();
        }
        self.last = Some(entry.log_id);
        Ok(outcome)
    }
}

/// The state after all of a stopped member's log. Its last entries may not have been committed.
pub fn replay(stored: Stored) -> io::Result<State> {
    let (last, image) = stored.snapshot.map(|it| (it.1.meta.last_log_id, it.2)).unzip();
    let Image { mut departed, mut state } = image.unwrap_or_default();
    for (_, (entry, _)) in stored.entries.range(last.flatten().map_or(0, |it| it.index + 1)..) {
        apply(&mut state, &mut departed, entry)?;
    }
    Ok(state)
}

fn apply(
    state: &mut State,
    departed: &mut BTreeMap<MemberId, Departure>,
    entry: &Entry,
) -> io::Result<Outcome> {
    let index = entry.log_id.index;
    Ok(Outcome(match &entry.payload {
        EntryPayload::Blank => Ok(Applied::Done),
        EntryPayload::Normal(proposal) => {
            // To skip it would be to part from the nodes that understand it.
            let unknown = |_| io::Error::other("a command needs a later release of lastword");
            state.apply(index, decode(&proposal.0).map_err(unknown)?)
        }
        EntryPayload::Membership(membership) => {
            let nodes = membership.nodes().map(|(id, address)| (*id, address.clone()));
            state.set_members(index, follow_membership(nodes.collect(), departed, state));
            Ok(Applied::Done)
        }
    }))
}

/// The members from now on. One is replaced as soon as its successor is a learner, so no node ever
/// has two.
fn follow_membership(
    mut members: Members,
    departed: &mut BTreeMap<MemberId, Departure>,
    before: &State,
) -> Members {
    members.retain(|id, _| !departed.contains_key(id));
    for old in before.topology.members.keys() {
        if members.keys().any(|new| new.node == old.node && new != old) {
            members.remove(old);
            departed.insert(*old, Departure::Replaced);
        } else if !members.contains_key(old) {
            departed.insert(*old, Departure::Removed);
        }
    }
    members
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Membership)> {
        Ok((self.last, self.membership.clone()))
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let entries: Vec<_> = entries.try_collect().await?;
        let mut outcomes = Ok(Vec::new());
        self.published().state.send_modify(|state| {
            let apply = |(entry, responder)| Ok((self.apply_entry(state, entry)?, responder));
            outcomes = entries.into_iter().map(apply).collect::<io::Result<_>>();
        });
        self.publish_applied();
        for (outcome, responder) in outcomes? {
            _ = responder.map(|responder| responder.send(outcome));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        self.published.growth.store(0, Ordering::Relaxed);
        let meta =
            SnapshotMeta { last_log_id: self.last, last_membership: self.membership.clone() };
        let (departed, state) = (self.departed.clone(), self.published.state.borrow().clone());
        let image = Arc::new(Image { departed, state });
        Builder { meta, image, snapshots: self.snapshots.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, snapshot: Bytes) -> io::Result<()> {
        let bytes = snapshot.clone();
        let image = self.snapshots.host.blocking(JobLength::Long, move || decode(&bytes)).await;
        let image = image.map_err(io::Error::other)?;
        self.snapshots.store(Snapshot { meta: meta.clone(), snapshot }).await?;
        self.restore(meta.clone(), image);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshots.current.lock().await.as_ref().map(|it| it.1.clone()))
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let image = self.image.clone();
        let bytes = self.snapshots.host.blocking(JobLength::Long, move || encode(&image)).await;
        let snapshot = Snapshot { meta: self.meta.clone(), snapshot: bytes };
        self.snapshots.store(snapshot.clone()).await.map(|()| snapshot)
    }
}
