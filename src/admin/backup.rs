//! A consistent copy of a store that is in use.

use std::path::Path;
use std::sync::Arc;

use super::repair::{copy_range, start_epoch};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::format::catalog::STORE_FILE;
use crate::format::catalog::{TOPIC_COPY, TOPIC_FILE};
use crate::format::manifest::{self, Manifest, ManifestState, SegmentMeta};
use crate::format::timeline;
use crate::fs::create_dir_all;
use crate::fs::{CopyMethod, link_or_copy};
use crate::fs::{Dir, TEMPORARY};
use crate::log::View;
use crate::segment::{IntactRange, Segment};
use crate::store::StoreInner;
use crate::store::nesting::{check_outside_store, check_outside_topics};
use crate::store::open::sync_ancestors;
use crate::topic::TopicInner;
use crate::topic::catalog::{Catalog, INTERNAL, TOPICS};

/// A restored queue resumes between once and twice this far above its last message. The original
/// may go on for long, and skips 2³² offsets at each loss, so this is room for 4,096 of those.
const RESTORE_GAP: u64 = 1 << 44;

/// What a backup holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupReport {
    /// The number of topics.
    pub topics: u64,
    /// The number of messages.
    pub messages: u64,
    /// The bytes of the segments that it shares with the store through links.
    pub bytes_linked: u64,
    /// The bytes of the segments that were copied.
    pub bytes_copied: u64,
}

pub(crate) fn backup(store: &StoreInner, path: &Path) -> Result<BackupReport> {
    store.catalog.check_open()?;
    let target = store.dir.env.for_backup(path);
    check_outside_store(target.disk(), path, &store.dir.path)?;
    check_outside_topics(target.disk(), path)?;
    create_dir_all(target.disk(), path)?;
    if !target.list()?.is_empty() {
        let text = format!("{} is not empty, so it cannot take a backup", path.display());
        return Err(Error::new(ErrorKind::AlreadyExists, text));
    }
    // Groups go first, so that none has committed an offset that the copy lacks.
    let catalogs = [(INTERNAL, &*store.internal), (TOPICS, &*store.catalog)];
    let written = write_backup(store, &target, &catalogs);
    if written.is_err() {
        catalogs.iter().for_each(|(namespace, _)| _ = target.remove_tree(&draft(namespace)));
    }
    written
}

/// Until all is copied, nothing has a name that would let the copy pass for a store.
fn write_backup(
    store: &StoreInner,
    target: &Dir,
    catalogs: &[(&str, &Catalog)],
) -> Result<BackupReport> {
    let mut report = BackupReport::default();
    for (namespace, catalog) in catalogs {
        // The last report stands, so the engine's own topics are not counted.
        report = copy_topics(catalog, &target.child(&draft(namespace)))?;
    }
    for (namespace, _) in catalogs {
        let from = target.path.join(draft(namespace));
        target.disk().rename(&from, &target.path.join(namespace)).io_context("rename", &from)?;
    }
    target.replace(timeline::FILE_NAME, &store.dir.env.time.timeline().encode())?;
    target.sync().and_then(|()| sync_ancestors(target.disk(), &target.path))?;
    let file = store.file();
    target.replace(STORE_FILE, &file.encode()).map(|()| report)
}

fn draft(namespace: &str) -> String {
    format!("{namespace}{TEMPORARY}")
}

fn copy_topics(catalog: &Catalog, dir: &Dir) -> Result<BackupReport> {
    let mut report = BackupReport::default();
    create_dir_all(dir.disk(), &dir.path)?;
    for name in catalog.names()? {
        // A topic or a queue may be deleted at any time. What is left of the topic is copied anew.
        while let Some(core) = unless_gone(catalog.get(&name))? {
            let directory = core.dir.path.file_name().unwrap_or_default().to_string_lossy();
            let mut with_topic = BackupReport { topics: report.topics + 1, ..report };
            let copied = copy_topic(&core, &dir.of_topic(&name, &directory), &mut with_topic);
            if unless_gone(copied)?.is_some() {
                report = with_topic;
                break;
            }
            dir.remove_tree(&directory)?;
        }
    }
    dir.sync().map(|()| report)
}

fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Makes `dir` a copy of a topic, whose queues are consistent as they are in a snapshot.
fn copy_topic(topic: &TopicInner, dir: &Dir, report: &mut BackupReport) -> Result<()> {
    let (layout, pins) = topic.consistently(|layout| {
        let pins = layout.queues.iter().map(|queue| Ok(queue.index.versions.pin()?.pin));
        Ok((layout.clone(), pins.collect::<Result<Vec<_>>>()?))
    })?;
    dir.disk().create_dir(&dir.path).io_context("create", &dir.path)?;
    for (pin, has_children) in pins.into_iter().zip(&layout.has_children) {
        let copied =
            copy_queue(&pin.view, *has_children, &Arc::new(dir.of_queue(pin.log.number)), report);
        // A queue's files go with it or with its topic, which is no damage.
        copied.map_err(|error| pin.log.view().err().unwrap_or(error))?;
    }
    let bytes = layout.file.encode();
    [TOPIC_COPY, TOPIC_FILE].iter().try_for_each(|name| dir.replace(name, &bytes))
}

/// Makes `dir` a closed queue. Its name is durable once the directory above is synced.
fn copy_queue(
    view: &View,
    has_children: bool,
    dir: &Arc<Dir>,
    report: &mut BackupReport,
) -> Result<()> {
    let (View { version, end }, mut sealed) = (view, Vec::new());
    let mut state = ManifestState::clone(&version.manifest);
    dir.disk().create_dir(&dir.path).io_context("create", &dir.path)?;
    for segment in version.segments.iter().filter(|segment| segment.base < *end) {
        let Some((meta, method)) = copy_segment(segment, *end, dir, &mut state)? else { continue };
        report.messages += meta.summary.messages;
        match method {
            CopyMethod::Linked => report.bytes_linked += meta.summary.len,
            CopyMethod::Copied => report.bytes_copied += meta.summary.len,
        }
        sealed.push(meta);
    }
    (state.open_sequence, state.generation) = (version.next_sequence, state.generation + 1);
    (state.sealed_end, state.dirty, state.time) = (*end, false, dir.env.time.current());
    state.replica.iter_mut().for_each(|replica| replica.high_watermark = *end);
    // The store goes on, so after a restore some readers are ahead of what is there.
    start_epoch(dir, &mut state, *end);
    // A replica's offsets are its leader's to give. The random part keeps two backups apart.
    if !has_children && state.replica.is_none() {
        state.sealed_end += RESTORE_GAP + dir.disk().random() % RESTORE_GAP;
    }
    dir.replace(manifest::FILE_NAME, &Manifest { state, sealed, open: None }.encode())
}

/// Puts a segment's messages below `end` in `dir`, if it has any.
fn copy_segment(
    segment: &Arc<Segment>,
    end: u64,
    dir: &Arc<Dir>,
    facts: &mut ManifestState,
) -> Result<Option<(SegmentMeta, CopyMethod)>> {
    // Asked in this order, a sealed segment's summary is its last.
    let (is_sealed, summary) = (segment.is_sealed(), segment.summary());
    if is_sealed && summary.end <= end {
        let present = segment.check_identity().and_then(|()| segment.check_present());
        let (path, name) = (segment.file.path(), &segment.file.name);
        match present.and_then(|_| link_or_copy(&path, summary.len, dir, name)) {
            // A writer in another process heeds no pin, but this one may still hold the bytes.
            Err(_) if segment.dir().env.read_only => dir.remove(name)?,
            how => return Ok(Some((segment.meta(summary), how?))),
        }
    }
    let copy = copy_range(&IntactRange::below(segment, end), dir, facts)?;
    Ok(copy.map(|listed| (listed, CopyMethod::Copied)))
}
