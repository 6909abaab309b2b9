//! Reads and writes size-prefixed frames, within the memory budget.
//!
//! A frame is transferred in chunks. A client that is too slow with one chunk, while another has
//! long waited for memory, is disconnected. So a silent or slow client cannot starve the others.

use std::{io, time::Duration};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::{Instant, timeout};

use super::errors::Disconnect;
use crate::server::memory::{MemoryBudget, chunk_bytes};

type Result<T = ()> = std::result::Result<T, Disconnect>;

/// How much of a request must arrive before memory is reserved for it. Most requests are no
/// longer, and so hold none while the client sends them.
const HEAD_BYTES: usize = 8 << 10;

pub struct FrameReader<R> {
    input: BufReader<R>,
    /// The size of the current frame, and what has arrived of it.
    size: usize,
    bytes: Vec<u8>,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub fn new(input: R) -> Self {
        Self { input: BufReader::new(input), size: 0, bytes: Vec::new() }
    }

    /// Reads the size of the next frame, and returns its first bytes.
    pub async fn begin(&mut self, limit: usize) -> Result<&[u8]> {
        let size = self.input.read_u32().await?;
        if size as usize > limit {
            return Err(Disconnect::TooLarge { size, limit });
        }
        self.size = size as usize;
        self.bytes.reserve_exact(HEAD_BYTES.min(self.size));
        self.read(HEAD_BYTES).await?;
        Ok(&self.bytes)
    }

    /// Reads a whole frame that is too small to need a reservation.
    pub async fn read_small(&mut self, limit: usize) -> Result<Bytes> {
        self.begin(limit.min(HEAD_BYTES)).await?;
        Ok(std::mem::take(&mut self.bytes).into())
    }

    /// Waits for memory, and then at most `time` for the rest of the frame.
    pub async fn finish(&mut self, memory: &MemoryBudget, time: Duration) -> Result<Bytes> {
        let reservation = memory.received.reserve(self.size).await;
        self.bytes.reserve_exact(self.size - self.bytes.len());
        let started = Instant::now();
        while self.bytes.len() < self.size {
            let left = time.saturating_sub(started.elapsed());
            let chunk = self.read(chunk_bytes(self.size));
            timeout(left, unless_stalled(chunk, memory.sender_stalled())).await??;
        }
        Ok(reservation.attach(std::mem::take(&mut self.bytes)))
    }

    /// Reads `count` more bytes, or the rest of the frame if that is shorter.
    async fn read(&mut self, count: usize) -> io::Result<()> {
        let mut chunk = (&mut self.input).take(count.min(self.size - self.bytes.len()) as u64);
        while chunk.limit() > 0 {
            if chunk.read_buf(&mut self.bytes).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

pub async fn send(mut out: impl AsyncWrite + Unpin, frame: Bytes, memory: &MemoryBudget) -> Result {
    for chunk in frame.chunks(chunk_bytes(frame.len())) {
        let written = async {
            out.write_all(chunk).await?;
            out.flush().await
        };
        unless_stalled(written, memory.reader_stalled()).await?;
    }
    Ok(())
}

async fn unless_stalled(
    chunk: impl Future<Output = io::Result<()>>,
    stalled: impl Future,
) -> Result {
    tokio::select! {
        biased;
        result = chunk => Ok(result?),
        _ = stalled => Err(Disconnect::Stalled),
    }
}
