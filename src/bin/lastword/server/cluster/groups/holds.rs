//! Tells the compactor which tombstones groups need, and finds the groups that have missed one.
//!
//! Every replica's compactor asks the metadata itself, so a hold counts from the moment that it is
//! applied, also on a replica that has just been copied. A node that may be behind drops nothing.
//!
//! Clients with bare offsets read from leaders, so only a leader judges them. It does so when it
//! drops a tombstone, since they may commit beyond it at once, and whenever its queue has changed.
//! Replicas compact independently, so a leader serves those clients only while the metadata has its
//! findings. Then none of them reads past a missing tombstone unmarked, even if the leader dies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lastword::{Checkpoint, CleanupPolicy, ErrorKind, Queue, TombstoneHold, TombstoneHolds};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::super::metadata::State;
use super::super::metadata::groups::{Clock, Finding, GroupChange, Loss, Reader, Record, Verdict};
use super::super::replication::{Leadership, Replicas};
use super::super::{JobLength, QueueId, Result};
use super::ClusterGroups;

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A drop that has not happened by then has failed.
const DROP_TIME: Duration = Duration::from_secs(60);
const FINDINGS_PER_COMMAND: usize = 10_000;

#[derive(Default)]
pub(super) struct Watcher {
    drops: Mutex<Vec<AnnouncedDrop>>,
    /// The queues in which nothing was found, as they were then. It is held during a check.
    checked: tokio::sync::Mutex<BTreeMap<QueueId, QueueMarks>>,
    judged: Mutex<BTreeMap<QueueId, Judged>>,
}

/// The metadata has what a leader has found in this epoch, with the tombstones gone up to there.
#[derive(Clone, Copy)]
struct Judged {
    epoch: u32,
    dropped_to: u64,
}

impl Watcher {
    /// `None` until the leadership's first check is stored.
    fn judged_to(&self, leadership: &Leadership) -> Option<u64> {
        let judged = *self.judged.lock().get(&leadership.at.queue)?;
        (judged.epoch == leadership.at.epoch).then_some(judged.dropped_to)
    }
}

/// Tombstones that were about to go, and the groups that needed them.
struct AnnouncedDrop {
    queue: Queue,
    below: u64,
    at: Instant,
    findings: Vec<Finding>,
}

/// All that can make a difference to a queue's readers.
#[derive(Clone, Copy, PartialEq)]
struct QueueMarks {
    epoch: u32,
    revision: u64,
    start: u64,
    dropped_to: u64,
}

fn queue_id(state: &State, topic: &str, number: u32) -> Option<QueueId> {
    Some(state.topology.topics.get(topic)?.queues.get(&number)?.id)
}

fn missed_delete(record: &Record) -> Verdict {
    Verdict::Lost(Loss::MissedDelete { from: record.needs_from() })
}

fn is_compacted(queue: &Queue) -> bool {
    queue.topic().config().cleanup_policy != CleanupPolicy::Delete
}

pub(super) fn may_serve(
    cluster: &ClusterGroups,
    leadership: &Leadership,
) -> lastword::Result<bool> {
    let dropped_to = leadership.queue.delete_watermarks()?.dropped_to;
    let judged_to = cluster.watcher.judged_to(leadership);
    if judged_to == Some(dropped_to) || !is_compacted(&leadership.queue) {
        return Ok(true);
    }
    Ok(cluster.read(|State { groups, .. }| {
        let lacks_mark = |it: &Record| {
            !it.is_unsettled() && !it.has_missed_delete() && it.misses(dropped_to, &groups.clock)
        };
        let is_due = |it: &Record| it.is_bare() && (judged_to.is_none() || lacks_mark(it));
        !groups.readers(leadership.at.queue).any(|(_, record)| is_due(record))
    }))
}

impl TombstoneHolds for ClusterGroups {
    fn lowest_hold(&self, topic: &str, queue: u32) -> lastword::Result<Option<TombstoneHold>> {
        self.check_current().map_err(|error| {
            let text = format!("tombstones stay while the groups are unknown: {error}");
            lastword::Error::new(ErrorKind::Interrupted, text)
        })?;
        Ok(self.read(|state| {
            let readers = state.groups.readers(queue_id(state, topic, queue)?);
            let holding = readers.filter(|(_, record)| record.holds(&state.groups.clock));
            let (group, record) = holding.min_by_key(|(_, record)| record.needs_from())?;
            Some(TombstoneHold::new(&*group.name, record.needs_from()))
        }))
    }

    /// What is applied here is on the disks of a majority.
    fn sync_holds(&self, _: &str) -> lastword::Result<()> {
        Ok(())
    }

    fn before_drop(&self, topic: &str, queue: u32, below: u64) {
        let Some(id) = self.read(|state| queue_id(state, topic, queue)) else { return };
        let Ok(leadership) = self.replicas.leadership(id) else { return };
        let findings = self.read(|State { groups, .. }| {
            let unmarked = groups.readers(id).filter(|(_, it)| !it.has_missed_delete());
            let missing = unmarked.filter(|(_, it)| it.misses(below, &groups.clock));
            Vec::from_iter(
                missing.map(|(group, it)| Finding::new(group, id, it, missed_delete(it))),
            )
        });
        if !findings.is_empty() {
            let (queue, at) = (leadership.queue.clone(), Instant::now());
            self.watcher.drops.lock().push(AnnouncedDrop { queue, below, at, findings });
        }
    }
}

pub(super) async fn watch_queues(groups: &ClusterGroups) {
    let mut roles = groups.replicas.reconciled();
    loop {
        _ = timeout(CHECK_INTERVAL, roles.changed()).await;
        _ = check_queues(groups).await;
    }
}

/// Returns once the metadata has all that is to be found in the queues that lead here.
pub(super) async fn check_queues(groups: &ClusterGroups) -> Result {
    let mut checked = groups.watcher.checked.lock().await;
    let all = groups.replicas.leaderships().into_iter();
    let (leaderships, unread): (Vec<_>, Vec<_>) =
        groups.read(|state| all.partition(|it| state.groups.revision(it.at.queue).is_some()));
    let mut judged = BTreeMap::from_iter(
        unread.iter().map(|it| (it.at.queue, Judged { epoch: it.at.epoch, dropped_to: 0 })),
    );
    if leaderships.iter().any(|it| groups.watcher.judged_to(it).is_none()) {
        groups.replicas.consensus.sync().await?;
    }
    let drops = std::mem::take(&mut *groups.watcher.drops.lock());
    if leaderships.is_empty() && drops.is_empty() {
        *groups.watcher.judged.lock() = judged;
        return Ok(());
    }
    let (replicas, before) = (Arc::clone(&groups.replicas), std::mem::take(&mut *checked));
    let look = move || {
        let has_happened = |it: &AnnouncedDrop| {
            it.queue.delete_watermarks().is_ok_and(|now| now.dropped_to >= it.below)
        };
        let drops: (Vec<_>, Vec<_>) = drops.into_iter().partition(has_happened);
        let found = leaderships.iter().filter_map(|it| judge_queue(&replicas, it, &before));
        (drops, Vec::from_iter(found))
    };
    let ((happened, mut awaited), found) =
        groups.replicas.host.blocking(JobLength::Long, look).await;
    awaited.retain(|it| it.at.elapsed() < DROP_TIME);
    // They come first, and stay until they are stored, since nothing else may show them.
    let mut findings = Vec::from_iter(happened.iter().flat_map(|it| it.findings.clone()));
    groups.watcher.drops.lock().append(&mut awaited);
    for (queue, marks, more) in found {
        checked.extend(more.is_empty().then_some((queue, marks)));
        judged.insert(queue, Judged { epoch: marks.epoch, dropped_to: marks.dropped_to });
        findings.extend(more);
    }
    let stored = store_findings(groups, &findings).await;
    stored.inspect_err(|_| groups.watcher.drops.lock().extend(happened))?;
    *groups.watcher.judged.lock() = judged;
    Ok(())
}

async fn store_findings(groups: &ClusterGroups, findings: &[Finding]) -> Result {
    for part in findings.chunks(FINDINGS_PER_COMMAND) {
        let is_marked = |it: &&Finding| groups.read(|state| state.groups.marked_by(it).is_some());
        let losses = part.iter().filter(|it| !is_marked(it));
        let losses = BTreeMap::from_iter(losses.map(|it| ((it.group, it.queue), it)));
        groups.propose(GroupChange::Found(part.into())).await?;
        losses.into_values().for_each(|finding| warn_if_marked(groups, finding));
    }
    Ok(())
}

fn warn_if_marked(groups: &ClusterGroups, finding: &Finding) {
    let names = groups.read(|state| {
        let (topic, queue, _) = state.topology.queue(finding.queue)?;
        Some((state.groups.marked_by(finding)?.name.clone(), topic.name.clone(), queue))
    });
    if let Some((group, topic, queue)) = names {
        let advice = "discard what it has built, and reset it";
        tracing::warn!(group, topic, queue, "a group may have missed a delete; {advice}");
    }
}

/// `None` if the queue cannot be read.
fn judge_queue(
    replicas: &Replicas,
    leadership: &Leadership,
    checked: &BTreeMap<QueueId, QueueMarks>,
) -> Option<(QueueId, QueueMarks, Vec<Finding>)> {
    let (queue, id) = (&leadership.queue, leadership.at.queue);
    // These are read before the records, so they show no drop that a later commit has allowed.
    let (start, dropped_to) =
        (queue.offsets().ok()?.start, queue.delete_watermarks().ok()?.dropped_to);
    let revision = replicas.consensus.read(|state| state.groups.revision(id))?;
    let marks = QueueMarks { epoch: leadership.at.epoch, revision, start, dropped_to };
    if checked.get(&id) == Some(&marks) {
        return Some((id, marks, Vec::new()));
    }
    let (readers, clock) = replicas.consensus.read(|State { groups, .. }| {
        let subject = |(group, record): (_, &Record)| {
            (Finding::new(group, id, record, Verdict::Settled(dropped_to)), record.clone())
        };
        (Vec::from_iter(groups.readers(id).map(subject)), groups.clock.clone())
    });
    // This is read after them, so it is not below any floor that this replica has given.
    let applied_to = queue.delete_watermarks().ok()?.applied_to;
    let findings = readers.iter().flat_map(|(finding, record)| {
        let lowered = record.has_floor_above(applied_to).then_some(Verdict::Lowered(applied_to));
        let verdicts = judge(queue, marks, record, &clock).into_iter().chain(lowered);
        verdicts.map(move |verdict| finding.with(verdict))
    });
    Some((id, marks, findings.collect()))
}

/// What is to be said of a record that it does not show yet.
fn judge(queue: &Queue, marks: QueueMarks, record: &Record, clock: &Clock) -> Option<Verdict> {
    let is_passed = match &record.reader {
        Reader::Bare { is_settled: false, .. } => return Some(Verdict::Settled(marks.dropped_to)),
        _ if record.has_missed_delete() => return None,
        _ if record.misses(marks.dropped_to, clock) => return Some(missed_delete(record)),
        Reader::Bare { .. } => record.committed_offset().is_some_and(|it| it < marks.start),
        Reader::Position(bytes) => {
            let position = Checkpoint::from_bytes(bytes).ok()?.get(queue.number())?;
            queue.check_position(&position).is_err_and(|it| it.kind() == ErrorKind::PositionLost)
        }
    };
    // Retention and trims remove tombstones too, which matters only on a compacted topic.
    let verdict = match is_compacted(queue) {
        true => missed_delete(record),
        false => Verdict::Lost(Loss::Passed),
    };
    (is_passed && record.loss.is_none()).then_some(verdict)
}
