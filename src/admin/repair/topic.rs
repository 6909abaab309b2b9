//! Verifies and repairs a topic from its files, whether it opens or not.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use super::catch_damage;
use super::inventory::find_queue_id;
use super::queue::{QueueRepair, QueueRepairer};
use super::verify::{JournalCheck, QueueCheck};
use crate::admin::progress::ProgressMeter;
use crate::config::{CleanupPolicy, Routing, TopicConfig};
use crate::disk::Access;
use crate::error::{Error, Result};
use crate::format::catalog::{QueueNode, TOPIC_COPY, TOPIC_FILE, TopicFile};
use crate::format::segment::SegmentId;
use crate::fs::{Dir, quarantine};
use crate::topic::manifest::{load_manifest, random_id, save_copy};
use crate::topic::reshape::{leftover_queues, queue_numbers};

/// How often a queue is read at most, since apparent damage may be another process's writing.
const MAX_CHECK_ATTEMPTS: usize = 4;

/// What a verification found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifyReport {
    /// Each piece of damage. [`Error::damage`] gives its file and offsets.
    pub damage: Vec<Error>,
    /// Unusable indexes and spare manifests, and files of the journal with spoilt copies of
    /// messages. The engine does without them, so they are no damage.
    pub rebuildable: Vec<PathBuf>,
    /// The number of queues that were checked.
    pub queues: u64,
    /// The number of their segments.
    pub segments: u64,
    /// The number of intact messages in those.
    pub messages: u64,
    /// The bytes that hold them.
    pub bytes: u64,
}

impl VerifyReport {
    /// Whether nothing is damaged.
    #[doc(alias = "is_ok")]
    pub fn is_sound(&self) -> bool {
        self.damage.is_empty()
    }
}

/// What a repair did, or would do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RepairReport {
    /// The damage that it found. If there is none, it changed nothing.
    pub damage: Vec<Error>,
    /// The store's file and the topics' manifests that it rebuilt.
    pub manifests: Vec<ManifestRepair>,
    /// The queues that it changed, in order of topic and number.
    pub queues: Vec<QueueRepair>,
}

/// The rebuilding of a topic's manifest, or of the store's own file or its journal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ManifestRepair {
    /// The topic's name, or `None` for the store.
    pub topic: Option<String>,
    /// Whether its settings are gone. A store then has the defaults. A topic, which loses them
    /// only along with the spare copy of its manifest, has a new id, manual routing, no lineage,
    /// and a policy that removes nothing.
    pub settings_lost: bool,
    /// The new names of the files that were set aside. The engine never removes them.
    #[doc(alias = "quarantined")]
    pub set_aside: Vec<PathBuf>,
}

/// A topic's manifest, or the best substitute for it.
struct RecoveredManifest {
    file: TopicFile,
    damage: Option<Error>,
    settings_lost: bool,
}

fn recover_manifest(dir: &Dir, name: &str) -> Result<RecoveredManifest> {
    let load = |from| {
        let file = load_manifest(dir, from, name)?;
        leftover_queues(dir, &file).map(|_| file)
    };
    // It is tried twice, since a writer may add a queue between the read and the listing.
    let (file, damage) = match catch_damage(load(TOPIC_FILE).or_else(|_| load(TOPIC_FILE)))? {
        Ok(file) => (Ok(file), None),
        Err(damage) => (catch_damage(load(TOPIC_COPY))?, Some(damage)),
    };
    let settings_lost = file.is_err();
    let file = file.or_else(|_| manifest_from_directories(dir, name))?;
    Ok(RecoveredManifest { file, damage, settings_lost })
}

/// A manifest under which every queue can be read, and nothing is ever removed.
fn manifest_from_directories(dir: &Dir, name: &str) -> Result<TopicFile> {
    let mut nodes = Vec::new();
    for number in queue_numbers(dir)? {
        let queue_id = find_queue_id(&dir.of_queue(number))?.unwrap_or_else(|| dir.disk().random());
        nodes.push(QueueNode { number, queue_id, ..QueueNode::default() });
    }
    let config = TopicConfig::default().id(Some(random_id(dir))).queues(0).routing(Routing::Manual);
    let config = config.cleanup_policy(CleanupPolicy::Delete).retention(None);
    Ok(TopicFile { name: name.into(), config, nodes, ..TopicFile::default() })
}

/// Adds the length of the topic's segment files to the estimate. Whatever cannot be read here is
/// left for the check to report.
pub(super) fn estimate(dir: &Dir, meter: &mut ProgressMeter<'_>) -> Result<()> {
    for queue in queue_numbers(dir).unwrap_or_default().into_iter().map(|it| dir.of_queue(it)) {
        let names = queue.list().unwrap_or_default();
        let segments = names.iter().filter(|name| SegmentId::parse(name, ".seg").is_some());
        let len = |name: &String| queue.open(name, Access::Read).ok()??.len().ok();
        meter.add_work(segments.filter_map(len).fold(0, u64::saturating_add))?;
    }
    Ok(())
}

/// Reports only damage that two checks in a row find, since a writer may remove files during one.
fn verify_queue(
    dir: &Dir,
    node: &QueueNode,
    journal: &JournalCheck,
    meter: &mut ProgressMeter<'_>,
) -> Result<VerifyReport> {
    let mut last_start = meter.done();
    let mut check = || {
        // What the attempt before this one has read is read again.
        meter.add_work(meter.done() - std::mem::replace(&mut last_start, meter.done()))?;
        let dir = Arc::new(dir.of_queue(node.number));
        QueueCheck::run(&dir, node, journal, meter).map(|it| it.report)
    };
    let mut latest = check();
    for _ in 1..MAX_CHECK_ATTEMPTS {
        if latest.as_ref().is_ok_and(VerifyReport::is_sound) {
            break;
        }
        if let (Ok(earlier), Ok(report)) = (std::mem::replace(&mut latest, check()), &mut latest) {
            report.damage.retain(|new| earlier.damage.iter().any(|it| it.damage() == new.damage()));
            break;
        }
    }
    latest
}

/// Checks every byte of the topic in `dir`.
pub(super) fn verify(
    dir: &Dir,
    name: &str,
    journal: &JournalCheck,
    report: &mut VerifyReport,
    meter: &mut ProgressMeter<'_>,
) -> Result<()> {
    let RecoveredManifest { file, damage, .. } = recover_manifest(dir, name)?;
    report.damage.extend(damage);
    if dir.read(TOPIC_COPY)?.is_some_and(|bytes| TopicFile::decode(&bytes).is_err()) {
        report.rebuildable.push(dir.path.join(TOPIC_COPY));
    }
    for node in &file.nodes {
        let queue = verify_queue(dir, node, journal, meter)?;
        report.damage.extend(queue.damage);
        report.rebuildable.extend(queue.rebuildable);
        report.queues += 1;
        report.segments += queue.segments;
        report.messages += queue.messages;
        report.bytes += queue.bytes;
    }
    Ok(())
}

/// Repairs the topic in `dir`, which nobody has open. In a dry run it only reports.
pub(super) fn repair(
    dir: &Dir,
    name: &str,
    journal: &JournalCheck,
    report: &mut RepairReport,
) -> Result<()> {
    let RecoveredManifest { file, damage, settings_lost } = recover_manifest(dir, name)?;
    let mut queues = Vec::<QueueRepairer>::new();
    let never_stop = &mut |_| ControlFlow::Continue(());
    let meter = &mut ProgressMeter::new("repair", never_stop);
    for node in &file.nodes {
        let (dir, mut ancestor_manifest_lost) = (Arc::new(dir.of_queue(node.number)), false);
        for parent in &node.parents {
            let parent = &mut queues[*parent as usize];
            parent.has_children = true;
            ancestor_manifest_lost |= parent.ancestor_manifest_lost || parent.check.manifest_lost;
        }
        let check = QueueCheck::run(&dir, node, journal, meter)?;
        queues.push(QueueRepairer { dir, check, has_children: false, ancestor_manifest_lost });
    }
    if let Some(damage) = damage {
        let names = [TOPIC_FILE.into(), TOPIC_COPY.into()];
        let damaged = if settings_lost { &names[..] } else { &names[..1] };
        let set_aside = quarantine(dir, damaged, dir.env.time.current())?;
        let topic = dir.topic.clone();
        if !dir.env.read_only {
            dir.replace(TOPIC_FILE, &file.encode())?;
            save_copy(dir, &file);
        }
        report.damage.push(damage);
        report.manifests.push(ManifestRepair { topic, settings_lost, set_aside });
    }
    // Children come first, so that none still relies on a parent when that parent changes.
    let mut repaired = Vec::new();
    for (queue, node) in queues.iter().zip(&file.nodes).rev() {
        repaired.extend(queue.repair(node)?);
    }
    if !dir.env.read_only {
        dir.sync()?;
    }
    report.damage.extend(queues.into_iter().flat_map(|queue| queue.check.report.damage));
    report.queues.extend(repaired.into_iter().rev());
    Ok(())
}
