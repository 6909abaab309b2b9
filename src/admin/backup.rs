//! A consistent copy of a store that is in use.

use std::path::Path;
use std::sync::Arc;

use super::progress::{ProgressCallback, ProgressMeter};
use super::repair::{copy_range, start_loss_epoch};
use crate::disk::HUGE_PAGE_BYTES;
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::{STORE_FILE, StoreFile, TOPIC_COPY, TOPIC_FILE};
use crate::format::envelope::FormatVersion;
use crate::format::manifest::{self, Manifest, ManifestState, SegmentMeta};
use crate::format::timeline;
use crate::fs::{CopyMethod, Dir, Purpose, TEMPORARY, create_dir_all, link_or_copy};
use crate::index::IndexPin;
use crate::journal::Journal;
use crate::log::{Log, Pin, View};
use crate::segment::{IntactRange, Segment};
use crate::store::nesting::{check_outside_store, check_outside_stores, check_outside_topics};
use crate::store::{StoreInner, open::sync_ancestors};
use crate::topic::catalog::{Catalog, INTERNAL, TOPICS, none_if_not_found};
use crate::topic::{self, QueueSet, SnapshotInner, TopicInner};
use crate::transaction::RECORDS_TOPIC;

/// A restored queue resumes between once and twice this far above its last message, so that it
/// reuses no offset of the original. That skips 2³² offsets at each loss: this allows for 4,096.
const RESTORE_GAP: u64 = 1 << 44;
/// Allows for the directories, the small files and the rounding to blocks around one write.
const SMALL_FILES_BYTES: u64 = 16 << 10;

/// What a backup holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupReport {
    /// The number of topics.
    pub topics: u64,
    /// The number of messages.
    pub messages: u64,
    /// The bytes of the segments that it shares with the store through hard links.
    pub bytes_linked: u64,
    /// The bytes of the segments that were copied.
    pub bytes_copied: u64,
}

/// What a replicated queue is in the copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Replicas {
    /// Another replica, with what is committed.
    Kept,
    /// A queue that is not replicated, with all that is written.
    Standalone,
}

pub(crate) fn backup(
    store: &StoreInner,
    path: &Path,
    replicas: Replicas,
    progress: ProgressCallback<'_>,
) -> Result<BackupReport> {
    store.catalog.check_open()?;
    let target = store.dir.env.for_backup(path);
    check_outside_store(target.disk(), path, &store.dir.path)?;
    check_outside_topics(target.disk(), path)?;
    create_empty(&target)?;
    let writer =
        BackupWriter { replicas, ..BackupWriter::new(store, Placement::Outside, progress) };
    writer.write(&target).inspect_err(|_| {
        _ = target.remove_tree(&temporary_name(INTERNAL));
        _ = target.remove_tree(&temporary_name(TOPICS));
    })
}

pub(crate) fn create_backup_dir(target: &Dir) -> Result<()> {
    check_outside_stores(target.disk(), &target.path)?;
    create_empty(target)?;
    sync_ancestors(target.disk(), &target.path)
}

fn create_empty(target: &Dir) -> Result<()> {
    create_dir_all(target.disk(), &target.path)?;
    if !target.list()?.is_empty() {
        let text = format!("{} is not empty, so it cannot take a backup", target.path.display());
        return Err(Error::new(ErrorKind::AlreadyExists, text));
    }
    Ok(())
}

fn temporary_name(namespace: &str) -> String {
    format!("{namespace}{TEMPORARY}")
}

/// A topic at one moment.
struct PinnedTopic {
    namespace: &'static str,
    snapshot: SnapshotInner,
    /// The end up to which each queue is copied.
    ends: Vec<u64>,
}

/// Pins all topics while no transaction is decided, so that the copy recovers as after a crash.
///
/// The records of commits go first: none then counts on a part that the copy lacks, or was given up
/// for a marker that it lacks. The groups go next, so that none has an offset that it lacks.
fn pin_topics(store: &StoreInner, replicas: Replicas) -> Result<Vec<PinnedTopic>> {
    let mut unmarked = Vec::new();
    loop {
        let (internal, users) = (open_topics(&store.internal)?, open_topics(&store.catalog)?);
        let (records, groups): (Vec<_>, Vec<_>) =
            internal.iter().partition(|topic| topic.name == RECORDS_TOPIC);
        let rest = Vec::from_iter(groups.iter().copied().chain(&users).map(|topic| &**topic));
        let logs = || rest.iter().flat_map(|topic| topic.last_layout().logs.clone());
        if store.dir.env.read_only && logs().any(|log| log.ends.has_transactions()) {
            records.iter().try_for_each(|topic| topic::refresh(&[topic]))?;
            if none_if_not_found(topic::refresh(&rest))?.is_none() {
                return Err(store.dir.stale_error());
            }
            // A commit that lacks a marker needs its record, which one more refresh brings.
            let lacking = |log: Arc<Log>| {
                let open = log.transactions().open().into_iter().map(|open| open.id);
                Vec::from_iter(open.filter(|id| !log.transactions().is_undecided(*id, 0)))
            };
            let earlier = std::mem::replace(&mut unmarked, logs().flat_map(lacking).collect());
            if unmarked.iter().any(|id| !earlier.contains(id)) {
                continue;
            }
        }
        let _visibility = store.dir.env.decisions.visibility.read();
        let own = records.iter().chain(&groups).map(|topic| (INTERNAL, *topic));
        let topics = own.chain(users.iter().map(|topic| (TOPICS, topic)));
        let pinned = topics.map(|(namespace, topic)| PinnedTopic::new(namespace, topic, replicas));
        let pinned = none_if_not_found(pinned.collect::<Result<Vec<_>>>())?;
        let has_all = |catalog: &Catalog, topics: &[Arc<TopicInner>]| {
            catalog.names().map(|names| names.iter().eq(topics.iter().map(|topic| &topic.name)))
        };
        if has_all(&store.internal, &internal)?
            && has_all(&store.catalog, &users)?
            && let Some(pinned) = pinned
        {
            return Ok(pinned);
        }
    }
}

fn open_topics(catalog: &Catalog) -> Result<Vec<Arc<TopicInner>>> {
    let open = |name: &String| none_if_not_found(catalog.get(name)).transpose();
    catalog.names()?.iter().filter_map(open).collect()
}

impl PinnedTopic {
    fn new(namespace: &'static str, topic: &Arc<TopicInner>, replicas: Replicas) -> Result<Self> {
        let snapshot = SnapshotInner::pin(topic, &QueueSet::All)?;
        // Beside a writer, the records of commits are older than the queues. So markers must stand
        // in for those, though they are not acknowledged yet.
        let end = |IndexPin { pin: Pin { log, view, .. }, .. }: &IndexPin| {
            if replicas == Replicas::Standalone && view.version.manifest.replica.is_some() {
                return view.version.end();
            }
            let needs_markers = log.env().read_only && view.version.manifest.replica.is_none();
            let last =
                needs_markers.then(|| log.transactions().with_states(|states| states.last_commit));
            last.flatten().map_or(view.end, |last| last.end.max(view.end))
        };
        Ok(Self { namespace, ends: snapshot.pins.iter().map(end).collect(), snapshot })
    }

    /// The length of the segments that the copy is made from.
    fn bytes(&self) -> u64 {
        self.snapshot.pins.iter().map(|it| it.pin.view.version.bytes()).sum()
    }
}

/// Where a backup is written.
pub(super) enum Placement<'a> {
    Outside,
    /// In the store's directory, where it counts as the store's own data does. Each queue's pin is
    /// kept in `pins`.
    Staged {
        pins: &'a mut Vec<Pin>,
    },
}

/// Writes one backup.
pub(super) struct BackupWriter<'a> {
    store: &'a StoreInner,
    placement: Placement<'a>,
    replicas: Replicas,
    meter: ProgressMeter<'a>,
}

impl<'a> BackupWriter<'a> {
    pub(super) fn new(
        store: &'a StoreInner,
        placement: Placement<'a>,
        progress: ProgressCallback<'a>,
    ) -> Self {
        Self {
            store,
            placement,
            replicas: Replicas::Kept,
            meter: ProgressMeter::new("backup", progress),
        }
    }

    /// Uses temporary names until all is copied, so that a partial copy cannot be opened as a store.
    pub(super) fn write(mut self, target: &Dir) -> Result<BackupReport> {
        let store = self.store;
        let report = loop {
            // A queue may be dropped at any time. The copy then starts again.
            let topics = pin_topics(store, self.replicas)?;
            if let Some(report) = none_if_not_found(self.copy_topics(topics, target))? {
                break report;
            }
            [INTERNAL, TOPICS].iter().try_for_each(|it| target.remove_tree(&temporary_name(it)))?;
        };
        let timeline = store.dir.env.time.timeline().encode();
        self.admit(timeline.len() as u64)?;
        // This is the caller's last chance to stop it.
        self.meter.set_remaining(0)?;
        target.rename(&temporary_name(INTERNAL), INTERNAL)?;
        target.rename(&temporary_name(TOPICS), TOPICS)?;
        target.replace(timeline::FILE_NAME, &timeline)?;
        Journal::create(target)?;
        if matches!(self.placement, Placement::Outside) {
            sync_ancestors(target.disk(), &target.path)?;
        }
        let file = StoreFile { version: FormatVersion::V2, ..store.file() };
        target.replace(STORE_FILE, &file.encode()).map(|()| report)
    }

    /// Fails if a staged backup may not grow by `bytes`, and the small files that go with them.
    fn admit(&self, bytes: u64) -> Result<()> {
        if matches!(self.placement, Placement::Outside) {
            return Ok(());
        }
        // After the close, the directory may be another process's.
        self.store.catalog.check_open()?;
        self.store.dir.env.space.admit(Purpose::Data, bytes + SMALL_FILES_BYTES)
    }

    /// Leaves out the topics that are deleted meanwhile.
    fn copy_topics(&mut self, topics: Vec<PinnedTopic>, target: &Dir) -> Result<BackupReport> {
        self.meter.set_remaining(topics.iter().map(PinnedTopic::bytes).sum())?;
        self.admit(0)?;
        let mut report = BackupReport::default();
        let dirs = [INTERNAL, TOPICS].map(|namespace| target.child(&temporary_name(namespace)));
        dirs.iter().try_for_each(Dir::create_dir)?;
        for pinned in topics {
            let (topic, is_users) = (pinned.snapshot.topic.clone(), pinned.namespace == TOPICS);
            let (dir, directory) = (
                &dirs[usize::from(is_users)],
                topic.dir.path.file_name().unwrap_or_default().to_string_lossy(),
            );
            let mut with_topic = BackupReport { topics: report.topics + 1, ..report };
            match self.copy_topic(pinned, &dir.of_topic(&topic.name, &directory), &mut with_topic) {
                Ok(()) if is_users => report = with_topic,
                Err(_) if matches!(none_if_not_found(topic.layout()), Ok(None)) => {
                    dir.remove_tree(&directory)?
                }
                copied => copied?,
            }
        }
        dirs.iter().try_for_each(Dir::sync).map(|()| report)
    }

    fn copy_topic(
        &mut self,
        topic: PinnedTopic,
        dir: &Dir,
        report: &mut BackupReport,
    ) -> Result<()> {
        let SnapshotInner { pins, layout, .. } = topic.snapshot;
        dir.create_dir()?;
        for (index, (IndexPin { pin, .. }, end)) in pins.into_iter().zip(topic.ends).enumerate() {
            let sealed_at = layout.sealed_at(index);
            let (view, queue_dir) =
                (View { end, ..pin.view.clone() }, dir.of_queue(pin.log.number));
            // If the queue or its topic was deleted, report that, and not missing files as damage.
            let copied = self
                .copy_queue(&view, sealed_at, &Arc::new(queue_dir), report)
                .map_err(|error| pin.log.view().err().unwrap_or(error));
            if let Placement::Staged { pins } = &mut self.placement {
                pins.push(pin);
            }
            copied?;
        }
        let bytes = layout.file.encode();
        self.admit(2 * bytes.len() as u64)?;
        [TOPIC_COPY, TOPIC_FILE].iter().try_for_each(|name| dir.replace(name, &bytes))
    }

    /// Writes a cleanly closed queue into `dir`. The caller syncs the parent directory.
    fn copy_queue(
        &mut self,
        View { version, end }: &View,
        sealed_at: Option<u64>,
        dir: &Arc<Dir>,
        report: &mut BackupReport,
    ) -> Result<()> {
        let (mut state, mut sealed) = (ManifestState::clone(&version.manifest), Vec::new());
        self.meter.report()?;
        dir.create_dir()?;
        for segment in version.segments.iter().filter(|segment| segment.base < *end) {
            let copied = self.copy_segment(segment, *end, dir, &mut state)?;
            self.meter.finish_segment(copied.map_or(0, |(meta, _)| meta.summary.len))?;
            let Some((meta, method)) = copied else { continue };
            report.messages += meta.summary.messages;
            match method {
                CopyMethod::Linked => report.bytes_linked += meta.summary.len,
                CopyMethod::Copied => report.bytes_copied += meta.summary.len,
            }
            sealed.push(meta);
        }
        (state.open_sequence, state.generation) = (version.next_sequence, state.generation + 1);
        (state.sealed_end, state.dirty, state.time) = (*end, false, dir.env.time.current());
        if self.replicas == Replicas::Standalone
            && let Some(replica) = state.replica.take()
        {
            state.watermarks.truncate(*end);
            // The messages that a vacant queue lacks become a gap up to its children.
            state.sealed_end = sealed_at.filter(|_| replica.vacant).unwrap_or(*end);
        }
        state.replica.iter_mut().for_each(|replica| replica.high_watermark = *end);
        // The original keeps growing, so after a restore some readers are ahead of the copy.
        start_loss_epoch(dir, &mut state, *end);
        // Only the leader assigns a replica's offsets. The random part keeps two backups apart.
        if sealed_at.is_none() && state.replica.is_none() {
            state.sealed_end += RESTORE_GAP + dir.disk().random() % RESTORE_GAP;
        }
        let bytes = Manifest { state, sealed, open: None }.encode();
        self.admit(bytes.len() as u64)?;
        dir.replace(manifest::FILE_NAME, &bytes)
    }

    /// Links or copies a segment's messages below `end` into `dir`. `None` if it has none.
    fn copy_segment(
        &mut self,
        segment: &Arc<Segment>,
        end: u64,
        dir: &Arc<Dir>,
        state: &mut ManifestState,
    ) -> Result<Option<(SegmentMeta, CopyMethod)>> {
        // The summary is read second, so it is final if the segment is sealed.
        let (is_sealed, summary) = (segment.is_sealed(), segment.summary());
        let mut is_first = true;
        let reach = &mut |at: u64| {
            // Writers take space meanwhile, so it is asked for again with each report. What comes
            // after the last whole huge page may still be in a buffer.
            if self.meter.reach(at)? | std::mem::take(&mut is_first) {
                self.admit(summary.len.saturating_sub(at - at % HUGE_PAGE_BYTES))?;
            }
            Ok(())
        };
        if is_sealed && summary.end <= end {
            let present = segment.check_identity().and_then(|()| segment.check_present());
            let (path, name) = (segment.file.path(), &segment.file.name);
            match present.and_then(|_| link_or_copy(&path, summary.len, dir, name, reach)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                // A writer in another process ignores pins, but the bytes may still be mapped here.
                Err(_) if segment.dir().env.read_only => dir.remove(name)?,
                method => return Ok(Some((segment.meta(summary), method?))),
            }
        }
        let copy = copy_range(&IntactRange::below(segment, end), dir, state, reach)?;
        Ok(copy.map(|meta| (meta, CopyMethod::Copied)))
    }
}
