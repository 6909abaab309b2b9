//! Verifying and repairing a store from its files, whether it opens or not.
//!
//! [`topic`] recovers a topic's manifest and goes through its queues. For each, [`inventory`] says
//! which segments it should have, [`verify`] reads them, and [`queue`] rebuilds it.

mod inventory;
mod queue;
mod topic;
mod verify;

use std::ops::ControlFlow;
use std::path::Path;

pub use queue::QueueRepair;
pub(super) use queue::{copy_range, start_loss_epoch};
pub use topic::{ManifestRepair, RepairReport, VerifyReport};
use verify::JournalCheck;

use super::progress::{Progress, ProgressMeter};
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::{STORE_FILE, StoreFile};
use crate::format::envelope::FormatVersion;
use crate::format::journal::{JournalFileId, MANIFEST_NAME};
use crate::fs::{Dir, Platform, Reads, TimelineFile, quarantine};
use crate::journal::{Journal, Replay};
use crate::store::open::{lock, no_store, store_dir};
use crate::store::{OpenMode, OpenOptions};
use crate::time::TimelineOrigin;
use crate::topic::catalog::{INTERNAL, TOPICS, full_name, no_topic, parse_directory};

/// Whether a repair changes anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RepairMode {
    /// It repairs. The store must not be open for writing.
    Apply,
    /// It only reports what it would do.
    DryRun,
}

/// The directories of a store that is not opened.
struct StoreFiles {
    dir: Dir,
    /// What is wrong with the store's own file.
    damage: Option<Error>,
    version: FormatVersion,
    /// The topics that were asked for, with their directories.
    topics: Vec<(String, Dir)>,
}

impl OpenOptions {
    /// Checks every byte of one topic, or of the whole store, in `dir`.
    ///
    /// It changes nothing and takes no lock, so the store may be in use, or too damaged to open.
    /// Damage is in the result; an error means that the check could not be made. A torn tail that
    /// was never synced does not count, and files that a repair set aside are skipped. The
    /// state of consumer groups is an internal topic, named `internal/groups`.
    ///
    /// ```
    /// # use lastword::{Store, TopicConfig};
    /// # let dir = tempfile::tempdir()?;
    /// let store = Store::open(dir.path())?;
    /// store.create_topic("prices", TopicConfig::default())?.put("AAPL", "190.1")?;
    ///
    /// let found = Store::options().verify(dir.path(), None)?;
    /// assert!(found.is_sound() && found.messages == 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn verify(&self, dir: impl AsRef<Path>, topic: Option<&str>) -> Result<VerifyReport> {
        self.verify_with(dir, topic, |_| ControlFlow::Continue(()))
    }

    /// [`verify`](Self::verify), with a progress callback. That is called for each segment, and
    /// about once a MiB within one. If it returns `Break`, the call fails with
    /// [`Interrupted`](ErrorKind::Interrupted).
    pub fn verify_with(
        &self,
        dir: impl AsRef<Path>,
        topic: Option<&str>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<VerifyReport> {
        let files = StoreFiles::find(&self.platform(), dir.as_ref(), topic, RepairMode::DryRun)?;
        let meter = &mut ProgressMeter::new("verification", &mut progress);
        files.topics.iter().try_for_each(|(_, dir)| topic::estimate(dir, meter))?;
        let mut report = VerifyReport::default();
        report.damage.extend(files.damage.clone().into_iter().chain(files.duplicate_topics()));
        let journal = files.check_journal()?;
        report.damage.extend(journal.damage.clone().map(|damage| damage.error));
        let spoilt = journal.replay.with_damaged_pieces();
        report.rebuildable.extend(spoilt.map(|name| files.dir.path.join(name)));
        for (name, dir) in &files.topics {
            let known = report.damage.len();
            let checked = topic::verify(dir, name, &journal, &mut report, meter);
            // A topic may be deleted while it is being checked.
            if dir.is_gone() {
                report.damage.truncate(known);
                continue;
            }
            checked?;
        }
        meter.set_remaining(0).map(|()| report)
    }

    /// Repairs one topic, or the whole store, in `dir`, and reports what was lost.
    ///
    /// It keeps every batch that can be read, sets damaged files aside and never deletes them,
    /// rebuilds lost manifests, and never lowers a known end offset. Readers whose positions could
    /// be affected get [`ErrorKind::PositionLost`]. If it is interrupted, it can be run again.
    ///
    /// ```
    /// # use lastword::{RepairMode, Store, TopicConfig};
    /// # let dir = tempfile::tempdir()?;
    /// # Store::open(dir.path())?.create_topic("prices", TopicConfig::default())?;
    /// let report = Store::options().repair(dir.path(), Some("prices"), RepairMode::Apply)?;
    /// for queue in &report.queues {
    ///     println!("queue {} lost offsets {:?}", queue.queue, queue.lost);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn repair(
        &self,
        dir: impl AsRef<Path>,
        topic: Option<&str>,
        mode: RepairMode,
    ) -> Result<RepairReport> {
        let (platform, path) = (self.platform(), dir.as_ref());
        if (self.mode, mode) == (OpenMode::ReadOnly, RepairMode::Apply) {
            return Err(Error::new(ErrorKind::ReadOnly, "a repair cannot be applied read-only"));
        }
        // Taking the lock creates a file, so first make sure that there is a store.
        StoreFiles::find(&platform, path, topic, mode)?;
        let _lock = (mode == RepairMode::Apply).then(|| lock(&*platform.disk, path)).transpose()?;
        let files = StoreFiles::find(&platform, path, topic, mode)?;
        let (dir, journal) = (&files.dir, files.check_journal()?);
        if let (Some(damage), Some(_)) = (&journal.damage, topic) {
            return Err(damage
                .error
                .clone()
                .with_note("the journal is repaired only with all topics"));
        }
        files.duplicate_topics().next().map_or(Ok(()), Err)?;
        if mode == RepairMode::Apply {
            // It may look intact because of an earlier repair that stopped before its sync.
            dir.sync()?;
        }
        let mut report = RepairReport::default();
        if let Some(damage) = files.damage {
            let set_aside = quarantine(dir, &[STORE_FILE.into()], dir.env.time.current())?;
            if mode == RepairMode::Apply {
                // Key indexes record their seed, so under a new one they are rebuilt.
                let file =
                    StoreFile { version: files.version, ..StoreFile::new(dir.disk().random()) };
                dir.replace(STORE_FILE, &file.encode())?;
            }
            report.damage.push(damage);
            report.manifests.push(ManifestRepair { topic: None, settings_lost: true, set_aside });
        }
        for (name, dir) in &files.topics {
            topic::repair(dir, name, &journal, &mut report)?;
        }
        // No queue needs the journal any more.
        if let Some(damage) = journal.damage {
            let is_journal = |name: &String| {
                name == MANIFEST_NAME || JournalFileId::parse_number(name).is_some()
            };
            let names = Vec::from_iter(dir.list()?.into_iter().filter(is_journal));
            let set_aside = quarantine(dir, &names, dir.env.time.current())?;
            if mode == RepairMode::Apply {
                Journal::create(dir)?;
            }
            report.damage.push(damage.error);
            report.manifests.push(ManifestRepair { topic: None, settings_lost: false, set_aside });
        }
        Ok(report)
    }
}

impl StoreFiles {
    /// Finds the topic `only`, or all topics. In a dry run their directories are read-only.
    fn find(
        platform: &Platform,
        path: &Path,
        only: Option<&str>,
        mode: RepairMode,
    ) -> Result<Self> {
        // With a mapping, a read from a failing device would raise a signal.
        let platform = Platform { reads: Reads::Plain, ..platform.clone() };
        let directory = |seed| store_dir(&platform, path, seed, mode == RepairMode::DryRun);
        let file = catch_damage(directory(0).load(STORE_FILE, StoreFile::decode))?;
        let dir = directory(file.as_ref().map_or(0, |file| file.seed));
        TimelineFile::load(&dir, TimelineOrigin::Unrecorded)?;
        let mut topics = Vec::new();
        for namespace in [TOPICS, INTERNAL] {
            let parent = dir.child(namespace);
            for directory in parent.list_if_there()? {
                let Some(name) = parse_directory(&directory) else { continue };
                topics
                    .push((name.into(), parent.of_topic(&full_name(namespace, name), &directory)));
            }
        }
        if topics.is_empty() && dir.read(STORE_FILE)?.is_none() {
            return Err(no_store(path));
        }
        let guess = || match dir.list()?.iter().any(|name| name.ends_with(MANIFEST_NAME)) {
            true => Ok::<_, Error>(FormatVersion::V2),
            false => Ok(FormatVersion::V1),
        };
        let version = file.as_ref().map_or_else(|_| guess(), |file| Ok(file.version))?;
        topics.retain(|(_, dir)| only.is_none() || only == dir.topic.as_deref());
        match only {
            Some(name) if topics.is_empty() => Err(no_topic(name)),
            _ => Ok(Self { dir, damage: file.err(), version, topics }),
        }
    }

    fn check_journal(&self) -> Result<JournalCheck> {
        let (replay, damage) = Replay::read(&self.dir, self.version)?;
        Ok(JournalCheck { replay, damage })
    }

    /// An error for each topic that has two directories. Only a person can say which is right.
    fn duplicate_topics(&self) -> impl Iterator<Item = Error> {
        let mut seen = std::collections::HashMap::new();
        self.topics.iter().filter_map(move |(name, dir)| {
            let other = seen.insert((dir.path.parent(), name), &dir.path)?;
            let why = format!("{} holds the same topic; move one of them away", other.display());
            let path = dir.path.strip_prefix(&self.dir.path).ok()?;
            Some(self.dir.damaged(&path.to_string_lossy(), None, why))
        })
    }
}

/// Returns damage as the inner error. The outer one is any error that says nothing about the files.
fn catch_damage<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.kind() != ErrorKind::Damaged => Err(error),
        result => Ok(result),
    }
}
