//! A topic: its queues, which key goes to which, and the table that they make together.
//!
//! The [`catalog`] has a store's topics. Each has a [`manifest`], whose [`layout`] lists its queues
//! and which [`reshape`] changes by splits and merges. [`write`] appends by [`routing`], under
//! [`conditions`] and idempotent [`producers`]. [`lookup`], [`snapshot`] and [`scan`] read the table.
//! [`jobs`] is the background work that needs more than one queue, such as [`expiry`].

pub(crate) mod catalog;
mod conditions;
mod counters;
mod expiry;
pub(crate) mod jobs;
mod layout;
pub(crate) mod lineage_replication;
mod lookup;
pub(crate) mod manifest;
mod producers;
pub(crate) mod reshape;
mod routing;
mod scan;
mod secondary;
mod snapshot;
mod stats;
mod status;
mod write;

use std::sync::Arc;

use crossbeam_utils::atomic::AtomicCell;
use event_listener::Event;

pub(crate) use catalog::Catalog;
pub use counters::QueueCounters;
pub(crate) use counters::counters;
pub(crate) use layout::Layout;
pub use layout::QueueLineage;
pub(crate) use manifest::TopicEdit;
pub(crate) use routing::origin;
pub use scan::Page;
pub(crate) use scan::TableScanner;
pub(crate) use secondary::refresh;
pub(crate) use snapshot::SnapshotInner;
pub(crate) use stats::stats;
pub use stats::{CompactionState, Overdue, QueueStats, SegmentStats};
pub use write::Appended;
pub(crate) use write::Caller;

use crate::compaction::CompactionControl;
use crate::config::{Properties, Routing, TopicConfig, TopicId};
use crate::error::{ErrorKind, Result};
use crate::format::catalog::{QueueNode, TOPIC_FILE, TopicFile};
use crate::fs::Dir;
use crate::log::{Log, TopicContext};
use crate::queue::QueueInner;
use crate::sync::{AtomicU64, Ordering};

/// Users have a [`Topic`](crate::Topic), which also keeps the store open.
pub(crate) struct TopicInner {
    pub name: String,
    pub dir: Arc<Dir>,
    /// Fires when its set of queues may have changed, and when it is closed or deleted.
    pub reshaped: Event,
    context: Arc<TopicContext>,
    control: Arc<CompactionControl>,
    manifest: manifest::TopicManifest,
    router: routing::Router,
}

pub(crate) fn random_id(dir: &Dir) -> TopicId {
    TopicId(u128::from(dir.disk().random()) << 64 | u128::from(dir.disk().random()))
}

impl TopicInner {
    /// Fills a new directory with an empty topic.
    fn create(
        dir: &Dir,
        name: &str,
        mut config: TopicConfig,
        properties: Properties,
    ) -> Result<()> {
        config.id.get_or_insert_with(|| random_id(dir));
        let (name, properties, nodes, dropped) = (name.into(), properties.into(), vec![], vec![]);
        let mut file = TopicFile { name, config, properties, nodes, dropped };
        let len = if config.routing == Routing::Key { file.initial_range_len() } else { 0 };
        for number in 0..config.queues {
            let key_range = u64::from(number) * len..u64::from(number + 1) * len;
            let (queue_id, parents) = (dir.disk().random(), Vec::new());
            Log::create(&dir.of_queue(number), queue_id, 0, 0, None)?;
            file.nodes.push(QueueNode { number, queue_id, first_offset: 0, key_range, parents });
        }
        dir.replace(TOPIC_FILE, &file.encode())
    }

    fn open(dir: Dir, name: &str, control: &Arc<CompactionControl>) -> Result<Arc<Self>> {
        let (file, dir) = (manifest::load_manifest(&dir, TOPIC_FILE, name)?, Arc::new(dir));
        if !dir.env.read_only {
            // After a kill, the manifest that was read may not be on the disk yet.
            dir.sync()?;
            reshape::remove_leftovers(&dir, &file)?;
            manifest::save_copy(&dir, &file);
        }
        let context = Arc::new(TopicContext {
            id: file.id(),
            config: AtomicCell::new(file.config),
            changes: AtomicU64::new(0),
            trimmed: Event::new(),
            truncations: AtomicU64::new(0),
        });
        let queues = file.nodes.iter().map(|node| QueueInner::open(&dir, node, &context, control));
        let layout = Layout::new(dir.clone(), file.clone(), queues.collect());
        layout.activate(None);
        let topic = Arc::new(Self {
            name: name.into(),
            reshaped: Event::new(),
            control: control.clone(),
            manifest: manifest::TopicManifest::new(layout),
            router: routing::Router::default(),
            dir,
            context,
        });
        if topic.dir.env.read_only && !secondary::is_consistent(&topic)? {
            refresh(&topic)?;
        }
        Ok(topic)
    }

    pub(crate) fn id(&self) -> TopicId {
        self.context.id
    }

    #[inline]
    pub(crate) fn config(&self) -> TopicConfig {
        self.context.config.load()
    }

    /// Fails once the topic is closed or deleted.
    #[inline]
    pub(crate) fn layout(&self) -> Result<Arc<Layout>> {
        let layout = self.manifest.layout();
        layout.check_open().map(|()| layout)
    }

    /// Its layout, which has no queues once the topic is closed or deleted.
    pub(crate) fn last_layout(&self) -> Arc<Layout> {
        self.manifest.layout()
    }

    pub(crate) fn queue(&self, number: u32) -> Result<Arc<QueueInner>> {
        let layout = self.layout()?;
        Ok(layout.queues[layout.find(number)?].clone())
    }

    /// Its queues' logs, in order of number.
    pub(crate) fn logs(&self) -> Result<Vec<Arc<Log>>> {
        Ok(self.layout()?.queues.iter().map(|queue| queue.log.clone()).collect())
    }

    /// The numbers of the queues that a queue was made from, at any remove.
    pub(crate) fn ancestors(&self, number: u32) -> Vec<u32> {
        self.last_layout().relatives(number, Layout::ancestors)
    }

    /// The numbers of the queues that were made from a queue, at any remove.
    pub(crate) fn descendants(&self, number: u32) -> Vec<u32> {
        self.last_layout().relatives(number, Layout::descendants)
    }

    /// The offset at which a queue began.
    pub(crate) fn first_offset(&self, number: u32) -> u64 {
        let layout = self.last_layout();
        layout.index_of(number).map_or(0, |index| layout.file.nodes[index].first_offset)
    }

    /// Rises whenever a queue loses messages, and before [`reshaped`](Self::reshaped) fires.
    pub(crate) fn changes(&self) -> u64 {
        self.context.changes.load(Ordering::SeqCst)
    }

    /// Fires when retention or a trim has moved a queue's start.
    pub(crate) fn trimmed(&self) -> &Event {
        &self.context.trimmed
    }

    /// Whether its store does background work on threads of its own.
    pub(crate) fn has_threads(&self) -> bool {
        self.control.config().compaction_threads != 0 && !self.dir.env.read_only
    }

    /// Runs `read` until the queues that it has read are known to be consistent. A child can be
    /// written and its parent compacted between the read of one and that of the other.
    #[inline]
    pub(crate) fn consistently<T>(
        &self,
        mut read: impl FnMut(&Arc<Layout>) -> Result<T>,
    ) -> Result<T> {
        loop {
            let (before, layout) = (self.changes(), self.layout()?);
            let result = read(&layout);
            if self.changes() == before
                || (!layout.has_lineage() && self.manifest.is_current(&layout))
            {
                return result;
            }
        }
    }

    /// Closes every queue, and returns the first error.
    fn close(&self) -> Result<()> {
        let queues =
            TopicEdit::lock(self).end(self.dir.error(ErrorKind::Closed, "the store is closed"));
        queues.iter().for_each(|queue| queue.log.start_writeback());
        queues.iter().map(|queue| queue.close()).fold(Ok(()), Result::and)
    }

    /// Lets go of the topic's files, which are about to be removed.
    fn shut_down(&self) {
        let why = self.dir.error(ErrorKind::NotFound, "it was deleted");
        let queues = TopicEdit::lock(self).end(why.clone());
        queues.iter().for_each(|queue| queue.shut_down(why.clone()));
    }
}
