//! Reads and writes one run of the key index.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;

use super::ordered::erasure::OrderedPlan;
use super::ordered::{TreesWriter, tree};
use super::probe::Prefetch;
use crate::disk::{Access, Address, File};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::format::DecodeError;
use crate::format::key_run::{ENTRY_LEN, HEADER_LEN, KeyEntry, OFFSET_SHIFT, RunHeader, RunLookup};
use crate::format::key_tree::{self, OrderedHeader, Revisions};
use crate::format::manifest::DataLoss;
use crate::fs::{CachedFile, Dir, FileWriter, Purpose, ReadWindow};
use crate::log::{Log, Version};

const EXTENSION: &str = ".keys";

pub(crate) struct Run {
    pub header: RunHeader,
    /// Its part in key order, if it has one.
    pub(super) ordered: Option<OrderedHeader>,
    pub file: Arc<CachedFile>,
    /// Set when a check fails. The run's offsets are then scanned until it is rebuilt.
    damaged: AtomicBool,
    /// Set when damage in the log has failed a merge that began with it.
    is_excluded: AtomicBool,
    /// Until this is set, dropping the run removes its file.
    listed: AtomicBool,
}

/// The queue, and the version of it, that a run belongs to.
#[derive(Clone, Copy)]
pub(super) struct RunTarget<'a> {
    pub dir: &'a Arc<Dir>,
    pub queue_id: u64,
    /// The queue's rewrite count in that version.
    pub rewrites: u64,
    /// Its synced end and its loss epoch, when the run is begun.
    pub synced: u64,
    pub loss_epoch: u64,
    /// Which messages the topic's settings ask to have in key order.
    pub revisions: Option<Revisions>,
    pub has_children: bool,
}

impl<'a> RunTarget<'a> {
    pub(super) fn new(log: &'a Log, version: &Version) -> Self {
        let (Log { dir, queue_id, ends, .. }, manifest) = (log, &version.manifest);
        let (rewrites, loss_epoch) = (manifest.rewrites, DataLoss::current_epoch(&manifest.losses));
        let (synced, revisions) = (ends.synced(), super::ordered::wanted(&log.config()));
        Self {
            dir,
            queue_id: *queue_id,
            rewrites,
            synced,
            loss_epoch,
            revisions,
            has_children: ends.has_children(),
        }
    }
}

fn owner(dir: &Dir, queue_id: u64) -> u64 {
    queue_id ^ dir.env.hasher.hash(b"owner") ^ dir.env.hasher.mask
}

impl Run {
    pub(crate) fn is_file_name(name: &str) -> bool {
        name.ends_with(EXTENSION)
    }

    /// Opens the file `name`, if it is a complete run of this queue.
    pub(crate) fn open(dir: &Arc<Dir>, queue_id: u64, name: &str) -> Option<Self> {
        let file = dir.open(name, Access::Read).ok()??;
        let mut bytes = [0; HEADER_LEN as usize];
        file.read_at(0, &mut bytes).ok()?;
        let header = RunHeader::decode(&bytes).ok()?;
        let (len, mut ordered) = (file.len().ok()?, None);
        if len > header.entries_end() {
            let mut bytes = [0; key_tree::HEADER_LEN as usize];
            file.read_at(header.entries_end(), &mut bytes).ok()?;
            ordered = Some(OrderedHeader::decode(&bytes).ok()?);
        }
        let expected_len = ordered.as_ref().map_or(header.entries_end(), |it| it.file_len);
        (header.owner == owner(dir, queue_id) && len == expected_len).then(|| {
            let mut run = Self::new(dir, name.into(), header);
            run.ordered = ordered;
            run.mark_listed();
            run
        })
    }

    pub(crate) fn file_len(&self) -> u64 {
        self.ordered.as_ref().map_or(self.header.entries_end(), |ordered| ordered.file_len)
    }

    /// About how many messages it lists, in whichever of its parts has more.
    pub(super) fn len(&self) -> u64 {
        let history = self.ordered.as_ref().filter(|it| it.revisions == Revisions::All);
        history.map_or(self.header.entries, |it| it.messages.max(self.header.entries))
    }

    /// For [`Self::check_space`]: as how many bare entries each of its messages counts, in a run that
    /// has these `revisions` in key order.
    pub(super) fn weight(&self, revisions: Option<Revisions>) -> u64 {
        /// A guess, for keys of a few dozen bytes.
        const ORDERED: u64 = 4;
        match (revisions, &self.ordered) {
            (None, _) => 1,
            (Some(_), None) => ORDERED,
            (Some(_), Some(it)) => it.file_len.div_ceil(self.len().max(1) * (ENTRY_LEN as u64 + 1)),
        }
    }

    /// Which messages it has in key order.
    pub(super) fn revisions(&self) -> Option<Revisions> {
        self.ordered.as_ref().map(|ordered| ordered.revisions)
    }

    fn new(dir: &Arc<Dir>, name: String, header: RunHeader) -> Self {
        let file = Arc::new(CachedFile::new(dir, name, 0, dir.env.reads));
        Self {
            header,
            ordered: None,
            file,
            damaged: false.into(),
            is_excluded: false.into(),
            listed: false.into(),
        }
    }

    /// Records that a version of the queue lists the run, and is responsible for removing its file.
    pub(crate) fn mark_listed(&self) {
        self.listed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::Relaxed)
    }

    pub(super) fn exclude_from_merges(&self) {
        self.is_excluded.store(true, Ordering::Relaxed);
    }

    pub(super) fn can_merge(&self) -> bool {
        !self.is_damaged() && !self.is_excluded.load(Ordering::Relaxed)
    }

    /// Calls `visit` for each entry with this hash, until it returns an answer.
    #[inline]
    pub(super) fn find<T>(
        &self,
        hash: u64,
        mut visit: impl FnMut(KeyEntry) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        match self.lookup(hash, |file| _ = self.header.prefetch_bucket(file, hash)) {
            Some(RunLookup::None) => Ok(None),
            Some(RunLookup::One(entry)) => visit(entry),
            None => self.find_in_bucket(hash, visit),
        }
    }

    /// `None` unless the file is mapped and intact, and has at most one entry with this hash.
    /// `before` is shown the file first.
    #[inline(always)]
    pub(super) fn lookup(&self, hash: u64, before: impl Fn(&[u8])) -> Option<RunLookup> {
        let len = self.header.entries_end();
        let lookup = |file: &Bytes| {
            before(file);
            self.header.lookup(file, hash)
        };
        self.file.peek(len, len, lookup).flatten()
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u64, what: Prefetch) {
        let (len, slot) =
            (self.header.entries_end(), self.header.bucket_at(self.header.bucket_of(hash)));
        self.file.peek(len, len, |file| {
            let bytes = match what {
                Prefetch::Slot => slot..slot + 12,
                Prefetch::Entries => self.header.read_bucket(file.get(slot as usize..)?).ok()?.0,
            };
            let len = (bytes.end - bytes.start).saturating_sub(1).min(512);
            Address::of(&**file).add(bytes.start as usize).prefetch(len as usize);
            Some(())
        });
    }

    fn find_in_bucket<T>(
        &self,
        hash: u64,
        mut visit: impl FnMut(KeyEntry) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut reader = BucketReader::new(self, 0);
        for packed in reader.bucket(self.header.bucket_of(hash))?.iter().rev() {
            let entry = KeyEntry::unpack(u128::from_le_bytes(*packed), self.header.base);
            if entry.hash == hash
                && let Some(answer) = visit(entry)?
            {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    /// Syncs a large run. A power cut could otherwise lose both it and those that it replaces, and
    /// force a long rebuild from the log.
    pub(super) fn sync_if_large(&self) -> Result<()> {
        if self.len() >= self.file.dir.env.tuning.run_sync_entries {
            self.file.call("sync", |file| file.sync())?;
            self.file.close_file();
        }
        Ok(())
    }

    /// Reads the whole run and verifies its checksums.
    pub(crate) fn verify(&self) -> Result<()> {
        let mut reader = BucketReader::new(self, self.file.dir.env.tuning.run_read_ahead_bytes);
        (0..self.header.buckets).try_for_each(|bucket| reader.bucket(bucket).map(drop))?;
        tree::verify(self)
    }

    /// Fails with `Interrupted` if the disk has no room for `entries` more. Indexing can wait,
    /// since lookups are right without it.
    pub(crate) fn check_space(dir: &Dir, entries: u64) -> Result<()> {
        match dir.env.space.admit(Purpose::KeyIndex, entries * (ENTRY_LEN as u64 + 1)) {
            Err(full) if full.kind() == ErrorKind::DiskFull => {
                Err(dir.error(ErrorKind::Interrupted, format_args!("its key index waits: {full}")))
            }
            admitted => admitted,
        }
    }

    #[cold]
    pub(super) fn fail(&self, why: &dyn std::fmt::Display) -> Error {
        if !self.damaged.swap(true, Ordering::Relaxed) {
            tracing::debug!(file = %self.file.path().display(), %why, "a run of the key index is unusable");
            self.file.dir.jobs.iter().for_each(|jobs| jobs.notify());
        }
        let text =
            format!("{} is unusable, and will be rebuilt: {why}", self.file.path().display());
        self.file.dir.error(ErrorKind::Io, text)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if !*self.listed.get_mut() {
            _ = self.file.dir.remove(&self.file.name);
        }
    }
}

/// Reads a run's buckets, checking each.
pub(super) struct BucketReader<'a> {
    run: &'a Run,
    directory: ReadWindow,
    entries: ReadWindow,
    read_ahead: usize,
}

impl<'a> BucketReader<'a> {
    /// `read_ahead` is how many bytes to read at once if the file is not mapped.
    #[inline]
    pub(super) fn new(run: &'a Run, read_ahead: usize) -> Self {
        Self { run, directory: ReadWindow::default(), entries: ReadWindow::default(), read_ahead }
    }

    #[inline]
    pub(super) fn bucket(&mut self, bucket: u64) -> Result<&[[u8; ENTRY_LEN]]> {
        let Run { header, file, .. } = self.run;
        let (run, limit) = (self.run, header.entries_end());
        let slot = self.directory.cover(file, header.bucket_at(bucket), 12, self.read_ahead, limit);
        let fail = |error| run.fail(&error);
        let (range, sum) =
            header.read_bucket(slot.map_err(fail)?).map_err(|error| run.fail(&error))?;
        let len = (range.end - range.start) as usize;
        let is_in_directory = self.directory.holds(range.start, len);
        let window = if is_in_directory { &mut self.directory } else { &mut self.entries };
        let entries = match len {
            0 => &[],
            _ => {
                &window.cover(file, range.start, len, self.read_ahead, limit).map_err(fail)?[..len]
            }
        };
        if header.bucket_sum(bucket, entries) != sum {
            return Err(run.fail(&DecodeError::Checksum));
        }
        Ok(entries.as_chunks().0)
    }

    /// Appends a bucket's entries to `out`, and checks that they are in order for a merge.
    pub(super) fn append_bucket(&mut self, bucket: u64, out: &mut Vec<u128>) -> Result<()> {
        let (run, from) = (self.run, out.len());
        out.extend(self.bucket(bucket)?.iter().map(|packed| u128::from_le_bytes(*packed)));
        let hashes = || out[from..].iter().map(|packed| KeyEntry::unpack(*packed, 0).hash);
        let mut outermost = hashes().next().into_iter().chain(hashes().next_back());
        if hashes().is_sorted() && outermost.all(|hash| run.header.bucket_of(hash) == bucket) {
            return Ok(());
        }
        Err(run.fail(&"its entries are out of order"))
    }
}

/// Writes a run from entries in hash order. Dropping it unfinished removes the file.
pub(super) struct RunWriter {
    run: Run,
    file: Arc<dyn File>,
    /// The bucket that is being filled, and where it starts in the buffer of entries.
    bucket: u64,
    bucket_start: usize,
    next_space_check: u64,
    /// What is taken off each entry to make it relative to the run's base.
    rebase: u128,
    directory: FileWriter,
    entries: FileWriter,
}

impl RunWriter {
    /// About `expected` entries will be pushed. They are relative to `base`, and lie in `offsets`.
    pub(super) fn new(
        target: RunTarget<'_>,
        offsets: Range<u64>,
        base: u64,
        expected: u64,
    ) -> Result<Self> {
        let (dir, salt) = (target.dir, target.dir.disk().random());
        Run::check_space(dir, expected)?;
        let name = format!("{}-{}-{:08x}{EXTENSION}", offsets.start, offsets.end, salt as u32);
        let (owner, rewrites, buckets) =
            (owner(dir, target.queue_id), target.rewrites, RunHeader::buckets_for(expected));
        let unsynced_in_epoch = (offsets.end > target.synced).then_some(target.loss_epoch);
        let (entries, stale_hints) = (0, 0);
        let rebase = u128::from(offsets.start.saturating_sub(base)) << OFFSET_SHIFT;
        let base = base.max(offsets.start);
        let header = RunHeader {
            owner,
            salt,
            offsets,
            base,
            rewrites,
            buckets,
            entries,
            stale_hints,
            unsynced_in_epoch,
        };
        let (directory, entries) =
            (FileWriter::new(header.bucket_at(0)), FileWriter::new(header.entry_at(0)));
        let file = dir.create(&name)?;
        let (run, next_space_check) =
            (Run::new(dir, name, header), dir.env.tuning.run_space_check_entries);
        Ok(Self {
            run,
            file,
            bucket: 0,
            bucket_start: 0,
            next_space_check,
            rebase,
            directory,
            entries,
        })
    }

    #[inline]
    pub(super) fn push(&mut self, packed: u128) -> Result<()> {
        let bucket = self.run.header.bucket_of(KeyEntry::unpack(packed, 0).hash);
        while self.bucket < bucket {
            self.end_bucket()?;
        }
        self.entries.pending.extend_from_slice(&(packed - self.rebase).to_le_bytes());
        self.run.header.entries += 1;
        // Appends may have used up space since the last check.
        if self.run.header.entries == self.next_space_check {
            let dir = &self.run.file.dir;
            self.next_space_check += dir.env.tuning.run_space_check_entries;
            Run::check_space(dir, dir.env.tuning.run_space_check_entries)?;
        }
        Ok(())
    }

    fn end_bucket(&mut self) -> Result<()> {
        let (header, entries) = (&self.run.header, &self.entries.pending[self.bucket_start..]);
        let first = header.entries as u32 - (entries.len() / ENTRY_LEN) as u32;
        let sum = header.bucket_sum(self.bucket, entries);
        self.directory.pending.extend([first, sum].map(u32::to_le_bytes).as_flattened());
        self.bucket += 1;
        let file = &*self.file;
        let written =
            self.directory.write_full_chunks(file).and(self.entries.write_full_chunks(file));
        self.bucket_start = self.entries.pending.len();
        written.io_context("write a key index in", &self.run.file.dir.path)
    }

    /// Adds the ordered part, after the last entry. `fill` pushes to it.
    pub(super) fn add_ordered(
        &mut self,
        plan: OrderedPlan,
        fill: impl FnOnce(&mut TreesWriter<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut trees = TreesWriter::new(&self.run, &*self.file, plan);
        fill(&mut trees)?;
        self.run.ordered = Some(trees.finish()?);
        Ok(())
    }

    /// Writes the header last, so that a file with a header is complete. Nothing is synced.
    pub(super) fn finish(mut self, stale_hints: u64) -> Result<Arc<Run>> {
        while self.bucket < self.run.header.buckets {
            self.end_bucket()?;
        }
        let (header, file) = (&mut self.run.header, &*self.file);
        header.stale_hints = stale_hints;
        self.directory.pending.extend_from_slice(&(header.entries as u32).to_le_bytes());
        let padding = header.entry_at(0) - self.directory.end();
        self.directory.pending.extend((0..padding).map(|_| 0));
        let written = self.directory.flush(file).and_then(|()| self.entries.flush(file));
        let written = written.and_then(|()| file.write_at(0, &header.encode()));
        written.io_context("write a key index in", &self.run.file.dir.path)?;
        Ok(Arc::new(self.run))
    }
}
