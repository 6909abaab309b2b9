//! Reading a queue that another process is writing.
//!
//! The reader takes no lock, so the writer can overtake it at any step. What then looks like
//! damage is gone at the next try, while real damage looks the same each time. Once a try has
//! succeeded its files are held, so that the writer's compactor cannot take them away.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::Log;
use super::freshness::Freshness;
use super::inspect::{Inspection, inspect_after};
use super::settle::Readers;
use crate::error::{Error, Result};
use crate::format::manifest::{self, Manifest};
use crate::format::sync_hint;
use crate::segment::Segment;
use crate::sync::Ordering;

/// Trouble that is met this many times in a row is real.
const REPEATS: usize = 3;
/// A reader that is overtaken this many times gives up.
pub(crate) const MAX_TRIES: usize = 1000;

impl Log {
    /// Whether its files have changed since they were last looked at.
    pub(crate) fn is_stale(&self) -> Result<bool> {
        Ok(self.fingerprint(&self.read_marks()?)? != self.observed.load(Ordering::Acquire))
    }

    /// Takes the queue's state from its files again. Trouble shows when the queue is read.
    pub(crate) fn refresh(&self) {
        let loaded = self.load(&mut self.facts.lock(), Readers::Possible);
        if let Err(error) = loaded {
            self.will_not_open(error);
        }
    }

    /// What the files held at some moment during the call.
    pub(super) fn observe(&self) -> Result<Inspection> {
        let earlier = self.current();
        let (mut last_doubt, mut repeats) = (String::new(), 0);
        for _ in 0..MAX_TRIES {
            let marks_file = self.read_marks()?;
            let fingerprint = self.fingerprint(&marks_file)?;
            let capacity = self.config().segment_bytes;
            let found = inspect_after(&self.dir, self.identity, capacity, earlier.open());
            let doubt = match &found {
                Ok(found) => self.doubt(found, &marks_file)?,
                Err(error) => Some(error.to_string()),
            };
            repeats = if doubt.as_ref() == Some(&last_doubt) { repeats + 1 } else { 1 };
            let Some(doubt) = doubt.filter(|_| repeats < REPEATS) else {
                self.observed.store(fingerprint, Ordering::Release);
                return found;
            };
            last_doubt = doubt;
        }
        Err(self.dir.overtaken())
    }

    /// Holds the files that were found, and says why they may not fit together.
    fn doubt(&self, found: &Inspection, marks_file: &[u8]) -> Result<Option<String>> {
        let held = found
            .segments
            .iter()
            .map(Arc::as_ref)
            .map(Segment::keep_readable)
            .fold(Ok(()), Result::and);
        let end =
            found.segments.last().map_or(0, |last| last.summary().end).max(found.facts.sealed_end);
        let trouble = found.damage.clone().or(held.err());
        Ok(if trouble.is_some() {
            trouble.as_ref().map(Error::to_string)
        } else if found.freshness == Freshness::Stale {
            // With no marks all that is written counts as committed, which needs a quiet queue.
            let now = self.read_marks()?;
            (now != marks_file).then(|| format!("the marks became {now:?}"))
        } else {
            // The newest segments can be compacted away between reading the manifest and the names.
            let acknowledged = sync_hint::decode_acknowledged(marks_file).filter(|at| *at > end);
            acknowledged.map(|at| format!("offsets {:?} were not found", end..at))
        })
    }

    fn read_marks(&self) -> Result<Vec<u8>> {
        Ok(self.dir.read(sync_hint::FILE_NAME)?.unwrap_or_default())
    }

    /// Every acknowledgement changes the marks, and every other commit changes the manifest.
    fn fingerprint(&self, marks_file: &[u8]) -> Result<u64> {
        let manifest = self.dir.read(manifest::FILE_NAME)?.unwrap_or_default();
        Ok(xxh3_64(marks_file) ^ xxh3_64(&manifest))
    }
}

/// Whether the process that writes the store has given up bytes that this one still lists.
pub(super) fn is_overtaken(segment: &Segment) -> bool {
    let still_lists = |Manifest { state: facts, sealed, .. }: Manifest| {
        (segment.id.rewrite == 0 && segment.id.sequence >= facts.open_sequence)
            || sealed
                .iter()
                .any(|now| now.id == segment.id && now.summary.len >= segment.summary().len)
    };
    let now = || segment.dir().load(manifest::FILE_NAME, Manifest::decode);
    segment.dir().env.read_only
        && now().map_or_else(|_| segment.dir().is_gone(), |now| !still_lists(now))
}
