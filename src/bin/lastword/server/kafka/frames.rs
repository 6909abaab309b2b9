//! Reads and writes size-prefixed frames, within the memory budget.
//!
//! A frame is transferred in chunks. A client that is too slow with one chunk, while another has
//! long waited for memory, is disconnected. So a silent or slow client cannot starve the others.

use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::sleep;

use super::errors::Disconnect;
use crate::server::memory::MemoryBudget;

/// How much of a request must arrive before memory is reserved for it. Most requests are no
/// longer, and so hold none while the client sends them.
const HEAD_BYTES: usize = 8 << 10;
const CHUNKS_PER_FRAME: usize = 32;
const MIN_CHUNK_BYTES: usize = 64 << 10;
const CHUNK_TIMEOUT: Duration = Duration::from_secs(2);
/// Shorter waits for memory are part of any busy server's work, and no slow client causes them.
const STARVED_AFTER: Duration = Duration::from_secs(2);

/// A request that has begun to arrive.
pub struct PartialFrame {
    size: usize,
    bytes: Vec<u8>,
}

impl PartialFrame {
    pub async fn begin(
        input: &mut (impl AsyncRead + Unpin),
        limit: usize,
    ) -> Result<Self, Disconnect> {
        let size = input.read_u32().await?;
        if size as usize > limit {
            return Err(Disconnect::TooLarge { size, limit });
        }
        let mut frame = Self { size: size as usize, bytes: Vec::new() };
        frame.bytes.reserve_exact(HEAD_BYTES.min(frame.size));
        frame.read(input, HEAD_BYTES).await?;
        Ok(frame)
    }

    /// The bytes that have come so far.
    pub fn head(&self) -> &[u8] {
        &self.bytes
    }

    /// Waits for memory, and then at most `timeout` for the rest of the request.
    pub async fn finish(
        mut self,
        input: &mut (impl AsyncRead + Unpin),
        memory: &MemoryBudget,
        timeout: Duration,
    ) -> Result<Bytes, Disconnect> {
        let reservation = memory.received.reserve(self.size).await;
        self.bytes.reserve_exact(self.size - self.bytes.len());
        let rest = async {
            while self.bytes.len() < self.size {
                let chunk = self.read(input, chunk_bytes(self.size));
                unless_stalled(chunk, memory.received.contended(STARVED_AFTER)).await?;
            }
            Ok::<_, Disconnect>(())
        };
        tokio::time::timeout(timeout, rest).await??;
        Ok(reservation.attach(self.bytes))
    }

    /// Reads `count` more bytes, or all that are left if they are fewer.
    async fn read(
        &mut self,
        input: &mut (impl AsyncRead + Unpin),
        count: usize,
    ) -> Result<(), Disconnect> {
        let mut chunk = input.take(count.min(self.size - self.bytes.len()) as u64);
        while chunk.limit() > 0 {
            if chunk.read_buf(&mut self.bytes).await? == 0 {
                return Err(Disconnect::Closed(std::io::ErrorKind::UnexpectedEof.into()));
            }
        }
        Ok(())
    }
}

/// Sends a response, which the client must take within `timeout`.
pub async fn send(
    output: &mut (impl AsyncWrite + Unpin),
    frame: Bytes,
    memory: &MemoryBudget,
    timeout: Duration,
) -> Result<(), Disconnect> {
    let all = async {
        for chunk in frame.chunks(chunk_bytes(frame.len())) {
            let written = async {
                output.write_all(chunk).await?;
                Ok(output.flush().await?)
            };
            unless_stalled(written, memory.responses_contended(STARVED_AFTER)).await?;
        }
        Ok(())
    };
    tokio::time::timeout(timeout, all).await?
}

fn chunk_bytes(size: usize) -> usize {
    size.div_ceil(CHUNKS_PER_FRAME).max(MIN_CHUNK_BYTES)
}

async fn unless_stalled(
    chunk: impl Future<Output = Result<(), Disconnect>>,
    contended: impl Future<Output = ()>,
) -> Result<(), Disconnect> {
    let stalled = async {
        sleep(CHUNK_TIMEOUT).await;
        contended.await;
    };
    tokio::select! {
        biased;
        result = chunk => result,
        () = stalled => Err(Disconnect::Stalled),
    }
}
