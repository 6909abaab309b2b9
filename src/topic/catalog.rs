//! The topics of one namespace.
//!
//! A topic is a directory named `NAME.TAG`. The tag keeps apart names that differ only in case, and
//! a topic from a deleted one of its name. A topic is built under a temporary name and renamed into
//! place, and is deleted by the opposite rename, so each is one atomic step that needs no space.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::TopicInner;
use crate::compaction::CompactionControl;
use crate::config::{Properties, TopicConfig, check_properties};
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::fs::{Dir, TEMPORARY, create_dir_all};
use crate::sync::{Mutex, RwLock, rank};

pub(crate) const TOPICS: &str = "topics";
/// The directory of the engine's own topics. It is made with the first of them.
pub(crate) const INTERNAL: &str = "internal";
const MAX_NAME: usize = 249;
/// With a dot and the longest name, it makes the longest file name that is portable.
const TAG_DIGITS: usize = 5;

pub(crate) struct Catalog {
    dir: Dir,
    namespace: &'static str,
    control: Arc<CompactionControl>,
    /// `None` once the store is closed.
    topics: RwLock<Option<BTreeMap<String, Entry>>>,
    /// Held while a topic is made or deleted.
    changing: Mutex<(), rank::CatalogChange>,
}

#[derive(Clone)]
struct Entry {
    directory: String,
    /// The topic, or why it would not open.
    opened: Result<Arc<TopicInner>>,
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=MAX_NAME).contains(&name.len())
        && name.bytes().all(allowed)
        && name != "."
        && name != ".."
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name:?} cannot name a topic: a name is 1 to {MAX_NAME} of A-Z a-z 0-9 . _ -, and not \".\" or \"..\""
    )))
}

pub(crate) fn unknown(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no topic {name:?}"))
}

/// The name of the topic that a directory holds.
pub(crate) fn topic_of(directory: &str) -> Option<&str> {
    let (name, tag) = directory.rsplit_once('.')?;
    (tag.len() == TAG_DIGITS
        && tag.bytes().all(|byte| byte.is_ascii_hexdigit())
        && check_name(name).is_ok())
    .then_some(name)
}

/// What errors, `verify` and `repair` call a topic of the directory `namespace`. No user's topic
/// has a slash in its name.
pub(crate) fn full_name(namespace: &str, name: &str) -> String {
    if namespace == INTERNAL { format!("{INTERNAL}/{name}") } else { name.into() }
}

impl Catalog {
    /// Opens the topics in the store's directory `namespace`, which need not be there.
    pub(crate) fn open(
        store: &Dir,
        namespace: &'static str,
        control: &Arc<CompactionControl>,
    ) -> Result<Self> {
        let dir = store.child(namespace);
        let control = control.clone();
        let (topics, changing) = Default::default();
        let catalog = Self { dir, namespace, control, topics, changing };
        let writable = !store.env.read_only;
        let names = catalog.dir.list_if_there()?;
        if writable && !names.is_empty() {
            // After a kill, names that are seen here may not be on the disk yet.
            store.sync().and_then(|()| catalog.dir.sync())?;
        }
        let mut topics = BTreeMap::<String, Entry>::new();
        for directory in names {
            if let Some(name) = topic_of(&directory) {
                let opened = match topics.get(name) {
                    Some(twin) => Err(catalog.dir.damaged(
                        &directory,
                        None,
                        format_args!("{} holds the same topic", twin.directory),
                    )),
                    None => catalog.open_topic(name, &directory),
                };
                // A writer in another process may have deleted it since the names were read.
                if writable || !catalog.dir.child(&directory).is_gone() {
                    topics.insert(name.into(), Entry { directory, opened });
                }
            } else if writable && directory.ends_with(TEMPORARY) {
                catalog.discard(&directory);
            }
        }
        *catalog.topics.write() = Some(topics);
        Ok(catalog)
    }

    /// Makes its directory durably, unless that has topics and so is there already.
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
        TopicInner::open(self.topic_dir(name, directory), name, &self.control)
            .inspect_err(|error| tracing::error!(%error, "a topic will not open"))
    }

    fn with_topics<T>(&self, look: impl FnOnce(&BTreeMap<String, Entry>) -> T) -> Result<T> {
        self.topics
            .read()
            .as_ref()
            .map(look)
            .ok_or_else(|| self.dir.error(ErrorKind::Closed, "the store is closed"))
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.with_topics(|_| ())
    }

    fn entry(&self, name: &str) -> Result<Entry> {
        self.with_topics(|topics| topics.get(name).cloned())?.ok_or_else(|| unknown(name))
    }

    /// The topic as it was last opened. Unlike [`get`](Self::get) it never waits for a deletion,
    /// which waits for the compactor, so it can be called under a lock that the compactor takes.
    pub(crate) fn find(&self, name: &str) -> Result<Arc<TopicInner>> {
        self.entry(name)?.opened
    }

    /// The topic. One that the system kept from opening is tried again.
    pub(crate) fn get(&self, name: &str) -> Result<Arc<TopicInner>> {
        let may_pass = |entry: &Entry| {
            let kind = entry.opened.as_ref().err().map(Error::kind);
            matches!(kind, Some(ErrorKind::Io | ErrorKind::DiskFull)) && !self.dir.env.read_only
        };
        let entry = self.entry(name)?;
        if !may_pass(&entry) {
            return entry.opened;
        }
        let _changing = self.changing.lock();
        let entry = self.entry(name)?;
        if may_pass(&entry) { self.load(name, entry.directory) } else { entry.opened }
    }

    /// Makes a topic's entry say what is durable under the name `directory`, which a rename may or
    /// may not have changed. Until that is known the topic is listed, but takes nothing.
    fn load(&self, name: &str, directory: String) -> Result<Arc<TopicInner>> {
        let opened = self.dir.sync().and_then(|()| match self.topic_dir(name, &directory).list() {
            Err(error) if error.io_kind() == Some(io::ErrorKind::NotFound) => Err(unknown(name)),
            listed => listed.and_then(|_| self.open_topic(name, &directory)),
        });
        if let Some(topics) = &mut *self.topics.write() {
            match &opened {
                Err(error) if error.kind() == ErrorKind::NotFound => topics.remove(name),
                opened => topics.insert(name.into(), Entry { directory, opened: opened.clone() }),
            };
        }
        // Jobs that came due before the topic was listed have found nothing to work on.
        let layouts = opened.iter().map(|topic| topic.last_layout());
        layouts.for_each(|it| it.queues.iter().for_each(|queue| queue.log.jobs.schedule_all()));
        opened
    }

    pub(crate) fn names(&self) -> Result<Vec<String>> {
        self.with_topics(|topics| topics.keys().cloned().collect())
    }

    /// The topics that are open.
    pub(crate) fn topics(&self) -> Vec<Arc<TopicInner>> {
        self.with_topics(|topics| {
            topics.values().filter_map(|entry| entry.opened.clone().ok()).collect()
        })
        .unwrap_or_default()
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
            return Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("there already is a topic {name:?}"),
            ));
        }
        if let Some(twin) = self.topics().iter().find(|core| Some(core.id()) == config.id) {
            return Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("topic {:?} already has the id {}", twin.name, twin.id()),
            ));
        }
        self.dir.env.space.reserve.hold()?;
        let (draft, directory) = (self.temporary_name(), self.unused_directory(name)?);
        let dir = self.topic_dir(name, &draft);
        let built =
            dir.create_dir().and_then(|()| TopicInner::create(&dir, name, config, properties));
        built
            .map_err(|error| error.with_outcome(Outcome::NotWritten))
            .inspect_err(|_| self.discard(&draft))?;
        let renamed = self.dir.rename(&draft, &directory);
        let opened = match (self.load(name, directory), renamed) {
            (Err(absent), Err(error)) if absent.kind() == ErrorKind::NotFound => {
                self.discard(&draft);
                return Err(error);
            }
            (opened, _) => opened.map_err(|error| error.with_outcome(Outcome::Unknown)),
        };
        tracing::info!(topic = name, queues = config.queues, "created a topic");
        opened
    }

    pub(crate) fn delete(&self, name: &str) -> Result<()> {
        self.dir.env.check_writable()?;
        let _changing = self.changing.lock();
        let (entry, doomed) = (self.entry(name)?, self.temporary_name());
        entry.opened.iter().for_each(|core| core.shut_down());
        let renamed =
            self.dir.env.space.reserve.use_if_full(|| self.dir.rename(&entry.directory, &doomed));
        // Its files stay until the rename is durable, or a power cut could bring back half a topic.
        match self.load(name, entry.directory) {
            Err(absent) if absent.kind() == ErrorKind::NotFound => {}
            // Its old handles are gone, but the topic is not.
            Ok(_) => return renamed,
            Err(error) => return Err(error.with_outcome(Outcome::Unknown)),
        }
        self.discard(&doomed);
        tracing::info!(topic = name, "deleted a topic");
        Ok(())
    }

    fn temporary_name(&self) -> String {
        format!("{:016x}{TEMPORARY}", self.dir.disk().random())
    }

    fn unused_directory(&self, name: &str) -> Result<String> {
        loop {
            let directory =
                format!("{name}.{:05x}", self.dir.disk().random() >> (64 - 4 * TAG_DIGITS));
            if self.with_topics(|topics| {
                topics.values().all(|entry| !entry.directory.eq_ignore_ascii_case(&directory))
            })? {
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
        topics
            .into_values()
            .filter_map(|entry| entry.opened.ok())
            .map(|core| core.close())
            .fold(Ok(()), Result::and)
    }
}
