//! What a node needs of the process that it runs in. The simulation supplies its own.

use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

pub type Job = Box<dyn FnOnce() + Send>;
/// A connection whose handshake, if it has one, is still to come.
pub type Accepted = BoxFuture<'static, io::Result<Box<dyn Stream>>>;

#[derive(Clone, Copy)]
pub enum JobLength {
    /// It nearly always takes microseconds, so those that arrive together may share a thread.
    Short,
    /// It syncs, or reads much.
    Long,
    /// A long one that a client has asked for. At most [`MAX_CLIENT_JOBS`] run at once.
    ForClient,
}

/// The other threads for long jobs are left to Raft's log and to replication.
pub const MAX_CLIENT_JOBS: usize = 12;

pub trait Platform: Send + Sync + 'static {
    /// Runs a job on a thread that may block, and that no client's request can take.
    fn run(&self, length: JobLength, job: Job) -> BoxFuture<'static, ()>;

    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Box<dyn Stream>>>;

    /// The next connection to this node's own address among the peers.
    fn accept(&self) -> BoxFuture<'_, io::Result<Accepted>>;

    fn random(&self) -> u64;
}

#[derive(Clone)]
pub struct Host {
    pub platform: Arc<dyn Platform>,
    /// The node's tasks run here, whichever runtime a caller is on.
    runtime: Handle,
}

impl Host {
    pub fn new(platform: Arc<dyn Platform>, runtime: Handle) -> Self {
        Self { platform, runtime }
    }

    /// The task ends with the runtime.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// For a caller on a thread that may block.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    pub async fn blocking<T: Send + 'static>(
        &self,
        length: JobLength,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (reply, result) = oneshot::channel();
        self.platform.run(length, Box::new(move || _ = reply.send(work()))).await;
        match result.await {
            Ok(value) => value,
            // The runtime is shutting down, and is about to drop this task as well.
            Err(_) => std::future::pending().await,
        }
    }

    pub fn random(&self) -> u64 {
        self.platform.random()
    }
}
