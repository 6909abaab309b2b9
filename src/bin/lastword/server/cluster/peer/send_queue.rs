//! The frames that wait to be written to one connection.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::timeout;

use super::Generation;
use super::frame::{self, BUFFER_BYTES, Outgoing, Tag};

/// An idle side sends a beat this often.
const BEAT: Duration = Duration::from_millis(400);

#[derive(Default)]
pub(super) struct SendQueue {
    state: Mutex<State>,
    filled: Notify,
}

#[derive(Default)]
struct State {
    frames: VecDeque<Outgoing>,
    is_closed: bool,
}

pub(super) struct Closed;

impl SendQueue {
    /// The frame is queued once this has been polled, even if it is then dropped.
    pub async fn send(&self, frame: Outgoing) -> Result<(), Closed> {
        match &mut *self.state.lock() {
            State { is_closed: true, .. } => return Err(Closed),
            State { frames, .. } => frames.push_back(frame),
        }
        // Each sender sees to its own frame, since another may be on a runtime that is slow.
        scopeguard::defer! {
            if !self.state.lock().frames.is_empty() {
                self.filled.notify_one();
            }
        }
        // The other tasks that are ready add theirs before the writer wakes, and share its write.
        yield_now().await;
        Ok(())
    }

    /// Returns the frames that surely were not written.
    pub fn close(&self) -> VecDeque<Outgoing> {
        let closed = State { frames: VecDeque::new(), is_closed: true };
        std::mem::replace(&mut *self.state.lock(), closed).frames
    }

    fn pop(&self) -> Option<Outgoing> {
        self.state.lock().frames.pop_front()
    }

    /// Writes frames until the connection fails. Those that are ready together go out together.
    ///
    /// A new generation is announced before any later frame, so a peer that has an acknowledgement
    /// from this node also knows a generation that includes it.
    pub async fn write_all(
        &self,
        mut stream: impl AsyncWrite + Unpin,
        generation: &Generation,
    ) -> io::Result<()> {
        let (mut buffer, mut announced) = (Vec::new(), None);
        loop {
            if timeout(BEAT, self.filled.notified()).await.is_err() {
                announced = None;
            }
            loop {
                let (next, current) = (self.pop(), generation.get());
                if announced.replace(current) != Some(current) {
                    buffer.extend(frame::encode((Tag::Beat, 0, current), &(), 0)?);
                }
                let Some(next) = next else { break };
                if buffer.len() + next.bytes.len() > BUFFER_BYTES {
                    frame::write(&mut stream, &buffer).await?;
                    frame::write(&mut stream, &next.bytes).await?;
                    buffer.clear();
                } else {
                    buffer.extend_from_slice(&next.bytes);
                }
            }
            frame::write(&mut stream, &buffer).await?;
            buffer.clear();
        }
    }
}
