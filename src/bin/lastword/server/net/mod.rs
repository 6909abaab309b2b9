//! Listening sockets. `acceptor` turns what they accept into a stream, with `tls` and within the
//! `limit` on connections. `peer_tls` is for the nodes of a cluster.

mod acceptor;
mod limit;
mod peer_tls;
mod tls;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use super::log;
use crate::process::socket;
pub use acceptor::{Acceptor, Peer, secure};
pub use limit::{ConnectionLimit, Slot};
pub use peer_tls::{PeerTls, PeerTlsFiles};
pub use tls::Tls;

/// A connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

pub trait Listener: Send + Sync + 'static {
    type Stream: Stream;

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

pub fn is_loopback(address: &SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// The addresses that count as one client. Whoever has one IPv6 address usually has its whole /64.
pub fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}
