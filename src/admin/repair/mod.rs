//! Verifying and repairing a store from its files, whether it opens or not.

mod inventory;
mod queue;
mod topic;
mod verify;

use std::path::Path;

pub use queue::QueueRepair;
pub(super) use queue::{copy_range, start_epoch};
pub use topic::{ManifestRepair, RepairReport, VerifyReport};

use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::{STORE_FILE, StoreFile};
use crate::fs::{Dir, Platform, Reads};
use crate::fs::{TimelineFile, quarantine};
use crate::store::OpenOptions;
use crate::store::open::{lock, no_store, store_dir};
use crate::time::TimelineOrigin;
use crate::topic::catalog::{INTERNAL, TOPICS, full_name, topic_of, unknown};

/// Whether a repair changes anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RepairMode {
    /// It repairs. The store must not be open for writing.
    Apply,
    /// It only says what it would do.
    DryRun,
}

/// A store as its files are.
struct Files {
    dir: Dir,
    /// What is wrong with the store's own file.
    damage: Option<Error>,
    /// The topics that were asked for, with their directories.
    topics: Vec<(String, Dir)>,
}

impl OpenOptions {
    /// Checks every byte of one topic, or of the whole store, in `dir`.
    ///
    /// It changes nothing and takes no lock, so the store may be in use, or too damaged to open.
    /// Damage is in the result; an error means that the check could not be made. A torn tail that
    /// was never synced is no damage, and files that a repair set aside are passed over. The
    /// state of consumer groups is a topic of the engine's own, named `internal/groups`.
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
        let files = Files::find(&self.platform(), dir.as_ref(), topic, RepairMode::DryRun)?;
        let mut found = VerifyReport::default();
        found.damage.extend(files.damage.clone().into_iter().chain(files.twins()));
        for (name, dir) in &files.topics {
            let known = found.damage.len();
            let checked = topic::verify(dir, name, &mut found);
            // A topic may be deleted while it is being checked.
            if dir.is_gone() {
                found.damage.truncate(known);
                continue;
            }
            checked?;
        }
        Ok(found)
    }

    /// Makes one topic, or the whole store, in `dir` sound again, and says what that cost.
    ///
    /// It keeps every batch that can be read, sets damaged files aside and never deletes them,
    /// rebuilds lost manifests, and lowers no end that is known. Readers whose positions could be
    /// affected are told to rebuild. If it is cut short, it can be run again.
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
        if (self.mode, mode) == (crate::store::OpenMode::ReadOnly, RepairMode::Apply) {
            return Err(Error::new(ErrorKind::ReadOnly, "a repair cannot be applied read-only"));
        }
        // Taking the lock makes a file, which has no place where there is no store.
        Files::find(&platform, path, topic, mode)?;
        let _lock = (mode == RepairMode::Apply).then(|| lock(&*platform.disk, path)).transpose()?;
        let files = Files::find(&platform, path, topic, mode)?;
        files.twins().next().map_or(Ok(()), Err)?;
        if mode == RepairMode::Apply {
            // What looks sound may be an earlier repair that did not get as far as its sync.
            files.dir.sync()?;
        }
        let mut report = RepairReport::default();
        if let Some(damage) = files.damage {
            let dir = &files.dir;
            let set_aside = quarantine(&dir, &[STORE_FILE.into()], dir.env.time.current())?;
            if mode == RepairMode::Apply {
                // Key indexes name their seed, so under a new one they are rebuilt.
                let file = StoreFile { seed: dir.disk().random(), config: StoreConfig::default() };
                dir.replace(STORE_FILE, &file.encode())?;
            }
            report.damage.push(damage);
            report.manifests.push(ManifestRepair { topic: None, settings_lost: true, set_aside });
        }
        files.topics.iter().try_for_each(|(name, dir)| topic::repair(dir, name, &mut report))?;
        Ok(report)
    }
}

impl Files {
    fn find(
        platform: &Platform,
        path: &Path,
        only: Option<&str>,
        mode: RepairMode,
    ) -> Result<Self> {
        // A mapping would turn a failing device into a signal.
        let platform = Platform { reads: Reads::Plain, ..platform.clone() };
        let directory = |seed| store_dir(platform.clone(), path, seed, mode == RepairMode::DryRun);
        let (dir, damage) = match directory(0).load(STORE_FILE, StoreFile::decode) {
            Ok(file) => (directory(file.seed), None),
            Err(error) if error.kind() == ErrorKind::Damaged => (directory(0), Some(error)),
            Err(error) => return Err(error),
        };
        TimelineFile::load(&dir, TimelineOrigin::Unrecorded)?;
        let mut topics = Vec::new();
        for namespace in [TOPICS, INTERNAL] {
            let parent = dir.child(namespace);
            for directory in parent.list_if_there()? {
                let Some(name) = topic_of(&directory) else { continue };
                let dir = parent.of_topic(&full_name(namespace, name), &directory);
                topics.push((name.to_owned(), dir));
            }
        }
        if topics.is_empty() && dir.read(STORE_FILE)?.is_none() {
            return Err(no_store(path));
        }
        topics.retain(|(_, dir)| only.is_none() || only == dir.topic.as_deref());
        match only {
            Some(name) if topics.is_empty() => Err(unknown(name)),
            _ => Ok(Self { dir, damage, topics }),
        }
    }

    /// An error for each topic that two directories claim. Only a person knows which is meant.
    fn twins(&self) -> impl Iterator<Item = Error> {
        let mut seen = std::collections::HashMap::new();
        self.topics.iter().filter_map(move |(name, dir)| {
            let twin = seen.insert((dir.path.parent(), name), &dir.path)?;
            let why = format!("{} holds the same topic; move one of them away", twin.display());
            let path = dir.path.strip_prefix(&self.dir.path).ok()?;
            Some(self.dir.damaged(&path.to_string_lossy(), None, why))
        })
    }
}
