//! Moves frames over a socket, within the memory budget.
//!
//! A frame moves in pieces. A client that takes too long over one piece while another has long
//! waited for memory is disconnected, so neither silence nor a trickle can keep memory from others.

use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::sleep;

use super::connection::Hangup;
use super::memory::MemoryBudget;

/// How much of a request must arrive before memory is reserved for it. Most requests are no
/// longer, and so hold none while the client sends them.
const HEAD_BYTES: usize = 8 << 10;
const PIECES: usize = 32;
const LEAST_PIECE_BYTES: usize = 64 << 10;
const TIME_FOR_A_PIECE: Duration = Duration::from_secs(2);
/// Shorter waits for memory are part of any busy server's work, and no slow client causes them.
const LONG_WAIT: Duration = Duration::from_secs(2);

/// A request that has begun to arrive.
pub struct Incoming {
    size: usize,
    bytes: Vec<u8>,
}

impl Incoming {
    pub async fn begin(input: &mut (impl AsyncRead + Unpin), limit: usize) -> Result<Self, Hangup> {
        let size = input.read_u32().await?;
        if size as usize > limit {
            return Err(Hangup::TooLarge { size, limit });
        }
        let mut incoming = Self { size: size as usize, bytes: Vec::new() };
        incoming.bytes.reserve_exact(HEAD_BYTES.min(incoming.size));
        incoming.read(input, HEAD_BYTES).await?;
        Ok(incoming)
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
    ) -> Result<Bytes, Hangup> {
        let reservation = memory.received.reserve(self.size).await;
        self.bytes.reserve_exact(self.size - self.bytes.len());
        let rest = async {
            while self.bytes.len() < self.size {
                let piece = self.read(input, piece_bytes(self.size));
                unless_stalled(piece, memory.received.contended(LONG_WAIT)).await?;
            }
            Ok(())
        };
        within(timeout, rest).await?;
        Ok(reservation.attach(self.bytes))
    }

    /// Reads `count` more bytes, or all that are left if they are fewer.
    async fn read(
        &mut self,
        input: &mut (impl AsyncRead + Unpin),
        count: usize,
    ) -> Result<(), Hangup> {
        let mut piece = input.take(count.min(self.size - self.bytes.len()) as u64);
        while piece.limit() > 0 {
            if piece.read_buf(&mut self.bytes).await? == 0 {
                return Err(Hangup::Over);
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
) -> Result<(), Hangup> {
    let all = async {
        for piece in frame.chunks(piece_bytes(frame.len())) {
            let written = async { Ok(output.write_all(piece).await?) };
            unless_stalled(written, memory.responses_contended(LONG_WAIT)).await?;
        }
        Ok(())
    };
    within(timeout, all).await
}

fn piece_bytes(size: usize) -> usize {
    size.div_ceil(PIECES).max(LEAST_PIECE_BYTES)
}

async fn unless_stalled(
    piece: impl Future<Output = Result<(), Hangup>>,
    contended: impl Future<Output = ()>,
) -> Result<(), Hangup> {
    let stalled = async {
        sleep(TIME_FOR_A_PIECE).await;
        contended.await;
    };
    tokio::select! {
        biased;
        moved = piece => moved,
        () = stalled => Err(Hangup::Stalled),
    }
}

async fn within(
    timeout: Duration,
    transfer: impl Future<Output = Result<(), Hangup>>,
) -> Result<(), Hangup> {
    tokio::time::timeout(timeout, transfer).await.unwrap_or(Err(Hangup::Over))
}
