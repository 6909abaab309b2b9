//! A buffered writer for a long file, which starts writeback as it goes.

use std::io;

use crate::disk::{File, LargeList};

/// Whole, aligned chunks of this size can each sit on one huge page in the page cache, which makes
/// later random reads much cheaper. Each goes to the device at once, so that the final sync is
/// short and writers' syncs do not queue behind a whole file.
const CHUNK_BYTES: u64 = crate::disk::HUGE_PAGE_BYTES;

pub(crate) struct FileWriter {
    /// The byte of the file at which `pending` belongs.
    at: u64,
    pub pending: LargeList<u8>,
}

impl FileWriter {
    pub(crate) fn new(at: u64) -> Self {
        Self { at, pending: LargeList::default() }
    }

    /// The byte after all that it was given.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.at + self.pending.len() as u64
    }

    /// Writes the chunks that are complete.
    #[inline]
    pub(crate) fn write_full_chunks(&mut self, file: &dyn File) -> io::Result<()> {
        let (from, to) = (self.at, self.end() / CHUNK_BYTES * CHUNK_BYTES);
        if to > from {
            self.write(file, to)?;
            file.start_writeback(from..to);
        }
        Ok(())
    }

    pub(crate) fn flush(&mut self, file: &dyn File) -> io::Result<()> {
        self.write(file, self.end())
    }

    fn write(&mut self, file: &dyn File, to: u64) -> io::Result<()> {
        let len = (to - self.at) as usize;
        if len != 0 {
            file.write_at(self.at, &self.pending[..len])?;
            self.pending.drain(..len);
            self.at = to;
        }
        Ok(())
    }
}
