//! Listening sockets, and the limit on the connections of all of them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::config::ServerConfig;
use super::log::{self, warn};
use crate::process::socket;

pub trait Listener: Send + Sync + 'static {
    type Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static;

    fn try_accept(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;

    /// Logs a failure, and tries again.
    fn accept(&self) -> impl Future<Output = Self::Stream> + Send {
        async {
            loop {
                match self.try_accept().await {
                    Ok(stream) => return stream,
                    // The usual cause is a lack of descriptors, which ends when connections close.
                    Err(error) => log::error(format_args!("cannot accept a connection: {error}")),
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn try_accept(&self) -> io::Result<TcpStream> {
        let (stream, _) = TcpListener::accept(self).await?;
        _ = stream.set_nodelay(true);
        Ok(stream)
    }
}

/// The socket in the store's directory.
pub struct StoreListener(socket::AsyncListener);

impl Listener for StoreListener {
    type Stream = socket::AsyncStream;

    async fn try_accept(&self) -> io::Result<Self::Stream> {
        Ok(self.0.accept().await?.0)
    }
}

/// This and the next must be called inside the runtime that is to serve the socket.
pub fn tcp_listener(socket: std::net::TcpListener) -> io::Result<TcpListener> {
    socket.set_nonblocking(true)?;
    TcpListener::from_std(socket)
}

pub fn store_listener(socket: socket::Listener) -> io::Result<StoreListener> {
    socket.set_nonblocking(true)?;
    socket::AsyncListener::from_std(socket).map(StoreListener)
}

/// Kafka and HTTP share it, since they share the descriptors.
#[derive(Clone)]
pub struct ConnectionLimit {
    slots: Arc<Semaphore>,
    /// For the store's socket only, so that an operator can reach a server that is full.
    reserved: Arc<Semaphore>,
    refusal: Arc<str>,
}

pub type Slot = OwnedSemaphorePermit;

impl ConnectionLimit {
    const RESERVED: usize = 4;

    pub fn new(config: &ServerConfig) -> Self {
        let limit = config.descriptors.connections;
        let cause = if limit < config.max_connections { "ulimit -Hn" } else { "--max-connections" };
        Self {
            slots: Arc::new(Semaphore::new(limit)),
            reserved: Arc::new(Semaphore::new(Self::RESERVED)),
            refusal: format!("refused a connection: {limit} are open ({cause})").into(),
        }
    }

    /// Logs a refusal, and returns its reason.
    pub fn admit(&self) -> Result<Slot, &str> {
        Arc::clone(&self.slots)
            .try_acquire_owned()
            .map_err(|_| &*self.refusal)
            .inspect_err(|text| warn(text))
    }

    /// Waits for a slot for the store's socket.
    pub async fn admit_operator(&self) -> Slot {
        tokio::select! {
            biased;
            Ok(slot) = Arc::clone(&self.reserved).acquire_owned() => slot,
            Ok(slot) = Arc::clone(&self.slots).acquire_owned() => slot,
        }
    }
}
