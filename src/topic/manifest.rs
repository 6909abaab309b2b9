//! A topic's manifest: the current layout, and the lock under which it changes.

use std::sync::Arc;

use super::{Layout, TopicInner};
use crate::config::{Properties, Routing, TopicConfig, TopicId, check_properties};
use crate::error::{Error, Outcome, Result};
use crate::format::catalog::{QueueNode, TOPIC_COPY, TOPIC_FILE, TopicFile};
use crate::fs::Dir;
use crate::log::Log;
use crate::queue::QueueInner;
use crate::sync::{Mutex, MutexGuard, Ordering, RwLock, rank};

pub(super) struct TopicManifest {
    layout: RwLock<Arc<Layout>>,
    /// Held while the manifest changes. It is true after a commit whose outcome is unknown, until
    /// the file is again known to be what is in memory.
    in_doubt: Mutex<bool, rank::TopicChange>,
}

impl TopicManifest {
    pub(super) fn new(layout: Layout) -> Self {
        Self { layout: RwLock::new(Arc::new(layout)), in_doubt: Mutex::default() }
    }

    #[inline]
    pub(super) fn layout(&self) -> Arc<Layout> {
        self.layout.read().clone()
    }

    #[inline]
    pub(super) fn is_current(&self, layout: &Arc<Layout>) -> bool {
        Arc::ptr_eq(layout, &self.layout.read())
    }
}

/// Holds a topic's lock, under which its settings or its set of queues change.
pub(crate) struct TopicEdit<'a> {
    pub(super) topic: &'a TopicInner,
    /// The layout that was current when the edit began.
    pub(super) layout: Arc<Layout>,
    in_doubt: MutexGuard<'a, bool>,
}

impl<'a> TopicEdit<'a> {
    /// Takes the lock, for a change that writes nothing.
    pub(super) fn lock(topic: &'a TopicInner) -> Self {
        let in_doubt = topic.manifest.in_doubt.lock();
        Self { topic, layout: topic.manifest.layout(), in_doubt }
    }

    /// Takes the lock, and makes sure that what is on disk is what is in memory.
    pub(crate) fn begin(topic: &'a TopicInner) -> Result<Self> {
        topic.dir.env.check_writable()?;
        let mut edit = Self::lock(topic);
        edit.layout.check_open()?;
        if *edit.in_doubt {
            let written = topic.dir.replace(TOPIC_FILE, &edit.layout.file.encode());
            written.map_err(|error| error.context(&topic.dir.owner))?;
            *edit.in_doubt = false;
            edit.layout.open_queues().for_each(|queue| queue.log.unblock_appends());
        }
        Ok(edit)
    }

    /// While it is in doubt whether a queue has ended on disk, it must take no appends.
    pub(super) fn unblock_unless_in_doubt(&self, log: &Log) {
        if !*self.in_doubt {
            log.unblock_appends();
        }
    }

    /// Commits a new manifest, and installs it with the queues that `open` then returns.
    pub(super) fn commit(
        &mut self,
        file: TopicFile,
        open: impl FnOnce() -> Vec<Arc<QueueInner>>,
    ) -> Result<()> {
        let TopicInner { dir, context, .. } = self.topic;
        if let Err(error) = dir.replace(TOPIC_FILE, &file.encode()) {
            *self.in_doubt = error.outcome() == Outcome::Unknown;
            return Err(error.context(&dir.owner));
        }
        save_copy(dir, &file);
        context.config.store(file.config);
        self.install(Layout::new(dir.clone(), file, open()));
        Ok(())
    }

    /// Makes a layout the current one, and returns it.
    pub(super) fn install(&self, next: Layout) -> Arc<Layout> {
        let (topic, next) = (self.topic, Arc::new(next));
        let mut current = topic.manifest.layout.write();
        topic.context.changes.fetch_add(1, Ordering::SeqCst);
        let earlier = std::mem::replace(&mut *current, next.clone());
        drop(current);
        next.activate(Some(&earlier));
        topic.reshaped.notify(usize::MAX);
        next
    }

    /// Makes every later call on the topic fail with `why`, and returns its queues.
    pub(super) fn end(self, why: Error) -> Vec<Arc<QueueInner>> {
        self.install(self.layout.ended(why));
        self.layout.queues.clone()
    }

    pub(crate) fn alter<E: From<Error>>(
        mut self,
        change: impl FnOnce(&mut TopicConfig, &mut Properties) -> Result<(), E>,
    ) -> Result<(), E> {
        let (layout, old) = (self.layout.clone(), self.layout.file.config);
        let mut properties = Properties::clone(&layout.file.properties);
        let mut new =
            old.id(None).changed_by(|config| rank::restart(|| change(config, &mut properties)))?;
        new.id = new.id.or(old.id);
        new.validate()?;
        check_properties(&properties)?;
        if (new.routing, new.queues, new.id) != (old.routing, old.queues, old.id) {
            let text = "its routing, its id and its first number of queues cannot be altered";
            return Err(layout.invalid(text).into());
        }
        let file = TopicFile { config: new, properties: properties.into(), ..layout.file.clone() };
        self.commit(file, || layout.queues.clone())?;
        if new.erasure_lag() != old.erasure_lag() {
            self.topic.context.commit.journal.erase_soon();
        }
        for (index, queue) in layout.queues.iter().enumerate() {
            // Maintenance tries again, and shows a failure in the queue's health.
            _ = super::as_of::bound_unknown_removals(&layout, index);
            queue.reset_jobs();
            // What was acknowledged under the old mode must not wait longer than the new allows.
            if (new.durability, new.flush_interval) != (old.durability, old.flush_interval) {
                queue.log.sync_soon();
            }
        }
        Ok(())
    }
}

/// Fills a new directory with an empty topic.
pub(super) fn create_topic(dir: &Dir, mut file: TopicFile) -> Result<()> {
    file.config.id.get_or_insert_with(|| random_id(dir));
    let len = if file.config.routing == Routing::Key { file.initial_range_len() } else { 0 };
    for number in 0..file.config.queues {
        let key_range = u64::from(number) * len..u64::from(number + 1) * len;
        let queue_id = dir.disk().random();
        Log::create(&dir.of_queue(number), queue_id, 0, 0, None)?;
        file.nodes.push(QueueNode { number, queue_id, key_range, ..QueueNode::default() });
    }
    dir.replace(TOPIC_FILE, &file.encode())
}

pub(crate) fn random_id(dir: &Dir) -> TopicId {
    TopicId(u128::from(dir.disk().random()) << 64 | u128::from(dir.disk().random()))
}

/// The manifest of the topic `name`, from the file `from` in its directory.
pub(crate) fn load_manifest(dir: &Dir, from: &str, name: &str) -> Result<TopicFile> {
    let file = dir.load(from, TopicFile::decode)?;
    if file.name != name {
        return Err(dir.damaged(from, None, format_args!("it belongs to topic {:?}", file.name)));
    }
    Ok(file)
}

/// Updates the spare copy from a committed manifest. If that fails, the next open tries again.
pub(crate) fn save_copy(dir: &Dir, file: &TopicFile) {
    let bytes = file.encode();
    if !dir.read(TOPIC_COPY).is_ok_and(|copy| copy.as_ref() == Some(&bytes))
        && let Err(error) = dir.replace(TOPIC_COPY, &bytes)
    {
        tracing::warn!(%error, "a topic's manifest has no spare copy");
        // An old copy would bring back old settings.
        _ = dir.remove(TOPIC_COPY);
    }
}
