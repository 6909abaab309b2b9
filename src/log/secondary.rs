//! Opening a log for reading while another process writes it, as RocksDB's secondary instance does.
//!
//! The reader takes no lock, so the writer can overtake it at any step. What then looks like damage
//! is gone at the next attempt, while real damage looks the same each time. Once an attempt has
//! succeeded its files are mapped or kept open, so they stay readable if the writer removes them.

use xxhash_rust::xxh3::xxh3_64;

use super::recovery::{DirScan, Freshness, scan};
use super::{Log, OnLoad};
use crate::error::Result;
use crate::format::manifest::{self, Manifest};
use crate::format::sync_hint;
use crate::journal::{Replay, Reread};
use crate::segment::Segment;
use crate::sync::{AtomicU64, Ordering};

/// A problem that is met this many times in a row is real.
const REPEATS: usize = 3;
/// A reader that is overtaken this many times gives up.
pub(crate) const MAX_READ_ATTEMPTS: usize = 1000;

#[derive(Default)]
pub(crate) struct Secondary {
    /// The fingerprint of the log's files when they were last loaded.
    fingerprint: AtomicU64,
}

impl Secondary {
    /// Whether the log's files have changed since they were last loaded.
    pub(crate) fn is_stale(&self, log: &Log) -> Result<bool> {
        Ok(fingerprint(log, &read_hint(log)?)? != self.fingerprint.load(Ordering::Acquire))
    }

    /// Loads the log from its files, up to the commit with the number `last_commit`. Any error shows
    /// when the log is read.
    pub(crate) fn load(&self, log: &Log, last_commit: u64, on_load: OnLoad<'_>) {
        let _manifest = log.lock_manifest();
        let loaded = self.scan(log).and_then(|found| {
            let found = DirScan { unfinished: None, ..found };
            log.load(&found, (acknowledged(&found), last_commit), on_load)
        });
        loaded.map_or_else(|error| log.fail_to_open(error), |_| log.ends.notify());
    }

    /// What the files held at some moment during the call.
    fn scan(&self, log: &Log) -> Result<DirScan> {
        let earlier = log.current();
        let (mut last_problem, mut repeats) = (String::new(), 0);
        // The files have all that was acknowledged, unless the page cache has lost it. Once this
        // process has them open, that takes a failed sync, which shows as a problem that stays.
        let was_whole =
            earlier.loads != 0 && earlier.unsealed().iter().all(|it| !it.file.is_patched());
        let mut has_problem = false;
        for _ in 0..MAX_READ_ATTEMPTS {
            has_problem |= repeats == REPEATS - 1;
            let journal = &|freshness| match (has_problem, freshness) {
                (true, _) => log.context.commit.journal.read(Reread::Always),
                (false, Freshness::Proven) => Ok(Replay::default()),
                (false, Freshness::Possible) if was_whole => Ok(Replay::default()),
                (false, _) => log.context.commit.journal.read(Reread::IfNeeded),
            };
            let hint_bytes = read_hint(log)?;
            let fingerprint = fingerprint(log, &hint_bytes)?;
            let found = scan(
                &log.dir,
                log.queue_id,
                log.config().segment_bytes,
                earlier.unsealed(),
                journal,
            );
            let problem = match &found {
                Ok(found) => keep_and_check(log, found, &hint_bytes)?,
                Err(error) => Some(error.to_string()),
            };
            repeats = if problem.as_ref() == Some(&last_problem) { repeats + 1 } else { 1 };
            let Some(problem) = problem.filter(|_| repeats < REPEATS) else {
                self.fingerprint.store(fingerprint, Ordering::Release);
                return found;
            };
            last_problem = problem;
        }
        Err(log.dir.stale_error())
    }
}

/// The end that readers may see. What lies past a current sync hint was not acknowledged: the
/// writer may yet fail to sync it, or may have failed to write it.
fn acknowledged(found: &DirScan) -> u64 {
    match (found.freshness, found.manifest.dirty) {
        (Freshness::Stale, _) => found.end(),
        (_, true) => found.acknowledged.unwrap_or(u64::MAX).max(found.synced()).min(found.end()),
        (_, false) => found.synced(),
    }
}

/// Keeps the segments that were found readable, and says why they may be inconsistent.
fn keep_and_check(log: &Log, found: &DirScan, hint_bytes: &[u8]) -> Result<Option<String>> {
    let kept = found.segments.iter().map(|it| it.keep_readable()).fold(Ok(()), Result::and);
    Ok(if let Some(error) = found.damage.clone().or(kept.err()) {
        Some(error.to_string())
    } else if found.freshness == Freshness::Stale {
        // With no sync hint all that is written counts as committed, which needs an idle writer.
        let now = read_hint(log)?;
        (now != hint_bytes).then(|| format!("the sync hint became {now:?}"))
    } else {
        // The newest segments can be rewritten between reading the manifest and listing the files.
        let missing = sync_hint::decode_acknowledged(hint_bytes).filter(|end| *end > found.end());
        missing.map(|end| format!("offsets {:?} were not found", found.end()..end))
    })
}

fn read_hint(log: &Log) -> Result<Vec<u8>> {
    Ok(log.dir.read(sync_hint::FILE_NAME)?.unwrap_or_default())
}

/// Every acknowledgement changes the sync hint, and every commit changes the manifest.
fn fingerprint(log: &Log, hint_bytes: &[u8]) -> Result<u64> {
    let manifest = log.dir.read(manifest::FILE_NAME)?.unwrap_or_default();
    Ok(xxh3_64(hint_bytes) ^ xxh3_64(&manifest))
}

/// Whether the process that writes the store has given up bytes that this one still lists.
pub(crate) fn is_overtaken(segment: &Segment) -> bool {
    let (dir, id) = (segment.dir(), segment.id);
    let still_lists = |Manifest { state, sealed, .. }: Manifest| {
        (id.rewrite == 0 && id.sequence >= state.open_sequence)
            || sealed.iter().any(|now| now.id == id && now.summary.len >= segment.summary().len)
    };
    let now = || dir.load(manifest::FILE_NAME, Manifest::decode);
    dir.env.read_only && now().map_or_else(|_| dir.is_gone(), |now| !still_lists(now))
}
