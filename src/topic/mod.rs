//! A topic: its queues, which key goes to which, and the table that they make together.
//!
//! The [`catalog`] has a store's topics. Each has a [`manifest`], whose [`layout`] lists its queues
//! and which [`reshape`] changes by splits and merges. [`write`](mod@write) appends by [`routing`],
//! under [`conditions`] and idempotent [`producers`], or as a [`routed`] batch for many queues.
//! A [`versioned`] batch skips what is stale, and a transaction has a [`part`] for each queue.
//! [`lookup`], [`get_many`](mod@get_many), [`snapshot`] (also of a [`queue_set`]),
//! [`scan`] and [`range`] read the table, and [`history`] and [`as_of`] its past. [`jobs`] runs each
//! queue's background work, such as [`expiry`]. [`stats`](mod@stats) and [`counters`](mod@counters)
//! report on it. A replica follows its leader's splits by [`lineage_replication`], and gives up its
//! content by [`discard`].

mod as_of;
mod async_append;
pub(crate) mod catalog;
mod conditions;
mod counters;
mod discard;
mod expiry;
mod get_many;
mod history;
pub(crate) mod jobs;
mod layout;
pub(crate) mod lineage_replication;
mod lookup;
pub(crate) mod manifest;
mod part;
mod producers;
mod queue_set;
mod range;
pub(crate) mod reshape;
mod routed;
mod routing;
mod scan;
mod secondary;
mod snapshot;
mod stats;
mod status;
mod versioned;
mod write;

use std::collections::BTreeSet;
use std::sync::Arc;

use crossbeam_utils::atomic::AtomicCell;
use event_listener::Event;

pub use as_of::AsOf;
pub(crate) use as_of::get_as_of;
pub(crate) use async_append::append_async;
pub(crate) use catalog::Catalog;
pub(crate) use conditions::{Unmet, once_decided};
pub use counters::QueueCounters;
pub(crate) use counters::counters;
pub(crate) use get_many::{get_many, get_many_in};
pub(crate) use history::{HistoryReader, KeyLog};
pub(crate) use layout::Layout;
pub use layout::QueueLineage;
pub(crate) use manifest::TopicEdit;
pub(crate) use part::QueuePart;
pub(crate) use queue_set::QueueSet;
pub(crate) use range::{RangeOptions, RangeScanner};
pub(crate) use routing::{check_covers, origin};
pub use scan::Page;
pub(crate) use scan::TableScanner;
pub(crate) use secondary::refresh;
pub(crate) use snapshot::SnapshotInner;
pub(crate) use stats::stats;
pub use stats::{CompactionState, Overdue, QueueStats, SegmentStats};
pub(crate) use versioned::append_newer;
pub(crate) use write::AppendMode;
pub use write::Appended;

use crate::compaction::CompactionControl;
use crate::config::{TopicConfig, TopicId};
use crate::error::{ErrorKind, Result};
use crate::format::catalog::{QueueNode, TOPIC_FILE};
use crate::fs::Dir;
use crate::log::{JournalCommit, Log, TopicContext, with_writeback_ahead};
use crate::queue::QueueInner;
use crate::runtime::CallSequence;
use crate::sync::{AtomicU64, Ordering};

/// The state behind the public [`Topic`](crate::Topic) handle.
pub(crate) struct TopicInner {
    pub name: String,
    pub dir: Arc<Dir>,
    /// Fires when its set of queues may have changed, and when it is closed or deleted.
    pub reshaped: Event,
    context: Arc<TopicContext>,
    control: Arc<CompactionControl>,
    manifest: manifest::TopicManifest,
    router: routing::Router,
    /// Keeps async appends in order.
    appends: Arc<CallSequence>,
}

impl TopicInner {
    fn open(
        dir: Dir,
        name: &str,
        control: &Arc<CompactionControl>,
        commit: &Arc<JournalCommit>,
    ) -> Result<Arc<Self>> {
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
            commit: commit.clone(),
            changes: AtomicU64::new(0),
            trimmed: Event::new(),
            truncations: AtomicU64::new(0),
            discards: AtomicU64::new(0),
        });
        let queues = file.nodes.iter().map(|node| QueueInner::open(&dir, node, &context, control));
        let layout = Layout::new(dir.clone(), file.clone(), queues.collect());
        layout.activate(None);
        let (manifest, control) = (manifest::TopicManifest::new(layout), control.clone());
        let (reshaped, router, appends) = Default::default();
        let topic = Arc::new(Self {
            name: name.into(),
            dir,
            reshaped,
            context,
            control,
            manifest,
            router,
            appends,
        });
        if topic.dir.env.read_only {
            secondary::finish_open(&topic)?;
        }
        Ok(topic)
    }

    fn open_queue(&self, node: &QueueNode) -> Arc<QueueInner> {
        QueueInner::open(&self.dir, node, &self.context, &self.control)
    }

    pub(crate) fn id(&self) -> TopicId {
        self.context.id
    }

    #[inline]
    pub(crate) fn config(&self) -> TopicConfig {
        self.context.config.load()
    }

    /// Fails once the topic is closed or deleted.
    #[inline(always)]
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
        Ok(self.layout()?.logs.clone())
    }

    /// The numbers of a queue's ancestors.
    pub(crate) fn ancestors(&self, number: u32) -> Vec<u32> {
        self.relatives(number, Layout::ancestors)
    }

    /// The numbers of a queue's descendants.
    pub(crate) fn descendants(&self, number: u32) -> Vec<u32> {
        self.relatives(number, Layout::descendants)
    }

    fn relatives(&self, number: u32, find: fn(&Layout, usize) -> BTreeSet<usize>) -> Vec<u32> {
        let layout = self.last_layout();
        let found = layout.index_of(number).into_iter().flat_map(|index| find(&layout, index));
        found.map(|index| layout.file.nodes[index].number).collect()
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

    /// Repeats `read` until the queues that it has read are known to be consistent. Between the
    /// read of a child and that of its parent, the child can be written and the parent compacted.
    #[inline]
    pub(crate) fn read_consistently<T>(
        &self,
        mut read: impl FnMut(&Arc<Layout>) -> Result<T>,
    ) -> Result<T> {
        let discards = self.context.discards.load(Ordering::SeqCst);
        loop {
            let (before, layout) = (self.changes(), self.layout()?);
            let result = read(&layout);
            if self.changes() == before
                || (!layout.has_lineage() && self.manifest.is_current(&layout))
            {
                return result;
            }
            if self.context.discards.load(Ordering::SeqCst) != discards {
                let text = "the content of one of its queues was discarded during the read";
                return Err(self.dir.error(ErrorKind::Interrupted, text));
            }
        }
    }

    /// Closes every queue, and returns the first error.
    fn close(&self) -> Result<()> {
        let why = self.dir.error(ErrorKind::Closed, "the store is closed");
        let queues = TopicEdit::lock(self).end(why);
        with_writeback_ahead(&queues, |queue| &queue.log)
            .map(|queue| queue.close())
            .fold(Ok(()), Result::and)
    }

    /// Releases the topic's files, which are about to be removed.
    fn shut_down(&self) {
        let why = self.dir.error(ErrorKind::NotFound, "it was deleted");
        let queues = TopicEdit::lock(self).end(why.clone());
        queues.iter().for_each(|queue| queue.shut_down(why.clone()));
    }
}
