//! A lookup in steps, between which other lookups run while its memory is loaded.

use super::fetch::{self, FoundRecord};
use super::lookup::IndexedLog;
use super::version::{Part, Source};
use crate::error::Result;
use crate::format::key_run::{HASH_BITS, KeyEntry, RunLookup};

/// The step of a lookup whose memory is to be loaded. Each needs that of the one before.
#[derive(Clone, Copy)]
pub(super) enum Prefetch {
    Slot,
    Entries,
}

pub(crate) struct Probe<'a> {
    log: IndexedLog<'a>,
    pub hash: u64,
    /// The newest entry with the hash, and the rewrite count that its hint belongs to.
    newest: Option<(KeyEntry, u64)>,
}

impl<'a> Probe<'a> {
    /// Starts to load the hash's slots in the index.
    #[inline]
    pub(crate) fn begin(log: IndexedLog<'a>, hash: u64) -> Self {
        let probe = Self { log, hash, newest: None };
        probe.prefetch(Prefetch::Slot);
        probe
    }

    /// Starts to load the entries that those slots lead to.
    #[inline]
    pub(crate) fn load_entries(&self) {
        self.prefetch(Prefetch::Entries);
    }

    #[inline(always)]
    fn prefetch(&self, what: Prefetch) {
        for part in self.log.index.parts() {
            match &part.source {
                Source::Memtable(memtable) => memtable.prefetch(self.hash, what),
                Source::Run(run) | Source::Spill(run) => {
                    run.prefetch(self.hash >> (64 - HASH_BITS), what)
                }
            }
        }
    }

    /// Finds the entry that is probably the key's, and starts to load its message.
    #[inline]
    pub(crate) fn load_message(&mut self) {
        self.newest = self.newest_entry();
        if let Some((entry, rewrites)) = &self.newest {
            fetch::prefetch(&self.log.slice, entry, *rewrites);
        }
    }

    /// `None` also if anything is unusual, which is left to a whole lookup.
    #[inline]
    fn newest_entry(&self) -> Option<(KeyEntry, u64)> {
        let mut end = self.log.slice.end;
        for Part { offsets, source } in self.log.index.parts().iter().rev() {
            let (found, rewrites) = match source {
                _ if offsets.end < end => return None,
                Source::Memtable(it) => {
                    (it.newest_entry(offsets.start..end, self.hash)?, it.rewrites)
                }
                Source::Spill(_) => return None,
                Source::Run(run) if !self.log.can_use(run) => return None,
                Source::Run(run) => {
                    (run.lookup(self.hash >> (64 - HASH_BITS), |_| ())?, run.header.rewrites)
                }
            };
            match found {
                RunLookup::One(entry) => return Some((entry, rewrites)),
                RunLookup::None => end = end.min(offsets.start),
            }
        }
        None
    }

    /// What [`IndexedLog::find`] gives.
    #[inline]
    pub(crate) fn finish(&self, key: &[u8]) -> Result<Option<FoundRecord>> {
        if let Some((entry, rewrites)) = self.newest
            && let Ok(Some(found)) =
                fetch::fetch(&self.log.slice, entry.offset, entry.hint, rewrites)
            && found.record().key() == Some(key)
        {
            return Ok(Some(found));
        }
        self.log.find(self.hash, key)
    }
}
