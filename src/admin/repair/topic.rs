//! Verifies and repairs a topic from its files, whether it opens or not.

use std::path::PathBuf;

use super::inventory::identity_of;
use super::queue::{QueueRepair, Relatives};
use super::verify::Examination;
use crate::config::{CleanupPolicy, Routing, TopicConfig};
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::{QueueNode, TOPIC_COPY, TOPIC_FILE, TopicFile};
use crate::fs::Dir;
use crate::fs::quarantine;
use crate::topic::manifest::{load_manifest, save_copy};
use crate::topic::random_id;
use crate::topic::reshape::{leftovers, queue_numbers};

/// How often a queue is read again because its damage may be another process's writing.
const LOOKS: usize = 4;

/// What a verification found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifyReport {
    /// Each piece of damage. [`Error::damage`] gives its file and offsets.
    pub damage: Vec<Error>,
    /// Indexes and spare copies that are unusable. They are no damage: the engine rebuilds them.
    pub rebuildable: Vec<PathBuf>,
    /// The number of queues that were checked.
    pub queues: u64,
    /// The number of their segments.
    pub segments: u64,
    /// The number of sound messages in those.
    pub messages: u64,
    /// The bytes that hold them.
    pub bytes: u64,
}

impl VerifyReport {
    /// Whether nothing is damaged.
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

/// The rebuilding of a topic's manifest, or of the store's own file.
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
    pub set_aside: Vec<PathBuf>,
}

/// A topic's manifest, or the best that can stand in for it.
struct Recovered {
    file: TopicFile,
    damage: Option<Error>,
    settings_lost: bool,
}

/// Separates damage from the errors that say nothing about the files.
fn unless_damaged<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.kind() != ErrorKind::Damaged => Err(error),
        result => Ok(result),
    }
}

fn recover(dir: &Dir, name: &str) -> Result<Recovered> {
    let load = |from| {
        let file = load_manifest(dir, from, name)?;
        leftovers(dir, &file).map(|_| file)
    };
    // A writer may add a queue between the reading of the manifest and that of the directory.
    let damage = match unless_damaged(load(TOPIC_FILE).or_else(|_| load(TOPIC_FILE)))? {
        Ok(file) => return Ok(Recovered { file, damage: None, settings_lost: false }),
        Err(damage) => Some(damage),
    };
    Ok(match unless_damaged(load(TOPIC_COPY))? {
        Ok(file) => Recovered { file, damage, settings_lost: false },
        Err(_) => Recovered { file: from_directories(dir, name)?, damage, settings_lost: true },
    })
}

/// A manifest under which every queue can be read, and nothing is ever removed.
fn from_directories(dir: &Dir, name: &str) -> Result<TopicFile> {
    let (random, mut nodes) = (|| dir.disk().random(), Vec::new());
    for number in queue_numbers(dir)? {
        let queue = identity_of(&dir.of_queue(number))?.unwrap_or_else(random);
        nodes.push(QueueNode {
            number,
            queue_id: queue,
            first_offset: 0,
            key_range: 0..0,
            parents: Vec::new(),
        });
    }
    let config = TopicConfig::default()
        .id(Some(random_id(dir)))
        .queues(0)
        .routing(Routing::Manual)
        .cleanup_policy(CleanupPolicy::Delete)
        .retention(None);
    Ok(TopicFile {
        name: name.into(),
        config,
        properties: Default::default(),
        nodes,
        dropped: Vec::new(),
    })
}

/// Examines a queue until two looks agree on its damage: a writer removes files under a reader.
fn examine_steadily(dir: &Dir, node: &QueueNode) -> Result<Examination> {
    let examine = || Examination::of(dir.of_queue(node.number), node);
    let mut latest = examine();
    for _ in 1..LOOKS {
        if latest.as_ref().is_ok_and(|found| found.damage.is_empty()) {
            break;
        }
        if let (Ok(earlier), Ok(found)) = (std::mem::replace(&mut latest, examine()), &mut latest) {
            let seen =
                |error: &Error| earlier.damage.iter().any(|old| old.damage() == error.damage());
            found.damage.retain(seen);
            break;
        }
    }
    latest
}

/// Checks every byte of the topic in `dir`.
pub(crate) fn verify(dir: &Dir, name: &str, found: &mut VerifyReport) -> Result<()> {
    let Recovered { file, damage, .. } = recover(dir, name)?;
    found.damage.extend(damage);
    if dir.read(TOPIC_COPY)?.is_some_and(|bytes| TopicFile::decode(&bytes).is_err()) {
        found.rebuildable.push(dir.path.join(TOPIC_COPY));
    }
    for node in &file.nodes {
        let Examination { damage, bad_indexes, segments, messages, bytes, .. } =
            examine_steadily(dir, node)?;
        found.damage.extend(damage);
        found.rebuildable.extend(bad_indexes);
        (found.queues, found.segments) = (found.queues + 1, found.segments + segments);
        (found.messages, found.bytes) = (found.messages + messages, found.bytes + bytes);
    }
    Ok(())
}

/// Repairs the topic in `dir`, which nobody has open. In a store that is only read, it just reports.
pub(crate) fn repair(dir: &Dir, name: &str, report: &mut RepairReport) -> Result<()> {
    let Recovered { file, damage, settings_lost } = recover(dir, name)?;
    let examine = |node: &QueueNode| Examination::of(dir.of_queue(node.number), node);
    let queues = file.nodes.iter().map(examine).collect::<Result<Vec<_>>>()?;
    if let Some(damage) = damage {
        let doubtful = [TOPIC_FILE.into(), TOPIC_COPY.into()];
        let set_aside =
            quarantine(dir, &doubtful[..=settings_lost.into()], dir.env.time.current())?;
        if !dir.env.read_only {
            dir.replace(TOPIC_FILE, &file.encode())?;
            save_copy(dir, &file);
        }
        report.damage.push(damage);
        report.manifests.push(ManifestRepair {
            topic: dir.topic.clone(),
            settings_lost,
            set_aside,
        });
    }
    // Children come first, so that they have stopped trusting a parent before it changes.
    let mut repaired = Vec::new();
    for (queue, relatives) in queues.iter().zip(relatives(&file, &queues)).rev() {
        repaired.extend(queue.repair(relatives)?);
    }
    if !dir.env.read_only {
        dir.sync()?;
    }
    report.damage.extend(queues.into_iter().flat_map(|queue| queue.damage));
    report.queues.extend(repaired.into_iter().rev());
    Ok(())
}

fn relatives(file: &TopicFile, queues: &[Examination]) -> Vec<Relatives> {
    let mut all = vec![Relatives { has_children: false, ancestor_in_doubt: false }; queues.len()];
    for (index, node) in file.nodes.iter().enumerate() {
        for parent in node.parents.iter().map(|parent| *parent as usize) {
            all[parent].has_children = true;
            all[index].ancestor_in_doubt |=
                all[parent].ancestor_in_doubt || queues[parent].manifest_lost;
        }
    }
    all
}
