//! A topic: routing, the lineage of its queues, and its table.

mod backup;
pub(crate) mod catalog;
mod conditions;
mod counters;
mod expiry;
mod layout;
mod lineage;
mod lookup;
mod maintain;
mod mirror;
mod observe;
mod producers;
mod repair;
mod routing;
mod scan;
mod schedule;
mod snapshot;
mod stats;
mod status;
mod write;

use std::sync::Arc;

use crossbeam_utils::atomic::AtomicCell;
use event_listener::Event;

pub(crate) use catalog::Catalog;
pub use counters::QueueCounters;
pub(crate) use layout::Layout;
pub use lineage::QueueLineage;
pub use repair::{ManifestRepair, RepairReport, VerifyReport};
pub(crate) use repair::{repair, verify};
pub(crate) use routing::origin;
pub use scan::Page;
pub(crate) use scan::TableScanner;
pub(crate) use snapshot::SnapshotInner;
pub use stats::{CompactionState, Overdue, QueueStats, SegmentStats};
pub use write::Appended;
pub(crate) use write::Caller;

use crate::compaction::{Control, Member};
use crate::config::{Properties, Routing, TopicConfig, TopicId, check_properties};
use crate::env::Dir;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::catalog::{QueueNode, TOPIC_COPY, TOPIC_FILE, TopicFile};
use crate::queue::{Backlog, Context, Log};
use crate::sync::{AtomicU64, Mutex, MutexGuard, Ordering, RwLock};

/// A topic as the store and its threads have it. Users have a [`Topic`](crate::Topic), which keeps the store open.
pub(crate) struct TopicInner {
    pub name: String,
    pub dir: Dir,
    context: Arc<Context>,
    control: Arc<Control>,
    pub layout: RwLock<Arc<Layout>>,
    /// Held while the topic's manifest changes. It holds the error of a commit whose outcome is
    /// unknown, until the manifest is again known to be the one in memory.
    changing: Mutex<Option<Error>>,
    expiry: Mutex<expiry::Progress>,
    keyless: AtomicU64,
    /// Fires when its set of queues may have changed, and when it is closed or deleted.
    pub reshaped: Event,
}

/// The directory of queue `number` in a topic's directory.
fn queue_dir(topic: &Dir, number: u32) -> Dir {
    let (path, owner) =
        (topic.path.join(number.to_string()), format!("{} queue {number}", topic.owner));
    Dir { env: topic.env.clone(), path, owner, topic: topic.topic.clone() }
}

fn open_queue(topic: &Dir, context: &Arc<Context>, node: &QueueNode) -> Arc<Member> {
    Member::new(Log::open(queue_dir(topic, node.number), context, node.number, node.queue_id))
}

fn random_id(dir: &Dir) -> TopicId {
    TopicId(u128::from(dir.disk().random()) << 64 | u128::from(dir.disk().random()))
}

/// The manifest of the topic `name` in its directory's file `from`.
fn load_manifest(dir: &Dir, from: &str, name: &str) -> Result<TopicFile> {
    let file = dir.load(from, TopicFile::decode)?;
    if file.name != name {
        return Err(dir.damaged(from, None, format_args!("it belongs to topic {:?}", file.name)));
    }
    Ok(file)
}

/// Brings the spare copy up to a manifest that is committed. Each open tries again.
fn save_copy(dir: &Dir, file: &TopicFile) {
    let bytes = file.encode();
    if !dir.read(TOPIC_COPY).is_ok_and(|copy| copy.as_ref() == Some(&bytes))
        && let Err(error) = dir.replace(TOPIC_COPY, &bytes)
    {
        tracing::warn!(%error, "a topic's manifest has no spare copy");
        // An old copy would bring back old settings.
        _ = dir.remove(TOPIC_COPY);
    }
}

impl TopicInner {
    /// Fills a new directory with an empty topic.
    pub(crate) fn create(
        dir: &Dir,
        name: &str,
        mut config: TopicConfig,
        properties: Properties,
    ) -> Result<()> {
        let random = || dir.disk().random();
        config.id.get_or_insert_with(|| random_id(dir));
        let mut file = TopicFile {
            name: name.into(),
            config,
            properties: properties.into(),
            nodes: Vec::new(),
            dropped: Vec::new(),
        };
        let share = if config.routing == Routing::Key { file.initial_range_len() } else { 0 };
        for number in 0..config.queues {
            let keys = u64::from(number) * share..u64::from(number + 1) * share;
            let node = QueueNode {
                number,
                queue_id: random(),
                first_offset: 0,
                key_range: keys,
                parents: Vec::new(),
            };
            Log::create(&queue_dir(dir, number), node.queue_id, 0, 0, None)?;
            file.nodes.push(node);
        }
        dir.replace(TOPIC_FILE, &file.encode())
    }

    pub(crate) fn open(
        dir: Dir,
        name: &str,
        backlog: &Arc<Backlog>,
        control: &Arc<Control>,
    ) -> Result<Arc<Self>> {
        let file = load_manifest(&dir, TOPIC_FILE, name)?;
        if !dir.env.read_only {
            // After a kill, the manifest that was read may not be on the disk yet.
            dir.sync()?;
            lineage::remove_leftovers(&dir, &file)?;
            save_copy(&dir, &file);
        }
        let config = AtomicCell::new(file.config);
        let context = Arc::new(Context {
            id: file.id(),
            config,
            backlog: backlog.clone(),
            changes: AtomicU64::new(0),
            trimmed: Event::new(),
            cuts: AtomicU64::new(0),
        });
        let members = file.nodes.iter().map(|node| open_queue(&dir, &context, node)).collect();
        let layout = Layout::new(file, members);
        layout.finish_parents();
        let (name, control, layout, changing) =
            (name.into(), control.clone(), RwLock::new(Arc::new(layout)), Mutex::default());
        let core = Arc::new(Self {
            name,
            dir,
            context,
            control,
            layout,
            changing,
            expiry: Default::default(),
            keyless: AtomicU64::new(0),
            reshaped: Event::new(),
        });
        if core.dir.env.read_only && !core.fits_together()? {
            core.refresh()?;
        }
        Ok(core)
    }

    pub(crate) fn id(&self) -> TopicId {
        self.context.id
    }

    #[inline]
    pub(crate) fn config(&self) -> TopicConfig {
        self.context.config.load()
    }

    #[inline]
    pub(crate) fn layout(&self) -> Result<Arc<Layout>> {
        let layout = self.layout.read();
        layout.fault.clone().map_or_else(|| Ok(layout.clone()), Err)
    }

    /// Rises, among other times, before [`reshaped`](Self::reshaped) fires.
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

    /// Its queues, in order of number. None once it is closed.
    pub(crate) fn members(&self) -> Vec<Arc<Member>> {
        self.layout.read().members.clone()
    }

    pub(crate) fn queue(&self, number: u32) -> Result<Arc<Member>> {
        let layout = self.layout()?;
        Ok(layout.members[self.find_queue(&layout, number)?].clone())
    }

    /// Its queues' logs, in order of number.
    pub(crate) fn logs(&self) -> Result<Vec<Arc<Log>>> {
        Ok(self.layout()?.members.iter().map(|member| member.log.clone()).collect())
    }

    /// The right to change the manifest, once what is on disk is known to be what is in memory.
    fn begin_change(&self) -> Result<(MutexGuard<'_, Option<Error>>, Arc<Layout>)> {
        self.dir.env.check_writable()?;
        let mut doubt = self.changing.lock();
        let layout = self.layout()?;
        if doubt.is_some() {
            self.dir
                .replace(TOPIC_FILE, &layout.file.encode())
                .map_err(|error| error.context(&self.dir.owner))?;
            *doubt = None;
            layout.open_members().for_each(|member| member.log.set_sealed(false));
        }
        Ok((doubt, layout))
    }

    /// Commits a new manifest, and shows it with the queues that `members` then opens.
    fn commit(
        &self,
        doubt: &mut Option<Error>,
        file: TopicFile,
        members: impl FnOnce() -> Vec<Arc<Member>>,
    ) -> Result<()> {
        if let Err(error) = self.dir.replace(TOPIC_FILE, &file.encode()) {
            *doubt = Some(error.clone()).filter(|error| error.outcome() == Outcome::Unknown);
            return Err(error.context(&self.dir.owner));
        }
        save_copy(&self.dir, &file);
        self.context.config.store(file.config);
        let next = Arc::new(Layout::new(file, members()));
        let mut layout = self.layout.write();
        self.context.changes.fetch_add(1, Ordering::SeqCst);
        *layout = next.clone();
        drop(layout);
        next.finish_parents();
        self.reshaped.notify(usize::MAX);
        Ok(())
    }

    pub(crate) fn alter<E: From<Error>>(
        &self,
        change: impl FnOnce(&mut TopicConfig, &mut Properties) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut doubt, layout) = self.begin_change()?;
        let old = layout.file.config;
        let mut properties = Properties::clone(&layout.file.properties);
        let mut new = old.id(None).changed_by(|config| change(config, &mut properties))?;
        new.id = new.id.or(old.id);
        new.validate()?;
        check_properties(&properties)?;
        if (new.routing, new.queues, new.id) != (old.routing, old.queues, old.id) {
            let text = "its routing, its id and its first number of queues cannot be altered";
            return Err(self.dir.error(ErrorKind::InvalidInput, text).into());
        }
        let file = TopicFile { config: new, properties: properties.into(), ..layout.file.clone() };
        self.commit(&mut doubt, file, || layout.members.clone())?;
        for member in &layout.members {
            member.reconsider();
            // What was acknowledged under the old mode must not wait longer than the new allows.
            if (new.durability, new.flush_interval) != (old.durability, old.flush_interval) {
                member.log.sync_soon();
            }
        }
        self.dir.env.work.notify(usize::MAX);
        Ok(())
    }

    /// Closes every queue, and returns the first error.
    pub(crate) fn close(&self) -> Result<()> {
        let members = self.end(self.dir.error(ErrorKind::Closed, "the store is closed"));
        members.iter().for_each(|member| member.log.start_writeback());
        let close = |member: &Arc<Member>| {
            let _turn = member.wait_for_turn();
            member.log.close()
        };
        members.iter().map(close).fold(Ok(()), Result::and)
    }

    /// Lets go of the topic's files, which are about to be removed.
    pub(crate) fn abandon(&self) {
        let why = self.dir.error(ErrorKind::NotFound, "it was deleted");
        self.end(why.clone()).iter().for_each(|member| self.dismiss(member, why.clone()));
    }

    /// Fails a queue's handles with `why`, and waits until nobody is at work on its files.
    fn dismiss(&self, member: &Member, why: Error) {
        member.log.abandon(why);
        self.control.nudge();
        drop(member.wait_for_turn());
    }

    fn end(&self, why: Error) -> Vec<Arc<Member>> {
        let _changing = self.changing.lock();
        let mut layout = self.layout.write();
        let ended = Layout::ended(layout.file.clone(), layout.fault.clone().unwrap_or(why));
        self.context.changes.fetch_add(1, Ordering::SeqCst);
        let members = std::mem::replace(&mut *layout, Arc::new(ended)).members.clone();
        drop(layout);
        self.reshaped.notify(usize::MAX);
        members
    }
}
