//! The topics of one namespace.
//!
//! A topic is a directory named `NAME.TAG`. The tag keeps apart names that differ only in case, and
//! a topic from a deleted one of its name. A topic is built under a temporary name and renamed into
//! place, and is deleted by the opposite rename, so each is one atomic step that needs no space.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::TopicInner;
use super::manifest::create_topic;
use crate::compaction::CompactionControl;
use crate::config::{Properties, TopicConfig, TopicId, check_properties};
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::catalog::TopicFile;
use crate::fs::{Dir, TEMPORARY, create_dir_all};
use crate::log::{JournalCommit, Log};
use crate::sync::{Mutex, RwLock, rank};

pub(crate) const TOPICS: &str = "topics";
/// The directory of the engine's internal topics. It is created with the first of them.
pub(crate) const INTERNAL: &str = "internal";
const MAX_NAME_LEN: usize = 249;
/// The longest name, a dot and the tag add up to 255 bytes, the portable limit for a file name.
const TAG_DIGITS: usize = 5;

pub(crate) struct Catalog {
    dir: Dir,
    namespace: &'static str,
    control: Arc<CompactionControl>,
    commit: Arc<JournalCommit>,
    /// `None` once the store is closed.
    topics: RwLock<Option<BTreeMap<String, CatalogEntry>>>,
    /// The name of each topic that has opened.
    names_by_id: RwLock<BTreeMap<TopicId, String>>,
    /// Held while a topic is created or deleted.
    changing: Mutex<(), rank::CatalogChange>,
}

#[derive(Clone)]
struct CatalogEntry {
    directory: String,
    /// The topic, or why it would not open.
    opened: Result<Arc<TopicInner>>,
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let fits = (1..=MAX_NAME_LEN).contains(&name.len());
    if fits && name.bytes().all(allowed) && !matches!(name, "." | "..") {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name:?} cannot name a topic: a name is 1 to {MAX_NAME_LEN} of A-Z a-z 0-9 . _ -, and not \".\" or \"..\""
    )))
}

/// It quotes only the start of a name that is too long for any topic.
pub(crate) fn no_topic(name: &str) -> Error {
    let name = format!("{name:.*}", MAX_NAME_LEN + 1);
    Error::new(ErrorKind::NotFound, format!("there is no topic {name:?}"))
}

pub(crate) fn none_if_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The name of the topic that a directory holds.
pub(crate) fn parse_directory(directory: &str) -> Option<&str> {
    let (name, tag) = directory.rsplit_once('.')?;
    let is_tag = tag.len() == TAG_DIGITS && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_tag && check_name(name).is_ok()).then_some(name)
}

/// A topic's name in errors, `verify` and `repair`. No user's topic has a slash in its name.
pub(crate) fn full_name(namespace: &str, name: &str) -> String {
    if namespace == INTERNAL { format!("{INTERNAL}/{name}") } else { name.into() }
}

impl Catalog {
    /// Opens the topics in the store's directory `namespace`, which need not be there.
    pub(crate) fn open(
        store: &Dir,
        namespace: &'static str,
        control: &Arc<CompactionControl>,
        commit: &Arc<JournalCommit>,
    ) -> Result<Self> {
        let (dir, control) = (store.child(namespace), control.clone());
        let (topics, names_by_id, changing) = Default::default();
        let commit = commit.clone();
        let catalog = Self { dir, namespace, control, commit, topics, names_by_id, changing };
        let writable = !store.env.read_only;
        let names = catalog.dir.list_if_there()?;
        if writable && !names.is_empty() {
            // After a kill, names that are seen here may not be on the disk yet.
            store.sync().and_then(|()| catalog.dir.sync())?;
        }
        let mut topics = BTreeMap::<String, CatalogEntry>::new();
        for directory in names {
            if let Some(name) = parse_directory(&directory) {
                let opened = match topics.get(name) {
                    Some(other) => {
                        let why = format_args!("{} holds the same topic", other.directory);
                        Err(catalog.dir.damaged(&directory, None, why))
                    }
                    None => catalog.open_topic(name, &directory),
                };
                // A writer in another process may have deleted it since the names were read.
                if writable || !catalog.dir.child(&directory).is_gone() {
                    topics.insert(name.into(), CatalogEntry { directory, opened });
                }
            } else if writable && directory.ends_with(TEMPORARY) {
                catalog.discard(&directory);
            }
        }
        *catalog.topics.write() = Some(topics);
        Ok(catalog)
    }

    /// Creates its directory durably. If it has topics, the directory exists already.
    pub(crate) fn make_directory(&self, store: &Dir) -> Result<()> {
        let _changing = self.changing.lock();
        if self.with_topics(BTreeMap::is_empty)? {
            create_dir_all(store.disk(), &self.dir.path)?;
            store.sync()?;
        }
        Ok(())
    }

    fn topic_dir(&self, name: &str, directory: &str) -> Dir {
        self.dir.of_topic(&full_name(self.namespace, name), directory)
    }

    fn open_topic(&self, name: &str, directory: &str) -> Result<Arc<TopicInner>> {
        TopicInner::open(self.topic_dir(name, directory), name, &self.control, &self.commit)
            .inspect(|topic| _ = self.names_by_id.write().insert(topic.id(), name.into()))
            .inspect_err(|error| tracing::error!(%error, "a topic will not open"))
    }

    fn with_topics<T>(&self, read: impl FnOnce(&BTreeMap<String, CatalogEntry>) -> T) -> Result<T> {
        let closed = || self.dir.error(ErrorKind::Closed, "the store is closed");
        self.topics.read().as_ref().map(read).ok_or_else(closed)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.with_topics(|_| ())
    }

    fn entry(&self, name: &str) -> Result<CatalogEntry> {
        self.with_topics(|topics| topics.get(name).cloned())?.ok_or_else(|| no_topic(name))
    }

    /// The topic as it was last opened. Unlike [`get`](Self::get) it never waits for a deletion,
    /// which waits for the compactor, so it can be called under a lock that the compactor takes.
    pub(crate) fn find(&self, name: &str) -> Result<Arc<TopicInner>> {
        self.entry(name)?.opened
    }

    /// The topic. If an I/O error or a full disk kept it from opening, it is opened again.
    pub(crate) fn get(&self, name: &str) -> Result<Arc<TopicInner>> {
        let is_retryable = |entry: &CatalogEntry| {
            let kind = entry.opened.as_ref().err().map(Error::kind);
            matches!(kind, Some(ErrorKind::Io | ErrorKind::DiskFull)) && !self.dir.env.read_only
        };
        let entry = self.entry(name)?;
        if !is_retryable(&entry) {
            return entry.opened;
        }
        let _changing = self.changing.lock();
        let entry = self.entry(name)?;
        if is_retryable(&entry) { self.load(name, entry.directory) } else { entry.opened }
    }

    pub(crate) fn get_by_id(&self, id: TopicId) -> Result<Arc<TopicInner>> {
        let name = self.names_by_id.read().get(&id).cloned();
        let found = name.map(|name| none_if_not_found(self.get(&name))).transpose()?.flatten();
        let unknown = || Error::new(ErrorKind::NotFound, format!("no topic has the id {id}"));
        self.check_open()?;
        found.filter(|topic| topic.id() == id).ok_or_else(unknown)
    }

    /// Updates a topic's entry from what is durable at `directory`, after a rename that may have
    /// failed. Until that is known the topic is listed, but every call on it fails.
    fn load(&self, name: &str, directory: String) -> Result<Arc<TopicInner>> {
        let opened = self.dir.sync().and_then(|()| match self.topic_dir(name, &directory).list() {
            Err(error) if error.io_kind() == Some(io::ErrorKind::NotFound) => Err(no_topic(name)),
            listed => listed.and_then(|_| self.open_topic(name, &directory)),
        });
        if let Some(topics) = &mut *self.topics.write() {
            match &opened {
                Err(error) if error.kind() == ErrorKind::NotFound => topics.remove(name),
                opened => {
                    topics.insert(name.into(), CatalogEntry { directory, opened: opened.clone() })
                }
            };
        }
        // Jobs that came due before the topic was listed have found nothing to work on.
        let layouts = opened.iter().map(|topic| topic.last_layout());
        layouts.for_each(|it| it.queues.iter().for_each(|queue| queue.log.jobs.start()));
        opened
    }

    pub(crate) fn names(&self) -> Result<Vec<String>> {
        self.with_topics(|topics| topics.keys().cloned().collect())
    }

    /// The topics that are open.
    pub(crate) fn topics(&self) -> Vec<Arc<TopicInner>> {
        let topics = self.topics.read();
        topics.iter().flatten().filter_map(|(_, entry)| entry.opened.clone().ok()).collect()
    }

    /// Adds the logs of all its topics to `logs`, and says whether that is all of them. It is not
    /// while a topic will not open, or is being deleted, which may yet fail.
    pub(crate) fn collect_logs(&self, logs: &mut Vec<Arc<Log>>) -> bool {
        let topics =
            self.with_topics(|all| Vec::from_iter(all.values().map(|it| it.opened.clone())));
        let add = |topic: Result<Arc<TopicInner>>| topic?.logs().map(|more| logs.extend(more));
        topics.is_ok_and(|topics| topics.into_iter().map(add).fold(Ok(()), Result::and).is_ok())
    }

    pub(crate) fn create(
        &self,
        name: &str,
        config: TopicConfig,
        properties: Properties,
    ) -> Result<Arc<TopicInner>> {
        self.dir.env.check_writable()?;
        check_name(name)?;
        config.validate()?;
        check_properties(&properties)?;
        let _changing = self.changing.lock();
        if self.with_topics(|topics| topics.contains_key(name))? {
            let text = format!("there already is a topic {name:?}");
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        if let Some(other) = self.topics().iter().find(|topic| Some(topic.id()) == config.id) {
            let text = format!("topic {:?} already has the id {}", other.name, other.id());
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        self.dir.env.space.reserve.hold()?;
        let (temporary, directory) = (self.temporary_name(), self.unused_directory(name)?);
        let (dir, properties) = (self.topic_dir(name, &temporary), properties.into());
        let file = TopicFile { name: name.into(), config, properties, ..TopicFile::default() };
        if let Err(error) = dir.create_dir().and_then(|()| create_topic(&dir, file)) {
            self.discard(&temporary);
            return Err(error.with_outcome(Outcome::NotWritten));
        }
        let renamed = self.dir.rename(&temporary, &directory);
        let opened = match (self.load(name, directory), renamed) {
            (Err(absent), Err(error)) if absent.kind() == ErrorKind::NotFound => {
                self.discard(&temporary);
                return Err(error);
            }
            (opened, _) => opened.map_err(|error| error.with_outcome(Outcome::Unknown)),
        };
        if self.namespace != INTERNAL {
            tracing::info!(topic = name, queues = config.queues, "created a topic");
        }
        opened
    }

    /// Creates one of the engine's own topics, whose table is only ever read whole. The caller may
    /// hold any lock that no change to this catalog takes.
    pub(crate) fn create_internal(&self, name: &str) -> Result<Arc<TopicInner>> {
        // Its records supersede each other quickly, and small segments keep their compaction cheap.
        let config = TopicConfig::default()
            .segment_bytes(4 << 20)
            .delete_retention(Duration::ZERO)
            .max_message_bytes(64 << 20);
        rank::restart(|| {
            // A failed attempt may have left it there, empty, under a name that may not be durable.
            if self.names()?.iter().any(|it| it == name) {
                self.delete(name, None)?;
            }
            self.make_directory(&self.dir.env.root())?;
            self.create(name, config, Properties::new())
        })
    }

    /// With an `id`, it leaves alone another topic that has taken the name.
    pub(crate) fn delete(&self, name: &str, id: Option<TopicId>) -> Result<()> {
        self.dir.env.check_writable()?;
        let _changing = self.changing.lock();
        let (entry, temporary) = (self.entry(name)?, self.temporary_name());
        if id.is_some_and(|id| self.names_by_id.read().get(&id).is_none_or(|it| it != name)) {
            return Err(no_topic(name));
        }
        entry.opened.iter().for_each(|topic| topic.shut_down());
        let reserve = &self.dir.env.space.reserve;
        let renamed = reserve.use_if_full(|| self.dir.rename(&entry.directory, &temporary));
        // Its files stay until the rename is durable, or a power cut could bring back half a topic.
        match self.load(name, entry.directory) {
            Err(absent) if absent.kind() == ErrorKind::NotFound => {}
            // Its old handles are gone, but the topic is not.
            Ok(_) => return renamed,
            Err(error) => return Err(error.with_outcome(Outcome::Unknown)),
        }
        self.names_by_id.write().retain(|_, other| other != name);
        self.discard(&temporary);
        tracing::info!(topic = name, "deleted a topic");
        Ok(())
    }

    fn temporary_name(&self) -> String {
        format!("{:016x}{TEMPORARY}", self.dir.disk().random())
    }

    fn unused_directory(&self, name: &str) -> Result<String> {
        loop {
            let tag = self.dir.disk().random() >> (64 - 4 * TAG_DIGITS);
            let directory = format!("{name}.{tag:05x}");
            let clashes = |entry: &CatalogEntry| entry.directory.eq_ignore_ascii_case(&directory);
            if !self.with_topics(|topics| topics.values().any(clashes))? {
                return Ok(directory);
            }
        }
    }

    fn discard(&self, directory: &str) {
        if let Err(error) = self.dir.remove_tree(directory) {
            tracing::warn!(%error, "a directory is left for the next open to remove");
        }
    }

    /// Closes every topic, and returns the first error.
    pub(crate) fn close(&self) -> Result<()> {
        let _changing = self.changing.lock();
        let topics = self.topics.write().take().unwrap_or_default();
        let open = topics.into_values().filter_map(|entry| entry.opened.ok());
        open.map(|topic| topic.close()).fold(Ok(()), Result::and)
    }
}
