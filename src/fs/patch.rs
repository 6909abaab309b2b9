//! Bytes that a file has lost, and that its readers are shown in their place.

use std::io;

use crate::disk::File;

/// What the journal has of a segment that the segment's own file lacks. The file is never changed.
pub(crate) struct Patch {
    /// The length of the file itself. Zero if it is missing.
    file_len: u64,
    /// Each piece's position and bytes, in order. There is at least one.
    pieces: Vec<(u64, Vec<u8>)>,
}

impl Patch {
    /// What it takes to give `file` the `wanted` pieces, which are in order. `None` if it has them.
    pub(crate) fn between(
        file: Option<&dyn File>,
        wanted: Vec<(u64, Vec<u8>)>,
    ) -> io::Result<Option<Self>> {
        let (file_len, mut pieces) = (file.map_or(Ok(0), File::len)?, Vec::new());
        for (at, mut bytes) in wanted {
            let mut stored = vec![0; file_len.saturating_sub(at).min(bytes.len() as u64) as usize];
            file.map_or(Ok(()), |file| file.read_at(at, &mut stored))?;
            let same = stored.iter().zip(&bytes).take_while(|(a, b)| a == b).count();
            if same < bytes.len() {
                bytes.drain(..same);
                pieces.push((at + same as u64, bytes));
            }
        }
        Ok((!pieces.is_empty()).then_some(Self { file_len, pieces }))
    }

    /// The first byte that it replaces.
    pub(crate) fn start(&self) -> u64 {
        self.pieces[0].0
    }

    /// The length of the patched file. It passes the last piece, as a segment's preallocated space
    /// does, since a file that ends with a batch is taken to be synced.
    pub(crate) fn len(&self) -> u64 {
        let ends = self.pieces.iter().map(|(at, bytes)| at + bytes.len() as u64 + 1);
        ends.fold(self.file_len, u64::max)
    }

    /// Fills `buffer` from the patched file. `read` fills a buffer from the file itself at `at`.
    pub(crate) fn read_at(
        &self,
        at: u64,
        buffer: &mut [u8],
        read: impl FnOnce(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let end = at + buffer.len() as u64;
        if end > self.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (stored, beyond) = buffer.split_at_mut((self.file_len.clamp(at, end) - at) as usize);
        beyond.fill(0);
        if !stored.is_empty() {
            read(stored)?;
        }
        for (start, bytes) in &self.pieces {
            let (from, to) = (at.max(*start), end.min(start + bytes.len() as u64));
            if from < to {
                let source = &bytes[(from - start) as usize..(to - start) as usize];
                buffer[(from - at) as usize..][..source.len()].copy_from_slice(source);
            }
        }
        Ok(())
    }
}
