//! A consistent copy of a store that is in use.

use std::path::Path;
use std::sync::Arc;

use super::repair::{copy_range, start_loss_epoch};
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::{STORE_FILE, StoreFile, TOPIC_COPY, TOPIC_FILE};
use crate::format::envelope::FormatVersion;
use crate::format::manifest::{self, Manifest, ManifestState, SegmentMeta};
use crate::format::timeline;
use crate::fs::{CopyMethod, Dir, TEMPORARY, create_dir_all, link_or_copy};
use crate::journal::Journal;
use crate::log::View;
use crate::segment::{IntactRange, Segment};
use crate::store::nesting::{check_outside_store, check_outside_topics};
use crate::store::{StoreInner, open::sync_ancestors};
use crate::topic::TopicInner;
use crate::topic::catalog::{Catalog, INTERNAL, TOPICS, none_if_not_found};

/// A restored queue resumes between once and twice this far above its last message, so that it
/// reuses no offset of the original. That skips 2³² offsets at each loss: this allows for 4,096.
const RESTORE_GAP: u64 = 1 << 44;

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
    write_backup(store, &target).inspect_err(|_| {
        _ = target.remove_tree(&temporary_name(INTERNAL));
        _ = target.remove_tree(&temporary_name(TOPICS));
    })
}

/// Uses temporary names until all is copied, so that a partial copy cannot be opened as a store.
fn write_backup(store: &StoreInner, target: &Dir) -> Result<BackupReport> {
    // Groups go first, so that none has committed an offset that the copy lacks.
    copy_topics(&store.internal, &target.child(&temporary_name(INTERNAL)))?;
    let report = copy_topics(&store.catalog, &target.child(&temporary_name(TOPICS)))?;
    target.rename(&temporary_name(INTERNAL), INTERNAL)?;
    target.rename(&temporary_name(TOPICS), TOPICS)?;
    target.replace(timeline::FILE_NAME, &store.dir.env.time.timeline().encode())?;
    Journal::create(target)?;
    sync_ancestors(target.disk(), &target.path)?;
    let file = StoreFile { version: FormatVersion::V2, ..store.file() };
    target.replace(STORE_FILE, &file.encode()).map(|()| report)
}

fn temporary_name(namespace: &str) -> String {
    format!("{namespace}{TEMPORARY}")
}

fn copy_topics(catalog: &Catalog, dir: &Dir) -> Result<BackupReport> {
    let mut report = BackupReport::default();
    create_dir_all(dir.disk(), &dir.path)?;
    for name in catalog.names()? {
        // A topic or a queue may be deleted at any time. The copy of that topic then starts again.
        while let Some(topic) = none_if_not_found(catalog.get(&name))? {
            let directory = topic.dir.path.file_name().unwrap_or_default().to_string_lossy();
            let mut with_topic = BackupReport { topics: report.topics + 1, ..report };
            let copied = copy_topic(&topic, &dir.of_topic(&name, &directory), &mut with_topic);
            if none_if_not_found(copied)?.is_some() {
                report = with_topic;
                break;
            }
            dir.remove_tree(&directory)?;
        }
    }
    dir.sync().map(|()| report)
}

/// Copies a topic into `dir`. Its queues are as consistent with each other as in a snapshot.
fn copy_topic(topic: &TopicInner, dir: &Dir, report: &mut BackupReport) -> Result<()> {
    let (layout, pins) = topic.read_consistently(|layout| {
        let pins = layout.queues.iter().map(|queue| Ok(queue.index.versions.pin()?.pin));
        Ok((layout.clone(), pins.collect::<Result<Vec<_>>>()?))
    })?;
    dir.create_dir()?;
    for (pin, has_children) in pins.into_iter().zip(&layout.has_children) {
        let queue_dir = Arc::new(dir.of_queue(pin.log.number));
        // If the queue or its topic was deleted, report that, and not missing files as damage.
        copy_queue(&pin.view, *has_children, &queue_dir, report)
            .map_err(|error| pin.log.view().err().unwrap_or(error))?;
    }
    let bytes = layout.file.encode();
    [TOPIC_COPY, TOPIC_FILE].iter().try_for_each(|name| dir.replace(name, &bytes))
}

/// Writes a cleanly closed queue into `dir`. The caller syncs the parent directory.
fn copy_queue(
    View { version, end }: &View,
    has_children: bool,
    dir: &Arc<Dir>,
    report: &mut BackupReport,
) -> Result<()> {
    let (mut state, mut sealed) = (ManifestState::clone(&version.manifest), Vec::new());
    dir.create_dir()?;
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
    // The original keeps growing, so after a restore some readers are ahead of the copy.
    start_loss_epoch(dir, &mut state, *end);
    // Only the leader assigns a replica's offsets. The random part keeps two backups apart.
    if !has_children && state.replica.is_none() {
        state.sealed_end += RESTORE_GAP + dir.disk().random() % RESTORE_GAP;
    }
    dir.replace(manifest::FILE_NAME, &Manifest { state, sealed, open: None }.encode())
}

/// Links or copies a segment's messages below `end` into `dir`. `None` if it has none.
fn copy_segment(
    segment: &Arc<Segment>,
    end: u64,
    dir: &Arc<Dir>,
    state: &mut ManifestState,
) -> Result<Option<(SegmentMeta, CopyMethod)>> {
    // The summary is read second, so it is final if the segment is sealed.
    let (is_sealed, summary) = (segment.is_sealed(), segment.summary());
    if is_sealed && summary.end <= end {
        let present = segment.check_identity().and_then(|()| segment.check_present());
        let (path, name) = (segment.file.path(), &segment.file.name);
        match present.and_then(|_| link_or_copy(&path, summary.len, dir, name)) {
            // A writer in another process ignores pins, but the bytes may still be mapped here.
            Err(_) if segment.dir().env.read_only => dir.remove(name)?,
            method => return Ok(Some((segment.meta(summary), method?))),
        }
    }
    let copy = copy_range(&IntactRange::below(segment, end), dir, state)?;
    Ok(copy.map(|meta| (meta, CopyMethod::Copied)))
}
